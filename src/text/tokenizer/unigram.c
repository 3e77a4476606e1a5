/* Unigram: the pieces whose scores have the highest sum, found by the Viterbi algorithm. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/model.h"
#include "text/tokenizer/unicode.h"

#define UNKNOWN_PENALTY 10.0 /* below the lowest score */

enum {
    MOST_EXACT_PLACES = 22
}; /* 1e22 is the last power of ten that a double holds */

typedef unsigned __int128 wide;

typedef struct unigram {
    tn_trie trie;
    double *scores;
    double unknown_score;
} unigram;

/* The tokenizers library reads a number as its digits, rounded to a double, over a power of ten.
 * With 17 digits that can be off in the last place, which then settles ties such as "aa" + "a"
 * against "a" + "aa". This finds the digits again: files hold the fewest that identify a number. */
static double as_the_library_reads(double score) {
    int exponent = 0;
    const uint64_t mantissa = (uint64_t)ldexp(frexp(fabs(score), &exponent), DBL_MANT_DIG);
    const int shift = DBL_MANT_DIG - exponent; /* |score| is mantissa / 2^shift */
    if (shift <= 0 || shift >= 128) {
        return score;
    }
    const wide one = (wide)1 << shift;
    wide power = 1;
    for (int places = 0; places <= MOST_EXACT_PLACES; places++, power *= 10) {
        const wide scaled = mantissa * power;
        const wide rest = scaled & (one - 1);
        if (2 * TN_MIN(rest, one - rest) < power) {
            const uint64_t digits = (uint64_t)(scaled >> shift);
            const bool rounds_up = 2 * rest > one || (2 * rest == one && digits % 2 == 1);
            return copysign((double)(digits + rounds_up) / (double)power, score);
        }
    }
    return score;
}

static tine_status read_piece(tn_word_model *model, const tn_json *piece, int32_t id,
                              tine_error *error) {
    unigram *self = model->state;
    if (piece->kind != TN_JSON_ARRAY || piece->count != 2 ||
        piece->items[0].kind != TN_JSON_STRING ||
        !tn_json_number(&self->scores[id], &piece->items[1]) || !isfinite(self->scores[id])) {
        return TN_FAIL(error, TINE_BAD_FILE, "expected a token and its score");
    }
    self->scores[id] = as_the_library_reads(self->scores[id]);
    self->unknown_score = TN_MIN(self->unknown_score, self->scores[id] - UNKNOWN_PENALTY);
    return tn_vocabulary_add(&model->vocabulary, piece->items[0].string, id, TN_TOKEN_IN_MODEL,
                             error);
}

static tine_status load(tn_word_model *model, const tn_json *json, tine_error *error) {
    const tn_json *vocab = NULL;
    TN_TRY(tn_field_require(&vocab, json, "vocab", TN_JSON_ARRAY, error));
    unigram *self = model->state = calloc(1, sizeof *self);
    if (!self) {
        return TN_FAIL_MEMORY(error);
    }
    self->unknown_score = INFINITY;
    self->scores = calloc(vocab->count + 1, sizeof *self->scores);
    if (!self->scores) {
        return TN_FAIL_MEMORY(error);
    }
    const int32_t count = (int32_t)vocab->count;
    for (int32_t id = 0; id < count; id++) {
        const tine_status status = read_piece(model, &vocab->items[id], id, error);
        if (status != TINE_OK) {
            tn_error_prefix(error, "vocab[%d]", id);
            return status;
        }
    }
    const tn_json *unknown = tn_json_get(json, "unk_id");
    if (unknown) {
        TN_TRY(tn_field_index(&model->unknown_id, unknown, count, "unk_id", error));
    }
    TN_TRY(tn_word_model_read_byte_fallback(model, json, error));
    return tn_word_model_build_trie(&self->trie, model, error);
}

static void free_state(void *state) {
    unigram *self = state;
    tn_trie_free(&self->trie);
    free(self->scores);
    free(self);
}

/* The best path that ends at one byte of the word, and its last piece. */
typedef struct path {
    double score;
    int32_t id;
    uint16_t length;      /* 0 until there is a path */
    uint16_t next_length; /* of the following piece, on the path that won */
} path;

static void offer(path *paths, size_t start, size_t end, int32_t id, double score) {
    score += paths[start].score;
    if (paths[end].length == 0 || score > paths[end].score) {
        paths[end] = (path){.score = score, .id = id, .length = (uint16_t)(end - start)};
    }
}

static void find_paths(path *paths, const tn_word_job *job, tn_str word) {
    const unigram *self = job->model->state;
    memset(paths, 0, (word.length + 1) * sizeof *paths);
    for (size_t start = 0; start < word.length;) {
        const size_t next = start + tn_char_length(word.data[start]);
        bool known = false;
        tn_trie_walk walk = {.node = TN_TRIE_ROOT, .at = start};
        while (tn_trie_next(&walk, &self->trie, word)) {
            if (tn_word_job_allows(job, walk.value)) {
                offer(paths, start, walk.at, walk.value, self->scores[walk.value]);
                known = known || walk.at == next;
            }
        }
        if (!known) {
            offer(paths, start, next, job->model->unknown_id, self->unknown_score);
        }
        start = next;
    }
    for (size_t end = word.length; end > 0; end -= paths[end].length) {
        paths[end - paths[end].length].next_length = paths[end].length;
    }
}

/* Neighbouring unknown pieces count as one. */
static tine_status push_unknown_run(tn_word_job *job, tn_str run) {
    const tn_word_model *model = job->model;
    const int32_t id = tn_vocabulary_find_in_model(&model->vocabulary, run);
    if (tn_word_job_allows(job, id)) {
        return tn_tokens_push(job->out, id, job->error);
    }
    if (!tn_word_model_has_bytes(model, run)) {
        return tn_word_job_push_unknown(job, run);
    }
    for (size_t i = 0; i < run.length; i++) {
        TN_TRY(tn_tokens_push(job->out, model->byte_ids[(uint8_t)run.data[i]], job->error));
    }
    return TINE_OK;
}

static tine_status encode(tn_word_job *job, tn_str word) {
    path *paths = tn_word_job_room(&job->cells, word.length + 1, sizeof *paths);
    if (!paths) {
        return TN_FAIL_MEMORY(job->error);
    }
    find_paths(paths, job, word);
    const int32_t unknown = job->model->unknown_id;
    for (size_t start = 0; start < word.length;) {
        size_t end = start + paths[start].next_length;
        if (paths[end].id != unknown) {
            TN_TRY(tn_tokens_push(job->out, paths[end].id, job->error));
        } else {
            while (end < word.length && paths[end + paths[end].next_length].id == unknown) {
                end += paths[end].next_length;
            }
            TN_TRY(push_unknown_run(job, tn_slice(word, start, end)));
        }
        start = end;
    }
    return TINE_OK;
}

const tn_word_model_kind tn_unigram = {load, encode, free_state};
