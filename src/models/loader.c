/* Binds a checkpoint's tensors, or seeded stand-ins, to a program's weights. */
#include "models/loader.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Seeded tables are this small so that a tied head gives logits of a real model's spread. */
#define SEEDED_TABLE ((tn_seeded){.reach = 0.0625f})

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

void tn_loader_enter(tn_loader *loader, const char *scope) {
    snprintf(loader->scope, sizeof loader->scope, "%s", scope);
}

void tn_loader_enter_root(tn_loader *loader) {
    tn_loader_enter(loader, loader->root);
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

static tine_status check_tensor(const tn_tensor *tensor, tn_sizes sizes, tn_role role,
                                tine_error *error) {
    if (tensor->format == TN_NO_FORMAT) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "%s: tensor %s has dtype %.40s; supported are BF16, F16 and F32, and what "
                       "the config's quantisation explains",
                       tensor->file, tensor->name, tensor->stored_type);
    }
    const int32_t rank = rank_of(sizes);
    if (tensor->rank != rank || memcmp(tensor->shape, sizes.of, rank * sizeof *sizes.of) != 0) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: tensor %s has shape [%s], but the model's config calls for [%s]",
                       tensor->file, tensor->name, tn_shape_name(tensor->shape, tensor->rank).text,
                       tn_shape_name(sizes.of, rank).text);
    }
    if (role == TN_ROLE_VECTOR && tn_is_quantised(tensor->format)) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%s: tensor %s is quantised, but is no matrix",
                       tensor->file, tensor->name);
    }
    const bool looked_up =
        role == TN_ROLE_TABLE || role == TN_ROLE_TIED || role == TN_ROLE_POSITIONS;
    if (looked_up && tensor->source && tensor->source->order) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "%s: tensor %s is an embedding, which cannot be in act-order", tensor->file,
                       tensor->name);
    }
    return TINE_OK;
}

/* What `quantize` makes of a matrix, or TN_F32 if it leaves it alone. An error in the head goes
 * straight into the logits, so that keeps as many bits as it has in a Q4_0 file. */
static tn_format rounded_format(tine_quantize quantize, tn_role role, int32_t columns) {
    const bool is_head = role == TN_ROLE_HEAD || role == TN_ROLE_TIED;
    const bool taken =
        is_head || role == TN_ROLE_MATRIX || role == TN_ROLE_EXPERT || role == TN_ROLE_TABLE;
    if (quantize == TINE_QUANTIZE_NONE || !taken || columns % TN_CODE_BLOCK != 0) {
        return TN_F32;
    }
    const tn_codes of_head = columns % TN_OUTER_RUN == 0 ? TN_CODES_UINT6 : TN_CODES_UINT8;
    const tn_codes codes = quantize == TINE_QUANTIZE_INT8 ? TN_CODES_UINT8
                           : is_head                      ? of_head
                                                          : TN_CODES_UINT4;
    return TN_QUANTISED(codes, TN_SCALES_F16, TN_SHIFT_NONE, 32);
}

static tn_format seeded_format(const tn_loader *loader, tn_name name, tn_role role,
                               int32_t columns) {
    if (tn_str_ends_with(tn_str_of(name.text), tn_str_of(".weight"))) {
        *strrchr(name.text, '.') = '\0';
    }
    return tn_scheme_format(&loader->scheme, (tn_module){name.text, role, columns, loader->format});
}

/* Fills in where the part is stored. */
static tine_status locate(tn_weight_part *part, tn_loader *loader, tn_name whole, tn_sizes sizes,
                          tn_role role, bool transposed) {
    tine_error *failure = &loader->builder.failure;
    tn_tensor *tensor = find(loader, whole);
    if (!tensor) {
        return TN_FAIL(failure, TINE_BAD_FILE, "%s: tensor %s is missing from the checkpoint",
                       loader->checkpoint->folder, whole.text);
    }
    tensor->accounted_for = true;
    if (transposed && !tensor->source) {
        int64_t *last = &sizes.of[rank_of(sizes) - 1];
        part->transposed_rows = (int32_t)last[-1];
        last[-1] = *last;
        *last = part->transposed_rows;
    }
    part->data = tensor->bytes.data;
    part->format = tensor->format;
    part->source = tensor->source;
    return check_tensor(tensor, sizes, role, failure);
}

