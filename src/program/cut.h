/* Cuts a program into two parts, for a card and for its host, which take turns within a step. */
#ifndef TN_PROGRAM_CUT_H
#define TN_PROGRAM_CUT_H

#include "program/program.h"

typedef enum tn_side {
    TN_SIDE_CARD,
    TN_SIDE_HOST,
    TN_SIDE_COUNT
} tn_side;

/* A part has only its own ops, weights and stores, and buffers only as wide as it needs. Values
 * keep their numbers and their buffers, so one that crosses finds its place free on the other side.
 * The parts borrow from the whole program, and are freed with `arena` alone. */
typedef struct tn_cut {
    tn_program parts[TN_SIDE_COUNT];
    tn_side first; /* of the first op; the parts' segments alternate from there */
    tn_arena arena;
} tn_cut;

/* `sides` is by op. Ops that make one value, or that use the same KV, must be on one side. False if
 * memory is short. */
bool tn_cut_program(tn_cut *out, const tn_program *whole, const tn_side *sides);

/* The op that writes the KV which an attention op reads: itself, unless that is shared. */
int32_t tn_kv_writer(const tn_program *program, int32_t reader);

#endif
