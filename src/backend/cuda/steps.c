/* The memory that steps work in, and their way to the card and back. A step is written to mapped
 * host memory, and a kernel copies it to where the others read it. A decode step then replays its
 * plan's graph; any other launches its kernels one by one, at its own sizes. In a part of
 * a program each segment has a graph, in which kernels also copy the values that cross. */
#include "backend/cuda/device.h"

/* The pages come last, so that only those in use are copied. */
static tn_cuda_step lay_out_step(tn_cuda_carver *carver, const tn_cuda_device *device) {
    const tn_limits *limits = &device->limits;
    size_t tables = 0;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        tables += device->program->store_widths[store] > 0 ? limits->sequences : 0;
    }
    const size_t pages_each = TN_DIVIDE_UP((size_t)limits->context, TN_CUDA_PAGE_TOKENS);
    const size_t sequences = (size_t)TN_STORE_COUNT * limits->sequences;
    tn_cuda_step step;
    step.header = tn_cuda_carve(carver, 1, sizeof *step.header);
    step.sequences = tn_cuda_carve(carver, sequences, sizeof *step.sequences);
    step.outputs = tn_cuda_carve(carver, limits->outputs, sizeof *step.outputs);
    step.tokens = tn_cuda_carve(carver, limits->tokens, sizeof *step.tokens);
    step.pages = tn_cuda_carve(carver, tables * pages_each, sizeof *step.pages);
    return step;
}

static tn_format format_of(bool precise) {
    return precise ? TN_F32 : TN_BF16;
}

static bool has_op(const tn_program *program, tn_op_kind kind) {
    bool found = false;
    for (int32_t i = 0; i < program->op_count; i++) {
        found = found || program->ops[i].kind == kind;
    }
    return found;
}

static size_t lay_out_work(tn_cuda_device *device, size_t scratch_bytes) {
    const tn_program *program = device->program;
    const tn_limits *limits = &device->limits;
    tn_cuda_carver carver = {device->work_memory, 0};
    for (int32_t i = 0; i < program->buffer_count; i++) {
        const tn_value_buffer *buffer = &program->buffers[i];
        device->buffers[i] = tn_cuda_carve(
            &carver, buffer->per_output ? limits->outputs : limits->tokens,
            tn_format_bytes(format_of(buffer->precise), tn_cuda_pitch(buffer->width)));
    }
    const size_t logits = program->values[program->result].width;
    device->rotaries = tn_cuda_carve(&carver, program->rotary_count, sizeof(tn_rotary));
    device->scratch = tn_cuda_carve(&carver, scratch_bytes, 1);
    device->counters = tn_cuda_carve(&carver, TN_CUDA_COUNTERS, sizeof(uint32_t));
    device->slots = tn_cuda_carve(&carver, limits->sequences, sizeof(tn_cuda_slot));
    const size_t samplers = has_op(program, TN_OP_SAMPLE) ? limits->sequences : 0;
    device->draws = tn_cuda_carve(&carver, samplers, sizeof(tn_cuda_draw));
    device->history = tn_cuda_carve(&carver, samplers * logits, sizeof(tn_cuda_history));
    device->places = tn_cuda_carve(&carver, limits->tokens, sizeof(tn_row_place));
    device->lookups = has_op(program, TN_OP_LOOKUP)
                          ? tn_cuda_carve(&carver, limits->tokens, sizeof(tn_row_lookups))
                          : NULL;
    device->step = lay_out_step(&carver, device);
    return carver.used;
}

static size_t value_bytes(const tn_value *value, size_t tokens, size_t outputs) {
    return (value->per_output ? outputs : tokens) *
           tn_format_bytes(format_of(value->precise), tn_cuda_pitch(value->width));
}

static size_t port_bytes(const tn_cuda_device *device, int32_t buffer, tn_value_list crossing) {
    size_t most = 0;
    for (int32_t i = 0; i < crossing.count; i++) {
        const tn_value *value = &device->program->values[crossing.values[i]];
        const size_t bytes = value_bytes(value, device->limits.tokens, device->limits.outputs);
        most = value->buffer == buffer ? TN_MAX(most, bytes) : most;
    }
    return most;
}

