/* Plans a model's memory on a device, or on a card and its host. */
#include "runtime/placement.h"

#include <stdio.h>

#include "backend/problem.h"
#include "backend/split.h"
#include "base/system.h"
#include "runtime/census.h"

enum {
    USUAL_SEQUENCES = 16,
    MOST_SEQUENCES = 1024,
    MOST_THREADS = 1024,
    LARGEST_CHUNK = 16384,
    SHORTEST_USEFUL_CONTEXT = 512,
    SAMPLER_BYTES_PER_TOKEN = 8,
    /* Outputs beyond one for each sequence serve the logprobs of prompts. */
    SPARE_OUTPUTS = 31,
    SHARED_MODEL_OUTPUTS = 128,
    LARGE_VOCABULARY = 200000, /* gets half as many, as logits would be most of its work */
    LEAST_HYBRID_CHUNK = 2048,
    MOST_CHUNK_HALVINGS = 2,
    SHORT_INPUT = 8, /* by default, a step has room for its tokens in inputs of this many */
};

/* The rest is left to the driver, the allocator and the program around the library. */
#define USABLE_SHARE 0.95

/* Tokens times parameters, in a step that a short query may have to wait for. */
#define MOST_PACKED_WORK 1e13

static tine_status check_options(const tine_load_options *options, int32_t trained_context,
                                 tine_error *error) {
    const struct {
        const char *name;
        int32_t value;
        int32_t least;
        int32_t most;
    } ranges[] = {
        {"threads", options->threads, 1, MOST_THREADS},
        {"context", options->context, 2, trained_context},
        {"max_sequences", options->max_sequences, 1, MOST_SEQUENCES},
        {"prefill_chunk", options->prefill_chunk, 1, LARGEST_CHUNK},
    };
    for (size_t i = 0; i < TN_COUNT(ranges); i++) {
        if (ranges[i].value != 0 &&
            (ranges[i].value < ranges[i].least || ranges[i].value > ranges[i].most)) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "%s is %d; for this model it must be from %d to %d", ranges[i].name,
                           ranges[i].value, ranges[i].least, ranges[i].most);
        }
    }
    const char *negative = options->memory_bytes < 0    ? "memory_bytes"
                           : options->cache_bytes < -1  ? "cache_bytes"
                           : options->cache_entries < 0 ? "cache_entries"
                                                        : NULL;
    return negative ? TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s cannot be negative", negative)
                    : TINE_OK;
}

tine_status tn_estimate_work(int64_t *out, const tn_engine *engine, const tn_program *program,
                             const tn_limits *limits, tine_error *error) {
    const tn_limits rounded = tn_round_limits(limits);
    size_t bytes = 0;
    TN_TRY(tn_engine_scratch(&bytes, engine, program, limits, error));
    for (int32_t i = 0; i < program->buffer_count; i++) {
        const size_t rows = program->buffers[i].per_output ? rounded.outputs : rounded.tokens;
        const bool narrow = engine->backend->narrows_values && !program->buffers[i].precise;
        bytes += rows * tn_format_bytes(narrow ? TN_BF16 : TN_F32, program->buffers[i].width);
    }
    const tn_program *whole = program->whole ? program->whole : program;
    if (whole->ops[whole->op_count - 1].kind == TN_OP_SAMPLE) {
        bytes += (size_t)rounded.sequences * program->vocabulary * SAMPLER_BYTES_PER_TOKEN;
    }
    *out = (int64_t)bytes;
    return TINE_OK;
}

/* Below 0 if the weights and the work alone do not fit. */
static int64_t room_for_stores(const tn_share *share) {
    return share->budget_bytes - share->weight_bytes - share->work_bytes - share->tower_bytes;
}

static int64_t needed_bytes(const tn_share *share, int32_t context) {
    return share->weight_bytes + share->work_bytes + share->tower_bytes +
           tn_context_bytes(&share->needs, context);
}

static int32_t longest_context(const tn_placement *placement, int32_t most) {
    for (int32_t i = 0; i < placement->share_count; i++) {
        const tn_share *share = &placement->shares[i];
        most = tn_longest_context(&share->needs, room_for_stores(share), most);
    }
    return most;
}

/* Running streams wait for a whole chunk, so a model that does more for a token takes a smaller
 * one. */
