/* tine tune: measures every kernel choice, and shows what was found. */
#include <math.h>
#include <signal.h>

#include "base/json.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model.h"
#include "cli/report.h"

static const char *const source_names[] = {
    [TINE_SOURCE_ESTIMATE] = "estimate",
    [TINE_SOURCE_PROFILE] = "profile",
    [TINE_SOURCE_MEASURED] = "measured",
};

static const char *const verdict_names[] = {
    [TINE_VERDICT_UNTIMED] = "untimed",
    [TINE_VERDICT_TIMED] = "timed",
    [TINE_VERDICT_WRONG] = "wrong",
    [TINE_VERDICT_FAILED] = "failed",
};

static double share_of_limit(const tine_tuning_key *key) {
    return key->limit_seconds / key->candidates[key->chosen].seconds;
}

static void write_key_table(tn_buffer *out, const tine_tuning_key *key) {
    tn_buffer_printf(out, "%s %s\n", key->family, key->key);
    for (int32_t i = 0; i < key->candidate_count; i++) {
        const tine_candidate *candidate = &key->candidates[i];
        tn_buffer_printf(out, "  %c %-48s", i == key->chosen ? '*' : ' ', candidate->name);
        if (candidate->verdict == TINE_VERDICT_TIMED) {
            tn_buffer_printf(out, "%11.1f us", 1e6 * candidate->seconds);
        } else {
            tn_buffer_printf(out, "%14s", verdict_names[candidate->verdict]);
        }
        tn_buffer_printf(out, "%s\n", i == key->fallback ? "  (the estimate's)" : "");
    }
    tn_buffer_printf(out, "  source: %s", source_names[key->source]);
    if (!isnan(share_of_limit(key))) {
        tn_buffer_printf(out, "; %.0f%% of the device's limit", 100 * share_of_limit(key));
    }
    tn_buffer_printf(out, "\n\n");
}

static void write_tables(tn_buffer *out, const tine_tuning_report *report) {
    for (size_t i = 0; i < report->key_count; i++) {
        write_key_table(out, &report->keys[i]);
    }
    tn_buffer_printf(out, "%-40s%13s%13s%9s\n", "whole step", "before", "after", "speed");
    for (size_t i = 0; i < report->step_count; i++) {
        const tine_step_timing *step = &report->steps[i];
        const size_t start = out->length;
        if (step->tokens == 1) {
            tn_buffer_printf(out, "  decode of %d at depth %d", step->sequences, step->depth);
        } else if (step->sequences > 1) {
            tn_buffer_printf(out, "  %d sequences of %d", step->sequences, step->tokens);
        } else {
            tn_buffer_printf(out, "  prefill of %d", step->tokens);
        }
        tn_buffer_printf(out, "%*s%10.3f ms%10.3f ms%8.2fx\n", 40 - (int)(out->length - start), "",
                         1e3 * step->untuned_seconds, 1e3 * step->tuned_seconds,
                         step->untuned_seconds / step->tuned_seconds);
    }
    tn_buffer_printf(out, "\nprofile: %s\n", report->profile);
}

/* Adds an object to a JSON array that is being written, and frees it. */
static void add_item(tn_buffer *array, tn_report *item) {
    tn_buffer_printf(array, "%s%s}", array->length ? ", " : "", tn_buffer_str(&item->text).data);
    array->failed = array->failed || item->text.failed;
    tn_buffer_free(&item->text);
}

/* Frees `items`. */
static void add_array(tn_report *holder, const char *key, tn_buffer *items) {
    tn_buffer_printf(&holder->text, ", \"%s\": [%s]", key, tn_buffer_str(items).data);
    holder->text.failed = holder->text.failed || items->failed;
    tn_buffer_free(items);
}

static tn_report json_of_key(const tine_tuning_key *key) {
    tn_report out = {.json = true};
    tn_report_text(&out, "family", NULL, key->family);
    tn_report_text(&out, "key", NULL, key->key);
    tn_report_text(&out, "chosen", NULL, key->candidates[key->chosen].name);
    tn_report_text(&out, "fallback", NULL, key->candidates[key->fallback].name);
    tn_report_text(&out, "source", NULL, source_names[key->source]);
    tn_report_real(&out, "limit_s", NULL, key->limit_seconds, NULL);
    tn_report_real(&out, "share", NULL, share_of_limit(key), NULL);
    tn_buffer items = {0};
    for (int32_t i = 0; i < key->candidate_count; i++) {
        tn_report item = {.json = true};
        tn_report_text(&item, "name", NULL, key->candidates[i].name);
        tn_report_text(&item, "verdict", NULL, verdict_names[key->candidates[i].verdict]);
        tn_report_real(&item, "seconds", NULL, key->candidates[i].seconds, NULL);
        add_item(&items, &item);
    }
    add_array(&out, "candidates", &items);
    return out;
}

