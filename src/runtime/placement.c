/* Plans a model's memory on a device. */
#include "runtime/placement.h"

#include <stdio.h>

#include "backend/problem.h"
#include "base/system.h"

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
};

/* The rest is left to the driver, the allocator and the program around the library. */
#define USABLE_SHARE 0.95
#define GIGABYTE 1e9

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

typedef struct format_share {
    tn_format format;
    int64_t bytes;
} format_share;

static int by_bytes(const void *a, const void *b) {
    const int64_t difference = ((const format_share *)b)->bytes - ((const format_share *)a)->bytes;
    return (difference > 0) - (difference < 0);
}

/* The formats with the most bytes come first, and those that do not fit are left out. */
static void describe_weights(tine_model_info *info, const tn_program *program) {
    format_share shares[32] = {0};
    size_t count = 0;
    for (int32_t i = 0; i < program->weight_count; i++) {
        const tn_weight *weight = &program->weights[i];
        info->weight_bytes += (int64_t)tn_weight_bytes(weight);
        if (tn_weight_is_constant(weight) || weight->uses & TN_USE_ORDER) {
            continue;
        }
        info->parameters += (int64_t)weight->rows * weight->columns;
        size_t place = 0;
        while (place < count && shares[place].format != tn_weight_stored_format(weight)) {
            place++;
        }
        if (place < TN_COUNT(shares)) {
            shares[place].format = tn_weight_stored_format(weight);
            shares[place].bytes += (int64_t)tn_weight_bytes(weight);
            count += place == count;
        }
    }
    qsort(shares, count, sizeof *shares, by_bytes);
    for (size_t i = 0; i < count; i++) {
        const tn_format_text name = tn_format_name(shares[i].format);
        const size_t used = strlen(info->formats);
        if (used + strlen(name.text) + 2 < sizeof info->formats) {
            snprintf(info->formats + used, sizeof info->formats - used, "%s%s", used ? ", " : "",
                     name.text);
        }
    }
}

/* All the parameters, less those of the experts that a token does not pick. */
static int64_t count_active(const tn_program *program, int64_t parameters) {
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        if (op->kind == TN_OP_EXPERTS) {
            const tn_weight *up = &program->weights[op->experts.up];
            const tn_weight *down = &program->weights[op->experts.down];
            const int64_t all =
                (int64_t)up->rows * up->columns + (int64_t)down->rows * down->columns;
            parameters -= all / up->matrices * (op->experts.routed - op->experts.top_k);
        }
    }
    return parameters;
}

static tine_status estimate_work(int64_t *out, const tn_engine *engine, const tn_program *program,
                                 const tn_limits *limits, tine_error *error) {
    const tn_limits rounded = tn_round_limits(limits);
    size_t bytes = 0;
    TN_TRY(tn_engine_scratch(&bytes, engine, program, limits, error));
    for (int32_t i = 0; i < program->buffer_count; i++) {
        const size_t rows = program->buffers[i].per_output ? rounded.outputs : rounded.tokens;
        const bool narrow = engine->backend->narrows_values && !program->buffers[i].precise;
        bytes += rows * tn_format_bytes(narrow ? TN_BF16 : TN_F32, program->buffers[i].width);
    }
    bytes += (size_t)rounded.sequences * program->vocabulary * SAMPLER_BYTES_PER_TOKEN;
    *out = (int64_t)bytes;
    return TINE_OK;
}

static int64_t room_for_stores(const tine_model_info *info) {
    return TN_MAX(info->budget_bytes - info->weight_bytes - info->work_bytes, 0);
}

/* Running streams wait for a whole chunk, so a model that does more for a token takes a smaller
 * one. */
static int32_t usual_chunk(const tn_backend *backend, const tn_program *program, int64_t active) {
    const bool is_hybrid = program->store_widths[TN_STORE_STATES] > 0;
    int32_t halvings = 0;
    while (halvings < MOST_CHUNK_HALVINGS && active >> halvings > backend->chunk_parameters) {
        halvings++;
    }
    const int32_t larger = TN_MAX(2 * backend->prefill_chunk, LEAST_HYBRID_CHUNK);
    return (is_hybrid ? larger : backend->prefill_chunk) >> halvings;
}

/* Settles the context, now that the weights and the work are known. */
static void plan_context(tn_placement *out, const tn_backend *backend, const tn_program *program,
                         const tine_load_options *options) {
    tine_model_info *info = &out->info;
    tn_limits *limits = &out->limits;
    tn_store_needs *needs = &out->needs;
    *needs = (tn_store_needs){
        .page_tokens = backend->page_tokens,
        .window = program->window,
        .prefill_chunk = info->prefill_chunk,
        .sequences = info->max_sequences,
        .cache_bytes = options->cache_bytes,
        .cache_entries = options->cache_entries,
    };
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        needs->item_bytes[store] = (int64_t)tn_item_bytes(backend, program, store);
    }
    const int64_t room = room_for_stores(info);
    const int32_t usual = tn_usual_context(needs, room, limits->context);
    if (!options->context && usual >= SHORTEST_USEFUL_CONTEXT) {
        limits->context = usual;
    }
    info->context = limits->context;
    info->fits = tn_longest_context(needs, room, info->context) == info->context;
    info->kv_bytes_per_sequence = tn_fixed_sequence_bytes(needs, info->context);
    info->needed_bytes =
        info->weight_bytes + info->work_bytes + tn_context_bytes(needs, info->context);
    if (info->fits) {
        tn_plan_stores(limits->items, &out->cache, needs, room, info->context);
    }
}

