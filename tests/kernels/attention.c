/* The attention op: each option, in decode, prefill and mixes of the two, with either cache. */
#include <stdio.h>

#include "kernels/cases.h"
#include "support/rig.h"

typedef struct attention_case {
    const char *name;
    tn_format format;
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t rotary_size;
    int32_t window;
    bool head_norms;
    bool value_norm;
    bool soft_cap;
    bool sinks;
    tn_kv_source source;
    int32_t extra_columns;
    bool sees_ahead;
} attention_case;

enum {
    STREAM_WIDTH = 32,
};

static int32_t add_attention(tn_builder *builder, int32_t stream, const attention_case *test) {
    const int32_t size = test->head_size;
    const tn_norm_kind head_norm = test->head_norms ? TN_NORM_RMS : TN_NORM_NONE;
    tn_attention attention = tn_attention_of(test->heads, test->kv_heads, size);
    attention.rotary = seeded_rotary(builder, test->rotary_size, false);
    attention.sees_ahead = test->sees_ahead;
    attention.window = test->window;
    attention.source = test->source;
    attention.soft_cap = test->soft_cap ? BINDING_LIMIT : 0;
    /* These take a large share of the weight, even from hundreds of keys. */
    attention.sinks = test->sinks ? seeded_vector(builder, test->heads, 4, 2) : TN_NONE;
    attention.query_norm = seeded_norm(builder, head_norm, size, test->format);
    attention.key_norm = seeded_norm(builder, head_norm, size, test->format);
    attention.value_norm =
        seeded_norm(builder, test->value_norm ? TN_NORM_RMS : TN_NORM_NONE, size, test->format);
    const int32_t kinds[] = {[TN_KV_OWN] = 2, [TN_KV_KEYS_ONLY] = 1, [TN_KV_SHARED] = 0};
    const int32_t rows =
        (test->heads + kinds[test->source] * test->kv_heads) * size + test->extra_columns;
    const tn_linear project =
        normed_linear(builder, TN_NORM_LAYER, STREAM_WIDTH, rows, test->format, true);
    return tn_build_attention(builder, tn_build_linear(builder, stream, project), attention);
}

/* An input that was rounded to bfloat16 moves some codes by a step, which is 2^-7 of the largest.
 */
#define NARROW_TOLERANCE 0.03

static int compare_attention(tine_device device, tn_builder *builder, const char *name,
                             const script_step *script) {
    const bool narrow = builder->program.narrow_kv;
    char title[100];
    snprintf(title, sizeof title, "%s with %s KV", name, narrow ? "int8" : "16-bit");
    const double tolerance = narrow ? NARROW_TOLERANCE : ROUNDING_TOLERANCE;
    return compare_with_ref(device, builder,
                            &(kernel_case){title, TN_OP_ATTENTION, script, tolerance});
}

/* A small op comes first, so that the place in a page of the one checked is not the start. */
static int check_with_cache(tine_device device, const attention_case *test,
                            const script_step *script, bool narrow) {
    tn_builder builder = {.program.narrow_kv = narrow};
    int32_t stream = embed_tokens(&builder, STREAM_WIDTH, test->format);
    if (script->extras) {
        stream = tn_build_feed(&builder, stream, STREAM_WIDTH, (tn_feed){0});
    }
    attention_case earlier = *test;
    earlier.heads = earlier.kv_heads = 1;
    earlier.source = TN_KV_OWN;
    add_attention(&builder, stream, &earlier);
    if (test->source == TN_KV_SHARED) {
        earlier.heads = earlier.kv_heads = test->kv_heads;
        add_attention(&builder, stream, &earlier);
    }
    add_attention(&builder, stream, test);
    return compare_attention(device, &builder, test->name, script);
}

static int check_attention(tine_device device, const attention_case *test,
                           const script_step *script) {
    return check_with_cache(device, test, script, false) +
           check_with_cache(device, test, script, true);
}

static const script_step mixed_steps[] = {
    {{1}},       {{1}},
    {{61, 3}},   {{1, 1}},
    {{1, 1, 1}}, {{1, 70, 0, 17}},
    {{0, 1}},    {{1, 1, 1, 1, 1}},
    {{75}},      {{1, 0, 0, 1}},
    {{0}},
};

