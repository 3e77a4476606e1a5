/* What lets a tuner, or a test, reach inside: setting and reading values, and timing a few ops. */
#include "backend/cuda/device.h"

static tine_status fill(tn_cuda_device *device, tn_cuda_matrix matrix, int32_t rows,
                        int32_t columns, tn_seeded seeded, tine_error *error) {
    const tn_cuda_seed job = {matrix, rows, columns, matrix.format, .seeded = seeded};
    TN_TRY(tn_cuda_enter(error));
    if (rows > 0 && columns > 0) {
        TN_CUDA_TRY(tn_cuda_launch_seed(&device->queue, &job));
    }
    device->queue.fenced = true;
    return TINE_OK;
}

tine_status tn_cuda_fill_value(void *state, int32_t value, int32_t rows, uint64_t seed,
                               tine_error *error) {
    tn_cuda_device *device = state;
    return fill(device, tn_cuda_value(device, value), rows, device->program->values[value].width,
                (tn_seeded){seed, 0, 1}, error);
}

tine_status tn_cuda_write_value(void *state, int32_t value, int32_t rows, const float *numbers,
                                tine_error *error) {
    tn_cuda_device *device = state;
    const tn_cuda_matrix matrix = tn_cuda_value(device, value);
    const size_t row_bytes = device->program->values[value].width * sizeof *numbers;
    TN_TRY(tn_cuda_enter(error));
    TN_CUDA_TRY(cudaMemcpy2DAsync(matrix.data, matrix.pitch * sizeof *numbers, numbers, row_bytes,
                                  row_bytes, rows, cudaMemcpyHostToDevice, device->queue.stream));
    device->queue.fenced = true;
    return TINE_OK;
}

tine_status tn_cuda_fill_store(void *state, tn_store store, int32_t count, tine_error *error) {
    tn_cuda_device *device = state;
    const tn_format format = store == TN_STORE_STATES ? TN_F32 : TN_BF16;
    const int32_t numbers =
        (int32_t)(tn_cuda_item_bytes(device->program, store) / tn_format_bytes(format, 1));
    /* A trial may look for a narrow page's scales anywhere, so all of it is fit to be one. */
    const float reach = format == TN_BF16 && device->program->narrow_kv ? 0x1p-7f : 1;
    return fill(device, (tn_cuda_matrix){tn_cuda_store(device, store), numbers, format}, count,
                numbers, (tn_seeded){1, 0, reach}, error);
}

tine_status tn_cuda_read_value(float *out, void *state, int32_t value, int32_t first_row,
                               int32_t rows, tine_error *error) {
    const tn_cuda_device *device = state;
    const tn_cuda_matrix matrix = tn_cuda_value(device, value);
    const size_t width = device->program->values[value].width;
    const size_t row_bytes = tn_format_bytes(matrix.format, width);
    const size_t pitch = tn_format_bytes(matrix.format, matrix.pitch);
    TN_TRY(tn_cuda_enter(error));
    TN_CUDA_TRY(cudaMemcpy2DAsync(out, row_bytes, (char *)matrix.data + first_row * pitch, pitch,
                                  row_bytes, rows, cudaMemcpyDeviceToHost, device->queue.stream));
    TN_CUDA_TRY(cudaStreamSynchronize(device->queue.stream));
    /* Widens in place, from the end. */
    for (size_t i = matrix.format == TN_BF16 ? rows * width : 0; i-- > 0;) {
        uint16_t stored;
        memcpy(&stored, (char *)out + i * sizeof stored, sizeof stored);
        out[i] = tn_float_from_bf16(stored);
    }
    return TINE_OK;
}

static tine_status launch_timed(tn_cuda_device *device, const void *work, tine_error *error) {
    const tn_trial *trial = work;
    const unsigned flags = trial->shape->decode ? cudaEventRecordExternal : cudaEventRecordDefault;
    TN_CUDA_TRY(cudaEventRecordWithFlags(device->stopwatch[0], device->queue.stream, flags));
    for (int32_t i = 0; i < trial->op_count; i++) {
        const tn_choice *choice = &trial->choices[i];
        TN_TRY(choice->kernel->launch(device, &trial->ops[i], choice, error));
    }
    TN_CUDA_TRY(cudaEventRecordWithFlags(device->stopwatch[1], device->queue.stream, flags));
    return TINE_OK;
}

/* Uploaded first, so that its kernels do not wait for the host. */
static tine_status launch_as_graph(tn_cuda_device *device, const tn_trial *trial,
                                   tine_error *error) {
    cudaGraphExec_t graph = NULL;
    TN_TRY(tn_cuda_capture(&graph, device, launch_timed, trial, error));
    cudaError_t result = cudaGraphUpload(graph, device->queue.stream);
    result = result == cudaSuccess ? cudaGraphLaunch(graph, device->queue.stream) : result;
    const cudaError_t destroyed = cudaGraphExecDestroy(graph);
    return tn_cuda_check(result == cudaSuccess ? destroyed : result, "a trial's graph", error);
}

tine_status tn_cuda_run_trial(double *seconds, void *state, const tn_trial *trial,
                              tine_error *error) {
    tn_cuda_device *device = state;
    TN_TRY(tn_cuda_begin_step(device, trial->shape, trial->step, trial->store_widths, error));
    const tine_status status = trial->shape->decode ? launch_as_graph(device, trial, error)
                                                    : launch_timed(device, trial, error);
    const cudaError_t waited = cudaStreamSynchronize(device->queue.stream);
    TN_TRY(status);
    TN_TRY(tn_cuda_check(waited, "a trial", error));
    float milliseconds = 0;
    TN_CUDA_TRY(cudaEventElapsedTime(&milliseconds, device->stopwatch[0], device->stopwatch[1]));
    *seconds = milliseconds / 1e3;
    return TINE_OK;
}
