/* Moves ops to the host, first those that free the most memory for the time that they cost: a token
 * reads one row of a table and a few of a layer's experts, but all of any other weight. */
#include "runtime/offload.h"

#include <stdio.h>

static bool is_lookup(const tn_program *program, const tn_op *op) {
    return op->kind == TN_OP_EMBED && program->weights[op->embed.table].uses == TN_USE_TABLE;
}

static bool is_routed(const tn_op *op) {
    return op->kind == TN_OP_EXPERTS && op->experts.routed > 0;
}

/* A layer starts with the op that feeds its attention or delta op, and the head follows the last
 * layer. TN_NONE past that. */
static int32_t start_of_layer(const tn_program *program, int32_t layer) {
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const bool counts =
            op->kind == TN_OP_ATTENTION || op->kind == TN_OP_DELTA || op->kind == TN_OP_SAMPLE;
        if (counts && layer-- == 0) {
            int32_t feeder = 0;
            while (program->ops[feeder].output != op->input) {
                feeder++;
            }
            return feeder;
        }
    }
    return TN_NONE;
}

bool tn_offload_at(tn_offload *out, tn_side *sides, const tn_program *program, int32_t rung) {
    *out = (tn_offload){0};
    int32_t routed = 0;
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        out->tables = out->tables || is_lookup(program, op);
        routed += is_routed(op);
    }
    int32_t experts_left = TN_MIN(rung - out->tables, routed);
    out->layers = rung - out->tables - experts_left;
    const int32_t end = out->layers > 0 ? start_of_layer(program, out->layers) : 0;
    if (end == TN_NONE) {
        return false;
    }
    for (int32_t index = 0; index < program->op_count; index++) {
        const tn_op *op = &program->ops[index];
        bool leaves = index < end;
        if (op->kind == TN_OP_EMBED) { /* a tied table stays with the head */
            leaves = is_lookup(program, op);
        } else if (is_routed(op)) {
            leaves = experts_left-- > 0;
            out->expert_layers += leaves && index >= end;
        } else if (op->kind == TN_OP_ATTENTION) { /* it runs where its KV is */
            leaves = tn_kv_writer(program, index) < end;
        }
        sides[index] = leaves ? TN_SIDE_HOST : TN_SIDE_CARD;
    }
    return true;
}

void tn_offload_describe(char *out, size_t capacity, const tn_offload *offload) {
    char items[3][48] = {""};
    int count = 0;
    if (offload->tables) {
        snprintf(items[count++], sizeof *items, "the embeddings");
    }
    if (offload->layers > 0) {
        snprintf(items[count++], sizeof *items, "%d layer%s", offload->layers,
                 offload->layers > 1 ? "s" : "");
    }
    if (offload->expert_layers > 0) {
        snprintf(items[count++], sizeof *items, "the experts of %d %slayer%s",
                 offload->expert_layers, offload->layers > 0 ? "more " : "",
                 offload->expert_layers > 1 ? "s" : "");
    }
    static const char *const joints[][2] = {{"", ""}, {"", ""}, {" and ", ""}, {", ", " and "}};
    snprintf(out, capacity, "%s%s%s%s%s", items[0], joints[count][0], items[1], joints[count][1],
             items[2]);
}
