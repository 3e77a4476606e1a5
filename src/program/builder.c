/* Appends ops, values and weights to a program, checking their shapes. */
#include "program/builder.h"

#include <math.h>

#include "program/memory_plan.h"
#include "program/mixed.h"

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
    tn_weight_part *parts = tn_arena_alloc(&program->arena, weight.part_count, sizeof *parts);
    if (!reserved(builder, parts != NULL) || !parts) {
        return TN_NONE;
    }
    for (int32_t i = 0, first_row = 0; i < weight.part_count; first_row += parts[i++].rows) {
        parts[i] = weight.parts[i];
        parts[i].first_row = first_row;
    }
    weight.parts = parts;
    expect(builder, !tn_is_quantised(weight.format) || weight.columns % TN_CODE_BLOCK == 0,
           "a quantised row has a multiple of 32 columns");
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

static void use_rms_norm(tn_builder *builder, tn_norm *norm, int32_t width) {
    use_norm(builder, norm, width);
    expect(builder, norm->kind != TN_NORM_LAYER, "this op has no layer norm");
}

static void expect_residual(tn_builder *builder, int32_t residual, int32_t width, bool per_output) {
    const tn_value *value = residual != TN_NONE ? &builder->program.values[residual] : NULL;
    expect(builder,
           !value || (value->precise && value->width == width && value->per_output == per_output),
           "a residual is the stream, with the input's rows and the output's width");
}

/* Gives the place of `width` more numbers in a store. */
static int32_t claim(tn_builder *builder, tn_store store, int32_t width) {
    int32_t *total = &builder->program.store_widths[store];
    const int32_t offset = *total;
    if (expect(builder, width <= TN_MAX_STORE_WIDTH - offset,
               "a state, or a token's KV, has at most 2^28 numbers")) {
        *total += width;
    }
    return offset;
}

int32_t tn_build_embed(tn_builder *builder, tn_embed embed) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    tn_weight *table = &builder->program.weights[embed.table];
    table->uses |= TN_USE_TABLE;
    if (builder->program.vocabulary == 0) {
        builder->program.vocabulary = table->rows;
    }
    expect(builder, table->rows >= builder->program.vocabulary, "a table has every token");
    if (embed.positions != TN_NONE) {
        tn_weight *positions = &builder->program.weights[embed.positions];
        positions->uses |= TN_USE_TABLE;
        expect(builder, positions->columns == table->columns, "both tables are equally wide");
    }
    return add_op(builder, (tn_op){.kind = TN_OP_EMBED, .input = TN_NONE, .embed = embed},
                  (tn_value){.width = table->columns, .precise = true});
}

/* A `width` is that of a value of which the op makes only a part. */
static int32_t add_segment(tn_builder *builder, int32_t input, tn_linear linear, bool precise,
                           int32_t width) {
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
    expect(builder, in.precise || linear.norm.kind == TN_NORM_NONE,
           "a product norms nothing but the residual stream");
    expect(builder, linear.gated || linear.activation != TN_ACTIVATION_CLAMPED_SILU,
           "the clamped SiLU has a gate");
    expect_residual(builder, linear.residual, out.width, in.per_output);
    const tn_op op = {.kind = TN_OP_LINEAR, .input = input, .linear = linear};
    if (linear.first_column == 0) {
        return add_op(builder, op,
                      (tn_value){width ? width : out.width, out.per_output, .precise = precise});
    }
    add_op(builder, op, (tn_value){0});
    tn_program *program = &builder->program;
    return tn_builder_failed(builder)
               ? TN_NONE
               : (program->ops[program->op_count - 1].output = program->result);
}