static int32_t usual_chunk(const tn_backend *backend, const tn_program *program) {
    const bool is_hybrid = program->store_widths[TN_STORE_STATES] > 0;
    const int64_t active = tn_count_active(program);
    int32_t halvings = 0;
    while (halvings < MOST_CHUNK_HALVINGS && active >> halvings > backend->chunk_parameters) {
        halvings++;
    }
    const int32_t larger = TN_MAX(2 * backend->prefill_chunk, LEAST_HYBRID_CHUNK);
    return (is_hybrid ? larger : backend->prefill_chunk) >> halvings;
}

static const tn_program *program_of(const tn_engine *part, const tn_placing *job) {
    return part->program ? part->program : &job->architecture->program;
}

static bool generates(const tn_placing *job) {
    return job->architecture->task.kind == TN_TASK_GENERATION;
}

static int32_t wanted_context(const tn_placing *job) {
    const tn_architecture *architecture = job->architecture;
    return job->options.context ? job->options.context
           : generates(job)     ? architecture->context
                                : architecture->task.max_tokens;
}

/* No stream waits on a model that embeds or scores, so its steps may be larger. */
static int32_t packed_chunk(const tn_backend *backend, const tn_program *program, int32_t most) {
    const double active = (double)tn_count_active(program);
    int32_t chunk = TN_MIN(backend->packed_chunk, most);
    while (chunk * active > MOST_PACKED_WORK) {
        chunk /= 2;
    }
    return TN_MAX(chunk, usual_chunk(backend, program));
}

static void plan_packed_limits(tn_placement *out, const tn_placing *job) {
    tine_model_info *info = &out->info;
    tn_limits *limits = &out->limits;
    const bool whole = tn_inputs_are_whole(&job->architecture->task);
    const int32_t usual = TN_MIN(TN_DIVIDE_UP(info->prefill_chunk, SHORT_INPUT), MOST_SEQUENCES);
    const int32_t given = job->options.max_sequences;
    info->max_sequences = given ? TN_MIN(given, info->prefill_chunk) : usual;
    limits->tokens = TN_MAX(info->prefill_chunk, whole ? limits->context : 0);
    limits->sequences = limits->outputs = info->max_sequences;
}

static void plan_limits(tn_placement *out, tn_engine *engine, const tn_placing *job,
                        int32_t most_packed) {
    tine_model_info *info = &out->info;
    const tn_engine *device = tn_part(engine, 0);
    const tn_program *program = program_of(device, job);
    info->prefill_chunk = packed_chunk(device->backend, program, generates(job) ? 0 : most_packed);
    if (info->cpu_layers > 0 || info->cpu_expert_layers > 0) {
        const tn_engine *host = tn_part(engine, TN_SIDE_HOST);
        info->prefill_chunk =
            TN_MIN(info->prefill_chunk, usual_chunk(host->backend, host->program));
    }
    if (job->options.prefill_chunk) {
        info->prefill_chunk = job->options.prefill_chunk;
    }
    tn_limits *limits = &out->limits;
    limits->context = wanted_context(job);
    if (!generates(job)) {
        plan_packed_limits(out, job);
        return;
    }
    limits->sequences = info->max_sequences;
    limits->tokens = TN_MAX(info->prefill_chunk, limits->sequences + job->whole_rows);
    const int32_t shared_outputs =
        SHARED_MODEL_OUTPUTS >> (info->vocabulary_size > LARGE_VOCABULARY);
    limits->outputs =
        TN_MAX(limits->sequences + SPARE_OUTPUTS, limits->sequences > 1 ? shared_outputs : 0);
    limits->outputs = TN_MIN(limits->outputs, limits->tokens);
}

