/* Makes the steps that trials and timings run. */
#include "tune/cast.h"

#include "backend/problem.h"

bool tn_decodes(const tn_program *program) {
    const tn_program *whole = program->whole ? program->whole : program;
    return whole->ops[whole->op_count - 1].kind == TN_OP_SAMPLE;
}

/* Equal sequences that start in the step. But a lone one that fills the step may be a later chunk,
 * if there are pages to hold the earlier ones. */
static tn_cast cast_of_whole_sequences(const tn_engine *engine, const tn_shape *shape) {
    const int32_t rows = TN_MAX(shape->tokens / shape->sequences, shape->decode ? 1 : 2);
    const int32_t *widths = engine->program->store_widths;
    const bool chunk =
        widths[TN_STORE_PAGES] + widths[TN_STORE_WINDOW_PAGES] > 0 && rows == engine->limits.tokens;
    const int32_t depth = chunk ? TN_MAX(shape->context - shape->context / 4 - rows, 0) : 0;
    return tn_plain_cast(shape->tokens / rows, TN_MIN(rows, shape->context), depth);
}

/* A context bucket stands for the lengths in its upper half, so the middle of those is timed. */
tn_cast tn_cast_of(const tn_engine *engine, const tn_shape *shape) {
    if (!tn_decodes(engine->program)) {
        return cast_of_whole_sequences(engine, shape);
    }
    tn_cast out = {.sequences = shape->sequences, .length = shape->context - shape->context / 4};
    if (!shape->decode) {
        out.sequences -= shape->tokens == shape->sequences ? shape->sequences / 4 : 0;
        out.prompts = TN_MIN(TN_DIVIDE_UP(out.sequences, 2), shape->tokens - out.sequences);
        const int32_t rows = (shape->tokens - out.sequences) / out.prompts + 1;
        out.rows = TN_MIN(rows, shape->context);
        out.prompts = rows > out.rows ? out.sequences : out.prompts;
    }
    return out;
}

static tn_step_sequence sequence_of(tn_cast roles, int32_t index) {
    const int32_t rows = index < roles.prompts ? roles.rows : 1;
    return (tn_step_sequence){.row_count = rows,
                              .position = TN_MAX(roles.length - rows, 0),
                              .slot = index,
                              .state_from = index,
                              .state_to = index};
}

bool tn_cast_step(tn_step *out, tn_arena *arena, const tn_engine *engine, tn_cast roles) {
    const int32_t longest = TN_MAX(roles.length, roles.rows);
    const size_t pages_each = TN_DIVIDE_UP(longest, engine->backend->page_tokens);
    const int32_t count = roles.prompts * roles.rows + roles.sequences - roles.prompts;
    tn_step_sequence *sequences = tn_arena_alloc(arena, roles.sequences, sizeof *sequences);
    const int32_t *pages = tn_arena_alloc(arena, 2 * pages_each * roles.sequences, sizeof *pages);
    int32_t *tokens = tn_arena_alloc(arena, count, sizeof *tokens);
    if (!sequences || !pages || !tokens) {
        return false;
    }
    for (int32_t i = 0, first_row = 0; i < roles.sequences; first_row += sequences[i++].row_count) {
        sequences[i] = sequence_of(roles, i);
        sequences[i].first_row = first_row;
        sequences[i].pages = pages + 2 * pages_each * i;
        sequences[i].window_pages = sequences[i].pages + pages_each;
    }
    for (int32_t row = 0; row < count && engine->program->vocabulary > 0; row++) {
        tokens[row] = (int32_t)(tn_random(0, row) % (uint64_t)engine->program->vocabulary);
    }
    *out = (tn_step){count, roles.sequences, .tokens = tokens, .sequences = sequences};
    return true;
}

bool tn_add_outputs(tn_step *step, tn_arena *arena, int32_t count, int32_t stride) {
    tn_step_output *outputs = tn_arena_alloc(arena, count, sizeof *outputs);
    const tn_step_sequence *owner = step->sequences;
    for (int32_t i = 0; outputs && i < count; i++) {
        const int32_t row = (i + 1) * stride - 1;
        while (row >= owner->first_row + owner->row_count) {
            owner++;
        }
        outputs[i] = (tn_step_output){row, -1, .position = owner->position + row - owner->first_row,
                                      .span = stride};
    }
    step->outputs = outputs;
    step->output_count = count;
    return outputs != NULL;
}

