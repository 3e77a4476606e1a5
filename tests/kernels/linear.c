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

static int check_head(tine_device device, tn_format format, int32_t width,
                      const script_step *script) {
    tn_builder builder = {0};
    const int32_t table = seeded_matrix(&builder, 307, width, format);
    const int32_t stream = tn_build_embed(&builder, tn_embed_of(table));
    tn_linear head = tn_linear_of(table, TN_NONE);
    head.norm = seeded_norm(&builder, TN_NORM_RMS, width, format);
    head.gathers = true;
    head.activation = format == TN_F32 ? TN_ACTIVATION_NONE : TN_ACTIVATION_SOFT_CAP;
    head.limit = BINDING_LIMIT;
    tn_build_head(&builder, stream, head);
    const tn_format_text name = tn_format_name(format);
    return compare_with_ref(device, &builder,
                            &(kernel_case){name.text, TN_OP_LINEAR, script, ROUNDING_TOLERANCE});
}

void makes_logits_from_a_tied_table(void **state) {
    int failures = 0;
    for (tn_format format = 0; format < TN_FLOAT_FORMAT_COUNT; format++) {
        failures +=
            check_head(device_of(state), format, format == TN_F16 ? 61 : 128, every_row_bucket);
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

/* Plain at an odd height, and gated then back onto the residual. */
void multiplies_in_every_quantised_format(void **state) {
    static const script_step script[] = {{{1}}, {{1, 1, 1}}, {{19}}, {{0}}};
    int failures = 0;
    for (const format_case *each = quantised_formats; each->width > 0; each++) {
        const tn_format_text name = tn_format_name(each->format);
        const bool odd = (each - quantised_formats) % 2;
        const linear_case cases[] = {
            {name.text, each->format, each->width, 53, TN_NORM_RMS, .bias = odd, .gathers = !odd},
            {name.text, each->format, odd ? 96 : 128, odd ? 160 : 64, TN_NORM_RMS,
             TN_ACTIVATION_SILU, .gated = true, .bias = !odd, .back = true, .gathers = odd},
        };
        for (size_t i = 0; i < TN_COUNT(cases); i++) {
            failures += check_linear(device_of(state), &cases[i], script);
        }
    }
    assert_int_equal(failures, 0);
}

void multiplies_quantised_in_every_row_bucket(void **state) {
    static const linear_case cases[] = {
        {"buckets, Q4_K", Q4_K, 256, 64, TN_NORM_RMS, TN_ACTIVATION_SILU, true, .back = true},
        {"buckets, Q8_0", Q8_0, 96, 77, TN_NORM_LAYER, TN_ACTIVATION_GELU, .bias = true},
        {"buckets, NVFP4", NVFP4, 64, 45, TN_NORM_RMS, TN_ACTIVATION_CLAMPED_SILU, true, true},
        {"buckets, FP8", FP8, 128, 128, TN_NORM_NONE, .back = true, .gathers = true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_linear(device_of(state), &cases[i], every_row_bucket);
    }
    assert_int_equal(failures, 0);
}

void makes_logits_from_a_quantised_table(void **state) {
    static const format_case cases[] = {{Q6_K, 288}, {Q8_0, 128}, {MLX4, 96}, {FP8, 32}};
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_head(device_of(state), cases[i].format, cases[i].width, few_rows);
    }
    assert_int_equal(failures, 0);
}

typedef struct parts_case {
    const char *name;
    int32_t width;
    part_case parts[4];
    int32_t ops; /* that the builder must make of them */
    bool gated;
    bool bias;
    bool residual;
} parts_case;

static int check_parts(tine_device device, const parts_case *test) {
    tn_builder builder = {0};
    const int32_t stream = embed_tokens(&builder, test->width, TN_F32);
    tn_linear linear = tn_linear_of(matrix_of_parts(&builder, test->parts, test->width),
                                    test->bias ? bias_of_parts(&builder, test->parts) : TN_NONE);
    linear.norm = seeded_norm(&builder, TN_NORM_RMS, test->width, TN_BF16);
    linear.gated = test->gated;
    linear.activation = test->gated ? TN_ACTIVATION_SILU : TN_ACTIVATION_NONE;
    linear.residual = test->residual ? stream : TN_NONE;
    tn_build_linear(&builder, stream, linear);
    assert_int_equal(builder.program.op_count, 1 + test->ops);
    return compare_with_ref(device, &builder,
                            &(kernel_case){test->name, TN_OP_LINEAR, few_rows, ROUNDING_TOLERANCE});
}

void multiplies_by_unlike_parts(void **state) {
    static const parts_case cases[] = {
        {"two formats", 256, {{Q4_K, 128}, {Q4_K, 64}, {Q6_K, 64}}, 2},
        {"floats between", 96, {{Q8_0, 40}, {TN_BF16, 24}, {MLX4, 13}}, 3, .bias = true},
        {"floats last", 64, {{FP8, 8}, {TN_F32, 35}}, 2},
        {"unlike gate and up", 64, {{Q8_0, 48}, {Q4_K, 48}}, 3, .gated = true},
        {"an order", 288, {{GPTQ4, 288, 1}}, 1, .residual = true},
        {"an order, gated", 128, {{GPTQ4, 45, 1}, {GPTQ4, 45, 1}}, 1, true, true},
        {"three orders", 160, {{GPTQ4, 64, 1}, {GPTQ4, 16}, {GPTQ4, 24, 2}}, 3, .bias = true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_parts(device_of(state), &cases[i]);
    }
    assert_int_equal(failures, 0);
}
