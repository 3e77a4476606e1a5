/* A transcript's own memory. */
#include "runtime/transcript.h"

#include <stdlib.h>

#include "base/memory.h"

tine_status tn_transcript_init(tn_transcript *out, const char *cache_namespace, tine_error *error) {
    const tn_str name = tn_str_of(cache_namespace ? cache_namespace : "");
    *out = (tn_transcript){.state = TN_NONE, .earlier_state = TN_NONE};
    if (name.length > TN_MAX_NAMESPACE_BYTES) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "cache_namespace has %zu bytes; the limit is %d", name.length,
                       TN_MAX_NAMESPACE_BYTES);
    }
    tn_buffer_append(&out->scope, (tn_str){"", 1});
    tn_buffer_append(&out->scope, name);
    return out->scope.failed ? TN_FAIL_MEMORY(error) : TINE_OK;
}

tine_status tn_transcript_reserve(tn_transcript *transcript, int32_t length, int32_t page_tokens,
                                  tine_error *error) {
    const int32_t pages = TN_DIVIDE_UP(length, page_tokens);
    bool reserved = TN_RESERVE(transcript->tokens, transcript->token_capacity, length);
    for (tn_store store = 0; store < TN_STORE_COUNT && reserved; store++) {
        tn_table *table = &transcript->tables[store];
        reserved = TN_RESERVE(table->items, table->capacity, pages);
    }
    return reserved ? TINE_OK : TN_FAIL_MEMORY(error);
}

void tn_transcript_free(tn_transcript *transcript) {
    tn_buffer_free(&transcript->scope);
    free(transcript->tokens);
    tn_image_rows_free(&transcript->images);
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        free(transcript->tables[store].items);
    }
}
