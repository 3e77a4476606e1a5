/* Byte-pair encoding: a word's characters are merged in pairs, lowest rank first, then leftmost. */
#include <stdlib.h>

#include "text/tokenizer/fields.h"
#include "text/tokenizer/model.h"
#include "text/tokenizer/unicode.h"

#define NO_MERGE UINT32_MAX
#define NO_CELL UINT32_MAX

enum {
    DIRECT_CODES = 0x800, /* characters whose ids are kept in an array */
    SHORT_RUN = 32,       /* up to here, searching for the best pair beats keeping a heap */
    JOINT_BITS = 19,
    LONGEST_SCORED = 256, /* bytes of a token that others merge into by its score */
};

typedef struct merge {
    uint32_t rank; /* or NO_MERGE */
    int32_t id;
} merge;

typedef struct merge_slot {
    uint64_t pair; /* 0 in an empty slot */
    merge merge;
} merge_slot;

typedef struct bpe {
    merge_slot *slots;
    size_t slot_count;
    uint64_t seed;
    tn_buffer prefix;   /* before each character but a word's first */
    tn_buffer suffix;   /* after its last */
    bool names_unknown; /* without an unknown token, unknown characters are dropped */
    bool fuse_unknown;
    bool ignore_merges;
    int32_t char_ids[DIRECT_CODES];
    /* A hashed set of the pairs of characters that some merge joins. */
    uint8_t joints[(1 << JOINT_BITS) / 8];
} bpe;

static uint64_t pair_of(int32_t left, int32_t right) {
    return (uint64_t)(left + 1) << 32 | (uint32_t)right;
}

