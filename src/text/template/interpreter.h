/* What the evaluator of expressions, the executor of statements and loops share. */
#ifndef TN_TEMPLATE_INTERPRETER_H
#define TN_TEMPLATE_INTERPRETER_H

#include "text/template/builtin.h"
#include "text/template/syntax.h"

/* The values of a scope's variables, for one run of it. */
typedef struct tn_jinja_frame {
    struct tn_jinja_frame *outer;
    tn_py slots[];
} tn_jinja_frame;

typedef enum tn_jinja_flow {
    FLOW_ON,
    FLOW_BREAK,
    FLOW_CONTINUE,
} tn_jinja_flow;

static inline tn_py *tn_jinja_slot(tn_jinja_frame *frame, tn_jinja_place place) {
    for (uint32_t i = 0; i < place.hops && frame->outer; i++) {
        frame = frame->outer;
    }
    return &frame->slots[place.slot];
}

/* ---- evaluate.c ---- */

tn_py tn_jinja_evaluate(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node);

/* ---- execute.c ---- */

tn_jinja_frame *tn_jinja_enter(tn_vm *vm, tn_jinja_frame *outer, const tn_jinja_scope *scope);
void tn_jinja_assign(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *target, tn_py value);

/* Runs a chain of statements. */
tn_jinja_flow tn_jinja_execute(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node);

/* What a macro or a capture prints. `given` is NULL for a capture. */
tn_py tn_jinja_capture(tn_vm *vm, tn_jinja_frame *outer, const tn_jinja_node *node,
                       const tn_jinja_arguments *given);

/* ---- loop.c ---- */

tn_jinja_flow tn_jinja_run_loop(tn_vm *vm, tn_jinja_frame *frame, const tn_jinja_node *node);

/* `loop.index` and the like; PY_ABSENT for any other name. */
tn_py tn_jinja_loop_attribute(tn_vm *vm, struct tn_jinja_loop *loop, tn_str name);

/* `loop(items)`. */
tn_py tn_jinja_call_loop(tn_vm *vm, const struct tn_jinja_loop *loop,
                         const tn_jinja_arguments *given);

#endif
