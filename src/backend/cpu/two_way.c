/* The two-way attention op. A task takes a block of one sequence's rows, for one KV head, through
 * all the keys that they see. Each task prepares those keys for itself, so large blocks do less
 * work and small ones share it among more threads. */
#include "backend/cpu/device.h"

enum {
    BLOCK_PANELS, /* the config's parameter */
};

enum {
    FEWEST_PANELS = 1,
    MOST_PANELS = 16,
    PREPARING_QUERIES = 12, /* copying a key costs as much as meeting this many queries does */
};

typedef struct two_way_job {
    const tn_cpu_device *device;
    tn_cpu_attention attention;
    tn_cpu_queries *blocks; /* the same for every KV head */
    float *workspaces;      /* by thread */
    size_t workspace_floats;
} two_way_job;

static int32_t block_rows(const tn_cpu_device *device, const tn_choice *choice) {
    return choice->config.parameter[BLOCK_PANELS] * device->routines->panel_rows;
}

static size_t workspace_floats(const tn_cpu_device *device, const tn_choice *choice) {
    const tn_problem *problem = &choice->problem;
    const size_t queries = (size_t)block_rows(device, choice) * problem->heads / problem->kv_heads;
    return TN_ROUND_UP(
        tn_cpu_two_way_floats(problem->head_size, device->routines->panel_rows, queries),
        TN_CPU_CHUNK);
}

/* The threads' workspaces, then the list of blocks. */
static size_t scratch(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    const size_t blocks =
        choice->problem.rows / block_rows(device, choice) + choice->problem.sequences;
    return device->threads * workspace_floats(device, choice) * sizeof(float) +
           blocks * sizeof(tn_cpu_queries);
}

/* A block's heads follow one another, since they lie side by side in its rows. */
static void attend_block(void *context, int32_t task, int32_t thread) {
    const two_way_job *job = context;
    const int32_t kv_heads = job->attention.op->kv_heads;
    tn_cpu_queries queries = job->blocks[task / kv_heads];
    queries.first_kv_head = task % kv_heads;
    queries.kv_heads = 1;
    job->device->routines->attend_two_way(&job->attention, &queries,
                                          job->workspaces + thread * job->workspace_floats);
}

static tine_status launch(void *state, const tn_op *op, const tn_choice *choice,
                          tine_error *error) {
    (void)error;
    const tn_cpu_device *device = state;
    two_way_job job = {
        .device = device,
        .attention = tn_cpu_bind_heads(device, op),
        .workspaces = (float *)device->scratch.start,
        .workspace_floats = workspace_floats(device, choice),
    };
    job.blocks = (tn_cpu_queries *)(job.workspaces + device->threads * job.workspace_floats);
    const int32_t blocks =
        tn_cpu_list_blocks(job.blocks, device->step, 1, block_rows(device, choice));
    tn_pool_run(device->pool, blocks * op->attention.kv_heads, attend_block, &job);
    return TINE_OK;
}

static int configs(tn_config out[TN_MAX_CONFIGS], const void *state, const tn_kernel *kernel,
                   const tn_problem *problem) {
    (void)kernel;
    const tn_cpu_device *device = state;
    const int32_t longest = TN_DIVIDE_UP(problem->context, device->routines->panel_rows);
    int count = 0;
    for (int32_t panels = FEWEST_PANELS; panels <= MOST_PANELS && panels < 4 * longest;
         panels *= 4) {
        out[count++] = (tn_config){{[BLOCK_PANELS] = panels}};
    }
    return count;
}

static double estimate(const void *state, const tn_choice *choice) {
    const tn_cpu_device *device = state;
    const tn_problem *problem = &choice->problem;
    const tn_cpu_product *product = &device->routines->layouts[TN_F32]->products[TN_CPU_WIDENED];
    const int32_t length =
        TN_MIN(TN_DIVIDE_UP(problem->rows, problem->sequences), problem->context);
    const int32_t blocks = TN_DIVIDE_UP(length, block_rows(device, choice));
    const double queries = (double)length / blocks * problem->heads / problem->kv_heads +
                           PREPARING_QUERIES * (1 + problem->prepares);
    const double task =
        tn_cpu_task_seconds(product, queries * 2 * problem->head_size * length, 0, true);
    /* Threads differ in speed, and one that ends early is idle for part of a task. */
    const int32_t turns =
        TN_DIVIDE_UP(problem->sequences * problem->kv_heads * blocks, device->threads);
    /* Of equals, the larger blocks: some sequences are longer than the typical one. */
    return (turns + 0.2) * task * (1 + 1e-3 / choice->config.parameter[BLOCK_PANELS]);
}

const tn_kernel tn_cpu_two_way_kernel = {
    .name = "two_way",
    .op = TN_OP_TWO_WAY,
    .parameter_names = {"block_panels"},
    .configs = configs,
    .estimate = estimate,
    .scratch = scratch,
    .launch = launch,
};
