/* Parses expressions, with Jinja's precedence, which is not Python's. */
#include "text/template/builtin.h"
#include "text/template/parser.h"

/* From the loosest binding to the tightest. */
typedef enum precedence {
    BINDS_OR,
    BINDS_AND,
    BINDS_NOT,
    BINDS_COMPARISON,
    BINDS_SUM,
    BINDS_JOIN,
    BINDS_PRODUCT,
    BINDS_POWER,
} precedence;

typedef struct infix {
    const char *spelling;
    precedence binds;
    tn_py_operator operation;
} infix;

static const infix infixes[] = {
    {.spelling = "or", .binds = BINDS_OR},
    {.spelling = "and", .binds = BINDS_AND},
    {"==", BINDS_COMPARISON, PY_EQUAL},
    {"!=", BINDS_COMPARISON, PY_NOT_EQUAL},
    {"<", BINDS_COMPARISON, PY_LESS},
    {"<=", BINDS_COMPARISON, PY_LESS_EQUAL},
    {">", BINDS_COMPARISON, PY_GREATER},
    {">=", BINDS_COMPARISON, PY_GREATER_EQUAL},
    {"in", BINDS_COMPARISON, PY_IN},
    {"not", BINDS_COMPARISON, PY_NOT_IN},
    {"+", BINDS_SUM, PY_ADD},
    {"-", BINDS_SUM, PY_SUBTRACT},
    {"~", BINDS_JOIN, PY_JOIN},
    {"*", BINDS_PRODUCT, PY_MULTIPLY},
    {"/", BINDS_PRODUCT, PY_DIVIDE},
    {"//", BINDS_PRODUCT, PY_FLOOR_DIVIDE},
    {"%", BINDS_PRODUCT, PY_MODULO},
    {"**", BINDS_POWER, PY_POWER},
};

static bool is_at(const tn_jinja_parser *parser, const char *name_or_symbol) {
    return tn_jinja_token_is(&parser->token, name_or_symbol);
}

static tn_jinja_node *new_literal(tn_jinja_parser *parser, tn_py value) {
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_LITERAL, NULL);
    node->value = value;
    return node;
}

static tn_jinja_node *parse_literal(tn_jinja_parser *parser) {
    tn_jinja_node *node = new_literal(parser, parser->token.value);
    tn_jinja_advance(parser);
    while (node->value.kind == PY_STRING && parser->token.kind == TOKEN_LITERAL &&
           parser->token.value.kind == PY_STRING) {
        node->value = tn_py_concat(parser->vm, node->value, parser->token.value);
        tn_jinja_advance(parser);
    }
    node->value.store = NULL; /* or a render would grow it in place */
    return node;
}

/* A macro that reads one of these names takes it as a further parameter. */
static void note_special_parameter(tn_jinja_parser *parser, tn_py name) {
    const tn_jinja_node_kind kind = tn_str_is(tn_py_text(name), "varargs")  ? NODE_SPREAD
                                    : tn_str_is(tn_py_text(name), "kwargs") ? NODE_SPREAD_DICT
                                    : tn_str_is(tn_py_text(name), "caller") ? NODE_KEYWORD
                                                                            : NODE_NAME;
    tn_jinja_node *macro = parser->context.macro;
    if (!macro || kind == NODE_NAME) {
        return;
    }
    tn_jinja_node **end = &macro->left;
    for (; *end; end = &(*end)->next) {
        if (tn_py_equal(parser->vm, (*end)->value, name)) {
            return;
        }
    }
    *end = tn_jinja_new_node(parser, kind, NULL);
    (*end)->value = name;
    tn_jinja_scope *inner = parser->context.scope;
    parser->context.scope = macro->scope;
    tn_jinja_mention(parser, *end, USE_BIND);
    parser->context.scope = inner;
}

