/* Reads a GGUF header. No count or length in it is trusted before the bytes are seen to be there.
 */
#include "checkpoint/gguf/header.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/gguf/types.h"

enum {
    FIXED_BYTES = 24,
    MOST_KEYS = 1 << 16,
    MOST_TENSORS = 1 << 17,
    MOST_ITEMS = 1 << 23, /* in all arrays together */
    MOST_STRING_BYTES = 64 << 20,
    LONGEST_NAME = 256,
    USUAL_ALIGNMENT = 32,
};

typedef enum value_type {
    UINT8,
    INT8,
    UINT16,
    INT16,
    UINT32,
    INT32,
    FLOAT32,
    BOOLEAN,
    STRING,
    ARRAY,
    UINT64,
    INT64,
    FLOAT64,
    TYPE_COUNT
} value_type;

static const uint8_t value_bytes[TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

/* After a fault, every read gives nothing. */
typedef struct cursor {
    tn_str rest;
    const char *fault;
} cursor;

static void fail(cursor *at, const char *fault) {
    at->fault = at->fault ? at->fault : fault;
}

static tn_str take(cursor *at, uint64_t length) {
    if (length > at->rest.length) {
        fail(at, "runs past the end of the file, which may be cut short");
    }
    const tn_str taken = {at->rest.data, at->fault ? 0 : length};
    at->rest = tn_str_after(at->rest, taken.length);
    return taken;
}

static uint64_t take_number(cursor *at, size_t bytes) {
    uint64_t number = 0;
    const tn_str taken = take(at, bytes);
    memcpy(&number, taken.data, taken.length);
    return number;
}

static tn_str take_string(cursor *at, uint64_t longest) {
    const uint64_t length = take_number(at, 8);
    if (length > longest) {
        fail(at, "has a string that is too long");
    }
    return take(at, length);
}

typedef struct entry {
    tn_str key;
    bool is_array;
    value_type type;
    uint32_t count;
    tn_str values;
} entry;

static entry take_entry(cursor *at) {
    entry out = {.key = take_string(at, LONGEST_NAME)};
    uint64_t type = take_number(at, 4);
    out.is_array = type == ARRAY;
    type = out.is_array ? take_number(at, 4) : type;
    const uint64_t count = out.is_array ? take_number(at, 8) : 1;
    if (type >= TYPE_COUNT || type == ARRAY) {
        fail(at, type == ARRAY ? "is an array of arrays" : "has an unknown type");
    } else if (count > MOST_ITEMS) {
        fail(at, "has too many items");
    } else {
        out.type = (value_type)type;
        out.count = (uint32_t)count;
    }
    out.values = take(at, (uint64_t)out.count * value_bytes[out.type]);
    for (uint32_t i = 0; out.type == STRING && i < out.count && !at->fault; i++) {
        out.values.length += 8 + take_string(at, MOST_STRING_BYTES).length;
    }
    return out;
}

static tine_status fail_at(const tn_gguf_header *header, const char *kind, uint64_t index,
                           tn_str name, const char *fault, tine_error *error) {
    name.length = tn_utf8_valid_length(name);
    if (name.length == 0) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s: %s number %" PRIu64 " %s", header->path, kind,
                       index + 1, fault);
    }
    return TN_FAIL(error, TINE_BAD_FILE, "%s: %s %.*s %s", header->path, kind, TN_STR_ARGS(name),
                   fault);
}

tine_status tn_gguf_header_read(tn_gguf_header *out, tn_str file, const char *path,
                                tine_error *error) {
    cursor at = {.rest = file};
    if (!tn_str_is(take(&at, 4), "GGUF")) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: this is no GGUF file: it does not start with GGUF", path);
    }
    const uint32_t version = (uint32_t)take_number(&at, 4);
    *out = (tn_gguf_header){path, file, .tensor_count = take_number(&at, 8)};
    out->key_count = take_number(&at, 8);
    if (at.fault) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s: the header %s", path, at.fault);
    }
    if (version != 2 && version != 3) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "%s: the GGUF version is %u; supported are 2 and 3, little-endian", path,
                       version);
    }
    if (out->key_count > MOST_KEYS || out->tensor_count > MOST_TENSORS) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: the header counts %" PRIu64 " keys and %" PRIu64
                       " tensors; the limits are %d and %d",
                       path, out->key_count, out->tensor_count, MOST_KEYS, MOST_TENSORS);
    }
    for (uint64_t i = 0, items = 0; i < out->key_count; i++) {
        const entry next = take_entry(&at);
        items += next.count;
        out->tensors_at = file.length - at.rest.length;
        if (items > MOST_ITEMS || out->tensors_at > TN_JSON_MAX_BYTES) {
            fail(&at, "makes the metadata too large");
        }
        if (at.fault) {
            return fail_at(out, "key", i, next.key, at.fault, error);
        }
    }
    out->tensors_at = file.length - at.rest.length;
    return TINE_OK;
}

