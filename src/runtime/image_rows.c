/* The spans of a transcript's images. */
#include "runtime/image_rows.h"

#include <stdlib.h>

#include "runtime/prompt_images.h"

/* In tokens. */
static tn_image_size grid_of(const tn_tower *tower, const tn_image *image) {
    const int32_t side = tower->patch * tower->block;
    return (tn_image_size){image->key.size.width / side, image->key.size.height / side};
}

tine_status tn_image_rows_init(tn_image_rows *out, const tn_tower *tower, tn_image_cache *cache,
                               const tn_prompt_image *images, size_t count, const char *scope,
                               const tn_image_rows *twin, tine_error *error) {
    *out = (tn_image_rows){tower, .spans = calloc(count, sizeof *out->spans)};
    if (!out->spans) {
        return TN_FAIL_MEMORY(error);
    }
    int32_t shift = 0;
    for (size_t i = 0; i < count; i++) {
        tn_image_span *span = &out->spans[i];
        tine_status status = TINE_OK;
        if (twin) {
            span->image = tn_image_share(twin->spans[i].image);
        } else {
            status =
                tn_image_open(&span->image, cache, images[i].file, images[i].fit, scope, error);
        }
        if (status != TINE_OK) {
            tn_error_prefix(error, "%s", images[i].name);
            return status;
        }
        out->count++;
        span->first = images[i].first_token;
        span->end = span->first + span->image->tokens;
        span->shift_before = shift;
        if (tower->has_axes) { /* text goes on from the image's longer side */
            const tn_image_size grid = grid_of(tower, span->image);
            shift += TN_MAX(grid.width, grid.height) - span->image->tokens;
        }
        span->shift_after = shift;
    }
    return TINE_OK;
}

void tn_image_rows_free(tn_image_rows *rows) {
    for (int32_t i = 0; i < rows->count; i++) {
        tn_image_release(rows->spans[i].image);
    }
    free(rows->spans);
}

const tn_image_span *tn_span_from(const tn_image_rows *rows, int32_t position) {
    int32_t low = 0;
    for (int32_t high = rows->count; low < high;) {
        const int32_t middle = low + (high - low) / 2;
        if (rows->spans[middle].end > position) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low < rows->count ? &rows->spans[low] : NULL;
}

static const tn_image_span *span_at(const tn_image_rows *rows, int32_t position) {
    const tn_image_span *span = tn_span_from(rows, position);
    return span && span->first <= position ? span : NULL;
}

int32_t tn_text_from(const tn_image_rows *rows, int32_t position) {
    for (const tn_image_span *span; (span = span_at(rows, position));) {
        position = span->end;
    }
    return position;
}

const tn_image_span *tn_span_cut_by(const tn_image_rows *rows, int32_t end) {
    const tn_image_span *span = tn_span_from(rows, end);
    return span && span->first < end && rows->tower->sees_ahead ? span : NULL;
}

int32_t tn_seen_until(const tn_image_rows *rows, int32_t first, int32_t end) {
    for (const tn_image_span *span = tn_span_from(rows, first); span && span->first < end;
         span = tn_span_from(rows, span->end)) {
        if (!span->image->features) {
            return TN_MAX(span->first, first);
        }
    }
    return end;
}

int32_t tn_rotary_shift_at(const tn_image_rows *rows, int32_t position) {
    const tn_image_span *span = tn_span_from(rows, position);
    return span ? span->shift_before : rows->count ? rows->spans[rows->count - 1].shift_after : 0;
}

void tn_feed_rows(tn_row_arrays out, const tn_image_rows *rows, const tn_step_sequence *sequence) {
    for (int32_t row = 0; row < sequence->row_count; row++) {
        const int32_t position = sequence->position + row;
        const int32_t plain = position + tn_rotary_shift_at(rows, position);
        const tn_image_span *span = span_at(rows, position);
        out.given[row] = NULL;
        out.places[row] = (tn_row_place){{plain, plain, plain}, 0};
        if (!span) {
            continue;
        }
        const tn_tower *tower = rows->tower;
        const int32_t index = position - span->first;
        out.tokens[row] = tower->row_token;
        out.given[row] = span->image->features + (size_t)index * span->image->cache->width;
        if (tower->has_axes) {
            const int32_t start = plain - index;
            const int32_t across = grid_of(tower, span->image).width;
            out.places[row] =
                (tn_row_place){{start, start + index / across, start + index % across}, 0};
        }
        out.places[row].ahead = tower->sees_ahead ? span->end - 1 - position : 0;
    }
}

tn_str tn_page_content(tn_page_key *room, const tn_image_rows *rows, const int32_t *tokens,
                       int32_t first, int32_t count) {
    const tn_str plain = {(const char *)(tokens + first), count * sizeof *tokens};
    size_t length = plain.length;
    for (const tn_image_span *span = tn_span_from(rows, first); span && span->first < first + count;
         span = tn_span_from(rows, span->end)) {
        if (span->first >= first) {
            memcpy(room->bytes + length, &span->first, sizeof span->first);
            length += sizeof span->first;
            memcpy(room->bytes + length, &span->image->key, sizeof span->image->key);
            length += sizeof span->image->key;
        }
    }
    return length > plain.length ? (tn_str){memcpy(room->bytes, plain.data, plain.length), length}
                                 : plain;
}
