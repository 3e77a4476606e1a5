/* Decides whether a model takes images, how large, and on which device. The text model comes
 * first: the tower gives way by taking smaller images, then by leaving the card for its host. */
#include <stdio.h>

#include "runtime/census.h"
#include "runtime/vision.h"

enum {
    /* Beyond an ordinary image, the tower's work may take one part in so many of the KV's room,
     * unless the options name a size. */
    LARGE_IMAGE_SHARE = 8,
    /* The tower may cost a default context all that is above TN_AMPLE_CONTEXT, and one part in so
     * many of the rest. */
    CONTEXT_SHARE = 4,
};

tn_tower *tn_vision_begin(tn_vision *vision) {
    tn_error_set(&vision->tower.unavailable, TINE_UNSUPPORTED, "it has no vision tower");
    return &vision->tower;
}

tn_limits tn_tower_limits(const tn_tower *tower, int32_t tokens) {
    const int32_t patches = tokens * tower->block * tower->block;
    return (tn_limits){patches, 1, tokens, .context = patches};
}

static tn_processor_kind processor_kind(const tn_tower *tower) {
    static const tn_processor_kind kinds[] = {[TN_TOWER_QWEN] = TN_PROCESSOR_QWEN,
                                              [TN_TOWER_GEMMA3] = TN_PROCESSOR_GEMMA3,
                                              [TN_TOWER_GEMMA4] = TN_PROCESSOR_GEMMA4};
    return kinds[tower->kind];
}

static tine_status check_processor(const tn_image_processor *processor, const tn_tower *tower,
                                   tine_error *error) {
    const int32_t side = tower->table_side * tower->patch;
    if (processor->kind != processor_kind(tower)) {
        return TN_FAIL(error, TINE_BAD_FILE, "its image_processor_type is that of another family");
    }
    if (processor->kind == TN_PROCESSOR_GEMMA3) {
        return processor->size.width == side && processor->size.height == side &&
                       processor->most_tokens == tower->usual_tokens
                   ? TINE_OK
                   : TN_FAIL(error, TINE_BAD_FILE,
                             "its image processor makes %d tokens of %d by %d pixels, but its "
                             "tower makes %d of %d by %d",
                             processor->most_tokens, processor->size.width, processor->size.height,
                             tower->usual_tokens, side, side);
    }
    if (processor->patch != tower->patch || processor->block != tower->block) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "its image processor has patches of %d pixels in blocks of %d, but its "
                       "tower has %d and %d",
                       processor->patch, processor->block, tower->patch, tower->block);
    }
    if (tower->by_axis && processor->most_tokens * tower->block > tower->table_side) {
        return TN_FAIL(error, TINE_BAD_FILE,
                       "its tower's position_embedding_size is %d, too few for %d tokens in a row",
                       tower->table_side, processor->most_tokens);
    }
    return TINE_OK;
}

static tine_status read_rules(tn_vision *vision, const tn_checkpoint *checkpoint,
                              const tine_load_options *options, bool assumes, tine_error *error) {
    const tn_tower *tower = &vision->tower;
    tn_image_rules *rules = &vision->rules;
    tn_image_processor *processor = &rules->processor;
    if (tower->unavailable.status != TINE_OK) {
        *error = tower->unavailable;
        return error->status;
    }
    rules->token = tower->token;
    rules->most_pixels =
        options->max_image_pixels ? options->max_image_pixels : TN_DEFAULT_IMAGE_PIXELS;
    const tine_status status =
        checkpoint->folder ? tn_image_processor_load(processor, checkpoint->folder, error)
                           : TN_FAIL(error, TINE_UNSUPPORTED, "a bare config has no processor");
    if (status == TINE_OK) {
        TN_TRY(check_processor(processor, tower, error));
    } else if (assumes && !checkpoint->has_weights) {
        const int64_t side = (int64_t)tower->patch * tower->block;
        *processor = (tn_image_processor){
            processor_kind(tower), .patch = tower->patch, .block = tower->block,
            .most_area = tower->usual_tokens * side * side, .most_tokens = tower->usual_tokens};
    } else {
        return status;
    }
    if (options->max_image_tokens > 0) {
        tn_image_processor_limit(processor, options->max_image_tokens);
    }
    return TINE_OK;
}

typedef struct search {
    tn_vision *vision;
    tn_placement *placement;
    tn_engine *engine;
    const tn_placing *job;
    bool found;
} search;

/* A device that the tower might run on. */
typedef struct home {
    const tn_engine *engine;
    int32_t side; /* of the text model's placement, or TN_NONE if that has no part there */
    int64_t room;
} home;

static home home_at(const search *state, int32_t side) {
    const tn_share *share = &state->placement->shares[side];
    return (home){tn_part(state->engine, side), side,
                  share->budget_bytes - share->weight_bytes - share->work_bytes};
}

