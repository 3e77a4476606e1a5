/* Lowers the post-processor to a frame of ids. */
#include "text/tokenizer/post_processor.h"

#include <stdlib.h>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/model.h"

enum {
    MAX_FRAME_TOKENS = 1024
};

/* Each step builds a new frame around that of the steps before it. */
typedef struct framer {
    const tn_vocabulary *vocabulary;
    tn_tokens inner;
    tn_tokens outer;
} framer;

static tine_status put_id(framer *f, const tn_json *json, const char *name, tine_error *error) {
    int32_t id = 0;
    TN_TRY(tn_field_index(&id, json, f->vocabulary->size, name, error));
    if (f->outer.count >= MAX_FRAME_TOKENS) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "it adds over %d tokens", MAX_FRAME_TOKENS);
    }
    return tn_tokens_push(&f->outer, id, error);
}

static tine_status put_text(framer *f, tine_error *error) {
    for (size_t i = 0; i < f->inner.count; i++) {
        TN_TRY(tn_tokens_push(&f->outer, f->inner.ids[i], error));
    }
    return TINE_OK;
}

/* Puts the id of a field such as "cls": ["[CLS]", 101]. */
static tine_status put_named(framer *f, const tn_json *step, const char *key, tine_error *error) {
    const tn_json *pair = NULL;
    TN_TRY(tn_field_require(&pair, step, key, TN_JSON_ARRAY, error));
    if (pair->count != 2) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s must be a token and its id", key);
    }
    return put_id(f, &pair->items[1], key, error);
}

static tine_status put_special(framer *f, const tn_json *step, const tn_json *piece,
                               tine_error *error) {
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
        TN_TRY(put_id(f, &ids->items[i], "an id in special_tokens", error));
    }
    return TINE_OK;
}

static tine_status put_template(framer *f, const tn_json *step, tine_error *error) {
    const tn_json *pieces = NULL;
    TN_TRY(tn_field_require(&pieces, step, "single", TN_JSON_ARRAY, error));
    int texts = 0;
    for (uint32_t i = 0; i < pieces->count && texts <= 1; i++) {
        const tn_json *sequence = tn_json_get(&pieces->items[i], "Sequence");
        const tn_json *special = tn_json_get(&pieces->items[i], "SpecialToken");
        if (sequence) {
            TN_TRY(tn_field_choice(&(int){0}, sequence, "id", (const char *[]){"A", NULL}, error));
            TN_TRY(put_text(f, error));
            texts++;
        } else if (special) {
            TN_TRY(put_special(f, step, special, error));
        } else {
            return TN_FAIL(error, TINE_BAD_FILE, "single[%u] is no Sequence or SpecialToken", i);
        }
    }
    return texts == 1 ? TINE_OK : TN_FAIL(error, TINE_BAD_FILE, "single must hold the text once");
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
    if (type == TEMPLATE) {
        TN_TRY(put_template(f, step, error));
    } else {
        TN_TRY(put_named(f, step, "cls", error));
        TN_TRY(put_text(f, error));
        TN_TRY(put_named(f, step, "sep", error));
    }
    free(f->inner.ids);
    f->inner = f->outer;
    f->outer = (tn_tokens){0};
    return TINE_OK;
}

tine_status tn_post_processor_load(tn_tokens *frame, const tn_vocabulary *vocabulary,
                                   const tn_json *root, tine_error *error) {
    static const char *const types[] = {
        [TEMPLATE] = "TemplateProcessing",
        [BERT] = "BertProcessing",
        [ROBERTA] = "RobertaProcessing",
        [BYTE_LEVEL] = "ByteLevel",
        NULL,
    };
    static const tn_part_syntax syntax = {"post_processor", "processors", types, read_step};
    framer f = {.vocabulary = vocabulary};
    TN_TRY(tn_tokens_push(&f.inner, TN_FRAME_TEXT, error));
    const tine_status status = tn_field_steps(&f, root, &syntax, error);
    free(f.outer.ids);
    *frame = f.inner;
    return status;
}
