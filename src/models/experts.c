/* Gathers experts' tensors into the two weights of an experts op, without copying them. */
#include "models/experts.h"

#include <stdlib.h>

tn_experts tn_read_routing(const tn_fields *config, const char *top_k_key, int32_t usual_top_k,
                           int32_t routed, int32_t shared) {
    const int32_t most = TN_MIN(routed, TN_MAX_ROUTES - shared);
    const int32_t top_k =
        tn_field_integer(config, top_k_key, usual_top_k ? usual_top_k : TN_REQUIRED, 1, most);
    if (top_k > most) {
        tn_field_fail(config, TINE_BAD_FILE, top_k_key, "defaults to %d, but there are %d experts",
                      top_k, routed);
    }
    return (tn_experts){
        .routed = routed,
        .top_k = top_k,
        .shared = shared,
        .renormalises = true,
        .scales = TN_NONE,
        .up_bias = TN_NONE,
        .down_bias = TN_NONE,
        .residual = TN_NONE,
    };
}

/* One weight of an op: for each expert, `halves` matrices of [rows, columns]. */
typedef struct stack {
    const char *stacked_name;
    const char *names[2];     /* of the halves, in an expert's own module */
    const char *old_names[2]; /* Mixtral's */
    int32_t halves;
    int32_t rows;
    int32_t columns;
    tn_weight_part *parts; /* room for each half of each expert */
    int32_t part_count;
} stack;

static stack up_stack(const tn_loader *loader, int32_t inner) {
    return (stack){"gate_up_proj", {"gate_proj", "up_proj"},      {"w1", "w3"}, .halves = 2,
                   .rows = inner,  .columns = loader->hidden_size};
}

static stack down_stack(const tn_loader *loader, int32_t inner) {
    return (stack){"down_proj",     {"down_proj"}, {"w2"}, .halves = 1, .rows = loader->hidden_size,
                   .columns = inner};
}

static bool open_stack(stack *out, tn_loader *loader, int32_t experts) {
    if (!tn_builder_failed(&loader->builder)) {
        out->parts = calloc((size_t)experts * out->halves, sizeof *out->parts);
        if (!out->parts) {
            (void)TN_FAIL_MEMORY(&loader->builder.failure);
        }
    }
    return out->parts != NULL;
}

static int32_t close_stack(stack *from, tn_loader *loader, int32_t experts, tn_weight weight) {
    weight.rows = experts * from->halves * from->rows;
    weight.columns = from->columns;
    weight.parts = from->parts;
    weight.part_count = from->part_count;
    const int32_t index = tn_add_weight(loader, weight);
    free(from->parts);
    return index;
}

static void push_whole(stack *to, const tn_tensor *tensor, int32_t rows) {
    if (tensor) {
        to->parts[to->part_count++] = (tn_weight_part){tensor->bytes.data, tensor->format,
                                                       .rows = rows, .source = tensor->source};
    }
}

static void push_module(stack *to, tn_loader *loader, const char *module, bool old_names) {
    for (int32_t half = 0; half < to->halves; half++) {
        const tn_name name =
            tn_name_of("%s.%s.weight", module, (old_names ? to->old_names : to->names)[half]);
        push_whole(to, tn_claim_floats(loader, name.text, (tn_sizes){{to->rows, to->columns}}),
                   to->rows);
    }
}

static void push_routed(stack *to, tn_loader *loader, const char *module, int32_t experts) {
    if (tn_loader_find(loader, tn_name_of("%s.gate_up_proj", module).text)) {
        const tn_name name = tn_name_of("%s.%s", module, to->stacked_name);
        const int32_t rows = to->halves * to->rows;
        push_whole(to, tn_claim_floats(loader, name.text, (tn_sizes){{experts, rows, to->columns}}),
                   experts * rows);
        return;
    }
    const bool old_names = tn_loader_find(loader, tn_name_of("%s.0.w1.weight", module).text);
    for (int32_t expert = 0; expert < experts && !loader->seeded; expert++) {
        push_module(to, loader, tn_name_of("%s.%d", module, expert).text, old_names);
    }
}

static int32_t bind_stack(tn_loader *loader, stack wanted, const tn_experts *op,
                          tn_expert_modules modules) {
    const int32_t experts = op->routed + op->shared;
    if (!open_stack(&wanted, loader, experts)) {
        return TN_NONE;
    }
    if (op->routed) {
        push_routed(&wanted, loader, modules.routed, op->routed);
    }
    if (op->shared) {
        push_module(&wanted, loader, modules.shared, false);
    }
    return close_stack(&wanted, loader, experts,
                       (tn_weight){.seeded = tn_seeded_matrix(wanted.columns)});
}

