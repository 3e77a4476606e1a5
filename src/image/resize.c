/* Resizes across and down in turn, in fixed point, rounding to bytes after each pass.
 *
 * Both passes blend whole lines of bytes, which vectorises. To go across, a strip of rows is first
 * copied so that each of its columns is a line; that copy also turns the image upright. */
#include "image/resize.h"

#include <math.h>
#include <stdlib.h>

enum {
    WEIGHT_BITS = 22,
    STRIP_ROWS = 32,
    LINE_BYTES = 3 * STRIP_ROWS
};

/* The run of source lines that one new line is a blend of. */
typedef struct blend {
    int32_t first;
    int32_t count;
    const int32_t *weights;
} blend;

static double filter_at(tn_filter filter, double distance) {
    const double x = fabs(distance);
    if (filter == TN_FILTER_BILINEAR) {
        return fmax(1 - x, 0);
    }
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* One for each of `to` lines; NULL if memory is short. */
static const blend *plan_blends(tn_arena *arena, int32_t from, int32_t to, tn_filter filter) {
    const double scale = (double)from / to;
    const double stretch = fmax(scale, 1);
    const double reach = (filter == TN_FILTER_BILINEAR ? 1 : 2) * stretch;
    const size_t most = (size_t)ceil(reach) * 2 + 1;
    blend *blends = tn_arena_alloc(arena, to, sizeof *blends);
    int32_t *weights = tn_arena_alloc(arena, to * most, sizeof *weights);
    double *exact = tn_arena_alloc(arena, most, sizeof *exact);
    if (!blends || !weights || !exact) {
        return NULL;
    }
    for (int32_t line = 0; line < to; line++, weights += most) {
        const double centre = (line + 0.5) * scale;
        const int32_t first = TN_MAX((int32_t)(centre - reach + 0.5), 0);
        const int32_t count = TN_MIN((int32_t)(centre + reach + 0.5), from) - first;
        double total = 0;
        for (int32_t i = 0; i < count; i++) {
            exact[i] = filter_at(filter, (first + i - centre + 0.5) * (1 / stretch));
            total += exact[i];
        }
        for (int32_t i = 0; i < count; i++) {
            weights[i] = (int32_t)lround(exact[i] / total * (1 << WEIGHT_BITS));
        }
        blends[line] = (blend){first, count, weights};
    }
    return blends;
}

#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE void blend_piece(uint8_t *restrict out, const uint8_t *restrict in, size_t stride,
                               size_t bytes, const blend *line) {
    int32_t sums[LINE_BYTES];
    for (size_t i = 0; i < bytes; i++) {
        sums[i] = 1 << (WEIGHT_BITS - 1);
    }
    for (int32_t tap = 0; tap < line->count; tap++, in += stride) {
        for (size_t i = 0; i < bytes; i++) {
            sums[i] += in[i] * line->weights[tap];
        }
    }
    for (size_t i = 0; i < bytes; i++) {
        const int32_t value = TN_MAX(sums[i], 0) >> WEIGHT_BITS;
        out[i] = (uint8_t)TN_MIN(value, 255);
    }
}

/* `in` and `out` are lines of `bytes` each. */
ALWAYS_INLINE void blend_each(uint8_t *out, const uint8_t *in, size_t bytes, const blend *blends,
                              int32_t count) {
    for (const blend *line = blends; line < blends + count; line++, out += bytes) {
        const uint8_t *first = in + line->first * bytes;
        size_t at = 0;
        for (; at + LINE_BYTES <= bytes; at += LINE_BYTES) {
            blend_piece(out + at, first + at, bytes, LINE_BYTES, line);
        }
        if (at < bytes) {
            blend_piece(out + at, first + at, bytes, bytes - at, line);
        }
    }
}

#ifdef __x86_64__
/* The baseline instruction set has no vector product of 32-bit integers. */
__attribute__((target("avx2"))) static void
blend_with_avx2(uint8_t *out, const uint8_t *in, size_t bytes, const blend *blends, int32_t count) {
    blend_each(out, in, bytes, blends, count);
}
#endif

static void blend_lines(uint8_t *out, const uint8_t *in, size_t bytes, const blend *blends,
                        int32_t count) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        blend_with_avx2(out, in, bytes, blends, count);
        return;
    }
#endif
    blend_each(out, in, bytes, blends, count);
}

/* Pixels in any order: the bytes from one to the next on its right, and to the next below. */
typedef struct view {
    uint8_t *corner;
    ptrdiff_t across;
    ptrdiff_t down;
} view;

