/* Parses tags and whole templates. */
#include "text/template/builtin.h"
#include "text/template/parser.h"

static tn_jinja_node *parse_statements(tn_jinja_parser *parser);

static void expect_close(tn_jinja_parser *parser) {
    if (parser->token.kind != TOKEN_CLOSE) {
        tn_jinja_fail_expecting(parser, "the end of the tag");
    }
    tn_jinja_advance(parser);
}

/* From the end of the opening tag to the name of the tag that ends the body. */
static tn_jinja_node *parse_body(tn_jinja_parser *parser) {
    tn_jinja_accept(parser, ":");
    expect_close(parser);
    return parse_statements(parser);
}

/* The body of a scope that yields a string, so that `break` cannot leave it. */
static void parse_captured_body(tn_jinja_parser *parser, tn_jinja_node *owner,
                                tn_jinja_context outer, const char *end_tag) {
    parser->context.in_loop = false;
    owner->body = parse_body(parser);
    tn_jinja_expect(parser, end_tag);
    parser->context = outer;
}

static tn_jinja_node *parse_plain_name(tn_jinja_parser *parser) {
    static const char *const constants[] = {"true", "false", "none", "True", "False", "None"};
    for (size_t i = 0; i < TN_COUNT(constants); i++) {
        if (tn_jinja_token_is(&parser->token, constants[i])) {
            tn_jinja_fail_expecting(parser, "a name");
        }
    }
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_NAME, NULL);
    node->value = tn_jinja_expect_name(parser);
    return node;
}

static tn_jinja_node *parse_target(tn_jinja_parser *parser) {
    tn_vm_descend(parser->vm);
    if (!tn_jinja_accept(parser, "(")) {
        return parse_plain_name(parser);
    }
    tn_jinja_node *node = tn_jinja_parse_tuple(parser, parse_target);
    tn_jinja_expect(parser, ")");
    return node;
}

static tn_jinja_node *parse_target_or_attribute(tn_jinja_parser *parser) {
    tn_jinja_node *node = parse_target(parser);
    if (node->kind == NODE_NAME && tn_jinja_accept(parser, ".")) {
        node = tn_jinja_new_node(parser, NODE_ATTRIBUTE, node);
        node->value = tn_jinja_expect_name(parser);
    }
    return node;
}

static tn_jinja_node *parse_if(tn_jinja_parser *parser) {
    const bool was_in_branch = parser->context.in_branch;
    parser->context.in_branch = true;
    tn_jinja_node *first = NULL;
    tn_jinja_node **branch = &first;
    do {
        tn_jinja_node *node = tn_jinja_new_node(parser, NODE_IF, NULL);
        node->left = tn_jinja_parse_tuple(parser, tn_jinja_parse_condition);
        node->body = parse_body(parser);
        *branch = node;
        branch = &node->otherwise;
    } while (tn_jinja_accept(parser, "elif"));
    if (tn_jinja_accept(parser, "else")) {
        *branch = parse_body(parser);
    }
    tn_jinja_expect(parser, "endif");
    parser->context.in_branch = was_in_branch;
    return first;
}

static tn_jinja_node *parse_for(tn_jinja_parser *parser) {
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_FOR, NULL);
    node->left = tn_jinja_parse_tuple(parser, parse_target);
    tn_jinja_expect(parser, "in");
    node->right = tn_jinja_parse_tuple(parser, tn_jinja_parse_condition);
    const tn_jinja_context outer = parser->context;
    if (tn_jinja_accept(parser, "if")) {
        node->filter = tn_jinja_new_node(parser, NODE_WITH, NULL);
        tn_jinja_open_scope(parser, node->filter);
        tn_jinja_mention(parser, node->left, USE_BIND);
        node->filter->right = tn_jinja_parse_expression(parser);
        parser->context = outer;
    }
    node->is_recursive = tn_jinja_accept(parser, "recursive");

    tn_jinja_open_scope(parser, node);
    tn_jinja_mention(parser, node->left, USE_BIND);
    node->left->next = tn_jinja_new_node(parser, NODE_NAME, NULL);
    node->left->next->value = tn_py_word("loop");
    tn_jinja_mention(parser, node->left->next, USE_BIND);
    parser->context.in_loop = true;
    node->body = parse_body(parser);
    parser->context = outer;
    if (tn_jinja_accept(parser, "else")) {
        node->otherwise = tn_jinja_new_node(parser, NODE_WITH, NULL);
        tn_jinja_open_scope(parser, node->otherwise);
        parser->context.in_loop = outer.in_loop && !node->is_recursive;
        node->otherwise->body = parse_body(parser);
        parser->context = outer;
    }
    tn_jinja_expect(parser, "endfor");
    return node;
}

