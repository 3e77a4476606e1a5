/* Says, for each op of a plan, which of its parts the chosen kernel does in one pass. */
#include <stdio.h>

#include "backend/problem.h"
#include "runtime/model.h"

typedef struct line {
    tn_buffer text;
    const char *joint; /* goes before the next part */
} line;

static void add_part(line *out, const char *name, bool present) {
    if (present) {
        tn_buffer_printf(&out->text, "%s%s", out->joint, name);
        out->joint = " + ";
    }
}

static void part_company(line *out, const tn_choice *choice, tn_kernel_split split) {
    if ((choice->kernel->splits & split) && out->joint[0] == ' ') {
        out->joint = ", ";
    }
}

static void describe(line *out, const tn_op *op, const tn_choice *choice) {
    const bool is_linear = op->kind == TN_OP_LINEAR;
    const bool attends = op->kind == TN_OP_ATTENTION;
    const tn_problem *problem = &choice->problem;
    tn_buffer_printf(&out->text, "%s", choice->kernel->name);
    out->joint = ": ";
    add_part(out, tn_norm_name((tn_norm_kind)problem->norm), problem->norm != TN_NORM_NONE);
    add_part(out, "head_norm", attends && op->attention.query_norm.kind != TN_NORM_NONE);
    add_part(out, "rotary", attends && op->attention.rotary != TN_NONE);
    add_part(out, "cache_write", attends);
    part_company(out, choice, TN_SPLITS_PROLOGUE);
    add_part(out, tn_op_kind_name(op->kind), true);
    /* What follows a vendor's product runs apart, unless it is a residual alone. */
    if (problem->bias || problem->activation != TN_ACTIVATION_NONE) {
        part_company(out, choice, TN_SPLITS_EPILOGUE);
    }
    add_part(out, "bias", problem->bias);
    add_part(out, tn_activation_name((tn_activation)problem->activation),
             problem->activation != TN_ACTIVATION_NONE);
    add_part(out, "gate", problem->gated);
    add_part(out, "residual", is_linear && problem->residual);
    tn_buffer_printf(&out->text, "\n");
}

static bool has_line(const tn_buffer *text, const char *wanted) {
    const char *found = text->length > 0 ? strstr(text->data, wanted) : NULL;
    while (found && found > text->data && found[-1] != '\n') {
        found = strstr(found + 1, wanted);
    }
    return found != NULL;
}

size_t tine_model_fusions(char *out, size_t capacity, tine_model *model, int32_t rows) {
    const tn_engine *engine = &model->engine;
    const tn_program *program = engine->program;
    const tn_shape shape = tn_shape_of_rows(rows, &engine->limits);
    tn_choice *choices = calloc((size_t)program->op_count, sizeof *choices);
    tn_buffer all = {0};
    if (choices) {
        tn_scheduler_pause(model->scheduler);
        tn_engine_resolve(choices, engine, &shape);
        tn_scheduler_resume(model->scheduler);
    }
    for (int32_t i = 0; choices && i < program->op_count; i++) {
        line one = {0};
        describe(&one, &program->ops[i], &choices[i]);
        if (!one.text.failed && !has_line(&all, one.text.data)) {
            tn_buffer_append(&all, tn_buffer_str(&one.text));
        }
        tn_buffer_free(&one.text);
    }
    const size_t length = all.length;
    snprintf(out, capacity, "%s", length > 0 ? all.data : "");
    tn_buffer_free(&all);
    free(choices);
    return length;
}
