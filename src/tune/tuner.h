/* Chooses an engine's kernels by measuring them once and remembering. It knows no back end. */
#ifndef TN_TUNE_TUNER_H
#define TN_TUNE_TUNER_H

#include "backend/engine.h"

typedef struct tn_tuner tn_tuner;

tine_status tn_tuner_check_options(const tine_load_options *options, tine_error *error);

/* Does what the options' mode asks of a load, on a prepared engine, and becomes its chooser.
 * `options->threads` is the number in use. Free `*out`, after the engine, also after a failure. */
tine_status tn_tuner_start(tn_tuner **out, tn_engine *engine, const tine_load_options *options,
                           double (*clock)(void), tine_error *error);
void tn_tuner_free(tn_tuner *tuner);

/* With no budget. It overwrites KV pages. */
tine_status tn_tuner_measure_all(tn_tuner *tuner, const tn_listener *progress, tine_error *error);

/* `time_steps` overwrites KV pages. */
tine_status tn_tuner_report(tine_tuning_report **out, tn_tuner *tuner, bool time_steps,
                            tine_error *error);

#endif
