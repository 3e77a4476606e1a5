/* Cuts a product of unlike parts into several, so that each stays in its own format. */
#include "program/mixed.h"

static const int32_t *order_of(const tn_weight_part *part) {
    return part->source ? part->source->order : NULL;
}

int32_t tn_build_orders(tn_builder *builder, int32_t index, int32_t matrices) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    const tn_weight weight = builder->program.weights[index];
    bool any = false;
    for (int32_t i = 0; i < weight.part_count; i++) {
        any = any || order_of(&weight.parts[i]);
    }
    if (!any || !tn_is_quantised(weight.format)) {
        return TN_NONE;
    }
    const int32_t count = matrices * weight.columns;
    float *orders = tn_arena_alloc(&builder->program.arena, count, sizeof *orders);
    if (!orders) {
        (void)TN_FAIL_MEMORY(&builder->failure);
        return TN_NONE;
    }
    const int32_t height = weight.rows / matrices;
    const tn_weight_part *part = weight.parts;
    for (int32_t matrix = 0; matrix < matrices; matrix++) {
        while (part->first_row + part->rows <= matrix * height) {
            part++;
        }
        const int32_t *order = order_of(part);
        for (int32_t i = 0; i < weight.columns; i++) {
            orders[matrix * weight.columns + i] = (float)(order ? order[i] : i);
        }
    }
    const tn_weight_part whole = {orders, TN_F32, .rows = count, .is_copy = true};
    return tn_build_weight(builder, (tn_weight){count, 1, TN_F32, TN_USE_VECTOR | TN_USE_ORDER,
                                                .part_count = 1, .parts = &whole});
}

/* Whether parts `first` to `end` can be one weight with no quantised part widened. */
static bool are_alike(const tn_weight *weight, int32_t first, int32_t end) {
    const tn_weight_part *parts = weight->parts;
    const tn_format format = tn_wanted_format(&parts[first]);
    for (int32_t i = first + 1; i < end; i++) {
        const tn_format other = tn_wanted_format(&parts[i]);
        if ((other != format && (tn_is_quantised(format) || tn_is_quantised(other))) ||
            !tn_have_same_order(&parts[first], &parts[i], weight->columns)) {
            return false;
        }
    }
    return true;
}

static bool can_start_op(const tn_weight *weight, int32_t part, bool gated) {
    const int32_t row = weight->parts[part].first_row;
    return gated ? 2 * row == weight->rows : row % TN_COLUMN_UNIT == 0;
}

/* Gives the part where each segment starts, and where the last ends. Unlike parts that no cut can
 * come between make a segment by themselves, so that nothing else is widened with them. */
static int32_t find_cuts(int32_t cuts[TN_MAX_SEGMENTS + 1], const tn_weight *weight, bool gated) {
    int32_t count = 0;
    for (int32_t first = 0, end = 0; first < weight->part_count; first = end) {
        do {
            end++;
        } while (end < weight->part_count && !can_start_op(weight, end, gated));
        if (count == 0 || (count < TN_MAX_SEGMENTS && !are_alike(weight, cuts[count - 1], end))) {
            cuts[count++] = first;
        }
    }
    cuts[count] = weight->part_count;
    return count;
}

/* Adds some of a weight's parts as a weight of their own; the first ones take its place. */
static int32_t take_parts(tn_builder *builder, int32_t index, tn_weight whole, int32_t first,
                          int32_t end) {
    whole.parts += first;
    whole.part_count = end - first;
    whole.format = tn_common_format(whole.parts, whole.part_count);
    whole.rows = 0;
    for (int32_t i = 0; i < whole.part_count; i++) {
        whole.rows += whole.parts[i].rows;
    }
    if (first > 0) {
        return tn_build_weight(builder, whole);
    }
    builder->program.weights[index] = whole;
    return index;
}

/* Parts in different orders are widened, which puts their columns back. */
static int32_t settle_order(tn_builder *builder, int32_t index) {
    if (tn_builder_failed(builder)) {
        return TN_NONE;
    }
    tn_weight *weight = &builder->program.weights[index];
    for (int32_t i = 1; i < weight->part_count; i++) {
        if (!tn_have_same_order(weight->parts, &weight->parts[i], weight->columns)) {
            weight->format = TN_F32;
        }
    }
    return tn_build_orders(builder, index, 1);
}

int32_t tn_cut_linear(tn_linear out[TN_MAX_SEGMENTS], tn_builder *builder, tn_linear linear) {
    const tn_weight weight = builder->program.weights[linear.weight];
    const tn_weight bias = linear.bias != TN_NONE ? builder->program.weights[linear.bias] : weight;
    int32_t cuts[TN_MAX_SEGMENTS + 1];
    const int32_t count = find_cuts(cuts, &weight, linear.gated);
    if (count < 2 || weight.uses || bias.part_count != weight.part_count ||
        linear.residual != TN_NONE) {
        *out = linear;
        out->order = settle_order(builder, linear.weight);
        return 1;
    }
    for (int32_t i = 0; i < count; i++) {
        out[i] = linear;
        out[i].first_column = weight.parts[cuts[i]].first_row;
        out[i].weight = take_parts(builder, linear.weight, weight, cuts[i], cuts[i + 1]);
        if (linear.bias != TN_NONE) {
            out[i].bias = take_parts(builder, linear.bias, bias, cuts[i], cuts[i + 1]);
        }
        out[i].order = settle_order(builder, out[i].weight);
    }
    return count;
}
