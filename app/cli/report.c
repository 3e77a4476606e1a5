/* Formats a report's rows. */
#include "cli/report.h"

#include <math.h>

#include "base/json.h"
#include "cli/console.h"

enum {
    LABEL_COLUMNS = 22
};

/* Returns whether the row's value should follow. */
static bool start_row(tn_report *report, const char *key, const char *label) {
    const bool first = report->text.length == 0;
    if (report->json) {
        tn_buffer_printf(&report->text, "%s\"%s\": ", first ? "{" : ", ", key);
    } else if (label) {
        tn_buffer_printf(&report->text, "%s%-*s", first ? "" : "\n", LABEL_COLUMNS, label);
    }
    return report->json || label;
}

void tn_report_text(tn_report *report, const char *key, const char *label, const char *value) {
    if (start_row(report, key, label)) {
        (report->json ? tn_json_quote : tn_buffer_append)(&report->text, tn_str_of(value));
    }
}

void tn_report_count(tn_report *report, const char *key, const char *label, int64_t value) {
    if (start_row(report, key, label)) {
        tn_buffer_printf(&report->text, "%lld", (long long)value);
    }
}

void tn_report_bytes(tn_report *report, const char *key, const char *label, int64_t value) {
    if (report->json) {
        tn_report_count(report, key, label, value);
    } else {
        tn_report_text(report, key, label, tn_size_of(value).text);
    }
}

void tn_report_flag(tn_report *report, const char *key, const char *label, bool value) {
    static const char *const words[2][2] = {{"no", "yes"}, {"false", "true"}};
    if (start_row(report, key, label)) {
        tn_buffer_append(&report->text, tn_str_of(words[report->json][value]));
    }
}

void tn_append_json_real(tn_buffer *out, double value) {
    if (isfinite(value)) {
        tn_buffer_printf(out, "%.9g", value);
    } else {
        tn_buffer_printf(out, "null");
    }
}

void tn_report_real(tn_report *report, const char *key, const char *label, double value,
                    const char *unit) {
    if (!start_row(report, key, isnan(value) ? NULL : label)) {
        return;
    }
    if (report->json) {
        tn_append_json_real(&report->text, value);
    } else if (strcmp(unit, "%") == 0) {
        tn_buffer_printf(&report->text, "%.1f%%", 100 * value);
    } else {
        tn_buffer_printf(&report->text, "%.2f %s", value, unit);
    }
}

void tn_report_reals(tn_report *report, const char *key, const double *values, size_t count) {
    if (start_row(report, key, NULL)) {
        tn_buffer_printf(&report->text, "[");
        for (size_t i = 0; i < count; i++) {
            tn_buffer_printf(&report->text, "%s", i ? ", " : "");
            tn_append_json_real(&report->text, values[i]);
        }
        tn_buffer_printf(&report->text, "]");
    }
}

void tn_report_device(tn_report *report, const tine_model_info *info) {
    tn_report_text(report, "device", "device", info->device);
    tn_report_text(report, "device_name", "device name", info->device_name);
    tn_report_count(report, "threads", "threads", info->threads);
}

void tn_report_offload(tn_report *report, const tine_model_info *info) {
    if (report->json || info->on_cpu[0]) {
        tn_report_text(report, "on_cpu", "on the CPU", info->on_cpu);
        tn_report_count(report, "cpu_layers", NULL, info->cpu_layers);
        tn_report_count(report, "cpu_expert_layers", NULL, info->cpu_expert_layers);
        tn_report_bytes(report, "cpu_weight_bytes", "  weights", info->cpu_weight_bytes);
        tn_report_bytes(report, "cpu_needed_bytes", "  memory needed", info->cpu_needed_bytes);
        tn_report_bytes(report, "cpu_budget_bytes", "  memory budget", info->cpu_budget_bytes);
    }
}

tine_status tn_report_print(tn_report *report, tine_error *error) {
    tn_buffer_printf(&report->text, "%s\n", report->json ? "}" : "");
    return tn_console_write(&report->text, error);
}
