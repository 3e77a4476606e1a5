/* Binds a checkpoint's tensors, or seeded stand-ins, to a program's weights. */
#include "models/loader.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Seeded tables are this small so that a tied head gives logits of a real model's spread. */
#define SEEDED_TABLE ((tn_seeded){.reach = 0.0625f})
#define SEEDED_NORM ((tn_seeded){.center = 1, .reach = 0.125f})

tn_name tn_name_of(const char *format, ...) {
    tn_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

static tn_name in_scope(const tn_loader *loader, const char *name) {
    return tn_name_of("%s%s", loader->scope, name);
}

static tn_tensor *find(const tn_loader *loader, tn_name whole) {
    return loader->seeded ? NULL : tn_tensors_find(&loader->checkpoint->tensors, whole.text);
}

const tn_tensor *tn_loader_find(const tn_loader *loader, const char *name) {
    return find(loader, in_scope(loader, name));
}

void tn_loader_find_root(tn_loader *loader, const char *const *roots, const char *probe) {
    const char *const *root = roots;
    while (*root &&
           !tn_tensors_under(&loader->checkpoint->tensors, tn_name_of("%s%s", *root, probe).text)) {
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
    loader->layer = layer;
}

void tn_loader_skip(tn_loader *loader, const char *name) {
    tn_tensor *tensor = find(loader, in_scope(loader, name));
    if (tensor) {
        tensor->accounted_for = true;
    }
}

void tn_loader_skip_all(tn_loader *loader, const char *prefix) {
    const tn_tensors *tensors = &loader->checkpoint->tensors;
    for (tn_tensor *tensor = tn_tensors_under(tensors, prefix);
         tensor && tensor < tensors->items + tensors->count &&
         tn_str_starts_with(tn_str_of(tensor->name), tn_str_of(prefix));
         tensor++) {
        tensor->accounted_for = true;
    }
}

static int32_t rank_of(tn_sizes sizes) {
    int32_t rank = 0;
    while (rank < (int32_t)TN_COUNT(sizes.of) && sizes.of[rank] != 0) {
        rank++;
    }
    return rank;
}

static int64_t count_of(tn_sizes sizes) {
    int64_t count = 1;
    for (int32_t i = 0; i < rank_of(sizes); i++) {
        count *= sizes.of[i];
    }
    return count;
}

static tn_name shape_text(const int64_t *shape, int32_t rank) {
    tn_name out = {""};
    for (int32_t i = 0; i < rank; i++) {
        const size_t used = strlen(out.text);
        snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return out;
}

static tine_status check_tensor(const tn_tensor *tensor, tn_sizes sizes, bool as_bytes,
                                tine_error *error) {
    if (as_bytes ? strcmp(tensor->stored_type, "U8") != 0 : tensor->format == TN_NO_FORMAT) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%s: tensor %s has dtype %.40s; %s", tensor->file,
                       tensor->name, tensor->stored_type,
                       as_bytes ? "it must be U8" : "supported are BF16, F16 and F32");
    }
    const int32_t rank = rank_of(sizes);
    if (tensor->rank != rank || memcmp(tensor->shape, sizes.of, rank * sizeof *sizes.of) != 0) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: tensor %s has shape [%s], but config.json calls for [%s]", tensor->file,
                       tensor->name, shape_text(tensor->shape, tensor->rank).text,
                       shape_text(sizes.of, rank).text);
    }
    return TINE_OK;
}

static const tn_tensor *claim(tn_loader *loader, tn_name whole, tn_sizes sizes, bool as_bytes) {
    tine_error *failure = &loader->builder.failure;
    if (loader->seeded || tn_builder_failed(&loader->builder)) {
        return NULL;
    }
    tn_tensor *tensor = find(loader, whole);
    if (!tensor) {
        tn_error_set(failure, TINE_BAD_FILE, "%s: tensor %s is missing from the safetensors files",
                     loader->checkpoint->folder, whole.text);
        return NULL;
    }
    tensor->accounted_for = true;
    return check_tensor(tensor, sizes, as_bytes, failure) == TINE_OK ? tensor : NULL;
}

const tn_tensor *tn_claim_floats(tn_loader *loader, const char *name, tn_sizes sizes) {
    return claim(loader, in_scope(loader, name), sizes, false);
}

const tn_tensor *tn_claim_bytes(tn_loader *loader, const char *name, tn_sizes sizes) {
    return claim(loader, in_scope(loader, name), sizes, true);
}

int32_t tn_add_weight(tn_loader *loader, tn_weight weight) {
    weight.seeded.seed = tn_random(0, loader->builder.program.weight_count);
    weight.format = weight.format == TN_MXFP4 ? TN_MXFP4 : loader->format;
    for (int32_t i = 0; i < weight.part_count; i++) {
        const tn_format format = weight.parts[i].format;
        weight.format = (i == 0 || format == weight.format) && !weight.adjusted ? format : TN_F32;
    }
    return tn_build_weight(&loader->builder, weight);
}

/* Near the reach that keeps a product's variance at its input's. */
tn_seeded tn_seeded_matrix(int32_t columns) {
    return (tn_seeded){.reach = exp2f(floorf(log2f(sqrtf(3.0f / (float)columns))))};
}

