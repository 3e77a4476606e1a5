/* The output stage, on scripted tokens: whole characters, stop strings and endings. */
#include "runtime/answer.h"
#include "support/scratch.h"

enum {
    END = 256, /* ids below it are single bytes, and those above it are `pieces` */
};

static const char *const pieces[] = {"go@", "@E", "ND!", "@@@END"};
static const tn_defaults ends = {.end_tokens = {END}, .end_token_count = 1};

static int load_tokenizer(void **state) {
    tn_buffer json = {0};
    tn_buffer_printf(&json, "{\"decoder\": {\"type\": \"Sequence\", \"decoders\": [{\"type\": "
                            "\"ByteFallback\"}, {\"type\": \"Fuse\"}]}, \"model\": {\"type\": "
                            "\"BPE\", \"byte_fallback\": true, \"merges\": [], \"vocab\": {");
    for (int byte = 0; byte < END; byte++) {
        tn_buffer_printf(&json, "\"<0x%02X>\": %d, ", byte, byte);
    }
    for (size_t i = 0; i < TN_COUNT(pieces); i++) {
        tn_buffer_printf(&json, "\"%s\": %zu, ", pieces[i], END + 1 + i);
    }
    tn_buffer_printf(&json, "\"<end>\": %d}}}", END);
    const tn_path folder = scratch_new();
    scratch_write(&folder, "tokenizer.json", json.data);
    tine_error error;
    require_ok(tn_tokenizer_load((tn_tokenizer **)state, folder.text, &error));
    scratch_remove(&folder);
    tn_buffer_free(&json);
    return 0;
}

static int free_tokenizer(void **state) {
    tn_tokenizer_free(*state);
    return 0;
}

typedef struct outcome {
    char text[128];
    tine_finish finish;
    int32_t tokens;
} outcome;

/* `tokens` ends with -1; max_tokens is their count. */
static outcome play(void **state, const int32_t *tokens, const char *const *stops,
                    size_t stop_count) {
    tine_error error;
    tn_arena arena = {0};
    tn_answer answer = {.ends = &ends, .prompt_tokens = 1, .logprobs = -1};
    while (tokens[answer.max_tokens] >= 0) {
        answer.max_tokens++;
    }
    require_ok(tn_stops_copy(&answer.stops, &arena, stops, stop_count, &error));
    require_ok(
        tn_detokenizer_new(&answer.detokenizer, *state, (tn_detokenizer_options){0}, &error));
    for (; *tokens >= 0; tokens++) {
        tn_answer_add(&answer, &(tn_sample){.token = *tokens});
    }
    outcome out = {0};
    for (tn_queued_event *node; (node = tn_answer_take(&answer)); free(node)) {
        const tn_str piece = {node->event.text, node->event.text_length};
        assert_int_equal(out.finish, TINE_FINISH_NONE);
        assert_int_equal(tn_utf8_valid_length(piece), piece.length);
        strncat(out.text, piece.data, sizeof out.text - 1 - strlen(out.text));
        out.finish = node->event.finish;
        out.tokens = node->event.generated_tokens;
    }
    tn_answer_free(&answer);
    tn_arena_free(&arena);
    return out;
}

static outcome play_bytes(void **state, const char *text, const char *const *stops,
                          size_t stop_count) {
    int32_t tokens[64];
    size_t count = 0;
    for (; text[count]; count++) {
        tokens[count] = (unsigned char)text[count];
    }
    tokens[count] = -1;
    return play(state, tokens, stops, stop_count);
}

static void a_stop_string_may_span_tokens(void **state) {
    const char *stop = "@@END";
    outcome out = play(state, (int32_t[]){END + 1, END + 2, END + 3, 'x', -1}, &stop, 1);
    assert_string_equal(out.text, "go");
    assert_true(out.finish == TINE_FINISH_STOP && out.tokens == 3);
    out = play(state, (int32_t[]){END + 1, END + 2, END, 'x', -1}, &stop, 1);
    assert_string_equal(out.text, "go@@E");
    assert_true(out.finish == TINE_FINISH_STOP && out.tokens == 3);
    out = play(state, (int32_t[]){END + 4, -1}, &stop, 1);
    assert_string_equal(out.text, "@");
    assert_int_equal(out.finish, TINE_FINISH_STOP);
    out = play(state, (int32_t[]){END + 1, END + 2, -1}, &stop, 1);
    assert_string_equal(out.text, "go@@E");
    assert_int_equal(out.finish, TINE_FINISH_LENGTH);
}

static void characters_come_whole(void **state) {
    assert_string_equal(play_bytes(state, "𩸽🦦", NULL, 0).text, "𩸽🦦");
    assert_string_equal(play_bytes(state, "\x9f", NULL, 0).text, "\xef\xbf\xbd");
    const char *stop = "🦦";
    assert_string_equal(play_bytes(state, "🦥🦦!", &stop, 1).text, "🦥");
}

static void random_word(char *out, size_t length, uint64_t seed) {
    for (size_t i = 0; i < length; i++) {
        out[i] = (char)('a' + tn_random(seed, i) % 3);
    }
    out[length] = '\0';
}

/* The oracle reads the text a byte at a time until it ends with a stop string. */
static size_t length_before_stop(const char *text, const tn_stops *stops) {
    for (size_t end = 1; end <= strlen(text); end++) {
        size_t longest = 0;
        for (size_t i = 0; i < stops->count; i++) {
            if (tn_str_ends_with((tn_str){text, end}, stops->strings[i])) {
                longest = TN_MAX(longest, stops->strings[i].length);
            }
        }
        if (longest > 0) {
            return end - longest;
        }
    }
    return strlen(text);
}

TEST(stops_do_not_depend_on_the_cuts) {
    for (uint64_t round = 0; round < 3000; round++) {
        char words[2][8];
        char text[32];
        random_word(words[0], 2 + round % 5, tn_random(round, 0));
        random_word(words[1], 2 + round % 3, tn_random(round, 1));
        random_word(text, 30, tn_random(round, 2));
        const tn_stops stops = {{tn_str_of(words[0]), tn_str_of(words[1])}, 2};
        size_t given = 0;
        bool stopped = false;
        for (size_t end = 0; !stopped && end < strlen(text);) {
            const size_t next = end + 1 + tn_random(round, 3 + end) % 7;
            end = TN_MIN(next, strlen(text));
            given += tn_stops_scan(&stopped, &stops, (tn_str){text + given, end - given});
        }
        assert_int_equal(stopped ? given : strlen(text), length_before_stop(text, &stops));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stop_string_may_span_tokens),
        cmocka_unit_test(characters_come_whole),
        cmocka_unit_test(stops_do_not_depend_on_the_cuts),
    };
    return cmocka_run_group_tests(tests, load_tokenizer, free_tokenizer);
}
