/* The attention op: rotary angles, and how a step's queries and keys are cut into tasks.
 *
 * The step's keys and values are cached first. Then each task takes a block of one sequence's
 * queries for one KV head through one split of the keys. Splits are merged last. */
#include <math.h>

#include "backend/cpu/device.h"

enum {
    BLOCK_GROUPS, /* the config's parameters */
    SPLITS,
};

enum {
    FEWEST_SPLIT_KEYS = 256,
    MAX_PARTIAL_BYTES = 4 << 20,
    RUN_ROWS = 16, /* of the step, in a task that only prepares */
};

/* To start a query and end it, in each split. */
#define QUERY_SECONDS 0.2e-6

typedef struct attention_job {
    const tn_cpu_device *device;
    tn_cpu_attention attention;
    tn_cpu_queries *blocks; /* the same for every run of KV heads */
    int32_t kv_heads;       /* in a run */
    int32_t block_count;
    float *workspaces; /* by thread */
    size_t workspace_floats;
} attention_job;

static int32_t run_count(const tn_cpu_device *device) {
    return TN_DIVIDE_UP(device->step->token_count, RUN_ROWS);
}

static int32_t run_end(const tn_cpu_device *device, int32_t run) {
    return TN_MIN((run + 1) * RUN_ROWS, device->step->token_count);
}

static void compute_run_of_turns(void *context, int32_t task, int32_t thread) {
    (void)thread;
    const tn_cpu_device *device = context;
    const int32_t index = task / run_count(device);
    const int32_t run = task % run_count(device);
    const tn_rotary *rotary = &device->program->rotaries[index];
    const int32_t half = rotary->size / 2;
    for (int32_t row = run * RUN_ROWS; row < run_end(device, run); row++) {
        const float *frequencies = rotary->frequencies[device->row_sequences[row]->rotary_table];
        const tn_row_place place = tn_place_of(device->step, device->row_sequences[row], row);
        float *turns = device->turns[index] + (size_t)row * rotary->size;
        for (int32_t i = 0; i < half; i++) {
            const float angle = (float)place.on[rotary->axes[i]] * frequencies[i];
            turns[i] = cosf(angle) * rotary->scale;
            turns[half + i] = sinf(angle) * rotary->scale;
        }
    }
}

void tn_cpu_start_step(tn_cpu_device *device, const tn_step *step) {
    device->step = step;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const tn_step_sequence *sequence = &step->sequences[i];
        for (int32_t row = 0; row < sequence->row_count; row++) {
            device->row_sequences[sequence->first_row + row] = sequence;
        }
    }
    tn_pool_run(device->pool, device->program->rotary_count * run_count(device),
                compute_run_of_turns, device);
}

static void remember_run(void *context, int32_t task, int32_t thread) {
    (void)thread;
    const attention_job *job = context;
    const tn_cpu_device *device = job->device;
    const int32_t run = task % run_count(device);
    for (int32_t row = run * RUN_ROWS; row < run_end(device, run); row++) {
        device->routines->remember(&job->attention, device->row_sequences[row], row,
                                   task / run_count(device));
    }
}

static void attend_block(void *context, int32_t task, int32_t thread) {
    const attention_job *job = context;
    const int32_t block = task / job->attention.splits;
    tn_cpu_queries queries = job->blocks[block % job->block_count];
    queries.first_kv_head = block / job->block_count * job->kv_heads;
    queries.kv_heads = TN_MIN(job->attention.op->kv_heads - queries.first_kv_head, job->kv_heads);
    job->device->routines->attend(&job->attention, &queries, task % job->attention.splits,
                                  job->workspaces + thread * job->workspace_floats);
}

static void merge_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const attention_job *job = context;
    job->device->routines->merge(&job->attention, row);
}

static int32_t block_queries(const tn_cpu_device *device, const tn_config *config) {
    return config->parameter[BLOCK_GROUPS] * device->routines->group_rows;
}

static int32_t queries_of_kv_head(const tn_problem *problem) {
    return problem->rows * (problem->heads / problem->kv_heads);
}

