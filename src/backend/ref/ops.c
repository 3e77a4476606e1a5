/* The definition of the simpler ops, and what all share, in plain scalar C on float32. Weights are
 * read where they lie. */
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

void tn_ref_weight_row(float *out, const tn_ref *ref, int32_t weight, int32_t row) {
    tn_weight_read(out, TN_F32, &ref->program->weights[weight], row, 1, ref->room);
}

float tn_ref_element(const tn_ref *ref, int32_t vector, int32_t index) {
    float value = 0;
    if (vector != TN_NONE) {
        tn_ref_weight_row(&value, ref, vector, index);
    }
    return value;
}

void tn_ref_reorder(float *x, int32_t width, const tn_ref *ref, int32_t order, int32_t first) {
    const float *before = memcpy(ref->room, x, width * sizeof *x);
    for (int32_t i = 0; order != TN_NONE && i < width; i++) {
        x[i] = before[(int32_t)tn_ref_element(ref, order, first + i)];
    }
}

void tn_ref_norm(float *x, int32_t width, const tn_ref *ref, const tn_norm *norm) {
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
        x[i] = (float)((x[i] - mean) * scale) * tn_ref_element(ref, norm->weight, i) +
               tn_ref_element(ref, norm->bias, i);
    }
}

float tn_ref_activate(float x, tn_activation activation, float limit) {
    switch (activation) {
    case TN_ACTIVATION_SILU:
        return x / (1 + expf(-x));
    case TN_ACTIVATION_GELU:
        return 0.5f * x * (1 + erff(x * (float)M_SQRT1_2));
    case TN_ACTIVATION_GELU_TANH:
        return 0.5f * x * (1 + tanhf((float)sqrt(2 / M_PI) * (x + 0.044715f * x * x * x)));
    case TN_ACTIVATION_RELU:
        return x < 0 ? 0 : x;
    case TN_ACTIVATION_SIGMOID:
        return 1 / (1 + expf(-x));
    case TN_ACTIVATION_SOFT_CAP:
        return limit * tanhf(x / limit);
    case TN_ACTIVATION_CLAMPED_SILU:
        x = x > limit ? limit : x;
        return x / (1 + expf(-1.702f * x));
    default:
        return x;
    }
}

float tn_ref_gate(float gate, float up, tn_activation activation, float limit) {
    if (activation == TN_ACTIVATION_CLAMPED_SILU) {
        up = (up > limit ? limit : up < -limit ? -limit : up) + 1;
    }
    return tn_ref_activate(gate, activation, limit) * up;
}

