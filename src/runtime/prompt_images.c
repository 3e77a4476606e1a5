/* Gathers a prompt's images from its parts or its request, and widens their tokens into runs. */
#include "runtime/prompt_images.h"

#include <stdio.h>
#include <stdlib.h>

#include "image/data_url.h"

/* A header of a few bytes can ask for thousands of tokens, so the prompt's size is no bound. */
enum {
    MOST_IMAGES = 256
};

static const tn_str type_key[] = {{"type", 4}};
static const tn_json image_type = {TN_JSON_STRING, .string = {"image", 5}};
const tn_json tn_image_part = {TN_JSON_OBJECT, 1, .items = &image_type, .keys = type_key};

static tine_status check_available(const tn_image_rules *rules, tine_error *error) {
    if (!rules) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "this model takes no images");
    }
    if (rules->unavailable.status != TINE_OK) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%s", rules->unavailable.message);
    }
    return TINE_OK;
}

static tine_status measure(tn_prompt_image *image, const tn_image_rules *rules, tine_error *error) {
    tn_image_size size;
    TN_TRY(tn_image_measure(&size, image->file, error));
    if ((int64_t)size.width * size.height > rules->most_pixels) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the image is %d by %d pixels, and the limit is %lld pixels in all",
                       size.width, size.height, (long long)rules->most_pixels);
    }
    return tn_image_processor_fit(&image->fit, &rules->processor, size, error);
}

/* Takes the file from `url`, or with none the next that the request gives. */
static tine_status add_image(tn_image_search *search, const tn_json *url, const char *name,
                             tine_error *error) {
    TN_TRY(check_available(search->rules, error));
    if (search->count == MOST_IMAGES) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "a prompt may have at most %d images",
                       MOST_IMAGES);
    }
    if (!search->found) {
        search->found = tn_arena_alloc(search->arena, MOST_IMAGES, sizeof *search->found);
    }
    tn_prompt_image image = {.name = tn_arena_copy(search->arena, name, strlen(name))};
    if (!search->found || !image.name) {
        return TN_FAIL_MEMORY(error);
    }
    if (url) {
        TN_TRY(tn_data_url_read(&image.file, search->arena, url->string, error));
    } else {
        const tine_image *given = &search->given[search->taken++];
        image.file = (tn_str){given->data, given->data ? given->length : 0};
    }
    TN_TRY(measure(&image, search->rules, error));
    search->found[search->count++] = image;
    return TINE_OK;
}

tine_status tn_images_take_given(tn_image_search *search, tine_error *error) {
    while (search->taken < search->given_count) {
        char name[32];
        snprintf(name, sizeof name, "images[%zu]", search->taken);
        const tine_status status = add_image(search, NULL, name, error);
        if (status != TINE_OK) {
            tn_error_prefix(error, "%s", name);
            return status;
        }
    }
    return TINE_OK;
}

/* Clients write a typed object's unset fields as nulls, and templates ask only whether a part has
 * such a key as "image_url". */
static void drop_nulls(tn_json *part) {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < part->count; i++) {
        if (part->items[i].kind != TN_JSON_NULL) {
            ((tn_str *)part->keys)[kept] = part->keys[i];
            ((tn_json *)part->items)[kept++] = part->items[i];
        }
    }
    part->count = kept;
}

/* A template would put a bare placeholder for a sound, and the model would answer deaf. */
static tine_status refuse_media(const tn_json *part, tn_str type, tine_error *error) {
    static const char *const media[] = {"image", "image_url", "video",      "video_url",
                                        "audio", "audio_url", "input_audio"};
    const char *rule = "only \"text\" parts and \"image_url\" parts can be given to a model";
    bool is_text =
        tn_str_is(type, "text") || tn_json_get(part, "text") || tn_json_get(part, "thinking");
    const char *held = NULL;
    for (size_t i = 0; i < TN_COUNT(media); i++) {
        is_text = is_text && !tn_str_is(type, media[i]);
        held = tn_json_get(part, media[i]) ? media[i] : held;
    }
    if (!is_text) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "it is of type \"%.100s\", but %s", type.data,
                       rule);
    }
    return held ? TN_FAIL(error, TINE_UNSUPPORTED, "it has \"%s\", but %s", held, rule) : TINE_OK;
}

static tn_str type_of(const tn_json *part) {
    const tn_json *type = tn_json_get(part, "type");
    if (tn_json_is(type, TN_JSON_STRING)) {
        return type->string;
    }
    const bool is_image = tn_json_get(part, "image_url") && !tn_json_get(part, "text");
    return tn_str_of(is_image ? "image_url" : "text");
}

