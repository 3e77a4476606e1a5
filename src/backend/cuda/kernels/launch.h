/* What the host logic and the kernels share: each kernel's arguments, and its launcher. Pointers
 * are to device memory unless a comment says otherwise. */
#ifndef TN_CUDA_LAUNCH_H
#define TN_CUDA_LAUNCH_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/cuda/kernels/coding.h"
#include "backend/sampling.h"
#include "backend/step.h"
#include "base/memory.h"
#include "program/program.h"

/* ---- Launching ---- */

typedef struct tn_cuda_queue {
    cudaStream_t stream;
    size_t shared_bytes; /* the most that a launch may ask for */
    bool can_overlap;    /* a kernel may start before the last has ended, and wait for it inside */
    bool fenced; /* the next kernel may not, because it reads the last one's output at once */
} tn_cuda_queue;

typedef struct tn_cuda_grid {
    int32_t blocks[3]; /* 0 counts as 1 */
    int32_t threads;
    size_t shared_bytes;
    bool together; /* all its blocks must run at once; it then overlaps no other kernel */
} tn_cuda_grid;

/* Every kernel takes one argument, by value. */
cudaError_t tn_cuda_launch(tn_cuda_queue *queue, const void *kernel, tn_cuda_grid grid,
                           const void *argument);

/* The compute capability, such as 90, that the card's version of the kernels was compiled for. */
cudaError_t tn_cuda_built_capability(int *out);

/* With no more shared memory than this, two blocks and a large L1 cache fit on a multiprocessor. */
#define TN_CUDA_SMALL_SHARED_BYTES (49 << 10)

/* Blocks that share a result count themselves off on one of these, and leave it at zero. */
#define TN_CUDA_COUNTERS 65536

/* ---- Matrices ---- */

/* Kernels move 8 elements at a time. */
#define TN_CUDA_CHUNK 8

/* Row-major, with `pitch` a whole number of chunks. Past its width, a weight's row holds zeros and
 * a value's row holds anything. A quantised row is as coding.h says. */
typedef struct tn_cuda_matrix {
    void *data;
    int32_t pitch;
    tn_format format;
} tn_cuda_matrix;

typedef struct tn_cuda_seed {
    tn_cuda_matrix matrix;
    int32_t rows;
    int32_t columns;
    tn_format rounding; /* the weight's own format */
    tn_seeded seeded;
    tn_cuda_coding coding; /* if it is quantised */
} tn_cuda_seed;

cudaError_t tn_cuda_launch_seed(tn_cuda_queue *queue, const tn_cuda_seed *seed);

/* Both are aligned to 16 bytes. `from` may be mapped host memory. */
typedef struct tn_cuda_copy {
    void *to;
    const void *from;
    size_t bytes;
} tn_cuda_copy;

cudaError_t tn_cuda_launch_copy(tn_cuda_queue *queue, const tn_cuda_copy *copy);

/* Reads as fast as it can, to measure that. It may write one word at `to`. */
cudaError_t tn_cuda_launch_read(tn_cuda_queue *queue, const tn_cuda_copy *read);

/* ---- The step ---- */

typedef struct tn_cuda_step_header {
    int32_t token_count;
    int32_t sequence_count;
    int32_t output_count;
    tn_sample *samples; /* mapped host memory */
} tn_cuda_step_header;

typedef struct tn_cuda_sequence {
    int32_t first_row;
    int32_t row_count;
    int32_t position;
    int32_t slot;
    int32_t rotary_table;
    int32_t first_page; /* where the entry for its page 0 would be in the step's `pages` */
    int32_t state_from;
    int32_t state_to;
    int32_t rotary_shift;
} tn_cuda_sequence;

/* The addresses never change, so a graph serves any step of its shape. A kernel may read the step
 * before it waits for the kernel ahead of it. */
