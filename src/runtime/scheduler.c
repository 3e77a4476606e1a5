/* Admits sequences, packs their rows into steps, and keeps a GPU one step ahead of the host. */
#include "runtime/scheduler.h"

static bool allocate(tn_scheduler *scheduler, const tn_limits *limits, int32_t slots) {
    tn_arena *arena = &scheduler->arena;
    for (size_t i = 0; i < TN_COUNT(scheduler->flights); i++) {
        scheduler->flights[i].passengers =
            tn_arena_alloc(arena, limits->sequences, sizeof(tn_passenger));
    }
    scheduler->step_tokens = tn_arena_alloc(arena, limits->tokens, sizeof(int32_t));
    scheduler->step_sequences = tn_arena_alloc(arena, limits->sequences, sizeof(tn_step_sequence));
    scheduler->step_outputs = tn_arena_alloc(arena, limits->outputs, sizeof(tn_step_output));
    return scheduler->flights[0].passengers && scheduler->flights[1].passengers &&
           scheduler->step_tokens && scheduler->step_sequences && scheduler->step_outputs &&
           tn_stock_init(&scheduler->slots, slots) &&
           tn_stock_init(&scheduler->pages, limits->pages);
}

tine_status tn_scheduler_new(tn_scheduler **out, tn_engine *engine, int32_t slots,
                             int32_t prefill_chunk, tine_error *error) {
    tn_scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler) {
        return TN_FAIL_MEMORY(error);
    }
    scheduler->engine = engine;
    scheduler->prefill_chunk = prefill_chunk;
    pthread_mutex_init(&scheduler->lock, NULL);
    pthread_cond_init(&scheduler->turn_ended, NULL);
    if (!allocate(scheduler, &engine->limits, slots)) {
        tn_scheduler_free(scheduler);
        return TN_FAIL_MEMORY(error);
    }
    *out = scheduler;
    return TINE_OK;
}

/* A step in flight may still write to the pages and the slot, but whichever step gets them next
 * runs after it. */
static void vacate(tn_scheduler *scheduler, tn_sequence *sequence) {
    if (sequence->slot < 0) {
        return;
    }
    while (sequence->page_count > 0) {
        tn_stock_return(&scheduler->pages, sequence->pages[--sequence->page_count]);
    }
    tn_stock_return(&scheduler->slots, sequence->slot);
    scheduler->promised_pages -= sequence->most_pages;
    sequence->slot = -1;
}

static void remove_finished(tn_scheduler *scheduler) {
    for (tn_sequence **link = &scheduler->queue; *link;) {
        tn_sequence *sequence = *link;
        if (scheduler->failure.status != TINE_OK) {
            tn_answer_fail(&sequence->answer, &scheduler->failure);
        }
        if (sequence->answer.over || sequence->cancelled) {
            *link = sequence->next;
            vacate(scheduler, sequence);
            tn_sequence_release(sequence);
        } else {
            link = &sequence->next;
        }
    }
}

/* In order of arrival, and only with room to run to its end, so that none is ever starved. */
static void admit(tn_scheduler *scheduler) {
    const tn_engine *engine = scheduler->engine;
    for (tn_sequence *sequence = scheduler->queue; sequence; sequence = sequence->next) {
        if (sequence->slot >= 0) {
            continue;
        }
        if (tn_stock_available(&scheduler->slots) == 0 ||
            sequence->most_pages > scheduler->pages.limit - scheduler->promised_pages) {
            return;
        }
        sequence->slot = tn_stock_take(&scheduler->slots);
        scheduler->promised_pages += sequence->most_pages;
        tine_error error;
        if (engine->backend->start_slot(engine->device, sequence->slot, &sequence->setup, &error)) {
            tn_answer_fail(&sequence->answer, &error);
        }
    }
}

/* How many of a sequence's positions could be submitted now. */
static int32_t rows_ready(const tn_scheduler *scheduler, tn_sequence *sequence) {
    const tn_answer *answer = &sequence->answer;
    if (sequence->slot < 0 || answer->over ||
        answer->generated_tokens + sequence->unread >= answer->max_tokens) {
        return 0;
    }
    const int32_t length = sequence->token_count + sequence->unread;
    const int32_t rotary_switch = scheduler->engine->program->rotary_switch;
    if (rotary_switch > 0 && length > rotary_switch && sequence->rotary_table == 0) {
        if (sequence->unread > 0) {
            return 0;
        }
        sequence->rotary_table = 1; /* every cached key was turned by the other table */
        sequence->submitted = 0;
    }
    return length - sequence->submitted;
}