/* With one row to a sequence, a block takes in neighbouring KV heads, whose pages adjoin. */
static int32_t kv_heads_in_block(const tn_cpu_device *device, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const int32_t groups =
        TN_DIVIDE_UP(problem->heads / problem->kv_heads, device->routines->group_rows);
    const int32_t fit = choice->config.parameter[BLOCK_GROUPS] / groups;
    return problem->decode ? TN_MAX(TN_MIN(fit, problem->kv_heads), 1) : 1;
}

static size_t partial_bytes(const tn_problem *problem, int32_t splits) {
    const size_t floats =
        (size_t)problem->rows * problem->heads * splits * (problem->head_size + 2);
    return splits > 1 ? TN_ROUND_UP(floats * sizeof(float), TN_CPU_LINE) : 0;
}

static size_t workspace_floats(const tn_cpu_device *device, const tn_choice *choice) {
    return block_queries(device, &choice->config) * tn_cpu_query_floats(choice->problem.head_size);
}

/* The threads' workspaces, the partials, then the list of blocks. */
static size_t scratch(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    const tn_problem *problem = &choice->problem;
    const size_t blocks =
        queries_of_kv_head(problem) / block_queries(device, &choice->config) + problem->sequences;
    return device->threads * workspace_floats(device, choice) * sizeof(float) +
           partial_bytes(problem, choice->config.parameter[SPLITS]) +
           blocks * sizeof(tn_cpu_queries);
}

int32_t tn_cpu_list_blocks(tn_cpu_queries *out, const tn_step *step, int32_t row_queries,
                           int32_t most) {
    int32_t count = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const int32_t queries = step->sequences[i].row_count * row_queries;
        for (int32_t first = 0; first < queries; first += most) {
            out[count++] = (tn_cpu_queries){
                .sequence = &step->sequences[i],
                .first = first,
                .count = TN_MIN(queries - first, most),
            };
        }
    }
    return count;
}

tn_cpu_attention tn_cpu_bind_heads(const tn_cpu_device *device, const tn_op *op) {
    const tn_attention *attention = &op->attention;
    const bool turns = attention->rotary != TN_NONE;
    return (tn_cpu_attention){
        .op = attention,
        .query_norm = tn_cpu_bind_norm(device, &attention->query_norm),
        .key_norm = tn_cpu_bind_norm(device, &attention->key_norm),
        .value_norm = tn_cpu_bind_norm(device, &attention->value_norm),
        .sinks = tn_cpu_vector(device, attention->sinks),
        .input = tn_cpu_value(device, op->input),
        .input_width = device->program->values[op->input].width,
        .output = tn_cpu_value(device, op->output),
        .rotary = turns ? &device->program->rotaries[attention->rotary] : NULL,
        .turns = turns ? device->turns[attention->rotary] : NULL,
    };
}

static tn_cpu_attention bind(const tn_cpu_device *device, const tn_op *op) {
    const tn_store store = tn_attention_store(&op->attention);
    tn_cpu_attention bound = tn_cpu_bind_heads(device, op);
    bound.places = op->attention.sees_ahead ? device->step->places : NULL;
    bound.cache =
        device->stores[store].start + tn_cpu_page_bytes(device->program, op->attention.kv_offset);
    bound.page_bytes = device->item_bytes[store];
    bound.narrow = device->program->narrow_kv;
    return bound;
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    const int32_t splits = choice->config.parameter[SPLITS];
    attention_job job = {
        .device = device,
        .attention = bind(device, op),
        .kv_heads = kv_heads_in_block(device, choice),
        .workspaces = (float *)device->scratch.start,
        .workspace_floats = workspace_floats(device, choice),
    };
    job.attention.splits = splits;
    job.attention.partials = job.workspaces + device->threads * job.workspace_floats;
    job.blocks = (tn_cpu_queries *)((char *)job.attention.partials +
                                    partial_bytes(&choice->problem, splits));
    const int32_t kv_heads = op->attention.kv_heads;
    job.block_count = tn_cpu_list_blocks(job.blocks, device->step, op->attention.heads / kv_heads,
                                         block_queries(device, &choice->config));

    if (op->attention.source != TN_KV_SHARED) {
        tn_pool_run(device->pool, kv_heads * run_count(device), remember_run, &job);
    }
    tn_pool_run(device->pool, TN_DIVIDE_UP(kv_heads, job.kv_heads) * job.block_count * splits,
                attend_block, &job);
    if (splits > 1) {
        tn_pool_run(device->pool, device->step->token_count, merge_row, &job);
    }
    return TINE_OK;
}