/* "| filter | filter %}body{% end_tag", where the first bar may be implied. */
static tn_jinja_node *parse_capture(tn_jinja_parser *parser, bool implied_bar,
                                    const char *end_tag) {
    tn_jinja_node *capture = tn_jinja_new_node(parser, NODE_CAPTURE, NULL);
    tn_jinja_node *result = capture;
    for (; implied_bar || tn_jinja_accept(parser, "|"); implied_bar = false) {
        result = tn_jinja_parse_filter(parser, result);
    }
    parse_captured_body(parser, capture, tn_jinja_open_scope(parser, capture), end_tag);
    return result;
}

static tn_jinja_node *parse_set(tn_jinja_parser *parser) {
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_SET, NULL);
    node->left = tn_jinja_parse_tuple(parser, parse_target_or_attribute);
    node->right = tn_jinja_accept(parser, "=")
                      ? tn_jinja_parse_tuple(parser, tn_jinja_parse_expression)
                      : parse_capture(parser, false, "endset");
    tn_jinja_mention(parser, node->left, USE_SET);
    return node;
}

static tn_jinja_node *parse_filter_block(tn_jinja_parser *parser) {
    return tn_jinja_new_node(parser, NODE_PRINT, parse_capture(parser, true, "endfilter"));
}

/* transformers marks the assistant's text with this tag. It prints its body. */
static tn_jinja_node *parse_generation(tn_jinja_parser *parser) {
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_WITH, NULL);
    parse_captured_body(parser, node, tn_jinja_open_scope(parser, node), "endgeneration");
    return node;
}

static tn_jinja_node *parse_with(tn_jinja_parser *parser) {
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_WITH, NULL);
    tn_jinja_node **targets = &node->left;
    tn_jinja_node **values = &node->right;
    while (parser->token.kind != TOKEN_CLOSE) {
        if (node->left) {
            tn_jinja_expect(parser, ",");
        }
        targets = tn_jinja_link(targets, tn_jinja_parse_tuple(parser, parse_target));
        tn_jinja_expect(parser, "=");
        values = tn_jinja_link(values, tn_jinja_parse_expression(parser));
    }
    const tn_jinja_context outer = tn_jinja_open_scope(parser, node);
    for (tn_jinja_node *target = node->left; target; target = target->next) {
        tn_jinja_mention(parser, target, USE_BIND);
    }
    node->body = parse_body(parser);
    tn_jinja_expect(parser, "endwith");
    parser->context = outer;
    return node;
}

/* Opens a macro's scope, and reads its parameters if a bracket is open. */
static tn_jinja_node *open_macro(tn_jinja_parser *parser, tn_py name, bool has_parameters) {
    tn_jinja_node *macro = tn_jinja_new_node(parser, NODE_MACRO, NULL);
    macro->value = name;
    tn_jinja_open_scope(parser, macro);
    parser->context.macro = NULL;
    tn_jinja_node **end = &macro->left;
    bool needs_default = false;
    while (has_parameters && tn_jinja_has_item(parser, ")", !macro->left)) {
        tn_jinja_node *parameter = parse_plain_name(parser);
        tn_jinja_mention(parser, parameter, USE_BIND);
        needs_default = needs_default || tn_jinja_token_is(&parser->token, "=");
        if (needs_default) {
            tn_jinja_expect(parser, "=");
            parameter->right = tn_jinja_parse_expression(parser);
        }
        end = tn_jinja_link(end, parameter);
    }
    parser->context.macro = macro;
    return macro;
}

static tn_jinja_node *parse_macro(tn_jinja_parser *parser) {
    const tn_jinja_context outer = parser->context;
    tn_jinja_node *node = tn_jinja_new_node(parser, NODE_SET, parse_plain_name(parser));
    tn_jinja_mention(parser, node->left, USE_SET);
    tn_jinja_expect(parser, "(");
    node->right = open_macro(parser, node->left->value, true);
    parse_captured_body(parser, node->right, outer, "endmacro");
    return node;
}

