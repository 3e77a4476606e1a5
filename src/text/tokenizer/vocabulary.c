/* Every token's spelling by id, and id by spelling. */
#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/system.h"

tine_status tn_vocabulary_init(tn_vocabulary *vocabulary, size_t count, tine_error *error) {
    if (count > TN_MAX_TOKENS) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%zu tokens; the limit is %d", count,
                       TN_MAX_TOKENS);
    }
    size_t slot_count = 2;
    while (slot_count < 2 * count) {
        slot_count *= 2;
    }
    *vocabulary = (tn_vocabulary){
        .slots = calloc(slot_count, sizeof *vocabulary->slots),
        .slot_mask = slot_count - 1,
        .seed = tn_random_seed(),
    };
    return vocabulary->slots && TN_RESERVE(vocabulary->entries, vocabulary->capacity, count)
               ? TINE_OK
               : TN_FAIL_MEMORY(error);
}

void tn_vocabulary_free(tn_vocabulary *vocabulary) {
    tn_buffer_free(&vocabulary->spellings);
    free(vocabulary->entries);
    free(vocabulary->slots);
}

/* The slot that holds `token`, or the empty one where it would go. */
static int32_t *slot_for(const tn_vocabulary *vocabulary, tn_str token) {
    for (size_t at = XXH3_64bits_withSeed(token.data, token.length, vocabulary->seed);; at++) {
        int32_t *slot = &vocabulary->slots[at & vocabulary->slot_mask];
        if (*slot == 0 || tn_str_equal(tn_vocabulary_spelling(vocabulary, *slot - 1), token)) {
            return slot;
        }
    }
}

tine_status tn_vocabulary_add(tn_vocabulary *vocabulary, tn_str token, int32_t id, uint16_t flags,
                              tine_error *error) {
    if (token.length > TN_MAX_TOKEN_BYTES) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "a token of %zu bytes; the limit is %d",
                       token.length, TN_MAX_TOKEN_BYTES);
    }
    if (tn_vocabulary_has(vocabulary, id)) {
        return TN_FAIL(error, TINE_BAD_FILE, "id %d also belongs to \"%.*s\"", id,
                       TN_STR_ARGS(tn_vocabulary_spelling(vocabulary, id)));
    }
    const uint32_t offset = (uint32_t)vocabulary->spellings.length;
    tn_buffer_append(&vocabulary->spellings, token);
    if (vocabulary->spellings.failed ||
        !TN_RESERVE(vocabulary->entries, vocabulary->capacity, id + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    while (vocabulary->size <= id) {
        vocabulary->entries[vocabulary->size++] = (tn_token_entry){0};
    }
    vocabulary->entries[id] = (tn_token_entry){offset, (uint16_t)token.length, flags};
    vocabulary->count++;
    *slot_for(vocabulary, token) = id + 1;
    return TINE_OK;
}

int32_t tn_vocabulary_find(const tn_vocabulary *vocabulary, tn_str token) {
    return *slot_for(vocabulary, token) - 1;
}

int32_t tn_vocabulary_find_in_model(const tn_vocabulary *vocabulary, tn_str token) {
    const int32_t id = tn_vocabulary_find(vocabulary, token);
    return id >= 0 && (vocabulary->entries[id].flags & TN_TOKEN_IN_MODEL) ? id : -1;
}
