/* Adds up a program's weights. */
#include "runtime/census.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool has_parameters(const tn_weight *weight) {
    return !tn_weight_is_constant(weight) && !(weight->uses & TN_USE_ORDER);
}

int64_t tn_count_parameters(const tn_program *program) {
    int64_t count = 0;
    for (int32_t i = 0; i < program->weight_count; i++) {
        const tn_weight *weight = &program->weights[i];
        count += has_parameters(weight) ? (int64_t)weight->rows * weight->columns : 0;
    }
    return count;
}

int64_t tn_count_weight_bytes(const tn_program *program) {
    int64_t bytes = 0;
    for (int32_t i = 0; i < program->weight_count; i++) {
        bytes += (int64_t)tn_weight_bytes(&program->weights[i]);
    }
    return bytes;
}

typedef struct format_share {
    tn_format format;
    int64_t bytes;
} format_share;

static int by_bytes(const void *a, const void *b) {
    const int64_t difference = ((const format_share *)b)->bytes - ((const format_share *)a)->bytes;
    return (difference > 0) - (difference < 0);
}

/* The formats with the most bytes come first, and those that do not fit are left out. */
void tn_describe_formats(tine_model_info *info, const tn_program *program) {
    format_share shares[32] = {0};
    size_t count = 0;
    for (int32_t i = 0; i < program->weight_count; i++) {
        const tn_weight *weight = &program->weights[i];
        if (!has_parameters(weight)) {
            continue;
        }
        size_t place = 0;
        while (place < count && shares[place].format != tn_weight_stored_format(weight)) {
            place++;
        }
        if (place < TN_COUNT(shares)) {
            shares[place].format = tn_weight_stored_format(weight);
            shares[place].bytes += (int64_t)tn_weight_bytes(weight);
            count += place == count;
        }
    }
    qsort(shares, count, sizeof *shares, by_bytes);
    for (size_t i = 0; i < count; i++) {
        const tn_format_text name = tn_format_name(shares[i].format);
        const size_t used = strlen(info->formats);
        if (used + strlen(name.text) + 2 < sizeof info->formats) {
            snprintf(info->formats + used, sizeof info->formats - used, "%s%s", used ? ", " : "",
                     name.text);
        }
    }
}

int64_t tn_count_active(const tn_program *program) {
    int64_t parameters = tn_count_parameters(program);
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind == TN_OP_EXPERTS) {
            const tn_weight *up = &program->weights[op->experts.up];
            const tn_weight *down = &program->weights[op->experts.down];
            const int64_t all =
                (int64_t)up->rows * up->columns + (int64_t)down->rows * down->columns;
            parameters -= all / up->matrices * (op->experts.routed - op->experts.top_k);
        }
    }
    return parameters;
}
