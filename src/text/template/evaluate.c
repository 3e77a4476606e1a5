/* Evaluates expressions. Each kind has a function of its own, called through a table, so that a
 * level of recursion takes only the stack that it needs. */
#include "text/template/interpreter.h"

typedef tn_py evaluator(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node);

static tn_py evaluate_array(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    tn_py array = tn_py_array(node->kind == NODE_LIST ? PY_LIST : PY_TUPLE, NULL, 0);
    for (const tn_jinja_node *item = node->left; item; item = item->next) {
        tn_py_append(vm, &array, tn_jinja_evaluate(vm, frame, item));
    }
    return array;
}

static tn_py evaluate_dict(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_py dict = tn_py_new_dict(vm, 4);
    for (const tn_jinja_node *item = node->left; item; item = item->next->next) {
        const tn_py key = tn_jinja_evaluate(vm, frame, item);
        tn_py_dict_set(vm, dict.dict, key, tn_jinja_evaluate(vm, frame, item->next));
    }
    return dict;
}

static tn_py evaluate_attribute(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_py whole = tn_jinja_evaluate(vm, frame, node->left);
    return whole.kind == PY_DICT && !node->may_be_method
               ? tn_jinja_item(vm, whole, node->value)
               : tn_jinja_attribute(vm, whole, node->value);
}

static tn_py evaluate_item(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_py whole = tn_jinja_evaluate(vm, frame, node->left);
    return tn_jinja_item(vm, whole, tn_jinja_evaluate(vm, frame, node->right));
}

static tn_py evaluate_slice(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_py whole = tn_jinja_evaluate(vm, frame, node->left);
    const tn_py start = tn_jinja_evaluate(vm, frame, node->right);
    const tn_py stop = tn_jinja_evaluate(vm, frame, node->right->next);
    return tn_py_slice(vm, whole, start, stop,
                       tn_jinja_evaluate(vm, frame, node->right->next->next));
}

static void add_keyword(tn_vm *vm, tn_jinja_arguments *given, tn_py name, tn_py value) {
    given->keywords = given->keywords ? given->keywords : tn_py_new_dict(vm, 4).dict;
    if (tn_py_dict_find(vm, given->keywords, tn_py_need_string(vm, name))) {
        tn_vm_fail(vm, "the argument '%.*s' is given twice", TN_STR_ARGS(tn_py_text(name)));
    }
    tn_py_dict_set(vm, given->keywords, name, value);
}

static void add_argument(tn_vm *vm, tn_jinja_arguments *given, const tn_jinja_node *node,
                         tn_py value) {
    if (node->kind == NODE_KEYWORD) {
        add_keyword(vm, given, node->value, value);
    } else if (node->kind == NODE_SPREAD) {
        given->positional = tn_py_concat(vm, given->positional, tn_py_list(vm, value));
    } else if (node->kind != NODE_SPREAD_DICT) {
        tn_py_append(vm, &given->positional, value);
    } else if (value.kind == PY_DICT) {
        for (uint32_t i = 0; i < value.dict->count; i++) {
            add_keyword(vm, given, value.dict->keys[i], value.dict->values[i]);
        }
    } else {
        tn_py_refuse(vm, value, "a dict after **");
    }
}

static tn_jinja_arguments evaluate_arguments(tn_vm *vm, tn_jinja_frame *frame,
                                             const tn_jinja_node *call) {
    tn_jinja_arguments given = {.positional = tn_py_empty_list()};
    for (const tn_jinja_node *node = call->right; node; node = node->next) {
        const bool wrapped = node->kind >= NODE_KEYWORD && node->kind <= NODE_SPREAD_DICT;
        add_argument(vm, &given, node, tn_jinja_evaluate(vm, frame, wrapped ? node->left : node));
    }
    vm->line = call->line;
    return given;
}

