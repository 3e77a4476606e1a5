/* Loads added tokens and finds them in text. */
#include "text/tokenizer/added.h"

#include <stdlib.h>

#include "text/tokenizer/fields.h"

typedef struct loader {
    tn_added *added;
    tn_vocabulary *vocabulary;
    const tn_normalizer *normalizer;
    tn_normalizer_scratch scratch;
    tine_error *error;
} loader;

/* As in the tokenizers library, the id written in the file decides nothing: a token that the model
 * has keeps the model's id, and the others are numbered on from the vocabulary. */
static tine_status enter_in_vocabulary(tn_added_token *token, tn_vocabulary *vocabulary,
                                       tine_error *error) {
    token->id = tn_vocabulary_find(vocabulary, token->content);
    if (token->id < 0) {
        token->id = vocabulary->count;
        TN_TRY(tn_vocabulary_add(vocabulary, token->content, token->id, TN_TOKEN_ADDED, error));
    }
    vocabulary->entries[token->id].flags |= token->is_control ? TN_TOKEN_CONTROL : 0;
    return TINE_OK;
}

static tine_status normalize_content(loader *l, tn_added_token *token) {
    /* Traced as if it were a message, the token shows which bytes are not its own. */
    uint8_t own[TN_MAX_TOKEN_BYTES];
    memset(own, 1, token->content.length);
    tn_traced content = {.text = token->content, .from_message = own};
    TN_TRY(tn_normalize(&content, l->normalizer, &l->scratch, l->error));
    const size_t length = content.text.length;
    while (token->prepended + 1 < length && !content.from_message[token->prepended]) {
        token->prepended++;
    }
    token->content = (tn_str){tn_arena_copy(&l->added->strings, content.text.data, length), length};
    return token->content.data ? TINE_OK : TN_FAIL_MEMORY(l->error);
}

