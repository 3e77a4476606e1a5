/* The ops that work along a row with no product: embed, merge, gate and the like. */
#include "kernels/cases.h"

static const script_step script[] = {{{1}}, {{5, 0, 70}}, {{1, 1, 1}}, {{0, 1}}, {{0}}};

void embeds_exactly(void **state) {
    const kernel_case test = {"embed", TN_OP_EMBED, script, 1e-6};
    int failures = 0;
    for (int index = 0; index < 2 * TN_FLOAT_FORMAT_COUNT; index++) {
        const tn_format format = (tn_format)(index / 2);
        const int32_t width = index % 2 ? 77 : 256;
        tn_builder builder = {0};
        tn_embed embed = tn_embed_of(seeded_table(&builder, VOCABULARY, width, format));
        embed.positions = index % 3 ? seeded_table(&builder, 71, width, TN_F32) : TN_NONE;
        embed.scale = index < 3 ? 1 : 7.3f;
        tn_build_embed(&builder, embed);
        failures += compare_with_ref(device_of(state), &builder, &test);
    }
    assert_int_equal(failures, 0);
}

void embeds_from_quantised_tables(void **state) {
    int failures = 0;
    for (const format_case *each = quantised_formats; each->width > 0; each++) {
        tn_builder builder = {0};
        tn_embed embed = tn_embed_of(seeded_table(&builder, VOCABULARY, each->width, each->format));
        embed.scale = each->width % 64 ? 1 : 7.3f;
        tn_build_embed(&builder, embed);
        const tn_format_text name = tn_format_name(each->format);
        failures += compare_with_ref(device_of(state), &builder,
                                     &(kernel_case){name.text, TN_OP_EMBED, script, 1e-6});
    }
    assert_int_equal(failures, 0);
}

enum {
    SOURCE_WIDTH = 24,
};

typedef enum operand {
    ABSENT,
    PRECISE,
    ROUNDED, /* may be held in 16 bits */
} operand;

static int32_t some_value(tn_builder *builder, operand kind, int32_t width, bool per_output) {
    if (kind == ABSENT) {
        return TN_NONE;
    }
    if (kind == PRECISE) {
        const int32_t value = embed_tokens(builder, width, TN_F32);
        return per_output ? gather_exactly(builder, value) : value;
    }
    tn_linear linear = normed_linear(builder, TN_NORM_RMS, SOURCE_WIDTH, width, TN_BF16, true);
    linear.gathers = per_output;
    return tn_build_linear(builder, embed_tokens(builder, SOURCE_WIDTH, TN_BF16), linear);
}

typedef struct merge_case {
    const char *name;
    int32_t width;
    int32_t norm_width;
    float scale;
    operand input;
    operand other;
    operand residual;
    bool norms[3]; /* of the input, the other and their sum */
    bool per_output;
    bool gathers;
} merge_case;

static int check_merge(tine_device device, const merge_case *test) {
    tn_builder builder = {0};
    tn_norm norms[3];
    for (int i = 0; i < 3; i++) {
        norms[i] = seeded_norm(&builder, test->norms[i] ? TN_NORM_RMS : TN_NORM_NONE,
                               test->norm_width ? test->norm_width : test->width, TN_BF16);
    }
    tn_merge merge = {norms[0], test->norm_width, TN_NONE,    norms[1],
                      norms[2], TN_NONE,          test->scale};
    merge.residual =
        some_value(&builder, test->residual, test->width, test->per_output && !test->gathers);
    merge.other = some_value(&builder, test->other, test->width, test->per_output);
    tn_build_merge(&builder, some_value(&builder, test->input, test->width, test->per_output),
                   merge);
    const bool rounds = test->input == ROUNDED || test->other == ROUNDED;
    return compare_with_ref(
        device, &builder,
        &(kernel_case){test->name, TN_OP_MERGE, script, rounds ? ROUNDING_TOLERANCE : 1e-5});
}

