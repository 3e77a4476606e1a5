/* The start and end of a decoder, attention, and the dense feed-forward. */
#include "models/blocks.h"

#include "models/ending.h"

#define DAMPING 0.03125f

tn_vocabulary tn_begin_decoder(tn_loader *loader, bool tied_by_default) {
    static const char *const roots[] = {"model.", "language_model.model.", "model.language_model.",
                                        "", NULL};
    tn_loader_find_root(loader, roots, "layers.");
    loader->layer = -1;
    return tn_bind_vocabulary(loader, "embed_tokens", tied_by_default);
}

bool tn_next_layer(tn_loader *loader) {
    tn_loader_enter_layer(loader, "layers", loader->layer + 1);
    return loader->layer < loader->layers && !tn_builder_failed(&loader->builder);
}

void tn_end_decoder(tn_loader *loader, int32_t stream, int32_t head, float soft_cap) {
    tn_loader_enter_root(loader);
    tn_loader_skip(loader, "rotary_emb.inv_freq");
    tn_linear linear = tn_linear_of(head, TN_NONE);
    linear.norm = tn_bind_rms_norm(loader, "norm", loader->hidden_size);
    linear.activation = soft_cap != 0 ? TN_ACTIVATION_SOFT_CAP : TN_ACTIVATION_NONE;
    linear.limit = soft_cap;
    tn_add_decoder_ending(loader, stream, linear);
}

void tn_damp_seeded(tn_loader *loader, int32_t weight) {
    if (loader->routed && weight != TN_NONE) {
        tn_seeded *seeded = &loader->builder.program.weights[weight].seeded;
        seeded->center *= DAMPING;
        seeded->reach *= DAMPING;
    }
}

void tn_check_store(tn_loader *loader, tn_store store, int32_t width) {
    if (width > TN_MAX_STORE_WIDTH - loader->builder.program.store_widths[store]) {
        tn_field_fail(&loader->config, TINE_UNSUPPORTED, "num_hidden_layers",
                      "is %d; with these heads, %s would have more than %d numbers", loader->layers,
                      store == TN_STORE_STATES ? "a state" : "a token's KV", TN_MAX_STORE_WIDTH);
    }
}

void tn_place_attention(tn_self_attention *block, tn_loader *loader, const tn_layer_types *types,
                        tn_rotary_request rotary, int32_t window) {
    if (tn_first_layer(loader, types, rotary.layer_type) == TN_NONE) {
        return;
    }
    const bool slides = rotary.layer_type == TN_LAYER_SLIDING;
    if (slides && !window) {
        tn_field_fail(&loader->config, TINE_BAD_FILE, "layer_types",
                      "has sliding_attention, but no sliding_window is in use");
    }
    rotary.head_size = block->op.head_size;
    block->op.rotary = tn_read_rotary(loader, rotary);
    block->op.window = slides ? window : 0;
}

/* Queries, then such keys and values as the op takes, then any gates. */
static tn_projection projection_in(const tn_loader *loader, const tn_self_attention *block) {
    const int32_t size = block->op.head_size;
    const int32_t queries = block->op.heads * size;
    const int32_t keys = block->op.kv_heads * size;
    tn_projection out = {loader->hidden_size, .bias = block->bias_in};
    tn_slice *next = out.parts;
    if (block->joined) {
        *next = (tn_slice){"self_attn.qkv_proj", .out = queries + 2 * keys};
        return out;
    }
    *next++ =
        (tn_slice){"self_attn.q_proj", queries, 0, block->gated ? size : 0, .stride = 2 * size};
    if (block->op.source != TN_KV_SHARED) {
        *next++ = (tn_slice){"self_attn.k_proj", .out = keys};
    }
    if (block->op.source == TN_KV_OWN) {
        *next++ = (tn_slice){"self_attn.v_proj", .out = keys};
    }
    if (block->gated) {
        *next = (tn_slice){"self_attn.q_proj", queries, size, size, .stride = 2 * size};
    }
    return out;
}

