/* Fills steps from the queue of batches, fairly, and gives each batch its results. */
#include "runtime/packer.h"

#include "runtime/store_plan.h"

static bool uses(const tn_packer *packer, tn_store store) {
    return packer->engine->program->store_widths[store] > 0;
}

bool tn_packer_init(tn_packer *packer, tn_engine *engine, const tn_task *task,
                    const tine_model_info *info) {
    const tn_limits *limits = &engine->limits;
    *packer = (tn_packer){engine, task, info->prefill_chunk, .most_sequences = info->max_sequences};
    TAILQ_INIT(&packer->queue);
    int32_t pages = 0;
    for (tn_store store = 0; store < TN_STORE_STATES; store++) {
        if (uses(packer, store)) {
            pages = pages ? TN_MIN(pages, limits->items[store]) : limits->items[store];
        }
    }
    if (uses(packer, TN_STORE_STATES)) {
        packer->most_sequences = TN_MIN(info->max_sequences, limits->items[TN_STORE_STATES] - 1);
    }
    const int32_t longest_whole = tn_inputs_are_whole(task) ? info->context : packer->chunk;
    packer->step_pages = pages - tn_chunked_pages(info->context, longest_whole, info->page_tokens);

    tn_arena *arena = &packer->arena;
    const size_t sequences = packer->most_sequences;
    packer->page_numbers = tn_arena_alloc(arena, pages, sizeof *packer->page_numbers);
    packer->owners = tn_arena_alloc(arena, sequences, sizeof(tn_batch *));
    packer->tokens = tn_arena_alloc(arena, limits->tokens, sizeof *packer->tokens);
    packer->lookups = tn_arena_alloc(arena, limits->tokens, sizeof *packer->lookups);
    packer->sequences = tn_arena_alloc(arena, sequences, sizeof *packer->sequences);
    packer->outputs = tn_arena_alloc(arena, sequences, sizeof *packer->outputs);
    packer->results = tn_arena_alloc(arena, sequences * task->result_width, sizeof(float));
    for (int32_t i = 0; packer->page_numbers && i < pages; i++) {
        packer->page_numbers[i] = i;
    }
    return packer->page_numbers && packer->owners && packer->tokens && packer->lookups &&
           packer->sequences && packer->outputs && packer->results;
}

void tn_packer_add(tn_packer *packer, tn_batch *batch) {
    TAILQ_INSERT_TAIL(&packer->queue, batch, link);
    batch->queued = true;
}

void tn_packer_remove(tn_packer *packer, tn_batch *batch) {
    if (!batch->queued) {
        return;
    }
    TAILQ_REMOVE(&packer->queue, batch, link);
    batch->queued = false;
    packer->chunked = packer->chunked == batch ? NULL : packer->chunked;
    for (int32_t i = 0; i < packer->step.sequence_count; i++) {
        packer->owners[i] = packer->owners[i] == batch ? NULL : packer->owners[i];
    }
}

void tn_packer_fail(tn_packer *packer, tn_batch *batch, const tine_error *cause) {
    batch->failure = *cause;
    tn_packer_remove(packer, batch);
}

bool tn_packer_has_work(const tn_packer *packer) {
    const tn_batch *batch = TAILQ_FIRST(&packer->queue);
    while (batch && batch->packed == batch->ready) {
        batch = TAILQ_NEXT(batch, link);
    }
    return batch || packer->step.token_count > 0;
}

/* A decoder need not read past its output. */
static int32_t rows_of(const tn_packer *packer, const tn_passage *passage) {
    return packer->task->two_way ? (int32_t)passage->tokens.count : passage->position + 1;
}

/* Adds the next rows of the batch's next input. */
static void add_sequence(tn_packer *packer, tn_batch *batch, int32_t rows, int32_t first_page,
                         int32_t state) {
    const tn_passage *passage = &batch->passages[batch->packed];
    const int32_t length = rows_of(packer, passage);
    const int32_t rotary_switch = packer->engine->program->rotary_switch;
    tn_step *step = &packer->step;
    const int32_t first_row = step->token_count;
    const int32_t position = batch->packed_rows;
    packer->owners[step->sequence_count] = batch;
    packer->sequences[step->sequence_count] = (tn_step_sequence){
        .first_row = first_row,
        .row_count = rows,
        .position = position,
        .slot = step->sequence_count,
        .rotary_table = rotary_switch > 0 && passage->tokens.count > (size_t)rotary_switch,
        .pages = packer->page_numbers + first_page,
        .window_pages = packer->page_numbers + first_page,
        .state_from = state,
        .state_to = state,
    };
    step->sequence_count++;
    step->token_count += rows;
    memcpy(packer->tokens + first_row, passage->tokens.ids + position, rows * sizeof(int32_t));
    if (step->lookups) {
        tn_passage_fill_lookups(packer->lookups + first_row, packer->task, passage);
    }
    const int32_t end_page =
        first_page + TN_DIVIDE_UP(position + rows, packer->engine->backend->page_tokens);
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const int32_t reach = store == TN_STORE_STATES ? state + 1 : end_page;
        packer->items[store] = uses(packer, store) ? TN_MAX(packer->items[store], reach) : 0;
    }
    batch->packed_rows += rows;
    if (batch->packed_rows == length) {
        packer->outputs[step->output_count++] =
            (tn_step_output){first_row + passage->position - position, .slot = -1,
                             .position = passage->position, .span = passage->span};
        batch->packed++;
        batch->packed_rows = 0;
    }
}

