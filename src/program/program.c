/* What every holder of a program needs. */
#include "program/program.h"

#include <stdlib.h>

void tn_program_free(tn_program *program) {
    free(program->ops);
    free(program->values);
    free(program->buffers);
    free(program->weights);
    free(program->rotaries);
    tn_arena_free(&program->arena);
    *program = (tn_program){0};
}

const char *tn_norm_name(tn_norm_kind kind) {
    static const char *const names[] = {
        [TN_NORM_NONE] = "none",
        [TN_NORM_RMS] = "rms_norm",
        [TN_NORM_LAYER] = "layer_norm",
    };
    return names[kind];
}

const char *tn_activation_name(tn_activation activation) {
    static const char *const names[] = {
        [TN_ACTIVATION_NONE] = "none",         [TN_ACTIVATION_SILU] = "silu",
        [TN_ACTIVATION_GELU] = "gelu",         [TN_ACTIVATION_GELU_TANH] = "gelu_tanh",
        [TN_ACTIVATION_RELU] = "relu",         [TN_ACTIVATION_SIGMOID] = "sigmoid",
        [TN_ACTIVATION_SOFT_CAP] = "soft_cap", [TN_ACTIVATION_CLAMPED_SILU] = "clamped_silu",
    };
    return names[activation];
}

const char *tn_op_kind_name(tn_op_kind kind) {
    static const char *const names[] = {
        [TN_OP_EMBED] = "embed",     [TN_OP_LINEAR] = "linear",   [TN_OP_ATTENTION] = "attention",
        [TN_OP_EXPERTS] = "experts", [TN_OP_DELTA] = "delta",     [TN_OP_MERGE] = "merge",
        [TN_OP_GATE] = "gate",       [TN_OP_TWO_WAY] = "two_way", [TN_OP_FEED] = "feed",
        [TN_OP_LOOKUP] = "lookup",   [TN_OP_POOL] = "pool",       [TN_OP_ADJUST] = "adjust",
        [TN_OP_SAMPLE] = "sample",
    };
    return names[kind];
}
