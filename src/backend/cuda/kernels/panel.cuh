/* The factors of a matrix product on their way through shared memory, a step's columns at a time.
 */
#ifndef TN_CUDA_PANEL_CUH
#define TN_CUDA_PANEL_CUH

#include "backend/cuda/kernels/coded.cuh"

constexpr int STEP_CHUNKS = TN_CUDA_MATMUL_STEP / CHUNK;

/* A row's chunks are shuffled so that what is read at once lies in different banks: a chunk from
 * each of 8 rows if BY_TILES, which is Hopper's 128-byte swizzle, and else four from each row. */
template <typename Chunk, int ROWS, bool BY_TILES>
struct Panel {
    alignas(16) Chunk chunks[ROWS][STEP_CHUNKS];

    __device__ Chunk &at(unsigned row, unsigned chunk) {
        const unsigned shuffle = BY_TILES ? row % 8 : row % 2 * 4;
        return chunks[row][chunk ^ shuffle];
    }
};

/* A thread's share in filling panels. Rows from `count` on, and columns past the end, are zeros. */
template <typename Reader, int ROWS, int THREADS>
struct Fetcher {
    using Chunk = typename Reader::Chunk;
    static constexpr int ROW_THREADS = STEP_CHUNKS;
    static constexpr int PASS_ROWS = THREADS / ROW_THREADS;

    const Chunk *rows[ROWS / PASS_ROWS]; /* at the thread's chunk of step 0 */
    int chunks_left;
    int rows_left;

    TN_DEVICE int own_chunk() {
        return threadIdx.x % ROW_THREADS;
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

/* A block's ROWS rows of a weight: their way into panels, and from there to a lane's terms for
 * TILES tiles of 16 rows, from the tile at `first` on. A half is 32 of a step's columns. */
template <typename Reader, int ROWS, int THREADS, int TILES, bool BY_TILES>
struct Weights {
    using Stage = Panel<typename Reader::Chunk, ROWS, BY_TILES>;
    const Fetcher<Reader, ROWS, THREADS> fetcher;

    template <typename RowOf>
    __device__ Weights(const tn_cuda_linear &linear, int, int, RowOf weight_row)
        : fetcher(linear.weight, ROWS, weight_row) {
    }
    __device__ void fetch(Stage &stage, const tn_cuda_linear &, int step) const {
        fetcher.fetch(stage, step);
    }
    __device__ void begin(const tn_cuda_linear &, int) {
    }

    /* Of row `group` of a tile, or if `lower` of row group + 8: the chunk of the lane's `member`.
     */
    __device__ uint4 term(Stage &stage, const tn_cuda_linear &, int first, int tile, int lower,
                          int half, int term) const {
        const int row = first + 16 * tile + 8 * lower + threadIdx.x % WARP / 4;
        return bf16_term<Reader>(stage.at(row, 4 * half + threadIdx.x % 4), term);
    }
};

/* Two threads copy a row's codes. Factors are too few for a panel, so they come straight from
 * memory, two steps' at a time and two steps ahead: each of a row's four lanes decodes one block's
 * for all. */
template <tn_codes CODES, int ROWS, int THREADS, int TILES, bool BY_TILES>
struct Weights<Coded<CODES>, ROWS, THREADS, TILES, BY_TILES> {
    using Reader = Coded<CODES>;
    static constexpr int STEP_BYTES = 8 * Reader::BITS;
    static constexpr int COPY_BYTES = STEP_BYTES % 16 ? 8 : 16;
    static_assert(2 * ROWS == THREADS && TILES == 1);

    struct Stage {
        alignas(16) uint32_t words[ROWS][TN_CUDA_STAGE_WORDS(Reader::BITS)];
    };

    const char *fetched_row;
    const char *decoded_rows[2]; /* a tile's upper one, then its lower one */
    int next_step;               /* the first that `factors` are not for */
    int first_lane;              /* of the two with this step's factors */
    Record next[2];
    uint2 factors[2];

    template <typename RowOf>
    __device__ Weights(const tn_cuda_linear &linear, int first, int first_step, RowOf weight_row)
        : fetched_row(row_of(linear, weight_row(threadIdx.x / 2))),
          decoded_rows{row_of(linear, weight_row(first + threadIdx.x % WARP / 4)),
                       row_of(linear, weight_row(first + 8 + threadIdx.x % WARP / 4))},
          next_step(first_step & ~1) {
        load_next(linear);
    }

    __device__ void load_next(const tn_cuda_linear &linear) {
        const int block = 2 * next_step + threadIdx.x % 4;
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            Record own[1];
            load_records(own, decoded_rows[lower], block, linear.in / TN_CODE_BLOCK - block,
                         linear.coding, linear.weight.format);
            next[lower] = *own;
        }
    }

    __device__ void fetch(Stage &stage, const tn_cuda_linear &linear, int step) const {
#pragma unroll
        for (int pair = 0; pair < STEP_BYTES; pair += 2 * COPY_BYTES) {
            const int byte = pair + threadIdx.x % 2 * COPY_BYTES;
            const uint32_t offset = step * STEP_BYTES + byte;
            const bool inside = offset < linear.coding.entries;
            char *to = (char *)stage.words[threadIdx.x / 2] + byte;
            const char *from = fetched_row + (inside ? offset : 0);
            if (byte < STEP_BYTES && COPY_BYTES == 16) {
                copy_async(to, from, inside ? 16 : 0);
            } else if (byte < STEP_BYTES) {
                copy_piece_async<8>(to, from, inside);
            }
        }
    }

    /* Steps are begun in turn. */
    __device__ void begin(const tn_cuda_linear &linear, int step) {
        if (step >= next_step) {
            decode_records<Reader>(factors, next, threadIdx.x % 4, linear.coding,
                                   linear.weight.format);
            next_step += 2;
            load_next(linear);
        }
        first_lane = step % 2 * 2;
    }

    /* Here a member is the scattered pairs that tensor cores expect. */
    __device__ uint4 term(Stage &stage, const tn_cuda_linear &linear, int first, int, int lower,
                          int half, int) const {
        const int row = first + 8 * lower + threadIdx.x % WARP / 4;
        const uint32_t *words = stage.words[row] + half * Reader::BITS;
        const auto shared = [&](uint32_t word) {
            return __shfl_sync(ALL_LANES, word, first_lane + half, 4);
        };
        const uint2 own = {shared(factors[lower].x),
                           Reader::INTEGERS ? shared(factors[lower].y) : 0};
        return Reader::weights([&](int i) { return words[i]; }, threadIdx.x % 4, linear.coding,
                               own);
    }
};

#endif
