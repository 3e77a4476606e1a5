/* The experts op. Rounded scores would pick other experts than `ref` does, so they are looked up
 * in a table. */
#include <math.h>
#include <sys/mman.h>

#include "kernels/cases.h"

typedef enum routing {
    EVEN,
    TIED,   /* few different scores */
    SKEWED, /* expert 1 gets every row, and each third expert none */
    BROKEN, /* some tokens have scores that are NaN or infinite */
} routing;

typedef struct experts_case {
    const char *name;
    tn_format format;
    int32_t width;
    int32_t inner;
    int32_t routed;
    int32_t top_k;
    tn_activation activation;
    routing routing;
    bool shared;
    bool renormalises;
    bool bias;
    bool scales;
    bool residual;
    bool per_output;
    bool ordered;
    const tn_format *down_format; /* if it is not `format` */
} experts_case;

static float score_of(const experts_case *test, int32_t token, int32_t expert) {
    const float score = tn_seeded_value((tn_seeded){(uint64_t)token, 0, 2}, (uint64_t)expert);
    const float broken[] = {NAN, expert % 2 ? NAN : score, INFINITY, -INFINITY};
    switch (expert < test->routed ? test->routing : EVEN) {
    case TIED:
        return roundf(score);
    case SKEWED:
        return expert == 1 ? 2 : score - (expert % 3 == 0 ? 9.0f : 0);
    case BROKEN:
        return token % 8 < 4 ? broken[token % 8] : score;
    default:
        return score;
    }
}

static int32_t look_up_scores(tn_builder *builder, float *table, const experts_case *test) {
    const int32_t count = test->routed + test->shared;
    for (int32_t i = 0; i < VOCABULARY * count; i++) {
        table[i] = score_of(test, i / count, i % count);
    }
    const tn_weight weight = {VOCABULARY, count, TN_F32, .part_count = 1,
                              .parts = &(tn_weight_part){table, TN_F32, .rows = VOCABULARY}};
    return tn_build_embed(builder, tn_embed_of(tn_build_weight(builder, weight)));
}

enum {
    MOST_ORDERED_EXPERTS = 8,
};

/* With orders, each expert has its own, and the first has none. */
static int32_t matrices(tn_builder *builder, const experts_case *test, int32_t rows,
                        int32_t columns, tn_format format) {
    const int32_t count = test->routed + test->shared;
    if (!test->ordered) {
        return seeded_matrix(builder, count * rows, columns, format);
    }
    require(count <= MOST_ORDERED_EXPERTS);
    part_case parts[MOST_ORDERED_EXPERTS + 1] = {{0}};
    for (int32_t expert = 0; expert < count; expert++) {
        parts[expert] = (part_case){format, rows, expert};
    }
    return matrix_of_parts(builder, parts, columns);
}

static int check_experts(tine_device device, const experts_case *test, const script_step *script) {
    const int32_t count = test->routed + test->shared;
    /* A back end drops a weight's pages once it has read them, which only a shared map outlives. */
    const size_t bytes = sizeof(float) * VOCABULARY * count;
    float *table = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(table != MAP_FAILED);
    tn_builder builder = {0};
    int32_t stream = embed_tokens(&builder, test->width, TN_F32);
    int32_t scores = look_up_scores(&builder, table, test);
    int32_t residual = test->residual ? embed_tokens(&builder, test->width, TN_F32) : TN_NONE;
    if (test->per_output) {
        stream = gather_exactly(&builder, stream);
        scores = gather_exactly(&builder, scores);
        residual = test->residual ? stream : TN_NONE;
    }
    tn_experts experts = {scores,
                          test->routed,
                          test->top_k,
                          test->shared,
                          test->renormalises,
                          .activation = test->activation,
                          .limit = BINDING_LIMIT,
                          .residual = residual};
    experts.scales = test->scales ? seeded_vector(&builder, test->routed, 1, 0.5f) : TN_NONE;
    experts.norm = seeded_norm(&builder, TN_NORM_RMS, test->width, TN_BF16);
    experts.up = matrices(&builder, test, 2 * test->inner, test->width, test->format);
    experts.down = matrices(&builder, test, test->width, test->inner,
                            test->down_format ? *test->down_format : test->format);
    experts.up_bias =
        test->bias ? seeded_bias(&builder, count * 2 * test->inner, TN_BF16) : TN_NONE;
    experts.down_bias = test->bias ? seeded_bias(&builder, count * test->width, TN_BF16) : TN_NONE;
    tn_build_experts(&builder, stream, experts);
    const int failures =
        compare_with_ref(device, &builder,
                         &(kernel_case){test->name, TN_OP_EXPERTS, script, ROUNDING_TOLERANCE,
                                        test->routing == BROKEN});
    munmap(table, bytes);
    return failures;
}

