/* Turns a program's layers into the resident kernel's products and attentions. */
#include <stdlib.h>

#include "backend/cuda/device.h"

enum {
    /* A row's mailbox is used again this many rows later. By then its readers have all posted
     * something that the writer has received. */
    MAILBOXES = 8,
    MOST_ROWS_BACK = 2, /* that an op may find its input */
    STAGE_ROWS = 8,
    LINE_BYTES = 128,
    FLYING_BYTES = 32 << 10, /* of a block's weights. More would only delay its mail */
};

/* A walk over the layers. It fills the arrays if there are any, and else only measures. */
typedef struct agenda {
    const tn_cuda_device *device;
    const tn_program *program;
    tn_cuda_resident job;
    tn_cuda_resident_product *products;
    tn_cuda_resident_attention *attentions;
    bool possible;
    int32_t stream;            /* the value that it is now */
    int32_t posted[MAILBOXES]; /* the value in each, or TN_NONE */
    int32_t post_count;
    int32_t routings;
    int32_t widest; /* of the rows */
    int32_t most_heads;
    int32_t most_units;
    int32_t stage_bytes;
} agenda;

tn_op_run tn_cuda_layers_of(const tn_program *program) {
    int32_t first = 1;
    while (first < program->op_count && tn_needs_given_rows(&program->ops[first])) {
        first++;
    }
    return (tn_op_run){first, program->op_count - 2 - first};
}

static tn_cuda_mail mailbox(const agenda *walk, int32_t number) {
    uint32_t *first = walk->job.mail;
    return (tn_cuda_mail){first ? first + (size_t)(number % MAILBOXES) * walk->widest : NULL,
                          number / MAILBOXES + 1};
}

static tn_cuda_mail post(agenda *walk, int32_t value, int32_t width) {
    walk->widest = TN_MAX(walk->widest, TN_ROUND_UP(width, LINE_BYTES));
    walk->posted[walk->post_count % MAILBOXES] = value;
    walk->possible &= width % TN_CUDA_CHUNK == 0;
    return mailbox(walk, walk->post_count++);
}

static tn_cuda_mail mail_with(agenda *walk, int32_t value) {
    for (int32_t back = 1; back <= TN_MIN(MOST_ROWS_BACK, walk->post_count); back++) {
        if (walk->posted[(walk->post_count - back) % MAILBOXES] == value) {
            return mailbox(walk, walk->post_count - back);
        }
    }
    walk->possible = false;
    return (tn_cuda_mail){0};
}

/* For the busiest warp to end soonest. Starting on a cut costs as much as a few slabs. */
static void cut_stages(tn_cuda_resident_product *own, int32_t stages, bool quantised) {
    int32_t least = INT32_MAX;
    for (int32_t cuts = 1; cuts <= TN_MIN(TN_RESIDENT_WARPS, own->slabs); cuts++) {
        const int32_t slabs = TN_DIVIDE_UP(own->slabs, cuts);
        const int32_t cost =
            TN_DIVIDE_UP(stages * cuts, TN_RESIDENT_WARPS) * (slabs + (quantised ? 1 : 3));
        if (cost < least) {
            least = cost;
            own->cuts = cuts;
            own->cut_slabs = slabs;
            own->per_cuts = TN_RECIPROCAL(cuts);
        }
    }
}

static void share_out(tn_cuda_resident_product *own, agenda *walk, const tn_weight *weight) {
    const int32_t slab = tn_cuda_slab_columns(weight->format);
    const int32_t stage_bytes = STAGE_ROWS * tn_cuda_row_bytes(weight->format, weight->columns);
    const int32_t outputs = weight->rows / TN_MAX(weight->matrices, 1) >> own->linear.gated;
    own->each = outputs / own->sharers;
    own->spare = outputs % own->sharers;
    own->slabs = TN_DIVIDE_UP(weight->columns, slab);
    own->padding = own->routing == TN_JOINS ? own->slabs * slab - weight->columns : 0;
    own->per_runs = TN_RECIPROCAL(own->runs);
    const int32_t most = own->each + (own->spare > 0);
    cut_stages(own, TN_DIVIDE_UP(most, STAGE_ROWS) * own->runs, tn_is_quantised(weight->format));
    own->gain = tn_cuda_masks_nibbles(weight->format) ? TN_NIBBLES_GAIN : 1;
    own->per_route_columns = 1.0F / (float)weight->columns;
    own->flying_stages =
        TN_MIN(TN_MAX(TN_DIVIDE_UP(FLYING_BYTES, stage_bytes), 2), TN_RESIDENT_FLYING_STAGES);

    tn_cuda_resident_room *room = &walk->job.room;
    const int32_t places = own->runs * own->cuts;
    const int32_t columns = (own->routing == TN_JOINS ? own->runs : 1) * own->slabs * slab;
    room->operand = TN_MAX(room->operand, columns * (int32_t)sizeof(uint16_t));
    room->sums =
        TN_MAX(room->sums, TN_ROUND_UP(most * places * (int32_t)sizeof(float), LINE_BYTES));
    walk->stage_bytes = TN_MAX(walk->stage_bytes, stage_bytes);
    walk->possible &=
        most <= TN_RESIDENT_BLOCK_OUTPUTS &&
        (tn_is_quantised(weight->format)
             ? tn_cuda_takes(weight->format)
             : weight->format != TN_F32 && weight->columns % TN_RESIDENT_FLOAT_COLUMNS == 0);
}

