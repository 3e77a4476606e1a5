/* Builds the programs. */
#include "tune/odd_programs.h"

#include "program/builder.h"
#include "support/unit.h"

enum {
    WIDTH = MIXTURE_WIDTH,
    VOCABULARY = 50,
    MOST_KINDS = 4,
};

int32_t draw(uint64_t *seed, int32_t least, int32_t most) {
    *seed = tn_random(*seed, 0);
    return least + (int32_t)(*seed % (uint64_t)(most - least + 1));
}

static int32_t matrix(tn_builder *builder, int32_t rows, int32_t columns) {
    return tn_build_weight(builder, (tn_weight){rows, columns, .format = TN_BF16});
}

static int32_t vector(tn_builder *builder, int32_t length) {
    return matrix(builder, length, 1);
}

static tn_norm norm(tn_builder *builder, int32_t width) {
    return (tn_norm){TN_NORM_RMS, .weight = vector(builder, width)};
}

static tn_linear product(tn_builder *builder, int32_t input, int32_t width) {
    require(input != TN_NONE);
    return tn_linear_of(matrix(builder, width, builder->program.values[input].width), TN_NONE);
}

static int32_t project(tn_builder *builder, int32_t input, int32_t width) {
    return tn_build_linear(builder, input, product(builder, input, width));
}

static int32_t add_back(tn_builder *builder, int32_t stream, int32_t input, bool gathers) {
    tn_linear linear = product(builder, input, WIDTH);
    linear.residual = stream;
    linear.gathers = gathers;
    return tn_build_linear(builder, input, linear);
}

static int32_t attend(tn_builder *builder, int32_t stream, tn_attention attention, int32_t spare) {
    const int32_t width = attention.heads * attention.head_size + tn_kv_width(&attention) + spare;
    return tn_build_attention(builder, project(builder, stream, width), attention);
}

static int32_t mix(tn_builder *builder, int32_t stream, mixture sizes, bool biased) {
    const int32_t count = sizes.routed + sizes.shared;
    const tn_experts experts = {
        .scores = tn_build_scores(builder, stream, product(builder, stream, count)),
        .routed = sizes.routed,
        .top_k = sizes.top_k,
        .shared = sizes.shared,
        .scales = TN_NONE,
        .norm = norm(builder, WIDTH),
        .up = matrix(builder, count * 2 * MIXTURE_INNER, WIDTH),
        .down = matrix(builder, count * WIDTH, MIXTURE_INNER),
        .up_bias = biased ? vector(builder, count * 2 * MIXTURE_INNER) : TN_NONE,
        .down_bias = biased ? vector(builder, count * WIDTH) : TN_NONE,
        .activation = TN_ACTIVATION_SILU,
        .residual = stream,
    };
    return tn_build_experts(builder, stream, experts);
}

static int32_t start(tn_builder *builder) {
    return tn_build_embed(builder, tn_embed_of(matrix(builder, VOCABULARY, WIDTH)));
}

static tn_program finish(tn_builder *builder, int32_t stream) {
    tine_error error;
    tn_program program;
    tn_build_head(builder, stream, product(builder, stream, VOCABULARY));
    require_ok(tn_build_finish(&program, builder, &error));
    return program;
}

tn_program mixture_program(mixture sizes) {
    tn_builder builder = {0};
    tn_attention attention = tn_attention_of(2, 1, 8);
    attention.window = sizes.window;
    int32_t stream = start(&builder);
    for (int32_t layer = 0; layer < sizes.layers; layer++) {
        const int32_t heads = attend(&builder, stream, attention, 0);
        stream = add_back(&builder, stream, heads, layer == sizes.layers - 1);
        stream = mix(&builder, stream, sizes, false);
    }
    return finish(&builder, stream);
}

tn_program program_in_role(role kind) {
    enum {
        LAYERS = 4
    };
    tn_builder builder = {0};
    tn_attention attention = tn_attention_of(2, 1, 8);
    attention.sees_ahead = kind == PICTURED_DECODER;
    int32_t stream =
        kind == TOWER ? tn_build_feed(&builder, TN_NONE, WIDTH, (tn_feed){0}) : start(&builder);
    for (int32_t layer = 0; layer < LAYERS; layer++) {
        if (kind == PICTURED_DECODER) {
            stream = tn_build_feed(&builder, stream, WIDTH, (tn_feed){0});
        }
        const int32_t heads =
            kind <= TOWER ? tn_build_two_way(&builder, project(&builder, stream, 32), attention)
                          : attend(&builder, stream, attention, 0);
        stream = add_back(&builder, stream, heads, kind >= DECODER && layer == LAYERS - 1);
    }
    if (kind >= DECODER) {
        return finish(&builder, stream);
    }
    project(&builder, tn_build_pool(&builder, stream, (tn_pooling){0}), 5);
    tine_error error;
    tn_program program;
    require_ok(tn_build_finish(&program, &builder, &error));
    return program;
}

