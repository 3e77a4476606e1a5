/* What tine bench is to time: one run, or one for each --case. */
#ifndef TN_CLI_BENCH_PLAN_H
#define TN_CLI_BENCH_PLAN_H

#include "cli/command.h"
#include "cli/timing.h"

typedef struct tn_bench_plan {
    const char *name; /* the --case as it was given, or NULL */
    int32_t prompt;
    int32_t depth; /* as it was given; decoding needs at least one token */
    int32_t repeat;
    tn_decode_case decode;
    int32_t context;
} tn_bench_plan;

extern const tn_option tn_bench_option_table[];

size_t tn_bench_case_count(const tn_arguments *arguments);

/* Refuses what no model could run. */
tine_status tn_bench_check_cases(const tn_arguments *arguments, tine_error *error);

/* Sets the name even if it fails. */
tine_status tn_bench_plan_case(tn_bench_plan *out, const tn_arguments *arguments, size_t index,
                               const tine_model_info *info, tine_error *error);

/* Refuses a batch whose sequences would have to take turns, before their prompts are read. */
tine_status tn_bench_check_memory(const tn_bench_plan *plan, const char *path,
                                  tine_load_options options, tine_error *error);

#endif
