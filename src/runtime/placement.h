/* Which device a model goes on, and how much of it the model may take. */
#ifndef TN_RUNTIME_PLACEMENT_H
#define TN_RUNTIME_PLACEMENT_H

#include "models/family.h"
#include "runtime/store_plan.h"

typedef struct tn_placement {
    tn_limits limits;
    tine_model_info info;
    tn_store_needs needs;
    tn_cache_caps cache;
} tn_placement;

/* Opens `engine` on the device that the options ask for, and plans memory there. A model that does
 * not fit is no failure here: `info.fits` says so. */
tine_status tn_place(tn_placement *out, tn_engine *engine, const tn_architecture *architecture,
                     const tine_load_options *options, const tn_listener *listener,
                     tine_error *error);

/* Says that the model does not fit, with the numbers and what would. */
tine_status tn_refuse_placement(const tn_placement *placement, tine_error *error);

#endif