/* A call whose body goes with it, as the keyword argument `caller`. */
static tn_jinja_node *parse_call_block(tn_jinja_parser *parser) {
    const tn_jinja_context outer = parser->context;
    tn_jinja_node *caller = tn_jinja_new_node(parser, NODE_KEYWORD, NULL);
    caller->value = tn_py_word("caller");
    caller->left = open_macro(parser, caller->value, tn_jinja_accept(parser, "("));
    const tn_jinja_context inner = parser->context;
    parser->context = outer;
    tn_jinja_node *call = tn_jinja_parse_expression(parser);
    if (call->kind != NODE_CALL) {
        tn_vm_fail(parser->vm, "the tag 'call' needs a call");
    }
    caller->next = call->right;
    call->right = caller;
    parser->context = inner;
    parse_captured_body(parser, caller->left, outer, "endcall");
    return tn_jinja_new_node(parser, NODE_PRINT, call);
}

static tn_jinja_node *new_jump(tn_jinja_parser *parser, tn_jinja_node_kind kind) {
    if (!parser->context.in_loop) {
        tn_vm_fail(parser->vm, "'%s' has no loop to act on",
                   kind == NODE_BREAK ? "break" : "continue");
    }
    return tn_jinja_new_node(parser, kind, NULL);
}

static tn_jinja_node *parse_break(tn_jinja_parser *parser) {
    return new_jump(parser, NODE_BREAK);
}

static tn_jinja_node *parse_continue(tn_jinja_parser *parser) {
    return new_jump(parser, NODE_CONTINUE);
}

static tn_jinja_node *parse_print(tn_jinja_parser *parser) {
    return tn_jinja_new_node(parser, NODE_PRINT,
                             tn_jinja_parse_tuple(parser, tn_jinja_parse_expression));
}

/* NULL at a tag that ends or divides a block. */
static tn_jinja_node *parse_tag(tn_jinja_parser *parser) {
    static const struct {
        const char *name;
        tn_jinja_node *(*parse)(tn_jinja_parser *);
    } tags[] = {
        {"if", parse_if},           {"for", parse_for},
        {"set", parse_set},         {"macro", parse_macro},
        {"call", parse_call_block}, {"filter", parse_filter_block},
        {"with", parse_with},       {"generation", parse_generation},
        {"break", parse_break},     {"continue", parse_continue},
    };
    for (size_t i = 0; i < TN_COUNT(tags); i++) {
        if (tn_jinja_accept(parser, tags[i].name)) {
            return tags[i].parse(parser);
        }
    }
    const tn_str name = parser->token.spelling;
    if (parser->token.kind != TOKEN_NAME) {
        tn_jinja_fail_expecting(parser, "the name of a tag");
    }
    if (!tn_str_starts_with(name, tn_str_of("end")) && !tn_str_is(name, "else") &&
        !tn_str_is(name, "elif")) {
        tn_vm_lack(parser->vm, "the tag '%.*s'", TN_STR_ARGS(name));
    }
    return NULL;
}

static tn_jinja_node *parse_statements(tn_jinja_parser *parser) {
    tn_vm_descend(parser->vm);
    tn_jinja_node *first = NULL;
    for (tn_jinja_node **end = &first; parser->token.kind != TOKEN_END;) {
        const tn_jinja_token_kind opener = parser->token.kind;
        tn_jinja_node *node = NULL;
        if (opener == TOKEN_TEXT) {
            node = tn_jinja_new_node(parser, NODE_TEXT, NULL);
            node->value = parser->token.value;
        }
        tn_jinja_advance(parser);
        if (opener != TOKEN_TEXT) {
            node = opener == TOKEN_PRINT_OPEN ? parse_print(parser) : parse_tag(parser);
            if (!node) {
                break;
            }
            expect_close(parser);
        }
        end = tn_jinja_link(end, node);
    }
    return first;
}

const tn_jinja_node *tn_jinja_parse(tn_vm *vm, tn_str source) {
    tn_jinja_scope *inputs = TN_VM_NEW(vm, tn_jinja_scope, 0);
    tn_jinja_parser parser = {.vm = vm,
                              .lexer = tn_jinja_start_lexer(vm, source),
                              .context.scope = inputs,
                              .last_scope = inputs};
    tn_jinja_advance(&parser);
    tn_jinja_advance(&parser);
    tn_jinja_node *root = tn_jinja_new_node(&parser, NODE_WITH, NULL);
    tn_jinja_open_scope(&parser, root);
    root->body = parse_statements(&parser);
    if (parser.token.kind != TOKEN_END) {
        tn_vm_fail(vm, "the tag '%.*s' belongs to no block", TN_STR_ARGS(parser.token.spelling));
    }
    if (parser.unknown) {
        vm->line = parser.unknown->line;
        tn_jinja_lack_builtin(vm, parser.unknown->kind == NODE_FILTER, parser.unknown->value);
    }
    tn_jinja_resolve(vm, inputs);
    return root;
}
