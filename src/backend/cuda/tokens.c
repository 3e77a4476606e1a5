/* The two ends of a step, embedding and sampling, and the slots that link one step to the next. */
#include <stdlib.h>

#include "backend/cuda/device.h"

static int embed_configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                         const tn_problem *problem) {
    (void)out;
    (void)state;
    (void)kernel;
    return tn_cuda_takes(problem->format);
}

static tn_cuda_table table_of(const tn_cuda_device *device, int32_t weight) {
    tn_cuda_table table = {device->weights[weight],
                           .coding = tn_cuda_weight_coding(device, weight)};
    if (tn_has_code_table(table.matrix.format)) {
        memcpy(table.values, tn_code_table(tn_codes_of(table.matrix.format)), sizeof table.values);
    }
    return table;
}

static tine_status launch_embed(void *state, const tn_op *op, const tn_choice *choice,
                                tine_error *error) {
    tn_cuda_device *device = state;
    tn_cuda_embed embed = {
        .step = device->step,
        .slots = device->slots,
        .table = table_of(device, op->embed.table),
        .output = tn_cuda_value(device, op->output),
        .rows = tn_cuda_rows(device, op),
        .width = choice->problem.out,
        .scale = op->embed.scale,
    };
    if (op->embed.positions != TN_NONE) {
        embed.positions = table_of(device, op->embed.positions);
    }
    TN_CUDA_TRY(tn_cuda_launch_embed(&device->queue, &embed));
    return TINE_OK;
}

const tn_kernel tn_cuda_embed_kernel = {
    .name = "embed", .op = TN_OP_EMBED, .configs = embed_configs, .launch = launch_embed};

static size_t sample_scratch(const void *state, const tn_choice *choice) {
    (void)state;
    const tn_problem *problem = &choice->problem;
    return sizeof(tn_cuda_span) * problem->rows * TN_DIVIDE_UP(problem->in, TN_CUDA_SAMPLE_SPAN);
}

static tine_status launch_sample(void *state, const tn_op *op, const tn_choice *choice,
                                 tine_error *error) {
    tn_cuda_device *device = state;
    const tn_cuda_sample sample = {
        .step = device->step,
        .logits = tn_cuda_value(device, op->input),
        .rows = tn_cuda_rows(device, op),
        .vocabulary = choice->problem.in,
        .slots = device->slots,
        .draws = device->draws,
        .history = device->history,
        .spans = (tn_cuda_span *)device->scratch,
        .counters = device->counters,
    };
    TN_CUDA_TRY(tn_cuda_launch_sample(&device->queue, &sample, device->needs));
    return TINE_OK;
}

const tn_kernel tn_cuda_sample_kernel = {
    .name = "sample",
    .op = TN_OP_SAMPLE,
    .scratch = sample_scratch,
    .launch = launch_sample,
};

/* A copy from memory that is not pinned has been read by the time that the call returns. */
static tine_status send(const tn_cuda_device *device, void *to, const void *from, size_t bytes,
                        tine_error *error) {
    TN_CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, device->queue.stream));
    return TINE_OK;
}

static tine_status send_history(const tn_cuda_device *device, int32_t slot, size_t vocabulary,
                                const tn_slot_setup *setup, tine_error *error) {
    tn_cuda_history *history = calloc(vocabulary, sizeof *history);
    if (!history) {
        return TN_FAIL_MEMORY(error);
    }
    for (int32_t i = 0; i < setup->bias_count; i++) {
        history[setup->biases[i].token].bias = setup->biases[i].bias;
    }
    for (int32_t i = 0; i < setup->token_count; i++) {
        uint32_t *uses = &history[setup->tokens[i]].uses;
        *uses = i < setup->prompt_count ? TN_CUDA_IN_PROMPT : *uses + 1;
    }
    const tine_status status = send(device, device->history + slot * vocabulary, history,
                                    vocabulary * sizeof *history, error);
    free(history);
    return status;
}

tine_status tn_cuda_start_slot(void *state, int32_t slot, const tn_slot_setup *setup,
                               tine_error *error) {
    tn_cuda_device *device = state;
    const tn_sampling *sampling = &setup->sampling;
    const int32_t vocabulary = device->program->values[device->program->result].width;
    const tn_cuda_slot fresh = {
        .sampling = *sampling,
        .has_history = setup->bias_count > 0 || sampling->repetition_penalty != 1 ||
                       sampling->presence_penalty != 0 || sampling->frequency_penalty != 0,
    };
    TN_TRY(tn_cuda_enter(error));
    if (fresh.has_history) {
        TN_TRY(send_history(device, slot, vocabulary, setup, error));
    }
    device->slot_needs[slot] = tn_cuda_sampling_needs(sampling, vocabulary);
    return send(device, device->slots + slot, &fresh, offsetof(tn_cuda_slot, token), error);
}
