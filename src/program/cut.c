/* Deals a program's ops, weights and stores to two parts, and finds the values that cross. */
#include "program/cut.h"

#include <string.h>

typedef struct cutting {
    tn_cut *cut;
    const tn_program *whole;
    const tn_side *sides;
    int32_t *places;  /* by op of the whole: its index in its part */
    int32_t *numbers; /* by weight of the whole: its index in the part that is being made */
} cutting;

int32_t tn_kv_writer(const tn_program *program, int32_t reader) {
    const tn_attention *own = &program->ops[reader].attention;
    const tn_op *op = program->ops;
    while (op->kind != TN_OP_ATTENTION || op->attention.kv_offset != own->kv_offset ||
           tn_attention_store(&op->attention) != tn_attention_store(own)) {
        op++;
    }
    return (int32_t)(op - program->ops);
}

static void adopt(tn_program *part, const cutting *job, int32_t *weight) {
    if (*weight == TN_NONE) {
        return;
    }
    if (job->numbers[*weight] == TN_NONE) {
        part->weights[part->weight_count] = job->whole->weights[*weight];
        job->numbers[*weight] = part->weight_count++;
    }
    *weight = job->numbers[*weight];
}

/* Ends at a NULL. */
typedef struct weight_fields {
    int32_t *at[9];
} weight_fields;

static weight_fields weights_of(tn_op *op) {
    switch (op->kind) {
    case TN_OP_EMBED:
        return (weight_fields){{&op->embed.table, &op->embed.positions}};
    case TN_OP_LINEAR:
        return (weight_fields){{&op->linear.norm.weight, &op->linear.norm.bias, &op->linear.weight,
                                &op->linear.bias, &op->linear.order}};
    case TN_OP_ATTENTION:
    case TN_OP_TWO_WAY:
        return (weight_fields){{&op->attention.query_norm.weight, &op->attention.key_norm.weight,
                                &op->attention.value_norm.weight, &op->attention.sinks}};
    case TN_OP_EXPERTS:
        return (weight_fields){{&op->experts.norm.weight, &op->experts.scales, &op->experts.up,
                                &op->experts.down, &op->experts.up_bias, &op->experts.down_bias,
                                &op->experts.up_order, &op->experts.down_order}};
    case TN_OP_DELTA:
        return (weight_fields){{&op->delta.taps, &op->delta.log_rates, &op->delta.time_biases,
                                &op->delta.norm.weight}};
    case TN_OP_MERGE:
        return (weight_fields){{&op->merge.norm.weight, &op->merge.norm.bias,
                                &op->merge.other_norm.weight, &op->merge.sum_norm.weight}};
    case TN_OP_LOOKUP:
        return (weight_fields){{&op->lookup.table}};
    case TN_OP_ADJUST:
        return (weight_fields){
            {&op->adjust.shifts, &op->adjust.scales, &op->adjust.lows, &op->adjust.highs}};
    default:
        return (weight_fields){0};
    }
}

static int32_t claim(tn_program *part, tn_store store, int32_t width) {
    part->store_widths[store] += width;
    return part->store_widths[store] - width;
}

static void add_op(tn_program *part, const cutting *job, int32_t index) {
    job->places[index] = part->op_count;
    tn_op *op = &part->ops[part->op_count++];
    *op = job->whole->ops[index];
    const weight_fields weights = weights_of(op);
    for (int32_t *const *field = weights.at; *field; field++) {
        adopt(part, job, *field);
    }
    const int32_t touched[] = {op->input, tn_op_second_input(op), tn_op_residual(op), op->output};
    for (size_t i = 0; i < TN_COUNT(touched); i++) {
        if (touched[i] != TN_NONE) {
            const tn_value *value = &part->values[touched[i]];
            tn_value_buffer *buffer = &part->buffers[value->buffer];
            buffer->width = TN_MAX(buffer->width, value->width);
        }
    }
    if (op->kind == TN_OP_DELTA) {
        op->delta.state_offset = claim(part, TN_STORE_STATES, tn_delta_state_width(&op->delta));
    } else if (op->kind == TN_OP_TWO_WAY) {
        part->rotary_count = job->whole->rotary_count;
    } else if (op->kind == TN_OP_ATTENTION) {
        tn_attention *attention = &op->attention;
        attention->kv_offset =
            attention->source == TN_KV_SHARED
                ? part->ops[job->places[tn_kv_writer(job->whole, index)]].attention.kv_offset
                : claim(part, tn_attention_store(attention), tn_kv_width(attention));
        part->window = TN_MAX(part->window, attention->window);
        part->rotary_count = job->whole->rotary_count;
    }
}

