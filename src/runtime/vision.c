/* Runs the tower. */
#include "runtime/vision.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/problem.h"
#include "base/system.h"
#include "runtime/census.h"

#define TURN_SECONDS 0.25

void tn_vision_start(tn_vision *vision, const tine_load_options *options, int32_t threads) {
    if (!tn_takes_images(vision)) {
        return;
    }
    vision->started = true;
    vision->turn_seconds = TURN_SECONDS;
    vision->options = *options;
    vision->options.threads = threads;
    vision->options.on_progress = NULL;
    if (options->profile_folder) {
        tn_path *copy = &vision->profile_folder;
        snprintf(copy->text, sizeof copy->text, "%s", options->profile_folder);
        vision->options.profile_folder = copy->text;
    }
    vision->listener = (tn_listener){.on_warning = options->on_warning, .user = options->user};
    const tn_tower *tower = &vision->tower;
    tn_image_cache_init(&vision->cache, &vision->rules.processor,
                        tower->result_count * tower->program.values[tower->results[0]].width,
                        options->cache_bytes, options->cache_entries);
}

static void stop_engine(tn_vision *vision) {
    tn_engine_close(&vision->engine);
    tn_tuner_free(vision->tuner);
    vision->tuner = NULL;
    vision->held_bytes = 0;
}

void tn_vision_abandon(tn_vision *vision) {
    if (vision->run.image) {
        tn_image_release(vision->run.image);
        tn_arena_free(&vision->run.arena);
        vision->run = (tn_tower_run){0};
    }
}

void tn_vision_free(tn_vision *vision) {
    tn_vision_abandon(vision);
    stop_engine(vision);
    if (vision->started) {
        tn_image_cache_free(&vision->cache);
    }
    tn_tower_free(&vision->tower);
}

/* A back end that runs no step ahead computes on the caller's thread, where an image may take
 * many seconds. There each op is a segment, so that a run can stop between any two. */
static bool part_into_segments(tn_program *program, const tn_backend *backend) {
    if (backend->steps_ahead > 0 || program->segments) {
        return true;
    }
    program->segments = tn_arena_alloc(&program->arena, program->op_count, sizeof(tn_segment));
    for (int32_t op = 0; program->segments && op < program->op_count; op++) {
        program->segments[program->segment_count++] = (tn_segment){op, .op_count = 1};
    }
    return program->segments != NULL;
}

static tine_status start_engine(tn_vision *vision, const tn_limits *limits, tine_error *error) {
    tn_engine *engine = &vision->engine;
    tn_program *program = &vision->tower.program;
    if (vision->shortfall[0]) {
        tn_warn(&vision->listener, "%s", vision->shortfall);
        vision->shortfall[0] = '\0';
    }
    if (!part_into_segments(program, vision->backend)) {
        return TN_FAIL_MEMORY(error);
    }
    const tn_device_options device = {vision->options.threads, .listener = &vision->listener};
    TN_TRY(tn_engine_open(engine, vision->backend, &device, error));
    tn_engine_assign(engine, program, limits);
    TN_TRY(tn_estimate_work(&vision->held_bytes, engine, program, limits, error));
    vision->held_bytes += tn_count_weight_bytes(program);
    TN_TRY(tn_tuner_open(&vision->tuner, engine, &vision->options, tn_seconds, error));
    TN_TRY(tn_engine_prepare(engine, error));
    return tn_tuner_start(vision->tuner, &vision->options, error);
}

static tine_status make_room(tn_vision *vision, int32_t tokens, tine_error *error) {
    const tn_tower *tower = &vision->tower;
    const int32_t ordinary =
        TN_MIN(TN_ORDINARY_PATCHES / (tower->block * tower->block), vision->most_tokens);
    const tn_limits limits = tn_tower_limits(tower, TN_MAX(tokens, ordinary));
    if (limits.tokens <= vision->engine.limits.tokens &&
        limits.outputs <= vision->engine.limits.outputs) {
        return TINE_OK;
    }
    stop_engine(vision);
    const tine_status status = start_engine(vision, &limits, error);
    if (status != TINE_OK) {
        stop_engine(vision);
    }
    return status;
}

/* Two neighbours on one axis of the table, and the weight of the second. */
typedef struct taps {
    int32_t at[2];
    float share;
} taps;

/* The table's corners meet the image's. */
static taps taps_for(int32_t index, int32_t count, int32_t side) {
    const float place = (float)index * (float)(side - 1) / (float)TN_MAX(count - 1, 1);
    const int32_t first = TN_MIN((int32_t)place, side - 1);
    return (taps){{first, TN_MIN(first + 1, side - 1)}, place - (float)first};
}

static tn_row_lookups lookups_for(const tn_tower *tower, tn_image_size size, tn_patch_place place) {
    const int32_t side = tower->table_side;
    if (tower->by_axis) {
        return (tn_row_lookups){{place.x, side + place.y}, {1, 1}};
    }
    const taps across = taps_for(place.x, size.width / tower->patch, side);
    const taps down = taps_for(place.y, size.height / tower->patch, side);
    tn_row_lookups out;
    for (int i = 0; i < TN_LOOKUPS; i++) {
        out.rows[i] = down.at[i / 2] * side + across.at[i % 2];
        out.weights[i] =
            (i / 2 ? down.share : 1 - down.share) * (i % 2 ? across.share : 1 - across.share);
    }
    return out;
}