static void write_json(tn_report *out, const tine_tuning_report *report) {
    tn_buffer items = {0};
    tn_report_text(out, "profile", NULL, report->profile);
    for (size_t i = 0; i < report->key_count; i++) {
        tn_report item = json_of_key(&report->keys[i]);
        add_item(&items, &item);
    }
    add_array(out, "keys", &items);
    for (const tine_step_timing *step = report->steps; step != report->steps + report->step_count;
         step++) {
        tn_report item = {.json = true};
        tn_report_count(&item, "sequences", NULL, step->sequences);
        tn_report_count(&item, "tokens", NULL, step->tokens);
        tn_report_count(&item, "depth", NULL, step->depth);
        tn_report_real(&item, "untuned_s", NULL, step->untuned_seconds, NULL);
        tn_report_real(&item, "tuned_s", NULL, step->tuned_seconds, NULL);
        add_item(&items, &item);
    }
    add_array(out, "steps", &items);
}

static tine_status print_report(const tine_tuning_report *found, const tine_model_info *info,
                                bool json, tine_error *error) {
    tn_report report = {.json = json};
    if (json) {
        tn_report_device(&report, info);
        write_json(&report, found);
    } else if (found->key_count == 0) {
        tn_buffer_printf(&report.text, "%s has one kernel for each op: there is nothing to tune.",
                         info->device);
    } else {
        write_tables(&report.text, found);
        tn_buffer_printf(&report.text, "device: %s, %s", info->device, info->device_name);
    }
    return tn_report_print(&report, error);
}

/* Ctrl-C is held back while tuning, so that what has been measured gets saved first. */
static bool go_on(double fraction, void *progress) {
    sigset_t pending;
    sigpending(&pending);
    return tn_progress_tune(fraction, progress) && !sigismember(&pending, SIGINT);
}

static tine_status tune(const tn_arguments *arguments, tine_error *error) {
    tine_load_options options = arguments->load;
    options.max_sequences = TN_MAX(arguments->batch, 0);
    options.tuning = TINE_TUNING_CACHED;
    const tn_model_need need = {.parts = TN_HUB_EVERYTHING, .takes_config = true, .load = &options};
    tn_path path;
    tine_model_info info = {.size = sizeof info};
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    tine_model *model = NULL;
    TN_TRY(tn_model_locate(&path, arguments->operands[0], need, error));
    TN_TRY(tine_inspect(&info, path.text, &options, error));
    tn_model_allow_bare_config(&options, &info);
    TN_TRY(tn_model_open(&model, path.text, options, error));

    tine_tuning_report *report = NULL;
    tn_progress progress = {0};
    pthread_sigmask(SIG_BLOCK, &interrupt, NULL);
    tine_status status = tine_model_tune(&report, model, go_on, &progress, error);
    tn_progress_clear(&progress);
    pthread_sigmask(SIG_UNBLOCK, &interrupt, NULL);
    tine_model_describe(&info, model);
    tine_model_free(model);
    if (status == TINE_OK) {
        status = print_report(report, &info, arguments->json, error);
    }
    tine_tuning_report_free(report);
    return status;
}

static const tn_option option_table[] = {
    {"batch", "N", "most sequences that share a step (default: 16)", TN_OPTION_INT32,
     TN_FIELD(batch), 1, 1024},
    {0},
};

const tn_command tn_command_tune = {
    .name = "tune",
    .operands = "MODEL",
    .fewest_operands = 1,
    .most_operands = 1,
    .summary = "Time every kernel for a model, and remember the fastest",
    .details = TN_MODEL_HELP
    "\nA bare config.json is tuned on random weights, and the profile serves the real model too.\n"
    "A smaller --context or --batch leaves fewer keys to measure. Ctrl-C keeps those done.",
    .options = {option_table, tn_json_option_table, tn_load_option_table},
    .run = tune,
};
