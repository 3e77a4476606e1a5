/* Every token's spelling by id, and id by spelling. */
#ifndef TN_TOKENIZER_VOCABULARY_H
#define TN_TOKENIZER_VOCABULARY_H

#include "base/json.h"

#define TN_MAX_TOKENS (1 << 22)
#define TN_MAX_TOKEN_BYTES 4096

enum {
    TN_TOKEN_IN_MODEL = 1,
    TN_TOKEN_ADDED = 2,
    TN_TOKEN_CONTROL = 4,
};

typedef struct tn_token_entry {
    uint32_t offset;
    uint16_t length;
    uint16_t flags; /* 0 for an id that has no token */
} tn_token_entry;

typedef struct tn_vocabulary {
    tn_buffer spellings;
    tn_token_entry *entries;
    size_t capacity;
    int32_t size;   /* one more than the highest id */
    int32_t count;  /* of tokens */
    int32_t *slots; /* open addressing: an id plus one, or 0 */
    size_t slot_mask;
    uint64_t seed; /* random, so that no file can be made to collide */
} tn_vocabulary;

/* Makes room for `count` calls of tn_vocabulary_add. */
tine_status tn_vocabulary_init(tn_vocabulary *vocabulary, size_t count, tine_error *error);
void tn_vocabulary_free(tn_vocabulary *vocabulary);

/* An id may be used once. Of two tokens spelt alike, the later is found. */
tine_status tn_vocabulary_add(tn_vocabulary *vocabulary, tn_str token, int32_t id, uint16_t flags,
                              tine_error *error);

/* The id, or -1. */
int32_t tn_vocabulary_find(const tn_vocabulary *vocabulary, tn_str token);
int32_t tn_vocabulary_find_in_model(const tn_vocabulary *vocabulary, tn_str token);

static inline bool tn_vocabulary_has(const tn_vocabulary *vocabulary, int32_t id) {
    return id >= 0 && id < vocabulary->size && vocabulary->entries[id].flags != 0;
}

static inline bool tn_vocabulary_is_control(const tn_vocabulary *vocabulary, int32_t id) {
    return vocabulary->entries[id].flags & TN_TOKEN_CONTROL;
}

static inline tn_str tn_vocabulary_spelling(const tn_vocabulary *vocabulary, int32_t id) {
    const tn_token_entry entry = vocabulary->entries[id];
    return (tn_str){vocabulary->spellings.data + entry.offset, entry.length};
}

#endif
