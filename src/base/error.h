/* Failures as a status and a message. Every tine_error pointer may be NULL. */
#ifndef TN_BASE_ERROR_H
#define TN_BASE_ERROR_H

#include "tine.h"

#define TN_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

TN_PRINTF(3) void tn_error_set(tine_error *error, tine_status status, const char *format, ...);

/* Puts "<context>: " before the message, as a failure passes a caller that knows the file. */
TN_PRINTF(2) void tn_error_prefix(tine_error *error, const char *format, ...);

/* Records a failure and yields its status. A macro, so that analysers see it is never TINE_OK. */
#define TN_FAIL(error, status, ...) (tn_error_set((error), (status), __VA_ARGS__), (status))

#define TN_FAIL_MEMORY(error) TN_FAIL((error), TINE_OUT_OF_MEMORY, "out of memory")

/* Returns from the calling function if `call` fails. */
#define TN_TRY(call)                                                                               \
    do {                                                                                           \
        const tine_status tried_status = (call);                                                   \
        if (tried_status != TINE_OK) {                                                             \
            return tried_status;                                                                   \
        }                                                                                          \
    } while (0)

/* The operator's callbacks. Both functions may be NULL. */
typedef struct tn_listener {
    tine_progress_fn on_progress;
    tine_warning_fn on_warning;
    void *user;
} tn_listener;

TN_PRINTF(2) void tn_warn(const tn_listener *listener, const char *format, ...);

/* Fails with TINE_CANCELLED if the operator says stop. */
tine_status tn_report_progress(const tn_listener *listener, double fraction, tine_error *error);

#endif
