/* Programs for the fake device, which reads no weights: seeded odd ones, and a plain mixture. */
#ifndef TN_TESTS_ODD_PROGRAMS_H
#define TN_TESTS_ODD_PROGRAMS_H

#include "program/program.h"

/* From `least` to `most`. Moves the seed on. */
int32_t draw(uint64_t *seed, int32_t least, int32_t most);

/* A few kinds of layer in turn, over any mix of the stores. */
tn_program odd_program(uint64_t *seed);

typedef struct mixture {
    int32_t layers;
    int32_t routed;
    int32_t top_k;
    int32_t shared;
    int32_t window; /* of each layer's attention, or 0 */
} mixture;

enum {
    MIXTURE_WIDTH = 32,
    MIXTURE_INNER = 64,
};

tn_program mixture_program(mixture sizes);

typedef enum role {
    ENCODER,
    TOWER,
    EMBEDDING_DECODER,
    DECODER,
    PICTURED_DECODER, /* the same, with feed ops and attention that sees ahead */
} role;

tn_program program_in_role(role kind);

#endif
