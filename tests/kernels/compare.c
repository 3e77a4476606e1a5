/* The one loop that checks every kernel against `ref`. */
#include "kernels/compare.h"

#include <stdio.h>

#include "base/memory.h"
#include "support/rig.h"
#include "support/unit.h"

static int32_t seeded(tn_builder *builder, tn_weight weight, float center, float reach) {
    weight.seeded = (tn_seeded){tn_random(7, builder->program.weight_count), center, reach};
    return tn_build_weight(builder, weight);
}

int32_t seeded_matrix(tn_builder *builder, int32_t rows, int32_t columns, tn_format format) {
    const float reach = exp2f(roundf(log2f(sqrtf(3.0f / (float)columns))));
    return seeded(builder, (tn_weight){.rows = rows, .columns = columns, .format = format}, 0,
                  reach);
}

int32_t seeded_table(tn_builder *builder, int32_t rows, int32_t columns, tn_format format) {
    return seeded(builder, (tn_weight){.rows = rows, .columns = columns, .format = format}, 0.25f,
                  1);
}

int32_t seeded_bias(tn_builder *builder, int32_t length, tn_format format) {
    return seeded(builder, (tn_weight){.rows = length, .columns = 1, .format = format}, 0, 0.5f);
}

tn_norm seeded_norm(tn_builder *builder, tn_norm_kind kind, int32_t width, tn_format format) {
    /* The epsilon is large enough that leaving it out shows. */
    tn_norm norm = {.kind = kind, .epsilon = 0.1f};
    if (kind != TN_NORM_NONE) {
        const tn_weight vector = {.rows = width, .columns = 1, .format = format};
        norm.weight = seeded(builder, vector, 1, 0.5f);
        norm.bias = kind == TN_NORM_LAYER ? seeded_bias(builder, width, format) : TN_NONE;
    }
    return norm;
}

static int32_t rows_in(const script_step *step) {
    int32_t rows = 0;
    for (int i = 0; i < SCRIPT_SEQUENCES; i++) {
        rows += step->rows[i];
    }
    return rows;
}

static tn_limits limits_of(const script_step *script, size_t *total_rows) {
    tn_limits limits = {0};
    int32_t lengths[SCRIPT_SEQUENCES] = {0};
    for (; rows_in(script) > 0; script++) {
        *total_rows += rows_in(script);
        limits.tokens = TN_MAX(limits.tokens, rows_in(script));
        for (int i = 0; i < SCRIPT_SEQUENCES; i++) {
            lengths[i] += script->rows[i];
            limits.context = TN_MAX(limits.context, lengths[i]);
            limits.sequences = lengths[i] ? TN_MAX(limits.sequences, i + 1) : limits.sequences;
        }
    }
    limits.tokens = TN_MAX(limits.tokens, limits.sequences);
    limits.outputs = limits.tokens;
    return limits;
}

/* Plays the script on tokens drawn from `seed`, and returns how many rows it wrote to `out`. */
static size_t play(float *out, test_rig *rig, const script_step *script, uint64_t seed) {
    const tn_program *program = rig->engine.program;
    const tn_value *result = &program->values[program->result];
    int32_t *tokens = calloc(rig->engine.limits.tokens, sizeof *tokens);
    require(tokens);
    memset(rig->lengths, 0, sizeof rig->lengths);
    size_t written = 0;
    uint64_t drawn = 0;
    for (; rows_in(script) > 0; script++) {
        for (int sequence = 0; sequence < SCRIPT_SEQUENCES; sequence++) {
            const int32_t count = script->rows[sequence];
            for (int32_t i = 0; i < count; i++) {
                tokens[i] = (int32_t)(tn_random(seed, drawn++) % (uint64_t)program->vocabulary);
            }
            if (count > 0) {
                rig_append(rig, sequence, tokens, count, sequence % 2);
            }
            for (int32_t i = 0; i < count; i++) { /* two rows in three; none of some sequences */
                if (result->per_output && (i + sequence) % 3 != 1) {
                    rig_want(rig, i, false);
                }
            }
        }
        const int32_t rows = result->per_output ? rig->step.output_count : rig->step.token_count;
        tine_error error;
        require_ok(rig_run(out + written * result->width, rows, rig, &error));
        written += rows;
    }
    free(tokens);
    return written;
}

