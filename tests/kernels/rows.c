/* The ops that work along a row with no product: embed, merge and gate. */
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