typedef struct tn_cuda_step {
    tn_cuda_step_header *header;
    tn_cuda_sequence *sequences; /* once for each store; the table of states is the snapshots */
    tn_step_output *outputs;
    int32_t *tokens;
    int32_t *pages;
} tn_cuda_step;

/* ---- Sampling ---- */

#define TN_CUDA_RADIX_BINS 2048
#define TN_CUDA_SAMPLE_SPAN 2048 /* logits to a block */
#define TN_CUDA_IN_PROMPT 0x80000000u

/* What a slot knows of one token. */
typedef struct tn_cuda_history {
    uint32_t uses; /* how often it is in the answer, plus TN_CUDA_IN_PROMPT if it is there */
    float bias;
} tn_cuda_history;

typedef struct tn_cuda_slot {
    tn_sampling sampling;
    int32_t has_history; /* else it has neither penalties nor biases, and its history is stale */
    int32_t token;       /* the last one sampled */
} tn_cuda_slot;

/* What one sampling kernel hands to the next. Between steps, the last two fields are zero. */
typedef struct tn_cuda_draw {
    float highest;      /* logit, after biases and penalties */
    float normaliser;   /* a raw logit less this is its log-probability */
    uint32_t cut[2];    /* the lowest ranks that top-k and top-p keep */
    uint64_t remaining; /* of a cut's allowance, in the bin that holds the cut */
    unsigned long long winner;
    unsigned long long bins[TN_CUDA_RADIX_BINS];
} tn_cuda_draw;

/* What a block finds in its span of logits. */
typedef struct tn_cuda_span {
    float highest;
    float raw_highest;
    float raw_sum;
    unsigned long long top[TINE_MAX_TOP_LOGPROBS];
} tn_cuda_span;

/* The kernels that a slot needs before the draw itself. */
enum {
    TN_CUDA_NEEDS_SURVEY = 1,
    TN_CUDA_NEEDS_TOP_K = 2,
    TN_CUDA_NEEDS_TOP_P = 4,
    TN_CUDA_NEEDS_KINDS = 8
};

static inline TN_HOST_DEVICE unsigned tn_cuda_sampling_needs(const tn_sampling *sampling,
                                                             int32_t vocabulary) {
    const bool draws = sampling->temperature > 0;
    const bool top_k = draws && sampling->top_k > 0 && sampling->top_k < vocabulary;
    const bool top_p = draws && sampling->top_p < 1;
    const bool survey = draws || sampling->logprobs >= 0;
    return (survey ? TN_CUDA_NEEDS_SURVEY : 0) | (top_k ? TN_CUDA_NEEDS_TOP_K : 0) |
           (top_p ? TN_CUDA_NEEDS_TOP_P : 0);
}

typedef struct tn_cuda_sample {
    tn_cuda_step step;
    tn_cuda_matrix logits;
    int32_t rows;
    int32_t vocabulary;
    tn_cuda_slot *slots;
    tn_cuda_draw *draws;      /* [slots] */
    tn_cuda_history *history; /* [slots, vocabulary] */
    tn_cuda_span *spans;      /* [rows, spans in a row] */
    uint32_t *counters;
} tn_cuda_sample;

/* `needs` covers every slot in the step. */
cudaError_t tn_cuda_launch_sample(tn_cuda_queue *queue, const tn_cuda_sample *sample,
                                  unsigned needs);

/* ---- Embedding ---- */

typedef struct tn_cuda_table {
    tn_cuda_matrix matrix;
    tn_cuda_coding coding;
    float values[16]; /* of codes that have a table */
} tn_cuda_table;

typedef struct tn_cuda_embed {
    tn_cuda_step step;
    const tn_cuda_slot *slots;
    tn_cuda_table table;
    tn_cuda_table positions; /* its `data` may be NULL */
    tn_cuda_matrix output;
    int32_t rows;
    int32_t width;
    float scale;
} tn_cuda_embed;

