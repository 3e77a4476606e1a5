/* Shares the device among threads, and keeps a GPU one step ahead of the host. */
#include "runtime/scheduler.h"

#include "base/system.h"

static bool allocate(tn_scheduler *scheduler, const tn_engine *engine) {
    tn_arena *arena = &scheduler->roster.arena;
    for (size_t i = 0; i < TN_COUNT(scheduler->flights); i++) {
        scheduler->flights[i].passengers =
            tn_arena_alloc(arena, engine->limits.sequences, sizeof(tn_passenger));
    }
    return scheduler->flights[0].passengers && scheduler->flights[1].passengers;
}

static void note_committed(tn_scheduler *scheduler, tn_engine *engine) {
    memcpy(scheduler->committed, tn_part(engine, 0)->committed, sizeof scheduler->committed);
    const tn_vision *vision = scheduler->vision;
    scheduler->tower_bytes = vision && vision->shares_device ? vision->held_bytes : 0;
}

tine_status tn_scheduler_new(tn_scheduler **out, tn_engine *engine, tn_vision *vision,
                             const tn_roster_options *options, tine_error *error) {
    tn_scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler) {
        return TN_FAIL_MEMORY(error);
    }
    pthread_mutex_init(&scheduler->lock, NULL);
    pthread_cond_init(&scheduler->turn_ended, NULL);
    scheduler->vision = vision;
    note_committed(scheduler, engine);
    if (!tn_roster_init(&scheduler->roster, engine, options) || !allocate(scheduler, engine)) {
        tn_scheduler_free(scheduler);
        return TN_FAIL_MEMORY(error);
    }
    *out = scheduler;
    return TINE_OK;
}

static tine_status read_logits(const tn_engine *engine, const tn_passenger *passenger,
                               tine_error *error) {
    return passenger->wants_logits
               ? engine->backend->read_value(passenger->sequence->logits, engine->device,
                                             engine->program->result, passenger->first_output, 1,
                                             error)
               : TINE_OK;
}

static void deliver(tn_scheduler *scheduler, const tn_passenger *passenger,
                    const tn_sample *samples) {
    tn_sequence *sequence = passenger->sequence;
    tn_answer *answer = &sequence->answer;
    const tn_sample *sample = &samples[passenger->first_output];
    for (int32_t i = 0; i < passenger->scores; i++) {
        tn_sequence_report(sequence, sample++);
    }
    if (passenger->samples) {
        tn_transcript *transcript = sequence->transcript;
        sequence->unread--;
        if (!answer->over && sample->token >= 0) {
            transcript->tokens[transcript->token_count++] = sample->token;
            scheduler->roster.totals.generated_tokens++;
        }
        tn_answer_add(answer, sample);
    } else if (passenger->wants_logits ||
               (answer->max_tokens == 0 && sequence->reported == answer->prompt_tokens)) {
        tn_answer_finish(answer, TINE_FINISH_LENGTH);
    } else {
        tn_answer_note_prefill(answer, passenger->reached);
    }
}

