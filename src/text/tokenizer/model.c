/* Picks the model's kind, and holds what the kinds share. */
#include "text/tokenizer/model.h"

#include <stdio.h>

#include "text/tokenizer/fields.h"

static tine_status load_kind(tn_word_model *model, const tn_json *json, size_t added_count,
                             tine_error *error) {
    static const char *const types[] = {"BPE", "WordPiece", "Unigram", NULL};
    static const tn_word_model_kind *const kinds[] = {&tn_bpe, &tn_wordpiece, &tn_unigram};
    const tn_json *vocab = tn_json_get(json, "vocab");
    if (tn_json_get(json, "type")) {
        int type = 0;
        TN_TRY(tn_field_choice(&type, json, "type", types, error));
        model->kind = kinds[type];
    } else if (tn_json_get(json, "merges")) { /* old files are known by their fields */
        model->kind = &tn_bpe;
    } else if (tn_json_get(json, "max_input_chars_per_word")) {
        model->kind = &tn_wordpiece;
    } else if (tn_json_is(vocab, TN_JSON_ARRAY)) {
        model->kind = &tn_unigram;
    } else {
        return TN_FAIL(error, TINE_BAD_FILE, "type is missing");
    }
    model->unknown_id = -1;
    memset(model->byte_ids, -1, sizeof model->byte_ids);
    TN_TRY(tn_vocabulary_init(&model->vocabulary, (vocab ? vocab->count : 0) + added_count, error));
    return model->kind->load(model, json, error);
}

tine_status tn_word_model_load(tn_word_model *model, const tn_json *root, tine_error *error) {
    const tn_json *json = NULL;
    TN_TRY(tn_field_require(&json, root, "model", TN_JSON_OBJECT, error));
    const tn_json *added = tn_json_get(root, "added_tokens");
    const tine_status status = load_kind(model, json, added ? added->count : 0, error);
    if (status != TINE_OK) {
        tn_error_prefix(error, "model");
    }
    return status;
}

void tn_word_model_free(tn_word_model *model) {
    if (model->state) {
        model->kind->free(model->state);
    }
    tn_vocabulary_free(&model->vocabulary);
}

void tn_word_job_free(tn_word_job *job) {
    tn_buffer_free(&job->spelling);
    tn_buffer_free(&job->cells);
    tn_buffer_free(&job->queue);
}

tine_status tn_word_model_read_ids(tn_word_model *model, const tn_json *json, tine_error *error) {
    const tn_json *vocab = NULL;
    TN_TRY(tn_field_require(&vocab, json, "vocab", TN_JSON_OBJECT, error));
    for (uint32_t i = 0; i < vocab->count; i++) {
        const tn_str token = vocab->keys[i];
        int32_t id = 0;
        tine_status status = tn_field_index(&id, &vocab->items[i], TN_MAX_TOKENS, "the id", error);
        if (status == TINE_OK) {
            status = tn_vocabulary_add(&model->vocabulary, token, id, TN_TOKEN_IN_MODEL, error);
        }
        if (status != TINE_OK) {
            tn_error_prefix(error, "vocab: \"%.*s\"", TN_STR_ARGS(token));
            return status;
        }
    }
    return TINE_OK;
}

tine_status tn_word_model_read_byte_fallback(tn_word_model *model, const tn_json *json,
                                             tine_error *error) {
    bool byte_fallback = false;
    TN_TRY(tn_field_flag(&byte_fallback, json, "byte_fallback", error));
    for (int byte = 0; byte_fallback && byte < 256; byte++) {
        char token[sizeof "<0x00>"];
        snprintf(token, sizeof token, "<0x%02X>", (uint8_t)byte);
        model->byte_ids[byte] = tn_vocabulary_find(&model->vocabulary, tn_str_of(token));
    }
    return TINE_OK;
}

static tn_str spelling_of(const void *vocabulary, int32_t id) {
    return tn_vocabulary_spelling(vocabulary, id);
}

tine_status tn_word_model_build_trie(tn_trie *trie, const tn_word_model *model, tine_error *error) {
    return tn_trie_build(trie, spelling_of, &model->vocabulary, model->vocabulary.size, error);
}

bool tn_word_model_has_bytes(const tn_word_model *model, tn_str text) {
    for (size_t i = 0; i < text.length; i++) {
        if (model->byte_ids[(uint8_t)text.data[i]] < 0) {
            return false;
        }
    }
    return true;
}

tine_status tn_word_job_push_unknown(tn_word_job *job, tn_str text) {
    if (job->model->unknown_id < 0) {
        return TN_FAIL(job->error, TINE_INVALID_ARGUMENT,
                       "the tokenizer has no token for \"%.*s\", and no unknown token",
                       TN_STR_ARGS(text));
    }
    return tn_tokens_push(job->out, job->model->unknown_id, job->error);
}
