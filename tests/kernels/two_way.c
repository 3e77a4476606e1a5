/* The two-way attention op: each option, on one long sequence and on crowds of short ones. */
#include "kernels/cases.h"

typedef struct two_way_case {
    const char *name;
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t window;
    int32_t rotary_size;
    bool halved;
    bool head_norms;
    bool value_norm;
    int32_t extra_columns;
    tn_format format; /* float32 unless it is set */
} two_way_case;

enum {
    STREAM_WIDTH = 24,
};

static int check_two_way(tine_device device, const two_way_case *test, const script_step *script) {
    tn_builder builder = {0};
    const int32_t size = test->head_size;
    const tn_norm_kind head_norm = test->head_norms ? TN_NORM_RMS : TN_NORM_NONE;
    tn_attention attention = tn_attention_of(test->heads, test->kv_heads, size);
    attention.window = test->window;
    attention.rotary = seeded_rotary(&builder, test->rotary_size, test->halved);
    attention.query_norm = seeded_norm(&builder, head_norm, size, test->format);
    attention.key_norm = seeded_norm(&builder, head_norm, size, test->format);
    attention.value_norm =
        seeded_norm(&builder, test->value_norm ? TN_NORM_RMS : TN_NORM_NONE, size, test->format);
    /* With no bias, the values have little in common, so that a key too many or too few shows. */
    const int32_t rows = (test->heads + 2 * test->kv_heads) * size + test->extra_columns;
    tn_linear project =
        normed_linear(&builder, TN_NORM_LAYER, STREAM_WIDTH, rows, test->format, false);
    project.norm.bias = TN_NONE;
    const int32_t stream = tn_build_feed(&builder, embed_tokens(&builder, STREAM_WIDTH, TN_F32),
                                         STREAM_WIDTH, (tn_feed){0});
    tn_build_two_way(&builder, tn_build_linear(&builder, stream, project), attention);
    const double tolerance = tolerance_on(device, test->format != TN_F32);
    return compare_with_ref(device, &builder,
                            &(kernel_case){test->name, TN_OP_TWO_WAY, script, tolerance});
}