static bool provide_pages(tn_scheduler *scheduler, tn_sequence *sequence, int32_t length) {
    const int32_t wanted = TN_DIVIDE_UP(length, scheduler->engine->backend->page_tokens);
    const int32_t reach = tn_stock_reach_after(&scheduler->pages, wanted - sequence->page_count);
    tine_error error;
    if (reach > scheduler->pages.reached &&
        tn_engine_commit_pages(scheduler->engine, reach, &error) != TINE_OK) {
        tn_answer_fail(&sequence->answer, &error);
        return false;
    }
    while (sequence->page_count < wanted) {
        sequence->pages[sequence->page_count++] = tn_stock_take(&scheduler->pages);
    }
    return true;
}

static void board(tn_step *step, tn_scheduler *scheduler, tn_sequence *sequence, int32_t rows) {
    const int32_t reached = sequence->submitted + rows;
    if (!provide_pages(scheduler, sequence, reached)) {
        return;
    }
    scheduler->step_sequences[step->sequence_count++] = (tn_step_sequence){
        step->token_count,      rows,           sequence->submitted, sequence->slot,
        sequence->rotary_table, sequence->pages};
    for (int32_t position = sequence->submitted; position < reached; position++) {
        scheduler->step_tokens[step->token_count++] =
            position < sequence->token_count ? sequence->tokens[position] : TN_TOKEN_SAMPLED;
    }
    tn_passenger passenger = {sequence, reached, -1};
    if (reached == sequence->token_count + sequence->unread) {
        passenger.output = step->output_count++;
        scheduler->step_outputs[passenger.output] =
            (tn_step_output){step->token_count - 1, sequence->slot, reached - 1};
        sequence->unread++;
    }
    sequence->submitted = reached;
    sequence->holders++;
    tn_flight *flight = &scheduler->flights[scheduler->flight_count];
    flight->passengers[flight->count++] = passenger;
}

/* Every decoding sequence gets its row. Prompts share what is left of the chunk, oldest first. */
static tn_step pack(tn_scheduler *scheduler) {
    tn_step step = {.tokens = scheduler->step_tokens,
                    .sequences = scheduler->step_sequences,
                    .outputs = scheduler->step_outputs};
    int32_t decoding = 0;
    for (tn_sequence *sequence = scheduler->queue; sequence; sequence = sequence->next) {
        decoding += rows_ready(scheduler, sequence) == 1;
    }
    int32_t room = TN_MIN(scheduler->prefill_chunk, scheduler->engine->limits.tokens - decoding);
    for (tn_sequence *sequence = scheduler->queue; sequence; sequence = sequence->next) {
        int32_t rows = rows_ready(scheduler, sequence);
        if (rows > 1) {
            rows = TN_MIN(rows, room);
            room -= rows;
        }
        if (rows > 0) {
            board(&step, scheduler, sequence, rows);
        }
    }
    return step;
}

/* Gives the oldest step's samples, or none if it failed, to its passengers. */
static void land(tn_scheduler *scheduler, const tn_sample *samples) {
    tn_flight landed = scheduler->flights[0];
    for (const tn_passenger *passenger = landed.passengers;
         passenger < landed.passengers + landed.count; passenger++) {
        tn_sequence *sequence = passenger->sequence;
        if (samples && passenger->output < 0) {
            tn_answer_note_prefill(&sequence->answer, passenger->reached);
        } else if (samples) {
            sequence->unread--;
            sequence->tokens[sequence->token_count++] = samples[passenger->output].token;
            tn_answer_add(&sequence->answer, &samples[passenger->output]);
        }
        tn_sequence_release(sequence);
    }
    scheduler->flights[0] = scheduler->flights[1];
    scheduler->flights[1] = (tn_flight){.passengers = landed.passengers};
    scheduler->flight_count--;
}

/* Whatever the cause, the status says that the model is of no more use. */
static void give_up(tn_scheduler *scheduler, const tine_error *cause) {
    tn_error_set(&scheduler->failure, TINE_DEVICE_ERROR, "%s", cause->message);
}