static tine_status read_token(loader *l, const tn_json *json) {
    tine_error *error = l->error;
    tn_added_token token = {0};
    bool normalized = false;
    TN_TRY(tn_field_expect(json, TN_JSON_OBJECT, "a token", error));
    TN_TRY(tn_field_index(&token.id, tn_json_get(json, "id"), TN_MAX_TOKENS, "id", error));
    TN_TRY(tn_field_text(&token.content, &l->added->strings, json, "content", error));
    TN_TRY(tn_field_flag(&token.single_word, json, "single_word", error));
    TN_TRY(tn_field_flag(&token.strips_left, json, "lstrip", error));
    TN_TRY(tn_field_flag(&token.strips_right, json, "rstrip", error));
    TN_TRY(tn_field_flag(&token.is_control, json, "special", error));
    TN_TRY(tn_field_flag(&normalized, json, "normalized", error));
    if (token.content.length == 0) {
        return TINE_OK;
    }
    TN_TRY(enter_in_vocabulary(&token, l->vocabulary, error));
    if (normalized) {
        TN_TRY(normalize_content(l, &token));
    }
    tn_added_set *set = normalized ? &l->added->normalized : &l->added->raw;
    if (!TN_RESERVE(set->tokens, set->capacity, set->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    set->tokens[set->count++] = token;
    return TINE_OK;
}

static tn_str content_of(const void *tokens, int32_t index) {
    return ((const tn_added_token *)tokens)[index].content;
}

static int compare_ids(const void *a, const void *b) {
    return ((const tn_added_token *)a)->id - ((const tn_added_token *)b)->id;
}

static tine_status index_set(tn_added_set *set, const tn_vocabulary *vocabulary,
                             tine_error *error) {
    if (set->count == 0) {
        return TINE_OK;
    }
    qsort(set->tokens, set->count, sizeof *set->tokens, compare_ids);
    for (size_t i = 0; i < set->count; i++) {
        tn_added_token *token = &set->tokens[i];
        /* A token that is listed twice is a control token if either entry says so. */
        token->is_control = tn_vocabulary_is_control(vocabulary, token->id);
        set->has_control = set->has_control || token->is_control;
        set->first_bytes[(uint8_t)token->content.data[0]] = true;
        if (token->single_word && !set->word_character.regex) {
            TN_TRY(tn_pattern_compile(&set->word_character, tn_str_of("[" TN_WORD_MEMBERS "]"),
                                      error));
        }
    }
    return tn_trie_build(&set->trie, content_of, set->tokens, (int32_t)set->count, error);
}

tine_status tn_added_load(tn_added *added, tn_vocabulary *vocabulary,
                          const tn_normalizer *normalizer, const tn_json *root, tine_error *error) {
    const tn_json *list = tn_json_get(root, "added_tokens");
    if (!list) {
        return TINE_OK;
    }
    TN_TRY(tn_field_expect(list, TN_JSON_ARRAY, "added_tokens", error));
    loader l = {.added = added, .vocabulary = vocabulary, .normalizer = normalizer, .error = error};
    tine_status status = TINE_OK;
    for (uint32_t i = 0; status == TINE_OK && i < list->count; i++) {
        status = read_token(&l, &list->items[i]);
        if (status != TINE_OK) {
            tn_error_prefix(error, "added_tokens[%u]", i);
        }
    }
    tn_normalizer_scratch_free(&l.scratch);
    TN_TRY(status);
    TN_TRY(index_set(&added->raw, vocabulary, error));
    return index_set(&added->normalized, vocabulary, error);
}

static void free_set(tn_added_set *set) {
    free(set->tokens);
    tn_trie_free(&set->trie);
    tn_pattern_free(&set->word_character);
}

void tn_added_free(tn_added *added) {
    free_set(&added->raw);
    free_set(&added->normalized);
    tn_arena_free(&added->strings);
}

const tn_added_token *tn_added_by_id(const tn_added_set *set, int32_t id) {
    const tn_added_token key = {.id = id};
    return set->count > 0 ? bsearch(&key, set->tokens, set->count, sizeof key, compare_ids) : NULL;
}

/* The longest token at `start` that may act there, or NULL. */
static const tn_added_token *longest_at(const tn_added_search *search, size_t start) {
    const tn_added_token *longest = NULL;
    tn_trie_walk walk = {.node = TN_TRIE_ROOT, .at = start};
    while (tn_trie_next(&walk, &search->set->trie, search->text.text)) {
        const tn_added_token *token = &search->set->tokens[walk.value];
        if (!token->is_control ||
            !tn_traced_touches_message(search->text, start + token->prepended, walk.at)) {
            longest = token;
        }
    }
    return longest;
}

/* Sets `out` if a word's character lies just before `start` or at `end`. */
static tine_status touches_word(bool *out, const tn_added_search *search, size_t start,
                                size_t end) {
    const tn_str text = search->text.text;
    const tn_str sides[] = {
        tn_slice(text, start > 0 ? tn_char_start(text, start) : 0, start),
        tn_slice(text, end, end < text.length ? end + tn_char_length(text.data[end]) : end),
    };
    for (size_t i = 0; i < TN_COUNT(sides) && !*out; i++) {
        tn_search side = {.pattern = &search->set->word_character,
                          .matcher = search->matcher,
                          .text = sides[i],
                          .error = search->error};
        *out = tn_search_next(&side);
        TN_TRY(side.status);
    }
    return TINE_OK;
}

tine_status tn_added_next(tn_traced *before, int32_t *id, tn_added_search *search) {
    const tn_str text = search->text.text;
    const size_t taken = search->taken;
    for (size_t at = search->scanned; search->set->count > 0 && at < text.length;) {
        const tn_added_token *token =
            search->set->first_bytes[(uint8_t)text.data[at]] ? longest_at(search, at) : NULL;
        if (!token) {
            at++;
            continue;
        }
        const size_t end = at + token->content.length;
        bool inside_word = false;
        if (token->single_word) {
            TN_TRY(touches_word(&inside_word, search, at, end));
        }
        if (inside_word) {
            at = end;
            continue;
        }
        /* A token of white space may lie within what the one before it stripped. */
        *before = tn_traced_slice(search->text, taken, TN_MAX(taken, at));
        if (token->strips_left) {
            *before =
                tn_traced_slice(*before, 0, tn_skip_spaces_back(before->text, before->text.length));
        }
        *id = token->id;
        search->scanned = end;
        search->taken = end;
        if (token->strips_right) {
            search->taken = search->spaces_end =
                tn_skip_spaces(text, TN_MAX(search->spaces_end, end));
        }
        return TINE_OK;
    }
    *before = tn_traced_slice(search->text, taken, text.length);
    *id = -1;
    return TINE_OK;
}
