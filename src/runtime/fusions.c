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

static void add_norm(line *out, const tn_norm *norm) {
    add_part(out, tn_norm_name(norm->kind), norm->kind != TN_NORM_NONE);
}

static void add_activation(line *out, tn_activation activation) {
    add_part(out, tn_activation_name(activation), activation != TN_ACTIVATION_NONE);
}

static void describe_linear(line *out, const tn_linear *linear, const tn_choice *choice) {
    add_norm(out, &linear->norm);
    part_company(out, choice, TN_SPLITS_PROLOGUE);
    add_part(out, "linear", true);
    /* What follows a vendor's product runs apart, unless it is a residual alone. */
    if (linear->bias != TN_NONE || linear->activation != TN_ACTIVATION_NONE) {
        part_company(out, choice, TN_SPLITS_EPILOGUE);
    }
    add_part(out, "bias", linear->bias != TN_NONE);
    add_activation(out, linear->activation);
    add_part(out, "gate", linear->gated);
}

static void describe_attention(line *out, const tn_attention *attention, const tn_choice *choice) {
    add_part(out, "head_norm", attention->query_norm.kind != TN_NORM_NONE);
    add_part(out, "rotary", attention->rotary != TN_NONE);
    add_part(out, "cache_write", attention->source != TN_KV_SHARED);
    part_company(out, choice, TN_SPLITS_PROLOGUE);
    add_part(out, "attention", true);
    add_part(out, "soft_cap", attention->soft_cap != 0);
    add_part(out, "sinks", attention->sinks != TN_NONE);
}

/* The second product needs all of the first, so they always run apart. */
static void describe_experts(line *out, const tn_experts *experts, const tn_choice *choice) {
    add_norm(out, &experts->norm);
    add_part(out, "route", true);
    part_company(out, choice, TN_SPLITS_PROLOGUE);
    add_part(out, "experts_up", true);
    part_company(out, choice, TN_SPLITS_EPILOGUE);
    add_part(out, "bias", experts->up_bias != TN_NONE);
    add_activation(out, experts->activation);
    add_part(out, "gate", true);
    out->joint = ", ";
    add_part(out, "experts_down", true);
    add_part(out, "bias", experts->down_bias != TN_NONE);
    add_part(out, "weighted_sum", true);
}

static void describe_delta(line *out, const tn_choice *choice) {
    add_part(out, "conv + silu + head_norm", true);
    part_company(out, choice, TN_SPLITS_PROLOGUE);
    add_part(out, "delta", true);
    part_company(out, choice, TN_SPLITS_EPILOGUE);
    add_part(out, "rms_norm + silu + gate", true);
}

static void describe_merge(line *out, const tn_merge *merge) {
    add_norm(out, &merge->norm);
    if (merge->other != TN_NONE) {
        add_norm(out, &merge->other_norm);
        add_part(out, "sum", true);
        add_norm(out, &merge->sum_norm);
    }
    add_part(out, "residual", merge->residual != TN_NONE);
    add_part(out, "scale", merge->scale != 1);
}

static void describe(line *out, const tn_op *op, const tn_choice *choice) {
    tn_buffer_printf(&out->text, "%s", choice->kernel->name);
    out->joint = ": ";
    if (op->kind == TN_OP_LINEAR) {
        describe_linear(out, &op->linear, choice);
    } else if (op->kind == TN_OP_ATTENTION) {
        describe_attention(out, &op->attention, choice);
    } else if (op->kind == TN_OP_EXPERTS) {
        describe_experts(out, &op->experts, choice);
    } else if (op->kind == TN_OP_DELTA) {
        describe_delta(out, choice);
    } else if (op->kind == TN_OP_MERGE) {
        describe_merge(out, &op->merge);
    } else {
        add_activation(out, op->kind == TN_OP_GATE ? op->gate.activation : TN_ACTIVATION_NONE);
        add_part(out, tn_op_kind_name(op->kind), true);
    }
    add_part(out, "residual", op->kind != TN_OP_MERGE && tn_op_residual(op) != TN_NONE);
    tn_buffer_printf(&out->text, "\n");
}

static bool has_line(const tn_buffer *text, const char *wanted) {
    const char *found = text->length > 0 ? strstr(text->data, wanted) : NULL;
    while (found && found > text->data && found[-1] != '\n') {
        found = strstr(found + 1, wanted);
    }
    return found != NULL;
}

static void add_lines(tn_buffer *all, tine_model *model, const tn_engine *engine, int32_t rows) {
    const tn_program *program = engine->program;
    const tn_shape shape = tn_shape_of_rows(rows, &engine->limits);
    tn_choice *choices = calloc((size_t)program->op_count, sizeof *choices);
    if (choices) {
        tn_model_pause(model);
        tn_engine_resolve(choices, engine, &shape);
        tn_model_resume(model);
    }
    for (int32_t i = 0; choices && i < program->op_count; i++) {
        line one = {0};
        if (!choices[i].kernel) {
            continue;
        }
        describe(&one, &program->ops[i], &choices[i]);
        if (!one.text.failed && !has_line(all, one.text.data)) {
            tn_buffer_append(all, tn_buffer_str(&one.text));
        }
        tn_buffer_free(&one.text);
    }
    free(choices);
}

size_t tine_model_fusions(char *out, size_t capacity, tine_model *model, int32_t rows) {
    tn_buffer all = {0};
    for (int32_t i = 0; i < tn_part_count(&model->engine); i++) {
        add_lines(&all, model, tn_part(&model->engine, i), rows);
    }
    const size_t length = all.length;
    snprintf(out, capacity, "%s", length > 0 ? all.data : "");
    tn_buffer_free(&all);
    return length;
}
