/* What a model that is too large for its card leaves on the host, and in which order. */
#ifndef TN_RUNTIME_OFFLOAD_H
#define TN_RUNTIME_OFFLOAD_H

#include "program/cut.h"

typedef struct tn_offload {
    bool tables;           /* those that are only looked up */
    int32_t expert_layers; /* that leave only their routed experts */
    int32_t layers;        /* that leave everything */
} tn_offload;

/* Each rung, from 1 up, leaves more on the host: the tables, then one more layer's experts, then
 * one more layer. The head stays on the card. `sides` is by op. False past the last rung. */
bool tn_offload_at(tn_offload *out, tn_side *sides, const tn_program *program, int32_t rung);

/* As in "the embeddings and the experts of 30 layers". */
void tn_offload_describe(char *out, size_t capacity, const tn_offload *offload);

#endif