cudaError_t tn_cuda_launch_embed(tn_cuda_queue *queue, const tn_cuda_embed *embed);

/* ---- Linear ---- */

/* Vectors are float32, and padded with zeros to a whole chunk. */
typedef struct tn_cuda_norm {
    tn_norm_kind kind;
    float epsilon;
    const float *weight;
    const float *bias; /* may be NULL */
} tn_cuda_norm;

typedef struct tn_cuda_linear {
    tn_cuda_step step;
    tn_cuda_matrix weight;
    tn_cuda_coding coding;
    tn_cuda_matrix input;
    tn_cuda_matrix residual; /* `data` may be NULL */
    tn_cuda_matrix output;
    tn_cuda_norm norm;
    const float *bias; /* may be NULL */
    int32_t rows;      /* may be more than the step has: the rest come out as anything */
    int32_t in;
    int32_t out;
    tn_activation activation;
    float limit;
    bool gated;
    bool gathers;
} tn_cuda_linear;

#define TN_CUDA_MATVEC_ROWS 4

/* The whole op, on up to that many rows. */
typedef struct tn_cuda_matvec {
    tn_cuda_linear linear;
    int32_t block_outputs; /* at most 128 */
    int32_t prefetch_rows; /* of each block's weights, fetched into L2 while it waits */
} tn_cuda_matvec;

/* A block's share of shared memory. */
size_t tn_cuda_matvec_bytes(tn_format format, int32_t rows, int32_t in, int32_t weight_rows,
                            bool norm);
cudaError_t tn_cuda_launch_matvec(tn_cuda_queue *queue, const tn_cuda_matvec *matvec);

/* An op with a matrix that stands between its input or output and the product. */
typedef struct tn_cuda_staging {
    tn_cuda_linear linear;
    tn_cuda_matrix matrix;
    const float *order; /* of an operand in bfloat16, or NULL */
} tn_cuda_staging;

/* Writes the input to the matrix, gathered, normed and ordered, and padded with zeros. An order
 * takes shared memory for a row. */
cudaError_t tn_cuda_launch_operand(tn_cuda_queue *queue, const tn_cuda_staging *staging);

/* Row r of the output is row r / `repeats` of the input, both in bfloat16, in the order of
 * its expert. */
typedef struct tn_cuda_reordering {
    tn_cuda_matrix input;
    tn_cuda_matrix output;
    const float *orders;      /* [experts, the matrices' pitch] */
    const int32_t *experts;   /* by output row */
    const int32_t *row_count; /* in the step's header */
    int32_t row_routes;
    int32_t repeats;
    int32_t rows;
} tn_cuda_reordering;

cudaError_t tn_cuda_launch_reorder(tn_cuda_queue *queue, const tn_cuda_reordering *job);

/* Writes the first `out` rows of a quantised weight to the matrix, in bfloat16. */
cudaError_t tn_cuda_launch_widen(tn_cuda_queue *queue, const tn_cuda_staging *staging);

/* Makes the output from the product in the matrix. If gated, `out` is a whole number of chunks. */
cudaError_t tn_cuda_launch_finish(tn_cuda_queue *queue, const tn_cuda_staging *staging);

/* A tile is 16, 32, 64 or, in a float format, 128 rows of the operand by this many of the weight.
 */
#define TN_CUDA_MATMUL_WEIGHT_ROWS(tile_rows) ((tile_rows) > 64 ? 128 : 64)
#define TN_CUDA_MATMUL_STEP 64 /* columns in a stage */

/* Of a stage's row of codes. That of 4 bits is padded, to spread the rows over the banks. */
#define TN_CUDA_STAGE_WORDS(bits) ((bits) == 4 ? 12 : 2 * (bits))