static size_t lay_out_ports(tn_cuda_device *device) {
    const tn_program *program = device->program;
    tn_cuda_carver carver = {device->port_memory, 0};
    for (int32_t buffer = 0; buffer < program->buffer_count; buffer++) {
        size_t bytes = 0;
        for (int32_t i = 0; i < program->segment_count; i++) {
            const size_t taken = port_bytes(device, buffer, program->segments[i].takes);
            const size_t given = port_bytes(device, buffer, program->segments[i].gives);
            bytes = TN_MAX(bytes, TN_MAX(taken, given));
        }
        device->ports[buffer] = tn_cuda_carve(&carver, bytes, 1);
    }
    return carver.used;
}

static tine_status prepare_ports(tn_cuda_device *device, tine_error *error) {
    device->ports = tn_arena_alloc(&device->arena, device->program->buffer_count, sizeof(char *));
    if (!device->ports) {
        return TN_FAIL_MEMORY(error);
    }
    const size_t bytes = lay_out_ports(device);
    if (bytes > 0) {
        TN_CUDA_TRY(cudaHostAlloc((void **)&device->port_memory, bytes, cudaHostAllocMapped));
        memset(device->port_memory, 0, bytes); /* a graph copies a whole bucket of rows */
        lay_out_ports(device);
    }
    return TINE_OK;
}

static size_t graph_count(const tn_cuda_device *device) {
    return (size_t)(1 + device->program->segment_count) * TN_CUDA_NEEDS_KINDS;
}

tine_status tn_cuda_prepare_steps(tn_cuda_device *device, size_t scratch_bytes, tine_error *error) {
    const tn_program *program = device->program;
    const tn_limits *limits = &device->limits;
    device->buffers = tn_arena_alloc(&device->arena, program->buffer_count, sizeof(char *));
    device->slot_needs = tn_arena_alloc(&device->arena, limits->sequences, sizeof(unsigned));
    cudaGraphExec_t *graphs =
        tn_arena_alloc(&device->arena, TN_MAX_PLANS * graph_count(device), sizeof(cudaGraphExec_t));
    if (!device->buffers || !device->slot_needs || !graphs) {
        return TN_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < TN_MAX_PLANS; i++) {
        device->graphs[i].all = graphs + i * graph_count(device);
    }
    TN_TRY(prepare_ports(device, error));
    const size_t bytes = lay_out_work(device, scratch_bytes);
    TN_TRY(tn_cuda_allocate(&device->work_memory, device, bytes, "a step's values", error));
    lay_out_work(device, scratch_bytes);
    TN_CUDA_TRY(cudaMemsetAsync(device->work_memory, 0, bytes, device->queue.stream));
    if (program->rotary_count > 0) {
        TN_CUDA_TRY(cudaMemcpyAsync(device->rotaries, program->rotaries,
                                    program->rotary_count * sizeof(tn_rotary),
                                    cudaMemcpyHostToDevice, device->queue.stream));
    }
    const size_t step_bytes = device->work_memory + bytes - (char *)device->step.header;
    for (tn_cuda_flight *flight = device->flights; flight < device->flights + TN_CUDA_FLIGHTS;
         flight++) {
        TN_CUDA_TRY(cudaHostAlloc((void **)&flight->step,
                                  step_bytes + limits->outputs * sizeof(tn_sample),
                                  cudaHostAllocMapped));
        flight->samples = (tn_sample *)(flight->step + step_bytes);
        TN_CUDA_TRY(cudaEventCreateWithFlags(&flight->done, cudaEventDisableTiming));
    }
    TN_CUDA_TRY(cudaEventCreate(&device->stopwatch[0]));
    TN_CUDA_TRY(cudaEventCreate(&device->stopwatch[1]));
    return TINE_OK;
}

