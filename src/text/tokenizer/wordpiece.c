/* WordPiece: the longest piece at each place, or the unknown token for the whole word. */
#include <stdlib.h>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/model.h"
#include "text/tokenizer/unicode.h"

typedef struct wordpiece {
    tn_trie trie;
    uint32_t after_prefix; /* the node where pieces that continue a word start, or 0 */
    int32_t max_characters;
} wordpiece;

static tine_status load(tn_word_model *model, const tn_json *json, tine_error *error) {
    wordpiece *self = model->state = calloc(1, sizeof *self);
    if (!self) {
        return TN_FAIL_MEMORY(error);
    }
    const char *limit = "max_input_chars_per_word";
    const tn_json *unknown = NULL;
    const tn_json *prefix = NULL;
    TN_TRY(tn_word_model_read_ids(model, json, error));
    TN_TRY(tn_field_require(&unknown, json, "unk_token", TN_JSON_STRING, error));
    TN_TRY(tn_field_require(&prefix, json, "continuing_subword_prefix", TN_JSON_STRING, error));
    TN_TRY(
        tn_field_index(&self->max_characters, tn_json_get(json, limit), INT32_MAX, limit, error));
    TN_TRY(tn_word_model_build_trie(&self->trie, model, error));
    model->unknown_id = tn_vocabulary_find(&model->vocabulary, unknown->string);
    self->after_prefix = TN_TRIE_ROOT;
    for (size_t i = 0; self->after_prefix && i < prefix->string.length; i++) {
        self->after_prefix = tn_trie_step(&self->trie, self->after_prefix, prefix->string.data[i]);
    }
    return TINE_OK;
}

static void free_state(void *state) {
    tn_trie_free(&((wordpiece *)state)->trie);
    free(state);
}

static size_t count_characters(tn_str text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++) {
        count += !tn_is_continuation(text.data[i]);
    }
    return count;
}

static tine_status encode(tn_word_job *job, tn_str word) {
    const wordpiece *self = job->model->state;
    const size_t limit = (size_t)self->max_characters;
    if (word.length > limit && count_characters(word) > limit) {
        return tn_word_job_push_unknown(job, word);
    }
    const size_t first = job->out->count;
    for (size_t at = 0; at < word.length;) {
        tn_trie_walk walk = {.node = at == 0 ? TN_TRIE_ROOT : self->after_prefix, .at = at};
        int32_t longest = -1;
        while (tn_trie_next(&walk, &self->trie, word)) {
            if (tn_word_job_allows(job, walk.value)) {
                longest = walk.value;
                at = walk.at;
            }
        }
        if (longest < 0) {
            job->out->count = first;
            return tn_word_job_push_unknown(job, word);
        }
        TN_TRY(tn_tokens_push(job->out, longest, job->error));
    }
    return TINE_OK;
}

const tn_word_model_kind tn_wordpiece = {load, encode, free_state};