/* `memory_bytes` bounds the first device only. */
static tine_status add_share(tn_placement *out, const tn_engine *part, const tn_placing *job,
                             tine_error *error) {
    const tn_backend *backend = part->backend;
    const tn_program *program = program_of(part, job);
    const int64_t given = out->share_count == 0 ? job->options.memory_bytes : 0;
    tn_device_info device = {0};
    backend->describe(&device, part->device);
    tn_share *share = &out->shares[out->share_count++];
    *share = (tn_share){
        .device = backend->name,
        .free_bytes = device.free_bytes,
        .budget_bytes =
            TN_MIN((int64_t)(USABLE_SHARE * (double)device.free_bytes), given ? given : INT64_MAX),
        .weight_bytes = tn_count_weight_bytes(program),
        .tower_bytes = job->tower_bytes[share - out->shares],
        .needs.page_tokens = backend->page_tokens,
        .needs.window = job->architecture->program.window,
        .needs.prefill_chunk =
            generates(job) ? TN_MAX(out->info.prefill_chunk, job->whole_rows) : out->limits.tokens,
        .needs.sequences = out->info.max_sequences,
        .needs.cache_bytes = job->options.cache_bytes,
        .needs.cache_entries = job->options.cache_entries,
        .needs.packed = !generates(job),
    };
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        share->needs.item_bytes[store] = (int64_t)tn_item_bytes(backend, program, store);
    }
    out->info.kv_bytes_per_token +=
        (int64_t)(program->store_widths[TN_STORE_PAGES] * tn_kv_number_bytes(backend, program));
    return tn_estimate_work(&share->work_bytes, part, program, &out->limits, error);
}

/* An item lies on every side that uses its store, so there are as many as all of those can hold. */
static void plan_stores(tn_placement *out) {
    bool used[TN_STORE_COUNT] = {0};
    for (int32_t i = 0; i < out->share_count; i++) {
        const tn_share *share = &out->shares[i];
        int32_t items[TN_STORE_COUNT];
        tn_cache_caps caps;
        tn_plan_stores(items, &caps, &share->needs, room_for_stores(share), out->info.context);
        out->cache = i == 0 ? caps : out->cache;
        out->cache.marks = TN_MIN(out->cache.marks, caps.marks);
        for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
            int32_t *limit = &out->limits.items[store];
            int32_t *cached = &out->cache.items[store];
            const bool uses = share->needs.item_bytes[store] > 0;
            if (uses || !used[store]) {
                *limit = used[store] ? TN_MIN(*limit, items[store]) : items[store];
                *cached = used[store] ? TN_MIN(*cached, caps.items[store]) : caps.items[store];
            }
            used[store] = used[store] || uses;
        }
    }
}

/* Settles the context, now that the weights and the work are known. */
static void plan_context(tn_placement *out, const tine_load_options *options) {
    tine_model_info *info = &out->info;
    tn_limits *limits = &out->limits;
    const tn_share *end = out->shares + out->share_count;
    int32_t usual = limits->context;
    for (const tn_share *share = out->shares; share < end; share++) {
        usual = tn_usual_context(&share->needs, room_for_stores(share), usual);
    }
    if (!options->context && usual >= SHORTEST_USEFUL_CONTEXT) {
        limits->context = usual;
    }
    info->context = limits->context;
    info->fits = longest_context(out, info->context) == info->context;
    for (const tn_share *share = out->shares; share < end; share++) {
        info->kv_bytes_per_sequence += tn_fixed_sequence_bytes(&share->needs, info->context);
    }
    if (info->fits) {
        plan_stores(out);
    }
}

static void describe_shares(tn_placement *out) {
    tine_model_info *info = &out->info;
    const tn_share *device = &out->shares[0];
    info->free_bytes = device->free_bytes;
    info->budget_bytes = device->budget_bytes;
    info->weight_bytes = device->weight_bytes;
    info->work_bytes = device->work_bytes;
    info->needed_bytes = needed_bytes(device, info->context);
    if (out->share_count > 1) {
        const tn_share *host = &out->shares[TN_SIDE_HOST];
        info->cpu_budget_bytes = host->budget_bytes;
        info->cpu_weight_bytes = host->weight_bytes;
        info->cpu_needed_bytes = needed_bytes(host, info->context);
    }
}

