/* Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks both on. */
#ifndef TN_TEMPLATE_LEXER_H
#define TN_TEMPLATE_LEXER_H

#include "text/template/value.h"

typedef enum tn_jinja_token_kind {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_PRINT_OPEN,
    TOKEN_BLOCK_OPEN,
    TOKEN_CLOSE, /* of either kind of tag */
    TOKEN_NAME,
    TOKEN_SYMBOL,
    TOKEN_LITERAL,
} tn_jinja_token_kind;

typedef struct tn_jinja_token {
    tn_jinja_token_kind kind;
    uint32_t line;
    tn_str spelling;
    tn_py value; /* of text or a literal */
} tn_jinja_token;

typedef struct tn_jinja_lexer {
    tn_vm *vm;
    const char *start;
    tn_str rest; /* followed by a NUL */
    uint32_t line;
    const char *closer; /* of the tag that is open, or NULL */
    int open_brackets;
} tn_jinja_lexer;

/* Copies `source`, which must be UTF-8, into the machine's memory. */
tn_jinja_lexer tn_jinja_start_lexer(tn_vm *vm, tn_str source);
tn_jinja_token tn_jinja_next_token(tn_jinja_lexer *lexer);

#endif
