/* The one loop that checks every kernel against `ref`. */
#include "kernels/compare.h"

#include <stdio.h>

#include "base/memory.h"
#include "support/rig.h"
#include "support/unit.h"

static int32_t rows_in(const script_step *step) {
    int32_t rows = 0;
    for (int i = 0; i < SCRIPT_SEQUENCES; i++) {
        rows += step->rows[i];
    }
    return rows;
}

/* With a two-way op, each step's sequences are new. */
static bool starts_afresh(const tn_program *program) {
    bool found = false;
    for (int32_t i = 0; i < program->op_count; i++) {
        found = found || program->ops[i].kind == TN_OP_TWO_WAY;
    }
    return found;
}

static tn_limits limits_of(const script_step *script, const tn_program *program,
                           size_t *total_rows) {
    tn_limits limits = {0};
    int32_t lengths[SCRIPT_SEQUENCES] = {0};
    for (; rows_in(script) > 0; script++) {
        if (starts_afresh(program)) {
            memset(lengths, 0, sizeof lengths);
        }
        *total_rows += rows_in(script);
        limits.tokens = TN_MAX(limits.tokens, rows_in(script));
        for (int i = 0; i < SCRIPT_SEQUENCES; i++) {
            lengths[i] = (script->back_to[i] ? script->back_to[i] : lengths[i]) + script->rows[i];
            limits.context = TN_MAX(limits.context, lengths[i]);
            limits.sequences = lengths[i] ? TN_MAX(limits.sequences, i + 1) : limits.sequences;
        }
    }
    limits.tokens = TN_MAX(limits.tokens, limits.sequences);
    limits.outputs = limits.tokens;
    return limits;
}

static bool goes_back(const script_step *script) {
    bool found = false;
    for (; rows_in(script) > 0; script++) {
        for (int i = 0; i < SCRIPT_SEQUENCES; i++) {
            found = found || script->back_to[i] > 0;
        }
    }
    return found;
}

/* Where a row of the results comes from. */
typedef struct origin {
    int step;
    int sequence;
    int32_t position;
} origin;

/* Plays the script on tokens drawn from `seed`, and returns how many rows it wrote to `out`. */
static size_t play(float *out, origin *origins, test_rig *rig, const script_step *script,
                   uint64_t seed) {
    const tn_program *program = rig->engine.program;
    const tn_value *result = &program->values[program->result];
    int32_t *tokens = calloc(rig->engine.limits.tokens, sizeof *tokens);
    require(tokens);
    memset(rig->lengths, 0, sizeof rig->lengths);
    size_t written = 0;
    uint64_t drawn = 0;
    for (int step = 0; rows_in(script) > 0; script++, step++) {
        if (starts_afresh(program)) {
            memset(rig->lengths, 0, sizeof rig->lengths);
        }
        for (int sequence = 0; sequence < SCRIPT_SEQUENCES; sequence++) {
            const int32_t count = script->rows[sequence];
            for (int32_t i = 0; i < count && program->vocabulary > 0; i++) {
                tokens[i] = (int32_t)(tn_random(seed, drawn++) % (uint64_t)program->vocabulary);
            }
            if (script->back_to[sequence] > 0) {
                rig_go_back(rig, sequence, script->back_to[sequence]);
            }
            if (count > 0) {
                rig_append(rig, sequence, tokens, count, sequence % 2);
            }
            for (int32_t i = 0; i < count; i++) { /* two rows in three; none of some sequences */
                const bool wanted =
                    result->per_output &&
                    (script->extras & WANTS_ENDS ? i + 1 == count : (i + sequence) % 3 != 1);
                if (wanted) {
                    rig_want(rig, i, false);
                }
                if (wanted || !result->per_output) {
                    *origins++ = (origin){step, sequence, rig->lengths[sequence] - count + i};
                }
            }
        }
        const int32_t rows = result->per_output ? rig->step.output_count : rig->step.token_count;
        void *extras = add_extras(rig, script->extras, tn_random(seed + 2, step));
        tine_error error;
        require_ok(rig_run(out + written * result->width, rows, rig, &error));
        free(extras);
        written += rows;
    }
    free(tokens);
    return written;
}

/* One wild element would hide in a wide row, so the wildest counts too. */
static double row_distance(size_t *wildest, const float *actual, const float *expected,
                           size_t width) {
    double squares = 0;
    double errors = 0;
    for (size_t i = 0; i < width; i++) {
        squares += (double)expected[i] * expected[i];
        errors += pow((double)actual[i] - expected[i], 2);
    }
    double worst = -1;
    for (size_t i = 0; i < width; i++) {
        const double size = sqrt(squares / (double)width) + fabsf(expected[i]);
        const double off = isfinite(actual[i]) ? fabsf(actual[i] - expected[i]) / size : INFINITY;
        *wildest = off > worst ? i : *wildest;
        worst = fmax(worst, off);
    }
    return isfinite(errors) ? fmax(sqrt(errors / squares), worst / 4) : INFINITY;
}

