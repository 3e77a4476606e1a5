/* The routines that are built once for each instruction set, and the data that they work on.
 *
 * Every multiplication, in linear ops and paged attention alike, is of a row group by a band:
 *
 * - A *band* is 32 rows of a matrix, stored in steps of a column or a few. So it is read as one
 *   sequential stream, which hardware prefetchers follow best, and a vector holds one column of
 *   several rows. Each sum then has a lane to itself and adds its terms in column order, which
 *   makes its bits the same however the work is cut up.
 * - A *row group* is as many input rows as fit the registers, stored as [chunks][rows][16 words].
 *   A word is a float32, or what a layout's native dot takes in its place.
 *   For quantised weights, see coded.h.
 * - The sums are [2][rows][16], which is two chunks of a row group again.
 */
#ifndef TN_CPU_ROUTINES_H
#define TN_CPU_ROUTINES_H

#include "backend/step.h"
#include "base/memory.h"
#include "program/program.h"

enum {
    TN_CPU_BAND = 32,  /* rows */
    TN_CPU_CHUNK = 16, /* words */
    TN_CPU_LINE = 64,  /* bytes in a cache line, and in a chunk */
    TN_CPU_MAX_GROUP_ROWS = 12,
    TN_CPU_MAX_BLOCK_GROUPS = 16, /* row groups in one call of `attend` */
    TN_CPU_PAGE_TOKENS = 64,
    TN_CPU_TWO_WAY_BATCH = 64, /* keys */
};

/* A half makes one chunk of the sums. Those of a gated weight are its gate rows and its up rows. */
typedef enum tn_cpu_band_part {
    TN_CPU_WHOLE_BAND,
    TN_CPU_FIRST_HALF,
    TN_CPU_SECOND_HALF,
} tn_cpu_band_part;

/* sums = input x band */
typedef struct tn_cpu_operands {
    float *sums;
    const float *input;
    const char *band;
    size_t step_stride; /* in bytes */
    int32_t rows;
    int32_t words; /* in a row of the input */
    tn_cpu_band_part part;
    bool accumulate; /* adds to the sums */
    /* Memory to fetch meanwhile, and how many bytes of it with each step. */
    const char *ahead;
    size_t ahead_stride;
    tn_format format; /* of a quantised band */
} tn_cpu_operands;

/* One way to multiply by a layout's bands. */
typedef struct tn_cpu_product {
    int32_t word_columns;          /* columns in a word of the input; 0: there is no such product */
    int32_t multiply_adds_a_cycle; /* on one core of a typical processor */
    /* Writes a float32 row, padded with zeros, as `chunks` chunks `stride` words apart. */
    void (*encode)(float *out, size_t stride, const float *row, int32_t chunks);
    void (*multiply)(const tn_cpu_operands *operands);
    /* Runs the product's instruction on registers alone, and returns the multiply-adds done. */
    double (*exercise)(int32_t rounds);
} tn_cpu_product;

typedef enum tn_cpu_product_kind {
    TN_CPU_WIDENED, /* weights become float32 in registers */
    TN_CPU_NATIVE,  /* the input is rounded for a dot instruction */
    TN_CPU_PRODUCT_KINDS
} tn_cpu_product_kind;

/* How a float format is stored: the size of a band's steps, and what reads and writes them. */
typedef struct tn_cpu_layout {
    int32_t step_columns;
    int32_t step_bytes;
    /* Makes a band of 32 rows, as tn_weight_read gives them. The band starts as zeros. */
    void (*pack)(char *band, const char *rows, int32_t columns);
    /* Adds one row of a band to `out`. */
    void (*add_row)(float *out, const char *band, int32_t row, int32_t columns);
    tn_cpu_product products[TN_CPU_PRODUCT_KINDS];
} tn_cpu_layout;

/* A packed weight. If it is gated, each band is 16 gate rows and their 16 up rows. Each expert's
 * matrix starts a band. A vector is float32, with room to read a chunk past its end. */
typedef struct tn_cpu_weight {
    tn_format format;
    bool plain; /* a float table that no product reads: each band is its rows, one after another */
    char *data;
    size_t band_bytes;
    size_t step_bytes; /* of a quantised weight, those of an average block */
    int32_t band_count;
    int32_t matrix_bands; /* of one expert, or else all */
} tn_cpu_weight;

typedef struct tn_cpu_norm {
    tn_norm_kind kind;
    float epsilon;
    const float *weight;
    const float *bias; /* or NULL */
} tn_cpu_norm;

/* What turns a linear op's sums into its output. */
typedef struct tn_cpu_epilogue {
    float *output;
    int32_t width;
    int32_t stride;               /* from row to row of the output and the residual */
    const float *bias;            /* or NULL */
    const float *residual;        /* or NULL */
    const tn_step_output *gather; /* the residual's rows, or NULL */
    tn_activation activation;
    float limit;
    bool gated;
} tn_cpu_epilogue;

/* One attention op at one step. In a page, each KV head has its keys, as float16 bands with a
 * row for each token, and then its values, as float16 bands with a column for each token. The last
 * band of values has only the rows that the head size leaves it. Narrow bands are of int8, and
 * after them come the keys' scales and the values'. */
