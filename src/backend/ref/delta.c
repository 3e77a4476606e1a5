/* The definition of the delta op. Its share of a state is each channel's last inputs, oldest first,
 * then each head's matrix as [value_size, key_size]. */
#include "backend/ref/ref.h"

static void convolve(float *out, float *recent, const float *in, const tn_ref *ref,
                     const tn_delta *delta) {
    const int32_t taps = delta->tap_count;
    for (int32_t channel = 0; channel < tn_delta_channels(delta); channel++, recent += taps) {
        memmove(recent, recent + 1, (taps - 1) * sizeof *recent);
        recent[taps - 1] = in[channel];
        float sum = 0;
        for (int32_t tap = 0; tap < taps; tap++) {
            sum += recent[tap] * tn_ref_element(ref, delta->taps, channel * taps + tap);
        }
        out[channel] = tn_ref_activate(sum, TN_ACTIVATION_SILU, 0);
    }
}

static void scale_to_unit_length(float *head, int32_t size) {
    const float length = sqrtf(tn_ref_dot(head, head, size) + 1e-6f);
    for (int32_t i = 0; i < size; i++) {
        head[i] /= length;
    }
}

/* `channels` are convolved, and `gates` are z, b and a. */
static void advance_head(float *out, float *matrix, const float *channels, const float *gates,
                         const tn_ref *ref, const tn_delta *delta, int32_t head) {
    const int32_t size = delta->key_size;
    const float *query = channels + head / (delta->value_heads / delta->key_heads) * size;
    const float *key = query + delta->key_heads * size;
    const float *value = channels + 2 * delta->key_heads * size + head * delta->value_size;
    const float *b = gates + delta->value_heads * delta->value_size;
    const double time =
        b[delta->value_heads + head] + tn_ref_element(ref, delta->time_biases, head);
    const double softplus = fmax(time, 0) + log1p(exp(-fabs(time)));
    const float decay = (float)exp(-expf(tn_ref_element(ref, delta->log_rates, head)) * softplus);
    const float strength = tn_ref_activate(b[head], TN_ACTIVATION_SIGMOID, 0);
    for (int32_t v = 0; v < delta->value_size; v++, matrix += size) {
        const float change = strength * (value[v] - decay * tn_ref_dot(matrix, key, size));
        for (int32_t k = 0; k < size; k++) {
            matrix[k] = decay * matrix[k] + change * key[k];
        }
        out[v] = tn_ref_dot(matrix, query, size) / sqrtf((float)size);
    }
    tn_ref_norm(out, delta->value_size, ref, &delta->norm);
    for (int32_t v = 0; v < delta->value_size; v++) {
        out[v] *= tn_ref_activate(gates[head * delta->value_size + v], TN_ACTIVATION_SILU, 0);
    }
}

static void advance(float *state, const tn_ref *ref, const tn_op *op, int32_t row) {
    const tn_delta *delta = &op->delta;
    const int32_t channels = tn_delta_channels(delta);
    const float *in = tn_ref_row(ref, op->input, row);
    convolve(ref->scratch, state, in, ref, delta);
    for (int32_t head = 0; head < 2 * delta->key_heads; head++) {
        scale_to_unit_length(ref->scratch + head * delta->key_size, delta->key_size);
    }
    for (int32_t head = 0; head < delta->value_heads; head++) {
        advance_head(tn_ref_row(ref, op->output, row) + head * delta->value_size,
                     state + channels * delta->tap_count +
                         head * delta->value_size * delta->key_size,
                     ref->scratch, in + channels, ref, delta, head);
    }
}

static float *state_at(const tn_ref *ref, const tn_delta *delta, size_t state) {
    return ref->stores[TN_STORE_STATES] + state * ref->program->store_widths[TN_STORE_STATES] +
           delta->state_offset;
}

static size_t delta_scratch(const void *device, const tn_choice *choice) {
    (void)device;
    return (size_t)choice->problem.in * sizeof(float);
}

static tine_status recur(void *device, const tn_op *op, const tn_choice *choice,
                         tine_error *error) {
    (void)choice;
    (void)error;
    const tn_ref *ref = device;
    const size_t bytes = tn_delta_state_width(&op->delta) * sizeof(float);
    for (int32_t index = 0; index < ref->step->sequence_count; index++) {
        const tn_step_sequence *sequence = &ref->step->sequences[index];
        float *state = state_at(ref, &op->delta, sequence->state_to);
        if (sequence->position == 0) {
            memset(state, 0, bytes);
        } else {
            memmove(state, state_at(ref, &op->delta, sequence->state_from), bytes);
        }
        for (int32_t offset = 0; offset < sequence->row_count; offset++) {
            advance(state, ref, op, sequence->first_row + offset);
            const int32_t snapshot =
                tn_snapshot_after(sequence, sequence->position + offset, TN_REF_PAGE_TOKENS);
            if (snapshot >= 0) {
                memcpy(state_at(ref, &op->delta, snapshot), state, bytes);
            }
        }
    }
    return TINE_OK;
}

const tn_kernel tn_ref_delta_kernel = {"delta", TN_OP_DELTA, .scratch = delta_scratch,
                                       .launch = recur};
