/* The kernel table's entry for attention by cuDNN's fused flash attention, which reads the pages
 * where they lie. Lengths are read on the card, so one plan serves every step and layer. */
#include "backend/cuda/cudnn.h"

enum {
    /* cuDNN gives each head of each sequence tiles of this many queries by as many keys. */
    TILE = 128,
    MOST_SEQUENCES = 16,
    ROW_AXIS = 2,
    COLUMN_AXIS = 3,
};

typedef enum argument {
    QUERIES = 1,
    KEYS,
    VALUES,
    OUTPUT,
    QUERY_STARTS,
    OUTPUT_STARTS,
    KEY_TABLES,
    VALUE_TABLES,
    ROW_COUNTS,
    LENGTHS,
    SCALE,
    WINDOW,
    MASKED_SCORE,
    ARGUMENT_END
} argument;

/* The most that a plan's steps have, and how their heads lie. */
typedef struct geometry {
    int64_t sequences;
    int64_t rows;
    int64_t context;
    int64_t heads;
    int64_t kv_heads;
    int64_t head_size;
    int64_t blocks;        /* what cuDNN takes for pages: see geometry_of */
    int64_t block_numbers; /* from one to the next */
    int64_t windowed;
} geometry;

/* ---- The graph. cuDNN fuses it only if it has these operations, arranged just so. ---- */

typedef struct draft {
    tn_cudnn_graph *graph;
    geometry most;
    tn_cudnn_tensor row_counts;
    tn_cudnn_tensor lengths;
    tn_cudnn_tensor masked_score;
} draft;

static tn_cudnn_tensor host_number(const draft *self, argument name, tn_cudnn_type type) {
    return tn_cudnn_add_tensor(
        self->graph, (tn_cudnn_layout){type, {1, 1, 1, 1}, .argument = name, .on_host = true});
}

static tn_cudnn_tensor integers(const draft *self, argument name, int64_t count, int64_t each) {
    return tn_cudnn_add_tensor(
        self->graph, (tn_cudnn_layout){TN_CUDNN_INT32, {count, 1, each, 1}, .argument = name});
}

/* The step's rows, one sequence straight after another. */
static tn_cudnn_tensor packed_rows(const draft *self, argument name, argument starts) {
    const geometry *most = &self->most;
    const int64_t width = most->heads * most->head_size;
    const tn_cudnn_layout layout = {
        .type = TN_CUDNN_BF16,
        .sizes = {most->sequences, most->heads, most->rows, most->head_size},
        .strides = {most->rows * width, most->head_size, width, 1},
        .argument = name,
        .starts = integers(self, starts, most->sequences + 1, 1),
    };
    return tn_cudnn_add_tensor(self->graph, layout);
}

/* Keys come out transposed. */
static tn_cudnn_tensor cached(const draft *self, argument name, argument tables) {
    const geometry *most = &self->most;
    const int64_t size = most->head_size;
    const int64_t head = most->context * size;
    const tn_cudnn_layout stored = {
        .type = TN_CUDNN_BF16,
        .sizes = {most->blocks, most->kv_heads, TN_CUDA_PAGE_TOKENS, size},
        .strides = {most->block_numbers, TN_CUDA_PAGE_TOKENS * size, size, 1},
        .argument = name,
    };
    const bool keys = name == KEYS;
    const tn_cudnn_layout joined = {
        .type = TN_CUDNN_BF16,
        .sizes = {most->sequences, most->kv_heads, keys ? size : most->context,
                  keys ? most->context : size},
        .strides = {most->kv_heads * head, head, keys ? 1 : size, keys ? size : 1},
    };
    const tn_cudnn_paging paging = {
        .pages = tn_cudnn_add_tensor(self->graph, stored),
        .tables = integers(self, tables, most->sequences, most->context / TN_CUDA_PAGE_TOKENS),
        .lengths = self->lengths,
    };
    return tn_cudnn_add_paging(self->graph, tn_cudnn_add_tensor(self->graph, joined), paging);
}

/* An unstored tensor with `columns` for each query. */
static tn_cudnn_tensor per_query(const draft *self, tn_cudnn_type type, int64_t columns) {
    const geometry *most = &self->most;
    return tn_cudnn_add_tensor(
        self->graph,
        (tn_cudnn_layout){type, .sizes = {most->sequences, most->heads, most->rows, columns}});
}

