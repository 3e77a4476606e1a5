/* Cuts a product of unlike parts into several, so that each stays in its own format. */
#include "program/mixed.h"

static bool are_alike(const tn_weight_part *a, const tn_weight_part *b, int32_t columns) {
    const tn_format first = tn_wanted_format(a);
    const tn_format second = tn_wanted_format(b);
    return (first == second || (!tn_is_quantised(first) && !tn_is_quantised(second))) &&
           tn_have_same_order(a, b, columns);
}

static const int32_t *order_of(const tn_weight_part *part) {
    return part->source ? part->source->order : NULL;
}

int32_t tn_build_orders(tn_builder *builder, int32_t index, int32_t matrices) {
    const tn_weight weight = builder->program.weights[index];
    const tn_weight_part *end = weight.parts + weight.part_count;
    bool any = false;
    for (const tn_weight_part *part = weight.parts; part < end; part++) {
        any = any || order_of(part);
    }
    if (!any || !tn_is_quantised(weight.format) || tn_builder_failed(builder)) {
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

/* Adds some of a weight's parts as a weight of their own; the first ones take its place. */
static int32_t take_parts(tn_builder *builder, int32_t index, tn_weight whole, int32_t first,
                          int32_t end) {
    whole.parts += first;
    whole.part_count = end - first;
    whole.rows = 0;
    for (int32_t i = 0; i < whole.part_count; i++) {
        whole.rows += whole.parts[i].rows;
    }
    whole.format = tn_common_format(whole.parts, whole.part_count);
    if (first > 0) {
        return tn_build_weight(builder, whole);
    }
    builder->program.weights[index] = whole;
    return index;
}

/* Gives where each run of like parts starts, and where the last ends; 0 if they cannot be ops. */
static int32_t find_cuts(int32_t cuts[TN_MAX_SEGMENTS + 1], const tn_weight *weight, bool gated) {
    int32_t count = 0;
    for (int32_t i = 0; i < weight->part_count; i++) {
        const tn_weight_part *part = &weight->parts[i];
        if (i > 0 && are_alike(part - 1, part, weight->columns)) {
            continue;
        }
        const bool fits = gated ? i == 0 || 2 * part->first_row == weight->rows
                                : part->first_row % TN_COLUMN_UNIT == 0;
        if (!fits || count == TN_MAX_SEGMENTS) {
            return 0;
        }
        cuts[count++] = i;
    }
    cuts[count] = weight->part_count;
    return count;
}

static bool differ_in_order(const tn_weight *weight) {
    bool differ = false;
    for (int32_t i = 1; i < weight->part_count; i++) {
        differ = differ || !tn_have_same_order(weight->parts, &weight->parts[i], weight->columns);
    }
    return differ;
}

int32_t tn_cut_linear(tn_linear out[TN_MAX_SEGMENTS], tn_builder *builder, tn_linear linear) {
    const tn_weight weight = builder->program.weights[linear.weight];
    const tn_weight bias = linear.bias != TN_NONE ? builder->program.weights[linear.bias] : weight;
    int32_t cuts[TN_MAX_SEGMENTS + 1];
    const int32_t count = find_cuts(cuts, &weight, linear.gated);
    out[0] = linear;
    if (count < 2 || weight.uses || bias.part_count != weight.part_count ||
        linear.residual != TN_NONE) {
        if (differ_in_order(&weight)) {
            builder->program.weights[linear.weight].format = TN_F32;
        }
        out->order = tn_build_orders(builder, linear.weight, 1);
        return 1;
    }
    for (int32_t i = 0; i < count && !tn_builder_failed(builder); i++) {
        out[i] = linear;
        out[i].first_column = weight.parts[cuts[i]].first_row;
        out[i].weight = take_parts(builder, linear.weight, weight, cuts[i], cuts[i + 1]);
        if (linear.bias != TN_NONE) {
            out[i].bias = take_parts(builder, linear.bias, bias, cuts[i], cuts[i + 1]);
        }
        out[i].order =
            tn_builder_failed(builder) ? TN_NONE : tn_build_orders(builder, out[i].weight, 1);
    }
    return tn_builder_failed(builder) ? 0 : count;
}