static tn_json take_scalar(cursor *at, value_type type) {
    const uint64_t bits = take_number(at, value_bytes[type]);
    double real = 0;
    switch (type) {
    case BOOLEAN:
        return (tn_json){TN_JSON_BOOLEAN, .boolean = bits != 0};
    case FLOAT32:
        return (tn_json){TN_JSON_REAL, .real = tn_float_from_bits((uint32_t)bits)};
    case FLOAT64:
        memcpy(&real, &bits, sizeof real);
        return (tn_json){TN_JSON_REAL, .real = real};
    case INT8:
    case INT16:
    case INT32:
    case INT64: {
        const uint64_t sign = UINT64_C(1) << (8 * value_bytes[type] - 1);
        return (tn_json){TN_JSON_INTEGER, .integer = (int64_t)((bits ^ sign) - sign)};
    }
    default:
        return (tn_json){TN_JSON_INTEGER, .integer = (int64_t)TN_MIN(bits, INT64_MAX)};
    }
}

static tine_status decode(tn_json *out, entry from, const char *path, tn_arena *arena,
                          tine_error *error) {
    tn_json *items = from.is_array ? tn_arena_alloc(arena, from.count + 1, sizeof *items) : out;
    /* A string's NUL takes less room than its length did. */
    char *text = from.type == STRING ? tn_arena_alloc(arena, from.values.length + 1, 1) : NULL;
    if (!items || (from.type == STRING && !text)) {
        return TN_FAIL_MEMORY(error);
    }
    *out = (tn_json){TN_JSON_ARRAY, from.count, .items = items};
    cursor at = {.rest = from.values};
    for (uint32_t i = 0; i < from.count; i++) {
        if (!text) {
            items[i] = take_scalar(&at, from.type);
            continue;
        }
        const tn_str string = take_string(&at, MOST_STRING_BYTES);
        if (tn_utf8_valid_length(string) != string.length) {
            return TN_FAIL(error, TINE_BAD_FILE, "%s: string %u of key %.*s is not UTF-8", path, i,
                           TN_STR_ARGS(from.key));
        }
        memcpy(text, string.data, string.length);
        items[i] = (tn_json){TN_JSON_STRING, .string = {text, string.length}};
        text += string.length + 1;
    }
    return TINE_OK;
}

static tine_status decode_under(const tn_json **out, const tn_gguf_header *header, tn_str prefix,
                                tn_arena *arena, tine_error *error) {
    tn_json *object = tn_arena_alloc(arena, header->key_count + 1, sizeof *object);
    tn_str *keys = tn_arena_alloc(arena, header->key_count + 1, sizeof *keys);
    if (!object || !keys) {
        return TN_FAIL_MEMORY(error);
    }
    *object = (tn_json){TN_JSON_OBJECT, .items = object + 1, .keys = keys};
    cursor at = {.rest = tn_str_after(header->file, FIXED_BYTES)};
    for (uint64_t i = 0; i < header->key_count; i++) {
        const entry next = take_entry(&at);
        if (tn_str_starts_with(next.key, prefix)) {
            const tn_str key = tn_str_after(next.key, prefix.length);
            keys[object->count] = (tn_str){tn_arena_copy(arena, key.data, key.length), key.length};
            if (!keys[object->count++].data) {
                return TN_FAIL_MEMORY(error);
            }
            TN_TRY(decode(object + object->count, next, header->path, arena, error));
        }
    }
    *out = object;
    return TINE_OK;
}

tn_fields tn_gguf_fields(const tn_gguf_header *header, const char *prefix, tn_arena *arena,
                         tine_error *failure) {
    tn_fields out = {.file = header->path, .failure = failure};
    snprintf(out.prefix, sizeof out.prefix, "%s", prefix);
    if (failure->status == TINE_OK) {
        (void)decode_under(&out.object, header, tn_str_of(prefix), arena, failure);
    }
    return out;
}

/* Leaves the offset from the data's start in `bytes.length`. */
static tine_status take_tensor(tn_gguf_tensor *out, cursor *at, const tn_gguf_header *header,
                               uint64_t index, tn_arena *arena, tine_error *error) {
    const tn_str name = take_string(at, LONGEST_NAME);
    const uint64_t rank = take_number(at, 4);
    if (rank < 1 || rank > TN_COUNT(out->shape)) {
        fail(at, "must have 1 to 4 dimensions");
    }
    *out = (tn_gguf_tensor){.file = header->path, .rank = at->fault ? 0 : (int32_t)rank};
    uint64_t rows = 1;
    for (int32_t i = out->rank - 1; i >= 0; i--) {
        const uint64_t size = take_number(at, 8);
        rows *= i < out->rank - 1 && !at->fault ? TN_MIN(size, UINT32_MAX) : 1;
        if (size < 1 || size > INT32_MAX || rows > INT32_MAX) {
            fail(at, "has a shape that is empty or too large");
        }
        out->shape[i] = (int64_t)size;
    }
    const uint32_t number = (uint32_t)take_number(at, 4);
    out->bytes.length = take_number(at, 8);
    if (at->fault) {
        return fail_at(header, "tensor", index, name, at->fault, error);
    }
    out->type = tn_gguf_type_of(number);
    if (!out->type || out->type->block_columns == 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "%s: tensor %.*s has type %u (%s); supported are " TN_GGUF_TYPE_NAMES,
                       header->path, TN_STR_ARGS(name), number,
                       out->type ? out->type->name : "unknown");
    }
    out->name = tn_arena_copy(arena, name.data, name.length);
    return out->name ? TINE_OK : TN_FAIL_MEMORY(error);
}

