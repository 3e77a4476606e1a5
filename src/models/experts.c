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
    const char *joined_name;  /* of a tensor with all of it */
    const char *names[2];     /* of the halves */
    const char *old_names[2]; /* Mixtral's */
    int32_t halves;
    int32_t rows;
    int32_t columns;  /* 0: it is their biases */
    bool interleaved; /* the joined tensor is gpt-oss's */
    bool may_be_transposed;
} stack;

static stack up_stack(const tn_loader *loader, int32_t inner) {
    return (stack){"gate_up_proj", {"gate_proj", "up_proj"},      {"w1", "w3"}, .halves = 2,
                   .rows = inner,  .columns = loader->hidden_size};
}

static stack down_stack(const tn_loader *loader, int32_t inner) {
    return (stack){"down_proj",     {"down_proj"}, {"w2"}, .halves = 1, .rows = loader->hidden_size,
                   .columns = inner};
}

static tn_role role_of(const stack *wanted) {
    return wanted->columns ? TN_ROLE_EXPERT : TN_ROLE_VECTOR;
}

/* One half of one expert, and the tensor that has it. */
typedef struct matrix {
    tn_weight_part part;
    tn_name name;
} matrix;

static matrix claim_in_module(tn_loader *loader, const stack *wanted, const char *module,
                              int32_t half) {
    const bool old = tn_loader_find(loader, tn_name_of("%s.w1.weight", module).text);
    matrix out = {.name = tn_name_of("%s.%s.%s", module,
                                     (old ? wanted->old_names : wanted->names)[half],
                                     wanted->columns ? "weight" : "bias")};
    out.part = tn_claim(loader, out.name.text, (tn_sizes){{wanted->rows, wanted->columns}},
                        role_of(wanted));
    return out;
}

static matrix claim_in_joined(tn_loader *loader, const stack *wanted, tn_name name, int32_t experts,
                              int32_t expert, int32_t half) {
    const int32_t height = wanted->halves * wanted->rows;
    const bool alternate = wanted->interleaved && wanted->halves > 1;
    const tn_sizes sizes = {{experts, height, wanted->columns}};
    const tn_tensor *stored = wanted->may_be_transposed ? tn_loader_find(loader, name.text) : NULL;
    const bool transposed = wanted->interleaved || (stored && stored->shape[1] != height);
    tn_weight_part part = transposed && wanted->columns
                              ? tn_claim_transposed(loader, name.text, sizes, TN_ROLE_EXPERT)
                              : tn_claim(loader, name.text, sizes, role_of(wanted));
    part.first_stored = alternate ? half : half * wanted->rows;
    part.run = alternate;
    part.stride = wanted->halves;
    if (part.transposed_rows) {
        part.data = (const char *)part.data +
                    tn_format_bytes(part.format, (size_t)expert * height * wanted->columns);
    } else {
        part.first_stored += expert * height;
    }
    return (matrix){part, name};
}

static matrix claim_routed(tn_loader *loader, const stack *wanted, const char *module,
                           int32_t experts, int32_t expert, int32_t half) {
    const tn_name stacked =
        tn_name_of("%s.%s.%s", module, wanted->names[half], wanted->columns ? "weight" : "bias");
    if (tn_loader_find(loader, stacked.text)) {
        const tn_sizes sizes = {{experts, wanted->rows, wanted->columns}};
        matrix out = {tn_claim(loader, stacked.text, sizes, role_of(wanted)), stacked};
        out.part.first_stored = expert * wanted->rows;
        return out;
    }
    const tn_name joined =
        tn_name_of("%s.%s%s", module, wanted->joined_name, wanted->columns ? "" : "_bias");
    if (wanted->interleaved || tn_loader_find(loader, tn_name_of("%s.gate_up_proj", module).text)) {
        return claim_in_joined(loader, wanted, joined, experts, expert, half);
    }
    return claim_in_module(loader, wanted, tn_name_of("%s.%d", module, expert).text, half);
}

