/* The prefix cache's index: a tree whose roots are scopes, and whose other nodes each stand for a
 * page of tokens after their parent's. A node is found by its parent and its whole content; the
 * hash only picks a bucket. */
#ifndef TN_RUNTIME_PREFIX_TREE_H
#define TN_RUNTIME_PREFIX_TREE_H

#include <sys/queue.h>

#include "base/text.h"
#include "program/program.h"

typedef enum tn_worth {
    TN_WORTH_PASSING, /* cached until a sequence moves past it */
    TN_WORTH_MINOR,   /* kept, but evicted before any other */
    TN_WORTH_CHIEF,
} tn_worth;

/* What a node holds of one store, for the tree's owner. */
typedef struct tn_prefix_item {
    TAILQ_ENTRY(tn_prefix) idle;
    uint64_t idle_since;
    int32_t item; /* TN_NONE in a new node */
    tn_worth worth;
} tn_prefix_item;

typedef struct tn_prefix {
    struct tn_prefix *parent; /* NULL in a root */
    struct tn_prefix *next_in_bucket;
    tn_prefix_item held[TN_STORE_COUNT]; /* its tokens' pages, and the state after them */
    uint64_t hash;
    int32_t children;
    size_t length;
    char content[];
} tn_prefix;

/* Start from {0}, with a `seed` that clients cannot guess. */
typedef struct tn_prefix_tree {
    uint64_t seed;
    tn_prefix **buckets;
    size_t bucket_count;
    size_t count;
} tn_prefix_tree;

tn_prefix *tn_prefix_find(const tn_prefix_tree *tree, const tn_prefix *parent, tn_str content);

/* Adds a node that is not there yet. NULL if memory is short. */
tn_prefix *tn_prefix_add(tn_prefix_tree *tree, tn_prefix *parent, tn_str content);

/* Removes a node that has no children, and its root if that is left with none. */
void tn_prefix_remove(tn_prefix_tree *tree, tn_prefix *node);

/* Removes every node, and frees all that the tree holds. It may be used again. */
void tn_prefix_tree_clear(tn_prefix_tree *tree);

#endif
