/* The definition of every op, in plain scalar C on float32. Weights are read where they lie. */
#include "backend/ref/ref.h"

enum {
    PARTIAL_SUMS = 16,
};

/* Several running sums lose less than one does, and do not wait on each other. */
float tn_ref_dot(const float *a, const float *b, int32_t count) {
    float sums[PARTIAL_SUMS] = {0};
    int32_t i = 0;
    for (; i + PARTIAL_SUMS <= count; i += PARTIAL_SUMS) {
        for (int lane = 0; lane < PARTIAL_SUMS; lane++) {
            sums[lane] += a[i + lane] * b[i + lane];
        }
    }
    float total = 0;
    for (; i < count; i++) {
        total += a[i] * b[i];
    }
    for (int lane = 0; lane < PARTIAL_SUMS; lane++) {
        total += sums[lane];
    }
    return total;
}

static void read_row(float *out, const tn_ref *ref, int32_t weight, int32_t row) {
    tn_weight_read(out, TN_F32, &ref->program->weights[weight], row, 1);
}

/* Element `index` of a vector; 0 if there is no vector. */
static float element(const tn_ref *ref, int32_t vector, int32_t index) {
    float value = 0;
    if (vector != TN_NONE) {
        read_row(&value, ref, vector, index);
    }
    return value;
}

static void apply_norm(float *x, int32_t width, const tn_ref *ref, const tn_norm *norm) {
    if (norm->kind == TN_NORM_NONE) {
        return;
    }
    double mean = 0;
    for (int32_t i = 0; norm->kind == TN_NORM_LAYER && i < width; i++) {
        mean += (double)x[i] / width;
    }
    double variance = 0;
    for (int32_t i = 0; i < width; i++) {
        variance += (x[i] - mean) * (x[i] - mean) / width;
    }
    const double scale = 1 / sqrt(variance + norm->epsilon);
    for (int32_t i = 0; i < width; i++) {
        x[i] = (float)((x[i] - mean) * scale) * element(ref, norm->weight, i) +
               element(ref, norm->bias, i);
    }
}

static float activate(float x, tn_activation activation) {
    switch (activation) {
    case TN_ACTIVATION_SILU:
        return x / (1 + expf(-x));
    case TN_ACTIVATION_GELU:
        return 0.5f * x * (1 + erff(x * (float)M_SQRT1_2));
    case TN_ACTIVATION_GELU_TANH:
        return 0.5f * x * (1 + tanhf((float)sqrt(2 / M_PI) * (x + 0.044715f * x * x * x)));
    case TN_ACTIVATION_RELU:
        return x < 0 ? 0 : x;
    default:
        return x;
    }
}

static size_t embed_scratch(const void *device, const tn_choice *choice) {
    (void)device;
    return (size_t)choice->problem.out * sizeof(float);
}

static tine_status embed(void *device, const tn_op *op, const tn_choice *choice,
                         tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    for (int32_t index = 0; index < ref->step->sequence_count; index++) {
        const tn_step_sequence *sequence = &ref->step->sequences[index];
        for (int32_t offset = 0; offset < sequence->row_count; offset++) {
            const int32_t row = sequence->first_row + offset;
            float *out = tn_ref_row(ref, op->output, row);
            read_row(out, ref, op->embed.table,
                     tn_host_sampler_token(ref->sampler, ref->step, sequence, row));
            if (op->embed.positions != TN_NONE) {
                read_row(ref->scratch, ref, op->embed.positions, sequence->position + offset);
                for (int32_t i = 0; i < choice->problem.out; i++) {
                    out[i] += ref->scratch[i];
                }
            }
        }
    }
    return TINE_OK;
}

/* Two rows of the weight, then the normed input. */
static size_t linear_scratch(const void *device, const tn_choice *choice) {
    (void)device;
    return (size_t)(2 + choice->problem.rows) * (size_t)choice->problem.in * sizeof(float);
}

static int32_t source_row(const tn_ref *ref, const tn_linear *linear, int32_t row) {
    return linear->gathers ? ref->step->outputs[row].row : row;
}

static tine_status linear(void *device, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    const tn_linear *linear = &op->linear;
    const int32_t in = choice->problem.in;
    const int32_t out = choice->problem.out;
    const int32_t rows =
        tn_op_is_per_output(ref->program, op) ? ref->step->output_count : ref->step->token_count;
    float *weights = ref->scratch;
    float *up_weights = weights + in;
    float *inputs = up_weights + in;
    for (int32_t row = 0; row < rows; row++) {
        float *x = inputs + (size_t)row * in;
        memcpy(x, tn_ref_row(ref, op->input, source_row(ref, linear, row)), in * sizeof *x);
        apply_norm(x, in, ref, &linear->norm);
    }
    for (int32_t column = 0; column < out; column++) {
        read_row(weights, ref, linear->weight, column);
        const float bias = element(ref, linear->bias, column);
        const float up_bias = linear->gated ? element(ref, linear->bias, out + column) : 0;
        if (linear->gated) {
            read_row(up_weights, ref, linear->weight, out + column);
        }
        for (int32_t row = 0; row < rows; row++) {
            const float *x = inputs + (size_t)row * in;
            float y = activate(tn_ref_dot(weights, x, in) + bias, linear->activation);
            if (linear->gated) {
                y *= tn_ref_dot(up_weights, x, in) + up_bias;
            }
            if (linear->residual != TN_NONE) {
                y += tn_ref_row(ref, linear->residual, source_row(ref, linear, row))[column];
            }
            tn_ref_row(ref, op->output, row)[column] = y;
        }
    }
    return TINE_OK;
}

