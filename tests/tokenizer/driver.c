/* Serves the tokenizer to the Python tests, on a thread with a small stack.
 *
 * A request is a command, a flags word and a length, each of 32 bits, then that many bytes. The
 * answer is a status and a length, then the result or the error's message.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/tokenizer/tokenizer.h"

enum {
    LOAD,
    ENCODE,
    DECODE,
    FIND,
    FAIL_ALLOCATION,
    ENCODE_SEGMENTS
};
enum {
    POST_PROCESS = 1,
    HAS_MESSAGE_FLAGS = 2
};
enum {
    KEEP_CONTROL = 1,
    CONTINUES = 2
};
enum {
    STACK_BYTES = 128 << 10
};

#define DELTA_END "\xff" /* never part of UTF-8 */

/* The linker sends Tine's allocations here. The one that counts this down to zero fails. */
static uint32_t allocations_to_failure;

void *real_calloc(size_t count, size_t size) __asm__("__real_calloc");
void *real_realloc(void *memory, size_t size) __asm__("__real_realloc");
void *failing_calloc(size_t count, size_t size) __asm__("__wrap_calloc");
void *failing_realloc(void *memory, size_t size) __asm__("__wrap_realloc");

static bool should_fail(void) {
    return allocations_to_failure > 0 && --allocations_to_failure == 0;
}

void *failing_calloc(size_t count, size_t size) {
    return should_fail() ? NULL : real_calloc(count, size);
}

void *failing_realloc(void *memory, size_t size) {
    return should_fail() ? NULL : real_realloc(memory, size);
}

static void append_ids(tn_buffer *answer, const int32_t *ids, size_t count) {
    tn_buffer_append(answer, (tn_str){(const char *)ids, count * sizeof *ids});
}

/* With HAS_MESSAGE_FLAGS, the second half of the body flags the first. */
static tine_status encode(tn_buffer *answer, const tn_tokenizer *tokenizer, uint32_t flags,
                          tn_str body, tine_error *error) {
    tn_encode_input input = {.text = body, .post_process = flags & POST_PROCESS};
    if (flags & HAS_MESSAGE_FLAGS) {
        input.text.length /= 2;
        input.from_message = (const uint8_t *)body.data + input.text.length;
    }
    tn_tokens tokens = {0};
    const tine_status status = tn_tokenizer_encode(&tokens, tokenizer, &input, error);
    append_ids(answer, tokens.ids, tokens.count);
    free(tokens.ids);
    return status;
}

/* A NUL parts the texts of a pair. The flags are twice the limit, plus 1 to cut the start. */
static tine_status encode_segments(tn_buffer *answer, const tn_tokenizer *tokenizer, uint32_t flags,
                                   tn_str body, tine_error *error) {
    tn_segmented_input input = {{body}, .limit = flags / 2, .cuts_start = flags % 2};
    input.texts[0].length = strnlen(body.data, body.length);
    input.is_pair = input.texts[0].length < body.length;
    input.texts[1] = tn_str_after(body, input.texts[0].length + input.is_pair);
    tn_segmented made = {0};
    const tine_status status = tn_tokenizer_encode_segments(&made, tokenizer, &input, error);
    append_ids(answer, &(int32_t){(int32_t)made.full_count}, 1);
    append_ids(answer, made.tokens.ids, made.tokens.count);
    append_ids(answer, made.segments.ids, made.segments.count);
    free(made.tokens.ids);
    free(made.segments.ids);
    return status;
}

static tine_status decode(tn_buffer *answer, const tn_tokenizer *tokenizer, uint32_t flags,
                          tn_str body, tine_error *error) {
    const tn_detokenizer_options options = {.keep_control_tokens = flags & KEEP_CONTROL,
                                            .continues_text = flags & CONTINUES};
    tn_detokenizer *detokenizer = NULL;
    TN_TRY(tn_detokenizer_new(&detokenizer, tokenizer, options, error));
    for (size_t at = 0; at < body.length; at += sizeof(int32_t)) {
        int32_t id = 0;
        memcpy(&id, body.data + at, sizeof id);
        tn_detokenizer_push(answer, detokenizer, id);
        tn_buffer_append(answer, tn_str_of(DELTA_END));
    }
    tn_detokenizer_finish(answer, detokenizer);
    tn_detokenizer_free(detokenizer);
    return TINE_OK;
}

static tine_status obey(tn_buffer *answer, tn_tokenizer **tokenizer, uint32_t command,
                        uint32_t flags, tn_str body, tine_error *error) {
    switch (command) {
    case LOAD:
        tn_tokenizer_free(*tokenizer);
        TN_TRY(tn_tokenizer_load(tokenizer, body.data, error));
        append_ids(answer, &(int32_t){tn_tokenizer_size(*tokenizer)}, 1);
        return TINE_OK;
    case ENCODE:
        return encode(answer, *tokenizer, flags, body, error);
    case ENCODE_SEGMENTS:
        return encode_segments(answer, *tokenizer, flags, body, error);
    case DECODE:
        return decode(answer, *tokenizer, flags, body, error);
    case FAIL_ALLOCATION:
        allocations_to_failure = flags;
        return TINE_OK;
    default:
        append_ids(answer, &(int32_t){tn_tokenizer_find(*tokenizer, body)}, 1);
        return TINE_OK;
    }
}

static void *serve(void *unused) {
    tn_tokenizer *tokenizer = NULL;
    uint32_t request[3];
    while (fread(request, sizeof request, 1, stdin) == 1) {
        /* A path needs its NUL. Nothing else gets one, so that ASan sees a read past the end. */
        const size_t length = request[2];
        char *body = real_calloc(length + (request[0] == LOAD || length == 0), 1);
        if (!body || fread(body, 1, length, stdin) != length) {
            abort();
        }
        tn_buffer answer = {0};
        tine_error error;
        tine_status status =
            obey(&answer, &tokenizer, request[0], request[1], (tn_str){body, length}, &error);
        status = answer.failed ? TN_FAIL_MEMORY(&error) : status;
        const tn_str text = status == TINE_OK ? tn_buffer_str(&answer) : tn_str_of(error.message);
        fwrite((uint32_t[]){status, (uint32_t)text.length}, sizeof(uint32_t), 2, stdout);
        fwrite(text.data, 1, text.length, stdout);
        fflush(stdout);
        tn_buffer_free(&answer);
        free(body);
    }
    tn_tokenizer_free(tokenizer);
    return unused;
}

int main(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    return pthread_attr_init(&attributes) || pthread_attr_setstacksize(&attributes, STACK_BYTES) ||
           pthread_create(&thread, &attributes, serve, NULL) || pthread_join(thread, NULL);
}
