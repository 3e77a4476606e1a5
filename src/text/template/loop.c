/* For loops, and their `loop` variable. */
#include "text/template/interpreter.h"

typedef struct tn_jinja_loop {
    const tn_jinja_node *node;
    tn_jinja_frame *frame; /* around the loop */
    tn_py source;          /* a list or a range */
    /* A condition is tested only as late as it must be, for the body may change its answer. */
    uint32_t tested;
    uint32_t count; /* of the items known to be kept */
    uint32_t *kept; /* their places in `source`; NULL if there is no condition */
    uint32_t index;
    uint32_t depth;
    tn_py watched; /* by loop.changed */
    size_t birth;
} tn_jinja_loop;

static bool has_item(tn_vm *vm, tn_jinja_loop *loop, uint32_t index) {
    while (loop->kept && loop->count <= index && loop->tested < loop->source.length) {
        const uint32_t place = loop->tested++;
        const tn_vm_mark mark = tn_vm_set_mark(vm);
        tn_jinja_frame *frame = tn_jinja_enter(vm, loop->frame, loop->node->filter->scope);
        tn_jinja_assign(vm, frame, loop->node->left, tn_py_at(loop->source, place));
        if (tn_py_truth(tn_jinja_evaluate(vm, frame, loop->node->filter->right))) {
            loop->kept[loop->count++] = place;
        }
        tn_vm_release(vm, mark);
    }
    return index < loop->count;
}

static tn_py item_at(const tn_jinja_loop *loop, uint32_t index) {
    return tn_py_at(loop->source, loop->kept ? loop->kept[index] : index);
}

static tn_jinja_flow run(tn_vm *vm, tn_jinja_frame *outer, const tn_jinja_node *node, tn_py source,
                         uint32_t depth) {
    const size_t birth = vm->block_count;
    tn_jinja_loop *loop =
        TN_VM_NEW(vm, tn_jinja_loop, .node = node, .frame = outer, .depth = depth, .birth = birth);
    loop->source = source.kind == PY_RANGE ? source : tn_py_list(vm, source);
    if (node->filter) {
        loop->kept = tn_vm_alloc(vm, loop->source.length, sizeof *loop->kept);
    } else {
        loop->count = loop->source.length;
    }
    bool any_turn_ended = false; /* in Jinja, a turn cut short does not keep `else` from running */
    tn_jinja_flow flow = FLOW_ON;
    for (uint32_t index = 0; flow != FLOW_BREAK && has_item(vm, loop, index); index++) {
        const tn_vm_mark mark = tn_vm_set_mark(vm);
        tn_jinja_frame *frame = tn_jinja_enter(vm, outer, node->scope);
        loop->index = index;
        tn_jinja_assign(vm, frame, node->left, item_at(loop, index));
        frame->slots[node->left->next->place.slot] = (tn_py){.kind = PY_LOOP, .loop = loop};
        flow = tn_jinja_execute(vm, frame, node->body);
        any_turn_ended = any_turn_ended || flow == FLOW_ON;
        tn_vm_release(vm, mark);
    }
    return any_turn_ended ? FLOW_ON : tn_jinja_execute(vm, outer, node->otherwise);
}

tn_jinja_flow tn_jinja_run_loop(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node) {
    return run(vm, frame, node, tn_jinja_evaluate(vm, frame, node->right), 0);
}

tn_py tn_jinja_call_loop(tn_vm *vm, const tn_jinja_loop *loop, const tn_jinja_arguments *given) {
    if (!loop->node->is_recursive || given->positional.length != 1 || given->keywords) {
        tn_vm_fail(vm, "'loop' can be called only if it is recursive, and with one argument");
    }
    const size_t start = vm->text.length;
    run(vm, loop->frame, loop->node, given->positional.items[0], loop->depth + 1);
    return tn_py_take(vm, start);
}

tn_py tn_jinja_loop_attribute(tn_vm *vm, tn_jinja_loop *loop, tn_str name) {
    const bool from_zero = tn_str_ends_with(name, tn_str_of("0"));
    const tn_str counter = {name.data, name.length - from_zero};
    if (tn_str_is(counter, "index")) {
        return tn_py_int(loop->index + !from_zero);
    }
    if (tn_str_is(counter, "depth")) {
        return tn_py_int(loop->depth + !from_zero);
    }
    if (tn_str_is(name, "first")) {
        return tn_py_bool(loop->index == 0);
    }
    if (tn_str_is(name, "last")) {
        return tn_py_bool(!has_item(vm, loop, loop->index + 1));
    }
    if (tn_str_is(name, "previtem") && loop->index > 0) {
        return item_at(loop, loop->index - 1);
    }
    if (tn_str_is(name, "nextitem") && has_item(vm, loop, loop->index + 1)) {
        return item_at(loop, loop->index + 1);
    }
    if (tn_str_is(name, "length") || tn_str_is(counter, "revindex")) {
        has_item(vm, loop, UINT32_MAX);
        return tn_py_int(loop->count - (tn_str_is(name, "length") ? 0 : loop->index + from_zero));
    }
    return (tn_py){0};
}

static tn_py cycle(tn_vm *vm, const tn_jinja_call *call) {
    const tn_py choices = call->given.positional;
    if (choices.length == 0) {
        tn_vm_fail(vm, "'cycle' needs something to cycle through");
    }
    return choices.items[call->self.loop->index % choices.length];
}

static tn_py changed(tn_vm *vm, const tn_jinja_call *call) {
    tn_jinja_loop *loop = call->self.loop;
    const bool differs = !tn_py_equal(vm, loop->watched, call->given.positional);
    if (differs) {
        loop->watched = call->given.positional;
        tn_vm_note_change(vm, loop->birth);
    }
    return tn_py_bool(differs);
}

const tn_jinja_builtin tn_jinja_loop_methods[] = {
    TN_BUILTIN("cycle", cycle, 0, TN_JINJA_VARIADIC),
    TN_BUILTIN("changed", changed, 0, TN_JINJA_VARIADIC),
    TN_BUILTIN(NULL),
};
