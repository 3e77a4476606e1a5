/* Every kernel and config of a back end against `ref`, at odd sizes and at aligned ones. */
#include "base/memory.h"
#include "kernels/compare.h"
#include "support/device_test.h"

/* bfloat16 rounds by up to 2^-9, and a value here is rounded a handful of times. */
#define ROUNDING_TOLERANCE 0.015

enum {
    VOCABULARY = 211,
};

#define ONES_8 1, 1, 1, 1, 1, 1, 1, 1

static tine_device device_of(void **state) {
    return *(tine_device *)*state;
}

static int32_t embed_tokens(tn_builder *builder, int32_t width, tn_format format) {
    return tn_build_embed(builder, tn_embed_of(seeded_table(builder, VOCABULARY, width, format)));
}

static tn_linear normed_linear(tn_builder *builder, tn_norm_kind norm, int32_t in, int32_t rows,
                               tn_format format, bool bias) {
    const int32_t weight = seeded_matrix(builder, rows, in, format);
    tn_linear linear = tn_linear_of(weight, bias ? seeded_bias(builder, rows, format) : TN_NONE);
    linear.norm = seeded_norm(builder, norm, in, format);
    return linear;
}

static void embeds_exactly(void **state) {
    static const script_step script[] = {{{1}}, {{5, 0, 70}}, {{1, 1, 1}}, {{0}}};
    const kernel_case test = {"embed", TN_OP_EMBED, script, 1e-6};
    int failures = 0;
    for (int index = 0; index < 2 * TN_FLOAT_FORMAT_COUNT; index++) {
        const tn_format format = (tn_format)(index / 2);
        const int32_t width = index % 2 ? 77 : 256;
        tn_builder builder = {0};
        tn_embed embed = tn_embed_of(seeded_table(&builder, VOCABULARY, width, format));
        embed.positions = index % 3 ? seeded_table(&builder, 71, width, TN_F32) : TN_NONE;
        tn_build_embed(&builder, embed);
        failures += compare_with_ref(device_of(state), &builder, &test);
    }
    assert_int_equal(failures, 0);
}

/* A normed product from `width` to `inner`, and, if `back`, one back onto the residual. */
typedef struct linear_case {
    const char *name;
    tn_format format;
    int32_t width;
    int32_t inner;
    tn_norm_kind norm;
    tn_activation activation;
    bool gated;
    bool bias;
    bool back;
    bool gathers;
} linear_case;

static const script_step every_row_bucket[] = {
    {{1}},  {{0, 1}}, {{2}},        {{1, 1, 1}}, {{7}},    {{ONES_8}},
    {{13}}, {{29}},   {{1, 0, 40}}, {{131}},     {{1, 1}}, {{0}},
};

static const script_step few_rows[] = {{{1}}, {{1, 1, 1}}, {{11}}, {{37}}, {{0}}};

static int check_linear(tine_device device, const linear_case *test, const script_step *script) {
    tn_builder builder = {0};
    const int32_t stream = embed_tokens(&builder, test->width, test->format);
    tn_linear first = normed_linear(&builder, test->norm, test->width,
                                    test->inner * (test->gated ? 2 : 1), test->format, test->bias);
    first.activation = test->activation;
    first.gated = test->gated;
    first.gathers = test->gathers && !test->back;
    const int32_t inner = tn_build_linear(&builder, stream, first);
    if (test->back) {
        tn_linear second = normed_linear(&builder, TN_NORM_NONE, test->inner, test->width,
                                         test->format, test->bias);
        second.residual = stream;
        second.gathers = test->gathers;
        tn_build_linear(&builder, inner, second);
    }
    return compare_with_ref(device, &builder,
                            &(kernel_case){test->name, TN_OP_LINEAR, script, ROUNDING_TOLERANCE});
}