static tine_status plan(tn_placement *out, const tn_engine *engine,
                        const tn_architecture *architecture, const tine_load_options *options,
                        tine_error *error) {
    const tn_backend *backend = engine->backend;
    const tn_program *program = &architecture->program;
    tn_device_info device = {0};
    backend->describe(&device, engine->device);
    tine_model_info *info = &out->info;
    *info = (tine_model_info){
        .size = sizeof *info,
        .task = "generation",
        .threads = options->threads,
        .layers = architecture->layers,
        .hidden_size = architecture->hidden_size,
        .vocabulary_size = program->vocabulary,
        .trained_context = architecture->context,
        .kv_bytes_per_token =
            (int64_t)(program->store_widths[TN_STORE_PAGES] * tn_kv_number_bytes(backend, program)),
        .free_bytes = device.free_bytes,
        .peak_bytes = device.peak_bytes,
        .max_sequences = options->max_sequences ? options->max_sequences : USUAL_SEQUENCES,
        .page_tokens = backend->page_tokens,
        .budget_bytes = TN_MIN((int64_t)(USABLE_SHARE * (double)device.free_bytes),
                               options->memory_bytes ? options->memory_bytes : INT64_MAX),
    };
    snprintf(info->family, sizeof info->family, "%s", architecture->family);
    snprintf(info->device, sizeof info->device, "%s", backend->name);
    snprintf(info->device_name, sizeof info->device_name, "%s", device.name);
    describe_weights(info, program);
    info->active_parameters = count_active(program, info->parameters);

    tn_limits *limits = &out->limits;
    limits->context = options->context ? options->context : architecture->context;
    limits->sequences = info->max_sequences;
    info->prefill_chunk = options->prefill_chunk
                              ? options->prefill_chunk
                              : usual_chunk(backend, program, info->active_parameters);
    limits->tokens = TN_MAX(info->prefill_chunk, limits->sequences);
    const int32_t shared_outputs = SHARED_MODEL_OUTPUTS >> (program->vocabulary > LARGE_VOCABULARY);
    limits->outputs =
        TN_MAX(limits->sequences + SPARE_OUTPUTS, limits->sequences > 1 ? shared_outputs : 0);
    limits->outputs = TN_MIN(limits->outputs, limits->tokens);
    TN_TRY(estimate_work(&info->work_bytes, engine, program, limits, error));
    plan_context(out, backend, program, options);
    return TINE_OK;
}

typedef struct placing {
    const tn_architecture *architecture;
    tine_load_options options;
    const tn_listener *listener;
} placing;

static tine_status place_on(tn_placement *out, tn_engine *engine, tine_device device,
                            const placing *job, tine_error *error) {
    const tn_backend *backend = tn_backend_for(device);
    if (!backend) {
        return device == TINE_DEVICE_CUDA
                   ? TN_FAIL(error, TINE_UNSUPPORTED, "this build of Tine has no CUDA back end")
                   : TN_FAIL(error, TINE_INVALID_ARGUMENT, "there is no device %d", (int)device);
    }
    const tn_device_options options = {.threads = job->options.threads, .listener = job->listener};
    TN_TRY(tn_engine_open(engine, backend, &options, error));
    return plan(out, engine, job->architecture, &job->options, error);
}

tine_status tn_place(tn_placement *out, tn_engine *engine, const tn_architecture *architecture,
                     const tine_load_options *options, const tn_listener *listener,
                     tine_error *error) {
    TN_TRY(check_options(options, architecture->context, error));
    placing job = {architecture, *options, listener};
    job.options.threads = options->threads ? options->threads : tn_usable_cores();
    if (options->device != TINE_DEVICE_AUTO) {
        return place_on(out, engine, options->device, &job, error);
    }
    tine_error cause;
    tine_status status = place_on(out, engine, TINE_DEVICE_CUDA, &job, &cause);
    if (status == TINE_OK) {
        if (out->info.fits) {
            return TINE_OK;
        }
        status = tn_refuse_placement(out, &cause);
    }
    if (engine->device || status != TINE_UNSUPPORTED) { /* there is a GPU, so say why it is idle */
        tn_warn(listener, "using the CPU: %s", cause.message);
    }
    tn_engine_close(engine);
    return place_on(out, engine, TINE_DEVICE_CPU, &job, error);
}

tine_status tn_refuse_placement(const tn_placement *placement, tine_error *error) {
    const tine_model_info *info = &placement->info;
    const int32_t context =
        tn_longest_context(&placement->needs, room_for_stores(info), info->context);
    char advice[64] = "no context would fit";
    if (context > 0) {
        snprintf(advice, sizeof advice, "a context of %d would fit", context);
    }
    return TN_FAIL(
        error, TINE_OUT_OF_MEMORY,
        "the model does not fit on %s: it needs %.2f GB for weights, %.2f GB for work "
        "and %.2f GB for a context of %d, and the budget is %.2f GB of the %.2f GB that is free; "
        "%s",
        info->device, (double)info->weight_bytes / GIGABYTE, (double)info->work_bytes / GIGABYTE,
        (double)tn_context_bytes(&placement->needs, info->context) / GIGABYTE, info->context,
        (double)info->budget_bytes / GIGABYTE, (double)info->free_bytes / GIGABYTE, advice);
}
