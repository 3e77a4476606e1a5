/* Reads and writes the standard streams, with care for terminals. */
#include "cli/console.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"

#define ERASE_LINE "\r\033[K"

enum {
    LARGEST_INPUT = 256 << 20,
    READ_BYTES = 64 << 10,
    BAR_CELLS = 20,
    USUAL_COLUMNS = 80
};

static const double redraw_seconds = 0.1;
static const double plain_line_seconds = 30;
static const double slow_load_seconds = 0.5;

tine_status tn_console_read(tn_buffer *out, tine_error *error) {
    while (!feof(stdin)) {
        const size_t before = out->length;
        char *room = tn_buffer_extend(out, READ_BYTES);
        if (!room) {
            return TN_FAIL_MEMORY(error);
        }
        tn_buffer_truncate(out, before + fread(room, 1, READ_BYTES, stdin));
        if (ferror(stdin)) {
            return TN_FAIL(error, TINE_IO_ERROR, "standard input: %s", strerror(errno));
        }
        if (out->length > LARGEST_INPUT) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "standard input is over the limit of %d MiB", LARGEST_INPUT >> 20);
        }
    }
    return tn_utf8_check(tn_buffer_str(out), "standard input", error);
}

static void write_escaped(FILE *stream, tn_str text) {
    while (text.length > 0) {
        int32_t code = 0;
        const size_t length = tn_utf8_decode(&code, text);
        if (length == 0) {
            fputs("\xef\xbf\xbd", stream); /* U+FFFD */
        } else if ((code < ' ' && code != '\n' && code != '\t') || (code >= 0x7f && code < 0xa0)) {
            fprintf(stream, "\\u%04x", (unsigned)code);
        } else {
            fwrite(text.data, 1, length, stream);
        }
        text = tn_str_after(text, TN_MAX(length, 1));
    }
}

tine_status tn_console_flush(tine_error *error) {
    if (fflush(stdout) != 0 || ferror(stdout)) {
        return TN_FAIL(error, TINE_IO_ERROR, "standard output: %s", strerror(errno));
    }
    return TINE_OK;
}

tine_status tn_console_write(tn_buffer *text, tine_error *error) {
    const bool complete = !text->failed;
    if (complete && isatty(STDOUT_FILENO)) {
        write_escaped(stdout, tn_buffer_str(text));
    } else if (complete) {
        fwrite(tn_buffer_str(text).data, 1, text->length, stdout);
    }
    tn_buffer_free(text);
    return complete ? tn_console_flush(error) : TN_FAIL_MEMORY(error);
}

void tn_console_note(const char *format, ...) {
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    flockfile(stderr); /* a server's threads each write lines */
    fputs(isatty(STDERR_FILENO) ? ERASE_LINE "tine: " : "tine: ", stderr);
    write_escaped(stderr, tn_str_of(message));
    fputc('\n', stderr);
    funlockfile(stderr);
}

void tn_console_warn(const char *message, void *user) {
    (void)user;
    tn_console_note("%s", message);
}

tn_size_text tn_size_of(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB"};
    size_t unit = 0;
    while (bytes >= 999.95 && unit + 1 < TN_COUNT(units)) {
        bytes /= 1000;
        unit++;
    }
    tn_size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
    return size;
}

void tn_progress_clear(tn_progress *progress) {
    if (progress->on_screen) {
        fputs(ERASE_LINE, stderr);
        fflush(stderr);
        progress->on_screen = false;
    }
}

/* The line is cut to the terminal's width, as one that wraps could not be erased. */
static void draw_bar(tn_progress *progress, double fraction, const char *detail) {
    char cells[BAR_CELLS + 1] = "";
    for (int i = 0; i < BAR_CELLS; i++) {
        cells[i] = i + 1 <= fraction * BAR_CELLS ? '#' : '.';
    }
    char bar[BAR_CELLS + 24] = "";
    if (!isnan(fraction)) {
        snprintf(bar, sizeof bar, "[%s] %3d%% ", cells, (int)(100 * fraction));
    }
    char line[512];
    snprintf(line, sizeof line, "%s%s%s", bar, detail, progress->label);
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    const size_t columns = window.ws_col ? window.ws_col : USUAL_COLUMNS;
    fputs(ERASE_LINE, stderr);
    write_escaped(stderr, (tn_str){line, strnlen(line, columns - 1)});
    fflush(stderr);
    progress->on_screen = true;
    progress->shown = tn_seconds();
}

/* Returns whether this is a new task. */
static bool follow_task(tn_progress *progress, const char *label, int64_t done) {
    if (strncmp(progress->label, label, sizeof progress->label - 1) == 0) {
        return false;
    }
    tn_progress_clear(progress);
    *progress = (tn_progress){.started = tn_seconds(), .shown = tn_seconds(), .first_done = done};
    snprintf(progress->label, sizeof progress->label, "%s", label);
    return true;
}

void tn_progress_download(const char *file, int64_t done, int64_t total, void *user) {
    tn_progress *progress = user;
    if (follow_task(progress, file, done)) {
        tn_console_note("downloading %s (%s)", file, tn_size_of(total).text);
    }
    const double now = tn_seconds();
    const double fraction = (double)done / (double)total;
    if (done == total) {
        tn_progress_clear(progress);
    } else if (now - progress->shown >= redraw_seconds && isatty(STDERR_FILENO)) {
        const double rate = TN_MAX(done - progress->first_done, 0) / (now - progress->started);
        char detail[96];
        snprintf(detail, sizeof detail, "%9s %9s/s  ", tn_size_of(done).text,
                 tn_size_of(rate).text);
        draw_bar(progress, fraction, detail);
    } else if (now - progress->shown >= plain_line_seconds) {
        tn_console_note("%s: %d%%", file, (int)(100 * fraction));
        progress->shown = now;
    }
}

void tn_progress_texts(tn_progress *progress, int64_t done, double fraction, bool prints) {
    follow_task(progress, "texts/s", done);
    const double now = tn_seconds();
    const bool draws = isatty(STDERR_FILENO);
    if (now - progress->shown < (draws ? redraw_seconds : plain_line_seconds) ||
        (prints && isatty(STDOUT_FILENO))) {
        return;
    }
    char detail[96];
    snprintf(detail, sizeof detail, "%lld done, %.1f ", (long long)done,
             (double)(done - progress->first_done) / (now - progress->started));
    if (draws) {
        draw_bar(progress, fraction, detail);
    } else {
        tn_console_note("%s%s", detail, progress->label);
        progress->shown = now;
    }
}

bool tn_progress_tune(double fraction, void *user) {
    tn_progress *progress = user;
    follow_task(progress, "tuning", -1);
    const int64_t tenths = (int64_t)(10 * fraction);
    if (isatty(STDERR_FILENO) && tn_seconds() - progress->shown >= redraw_seconds) {
        draw_bar(progress, fraction, "");
    } else if (!isatty(STDERR_FILENO) && tenths > progress->first_done) {
        progress->first_done = tenths;
        tn_console_note("tuning: %d%%", (int)(10 * tenths));
    }
    return true;
}

bool tn_progress_load(double fraction, void *user) {
    tn_progress *progress = user;
    follow_task(progress, "loading", 0);
    const double now = tn_seconds();
    if (now - progress->started >= slow_load_seconds && now - progress->shown >= redraw_seconds &&
        isatty(STDERR_FILENO)) {
        draw_bar(progress, fraction, "");
    }
    return true;
}