static tn_cudnn_tensor per_score(const draft *self, tn_cudnn_pointwise pointwise) {
    return tn_cudnn_add_pointwise(
        self->graph, per_query(self, pointwise.arithmetic, self->most.context), pointwise);
}

static tn_cudnn_tensor apply(const draft *self, tn_cudnn_type type, tn_cudnn_function function,
                             tn_cudnn_tensor first, tn_cudnn_tensor second) {
    return per_score(self, (tn_cudnn_pointwise){function, type, .inputs = {first, second}});
}

static tn_cudnn_tensor index_along(const draft *self, tn_cudnn_tensor scores, int axis) {
    return per_score(self, (tn_cudnn_pointwise){TN_CUDNN_INDEX, TN_CUDNN_INT32, {scores}, axis});
}

static tn_cudnn_tensor keep_where(const draft *self, tn_cudnn_tensor scores, tn_cudnn_tensor kept) {
    return per_score(self, (tn_cudnn_pointwise){TN_CUDNN_SELECT, TN_CUDNN_F32,
                                                .inputs = {scores, self->masked_score, kept}});
}

static tn_cudnn_tensor mask_padding(const draft *self, tn_cudnn_tensor scores) {
    tn_cudnn_tensor row = index_along(self, scores, ROW_AXIS);
    tn_cudnn_tensor column = index_along(self, scores, COLUMN_AXIS);
    row = apply(self, TN_CUDNN_BOOL, TN_CUDNN_BELOW, row, self->row_counts);
    column = apply(self, TN_CUDNN_BOOL, TN_CUDNN_BELOW, column, self->lengths);
    return keep_where(self, scores, apply(self, TN_CUDNN_BOOL, TN_CUDNN_AND, row, column));
}

/* A row's position is its index plus the sequence's length less its row count. */
static tn_cudnn_tensor mask_future(const draft *self, tn_cudnn_tensor scores) {
    tn_cudnn_tensor row = index_along(self, scores, ROW_AXIS);
    tn_cudnn_tensor column = index_along(self, scores, COLUMN_AXIS);
    row = apply(self, TN_CUDNN_INT32, TN_CUDNN_ADD, row, self->lengths);
    row = apply(self, TN_CUDNN_INT32, TN_CUDNN_SUBTRACT, row, self->row_counts);
    return keep_where(self, scores, apply(self, TN_CUDNN_BOOL, TN_CUDNN_AT_LEAST, row, column));
}

static tn_cudnn_tensor mask_window(const draft *self, tn_cudnn_tensor scores) {
    tn_cudnn_tensor window = host_number(self, WINDOW, TN_CUDNN_INT32);
    tn_cudnn_tensor row = index_along(self, scores, ROW_AXIS);
    tn_cudnn_tensor column = index_along(self, scores, COLUMN_AXIS);
    column = apply(self, TN_CUDNN_INT32, TN_CUDNN_ADD, column, window);
    column = apply(self, TN_CUDNN_INT32, TN_CUDNN_SUBTRACT, column, self->lengths);
    column = apply(self, TN_CUDNN_INT32, TN_CUDNN_ADD, column, self->row_counts);
    return keep_where(self, scores, apply(self, TN_CUDNN_BOOL, TN_CUDNN_ABOVE, column, row));
}

static tn_cudnn_tensor softmax(const draft *self, tn_cudnn_tensor scores) {
    tn_cudnn_graph *graph = self->graph;
    tn_cudnn_tensor highest =
        tn_cudnn_add_reduction(graph, per_query(self, TN_CUDNN_F32, 1), TN_CUDNN_HIGHEST, scores);
    tn_cudnn_tensor lowered = apply(self, TN_CUDNN_F32, TN_CUDNN_SUBTRACT, scores, highest);
    tn_cudnn_tensor weights = apply(self, TN_CUDNN_F32, TN_CUDNN_EXP, lowered, NULL);
    tn_cudnn_tensor total =
        tn_cudnn_add_reduction(graph, per_query(self, TN_CUDNN_F32, 1), TN_CUDNN_SUM, weights);
    /* Nothing reads the log of the sum. But without it, the kernel stores `highest` and `total`,
     * which have no address. */
    tn_cudnn_tensor logarithm =
        tn_cudnn_add_pointwise(graph, per_query(self, TN_CUDNN_F32, 1),
                               (tn_cudnn_pointwise){TN_CUDNN_LOG, TN_CUDNN_F32, .inputs = {total}});
    tn_cudnn_add_pointwise(
        graph, per_query(self, TN_CUDNN_F32, 1),
        (tn_cudnn_pointwise){TN_CUDNN_ADD, TN_CUDNN_F32, .inputs = {highest, logarithm}});
    return tn_cudnn_add_pointwise(
        graph, per_query(self, TN_CUDNN_BF16, self->most.context),
        (tn_cudnn_pointwise){TN_CUDNN_DIVIDE, TN_CUDNN_F32, .inputs = {weights, total}});
}

