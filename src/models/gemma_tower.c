/* The towers of Gemma 3 and 4, which take the mean of each block of patches. Gemma 3's is SigLIP,
 * at one size. Gemma 4's has layers like its text model's, and may clip around each product. */
#include <math.h>

#include "models/blocks.h"
#include "models/tower_blocks.h"

enum {
    GEMMA4_TOKENS = 280,
    MOST_CLIPPED_PARTS = 3,
};

#define SEEDED_CLIP 8.0f

static int32_t add_siglip(tn_tower *tower, tn_loader *loader) {
    static const char *const roots[] = {"vision_tower.vision_model.", "vision_tower.",
                                        "model.vision_tower.vision_model.", "model.vision_tower.",
                                        NULL};
    tn_two_way_layer layer = tn_read_tower_layer(loader, "num_attention_heads", 12, 3072);
    layer.attention_norm = "layer_norm1";
    layer.heads[0] = "self_attn.q_proj";
    layer.heads[1] = "self_attn.k_proj";
    layer.heads[2] = "self_attn.v_proj";
    layer.attention_out = "self_attn.out_proj";
    layer.feed_norm = "layer_norm2";
    layer.up = "mlp.fc1";
    layer.down = "mlp.fc2";

    tn_loader_find_root(loader, roots, "encoder.");
    tn_loader_skip(loader, "embeddings.position_ids");
    tn_loader_skip_all(loader, tn_name_of("%shead.", loader->root).text);
    const int32_t pixels =
        tn_build_feed(&loader->builder, TN_NONE, 3 * tower->patch * tower->patch, (tn_feed){0});
    const tn_sizes table = {{(int64_t)tower->table_side * tower->table_side, loader->hidden_size}};
    int32_t stream = tn_add_patches(
        loader, pixels, tn_bind_convolution(tower, loader, "embeddings.patch_embedding", false),
        "embeddings.position_embedding.weight", table);
    for (int32_t index = 0; index < loader->layers; index++) {
        tn_loader_enter_layer(loader, "encoder.layers", index);
        stream = tn_add_two_way_layer(loader, stream, &layer);
    }
    tn_loader_enter_root(loader);
    return tn_add_layer_norm(loader, stream, "post_layernorm", true);
}

static void read_gemma3_grid(tn_tower *tower, tn_loader *loader) {
    const tn_fields top = tn_checkpoint_fields(loader->checkpoint, &loader->builder.failure);
    const char *key = "mm_tokens_per_image";
    tower->patch = tn_read_size(&loader->config, "patch_size", 16, TN_MAX_PATCH);
    const int32_t size = tn_read_size(&loader->config, "image_size", 224, TN_MAX_TABLE_SIDE);
    tower->table_side = TN_MAX(size / tower->patch, 1);
    tower->usual_tokens = tn_read_size(&top, key, 256, TN_MAX_TABLE_SIDE);
    const int32_t side = (int32_t)sqrt(tower->usual_tokens);
    tower->block = tower->table_side / side;
    if (side * side != tower->usual_tokens || side * tower->block * tower->patch != size ||
        tower->block > TN_MAX_BLOCK) {
        tn_field_fail(&top, TINE_UNSUPPORTED, key,
                      "is %d, which does not part an image of size %d into blocks of patches",
                      tower->usual_tokens, size);
    }
}

static void build_gemma3(tn_tower *tower, tn_loader *loader, tn_loader *text, const void *variant) {
    static const char *const roots[] = {"multi_modal_projector.", "model.multi_modal_projector.",
                                        NULL};
    (void)variant;
    tn_builder *builder = &loader->builder;
    const tn_fields *config = &loader->config;
    const int32_t hidden = tn_read_size(config, "hidden_size", 768, TN_MAX_TOWER_WIDTH);
    loader->hidden_size = hidden;
    loader->layers = tn_read_size(config, "num_hidden_layers", 12, TN_MAX_LAYERS);
    loader->epsilon = tn_read_epsilon(config, "layer_norm_eps", 1e-6);
    loader->norm_offset = 1;
    read_gemma3_grid(tower, loader);
    const int32_t pooled = tn_build_pool(builder, add_siglip(tower, loader), (tn_pooling){0});

    tn_loader_find_root(loader, roots, "mm_");
    const tn_weight_part part =
        tn_claim_transposed(loader, "mm_input_projection_weight",
                            (tn_sizes){{text->hidden_size, hidden}}, TN_ROLE_MATRIX);
    const tn_weight weight = {part.rows, hidden, .part_count = 1, .parts = &part,
                              .seeded = tn_seeded_matrix(hidden)};
    tn_linear projection = tn_linear_of(tn_add_weight(loader, weight), TN_NONE);
    projection.norm = tn_bind_rms_norm(loader, "mm_soft_emb_norm", hidden);
    tower->results[0] = tn_build_keep(builder, tn_build_linear(builder, pooled, projection));
    tower->sees_ahead = true;
}

