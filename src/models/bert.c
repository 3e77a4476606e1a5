/* BERT and its kin: encoders with a layer norm after each block, segments, and positions that are
 * learnt or, in GTE, rotary. */
#include "models/ending.h"
#include "models/family.h"
#include "models/rotary.h"
#include "models/two_way.h"

typedef struct variant {
    const char *root;
    tn_two_way_layer layer; /* its names, and what no config changes */
    const char *positions;  /* the position_embedding_type */
    bool counts_from_padding;
    bool pooler_in_classifier;
    int32_t vocabulary; /* these are by default */
    int32_t context;
    int32_t segments;
} variant;

static bool is_rotary(const variant *kind) {
    return strcmp(kind->positions, "rope") == 0;
}

static void refuse_other_forms(const tn_fields *config, const variant *kind) {
    static const char *const flags[] = {"is_decoder", "add_cross_attention",
                                        "logn_attention_scale"};
    for (size_t i = 0; i < TN_COUNT(flags); i++) {
        if (tn_field_boolean(config, flags[i], false)) {
            tn_field_fail(config, TINE_UNSUPPORTED, flags[i], "is true, which is not supported");
        }
    }
    const char *const choices[][2] = {{"position_embedding_type", kind->positions},
                                      {"layer_norm_type", "layer_norm"}};
    for (size_t i = 0; i < TN_COUNT(choices); i++) {
        const char *stated = tn_field_string(config, choices[i][0], choices[i][1]);
        if (strcmp(stated, choices[i][1]) != 0) {
            tn_field_fail(config, TINE_UNSUPPORTED, choices[i][0],
                          "\"%.100s\" is not supported; this family has \"%s\"", stated,
                          choices[i][1]);
        }
    }
}

static tn_two_way_layer read_layer(tn_loader *loader, const variant *kind) {
    const tn_fields *config = &loader->config;
    const tn_usual_sizes usual = {kind->vocabulary, 12, 768, .context = kind->context};
    tn_read_sizes(loader, &usual);
    loader->epsilon = tn_read_epsilon(config, "layer_norm_eps", 1e-12);
    tn_two_way_layer layer = kind->layer;
    layer.attention_bias = layer.down_bias = layer.norm_bias = layer.post_norm = true;
    layer.op = tn_read_two_way_heads(loader, "num_attention_heads", 12);
    layer.inner = tn_read_size(config, "intermediate_size", 3072, TN_MAX_WIDTH);
    layer.activation = tn_read_activation(config, "hidden_act", "gelu");
    if (is_rotary(kind)) {
        layer.op.rotary = tn_read_rotary(
            loader, (tn_rotary_request){.head_size = layer.op.head_size, .has_ntk = true});
        if (tn_field_boolean(config, "pack_qkv", true)) {
            layer.heads[0] = "attention.qkv_proj";
            layer.heads[1] = layer.heads[2] = NULL;
        }
    }
    return layer;
}

static tn_lookup_layout read_lookups(tn_loader *loader, const variant *kind) {
    const tn_fields *config = &loader->config;
    tn_lookup_layout out = {is_rotary(kind) ? 0 : loader->context, .padding_token = TN_NONE};
    out.segments = tn_field_integer(config, "type_vocab_size", kind->segments, !is_rotary(kind),
                                    TN_MAX_VOCABULARY);
    if (kind->counts_from_padding) {
        out.padding_token = tn_field_integer(config, "pad_token_id", 1, 0, TN_MAX_VOCABULARY);
        loader->context -= out.padding_token + 1;
    }
    if (loader->context < 2) {
        tn_field_fail(config, TINE_BAD_FILE, "max_position_embeddings",
                      "is %d, which leaves too few positions after pad_token_id", out.positions);
    }
    return out;
}