static uint32_t hash_pair(uint64_t pair) {
    const uint64_t mixed = pair * 0x9e3779b97f4a7c15;
    return (uint32_t)((mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15 >> 32);
}

/* The slot that holds `pair`, or the empty one where it would go. */
static merge_slot *slot_for(const bpe *self, uint64_t pair) {
    size_t at = (uint64_t)hash_pair(pair ^ self->seed) * self->slot_count >> 32;
    while (self->slots[at].pair != pair && self->slots[at].pair != 0) {
        at = at + 1 < self->slot_count ? at + 1 : 0;
    }
    return &self->slots[at];
}

/* Hashes the two characters that meet where one token follows another. */
static uint32_t joint_of(const tn_vocabulary *vocabulary, int32_t left_id, int32_t right_id) {
    const tn_str left = tn_vocabulary_spelling(vocabulary, left_id);
    const tn_str right = tn_vocabulary_spelling(vocabulary, right_id);
    if (left.length == 0 || right.length == 0) {
        return 0;
    }
    const int32_t last = tn_char_next(left, &(size_t){tn_char_start(left, left.length)});
    return hash_pair(pair_of(last, tn_char_next(right, &(size_t){0}))) >> (32 - JOINT_BITS);
}

/* Loading */

/* A merge is written ["a", "b"] or, in older files, "a b". */
static tine_status read_halves(tn_str halves[2], const tn_json *json, tine_error *error) {
    if (json->kind == TN_JSON_ARRAY && json->count == 2) {
        for (int i = 0; i < 2; i++) {
            TN_TRY(tn_field_expect(&json->items[i], TN_JSON_STRING, "a token", error));
            halves[i] = json->items[i].string;
        }
        return TINE_OK;
    }
    const char *space =
        json->kind == TN_JSON_STRING ? memchr(json->string.data, ' ', json->string.length) : NULL;
    if (!space) {
        return TN_FAIL(error, TINE_BAD_FILE, "expected two tokens");
    }
    halves[0] = (tn_str){json->string.data, (size_t)(space - json->string.data)};
    halves[1] = tn_str_after(json->string, halves[0].length + 1);
    return TINE_OK;
}

static tine_status reserve_merges(tn_word_model *model, size_t count, tine_error *error) {
    bpe *self = model->state;
    self->seed = model->vocabulary.seed;
    self->slot_count = 2 * count + 1;
    self->slots = calloc(self->slot_count, sizeof *self->slots);
    return self->slots ? TINE_OK : TN_FAIL_MEMORY(error);
}

static void add_merge(tn_word_model *model, int32_t left, int32_t right, merge result) {
    bpe *self = model->state;
    const uint64_t pair = pair_of(left, right);
    *slot_for(self, pair) = (merge_slot){pair, result};
    const uint32_t joint = joint_of(&model->vocabulary, left, right);
    self->joints[joint / 8] |= 1 << joint % 8;
}

static tine_status read_merge(tn_word_model *model, const tn_json *json, uint32_t rank,
                              tn_buffer *joined, tine_error *error) {
    bpe *self = model->state;
    tn_str tokens[3];
    TN_TRY(read_halves(tokens, json, error));
    tn_buffer_truncate(joined, 0);
    tn_buffer_append(joined, tokens[0]);
    tn_buffer_append(joined,
                     tn_str_after(tokens[1], TN_MIN(self->prefix.length, tokens[1].length)));
    if (joined->failed) {
        return TN_FAIL_MEMORY(error);
    }
    tokens[2] = tn_buffer_str(joined);
    int32_t ids[3];
    for (int i = 0; i < 3; i++) {
        ids[i] = tn_vocabulary_find(&model->vocabulary, tokens[i]);
        if (ids[i] < 0) {
            return TN_FAIL(error, TINE_BAD_FILE, "\"%.*s\" is not in the vocabulary",
                           TN_STR_ARGS(tokens[i]));
        }
    }
    add_merge(model, ids[0], ids[1], (merge){rank, ids[2]});
    return TINE_OK;
}

static tine_status read_merges(tn_word_model *model, const tn_json *json, tine_error *error) {
    const tn_json *merges = NULL;
    TN_TRY(tn_field_require(&merges, json, "merges", TN_JSON_ARRAY, error));
    TN_TRY(reserve_merges(model, merges->count, error));
    tn_buffer joined = {0};
    tine_status status = TINE_OK;
    for (uint32_t i = 0; status == TINE_OK && i < merges->count; i++) {
        const tn_json *item = &merges->items[i];
        if (item->kind == TN_JSON_STRING &&
            tn_str_starts_with(item->string, tn_str_of("#version"))) {
            continue; /* the first line of a merges.txt */
        }
        status = read_merge(model, item, i, &joined, error);
        if (status != TINE_OK) {
            tn_error_prefix(error, "merges[%u]", i);
        }
    }
    tn_buffer_free(&joined);
    return status;
}

/* The bits of a float, turned so that a higher score is a lower rank. Equal scores tie. */
static uint32_t rank_of_score(const tn_json *json) {
    double number = 0;
    tn_json_number(&number, json);
    const float score = (float)number + 0.0f; /* not -0 */
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? TN_MIN(bits, NO_MERGE - 1) : bits ^ INT32_MAX;
}

/* Counts the ways to cut a token into two others, and adds each as a merge once there is room. */
static size_t cut_tokens(tn_word_model *model, const tn_json *scores) {
    const tn_vocabulary *vocabulary = &model->vocabulary;
    const bpe *self = model->state;
    size_t count = 0;
    for (int32_t id = 0; id < TN_MIN(vocabulary->size, (int32_t)scores->count); id++) {
        const tn_str token = tn_vocabulary_spelling(vocabulary, id);
        for (size_t cut = 1; cut < token.length && token.length <= LONGEST_SCORED; cut++) {
            const int32_t left = tn_vocabulary_find(vocabulary, (tn_str){token.data, cut});
            const int32_t right =
                left < 0 ? -1 : tn_vocabulary_find(vocabulary, tn_str_after(token, cut));
            count += right >= 0;
            if (right >= 0 && self->slots) {
                add_merge(model, left, right, (merge){rank_of_score(&scores->items[id]), id});
            }
        }
    }
    return count;
}

static tine_status read_options(tn_word_model *model, const tn_json *json, tine_error *error) {
    bpe *self = model->state;
    const tn_json *dropout = tn_json_get(json, "dropout");
    double chance = 0;
    if (dropout && (!tn_json_number(&chance, dropout) || chance != 0)) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "dropout is for training; set it to null");
    }
    tn_str prefix = {0};
    tn_str suffix = {0};
    tn_str unknown = {0};
    TN_TRY(tn_field_optional_text(&prefix, json, "continuing_subword_prefix", error));
    TN_TRY(tn_field_optional_text(&suffix, json, "end_of_word_suffix", error));
    TN_TRY(tn_field_optional_text(&unknown, json, "unk_token", error));
    TN_TRY(tn_field_flag(&self->fuse_unknown, json, "fuse_unk", error));
    TN_TRY(tn_field_flag(&self->ignore_merges, json, "ignore_merges", error));
    self->names_unknown = unknown.data != NULL;
    model->unknown_id = unknown.data ? tn_vocabulary_find(&model->vocabulary, unknown) : -1;
    tn_buffer_append(&self->prefix, prefix);
    tn_buffer_append(&self->suffix, suffix);
    return self->prefix.failed || self->suffix.failed ? TN_FAIL_MEMORY(error) : TINE_OK;
}

