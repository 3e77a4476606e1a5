/* Finds a string, a class of characters or a regular expression in UTF-8 text. */
#ifndef TN_TOKENIZER_PATTERN_H
#define TN_TOKENIZER_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/json.h"
#include "text/tokenizer/unicode.h"

/* Inside brackets: the characters of a word, to Whitespace and to `single_word` tokens. */
#define TN_WORD_MEMBERS "\\w\\u200c\\u200d"

/* One of `literal`, `is_member` and `regex` is set. */
typedef struct tn_pattern {
    tn_str literal;
    tn_char_class is_member;
    uint64_t ascii_members[2];
    pcre2_code *regex;
    bool is_machine_code;
} tn_pattern;

/* Matches each member of the class by itself. */
tn_pattern tn_pattern_of_class(tn_char_class is_member);

/* `source` is in Oniguruma's syntax. */
tine_status tn_pattern_compile(tn_pattern *out, tn_str source, tine_error *error);

/* Reads a step's "pattern". */
tine_status tn_pattern_read(tn_pattern *out, tn_arena *arena, const tn_json *step,
                            tine_error *error);
void tn_pattern_free(tn_pattern *pattern);

/* One thread's working memory for regular expressions. Start from {0}. */
typedef struct tn_matcher {
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
} tn_matcher;

void tn_matcher_free(tn_matcher *matcher);

/* A pass through a text's matches. Set the first four fields. */
typedef struct tn_search {
    const tn_pattern *pattern;
    tn_matcher *matcher;
    tn_str text;
    tine_error *error;
    size_t start; /* of the latest match */
    size_t end;
    bool has_matched;
    tine_status status;
} tn_search;

/* Moves to the next match. False at the text's end, and on failure, which sets `status`. */
bool tn_search_next(tn_search *search);

#endif
