/* The back end of a split engine: it runs the parts' segments in turn, and carries values across.
 * Both sides number their pages and states alike, so each gets the step as it is. */
#include "backend/split.h"

#include <stdlib.h>
#include <string.h>

typedef struct split {
    tn_backend backend;
    tn_engine parts[TN_SIDE_COUNT];
    tn_cut cut;
    tn_arena arena;
    /* The host may look tokens up, and cannot see what the card's slots sampled last. */
    int32_t *last_tokens; /* by slot */
    int32_t *tokens;      /* of the step */
    const tn_sample *samples;
} split;

static void close_device(void *device) {
    split *self = device;
    for (tn_side side = 0; side < TN_SIDE_COUNT; side++) {
        tn_engine_close(&self->parts[side]);
    }
    tn_arena_free(&self->cut.arena);
    tn_arena_free(&self->arena);
    free(self);
}

static const tn_engine *card_of(const void *device) {
    return &((const split *)device)->parts[TN_SIDE_CARD];
}

static void describe(tn_device_info *out, void *device) {
    card_of(device)->backend->describe(out, card_of(device)->device);
}

static tine_status prepare(void *device, const tn_program *program, const tn_limits *limits,
                           size_t scratch_bytes, tine_error *error) {
    (void)program;
    (void)scratch_bytes;
    split *self = device;
    self->last_tokens = tn_arena_alloc(&self->arena, limits->sequences, sizeof(int32_t));
    self->tokens = tn_arena_alloc(&self->arena, limits->tokens, sizeof(int32_t));
    return self->last_tokens && self->tokens ? TINE_OK : TN_FAIL_MEMORY(error);
}

static tine_status commit(void *device, tn_store store, int32_t count, tine_error *error) {
    split *self = device;
    for (tn_side side = 0; side < TN_SIDE_COUNT; side++) {
        TN_TRY(tn_engine_commit(&self->parts[side], store, count, error));
    }
    return TINE_OK;
}

static tine_status copy_page(void *device, tn_store store, int32_t to, int32_t from,
                             tine_error *error) {
    const split *self = device;
    for (const tn_engine *part = self->parts; part < self->parts + TN_SIDE_COUNT; part++) {
        TN_TRY(part->backend->copy_page(part->device, store, to, from, error));
    }
    return TINE_OK;
}

static tine_status start_slot(void *device, int32_t slot, const tn_slot_setup *setup,
                              tine_error *error) {
    return card_of(device)->backend->start_slot(card_of(device)->device, slot, setup, error);
}

static void carry_row(void *to, tn_format to_format, const void *from, tn_format from_format,
                      int32_t width) {
    if (to_format == from_format) {
        memcpy(to, from, tn_format_bytes(to_format, width));
    } else if (to_format == TN_BF16) {
        for (int32_t i = 0; i < width; i++) {
            ((uint16_t *)to)[i] = tn_bf16_from_float(((const float *)from)[i]);
        }
    } else {
        for (int32_t i = 0; i < width; i++) {
            ((float *)to)[i] = tn_float_from_bf16(((const uint16_t *)from)[i]);
        }
    }
}

static void carry(const tn_engine *taker, const tn_engine *giver, int32_t index,
                  const tn_step *step) {
    const tn_value *value = &giver->program->values[index];
    const tn_port to = taker->backend->port(taker->device, index);
    const tn_port from = giver->backend->port(giver->device, index);
    const size_t to_pitch = tn_format_bytes(to.format, to.pitch);
    const size_t from_pitch = tn_format_bytes(from.format, from.pitch);
    const size_t filled = tn_format_bytes(to.format, value->width);
    const size_t rows = value->per_output ? step->output_count : step->token_count;
    for (size_t row = 0; row < rows; row++) {
        char *out = (char *)to.data + row * to_pitch;
        carry_row(out, to.format, (const char *)from.data + row * from_pitch, from.format,
                  value->width);
        memset(out + filled, 0, to_pitch - filled);
    }
}

