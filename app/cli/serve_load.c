/* Finds a server's models, parts each device's memory among them, and loads them. */
#include "cli/serve_load.h"

#include <stdlib.h>

#include "cli/console.h"
#include "cli/model.h"

enum {
    USUAL_ANSWERS = 64
};

typedef struct plan {
    tine_load_options options;
    tine_model_info info;
} plan;

static tine_status survey(plan *out, tn_served_model *served, const char *source,
                          tine_load_options options, tine_error *error) {
    const tn_model_need need = {
        .parts = options.random_weights ? TN_HUB_CONFIG | TN_HUB_TOKENIZER : TN_HUB_EVERYTHING,
        .takes_config = true,
        .load = &options,
    };
    TN_TRY(tn_model_locate(&served->path, source, need, error));
    const char *path = served->path.text;
    *out = (plan){options, {.size = sizeof out->info}};
    TN_TRY(tine_inspect(&out->info, path, &options, error));
    if (options.max_sequences == 0 && out->info.dimensions == 0) {
        out->options.max_sequences = USUAL_ANSWERS;
        TN_TRY(tine_inspect(&out->info, path, &out->options, error));
    }
    if (out->info.has_weights || options.random_weights) {
        return TINE_OK;
    }
    /* With a tokenizer, a half-copied checkpoint would answer real users with noise. */
    tn_path tokenizer;
    TN_TRY(tn_path_join(&tokenizer, path, "tokenizer.json", error));
    if (tn_path_exists(tokenizer.text)) {
        return TN_FAIL(error, TINE_IO_ERROR,
                       "%.800s has no weights; for a benchmark, --random-weights makes some", path);
    }
    out->options.random_weights = true;
    return TINE_OK;
}

/* A model that is split can make do with less of the GPU, by leaving more on the CPU. */
static double fixed_bytes(const tine_model_info *info) {
    return info->on_cpu[0] ? 0 : (double)info->weight_bytes + (double)info->work_bytes;
}

static double flexible_bytes(const tine_model_info *info) {
    return (double)info->needed_bytes - fixed_bytes(info);
}

/* Models on one device each get their weights and work, and of the rest a share in proportion to
 * what else they need: the KV of one whole sequence or, if they are split, everything. */
static tine_status share_memory(plan *own, const plan *all, size_t count, tine_error *error) {
    size_t sharing = 0;
    double fixed = 0;
    double flexible = 0;
    double total = (double)own->info.budget_bytes;
    for (size_t i = 0; i < count; i++) {
        if (strcmp(all[i].info.device, own->info.device) == 0) {
            sharing++;
            fixed += fixed_bytes(&all[i].info);
            flexible += flexible_bytes(&all[i].info);
            total = TN_MIN(total, (double)all[i].info.budget_bytes);
        }
    }
    if (sharing == 1) {
        return TINE_OK;
    }
    if (fixed >= total) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY,
                       "the models do not fit together on %s: their weights and work take %s, "
                       "and the budget is %s",
                       own->info.device, tn_size_of(fixed).text, tn_size_of(total).text);
    }
    const double share = flexible_bytes(&own->info) / TN_MAX(flexible, 1); /* encoders have no KV */
    own->options.memory_bytes = (int64_t)(fixed_bytes(&own->info) + share * (total - fixed));
    /* Or it could move to a budget not its own. */
    if (own->options.device == TINE_DEVICE_AUTO && !own->info.on_cpu[0]) {
        const bool on_gpu = strcmp(own->info.device, "cuda") == 0;
        own->options.device = on_gpu ? TINE_DEVICE_CUDA : TINE_DEVICE_CPU;
    }
    return TINE_OK;
}

static tine_status open_model(tn_served_model *served, const plan *planned, tine_error *error) {
    if (planned->options.random_weights) {
        tn_console_note("warning: %s has seeded random weights, so its answers mean nothing",
                        served->name);
    }
    TN_TRY(tn_model_open(&served->model, served->path.text, planned->options, error));
    const tine_tokenizer *tokenizer = NULL;
    tine_error cause;
    if (tine_model_tokenizer(&tokenizer, served->model, &cause) != TINE_OK) {
        tn_console_note("warning: %s takes only token ids: %s", served->name, cause.message);
    }
    return TINE_OK;
}

static tine_status load_all(plan *plans, const tn_serve_load *load, tine_error *error) {
    for (size_t i = 0; i < load->count; i++) {
        TN_TRY(survey(&plans[i], &load->models[i], load->sources[i], load->options, error));
    }
    for (size_t i = 0; i < load->count; i++) {
        TN_TRY(share_memory(&plans[i], plans, load->count, error));
    }
    for (size_t i = 0; i < load->count; i++) {
        const tine_status status = open_model(&load->models[i], &plans[i], error);
        if (status == TINE_OUT_OF_MEMORY && load->count > 1) {
            tn_error_prefix(error, "%s, with its share of the memory", load->models[i].name);
        }
        TN_TRY(status);
    }
    return TINE_OK;
}

tine_status tn_serve_load_models(void *user, tine_error *error) {
    const tn_serve_load *load = user;
    plan *plans = calloc(load->count, sizeof *plans);
    const tine_status status = plans ? load_all(plans, load, error) : TN_FAIL_MEMORY(error);
    free(plans);
    return status;
}
