/* Encodes a request with images as a model would, and prints the outcome as JSON. It first makes
 * each allocation fail in turn, which must give an error and leak nothing.
 *
 *     prompt_driver FOLDER MOST_PIXELS REQUEST_JSON
 *
 * The request has one of "messages" (pairs of role and text), "chat_json", "text" and "tokens", and
 * "images": pairs of a path and a message's index. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "runtime/prompt.h"
#include "support/failing_memory.h"

enum {
    MOST_ITEMS = 1024
};

typedef struct lists {
    tine_message messages[MOST_ITEMS];
    int32_t tokens[MOST_ITEMS];
    tine_image images[MOST_ITEMS];
} lists;

static tine_status read_request(tine_request *out, lists *room, const tn_json *json,
                                tine_error *error) {
    tine_prompt *prompt = &out->prompt;
    const tn_json *messages = tn_json_get(json, "messages");
    for (; messages && prompt->message_count < messages->count; prompt->messages = room->messages) {
        const tn_json *pair = messages->items[prompt->message_count].items;
        room->messages[prompt->message_count++] =
            (tine_message){pair[0].string.data, pair[1].string.data};
    }
    const tn_json *tokens = tn_json_get(json, "tokens");
    for (; tokens && prompt->token_count < tokens->count; prompt->token_count++) {
        room->tokens[prompt->token_count] = (int32_t)tokens->items[prompt->token_count].integer;
        prompt->tokens = room->tokens;
    }
    const tn_json *chat = tn_json_get(json, "chat_json");
    const tn_json *text = tn_json_get(json, "text");
    prompt->chat_json = chat ? chat->string.data : NULL;
    prompt->text = text ? text->string.data : NULL;
    prompt->text_length = text ? text->string.length : 0;
    const tn_json *images = tn_json_get(json, "images");
    for (out->images = room->images; out->image_count < images->count; out->image_count++) {
        const tn_json *pair = images->items[out->image_count].items;
        tn_str file;
        TN_TRY(tn_file_map(&file, pair[0].string.data, error));
        room->images[out->image_count] = (tine_image){file.data, file.length, pair[1].integer};
    }
    return TINE_OK;
}

static void print_list(const char *key, const int32_t *items, size_t count) {
    printf("\"%s\": [", key);
    for (size_t i = 0; i < count; i++) {
        printf(i ? ", %d" : "%d", items[i]);
    }
    printf("], ");
}

static void print_prompt(const tn_encoded_prompt *prompt) {
    printf("{");
    print_list("tokens", prompt->ids.ids, prompt->ids.count);
    print_list("boundaries", prompt->boundaries.positions, prompt->boundaries.count);
    printf("\"runs\": [");
    for (size_t i = 0; i < prompt->image_count; i++) {
        const tn_prompt_image *image = &prompt->images[i];
        printf("%s[%d, %d, %zu]", i ? ", " : "", image->first_token, image->fit.tokens,
               image->file.length);
    }
    printf("]}\n");
}

static tine_status encode(const tine_tokenizer *tokenizer, int64_t most_pixels, const char *text,
                          tn_arena *arena, tine_error *error) {
    tn_image_rules images = tokenizer->placeholder.rules;
    images.most_pixels = most_pixels;
    const tn_prompt_rules rules = {tokenizer, &images, .wants_boundaries = true};
    const tn_json *json = NULL;
    tine_request request = {0};
    lists room;
    TN_TRY(tn_json_parse(&json, arena, tn_str_of(text), error));
    TN_TRY(read_request(&request, &room, json, error));
    tine_status status = TINE_OUT_OF_MEMORY;
    for (long allowed = 0; status == TINE_OUT_OF_MEMORY; allowed++) {
        tn_encoded_prompt prompt = {0};
        allocations_left = allowed;
        status = tn_prompt_encode(&prompt, &request, &rules, error);
        allocations_left = -1;
        if (status == TINE_OK) {
            print_prompt(&prompt);
        }
        tn_encoded_prompt_free(&prompt);
    }
    return status;
}

int main(int count, char **words) {
    tine_tokenizer *tokenizer = NULL;
    if (count != 4 || tine_tokenizer_load(&tokenizer, words[1], NULL) != TINE_OK) {
        return 1;
    }
    tn_arena arena = {0};
    tine_error error;
    if (encode(tokenizer, strtoll(words[2], NULL, 10), words[3], &arena, &error) != TINE_OK) {
        tn_buffer quoted = {0};
        tn_json_quote(&quoted, tn_str_of(error.message));
        printf("{\"error\": %s}\n", tn_buffer_str(&quoted).data);
        tn_buffer_free(&quoted);
    }
    tn_arena_free(&arena);
    tine_tokenizer_free(tokenizer);
    return 0;
}