static tn_weight_part claim(tn_loader *loader, tn_name whole, tn_sizes sizes, tn_role role,
                            bool transposed) {
    tine_error *failure = &loader->builder.failure;
    if (tn_builder_failed(&loader->builder)) {
        return (tn_weight_part){0};
    }
    const int32_t columns = role == TN_ROLE_VECTOR ? 1 : (int32_t)sizes.of[rank_of(sizes) - 1];
    tn_weight_part part = {.rows = (int32_t)(count_of(sizes) / TN_MAX(columns, 1)),
                           .rounded = rounded_format(loader->quantize, role, columns)};
    if (loader->seeded) {
        part.format = seeded_format(loader, whole, role, columns);
    } else if (locate(&part, loader, whole, sizes, role, transposed) != TINE_OK) {
        return (tn_weight_part){0};
    }
    if (loader->quantize != TINE_QUANTIZE_NONE && tn_is_quantised(part.format)) {
        tn_error_set(failure, TINE_INVALID_ARGUMENT,
                     "quantize is for float checkpoints, but tensor %s is already %s", whole.text,
                     tn_format_name(part.format).text);
    }
    return part;
}

tn_weight_part tn_claim(tn_loader *loader, const char *name, tn_sizes sizes, tn_role role) {
    return claim(loader, in_scope(loader, name), sizes, role, false);
}

tn_weight_part tn_claim_transposed(tn_loader *loader, const char *name, tn_sizes sizes,
                                   tn_role role) {
    return claim(loader, in_scope(loader, name), sizes, role, true);
}

int32_t tn_add_weight(tn_loader *loader, tn_weight weight) {
    if (tn_builder_failed(&loader->builder)) {
        return TN_NONE;
    }
    weight.format = weight.adjusted ? TN_F32 : tn_common_format(weight.parts, weight.part_count);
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
        const tn_name name =
            tn_name_of("%s%s.%s", loader->scope, slice.module, is_bias ? "bias" : "weight");
        tn_weight_part *part = &parts[weight.part_count++];
        *part = claim(loader, name, (tn_sizes){{stored, is_bias ? 0 : projection->in}},
                      is_bias ? TN_ROLE_VECTOR : slice.role, transposed);
        part->rows = slice.out;
        part->first_stored = slice.first;
        part->run = slice.run;
        part->stride = slice.stride;
        weight.rows += slice.out;
    }
    return tn_add_weight(loader, weight);
}

tn_linear tn_bind_linear(tn_loader *loader, tn_projection projection) {
    const int32_t weight = bind_slices(loader, &projection, false);
    return tn_linear_of(weight, projection.bias ? bind_slices(loader, &projection, true) : TN_NONE);
}

/* `weight` has all but its rows and its part. */
static int32_t bind_whole(tn_loader *loader, tn_name whole, tn_sizes sizes, tn_role role,
                          tn_weight weight) {
    const tn_weight_part part = claim(loader, whole, sizes, role, false);
    weight.rows = part.rows;
    weight.parts = &part;
    weight.part_count = 1;
    return tn_add_weight(loader, weight);
}

int32_t tn_bind_vector(tn_loader *loader, const char *name, tn_sizes sizes, tn_seeded stand_in) {
    return bind_whole(loader, in_scope(loader, name), sizes, TN_ROLE_VECTOR,
                      (tn_weight){.columns = 1, .seeded = stand_in});
}

float tn_read_factor(tn_loader *loader, const char *name) {
    const tn_tensor *tensor = tn_loader_find(loader, name);
    const tn_sizes sizes = {{!tensor || tensor->rank > 0}};
    const tn_weight_part part = tn_claim(loader, name, sizes, TN_ROLE_VECTOR);
    float factor = 1;
    if (part.rows && !loader->seeded) {
        const tn_weight weight = {1, 1, part.format, .part_count = 1, .parts = &part};
        tn_weight_read(&factor, TN_F32, &weight, 0, 1, NULL);
    }
    return factor;
}

/* A seeded weight stands for the adjusted one. */
static tn_norm adjusted_norm(tn_loader *loader, const char *name, int32_t width, float factor,
                             float offset) {
    const tn_weight weight = {
        .columns = 1,
        .seeded = TN_SEEDED_NORM,
        .adjusted = !loader->seeded && (factor != 1 || offset != 0),
        .factor = factor,
        .offset = offset,
    };
    const int32_t index =
        bind_whole(loader, in_scope(loader, name), (tn_sizes){{width}}, TN_ROLE_VECTOR, weight);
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
    const tn_name name = tn_name_of("%s.weight", module);
    const tn_tensor *tensor = tn_loader_find(loader, name.text);
    return adjusted_norm(loader, name.text, width, 1,
                         tensor && tensor->has_offset ? 0 : loader->norm_offset);
}

