/* The keys of one program on one device: each problem that has a choice, and what was chosen. */
#ifndef TN_TUNE_KEYS_H
#define TN_TUNE_KEYS_H

#include "tune/families.h"

typedef struct tn_key {
    const tn_kernel_family *family;
    const char *text; /* the family's name, then the problem */
    tn_posing posing;
    tine_candidate *candidates; /* in the order of tn_list_candidates */
    int32_t candidate_count;
    int32_t fallback;
    int32_t chosen;
    double estimate; /* the fallback's seconds */
    tine_choice_source source;
    /* As in the tn_stage that it was measured on, since the tuner last began to measure. */
    tn_cast stand_in;
    double scale;
    bool missing; /* from the profile, even as an estimate */
    bool unsaved;
} tn_key;

/* Start from {0}. */
typedef struct tn_keys {
    tn_arena arena;
    tn_key *items; /* by family, then from small to large */
    size_t count;
    size_t capacity;
    tn_key **by_text;
} tn_keys;

/* Every key starts as missing, with the fallback chosen. */
tine_status tn_keys_list(tn_keys *keys, const tn_engine *engine, tine_error *error);
void tn_keys_free(tn_keys *keys);

/* Marks the key as measured, once its candidates have their times. */
void tn_key_decide(tn_key *key, int32_t winner, const tn_stage *stage);

/* Long contexts share their stand-in. Gives the key the outcome of one that differs only in its
 * context, if that had the same candidates and was measured on the same stage. */
bool tn_key_borrow(tn_key *key, const tn_keys *keys, const tn_stage *stage);

/* NULL if there is none. */
tn_key *tn_key_named(const tn_keys *keys, const char *text);
tn_key *tn_key_for(const tn_keys *keys, const tn_problem *problem);

#endif