static view upright_view(const tn_stored_image *image) {
    const tn_image_size size = image->pixels.size;
    const int32_t turn = image->orientation;
    const bool from_right = turn == 2 || turn == 3 || turn == 7 || turn == 8;
    const bool from_bottom = turn == 3 || turn == 4 || turn == 6 || turn == 7;
    const ptrdiff_t row = (ptrdiff_t)size.width * 3;
    uint8_t *corner = image->pixels.bytes + (from_right ? row - 3 : 0) +
                      (from_bottom ? row * (size.height - 1) : 0);
    const ptrdiff_t along = from_right ? -3 : 3;
    const ptrdiff_t between = from_bottom ? -row : row;
    return turn > 4 ? (view){corner, between, along} : (view){corner, along, between};
}

/* In squares, so that both sides stay in the cache whichever way they run. */
static void copy_strip(view to, view from, int32_t width, int32_t rows) {
    for (int32_t left = 0; left < width; left += STRIP_ROWS) {
        const int32_t right = TN_MIN(left + STRIP_ROWS, width);
        for (int32_t y = 0; y < rows; y++) {
            for (int32_t x = left; x < right; x++) {
                memcpy(to.corner + y * to.down + x * to.across,
                       from.corner + y * from.down + x * from.across, 3);
            }
        }
    }
}

/* A pass gives upright pixels with one side changed, or NULL if memory is short. */
typedef uint8_t *(*pass)(const tn_stored_image *image, tn_image_size size, tn_filter filter,
                         tn_arena *arena);

static uint8_t *resize_across(const tn_stored_image *image, tn_image_size size, tn_filter filter,
                              tn_arena *arena) {
    const int32_t width = tn_upright_size(image->pixels.size, image->orientation).width;
    const view source = upright_view(image);
    const blend *blends = plan_blends(arena, width, size.width, filter);
    const view columns = {tn_arena_alloc(arena, width, LINE_BYTES), LINE_BYTES, 3};
    const view blended = {tn_arena_alloc(arena, size.width, LINE_BYTES), LINE_BYTES, 3};
    const ptrdiff_t row = (ptrdiff_t)size.width * 3;
    uint8_t *out = blends && columns.corner && blended.corner ? malloc(row * size.height) : NULL;
    for (int32_t top = 0; out && top < size.height; top += STRIP_ROWS) {
        const int32_t rows = TN_MIN(STRIP_ROWS, size.height - top);
        view strip = {source.corner + top * source.down, source.across, source.down};
        if (size.width != width) {
            copy_strip(columns, strip, width, rows);
            blend_lines(blended.corner, columns.corner, LINE_BYTES, blends, size.width);
            strip = blended;
        }
        copy_strip((view){out + top * row, 3, row}, strip, size.width, rows);
    }
    return out;
}

/* The image is upright already. */
static uint8_t *resize_down(const tn_stored_image *image, tn_image_size size, tn_filter filter,
                            tn_arena *arena) {
    const size_t row = (size_t)size.width * 3;
    const blend *blends = plan_blends(arena, image->pixels.size.height, size.height, filter);
    uint8_t *out = blends ? malloc(row * size.height) : NULL;
    if (out) {
        blend_lines(out, image->pixels.bytes, row, blends, size.height);
    }
    return out;
}

static void run_pass(pass resize, tn_stored_image *image, tn_image_size size, tn_filter filter) {
    if (image->pixels.bytes) {
        tn_arena arena = {0};
        uint8_t *bytes = resize(image, size, filter, &arena);
        tn_arena_free(&arena);
        free(image->pixels.bytes);
        *image = (tn_stored_image){{size, bytes}, .orientation = 1};
    }
}

tine_status tn_image_resize(tn_pixels *out, tn_stored_image image, tn_image_size size,
                            tn_filter filter, tine_error *error) {
    const tn_image_size start = tn_upright_size(image.pixels.size, image.orientation);
    /* The order of the passes shows in the rounding. This is Pillow's rule, from its version 13. */
    const bool down_first = start.height - size.height > TN_MAX(2 * (start.width - size.width), 0);
    const int32_t first_width = down_first ? start.width : size.width;
    if (first_width != start.width || image.orientation != 1) {
        run_pass(resize_across, &image, (tn_image_size){first_width, start.height}, filter);
    }
    if (size.height != start.height) {
        run_pass(resize_down, &image, (tn_image_size){first_width, size.height}, filter);
    }
    if (size.width != first_width) {
        run_pass(resize_across, &image, size, filter);
    }
    *out = image.pixels;
    return out->bytes ? TINE_OK : TN_FAIL_MEMORY(error);
}