/* False if there was nothing to submit, or the device failed. */
static bool submit(tn_scheduler *scheduler) {
    remove_finished(scheduler);
    admit(scheduler);
    const tn_step step = pack(scheduler);
    if (step.token_count == 0) {
        return false;
    }
    scheduler->flight_count++;
    tine_error error;
    pthread_mutex_unlock(&scheduler->lock);
    const tine_status status = tn_engine_submit(scheduler->engine, &step, &error);
    pthread_mutex_lock(&scheduler->lock);
    if (status != TINE_OK) {
        give_up(scheduler, &error);
    }
    return status == TINE_OK;
}

static void collect(tn_scheduler *scheduler) {
    const tn_engine *engine = scheduler->engine;
    const tn_sample *samples = NULL;
    if (scheduler->failure.status == TINE_OK) {
        tine_error error;
        pthread_mutex_unlock(&scheduler->lock);
        const tine_status status = engine->backend->collect(&samples, engine->device, &error);
        pthread_mutex_lock(&scheduler->lock);
        if (status != TINE_OK) {
            give_up(scheduler, &error);
            samples = NULL;
        }
    }
    land(scheduler, samples);
}

/* Finishes one step. On a device that can, the next is then running while its events are read. */
static void drive(tn_scheduler *scheduler) {
    scheduler->driven = true;
    while (scheduler->flight_count <= scheduler->engine->backend->steps_ahead &&
           submit(scheduler)) {
    }
    if (scheduler->flight_count > 0) {
        collect(scheduler);
    }
    remove_finished(scheduler);
    scheduler->driven = false;
    pthread_cond_broadcast(&scheduler->turn_ended);
}

void tn_scheduler_add(tn_scheduler *scheduler, tn_sequence *sequence) {
    pthread_mutex_lock(&scheduler->lock);
    tn_sequence **link = &scheduler->queue;
    while (*link) {
        link = &(*link)->next;
    }
    *link = sequence;
    sequence->holders++;
    pthread_mutex_unlock(&scheduler->lock);
}

tine_status tn_scheduler_next(tn_queued_event **out, tn_scheduler *scheduler, tn_sequence *sequence,
                              tine_error *error) {
    tn_answer *answer = &sequence->answer;
    pthread_mutex_lock(&scheduler->lock);
    while (!sequence->cancelled && !answer->first && !answer->over) {
        if (scheduler->driven || scheduler->pausing > 0) {
            pthread_cond_wait(&scheduler->turn_ended, &scheduler->lock);
        } else {
            drive(scheduler);
        }
    }
    if (sequence->cancelled) {
        tn_answer_cancel(answer);
    }
    *out = tn_answer_take(answer);
    pthread_mutex_unlock(&scheduler->lock);
    return *out ? TINE_OK : TN_FAIL(error, answer->failure.status, "%s", answer->failure.message);
}

void tn_scheduler_drop(tn_scheduler *scheduler, tn_sequence *sequence) {
    pthread_mutex_lock(&scheduler->lock);
    sequence->cancelled = true;
    tn_sequence_release(sequence);
    remove_finished(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
}

bool tn_scheduler_pause(tn_scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    scheduler->pausing++;
    while (scheduler->driven) {
        pthread_cond_wait(&scheduler->turn_ended, &scheduler->lock);
    }
    scheduler->pausing--;
    scheduler->driven = true;
    while (scheduler->flight_count > 0) {
        collect(scheduler);
    }
    remove_finished(scheduler);
    const bool idle = scheduler->promised_pages == 0;
    pthread_mutex_unlock(&scheduler->lock);
    return idle;
}

void tn_scheduler_resume(tn_scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    scheduler->driven = false;
    pthread_cond_broadcast(&scheduler->turn_ended);
    pthread_mutex_unlock(&scheduler->lock);
}

void tn_scheduler_free(tn_scheduler *scheduler) {
    if (!scheduler) {
        return;
    }
    while (scheduler->flight_count > 0) {
        land(scheduler, NULL);
    }
    pthread_cond_destroy(&scheduler->turn_ended);
    pthread_mutex_destroy(&scheduler->lock);
    tn_stock_free(&scheduler->slots);
    tn_stock_free(&scheduler->pages);
    tn_arena_free(&scheduler->arena);
    free(scheduler);
}