static bool make_part(const cutting *job, tn_side side) {
    const tn_program *whole = job->whole;
    tn_arena *arena = &job->cut->arena;
    tn_program *part = &job->cut->parts[side];
    *part = *whole;
    part->whole = whole;
    part->arena = (tn_arena){0};
    part->op_count = part->weight_count = part->rotary_count = part->window = 0;
    memset(part->store_widths, 0, sizeof part->store_widths);
    part->ops = tn_arena_alloc(arena, whole->op_count, sizeof *part->ops);
    part->weights = tn_arena_alloc(arena, whole->weight_count, sizeof *part->weights);
    part->buffers = tn_arena_alloc(arena, whole->buffer_count, sizeof *part->buffers);
    part->segments = tn_arena_alloc(arena, whole->op_count, sizeof *part->segments);
    if (!part->ops || !part->weights || !part->buffers || !part->segments) {
        return false;
    }
    for (int32_t i = 0; i < whole->buffer_count; i++) {
        part->buffers[i] = whole->buffers[i];
        part->buffers[i].width = 0;
    }
    for (int32_t i = 0; i < whole->weight_count; i++) {
        job->numbers[i] = TN_NONE;
    }
    for (int32_t index = 0; index < whole->op_count; index++) {
        if (job->sides[index] == side) {
            add_op(part, job, index);
        }
    }
    return true;
}

/* Of a value that several ops make, only the first of them is said to. */
static bool output_crosses(const cutting *job, int32_t maker) {
    const tn_op *ops = job->whole->ops;
    const int32_t value = ops[maker].output;
    if (value == TN_NONE || (maker > 0 && ops[maker - 1].output == value)) {
        return false;
    }
    for (int32_t index = maker + 1; index < job->whole->op_count; index++) {
        const tn_op *op = &ops[index];
        if (job->sides[index] != job->sides[maker] &&
            (op->input == value || tn_op_second_input(op) == value ||
             tn_op_residual(op) == value)) {
            return true;
        }
    }
    return false;
}

/* A value crosses once, as soon as the segment that makes it ends. */
static void find_segments(const cutting *job, int32_t *crossing) {
    tn_segment *last = NULL;
    for (int32_t index = 0; index < job->whole->op_count; index++) {
        if (!last || job->sides[index] != job->sides[index - 1]) {
            tn_program *part = &job->cut->parts[job->sides[index]];
            const tn_value_list takes = last ? last->gives : (tn_value_list){0};
            last = &part->segments[part->segment_count++];
            *last = (tn_segment){job->places[index], .takes = takes, .gives.values = crossing};
        }
        last->op_count++;
        if (output_crosses(job, index)) {
            *crossing++ = job->whole->ops[index].output;
            last->gives.count++;
        }
    }
}

bool tn_cut_program(tn_cut *out, const tn_program *whole, const tn_side *sides) {
    *out = (tn_cut){.first = sides[0]};
    const cutting job = {
        out, whole, sides, .places = tn_arena_alloc(&out->arena, whole->op_count, sizeof(int32_t)),
        .numbers = tn_arena_alloc(&out->arena, whole->weight_count, sizeof(int32_t))};
    int32_t *crossing = tn_arena_alloc(&out->arena, whole->value_count, sizeof *crossing);
    if (!job.places || !job.numbers || !crossing || !make_part(&job, TN_SIDE_CARD) ||
        !make_part(&job, TN_SIDE_HOST)) {
        tn_arena_free(&out->arena);
        return false;
    }
    find_segments(&job, crossing);
    return true;
}
