/* Binds a checkpoint's tensors, or seeded stand-ins, to a program's weights. */
#include "models/loader.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

typedef struct tensor_name {
    char text[256];
} tensor_name;

/* What a weight is to be made of. `columns` is 0 for a vector. */
typedef struct binding {
    tensor_name names[TN_MAX_WEIGHT_PARTS];
    int32_t rows[TN_MAX_WEIGHT_PARTS];
    int32_t count;
    int32_t columns;
    bool transposed;
    float center; /* of seeded values */
    float reach;
} binding;

/* Seeded tables are this small so that a tied head gives logits of a real model's spread. */
#define TABLE_REACH 0.0625f
#define VECTOR_REACH 0.125f

static tensor_name name_in(const char *scope, const char *module, const char *ending) {
    tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s", scope, module, ending);
    return name;
}

static tn_tensor *find(const tn_loader *loader, tensor_name name) {
    return loader->seeded ? NULL : tn_tensors_find(&loader->checkpoint->tensors, name.text);
}

void tn_loader_find_root(tn_loader *loader, const char *const *roots, const char *probe) {
    const char *const *root = roots;
    while (*root &&
           !tn_tensors_under(&loader->checkpoint->tensors, name_in(*root, probe, "").text)) {
        root++;
    }
    loader->root = *root ? *root : roots[0];
    tn_loader_enter_root(loader);
}

void tn_loader_enter_root(tn_loader *loader) {
    snprintf(loader->scope, sizeof loader->scope, "%s", loader->root);
}

void tn_loader_enter_layer(tn_loader *loader, const char *list, int32_t layer) {
    snprintf(loader->scope, sizeof loader->scope, "%s%s.%d.", loader->root, list, layer);
}

void tn_loader_skip(tn_loader *loader, const char *name) {
    tn_tensor *tensor = find(loader, name_in(loader->scope, name, ""));
    if (tensor) {
        tensor->accounted_for = true;
    }
}

static tensor_name shape_text(const int64_t *shape, int32_t rank) {
    tensor_name out = {""};
    for (int32_t i = 0; i < rank; i++) {
        const size_t used = strlen(out.text);
        snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return out;
}

static tine_status bind_part(tn_weight_part *out, const tn_loader *loader, const binding *wanted,
                             int32_t index, tine_error *error) {
    tn_tensor *tensor = find(loader, wanted->names[index]);
    if (!tensor) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s: tensor %s is missing from the safetensors files",
                       loader->checkpoint->folder, wanted->names[index].text);
    }
    if (tensor->format == TN_FORMAT_COUNT) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "%s: tensor %s has dtype %.40s; supported are BF16, F16 and F32",
                       tensor->file, tensor->name, tensor->stored_type);
    }
    const int32_t rows = wanted->rows[index];
    const int32_t rank = wanted->columns ? 2 : 1;
    const int64_t shape[] = {wanted->transposed ? wanted->columns : rows,
                             wanted->transposed ? rows : wanted->columns};
    if (tensor->rank != rank || memcmp(tensor->shape, shape, rank * sizeof *shape) != 0) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: tensor %s has shape [%s], but config.json calls for [%s]", tensor->file,
                       tensor->name, shape_text(tensor->shape, tensor->rank).text,
                       shape_text(shape, rank).text);
    }
    tensor->accounted_for = true;
    *out = (tn_weight_part){tensor->bytes.data, tensor->format, rows,
                            .transposed_rows = wanted->transposed ? rows : 0};
    return TINE_OK;
}

static int32_t bind(tn_loader *loader, const binding *wanted) {
    tn_builder *builder = &loader->builder;
    tn_weight_part parts[TN_MAX_WEIGHT_PARTS];
    tn_weight weight = {
        .parts = parts,
        .columns = TN_MAX(wanted->columns, 1),
        .format = loader->format,
        .seeded = {tn_random(0, builder->program.weight_count), wanted->center, wanted->reach},
    };
    for (int32_t i = 0; i < wanted->count && !tn_builder_failed(builder); i++) {
        weight.rows += wanted->rows[i];
        tn_weight_part *part = &parts[i];
        if (!loader->seeded && bind_part(part, loader, wanted, i, &builder->failure) == TINE_OK) {
            weight.format = i == 0 || part->format == weight.format ? part->format : TN_F32;
            weight.part_count++;
        }
    }
    return tn_build_weight(builder, weight);
}

