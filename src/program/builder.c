/* Appends ops, values and weights to a program, checking their shapes. */
#include "program/builder.h"

#include "base/memory.h"
#include "program/memory_plan.h"

static bool expect(tn_builder *builder, bool holds, const char *rule) {
    if (!holds && !tn_builder_failed(builder)) {
        tn_error_set(&builder->failure, TINE_UNSUPPORTED, "op %d breaks the rule that %s",
                     builder->program.op_count, rule);
    }
    return !tn_builder_failed(builder);
}

static bool reserved(tn_builder *builder, bool succeeded) {
    if (!succeeded && !tn_builder_failed(builder)) {
        (void)TN_FAIL_MEMORY(&builder->failure);
    }
    return !tn_builder_failed(builder);
}

int32_t tn_build_weight(tn_builder *builder, tn_weight weight) {
    tn_program *program = &builder->program;
    if (!reserved(builder, TN_RESERVE(program->weights, builder->weight_capacity,
                                      program->weight_count + 1))) {
        return TN_NONE;
    }
    program->weights[program->weight_count] = weight;
    return program->weight_count++;
}

int32_t tn_build_rotary(tn_builder *builder, const tn_rotary *rotary) {
    tn_program *program = &builder->program;
    if (!reserved(builder, TN_RESERVE(program->rotaries, builder->rotary_capacity,
                                      program->rotary_count + 1))) {
        return TN_NONE;
    }
    program->rotaries[program->rotary_count] = *rotary;
    return program->rotary_count++;
}

/* `output` has no width if the op makes no value. */
static int32_t add_op(tn_builder *builder, tn_op op, tn_value output) {
    tn_program *program = &builder->program;
    if (!reserved(builder, TN_RESERVE(program->ops, builder->op_capacity, program->op_count + 1) &&
                               TN_RESERVE(program->values, builder->value_capacity,
                                          program->value_count + 1))) {
        return TN_NONE;
    }
    op.output = TN_NONE;
    if (output.width > 0) {
        op.output = program->result = program->value_count++;
        program->values[op.output] = output;
    }
    program->ops[program->op_count++] = op;
    return op.output;
}

static void use_vector(tn_builder *builder, int32_t index, int32_t length) {
    if (index != TN_NONE) {
        tn_weight *weight = &builder->program.weights[index];
        weight->uses |= TN_USE_VECTOR;
        expect(builder, weight->rows == length && weight->columns == 1,
               "a norm or a bias is as long as what it applies to");
    }
}

static void use_norm(tn_builder *builder, tn_norm *norm, int32_t width) {
    norm->weight = norm->kind != TN_NORM_NONE ? norm->weight : TN_NONE;
    norm->bias = norm->kind == TN_NORM_LAYER ? norm->bias : TN_NONE;
    use_vector(builder, norm->weight, width);
    use_vector(builder, norm->bias, width);
}

int32_t tn_build_embed(tn_builder *builder, tn_embed embed) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    tn_weight *table = &builder->program.weights[embed.table];
    table->uses |= TN_USE_TABLE;
    builder->program.vocabulary = table->rows;
    if (embed.positions != TN_NONE) {
        tn_weight *positions = &builder->program.weights[embed.positions];
        positions->uses |= TN_USE_TABLE;
        expect(builder, positions->columns == table->columns, "both tables are equally wide");
    }
    return add_op(builder, (tn_op){.kind = TN_OP_EMBED, .input = TN_NONE, .embed = embed},
                  (tn_value){.width = table->columns, .precise = true});
}

static int32_t add_linear(tn_builder *builder, int32_t input, tn_linear linear, bool precise) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_value in = builder->program.values[input];
    tn_weight *weight = &builder->program.weights[linear.weight];
    const tn_value out = {
        .width = linear.gated ? weight->rows / 2 : weight->rows,
        .per_output = in.per_output || linear.gathers,
        .precise = precise,
    };
    weight->uses |= TN_USE_MATRIX | (linear.gated ? TN_USE_GATED : 0);
    use_norm(builder, &linear.norm, in.width);
    use_vector(builder, linear.bias, weight->rows);
    expect(builder, weight->columns == in.width, "a weight is as wide as its input");
    expect(builder, !linear.gated || weight->rows % 2 == 0, "gate and up are equally tall");
    expect(builder, !(linear.gathers && in.per_output), "rows are gathered once");
    expect(builder, in.precise == (linear.norm.kind != TN_NORM_NONE),
           "a product reads the residual stream through a norm, and norms nothing else");
    if (linear.residual != TN_NONE) {
        const tn_value residual = builder->program.values[linear.residual];
        expect(builder,
               residual.precise && residual.width == out.width &&
                   residual.per_output == in.per_output,
               "a residual is the stream, with the input's rows and the output's width");
    }
    return add_op(builder, (tn_op){.kind = TN_OP_LINEAR, .input = input, .linear = linear}, out);
}

int32_t tn_build_linear(tn_builder *builder, int32_t input, tn_linear linear) {
    return add_linear(builder, input, linear, linear.residual != TN_NONE);
}

int32_t tn_build_attention(tn_builder *builder, int32_t input, tn_attention attention) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    tn_program *program = &builder->program;
    const tn_value in = program->values[input];
    const int32_t kv_width = 2 * attention.kv_heads * attention.head_size;
    const tn_value out = {.width = attention.heads * attention.head_size};
    use_norm(builder, &attention.query_norm, attention.head_size);
    use_norm(builder, &attention.key_norm, attention.head_size);
    expect(builder, in.width == out.width + kv_width && !in.per_output && !in.precise,
           "attention reads every token's queries, keys and values");
    expect(builder, attention.heads % attention.kv_heads == 0, "KV heads divide the heads");
    expect(builder, attention.head_size % 2 == 0 && attention.head_size <= TN_MAX_HEAD_SIZE,
           "a head's size is even and at most 256");
    attention.kv_offset = program->kv_width;
    program->kv_width += kv_width;
    return add_op(builder, (tn_op){.kind = TN_OP_ATTENTION, .input = input, .attention = attention},
                  out);
}

void tn_build_head(tn_builder *builder, int32_t input, tn_linear linear) {
    const int32_t logits = add_linear(builder, input, linear, true);
    if (logits != TN_NONE) {
        const tn_value value = builder->program.values[logits];
        expect(builder, value.per_output && value.width == builder->program.vocabulary,
               "each output has a logit for each token");
        add_op(builder, (tn_op){.kind = TN_OP_SAMPLE, .input = logits}, (tn_value){0});
    }
}

tine_status tn_build_finish(tn_program *out, tn_builder *builder, tine_error *error) {
    if (!tn_builder_failed(builder)) {
        reserved(builder, tn_plan_memory(&builder->program));
    }
    if (tn_builder_failed(builder)) {
        tn_program_free(&builder->program);
        return TN_FAIL(error, builder->failure.status, "%s", builder->failure.message);
    }
    *out = builder->program;
    builder->program = (tn_program){0};
    return TINE_OK;
}
