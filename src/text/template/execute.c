/* Runs statements, macros and whole templates. */
#include "text/template/interpreter.h"

static tn_jinja_frame *new_frame(tn_vm *vm, tn_jinja_frame *outer, const tn_jinja_scope *scope) {
    tn_jinja_frame *frame = tn_vm_alloc(vm, sizeof *frame + scope->count * sizeof(tn_py), 1);
    frame->outer = outer;
    return frame;
}

tn_jinja_frame *tn_jinja_enter(tn_vm *vm, tn_jinja_frame *outer, const tn_jinja_scope *scope) {
    tn_jinja_frame *frame = new_frame(vm, outer, scope);
    for (const tn_jinja_variable *each = scope->variables; each; each = each->next) {
        frame->slots[each->slot] = each->is_inherited ? *tn_jinja_slot(frame, each->source)
                                                      : tn_py_undefined(each->name, "is undefined");
    }
    return frame;
}

static void unpack(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *target, tn_py list) {
    tn_vm_descend(vm);
    uint32_t count = 0;
    for (; target && count < list.length; target = target->next) {
        tn_jinja_assign(vm, frame, target, list.items[count++]);
    }
    if (target || count < list.length) {
        tn_vm_fail(vm, "too %s values to unpack", target ? "few" : "many");
    }
}

void tn_jinja_assign(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *target, tn_py value) {
    if (target->kind == NODE_NAME) {
        frame->slots[target->place.slot] = value;
    } else if (target->kind == NODE_TUPLE) {
        unpack(vm, frame, target->left, tn_py_list(vm, value));
    } else {
        const tn_py owner = *tn_jinja_slot(frame, target->left->place);
        if (owner.kind != PY_NAMESPACE) {
            tn_py_refuse(vm, owner, "a namespace to set an attribute of");
        }
        tn_py_dict_set(vm, owner.dict, target->value, value);
    }
}

/* The keyword arguments that no parameter takes. */
static tn_py other_keywords(tn_vm *vm, const tn_jinja_node *macro,
                            const tn_jinja_arguments *given) {
    const tn_py others = tn_py_new_dict(vm, 0);
    for (uint32_t k = 0; given->keywords && k < given->keywords->count; k++) {
        const tn_py name = given->keywords->keys[k];
        bool taken = false;
        uint32_t index = 0;
        for (const tn_jinja_node *each = macro->left; each; each = each->next, index++) {
            const bool open = each->kind == NODE_KEYWORD ||
                              (each->kind == NODE_NAME && index >= given->positional.length);
            taken = taken || (open && tn_py_equal(vm, each->value, name));
        }
        if (!taken) {
            tn_py_dict_set(vm, others.dict, name, given->keywords->values[k]);
        }
    }
    return others;
}

static const tn_py *find_argument(tn_vm *vm, const tn_jinja_node *parameter, uint32_t index,
                                  const tn_jinja_arguments *given) {
    return parameter->kind == NODE_NAME && index < given->positional.length
               ? &given->positional.items[index]
               : tn_py_dict_find(vm, given->keywords, parameter->value);
}

/* Out of line, so that its locals are off the stack while the macro's body recurses. */
__attribute__((noinline)) static void pass_arguments(tn_vm *vm, tn_jinja_frame *frame,
                                                     const tn_jinja_node *macro,
                                                     const tn_jinja_arguments *given) {
    tn_py extra = given->positional;
    tn_py others = given->keywords ? other_keywords(vm, macro, given) : tn_py_none();
    uint32_t index = 0;
    for (const tn_jinja_node *each = macro->left; each; each = each->next, index++) {
        tn_py *slot = &frame->slots[each->place.slot];
        if (each->kind == NODE_SPREAD) {
            *slot = tn_py_array(PY_TUPLE, extra.items, extra.length);
            extra.length = 0;
        } else if (each->kind == NODE_SPREAD_DICT) {
            *slot = given->keywords ? others : tn_py_new_dict(vm, 0);
            others = tn_py_none();
        } else {
            const tn_py *argument = find_argument(vm, each, index, given);
            const bool takes_one = each->kind == NODE_NAME && extra.length > 0;
            *slot = argument ? *argument : *slot;
            extra = tn_py_view(extra, takes_one, extra.length - takes_one);
        }
    }
    if (extra.length > 0 || tn_py_truth(others)) {
        tn_vm_fail(vm, "the macro '%.*s' got %s", TN_STR_ARGS(tn_py_text(macro->value)),
                   extra.length > 0 ? "too many arguments" : "an unexpected keyword argument");
    }
    index = 0;
    for (const tn_jinja_node *each = macro->left; each; each = each->next, index++) {
        if (each->right && !find_argument(vm, each, index, given)) {
            frame->slots[each->place.slot] = tn_jinja_evaluate(vm, frame, each->right);
        }
    }
}