static binding stacked(const tn_loader *loader, const tn_projection *projection,
                       const char *ending) {
    binding wanted = {.reach = VECTOR_REACH};
    for (int32_t i = 0; i < TN_MAX_WEIGHT_PARTS && projection->parts[i].module; i++) {
        wanted.names[i] = name_in(loader->scope, projection->parts[i].module, ending);
        wanted.rows[i] = projection->parts[i].out;
        wanted.count++;
    }
    return wanted;
}

tn_linear tn_bind_linear(tn_loader *loader, tn_projection projection) {
    binding matrix = stacked(loader, &projection, ".weight");
    matrix.columns = projection.in;
    matrix.transposed = projection.transposed;
    /* Near the reach that keeps a product's variance at its input's. */
    matrix.reach = exp2f(floorf(log2f(sqrtf(3.0f / (float)projection.in))));
    const int32_t weight = bind(loader, &matrix);
    const binding bias = stacked(loader, &projection, ".bias");
    return tn_linear_of(weight, projection.bias ? bind(loader, &bias) : TN_NONE);
}

static int32_t bind_vector(tn_loader *loader, tensor_name name, int32_t length, float center) {
    return bind(loader, &(binding){{name}, {length}, 1, .center = center, .reach = VECTOR_REACH});
}

tn_norm tn_bind_norm(tn_loader *loader, const char *module, tn_norm_kind kind, int32_t width,
                     float epsilon) {
    tn_norm norm = {.kind = kind, .bias = TN_NONE, .epsilon = epsilon};
    norm.weight = bind_vector(loader, name_in(loader->scope, module, ".weight"), width, 1);
    if (kind == TN_NORM_LAYER) {
        norm.bias = bind_vector(loader, name_in(loader->scope, module, ".bias"), width, 0);
    }
    return norm;
}

static int32_t bind_table(tn_loader *loader, tensor_name name, int32_t rows, int32_t width) {
    return bind(loader, &(binding){{name}, {rows}, 1, width, .reach = TABLE_REACH});
}

int32_t tn_bind_table(tn_loader *loader, const char *module, int32_t rows, int32_t width) {
    return bind_table(loader, name_in(loader->scope, module, ".weight"), rows, width);
}

/* As in transformers, a config that says "tied" makes one of the two stand for a missing other,
 * but two that are both stored and differ stay apart. */
tn_vocabulary tn_bind_vocabulary(tn_loader *loader, const char *module, bool tied_by_default) {
    const tn_fields top = tn_checkpoint_fields(loader->checkpoint, &loader->builder.failure);
    const char *key = "tie_word_embeddings";
    bool tied =
        tn_field_boolean(&top, key, tn_field_boolean(&loader->config, key, tied_by_default));
    const int32_t rows =
        tn_field_integer(&loader->config, "vocab_size", TN_REQUIRED, 1, TN_MAX_VOCABULARY);
    tensor_name table_name = name_in(loader->root, module, ".weight");
    tensor_name head_name = name_in("language_model.", "lm_head", ".weight");
    head_name = find(loader, head_name) ? head_name : name_in("", "lm_head", ".weight");
    const tn_tensor *table = find(loader, table_name);
    tn_tensor *head = find(loader, head_name);
    if (tied && head) {
        tied = !table || tn_tensors_equal(table, head);
        head->accounted_for = true;
        table_name = table ? table_name : head_name;
    }
    tn_vocabulary out = {.table = bind_table(loader, table_name, rows, loader->hidden_size)};
    out.head = tied ? out.table : bind_table(loader, head_name, rows, loader->hidden_size);
    return out;
}
