/* SentencePiece's precompiled normaliser: a double-array trie from text to its replacement. */
#ifndef TN_TOKENIZER_CHARSMAP_H
#define TN_TOKENIZER_CHARSMAP_H

#include "base/memory.h"
#include "text/tokenizer/rewrite.h"

typedef struct tn_charsmap {
    const uint8_t *units; /* of 32 bits, little-endian */
    size_t unit_count;
    tn_str replacements; /* each ends with a NUL */
} tn_charsmap;

/* The map lives in `arena`. */
tine_status tn_charsmap_load(tn_charsmap *map, tn_arena *arena, tn_str base64, tine_error *error);
void tn_charsmap_apply(tn_rewriter *rewriter, const tn_charsmap *map);

#endif
