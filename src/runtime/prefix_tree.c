/* The tree's nodes, in one chained hash table. */
#include "runtime/prefix_tree.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"

enum {
    FEWEST_BUCKETS = 16,
};

static uint64_t hash_of(const tn_prefix_tree *tree, const tn_prefix *parent, tn_str content) {
    return XXH3_64bits_withSeed(content.data, content.length, parent ? parent->hash : tree->seed);
}

static tn_prefix **bucket_of(const tn_prefix_tree *tree, uint64_t hash) {
    return &tree->buckets[hash & (tree->bucket_count - 1)];
}

tn_prefix *tn_prefix_find(const tn_prefix_tree *tree, const tn_prefix *parent, tn_str content) {
    tn_prefix *node = tree->count > 0 ? *bucket_of(tree, hash_of(tree, parent, content)) : NULL;
    while (node && (node->parent != parent || node->length != content.length ||
                    memcmp(node->content, content.data, content.length) != 0)) {
        node = node->next_in_bucket;
    }
    return node;
}

static void link_in(tn_prefix_tree *tree, tn_prefix *node) {
    tn_prefix **bucket = bucket_of(tree, node->hash);
    node->next_in_bucket = *bucket;
    *bucket = node;
}

static bool make_room(tn_prefix_tree *tree) {
    if (tree->count < tree->bucket_count) {
        return true;
    }
    const tn_prefix_tree old = *tree;
    const size_t count = TN_MAX(2 * old.bucket_count, FEWEST_BUCKETS);
    tn_prefix **buckets = (tn_prefix **)calloc(count, sizeof(tn_prefix *));
    if (!buckets) {
        return false;
    }
    tree->buckets = buckets;
    tree->bucket_count = count;
    for (size_t i = 0; i < old.bucket_count; i++) {
        for (tn_prefix *node = old.buckets[i], *next; node; node = next) {
            next = node->next_in_bucket;
            link_in(tree, node);
        }
    }
    free((void *)old.buckets);
    return true;
}

tn_prefix *tn_prefix_add(tn_prefix_tree *tree, tn_prefix *parent, tn_str content) {
    tn_prefix *node = make_room(tree) ? malloc(sizeof *node + content.length) : NULL;
    if (!node) {
        return NULL;
    }
    *node = (tn_prefix){parent, .hash = hash_of(tree, parent, content), .length = content.length};
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        node->held[store].item = TN_NONE;
    }
    memcpy(node->content, content.data, content.length);
    link_in(tree, node);
    tree->count++;
    if (parent) {
        parent->children++;
    }
    return node;
}

static void discard(tn_prefix_tree *tree, tn_prefix *node) {
    tn_prefix **link = bucket_of(tree, node->hash);
    while (*link != node) {
        link = &(*link)->next_in_bucket;
    }
    *link = node->next_in_bucket;
    tree->count--;
    free(node);
}

void tn_prefix_remove(tn_prefix_tree *tree, tn_prefix *node) {
    tn_prefix *parent = node->parent;
    discard(tree, node);
    if (parent) {
        parent->children--;
        if (!parent->parent && parent->children == 0) {
            discard(tree, parent);
        }
    }
}

void tn_prefix_tree_clear(tn_prefix_tree *tree) {
    for (size_t i = 0; i < tree->bucket_count; i++) {
        for (tn_prefix *node = tree->buckets[i], *next; node; node = next) {
            next = node->next_in_bucket;
            free(node);
        }
    }
    free((void *)tree->buckets);
    *tree = (tn_prefix_tree){.seed = tree->seed};
}
