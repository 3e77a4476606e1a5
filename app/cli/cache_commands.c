/* tine pull, tine list and tine rm. */
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model.h"
#include "cli/report.h"

static tine_status pull(const tn_arguments *arguments, tine_error *error) {
    const tn_model_need need = {.parts = TN_HUB_EVERYTHING, .refresh = true};
    tn_path folder;
    TN_TRY(tn_model_download(&folder, arguments->operands[0], need, error));
    tn_buffer line = {0};
    tn_buffer_printf(&line, "%s\n", folder.text);
    return tn_console_write(&line, error);
}

static tine_status print_json_lines(const tn_hub_model *models, size_t count, tine_error *error) {
    for (size_t i = 0; i < count; i++) {
        tn_report report = {.json = true};
        tn_report_text(&report, "name", NULL, models[i].name);
        tn_report_bytes(&report, "bytes", NULL, models[i].bytes);
        tn_report_flag(&report, "has_weights", NULL, models[i].has_weights);
        tn_report_text(&report, "folder", NULL, models[i].folder);
        TN_TRY(tn_report_print(&report, error));
    }
    return TINE_OK;
}

static tine_status print_table(const tn_hub_model *models, size_t count, tine_error *error) {
    size_t width = 0;
    for (size_t i = 0; i < count; i++) {
        width = TN_MAX(width, strlen(models[i].name));
    }
    tn_buffer table = {0};
    for (size_t i = 0; i < count; i++) {
        tn_buffer_printf(&table, "%-*s %10s%s\n", (int)width, models[i].name,
                         tn_size_of(models[i].bytes).text,
                         models[i].has_weights ? "" : "  (weights not downloaded)");
    }
    return tn_console_write(&table, error);
}

static tine_status list(const tn_arguments *arguments, tine_error *error) {
    tn_arena arena = {0};
    const tn_hub_model *models = NULL;
    size_t count = 0;
    tine_status status = tn_hub_list(&models, &count, &arena, error);
    if (status == TINE_OK) {
        status = (arguments->json ? print_json_lines : print_table)(models, count, error);
    }
    tn_arena_free(&arena);
    return status;
}

static tine_status remove_model(const tn_arguments *arguments, tine_error *error) {
    TN_TRY(tn_hub_remove(arguments->operands[0], error));
    tn_console_note("removed %s", arguments->operands[0]);
    return TINE_OK;
}

const tn_command tn_command_pull = {
    .name = "pull",
    .operands = "NAME",
    .fewest_operands = 1,
    .most_operands = 1,
    .summary = "Download a model, or bring it up to date",
    .details =
        "NAME is org/name or org/name@revision; org/name:Q4_K_M picks a GGUF file. Prints\n"
        "the model's path in the Hugging Face cache.\nAn interrupted download goes on from where "
        "it stopped.\n\n"
        "Environment: HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME, HF_TOKEN, HF_TOKEN_PATH,\n"
        "HF_ENDPOINT, HF_HUB_OFFLINE, HF_HUB_DOWNLOAD_TIMEOUT, CURL_CA_BUNDLE, SSL_CERT_FILE.",
    .run = pull,
};

const tn_command tn_command_list = {
    .name = "list",
    .operands = "",
    .summary = "List the cached models",
    .details = "Shows each model in the Hugging Face cache on a line, with its size on disk.",
    .options = {tn_json_option_table},
    .run = list,
};

const tn_command tn_command_rm = {
    .name = "rm",
    .operands = "NAME",
    .fewest_operands = 1,
    .most_operands = 1,
    .summary = "Delete a model from the cache",
    .details = "NAME is org/name, or org/name:TAG for one GGUF model. All its revisions go. Other\n"
               "Hugging Face programs share this cache, and would download the model again.",
    .run = remove_model,
};
