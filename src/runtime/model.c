/* Inspects, loads and frees models. */
#include "runtime/model.h"

#include "base/system.h"
#include "runtime/sized.h"

const char *tine_version(void) {
    return TINE_VERSION;
}

void tine_load_options_init(tine_load_options *options, size_t size) {
    const tine_load_options usual = {
        .tuning_seconds = 2,
        .warmup_runs = 1,
        .timed_runs = 5,
        .margin_basis_points = 300,
        .cache_bytes = -1,
        .cache_entries = 4096,
    };
    tn_sized_export(options, size, &usual, sizeof usual);
}

static tn_machine this_machine(void) {
    return (tn_machine){tn_backend_for(TINE_DEVICE_CUDA), .host = tn_backend_for(TINE_DEVICE_CPU)};
}

static bool pass_progress_on(double fraction, void *user) {
    const tn_stretch *stretch = user;
    const double overall = fmin(stretch->start + fraction * stretch->length, 1);
    return tn_report_progress(stretch->listener, overall, NULL) == TINE_OK;
}

static void pass_warning_on(const char *message, void *user) {
    tn_warn(((const tn_stretch *)user)->listener, "%s", message);
}

static tn_listener listen_to(tn_stretch *stretch) {
    return (tn_listener){pass_progress_on, pass_warning_on, stretch};
}

tine_status tn_refuse_task(const tine_model *model, const char *wanted, tine_error *error) {
    return TN_FAIL(error, TINE_INVALID_ARGUMENT, "this model is for %s, not for %.100s",
                   tn_task_name(model->architecture.task.kind), wanted);
}

tine_status tn_require_task(const tine_model *model, tn_task_kind kind, tine_error *error) {
    return model->architecture.task.kind == kind ? TINE_OK
                                                 : tn_refuse_task(model, tn_task_name(kind), error);
}

/* All of a load that touches no weight. Without `needs_weights`, a config alone will do. */
static tine_status survey(tine_model *model, tn_machine machine, const char *path,
                          const tine_load_options *given, bool needs_weights, tine_error *error) {
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    if (given) {
        TN_TRY(tn_sized_import(&options, sizeof options, given, "tine_load_options", error));
    }
    TN_TRY(tn_tuner_check_options(&options, error));
    model->options = options;
    model->listener = (tn_listener){options.on_progress, options.on_warning, options.user};
    model->loading.listener = &model->listener;
    model->device_listener = listen_to(&model->loading);
    tn_checkpoint *checkpoint = &model->checkpoint;
    TN_TRY(tn_checkpoint_open(checkpoint, path, error));
    const bool seeded = options.random_weights || !checkpoint->has_weights;
    const tn_build_options building = {seeded, options.quantize, options.kv_type,
                                       tn_vision_begin(&model->vision)};
    TN_TRY(tn_architecture_build(&model->architecture, checkpoint, building, error));
    if (options.task && strcmp(options.task, tn_task_name(model->architecture.task.kind)) != 0) {
        return tn_refuse_task(model, options.task, error);
    }
    if (needs_weights && seeded && !options.random_weights) {
        return TN_FAIL(error, TINE_IO_ERROR,
                       "%s has no weights: a checkpoint is a folder with model.safetensors or "
                       "model.safetensors.index.json",
                       path);
    }
    const tn_placing job = {&model->architecture, options, machine,
                            .listener = &model->device_listener};
    TN_TRY(tn_place(&model->placement, &model->engine, job, error));
    TN_TRY(tn_vision_plan(&model->vision, &model->placement, &model->engine, &job, checkpoint,
                          !needs_weights, error));
    model->placement.info.has_weights = checkpoint->has_weights;
    return TINE_OK;
}

tine_status tine_inspect(tine_model_info *out, const char *path, const tine_load_options *options,
                         tine_error *error) {
    if (out->size < sizeof out->size) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "the tine_model_info's size is not set");
    }
    tine_model *model = calloc(1, sizeof *model);
    const tine_status status =
        model ? survey(model, this_machine(), path, options, false, error) : TN_FAIL_MEMORY(error);
    if (status == TINE_OK) {
        tn_sized_export(out, out->size, &model->placement.info, sizeof model->placement.info);
    }
    tine_model_free(model);
    return status;
}