static void multiplies_at_odd_sizes(void **state) {
    static const linear_case cases[] = {
        {"plain", TN_BF16, 77, 53, TN_NORM_RMS, .activation = TN_ACTIVATION_NONE},
        {"layer norm", TN_F32, 93, 131, TN_NORM_LAYER, TN_ACTIVATION_GELU_TANH, .bias = true},
        {"gated", TN_F16, 70, 45, TN_NORM_RMS, TN_ACTIVATION_SILU, .gated = true, .bias = true},
        {"gathered", TN_BF16, 72, 104, TN_NORM_LAYER, TN_ACTIVATION_RELU, .gathers = true},
        {"residual", TN_BF16, 67, 150, TN_NORM_RMS, TN_ACTIVATION_SILU, true, .back = true},
        {"residual f16", TN_F16, 88, 136, TN_NORM_LAYER, TN_ACTIVATION_GELU, false, true,
         .back = true},
        {"residual f32", TN_F32, 51, 99, TN_NORM_RMS, TN_ACTIVATION_GELU, true, true, true, true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_linear(device_of(state), &cases[i], every_row_bucket);
    }
    assert_int_equal(failures, 0);
}

static void multiplies_at_aligned_sizes(void **state) {
    static const linear_case cases[] = {
        {"aligned", TN_BF16, 256, 192, TN_NORM_RMS, TN_ACTIVATION_SILU, true, false, true, true},
        {"aligned f16", TN_F16, 128, 256, TN_NORM_RMS, TN_ACTIVATION_SILU, true, true, true, false},
        {"aligned f32", TN_F32, 128, 64, TN_NORM_LAYER, TN_ACTIVATION_GELU_TANH, false, true, true,
         false},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_linear(device_of(state), &cases[i], every_row_bucket);
    }
    assert_int_equal(failures, 0);
}

static void multiplies_long_rows(void **state) {
    static const linear_case cases[] = {
        {"long", TN_BF16, 2560, 80, TN_NORM_RMS, TN_ACTIVATION_SILU, true, .back = true},
        {"long odd", TN_BF16, 56, 4616, TN_NORM_LAYER, .bias = true, .back = true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_linear(device_of(state), &cases[i], few_rows);
    }
    assert_int_equal(failures, 0);
}

static void makes_logits_from_a_tied_table(void **state) {
    const kernel_case test = {"head", TN_OP_LINEAR, every_row_bucket, ROUNDING_TOLERANCE};
    int failures = 0;
    for (int format = 0; format < TN_FLOAT_FORMAT_COUNT; format++) {
        const int32_t width = format == TN_F16 ? 61 : 128;
        tn_builder builder = {0};
        const int32_t table = seeded_matrix(&builder, 307, width, (tn_format)format);
        const int32_t stream = tn_build_embed(&builder, tn_embed_of(table));
        tn_linear head = tn_linear_of(table, TN_NONE);
        head.norm = seeded_norm(&builder, TN_NORM_RMS, width, (tn_format)format);
        head.gathers = true;
        tn_build_head(&builder, stream, head);
        failures += compare_with_ref(device_of(state), &builder, &test);
    }
    assert_int_equal(failures, 0);
}

typedef struct attention_case {
    const char *name;
    tn_format format;
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t rotary_size;
    int32_t window;
    bool head_norms;
} attention_case;

static int32_t some_rotary(tn_builder *builder, int32_t size) {
    tn_rotary rotary = {.size = size, .scale = 1.1f};
    for (int32_t i = 0; i < size / 2; i++) {
        rotary.frequencies[0][i] = powf(1000, -2.0f * (float)i / (float)size);
        rotary.frequencies[1][i] = rotary.frequencies[0][i] / 3;
    }
    return size ? tn_build_rotary(builder, &rotary) : TN_NONE;
}

/* Two attention ops, of which the second is checked: its place in a page is not the start. */
static int check_attention(tine_device device, const attention_case *test,
                           const script_step *script) {
    const int32_t width = 32;
    const tn_norm_kind head_norm = test->head_norms ? TN_NORM_RMS : TN_NORM_NONE;
    tn_builder builder = {0};
    const int32_t stream = embed_tokens(&builder, width, test->format);
    tn_attention attention = tn_attention_of(1, 1, test->head_size);
    attention.rotary = some_rotary(&builder, test->rotary_size);
    for (int layer = 0; layer < 2; layer++) {
        const int32_t rows = (attention.heads + 2 * attention.kv_heads) * test->head_size;
        const tn_linear project =
            normed_linear(&builder, TN_NORM_LAYER, width, rows, test->format, true);
        attention.query_norm = seeded_norm(&builder, head_norm, test->head_size, test->format);
        attention.key_norm = seeded_norm(&builder, head_norm, test->head_size, test->format);
        tn_build_attention(&builder, tn_build_linear(&builder, stream, project), attention);
        attention.heads = test->heads;
        attention.kv_heads = test->kv_heads;
        attention.window = test->window;
    }
    return compare_with_ref(
        device, &builder, &(kernel_case){test->name, TN_OP_ATTENTION, script, ROUNDING_TOLERANCE});
}

static void attends_in_mixed_steps(void **state) {
    static const script_step script[] = {
        {{1}},       {{1}},
        {{61, 3}},   {{1, 1}},
        {{1, 1, 1}}, {{1, 70, 0, 17}},
        {{0, 1}},    {{1, 1, 1, 1, 1}},
        {{75}},      {{1, 0, 0, 1}},
        {{0}},
    };
    static const attention_case cases[] = {
        {"tiny heads", TN_F32, 3, 3, 10, .rotary_size = 0},
        {"odd group", TN_BF16, 6, 2, 22, 22, .window = 37, .head_norms = true},
        {"part rotary", TN_F16, 7, 1, 64, 24, .window = 16},
        {"head of 80", TN_BF16, 2, 2, 80, 80, .window = 1},
        {"head of 96", TN_BF16, 2, 1, 96, 96, .window = 64},
        {"head of 128", TN_BF16, 8, 2, 128, 128, .head_norms = true},
        {"head of 256", TN_BF16, 2, 1, 256, 256, .head_norms = true},
        {"wide group", TN_BF16, 19, 1, 32, .rotary_size = 32},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_attention(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

static void attends_over_long_contexts(void **state) {
    static const script_step script[] = {
        {{255}}, {{1}}, {{1, 2}}, {{300}}, {{1}}, {{1, 1}}, {{3, 1}}, {{0}},
    };
    static const attention_case cases[] = {
        {"long", TN_BF16, 2, 1, 64, .rotary_size = 64},
        {"long window", TN_BF16, 1, 1, 128, 128, .window = 200},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_attention(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

/* Vendors' kernels are offered only for steps of many rows, which these mostly are. */
static void attends_over_long_prompts(void **state) {
    static const script_step script[] = {
        {{259}}, {{1, 133, 1}}, {{141}}, {{1, 1, 1}}, {{0, 1, 191}}, {{67, 58, 64, 130}}, {{0}},
    };
    static const attention_case cases[] = {
        {"long prompts", TN_BF16, 4, 1, 128, 128, .head_norms = true},
        {"long prompts in a window", TN_BF16, 6, 2, 40, 40, .window = 150},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_attention(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

static void attends_for_many_sequences(void **state) {
    static const script_step script[] = {
        {{70, 2, 3, 4, 5, 6, 7, 8, ONES_8, ONES_8, ONES_8, 9}},
        {{ONES_8, ONES_8, ONES_8, ONES_8, 1}},
        {{ONES_8, 0, 1}},
        {{0}},
    };
    const attention_case test = {"many", TN_BF16, 4, 2, 64, .rotary_size = 64};
    assert_int_equal(check_attention(device_of(state), &test, script), 0);
}

typedef struct rota {
    int turn;
    int turns;
} rota;

static int take_turns(const tn_choice *candidates, int count, int estimated, void *user) {
    rota *attention = user;
    if (candidates->problem.op != TN_OP_ATTENTION) {
        return estimated;
    }
    attention->turns = TN_MAX(attention->turns, count);
    return attention->turn % count;
}

enum {
    STALE_HEAD = 64,
    STALE_ROWS = 256,
};

/* Adds `rows` of one token to a sequence, and counts the NaNs that come out. */
static int count_nans(test_rig *rig, int32_t sequence, int32_t token, int32_t rows) {
    static float out[STALE_ROWS * STALE_HEAD];
    int32_t tokens[STALE_ROWS];
    for (int32_t i = 0; i < rows; i++) {
        tokens[i] = token;
    }
    tine_error error;
    rig_append(rig, sequence, tokens, rows, 0);
    require_ok(rig_run(out, rows, rig, &error));
    int count = 0;
    for (int32_t i = 0; i < rows * STALE_HEAD; i++) {
        count += isnan(out[i]) != 0;
    }
    return count;
}

/* Masking a score does not stop a NaN among the values, which any page may have been left with. */
static void attends_past_stale_nans(void **state) {
    static const float embeddings[] = {1, NAN};
    const tn_weight table = {2, 1, TN_F32, .part_count = 1,
                             .parts = &(tn_weight_part){embeddings, TN_F32, .rows = 2}};
    tn_builder builder = {0};
    const int32_t stream = tn_build_embed(&builder, tn_embed_of(tn_build_weight(&builder, table)));
    const tn_linear project =
        normed_linear(&builder, TN_NORM_RMS, 1, 3 * STALE_HEAD, TN_BF16, false);
    const tn_attention attention = tn_attention_of(1, 1, STALE_HEAD);
    tn_build_attention(&builder, tn_build_linear(&builder, stream, project), attention);
    tn_program program;
    test_rig rig;
    tine_error error;
    require_ok(tn_build_finish(&program, &builder, &error));
    require_ok(rig_open(&rig, device_of(state), NULL, 1, &error));
    const tn_limits limits = {STALE_ROWS, .sequences = 2, .outputs = 2, .context = STALE_ROWS};
    require_ok(rig_prepare(&rig, &program, limits, &error));
    for (rota forced = {.turns = 1}; forced.turn < forced.turns; forced.turn++) {
        tn_engine_set_chooser(&rig.engine, (tn_chooser){take_turns, .user = &forced});
        for (int32_t clean = 0; clean < 2; clean++) {
            rig.lengths[0] = rig.lengths[1] = 0;
            assert_int_equal(count_nans(&rig, 0, 1, STALE_ROWS), STALE_ROWS * STALE_HEAD);
            assert_int_equal(count_nans(&rig, 1, 1, STALE_ROWS), STALE_ROWS * STALE_HEAD);
            rig.lengths[clean] = 0;
            assert_int_equal(count_nans(&rig, clean, 0, 131), 0);
            assert_int_equal(count_nans(&rig, clean, 0, 1), 0);
        }
    }
    rig_close(&rig);
    tn_program_free(&program);
}

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(embeds_exactly, &device),
        cmocka_unit_test_prestate(multiplies_at_odd_sizes, &device),
        cmocka_unit_test_prestate(multiplies_at_aligned_sizes, &device),
        cmocka_unit_test_prestate(multiplies_long_rows, &device),
        cmocka_unit_test_prestate(makes_logits_from_a_tied_table, &device),
        cmocka_unit_test_prestate(attends_in_mixed_steps, &device),
        cmocka_unit_test_prestate(attends_over_long_contexts, &device),
        cmocka_unit_test_prestate(attends_over_long_prompts, &device),
        cmocka_unit_test_prestate(attends_for_many_sequences, &device),
        cmocka_unit_test_prestate(attends_past_stale_nans, &device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