tn_py tn_jinja_capture(tn_vm *vm, tn_jinja_frame *outer, const tn_jinja_node *node,
                       const tn_jinja_arguments *given) {
    const size_t start = vm->text.length;
    const uint32_t line = vm->line;
    const tn_vm_mark mark = tn_vm_set_mark(vm);
    tn_jinja_frame *frame = tn_jinja_enter(vm, outer, node->scope);
    if (given) {
        pass_arguments(vm, frame, node, given);
    }
    tn_jinja_execute(vm, frame, node->body);
    tn_vm_release(vm, mark);
    vm->line = line;
    return tn_py_take(vm, start);
}

typedef tn_jinja_flow executor(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node);

static tn_jinja_flow execute_text(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    (void)frame;
    tn_py_write(vm, node->value);
    return FLOW_ON;
}

static tn_jinja_flow execute_print(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_vm_mark mark = tn_vm_set_mark(vm);
    tn_py_print(vm, tn_jinja_evaluate(vm, frame, node->left));
    tn_vm_release(vm, mark);
    return FLOW_ON;
}

static bool holds(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *condition) {
    const tn_vm_mark mark = tn_vm_set_mark(vm);
    const bool truth = tn_py_truth(tn_jinja_evaluate(vm, frame, condition));
    tn_vm_release(vm, mark);
    return truth;
}

static tn_jinja_flow execute_if(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    while (!holds(vm, frame, node->left)) {
        node = node->otherwise;
        if (!node || node->kind != NODE_IF || node->next) {
            return tn_jinja_execute(vm, frame, node);
        }
    }
    return tn_jinja_execute(vm, frame, node->body);
}

static tn_jinja_flow execute_set(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_vm_mark mark = tn_vm_set_mark(vm);
    const tn_py value = tn_jinja_evaluate(vm, frame, node->right);
    if (tn_py_outlives_render(value)) {
        tn_vm_release(vm, mark);
    } else {
        tn_vm_keep(vm, mark);
    }
    tn_jinja_assign(vm, frame, node->left, value);
    return FLOW_ON;
}

static tn_jinja_flow execute_with(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    tn_jinja_frame *inner = tn_jinja_enter(vm, frame, node->scope);
    const tn_jinja_node *value = node->right;
    for (const tn_jinja_node *target = node->left; target; target = target->next) {
        tn_jinja_assign(vm, inner, target, tn_jinja_evaluate(vm, frame, value));
        value = value->next;
    }
    return tn_jinja_execute(vm, inner, node->body);
}

tn_jinja_flow tn_jinja_execute(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    static executor *const executors[] = {
        [NODE_TEXT] = execute_text,     [NODE_PRINT] = execute_print, [NODE_IF] = execute_if,
        [NODE_FOR] = tn_jinja_run_loop, [NODE_SET] = execute_set,     [NODE_WITH] = execute_with,
    };
    tn_jinja_flow flow = FLOW_ON;
    for (; node && flow == FLOW_ON; node = node->next) {
        vm->line = node->line;
        tn_vm_descend(vm);
        flow = node->kind == NODE_BREAK      ? FLOW_BREAK
               : node->kind == NODE_CONTINUE ? FLOW_CONTINUE
                                             : executors[node->kind](vm, frame, node);
    }
    return flow;
}

void tn_jinja_render(tn_vm *vm, const tn_jinja_node *root, const tn_py_dict *variables) {
    const tn_jinja_scope *inputs = root->scope->outer;
    tn_jinja_frame *frame = new_frame(vm, NULL, inputs);
    for (const tn_jinja_variable *each = inputs->variables; each; each = each->next) {
        const tn_py *value = tn_py_dict_find(vm, variables, tn_py_string(each->name));
        const tn_jinja_builtin *global = tn_jinja_find(tn_jinja_globals, each->name);
        frame->slots[each->slot] = value    ? *value
                                   : global ? (tn_py){.kind = PY_FUNCTION, .builtin = global}
                                            : tn_py_undefined(each->name, "is undefined");
    }
    tn_jinja_execute(vm, frame, root);
}