/* Experts are most of a model, so those that are quantised are never widened to match. */
static void check_alike(tn_loader *loader, const matrix *first, const matrix *other) {
    const tn_format a = first->part.format;
    const tn_format b = other->part.format;
    if (a != b && (tn_is_quantised(a) || tn_is_quantised(b)) &&
        !tn_builder_failed(&loader->builder)) {
        tn_error_set(&loader->builder.failure, TINE_UNSUPPORTED,
                     "tensor %s%s is %s, but %s is %s; a layer's experts must share one format "
                     "for gate and up, and one for down",
                     loader->scope, other->name.text, tn_format_name(b).text, first->name.text,
                     tn_format_name(a).text);
    }
}

static void check_order(tn_loader *loader, const tn_weight_part *gate, const matrix *up,
                        int32_t columns) {
    if (!tn_builder_failed(&loader->builder) && !tn_have_same_order(gate, &up->part, columns)) {
        tn_error_set(&loader->builder.failure, TINE_UNSUPPORTED,
                     "tensor %s%s has another act-order than its expert's gate", loader->scope,
                     up->name.text);
    }
}

static int32_t bind_stack(tn_loader *loader, stack wanted, const tn_experts *op,
                          tn_expert_modules modules) {
    if (tn_builder_failed(&loader->builder)) {
        return TN_NONE;
    }
    const int32_t experts = op->routed + op->shared;
    wanted.may_be_transposed = modules.may_be_transposed;
    /* One seeded expert stands for all. */
    const int32_t count = (loader->seeded ? 1 : experts) * wanted.halves;
    tn_weight_part *parts = calloc(count, sizeof *parts);
    if (!parts) {
        (void)TN_FAIL_MEMORY(&loader->builder.failure);
        return TN_NONE;
    }
    matrix first = {0};
    for (int32_t i = 0; i < count; i++) {
        const int32_t expert = i / wanted.halves;
        const int32_t half = i % wanted.halves;
        const matrix next =
            expert < op->routed
                ? claim_routed(loader, &wanted, modules.routed, op->routed, expert, half)
                : claim_in_module(loader, &wanted, modules.shared, half);
        first = i == 0 ? next : first;
        parts[i] = next.part;
        parts[i].rows = wanted.rows * (loader->seeded ? experts : 1);
        check_alike(loader, &first, &next);
        check_order(loader, &parts[i - half], &next, wanted.columns);
    }
    const tn_weight weight = {
        .rows = experts * wanted.halves * wanted.rows,
        .columns = TN_MAX(wanted.columns, 1),
        .part_count = count,
        .parts = parts,
        .seeded = wanted.columns ? tn_seeded_matrix(wanted.columns) : TN_SEEDED_BIAS,
    };
    const int32_t index = tn_add_weight(loader, weight);
    free(parts);
    return index;
}

bool tn_experts_match(tn_loader *loader, const tn_experts *op, tn_expert_modules modules) {
    const stack stacks[] = {up_stack(loader, modules.inner), down_stack(loader, modules.inner)};
    bool match = true;
    for (const stack *wanted = stacks; wanted < stacks + TN_COUNT(stacks); wanted++) {
        const matrix routed = claim_routed(loader, wanted, modules.routed, op->routed, 0, 0);
        const matrix shared = claim_in_module(loader, wanted, modules.shared, 0);
        match = match && routed.part.format == shared.part.format;
    }
    return match;
}

void tn_bind_experts(tn_experts *op, tn_loader *loader, tn_expert_modules modules) {
    op->up = bind_stack(loader, up_stack(loader, modules.inner), op, modules);
    op->down = bind_stack(loader, down_stack(loader, modules.inner), op, modules);
}

void tn_bind_biased_experts(tn_experts *op, tn_loader *loader, tn_expert_modules modules) {
    stack up = up_stack(loader, modules.inner);
    stack down = down_stack(loader, modules.inner);
    up.interleaved = down.interleaved = true;
    op->up = bind_stack(loader, up, op, modules);
    op->down = bind_stack(loader, down, op, modules);
    up.columns = down.columns = 0;
    op->up_bias = bind_stack(loader, up, op, modules);
    op->down_bias = bind_stack(loader, down, op, modules);
}
