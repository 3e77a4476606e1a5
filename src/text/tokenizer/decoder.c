/* Reads the decoder's steps. */
#include "text/tokenizer/decoder.h"

#include <stdlib.h>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/pre_tokenizer.h"

enum {
    MAX_GROWTH = 4096
};

static tine_status read_step(void *part, int type, const tn_json *json, tine_error *error) {
    tn_decoder *self = part;
    if (!TN_RESERVE(self->steps, self->capacity, self->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    tn_decoder_step *step = &self->steps[self->count++];
    *step = (tn_decoder_step){.type = (tn_decoder_type)type, .content = {" ", 1}};
    tn_arena *strings = &self->strings;
    tn_prepend_scheme scheme = TN_PREPEND_ALWAYS;
    switch (step->type) {
    case TN_DECODE_WORDPIECE:
        TN_TRY(tn_field_flag(&step->cleans_up, json, "cleanup", error));
        return tn_field_text(&step->content, strings, json, "prefix", error);
    case TN_DECODE_METASPACE:
        TN_TRY(tn_prepend_scheme_read(&scheme, json, error));
        step->drops_first = scheme != TN_PREPEND_NEVER;
        return tn_field_character(&step->pattern.literal, strings, json, "replacement", error);
    case TN_DECODE_REPLACE:
        TN_TRY(tn_field_text(&step->content, strings, json, "content", error));
        return tn_pattern_read(&step->pattern, strings, json, error);
    case TN_DECODE_STRIP:
        TN_TRY(tn_field_character(&step->content, strings, json, "content", error));
        TN_TRY(tn_field_index(&step->strip_start, tn_json_get(json, "start"), INT32_MAX, "start",
                              error));
        return tn_field_index(&step->strip_stop, tn_json_get(json, "stop"), INT32_MAX, "stop",
                              error);
    case TN_DECODE_WORD_SUFFIX:
        TN_TRY(tn_field_text(&step->pattern.literal, strings, json, "suffix", error));
        return step->pattern.literal.length > 0 ? TINE_OK
                                                : TN_FAIL(error, TINE_BAD_FILE, "suffix is empty");
    default:
        return TINE_OK;
    }
}

/* Decoding cannot refuse, so replacements that could multiply a text beyond reason fail here. */
static tine_status check_growth(const tn_decoder *self, tine_error *error) {
    size_t growth = 1;
    for (size_t i = 0; i < self->count; i++) {
        const tn_decoder_step *step = &self->steps[i];
        if (step->type == TN_DECODE_REPLACE) {
            const size_t added = step->content.length;
            growth *= step->pattern.regex
                          ? added + 1
                          : TN_MAX(TN_DIVIDE_UP(added, step->pattern.literal.length), 1);
        }
        if (growth > MAX_GROWTH) {
            return TN_FAIL(error, TINE_UNSUPPORTED,
                           "decoder: its steps can make a text over %d times longer", MAX_GROWTH);
        }
    }
    return TINE_OK;
}

tine_status tn_decoder_load(tn_decoder *self, const tn_json *root, tine_error *error) {
    static const char *const types[] = {
        [TN_DECODE_BYTE_LEVEL] = "ByteLevel",
        [TN_DECODE_BYTE_FALLBACK] = "ByteFallback",
        [TN_DECODE_WORDPIECE] = "WordPiece",
        [TN_DECODE_METASPACE] = "Metaspace",
        [TN_DECODE_REPLACE] = "Replace",
        [TN_DECODE_FUSE] = "Fuse",
        [TN_DECODE_STRIP] = "Strip",
        [TN_DECODE_WORD_SUFFIX] = "BPEDecoder",
        NULL,
    };
    static const tn_part_syntax syntax = {"decoder", "decoders", types, read_step};
    if (!tn_json_get(root, syntax.key)) {
        return read_step(self, TN_DECODE_JOIN_WITH_SPACES, NULL, error);
    }
    TN_TRY(tn_field_steps(self, root, &syntax, error));
    return check_growth(self, error);
}

void tn_decoder_free(tn_decoder *self) {
    for (size_t i = 0; i < self->count; i++) {
        tn_pattern_free(&self->steps[i].pattern);
    }
    free(self->steps);
    tn_arena_free(&self->strings);
}
