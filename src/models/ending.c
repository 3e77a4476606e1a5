/* Adds a model's head, its pooling, or its classifier. */
#include "models/ending.h"

bool tn_layer_gathers(const tn_loader *loader) {
    return loader->layer == loader->layers - 1 && loader->task.pooled != TN_POOL_MEAN;
}

int32_t tn_add_pooling(tn_loader *loader, int32_t stream) {
    return loader->task.pooled == TN_POOL_MEAN
               ? tn_build_pool(&loader->builder, stream, (tn_pooling){0})
               : stream;
}

tn_linear tn_bind_final_linear(tn_loader *loader, const char *module, int32_t in, int32_t out,
                               bool bias) {
    return tn_bind_linear(
        loader, (tn_projection){in, {{module, out, .role = TN_ROLE_FINAL}}, .bias = bias});
}

int32_t tn_add_pooler(tn_loader *loader, int32_t pooled, const char *module) {
    const int32_t hidden = loader->hidden_size;
    tn_linear linear = tn_bind_final_linear(loader, module, hidden, hidden, true);
    linear.activation = TN_ACTIVATION_SOFT_CAP;
    linear.limit = 1;
    return tn_build_scores(&loader->builder, pooled, linear);
}

void tn_add_classifier(tn_loader *loader, int32_t features, const char *module, bool bias) {
    tn_loader_enter(loader, "");
    tn_build_scores(&loader->builder, features,
                    tn_bind_final_linear(loader, module, loader->hidden_size, 1, bias));
}

void tn_add_decoder_ending(tn_loader *loader, int32_t stream, tn_linear head) {
    tn_builder *builder = &loader->builder;
    if (loader->ending == TN_ENDING_LOGITS) {
        tn_build_head(builder, stream, head);
    } else if (loader->ending == TN_ENDING_ANSWERS) {
        tn_build_scores(builder, stream, head);
    } else {
        const int32_t normed = tn_build_merge(builder, stream, tn_merge_of(head.norm, TN_NONE));
        const int32_t pooled = tn_add_pooling(loader, normed);
        if (loader->ending == TN_ENDING_CLASSIFIER) {
            tn_add_classifier(loader, pooled, "score", false);
        }
        tn_loader_skip_all(loader, "score.");
    }
}

void tn_skip_other_heads(tn_loader *loader) {
    static const char *const heads[] = {"cls.", "lm_head.", "head.", "decoder.", "classifier."};
    tn_loader_enter_root(loader);
    tn_loader_skip(loader, "embeddings.position_ids");
    tn_loader_skip(loader, "embeddings.token_type_ids");
    tn_loader_skip_all(loader, tn_name_of("%spooler.", loader->root).text);
    for (size_t i = 0; loader->ending != TN_ENDING_CLASSIFIER && i < TN_COUNT(heads); i++) {
        tn_loader_skip_all(loader, heads[i]);
    }
}