static tine_status take_part(tn_image_search *search, tn_json *part, const char *name,
                             tine_error *error) {
    if (part->kind != TN_JSON_OBJECT) { /* the chat refuses it */
        return TINE_OK;
    }
    drop_nulls(part);
    const tn_str type = type_of(part);
    const bool is_inline = tn_str_is(type, "image_url");
    if (!is_inline && !tn_str_is(type, "image")) {
        return refuse_media(part, type, error);
    }
    TN_TRY(check_available(search->rules, error));
    const tn_json *url = is_inline ? tn_json_get(part, "image_url") : NULL;
    url = tn_json_is(url, TN_JSON_OBJECT) ? tn_json_get(url, "url") : url;
    if (is_inline ? !tn_json_is(url, TN_JSON_STRING) : search->taken == search->given_count) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "it has no image; give one as {\"type\": \"image_url\", \"image_url\": "
                       "{\"url\": \"data:image/jpeg;base64,...\"}}");
    }
    TN_TRY(add_image(search, url, name, error));
    *part = tn_image_part;
    return TINE_OK;
}

tine_status tn_images_take_parts(tn_image_search *search, tn_json *request, tine_error *error) {
    const tn_json *messages = tn_json_get(request, "messages");
    for (uint32_t i = 0; tn_json_is(messages, TN_JSON_ARRAY) && i < messages->count; i++) {
        const tn_json *parts = tn_json_get(&messages->items[i], "content");
        for (uint32_t part = 0; tn_json_is(parts, TN_JSON_ARRAY) && part < parts->count; part++) {
            char name[48];
            snprintf(name, sizeof name, "messages[%u].content[%u]", i, part);
            const tine_status status =
                take_part(search, (tn_json *)&parts->items[part], name, error);
            if (status != TINE_OK) {
                tn_error_prefix(error, "%s", name);
                return status;
            }
        }
    }
    if (search->taken < search->given_count) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "images[%zu]: the chat has no {\"type\": \"image\"} part left for it",
                       search->taken);
    }
    return TINE_OK;
}

/* How many tokens at `at` stand for one image; 0 if none does. */
static size_t marker_length(const tn_tokens *ids, size_t at, int32_t token, bool may_be_run) {
    size_t end = at;
    while (end < ids->count && ids->ids[end] == token && (may_be_run || end == at)) {
        end++;
    }
    return end - at;
}

size_t tn_images_count_markers(const tn_tokens *ids, int32_t token, bool may_be_runs) {
    size_t count = 0;
    for (size_t at = 0; at < ids->count;) {
        const size_t length = marker_length(ids, at, token, may_be_runs);
        count += length > 0;
        at += TN_MAX(length, 1);
    }
    return count;
}

static tine_status widen(tn_tokens *out, tn_marks *boundaries, const tn_tokens *ids,
                         const tn_image_search *search, bool may_be_runs, tine_error *error) {
    const int32_t token = search->rules->token;
    tn_prompt_image *image = search->found;
    for (size_t at = 0; at < ids->count;) {
        const size_t length = marker_length(ids, at, token, may_be_runs);
        if (length == 0) {
            out->ids[out->count++] = ids->ids[at++];
            continue;
        }
        if (length > 1 && length != (size_t)image->fit.tokens) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "%s: it takes %d tokens, but its run in the prompt has %zu", image->name,
                           image->fit.tokens, length);
        }
        image->first_token = (int32_t)out->count;
        for (int32_t i = 0; i < image->fit.tokens; i++) {
            out->ids[out->count++] = token;
        }
        for (int32_t i = 0; i < boundaries->count; i++) {
            if (boundaries->positions[i] > image->first_token) {
                boundaries->positions[i] += image->fit.tokens - 1;
            }
        }
        at += length;
        image++;
    }
    return TINE_OK;
}

tine_status tn_images_widen(tn_tokens *ids, tn_marks *boundaries, const tn_image_search *search,
                            bool may_be_runs, tine_error *error) {
    size_t most = ids->count;
    for (size_t i = 0; i < search->count; i++) {
        most += search->found[i].fit.tokens;
    }
    tn_tokens wide = {most <= INT32_MAX ? malloc(most * sizeof *wide.ids) : NULL, .capacity = most};
    if (!wide.ids) {
        return TN_FAIL_MEMORY(error);
    }
    const tine_status status = widen(&wide, boundaries, ids, search, may_be_runs, error);
    free(ids->ids);
    *ids = wide;
    return status;
}
