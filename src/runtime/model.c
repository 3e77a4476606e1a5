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

/* All of a load that touches no weight. Without `needs_weights`, a config alone will do. */
static tine_status survey(tine_model *model, const char *path, const tine_load_options *given,
                          bool needs_weights, tine_error *error) {
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    if (given) {
        TN_TRY(tn_sized_import(&options, sizeof options, given, "tine_load_options", error));
    }
    TN_TRY(tn_tuner_check_options(&options, error));
    model->options = options;
    model->listener = (tn_listener){options.on_progress, options.on_warning, options.user};
    tn_checkpoint *checkpoint = &model->checkpoint;
    TN_TRY(tn_checkpoint_open(checkpoint, path, error));
    const bool seeded = options.random_weights || !checkpoint->has_weights;
    const tn_build_options building = {seeded, options.quantize, options.kv_type};
    TN_TRY(tn_architecture_build(&model->architecture, checkpoint, building, error));
    if (needs_weights && seeded && !options.random_weights) {
        return TN_FAIL(error, TINE_IO_ERROR,
                       "%s has no weights: a checkpoint is a folder with model.safetensors or "
                       "model.safetensors.index.json",
                       path);
    }
    TN_TRY(tn_place(&model->placement, &model->engine, &model->architecture, &options,
                    &model->listener, error));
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
        model ? survey(model, path, options, false, error) : TN_FAIL_MEMORY(error);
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

static tine_status load(tine_model *model, const char *path, const tine_load_options *options,
                        tine_error *error) {
    TN_TRY(survey(model, path, options, true, error));
    const tn_placement *placement = &model->placement;
    if (!placement->info.fits) {
        return tn_refuse_placement(placement, error);
    }
    TN_TRY(tn_report_progress(&model->listener, 0, error));
    TN_TRY(load_tokenizer(model, error));
    TN_TRY(tn_defaults_read(&model->defaults, &model->checkpoint, model->tokenizer,
                            &model->listener, error));
    tine_load_options tuning = model->options;
    tuning.threads = placement->info.threads;
    tn_engine_assign(&model->engine, &model->architecture.program, &placement->limits);
    TN_TRY(tn_tuner_open(&model->tuner, &model->engine, &tuning, tn_seconds, error));
    TN_TRY(tn_engine_prepare(&model->engine, error));
    TN_TRY(tn_tuner_start(model->tuner, &tuning, error));
    TN_TRY(tn_report_progress(&model->listener, 1, error));
    model->rules = (tn_sequence_rules){
        .defaults = &model->defaults,
        .tokenizer = model->tokenizer,
        .no_tokenizer = &model->no_tokenizer,
        .vocabulary = placement->info.vocabulary_size,
        .context = placement->info.context,
        .page_tokens = placement->info.page_tokens,
        .takes_snapshots = placement->info.kv_bytes_per_sequence > 0,
    };
    const tn_roster_options roster = {
        .slots = placement->info.max_sequences,
        .prefill_chunk = placement->info.prefill_chunk,
        .cache = placement->cache,
    };
    return tn_scheduler_new(&model->scheduler, &model->engine, &roster, error);
}

tine_status tine_model_load(tine_model **out, const char *path, const tine_load_options *options,
                            tine_error *error) {
    tine_model *model = calloc(1, sizeof *model);
    const tine_status status = model ? load(model, path, options, error) : TN_FAIL_MEMORY(error);
    if (status != TINE_OK) {
        tine_model_free(model);
    }
    *out = status == TINE_OK ? model : NULL;
    return status;
}

void tine_model_free(tine_model *model) {
    if (model) {
        tn_scheduler_free(model->scheduler);
        tn_engine_close(&model->engine);
        tn_tuner_free(model->tuner);
        tine_tokenizer_free(model->tokenizer);
        tn_program_free(&model->architecture.program);
        tn_checkpoint_close(&model->checkpoint);
        free(model);
    }
}

void tine_model_describe(tine_model_info *out, tine_model *model) {
    tn_device_info device = {0};
    tn_scheduler_pause(model->scheduler);
    model->engine.backend->describe(&device, model->engine.device);
    tn_scheduler_resume(model->scheduler);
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

tine_status tine_model_tune(tine_tuning_report **out, tine_model *model,
                            tine_progress_fn on_progress, void *user, tine_error *error) {
    *out = NULL;
    const tn_listener progress = {.on_progress = on_progress, .user = user};
    tn_scheduler_pause(model->scheduler);
    tine_status status =
        tn_scheduler_empty_pages(model->scheduler)
            ? tn_tuner_measure_all(model->tuner, &progress, error)
            : TN_FAIL(error, TINE_INVALID_ARGUMENT, "a model cannot be tuned while a request runs");
    if (status == TINE_OK) {
        status = tn_tuner_report(out, model->tuner, &progress, error);
    }
    tn_scheduler_resume(model->scheduler);
    return status;
}

tine_status tine_model_tuning(tine_tuning_report **out, tine_model *model, tine_error *error) {
    *out = NULL;
    tn_scheduler_pause(model->scheduler);
    const tine_status status = tn_tuner_report(out, model->tuner, NULL, error);
    tn_scheduler_resume(model->scheduler);
    return status;
}