static size_t row_scratch(const void *device, const tn_choice *choice) {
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
            tn_ref_weight_row(out, ref, op->embed.table,
                              tn_host_sampler_token(ref->sampler, ref->step, sequence, row));
            for (int32_t i = 0; i < choice->problem.out; i++) {
                out[i] *= op->embed.scale;
            }
            if (op->embed.positions != TN_NONE) {
                tn_ref_weight_row(ref->scratch, ref, op->embed.positions,
                                  sequence->position + offset);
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
    const int32_t rows = tn_ref_rows(ref, op);
    float *weights = ref->scratch;
    float *up_weights = weights + in;
    float *inputs = up_weights + in;
    for (int32_t row = 0; row < rows; row++) {
        float *x = inputs + (size_t)row * in;
        memcpy(x, tn_ref_row(ref, op->input, source_row(ref, linear, row)), in * sizeof *x);
        tn_ref_norm(x, in, ref, &linear->norm);
        tn_ref_reorder(x, in, ref, linear->order, 0);
    }
    for (int32_t column = 0; column < out; column++) {
        tn_ref_weight_row(weights, ref, linear->weight, column);
        const float bias = tn_ref_element(ref, linear->bias, column);
        const float up_bias = linear->gated ? tn_ref_element(ref, linear->bias, out + column) : 0;
        if (linear->gated) {
            tn_ref_weight_row(up_weights, ref, linear->weight, out + column);
        }
        for (int32_t row = 0; row < rows; row++) {
            const float *x = inputs + (size_t)row * in;
            float y = tn_ref_dot(weights, x, in) + bias;
            y = linear->gated ? tn_ref_gate(y, tn_ref_dot(up_weights, x, in) + up_bias,
                                            linear->activation, linear->limit)
                              : tn_ref_activate(y, linear->activation, linear->limit);
            if (linear->residual != TN_NONE) {
                y += tn_ref_row(ref, linear->residual, source_row(ref, linear, row))[column];
            }
            tn_ref_row(ref, op->output, row)[linear->first_column + column] = y;
        }
    }
    return TINE_OK;
}

/* The row of `value` that goes with a row of the op. */
static const float *row_for(const tn_ref *ref, const tn_op *op, int32_t value, int32_t row) {
    const bool gathers = tn_op_gathers(ref->program, op, value);
    return tn_ref_row(ref, value, gathers ? ref->step->outputs[row].row : row);
}

static void merge_run(const tn_ref *ref, const tn_op *op, int32_t row, int32_t first) {
    const tn_merge *merge = &op->merge;
    const int32_t width = merge->norm_width;
    float *y = tn_ref_row(ref, op->output, row) + first;
    memcpy(y, tn_ref_row(ref, op->input, row) + first, width * sizeof *y);
    tn_ref_norm(y, width, ref, &merge->norm);
    if (merge->other != TN_NONE) {
        memcpy(ref->scratch, tn_ref_row(ref, merge->other, row) + first, width * sizeof *y);
        tn_ref_norm(ref->scratch, width, ref, &merge->other_norm);
        for (int32_t i = 0; i < width; i++) {
            y[i] += ref->scratch[i];
        }
        tn_ref_norm(y, width, ref, &merge->sum_norm);
    }
    for (int32_t i = 0; i < width; i++) {
        const float residual =
            merge->residual != TN_NONE ? row_for(ref, op, merge->residual, row)[first + i] : 0;
        y[i] = merge->scale * (residual + y[i]);
    }
}

static tine_status merge(void *device, const tn_op *op, const tn_choice *choice,
                         tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    for (int32_t row = 0; row < tn_ref_rows(ref, op); row++) {
        for (int32_t first = 0; first < choice->problem.out; first += op->merge.norm_width) {
            merge_run(ref, op, row, first);
        }
    }
    return TINE_OK;
}

static tine_status gate(void *device, const tn_op *op, const tn_choice *choice, tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    for (int32_t row = 0; row < tn_ref_rows(ref, op); row++) {
        const float *gates = row_for(ref, op, op->gate.gates, row) + op->gate.first_column;
        for (int32_t i = 0; i < choice->problem.out; i++) {
            tn_ref_row(ref, op->output, row)[i] = tn_ref_row(ref, op->input, row)[i] *
                                                  tn_ref_activate(gates[i], op->gate.activation, 0);
        }
    }
    return TINE_OK;
}

/* Starts a row of the output as the input's, if there is an input. */
static float *start_row(const tn_ref *ref, const tn_op *op, int32_t row) {
    float *out = tn_ref_row(ref, op->output, row);
    for (int32_t i = 0; i < ref->program->values[op->output].width; i++) {
        out[i] = op->input != TN_NONE ? tn_ref_row(ref, op->input, row)[i] : 0;
    }
    return out;
}

static tine_status feed(void *device, const tn_op *op, const tn_choice *choice, tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    for (int32_t row = 0; row < ref->step->token_count; row++) {
        float *out = start_row(ref, op, row);
        const float *given = ref->step->given ? ref->step->given[row] : NULL;
        for (int32_t i = 0; given && i < choice->problem.out; i++) {
            out[i] = given[op->feed.first_column + i] + (op->feed.adds ? out[i] : 0);
        }
    }
    return TINE_OK;
}

static tine_status look_up(void *device, const tn_op *op, const tn_choice *choice,
                           tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    for (int32_t row = 0; row < ref->step->token_count; row++) {
        float *out = start_row(ref, op, row);
        for (int entry = 0; ref->step->lookups && entry < TN_LOOKUPS; entry++) {
            const tn_row_lookups *own = &ref->step->lookups[row];
            if (own->weights[entry] != 0) {
                tn_ref_weight_row(ref->scratch, ref, op->lookup.table, own->rows[entry]);
                for (int32_t i = 0; i < choice->problem.out; i++) {
                    out[i] += own->weights[entry] * ref->scratch[i];
                }
            }
        }
    }
    return TINE_OK;
}

static tine_status pool(void *device, const tn_op *op, const tn_choice *choice, tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    const int32_t width = choice->problem.in;
    for (int32_t index = 0; index < ref->step->output_count; index++) {
        const tn_step_output *own = &ref->step->outputs[index];
        const int32_t span = op->pool.joins ? 1 : TN_MAX(own->span, 1);
        for (int32_t column = 0; column < choice->problem.out; column++) {
            const int32_t last = own->row - (choice->problem.out - 1 - column) / width;
            double sum = 0;
            for (int32_t row = last - span + 1; row <= last; row++) {
                sum += tn_ref_row(ref, op->input, TN_MAX(row, 0))[column % width];
            }
            tn_ref_row(ref, op->output, index)[column] = (float)(sum / span);
        }
    }
    return TINE_OK;
}

static tine_status adjust(void *device, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_ref *ref = device;
    const tn_adjust *own = &op->adjust;
    for (int32_t i = 0; i < choice->problem.out; i++) {
        const float shift = tn_ref_element(ref, own->shifts, i);
        const float scale = own->scales != TN_NONE ? tn_ref_element(ref, own->scales, i) : 1;
        const float low = own->lows != TN_NONE ? tn_ref_element(ref, own->lows, i) : -INFINITY;
        const float high = own->highs != TN_NONE ? tn_ref_element(ref, own->highs, i) : INFINITY;
        for (int32_t row = 0; row < tn_ref_rows(ref, op); row++) {
            const float x = (tn_ref_row(ref, op->input, row)[i] - shift) * scale;
            tn_ref_row(ref, op->output, row)[i] = x < low ? low : x > high ? high : x;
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
    &(const tn_kernel){"embed", TN_OP_EMBED, .scratch = row_scratch, .launch = embed},
    &(const tn_kernel){"linear", TN_OP_LINEAR, .scratch = linear_scratch, .launch = linear},
    &tn_ref_attention_kernel,
    &tn_ref_experts_kernel,
    &tn_ref_delta_kernel,
    &(const tn_kernel){"merge", TN_OP_MERGE, .scratch = row_scratch, .launch = merge},
    &(const tn_kernel){"gate", TN_OP_GATE, .launch = gate},
    &tn_ref_two_way_kernel,
    &(const tn_kernel){"feed", TN_OP_FEED, .launch = feed},
    &(const tn_kernel){"lookup", TN_OP_LOOKUP, .scratch = row_scratch, .launch = look_up},
    &(const tn_kernel){"pool", TN_OP_POOL, .launch = pool},
    &(const tn_kernel){"adjust", TN_OP_ADJUST, .launch = adjust},
    &(const tn_kernel){"sample", TN_OP_SAMPLE, .launch = sample},
    NULL,
};