static bool has_pages(const tn_packer *packer) {
    return uses(packer, TN_STORE_PAGES) || uses(packer, TN_STORE_WINDOW_PAGES);
}

static bool add_whole(tn_packer *packer, tn_batch *batch, int32_t length) {
    const tn_step *step = &packer->step;
    const int32_t pages = TN_DIVIDE_UP(length, packer->engine->backend->page_tokens);
    if ((step->token_count > 0 && step->token_count + length > packer->chunk) ||
        (has_pages(packer) && packer->pages_taken + pages > packer->step_pages)) {
        return false;
    }
    add_sequence(packer, batch, length, packer->pages_taken, 1 + step->sequence_count);
    packer->pages_taken += has_pages(packer) ? pages : 0;
    return true;
}

static bool add_chunk(tn_packer *packer, tn_batch *batch, int32_t length) {
    if (packer->has_chunk || (packer->chunked && packer->chunked != batch)) {
        return false;
    }
    const int32_t rows =
        TN_MIN(length - batch->packed_rows, packer->chunk - packer->step.token_count);
    add_sequence(packer, batch, rows, has_pages(packer) ? packer->step_pages : 0, 0);
    packer->has_chunk = true;
    packer->chunked = batch->packed_rows > 0 ? batch : NULL;
    return true;
}

static bool add_next(tn_packer *packer, tn_batch *batch) {
    if (batch->packed == batch->ready || packer->step.token_count >= packer->chunk ||
        packer->step.sequence_count == packer->most_sequences) {
        return false;
    }
    const int32_t length = rows_of(packer, &batch->passages[batch->packed]);
    return length <= packer->chunk || tn_inputs_are_whole(packer->task)
               ? add_whole(packer, batch, length)
               : add_chunk(packer, batch, length);
}

bool tn_packer_pack(tn_packer *packer) {
    packer->step = (tn_step){
        .tokens = packer->tokens,
        .sequences = packer->sequences,
        .outputs = packer->outputs,
        .lookups = tn_passage_has_lookups(packer->task) ? packer->lookups : NULL,
    };
    memset(packer->items, 0, sizeof packer->items);
    packer->pages_taken = 0;
    packer->has_chunk = false;
    for (bool added = true; added;) {
        added = false;
        for (tn_batch *batch = TAILQ_FIRST(&packer->queue); batch;
             batch = TAILQ_NEXT(batch, link)) {
            added = add_next(packer, batch) || added;
        }
    }
    return packer->step.token_count > 0;
}

static bool are_finite(const float *numbers, int32_t count) {
    int32_t finite = 0;
    for (int32_t i = 0; i < count; i++) {
        finite += isfinite(numbers[i]) != 0;
    }
    return finite == count;
}

static void deliver(tn_packer *packer, tn_batch *batch, const float *result) {
    tine_results *results = &batch->results;
    float *numbers = results->numbers + results->count * results->width;
    tn_passage_finish(numbers, packer->task, result, batch->dimensions);
    if (!are_finite(result, packer->task->result_width) || !are_finite(numbers, results->width)) {
        tine_error cause;
        tn_error_set(&cause, TINE_BAD_FILE,
                     "the model's result is not finite, so its weights may be damaged");
        results->failed_input = results->count;
        tn_packer_fail(packer, batch, &cause);
    } else if (++results->count == batch->count) {
        tn_packer_remove(packer, batch);
    }
}

/* A batch goes to the back only now, and so behind those that came during the step. */
void tn_packer_land(tn_packer *packer, const tine_error *failure) {
    const tn_step *step = &packer->step;
    int32_t output = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const tn_step_sequence *sequence = &step->sequences[i];
        const bool ends = output < step->output_count &&
                          step->outputs[output].row < sequence->first_row + sequence->row_count;
        tn_batch *batch = packer->owners[i];
        if (batch && failure) {
            tn_packer_fail(packer, batch, failure);
        } else if (batch) {
            TAILQ_REMOVE(&packer->queue, batch, link);
            TAILQ_INSERT_TAIL(&packer->queue, batch, link);
            if (ends) {
                deliver(packer, batch,
                        packer->results + (size_t)output * packer->task->result_width);
            }
        }
        output += ends;
    }
    packer->step = (tn_step){0};
}
