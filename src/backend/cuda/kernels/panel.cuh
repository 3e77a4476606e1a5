/* The factors of a matrix product on their way through shared memory, a step's columns at a time.
 */
#ifndef TN_CUDA_PANEL_CUH
#define TN_CUDA_PANEL_CUH

#include "backend/cuda/kernels/formats.cuh"

constexpr int STEP_CHUNKS = TN_CUDA_MATMUL_STEP / CHUNK;

/* A row's chunks are shuffled so that what is read at once lies in different banks: a chunk from
 * each of 8 rows if BY_TILES, which is Hopper's 128-byte swizzle, and else four from each row. */
template <typename Chunk, int ROWS, bool BY_TILES>
struct Panel {
    alignas(16) Chunk chunks[ROWS][STEP_CHUNKS];

    __device__ Chunk &at(unsigned row, unsigned chunk) {
        const unsigned shuffle = sizeof(Chunk) < 16 ? row & 4 : BY_TILES ? row % 8 : row % 2 * 4;
        return chunks[row][chunk ^ shuffle];
    }
};

/* A thread's share in filling panels. Rows from `count` on, and columns past the end, are zeros. */
template <typename Reader, int ROWS, int THREADS>
struct Fetcher {
    using Chunk = typename Reader::Chunk;
    static constexpr int RUN = TN_MAX(16 / sizeof(Chunk), 1); /* chunks in a copy */
    static constexpr int ROW_THREADS = STEP_CHUNKS / RUN;
    static constexpr int PASS_ROWS = THREADS / ROW_THREADS;

    const Chunk *rows[ROWS / PASS_ROWS]; /* at the thread's chunk of step 0 */
    int chunks_left;
    int rows_left;

    TN_DEVICE int own_chunk() {
        return threadIdx.x % ROW_THREADS * RUN;
    }

    template <typename RowOf>
    __device__ Fetcher(const tn_cuda_matrix &matrix, int count, RowOf row_of)
        : chunks_left(matrix.pitch / CHUNK - own_chunk()),
          rows_left(count - threadIdx.x / ROW_THREADS) {
#pragma unroll
        for (int i = 0; i < ROWS / PASS_ROWS; i++) {
            const int row = min(i * PASS_ROWS + (int)threadIdx.x / ROW_THREADS, count - 1);
            rows[i] = Reader::at(matrix, row_of(row), chunks_left > 0 ? own_chunk() : 0);
        }
    }

    template <typename Target>
    __device__ void fetch(Target &panel, int step) const {
        const bool inside = step * STEP_CHUNKS < chunks_left;
#pragma unroll
        for (int i = 0; i < ROWS / PASS_ROWS; i++) {
            char *to = (char *)&panel.at(i * PASS_ROWS + threadIdx.x / ROW_THREADS, own_chunk());
            const char *from = (const char *)(rows[i] + (inside ? step * STEP_CHUNKS : 0));
#pragma unroll
            for (size_t byte = 0; byte < sizeof(Chunk); byte += 16) {
                copy_async(to + byte, from + byte, inside && i * PASS_ROWS < rows_left ? 16 : 0);
            }
        }
    }
};

/* Makes terms of a lane's weights: those of ROWS rows that are 8 apart, from `first` on. */
template <typename Reader, int ROWS>
struct Decoder {
    template <typename RowOf>
    __device__ Decoder(const tn_cuda_matrix &, int, RowOf) {
    }
    __device__ void begin(int, int) {
    }
    __device__ uint4 term(const typename Reader::Chunk &chunk, int, int, int term) const {
        return bf16_term<Reader>(chunk, term);
    }
};

/* Scales are too few for a panel, so they come straight from memory, a step ahead. */
template <int ROWS>
struct Decoder<Mxfp4, ROWS> {
    const uint16_t *rows[ROWS];
    uint32_t scales[ROWS];
    uint32_t next[ROWS];

    template <typename RowOf>
    __device__ Decoder(const tn_cuda_matrix &weight, int first, RowOf row_of) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            rows[i] = (const uint16_t *)Mxfp4::scales(weight, row_of(first + 8 * i));
            next[i] = __ldg(rows[i]);
        }
    }

    /* Steps are begun in turn, from 0. */
    __device__ void begin(int step, int end_step) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            scales[i] = next[i];
            next[i] = __ldg(rows[i] + min(step + 1, end_step - 1));
        }
    }

    __device__ uint4 term(uint32_t chunk, int row, int half, int) const {
        return Mxfp4::term(chunk, half ? scales[row] >> 8 : scales[row] & 0xff);
    }
};

#endif
