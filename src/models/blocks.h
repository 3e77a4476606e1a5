/* The blocks that families are made of. */
#ifndef TN_MODELS_BLOCKS_H
#define TN_MODELS_BLOCKS_H

#include "models/loader.h"

/* stream += project_out(attention(project_in(stream))), then stream += down(up(stream)) */
typedef struct tn_decoder_layer {
    tn_linear project_in;
    tn_attention attention;
    tn_linear project_out;
    tn_linear up;
    tn_linear down;
} tn_decoder_layer;

/* Gives the new stream. After the last layer's attention, no token's row matters but those whose
 * logits are wanted, so the rest are dropped there. */
int32_t tn_add_decoder_layer(tn_loader *loader, int32_t stream, int32_t index,
                             tn_decoder_layer layer);

void tn_add_language_head(tn_loader *loader, int32_t stream, tn_norm norm, int32_t weight);

tn_activation tn_read_activation(const tn_fields *config, const char *key, const char *fallback);

/* Reads a norm's epsilon. */
float tn_read_epsilon(const tn_fields *config, const char *key, double fallback);

/* Reads the most positions that a model was trained for. */
int32_t tn_read_context(const tn_fields *config, const char *key, int32_t fallback);

/* Refuses a head size that the attention op cannot take, blaming `key`. */
void tn_check_head_size(const tn_fields *config, const char *key, int32_t head_size);

#endif