typedef struct gemma4_layer {
    tn_attention op;
    int32_t inner;
    tn_activation activation;
    bool clips;
} gemma4_layer;

static int32_t add_constant(tn_loader *loader, int32_t width, float number) {
    return tn_build_weight(&loader->builder,
                           (tn_weight){width, 1, TN_F32, .seeded = {.center = number}});
}

static float read_bound(tn_loader *loader, const char *module, const char *side, bool high) {
    const tn_name name = tn_name_of("%s.%s_%s", module, side, high ? "max" : "min");
    const float stored = tn_read_factor(loader, name.text);
    return !loader->seeded ? stored : high ? SEEDED_CLIP : -SEEDED_CLIP;
}

/* Modules that are one product, as they share an input. */
typedef struct product {
    int32_t in;
    const char *modules[MOST_CLIPPED_PARTS];
    int32_t widths[MOST_CLIPPED_PARTS];
} product;

static tn_linear bind_product(tn_loader *loader, const product *own) {
    tn_name names[MOST_CLIPPED_PARTS];
    tn_projection projection = {.in = own->in};
    for (int32_t i = 0; i < MOST_CLIPPED_PARTS && own->modules[i]; i++) {
        names[i] = tn_name_of("%s.linear", own->modules[i]);
        projection.parts[i] = (tn_slice){names[i].text, .out = own->widths[i]};
    }
    return tn_bind_linear(loader, projection);
}

static int32_t clip_input(tn_loader *loader, int32_t input, const product *own) {
    int32_t bounds[2];
    for (int high = 0; high < 2; high++) {
        const float first = read_bound(loader, own->modules[0], "input", high);
        for (int32_t i = 1; i < MOST_CLIPPED_PARTS && own->modules[i]; i++) {
            if (read_bound(loader, own->modules[i], "input", high) != first &&
                !tn_builder_failed(&loader->builder)) {
                tn_error_set(&loader->builder.failure, TINE_UNSUPPORTED,
                             "%s%s and %s clip the input that they share to different ranges",
                             loader->scope, own->modules[0], own->modules[i]);
            }
        }
        bounds[high] = add_constant(loader, own->in, first);
    }
    return tn_build_adjust(&loader->builder, input,
                           (tn_adjust){TN_NONE, TN_NONE, bounds[0], bounds[1]});
}

static int32_t bind_output_bounds(tn_loader *loader, const product *own, bool high) {
    tn_builder *builder = &loader->builder;
    const int32_t width = own->widths[0] + own->widths[1] + own->widths[2];
    float *numbers = tn_arena_alloc(&builder->program.arena, width, sizeof *numbers);
    if (!numbers) {
        (void)TN_FAIL_MEMORY(&builder->failure);
        return TN_NONE;
    }
    for (int32_t i = 0, column = 0; i < MOST_CLIPPED_PARTS && own->modules[i]; i++) {
        const float bound = read_bound(loader, own->modules[i], "output", high);
        for (const int32_t end = column + own->widths[i]; column < end; column++) {
            numbers[column] = bound;
        }
    }
    const tn_weight_part part = {numbers, TN_F32, .rows = width, .is_copy = true};
    return tn_build_weight(builder, (tn_weight){width, 1, TN_F32, .part_count = 1, .parts = &part,
                                                .seeded = {.center = numbers[0]}});
}

static int32_t add_clipped_output(tn_loader *loader, int32_t input, const product *own) {
    const int32_t output = tn_build_linear(&loader->builder, input, bind_product(loader, own));
    tn_adjust clip = {TN_NONE, TN_NONE, .lows = bind_output_bounds(loader, own, false)};
    clip.highs = bind_output_bounds(loader, own, true);
    return tn_build_adjust(&loader->builder, output, clip);
}