static tine_status run_segments(split *self, const tn_step *step, tine_error *error) {
    const tn_plan *plans[TN_SIDE_COUNT];
    int32_t turns = 0;
    for (tn_side side = 0; side < TN_SIDE_COUNT; side++) {
        plans[side] = tn_engine_plan(&self->parts[side], step);
        turns += self->parts[side].program->segment_count;
    }
    for (int32_t turn = 0; turn < turns; turn++) {
        const int32_t side = ((int32_t)self->cut.first + turn) % TN_SIDE_COUNT;
        const int32_t index = turn / TN_SIDE_COUNT;
        const tn_engine *part = &self->parts[side];
        TN_TRY(part->backend->run_segment(part->device, plans[side], step, index, error));
        const tn_value_list gives = part->program->segments[index].gives;
        for (int32_t i = 0; i < gives.count; i++) {
            carry(&self->parts[!side], part, gives.values[i], step);
        }
    }
    return TINE_OK;
}

/* The host is busy for most of a step, so there is nothing to gain by returning before its end. */
static tine_status submit(void *device, const tn_plan *plan, const tn_step *step,
                          tine_error *error) {
    (void)plan;
    split *self = device;
    tn_step known = *step;
    known.tokens = memcpy(self->tokens, step->tokens, step->token_count * sizeof *step->tokens);
    for (int32_t i = 0; i < step->sequence_count; i++) {
        int32_t *token = &self->tokens[step->sequences[i].first_row];
        *token = *token == TN_TOKEN_SAMPLED ? self->last_tokens[step->sequences[i].slot] : *token;
    }
    TN_TRY(run_segments(self, &known, error));
    TN_TRY(card_of(self)->backend->collect(&self->samples, card_of(self)->device, error));
    for (int32_t i = 0; i < step->output_count; i++) {
        if (step->outputs[i].slot >= 0 && !step->outputs[i].scores) {
            self->last_tokens[step->outputs[i].slot] = TN_MAX(self->samples[i].token, 0);
        }
    }
    return TINE_OK;
}

static tine_status collect(const tn_sample **out, void *device, tine_error *error) {
    (void)error;
    *out = ((const split *)device)->samples;
    return TINE_OK;
}

static tine_status read_value(float *out, void *device, int32_t value, int32_t first_row,
                              int32_t rows, tine_error *error) {
    const tn_engine *card = card_of(device);
    return card->backend->read_value(out, card->device, value, first_row, rows, error);
}

tine_status tn_split_open(tn_engine *engine, const tn_backend *host,
                          const tn_device_options *options, tine_error *error) {
    const tn_backend *card = engine->backend;
    if (card->page_tokens != host->page_tokens) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%s and %s have pages of different sizes",
                       card->name, host->name);
    }
    split *self = calloc(1, sizeof *self);
    if (!self) {
        return TN_FAIL_MEMORY(error);
    }
    self->backend = (tn_backend){
        .name = card->name,
        .page_tokens = card->page_tokens,
        .close = close_device,
        .describe = describe,
        .prepare = prepare,
        .commit = commit,
        .copy_page = copy_page,
        .start_slot = start_slot,
        .submit = submit,
        .collect = collect,
        .read_value = read_value,
    };
    self->parts[TN_SIDE_CARD] = *engine;
    *engine = (tn_engine){&self->backend, self, .parts = self->parts};
    return tn_engine_open(&self->parts[TN_SIDE_HOST], host, options, error);
}

tine_status tn_split_cut(tn_engine *engine, const tn_program *whole, const tn_side *sides,
                         tine_error *error) {
    split *self = engine->device;
    tn_arena_free(&self->cut.arena);
    if (!tn_cut_program(&self->cut, whole, sides)) {
        return TN_FAIL_MEMORY(error);
    }
    for (tn_side side = 0; side < TN_SIDE_COUNT; side++) {
        self->parts[side].program = &self->cut.parts[side];
    }
    return TINE_OK;
}
