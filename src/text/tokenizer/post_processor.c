/* Lowers the post-processor to frames of ids. */
#include "text/tokenizer/post_processor.h"

#include <stdlib.h>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/model.h"

enum {
    MAX_FRAME_TOKENS = 1024
};

/* Each step builds a new frame around that of the steps before it. Only one can frame a pair. */
typedef struct framer {
    const tn_vocabulary *vocabulary;
    tn_frames inner;
    tn_frames outer;
    bool is_first;
} framer;

static tine_status put(tn_frame *frame, int32_t id, int32_t segment, tine_error *error) {
    if (frame->tokens.count >= MAX_FRAME_TOKENS) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "it adds over %d tokens", MAX_FRAME_TOKENS);
    }
    TN_TRY(tn_tokens_push(&frame->tokens, id, error));
    return tn_tokens_push(&frame->segments, segment, error);
}

static tine_status put_text(framer *f, int32_t segment, tine_error *error) {
    const tn_tokens *inner = &f->inner.single.tokens;
    for (size_t i = 0; i < inner->count; i++) {
        TN_TRY(put(&f->outer.single, inner->ids[i], segment, error));
    }
    return TINE_OK;
}

/* The id of a field such as "cls": ["[CLS]", 101]. */
static tine_status read_named(int32_t *id, const framer *f, const tn_json *step, const char *key,
                              tine_error *error) {
    const tn_json *pair = NULL;
    TN_TRY(tn_field_require(&pair, step, key, TN_JSON_ARRAY, error));
    if (pair->count != 2) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s must be a token and its id", key);
    }
    return tn_field_index(id, &pair->items[1], f->vocabulary->size, key, error);
}

/* RoBERTa has two separators between a pair, and one segment. */
static tine_status put_named(framer *f, const tn_json *step, bool is_roberta, tine_error *error) {
    int32_t start = 0;
    int32_t end = 0;
    TN_TRY(read_named(&start, f, step, "cls", error));
    TN_TRY(read_named(&end, f, step, "sep", error));
    TN_TRY(put(&f->outer.single, start, 0, error));
    TN_TRY(put_text(f, 0, error));
    TN_TRY(put(&f->outer.single, end, 0, error));
    const int32_t pair[] = {start, TN_FRAME_TEXT, end, end, TN_FRAME_SECOND_TEXT, end};
    for (size_t i = 0; f->is_first && i < TN_COUNT(pair); i++) {
        if (is_roberta || i != 3) {
            TN_TRY(put(&f->outer.pair, pair[i], !is_roberta && i > 3, error));
        }
    }
    return TINE_OK;
}

static tine_status put_special(tn_frame *frame, const framer *f, const tn_json *step,
                               const tn_json *piece, int32_t segment, tine_error *error) {
    const tn_json *name = NULL;
    TN_TRY(tn_field_require(&name, piece, "id", TN_JSON_STRING, error));
    const tn_json *special = tn_json_get(tn_json_get(step, "special_tokens"), name->string.data);
    if (!special) {
        return TN_FAIL(error, TINE_BAD_FILE, "special_tokens lacks \"%.*s\"",
                       TN_STR_ARGS(name->string));
    }
    const tn_json *ids = NULL;
    TN_TRY(tn_field_require(&ids, special, "ids", TN_JSON_ARRAY, error));
    for (uint32_t i = 0; i < ids->count; i++) {
        int32_t id = 0;
        TN_TRY(tn_field_index(&id, &ids->items[i], f->vocabulary->size, "an id in special_tokens",
                              error));
        TN_TRY(put(frame, id, segment, error));
    }
    return TINE_OK;
}