static void check_each(void **state, const two_way_case *cases, size_t count,
                       const script_step *script) {
    int failures = 0;
    for (size_t i = 0; i < count; i++) {
        failures += check_two_way(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

static const script_step mixed_lengths[] = {
    {{1}}, {{2}}, {{7}}, {{1, 1, 1}}, {{64}}, {{17, 1, 65, 33}}, {{131, 3}}, {{1}}, {{0}},
};

void attends_two_way_with_each_head_size(void **state) {
    static const two_way_case cases[] = {
        {"heads of 2", 3, 3, 2},
        {"heads of 18", 3, 3, 18},
        {"heads of 32", 3, 3, 32},
        {"heads of 64", 2, 2, 64},
        {"heads of 72", 3, 3, 72},
        {"heads of 80", 2, 2, 80},
        {"heads of 110", 1, 1, 110},
        {"heads of 128", 2, 2, 128},
        {"bfloat16 weights", 2, 2, 64, .format = TN_BF16},
        {"odd extra columns", 2, 2, 32, .extra_columns = 5},
        {"extra columns", 1, 1, 64, .extra_columns = 64},
    };
    check_each(state, cases, TN_COUNT(cases), mixed_lengths);
}

void attends_two_way_with_grouped_heads(void **state) {
    static const two_way_case cases[] = {
        {"pairs of 64", 4, 2, 64},
        {"threes of 18", 6, 2, 18, .window = 20, .rotary_size = 18},
        {"five of 72", 5, 1, 72, .head_norms = true},
    };
    check_each(state, cases, TN_COUNT(cases), mixed_lengths);
}

void attends_two_way_with_norms(void **state) {
    static const two_way_case cases[] = {
        {"normed heads of 18", 2, 2, 18, .head_norms = true},
        {"normed values", 2, 2, 32, .value_norm = true},
        {"all normed, of 72", 2, 2, 72, .head_norms = true, .value_norm = true},
        {"all normed, of 128", 1, 1, 128, 0, 128, .head_norms = true, .value_norm = true},
    };
    check_each(state, cases, TN_COUNT(cases), mixed_lengths);
}

void attends_two_way_with_rotaries(void **state) {
    static const script_step script[] = {
        {{1}, .extras = FEEDS_ALL | PLACES},
        {{70, 1, 9}},
        {{70, 1, 9}, .extras = FEEDS_ALL | PLACES},
        {{5, 40}, .extras = FEEDS_ALL},
        {{5, 40}, .extras = SHIFTS},
        {{1, 1}, .extras = SHIFTS},
        {{0}},
    };
    static const two_way_case cases[] = {
        {"rotary of 18", 2, 2, 18, .rotary_size = 18},
        {"rotary of 64", 2, 2, 64, .rotary_size = 64},
        {"rotary of 72", 2, 2, 72, .rotary_size = 72},
        {"rotary of 24 in 80", 2, 2, 80, .rotary_size = 24},
        {"halved rotary of 20", 2, 2, 20, 0, 20, .halved = true},
        {"halved rotary of 64", 2, 1, 64, 0, 64, true, true, true},
        {"halved rotary of 72", 2, 2, 72, 0, 72, true, true, true},
        {"halved rotary of 40 in 128", 1, 1, 128, 0, 40, .halved = true},
    };
    check_each(state, cases, TN_COUNT(cases), script);
}

void attends_two_way_in_windows(void **state) {
    static const script_step script[] = {{{1}}, {{9, 1, 66}}, {{300}}, {{3, 130}}, {{0}}};
    static const two_way_case cases[] = {
        {"window of 1", 2, 2, 32, 1},
        {"window of 2", 2, 2, 18, 2},
        {"window of 17", 1, 1, 72, 17},
        {"window of 64", 1, 1, 128, 64},
        {"window of 65", 2, 2, 64, 65, .rotary_size = 64},
        {"window of 200", 1, 1, 32, 200},
        {"window past the end", 1, 1, 18, 100000},
    };
    check_each(state, cases, TN_COUNT(cases), script);
}

void attends_two_way_over_long_sequences(void **state) {
    static const script_step longer[] = {{{801}, .extras = FEEDS_ALL}, {{0}}};
    static const script_step script[] = {
        {{256}, .extras = FEEDS_ALL | PLACES}, {{2, 333, 1}, .extras = FEEDS_ALL}, {{0}}};
    static const two_way_case cases[] = {
        {"long, of 64", 1, 1, 64},
        {"long, of 72", 1, 1, 72, .rotary_size = 72},
        {"long, of 80", 1, 1, 80},
        {"long, of 128", 1, 1, 128},
    };
    check_each(state, cases, TN_COUNT(cases), script);
    check_each(state, &(two_way_case){"longer, of 32", 1, 1, 32}, 1, longer);
}

void attends_two_way_for_many_sequences(void **state) {
    script_step script[] = {
        crowded_step(300, 5, 0), crowded_step(270, 1, 0), crowded_step(37, 40, 0), {{0}}};
    script[0].rows[151] = 140;
    static const two_way_case cases[] = {
        {"many, of 32", 2, 2, 32},
        {"many, of 64 in a window", 2, 1, 64, 9, .rotary_size = 64},
    };
    check_each(state, cases, TN_COUNT(cases), script);
}

/* Scores reach the hundreds. The heads are exact in 16 bits, or rounding would pick other keys. */
void attends_two_way_with_large_scores(void **state) {
    enum {
        HEAD = 64,
        WIDTH = 3 * HEAD
    };
    static float identity[WIDTH][WIDTH];
    for (int i = 0; i < WIDTH; i++) {
        identity[i][i] = 1;
    }
    const tn_weight weight = {WIDTH, WIDTH, TN_F32, .part_count = 1,
                              .parts = &(tn_weight_part){identity, TN_F32, WIDTH, .is_copy = true}};
    tn_builder builder = {0};
    const tn_linear copy = tn_linear_of(tn_build_weight(&builder, weight), TN_NONE);
    tn_attention attention = tn_attention_of(1, 1, HEAD);
    attention.scale = 16;
    tn_build_two_way(&builder,
                     tn_build_linear(&builder, embed_tokens(&builder, WIDTH, TN_BF16), copy),
                     attention);
    const kernel_case test = {"large scores", TN_OP_TWO_WAY, mixed_lengths, ROUNDING_TOLERANCE};
    assert_int_equal(compare_with_ref(device_of(state), &builder, &test), 0);
}

/* Two layers as BERT has them, from given rows to a mean: no store, vocabulary or sample op. */
void runs_a_whole_encoder(void **state) {
    enum {
        WIDTH = 72,
        HEADS = 4,
        INNER = 100,
        PATCH = 27
    };
    const unsigned extras = FEEDS_ALL | LOOKUPS | WANTS_ENDS;
    const script_step script[] = {{{9}, .extras = extras},
                                  crowded_step(21, 30, extras),
                                  {{1}, .extras = extras},
                                  {{9}, .extras = extras},
                                  {{0}}};
    tn_builder builder = {0};
    int32_t stream =
        tn_build_scores(&builder, tn_build_feed(&builder, TN_NONE, PATCH, (tn_feed){0}),
                        normed_linear(&builder, TN_NORM_NONE, PATCH, WIDTH, TN_F32, true));
    stream = tn_build_lookup(&builder, stream,
                             (tn_lookup){seeded_table(&builder, LOOKUP_ROWS, WIDTH, TN_F32)});
    for (int block = 0; block < 4; block++) {
        const bool attends = block % 2 == 0;
        const tn_norm norm = seeded_norm(&builder, TN_NORM_LAYER, WIDTH, TN_F32);
        stream = tn_build_merge(&builder, stream, tn_merge_of(norm, TN_NONE));
        tn_linear up =
            normed_linear(&builder, TN_NORM_NONE, WIDTH, attends ? 3 * WIDTH : INNER, TN_F32, true);
        up.activation = attends ? TN_ACTIVATION_NONE : TN_ACTIVATION_GELU;
        int32_t inner = tn_build_linear(&builder, stream, up);
        if (attends) {
            inner = tn_build_two_way(&builder, inner, tn_attention_of(HEADS, HEADS, WIDTH / HEADS));
        }
        tn_linear down =
            normed_linear(&builder, TN_NORM_NONE, attends ? WIDTH : INNER, WIDTH, TN_F32, true);
        down.residual = stream;
        stream = tn_build_linear(&builder, inner, down);
    }
    tn_linear dense = normed_linear(&builder, TN_NORM_NONE, WIDTH, 19, TN_F32, true);
    dense.activation = TN_ACTIVATION_SOFT_CAP;
    dense.limit = 1;
    tn_build_scores(&builder, tn_build_pool(&builder, stream, (tn_pooling){0}), dense);
    /* Where values are rounded, that happens a dozen times on the way. */
    const kernel_case test = {"encoder", TN_OP_LINEAR, script,
                              2 * tolerance_on(device_of(state), false)};
    assert_int_equal(compare_with_ref(device_of(state), &builder, &test), 0);
}
