/* A byte trie kept as one hash table of edges. A node is named by the slot of the edge into it. */
#ifndef TN_TOKENIZER_TRIE_H
#define TN_TOKENIZER_TRIE_H

#include "base/text.h"

#define TN_TRIE_ROOT 1U /* slots 0 and 1 hold no edge, so node 0 means none */

typedef struct tn_trie_slot {
    uint32_t edge; /* the parent node times 256, plus the byte; 0 in an empty slot */
    int32_t value; /* of the key that ends here, or -1 */
} tn_trie_slot;

typedef struct tn_trie {
    tn_trie_slot *slots;
    uint32_t slot_count;
} tn_trie;

typedef tn_str (*tn_trie_key)(const void *source, int32_t value);

/* Maps key_of(source, i) to i, for each i below `count`. Empty keys are left out, and of equal
 * keys the later wins. */
tine_status tn_trie_build(tn_trie *trie, tn_trie_key key_of, const void *source, int32_t count,
                          tine_error *error);
void tn_trie_free(tn_trie *trie);

/* The slot that holds `edge`, or the empty one where it would go. */
static inline uint32_t tn_trie_probe(const tn_trie *trie, uint32_t edge) {
    const uint64_t hash = edge * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    uint32_t at = 2 + (uint32_t)(hash * (trie->slot_count - 2) >> 32);
    while (trie->slots[at].edge != edge && trie->slots[at].edge != 0) {
        at = at + 1 < trie->slot_count ? at + 1 : 2;
    }
    return at;
}

/* The child of `node` along `byte`, or 0. */
static inline uint32_t tn_trie_step(const tn_trie *trie, uint32_t node, char byte) {
    const uint32_t at = tn_trie_probe(trie, node << 8 | (uint8_t)byte);
    return trie->slots[at].edge ? at : 0;
}

/* A walk along a text, through each key that starts it, shortest first. */
typedef struct tn_trie_walk {
    uint32_t node;
    size_t at;     /* in the text: the end of the key just found */
    int32_t value; /* of that key */
} tn_trie_walk;

static inline bool tn_trie_next(tn_trie_walk *walk, const tn_trie *trie, tn_str text) {
    while (walk->node && walk->at < text.length) {
        walk->node = tn_trie_step(trie, walk->node, text.data[walk->at++]);
        if (walk->node && trie->slots[walk->node].value >= 0) {
            walk->value = trie->slots[walk->node].value;
            return true;
        }
    }
    return false;
}

#endif