static tn_py evaluate_call(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_py function = tn_jinja_evaluate(vm, frame, node->left);
    const tn_jinja_arguments given = evaluate_arguments(vm, frame, node);
    switch (function.kind) {
    case PY_FUNCTION:
        return tn_jinja_run(vm, function.builtin, function.self ? *function.self : tn_py_none(),
                            &given);
    case PY_MACRO:
        return tn_jinja_capture(vm, function.frame, function.macro, &given);
    case PY_LOOP:
        return tn_jinja_call_loop(vm, function.loop, &given);
    default:
        tn_py_refuse(vm, function, "something to call");
    }
}

static tn_py evaluate_builtin(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_py subject = tn_jinja_evaluate(vm, frame, node->left);
    const tn_jinja_arguments given = evaluate_arguments(vm, frame, node);
    if (!node->builtin) {
        tn_jinja_lack_builtin(vm, node->kind == NODE_FILTER, node->value);
    }
    return tn_jinja_run(vm, node->builtin, subject, &given);
}

static tn_py evaluate_not(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    return tn_py_bool(!tn_py_truth(tn_jinja_evaluate(vm, frame, node->left)));
}

static tn_py evaluate_sign(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const tn_py number = tn_jinja_evaluate(vm, frame, node->left);
    if (!tn_py_is_number(number)) {
        tn_py_refuse(vm, number, "a number");
    }
    return tn_py_operate(vm, PY_MULTIPLY, number, node->value);
}

static tn_py evaluate_logic(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    tn_py value = tn_jinja_evaluate(vm, frame, node->left);
    for (const tn_jinja_node *next = node->right;
         next && tn_py_truth(value) == (node->kind == NODE_AND); next = next->next) {
        value = tn_jinja_evaluate(vm, frame, next);
    }
    return value;
}

static tn_py evaluate_arithmetic(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    tn_py value = tn_jinja_evaluate(vm, frame, node->left);
    for (const tn_jinja_node *next = node->right; next; next = next->next) {
        value = tn_py_operate(vm, next->operation, value, tn_jinja_evaluate(vm, frame, next));
    }
    return value;
}

static tn_py evaluate_comparison(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    tn_py left = tn_jinja_evaluate(vm, frame, node->left);
    bool holds = true;
    for (const tn_jinja_node *next = node->right; next && holds; next = next->next) {
        const tn_py right = tn_jinja_evaluate(vm, frame, next);
        holds = tn_py_operate(vm, next->operation, left, right).integer;
        left = right;
    }
    return tn_py_bool(holds);
}

static tn_py evaluate_choice(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    const bool holds = tn_py_truth(tn_jinja_evaluate(vm, frame, node->right));
    return tn_jinja_evaluate(vm, frame, holds ? node->left : node->otherwise);
}

static tn_py evaluate_capture(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    return tn_jinja_capture(vm, frame, node, NULL);
}

tn_py tn_jinja_evaluate(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    static evaluator *const evaluators[] = {
        [NODE_LIST] = evaluate_array,
        [NODE_TUPLE] = evaluate_array,
        [NODE_DICT] = evaluate_dict,
        [NODE_ATTRIBUTE] = evaluate_attribute,
        [NODE_ITEM] = evaluate_item,
        [NODE_SLICE] = evaluate_slice,
        [NODE_CALL] = evaluate_call,
        [NODE_FILTER] = evaluate_builtin,
        [NODE_TEST] = evaluate_builtin,
        [NODE_NOT] = evaluate_not,
        [NODE_SIGN] = evaluate_sign,
        [NODE_AND] = evaluate_logic,
        [NODE_OR] = evaluate_logic,
        [NODE_ARITHMETIC] = evaluate_arithmetic,
        [NODE_COMPARISON] = evaluate_comparison,
        [NODE_CHOICE] = evaluate_choice,
        [NODE_CAPTURE] = evaluate_capture,
    };
    vm->line = node->line;
    tn_vm_descend(vm);
    switch (node->kind) {
    case NODE_LITERAL:
        return node->value;
    case NODE_NAME:
        return *tn_jinja_slot(frame, node->place);
    case NODE_MACRO:
        return (tn_py){.kind = PY_MACRO, .macro = node, .frame = frame};
    default:
        return evaluators[node->kind](vm, frame, node);
    }
}