/* Counts how often each text is in the template. */
static tine_status put_template(int uses[2], framer *f, const tn_json *step, bool is_pair,
                                tine_error *error) {
    const char *key = is_pair ? "pair" : "single";
    const char *const texts[] = {"A", is_pair ? "B" : NULL, NULL};
    tn_frame *frame = is_pair ? &f->outer.pair : &f->outer.single;
    const tn_json *pieces = NULL;
    TN_TRY(tn_field_require(&pieces, step, key, TN_JSON_ARRAY, error));
    for (uint32_t i = 0; i < pieces->count && uses[0] <= 1; i++) {
        const tn_json *sequence = tn_json_get(&pieces->items[i], "Sequence");
        const tn_json *piece = sequence ? sequence : tn_json_get(&pieces->items[i], "SpecialToken");
        const tn_json *type = tn_json_get(piece, "type_id");
        int32_t segment = 0;
        int text = 0;
        if (!piece) {
            return TN_FAIL(error, TINE_BAD_FILE, "%s[%u] is no Sequence or SpecialToken", key, i);
        }
        if (type) {
            TN_TRY(tn_field_index(&segment, type, INT32_MAX, "type_id", error));
        }
        if (!sequence) {
            TN_TRY(put_special(frame, f, step, piece, segment, error));
            continue;
        }
        TN_TRY(tn_field_choice(&text, sequence, "id", texts, error));
        uses[text]++;
        TN_TRY(is_pair ? put(frame, text ? TN_FRAME_SECOND_TEXT : TN_FRAME_TEXT, segment, error)
                       : put_text(f, segment, error));
    }
    return TINE_OK;
}

/* A template for pairs that is of no use spoils only pairs. */
static tine_status put_templates(framer *f, const tn_json *step, tine_error *error) {
    int in_single[2] = {0};
    int in_pair[2] = {0};
    TN_TRY(put_template(in_single, f, step, false, error));
    if (in_single[0] != 1) {
        return TN_FAIL(error, TINE_BAD_FILE, "single must hold the text once");
    }
    const tine_status status = f->is_first ? put_template(in_pair, f, step, true, NULL) : TINE_OK;
    if (status != TINE_OK || in_pair[0] != 1 || in_pair[1] != 1) {
        f->outer.pair.tokens.count = 0;
    }
    return status == TINE_OUT_OF_MEMORY ? TN_FAIL_MEMORY(error) : TINE_OK;
}

enum {
    TEMPLATE,
    BERT,
    ROBERTA,
    BYTE_LEVEL
};

static tine_status read_step(void *part, int type, const tn_json *step, tine_error *error) {
    framer *f = part;
    if (type == BYTE_LEVEL) {
        return TINE_OK; /* it changes only offsets */
    }
    TN_TRY(type == TEMPLATE ? put_templates(f, step, error)
                            : put_named(f, step, type == ROBERTA, error));
    tn_frames_free(&f->inner);
    *f = (framer){f->vocabulary, .inner = f->outer};
    return TINE_OK;
}

static tine_status put_bare_texts(tn_frames *frames, tine_error *error) {
    TN_TRY(put(&frames->single, TN_FRAME_TEXT, 0, error));
    TN_TRY(put(&frames->pair, TN_FRAME_TEXT, 0, error));
    return put(&frames->pair, TN_FRAME_SECOND_TEXT, 1, error);
}

tine_status tn_post_processor_load(tn_frames *frames, const tn_vocabulary *vocabulary,
                                   const tn_json *root, tine_error *error) {
    static const char *const types[] = {
        [TEMPLATE] = "TemplateProcessing",
        [BERT] = "BertProcessing",
        [ROBERTA] = "RobertaProcessing",
        [BYTE_LEVEL] = "ByteLevel",
        NULL,
    };
    static const tn_part_syntax syntax = {"post_processor", "processors", types, read_step};
    framer f = {.vocabulary = vocabulary, .is_first = true};
    tine_status status = put_bare_texts(&f.inner, error);
    if (status == TINE_OK) {
        status = tn_field_steps(&f, root, &syntax, error);
    }
    tn_frames_free(&f.outer);
    *frames = f.inner;
    return status;
}

void tn_frames_free(tn_frames *frames) {
    free(frames->single.tokens.ids);
    free(frames->single.segments.ids);
    free(frames->pair.tokens.ids);
    free(frames->pair.segments.ids);
}