void attends_in_mixed_steps(void **state) {
    static const attention_case cases[] = {
        {"tiny heads", TN_F32, 3, 3, 10, .rotary_size = 0},
        {"odd group", TN_BF16, 6, 2, 22, 22, .window = 37, .head_norms = true},
        {"part rotary", TN_F16, 7, 1, 64, 24, .window = 16},
        {"head of 80", TN_BF16, 2, 2, 80, 80, .window = 1},
        {"head of 96", TN_BF16, 2, 1, 96, 96, .window = 64},
        {"head of 128", TN_BF16, 8, 2, 128, 128, .head_norms = true},
        {"head of 256", TN_BF16, 2, 1, 256, 256, .head_norms = true},
        {"wide group", TN_BF16, 19, 1, 32, .rotary_size = 32},
        {"soft cap", TN_BF16, 4, 2, 64, 64, .soft_cap = true},
        {"odd soft cap", TN_F16, 3, 1, 18, 18, .window = 30, .soft_cap = true, .sinks = true},
        {"sinks", TN_BF16, 8, 1, 64, 64, .window = 40, .sinks = true},
        {"value norm", TN_BF16, 2, 2, 128, 128, .head_norms = true, .value_norm = true},
        {"keys only", TN_BF16, 4, 2, 42, 20, 0, true, true, .source = TN_KV_KEYS_ONLY},
        {"shared", TN_BF16, 4, 2, 64, 64, .head_norms = true, .source = TN_KV_SHARED},
        {"odd shared", TN_F32, 3, 1, 26, 26, 50, .source = TN_KV_SHARED, .extra_columns = 3},
        {"extra columns", TN_BF16, 4, 2, 64, 16, .head_norms = true, .extra_columns = 256},
        {"odd extra columns", TN_BF16, 2, 1, 64, 64, .extra_columns = 5},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_attention(device_of(state), &cases[i], mixed_steps);
    }
    assert_int_equal(failures, 0);
}