static tine_status load(tn_word_model *model, const tn_json *json, tine_error *error) {
    bpe *self = model->state = calloc(1, sizeof *self);
    if (!self) {
        return TN_FAIL_MEMORY(error);
    }
    TN_TRY(tn_word_model_read_ids(model, json, error));
    TN_TRY(tn_word_model_read_byte_fallback(model, json, error));
    TN_TRY(read_options(model, json, error));
    memset(self->char_ids, -1, sizeof self->char_ids);
    for (int32_t id = 0; id < model->vocabulary.size; id++) {
        const tn_str token = tn_vocabulary_spelling(&model->vocabulary, id);
        if (token.length > 0 && token.length <= 2 && token.length == tn_char_length(*token.data)) {
            self->char_ids[tn_char_next(token, &(size_t){0})] = id;
        }
    }
    const tn_json *scores = tn_json_get(json, "scores");
    if (tn_json_get(json, "merges") || !tn_json_is(scores, TN_JSON_ARRAY)) {
        return read_merges(model, json, error);
    }
    TN_TRY(reserve_merges(model, cut_tokens(model, scores), error));
    cut_tokens(model, scores);
    return TINE_OK;
}

static void free_state(void *state) {
    bpe *self = state;
    free(self->slots);
    tn_buffer_free(&self->prefix);
    tn_buffer_free(&self->suffix);
    free(self);
}

/* Merging. Each function merges `ids` in place and returns how many are left. */

static merge merge_of(const tn_word_job *job, int32_t left, int32_t right) {
    const merge_slot *slot = slot_for(job->model->state, pair_of(left, right));
    return slot->pair && tn_word_job_allows(job, slot->merge.id) ? slot->merge
                                                                 : (merge){NO_MERGE, -1};
}

static size_t merge_by_search(const tn_word_job *job, int32_t *ids, size_t count) {
    merge with_next[SHORT_RUN];
    for (size_t i = 0; i + 1 < count; i++) {
        with_next[i] = merge_of(job, ids[i], ids[i + 1]);
    }
    while (count > 1) {
        uint64_t lowest = UINT64_MAX;
        for (size_t i = 0; i + 1 < count; i++) {
            lowest = TN_MIN(lowest, (uint64_t)with_next[i].rank << 32 | i);
        }
        if (lowest >> 32 == NO_MERGE) {
            break;
        }
        const size_t best = (uint32_t)lowest;
        ids[best] = with_next[best].id;
        count--;
        for (size_t i = best + 1; i < count; i++) {
            ids[i] = ids[i + 1];
            with_next[i - 1] = with_next[i];
        }
        if (best > 0) {
            with_next[best - 1] = merge_of(job, ids[best - 1], ids[best]);
        }
        if (best + 1 < count) {
            with_next[best] = merge_of(job, ids[best], ids[best + 1]);
        }
    }
    return count;
}