/* The worst row's distance. One wild element would hide in a wide row, so it counts too. */
static double worst_distance(size_t *where, const float *actual, const float *expected, size_t rows,
                             size_t width) {
    double worst = 0;
    for (size_t row = 0; row < rows; row++, actual += width, expected += width) {
        double squares = 0;
        double errors = 0;
        for (size_t i = 0; i < width; i++) {
            squares += (double)expected[i] * expected[i];
            errors += pow((double)actual[i] - expected[i], 2);
        }
        double distance = sqrt(errors / squares);
        for (size_t i = 0; i < width; i++) {
            const double size = sqrt(squares / (double)width) + fabsf(expected[i]);
            distance = fmax(distance, fabsf(actual[i] - expected[i]) / size / 4);
        }
        distance = isfinite(errors) ? distance : INFINITY;
        *where = distance > worst ? row : *where;
        worst = fmax(worst, distance);
    }
    return worst;
}

typedef struct forcing {
    tn_op_kind op;
    int turn;
    int most_candidates;
    char chosen[600];
} forcing;

static int force(const tn_choice *candidates, int count, int estimated, void *user) {
    forcing *forced = user;
    if (candidates->problem.op != (int32_t)forced->op) {
        return estimated;
    }
    forced->most_candidates = TN_MAX(forced->most_candidates, count);
    const tn_choice *choice = &candidates[forced->turn % count];
    const int32_t *parameter = choice->config.parameter;
    const size_t used = strlen(forced->chosen);
    snprintf(forced->chosen + used, sizeof forced->chosen - used, " %d:%s(%d,%d,%d,%d)",
             choice->problem.rows, choice->kernel->name, parameter[0], parameter[1], parameter[2],
             parameter[3]);
    return forced->turn % count;
}

/* Runs alternate between two inputs, so that what a kernel fails to write is wrong, not stale. */
typedef struct expectation {
    const tn_program *program;
    tn_limits limits;
    size_t rows;
    size_t width;
    float *expected[2];
    float *actual;
    float *repeated;
} expectation;

static int compare_target(tine_device device, const char *target, const expectation *expect,
                          const kernel_case *test) {
    test_rig rig;
    tine_error error;
    if (rig_open(&rig, device, target, 3, &error) == TINE_UNSUPPORTED) {
        printf("skipped %s on %s: %s\n", test->name, target, error.message);
        return 0;
    }
    require(rig.engine.device);
    require_ok(rig_prepare(&rig, expect->program, expect->limits, &error));
    int failures = 0;
    forcing forced = {.op = test->op, .most_candidates = 1};
    for (; forced.turn < forced.most_candidates; forced.turn++) {
        forced.chosen[0] = '\0';
        tn_engine_set_chooser(&rig.engine, (tn_chooser){force, .user = &forced});
        const int input = forced.turn % 2;
        play(expect->actual, &rig, test->script, input);
        size_t row = 0;
        const double distance = worst_distance(&row, expect->actual, expect->expected[input],
                                               expect->rows, expect->width);
        play(expect->repeated, &rig, test->script, input);
        const bool repeats = memcmp((void *)expect->actual, (void *)expect->repeated,
                                    expect->rows * expect->width * sizeof(float)) == 0;
        if (distance > test->tolerance || !repeats) {
            printf("FAILED %s on %s: off by %.3g at row %zu%s; rows:kernel were%s\n", test->name,
                   target ? target : "the best target", distance, row,
                   repeats ? "" : ", and a second run differs", forced.chosen);
            failures++;
        }
    }
    rig_close(&rig);
    return failures;
}

int compare_with_ref(tine_device device, tn_builder *builder, const kernel_case *test) {
    tn_program program;
    tine_error error;
    require_ok(tn_build_finish(&program, builder, &error));
    expectation expect = {.program = &program, .width = program.values[program.result].width};
    expect.limits = limits_of(test->script, &expect.rows);
    const size_t count = expect.rows * expect.width;
    require(count > 0);
    float *arrays = calloc(4 * count, sizeof *arrays);
    require(arrays);
    expect.actual = arrays + 2 * count;
    expect.repeated = arrays + 3 * count;

    test_rig ref;
    require_ok(rig_open(&ref, TINE_DEVICE_REF, NULL, 1, &error));
    require_ok(rig_prepare(&ref, &program, expect.limits, &error));
    for (int input = 0; input < 2; input++) {
        expect.expected[input] = arrays + input * count;
        expect.rows = play(expect.expected[input], &ref, test->script, input);
    }
    rig_close(&ref);

    const char *const *targets = tn_backend_for(device)->targets;
    int failures = targets ? 0 : compare_target(device, NULL, &expect, test);
    for (; targets && *targets; targets++) {
        failures += compare_target(device, *targets, &expect, test);
    }
    free(arrays);
    tn_program_free(&program);
    return failures;
}
