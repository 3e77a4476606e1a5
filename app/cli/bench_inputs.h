/* What tine bench does with a model that embeds or scores. */
#ifndef TN_CLI_BENCH_INPUTS_H
#define TN_CLI_BENCH_INPUTS_H

#include "cli/command.h"

/* `info` is what the options make of the checkpoint. */
tine_status tn_bench_inputs(const tn_arguments *arguments, const char *path,
                            const tine_model_info *info, tine_error *error);

#endif