/* A graph that is running lasts until it ends. */
static cudaError_t drop_graphs(tn_cuda_graphs *graphs, const tn_cuda_device *device) {
    cudaError_t failure = cudaSuccess;
    for (size_t i = 0; graphs->all && i < graph_count(device); i++) {
        const cudaError_t result =
            graphs->all[i] ? cudaGraphExecDestroy(graphs->all[i]) : cudaSuccess;
        failure = result != cudaSuccess ? result : failure;
        graphs->all[i] = NULL;
    }
    graphs->serial = 0;
    return failure;
}

static void free_event(cudaEvent_t event) {
    if (event) {
        (void)cudaEventDestroy(event);
    }
}

void tn_cuda_free_steps(tn_cuda_device *device) {
    for (int i = 0; i < TN_MAX_PLANS; i++) {
        (void)drop_graphs(&device->graphs[i], device);
    }
    for (int i = 0; i < TN_CUDA_FLIGHTS; i++) {
        free_event(device->flights[i].done);
        (void)cudaFreeHost(device->flights[i].step);
    }
    free_event(device->stopwatch[0]);
    free_event(device->stopwatch[1]);
    (void)cudaFreeHost(device->port_memory);
    (void)cudaFree(device->work_memory);
}

tn_cuda_matrix tn_cuda_value(const tn_cuda_device *device, int32_t value) {
    if (value == TN_NONE) {
        return (tn_cuda_matrix){0};
    }
    const tn_value *own = &device->program->values[value];
    return (tn_cuda_matrix){device->buffers[own->buffer], tn_cuda_pitch(own->width),
                            format_of(own->precise)};
}

int32_t tn_cuda_rows(const tn_cuda_device *device, const tn_op *op) {
    return tn_op_is_per_output(device->program, op) ? device->sizes.outputs : device->sizes.tokens;
}

const int32_t *tn_cuda_row_count(const tn_cuda_device *device, const tn_op *op) {
    const tn_cuda_step_header *header = device->step.header;
    return tn_op_is_per_output(device->program, op) ? &header->output_count : &header->token_count;
}

/* Writes the entries of a sequence's table that a step may follow, and returns how many. */
static int32_t write_table(int32_t *out, int32_t *first, const tn_step_sequence *sequence,
                           tn_store store, const tn_program *program) {
    const int32_t from[] = {
        [TN_STORE_PAGES] = 0,
        [TN_STORE_WINDOW_PAGES] = TN_MAX(sequence->position - program->window + 1, 0),
        [TN_STORE_STATES] = sequence->position,
    };
    *first = from[store] / TN_CUDA_PAGE_TOKENS;
    const int32_t length = sequence->position + sequence->row_count;
    if (program->store_widths[store] == 0) {
        return 0;
    }
    if (store != TN_STORE_STATES) {
        const int32_t count = TN_DIVIDE_UP(length, TN_CUDA_PAGE_TOKENS) - *first;
        memcpy(out, tn_pages_in(sequence, store) + *first, count * sizeof *out);
        return count;
    }
    const int32_t count = length / TN_CUDA_PAGE_TOKENS - *first;
    for (int32_t i = 0; i < count; i++) {
        out[i] = sequence->snapshots ? sequence->snapshots[*first + i] : -1;
    }
    return count;
}

/* Returns how many bytes it wrote. */
static size_t write_step(const tn_cuda_flight *flight, const tn_cuda_device *device,
                         const tn_step *step) {
    const tn_limits *limits = &device->limits;
    const tn_cuda_step out = lay_out_step(&(tn_cuda_carver){flight->step, 0}, device);
    *out.header = (tn_cuda_step_header){step->token_count, step->sequence_count, step->output_count,
                                        flight->samples};
    if (step->tokens) {
        memcpy(out.tokens, step->tokens, step->token_count * sizeof *out.tokens);
    }
    for (int32_t i = 0; i < step->output_count; i++) {
        out.outputs[i] = step->outputs[i];
    }
    int32_t page_count = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const tn_step_sequence *in = &step->sequences[i];
        for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
            int32_t first = 0;
            const int32_t count =
                write_table(out.pages + page_count, &first, in, store, device->program);
            out.sequences[store * limits->sequences + i] = (tn_cuda_sequence){
                in->first_row,      in->row_count,  in->position, in->slot,        in->rotary_table,
                page_count - first, in->state_from, in->state_to, in->rotary_shift};
            page_count += count;
        }
    }
    return (char *)(out.pages + page_count) - flight->step;
}

