/* The definition of the two attention ops. */
#include "backend/ref/ref.h"

/* One token of one sequence, at one attention op. */
typedef struct place {
    const tn_attention *attention;
    const tn_step_sequence *sequence;
    int32_t position;
    float *heads; /* of a two-way op: the prepared keys and values of the step's rows */
} place;

static int32_t row_of(place at) {
    return at.sequence->first_row + at.position - at.sequence->position;
}

/* The token's key heads, which its value heads follow. */
static float *cached(const tn_ref *ref, place at) {
    if (at.heads) {
        return at.heads + (size_t)row_of(at) * tn_kv_width(at.attention);
    }
    const tn_store store = tn_attention_store(at.attention);
    const size_t page = (size_t)tn_pages_in(at.sequence, store)[at.position / TN_REF_PAGE_TOKENS];
    const size_t token = page * TN_REF_PAGE_TOKENS + at.position % TN_REF_PAGE_TOKENS;
    return ref->stores[store] + token * ref->program->store_widths[store] + at.attention->kv_offset;
}

static void rotate(float *head, const tn_ref *ref, place at) {
    const tn_rotary *rotary = &ref->program->rotaries[at.attention->rotary];
    const tn_row_place own = tn_place_of(ref->step, at.sequence, row_of(at));
    const float *frequencies = rotary->frequencies[at.sequence->rotary_table];
    for (int32_t i = 0; i < rotary->size / 2; i++) {
        const float angle = (float)own.on[rotary->axes[i]] * frequencies[i];
        const float cosine = cosf(angle) * rotary->scale;
        const float sine = sinf(angle) * rotary->scale;
        float *first = head + tn_rotary_element(rotary, i);
        float *second = first + tn_rotary_distance(rotary);
        const float before = *first;
        *first = before * cosine - *second * sine;
        *second = *second * cosine + before * sine;
    }
}

static bool is_narrow(const tn_ref *ref, place at) {
    return ref->program->narrow_kv && !at.heads;
}

static void mix(float *head, int32_t size) {
    const int32_t run = tn_mixing_run(size);
    for (int32_t bit = 1; bit < run; bit *= 2) {
        for (int32_t i = 0; i < size; i++) {
            if ((i & bit) == 0) {
                const float first = head[i];
                head[i] = first + head[i + bit];
                head[i + bit] = first - head[i + bit];
            }
        }
    }
    for (int32_t i = 0; i < size; i++) {
        head[i] /= sqrtf((float)run);
    }
}

static void prepare_head(float *head, const tn_ref *ref, place at, const tn_norm *norm) {
    tn_ref_norm(head, at.attention->head_size, ref, norm);
    if (at.attention->rotary != TN_NONE) {
        rotate(head, ref, at);
    }
    if (is_narrow(ref, at)) {
        mix(head, at.attention->head_size);
    }
}

/* The numbers stay float32, and are those that 8 bits and a scale stand for. */
static void round_head(float *head, int32_t size) {
    float largest = 0;
    for (int32_t i = 0; i < size; i++) {
        largest = isnan(head[i]) || fabsf(head[i]) > largest ? fabsf(head[i]) : largest;
    }
    const float scale = tn_float_from_bf16(tn_narrow_scale(largest));
    for (int32_t i = 0; i < size; i++) {
        head[i] = scale == 0 ? 0 : rintf(head[i] / scale) * scale;
    }
}

static int32_t last_seen(const tn_ref *ref, place at) {
    const int32_t window = at.attention->window;
    const int32_t end = at.sequence->row_count - 1;
    if (at.heads) {
        return window ? TN_MIN(at.position + window - 1, end) : end;
    }
    return at.position +
           (at.attention->sees_ahead ? tn_place_of(ref->step, at.sequence, row_of(at)).ahead : 0);
}