static tine_status load_tokenizer(tine_model *model, tine_error *error) {
    const char *folder = model->checkpoint.folder;
    if (!folder) {
        tn_error_set(&model->no_tokenizer, TINE_UNSUPPORTED, "a bare config has no tokenizer");
    } else if (tine_tokenizer_load(&model->tokenizer, folder, &model->no_tokenizer) ==
               TINE_OUT_OF_MEMORY) {
        return TN_FAIL_MEMORY(error);
    }
    return TINE_OK;
}

static tine_status start_engine(tine_model *model, tine_error *error) {
    const tn_placement *placement = &model->placement;
    const int64_t all_bytes = placement->info.weight_bytes + placement->info.cpu_weight_bytes;
    tn_engine *engine = &model->engine;
    const int32_t parts = tn_part_count(engine);
    tine_load_options tuning = model->options;
    tuning.threads = placement->info.threads;
    tuning.tuning_seconds /= parts;
    tn_engine_assign(engine, &model->architecture.program, &placement->limits);
    for (int32_t i = 0; i < parts; i++) {
        model->loading.length = (double)placement->shares[i].weight_bytes / (double)all_bytes;
        TN_TRY(tn_tuner_open(&model->tuners[i], tn_part(engine, i), &tuning, tn_seconds, error));
        TN_TRY(tn_engine_prepare(tn_part(engine, i), error));
        model->loading.start += model->loading.length;
    }
    for (int32_t i = 0; i < parts; i++) {
        TN_TRY(tn_tuner_start(model->tuners[i], &tuning, error));
    }
    return parts > 1 ? tn_engine_prepare(engine, error) : TINE_OK;
}

static tine_status start_batcher(tine_model *model, tine_error *error) {
    const tine_model_info *info = &model->placement.info;
    tn_task *task = &model->architecture.task;
    task->max_tokens = info->context; /* the options may have asked for more than the files do */
    TN_TRY(
        tn_intake_new(&model->intake, task, info, model->tokenizer, &model->no_tokenizer, error));
    TN_TRY(start_engine(model, error));
    TN_TRY(tn_report_progress(&model->listener, 1, error));
    return tn_batcher_new(&model->batcher, &model->engine, task, info, error);
}

static tine_status load(tine_model *model, tn_machine machine, const char *path,
                        const tine_load_options *options, tine_error *error) {
    TN_TRY(survey(model, machine, path, options, true, error));
    const tn_placement *placement = &model->placement;
    if (!placement->info.fits) {
        return tn_refuse_placement(placement, error);
    }
    tn_announce_placement(placement, &model->listener);
    TN_TRY(tn_report_progress(&model->listener, 0, error));
    TN_TRY(load_tokenizer(model, error));
    if (model->architecture.task.kind != TN_TASK_GENERATION) {
        return start_batcher(model, error);
    }
    TN_TRY(tn_defaults_read(&model->defaults, &model->checkpoint, model->tokenizer,
                            &model->listener, error));
    TN_TRY(start_engine(model, error));
    TN_TRY(tn_report_progress(&model->listener, 1, error));
    tn_vision *vision = &model->vision;
    tn_vision_start(vision, &model->options, placement->info.threads);
    if (model->tokenizer && tn_takes_images(vision)) { /* which the options may have limited */
        model->tokenizer->placeholder.rules.processor = vision->rules.processor;
    }
    model->rules = (tn_sequence_rules){
        .defaults = &model->defaults,
        .tokenizer = model->tokenizer,
        .no_tokenizer = &model->no_tokenizer,
        .vocabulary = placement->info.vocabulary_size,
        .context = placement->info.context,
        .page_tokens = placement->info.page_tokens,
        .takes_snapshots = placement->info.kv_bytes_per_sequence > 0,
        .vision = vision,
    };
    const tn_roster_options roster = {
        .slots = placement->info.max_sequences,
        .prefill_chunk = placement->info.prefill_chunk,
        .cache = placement->cache,
        .whole_rows = placement->whole_rows,
    };
    return tn_scheduler_new(&model->scheduler, &model->engine,
                            tn_takes_images(vision) ? vision : NULL, &roster, error);
}