void attends_with_large_heads(void **state) {
    static const script_step script[] = {{{1}}, {{66, 3}}, {{1}}, {{1, 1, 1}}, {{9, 1}}, {{0}}};
    static const attention_case cases[] = {
        {"16 heads of 512", TN_BF16, 16, 2, 512, 512, 0, true, true, .source = TN_KV_KEYS_ONLY},
        {"shared heads of 512", TN_BF16, 2, 1, 512, 128, 0, true, .source = TN_KV_SHARED},
        {"odd large head", TN_BF16, 1, 1, 330, 330, .window = 20},
        {"capped heads of 256", TN_BF16, 2, 1, 256, 64, 40, .soft_cap = true, .extra_columns = 512},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_attention(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

/* The result is the sum of all the ops, which take turns between the two stores. */
static int check_both_stores(tine_device device, bool narrow) {
    static const attention_case layers[] = {
        {"short window", TN_BF16, 2, 1, 64, 64, .window = 9},
        {"full", TN_BF16, 1, 1, 128, 32, .window = 0},
        {"long window", TN_BF16, 2, 2, 64, 64, .window = 70},
        {"full, shared", TN_BF16, 1, 1, 128, 32, .source = TN_KV_SHARED},
        {"short window, shared", TN_BF16, 2, 1, 64, 64, .window = 9, .source = TN_KV_SHARED},
    };
    tn_builder builder = {.program.narrow_kv = narrow};
    const int32_t stream = embed_tokens(&builder, STREAM_WIDTH, TN_BF16);
    int32_t sum = TN_NONE;
    for (size_t i = 0; i < TN_COUNT(layers); i++) {
        const int32_t heads = add_attention(&builder, stream, &layers[i]);
        sum = tn_build_merge(&builder, heads, tn_merge_of((tn_norm){TN_NORM_NONE}, sum));
    }
    return compare_attention(device, &builder, "both stores", mixed_steps);
}

void attends_with_and_without_windows(void **state) {
    assert_int_equal(
        check_both_stores(device_of(state), false) + check_both_stores(device_of(state), true), 0);
}

void attends_over_long_contexts(void **state) {
    static const script_step script[] = {
        {{255}}, {{1}}, {{1, 2}}, {{300}}, {{1}}, {{1, 1}}, {{3, 1}}, {{0}},
    };
    static const attention_case cases[] = {
        {"long", TN_BF16, 2, 1, 64, .rotary_size = 64},
        {"long window", TN_BF16, 1, 1, 128, 128, .window = 200},
        {"long with sinks", TN_BF16, 2, 1, 64, 64, .soft_cap = true, .sinks = true},
        {"long and shared", TN_BF16, 2, 1, 32, 32, .source = TN_KV_SHARED},
        {"long head of 512", TN_BF16, 1, 1, 512, 128, 0, true, true, .source = TN_KV_KEYS_ONLY},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_attention(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

/* Vendors' kernels are offered only for steps of many rows, which these mostly are. */
void attends_over_long_prompts(void **state) {
    static const script_step script[] = {
        {{259}}, {{1, 133, 1}}, {{141}}, {{1, 1, 1}}, {{0, 1, 191}}, {{67, 58, 64, 130}}, {{0}},
    };
    static const attention_case cases[] = {
        {"long prompts", TN_BF16, 4, 1, 128, 128, .head_norms = true},
        {"long prompts in a window", TN_BF16, 6, 2, 40, 40, .window = 150},
        {"long prompts with sinks", TN_BF16, 2, 1, 64, 64, 128, .sinks = true, .extra_columns = 64},
        {"long capped prompts", TN_BF16, 1, 1, 128, 128, .value_norm = true, .soft_cap = true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_attention(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

void attends_for_many_sequences(void **state) {
    static const script_step script[] = {
        {{70, 2, 3, 4, 5, 6, 7, 8, ONES_8, ONES_8, ONES_8, 9}},
        {{ONES_8, ONES_8, ONES_8, ONES_8, 1}},
        {{ONES_8, 0, 1}},
        {{0}},
    };
    const attention_case test = {"many", TN_BF16, 4, 2, 64, .rotary_size = 64};
    assert_int_equal(check_attention(device_of(state), &test, script), 0);
}

#define PICTURED (FEEDS_SOME | PLACES)

/* Pictures in prompts, with steps of text and of decode between them. */
static const script_step pictured_steps[] = {
    {{1}, .extras = PICTURED},
    {{40, 3}, .extras = PICTURED},
    {{1, 1}, .extras = SHIFTS},
    {{1}, .extras = SHIFTS},
    {{1, 1}, .extras = PICTURED | SHIFTS},
    {{30, 9, 5}, .extras = SHIFTS},
    {{30, 9, 5}, .extras = FEEDS_ALL | SHIFTS},
    {{1, 1, 1}},
    {{0}},
};

void rotates_by_places_and_shifts(void **state) {
    static const attention_case cases[] = {
        {"places, odd heads", TN_F32, 3, 1, 22, 22, .window = 37},
        {"places, heads of 64", TN_BF16, 4, 2, 64, .rotary_size = 64},
        {"places, heads of 128", TN_BF16, 2, 1, 128, 128, .head_norms = true},
        {"places, part of 256", TN_BF16, 2, 1, 256, 64, .head_norms = true},
        {"places, shared", TN_BF16, 2, 1, 64, 64, .source = TN_KV_SHARED},
        {"places, seeing ahead", TN_BF16, 2, 1, 64, 64, .sees_ahead = true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_attention(device_of(state), &cases[i], pictured_steps);
    }
    assert_int_equal(failures, 0);
}

void sees_ahead_across_pages(void **state) {
    static const script_step script[] = {
        {{50}, .extras = PICTURED},
        {{160}, .extras = PICTURED},
        {{1}},
        {{3, 70, 1}, .extras = PICTURED},
        {{0}},
    };
    static const attention_case cases[] = {
        {"ahead, odd heads", TN_F32, 3, 1, 18, 18, .sinks = true, .sees_ahead = true},
        {"ahead, heads of 64", TN_BF16, 2, 2, 64, 64, .window = 100, .sees_ahead = true},
        {"ahead, heads of 128", TN_BF16, 2, 1, 128, 128, .soft_cap = true, .sees_ahead = true},
        {"ahead, heads of 128 in a window", TN_BF16, 1, 1, 128, 128, 9, .sees_ahead = true},
        {"ahead, heads of 256", TN_BF16, 2, 1, 256, 256, 40, true, .sees_ahead = true},
        {"ahead, heads of 512", TN_BF16, 1, 1, 512, 128, 0, true, true, .source = TN_KV_KEYS_ONLY,
         .sees_ahead = true},
        {"ahead, shared", TN_BF16, 2, 1, 64, 64, 70, .source = TN_KV_SHARED, .sees_ahead = true},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        /* The CPU has one loop for all sizes, and many targets, so there the caches take turns. */
        failures += device_of(state) == TINE_DEVICE_CPU
                        ? check_with_cache(TINE_DEVICE_CPU, &cases[i], script, i % 2)
                        : check_attention(device_of(state), &cases[i], script);
    }
    assert_int_equal(failures, 0);
}

/* Where the keys are split, and vendors' kernels are offered. */
void sees_ahead_in_long_contexts(void **state) {
    static const script_step script[] = {
        {{300}, .extras = PICTURED}, {{215}, .extras = PICTURED}, {{5}, .extras = PICTURED}, {{0}}};
    static const attention_case cases[] = {
        {"long and ahead", TN_BF16, 1, 1, 64, 64, .sees_ahead = true},
        {"long with places", TN_BF16, 1, 1, 64, 64, .sees_ahead = false},
    };
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        failures += check_with_cache(device_of(state), &cases[i], script, false);
    }
    assert_int_equal(failures, 0);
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
    STALE_HEAD = 128,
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

/* The tuner's trials attend to positions that only `fill_store` wrote. */
static int count_nans_after_fill(test_rig *rig, int32_t sequence) {
    const tn_engine *engine = &rig->engine;
    tine_error error;
    require_ok(engine->backend->fill_store(engine->device, TN_STORE_PAGES,
                                           engine->limits.items[TN_STORE_PAGES], &error));
    rig->lengths[sequence] = STALE_ROWS - 4;
    const int in_prefill = count_nans(rig, sequence, 0, 3);
    return in_prefill + count_nans(rig, sequence, 0, 1);
}

/* Masking a score does not stop a NaN among the values, which any page may have been left with. */
static int check_stale_nans(tine_device device, bool narrow) {
    static const float embeddings[] = {1, NAN};
    const tn_weight table = {2, 1, TN_F32, .part_count = 1,
                             .parts = &(tn_weight_part){embeddings, TN_F32, .rows = 2}};
    tn_builder builder = {.program.narrow_kv = narrow};
    const int32_t stream = tn_build_embed(&builder, tn_embed_of(tn_build_weight(&builder, table)));
    const tn_linear project =
        normed_linear(&builder, TN_NORM_RMS, 1, 3 * STALE_HEAD, TN_BF16, false);
    const tn_attention attention = tn_attention_of(1, 1, STALE_HEAD);
    tn_build_attention(&builder, tn_build_linear(&builder, stream, project), attention);
    tn_program program;
    test_rig rig;
    tine_error error;
    require_ok(tn_build_finish(&program, &builder, &error));
    require_ok(rig_open(&rig, device, NULL, 1, &error));
    const tn_limits limits = {STALE_ROWS, .sequences = 2, .outputs = 2, .context = STALE_ROWS};
    require_ok(rig_prepare(&rig, &program, limits, &error));
    int failures = 0;
    for (rota forced = {.turns = 1}; forced.turn < forced.turns; forced.turn++) {
        tn_engine_set_chooser(&rig.engine, (tn_chooser){take_turns, .user = &forced});
        for (int32_t clean = 0; clean < 2; clean++) {
            rig.lengths[0] = rig.lengths[1] = 0;
            const int spoilt =
                count_nans(&rig, 0, 1, STALE_ROWS) + count_nans(&rig, 1, 1, STALE_ROWS);
            rig.lengths[clean] = 0;
            const int in_prefill = count_nans(&rig, clean, 0, 131);
            const int in_decode = count_nans(&rig, clean, 0, 1);
            const int after_fill = count_nans_after_fill(&rig, clean);
            if (spoilt != 2 * STALE_ROWS * STALE_HEAD || in_prefill + in_decode + after_fill > 0) {
                printf(
                    "FAILED candidate %d with %s KV: %d NaNs from NaNs; over those, %d in prefill "
                    "and %d in decode; %d after a fill\n",
                    forced.turn, narrow ? "int8" : "16-bit", spoilt, in_prefill, in_decode,
                    after_fill);
                failures++;
            }
        }
    }
    rig_close(&rig);
    tn_program_free(&program);
    return failures;
}

void attends_past_stale_nans(void **state) {
    assert_int_equal(
        check_stale_nans(device_of(state), false) + check_stale_nans(device_of(state), true), 0);
}
