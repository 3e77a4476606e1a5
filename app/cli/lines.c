/* Reads standard input as it comes, and cuts it at line ends. */
#include "cli/lines.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"

enum {
    READ_BYTES = 64 << 10,
    BLOCK_BYTES = 1 << 20,
    LONGEST_LINE = 16 << 20
};

void tn_lines_init(tn_lines *lines) {
    struct stat file;
    const bool is_file = fstat(STDIN_FILENO, &file) == 0 && S_ISREG(file.st_mode);
    *lines =
        (tn_lines){.total_bytes = is_file ? file.st_size - lseek(STDIN_FILENO, 0, SEEK_CUR) : 0};
}

static bool is_readable(int milliseconds) {
    return poll(&(struct pollfd){STDIN_FILENO, .events = POLLIN}, 1, milliseconds) > 0;
}

static tine_status read_more(tn_lines *lines, tine_error *error) {
    const size_t before = lines->bytes.length;
    char *room = tn_buffer_extend(&lines->bytes, READ_BYTES);
    if (!room) {
        return TN_FAIL_MEMORY(error);
    }
    ssize_t got = 0;
    do {
        got = read(STDIN_FILENO, room, READ_BYTES);
    } while (got < 0 && (errno == EINTR || (errno == EAGAIN && is_readable(-1))));
    if (got < 0) {
        return TN_FAIL(error, TINE_IO_ERROR, "standard input: %s", strerror(errno));
    }
    tn_buffer_truncate(&lines->bytes, before + (size_t)got);
    lines->ended = got == 0;
    return TINE_OK;
}

static tine_status fill(tn_lines *lines, tine_error *error) {
    tn_buffer *bytes = &lines->bytes;
    if (lines->taken > 0) {
        memmove(bytes->data, bytes->data + lines->taken, bytes->length - lines->taken);
        tn_buffer_truncate(bytes, bytes->length - lines->taken);
    }
    lines->block_start += (int64_t)lines->taken;
    lines->taken = 0;
    bool has_line = false;
    for (size_t searched = 0; !lines->ended;) {
        const tn_str fresh = tn_str_after(tn_buffer_str(bytes), searched);
        has_line = has_line || memchr(fresh.data, '\n', fresh.length);
        searched = bytes->length;
        if (has_line && (bytes->length >= BLOCK_BYTES || !is_readable(0))) {
            break;
        }
        if (bytes->length > LONGEST_LINE) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT, "line %lld is over the limit of %d MiB",
                           (long long)lines->count + 1, LONGEST_LINE >> 20);
        }
        TN_TRY(read_more(lines, error));
    }
    return TINE_OK;
}

/* Passes over a byte order mark, and refuses a file that would be misread. */
static tine_status read_start(tn_lines *lines, tine_error *error) {
    const tn_str text = tn_buffer_str(&lines->bytes);
    if (memchr(text.data, '\0', TN_MIN(text.length, 2)) || /* UTF-16 with no mark */
        tn_str_starts_with(text, tn_str_of("\xff\xfe")) ||
        tn_str_starts_with(text, tn_str_of("\xfe\xff"))) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "standard input is UTF-16; save it as UTF-8");
    }
    if (text.length > 1 && !memchr(text.data, '\n', text.length) &&
        memchr(text.data, '\r', text.length - 1)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the lines of standard input end in CR alone; save it with LF or CRLF");
    }
    lines->taken = text.length - tn_utf8_skip_mark(text).length;
    return TINE_OK;
}

tine_status tn_lines_read(tine_input *out, size_t *count, size_t most, tn_lines *lines,
                          tine_error *error) {
    *count = 0;
    TN_TRY(fill(lines, error));
    if (lines->block_start == 0) {
        TN_TRY(read_start(lines, error));
    }
    while (*count < most && lines->taken < lines->bytes.length) {
        const tn_str rest = tn_str_after(tn_buffer_str(&lines->bytes), lines->taken);
        const char *end = memchr(rest.data, '\n', rest.length);
        if (!end && !lines->ended) {
            break;
        }
        size_t length = end ? (size_t)(end - rest.data) : rest.length;
        lines->taken += length + (end != NULL);
        length -= length > 0 && rest.data[length - 1] == '\r';
        out[(*count)++] = (tine_input){.text = rest.data, .text_length = length};
    }
    lines->count += (int64_t)*count;
    return TINE_OK;
}

double tn_lines_fraction(const tn_lines *lines, const tine_input *line) {
    const int64_t done = lines->block_start + (line->text + line->text_length - lines->bytes.data);
    return lines->total_bytes > 0 ? fmin((double)done / (double)lines->total_bytes, 1) : NAN;
}
