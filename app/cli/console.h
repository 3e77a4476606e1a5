/* The standard streams: input, results, notes and the progress bar. */
#ifndef TN_CLI_CONSOLE_H
#define TN_CLI_CONSOLE_H

#include "base/text.h"

/* Reads standard input to its end. Free `out`, also after a failure. */
tine_status tn_console_read(tn_buffer *out, tine_error *error);

/* Writes to standard output at once, and empties the buffer. On a terminal, control characters
 * other than newline and tab are spelt as in JSON, so that no model or file can drive it. */
tine_status tn_console_write(tn_buffer *text, tine_error *error);

/* Fails if anything written to standard output was lost. */
tine_status tn_console_flush(tine_error *error);

/* A line on standard error, in place of any progress bar. */
TN_PRINTF(1) void tn_console_note(const char *format, ...);

/* The same, as a tine_warning_fn that ignores `user`. */
void tn_console_warn(const char *message, void *user);

/* One line on standard error that is redrawn on a terminal. Start from {0}. */
typedef struct tn_progress {
    char label[256];
    double started;
    double shown;
    int64_t first_done;
    bool on_screen;
} tn_progress;

/* Callbacks whose `user` is a tn_progress. A load shows only on a terminal, once it is slow. */
void tn_progress_download(const char *file, int64_t done, int64_t total, void *user);
bool tn_progress_load(double fraction, void *user);
bool tn_progress_tune(double fraction, void *user);

/* `fraction` may be NAN. With `prints`, results that go to a terminal show the progress instead. */
void tn_progress_texts(tn_progress *progress, int64_t done, double fraction, bool prints);

void tn_progress_clear(tn_progress *progress);

/* Such as "269.1 MB", in powers of 1000. */
typedef struct tn_size_text {
    char text[24];
} tn_size_text;

tn_size_text tn_size_of(double bytes);

#endif