/* These go by themselves, since a decode step has none, and should not copy the room for them. */
static tine_status send_row_arrays(const tn_cuda_device *device, const tn_step *step,
                                   tine_error *error) {
    cudaStream_t stream = device->queue.stream;
    const size_t lookup_bytes = step->token_count * sizeof *step->lookups;
    if (step->places) {
        TN_CUDA_TRY(cudaMemcpyAsync(device->places, step->places,
                                    step->token_count * sizeof *step->places,
                                    cudaMemcpyHostToDevice, stream));
    }
    if (device->lookups && step->lookups) {
        TN_CUDA_TRY(cudaMemcpyAsync(device->lookups, step->lookups, lookup_bytes,
                                    cudaMemcpyHostToDevice, stream));
    } else if (device->lookups) {
        TN_CUDA_TRY(cudaMemsetAsync(device->lookups, 0, lookup_bytes, stream));
    }
    return TINE_OK;
}

tine_status tn_cuda_begin_step(tn_cuda_device *device, const tn_shape *shape, const tn_step *step,
                               const int32_t store_widths[TN_STORE_COUNT], tine_error *error) {
    const tn_cuda_flight *flight = &device->flights[device->submitted % TN_CUDA_FLIGHTS];
    const tn_cuda_copy copy = {device->step.header, flight->step, write_step(flight, device, step)};
    const tn_shape own = {.tokens = step->token_count,
                          .sequences = step->sequence_count,
                          .outputs = step->output_count};
    device->sizes = shape->decode ? *shape : own;
    memcpy(device->store_widths, store_widths, sizeof device->store_widths);
    device->host_step = step;
    device->needs = 0;
    for (int32_t i = 0; i < step->output_count; i++) {
        device->needs |= step->outputs[i].slot >= 0 ? device->slot_needs[step->outputs[i].slot] : 0;
    }
    TN_TRY(tn_cuda_enter(error));
    TN_TRY(send_row_arrays(device, step, error));
    device->queue.fenced = true;
    TN_CUDA_TRY(tn_cuda_launch_copy(&device->queue, &copy));
    device->queue.fenced = true;
    return TINE_OK;
}

tine_status tn_cuda_capture(cudaGraphExec_t *out, tn_cuda_device *device, tn_cuda_launcher *launch,
                            const void *work, tine_error *error) {
    cudaGraph_t graph = NULL;
    TN_CUDA_TRY(cudaStreamBeginCapture(device->queue.stream, cudaStreamCaptureModeRelaxed));
    tine_status status = launch(device, work, error);
    const cudaError_t ended = cudaStreamEndCapture(device->queue.stream, &graph);
    if (status == TINE_OK) {
        status = tn_cuda_check(ended, "cudaStreamEndCapture", error);
    }
    if (status == TINE_OK) {
        status = tn_cuda_check(cudaGraphInstantiate(out, graph, 0), "cudaGraphInstantiate", error);
    }
    const cudaError_t destroyed = graph ? cudaGraphDestroy(graph) : cudaSuccess;
    return status == TINE_OK ? tn_cuda_check(destroyed, "cudaGraphDestroy", error) : status;
}

tn_port tn_cuda_port(void *state, int32_t value) {
    const tn_cuda_device *device = state;
    const tn_value *own = &device->program->values[value];
    return (tn_port){device->ports[own->buffer], tn_cuda_pitch(own->width),
                     format_of(own->precise)};
}