static int32_t add_linear(tn_builder *builder, int32_t input, tn_linear linear, bool precise) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const int32_t width = builder->program.weights[linear.weight].rows;
    tn_linear segments[TN_MAX_SEGMENTS];
    const int32_t count = tn_cut_linear(segments, builder, linear);
    int32_t outputs[2] = {TN_NONE, TN_NONE};
    const bool halved = linear.gated && count > 1;
    for (int32_t i = 0; i < count; i++) {
        if (halved) {
            segments[i].gated = false;
            segments[i].activation = TN_ACTIVATION_NONE;
            segments[i].first_column = 0;
        }
        outputs[i > 0] =
            add_segment(builder, input, segments[i], precise, count > 1 && !halved ? width : 0);
    }
    return halved ? tn_build_gate(builder, outputs[1], (tn_gate){outputs[0], 0, linear.activation})
                  : outputs[0];
}

int32_t tn_build_linear(tn_builder *builder, int32_t input, tn_linear linear) {
    return add_linear(builder, input, linear, linear.residual != TN_NONE);
}

int32_t tn_build_scores(tn_builder *builder, int32_t input, tn_linear linear) {
    return add_linear(builder, input, linear, true);
}

tn_attention tn_attention_of(int32_t heads, int32_t kv_heads, int32_t head_size) {
    return (tn_attention){heads,
                          kv_heads,
                          head_size,
                          .scale = (float)(1 / sqrt(head_size)),
                          .rotary = TN_NONE,
                          .sinks = TN_NONE};
}

static int32_t shared_kv_offset(tn_builder *builder, const tn_attention *reader) {
    const tn_program *program = &builder->program;
    const tn_attention *writer = NULL;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind == TN_OP_ATTENTION && op->attention.window == reader->window) {
            writer = &op->attention;
        }
    }
    const bool fits =
        writer && writer->kv_heads == reader->kv_heads && writer->head_size == reader->head_size;
    expect(builder, fits, "shared KV comes from an earlier op of the same window and shape");
    return fits ? writer->kv_offset : 0;
}

/* What both kinds of attention ask. Gives the output. */
static tn_value use_heads(tn_builder *builder, int32_t input, tn_attention *attention) {
    const tn_value in = builder->program.values[input];
    const int32_t kv_width = tn_kv_width(attention);
    const int32_t given[] = {
        [TN_KV_OWN] = kv_width, [TN_KV_KEYS_ONLY] = kv_width / 2, [TN_KV_SHARED] = 0};
    const tn_value out = {.width = attention->heads * attention->head_size};
    use_rms_norm(builder, &attention->query_norm, attention->head_size);
    use_rms_norm(builder, &attention->key_norm, attention->head_size);
    use_rms_norm(builder, &attention->value_norm, attention->head_size);
    use_vector(builder, attention->sinks, attention->heads);
    expect(builder,
           in.width >= out.width + given[attention->source] && !in.per_output && !in.precise,
           "attention reads every token's queries, keys and values");
    expect(builder, attention->heads % attention->kv_heads == 0, "KV heads divide the heads");
    expect(builder, attention->head_size % 2 == 0 && attention->head_size <= TN_MAX_HEAD_SIZE,
           "a head's size is even and at most 512");
    return out;
}

int32_t tn_build_attention(tn_builder *builder, int32_t input, tn_attention attention) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    tn_program *program = &builder->program;
    const tn_value out = use_heads(builder, input, &attention);
    expect(builder, attention.rotary == TN_NONE || !program->rotaries[attention.rotary].halved,
           "only two-way attention has a halved rotary");
    attention.kv_offset =
        attention.source == TN_KV_SHARED
            ? shared_kv_offset(builder, &attention)
            : claim(builder, tn_attention_store(&attention), tn_kv_width(&attention));
    program->window = TN_MAX(program->window, attention.window);
    return add_op(builder, (tn_op){.kind = TN_OP_ATTENTION, .input = input, .attention = attention},
                  out);
}

int32_t tn_build_two_way(tn_builder *builder, int32_t input, tn_attention attention) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_value out = use_heads(builder, input, &attention);
    expect(builder,
           attention.source == TN_KV_OWN && attention.sinks == TN_NONE && attention.soft_cap == 0,
           "two-way attention has its own keys and values, and no sinks or soft cap");
    expect(builder, attention.head_size <= TN_MAX_TWO_WAY_HEAD,
           "two-way attention has heads of at most 128");
    return add_op(builder, (tn_op){.kind = TN_OP_TWO_WAY, .input = input, .attention = attention},
                  out);
}