tine_status tn_model_load_on(tine_model **out, tn_machine machine, const char *path,
                             const tine_load_options *options, tine_error *error) {
    tine_model *model = calloc(1, sizeof *model);
    const tine_status status =
        model ? load(model, machine, path, options, error) : TN_FAIL_MEMORY(error);
    if (status != TINE_OK) {
        tine_model_free(model);
    }
    *out = status == TINE_OK ? model : NULL;
    return status;
}

tine_status tine_model_load(tine_model **out, const char *path, const tine_load_options *options,
                            tine_error *error) {
    return tn_model_load_on(out, this_machine(), path, options, error);
}

void tine_model_free(tine_model *model) {
    if (model) {
        tn_scheduler_free(model->scheduler);
        tn_batcher_free(model->batcher);
        tn_intake_free(model->intake);
        tn_vision_free(&model->vision);
        tn_engine_close(&model->engine);
        for (size_t i = 0; i < TN_COUNT(model->tuners); i++) {
            tn_tuner_free(model->tuners[i]);
        }
        tine_tokenizer_free(model->tokenizer);
        tn_program_free(&model->architecture.program);
        tn_checkpoint_close(&model->checkpoint);
        free(model);
    }
}

void tn_model_pause(tine_model *model) {
    if (model->batcher) {
        tn_batcher_pause(model->batcher);
    } else {
        tn_scheduler_pause(model->scheduler);
    }
}

void tn_model_resume(tine_model *model) {
    if (model->batcher) {
        tn_batcher_resume(model->batcher);
    } else {
        tn_scheduler_resume(model->scheduler);
    }
}

bool tine_model_step(tine_model *model) {
    return model->batcher ? tn_batcher_step(model->batcher, NULL)
                          : tn_scheduler_step(model->scheduler);
}

void tine_model_describe(tine_model_info *out, tine_model *model) {
    tn_device_info device = {0};
    tn_model_pause(model);
    model->engine.backend->describe(&device, model->engine.device);
    tn_model_resume(model);
    tine_model_info info = model->placement.info;
    info.peak_bytes = device.peak_bytes;
    tn_sized_export(out, out->size, &info, sizeof info);
}

tine_status tine_model_tokenizer(const tine_tokenizer **out, const tine_model *model,
                                 tine_error *error) {
    *out = model->tokenizer;
    return *out ? TINE_OK
                : TN_FAIL(error, model->no_tokenizer.status, "%s", model->no_tokenizer.message);
}

/* Neither part of a split model can run a whole step by itself, so none is timed. */
static tine_status report_tuning(tine_tuning_report **out, const tine_model *model,
                                 const tn_listener *timing, tine_error *error) {
    return model->engine.parts ? tn_tuner_report_both(out, model->tuners[TN_SIDE_CARD],
                                                      model->tuners[TN_SIDE_HOST], error)
                               : tn_tuner_report(out, model->tuners[0], timing, error);
}

tine_status tine_model_tune(tine_tuning_report **out, tine_model *model,
                            tine_progress_fn on_progress, void *user, tine_error *error) {
    *out = NULL;
    const tn_listener listener = {.on_progress = on_progress, .user = user};
    const int32_t parts = tn_part_count(&model->engine);
    tn_model_pause(model);
    const bool idle = model->batcher ? tn_batcher_is_idle(model->batcher)
                                     : tn_scheduler_empty_pages(model->scheduler);
    tine_status status = idle ? TINE_OK
                              : TN_FAIL(error, TINE_INVALID_ARGUMENT,
                                        "a model cannot be tuned while a request runs");
    const int32_t turns = parts + tn_takes_images(&model->vision);
    for (int32_t i = 0; i < turns && status == TINE_OK; i++) {
        tn_stretch stretch = {&listener, (double)i / turns, 1.0 / turns};
        const tn_listener progress = listen_to(&stretch);
        status = i < parts ? tn_tuner_measure_all(model->tuners[i], &progress, error)
                           : tn_vision_tune(&model->vision, &progress, error);
    }
    if (status == TINE_OK) {
        status = report_tuning(out, model, &listener, error);
    }
    tn_model_resume(model);
    return status;
}

tine_status tine_model_tuning(tine_tuning_report **out, tine_model *model, tine_error *error) {
    *out = NULL;
    tn_model_pause(model);
    const tine_status status = report_tuning(out, model, NULL, error);
    tn_model_resume(model);
    return status;
}