static inline size_t tn_cuda_matmul_stage_bytes(int32_t tile_rows, tn_format format) {
    const size_t row_bytes =
        tn_is_quantised(format) ? 4 * TN_CUDA_STAGE_WORDS((size_t)tn_code_bits(tn_codes_of(format)))
                                : tn_format_bytes(format, TN_CUDA_MATMUL_STEP);
    return row_bytes * TN_CUDA_MATMUL_WEIGHT_ROWS(tile_rows) +
           tn_format_bytes(TN_BF16, TN_CUDA_MATMUL_STEP) * tile_rows;
}

/* The op from its operand on. */
typedef struct tn_cuda_matmul {
    tn_cuda_linear linear;
    tn_cuda_matrix operand; /* bfloat16, padded with zeros */
    int32_t tile_rows;
    int32_t stages;  /* 2, 3, 4 or 8 */
    int32_t splits;  /* blocks that share a tile, each taking some of the columns */
    float *partials; /* a tile for each block, if there are splits */
    uint32_t *counters;
} tn_cuda_matmul;

cudaError_t tn_cuda_launch_matmul(tn_cuda_queue *queue, const tn_cuda_matmul *matmul);

/* ---- Ops on rows ---- */

/* `other` and `residual` may have no data. */
typedef struct tn_cuda_merge {
    const tn_step_output *gathered; /* the step's outputs, if the residual's rows go by them */
    const int32_t *row_count;       /* in the step's header */
    tn_cuda_matrix input;
    tn_cuda_matrix other;
    tn_cuda_matrix residual;
    tn_cuda_matrix output;
    tn_cuda_norm norm;
    tn_cuda_norm other_norm;
    tn_cuda_norm sum_norm;
    int32_t rows;
    int32_t width;
    int32_t norm_width;
    float scale;
} tn_cuda_merge;

cudaError_t tn_cuda_launch_merge(tn_cuda_queue *queue, const tn_cuda_merge *merge);

typedef struct tn_cuda_gate {
    const tn_step_output *gathered; /* as in a merge, for the gates' rows */
    const int32_t *row_count;
    tn_cuda_matrix input;
    tn_cuda_matrix gates;
    tn_cuda_matrix output;
    int32_t rows;
    int32_t width;
    int32_t first_column;
    tn_activation activation;
} tn_cuda_gate;

cudaError_t tn_cuda_launch_gate(tn_cuda_queue *queue, const tn_cuda_gate *gate);

/* A lookup, pool or adjust op. Each reads only its own fields. */
typedef struct tn_cuda_row_op {
    const int32_t *row_count;
    tn_cuda_matrix input; /* a lookup's may have no data */
    tn_cuda_matrix output;
    int32_t rows;
    int32_t width; /* of the output */
    tn_cuda_matrix table;
    const tn_row_lookups *lookups;
    const tn_step_output *outputs;
    int32_t joins;
    const float *shifts; /* this pair and the next may be NULL */
    const float *scales;
    const float *lows;
    const float *highs;
} tn_cuda_row_op;

cudaError_t tn_cuda_launch_row_op(tn_cuda_queue *queue, const tn_cuda_row_op *job, tn_op_kind kind);

/* ---- Attention ---- */

#define TN_CUDA_PAGE_TOKENS 64
#define TN_CUDA_DECODE_HEADS 8 /* query heads to a block */
#define TN_CUDA_WARP_HEAD 256  /* the most of a head's numbers that one warp keeps sums for */

/* Kernels are built for these sizes, and pad smaller heads with zeros. */
#define TN_CUDA_BUILT_HEAD(size)                                                                   \
    ((size) <= 64 ? 64 : (size) <= 128 ? 128 : (size) <= 256 ? 256 : 512)

/* Positions that a block reads at once. */
#define TN_CUDA_DECODE_SPAN(size) ((size) > TN_CUDA_WARP_HEAD ? 64 : 128)

/* The 16-bit words that hold a narrow head's codes. */
#define TN_CUDA_NARROW_PITCH(size) (TN_ROUND_UP(size, 2 * TN_CUDA_CHUNK) / 2)