/* One token of one sequence, at one attention op. */
typedef struct place {
    const tn_attention *attention;
    const tn_step_sequence *sequence;
    int32_t position;
} place;

/* The token's key heads, which its value heads follow. */
static float *cached(const tn_ref *ref, place at) {
    const size_t page = (size_t)at.sequence->pages[at.position / TN_REF_PAGE_TOKENS];
    const size_t token = page * TN_REF_PAGE_TOKENS + at.position % TN_REF_PAGE_TOKENS;
    return ref->cache + token * ref->program->kv_width + at.attention->kv_offset;
}

static void prepare_head(float *head, const tn_ref *ref, place at, const tn_norm *norm) {
    apply_norm(head, at.attention->head_size, ref, norm);
    if (at.attention->rotary == TN_NONE) {
        return;
    }
    const tn_rotary *rotary = &ref->program->rotaries[at.attention->rotary];
    const int32_t half = rotary->size / 2;
    for (int32_t i = 0; i < half; i++) {
        const float angle = (float)at.position * rotary->frequencies[at.sequence->rotary_table][i];
        const float cosine = cosf(angle) * rotary->scale;
        const float sine = sinf(angle) * rotary->scale;
        const float first = head[i];
        head[i] = first * cosine - head[i + half] * sine;
        head[i + half] = head[i + half] * cosine + first * sine;
    }
}

static void attend(float *out, const float *query, const tn_ref *ref, place at, int32_t kv_head) {
    const tn_attention *attention = at.attention;
    const int32_t size = attention->head_size;
    const int32_t first = attention->window ? TN_MAX(at.position - attention->window + 1, 0) : 0;
    float *scores = ref->scratch;
    float highest = -INFINITY;
    place other = at;
    for (other.position = first; other.position <= at.position; other.position++) {
        const float *key = cached(ref, other) + kv_head * size;
        scores[other.position - first] = tn_ref_dot(query, key, size) * attention->scale;
        highest = fmaxf(highest, scores[other.position - first]);
    }
    double total = 0;
    double sums[TN_MAX_HEAD_SIZE] = {0};
    for (other.position = first; other.position <= at.position; other.position++) {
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

static size_t attention_scratch(const void *device, const tn_choice *choice) {
    (void)device;
    return (size_t)choice->problem.context * sizeof(float);
}

static void attend_token(float *out, const float *in, const tn_ref *ref, place at) {
    const tn_attention *attention = at.attention;
    const int32_t size = attention->head_size;
    float *keys = cached(ref, at);
    memcpy(keys, in + attention->heads * size, 2 * sizeof *keys * attention->kv_heads * size);
    for (int32_t head = 0; head < attention->kv_heads; head++) {
        prepare_head(keys + head * size, ref, at, &attention->key_norm);
    }
    for (int32_t head = 0; head < attention->heads; head++) {
        float query[TN_MAX_HEAD_SIZE];
        memcpy(query, in + head * size, size * sizeof *query);
        prepare_head(query, ref, at, &attention->query_norm);
        attend(out + head * size, query, ref, at, head / (attention->heads / attention->kv_heads));
    }
}

static tine_status attention(void *device, const tn_op *op, const tn_choice *choice,
                             tine_error *error) {
    (void)choice;
    (void)error;
    const tn_ref *ref = device;
    for (int32_t index = 0; index < ref->step->sequence_count; index++) {
        const tn_step_sequence *sequence = &ref->step->sequences[index];
        for (int32_t offset = 0; offset < sequence->row_count; offset++) {
            const int32_t row = sequence->first_row + offset;
            attend_token(tn_ref_row(ref, op->output, row), tn_ref_row(ref, op->input, row), ref,
                         (place){&op->attention, sequence, sequence->position + offset});
        }
    }
    return TINE_OK;
}

static tine_status sample(void *device, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)choice;
    (void)error;
    const tn_ref *ref = device;
    for (int32_t row = 0; row < ref->step->output_count; row++) {
        if (ref->step->outputs[row].slot >= 0) {
            tn_host_sampler_sample(&ref->samples[row], ref->sampler, &ref->step->outputs[row],
                                   tn_ref_row(ref, op->input, row));
        }
    }
    return TINE_OK;
}

const tn_kernel *const tn_ref_kernels[] = {
    &(const tn_kernel){"embed", TN_OP_EMBED, .scratch = embed_scratch, .launch = embed},
    &(const tn_kernel){"linear", TN_OP_LINEAR, .scratch = linear_scratch, .launch = linear},
    &(const tn_kernel){"attention", TN_OP_ATTENTION, .scratch = attention_scratch,
                       .launch = attention},
    &(const tn_kernel){"sample", TN_OP_SAMPLE, .launch = sample},
    NULL,
};