static tn_jinja_node *parse_name(tn_jinja_parser *parser) {
    if (tn_jinja_accept(parser, "true") || tn_jinja_accept(parser, "True")) {
        return new_literal(parser, tn_py_bool(true));
    }
    if (tn_jinja_accept(parser, "false") || tn_jinja_accept(parser, "False")) {
        return new_literal(parser, tn_py_bool(false));
    }
    if (tn_jinja_accept(parser, "none") || tn_jinja_accept(parser, "None")) {
        return new_literal(parser, tn_py_none());
    }
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_NAME, NULL);
    node->value = tn_jinja_expect_name(parser);
    tn_jinja_mention(parser, node, USE_READ);
    note_special_parameter(parser, node->value);
    return node;
}

static tn_jinja_node *parse_collection(tn_jinja_parser *parser, tn_jinja_node_kind kind,
                                       const char *closer) {
    tn_jinja_node *node = tn_jinja_new_node(parser, kind, NULL);
    tn_jinja_node **end = &node->left;
    while (tn_jinja_has_item(parser, closer, !node->left)) {
        end = tn_jinja_link(end, tn_jinja_parse_expression(parser));
        if (kind == NODE_DICT) {
            tn_jinja_expect(parser, ":");
            end = tn_jinja_link(end, tn_jinja_parse_expression(parser));
        }
    }
    return node;
}

static tn_jinja_node *parse_primary(tn_jinja_parser *parser) {
    if (parser->token.kind == TOKEN_NAME) {
        return parse_name(parser);
    }
    if (parser->token.kind == TOKEN_LITERAL) {
        return parse_literal(parser);
    }
    if (tn_jinja_accept(parser, "[")) {
        return parse_collection(parser, NODE_LIST, "]");
    }
    if (tn_jinja_accept(parser, "{")) {
        return parse_collection(parser, NODE_DICT, "}");
    }
    if (!tn_jinja_accept(parser, "(")) {
        tn_jinja_fail_expecting(parser, "an expression");
    }
    tn_jinja_node *node = is_at(parser, ")")
                              ? tn_jinja_new_node(parser, NODE_TUPLE, NULL)
                              : tn_jinja_parse_tuple(parser, tn_jinja_parse_expression);
    tn_jinja_expect(parser, ")");
    return node;
}

static tn_jinja_node *parse_argument(tn_jinja_parser *parser) {
    tn_jinja_node *node = NULL;
    if (is_at(parser, "*") || is_at(parser, "**")) {
        node = tn_jinja_new_node(parser, is_at(parser, "*") ? NODE_SPREAD : NODE_SPREAD_DICT, NULL);
    } else if (tn_jinja_token_is(&parser->ahead, "=")) {
        node = tn_jinja_new_node(parser, NODE_KEYWORD, NULL);
        node->value = tn_jinja_expect_name(parser);
    } else {
        return tn_jinja_parse_expression(parser);
    }
    tn_jinja_advance(parser);
    node->left = tn_jinja_parse_expression(parser);
    return node;
}

/* NULL if there are no brackets, or nothing is in them. */
static tn_jinja_node *parse_arguments(tn_jinja_parser *parser) {
    tn_jinja_node *first = NULL;
    tn_jinja_node **end = &first;
    bool ordinary_allowed = true;
    const bool bracketed = tn_jinja_accept(parser, "(");
    while (bracketed && tn_jinja_has_item(parser, ")", !first)) {
        tn_jinja_node *argument = parse_argument(parser);
        if (argument->kind >= NODE_KEYWORD && argument->kind <= NODE_SPREAD_DICT) {
            ordinary_allowed = false;
        } else if (!ordinary_allowed) {
            tn_vm_fail(parser->vm, "a positional argument follows a keyword argument");
        }
        end = tn_jinja_link(end, argument);
    }
    return first;
}

static tn_jinja_node *parse_call(tn_jinja_parser *parser, tn_jinja_node *function) {
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_CALL, function);
    node->right = parse_arguments(parser);
    return node;
}