/* The entries of a sequence's page table that must be valid, and those of them that it writes. */
typedef struct page_span {
    int32_t first;
    int32_t first_written;
    int32_t end;
} page_span;

static page_span span_of(const tn_step_sequence *sequence, const tn_engine *engine,
                         tn_store store) {
    const int32_t page_tokens = engine->backend->page_tokens;
    const int32_t window_start = TN_MAX(sequence->position - engine->program->window + 1, 0);
    return (page_span){
        .first = store == TN_STORE_WINDOW_PAGES ? window_start / page_tokens : 0,
        .first_written = sequence->position / page_tokens,
        .end = TN_DIVIDE_UP(sequence->position + sequence->row_count, page_tokens),
    };
}

int32_t tn_items_wanted(const tn_engine *engine, tn_cast roles, tn_store store) {
    int32_t wanted = 0;
    for (int32_t i = 0; i < roles.sequences && engine->program->store_widths[store] > 0; i++) {
        const tn_step_sequence sequence = sequence_of(roles, i);
        const page_span span = span_of(&sequence, engine, store);
        wanted += store == TN_STORE_STATES ? 1 : span.end - span.first;
    }
    return wanted;
}

/* The pages that the step writes to are its own. Those that it only reads are shared, round and
 * round, once there are no more. */
static int32_t deal_pages(tn_step *step, const tn_engine *engine, tn_store store, bool fragmented,
                          int32_t available) {
    int32_t written = 0;
    int32_t wanted = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const page_span span = span_of(&step->sequences[i], engine, store);
        wanted += span.end - span.first;
        written += span.end - span.first_written;
    }
    if (wanted > available && 2 * written > available) {
        return 0;
    }
    const int32_t used = TN_MIN(wanted, available);
    const int32_t shared = wanted > available ? available - written : 0;
    int32_t next_own = shared;
    int32_t next_shared = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const page_span span = span_of(&step->sequences[i], engine, store);
        int32_t *pages = (int32_t *)tn_pages_in(&step->sequences[i], store);
        for (int32_t page = span.first; page < span.end; page++) {
            const bool is_shared = shared > 0 && page < span.first_written;
            const int32_t number = is_shared ? next_shared++ % shared : next_own++;
            /* Swapped in pairs, no two pages of a sequence are consecutive. */
            pages[page] = fragmented && (number ^ 1) < used ? number ^ 1 : number;
        }
    }
    return used;
}

int32_t tn_deal_items(tn_step *step, const tn_engine *engine, const tn_shape *shape, tn_store store,
                      int32_t available) {
    if (store == TN_STORE_STATES) { /* each sequence has had its own from the start */
        return step->sequence_count <= available ? step->sequence_count : 0;
    }
    return deal_pages(step, engine, store, tn_is_fragmented(shape, store), available);
}

static bool give_rows(tn_step *step, tn_arena *arena, int32_t width) {
    const float **given = tn_arena_alloc(arena, step->token_count, sizeof *given);
    float *numbers = tn_arena_alloc(arena, width + step->token_count, sizeof *numbers);
    if (!given || !numbers) {
        return false;
    }
    for (int32_t i = 0; i < width + step->token_count; i++) {
        numbers[i] = tn_seeded_value((tn_seeded){0, 0, 1}, i);
    }
    for (int32_t row = 0; row < step->token_count; row++) {
        given[row] = numbers + row;
    }
    step->given = given;
    return true;
}

bool tn_plain_step(tn_step *out, tn_arena *arena, const tn_engine *engine, tn_cast roles) {
    const tn_shape shape = {.sequences = roles.sequences, .decode = roles.rows == 1};
    const tn_program *program = engine->program;
    if (!tn_cast_step(out, arena, engine, roles) ||
        (program->vocabulary == 0 && !give_rows(out, arena, program->given_width))) {
        return false;
    }
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        if (program->store_widths[store] > 0) {
            tn_deal_items(out, engine, &shape, store, INT32_MAX);
        }
    }
    return tn_add_outputs(out, arena, TN_MIN(roles.sequences, engine->limits.outputs), roles.rows);
}
