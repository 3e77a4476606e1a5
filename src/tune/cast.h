/* Made-up steps: how their rows fall to sequences, and which items of the stores those get. */
#ifndef TN_TUNE_CAST_H
#define TN_TUNE_CAST_H

#include "backend/engine.h"
#include "base/memory.h"

/* The sequences that are not `prompts` decode one row. */
typedef struct tn_cast {
    int32_t sequences;
    int32_t prompts;
    int32_t rows;   /* of each prompt */
    int32_t length; /* of each sequence after the step, unless its rows alone are more */
} tn_cast;

/* Whether the program, or the whole that it is a part of, samples. One that does not is an encoder,
 * a scorer or a tower: it never decodes, and its steps are mostly of whole sequences. */
bool tn_decodes(const tn_program *program);

/* Of the step that stands for a shape. */
tn_cast tn_cast_of(const tn_engine *engine, const tn_shape *shape);

/* With seeded tokens, if there is a vocabulary, and no outputs. Its stores cannot be used before
 * they are dealt. */
bool tn_cast_step(tn_step *out, tn_arena *arena, const tn_engine *engine, tn_cast roles);

/* Wants the logits of every `stride`-th row. */
bool tn_add_outputs(tn_step *step, tn_arena *arena, int32_t count, int32_t stride);

/* Of the store, if no two sequences share any; 0 if the program does not use it. */
int32_t tn_items_wanted(const tn_engine *engine, tn_cast roles, tn_store store);

/* Gives the step items of a store, from 0 up, in the order that a step of that shape has them.
 * Returns how many; 0 if `available` are too few. */
int32_t tn_deal_items(tn_step *step, const tn_engine *engine, const tn_shape *shape, tn_store store,
                      int32_t available);

static inline tn_cast tn_plain_cast(int32_t sequences, int32_t rows, int32_t depth) {
    return (tn_cast){sequences, sequences, rows, depth + rows};
}

/* A whole step of a plain cast, on the items that it wants, with an output for each sequence. With
 * no vocabulary, its rows are given. */
bool tn_plain_step(tn_step *out, tn_arena *arena, const tn_engine *engine, tn_cast roles);

#endif