/* For one KV head of a typical sequence. */
static int32_t queries_of_sequence(const tn_problem *problem) {
    const int32_t rows = problem->decode ? 1 : TN_DIVIDE_UP(problem->rows, problem->sequences);
    return rows * (problem->heads / problem->kv_heads);
}

static int32_t blocks_in_step(const tn_cpu_device *device, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    return problem->sequences * TN_DIVIDE_UP(problem->kv_heads, kv_heads_in_block(device, choice)) *
           TN_DIVIDE_UP(queries_of_sequence(problem), block_queries(device, &choice->config));
}

/* The fewest, if any are few enough, that make `blocks` into at least `tasks`. */
static int32_t splits_for(const tn_problem *problem, int32_t blocks, int32_t tasks) {
    int32_t splits = 1;
    while (blocks * splits < tasks && 2 * splits * FEWEST_SPLIT_KEYS <= problem->context &&
           partial_bytes(problem, 2 * splits) <= MAX_PARTIAL_BYTES) {
        splits *= 2;
    }
    return splits;
}

/* Each size of block, split enough to give every thread a task, and to give each several. */
static int configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                   const tn_problem *problem) {
    const tn_cpu_device *device = state;
    int count = 0;
    int32_t blocks_before = 0;
    for (int32_t groups = 1; groups <= TN_CPU_MAX_BLOCK_GROUPS; groups *= 4) {
        const int32_t blocks =
            blocks_in_step(device, &(tn_choice){kernel, *problem, {{[BLOCK_GROUPS] = groups}}});
        if (blocks == blocks_before) {
            continue;
        }
        blocks_before = blocks;
        const int32_t few = splits_for(problem, blocks, device->threads);
        const int32_t many = splits_for(problem, blocks, 4 * device->threads - 3);
        out[count++] = (tn_config){{[BLOCK_GROUPS] = groups, [SPLITS] = few}};
        if (many > few) {
            out[count++] = (tn_config){{[BLOCK_GROUPS] = groups, [SPLITS] = many}};
        }
    }
    return count;
}

static double estimate(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    const tn_problem *problem = &choice->problem;
    const tn_cpu_product *product = &device->routines->layouts[TN_F16]->products[TN_CPU_WIDENED];
    const int32_t splits = choice->config.parameter[SPLITS];
    const int32_t blocks = blocks_in_step(device, choice);
    const double queries =
        (double)problem->sequences * problem->kv_heads * queries_of_sequence(problem) / blocks;
    const double numbers = 2.0 * problem->head_size * problem->context / splits; /* of a KV head */

    /* Each run of adjoining pages is slow to start. */
    const double bytes =
        (kv_heads_in_block(device, choice) + 0.2) * numbers * (problem->narrow_kv ? 1 : 2);
    const double task =
        tn_cpu_task_seconds(product, queries * numbers, bytes, true) + queries * QUERY_SECONDS;
    /* Threads differ in speed, and one that ends early is idle for part of a task. */
    const int32_t turns = TN_DIVIDE_UP(blocks * splits, device->threads);
    return (turns + 0.2) * task;
}

const tn_kernel tn_cpu_attention_kernel = {
    .name = "attention",
    .splits = TN_SPLITS_PROLOGUE,
    .op = TN_OP_ATTENTION,
    .parameter_names = {"block_groups", "splits"},
    .configs = configs,
    .estimate = estimate,
    .scratch = scratch,
    .launch = launch,
};