static void write_graph(tn_cudnn_graph *graph, const void *subject) {
    draft self = {graph, .most = *(const geometry *)subject};
    self.row_counts = integers(&self, ROW_COUNTS, self.most.sequences, 1);
    self.lengths = integers(&self, LENGTHS, self.most.sequences, 1);
    self.masked_score = host_number(&self, MASKED_SCORE, TN_CUDNN_F32);
    tn_cudnn_tensor scale = host_number(&self, SCALE, TN_CUDNN_F32);
    tn_cudnn_tensor queries = packed_rows(&self, QUERIES, QUERY_STARTS);
    tn_cudnn_tensor output = packed_rows(&self, OUTPUT, OUTPUT_STARTS);
    tn_cudnn_tensor keys = cached(&self, KEYS, KEY_TABLES);
    tn_cudnn_tensor values = cached(&self, VALUES, VALUE_TABLES);

    tn_cudnn_tensor scores = tn_cudnn_add_product(
        graph, per_query(&self, TN_CUDNN_F32, self.most.context),
        (tn_cudnn_product){queries, keys, self.row_counts, .n_lengths = self.lengths});
    scores = apply(&self, TN_CUDNN_F32, TN_CUDNN_MULTIPLY, scores, scale);
    scores = mask_future(&self, mask_padding(&self, scores));
    tn_cudnn_tensor weights =
        softmax(&self, self.most.windowed ? mask_window(&self, scores) : scores);
    tn_cudnn_add_product(
        graph, output,
        (tn_cudnn_product){weights, values, self.row_counts, .k_lengths = self.lengths});
}

/* ---- The entry ---- */

static int64_t key_numbers(const tn_attention *attention) {
    return (int64_t)attention->kv_heads * TN_CUDA_PAGE_TOKENS * attention->head_size;
}

/* A trial's pages are narrower than a step's. Where a page is a whole number of this op's shares,
 * cuDNN is told of blocks of one share, and so one plan serves both. */
static geometry geometry_of(const tn_cuda_device *device, const tn_attention *attention,
                            const int32_t store_widths[TN_STORE_COUNT]) {
    const tn_store store = tn_attention_store(attention);
    const int64_t share = 2 * key_numbers(attention);
    const int64_t page = (int64_t)tn_cuda_page_numbers(device, store_widths[store]);
    const int64_t block = page % share == 0 ? share : page;
    const int64_t whole_page =
        (int64_t)tn_cuda_page_numbers(device, device->program->store_widths[store]);
    return (geometry){
        .sequences = TN_MIN(device->limits.sequences, MOST_SEQUENCES),
        .rows = TN_ROUND_UP((int64_t)device->limits.tokens, TILE),
        .context = TN_ROUND_UP((int64_t)device->limits.context, TILE),
        .heads = attention->heads,
        .kv_heads = attention->kv_heads,
        .head_size = attention->head_size,
        .blocks = TN_MIN(TN_DIVIDE_UP(device->limits.items[store] * whole_page, block), INT32_MAX),
        .block_numbers = block,
        .windowed = attention->window > 0,
    };
}