typedef struct cell {
    uint32_t previous;
    uint32_t next;
    merge with_next;
} cell;

/* A binary heap of ranks, each with its cell's index in the low half. */
typedef struct heap {
    uint64_t *keys;
    size_t count;
} heap;

static void heap_place(heap *queue, size_t hole, uint64_t key) {
    while (hole > 0 && key < queue->keys[(hole - 1) / 2]) {
        queue->keys[hole] = queue->keys[(hole - 1) / 2];
        hole = (hole - 1) / 2;
    }
    queue->keys[hole] = key;
}

static uint64_t heap_pop(heap *queue) {
    const uint64_t lowest = queue->keys[0];
    const uint64_t last = queue->keys[--queue->count];
    size_t hole = 0;
    for (size_t child = 1; child < queue->count; child = 2 * hole + 1) {
        child += queue->keys[child + 1] < queue->keys[child];
        queue->keys[hole] = queue->keys[child];
        hole = child;
    }
    heap_place(queue, hole, last);
    return lowest;
}

static void offer(heap *queue, const tn_word_job *job, cell *cells, const int32_t *ids,
                  uint32_t at) {
    const uint32_t next = cells[at].next;
    cells[at].with_next =
        next == NO_CELL ? (merge){NO_MERGE, -1} : merge_of(job, ids[at], ids[next]);
    if (cells[at].with_next.rank != NO_MERGE) {
        heap_place(queue, queue->count++, (uint64_t)cells[at].with_next.rank << 32 | at);
    }
}

/* Returns 0 if memory is short. */
static size_t merge_by_heap(tn_word_job *job, int32_t *ids, size_t count) {
    cell *cells = tn_word_job_room(&job->cells, count, sizeof *cells);
    /* Each merge takes one key out and puts at most two in. */
    heap queue = {tn_word_job_room(&job->queue, 2 * count, sizeof *queue.keys), 0};
    if (!cells || !queue.keys || count >= NO_CELL) {
        return 0;
    }
    for (uint32_t at = 0; at < count; at++) {
        cells[at].previous = at > 0 ? at - 1 : NO_CELL;
        cells[at].next = at + 1 < count ? at + 1 : NO_CELL;
        offer(&queue, job, cells, ids, at);
    }
    while (queue.count > 0) {
        const uint64_t key = heap_pop(&queue);
        const uint32_t at = (uint32_t)key;
        if (cells[at].with_next.rank != key >> 32) {
            continue; /* one of the pair has merged since */
        }
        cell *gone = &cells[cells[at].next];
        gone->with_next.rank = NO_MERGE;
        ids[at] = cells[at].with_next.id;
        cells[at].next = gone->next;
        if (gone->next != NO_CELL) {
            cells[gone->next].previous = at;
        }
        offer(&queue, job, cells, ids, at);
        if (cells[at].previous != NO_CELL) {
            offer(&queue, job, cells, ids, cells[at].previous);
        }
    }
    size_t left = 0;
    for (uint32_t at = 0; at != NO_CELL; at = cells[at].next) {
        ids[left++] = ids[at];
    }
    return left;
}

/* Where the run that starts at `start` ends: no merge can reach across that place. Models without
 * a pre-tokenizer see a whole text as one word, and this cuts it back to about words. */
