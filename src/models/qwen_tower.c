/* The tower of Qwen3-VL, Qwen3.5 and 3.6: an image keeps its shape, and each block of patches is
 * merged into one token. With DeepStack, some layers' blocks are merged too. */
#include <math.h>

#include "models/tower_blocks.h"

enum {
    MOST_FRAMES = 2,
    USUAL_TOKENS = 16384,
};

typedef struct variant {
    bool has_deep_stack;
    int32_t sections[TN_AXES]; /* the text model's pairs on each axis, by default */
} variant;

/* The norm takes each patch, or with `joins_first` the whole block. */
static int32_t add_merger(tn_loader *loader, int32_t stream, const tn_tower *tower, int32_t width,
                          const char *module, bool joins_first) {
    tn_builder *builder = &loader->builder;
    const tn_pooling block = {.joins = tower->block * tower->block};
    const int32_t joined = block.joins * loader->hidden_size;
    const tn_name names[] = {tn_name_of("%s.norm", module), tn_name_of("%s.linear_fc1", module),
                             tn_name_of("%s.linear_fc2", module)};
    tn_loader_enter_root(loader);
    const tn_norm norm = tn_bind_norm(loader, names[0].text, TN_NORM_LAYER,
                                      joins_first ? joined : loader->hidden_size);
    tn_linear up = tn_bind_linear(
        loader, (tn_projection){joined, {{names[1].text, .out = joined}}, .bias = true});
    const tn_linear down = tn_bind_linear(
        loader, (tn_projection){joined, {{names[2].text, .out = width}}, .bias = true});
    up.activation = TN_ACTIVATION_GELU;
    if (joins_first) {
        up.norm = norm;
    } else {
        stream = tn_build_merge(builder, stream, tn_merge_of(norm, TN_NONE));
    }
    const int32_t inner = tn_build_linear(builder, tn_build_pool(builder, stream, block), up);
    return tn_build_keep(builder, tn_build_linear(builder, inner, down));
}

/* Gives how many layers feed the text model's, and lists them. */
static int32_t read_deep_stack(int32_t out[TN_MAX_TOWER_RESULTS], const tn_loader *loader,
                               int32_t text_layers) {
    const char *key = "deepstack_visual_indexes";
    const tn_json *listed = tn_field_array(&loader->config, key, TN_JSON_INTEGER);
    const int32_t most = TN_MIN(TN_MAX_TOWER_RESULTS, text_layers) - 1;
    const int64_t count = listed ? listed->count : 3;
    bool valid = count <= most;
    for (int32_t i = 0; valid && i < count; i++) {
        const int64_t layer = listed ? listed->items[i].integer : 8 * (i + 1);
        valid = layer > (i > 0 ? out[i - 1] : -1) && layer < loader->layers;
        out[i] = (int32_t)layer;
    }
    if (!valid) {
        tn_field_fail(&loader->config, TINE_UNSUPPORTED, key,
                      "must list at most %d of the tower's layers, in rising order", most);
    }
    return valid ? (int32_t)count : 0;
}

/* The text model's pairs take the three axes in turn, until those of y or x are used up. */
static void deal_axes(tn_program *text, tn_loader *loader, const variant *kind) {
    const tn_fields config = tn_text_fields_for(loader);
    const tn_fields parameters =
        tn_field_object(&config, tn_field_spelling(&config, "rope_parameters", "rope_scaling"));
    const tn_json *listed = tn_field_array(&parameters, "mrope_section", TN_JSON_INTEGER);
    if (listed && listed->count != TN_AXES) {
        tn_field_fail(&parameters, TINE_BAD_FILE, "mrope_section", "must be %d numbers", TN_AXES);
    }
    for (int32_t i = 0; i < text->rotary_count && !tn_builder_failed(&loader->builder); i++) {
        tn_rotary *rotary = &text->rotaries[i];
        for (int32_t pair = 0; pair < rotary->size / 2; pair++) {
            const int32_t axis = pair % TN_AXES;
            const int64_t section = listed ? listed->items[axis].integer : kind->sections[axis];
            rotary->axes[pair] = pair / TN_AXES < section ? (uint8_t)axis : 0;
        }
    }
}