/* `norm` is a module, or NULL. With an activation, the product is a gate and what it gates. */
static int32_t add_product(tn_loader *loader, int32_t input, const char *norm, product own,
                           tn_activation activation, bool clips) {
    tn_builder *builder = &loader->builder;
    const tn_norm before = norm ? tn_bind_rms_norm(loader, norm, own.in) : (tn_norm){0};
    const bool gated = activation != TN_ACTIVATION_NONE;
    if (!clips) {
        tn_linear linear = bind_product(loader, &own);
        linear.norm = before;
        linear.activation = activation;
        linear.gated = gated;
        return tn_build_linear(builder, input, linear);
    }
    input = norm ? tn_build_merge(builder, input, tn_merge_of(before, TN_NONE)) : input;
    input = clip_input(loader, input, &own);
    if (!gated) {
        return add_clipped_output(loader, input, &own);
    }
    int32_t halves[2];
    for (int i = 0; i < 2; i++) {
        halves[i] = add_clipped_output(loader, input,
                                       &(product){own.in, {own.modules[i]}, {own.widths[i]}});
    }
    return tn_build_gate(builder, halves[1], (tn_gate){halves[0], 0, activation});
}

static int32_t add_gemma4_layer(tn_loader *loader, int32_t stream, const gemma4_layer *layer) {
    tn_builder *builder = &loader->builder;
    const int32_t hidden = loader->hidden_size;
    const int32_t inner = layer->inner;
    const bool clips = layer->clips;
    const tn_activation none = TN_ACTIVATION_NONE;
    tn_attention op = layer->op;
    const int32_t queries = op.heads * op.head_size;
    const int32_t keys = op.kv_heads * op.head_size;
    const product in = {hidden,
                        {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                        {queries, keys, keys}};
    const product out = {queries, {"self_attn.o_proj"}, {hidden}};
    const product up = {hidden, {"mlp.gate_proj", "mlp.up_proj"}, {inner, inner}};
    const product down = {inner, {"mlp.down_proj"}, {hidden}};
    op.query_norm = tn_bind_rms_norm(loader, "self_attn.q_norm", op.head_size);
    op.key_norm = tn_bind_rms_norm(loader, "self_attn.k_norm", op.head_size);
    op.value_norm = tn_bare_norm(loader, op.head_size);

    int32_t value = add_product(loader, stream, "input_layernorm", in, none, clips);
    value = add_product(loader, tn_build_two_way(builder, value, op), NULL, out, none, clips);
    stream = tn_build_merge(builder, value,
                            tn_bind_post_norm(loader, "post_attention_layernorm", stream));
    value = add_product(loader, stream, "pre_feedforward_layernorm", up, layer->activation, clips);
    value = add_product(loader, value, NULL, down, none, clips);
    return tn_build_merge(builder, value,
                          tn_bind_post_norm(loader, "post_feedforward_layernorm", stream));
}

static gemma4_layer read_gemma4_layer(tn_loader *loader) {
    const tn_fields *config = &loader->config;
    const int32_t heads = tn_read_size(config, "num_attention_heads", 12, TN_MAX_HEADS);
    const int32_t kv_heads = tn_read_kv_heads(config, "num_key_value_heads", 12, heads);
    const int32_t size = tn_read_size(config, "head_dim", 64, TN_MAX_HEAD_SIZE);
    gemma4_layer layer = {.op = tn_attention_of(heads, kv_heads, size)};
    layer.op.scale = 1;
    layer.op.rotary = tn_read_axial_rotary(
        loader, (tn_axial_rotary){size, "head_dim", 100, .x_first = true, .halved = true});
    layer.inner = tn_read_size(config, "intermediate_size", 3072, TN_MAX_WIDTH);
    layer.activation = tn_read_activation(config, "hidden_activation", "gelu_pytorch_tanh");
    layer.clips = tn_field_boolean(config, "use_clipped_linears", false);
    return layer;
}

static int32_t add_gemma4_patches(tn_tower *tower, tn_loader *loader) {
    tn_builder *builder = &loader->builder;
    const tn_fields *config = &loader->config;
    const int32_t hidden = loader->hidden_size;
    tower->patch = tn_read_size(config, "patch_size", 16, TN_MAX_PATCH);
    tower->block = tn_read_size(config, "pooling_kernel_size", 3, TN_MAX_BLOCK);
    tower->table_side = tn_read_size(config, "position_embedding_size", 10240, TN_MAX_TABLE_SIDE);
    tower->by_axis = tower->channels_last = true;
    const int32_t width = 3 * tower->patch * tower->patch;
    const int32_t fed = tn_build_feed(builder, TN_NONE, width, (tn_feed){0});
    tn_adjust centring = {add_constant(loader, width, 0.5f), .lows = TN_NONE, .highs = TN_NONE};
    centring.scales = add_constant(loader, width, 2);
    const int32_t pixels = tn_build_adjust(builder, fed, centring);
    const tn_projection projection = {
        width, .parts = {{"patch_embedder.input_proj", .out = hidden, .role = TN_ROLE_PATCHES}}};
    return tn_add_patches(loader, pixels, tn_bind_linear(loader, projection),
                          "patch_embedder.position_embedding_table",
                          (tn_sizes){{2, tower->table_side, hidden}});
}

static int32_t add_gemma4_pooling(tn_loader *loader, int32_t stream) {
    tn_builder *builder = &loader->builder;
    const tn_sizes width = {{loader->hidden_size}};
    tn_merge scaling = tn_merge_of((tn_norm){0}, TN_NONE);
    scaling.scale = sqrtf((float)loader->hidden_size);
    const int32_t pooled =
        tn_build_merge(builder, tn_build_pool(builder, stream, (tn_pooling){0}), scaling);
    if (!tn_field_boolean(&loader->config, "standardize", false)) {
        return pooled;
    }
    tn_loader_enter_root(loader);
    tn_adjust standardising = {tn_bind_vector(loader, "std_bias", width, TN_SEEDED_BIAS),
                               .lows = TN_NONE, .highs = TN_NONE};
    standardising.scales = tn_bind_vector(loader, "std_scale", width, TN_SEEDED_NORM);
    return tn_build_adjust(builder, pooled, standardising);
}

static void build_gemma4(tn_tower *tower, tn_loader *loader, tn_loader *text, const void *variant) {
    static const char *const roots[] = {"model.vision_tower.", "vision_tower.", NULL};
    static const char *const last_roots[] = {"model.embed_vision.", "embed_vision.", NULL};
    (void)variant;
    tn_builder *builder = &loader->builder;
    const tn_fields *config = &loader->config;
    const int32_t hidden = tn_read_size(config, "hidden_size", 768, TN_MAX_TOWER_WIDTH);
    loader->hidden_size = hidden;
    loader->layers = tn_read_size(config, "num_hidden_layers", 16, TN_MAX_LAYERS);
    loader->epsilon = tn_read_epsilon(config, "rms_norm_eps", 1e-6);
    const gemma4_layer layer = read_gemma4_layer(loader);

    tn_loader_find_root(loader, roots, "encoder.");
    int32_t stream = add_gemma4_patches(tower, loader);
    for (int32_t index = 0; index < loader->layers; index++) {
        tn_loader_enter_layer(loader, "encoder.layers", index);
        stream = add_gemma4_layer(loader, stream, &layer);
    }
    const int32_t pooled = add_gemma4_pooling(loader, stream);
    tn_loader_find_root(loader, last_roots, "embedding_projection.");
    tn_linear projection = tn_bind_linear(
        loader,
        (tn_projection){hidden, .parts = {{"embedding_projection", .out = text->hidden_size}}});
    projection.norm = tn_bare_norm(loader, hidden);
    tower->results[0] = tn_build_keep(builder, tn_build_linear(builder, pooled, projection));

    const tn_fields words = tn_text_fields_for(loader);
    tower->usual_tokens = GEMMA4_TOKENS;
    tower->row_token = tn_field_integer(&words, "pad_token_id", 0, 0, text->vocabulary - 1);
    tower->sees_ahead = tn_field_is_set(&words, "use_bidirectional_attention");
}

const tn_tower_family tn_gemma_towers[] = {
    {"gemma3", TN_TOWER_GEMMA3, 262144, .build = build_gemma3},
    {"gemma4", TN_TOWER_GEMMA4, 258880, .build = build_gemma4},
    {0},
};
