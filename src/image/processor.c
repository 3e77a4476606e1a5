/* Reads a processor's settings, with transformers' defaults, and applies its rule for sizes. */
#include "image/processor.h"

#include <math.h>

#include "checkpoint/fields.h"

enum {
    LONGEST_SIDE = 4096, /* of a fixed size */
    LARGEST_AREA = 1 << 28,
    QWEN_MOST_STRETCH = 200
};

/* Rounding a small image's sides up, or a thin one's to one block, may pass the most area. */
static int32_t most_qwen_tokens(const tn_image_processor *processor) {
    const double block_area = pow(processor->patch * processor->block, 2);
    const double fewest = (double)processor->least_area / block_area;
    const double blocks = (double)processor->most_area / block_area;
    const double grown =
        fewest + sqrt(fewest * QWEN_MOST_STRETCH) + sqrt(fewest / QWEN_MOST_STRETCH) + 1;
    return (int32_t)fmax(fmax(blocks, sqrt(blocks * QWEN_MOST_STRETCH)), grown);
}

static void read_qwen(tn_image_processor *out, const tn_fields *fields) {
    out->patch = tn_field_integer(fields, "patch_size", 14, 1, 64);
    out->block = tn_field_integer(fields, "merge_size", 2, 1, 8);
    const tn_fields size = tn_field_object(fields, "size");
    const int32_t least = tn_field_integer(&size, "shortest_edge", 56 * 56, 1, LARGEST_AREA);
    const int32_t most = tn_field_integer(&size, "longest_edge", 28 * 28 * 1280, 1, LARGEST_AREA);
    out->least_area = tn_field_integer(fields, "min_pixels", least, 1, LARGEST_AREA);
    out->most_area = tn_field_integer(fields, "max_pixels", most, 1, LARGEST_AREA);
    out->most_tokens = most_qwen_tokens(out);
}

static void read_gemma3(tn_image_processor *out, const tn_fields *fields, const tn_fields *whole) {
    const tn_fields size = tn_field_object(fields, "size");
    const int32_t usual = size.object ? TN_REQUIRED : 224;
    out->size.width = tn_field_integer(&size, "width", usual, 1, LONGEST_SIDE);
    out->size.height = tn_field_integer(&size, "height", usual, 1, LONGEST_SIDE);
    out->most_tokens = tn_field_integer(whole, "image_seq_length", 256, 1, 1 << 16);
    /* `do_pan_and_scan` is not read: transformers' processor overrides the file's with false. */
}

static void read_gemma4(tn_image_processor *out, const tn_fields *fields) {
    out->patch = tn_field_integer(fields, "patch_size", 16, 1, 64);
    out->block = tn_field_integer(fields, "pooling_kernel_size", 3, 1, 8);
    out->most_tokens = tn_field_integer(fields, "max_soft_tokens", 280, 1, 1120);
    const int64_t side = (int64_t)out->patch * out->block;
    out->most_area = out->most_tokens * side * side;
}

/* A number for each channel, or one for all. */
static void read_channels(float out[3], const tn_fields *fields, const char *key, double lowest) {
    const tn_json *value = tn_json_get(fields->object, key);
    const bool each = tn_json_is(value, TN_JSON_ARRAY) && value->count == 3;
    for (int i = 0; value && i < 3; i++) {
        double number = 0;
        if (!tn_json_number(&number, each ? &value->items[i] : value) ||
            !(number >= lowest && number <= 1e6)) {
            tn_field_fail(fields, TINE_BAD_FILE, key, "must be one or three numbers from %g to %g",
                          lowest, 1e6);
            return;
        }
        out[i] = (float)number;
    }
}

static const struct known_processor {
    const char *name;
    tn_image_processor usual;
    bool normalises;
} known_processors[] = {
    {"Qwen2VLImageProcessor",
     {TN_PROCESSOR_QWEN, TN_FILTER_BICUBIC, .mean = {0.48145466F, 0.4578275F, 0.40821073F},
      .deviation = {0.26862954F, 0.26130258F, 0.27577711F}},
     true},
    {"Gemma3ImageProcessor",
     {TN_PROCESSOR_GEMMA3, TN_FILTER_BILINEAR, .mean = {0.5F, 0.5F, 0.5F},
      .deviation = {0.5F, 0.5F, 0.5F}},
     true},
    {"Gemma4ImageProcessor",
     {TN_PROCESSOR_GEMMA4, TN_FILTER_BICUBIC, .deviation = {1, 1, 1}},
     false},
};

static const struct known_processor *find_processor(const tn_fields *fields) {
    const char *name = tn_field_string(fields, "image_processor_type", NULL);
    for (size_t i = 0; i < TN_COUNT(known_processors); i++) {
        const tn_str stem = tn_str_of(known_processors[i].name);
        if (tn_str_starts_with(tn_str_of(name), stem)) {
            const char *backend = name + stem.length;
            if (!backend[0] || strcmp(backend, "Fast") == 0 || strcmp(backend, "Pil") == 0) {
                return &known_processors[i];
            }
        }
    }
    tn_field_fail(fields, TINE_UNSUPPORTED, "image_processor_type",
                  "is \"%.100s\", but Tine has only those of Qwen-VL, Gemma 3 and Gemma 4", name);
    return NULL;
}

