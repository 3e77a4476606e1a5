/* Formats failures and warnings. */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

/* Messages quote files, so they may hold anything. This leaves whole characters and nothing that
 * a terminal or a log would act on. */
static void make_printable(char *message) {
    tn_str rest = tn_str_of(message);
    while (rest.length > 0) {
        int32_t code = 0;
        size_t length = tn_utf8_decode(&code, rest);
        if (length == 0 || code < 0x20 || (code >= 0x7f && code < 0xa0)) {
            length = length ? length : 1;
            memset(message, code == '\n' ? ' ' : '?', length);
        }
        message += length;
        rest = tn_str_after(rest, length);
    }
}

void tn_error_set(tine_error *error, tine_status status, const char *format, ...) {
    if (!error) {
        return;
    }
    char message[sizeof error->message]; /* an argument may be the old message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    make_printable(message);
    error->status = status;
    memcpy(error->message, message, strlen(message) + 1);
}

void tn_error_prefix(tine_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    tn_error_set(error, error->status, "%s: %s", context, error->message);
}

void tn_warn(const tn_listener *listener, const char *format, ...) {
    if (!listener || !listener->on_warning) {
        return;
    }
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    make_printable(message);
    listener->on_warning(message, listener->user);
}

tine_status tn_report_progress(const tn_listener *listener, double fraction, tine_error *error) {
    if (listener && listener->on_progress && !listener->on_progress(fraction, listener->user)) {
        return TN_FAIL(error, TINE_CANCELLED, "the load was cancelled");
    }
    return TINE_OK;
}
