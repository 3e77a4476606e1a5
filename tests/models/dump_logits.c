/* dump_logits MODEL DEVICE SCRIPT OUTPUT [TARGET]: feeds given tokens through given steps, and
 * writes the wanted logits as float32. With DEVICE alone, it lists the device's targets.
 *
 * SCRIPT is {"sequences": [[token, ...], ...], "steps": [[[sequence, rows, wanted], ...], ...]},
 * where `wanted` counts the last of those rows.
 *
 * The script is played with the estimates' kernels, and then again with each candidate of the
 * experts and delta ops in turn. Each round appends its logits, and prints a line that names it.
 * The line ends with " *" if a kernel rounded its input to 8 bits. Only the first round picks such
 * kernels of its own accord, and if it does, a round without them follows.
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "models/family.h"
#include "support/rig.h"

enum {
    ESTIMATES = -3,
    UNROUNDED = -2,
    LAST_EXECUTOR = -1, /* the rounds after it have the first, which runs each op's kernel */
};

typedef struct forcing {
    int candidate; /* or one of the above */
    int most;      /* candidates that a forced problem has had */
    bool rounded;  /* in this round */
    bool has_executors;
} forcing;

typedef struct job {
    tn_arena arena;
    const tn_json *sequences;
    const tn_json *steps;
    tn_checkpoint checkpoint;
    tn_architecture architecture;
    test_rig rig;
    forcing forced;
} job;

static tn_limits limits_of(const job *work) {
    tn_limits limits = {.sequences = (int32_t)work->sequences->count, .outputs = 1};
    limits.tokens = limits.sequences;
    for (uint32_t i = 0; i < work->sequences->count; i++) {
        limits.context = TN_MAX(limits.context, (int32_t)work->sequences->items[i].count);
    }
    limits.context *= 2; /* so that buckets are powers of two, as they are in use */
    for (const tn_json *step = work->steps->items; step < work->steps->items + work->steps->count;
         step++) {
        int32_t rows = 0;
        int32_t wanted = 0;
        for (uint32_t i = 0; i < step->count; i++) {
            rows += (int32_t)step->items[i].items[1].integer;
            wanted += (int32_t)step->items[i].items[2].integer;
        }
        limits.tokens = TN_MAX(limits.tokens, rows);
        limits.outputs = TN_MAX(limits.outputs, wanted);
    }
    return limits;
}

static void append(job *work, int32_t *tokens, const tn_json *entry) {
    const int32_t index = (int32_t)entry->items[0].integer;
    const int32_t rows = (int32_t)entry->items[1].integer;
    const tn_json *sequence = &work->sequences->items[index];
    const int32_t rotary_switch = work->architecture.program.rotary_switch;
    for (int32_t row = 0; row < rows; row++) {
        tokens[row] = (int32_t)sequence->items[work->rig.lengths[index] + row].integer;
    }
    rig_append(&work->rig, index, tokens, rows,
               rotary_switch > 0 && (int32_t)sequence->count > rotary_switch);
    for (int32_t row = rows - (int32_t)entry->items[2].integer; row < rows; row++) {
        rig_want(&work->rig, row, false);
    }
}

static int pick(const tn_choice *candidates, int count, int estimated, forcing *forced) {
    const tn_problem *problem = &candidates->problem;
    if (count > 1 && problem->op == TN_WHOLE_STEP) {
        forced->most = TN_MAX(forced->most, 1);
        forced->has_executors = true;
        return forced->candidate >= 0               ? 0
               : forced->candidate == LAST_EXECUTOR ? count - 1
                                                    : estimated;
    }
    if (count > 1 && (problem->op == TN_OP_EXPERTS || problem->op == TN_OP_DELTA)) {
        forced->most = TN_MAX(forced->most, count);
        if (forced->candidate >= 0 && forced->candidate < count) {
            printf(" %s (%d rows)", candidates[forced->candidate].kernel->name, problem->rows);
            return forced->candidate;
        }
    }
    for (int i = 0; forced->candidate != ESTIMATES && i < count; i++) {
        if (!tn_quantises_input(&candidates[(estimated + i) % count])) {
            return (estimated + i) % count;
        }
    }
    return estimated;
}

static int choose(const tn_choice *candidates, int count, int estimated, void *user) {
    forcing *forced = user;
    const int picked = pick(candidates, count, estimated, forced);
    forced->rounded = forced->rounded || tn_quantises_input(&candidates[picked]);
    return picked;
}