static tn_two_way_layer read_layer(tn_loader *loader) {
    const char *key = tn_field_spelling(&loader->config, "num_heads", "num_attention_heads");
    tn_two_way_layer layer = tn_read_tower_layer(loader, key, 16, 4304);
    layer.op.rotary =
        tn_read_axial_rotary(loader, (tn_axial_rotary){layer.op.head_size, key, .theta = 1e4});
    layer.attention_norm = "norm1";
    layer.heads[0] = "attn.qkv";
    layer.attention_out = "attn.proj";
    layer.feed_norm = "norm2";
    layer.up = "mlp.linear_fc1";
    layer.down = "mlp.linear_fc2";
    return layer;
}

static int32_t add_patches(tn_tower *tower, tn_loader *loader) {
    const tn_fields *config = &loader->config;
    tower->patch = tn_read_size(config, "patch_size", 16, TN_MAX_PATCH);
    tower->block = tn_read_size(config, "spatial_merge_size", 2, TN_MAX_BLOCK / 4);
    tower->frames = tn_read_size(config, "temporal_patch_size", 2, MOST_FRAMES);
    const int32_t rows = tn_read_size(config, "num_position_embeddings", 2304, TN_MAX_WIDTH);
    tower->table_side = (int32_t)sqrt(rows);
    const int32_t width = 3 * tower->frames * tower->patch * tower->patch;
    const int32_t pixels = tn_build_feed(&loader->builder, TN_NONE, width, (tn_feed){0});
    return tn_add_patches(loader, pixels,
                          tn_bind_convolution(tower, loader, "patch_embed.proj", true),
                          "pos_embed.weight", (tn_sizes){{rows, loader->hidden_size}});
}

static void build(tn_tower *tower, tn_loader *loader, tn_loader *text, const void *row) {
    static const char *const roots[] = {"model.visual.", "visual.", "vision_tower.", NULL};
    const variant *kind = row;
    const tn_fields *config = &loader->config;
    const int32_t width = text->hidden_size;
    loader->layers = tn_read_size(config, "depth", 27, TN_MAX_LAYERS);
    loader->hidden_size = tn_read_size(config, "hidden_size", 1152, TN_MAX_TOWER_WIDTH);
    loader->epsilon = 1e-6f;
    if (tn_read_size(config, "out_hidden_size", 3584, TN_MAX_WIDTH) != width) {
        tn_field_fail(config, TINE_BAD_FILE, "out_hidden_size",
                      "must be the text model's hidden size, %d", width);
    }
    int32_t deep[TN_MAX_TOWER_RESULTS];
    const int32_t deep_count =
        kind->has_deep_stack ? read_deep_stack(deep, loader, text->layers) : 0;
    const tn_two_way_layer layer = read_layer(loader);

    tn_loader_find_root(loader, roots, "blocks.");
    tn_loader_skip(loader, "rotary_pos_emb.inv_freq");
    int32_t stream = add_patches(tower, loader);
    for (int32_t index = 0; index < loader->layers; index++) {
        tn_loader_enter_layer(loader, "blocks", index);
        stream = tn_add_two_way_layer(loader, stream, &layer);
        const int32_t next = tower->result_count - 1;
        if (next < deep_count && deep[next] == index) {
            const tn_name module = tn_name_of("deepstack_merger_list.%d", next);
            tower->results[tower->result_count++] =
                add_merger(loader, stream, tower, width, module.text, true);
        }
    }
    tower->results[0] = add_merger(loader, stream, tower, width, "merger", false);
    tower->usual_tokens = USUAL_TOKENS;
    tower->has_axes = true;
    deal_axes(&text->builder.program, loader, kind);
}

static const variant qwen3_vl = {true, {24, 20, 20}};
static const variant qwen3_5 = {false, {11, 11, 10}};

const tn_tower_family tn_qwen_towers[] = {
    {"qwen3_vl", TN_TOWER_QWEN, 151655, build, &qwen3_vl},
    {"qwen3_vl_moe", TN_TOWER_QWEN, 151655, build, &qwen3_vl},
    {"qwen3_5", TN_TOWER_QWEN, 248056, build, &qwen3_5},
    {"qwen3_5_moe", TN_TOWER_QWEN, 248056, build, &qwen3_5},
    {0},
};