static tine_status place(tn_gguf_tensor *tensor, tn_str data, int32_t alignment,
                         tine_error *error) {
    const tn_gguf_type *type = tensor->type;
    const int64_t columns = tensor->shape[tensor->rank - 1];
    if (columns % type->block_columns != 0) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: tensor %s has %" PRId64 " columns, but %s needs a multiple of %d",
                       tensor->file, tensor->name, columns, type->name, type->block_columns);
    }
    /* Under 2^33 bytes in each of under 2^31 rows. */
    uint64_t bytes = (uint64_t)(columns / type->block_columns * type->block_bytes);
    for (int32_t i = 0; i < tensor->rank - 1; i++) {
        bytes *= (uint64_t)tensor->shape[i];
    }
    const uint64_t offset = tensor->bytes.length;
    if (offset % (uint64_t)alignment != 0) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: tensor %s has offset %" PRIu64 ", which is no multiple of %d",
                       tensor->file, tensor->name, offset, alignment);
    }
    if (offset > data.length || bytes > data.length - offset) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "%s: tensor %s needs %" PRIu64 " bytes at offset %" PRIu64
                       ", but the data has %zu; the file may be cut short",
                       tensor->file, tensor->name, bytes, offset, data.length);
    }
    tensor->bytes = (tn_str){data.data + offset, bytes};
    return TINE_OK;
}

static int by_place(const void *a, const void *b) {
    const char *first = ((const tn_gguf_tensor *)a)->bytes.data;
    const char *second = ((const tn_gguf_tensor *)b)->bytes.data;
    return (first > second) - (first < second);
}

static tine_status refuse_overlaps(tn_gguf_tensor *tensors, size_t count, tine_error *error) {
    qsort(tensors, count, sizeof *tensors, by_place);
    for (const tn_gguf_tensor *tensor = tensors; tensor + 1 < tensors + count; tensor++) {
        if (tensor->bytes.data + tensor->bytes.length > tensor[1].bytes.data) {
            return TN_FAIL(error, TINE_BAD_FILE, "%s: tensor %s overlaps %s", tensor->file,
                           tensor->name, tensor[1].name);
        }
    }
    return TINE_OK;
}

tine_status tn_gguf_list_tensors(tn_gguf_tensors *out, const tn_gguf_header *header,
                                 tn_arena *arena, tine_error *error) {
    tine_error failure = {0};
    const tn_fields general = tn_gguf_fields(header, "general.", arena, &failure);
    const int32_t alignment = tn_field_integer(&general, "alignment", USUAL_ALIGNMENT, 1, 1 << 30);
    if (alignment & (alignment - 1)) {
        tn_field_fail(&general, TINE_BAD_FILE, "alignment", "is %d, no power of two", alignment);
    }
    if (failure.status != TINE_OK) {
        return TN_FAIL(error, failure.status, "%s", failure.message);
    }
    const size_t first = out->count;
    cursor at = {.rest = tn_str_after(header->file, header->tensors_at)};
    for (uint64_t i = 0; i < header->tensor_count; i++, out->count++) {
        if (!TN_RESERVE(out->items, out->capacity, out->count + 1)) {
            return TN_FAIL_MEMORY(error);
        }
        TN_TRY(take_tensor(&out->items[out->count], &at, header, i, arena, error));
    }
    const size_t start = TN_ROUND_UP(header->file.length - at.rest.length, (size_t)alignment);
    const tn_str data = tn_str_after(header->file, TN_MIN(start, header->file.length));
    for (size_t i = first; i < out->count; i++) {
        TN_TRY(place(&out->items[i], data, alignment, error));
    }
    return out->count > first ? refuse_overlaps(out->items + first, out->count - first, error)
                              : TINE_OK;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const tn_gguf_tensor *)a)->name, ((const tn_gguf_tensor *)b)->name);
}

tine_status tn_gguf_sort(tn_gguf_tensors *tensors, tine_error *error) {
    if (tensors->count > 0) {
        qsort(tensors->items, tensors->count, sizeof *tensors->items, by_name);
    }
    for (size_t i = 1; i < tensors->count; i++) {
        const tn_gguf_tensor *tensor = &tensors->items[i];
        if (by_name(tensor - 1, tensor) == 0) {
            return TN_FAIL(error, TINE_BAD_FILE, "%s: tensor %s is listed twice", tensor->file,
                           tensor->name);
        }
    }
    return TINE_OK;
}

const tn_gguf_tensor *tn_gguf_find(const tn_gguf_tensors *tensors, const char *format, ...) {
    char name[LONGEST_NAME];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    const tn_gguf_tensor key = {.name = name};
    return tensors->count ? bsearch(&key, tensors->items, tensors->count, sizeof key, by_name)
                          : NULL;
}
