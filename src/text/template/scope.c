/* Resolves names to slots by Jinja's rules.
 *
 * A scope that sets a name has its own copy, which starts as the value further out. A name that no
 * scope further out mentions comes from the template's caller, unless the scope's first use of it
 * is to set it outside any `if`: then it starts undefined, for inner scopes too.
 */
#include "text/template/parser.h"

struct tn_jinja_mention {
    tn_jinja_node *name;
    tn_jinja_use use;
    bool in_branch;
    struct tn_jinja_mention *next;
};

tn_jinja_context tn_jinja_open_scope(tn_jinja_parser *parser, tn_jinja_node *owner) {
    const tn_jinja_context outer = parser->context;
    owner->scope = TN_VM_NEW(parser->vm, tn_jinja_scope, .outer = outer.scope);
    parser->last_scope->next = owner->scope;
    parser->last_scope = owner->scope;
    parser->context.scope = owner->scope;
    parser->context.in_branch = false;
    return outer;
}

void tn_jinja_mention(tn_jinja_parser *parser, tn_jinja_node *target, tn_jinja_use use) {
    tn_vm_descend(parser->vm);
    if (target->kind == NODE_TUPLE) {
        for (tn_jinja_node *item = target->left; item; item = item->next) {
            tn_jinja_mention(parser, item, use);
        }
    } else if (target->kind == NODE_ATTRIBUTE) {
        tn_jinja_mention(parser, target->left, USE_READ);
    } else {
        tn_jinja_scope *scope = parser->context.scope;
        struct tn_jinja_mention *mention = TN_VM_NEW(parser->vm, struct tn_jinja_mention, target,
                                                     use, parser->context.in_branch, NULL);
        *(scope->last_mention ? &scope->last_mention->next : &scope->mentions) = mention;
        scope->last_mention = mention;
    }
}

static const tn_jinja_variable *find_here(tn_vm *vm, const tn_jinja_scope *scope, tn_str name) {
    const tn_jinja_variable *variable = scope->variables;
    for (; variable && !tn_str_equal(variable->name, name); variable = variable->next) {
        tn_vm_scan(vm, name.length);
    }
    return variable;
}

/* Looks in each scope but the outermost. If it fails, `out->hops` leads to that one. */
static bool find(tn_jinja_place *out, tn_vm *vm, const tn_jinja_scope *scope, tn_str name) {
    for (out->hops = 0; scope->outer; scope = scope->outer, out->hops++) {
        const tn_jinja_variable *variable = find_here(vm, scope, name);
        if (variable) {
            out->slot = variable->slot;
            return true;
        }
    }
    return false;
}

static tn_jinja_variable *add(tn_vm *vm, tn_jinja_scope *scope, tn_str name) {
    scope->variables = TN_VM_NEW(vm, tn_jinja_variable, .name = name, .slot = scope->count,
                                 .next = scope->variables);
    scope->count++;
    return scope->variables;
}

static void declare(tn_vm *vm, tn_jinja_scope *outermost, tn_jinja_scope *scope,
                    const struct tn_jinja_mention *mention) {
    const tn_str name = tn_py_text(mention->name->value);
    tn_jinja_place source = {0};
    const bool known = find(&source, vm, scope, name);
    if (known && (source.hops == 0 || mention->use == USE_READ)) {
        return;
    }
    tn_jinja_variable *variable = add(vm, scope, name);
    variable->is_inherited =
        mention->use != USE_BIND && (known || mention->use == USE_READ || mention->in_branch);
    if (variable->is_inherited && !known) {
        const tn_jinja_variable *input = find_here(vm, outermost, name);
        source.slot = (input ? input : add(vm, outermost, name))->slot;
    }
    variable->source = source;
}

void tn_jinja_resolve(tn_vm *vm, tn_jinja_scope *outermost) {
    for (tn_jinja_scope *scope = outermost->next; scope; scope = scope->next) {
        /* Bound names come first: a default may mention a later parameter, and a loop's target
         * needs the same slots in its body and in its condition. */
        for (const struct tn_jinja_mention *each = scope->mentions; each; each = each->next) {
            if (each->use == USE_BIND) {
                declare(vm, outermost, scope, each);
            }
        }
        for (const struct tn_jinja_mention *each = scope->mentions; each; each = each->next) {
            declare(vm, outermost, scope, each);
        }
        for (const struct tn_jinja_mention *each = scope->mentions; each; each = each->next) {
            find(&each->name->place, vm, scope, tn_py_text(each->name->value));
        }
    }
}