static tine_status play_round(job *work, int32_t *tokens, float *logits, FILE *out,
                              tine_error *error) {
    const size_t vocabulary = work->architecture.program.vocabulary;
    memset(work->rig.lengths, 0, sizeof work->rig.lengths);
    tn_engine_set_chooser(&work->rig.engine, (tn_chooser){choose, .user = &work->forced});
    const int candidate = work->forced.candidate;
    printf(candidate == ESTIMATES       ? "estimates"
           : candidate == UNROUNDED     ? "unrounded"
           : candidate == LAST_EXECUTOR ? "the last executor"
                                        : "candidate %d:",
           candidate);
    work->forced.rounded = false;
    for (uint32_t step = 0; step < work->steps->count; step++) {
        for (uint32_t i = 0; i < work->steps->items[step].count; i++) {
            append(work, tokens, &work->steps->items[step].items[i]);
        }
        const int32_t rows = work->rig.step.output_count;
        TN_TRY(rig_run(logits, rows, &work->rig, error));
        fwrite(logits, sizeof *logits, rows * vocabulary, out);
    }
    puts(work->forced.rounded ? " *" : "");
    return TINE_OK;
}

static tine_status play(job *work, FILE *out, tine_error *error) {
    const tn_limits limits = limits_of(work);
    const size_t vocabulary = work->architecture.program.vocabulary;
    TN_TRY(rig_prepare(&work->rig, &work->architecture.program, limits, error));
    int32_t *tokens = tn_arena_alloc(&work->arena, limits.tokens, sizeof *tokens);
    float *logits = tn_arena_alloc(&work->arena, limits.outputs * vocabulary, sizeof *logits);
    if (!tokens || !logits) {
        return TN_FAIL_MEMORY(error);
    }
    forcing *forced = &work->forced;
    for (forced->candidate = ESTIMATES; forced->candidate < forced->most; forced->candidate++) {
        if ((forced->candidate != UNROUNDED || forced->rounded) &&
            (forced->candidate != LAST_EXECUTOR || forced->has_executors)) {
            TN_TRY(play_round(work, tokens, logits, out, error));
        }
    }
    return TINE_OK;
}

static tine_status run(job *work, char **argv, tine_error *error) {
    const tn_json *script = NULL;
    TN_TRY(rig_open(&work->rig, rig_device_named(argv[2]), argv[5], tn_usable_cores(), error));
    TN_TRY(tn_json_load(&script, &work->arena, argv[3], error));
    work->sequences = tn_json_get(script, "sequences");
    work->steps = tn_json_get(script, "steps");
    TN_TRY(tn_checkpoint_open(&work->checkpoint, argv[1], error));
    const tn_json *quantize = tn_json_get(script, "quantize");
    const tn_json *kv_type = tn_json_get(script, "kv_type");
    const tn_build_options options = {false, quantize ? (tine_quantize)quantize->integer : 0,
                                      .kv_type = kv_type ? (tine_kv_type)kv_type->integer : 0};
    TN_TRY(tn_architecture_build(&work->architecture, &work->checkpoint, options, error));
    FILE *out = fopen(argv[4], "wb");
    if (!out) {
        return TN_FAIL(error, TINE_IO_ERROR, "cannot write %s", argv[4]);
    }
    const tine_status status = play(work, out, error);
    fclose(out);
    return status;
}

/* Prints the targets that this machine can run, each on a line. */
static tine_status list_targets(const char *device, tine_error *error) {
    test_rig probe;
    TN_TRY(rig_open(&probe, rig_device_named(device), NULL, 1, error));
    const char *const *target = probe.engine.backend->targets;
    rig_close(&probe);
    for (; target && *target; target++) {
        if (rig_open(&probe, rig_device_named(device), *target, 1, NULL) == TINE_OK) {
            puts(*target);
        }
        rig_close(&probe);
    }
    return TINE_OK;
}

int main(int argc, char **argv) {
    job work = {0};
    tine_error error = {TINE_INVALID_ARGUMENT, "usage: MODEL DEVICE SCRIPT OUTPUT [TARGET]"};
    tine_status status = error.status;
    if (argc == 2) {
        status = list_targets(argv[1], &error);
    } else if (argc == 5 || argc == 6) {
        status = run(&work, argv, &error);
    }
    if (status != TINE_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    rig_close(&work.rig);
    tn_program_free(&work.architecture.program);
    tn_checkpoint_close(&work.checkpoint);
    tn_arena_free(&work.arena);
    return (int)status;
}
