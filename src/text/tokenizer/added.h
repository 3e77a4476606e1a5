/* Added tokens, which are found in the text before the model sees it. */
#ifndef TN_TOKENIZER_ADDED_H
#define TN_TOKENIZER_ADDED_H

#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/trie.h"
#include "text/tokenizer/vocabulary.h"

typedef struct tn_added_token {
    tn_str content;   /* normalised, in the set of normalised tokens */
    size_t prepended; /* bytes at its start that the normaliser made up, such as a space marker */
    int32_t id;
    bool single_word;
    bool strips_left;
    bool strips_right;
    bool is_control;
} tn_added_token;

typedef struct tn_added_set {
    tn_added_token *tokens; /* in order of id */
    size_t count;
    size_t capacity;
    bool has_control;
    bool first_bytes[256];
    tn_trie trie;
    tn_pattern word_character; /* compiled if a token is `single_word` */
} tn_added_set;

typedef struct tn_added {
    tn_added_set raw;        /* sought in the text as given */
    tn_added_set normalized; /* sought in what is left, once it is normalised */
    tn_arena strings;
} tn_added;

/* Also enters the tokens in `vocabulary`. */
tine_status tn_added_load(tn_added *added, tn_vocabulary *vocabulary,
                          const tn_normalizer *normalizer, const tn_json *root, tine_error *error);
void tn_added_free(tn_added *added);

/* The set's token with that id, or NULL. */
const tn_added_token *tn_added_by_id(const tn_added_set *set, int32_t id);

/* A pass through a text. Set the first four fields. */
typedef struct tn_added_search {
    const tn_added_set *set;
    tn_traced text;
    tn_matcher *matcher;
    tine_error *error;
    size_t scanned;    /* where to look next */
    size_t taken;      /* the end of the latest token, with the spaces that it strips */
    size_t spaces_end; /* of the latest run that was stripped, so that none is read twice */
} tn_added_search;

/* Finds the next token, leftmost then longest, and the text before it. Past the last token, `id`
 * is -1 and `before` is the rest of the text. */
tine_status tn_added_next(tn_traced *before, int32_t *id, tn_added_search *search);

#endif