static tine_status plan_steps(tn_placement *out, tn_engine *engine, const tn_offload *offload,
                              const tn_placing *job, int32_t most_packed, tine_error *error) {
    const tn_architecture *architecture = job->architecture;
    const tn_program *program = &architecture->program;
    tn_device_info device = {0};
    engine->backend->describe(&device, engine->device);
    *out = (tn_placement){.offload = *offload, .whole_rows = job->whole_rows};
    tine_model_info *info = &out->info;
    *info = (tine_model_info){
        .size = sizeof *info,
        .threads = job->options.threads,
        .layers = architecture->layers,
        .hidden_size = architecture->hidden_size,
        .vocabulary_size = program->vocabulary,
        .trained_context = architecture->context,
        .parameters = tn_count_parameters(program),
        .active_parameters = tn_count_active(program),
        .peak_bytes = device.peak_bytes,
        .max_sequences = job->options.max_sequences ? job->options.max_sequences : USUAL_SEQUENCES,
        .page_tokens = engine->backend->page_tokens,
        .cpu_layers = offload->layers,
        .cpu_expert_layers = offload->expert_layers,
        .dimensions = architecture->task.width,
    };
    snprintf(info->family, sizeof info->family, "%s", architecture->family);
    snprintf(info->task, sizeof info->task, "%s", tn_task_name(architecture->task.kind));
    snprintf(info->device, sizeof info->device, "%s", engine->backend->name);
    snprintf(info->device_name, sizeof info->device_name, "%s", device.name);
    tn_describe_formats(info, program);
    tn_offload_describe(info->on_cpu, sizeof info->on_cpu, offload);
    plan_limits(out, engine, job, most_packed);
    for (int32_t i = 0; i < tn_part_count(engine); i++) {
        TN_TRY(add_share(out, tn_part(engine, i), job, error));
    }
    plan_context(out, &job->options);
    describe_shares(out);
    return TINE_OK;
}

/* Large steps are worth less than a context, so they give way first when memory is short. */
static tine_status plan(tn_placement *out, tn_engine *engine, const tn_offload *offload,
                        const tn_placing *job, tine_error *error) {
    const tine_model_info *info = &out->info;
    for (int32_t most = LARGEST_CHUNK;; most = info->prefill_chunk / 2) {
        TN_TRY(plan_steps(out, engine, offload, job, most, error));
        if (generates(job) || info->prefill_chunk > most ||
            (info->fits && info->context == wanted_context(job))) {
            return TINE_OK;
        }
    }
}

static tn_device_options device_options(const tn_placing *job) {
    return (tn_device_options){.threads = job->options.threads, .listener = job->listener};
}

static tine_status place_on(tn_placement *out, tn_engine *engine, tine_device device,
                            const tn_placing *job, tine_error *error) {
    const tn_backend *backend = device == TINE_DEVICE_CUDA  ? job->machine.card
                                : device == TINE_DEVICE_CPU ? job->machine.host
                                                            : tn_backend_for(device);
    if (!backend) {
        return device == TINE_DEVICE_CUDA
                   ? TN_FAIL(error, TINE_UNSUPPORTED, "this build of Tine has no CUDA back end")
                   : TN_FAIL(error, TINE_INVALID_ARGUMENT, "there is no device %d", (int)device);
    }
    const tn_device_options options = device_options(job);
    TN_TRY(tn_engine_open(engine, backend, &options, error));
    return plan(out, engine, &(tn_offload){0}, job, error);
}

static bool card_has_room(const tn_placement *placement, const tn_placing *job, bool comfortably) {
    const tn_share *card = &placement->shares[TN_SIDE_CARD];
    const int32_t wanted = comfortably ? TN_AMPLE_CONTEXT : SHORTEST_USEFUL_CONTEXT;
    const int32_t context =
        job->options.context ? job->options.context : TN_MIN(wanted_context(job), wanted);
    return room_for_stores(card) >= (comfortably ? tn_comfortable_bytes(&card->needs, context)
                                                 : tn_context_bytes(&card->needs, context));
}

/* Replaces `out` with the plan for the lowest rung that leaves the card room, if there is one. The
 * host is not asked: a higher rung would only need more of it. */
static tine_status climb(tn_placement *out, tn_engine *engine, tn_side *sides, bool comfortably,
                         const tn_placing *job, tine_error *error) {
    const tn_program *program = &job->architecture->program;
    const int32_t forced = job->machine.rung;
    tn_offload offload;
    for (int32_t rung = TN_MAX(forced, 1); tn_offload_at(&offload, sides, program, rung); rung++) {
        TN_TRY(tn_split_cut(engine, program, sides, error));
        const tn_program *on_card = tn_part(engine, TN_SIDE_CARD)->program;
        if (forced || tn_count_weight_bytes(on_card) <= out->info.budget_bytes) {
            tn_placement tried;
            TN_TRY(plan(&tried, engine, &offload, job, error));
            if (forced || card_has_room(&tried, job, comfortably)) {
                *out = tried;
                break;
            }
        }
    }
    return TINE_OK;
}

