/* What the parsers of expressions and of statements, and the resolver of names, share. */
#ifndef TN_TEMPLATE_PARSER_H
#define TN_TEMPLATE_PARSER_H

#include "text/template/lexer.h"
#include "text/template/syntax.h"

/* What a new scope sets aside, and its end restores. */
typedef struct tn_jinja_context {
    tn_jinja_scope *scope;
    bool in_branch; /* of an `if` in this scope */
    bool in_loop;   /* that `break` could leave */
    tn_jinja_node *macro;
} tn_jinja_context;

typedef struct tn_jinja_parser {
    tn_vm *vm;
    tn_jinja_lexer lexer;
    tn_jinja_token token;
    tn_jinja_token ahead;
    tn_jinja_context context;
    tn_jinja_scope *last_scope;
    /* An unknown filter or test that no condition guards. A guarded one fails only if it runs. */
    const tn_jinja_node *unknown;
} tn_jinja_parser;

/* ---- parser.c ---- */

void tn_jinja_advance(tn_jinja_parser *parser);
bool tn_jinja_token_is(const tn_jinja_token *token, const char *name_or_symbol);
bool tn_jinja_accept(tn_jinja_parser *parser, const char *name_or_symbol);
void tn_jinja_expect(tn_jinja_parser *parser, const char *name_or_symbol);
tn_py tn_jinja_expect_name(tn_jinja_parser *parser);
_Noreturn void tn_jinja_fail_expecting(tn_jinja_parser *parser, const char *wanted);

/* Steps to the next item between brackets; false once `closer` is passed. */
bool tn_jinja_has_item(tn_jinja_parser *parser, const char *closer, bool is_first);

tn_jinja_node *tn_jinja_new_node(tn_jinja_parser *parser, tn_jinja_node_kind kind,
                                 tn_jinja_node *left);

/* Adds `node` at the end of a chain, and returns the new end. */
tn_jinja_node **tn_jinja_link(tn_jinja_node **end, tn_jinja_node *node);

/* ---- parse_expression.c ---- */

tn_jinja_node *tn_jinja_parse_expression(tn_jinja_parser *parser);

/* Without "a if b else c". */
tn_jinja_node *tn_jinja_parse_condition(tn_jinja_parser *parser);

/* One item, or several with commas and no brackets. */
tn_jinja_node *tn_jinja_parse_tuple(tn_jinja_parser *parser,
                                    tn_jinja_node *(*parse_item)(tn_jinja_parser *));

/* A filter's name and arguments. */
tn_jinja_node *tn_jinja_parse_filter(tn_jinja_parser *parser, tn_jinja_node *subject);

/* ---- scope.c ---- */

typedef enum tn_jinja_use {
    USE_READ,
    USE_SET,
    USE_BIND, /* as a parameter or a loop's target */
} tn_jinja_use;

/* Gives `owner` a scope inside the current one, enters it, and returns the context to restore. */
tn_jinja_context tn_jinja_open_scope(tn_jinja_parser *parser, tn_jinja_node *owner);

/* Records the use of a name, or of each name in a tuple. */
void tn_jinja_mention(tn_jinja_parser *parser, tn_jinja_node *target, tn_jinja_use use);

/* Once all is parsed, gives each name mentioned its place. */
void tn_jinja_resolve(tn_vm *vm, tn_jinja_scope *outermost);

#endif
