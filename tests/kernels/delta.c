/* The delta op: the recurrence, the convolution's memory, and snapshots of both. */
#include "kernels/cases.h"

enum {
    STREAM_WIDTH = 24,
};

typedef enum decay {
    MIXED,
    SLOW, /* remembers hundreds of tokens */
    FAST, /* a page's product of decays is below any float */
} decay;

typedef struct delta_case {
    const char *name;
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_size;
    int32_t value_size;
    int32_t tap_count;
    decay decay;
} delta_case;

static void add_delta(tn_builder *builder, int32_t stream, const delta_case *test) {
    const float centers[] = {[MIXED] = -2, [SLOW] = -6, [FAST] = 2};
    tn_delta delta = {test->key_heads, test->value_heads, test->key_size, test->value_size,
                      test->tap_count};
    const int32_t channels = tn_delta_channels(&delta);
    delta.taps =
        seeded_vector(builder, channels * test->tap_count, 1.5f / (float)test->tap_count, 0.5f);
    delta.log_rates = seeded_vector(builder, test->value_heads, centers[test->decay],
                                    test->decay == MIXED ? 2 : 1);
    delta.time_biases = seeded_vector(builder, test->value_heads, 0.5f, 1);
    delta.norm = seeded_norm(builder, TN_NORM_RMS, test->value_size, TN_BF16);
    delta.norm.epsilon = 0.01f / (float)test->key_size; /* near a head's mean square */
    const int32_t width = channels + test->value_heads * (test->value_size + 2);
    tn_linear project = normed_linear(builder, TN_NORM_RMS, STREAM_WIDTH, width, TN_BF16, false);
    /* This and the taps lean one way. A query at right angles to its key would leave little in its
     * row but rounding errors. */
    project.bias = seeded_vector(builder, width, 0.75f, 0.5f);
    tn_build_delta(builder, tn_build_linear(builder, stream, project), delta);
}

/* A small op comes first, so that the place in a state of the one checked is not the start. */
static void check_cases(void **state, const delta_case *cases, size_t count,
                        const script_step *script) {
    int failures = 0;
    for (const delta_case *test = cases; test < cases + count; test++) {
        tn_builder builder = {0};
        const int32_t stream = embed_tokens(&builder, STREAM_WIDTH, TN_BF16);
        add_delta(&builder, stream, &(delta_case){"first", 1, 1, 8, 8, 4});
        add_delta(&builder, stream, test);
        failures +=
            compare_with_ref(device_of(state), &builder,
                             &(kernel_case){test->name, TN_OP_DELTA, script, ROUNDING_TOLERANCE});
    }
    assert_int_equal(failures, 0);
}

/* By a sequence's length, the rig has some of these steps work in place, and others not. */
void recurs_in_mixed_steps(void **state) {
    static const script_step script[] = {
        {{1}},
        {{1}},
        {{1, 1, 1}},
        {{2, 2}},
        {{1, 1}},
        {{40, 1, 3}},
        {{1, 0, 1, 1}},
        {{150}},
        {{1, 59, 0, 1, 64}},
        {{1, 1, 1, 1, 1}},
        {{0, 0, 0, 0, 17}},
        {{1}},
        {{0}},
    };
    static const delta_case cases[] = {
        {"odd heads", 3, 3, 22, 18, 4, MIXED},     {"grouped heads", 2, 6, 34, 50, 3, SLOW},
        {"one tap", 4, 4, 16, 32, 1, MIXED},       {"two taps", 3, 6, 64, 10, 2, FAST},
        {"heads of 128", 1, 2, 128, 128, 4, SLOW}, {"fast heads of 128", 2, 4, 128, 128, 4, FAST},
    };
    check_cases(state, cases, TN_COUNT(cases), script);
}

void recurs_from_snapshots(void **state) {
    static const script_step script[] = {
        {{200, 62, 64}},
        {{0, 1}},
        {{1, 1}}, /* a decode writes the snapshot of sequence 1 */
        {{0, 3}},
        {{1, 1, 1}, .back_to = {192, 64, 64}},
        {{1, 1, 1}},
        {{70, 5}, .back_to = {64, 64}},
        {{3, 1, 2}, .back_to = {128}},
        {{1, 56}},
        {{0, 2}}, /* this page ends with rows that earlier steps convolved */
        {{1, 4}, .back_to = {0, 128}},
        {{0}},
    };
    static const delta_case cases[] = {
        {"odd snapshots", 2, 4, 26, 38, 4, SLOW},
        {"snapshots of 128", 1, 2, 128, 128, 4, MIXED},
    };
    check_cases(state, cases, TN_COUNT(cases), script);
}
