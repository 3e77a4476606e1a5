/* Kernels that turn rows into floats: a table's, exactly, and a quantised matrix's, for cuBLASLt.
 */
#include "backend/cuda/kernels/coded.cuh"
#include "backend/cuda/kernels/linear.cuh"

constexpr int THREADS = 256;

/* A thread to a block of codes, whose weights go through shared memory to be stored in a row. */
template <typename Reader>
static __global__ void __launch_bounds__(THREADS)
    widen(const __grid_constant__ tn_cuda_staging job) {
    __shared__ uint4 chunks[THREADS * 4];
    let_next_kernel_start();
    const tn_cuda_linear &linear = job.linear;
    const uint32_t row_blocks = linear.in / TN_CODE_BLOCK;
    const uint32_t count = linear.out * row_blocks;
    const uint32_t index = min(blockIdx.x * THREADS + threadIdx.x, count - 1);
    const char *row = row_of(linear, index / row_blocks);
    alignas(16) uint32_t words[Reader::BITS];
    Record record[1];
    load_codes(words, row, index % row_blocks, true);
    load_records(record, row, index % row_blocks, 1, linear.coding, linear.weight.format);
    uint2 factors[1];
    decode_records<Reader>(factors, record, index % row_blocks, linear.coding,
                           linear.weight.format);
    uint4 members[4];
#pragma unroll
    for (int member = 0; member < 4; member++) {
        members[member] =
            Reader::weights([&](int i) { return words[i]; }, member, linear.coding, *factors);
    }
    const auto place = [](int chunk) { return chunk ^ chunk / 8 % 4; }; /* spreads over the banks */
    const auto whole = [](uint32_t pair) {
        const uint32_t gains = pack_bf16(Reader::GAIN, Reader::GAIN);
        return Reader::GAIN > 1 ? multiply_bf16(pair, gains) : pair;
    };
#pragma unroll
    for (int i = 0; i < 4; i++) {
        chunks[place(4 * threadIdx.x + i)] = {
            whole(word_of(members[0], i)), whole(word_of(members[1], i)),
            whole(word_of(members[2], i)), whole(word_of(members[3], i))};
    }
    __syncthreads();
    wait_for_last_kernel();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const size_t chunk = (size_t)blockIdx.x * THREADS * 4 + i * THREADS + threadIdx.x;
        if (chunk < (size_t)count * 4) {
            ((uint4 *)job.matrix.data)[chunk] = chunks[place(i * THREADS + threadIdx.x)];
        }
    }
}

/* Two neighbours, from an even column on. */
TN_DEVICE float2 table_pair(const tn_cuda_table &table, int row_number, int column) {
    const tn_format format = table.matrix.format;
    if (!tn_is_quantised(format)) {
        const Floats chunk = load_chunk(table.matrix, row_number, column / CHUNK);
        float2 pair = {};
#pragma unroll
        for (int i = 0; i < CHUNK; i += 2) {
            pair = column % CHUNK == i ? float2{chunk.at[i], chunk.at[i + 1]} : pair;
        }
        return pair;
    }
    const char *row = (const char *)table.matrix.data + (size_t)row_number * table.coding.row_bytes;
    const int block = column / TN_CODE_BLOCK;
    const int member = column / 2 % 4;
    const int i = column / 8 % 4;
    Record record[1];
    load_records(record, row, block, 1, table.coding, format);
    const float2 values = with_coded_reader(format, [&](auto reader) -> float2 {
        using Reader = decltype(reader);
        const uint32_t *words = (const uint32_t *)row + block * Reader::BITS;
        if (Reader::CODES == TN_CODES_NF4) {
            return {table.values[words[member] >> 8 * i & 15],
                    table.values[words[member] >> 8 * i + 4 & 15]};
        }
        const uint4 pairs =
            Reader::values([&](int word) { return words[word]; }, member, table.coding);
        const float2 pair = unpack_bf16(word_of(pairs, i));
        return {pair.x * Reader::GAIN * Reader::BOOST + Reader::MIDDLE,
                pair.y * Reader::GAIN * Reader::BOOST + Reader::MIDDLE};
    });
    const tn_affine own =
        record->affine(format, table.coding, block, tn_group_of(format) < TN_CODE_BLOCK && i >= 2);
    return {own.scale * (values.x - own.zero) + own.offset,
            own.scale * (values.y - own.zero) + own.offset};
}

/* The grid is [rows, runs of a row]. A thread to two numbers. */
static __global__ void embed(const __grid_constant__ tn_cuda_embed job) {
    let_next_kernel_start();
    wait_for_last_kernel();
    const int row = blockIdx.x;
    const int column = 2 * (blockIdx.y * THREADS + threadIdx.x);
    if (row >= job.step.header->token_count || column >= job.width) {
        return;
    }
    const tn_cuda_sequence &sequence = sequence_of_row(job.step, row);
    const int given = job.step.tokens[row];
    const int token = given == TN_TOKEN_SAMPLED ? job.slots[sequence.slot].token : given;
    const int position = sequence.position + row - sequence.first_row;
    const float2 own = table_pair(job.table, token, column);
    const float2 added =
        job.positions.matrix.data ? table_pair(job.positions, position, column) : float2{};
    ((float2 *)F32::at(job.output, row, 0))[column / 2] = {job.scale * own.x + added.x,
                                                           job.scale * own.y + added.y};
}

extern "C" cudaError_t tn_cuda_launch_widen(tn_cuda_queue *queue, const tn_cuda_staging *job) {
    const int blocks = job->linear.out * (job->linear.in / TN_CODE_BLOCK);
    const auto kernel = with_coded_reader(job->linear.weight.format, [](auto reader) {
        return (const void *)widen<decltype(reader)>;
    });
    return tn_cuda_launch(queue, kernel, {{TN_DIVIDE_UP(blocks, THREADS)}, THREADS, 0}, job);
}

extern "C" cudaError_t tn_cuda_launch_embed(tn_cuda_queue *queue, const tn_cuda_embed *job) {
    const tn_cuda_grid grid = {{job->rows, TN_DIVIDE_UP(job->width, 2 * THREADS)}, THREADS, 0};
    return tn_cuda_launch(queue, (const void *)embed, grid, job);
}