static tn_attention bind_attention(tn_loader *loader, const tn_self_attention *block) {
    tn_attention op = block->op;
    if (block->head_norms) {
        op.query_norm = tn_bind_rms_norm(loader, "self_attn.q_norm", op.head_size);
    }
    if (op.source != TN_KV_SHARED) {
        if (block->head_norms) {
            op.key_norm = tn_bind_rms_norm(loader, "self_attn.k_norm", op.head_size);
        }
        if (block->value_norm) {
            op.value_norm = tn_bare_norm(loader, op.head_size);
        }
        tn_check_store(loader, tn_attention_store(&op), tn_kv_width(&op));
    }
    if (block->sinks) {
        op.sinks = tn_bind_vector(loader, "self_attn.sinks", (tn_sizes){{op.heads}},
                                  (tn_seeded){.reach = 2});
    }
    tn_loader_skip(loader, "self_attn.rotary_emb.inv_freq");
    return op;
}

int32_t tn_add_projection_out(tn_loader *loader, int32_t mixed, tn_linear project_out) {
    project_out.gathers = tn_layer_gathers(loader);
    if (project_out.residual != TN_NONE) {
        tn_damp_seeded(loader, project_out.weight);
        tn_damp_seeded(loader, project_out.bias);
    }
    return tn_build_linear(&loader->builder, mixed, project_out);
}

int32_t tn_add_self_attention(tn_loader *loader, int32_t stream, const tn_self_attention *block) {
    tn_builder *builder = &loader->builder;
    const int32_t hidden = loader->hidden_size;
    const int32_t queries = block->op.heads * block->op.head_size;
    tn_linear in = tn_bind_linear(loader, projection_in(loader, block));
    in.norm = tn_bind_rms_norm(loader, "input_layernorm", hidden);
    const int32_t heads = tn_build_linear(builder, stream, in);
    int32_t attended = tn_build_attention(builder, heads, bind_attention(loader, block));
    if (block->gated) {
        const tn_gate gate = {heads, queries + tn_kv_width(&block->op), TN_ACTIVATION_SIGMOID};
        attended = tn_build_gate(builder, attended, gate);
    }
    tn_linear out = tn_bind_linear(
        loader,
        (tn_projection){queries, {{"self_attn.o_proj", .out = hidden}}, .bias = block->bias_out});
    out.residual = block->post_norm ? TN_NONE : stream;
    const int32_t projected = tn_add_projection_out(loader, attended, out);
    if (!block->post_norm) {
        return projected;
    }
    const tn_merge merge = tn_bind_post_norm(loader, "post_attention_layernorm", stream);
    tn_damp_seeded(loader, merge.norm.weight);
    return tn_build_merge(builder, projected, merge);
}

int32_t tn_add_feed_forward(tn_loader *loader, int32_t stream, tn_feed_forward block) {
    const int32_t hidden = loader->hidden_size;
    const int32_t inner = block.inner;
    const tn_projection joined = {hidden, .parts = {{"mlp.gate_up_proj", .out = 2 * inner}}};
    const tn_projection apart = {hidden,
                                 {{"mlp.gate_proj", .out = inner}, {"mlp.up_proj", .out = inner}},
                                 .bias = block.bias};
    tn_linear up = tn_bind_linear(loader, block.joined ? joined : apart);
    up.norm = tn_bind_rms_norm(loader, block.norm, hidden);
    up.activation = block.activation;
    up.gated = true;
    tn_linear down = tn_bind_linear(
        loader, (tn_projection){inner, {{"mlp.down_proj", .out = hidden}}, .bias = block.bias});
    down.residual = block.no_residual ? TN_NONE : stream;
    return tn_build_linear(&loader->builder, tn_build_linear(&loader->builder, stream, up), down);
}

tn_merge tn_bind_post_norm(tn_loader *loader, const char *module, int32_t stream) {
    return tn_merge_of(tn_bind_rms_norm(loader, module, loader->hidden_size), stream);
}