typedef struct forcing {
    tn_op_kind op;
    int turn;
    int most_candidates;
    bool quantises;
    char chosen[600];
} forcing;

static int force(const tn_choice *candidates, int count, int estimated, void *user) {
    forcing *forced = user;
    if (candidates->problem.op != (int32_t)forced->op) {
        forced->quantises |= tn_quantises_input(&candidates[estimated]);
        return estimated;
    }
    forced->most_candidates = TN_MAX(forced->most_candidates, count);
    const tn_choice *choice = &candidates[forced->turn % count];
    forced->quantises |= tn_quantises_input(choice);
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
    origin *origins; /* by row */
} expectation;

/* Prints a line on each step that has rows beyond the tolerance, and returns how many do. */
static int report_steps(const expectation *expect, const float *expected, const kernel_case *test,
                        double tolerance) {
    int failures = 0;
    for (size_t first = 0, row = 0; first < expect->rows; first = row) {
        const int step = expect->origins[first].step;
        size_t wrong = 0;
        size_t first_wrong = 0;
        size_t worst_at = 0;
        double worst = 0;
        for (; row < expect->rows && expect->origins[row].step == step; row++) {
            const size_t at = row * expect->width;
            size_t column = 0;
            const double distance =
                row_distance(&column, expect->actual + at, expected + at, expect->width);
            if (distance > tolerance && !(test->has_nans && isnan(expected[at]))) {
                first_wrong = wrong++ == 0 ? row : first_wrong;
                worst_at = distance > worst ? at + column : worst_at;
                worst = fmax(worst, distance);
            }
        }
        if (wrong > 0) {
            const origin *start = &expect->origins[first_wrong];
            const origin *peak = &expect->origins[worst_at / expect->width];
            printf(
                "  step %d: %zu of %zu rows are off, from sequence %d position %d on; by %.3g at "
                "sequence %d position %d, whose column %zu is %g, not %g\n",
                step, wrong, row - first, start->sequence, start->position, worst, peak->sequence,
                peak->position, worst_at % expect->width, expect->actual[worst_at],
                expected[worst_at]);
            failures++;
        }
    }
    return failures;
}

static int compare_target(tine_device device, const char *target, const expectation *expect,
                          const kernel_case *test) {
    test_rig rig;
    tine_error error;
    if (rig_open(&rig, device, target, 3, &error) == TINE_UNSUPPORTED) {
        printf("skipped %s on %s: %s\n", test->name, target, error.message);
        return 0;
    }
    require(rig.engine.device);
    rig.takes_snapshots = goes_back(test->script);
    require_ok(rig_prepare(&rig, expect->program, expect->limits, &error));
    int failures = 0;
    forcing forced = {.op = test->op, .most_candidates = 1};
    for (; forced.turn < forced.most_candidates; forced.turn++) {
        forced.chosen[0] = '\0';
        forced.quantises = false;
        tn_engine_set_chooser(&rig.engine, (tn_chooser){force, .user = &forced});
        const int input = forced.turn % 2;
        play(expect->actual, expect->origins, &rig, test->script, input);
        play(expect->repeated, expect->origins, &rig, test->script, input);
        const bool repeats = memcmp((void *)expect->actual, (void *)expect->repeated,
                                    expect->rows * expect->width * sizeof(float)) == 0;
        const int wrong_steps =
            report_steps(expect, expect->expected[input], test,
                         forced.quantises ? QUANTISING_TOLERANCE : test->tolerance);
        if (wrong_steps > 0 || !repeats) {
            printf("FAILED %s on %s: off in the %d steps above%s; rows:kernel were%s\n", test->name,
                   target ? target : "the best target", wrong_steps,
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
    fflush(stdout); /* so that a crash keeps what earlier cases printed */
    require_ok(tn_build_finish(&program, builder, &error));
    expectation expect = {.program = &program, .width = program.values[program.result].width};
    expect.limits = limits_of(test->script, &program, &expect.rows);
    const size_t count = expect.rows * expect.width;
    require(count > 0);
    float *arrays = calloc(4 * count, sizeof *arrays);
    expect.origins = calloc(expect.rows, sizeof *expect.origins);
    require(arrays && expect.origins);
    expect.actual = arrays + 2 * count;
    expect.repeated = arrays + 3 * count;

    test_rig ref;
    require_ok(rig_open(&ref, TINE_DEVICE_REF, NULL, 1, &error));
    ref.takes_snapshots = goes_back(test->script);
    require_ok(rig_prepare(&ref, &program, expect.limits, &error));
    for (int input = 0; input < 2; input++) {
        expect.expected[input] = arrays + input * count;
        expect.rows = play(expect.expected[input], expect.origins, &ref, test->script, input);
    }
    rig_close(&ref);

    const char *const *targets = tn_backend_for(device)->targets;
    int failures = targets ? 0 : compare_target(device, NULL, &expect, test);
    for (; targets && *targets; targets++) {
        failures += compare_target(device, *targets, &expect, test);
    }
    free(arrays);
    free(expect.origins);
    tn_program_free(&program);
    return failures;
}