static void attend(float *out, const float *query, const tn_ref *ref, place at, int32_t head) {
    const tn_attention *attention = at.attention;
    const int32_t kv_head = head / (attention->heads / attention->kv_heads);
    const float cap = attention->soft_cap;
    const float sink =
        attention->sinks != TN_NONE ? tn_ref_element(ref, attention->sinks, head) : -INFINITY;
    const int32_t size = attention->head_size;
    const int32_t first = attention->window ? TN_MAX(at.position - attention->window + 1, 0) : 0;
    const int32_t last = last_seen(ref, at);
    float *scores = ref->scratch;
    float highest = sink;
    place other = at;
    for (other.position = first; other.position <= last; other.position++) {
        const float *key = cached(ref, other) + kv_head * size;
        const float score = tn_ref_dot(query, key, size) * attention->scale;
        scores[other.position - first] = cap != 0 ? cap * tanhf(score / cap) : score;
        highest = fmaxf(highest, scores[other.position - first]);
    }
    double total = expf(sink - highest);
    double sums[TN_MAX_HEAD_SIZE] = {0};
    for (other.position = first; other.position <= last; other.position++) {
        const float *value = cached(ref, other) + (attention->kv_heads + kv_head) * size;
        const double weight = expf(scores[other.position - first] - highest);
        total += weight;
        for (int32_t i = 0; i < size; i++) {
            sums[i] += weight * value[i];
        }
    }
    for (int32_t i = 0; i < size; i++) {
        out[i] = (float)(sums[i] / total);
    }
}

/* A query's scores; then, for a two-way op, the keys and values. */
static size_t attention_scratch(const void *device, const tn_choice *choice) {
    (void)device;
    const tn_problem *problem = &choice->problem;
    const size_t heads = problem->op == TN_OP_TWO_WAY ? (size_t)problem->rows * problem->in : 0;
    return (problem->context + (problem->causal ? 0 : problem->rows) + heads) * sizeof(float);
}

static void write_kv(const float *keys, const tn_ref *ref, place at) {
    const tn_attention *attention = at.attention;
    const int32_t size = attention->head_size;
    const int32_t width = attention->kv_heads * size;
    float *to = cached(ref, at);
    memcpy(to, keys, width * sizeof *to);
    memcpy(to + width, attention->source == TN_KV_OWN ? keys + width : keys, width * sizeof *to);
    for (int32_t head = 0; head < attention->kv_heads; head++) {
        prepare_head(to + head * size, ref, at, &attention->key_norm);
        tn_ref_norm(to + width + head * size, size, ref, &attention->value_norm);
    }
    for (int32_t head = 0; is_narrow(ref, at) && head < 2 * attention->kv_heads; head++) {
        round_head(to + head * size, size);
    }
}

static void attend_token(float *out, const float *in, const tn_ref *ref, place at) {
    const tn_attention *attention = at.attention;
    const int32_t size = attention->head_size;
    for (int32_t head = 0; head < attention->heads; head++) {
        float query[TN_MAX_HEAD_SIZE];
        memcpy(query, in + head * size, size * sizeof *query);
        prepare_head(query, ref, at, &attention->query_norm);
        attend(out + head * size, query, ref, at, head);
    }
}

static tine_status attention(void *device, const tn_op *op, const tn_choice *choice,
                             tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    const tn_attention *own = &op->attention;
    float *heads = op->kind == TN_OP_TWO_WAY ? ref->scratch + choice->problem.context : NULL;
    for (int32_t index = 0; index < ref->step->sequence_count; index++) {
        const tn_step_sequence *sequence = &ref->step->sequences[index];
        const int32_t end = sequence->position + sequence->row_count;
        place at = {own, sequence, sequence->position, heads};
        for (; at.position < end && own->source != TN_KV_SHARED; at.position++) {
            write_kv(tn_ref_row(ref, op->input, row_of(at)) + own->heads * own->head_size, ref, at);
        }
        for (at.position = sequence->position; at.position < end; at.position++) {
            attend_token(tn_ref_row(ref, op->output, row_of(at)),
                         tn_ref_row(ref, op->input, row_of(at)), ref, at);
        }
    }
    return TINE_OK;
}

const tn_kernel tn_ref_attention_kernel = {"attention", TN_OP_ATTENTION,
                                           .scratch = attention_scratch, .launch = attention};
const tn_kernel tn_ref_two_way_kernel = {"two_way", TN_OP_TWO_WAY, .scratch = attention_scratch,
                                         .launch = attention};
