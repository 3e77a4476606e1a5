/* The steps that a kernel test plays, and the seeded inputs that they have besides tokens. */
#ifndef TN_TESTS_KERNELS_SCRIPT_H
#define TN_TESTS_KERNELS_SCRIPT_H

#include "support/rig.h"

#define SCRIPT_SEQUENCES RIG_MAX_SEQUENCES

typedef enum script_extra {
    FEEDS_ALL = 1,  /* every row is given, and they lie one after another */
    FEEDS_SOME = 2, /* two rows in three are, and they lie in reverse */
    FEEDS_NONE = 4, /* the step is fed, but each row is NULL */
    PLACES = 8,     /* with one of those. Runs of rows see to their end, between runs that do not */
    LOOKUPS = 16,   /* among LOOKUP_ROWS rows */
    SHIFTS = 32,    /* each sequence has a rotary shift of its own */
    WANTS_ENDS = 64, /* a sequence's only output is its last row, which spans them all */
} script_extra;

#define LOOKUP_ROWS 75

/* How many rows each sequence adds in one step. A script ends with an empty step. */
typedef struct script_step {
    int32_t rows[SCRIPT_SEQUENCES];
    int32_t back_to[SCRIPT_SEQUENCES]; /* if not 0, it first goes back to this multiple of 64 */
    unsigned extras;                   /* script_extra flags */
} script_step;

/* Of that many sequences, with seeded lengths from 1 to `longest`. */
script_step crowded_step(int32_t sequences, int32_t longest, unsigned extras);

/* Gives the rig's step, which has all its sequences, its extras. Free the result once it has run.
 */
void *add_extras(test_rig *rig, unsigned extras, uint64_t seed);

#endif