static tine_status launch_crossing(tn_cuda_device *device, tn_value_list crossing, bool inwards,
                                   tine_error *error) {
    for (int32_t i = 0; i < crossing.count; i++) {
        const tn_value *value = &device->program->values[crossing.values[i]];
        char *own = device->buffers[value->buffer];
        char *port = device->ports[value->buffer];
        const tn_cuda_copy copy = {inwards ? own : port, inwards ? port : own,
                                   value_bytes(value, device->sizes.tokens, device->sizes.outputs)};
        if (copy.bytes > 0) {
            TN_CUDA_TRY(tn_cuda_launch_copy(&device->queue, &copy));
        }
    }
    return TINE_OK;
}

/* A plan's ops: those of one segment, or with TN_NONE all. */
typedef struct stretch {
    const tn_plan *plan;
    int32_t segment;
} stretch;

static tine_status launch_stretch(tn_cuda_device *device, const void *work, tine_error *error) {
    const stretch *ops = work;
    const tn_program *program = device->program;
    device->queue.fenced = true;
    if (ops->segment == TN_NONE) {
        return tn_plan_launch(device, program, ops->plan, error);
    }
    TN_TRY(launch_crossing(device, program->segments[ops->segment].takes, true, error));
    device->queue.fenced = true;
    TN_TRY(tn_plan_launch_segment(device, program, ops->plan, ops->segment, error));
    return launch_crossing(device, program->segments[ops->segment].gives, false, error);
}

static bool ends_step(const tn_cuda_device *device, stretch ops) {
    return ops.segment == TN_NONE || ops.segment == device->program->segment_count - 1;
}

static tine_status replay(tn_cuda_device *device, stretch ops, tine_error *error) {
    tn_cuda_graphs *graphs = &device->graphs[ops.plan->index];
    if (graphs->serial != ops.plan->serial) {
        TN_CUDA_TRY(drop_graphs(graphs, device));
        graphs->serial = ops.plan->serial;
    }
    const unsigned needs = ends_step(device, ops) ? device->needs : 0;
    cudaGraphExec_t *graph = &graphs->all[(size_t)(ops.segment + 1) * TN_CUDA_NEEDS_KINDS + needs];
    if (!*graph) {
        const tine_status status = tn_cuda_capture(graph, device, launch_stretch, &ops, error);
        if (status == TINE_OUT_OF_MEMORY) { /* the step itself needs none */
            *graph = NULL;
            return launch_stretch(device, &ops, error);
        }
        TN_TRY(status);
    }
    TN_CUDA_TRY(cudaGraphLaunch(*graph, device->queue.stream));
    return TINE_OK;
}

/* Waits for a stretch that does not end the step, as the host goes on from there. */
static tine_status run(tn_cuda_device *device, stretch ops, const tn_step *step,
                       tine_error *error) {
    const tn_shape *shape = &ops.plan->shape;
    if (ops.segment == TN_NONE || ops.segment == 0) {
        TN_TRY(tn_cuda_begin_step(device, shape, step, device->program->store_widths, error));
    }
    TN_TRY(shape->decode ? replay(device, ops, error) : launch_stretch(device, &ops, error));
    if (!ends_step(device, ops)) {
        return tn_cuda_check(cudaStreamSynchronize(device->queue.stream), "a segment", error);
    }
    const tn_cuda_flight *flight = &device->flights[device->submitted % TN_CUDA_FLIGHTS];
    TN_CUDA_TRY(cudaEventRecord(flight->done, device->queue.stream));
    device->submitted++;
    return TINE_OK;
}

tine_status tn_cuda_submit(void *state, const tn_plan *plan, const tn_step *step,
                           tine_error *error) {
    return run(state, (stretch){plan, TN_NONE}, step, error);
}

tine_status tn_cuda_run_segment(void *state, const tn_plan *plan, const tn_step *step,
                                int32_t index, tine_error *error) {
    return run(state, (stretch){plan, index}, step, error);
}

tine_status tn_cuda_collect(const tn_sample **out, void *state, tine_error *error) {
    tn_cuda_device *device = state;
    const tn_cuda_flight *flight = &device->flights[device->collected++ % TN_CUDA_FLIGHTS];
    TN_CUDA_TRY(cudaEventSynchronize(flight->done));
    *out = flight->samples;
    return TINE_OK;
}