static void check_cases(void **state, const experts_case *cases, size_t count,
                        const script_step *script) {
    int failures = 0;
    for (size_t i = 0; i < count; i++) {
        failures += check_experts(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

static const script_step few_rows[] = {{{1}}, {{1, 1, 1}}, {{0, 1}}, {{7}}, {{1, 0, 34}}, {{0}}};

void mixes_experts_at_odd_sizes(void **state) {
    static const experts_case cases[] = {
        {"odd f32", TN_F32, 51, 23, 5, 2, TN_ACTIVATION_SILU, .renormalises = true},
        {"odd f16", TN_F16, 70, 45, 7, 3, TN_ACTIVATION_GELU_TANH, .bias = true, .scales = true},
        {"odd bf16", TN_BF16, 77, 37, 9, 2, TN_ACTIVATION_CLAMPED_SILU, TIED, true, true, true,
         true, true},
        {"odd mxfp4", TN_MXFP4, 96, 160, 5, 2, TN_ACTIVATION_CLAMPED_SILU, .bias = true},
        {"shared alone", TN_BF16, 72, 40, 0, 0, TN_ACTIVATION_SILU, .shared = true,
         .residual = true},
        {"all picked", TN_BF16, 40, 24, 5, 5, TN_ACTIVATION_SILU, TIED},
        {"per output", TN_BF16, 56, 48, 6, 2, TN_ACTIVATION_SILU, .shared = true, .residual = true,
         .per_output = true},
    };
    check_cases(state, cases, TN_COUNT(cases), few_rows);
}

void mixes_experts_at_aligned_sizes(void **state) {
    static const experts_case cases[] = {
        {"aligned bf16", TN_BF16, 256, 128, 8, 2, TN_ACTIVATION_SILU, EVEN, true, true,
         .residual = true},
        {"aligned f16", TN_F16, 128, 64, 8, 2, TN_ACTIVATION_GELU_TANH, .scales = true},
        {"aligned f32", TN_F32, 64, 128, 8, 1, TN_ACTIVATION_SILU, .bias = true},
        {"aligned mxfp4", TN_MXFP4, 256, 128, 32, 4, TN_ACTIVATION_CLAMPED_SILU, EVEN, false, true,
         true, .per_output = true},
        {"wide", TN_BF16, 1088, 64, 5, 2, TN_ACTIVATION_SILU, .renormalises = true},
        {"wide mxfp4", TN_MXFP4, 1056, 32, 5, 2, TN_ACTIVATION_SILU, .shared = true},
        {"wide inner", TN_BF16, 64, 1096, 5, 1, TN_ACTIVATION_GELU_TANH, .bias = true},
        {"wide inner mxfp4", TN_MXFP4, 32, 1088, 5, 1, TN_ACTIVATION_CLAMPED_SILU, .bias = true},
    };
    check_cases(state, cases, TN_COUNT(cases), few_rows);
}

void routes_among_many_experts(void **state) {
    static const experts_case cases[] = {
        {"128 experts", TN_BF16, 64, 16, 128, 8, TN_ACTIVATION_GELU_TANH, EVEN, false, true,
         .scales = true},
        {"257 experts", TN_F16, 24, 16, 257, 31, TN_ACTIVATION_SILU, TIED, .shared = true},
        {"512 experts", TN_BF16, 32, 16, 512, 10, TN_ACTIVATION_SILU, EVEN, true, true},
        {"512 experts, all in the softmax", TN_BF16, 40, 32, 512, 3, TN_ACTIVATION_SILU},
    };
    check_cases(state, cases, TN_COUNT(cases), few_rows);
}

void mixes_experts_in_every_row_bucket(void **state) {
    static const script_step script[] = {
        {{1}}, {{2}}, {{1, 1, 1}}, {{ONES_8}}, {{13}}, {{29}}, {{0, 70}}, {{1, 0, 270}}, {{0}},
    };
    static const experts_case cases[] = {
        {"skewed", TN_BF16, 128, 64, 12, 2, TN_ACTIVATION_SILU, SKEWED, .renormalises = true},
        {"skewed and odd", TN_F16, 35, 21, 40, 4, TN_ACTIVATION_SILU, SKEWED, true, .bias = true},
        {"skewed mxfp4", TN_MXFP4, 64, 64, 7, 2, TN_ACTIVATION_CLAMPED_SILU, SKEWED, false, true,
         true, .residual = true},
    };
    check_cases(state, cases, TN_COUNT(cases), script);
}

/* The other rows of the step must still be right. */
void routes_past_nan_scores(void **state) {
    static const experts_case cases[] = {
        {"NaN scores", TN_BF16, 64, 32, 6, 3, TN_ACTIVATION_SILU, BROKEN, .shared = true},
        {"many NaN scores", TN_BF16, 24, 16, 130, 8, TN_ACTIVATION_SILU, BROKEN, .scales = true},
    };
    check_cases(state, cases, TN_COUNT(cases), few_rows);
}

/* Each format goes up, with the next one going down. */
void mixes_quantised_experts(void **state) {
    static const script_step script[] = {{{1}}, {{1, 1, 1}}, {{17}}, {{0}}};
    static const tn_format floats = TN_BF16;
    static const tn_format codes = Q6_K;
    static const experts_case cases[] = {
        {"floats down", Q4_K, 288, 37, 5, 2, TN_ACTIVATION_SILU, .down_format = &floats},
        {"floats up", TN_F16, 51, 288, 5, 2, TN_ACTIVATION_SILU, .down_format = &codes},
    };
    check_cases(state, cases, TN_COUNT(cases), few_rows);
    int failures = 0;
    for (const format_case *each = quantised_formats; each->width > 0; each++) {
        const tn_format_text name = tn_format_name(each->format);
        const bool odd = (each - quantised_formats) % 2;
        const experts_case test = {name.text,
                                   each->format,
                                   odd ? 96 : 64,
                                   odd ? 32 : 64,
                                   4,
                                   2,
                                   TN_ACTIVATION_SILU,
                                   .bias = odd,
                                   .down_format =
                                       &(each[1].width > 0 ? each + 1 : quantised_formats)->format};
        failures += check_experts(device_of(state), &test, script);
    }
    assert_int_equal(failures, 0);
}

void mixes_experts_with_orders(void **state) {
    static const experts_case cases[] = {
        {"orders", GPTQ4, 160, 96, 5, 2, TN_ACTIVATION_SILU, .shared = true, .ordered = true},
    };
    check_cases(state, cases, TN_COUNT(cases), few_rows);
}