static tine_status make_step(tn_vision *vision, const tn_pixels *pixels, tine_error *error) {
    const tn_tower *tower = &vision->tower;
    const tn_patch_layout layout = {tower->patch, tower->block, tower->frames,
                                    tower->channels_last};
    const int32_t span = tower->block * tower->block;
    const int32_t tokens = vision->run.image->tokens;
    const int32_t rows = tokens * span;
    const size_t width = tn_patch_width(&layout);
    tn_arena *arena = &vision->run.arena;
    float *patches = tn_arena_alloc(arena, rows * width, sizeof *patches);
    const float **given = (const float **)tn_arena_alloc(arena, rows, sizeof *given);
    tn_row_place *places = tn_arena_alloc(arena, rows, sizeof *places);
    tn_row_lookups *lookups = tn_arena_alloc(arena, rows, sizeof *lookups);
    int32_t *no_tokens = tn_arena_alloc(arena, rows, sizeof *no_tokens);
    tn_step_output *outputs = tn_arena_alloc(arena, tokens, sizeof *outputs);
    tn_step_sequence *sequence = tn_arena_alloc(arena, 1, sizeof *sequence);
    if (!patches || !given || !places || !lookups || !no_tokens || !outputs || !sequence) {
        return TN_FAIL_MEMORY(error);
    }
    tn_image_patches(patches, pixels, &vision->rules.processor, &layout);
    for (int32_t row = 0; row < rows; row++) {
        const tn_patch_place place = tn_patch_place_of(&layout, pixels->size, row);
        given[row] = patches + row * width;
        places[row] = (tn_row_place){{0, place.y, place.x}, 0};
        lookups[row] = lookups_for(tower, pixels->size, place);
        outputs[row / span] = (tn_step_output){row, -1, row, .span = span};
    }
    sequence->row_count = rows;
    vision->run.step =
        (tn_step){rows, 1, tokens, no_tokens, sequence, outputs, given, places, lookups};
    return TINE_OK;
}

static tine_status begin_run(tn_vision *vision, tn_image *image, tine_error *error) {
    tn_vision_abandon(vision);
    TN_TRY(make_room(vision, image->tokens, error));
    vision->run.image = tn_image_share(image);
    tn_pixels pixels;
    TN_TRY(tn_image_take_pixels(&pixels, image, error));
    const tine_status status = make_step(vision, &pixels, error);
    free(pixels.bytes);
    return status;
}

static tine_status run_ops(tn_vision *vision, tine_error *error) {
    tn_engine *engine = &vision->engine;
    tn_tower_run *run = &vision->run;
    const int32_t count = engine->program->op_count;
    if (!engine->program->segments) {
        const tn_sample *none = NULL;
        TN_TRY(tn_engine_submit(engine, &run->step, error));
        run->next_op = count;
        return engine->backend->collect(&none, engine->device, error);
    }
    const tn_plan *plan = tn_engine_plan(engine, &run->step);
    const double end = tn_seconds() + vision->turn_seconds;
    do {
        TN_TRY(
            engine->backend->run_segment(engine->device, plan, &run->step, run->next_op++, error));
    } while (run->next_op < count && tn_seconds() < end);
    return TINE_OK;
}

/* Lays the results side by side. */
static tine_status read_results(float *features, tn_vision *vision, tine_error *error) {
    const tn_engine *engine = &vision->engine;
    const tn_tower *tower = &vision->tower;
    const int32_t tokens = vision->run.image->tokens;
    const size_t count = tower->result_count;
    const size_t width = vision->cache.width / count;
    float *rows =
        count > 1 ? tn_arena_alloc(&vision->run.arena, tokens * width, sizeof *rows) : features;
    if (!rows || !features) {
        return TN_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        TN_TRY(
            engine->backend->read_value(rows, engine->device, tower->results[i], 0, tokens, error));
        for (int32_t row = 0; count > 1 && row < tokens; row++) {
            memcpy(features + (row * count + i) * width, rows + row * width, width * sizeof *rows);
        }
    }
    return TINE_OK;
}

static tine_status advance(tn_vision *vision, tn_image *image, tine_error *error) {
    if (vision->run.image != image) {
        TN_TRY(begin_run(vision, image, error));
    }
    TN_TRY(run_ops(vision, error));
    if (vision->run.next_op < vision->tower.program.op_count) {
        return TINE_OK;
    }
    float *features = malloc((size_t)tn_feature_bytes(image));
    const tine_status status = read_results(features, vision, error);
    if (status == TINE_OK) {
        tn_image_give_features(image, features);
    } else {
        free(features);
    }
    return status;
}

tine_status tn_vision_advance(tn_vision *vision, tn_image *image, tine_error *error) {
    const tine_status status = advance(vision, image, error);
    if (status != TINE_OK) {
        tn_error_prefix(error, "the vision tower");
        stop_engine(vision);
    }
    if (status != TINE_OK || image->features) {
        tn_vision_abandon(vision);
    }
    return status;
}

tine_status tn_vision_tune(tn_vision *vision, const tn_listener *progress, tine_error *error) {
    tn_vision_abandon(vision);
    TN_TRY(make_room(vision, 1, error));
    return tn_tuner_measure_all(vision->tuner, progress, error);
}