/* One table, since a step has one set of lookups. */
static int32_t add_lookups(tn_loader *loader, int32_t stream, tn_lookup_layout layout) {
    const tn_slice tables[] = {
        {"embeddings.position_embeddings", layout.positions, .role = TN_ROLE_POSITIONS},
        {"embeddings.token_type_embeddings", layout.segments, .role = TN_ROLE_POSITIONS},
    };
    tn_projection stacked = {.in = loader->hidden_size};
    size_t count = 0;
    for (size_t i = 0; i < TN_COUNT(tables); i++) {
        if (tables[i].out > 0) {
            stacked.parts[count++] = tables[i];
        }
    }
    return count ? tn_build_lookup(&loader->builder, stream,
                                   (tn_lookup){tn_bind_linear(loader, stacked).weight})
                 : stream;
}

static void add_classifier(tn_loader *loader, int32_t pooled, const variant *kind) {
    const bool inside = kind->pooler_in_classifier;
    tn_loader_enter(loader, inside ? "" : loader->root);
    const int32_t features =
        tn_add_pooler(loader, pooled, inside ? "classifier.dense" : "pooler.dense");
    tn_add_classifier(loader, features, inside ? "classifier.out_proj" : "classifier", true);
}

static void build(tn_loader *loader, const void *row) {
    const variant *kind = row;
    refuse_other_forms(&loader->config, kind);
    tn_two_way_layer layer = read_layer(loader, kind);
    loader->task.lookups = read_lookups(loader, kind);

    tn_loader_find_root(loader, (const char *[]){kind->root, "", NULL}, "encoder.");
    const int32_t table = tn_bind_table(loader, "embeddings.word_embeddings", loader->vocabulary,
                                        loader->hidden_size, TN_ROLE_TABLE);
    int32_t stream = tn_build_embed(&loader->builder, tn_embed_of(table));
    stream = add_lookups(loader, stream, loader->task.lookups);
    stream = tn_add_layer_norm(loader, stream, "embeddings.LayerNorm", true);
    for (int32_t index = 0; index < loader->layers; index++) {
        tn_loader_enter_layer(loader, "encoder.layer", index);
        layer.gathers = tn_layer_gathers(loader);
        stream = tn_add_two_way_layer(loader, stream, &layer);
    }
    const int32_t pooled = tn_add_pooling(loader, stream);
    if (loader->ending == TN_ENDING_CLASSIFIER) {
        add_classifier(loader, pooled, kind);
    }
    tn_skip_other_heads(loader);
}

#define BERT_LAYER                                                                                 \
    {                                                                                              \
        .heads = {"attention.self.query", "attention.self.key", "attention.self.value"},           \
        .attention_out = "attention.output.dense", .attention_norm = "attention.output.LayerNorm", \
        .up = "intermediate.dense", .down = "output.dense", .feed_norm = "output.LayerNorm",       \
        .up_bias = true                                                                            \
    }

static const variant bert = {
    .root = "bert.",
    .layer = BERT_LAYER,
    .positions = "absolute",
    .vocabulary = 30522,
    .context = 512,
    .segments = 2,
};

static const variant roberta = {
    .root = "roberta.",
    .layer = BERT_LAYER,
    .positions = "absolute",
    .counts_from_padding = true,
    .pooler_in_classifier = true,
    .context = 512,
    .segments = 2,
};

static const variant gte = {
    .root = "new.",
    .layer = {.heads = {"attention.q_proj", "attention.k_proj", "attention.v_proj"},
              .attention_out = "attention.o_proj",
              .attention_norm = "attn_ln",
              .up = "mlp.up_gate_proj",
              .down = "mlp.down_proj",
              .feed_norm = "mlp_ln",
              .gated = true,
              .gate_last = true},
    .positions = "rope",
    .context = 2048,
    .segments = 1,
};

const tn_family tn_bert_families[] = {
    {"bert", build, &bert, .is_encoder = true},
    {"roberta", build, &roberta, .is_encoder = true},
    {"xlm-roberta", build, &roberta, .is_encoder = true},
    {"new", build, &gte, .is_encoder = true},
    {0},
};
