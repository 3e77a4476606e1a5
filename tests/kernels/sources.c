/* Sources whose rows are those of a seeded weight. */
#include "kernels/sources.h"

#include "kernels/seeded.h"
#include "support/unit.h"

typedef struct seeded_source {
    tn_source source;
    tn_weight weight;
} seeded_source;

static void read_codes(tn_coded out, const tn_source *source, size_t first_row, size_t rows) {
    tn_weight_read_codes(out, &((const seeded_source *)source)->weight, (int32_t)first_row,
                         (int32_t)rows, NULL);
}

static void read_floats(void *out, const tn_source *source, size_t first_row, size_t rows) {
    const tn_weight *weight = &((const seeded_source *)source)->weight;
    tn_weight_read(out, weight->format, weight, (int32_t)first_row, (int32_t)rows, NULL);
}

static const int32_t *shuffle(tn_arena *arena, int32_t seed, int32_t columns) {
    int32_t *order = tn_arena_alloc(arena, columns, sizeof *order);
    require(order);
    for (int32_t i = 0; i < columns; i++) {
        const int32_t other = (int32_t)(tn_random(seed, i) % (i + 1));
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

int32_t matrix_of_parts(tn_builder *builder, const part_case *parts, int32_t columns) {
    tn_arena *arena = &builder->program.arena;
    tn_weight whole = {.columns = columns, .format = columns > 1 ? parts->format : TN_BF16};
    while (parts[whole.part_count].rows > 0) {
        whole.rows += parts[whole.part_count++].rows;
    }
    tn_weight_part *made = tn_arena_alloc(arena, whole.part_count, sizeof *made);
    seeded_source *sources = tn_arena_alloc(arena, whole.part_count, sizeof *sources);
    require(made && sources);
    for (int32_t i = 0; i < whole.part_count; i++) {
        const tn_format format = columns > 1 ? parts[i].format : TN_BF16;
        const tn_seeded seeded = {tn_random(builder->program.weight_count, i), 0,
                                  product_reach(columns)};
        sources[i] = (seeded_source){
            {read_codes, read_floats,
             .order =
                 columns > 1 && parts[i].order ? shuffle(arena, parts[i].order, columns) : NULL},
            {parts[i].rows, columns, format, .seeded = seeded},
        };
        made[i] =
            (tn_weight_part){.format = format, .rows = parts[i].rows, .source = &sources[i].source};
        whole.format = format == whole.format ? format : TN_F32;
    }
    whole.parts = made;
    return tn_build_weight(builder, whole);
}

int32_t bias_of_parts(tn_builder *builder, const part_case *parts) {
    return matrix_of_parts(builder, parts, 1);
}