static tn_jinja_node *parse_bound(tn_jinja_parser *parser) {
    const bool omitted = is_at(parser, ":") || is_at(parser, "]");
    return omitted ? new_literal(parser, tn_py_none()) : tn_jinja_parse_expression(parser);
}

static tn_jinja_node *parse_subscript(tn_jinja_parser *parser, tn_jinja_node *whole) {
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_ITEM, whole);
    node->right = is_at(parser, ":") ? parse_bound(parser) : tn_jinja_parse_expression(parser);
    if (tn_jinja_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->right->next = parse_bound(parser);
        node->right->next->next =
            tn_jinja_accept(parser, ":") ? parse_bound(parser) : new_literal(parser, tn_py_none());
    }
    tn_jinja_expect(parser, "]");
    return node;
}

static tn_jinja_node *parse_attribute(tn_jinja_parser *parser, tn_jinja_node *whole) {
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_ATTRIBUTE, whole);
    if (parser->token.kind == TOKEN_LITERAL && parser->token.value.kind == PY_INT) {
        node->kind = NODE_ITEM;
        node->right = parse_literal(parser);
    } else {
        node->value = tn_jinja_expect_name(parser);
        node->may_be_method = tn_jinja_find_method(PY_DICT, tn_py_text(node->value)) != NULL;
    }
    return node;
}

static tn_jinja_node *parse_postfixes(tn_jinja_parser *parser, tn_jinja_node *node) {
    for (;;) {
        if (tn_jinja_accept(parser, ".")) {
            node = parse_attribute(parser, node);
        } else if (tn_jinja_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (is_at(parser, "(")) {
            node = parse_call(parser, node);
        } else {
            return node;
        }
    }
}

static tn_jinja_node *parse_builtin_name(tn_jinja_parser *parser, tn_jinja_node_kind kind,
                                         tn_jinja_node *subject) {
    tn_jinja_node *node = tn_jinja_new_node(parser, kind, subject);
    node->value = tn_jinja_expect_name(parser);
    const tn_str name = tn_py_text(node->value);
    node->builtin = kind == NODE_FILTER ? tn_jinja_find_filter(name) : tn_jinja_find_test(name);
    if (!node->builtin && !parser->context.in_branch && !parser->unknown) {
        parser->unknown = node;
    }
    return node;
}

tn_jinja_node *tn_jinja_parse_filter(tn_jinja_parser *parser, tn_jinja_node *subject) {
    tn_jinja_node *node = parse_builtin_name(parser, NODE_FILTER, subject);
    node->right = parse_arguments(parser);
    return node;
}

static tn_jinja_node *parse_test(tn_jinja_parser *parser, tn_jinja_node *subject) {
    tn_vm_descend(parser->vm);
    const bool negated = tn_jinja_accept(parser, "not");
    tn_jinja_node *node = parse_builtin_name(parser, NODE_TEST, subject);
    const bool has_bare_argument = parser->token.kind == TOKEN_LITERAL || is_at(parser, "[") ||
                                   is_at(parser, "{") ||
                                   (parser->token.kind == TOKEN_NAME && !is_at(parser, "else") &&
                                    !is_at(parser, "or") && !is_at(parser, "and"));
    if (is_at(parser, "is")) {
        tn_vm_fail(parser->vm, "tests cannot be chained with 'is'");
    }
    node->right = has_bare_argument ? parse_postfixes(parser, parse_primary(parser))
                                    : parse_arguments(parser);
    return negated ? tn_jinja_new_node(parser, NODE_NOT, node) : node;
}

static tn_jinja_node *parse_signed(tn_jinja_parser *parser) {
    tn_vm_descend(parser->vm);
    if (!is_at(parser, "-") && !is_at(parser, "+")) {
        return parse_postfixes(parser, parse_primary(parser));
    }
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_SIGN, NULL);
    node->value = tn_py_int(is_at(parser, "-") ? -1 : 1);
    tn_jinja_advance(parser);
    node->left = parse_signed(parser);
    return node;
}