static void add_product(agenda *walk, tn_cuda_resident_product own, int32_t weight, int32_t output,
                        int32_t residual) {
    share_out(&own, walk, &walk->program->weights[weight]);
    const int32_t copies = own.routing == TN_SPREADS ? own.router.row_routes : 1;
    own.output = post(walk, output, copies * (own.each * own.sharers + own.spare));
    own.adds = residual != TN_NONE;
    own.linear.output.data = NULL;
    walk->possible &= !own.adds || residual == walk->stream;
    walk->stream = own.adds ? output : walk->stream;
    if (walk->products) {
        walk->products[walk->job.product_count] = own;
    }
    walk->job.product_count++;
}

static void add_linear(agenda *walk, const tn_op *op) {
    const tn_program *program = walk->program;
    const tn_linear *linear = &op->linear;
    tn_cuda_resident_product own = {
        .linear.gated = linear->gated,
        .input = mail_with(walk, op->input),
        .in = program->values[op->input].width,
        .sharers = walk->job.blocks,
        .runs = 1 + linear->gated,
        .patient = op[-1].kind == TN_OP_ATTENTION,
    };
    if (walk->products) {
        own.linear = tn_cuda_linear_of(walk->device, op);
    }
    walk->possible &= linear->norm.kind != TN_NORM_LAYER && linear->order == TN_NONE &&
                      tn_linear_width(program, linear) == program->values[op->output].width;
    add_product(walk, own, linear->weight, op->output, linear->residual);
}

static void add_experts(agenda *walk, const tn_op *op) {
    const tn_experts *experts = &op->experts;
    const int32_t width = walk->program->values[op->input].width;
    if (experts->shared || experts->top_k > walk->job.blocks) {
        walk->possible = false;
        return;
    }
    const int32_t inner = walk->program->weights[experts->down].columns;
    tn_cuda_resident_product up = {
        .linear.gated = true,
        .input = mail_with(walk, op->input),
        .scores = mail_with(walk, experts->scores),
        .routing = TN_SPREADS,
        .routings_before = walk->routings++,
        .expert_rows = 2 * inner,
        .in = width,
        .router.row_routes = experts->top_k,
        .sharers = walk->job.blocks / experts->top_k,
        .runs = 2,
    };
    tn_cuda_resident_product down = {.routing = TN_JOINS,
                                     .expert_rows = width,
                                     .in = experts->top_k * inner,
                                     .sharers = walk->job.blocks,
                                     .runs = experts->top_k};
    if (walk->products) {
        up.router = tn_cuda_router_of(walk->device, op);
        up.linear = tn_cuda_up_of(walk->device, op).linear;
        down.linear = tn_cuda_down_of(walk->device, op).linear;
    }
    walk->possible &= experts->routed <= TN_RESIDENT_SCORES && inner % TN_CUDA_CHUNK == 0 &&
                      experts->up_order == TN_NONE && experts->down_order == TN_NONE;
    add_product(walk, up, experts->up, TN_NONE, TN_NONE);
    down.input = mailbox(walk, walk->post_count - 1);
    add_product(walk, down, experts->down, op->output, experts->residual);
}

static size_t part_words(const agenda *walk) {
    return (size_t)walk->most_heads * TN_RESIDENT_SPLITS * TN_RESIDENT_PART_WORDS;
}

static void add_attention(agenda *walk, const tn_op *op) {
    const tn_attention *own = &op->attention;
    const int32_t units = tn_cuda_decode_units(own->heads, own->kv_heads);
    const tn_cuda_mail input = mail_with(walk, op->input);
    const tn_cuda_mail output = post(walk, op->output, own->heads * own->head_size);
    const int32_t bytes = tn_cuda_resident_attention_bytes(own, walk->program->narrow_kv);
    walk->job.room.attention = TN_MAX(walk->job.room.attention, TN_ROUND_UP(bytes, LINE_BYTES));
    walk->most_heads = TN_MAX(walk->most_heads, own->heads);
    walk->most_units = TN_MAX(walk->most_units, units);
    walk->possible &=
        own->source == TN_KV_OWN && own->head_size <= TN_RESIDENT_HEAD &&
        own->head_size % TN_CUDA_CHUNK == 0 &&
        walk->program->values[op->input].width == own->heads * own->head_size + tn_kv_width(own);
    if (walk->attentions) {
        walk->attentions[walk->job.attention_count] = (tn_cuda_resident_attention){
            .attention = tn_cuda_attention_of(walk->device, op),
            .input = input,
            .parts = {walk->job.mail + (size_t)MAILBOXES * walk->widest,
                      walk->job.attention_count + 1},
            .output = output,
            .products_before = walk->job.product_count,
            .most_splits = TN_MIN(walk->job.blocks / units, TN_RESIDENT_SPLITS),
        };
    }
    walk->job.attention_count++;
}