typedef struct tn_cpu_attention {
    const tn_attention *op;
    tn_cpu_norm query_norm;
    tn_cpu_norm key_norm;
    tn_cpu_norm value_norm;
    const float *sinks; /* or NULL */
    const float *input;
    int32_t input_width;
    float *output;
    const tn_rotary *rotary; /* or NULL */
    const float *turns;      /* [rows][cosines, then sines] */
    /* The rest is not for a two-way op. */
    const tn_row_place *places; /* NULL unless rows see ahead */
    char *cache;                /* the op's part of page 0 */
    size_t page_bytes;
    bool narrow;
    int32_t splits;
    float *partials; /* [rows][heads][splits][head_size + 2], if there are several splits */
} tn_cpu_attention;

/* The same queries of one sequence, for each of a run of KV heads. A KV head's queries are numbered
 * by row, then by head; in a two-way op, by row alone. */
typedef struct tn_cpu_queries {
    const tn_step_sequence *sequence;
    int32_t first_kv_head;
    int32_t kv_heads;
    int32_t first;
    int32_t count;
} tn_cpu_queries;

/* The floats of workspace that `attend` needs for each query. */
static inline size_t tn_cpu_query_floats(int32_t head_size) {
    return 2 * (size_t)TN_ROUND_UP(head_size, TN_CPU_BAND) + 2 * TN_CPU_CHUNK;
}

/* The same for `attend_two_way` and all its queries, which are whole panels. */
static inline size_t tn_cpu_two_way_floats(int32_t head_size, int32_t panel_rows, size_t queries) {
    const size_t pitch = TN_ROUND_UP(head_size, TN_CPU_CHUNK);
    return TN_CPU_TWO_WAY_BATCH * (panel_rows + 2 * pitch) + queries * (2 * pitch + 2);
}

/* An adjust op's vectors. Either pair may be NULL. */
typedef struct tn_cpu_adjustment {
    const float *shifts;
    const float *scales;
    const float *lows;
    const float *highs;
} tn_cpu_adjustment;

/* One delta op at one step. Its part of a state is each head's matrix, as float32 bands with a row
 * for each element of a value, the last band having only the rows that are left. Then come the
 * inputs that the convolution still needs, as [tap_count - 1][channels], oldest first. */
typedef struct tn_cpu_delta {
    const tn_delta *op;
    tn_cpu_norm norm;
    const float *taps; /* [tap_count][channels] */
    const float *log_rates;
    const float *time_biases;
    const float *input;
    int32_t input_width;
    float *output;
    char *states; /* the op's part of state 0 */
    size_t state_bytes;
    bool chunked; /* else it takes one token at a time */
} tn_cpu_delta;

typedef struct tn_cpu_routines {
    int32_t group_rows;    /* the most in a row group */
    int32_t one_pass_rows; /* the most that go over a band only once */
    int32_t panel_rows;    /* the queries that two-way attention takes together */
    const tn_cpu_layout *layouts[TN_FLOAT_FORMAT_COUNT];

    /* Copies a row if the norm is none. */
    void (*normalize)(float *out, const float *in, int32_t width, const tn_cpu_norm *norm);
    /* Writes the output for the sums of a row group and a band. */
    void (*finish)(const tn_cpu_epilogue *epilogue, const float *sums, int32_t first_row,
                   int32_t rows, int32_t band);
    /* out = a_weight * a + b_weight * b. Here, and in `normalize`, `out` may be an input. */
    void (*blend)(float *out, const float *a, float a_weight, const float *b, float b_weight,
                  int32_t count);
    void (*add_plain_row)(float *out, const char *row, tn_format format, int32_t count);
    /* out = in * activation(gates) */
    void (*gate)(float *out, const float *in, const float *gates, tn_activation activation,
                 int32_t count);
    void (*adjust)(float *out, const float *in, const tn_cpu_adjustment *adjustment, int32_t count);

    /* Caches one KV head of one of a sequence's rows. */
    void (*remember)(const tn_cpu_attention *attention, const tn_step_sequence *sequence,
                     int32_t row, int32_t kv_head);
    /* Attends to one split of the keys. It writes the output, or partials if there are several. */
    void (*attend)(const tn_cpu_attention *attention, const tn_cpu_queries *queries, int32_t split,
                   float *workspace);
    /* Joins the partials of one of the step's rows. */
    void (*merge)(const tn_cpu_attention *attention, int32_t row);
    /* For one KV head. */
    void (*attend_two_way)(const tn_cpu_attention *attention, const tn_cpu_queries *queries,
                           float *workspace);

    /* Takes a key head, and the value heads that use it, through a sequence's rows. */
    void (*recur)(const tn_cpu_delta *delta, const tn_step_sequence *sequence, int32_t key_head);

    /* Reads whole cache lines, from that many places at once. */
    void (*stream)(const char *bytes, size_t count, int32_t streams);
} tn_cpu_routines;

extern const tn_cpu_routines tn_cpu_portable_routines;
extern const tn_cpu_routines tn_cpu_avx2_routines; /* these three only on x86-64 */
extern const tn_cpu_routines tn_cpu_avx512_routines;
extern const tn_cpu_routines tn_cpu_avx512_bf16_routines;

/* For short runs of a value's rows, which are too far apart for the hardware to fetch by itself. */
static inline void tn_cpu_fetch(const float *start, int32_t count) {
    for (int32_t at = 0; at < count; at += TN_CPU_CHUNK) {
        __builtin_prefetch(start + at, 0, 2);
    }
    __asm__ volatile(""); /* or GCC drops a function that only prefetches, as having no effect */
}

/* Where part `index` starts, when `total` things are cut into `parts` nearly equal runs. */
static inline int32_t tn_cpu_cut(int32_t total, int32_t parts, int32_t index) {
    return (int32_t)((int64_t)total * index / parts);
}

#endif