static int32_t odd_attention(tn_builder *builder, int32_t stream, uint64_t *seed, bool may_share) {
    static const int32_t windows[] = {0, 0, 0, 1, 40, 200, 256, 500};
    tn_attention attention = tn_attention_of(6, draw(seed, 1, 2), 6 + 4 * draw(seed, 0, 1));
    attention.window = windows[draw(seed, 0, TN_COUNT(windows) - 1)];
    attention.soft_cap = (float)draw(seed, 0, 1);
    attention.sinks = draw(seed, 0, 1) ? vector(builder, attention.heads) : TN_NONE;
    const tn_program *program = &builder->program;
    for (int32_t i = 0; may_share && i < program->op_count; i++) {
        const tn_attention *writer = &program->ops[i].attention;
        if (program->ops[i].kind == TN_OP_ATTENTION && writer->window == attention.window) {
            attention.kv_heads = writer->kv_heads;
            attention.head_size = writer->head_size;
            attention.source = TN_KV_SHARED;
        }
    }
    const int32_t heads = attend(builder, stream, attention, 0);
    if (!draw(seed, 0, 1)) {
        return heads;
    }
    /* The same problem but for one field, which the keys must tell apart. */
    const int32_t field = draw(seed, 0, 2);
    attention.soft_cap = field == 0 ? 1 - attention.soft_cap : attention.soft_cap;
    if (field == 1) {
        attention.sinks = attention.sinks == TN_NONE ? vector(builder, attention.heads) : TN_NONE;
    }
    const int32_t others = attend(builder, stream, attention, field == 2);
    return tn_build_gate(builder, heads, (tn_gate){others, .activation = TN_ACTIVATION_SIGMOID});
}

static int32_t odd_delta(tn_builder *builder, int32_t stream, uint64_t *seed) {
    tn_delta delta = {.key_heads = 1, .key_size = 4, .value_size = 6, .tap_count = 4};
    delta.value_heads = draw(seed, 1, 5);
    const int32_t channels = tn_delta_channels(&delta);
    delta.taps = vector(builder, channels * delta.tap_count);
    delta.log_rates = delta.time_biases = vector(builder, delta.value_heads);
    delta.norm = norm(builder, delta.value_size);
    const int32_t width = channels + delta.value_heads * (delta.value_size + 2);
    return tn_build_delta(builder, project(builder, stream, width), delta);
}

static int32_t odd_feed_forward(tn_builder *builder, int32_t stream, uint64_t *seed) {
    if (draw(seed, 0, 2) == 0) { /* two products that differ only in their input's precision */
        const int32_t output = project(builder, project(builder, stream, WIDTH), WIDTH);
        return tn_build_merge(builder, output, tn_merge_of(norm(builder, WIDTH), stream));
    }
    static const mixture sizes[] = {
        {.routed = 0, .top_k = 0, .shared = 1},
        {.routed = 3, .top_k = 3},
        {.routed = 21, .top_k = 2, .shared = 1},
        {.routed = 22, .top_k = 3},
        {.routed = 22, .top_k = 1},
    };
    const mixture drawn = sizes[draw(seed, 0, TN_COUNT(sizes) - 1)];
    return mix(builder, stream, drawn, draw(seed, 0, 1));
}

tn_program odd_program(uint64_t *seed) {
    const int32_t kinds = draw(seed, 1, MOST_KINDS);
    const int32_t layers = draw(seed, 1, 3 * kinds + 1);
    const int32_t first_sharing = draw(seed, 1, 2 * layers);
    tn_builder builder = {0};
    int32_t stream = start(&builder);
    for (int32_t layer = 0; layer < layers; layer++) {
        uint64_t kind = tn_random(*seed, layer % kinds);
        const int32_t heads = draw(&kind, 0, 2)
                                  ? odd_attention(&builder, stream, &kind, layer >= first_sharing)
                                  : odd_delta(&builder, stream, &kind);
        stream = add_back(&builder, stream, heads, layer == layers - 1);
        stream = odd_feed_forward(&builder, stream, &kind);
    }
    return finish(&builder, stream);
}