static void walk_layers(agenda *walk) {
    const tn_program *program = walk->program;
    const tn_op_run layers = tn_cuda_layers_of(program);
    const tn_op *first = program->ops + layers.first;
    walk->job.product_count = walk->job.attention_count = walk->post_count = walk->routings = 0;
    walk->stream = first->input;
    post(walk, walk->stream, walk->job.stream_width);
    for (const tn_op *op = first; op < first + layers.count && walk->possible; op++) {
        if (op->kind == TN_OP_LINEAR) {
            add_linear(walk, op);
        } else if (op->kind == TN_OP_EXPERTS) {
            add_experts(walk, op);
        } else if (op->kind == TN_OP_ATTENTION) {
            add_attention(walk, op);
        } else if (tn_needs_given_rows(op) && op->input == walk->stream) {
            walk->posted[(walk->post_count - 1) % MAILBOXES] = walk->stream = op->output;
        } else {
            walk->possible = false;
        }
    }
    walk->possible &= first[layers.count].input == walk->stream &&
                      walk->posted[(walk->post_count - 1) % MAILBOXES] == walk->stream;
}

static agenda measure(const tn_cuda_device *device, const tn_program *program) {
    const tn_op_run layers = tn_cuda_layers_of(program);
    agenda walk = {device, program, .possible = device->is_hopper && layers.count > 0};
    if (!walk.possible || !program->values[program->ops[layers.first].input].precise) {
        return (agenda){0};
    }
    tn_cuda_resident *job = &walk.job;
    job->stream_width = program->values[program->ops[layers.first].input].width;
    /* With a share of the stream, no block can fall a layer behind the others. */
    job->blocks = TN_MIN(device->multiprocessors, job->stream_width);
    walk_layers(&walk);
    job->mail_words = MAILBOXES * walk.widest + (int32_t)part_words(&walk);
    job->ring_bytes = (int32_t)device->queue.shared_bytes - tn_cuda_resident_fixed_bytes(job->room);
    walk.possible &= 2 * walk.stage_bytes <= job->ring_bytes && walk.most_units <= job->blocks &&
                     walk.post_count <= MAILBOXES * TN_RESIDENT_LAST_TAG &&
                     job->attention_count <= TN_RESIDENT_LAST_TAG;
    return walk;
}

static size_t carve(agenda *walk, char *memory) {
    tn_cuda_carver carver = {memory, 0};
    walk->products = tn_cuda_carve(&carver, walk->job.product_count, sizeof *walk->products);
    walk->attentions = tn_cuda_carve(&carver, walk->job.attention_count, sizeof *walk->attentions);
    return carver.used;
}

tine_status tn_cuda_prepare_resident(tn_cuda_device *device, tine_error *error) {
    const tn_program *program = device->program;
    agenda walk = tn_has_whole_steps(program) ? measure(device, program) : (agenda){0};
    if (!walk.possible) {
        return TINE_OK;
    }
    const size_t bytes = carve(&walk, NULL);
    TN_TRY(tn_cuda_allocate(&device->resident_memory, device,
                            bytes + walk.job.mail_words * sizeof(uint32_t), "a step's mail",
                            error));
    carve(&walk, device->resident_memory);
    const tn_op_run layers = tn_cuda_layers_of(program);
    walk.job.products = walk.products;
    walk.job.attentions = walk.attentions;
    walk.job.mail = (uint32_t *)(device->resident_memory + bytes);
    walk.job.stream = tn_cuda_value(device, program->ops[layers.first].input).data;

    char *staging = calloc(bytes, 1);
    if (!staging) {
        return TN_FAIL_MEMORY(error);
    }
    carve(&walk, staging);
    memcpy(device->store_widths, program->store_widths, sizeof device->store_widths);
    walk_layers(&walk);
    walk.products[walk.job.product_count - 1].linear.output = tn_cuda_value(device, walk.stream);
    device->resident = walk.job;
    const cudaError_t copied = cudaMemcpyAsync(device->resident_memory, staging, bytes,
                                               cudaMemcpyHostToDevice, device->queue.stream);
    const cudaError_t waited = cudaStreamSynchronize(device->queue.stream);
    free(staging);
    return tn_cuda_check(copied != cudaSuccess ? copied : waited, "cudaMemcpyAsync", error);
}

bool tn_cuda_can_reside(const tn_cuda_device *device, const tn_program *program) {
    return measure(device, program).possible;
}
