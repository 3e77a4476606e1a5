/* Writes a float's nine digits by integer arithmetic. */
#include "base/floats.h"

#include <math.h>
#include <stdio.h>

#include "base/memory.h"

enum {
    DIGITS = 9,
    MOST_ZEROS = 7, /* before the first digit, the one before the point included */
    ROOM = 24       /* for one number, its comma, and what is written past it */
};

static const double scales[MOST_ZEROS + 1] = {1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};

static void write_three(char *out, uint32_t value) {
    out[0] = (char)('0' + value / 100);
    out[1] = (char)('0' + value / 10 % 10);
    out[2] = (char)('0' + value % 10);
}

/* Returns the end. Vectors' numbers are nearly all of the sizes that take the quick way. */
static char *write_float(char *out, float number) {
    const double size = fabsf(number);
    if (!(size >= 2e-7 && size < 10)) {
        const bool is_whole = size < 1e9 && size == floor(size);
        return out + snprintf(out, ROOM, is_whole ? "%.1f" : "%.9g", number);
    }
    size_t zeros = 0;
    for (size_t i = 0; i < MOST_ZEROS; i++) {
        zeros += size * scales[i] < scales[0];
    }
    /* No float is so little below a power of ten that this rounds up to a tenth digit. */
    const uint32_t digits = (uint32_t)lrint(size * scales[zeros]);
    *out = '-';
    out += number < 0;
    memset(out, '0', MOST_ZEROS + 1);
    char *first = out + zeros + 1;
    write_three(first, digits / 1000000);
    write_three(first + 3, digits / 1000 % 1000);
    write_three(first + 6, digits % 1000);
    out[0] = out[1];
    out[1] = '.';
    char *end = first + DIGITS;
    while (end[-1] == '0' && end[-2] != '.') {
        end--;
    }
    return end;
}

void tn_append_floats(tn_buffer *out, const float *numbers, size_t count) {
    char *next = tn_buffer_extend(out, count * ROOM);
    if (!next) {
        return;
    }
    for (size_t i = 0; i < count; i++) {
        if (i > 0) {
            *next++ = ',';
        }
        next = write_float(next, numbers[i]);
    }
    tn_buffer_truncate(out, (size_t)(next - out->data));
}