static int32_t bind_slices(tn_loader *loader, const tn_projection *projection, bool is_bias) {
    tn_weight_part parts[TN_MAX_SLICES];
    tn_weight weight = {
        .columns = is_bias ? 1 : projection->in,
        .parts = parts,
        .seeded = is_bias ? TN_SEEDED_BIAS : tn_seeded_matrix(projection->in),
    };
    const bool transposed = projection->transposed && !is_bias;
    for (int32_t i = 0; i < TN_MAX_SLICES && projection->parts[i].module; i++) {
        const tn_slice slice = projection->parts[i];
        const int32_t stored = slice.run ? slice.out / slice.run * slice.stride : slice.out;
        const tn_sizes sizes = transposed ? (tn_sizes){{projection->in, stored}}
                                          : (tn_sizes){{stored, is_bias ? 0 : projection->in}};
        const tn_name name = tn_name_of("%s.%s", slice.module, is_bias ? "bias" : "weight");
        const tn_tensor *tensor = tn_claim_floats(loader, name.text, sizes);
        weight.rows += slice.out;
        if (tensor) {
            parts[weight.part_count++] = (tn_weight_part){
                .data = tensor->bytes.data,
                .source = tensor->source,
                .format = tensor->format,
                .rows = slice.out,
                .first_stored = slice.first,
                .run = slice.run,
                .stride = slice.stride,
                .transposed_rows = transposed ? stored : 0,
            };
        }
    }
    return tn_add_weight(loader, weight);
}

tn_linear tn_bind_linear(tn_loader *loader, tn_projection projection) {
    const int32_t weight = bind_slices(loader, &projection, false);
    return tn_linear_of(weight, projection.bias ? bind_slices(loader, &projection, true) : TN_NONE);
}

/* `weight` has all but its rows and its part. */
static int32_t bind_whole(tn_loader *loader, tn_name whole, tn_sizes sizes, tn_weight weight) {
    const tn_tensor *tensor = claim(loader, whole, sizes, false);
    tn_weight_part part = {0};
    weight.rows = (int32_t)(count_of(sizes) / weight.columns);
    if (tensor) {
        part = (tn_weight_part){tensor->bytes.data, tensor->format, .rows = weight.rows,
                                .source = tensor->source};
        weight.parts = &part;
        weight.part_count = 1;
    }
    return tn_add_weight(loader, weight);
}

int32_t tn_bind_vector(tn_loader *loader, const char *name, tn_sizes sizes, tn_seeded stand_in) {
    return bind_whole(loader, in_scope(loader, name), sizes,
                      (tn_weight){.columns = 1, .seeded = stand_in});
}

float tn_read_factor(tn_loader *loader, const char *name) {
    const tn_tensor *tensor = tn_claim_floats(loader, name, (tn_sizes){{1}});
    float factor = 1;
    if (tensor) {
        tn_format_decode(&factor, tensor->bytes.data, 1, tensor->format);
    }
    return factor;
}

/* A seeded weight stands for the adjusted one. */
static tn_norm adjusted_norm(tn_loader *loader, const char *name, int32_t width, float factor,
                             float offset) {
    const tn_weight weight = {
        .columns = 1,
        .seeded = SEEDED_NORM,
        .adjusted = !loader->seeded && (factor != 1 || offset != 0),
        .factor = factor,
        .offset = offset,
    };
    const int32_t index = bind_whole(loader, in_scope(loader, name), (tn_sizes){{width}}, weight);
    return (tn_norm){TN_NORM_RMS, index, TN_NONE, loader->epsilon};
}

tn_norm tn_bind_norm(tn_loader *loader, const char *module, tn_norm_kind kind, int32_t width) {
    tn_norm norm = adjusted_norm(loader, tn_name_of("%s.weight", module).text, width, 1, 0);
    norm.kind = kind;
    if (kind == TN_NORM_LAYER) {
        norm.bias = tn_bind_vector(loader, tn_name_of("%s.bias", module).text, (tn_sizes){{width}},
                                   TN_SEEDED_BIAS);
    }
    return norm;
}

tn_norm tn_bind_rms_norm(tn_loader *loader, const char *module, int32_t width) {
    return adjusted_norm(loader, tn_name_of("%s.weight", module).text, width, 1,
                         loader->norm_offset);
}

tn_norm tn_bind_scaled_norm(tn_loader *loader, const char *name, int32_t width, float factor) {
    return adjusted_norm(loader, name, width, factor, 0);
}

tn_norm tn_bare_norm(tn_loader *loader, int32_t width) {
    const tn_weight ones = {width, 1, TN_F32, .seeded = {.center = 1}};
    return (tn_norm){TN_NORM_RMS, tn_build_weight(&loader->builder, ones), TN_NONE,
                     loader->epsilon};
}

static int32_t bind_table(tn_loader *loader, tn_name whole, int32_t rows, int32_t width) {
    return bind_whole(loader, whole, (tn_sizes){{rows, width}},
                      (tn_weight){.columns = width, .seeded = SEEDED_TABLE});
}

int32_t tn_bind_table(tn_loader *loader, const char *module, int32_t rows, int32_t width) {
    return bind_table(loader, tn_name_of("%s%s.weight", loader->scope, module), rows, width);
}

/* As in transformers, a config that says "tied" makes one of the two stand for a missing other,
 * but two that are both stored and differ stay apart. */
tn_vocabulary tn_bind_vocabulary(tn_loader *loader, const char *module, bool tied_by_default) {
    const tn_fields top = tn_checkpoint_fields(loader->checkpoint, &loader->builder.failure);
    const char *key = "tie_word_embeddings";
    bool tied =
        tn_field_boolean(&top, key, tn_field_boolean(&loader->config, key, tied_by_default));
    const int32_t rows = loader->vocabulary;
    tn_name table_name = tn_name_of("%s%s.weight", loader->root, module);
    tn_name head_name = {"language_model.lm_head.weight"};
    head_name = find(loader, head_name) ? head_name : (tn_name){"lm_head.weight"};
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
