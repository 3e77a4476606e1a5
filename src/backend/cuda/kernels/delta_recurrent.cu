/* The delta op for sequences of one row, in one kernel.
 *
 * A block has one value head of one sequence, and four lanes have a row of its matrix. Earlier
 * steps wrote the state, so it is in registers before the input is ready. The new input takes the
 * place of one that no tap reads, so heads that share channels do not disturb each other. */
#include "backend/cuda/kernels/delta.cuh"

constexpr int THREADS = 4 * SIZE;

static __global__ void __launch_bounds__(THREADS, 2)
    recurrent(const __grid_constant__ tn_cuda_delta job) {
    __shared__ __align__(8) float heads[KINDS][SIZE];
    let_next_kernel_start();
    const int head = blockIdx.x;
    const int index = min((int)blockIdx.y, job.step.header->sequence_count - 1);
    const tn_cuda_sequence &sequence = job.step.sequences[index];
    if (index != (int)blockIdx.y || sequence.row_count > 1) {
        wait_for_last_kernel();
        return;
    }
    const int position = sequence.position;
    const int row = threadIdx.x / 4;
    const int kind = threadIdx.x / SIZE;
    const int channel = channel_of(job, head, kind, threadIdx.x % SIZE);
    const int snapshot = snapshot_after(job, sequence, position);
    float matrix[SIZE / 8][2];
    const auto pair = [&](int i) { return matrix[i]; };
    load_matrix_row(job, sequence, head, row, pair);
    float inputs[TAPS];
    float convolved = 0;
#pragma unroll
    for (int back = 1; back < TAPS; back++) {
        inputs[back] = input_for(job, sequence, channel, position, back);
        convolved += inputs[back] * tap_for(job, channel, back);
    }
    const float tap = tap_for(job, channel, 0);
    const int element = min(row, job.value_size - 1);
    const float factor = job.norm.weight[element];
    Gates gates(job, head);

    wait_for_last_kernel();
    const uint16_t *in = input_row(job, sequence.first_row);
    inputs[0] = channel >= 0 ? widen_bf16(in[channel]) : 0;
    const float z = widen_bf16(in[job.channels + head * job.value_size + element]);
    gates.read(job, sequence.first_row, head);
    convolved += inputs[0] * tap;
    if (kind < KINDS) {
        heads[kind][threadIdx.x % SIZE] = times_sigmoid(convolved, convolved);
    }
    if (channel >= 0 && (kind == VALUE || leader_of(job, head) == head)) {
#pragma unroll
        for (int back = 0; back < TAPS; back++) {
            if (back < job.tap_count && back <= position) {
                recent_in(job, sequence.state_to, position - back, channel) = inputs[back];
                if (snapshot >= 0) {
                    recent_in(job, snapshot, position - back, channel) = inputs[back];
                }
            }
        }
    }
    __syncthreads();

    const float2 *queries = (const float2 *)heads[QUERY] + threadIdx.x % 4;
    const float2 *keys = (const float2 *)heads[KEY] + threadIdx.x % 4;
    float recalled = 0;
    float key_squares = 0;
#pragma unroll
    for (int i = 0; i < SIZE / 8; i++) {
        const float2 key = keys[4 * i];
        recalled += matrix[i][0] * key.x + matrix[i][1] * key.y;
        key_squares += key.x * key.x + key.y * key.y;
    }
    const float decay = __expf(gates.log_decay);
    const float key_scale = rsqrtf(row_reduce<Sum>(key_squares) + LENGTH_EPSILON);
    const float change = key_scale * gates.strength *
                         (heads[VALUE][row] - decay * key_scale * row_reduce<Sum>(recalled));
    __syncwarp(); /* so that the keys are read again, and do not take registers meanwhile */
    float result = 0;
    float query_squares = 0;
#pragma unroll
    for (int i = 0; i < SIZE / 8; i++) {
        const float2 key = keys[4 * i];
        const float2 query = queries[4 * i];
        matrix[i][0] = decay * matrix[i][0] + change * key.x;
        matrix[i][1] = decay * matrix[i][1] + change * key.y;
        result += matrix[i][0] * query.x + matrix[i][1] * query.y;
        query_squares += query.x * query.x + query.y * query.y;
    }
    result = row_reduce<Sum>(result) *
             rsqrtf((row_reduce<Sum>(query_squares) + LENGTH_EPSILON) * (float)job.key_size);
    store_matrix_row(job, sequence.state_to, head, row, pair);
    if (snapshot >= 0) {
        store_matrix_row(job, snapshot, head, row, pair);
    }
    const float squares = block_reduce<Sum>(result * result, 0.0f) / 4;
    result *= rsqrtf(__fdividef(squares, (float)job.value_size) + job.norm.epsilon) * factor;
    if (threadIdx.x % 4 == 0 && row < job.value_size) {
        ((uint16_t *)Bf16::at(job.output, sequence.first_row, 0))[head * job.value_size + row] =
            narrow_bf16(result * times_sigmoid(z, z));
    }
}

extern "C" cudaError_t tn_cuda_launch_recurrent(tn_cuda_queue *queue, const tn_cuda_delta *job) {
    const tn_cuda_grid grid = {{job->value_heads, job->sequences}, THREADS, 0};
    return tn_cuda_launch(queue, (const void *)recurrent, grid, job);
}