/* `out` starts as the plan for the card alone, and stays so if no split is small enough for it. */
static tine_status split(tn_placement *out, tn_engine *engine, const tn_placing *job,
                         tine_error *error) {
    const tn_device_options options = device_options(job);
    TN_TRY(tn_split_open(engine, job->machine.host, &options, error));
    tn_side *sides = calloc(job->architecture->program.op_count, sizeof *sides);
    tine_status status =
        sides ? climb(out, engine, sides, true, job, error) : TN_FAIL_MEMORY(error);
    if (status == TINE_OK && !out->info.fits) {
        status = climb(out, engine, sides, false, job, error);
    }
    free(sides);
    return status;
}

static tine_status place_anywhere(tn_placement *out, tn_engine *engine, const tn_placing *job,
                                  tine_error *error) {
    tine_error cause;
    tine_status status = place_on(out, engine, TINE_DEVICE_CUDA, job, &cause);
    if (status == TINE_OK && (!out->info.fits || job->machine.rung)) {
        status = split(out, engine, job, &cause);
    }
    if (status == TINE_OK) {
        /* A host that cannot hold its part cannot hold the whole either. */
        if (out->info.fits || out->share_count > 1) {
            return TINE_OK;
        }
        status = tn_refuse_placement(out, &cause);
    }
    if (engine->device || status != TINE_UNSUPPORTED) { /* there is a GPU, so say why it is idle */
        tn_warn(job->listener, "using the CPU: %s", cause.message);
    }
    tn_engine_close(engine);
    return place_on(out, engine, TINE_DEVICE_CPU, job, error);
}

tine_status tn_place(tn_placement *out, tn_engine *engine, tn_placing job, tine_error *error) {
    TN_TRY(check_options(&job.options, job.architecture->context, error));
    job.options.threads = job.options.threads ? job.options.threads : tn_usable_cores();
    if (job.options.device == TINE_DEVICE_AUTO) {
        return place_anywhere(out, engine, &job, error);
    }
    TN_TRY(place_on(out, engine, job.options.device, &job, error));
    if (!out->info.fits && job.options.device == TINE_DEVICE_CUDA) {
        tn_placement tried = *out;
        out->fits_if_split = split(&tried, engine, &job, NULL) == TINE_OK && tried.info.fits;
    }
    return TINE_OK;
}

tine_status tn_place_again(tn_placement *placement, tn_engine *engine, tn_placing job,
                           tine_error *error) {
    const tn_offload offload = placement->offload;
    job.options.threads = placement->info.threads;
    return plan(placement, engine, &offload, &job, error);
}

static double gigabytes(int64_t bytes) {
    return (double)bytes / 1e9;
}

void tn_announce_placement(const tn_placement *placement, const tn_listener *listener) {
    const tine_model_info *info = &placement->info;
    if (placement->share_count > 1) {
        tn_warn(listener,
                "the model is too large for the %.2f GB budget on %s, so the CPU runs %s: it has "
                "%.2f GB of the weights, and %s has %.2f GB",
                gigabytes(info->budget_bytes), info->device, info->on_cpu,
                gigabytes(info->cpu_weight_bytes), info->device, gigabytes(info->weight_bytes));
    }
}

tine_status tn_refuse_placement(const tn_placement *placement, tine_error *error) {
    const tine_model_info *info = &placement->info;
    const bool blames_host = info->cpu_needed_bytes > info->cpu_budget_bytes;
    const tn_share *share = &placement->shares[blames_host ? TN_SIDE_HOST : 0];
    const int32_t context = longest_context(placement, info->context);
    char advice[64] = "no context would fit";
    if (share->needs.packed && share->weight_bytes < share->budget_bytes && context == 0) {
        snprintf(advice, sizeof advice, "a smaller context and prefill_chunk need less");
    } else if (context > 0) {
        snprintf(advice, sizeof advice, "a context of %d would fit", context);
    }
    return TN_FAIL(
        error, TINE_OUT_OF_MEMORY,
        "%s does not fit on %s: it needs %.2f GB for weights, %.2f GB for work "
        "and %.2f GB for a context of %d, and the budget is %.2f GB of the %.2f GB that is free; "
        "%s%s",
        blames_host ? "the part of the model that the card has no room for" : "the model",
        share->device, gigabytes(share->weight_bytes), gigabytes(share->work_bytes),
        gigabytes(tn_context_bytes(&share->needs, info->context)), info->context,
        gigabytes(share->budget_bytes), gigabytes(share->free_bytes), advice,
        placement->fits_if_split ? "; the device `auto` would split it with the CPU" : "");
}