static void read_pixel_rules(tn_image_processor *out, const tn_fields *fields, bool normalises) {
    if (!tn_field_boolean(fields, "do_resize", true)) {
        tn_field_fail(fields, TINE_UNSUPPORTED, "do_resize", "is false, but Tine always resizes");
    }
    out->filter = (tn_filter)tn_field_integer(fields, "resample", (int32_t)out->filter, 0, 16);
    if (out->filter != TN_FILTER_BILINEAR && out->filter != TN_FILTER_BICUBIC) {
        tn_field_fail(fields, TINE_UNSUPPORTED, "resample",
                      "is %d, but Tine has only 2 (bilinear) and 3 (bicubic)", out->filter);
    }
    out->scale = tn_field_boolean(fields, "do_rescale", true)
                     ? tn_field_real(fields, "rescale_factor", 1.0 / 255, 0, 1e6)
                     : 1;
    if (tn_field_boolean(fields, "do_normalize", normalises)) {
        read_channels(out->mean, fields, "image_mean", -1e6);
        read_channels(out->deviation, fields, "image_std", 1e-6);
        return;
    }
    for (int i = 0; i < 3; i++) {
        out->mean[i] = 0;
        out->deviation[i] = 1;
    }
}

static void read_processor(tn_image_processor *out, const tn_fields *fields,
                           const tn_fields *whole) {
    const struct known_processor *known = find_processor(fields);
    if (!known) {
        return;
    }
    *out = known->usual;
    read_pixel_rules(out, fields, known->normalises);
    if (out->kind == TN_PROCESSOR_QWEN) {
        read_qwen(out, fields);
    } else if (out->kind == TN_PROCESSOR_GEMMA3) {
        read_gemma3(out, fields, whole);
    } else {
        read_gemma4(out, fields);
    }
}

static tine_status load(tn_image_processor *out, const char *folder, tn_arena *arena,
                        tine_error *failure) {
    tn_fields whole = {.file = "processor_config.json", .failure = failure};
    TN_TRY(tn_json_load_optional(&whole.object, arena, folder, whole.file, failure));
    tn_fields fields = tn_field_object(&whole, "image_processor");
    if (!fields.object) {
        fields = (tn_fields){.file = "preprocessor_config.json", .failure = failure};
        TN_TRY(tn_json_load_optional(&fields.object, arena, folder, fields.file, failure));
    }
    if (!fields.object && failure->status == TINE_OK) {
        return TN_FAIL(failure, TINE_UNSUPPORTED,
                       "the checkpoint has no preprocessor_config.json, and no "
                       "processor_config.json with an image_processor");
    }
    read_processor(out, &fields, &whole);
    return failure->status;
}

tine_status tn_image_processor_load(tn_image_processor *out, const char *folder,
                                    tine_error *error) {
    tn_arena arena = {0};
    tine_error failure = {0};
    const tine_status status = load(out, folder, &arena, &failure);
    tn_arena_free(&arena);
    if (status != TINE_OK && error) {
        *error = failure;
    }
    return status;
}

void tn_image_processor_limit(tn_image_processor *processor, int32_t tokens) {
    const int64_t side = (int64_t)processor->patch * processor->block;
    if (processor->kind != TN_PROCESSOR_GEMMA3 && tokens * side * side < processor->most_area) {
        processor->most_area = tokens * side * side;
        processor->least_area = TN_MIN(processor->least_area, processor->most_area);
        processor->most_tokens =
            processor->kind == TN_PROCESSOR_QWEN ? most_qwen_tokens(processor) : tokens;
    }
}

/* This and the next count in blocks. Their arithmetic keeps transformers' order, since a last bit
 * can decide a whole block. */
static tn_image_size fit_qwen(const tn_image_processor *processor, double width, double height) {
    const double side = processor->patch * processor->block;
    double across = nearbyint(width / side);
    double down = nearbyint(height / side);
    const double area = across * down * side * side;
    if (area > (double)processor->most_area) {
        const double shrink = sqrt(width * height / (double)processor->most_area);
        across = fmax(floor(width / shrink / side), 1);
        down = fmax(floor(height / shrink / side), 1);
    } else if (area < (double)processor->least_area) {
        const double growth = sqrt((double)processor->least_area / (width * height));
        across = ceil(width * growth / side);
        down = ceil(height * growth / side);
    }
    return (tn_image_size){(int32_t)across, (int32_t)down};
}

static tn_image_size fit_gemma4(const tn_image_processor *processor, double width, double height) {
    const double side = processor->patch * processor->block;
    const double growth = sqrt((double)processor->most_area / (width * height));
    const tn_image_size blocks = {(int32_t)(growth * width / side),
                                  (int32_t)(growth * height / side)};
    if (blocks.height == 0) {
        return (tn_image_size){(int32_t)fmax(fmin(width / height, processor->most_tokens), 1), 1};
    }
    if (blocks.width == 0) {
        return (tn_image_size){1, (int32_t)fmin(height / width, processor->most_tokens)};
    }
    return blocks;
}

tine_status tn_image_processor_fit(tn_image_fit *out, const tn_image_processor *processor,
                                   tn_image_size size, tine_error *error) {
    if (processor->kind == TN_PROCESSOR_GEMMA3) {
        *out = (tn_image_fit){processor->size, processor->most_tokens};
        return TINE_OK;
    }
    const bool is_qwen = processor->kind == TN_PROCESSOR_QWEN;
    if (is_qwen &&
        TN_MAX(size.width, size.height) > QWEN_MOST_STRETCH * TN_MIN(size.width, size.height)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the image is %d by %d pixels, but for this model one side may be at most "
                       "%d times the other",
                       size.width, size.height, QWEN_MOST_STRETCH);
    }
    const tn_image_size blocks =
        (is_qwen ? fit_qwen : fit_gemma4)(processor, size.width, size.height);
    const int32_t side = processor->patch * processor->block;
    *out =
        (tn_image_fit){{blocks.width * side, blocks.height * side}, blocks.width * blocks.height};
    return TINE_OK;
}