void merges_in_each_form(void **state) {
    static const merge_case cases[] = {
        {"merge: a norm alone", 77, 0, 1, PRECISE, .norms = {true}},
        {"merge: no norm", 130, 0, 0.6f, ROUNDED, ABSENT, PRECISE, .norms = {false}},
        {"merge: onto a residual", 256, 0, 1, ROUNDED, ABSENT, PRECISE, {true}},
        {"merge: three norms", 2816, 0, 1.7f, ROUNDED, PRECISE, PRECISE, {true, true, true}},
        {"merge: three odd norms", 91, 0, 1, PRECISE, ROUNDED, PRECISE, {true, true, true}},
        {"merge: the sum's norm", 45, 0, 1, ROUNDED, ROUNDED, ABSENT, {false, false, true}},
        {"merge: no sum", 64, 0, 1, PRECISE, ABSENT, PRECISE, {false, true, true}},
        {"merge: short runs", 72, 8, 0.7f, ROUNDED, PRECISE, ABSENT, {true}},
        {"merge: odd runs", 120, 40, 1, PRECISE, PRECISE, PRECISE, {true, true, true}},
        {"merge: long runs", 1280, 256, 0.7f, ROUNDED, ABSENT, PRECISE, {true}},
        {"merge: per output", 53, 0, 1, ROUNDED, PRECISE, PRECISE, {true, true}, true},
        {"merge: gathering", 88, 0, 0.6f, ROUNDED, ABSENT, PRECISE, {true}, true, true},
        {"merge: gathering runs", 48, 24, 1, PRECISE, PRECISE, PRECISE, {true}, true, true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_merge(device_of(state), &cases[i]);
    }
    assert_int_equal(failures, 0);
}

void merges_with_layer_norms(void **state) {
    static const struct {
        const char *name;
        int32_t width;
        operand input;
        operand residual;
        bool bias;
        bool per_output;
    } cases[] = {
        {"layer norm: aligned", 384, PRECISE, ABSENT, true},
        {"layer norm: odd", 77, PRECISE, ABSENT, true},
        {"layer norm: narrow", 5, PRECISE, ABSENT, true},
        {"layer norm: no bias", 768, PRECISE, ABSENT, false},
        {"layer norm: wide", 4612, PRECISE, PRECISE, true},
        {"layer norm: rounded", 1152, ROUNDED, PRECISE, true},
        {"layer norm: odd and rounded", 91, ROUNDED, ABSENT, false},
        {"layer norm: per output", 53, PRECISE, PRECISE, true, true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        tn_builder builder = {0};
        const int32_t width = cases[i].width;
        tn_merge merge = tn_merge_of(seeded_norm(&builder, TN_NORM_LAYER, width, TN_F32),
                                     some_value(&builder, cases[i].residual, width, false));
        merge.norm.bias = cases[i].bias ? merge.norm.bias : TN_NONE;
        merge.scale = merge.residual != TN_NONE ? 0.6f : 1;
        tn_build_merge(&builder, some_value(&builder, cases[i].input, width, cases[i].per_output),
                       merge);
        const double tolerance = cases[i].input == ROUNDED ? ROUNDING_TOLERANCE : 1e-5;
        failures += compare_with_ref(device_of(state), &builder,
                                     &(kernel_case){cases[i].name, TN_OP_MERGE, script, tolerance});
    }
    assert_int_equal(failures, 0);
}

typedef struct gate_case {
    const char *name;
    int32_t width;
    int32_t first_column;
    int32_t gates_width;
    operand gates;
    tn_activation activation;
    bool per_output;
    bool gathers;
} gate_case;

void gates_in_each_form(void **state) {
    static const gate_case cases[] = {
        {"gate: aligned", 1280, 256, 1536, ROUNDED, TN_ACTIVATION_SIGMOID},
        {"gate: odd column", 64, 13, 80, ROUNDED, TN_ACTIVATION_SIGMOID},
        {"gate: odd width", 77, 0, 77, PRECISE, TN_ACTIVATION_SILU},
        {"gate: per output", 40, 8, 56, ROUNDED, TN_ACTIVATION_GELU_TANH, true},
        {"gate: gathering", 256, 256, 768, PRECISE, TN_ACTIVATION_NONE, true, true},
        {"gate: odd gathering", 35, 71, 109, ROUNDED, TN_ACTIVATION_SIGMOID, true, true},
    };
    int failures = 0;
    for (const gate_case *test = cases; test < cases + TN_COUNT(cases); test++) {
        tn_builder builder = {0};
        const int32_t gates = some_value(&builder, test->gates, test->gates_width,
                                         test->per_output && !test->gathers);
        tn_build_gate(&builder, some_value(&builder, ROUNDED, test->width, test->per_output),
                      (tn_gate){gates, test->first_column, test->activation});
        failures +=
            compare_with_ref(device_of(state), &builder,
                             &(kernel_case){test->name, TN_OP_GATE, script, ROUNDING_TOLERANCE});
    }
    assert_int_equal(failures, 0);
}

void feeds_in_each_form(void **state) {
    static const script_step steps[] = {
        {{1}, .extras = FEEDS_ALL},
        {{1}},
        {{5, 0, 70}, .extras = FEEDS_SOME},
        {{5, 0, 70}},
        {{5, 0, 70}, .extras = FEEDS_ALL},
        {{5, 0, 70}, .extras = FEEDS_NONE},
        {{1, 1, 1}, .extras = FEEDS_SOME},
        {{1, 1, 1}},
        {{0, 1}, .extras = FEEDS_NONE},
        {{300}, .extras = FEEDS_SOME},
        {{0}},
    };
    static const struct {
        const char *name;
        int32_t width;
        operand input;
        int count;
        tn_feed feeds[3];
    } cases[] = {
        {"feed: no input", 768, ABSENT, 1},
        {"feed: no input, odd", 147, ABSENT, 1, {{5}}},
        {"feed: no input, adding", 40, ABSENT, 1, {{0, true}}},
        {"feed: replacing", 256, PRECISE, 1},
        {"feed: replacing, odd", 77, PRECISE, 1, {{3}}},
        {"feed: adding", 77, PRECISE, 1, {{0, true}}},
        {"feed: three in turn", 64, PRECISE, 3, {{0}, {64, true}, {128, true}}},
        {"feed: three odd ones", 35, PRECISE, 3, {{0}, {70, true}, {35, true}}},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        tn_builder builder = {0};
        int32_t stream = some_value(&builder, cases[i].input, cases[i].width, false);
        for (int feed = 0; feed < cases[i].count; feed++) {
            stream = tn_build_feed(&builder, stream, cases[i].width, cases[i].feeds[feed]);
        }
        failures += compare_with_ref(device_of(state), &builder,
                                     &(kernel_case){cases[i].name, TN_OP_FEED, steps, 1e-6});
    }
    assert_int_equal(failures, 0);
}

void looks_up_in_each_form(void **state) {
    static const script_step steps[] = {
        {{1}, .extras = LOOKUPS},       {{1}},       {{5, 0, 70}, .extras = LOOKUPS}, {{5, 0, 70}},
        {{1, 1, 1}, .extras = LOOKUPS}, {{1, 1, 1}}, {{1, 1, 1}, .extras = LOOKUPS},  {{0}},
    };
    static const struct {
        const char *name;
        int32_t width;
        operand input;
        tn_format format;
    } cases[] = {
        {"lookup: float32", 384, PRECISE, TN_F32},   {"lookup: odd float32", 77, ABSENT, TN_F32},
        {"lookup: bfloat16", 1152, ABSENT, TN_BF16}, {"lookup: odd bfloat16", 35, PRECISE, TN_BF16},
        {"lookup: float16", 64, PRECISE, TN_F16},    {"lookup: odd float16", 18, ABSENT, TN_F16},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        tn_builder builder = {0};
        const int32_t table = seeded_table(&builder, LOOKUP_ROWS, cases[i].width, cases[i].format);
        tn_build_lookup(&builder, some_value(&builder, cases[i].input, cases[i].width, false),
                        (tn_lookup){table});
        failures += compare_with_ref(device_of(state), &builder,
                                     &(kernel_case){cases[i].name, TN_OP_LOOKUP, steps, 1e-5});
    }
    assert_int_equal(failures, 0);
}

void pools_spans_and_joins(void **state) {
    const script_step steps[] = {
        {{1}},
        {{0, 1}},
        {{5, 0, 70}},
        {{1, 1, 1}},
        {{1, 1, 1}, .extras = WANTS_ENDS},
        {{530, 2}, .extras = WANTS_ENDS},
        crowded_step(300, 3, WANTS_ENDS),
        {{0}},
    };
    static const struct {
        const char *name;
        int32_t width;
        int32_t joins;
    } cases[] = {
        {"pool: spans", 384},           {"pool: odd spans", 77},
        {"pool: a join of one", 40, 1}, {"pool: joins of four", 128, 4},
        {"pool: odd joins", 35, 9},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        tn_builder builder = {0};
        tn_build_pool(&builder, some_value(&builder, PRECISE, cases[i].width, false),
                      (tn_pooling){cases[i].joins});
        failures += compare_with_ref(device_of(state), &builder,
                                     &(kernel_case){cases[i].name, TN_OP_POOL, steps, 1e-5});
    }
    assert_int_equal(failures, 0);
}

void adjusts_in_each_form(void **state) {
    static const struct {
        const char *name;
        int32_t width;
        operand input;
        bool scales;
        bool clamps;
        bool per_output;
    } cases[] = {
        {"adjust: precise", 768, PRECISE, true, true},
        {"adjust: precise and odd", 77, PRECISE, true, true},
        {"adjust: only scaling", 35, PRECISE, true, false, true},
        {"adjust: only clamping", 64, PRECISE, false, true},
        {"adjust: narrow", 1152, ROUNDED, true, true},
        {"adjust: narrow and odd", 91, ROUNDED, false, true},
        {"adjust: narrow, per output", 18, ROUNDED, true, false, true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        tn_builder builder = {0};
        const int32_t width = cases[i].width;
        tn_adjust adjust = {TN_NONE, TN_NONE, TN_NONE, TN_NONE};
        if (cases[i].scales) {
            adjust.shifts = seeded_vector(&builder, width, 0, 0.5f);
            adjust.scales = seeded_vector(&builder, width, 1, 0.5f);
        }
        if (cases[i].clamps) {
            adjust.lows = seeded_vector(&builder, width, -0.5f, 0.25f);
            adjust.highs = seeded_vector(&builder, width, 0.75f, 0.25f);
        }
        tn_build_adjust(&builder, some_value(&builder, cases[i].input, width, cases[i].per_output),
                        adjust);
        const double tolerance = cases[i].input == ROUNDED ? ROUNDING_TOLERANCE : 1e-6;
        failures +=
            compare_with_ref(device_of(state), &builder,
                             &(kernel_case){cases[i].name, TN_OP_ADJUST, script, tolerance});
    }
    assert_int_equal(failures, 0);
}

/* What towers do: a product of given or adjusted rows, with a layer norm that may have no bias. */
void multiplies_given_rows(void **state) {
    static const script_step steps[] = {{{1}, .extras = FEEDS_ALL},
                                        {{3}, .extras = FEEDS_ALL},
                                        {{140}, .extras = FEEDS_ALL},
                                        {{0}}};
    static const struct {
        const char *name;
        int32_t width;
        tn_norm_kind norm;
        bool adjusted;
    } cases[] = {
        {"product of given rows", 147, TN_NORM_NONE},
        {"product of given rows, with a norm that has no bias", 128, TN_NORM_LAYER},
        {"product of odd, adjusted rows", 35, TN_NORM_NONE, true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        tn_builder builder = {0};
        const int32_t width = cases[i].width;
        tn_linear linear = normed_linear(&builder, cases[i].norm, width, 91, TN_BF16, true);
        linear.norm.bias = TN_NONE;
        int32_t value = tn_build_linear(
            &builder, tn_build_feed(&builder, TN_NONE, width, (tn_feed){0}), linear);
        if (cases[i].adjusted) {
            const int32_t shifts = seeded_vector(&builder, 91, 0, 0.5f);
            const int32_t scales = seeded_vector(&builder, 91, 1, 0.5f);
            value = tn_build_adjust(&builder, value, (tn_adjust){shifts, scales, TN_NONE, TN_NONE});
            tn_build_linear(&builder, value,
                            normed_linear(&builder, TN_NORM_NONE, 91, 40, TN_BF16, false));
        }
        failures += compare_with_ref(
            device_of(state), &builder,
            &(kernel_case){cases[i].name, TN_OP_LINEAR, steps, ROUNDING_TOLERANCE});
    }
    assert_int_equal(failures, 0);
}