static tn_jinja_node *parse_filtered(tn_jinja_parser *parser) {
    tn_jinja_node *node = parse_signed(parser);
    for (;;) {
        if (tn_jinja_accept(parser, "|")) {
            node = tn_jinja_parse_filter(parser, node);
        } else if (tn_jinja_accept(parser, "is")) {
            node = parse_test(parser, node);
        } else if (is_at(parser, "(")) {
            node = parse_call(parser, node);
        } else {
            return node;
        }
    }
}

static const infix *next_infix(const tn_jinja_parser *parser) {
    if (is_at(parser, "not") && !tn_jinja_token_is(&parser->ahead, "in")) {
        return NULL;
    }
    for (size_t i = 0; i < TN_COUNT(infixes); i++) {
        if (is_at(parser, infixes[i].spelling)) {
            return &infixes[i];
        }
    }
    return NULL;
}

/* Operators of one precedence make one flat chain, so a long sum is not a deep tree. */
static tn_jinja_node *parse_operators(tn_jinja_parser *parser, precedence loosest) {
    tn_vm_descend(parser->vm);
    tn_jinja_node *node = NULL;
    if (loosest <= BINDS_NOT && tn_jinja_accept(parser, "not")) {
        node = tn_jinja_new_node(parser, NODE_NOT, parse_operators(parser, BINDS_NOT));
    } else {
        node = parse_filtered(parser);
    }
    for (const infix *next = next_infix(parser); next && next->binds >= loosest;) {
        const precedence binds = next->binds;
        const tn_jinja_node_kind kind = binds == BINDS_OR           ? NODE_OR
                                        : binds == BINDS_AND        ? NODE_AND
                                        : binds == BINDS_COMPARISON ? NODE_COMPARISON
                                                                    : NODE_ARITHMETIC;
        node = tn_jinja_new_node(parser, kind, node);
        for (tn_jinja_node **end = &node->right; next && next->binds == binds;
             next = next_infix(parser)) {
            tn_jinja_accept(parser, "not");
            tn_jinja_advance(parser);
            tn_jinja_node *operand = parse_operators(parser, binds + 1);
            operand->operation = next->operation;
            end = tn_jinja_link(end, operand);
        }
    }
    return node;
}

tn_jinja_node *tn_jinja_parse_condition(tn_jinja_parser *parser) {
    return parse_operators(parser, BINDS_OR);
}

tn_jinja_node *tn_jinja_parse_expression(tn_jinja_parser *parser) {
    const tn_jinja_node *unknown_before = parser->unknown;
    tn_jinja_node *node = tn_jinja_parse_condition(parser);
    while (tn_jinja_accept(parser, "if")) {
        node = tn_jinja_new_node(parser, NODE_CHOICE, node);
        node->right = tn_jinja_parse_condition(parser);
        node->otherwise =
            tn_jinja_accept(parser, "else")
                ? tn_jinja_parse_expression(parser)
                : new_literal(parser, tn_py_undefined(tn_str_of("if"), "is false and has no else"));
        parser->unknown = unknown_before;
    }
    return node;
}

tn_jinja_node *tn_jinja_parse_tuple(tn_jinja_parser *parser,
                                    tn_jinja_node *(*parse_item)(tn_jinja_parser *)) {
    tn_jinja_node *first = parse_item(parser);
    if (!is_at(parser, ",")) {
        return first;
    }
    tn_jinja_node **end = &first->next;
    while (tn_jinja_accept(parser, ",") && parser->token.kind != TOKEN_CLOSE &&
           !is_at(parser, ")")) {
        end = tn_jinja_link(end, parse_item(parser));
    }
    return tn_jinja_new_node(parser, NODE_TUPLE, first);
}
