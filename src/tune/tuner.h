/* Chooses an engine's kernels by measuring them once and remembering. It knows no back end. */
#ifndef TN_TUNE_TUNER_H
#define TN_TUNE_TUNER_H

#include "backend/engine.h"

typedef struct tn_tuner tn_tuner;

tine_status tn_tuner_check_options(const tine_load_options *options, tine_error *error);

/* Reads the profile for an engine that has its program, and becomes its chooser.
 * `options->threads` is the number in use. Free `*out`, after the engine, also after a failure. */
tine_status tn_tuner_open(tn_tuner **out, tn_engine *engine, const tine_load_options *options,
                          double (*clock)(void), tine_error *error);

/* Measures what the options' mode asks of a load, once the engine is prepared. */
tine_status tn_tuner_start(tn_tuner *tuner, const tine_load_options *options, tine_error *error);
void tn_tuner_free(tn_tuner *tuner);

/* With no budget. It overwrites the stores. */
tine_status tn_tuner_measure_all(tn_tuner *tuner, const tn_listener *progress, tine_error *error);

/* With `timing`, which may cancel, it also times whole steps, and so overwrites the stores. */
tine_status tn_tuner_report(tine_tuning_report **out, tn_tuner *tuner, const tn_listener *timing,
                            tine_error *error);

/* For a split engine's parts. The host's keys come last, and end in the name of its back end. */
tine_status tn_tuner_report_both(tine_tuning_report **out, tn_tuner *card, const tn_tuner *host,
                                 tine_error *error);

#endif