int32_t tn_build_experts(tn_builder *builder, int32_t input, tn_experts experts) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_value in = builder->program.values[input];
    const tn_value scores = builder->program.values[experts.scores];
    tn_weight *up = &builder->program.weights[experts.up];
    tn_weight *down = &builder->program.weights[experts.down];
    const int32_t count = experts.routed + experts.shared;
    const int32_t routes = experts.top_k + experts.shared;
    up->uses |= TN_USE_EXPERTS | TN_USE_GATED;
    down->uses |= TN_USE_EXPERTS;
    up->matrices = down->matrices = count;
    use_rms_norm(builder, &experts.norm, in.width);
    use_vector(builder, experts.scales, experts.routed);
    use_vector(builder, experts.up_bias, up->rows);
    use_vector(builder, experts.down_bias, down->rows);
    expect(builder, in.precise && experts.norm.kind == TN_NORM_RMS,
           "experts read the residual stream through a norm");
    expect(builder, scores.precise && scores.width == count && scores.per_output == in.per_output,
           "each row has a score for each expert");
    expect(builder,
           routes > 0 && routes <= TN_MAX_ROUTES && experts.top_k <= experts.routed &&
               experts.routed <= TN_MAX_EXPERTS,
           "a token takes from 1 to 32 routes, among at most 1024 experts");
    expect(builder,
           up->columns == in.width && up->rows == (int64_t)count * 2 * down->columns &&
               down->rows == (int64_t)count * in.width &&
               (experts.up_bias == TN_NONE) == (experts.down_bias == TN_NONE),
           "every expert's matrices have the same shapes");
    if (!tn_builder_failed(builder)) {
        experts.up_order = tn_build_orders(builder, experts.up, count);
        experts.down_order = tn_build_orders(builder, experts.down, count);
    }
    expect_residual(builder, experts.residual, in.width, in.per_output);
    return add_op(builder, (tn_op){.kind = TN_OP_EXPERTS, .input = input, .experts = experts}, in);
}

int32_t tn_build_delta(tn_builder *builder, int32_t input, tn_delta delta) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_value in = builder->program.values[input];
    const tn_value out = {.width = delta.value_heads * delta.value_size};
    const int32_t channels = tn_delta_channels(&delta);
    use_vector(builder, delta.taps, channels * delta.tap_count);
    use_vector(builder, delta.log_rates, delta.value_heads);
    use_vector(builder, delta.time_biases, delta.value_heads);
    use_norm(builder, &delta.norm, delta.value_size);
    expect(builder,
           in.width == channels + out.width + 2 * delta.value_heads && !in.per_output &&
               !in.precise,
           "the delta rule reads every token's heads and gates");
    expect(builder, delta.value_heads % delta.key_heads == 0, "key heads divide the value heads");
    expect(builder,
           delta.key_size % 2 == 0 && delta.value_size % 2 == 0 &&
               TN_MAX(delta.key_size, delta.value_size) <= TN_MAX_DELTA_SIZE,
           "the delta rule's heads have even sizes of at most 128");
    expect(builder, delta.tap_count <= TN_MAX_DELTA_TAPS && delta.norm.kind == TN_NORM_RMS,
           "the delta rule has at most 4 taps, and an RMS norm");
    delta.state_offset = claim(builder, TN_STORE_STATES, tn_delta_state_width(&delta));
    return add_op(builder, (tn_op){.kind = TN_OP_DELTA, .input = input, .delta = delta}, out);
}

