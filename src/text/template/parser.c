/* The parser's view of the tokens, and new nodes. */
#include "text/template/parser.h"

#include <stdio.h>

void tn_jinja_advance(tn_jinja_parser *parser) {
    parser->token = parser->ahead;
    parser->ahead = tn_jinja_next_token(&parser->lexer);
    parser->vm->line = parser->token.line;
}

bool tn_jinja_token_is(const tn_jinja_token *token, const char *name_or_symbol) {
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SYMBOL) &&
           tn_str_is(token->spelling, name_or_symbol);
}

bool tn_jinja_accept(tn_jinja_parser *parser, const char *name_or_symbol) {
    const bool found = tn_jinja_token_is(&parser->token, name_or_symbol);
    if (found) {
        tn_jinja_advance(parser);
    }
    return found;
}

void tn_jinja_fail_expecting(tn_jinja_parser *parser, const char *wanted) {
    const tn_jinja_token *found = &parser->token;
    if (found->kind == TOKEN_END || found->kind == TOKEN_CLOSE) {
        tn_vm_fail(parser->vm, "expected %s, found the end of the %s", wanted,
                   found->kind == TOKEN_END ? "template" : "tag");
    }
    tn_vm_fail(parser->vm, "expected %s, found '%.*s'", wanted, TN_STR_ARGS(found->spelling));
}

void tn_jinja_expect(tn_jinja_parser *parser, const char *name_or_symbol) {
    if (!tn_jinja_accept(parser, name_or_symbol)) {
        char quoted[32];
        snprintf(quoted, sizeof quoted, "'%s'", name_or_symbol);
        tn_jinja_fail_expecting(parser, quoted);
    }
}

tn_py tn_jinja_expect_name(tn_jinja_parser *parser) {
    if (parser->token.kind != TOKEN_NAME) {
        tn_jinja_fail_expecting(parser, "a name");
    }
    const tn_py name = tn_py_string(parser->token.spelling);
    tn_jinja_advance(parser);
    return name;
}

bool tn_jinja_has_item(tn_jinja_parser *parser, const char *closer, bool is_first) {
    if (!is_first && !tn_jinja_accept(parser, ",")) {
        tn_jinja_expect(parser, closer);
        return false;
    }
    return !tn_jinja_accept(parser, closer);
}

tn_jinja_node *tn_jinja_new_node(tn_jinja_parser *parser, tn_jinja_node_kind kind,
                                 tn_jinja_node *left) {
    return TN_VM_NEW(parser->vm, tn_jinja_node, .kind = kind, .line = parser->token.line,
                     .left = left);
}

tn_jinja_node **tn_jinja_link(tn_jinja_node **end, tn_jinja_node *node) {
    *end = node;
    return &node->next;
}