static tine_status try_size(search *state, home place, const tn_image_processor *processor,
                            bool is_smallest, tine_error *error) {
    tn_vision *vision = state->vision;
    const tn_tower *tower = &vision->tower;
    const tine_model_info *before = &state->placement->info;
    const int32_t tokens = TN_MIN(processor->most_tokens, before->context);
    const tn_limits limits = tn_tower_limits(tower, tokens);
    const int64_t weights = tn_count_weight_bytes(&tower->program);
    int64_t work = 0;
    TN_TRY(tn_estimate_work(&work, place.engine, &tower->program, &limits, error));
    const bool is_greedy = !is_smallest && !state->job->options.max_image_tokens &&
                           work > place.room / LARGE_IMAGE_SHARE;
    if (before->fits && (weights + work > place.room || is_greedy)) {
        return TINE_OK;
    }
    tn_placing job = *state->job;
    job.whole_rows = tower->sees_ahead ? tokens : 0;
    if (place.side != TN_NONE) {
        job.tower_bytes[place.side] = weights + work;
    }
    tn_placement tried = *state->placement;
    if (before->fits) {
        TN_TRY(tn_place_again(&tried, state->engine, job, error));
        const int32_t ample = TN_MIN(before->context, TN_AMPLE_CONTEXT);
        if (!tried.info.fits || tried.info.context < ample - ample / CONTEXT_SHARE) {
            return TINE_OK;
        }
    }
    state->found = true;
    vision->rules.processor = *processor;
    vision->backend = place.engine->backend;
    vision->shares_device = place.side == 0;
    vision->most_tokens = tried.info.max_image_tokens = TN_MIN(tokens, tried.info.context);
    tried.info.tower_parameters = tn_count_parameters(&tower->program);
    tried.info.tower_weight_bytes = weights;
    tried.info.tower_work_bytes = work;
    snprintf(tried.info.tower_device, sizeof tried.info.tower_device, "%s", vision->backend->name);
    *state->placement = tried;
    return TINE_OK;
}

static tine_status try_home(search *state, home place, tine_error *error) {
    const tn_tower *tower = &state->vision->tower;
    const int32_t ordinary = TN_ORDINARY_PATCHES / (tower->block * tower->block);
    tn_image_processor processor = state->vision->rules.processor;
    for (int32_t tokens = processor.most_tokens;;) {
        const bool is_smallest = tokens <= ordinary || processor.kind == TN_PROCESSOR_GEMMA3;
        TN_TRY(try_size(state, place, &processor, is_smallest, error));
        if (state->found || is_smallest) {
            return TINE_OK;
        }
        tokens = TN_MAX(tokens / 2, ordinary);
        tn_image_processor_limit(&processor, tokens);
    }
}

static tine_status try_host(search *state, tine_error *error) {
    if (state->placement->share_count > 1) {
        return try_home(state, home_at(state, TN_SIDE_HOST), error);
    }
    tn_engine host = {0};
    const tn_device_options options = {.threads = state->placement->info.threads};
    tine_status status = tn_engine_open(&host, state->job->machine.host, &options, error);
    if (status == TINE_OK) {
        tn_device_info device = {0};
        host.backend->describe(&device, host.device);
        status = try_home(state, (home){&host, TN_NONE, device.free_bytes}, error);
    }
    tn_engine_close(&host);
    return status;
}

static tine_status find_room(search *state, tine_error *error) {
    tn_vision *vision = state->vision;
    const int32_t wanted = vision->rules.processor.most_tokens;
    const tn_backend *first = tn_part(state->engine, 0)->backend;
    TN_TRY(try_home(state, home_at(state, 0), error));
    if (!state->found && first == state->job->machine.card) {
        TN_TRY(try_host(state, error));
    }
    if (!state->found) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "there is no room on %s for its vision tower, which has %.2f GB of weights; "
                       "a shorter context would leave more",
                       first->name, (double)tn_count_weight_bytes(&vision->tower.program) / 1e9);
    }
    const bool shrunk = vision->rules.processor.most_tokens < wanted;
    if (shrunk || !vision->shares_device) {
        snprintf(
            vision->shortfall, sizeof vision->shortfall,
            "memory is short, so the vision tower runs on %s, with images of at most %d tokens",
            vision->backend->name, vision->most_tokens);
    }
    return TINE_OK;
}

tine_status tn_vision_plan(tn_vision *vision, tn_placement *placement, tn_engine *engine,
                           const tn_placing *job, const tn_checkpoint *checkpoint, bool assumes,
                           tine_error *error) {
    if (job->options.max_image_tokens < 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "max_image_tokens cannot be negative");
    }
    search state = {vision, placement, engine, .job = job};
    tine_error cause = {0};
    tine_status status = read_rules(vision, checkpoint, &job->options, assumes, &cause);
    if (status == TINE_OK) {
        status = find_room(&state, &cause);
    }
    if (status == TINE_OUT_OF_MEMORY) {
        return TN_FAIL_MEMORY(error);
    }
    tine_model_info *info = &placement->info;
    info->takes_images = status == TINE_OK;
    if (!info->takes_images) {
        tn_error_set(&vision->rules.unavailable, TINE_UNSUPPORTED, "this model takes no images: %s",
                     cause.message);
        snprintf(info->why_no_images, sizeof info->why_no_images, "%.*s",
                 (int)sizeof info->why_no_images - 1, cause.message);
    }
    return TINE_OK;
}
