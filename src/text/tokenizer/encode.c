/* Takes a text through the pipeline: added tokens, normaliser, added tokens again, pre-tokenizer,
 * model and frame. */
#include <stdlib.h>
#include <xxhash.h>

#include "text/tokenizer/parts.h"

enum {
    TEXT_BYTES_PER_MEMO = 16,
    FEWEST_MEMOS = 16,
    MOST_MEMOS = 1 << 15,
};

/* A word that this call has encoded, and where in the output its ids are. Memos last one call, so
 * the tokenizer stays immutable and no text outlives its request. */
typedef struct memo {
    uint32_t first;
    uint8_t count;
    uint8_t length;
    bool bars_control;
    char word[25];
} memo;

typedef struct encoder {
    const tn_tokenizer *tokenizer;
    tn_normalizer_scratch scratch;
    tn_pre_job pre_job;
    tn_word_job word_job;
    tn_buffer spelt;
    memo *memos; /* a word has one place, and evicts what was there */
    size_t memo_mask;
    size_t enough; /* the output's count from which words are passed over */
    bool has_enough;
    tine_error *error;
} encoder;

static tine_status run_model(encoder *e, tn_str word) {
    if (e->tokenizer->pre_tokenizer.spells_bytes) {
        char *spelt = tn_word_job_room(&e->spelt, word.length, 2);
        if (!spelt) {
            return TN_FAIL_MEMORY(e->error);
        }
        word = (tn_str){spelt, tn_bytes_spell(spelt, word)};
    }
    return e->tokenizer->model.kind->encode(&e->word_job, word);
}

static tine_status look_up_word(encoder *e, tn_str word) {
    if (word.length > sizeof e->memos->word) {
        return run_model(e, word);
    }
    tn_tokens *out = e->word_job.out;
    memo *seen = &e->memos[XXH3_64bits(word.data, word.length) & e->memo_mask];
    if (tn_str_equal((tn_str){seen->word, seen->length}, word) &&
        seen->bars_control == e->word_job.bars_control) {
        for (size_t i = 0; i < seen->count; i++) {
            TN_TRY(tn_tokens_push(out, out->ids[seen->first + i], e->error));
        }
        return TINE_OK;
    }
    const size_t first = out->count;
    TN_TRY(run_model(e, word));
    if (first <= UINT32_MAX && out->count - first <= UINT8_MAX) {
        seen->first = (uint32_t)first;
        seen->count = (uint8_t)(out->count - first);
        seen->length = (uint8_t)word.length;
        seen->bars_control = e->word_job.bars_control;
        memcpy(seen->word, word.data, word.length);
    }
    return TINE_OK;
}

static tine_status encode_word(void *user, tn_str word) {
    encoder *e = user;
    const tine_status status = e->has_enough ? TINE_OK : look_up_word(e, word);
    e->has_enough = e->word_job.out->count >= e->enough;
    return status;
}

/* Emits the tokens of `set` that are in `text`, and has `encode_rest` deal with what is between. */
static tine_status split_at_added(encoder *e, const tn_added_set *set, tn_traced text,
                                  tine_status (*encode_rest)(encoder *, tn_traced)) {
    tn_added_search search = {
        .set = set, .text = text, .matcher = &e->scratch.matcher, .error = e->error};
    for (;;) {
        tn_traced before;
        int32_t id = -1;
        TN_TRY(tn_added_next(&before, &id, &search));
        TN_TRY(encode_rest(e, before));
        if (id < 0 || e->has_enough) {
            return TINE_OK;
        }
        TN_TRY(tn_tokens_push(e->word_job.out, id, e->error));
    }
}

static tine_status encode_normalized(encoder *e, tn_traced text) {
    return tn_pre_tokenize(&e->pre_job, text);
}

static tine_status encode_raw(encoder *e, tn_traced text) {
    const tn_added_set *added = &e->tokenizer->added.normalized;
    /* The template's own control tokens are split off before the model runs, so the model can be
     * barred from them in the whole of a stretch that holds any part of a message. */
    e->word_job.bars_control = tn_traced_touches_message(text, 0, text.text.length);
    if (!e->word_job.bars_control || !added->has_control) {
        text.from_message = NULL; /* spares the normaliser from tracing each byte */
    }
    TN_TRY(tn_normalize(&text, &e->tokenizer->normalizer, &e->scratch, e->error));
    return split_at_added(e, added, text, encode_normalized);
}

static tine_status encode_framed(encoder *e, const tn_encode_input *input) {
    const tn_traced text = {
        .text = input->text.length > 0 ? input->text : tn_str_of(""),
        .lead = input->text.length > 0 ? tn_char_length(input->text.data[0]) : 0,
        .from_message = input->from_message,
    };
    const tn_tokens *frame = &e->tokenizer->frames.single.tokens;
    for (size_t i = 0; i < frame->count; i++) {
        if (frame->ids[i] == TN_FRAME_TEXT) {
            TN_TRY(split_at_added(e, &e->tokenizer->added.raw, text, encode_raw));
        } else if (input->post_process) {
            TN_TRY(tn_tokens_push(e->word_job.out, frame->ids[i], e->error));
        }
    }
    return TINE_OK;
}

tine_status tn_tokenizer_encode(tn_tokens *out, const tn_tokenizer *tokenizer,
                                const tn_encode_input *input, tine_error *error) {
    TN_TRY(tn_utf8_check(input->text, "the text", error));
    size_t memo_count = FEWEST_MEMOS;
    while (memo_count < MOST_MEMOS && memo_count * TEXT_BYTES_PER_MEMO < input->text.length) {
        memo_count *= 2;
    }
    encoder e = {
        .tokenizer = tokenizer,
        .scratch = {.lowers_first = input->lower_case},
        .pre_job = {.pre_tokenizer = &tokenizer->pre_tokenizer,
                    .take_word = encode_word,
                    .user = &e,
                    .matcher = &e.scratch.matcher,
                    .error = error},
        .word_job = {.model = &tokenizer->model, .out = out, .error = error},
        .memos = calloc(memo_count, sizeof *e.memos),
        .memo_mask = memo_count - 1,
        .enough = input->enough ? out->count + input->enough : SIZE_MAX,
        .error = error,
    };
    const size_t count_before = out->count;
    const tine_status status = e.memos ? encode_framed(&e, input) : TN_FAIL_MEMORY(error);
    if (status != TINE_OK) {
        out->count = count_before;
    }
    free(e.memos);
    tn_buffer_free(&e.spelt);
    tn_word_job_free(&e.word_job);
    tn_pre_job_free(&e.pre_job);
    tn_normalizer_scratch_free(&e.scratch);
    return status;
}
