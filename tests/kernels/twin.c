/* Kernels that round their input to 8 bits, against scalar code that rounds it alike. */
#include <stdio.h>

#include "kernels/cases.h"
#include "support/rig.h"

enum {
    HEIGHT = 40,
    MOST_ROWS = 5,
    MOST_COLUMNS = 1280,
};

/* Far below the 4e-3 that the rounding itself makes. */
#define TWIN_TOLERANCE 2e-4

static void round_row(float *row, int32_t columns) {
    for (float *block = row; block < row + columns; block += TN_CODE_BLOCK) {
        float greatest = 0;
        for (int i = 0; i < TN_CODE_BLOCK; i++) {
            greatest = fmaxf(greatest, fabsf(block[i]));
        }
        for (int i = 0; i < TN_CODE_BLOCK; i++) {
            block[i] = rintf(block[i] * (127 / greatest)) * (greatest / 127);
        }
    }
}

/* Row i is for token i. The program's weights are its table, its matrix and, unless it makes
 * logits, its residual's table. The two terms that logits take are as good as no rounding. */
static void multiply_alike(double out[MOST_ROWS][HEIGHT], const tn_program *program, bool logits) {
    const int32_t columns = program->weights[0].columns;
    float input[MOST_COLUMNS];
    float weights[MOST_COLUMNS];
    float room[3 * MOST_COLUMNS];
    require(columns <= MOST_COLUMNS && tn_weight_room(columns) <= sizeof room);
    for (int32_t row = 0; row < MOST_ROWS; row++) {
        tn_weight_read(input, TN_F32, &program->weights[0], row, 1, room);
        float residual[HEIGHT] = {0};
        if (!logits) {
            round_row(input, columns);
            tn_weight_read(residual, TN_F32, &program->weights[2], row, 1, room);
        }
        for (int32_t column = 0; column < HEIGHT; column++) {
            tn_weight_read(weights, TN_F32, &program->weights[1], column, 1, room);
            out[row][column] = residual[column];
            for (int32_t i = 0; i < columns; i++) {
                out[row][column] += (double)weights[i] * input[i];
            }
        }
    }
}

typedef struct turn {
    int index; /* among the candidates that quantise */
    bool found;
} turn;

static int pick(const tn_choice *candidates, int count, int estimated, void *user) {
    turn *own = user;
    for (int i = 0, seen = 0; i < count; i++) {
        if (tn_quantises_input(&candidates[i]) && seen++ == own->index) {
            own->found = true;
            return i;
        }
    }
    return estimated;
}

/* Adds to `runs`, and gives the worst row's relative L2 distance in any of them. */
static double worst_distance(int *runs, test_rig *rig, double expected[MOST_ROWS][HEIGHT],
                             int32_t rows) {
    static const int32_t tokens[MOST_ROWS] = {0, 1, 2, 3, 4};
    double worst = 0;
    for (int index = 0;; index++, ++*runs) {
        turn own = {index, false};
        tn_engine_set_chooser(&rig->engine, (tn_chooser){pick, .user = &own});
        rig->lengths[0] = 0;
        rig_append(rig, 0, tokens, rows, 0);
        float actual[MOST_ROWS * HEIGHT];
        tine_error error;
        require_ok(rig_run(actual, rows, rig, &error));
        if (!own.found) {
            return worst;
        }
        for (int32_t row = 0; row < rows; row++) {
            double errors = 0;
            double squares = 0;
            for (int32_t i = 0; i < HEIGHT; i++) {
                errors += pow(actual[row * HEIGHT + i] - expected[row][i], 2);
                squares += pow(expected[row][i], 2);
            }
            worst = isfinite(errors) ? fmax(worst, sqrt(errors / squares)) : INFINITY;
        }
    }
}

static int check_format(int *runs, tine_device device, const char *target, format_case test,
                        bool logits) {
    test_rig rig;
    tine_error error;
    if (rig_open(&rig, device, target, 2, &error) == TINE_UNSUPPORTED) {
        return 0;
    }
    tn_builder builder = {0};
    const int32_t stream = embed_tokens(&builder, test.width, TN_F32);
    tn_linear linear =
        normed_linear(&builder, TN_NORM_NONE, test.width, HEIGHT, test.format, false);
    if (logits) {
        tn_build_scores(&builder, stream, linear);
    } else {
        linear.residual = embed_tokens(&builder, HEIGHT, TN_F32);
        tn_build_linear(&builder, stream, linear);
    }
    tn_program program;
    require_ok(tn_build_finish(&program, &builder, &error));
    double expected[MOST_ROWS][HEIGHT];
    multiply_alike(expected, &program, logits);
    const tn_limits limits = {
        .tokens = MOST_ROWS, .sequences = 1, .outputs = 1, .context = MOST_ROWS};
    require_ok(rig_prepare(&rig, &program, limits, &error));
    const double worst = fmax(worst_distance(runs, &rig, expected, 1),
                              worst_distance(runs, &rig, expected, MOST_ROWS));
    rig_close(&rig);
    tn_program_free(&program);
    if (worst > TWIN_TOLERANCE) {
        printf("FAILED %s%s on %s: off by %.3g\n", tn_format_name(test.format).text,
               logits ? " logits" : "", target ? target : "the best target", worst);
    }
    return worst > TWIN_TOLERANCE;
}

void matches_a_twin_that_quantises_alike(void **state) {
    const tine_device device = device_of(state);
    int failures = 0;
    int runs = 0;
    for (const format_case *each = quantised_formats; each->width > 0; each++) {
        for (int logits = 0; logits < 2; logits++) {
            const char *const *targets = tn_backend_for(device)->targets;
            failures += targets ? 0 : check_format(&runs, device, NULL, *each, logits);
            for (; targets && *targets; targets++) {
                failures += check_format(&runs, device, *targets, *each, logits);
            }
        }
    }
    assert_int_equal(failures, 0);
    if (runs == 0) {
        assert_int_not_equal(device, TINE_DEVICE_CPU);
        skip(); /* this back end has no such kernel */
    }
}
