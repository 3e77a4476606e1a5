/* Loads a tokenizer from its file. */
#include <stdlib.h>

#include "base/file.h"
#include "base/system.h"
#include "text/tokenizer/parts.h"

/* "truncation" and "padding" are left unread on purpose: no text is ever cut silently. */
static tine_status load_parts(tn_tokenizer *tokenizer, const tn_json *root, tine_error *error) {
    tn_vocabulary *vocabulary = &tokenizer->model.vocabulary;
    TN_TRY(tn_word_model_load(&tokenizer->model, root, error));
    TN_TRY(tn_normalizer_load(&tokenizer->normalizer, root, error));
    TN_TRY(tn_added_load(&tokenizer->added, vocabulary, &tokenizer->normalizer, root, error));
    TN_TRY(tn_pre_tokenizer_load(&tokenizer->pre_tokenizer, root, error));
    TN_TRY(tn_post_processor_load(&tokenizer->frames, vocabulary, root, error));
    return tn_decoder_load(&tokenizer->decoder, root, error);
}

static tine_status fail_as_missing(const char *folder, tine_error *error) {
    static const char *const older_files[] = {"tokenizer.model", "spiece.model",
                                              "sentencepiece.bpe.model", "vocab.json", "vocab.txt"};
    for (size_t i = 0; i < TN_COUNT(older_files); i++) {
        tn_path path;
        TN_TRY(tn_path_join(&path, folder, older_files[i], error));
        if (tn_path_exists(path.text)) {
            return TN_FAIL(error, TINE_UNSUPPORTED,
                           "%s: tokenizer.json is needed, and there is only %s; transformers' "
                           "AutoTokenizer writes it with save_pretrained",
                           folder, older_files[i]);
        }
    }
    return TN_FAIL(error, TINE_IO_ERROR, "%s: tokenizer.json is needed, and is not there", folder);
}

tine_status tn_tokenizer_load(tn_tokenizer **out, const char *folder, tine_error *error) {
    *out = NULL;
    tn_path path;
    TN_TRY(tn_path_join(&path, folder, "tokenizer.json", error));
    if (!tn_path_exists(path.text)) {
        return fail_as_missing(folder, error);
    }
    tn_arena tree = {0};
    const tn_json *root = NULL;
    tine_status status = tn_json_load(&root, &tree, path.text, error);
    if (status == TINE_OK) {
        status = tn_tokenizer_new(out, root, path.text, error);
    }
    tn_arena_free(&tree);
    tn_trim_heap();
    return status;
}

tine_status tn_tokenizer_new(tn_tokenizer **out, const tn_json *root, const char *path,
                             tine_error *error) {
    *out = calloc(1, sizeof **out);
    if (!*out) {
        return TN_FAIL_MEMORY(error);
    }
    const tine_status status = load_parts(*out, root, error);
    if (status != TINE_OK) {
        tn_error_prefix(error, "%s", path);
        tn_tokenizer_free(*out);
        *out = NULL;
    }
    return status;
}

void tn_tokenizer_free(tn_tokenizer *tokenizer) {
    if (tokenizer) {
        tn_added_free(&tokenizer->added);
        tn_normalizer_free(&tokenizer->normalizer);
        tn_pre_tokenizer_free(&tokenizer->pre_tokenizer);
        tn_word_model_free(&tokenizer->model);
        tn_frames_free(&tokenizer->frames);
        tn_decoder_free(&tokenizer->decoder);
        free(tokenizer);
    }
}

int32_t tn_tokenizer_size(const tn_tokenizer *tokenizer) {
    return tokenizer->model.vocabulary.size;
}

int32_t tn_tokenizer_find(const tn_tokenizer *tokenizer, tn_str token) {
    return tn_vocabulary_find(&tokenizer->model.vocabulary, token);
}

bool tn_tokenizer_is_control(const tn_tokenizer *tokenizer, int32_t id) {
    return tn_vocabulary_is_control(&tokenizer->model.vocabulary, id);
}