bool tn_experts_match(const tn_loader *loader, tn_expert_modules modules) {
    const tn_tensor *shared =
        tn_loader_find(loader, tn_name_of("%s.down_proj.weight", modules.shared).text);
    const tn_tensor *stacked =
        tn_loader_find(loader, tn_name_of("%s.down_proj", modules.routed).text);
    const tn_tensor *routed =
        stacked ? stacked
                : tn_loader_find(loader, tn_name_of("%s.0.down_proj.weight", modules.routed).text);
    return !shared || !routed || shared->format == routed->format;
}

void tn_bind_experts(tn_experts *op, tn_loader *loader, tn_expert_modules modules) {
    op->up = bind_stack(loader, up_stack(loader, modules.inner), op, modules);
    op->down = bind_stack(loader, down_stack(loader, modules.inner), op, modules);
}

typedef enum interleaved_form {
    BIASES,
    TRANSPOSED,
    PACKED
} interleaved_form;

/* A part that starts at the first expert; its `data` is NULL if there is nothing to bind. */
static tn_weight_part claim_interleaved(tn_loader *loader, const stack *wanted, const char *name,
                                        int32_t experts, interleaved_form form) {
    const int32_t rows = wanted->halves * wanted->rows;
    if (form == PACKED) {
        const int32_t blocks = wanted->columns / TN_CODE_BLOCK;
        const tn_tensor *codes =
            tn_claim_bytes(loader, tn_name_of("%s_blocks", name).text,
                           (tn_sizes){{experts, rows, blocks, TN_CODE_BLOCK / 2}});
        const tn_tensor *scales = tn_claim_bytes(loader, tn_name_of("%s_scales", name).text,
                                                 (tn_sizes){{experts, rows, blocks}});
        return (tn_weight_part){codes && scales ? codes->bytes.data : NULL, .format = TN_MXFP4};
    }
    const tn_tensor *tensor =
        form == BIASES
            ? tn_claim_floats(loader, tn_name_of("%s_bias", name).text, (tn_sizes){{experts, rows}})
            : tn_claim_floats(loader, name, (tn_sizes){{experts, wanted->columns, rows}});
    return tensor ? (tn_weight_part){tensor->bytes.data, tensor->format,
                                     .transposed_rows = form == TRANSPOSED ? rows : 0}
                  : (tn_weight_part){0};
}

static int32_t bind_interleaved(tn_loader *loader, stack wanted, const char *module,
                                int32_t experts, interleaved_form form) {
    wanted.columns = form == BIASES ? 1 : wanted.columns;
    if (!open_stack(&wanted, loader, experts)) {
        return TN_NONE;
    }
    const tn_name name = tn_name_of("%s.%s", module, wanted.stacked_name);
    const tn_weight_part first = claim_interleaved(loader, &wanted, name.text, experts, form);
    for (int32_t index = 0; first.data && index < experts * wanted.halves; index++) {
        const int32_t rows_before = index / wanted.halves * wanted.halves * wanted.rows;
        tn_weight_part part = first;
        part.rows = wanted.rows;
        part.first_stored = index % wanted.halves;
        part.run = wanted.halves > 1 ? 1 : 0;
        part.stride = wanted.halves;
        if (form == TRANSPOSED) {
            part.data = (const char *)first.data +
                        tn_format_bytes(first.format, (size_t)rows_before * wanted.columns);
        } else {
            part.first_stored += rows_before;
        }
        wanted.parts[wanted.part_count++] = part;
    }
    const tn_weight weight = {
        .format = form == PACKED ? TN_MXFP4 : loader->format,
        .seeded = form == BIASES ? TN_SEEDED_BIAS : tn_seeded_matrix(wanted.columns),
    };
    return close_stack(&wanted, loader, experts, weight);
}

void tn_bind_interleaved_experts(tn_experts *op, tn_loader *loader, tn_expert_modules modules) {
    const stack up = up_stack(loader, modules.inner);
    const stack down = down_stack(loader, modules.inner);
    /* A quantised checkpoint may leave some layers as they were. */
    const bool packed =
        loader->mxfp4 && !tn_loader_find(loader, tn_name_of("%s.down_proj", modules.routed).text);
    const interleaved_form form = packed ? PACKED : TRANSPOSED;
    op->up = bind_interleaved(loader, up, modules.routed, op->routed, form);
    op->down = bind_interleaved(loader, down, modules.routed, op->routed, form);
    op->up_bias = bind_interleaved(loader, up, modules.routed, op->routed, BIASES);
    op->down_bias = bind_interleaved(loader, down, modules.routed, op->routed, BIASES);
}