/* Gives the oldest step's samples, or none if it failed, to its passengers. */
static void land(tn_scheduler *scheduler, const tn_sample *samples) {
    const tn_flight landed = scheduler->flights[0];
    for (int32_t i = 0; i < landed.count; i++) {
        if (samples) {
            deliver(scheduler, &landed.passengers[i], samples);
        }
        tn_sequence_release(landed.passengers[i].sequence);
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
    const tn_step step =
        tn_roster_pack(&scheduler->flights[scheduler->flight_count], &scheduler->roster);
    if (step.token_count == 0) {
        return false;
    }
    scheduler->flight_count++;
    tine_error error;
    pthread_mutex_unlock(&scheduler->lock);
    const tine_status status = tn_engine_submit(scheduler->roster.engine, &step, &error);
    pthread_mutex_lock(&scheduler->lock);
    if (status != TINE_OK) {
        give_up(scheduler, &error);
    }
    return status == TINE_OK;
}

static void collect(tn_scheduler *scheduler) {
    const tn_engine *engine = scheduler->roster.engine;
    const tn_flight *flight = &scheduler->flights[0];
    const tn_sample *samples = NULL;
    if (scheduler->failure.status == TINE_OK) {
        tine_error error;
        pthread_mutex_unlock(&scheduler->lock);
        tine_status status = engine->backend->collect(&samples, engine->device, &error);
        for (int32_t i = 0; i < flight->count && status == TINE_OK; i++) {
            status = read_logits(engine, &flight->passengers[i], &error);
        }
        pthread_mutex_lock(&scheduler->lock);
        if (status != TINE_OK) {
            give_up(scheduler, &error);
            samples = NULL;
        }
    }
    land(scheduler, samples);
}

/* Raw logits are read where their step left them, so no step may follow that one until then. */
static bool may_submit(const tn_scheduler *scheduler) {
    return scheduler->failure.status == TINE_OK && !scheduler->flights[0].has_logits &&
           scheduler->flight_count <= scheduler->roster.engine->backend->steps_ahead;
}

/* Gives the tower a turn, if a sequence is about to need an image. It has the device to itself. */
static void see_images(tn_scheduler *scheduler) {
    tn_vision *vision = scheduler->vision;
    tn_roster *roster = &scheduler->roster;
    if (!vision || !may_submit(scheduler) || !tn_image_cache_is_in_use(&vision->cache)) {
        return;
    }
    tn_roster_update(roster);
    tn_image *image = tn_roster_wanted_image(roster, vision->run.image, ++vision->cache.round);
    tn_image_cache_trim(&vision->cache);
    if (!image) {
        tn_vision_abandon(vision);
        return;
    }
    while (scheduler->flight_count > 0) {
        collect(scheduler);
    }
    tine_error error;
    pthread_mutex_unlock(&scheduler->lock);
    const double start = tn_seconds();
    const tine_status status = tn_vision_advance(vision, image, &error);
    const double seconds = tn_seconds() - start;
    pthread_mutex_lock(&scheduler->lock);
    roster->totals.tower_seconds += seconds;
    roster->totals.tower_runs += image->features != NULL;
    if (status != TINE_OK) {
        tn_roster_fail_image(roster, image, &error);
    }
}

/* With no sequence left there will be no turn, in which the tower would let go of its image. */
static void sweep(tn_scheduler *scheduler) {
    tn_roster_sweep(&scheduler->roster);
    if (scheduler->vision && TAILQ_EMPTY(&scheduler->roster.queue)) {
        tn_vision_abandon(scheduler->vision);
    }
}

static void end_turn(tn_scheduler *scheduler) {
    tn_roster *roster = &scheduler->roster;
    for (tn_sequence *sequence = TAILQ_FIRST(&roster->queue);
         sequence && scheduler->failure.status != TINE_OK; sequence = TAILQ_NEXT(sequence, link)) {
        tn_answer_fail(&sequence->answer, &scheduler->failure);
    }
    sweep(scheduler);
    note_committed(scheduler, roster->engine);
    scheduler->driven = false;
    scheduler->turns++;
    pthread_cond_broadcast(&scheduler->turn_ended);
}

/* Finishes one step. On a device that can, the next is then running while its events are read. */
static void drive(tn_scheduler *scheduler) {
    scheduler->driven = true;
    see_images(scheduler);
    while (may_submit(scheduler) && submit(scheduler)) {
    }
    while (scheduler->flight_count > 0) {
        collect(scheduler);
        if (scheduler->failure.status == TINE_OK) {
            break;
        }
    }
    end_turn(scheduler);
}

static void drive_or_wait(tn_scheduler *scheduler) {
    if (scheduler->driven || scheduler->pausing > 0) {
        pthread_cond_wait(&scheduler->turn_ended, &scheduler->lock);
    } else {
        drive(scheduler);
    }
}

void tn_scheduler_add(tn_scheduler *scheduler, tn_sequence *sequence) {
    pthread_mutex_lock(&scheduler->lock);
    tn_roster_add(&scheduler->roster, sequence);
    pthread_mutex_unlock(&scheduler->lock);
}

tine_status tn_scheduler_next(tn_queued_event **out, tn_scheduler *scheduler, tn_sequence *sequence,
                              bool waits, tine_error *error) {
    tn_answer *answer = &sequence->answer;
    pthread_mutex_lock(&scheduler->lock);
    while (waits && !sequence->cancelled && !answer->first && !answer->over) {
        drive_or_wait(scheduler);
    }
    if (sequence->cancelled) {
        tn_answer_cancel(answer);
    }
    *out = tn_answer_take(answer);
    const bool failed = !*out && answer->over;
    pthread_mutex_unlock(&scheduler->lock);
    return failed ? TN_FAIL(error, answer->failure.status, "%s", answer->failure.message) : TINE_OK;
}

void tn_scheduler_run(tn_scheduler *scheduler, tn_sequence *sequence) {
    pthread_mutex_lock(&scheduler->lock);
    tn_roster_add(&scheduler->roster, sequence);
    while (sequence->holders > 1) {
        drive_or_wait(scheduler);
    }
    pthread_mutex_unlock(&scheduler->lock);
}

bool tn_scheduler_step(tn_scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    const bool has_work = !TAILQ_EMPTY(&scheduler->roster.queue) || scheduler->flight_count > 0;
    for (const uint64_t turn = scheduler->turns; has_work && scheduler->turns == turn;) {
        drive_or_wait(scheduler);
    }
    pthread_mutex_unlock(&scheduler->lock);
    return has_work;
}

void tn_scheduler_drop(tn_scheduler *scheduler, tn_sequence *sequence) {
    pthread_mutex_lock(&scheduler->lock);
    sequence->cancelled = true;
    tn_roster_withdraw(&scheduler->roster, sequence);
    tn_sequence_release(sequence);
    if (!scheduler->driven) { /* else its pages may be in a step that is being submitted */
        sweep(scheduler);
    }
    pthread_mutex_unlock(&scheduler->lock);
}

void tn_scheduler_pause(tn_scheduler *scheduler) {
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
    tn_roster_sweep(&scheduler->roster);
    pthread_mutex_unlock(&scheduler->lock);
}

void tn_scheduler_resume(tn_scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    end_turn(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
}

bool tn_scheduler_empty_pages(tn_scheduler *scheduler) {
    tn_page_pool *pool = &scheduler->roster.pool;
    pthread_mutex_lock(&scheduler->lock);
    const bool idle = tn_roster_running(&scheduler->roster) == 0;
    if (idle) {
        while (tn_pages_reclaim(pool)) {
        }
        tn_stores_clear_cache(&pool->stores);
    }
    pthread_mutex_unlock(&scheduler->lock);
    return idle;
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
    tn_roster_free(&scheduler->roster);
    free(scheduler);
}