static size_t run_end(const tn_word_model *model, const tn_tokens *symbols, size_t start) {
    const bpe *self = model->state;
    if (symbols->count - start <= SHORT_RUN || self->prefix.length > 0) {
        return symbols->count;
    }
    size_t end = start + 1;
    for (; end < symbols->count; end++) {
        const uint32_t joint =
            joint_of(&model->vocabulary, symbols->ids[end - 1], symbols->ids[end]);
        if (!(self->joints[joint / 8] >> joint % 8 & 1)) {
            break;
        }
    }
    return end;
}

/* Encoding */

/* The character from `start` to `end` as the vocabulary would spell it there. */
static tn_str spell(tn_word_job *job, tn_str word, size_t start, size_t end) {
    const bpe *self = job->model->state;
    const bool prefixed = start > 0 && self->prefix.length > 0;
    const bool suffixed = end == word.length && self->suffix.length > 0;
    if (!prefixed && !suffixed) {
        return tn_slice(word, start, end);
    }
    tn_buffer_truncate(&job->spelling, 0);
    tn_buffer_append(&job->spelling, prefixed ? tn_buffer_str(&self->prefix) : tn_str_of(""));
    tn_buffer_append(&job->spelling, tn_slice(word, start, end));
    tn_buffer_append(&job->spelling, suffixed ? tn_buffer_str(&self->suffix) : tn_str_of(""));
    return tn_buffer_str(&job->spelling);
}

static tine_status push_characters(tn_word_job *job, tn_str word) {
    const tn_word_model *model = job->model;
    const bpe *self = model->state;
    /* As in the tokenizers library, an unknown token waits for the next known character, so byte
     * tokens overtake it. */
    tn_str unknown = {0};
    for (size_t at = 0; at < word.length;) {
        const size_t start = at;
        const int32_t code = tn_char_next(word, &at);
        const tn_str symbol = spell(job, word, start, at);
        const int32_t id = code < DIRECT_CODES && symbol.length == at - start
                               ? self->char_ids[code]
                               : tn_vocabulary_find_in_model(&model->vocabulary, symbol);
        if (tn_word_job_allows(job, id)) {
            if (unknown.data) {
                TN_TRY(tn_word_job_push_unknown(job, unknown));
                unknown.data = NULL;
            }
            TN_TRY(tn_tokens_push(job->out, id, job->error));
        } else if (tn_word_model_has_bytes(model, symbol)) {
            for (size_t i = 0; i < symbol.length; i++) {
                TN_TRY(
                    tn_tokens_push(job->out, model->byte_ids[(uint8_t)symbol.data[i]], job->error));
            }
        } else if (self->names_unknown) {
            if (unknown.data && !self->fuse_unknown) {
                TN_TRY(tn_word_job_push_unknown(job, unknown));
            }
            unknown = tn_slice(word, start, at);
        }
    }
    if (job->spelling.failed) {
        return TN_FAIL_MEMORY(job->error);
    }
    return unknown.data ? tn_word_job_push_unknown(job, unknown) : TINE_OK;
}

static tine_status encode(tn_word_job *job, tn_str word) {
    const bpe *self = job->model->state;
    tn_tokens *out = job->out;
    if (self->ignore_merges) {
        const int32_t id = tn_vocabulary_find_in_model(&job->model->vocabulary, word);
        if (tn_word_job_allows(job, id)) {
            return tn_tokens_push(out, id, job->error);
        }
    }
    size_t merged = out->count;
    TN_TRY(push_characters(job, word));
    for (size_t start = merged; start < out->count;) {
        const size_t count = run_end(job->model, out, start) - start;
        int32_t *run = out->ids + start;
        const size_t left =
            count <= SHORT_RUN ? merge_by_search(job, run, count) : merge_by_heap(job, run, count);
        if (left == 0) {
            return TN_FAIL_MEMORY(job->error);
        }
        memmove(out->ids + merged, run, left * sizeof *run);
        merged += left;
        start += count;
    }
    out->count = merged;
    return TINE_OK;
}

const tn_word_model_kind tn_bpe = {load, encode, free_state};
