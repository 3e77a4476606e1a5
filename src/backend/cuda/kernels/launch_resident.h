/* The arguments and launcher of the resident kernel, which runs the layers of a step of one row. */
#ifndef TN_CUDA_LAUNCH_RESIDENT_H
#define TN_CUDA_LAUNCH_RESIDENT_H

#include "backend/cuda/kernels/launch_experts.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TN_RESIDENT_BLOCK_OUTPUTS 112 /* the most that a block makes of a product */
#define TN_RESIDENT_WARPS 7           /* that multiply */
#define TN_RESIDENT_FLOAT_COLUMNS 64  /* a float weight has a multiple of this */
#define TN_RESIDENT_FLYING_STAGES 16
#define TN_RESIDENT_SCORES 256
#define TN_RESIDENT_SPLITS 32
#define TN_RESIDENT_HEAD 128
#define TN_RESIDENT_PART_WORDS (TN_RESIDENT_HEAD + 4) /* of one head's result over one split */
#define TN_RESIDENT_LAST_TAG 255

/* Such codes are read as tiny numbers, and their operand makes up for that by this gain. */
#define TN_NIBBLES_GAIN 0x1p64f
static inline TN_HOST_DEVICE bool tn_cuda_masks_nibbles(tn_format format) {
    return tn_is_quantised(format) && tn_codes_of(format) == TN_CODES_UINT4 &&
           tn_group_of(format) >= TN_CODE_BLOCK;
}

/* A row on its way from block to block. Each word is a float32 whose low byte is the tag, which
 * tells it from what was there before. Tags start at 1 in each step. */
typedef struct tn_cuda_mail {
    uint32_t *words;
    uint32_t tag;
} tn_cuda_mail;

typedef enum tn_cuda_routing {
    TN_UNROUTED,
    TN_SPREADS, /* makes each route's inner row, end to end */
    TN_JOINS,   /* makes the output from those */
} tn_cuda_routing;

/* For quotients of numbers below 2^12 by divisors up to 64, as a product and a shift. */
#define TN_RECIPROCAL_BITS 18
#define TN_RECIPROCAL(divisor) TN_DIVIDE_UP(1 << TN_RECIPROCAL_BITS, divisor)

/* A block's rows of the weight lie in runs: one, the gate's and the up's, or one for each route.
 * A stage is 8 rows of a run. The linear op's `output` has data only in the last product. */
typedef struct __attribute__((aligned(16))) tn_cuda_resident_product {
    tn_cuda_linear linear;
    tn_cuda_router router;
    tn_cuda_mail input;
    tn_cuda_mail output;
    tn_cuda_mail scores;
    tn_cuda_routing routing;
    int32_t routings_before;
    int32_t expert_rows;
    int32_t in;      /* over all routes */
    int32_t padding; /* the columns that fill a route's last slab */
    int32_t sharers; /* the blocks that share the outputs, or each route's */
    int32_t each;    /* outputs to a block, */
    int32_t spare;   /* and the first so many blocks have one more */
    int32_t runs;
    int32_t slabs;
    int32_t cuts;      /* the warps that share a stage, */
    int32_t cut_slabs; /* each with up to so many */
    int32_t per_runs;  /* reciprocals */
    int32_t per_cuts;
    float per_route_columns;
    float gain; /* of the operand */
    int32_t flying_stages;
    bool adds;    /* to the stream */
    bool patient; /* its input is long in coming */
} tn_cuda_resident_product;

typedef struct __attribute__((aligned(16))) tn_cuda_resident_attention {
    tn_cuda_attention attention;
    tn_cuda_mail input;
    tn_cuda_mail parts; /* [heads, TN_RESIDENT_SPLITS, TN_RESIDENT_PART_WORDS] */
    tn_cuda_mail output;
    int32_t products_before;
    int32_t most_splits;
} tn_cuda_resident_attention;

/* Of a block's shared memory, in bytes. The ring has the rest. */
typedef struct tn_cuda_resident_room {
    int32_t attention;
    int32_t operand;
    int32_t sums;
} tn_cuda_resident_room;

typedef struct tn_cuda_resident {
    const tn_cuda_resident_product *products;
    const tn_cuda_resident_attention *attentions;
    int32_t product_count;
    int32_t attention_count;
    int32_t blocks;
    const float *stream; /* as the embedding left it. It is posted at the start of `mail` */
    int32_t stream_width;
    uint32_t *mail;
    int32_t mail_words;
    tn_cuda_resident_room room;
    int32_t ring_bytes;
} tn_cuda_resident;

int32_t tn_cuda_slab_columns(tn_format format);
int32_t tn_cuda_resident_attention_bytes(const tn_attention *attention, bool narrow);
int32_t tn_cuda_resident_fixed_bytes(tn_cuda_resident_room room);

/* Only on compute capability 9.0. */
cudaError_t tn_cuda_launch_resident(tn_cuda_queue *queue, const tn_cuda_resident *job);

#ifdef __cplusplus
}
#endif

#endif
