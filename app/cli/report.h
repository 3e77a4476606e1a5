/* Named results, written once and shown as a JSON object or as aligned lines. */
#ifndef TN_CLI_REPORT_H
#define TN_CLI_REPORT_H

#include "base/text.h"

/* Set `json`, and leave the rest zero. A row has a `key` for JSON and a `label` for people; with no
 * label it is in the JSON only. */
typedef struct tn_report {
    bool json;
    tn_buffer text;
} tn_report;

void tn_report_text(tn_report *report, const char *key, const char *label, const char *value);
void tn_report_count(tn_report *report, const char *key, const char *label, int64_t value);
void tn_report_bytes(tn_report *report, const char *key, const char *label, int64_t value);
void tn_report_flag(tn_report *report, const char *key, const char *label, bool value);

/* NAN is null in JSON, and otherwise left out. The unit "%" shows a fraction as a percentage. */
void tn_report_real(tn_report *report, const char *key, const char *label, double value,
                    const char *unit);
void tn_report_reals(tn_report *report, const char *key, const double *values, size_t count);

/* Where the model runs. */
void tn_report_device(tn_report *report, const tine_model_info *info);

/* What a GPU leaves on the CPU. People are shown it only if there is any. */
void tn_report_offload(tn_report *report, const tine_model_info *info);

/* Prints the report and frees it. */
tine_status tn_report_print(tn_report *report, tine_error *error);

/* A JSON number that keeps all of a float's digits; null unless it is finite. */
void tn_append_json_real(tn_buffer *out, double value);

#endif
