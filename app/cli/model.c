/* Tells paths from Hub names, and connects downloads and loads to the console. */
#include "cli/model.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/gguf_name.h"
#include "cli/console.h"
#include "hub/settings.h"

typedef struct download {
    tn_progress progress; /* first, so that the console's callbacks can take the whole */
    tn_model_need need;
} download;

/* Refuses a model that could not be used, before its weights are fetched. */
static tine_status approve(const char *folder, void *user, tine_error *error) {
    download *job = user;
    tn_path config;
    tine_model_info info = {.size = sizeof info};
    TN_TRY(tn_path_join(&config, folder, "config.json", error));
    TN_TRY(tine_inspect(&info, config.text, job->need.load, error));
    if (job->need.needs_tokenizer) {
        tine_tokenizer *tokenizer = NULL;
        TN_TRY(tine_tokenizer_load(&tokenizer, folder, error));
        tine_tokenizer_free(tokenizer);
    }
    if (info.weight_bytes > info.budget_bytes) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY,
                       "its weights take %s, but the budget on %s is %s; `tine pull` fetches "
                       "them anyway",
                       tn_size_of(info.weight_bytes).text, info.device,
                       tn_size_of(info.budget_bytes).text);
    }
    if (info.cpu_weight_bytes > info.cpu_budget_bytes) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY,
                       "%s of its weights are too many for %s, but the budget on the CPU is %s; "
                       "`tine pull` fetches them anyway",
                       tn_size_of(info.cpu_weight_bytes).text, info.device,
                       tn_size_of(info.cpu_budget_bytes).text);
    }
    return TINE_OK;
}

tine_status tn_model_download(tn_path *out, const char *name, tn_model_need need,
                              tine_error *error) {
    download job = {.need = need};
    const tn_hub_request request = {
        .name = name,
        .parts = need.parts,
        .refresh = need.refresh,
        .approve = need.load ? approve : NULL,
        .on_progress = tn_progress_download,
        .on_note = tn_console_warn,
        .user = &job,
    };
    const tine_status status = tn_hub_fetch(out, &request, error);
    tn_progress_clear(&job.progress);
    return status;
}

static tine_status locate_on_hub(tn_path *out, const char *name, tn_model_need need,
                                 tine_error *error) {
    TN_TRY(tn_model_download(out, name, need, error));
    if (need.parts == TN_HUB_CONFIG && !tn_is_gguf_name(out->text) &&
        !tn_hub_has_weights(out->text)) {
        const tn_path folder = *out; /* it may hold some shards, which would read as damage */
        return tn_path_join(out, folder.text, "config.json", error);
    }
    return TINE_OK;
}

static bool names_config(const char *model) {
    return tn_str_ends_with(tn_str_of(model), tn_str_of(".json"));
}

bool tn_model_is_on_hub(const char *model) {
    const bool names_file = names_config(model) || (tn_is_gguf_name(model) && !strchr(model, ':'));
    return !names_file && !tn_path_exists(model) && tn_hub_is_name(model);
}

tine_status tn_model_locate(tn_path *out, const char *model, tn_model_need need,
                            tine_error *error) {
    const bool is_config = names_config(model);
    if (tn_model_is_on_hub(model)) {
        return locate_on_hub(out, model, need, error);
    }
    struct stat status;
    if (stat(model, &status) != 0) {
        const bool bare =
            errno == ENOENT && !is_config && !tn_is_gguf_name(model) && !strchr(model, '/');
        return TN_FAIL(error, TINE_IO_ERROR, "%.800s: %s%s", model, strerror(errno),
                       bare ? " (a model on the Hub is named in full, as org/name)" : "");
    }
    if (!S_ISDIR(status.st_mode) && !tn_is_gguf_name(model) && !(is_config && need.takes_config)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "%.800s is a file; name the checkpoint's folder%s, or a .gguf file", model,
                       need.takes_config ? " or its config.json" : "");
    }
    snprintf(out->text, sizeof out->text, "%s", model); /* stat refuses a longer one */
    return TINE_OK;
}

void tn_model_allow_bare_config(tine_load_options *options, const tine_model_info *info) {
    options->random_weights = !info->has_weights;
    if (options->random_weights) {
        tn_console_note("there is only a config, so the weights are seeded random numbers");
    }
}

tine_status tn_model_open(tine_model **out, const char *path, tine_load_options options,
                          tine_error *error) {
    tn_progress progress = {0};
    options.on_progress = tn_progress_load;
    options.on_warning = tn_console_warn;
    options.user = &progress;
    tn_path profiles;
    options.profile_folder =
        tn_user_cache(&profiles, "tine", NULL) == TINE_OK ? profiles.text : NULL;
    const tine_status status = tine_model_load(out, path, &options, error);
    tn_progress_clear(&progress);
    return status;
}
