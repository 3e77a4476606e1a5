/* Builds a byte trie. */
#include "text/tokenizer/trie.h"

#include <stdlib.h>

#include "base/memory.h"

enum {
    MAX_SLOTS = 1 << 24
}; /* an edge has 24 bits for its parent */

/* False if the table gets too full to stay fast. */
static bool insert_keys(tn_trie *trie, tn_trie_key key_of, const void *source, int32_t count) {
    uint32_t room = trie->slot_count / 4 * 3;
    for (int32_t value = 0; value < count; value++) {
        const tn_str key = key_of(source, value);
        uint32_t node = TN_TRIE_ROOT;
        for (size_t i = 0; i < key.length; i++) {
            const uint32_t edge = node << 8 | (uint8_t)key.data[i];
            node = tn_trie_probe(trie, edge);
            if (trie->slots[node].edge == 0) {
                if (room-- == 0) {
                    return false;
                }
                trie->slots[node] = (tn_trie_slot){edge, -1};
            }
        }
        trie->slots[node].value = value;
    }
    return true;
}

tine_status tn_trie_build(tn_trie *trie, tn_trie_key key_of, const void *source, int32_t count,
                          tine_error *error) {
    /* Nodes cannot move, so a table that proves too small is built again. Real vocabularies have
     * two or three nodes to a key. */
    for (size_t wanted = 5 * (size_t)count + 256;; wanted *= 2) {
        trie->slot_count = (uint32_t)TN_MIN(wanted, MAX_SLOTS);
        trie->slots = calloc(trie->slot_count, sizeof *trie->slots);
        if (!trie->slots) {
            return TN_FAIL_MEMORY(error);
        }
        if (insert_keys(trie, key_of, source, count)) {
            return TINE_OK;
        }
        tn_trie_free(trie);
        if (wanted >= MAX_SLOTS) {
            return TN_FAIL(error, TINE_UNSUPPORTED, "the tokens have over %d different prefixes",
                           MAX_SLOTS / 4 * 3);
        }
    }
}

void tn_trie_free(tn_trie *trie) {
    free(trie->slots);
    *trie = (tn_trie){0};
}
