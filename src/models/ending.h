/* What follows a model's last layer, by its task. */
#ifndef TN_MODELS_ENDING_H
#define TN_MODELS_ENDING_H

#include "models/loader.h"

/* Whether the layer that was entered last drops all but the outputs' rows. */
bool tn_layer_gathers(const tn_loader *loader);

/* Ends a decoder. `head` has the final norm, and the weight that tn_bind_vocabulary gave. */
void tn_add_decoder_ending(tn_loader *loader, int32_t stream, tn_linear head);

/* A row for each output, from the stream after its final norm. */
int32_t tn_add_pooling(tn_loader *loader, int32_t stream);

/* One of the small products that follow that, which stay in floats. */
tn_linear tn_bind_final_linear(tn_loader *loader, const char *module, int32_t in, int32_t out,
                               bool bias);

/* Such a product of the hidden size, then tanh. */
int32_t tn_add_pooler(tn_loader *loader, int32_t pooled, const char *module);

/* The one logit of a sequence classifier, by a module at the top of the checkpoint. */
void tn_add_classifier(tn_loader *loader, int32_t features, const char *module, bool bias);

/* Passes over what an encoder has for tasks other than its own, and the buffer of positions. */
void tn_skip_other_heads(tn_loader *loader);

#endif
