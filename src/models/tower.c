/* Picks a checkpoint's tower, builds it apart from the text model, and joins the two. */
#include "models/tower.h"

#include "models/tower_blocks.h"

static const tn_tower_family *const family_tables[] = {tn_qwen_towers, tn_gemma_towers};

static const tn_tower_family *find_family(const char *type) {
    for (size_t table = 0; table < TN_COUNT(family_tables); table++) {
        for (const tn_tower_family *family = family_tables[table]; family->wrapper; family++) {
            if (strcmp(type, family->wrapper) == 0) {
                return family;
            }
        }
    }
    return NULL;
}

static bool is_of_tower(const tn_tensor *tensor) {
    static const char *const parts[] = {"visual.", "vision_tower.", "multi_modal_projector.",
                                        "embed_vision."};
    const char *name = tensor->name;
    name += tn_str_starts_with(tn_str_of(name), tn_str_of("model.")) ? strlen("model.") : 0;
    bool found = false;
    for (size_t i = 0; i < TN_COUNT(parts); i++) {
        found = found || tn_str_starts_with(tn_str_of(name), tn_str_of(parts[i]));
    }
    return found;
}

/* The text model passed over these, so they are as the files have them. */
static tine_status copy_tensors(tn_tensors *out, const tn_checkpoint *checkpoint,
                                tine_error *error) {
    const tn_tensors *all = &checkpoint->tensors;
    for (const tn_tensor *tensor = all->items; tensor < all->items + all->count; tensor++) {
        if (is_of_tower(tensor)) {
            if (!TN_RESERVE(out->items, out->capacity, out->count + 1)) {
                return TN_FAIL_MEMORY(error);
            }
            out->items[out->count] = *tensor;
            out->items[out->count++].accounted_for = false;
        }
    }
    return out->count > 0
               ? TINE_OK
               : TN_FAIL(error, TINE_UNSUPPORTED, "%s has none of the vision tower's tensors",
                         checkpoint->folder);
}

static void build_tower(tn_tower *tower, const tn_tower_family *family, tn_loader *text) {
    tn_checkpoint view = *text->checkpoint;
    view.tensors = (tn_tensors){0};
    /* Publishers leave a tower in floats, or nearly so, as every row of an image bears its errors.
     * So a seeded one has no scheme, and `quantize` goes no lower than 8 bits. */
    tn_loader loader = {
        .checkpoint = &view,
        .seeded = text->seeded,
        .format = text->format,
        .quantize = text->quantize ? TINE_QUANTIZE_INT8 : TINE_QUANTIZE_NONE,
    };
    tine_error *failure = &loader.builder.failure;
    const tn_fields top = tn_checkpoint_fields(&view, failure);
    loader.config = tn_field_object(&top, "vision_config");
    if (!loader.seeded && copy_tensors(&view.tensors, text->checkpoint, failure) == TINE_OK) {
        loader.scheme = text->scheme;
        loader.scheme.fields.failure = failure;
        tn_scheme_import(&loader.scheme, &view.tensors);
    }
    *tower = (tn_tower){.kind = family->kind, .frames = 1, .result_count = 1};
    const char *key = tn_field_spelling(&top, "image_token_index", "image_token_id");
    tower->token = tower->row_token =
        tn_field_integer(&top, key, family->usual_token, 0, INT32_MAX);
    if (tower->token >= text->vocabulary) {
        tn_field_fail(&top, TINE_UNSUPPORTED, key, "is %d, past the vocabulary", tower->token);
    }
    if (failure->status == TINE_OK) {
        family->build(tower, &loader, text, family->variant);
    }
    (void)tn_loader_finish(&tower->program, &loader, &tower->unavailable);
    tower->tensors = view.tensors;
}

int32_t tn_add_images(tn_loader *loader, int32_t stream) {
    tn_tower *tower = loader->tower;
    if (!tower || loader->task.kind != TN_TASK_GENERATION || tn_builder_failed(&loader->builder)) {
        return stream;
    }
    const tn_fields top = tn_checkpoint_fields(loader->checkpoint, &loader->builder.failure);
    const char *type = tn_field_string(&top, "model_type", NULL);
    const tn_tower_family *family = find_family(type);
    if (!tn_field_is_set(&top, "vision_config")) {
        return stream;
    }
    if (!family) {
        tn_error_set(&tower->unavailable, TINE_UNSUPPORTED,
                     "the vision tower of \"%.100s\" is not supported", type);
        return stream;
    }
    build_tower(tower, family, loader);
    return tower->unavailable.status == TINE_OK
               ? tn_build_feed(&loader->builder, stream, loader->hidden_size, (tn_feed){0})
               : stream;
}

int32_t tn_add_deep_images(tn_loader *loader, int32_t stream) {
    const tn_tower *tower = loader->tower;
    const int32_t result = loader->layer + 1;
    if (!tower || tower->unavailable.status != TINE_OK || result >= tower->result_count) {
        return stream;
    }
    const tn_feed feed = {result * loader->hidden_size, .adds = true};
    return tn_build_feed(&loader->builder, stream, loader->hidden_size, feed);
}

void tn_tower_free(tn_tower *tower) {
    tn_program_free(&tower->program);
    tn_tensors_free(&tower->tensors);
}