/* The input, the output and the cache are bfloat16. An op's share of a page is
 * [keys then values, kv_heads, TN_CUDA_PAGE_TOKENS, head_pitch], with zeros past head_size. In a
 * narrow cache, each head has its tokens' codes, two to a number, and then its tokens' scales.
 * A two-way op has no cache: its keys and values follow the queries in each prepared row. */
typedef struct tn_cuda_attention {
    tn_cuda_step step;
    tn_cuda_matrix input;
    tn_cuda_matrix output;
    uint16_t *cache;     /* the op's share of page 0 */
    size_t page_numbers; /* from one page to the next */
    tn_cuda_norm query_norm;
    tn_cuda_norm key_norm;
    tn_cuda_norm value_norm;
    const tn_rotary *rotary; /* may be NULL */
    const float *sinks;      /* may be NULL */
    tn_kv_source source;
    int32_t rows;
    int32_t sequences;
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t head_pitch;
    int32_t window; /* INT32_MAX if there is none */
    float scale;
    float soft_cap;
    void *scratch; /* in decode: [sequences, heads, splits] of the built head size + 2 floats */
    uint16_t *prepared; /* otherwise: rows of normed and rotated heads, each `head_pitch` long */
    int32_t prepared_pitch;
    const tn_row_place *places; /* NULL if the step has none, as in any decode */
    uint32_t *counters;
    bool narrow;
    bool two_way;
    bool sees_ahead; /* only with places */
} tn_cuda_attention;

/* The blocks that one split of one sequence has. */
static inline int32_t tn_cuda_decode_units(int32_t heads, int32_t kv_heads) {
    return kv_heads * TN_DIVIDE_UP(heads / kv_heads, TN_CUDA_DECODE_HEADS);
}

/* Up to `splits` blocks share the positions of one KV head. */
cudaError_t tn_cuda_launch_decode(tn_cuda_queue *queue, const tn_cuda_attention *attention,
                                  int32_t splits);

/* Norms and rotates any step's heads, into `prepared` and the cache, for a flash kernel. */
cudaError_t tn_cuda_launch_prepare(tn_cuda_queue *queue, const tn_cuda_attention *attention);

static inline size_t tn_cuda_flash_bytes(size_t built_head, size_t block_queries, size_t keys) {
    return sizeof(uint16_t) *
           ((block_queries + keys) * built_head + keys * TN_MIN(built_head, TN_CUDA_WARP_HEAD));
}

/* A block takes 64 queries, or 128 if the head size is at most 128. It takes a page of keys at a
 * time, or, if the head size is above 256, it may take 16. */
cudaError_t tn_cuda_launch_flash(tn_cuda_queue *queue, const tn_cuda_attention *attention,
                                 int32_t block_queries, int32_t keys);

/* Only on compute capability 9.0, and for head sizes up to 128 with no soft cap, where no row sees
 * ahead. A block takes 128 queries. */
cudaError_t tn_cuda_launch_flash_hopper(tn_cuda_queue *queue, const tn_cuda_attention *attention);

/* A step as a batch of a fixed size, whose places past the step's sequences have no rows. The cache
 * is not narrow. */
typedef struct tn_cuda_batch {
    tn_cuda_attention attention;
    int32_t sequences;
    int32_t table_pitch;
    int32_t page_blocks; /* a table's entry is a page's number times this */
    int32_t *starts;     /* [sequences + 1]: of each one's queries, in numbers */
    int32_t *row_counts; /* [sequences] */
    int32_t *lengths;    /* [sequences], after the step */
    int32_t *tables;     /* [sequences, table_pitch] */
} tn_cuda_batch;

/* Writes the arrays, and zeros to the cache from each sequence's end to that of its page. */
cudaError_t tn_cuda_launch_batch(tn_cuda_queue *queue, const tn_cuda_batch *batch);

#ifdef __cplusplus
}
#endif

#endif
