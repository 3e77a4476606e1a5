/* The linear op, at odd sizes and at aligned ones. */
#include "kernels/cases.h"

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
    first.limit = BINDING_LIMIT;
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

void multiplies_at_odd_sizes(void **state) {
    static const linear_case cases[] = {
        {"plain", TN_BF16, 77, 53, TN_NORM_RMS, .activation = TN_ACTIVATION_NONE},
        {"layer norm", TN_F32, 93, 131, TN_NORM_LAYER, TN_ACTIVATION_GELU_TANH, .bias = true},
        {"gated", TN_F16, 70, 45, TN_NORM_RMS, TN_ACTIVATION_SILU, .gated = true, .bias = true},
        {"gathered", TN_BF16, 72, 104, TN_NORM_LAYER, TN_ACTIVATION_RELU, .gathers = true},
        {"residual", TN_BF16, 67, 150, TN_NORM_RMS, TN_ACTIVATION_SILU, true, .back = true},
        {"residual f16", TN_F16, 88, 136, TN_NORM_LAYER, TN_ACTIVATION_GELU, false, true,
         .back = true},
        {"residual f32", TN_F32, 51, 99, TN_NORM_RMS, TN_ACTIVATION_GELU, true, true, true, true},
        {"no norm", TN_BF16, 75, 41, TN_NORM_NONE, TN_ACTIVATION_SIGMOID, .bias = true},
        {"clamped", TN_F16, 58, 39, TN_NORM_RMS, TN_ACTIVATION_CLAMPED_SILU, true, true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_linear(device_of(state), &cases[i], every_row_bucket);
    }
    assert_int_equal(failures, 0);
}

void multiplies_at_aligned_sizes(void **state) {
    static const linear_case cases[] = {
        {"aligned", TN_BF16, 256, 192, TN_NORM_RMS, TN_ACTIVATION_SILU, true, false, true, true},
        {"aligned f16", TN_F16, 128, 256, TN_NORM_RMS, TN_ACTIVATION_SILU, true, true, true, false},
        {"aligned f32", TN_F32, 128, 64, TN_NORM_LAYER, TN_ACTIVATION_GELU_TANH, false, true, true,
         false},
        {"aligned, no norm", TN_BF16, 128, 256, TN_NORM_NONE, .gathers = true},
        {"aligned, clamped", TN_BF16, 128, 128, TN_NORM_RMS, TN_ACTIVATION_CLAMPED_SILU, true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_linear(device_of(state), &cases[i], every_row_bucket);
    }
    assert_int_equal(failures, 0);
}

void multiplies_long_rows(void **state) {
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

void makes_logits_from_a_tied_table(void **state) {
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
        head.activation = format == TN_F32 ? TN_ACTIVATION_NONE : TN_ACTIVATION_SOFT_CAP;
        head.limit = BINDING_LIMIT;
        tn_build_head(&builder, stream, head);
        failures += compare_with_ref(device_of(state), &builder, &test);
    }
    assert_int_equal(failures, 0);
}

/* A router's product is narrow, and its output is precise with no residual. */
void makes_scores(void **state) {
    const kernel_case test = {"scores", TN_OP_LINEAR, few_rows, ROUNDING_TOLERANCE};
    static const int32_t counts[] = {33, 128, 257};
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(counts); i++) {
        tn_builder builder = {0};
        const int32_t stream = embed_tokens(&builder, 128, TN_BF16);
        tn_build_scores(&builder, stream,
                        normed_linear(&builder, TN_NORM_RMS, 128, counts[i], TN_BF16, i == 0));
        failures += compare_with_ref(device_of(state), &builder, &test);
    }
    assert_int_equal(failures, 0);
}