static size_t lay_out_batch(tn_cuda_batch *batch, tn_cuda_carver carver) {
    const size_t sequences = batch->sequences;
    batch->starts = tn_cuda_carve(&carver, sequences + 1, sizeof(int32_t));
    batch->row_counts = tn_cuda_carve(&carver, sequences, sizeof(int32_t));
    batch->lengths = tn_cuda_carve(&carver, sequences, sizeof(int32_t));
    batch->tables = tn_cuda_carve(&carver, sequences * batch->table_pitch, sizeof(int32_t));
    return carver.used;
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)choice;
    tn_cuda_device *device = state;
    tn_cuda_attention attention = tn_cuda_attention_of(device, op);
    const geometry most = geometry_of(device, &op->attention, device->store_widths);
    tn_cuda_batch batch = {
        .attention = attention,
        .sequences = (int32_t)most.sequences,
        .table_pitch = (int32_t)(most.context / TN_CUDA_PAGE_TOKENS),
        .page_blocks = (int32_t)(attention.page_numbers / most.block_numbers),
    };
    const tn_cudnn_request request = {write_graph, &most, sizeof most,
                                      lay_out_batch(&batch, (tn_cuda_carver){0})};
    tn_cudnn_plan plan;
    TN_TRY(tn_cudnn_plan_for(&plan, device, &request, error));
    lay_out_batch(&batch, (tn_cuda_carver){plan.memory, 0});
    TN_CUDA_TRY(tn_cuda_launch_prepare(&device->queue, &attention));
    TN_CUDA_TRY(tn_cuda_launch_batch(&device->queue, &batch));
    void *const addresses[ARGUMENT_END] = {
        [QUERIES] = attention.scratch,
        [KEYS] = attention.cache,
        [VALUES] = attention.cache + key_numbers(&op->attention),
        [OUTPUT] = attention.output.data,
        [QUERY_STARTS] = batch.starts,
        [OUTPUT_STARTS] = batch.starts,
        [KEY_TABLES] = batch.tables,
        [VALUE_TABLES] = batch.tables,
        [ROW_COUNTS] = batch.row_counts,
        [LENGTHS] = batch.lengths,
        [SCALE] = &attention.scale,
        [WINDOW] = &attention.window,
        [MASKED_SCORE] = &(float){-INFINITY},
    };
    return tn_cudnn_run(&plan, addresses, error);
}

static bool takes(int32_t head_size, bool soft_cap, bool sinks) {
    return head_size % TN_CUDA_CHUNK == 0 && head_size <= 256 && !soft_cap && !sinks;
}

/* Whatever fails here fails again, and is reported, in a launch. */
static void *compile_all(void *state) {
    const tn_cuda_device *device = state;
    const tn_program *program = device->program;
    tine_status status = tn_cuda_enter(NULL);
    for (int32_t i = 0; i < program->op_count && status == TINE_OK; i++) {
        const tn_op *op = &program->ops[i];
        if (op->kind == TN_OP_ATTENTION &&
            takes(op->attention.head_size, op->attention.soft_cap != 0,
                  op->attention.sinks != TN_NONE)) {
            const geometry most = geometry_of(device, &op->attention, program->store_widths);
            const tn_cudnn_request request = {write_graph, &most, .subject_bytes = sizeof most};
            status = tn_cudnn_compile(&(tn_cudnn_graph *){NULL}, device->cudnn, &request, NULL);
        }
    }
    return NULL;
}

void tn_cuda_warm_cudnn(tn_cuda_device *device) {
    if (device->wants_cudnn) {
        tn_cudnn_compile_ahead(device->cudnn, compile_all, device);
    }
}

static void warm(void *state, const tn_choice *choice) {
    (void)choice;
    ((tn_cuda_device *)state)->wants_cudnn = true;
}

/* cuDNN can win only with Hopper's instructions, and where its tiles are not mostly empty. */
static int configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                   const tn_problem *problem) {
    (void)kernel;
    const tn_cuda_device *device = state;
    out[0] = (tn_config){{0}};
    return device->cudnn && device->queue.can_overlap && !problem->narrow_kv && problem->causal &&
           takes(problem->head_size, problem->soft_cap, problem->sinks) &&
           problem->sequences <= MOST_SEQUENCES && problem->rows >= problem->sequences * TILE / 2 &&
           problem->rows >= TILE;
}

/* The compilation is counted in, so that only a measurement can choose this kernel. */
static double estimate(const void *state, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const double operations =
        4.0 * problem->rows * problem->heads * problem->context * problem->head_size;
    return choice->kernel->setup_seconds + operations / (0.7 * tn_cuda_tensor_rate(state));
}

static size_t scratch(const void *state, const tn_choice *choice) {
    return tn_cuda_prefill_kernel.scratch(state, choice);
}

const tn_kernel tn_cuda_cudnn_kernel = {
    .name = "cudnn",
    .splits = TN_SPLITS_PROLOGUE,
    .op = TN_OP_ATTENTION,
    .configs = configs,
    .estimate = estimate,
    .scratch = scratch,
    .launch = launch,
    .setup_seconds = 1.5,
    .warm = warm,
};