tn_norm tn_bind_scaled_norm(tn_loader *loader, const char *name, int32_t width, float factor) {
    return adjusted_norm(loader, name, width, factor, 0);
}

tn_norm tn_bare_norm(tn_loader *loader, int32_t width) {
    const tn_weight ones = {width, 1, TN_F32, .seeded = {.center = 1}};
    return (tn_norm){TN_NORM_RMS, tn_build_weight(&loader->builder, ones), TN_NONE,
                     loader->epsilon};
}

static int32_t bind_table(tn_loader *loader, tn_name whole, int32_t rows, int32_t width,
                          tn_role role) {
    return bind_whole(loader, whole, (tn_sizes){{rows, width}}, role,
                      (tn_weight){.columns = width, .seeded = SEEDED_TABLE});
}

int32_t tn_bind_table(tn_loader *loader, const char *module, int32_t rows, int32_t width,
                      tn_role role) {
    return bind_table(loader, tn_name_of("%s%s.weight", loader->scope, module), rows, width, role);
}

static int32_t bind_answers(tn_loader *loader, tn_name head) {
    const int32_t width = loader->hidden_size;
    tn_weight_part parts[TN_COUNT(loader->answers)];
    tn_weight weight = {.columns = width, .parts = parts, .seeded = SEEDED_TABLE};
    for (size_t i = 0; i < TN_COUNT(parts) && loader->answers[i] != TN_NONE; i++) {
        if (loader->answers[i] >= loader->vocabulary) {
            tn_field_fail(&loader->config, TINE_BAD_FILE, "vocab_size",
                          "is %d, but LogitScore names token %d", loader->vocabulary,
                          loader->answers[i]);
        }
        parts[i] =
            claim(loader, head, (tn_sizes){{loader->vocabulary, width}}, TN_ROLE_FINAL, false);
        parts[i].rows = 1;
        parts[i].first_stored = loader->answers[i];
        weight.rows = ++weight.part_count;
    }
    return tn_add_weight(loader, weight);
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
    if (loader->ending != TN_ENDING_LOGITS) {
        const int32_t looked_up =
            bind_table(loader, table_name, rows, loader->hidden_size, TN_ROLE_TABLE);
        if (loader->ending == TN_ENDING_ANSWERS) {
            return (tn_vocabulary){looked_up, bind_answers(loader, tied ? table_name : head_name)};
        }
        tn_loader_skip_all(loader, head_name.text);
        return (tn_vocabulary){looked_up, TN_NONE};
    }
    tn_vocabulary out = {.table = bind_table(loader, table_name, rows, loader->hidden_size,
                                             tied ? TN_ROLE_TIED : TN_ROLE_TABLE)};
    out.head =
        tied ? out.table : bind_table(loader, head_name, rows, loader->hidden_size, TN_ROLE_HEAD);
    return out;
}

static tine_status refuse_unused(const tn_loader *loader, tine_error *error) {
    const tn_tensors *tensors = &loader->checkpoint->tensors;
    for (const tn_tensor *tensor = tensors->items; tensor < tensors->items + tensors->count;
         tensor++) {
        if (!tensor->accounted_for) {
            return TN_FAIL(error, TINE_BAD_FILE,
                           "%s: tensor %.200s is left unused by the model that its config "
                           "describes",
                           tensor->file, tensor->name);
        }
    }
    return TINE_OK;
}

/* The parts of seeded weights only said where formats differ. */
static void seed_weights(tn_program *program) {
    for (int32_t i = 0; i < program->weight_count; i++) {
        program->weights[i].part_count = 0;
        program->weights[i].seeded.seed = tn_random(0, i);
    }
}

tine_status tn_loader_finish(tn_program *out, tn_loader *loader, tine_error *error) {
    if (loader->seeded) {
        seed_weights(&loader->builder.program);
    } else if (!tn_builder_failed(&loader->builder)) {
        refuse_unused(loader, &loader->builder.failure);
    }
    return tn_build_finish(out, &loader->builder, error);
}
