/* tine inspect: describes a checkpoint without loading it. */
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model.h"
#include "cli/report.h"

static void report_tower(tn_report *report, const tine_model_info *info) {
    const bool has = info->takes_images;
    tn_report_flag(report, "takes_images", "takes images", has);
    tn_report_text(report, "why_no_images", has ? NULL : "  because", info->why_no_images);
    tn_report_count(report, "max_image_tokens", has ? "  most tokens for one" : NULL,
                    info->max_image_tokens);
    tn_report_text(report, "tower_device", has ? "  tower's device" : NULL, info->tower_device);
    tn_report_count(report, "tower_parameters", has ? "  its parameters" : NULL,
                    info->tower_parameters);
    tn_report_bytes(report, "tower_weight_bytes", has ? "  its weights" : NULL,
                    info->tower_weight_bytes);
    tn_report_bytes(report, "tower_work_bytes", has ? "  its working memory" : NULL,
                    info->tower_work_bytes);
}

static tine_status inspect(const tn_arguments *arguments, tine_error *error) {
    tn_path path;
    const tn_model_need need = {.parts = TN_HUB_CONFIG, .takes_config = true};
    TN_TRY(tn_model_locate(&path, arguments->operands[0], need, error));
    tine_load_options options = arguments->load;
    options.on_warning = tn_console_warn;
    tine_model_info info = {.size = sizeof info};
    TN_TRY(tine_inspect(&info, path.text, &options, error));

    tn_report report = {.json = arguments->json};
    tn_report_text(&report, "family", "family", info.family);
    tn_report_text(&report, "task", "task", info.task);
    tn_report_text(&report, "formats", "formats", info.formats);
    tn_report_flag(&report, "has_weights", "weights on disk", info.has_weights);
    tn_report_count(&report, "parameters", "parameters", info.parameters);
    tn_report_count(&report, "active_parameters", "  for each token", info.active_parameters);
    tn_report_count(&report, "layers", "layers", info.layers);
    tn_report_count(&report, "hidden_size", "hidden size", info.hidden_size);
    tn_report_count(&report, "dimensions", info.dimensions > 1 ? "dimensions" : NULL,
                    info.dimensions);
    tn_report_count(&report, "vocabulary_size", "vocabulary", info.vocabulary_size);
    tn_report_count(&report, "trained_context", "trained context", info.trained_context);
    tn_report_count(&report, "context", "context", info.context);
    tn_report_count(&report, "prefill_chunk", NULL, info.prefill_chunk);
    tn_report_device(&report, &info);
    tn_report_bytes(&report, "weight_bytes", "weights", info.weight_bytes);
    tn_report_bytes(&report, "kv_bytes_per_token", "KV for each token", info.kv_bytes_per_token);
    tn_report_bytes(&report, "kv_bytes_per_sequence", "KV for each sequence",
                    info.kv_bytes_per_sequence);
    tn_report_bytes(&report, "work_bytes", "working memory", info.work_bytes);
    report_tower(&report, &info);
    tn_report_bytes(&report, "needed_bytes", "memory needed", info.needed_bytes);
    tn_report_bytes(&report, "free_bytes", "memory free", info.free_bytes);
    tn_report_bytes(&report, "budget_bytes", "memory budget", info.budget_bytes);
    tn_report_offload(&report, &info);
    tn_report_count(&report, "max_sequences", NULL, info.max_sequences);
    tn_report_count(&report, "page_tokens", NULL, info.page_tokens);
    tn_report_flag(&report, "fits", "fits", info.fits);
    return tn_report_print(&report, error);
}

const tn_command tn_command_inspect = {
    .name = "inspect",
    .operands = "MODEL",
    .fewest_operands = 1,
    .most_operands = 1,
    .summary = "Describe a model, and say whether it fits",
    .details = TN_MODEL_HELP "\nA config.json alone is enough, and no more is downloaded.",
    .options = {tn_json_option_table, tn_load_option_table},
    .run = inspect,
};