int32_t tn_build_merge(tn_builder *builder, int32_t input, tn_merge merge) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_value *values = builder->program.values;
    const tn_value out = {values[input].width, values[input].per_output, .precise = true};
    const tn_value other = merge.other != TN_NONE ? values[merge.other] : out;
    const bool gathers = merge.residual != TN_NONE && !values[merge.residual].per_output;
    merge.norm_width = merge.norm_width ? merge.norm_width : out.width;
    use_norm(builder, &merge.norm, merge.norm_width);
    expect(builder,
           merge.norm.kind != TN_NORM_LAYER ||
               (merge.norm_width == out.width && merge.other == TN_NONE),
           "a layer norm takes the whole row of one value");
    use_rms_norm(builder, &merge.other_norm, merge.norm_width);
    use_rms_norm(builder, &merge.sum_norm, merge.norm_width);
    expect(builder,
           merge.norm_width == out.width ||
               (out.width % merge.norm_width == 0 && merge.norm_width % TN_MERGE_NORM_UNIT == 0),
           "norms divide a row into runs of a multiple of 8");
    expect(builder, other.width == out.width && other.per_output == out.per_output,
           "what is merged has one shape");
    expect_residual(builder, merge.residual, out.width, out.per_output && !gathers);
    return add_op(builder, (tn_op){.kind = TN_OP_MERGE, .input = input, .merge = merge}, out);
}

int32_t tn_build_gate(tn_builder *builder, int32_t input, tn_gate gate) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_value in = builder->program.values[input];
    const tn_value gates = builder->program.values[gate.gates];
    expect(builder,
           !in.precise && gate.first_column + in.width <= gates.width &&
               (in.per_output || !gates.per_output),
           "each number that is gated has a gate");
    return add_op(builder, (tn_op){.kind = TN_OP_GATE, .input = input, .gate = gate}, in);
}

static void expect_stream(tn_builder *builder, int32_t input, int32_t width) {
    if (!tn_builder_failed(builder)) {
        expect_residual(builder, input, width, false);
    }
}

int32_t tn_build_feed(tn_builder *builder, int32_t input, int32_t width, tn_feed feed) {
    tn_program *program = &builder->program;
    expect_stream(builder, input, width);
    program->given_width = TN_MAX(program->given_width, feed.first_column + width);
    return add_op(builder, (tn_op){.kind = TN_OP_FEED, .input = input, .feed = feed},
                  (tn_value){width, .precise = true});
}

int32_t tn_build_lookup(tn_builder *builder, int32_t input, tn_lookup lookup) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    tn_weight *table = &builder->program.weights[lookup.table];
    table->uses |= TN_USE_TABLE;
    expect_stream(builder, input, table->columns);
    expect(builder, !tn_is_quantised(table->format), "a table of positions is not quantised");
    return add_op(builder, (tn_op){.kind = TN_OP_LOOKUP, .input = input, .lookup = lookup},
                  (tn_value){table->columns, .precise = true});
}

int32_t tn_build_pool(tn_builder *builder, int32_t input, tn_pooling pool) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_value in = builder->program.values[input];
    expect(builder, in.precise && !in.per_output, "what is pooled is the stream");
    return add_op(
        builder, (tn_op){.kind = TN_OP_POOL, .input = input, .pool = pool},
        (tn_value){in.width * TN_MAX(pool.joins, 1), .per_output = true, .precise = true});
}

int32_t tn_build_adjust(tn_builder *builder, int32_t input, tn_adjust adjust) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_value in = builder->program.values[input];
    const int32_t vectors[] = {adjust.shifts, adjust.scales, adjust.lows, adjust.highs};
    for (size_t i = 0; i < TN_COUNT(vectors); i++) {
        use_vector(builder, vectors[i], in.width);
        expect(builder, (vectors[i] == TN_NONE) == (vectors[i ^ 1] == TN_NONE),
               "shifts go with scales, and lows with highs");
    }
    return add_op(builder, (tn_op){.kind = TN_OP_ADJUST, .input = input, .adjust = adjust},
                  (tn_value){in.width, in.per_output, .precise = in.precise});
}

int32_t tn_build_keep(tn_builder *builder, int32_t value) {
    if (!tn_builder_failed(builder)) {
        builder->program.values[value].kept = true;
    }
    return value;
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
