/* Decodes a checkpoint's quantised tensors, or those that QUANTIZE (a tine_quantize) rounds.
 *
 * usage: dump_weights MODEL OUTPUT [QUANTIZE]
 *
 * Prints each one's name, format, count and bytes, and appends its float32 numbers to OUTPUT. */
#include <stdio.h>
#include <stdlib.h>

#include "models/family.h"

enum {
    ROWS_AT_ONCE = 70, /* so that reads start and end at all places in a container's words */
};

static tn_format held_format(const tn_program *program, const tn_tensor *tensor) {
    for (int32_t i = 0; !tensor->source && i < program->weight_count; i++) {
        const tn_weight *weight = &program->weights[i];
        for (int32_t part = 0; part < weight->part_count; part++) {
            if (weight->parts[part].data == tensor->bytes.data) {
                return weight->format;
            }
        }
    }
    return tensor->format;
}

static tine_status dump(FILE *out, const tn_tensor *tensor, tn_format format, tn_arena *arena,
                        tine_error *error) {
    const int32_t columns = (int32_t)tensor->shape[tensor->rank - 1];
    const int32_t rows = (int32_t)(tensor->shape[0] * (tensor->rank == 3 ? tensor->shape[1] : 1));
    const int32_t groups = tn_groups_in(format, columns);
    const tn_weight_part part = {tensor->bytes.data, tensor->format, rows,
                                 .source = tensor->source};
    const tn_weight weight = {rows, columns, format, .part_count = 1, .parts = &part};
    const int32_t *order = tensor->source ? tensor->source->order : NULL;
    const tn_coded coded = {tn_arena_alloc(arena, ROWS_AT_ONCE, columns),
                            tn_arena_alloc(arena, ROWS_AT_ONCE, groups * sizeof(tn_factors))};
    float *decoded = tn_arena_alloc(arena, columns, sizeof *decoded);
    float *placed = tn_arena_alloc(arena, columns, sizeof *placed);
    void *room = tn_arena_alloc(arena, 1, tn_weight_room(columns));
    if (!coded.codes || !coded.factors || !decoded || !placed || !room) {
        return TN_FAIL_MEMORY(error);
    }
    for (int32_t first = 0; first < rows; first += ROWS_AT_ONCE) {
        const int32_t count = TN_MIN(rows - first, ROWS_AT_ONCE);
        tn_weight_read_codes(coded, &weight, first, count, room);
        tn_weight_release(&weight, first, count);
        for (size_t row = 0; row < (size_t)count; row++) {
            const tn_coded own = {coded.codes + row * columns, coded.factors + row * groups};
            tn_decode_row(decoded, format, own, columns);
            for (int32_t i = 0; i < columns; i++) {
                placed[order ? order[i] : i] = decoded[i];
            }
            fwrite(placed, sizeof *placed, columns, out);
        }
    }
    printf("%s %s %zu %zu\n", tensor->name, tn_format_name(format).text, (size_t)rows * columns,
           tn_weight_bytes(&weight));
    return TINE_OK;
}

static tine_status dump_all(const char *path, tn_checkpoint *checkpoint, const tn_program *program,
                            tine_error *error) {
    FILE *out = fopen(path, "wb");
    if (!out) {
        return tn_fail_with_errno(path, error);
    }
    tine_status status = TINE_OK;
    for (size_t i = 0; status == TINE_OK && i < checkpoint->tensors.count; i++) {
        const tn_tensor *tensor = &checkpoint->tensors.items[i];
        const tn_format format = held_format(program, tensor);
        if (tn_is_quantised(format)) {
            tn_arena arena = {0};
            status = dump(out, tensor, format, &arena, error);
            tn_arena_free(&arena);
        }
    }
    fclose(out);
    return status;
}

int main(int argc, char **argv) {
    tn_checkpoint checkpoint = {0};
    tn_architecture architecture = {0};
    tine_error error = {TINE_INVALID_ARGUMENT, "usage: MODEL OUTPUT [QUANTIZE]"};
    tine_status status =
        argc == 3 || argc == 4 ? tn_checkpoint_open(&checkpoint, argv[1], &error) : error.status;
    if (status == TINE_OK) {
        const long quantize = argc == 4 ? strtol(argv[3], NULL, 10) : 0;
        const tn_build_options options = {.quantize = (tine_quantize)quantize};
        status = tn_architecture_build(&architecture, &checkpoint, options, &error);
    }
    if (status == TINE_OK) {
        status = dump_all(argv[2], &checkpoint, &architecture.program, &error);
    }
    if (status != TINE_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    tn_program_free(&architecture.program);
    tn_checkpoint_close(&checkpoint);
    return (int)status;
}
