/* Admits sequences, pauses them when pages run out, and packs their rows into steps. The oldest
 * always comes first, so none is starved. */
#include "runtime/roster.h"

bool tn_roster_init(tn_roster *roster, tn_engine *engine, const tn_roster_options *options) {
    const tn_limits *limits = &engine->limits;
    *roster = (tn_roster){engine, .prefill_chunk = options->prefill_chunk};
    TAILQ_INIT(&roster->queue);
    tn_arena *arena = &roster->arena;
    roster->step_tokens = tn_arena_alloc(arena, limits->tokens, sizeof(int32_t));
    roster->step_sequences = tn_arena_alloc(arena, limits->sequences, sizeof(tn_step_sequence));
    roster->step_outputs = tn_arena_alloc(arena, limits->outputs, sizeof(tn_step_output));
    const size_t fed_rows = engine->program->given_width > 0 ? limits->tokens : 1;
    roster->step_given = (const float **)tn_arena_alloc(arena, fed_rows, sizeof(const float *));
    roster->step_places = tn_arena_alloc(arena, fed_rows, sizeof(tn_row_place));
    return roster->step_tokens && roster->step_sequences && roster->step_outputs &&
           roster->step_given && roster->step_places &&
           tn_stock_init(&roster->slots, options->slots) &&
           tn_page_pool_init(&roster->pool, engine, options->cache,
                             TN_MAX(options->prefill_chunk, options->whole_rows));
}

void tn_roster_free(tn_roster *roster) {
    tn_stock_free(&roster->slots);
    tn_page_pool_free(&roster->pool);
    tn_arena_free(&roster->arena);
}

void tn_roster_add(tn_roster *roster, tn_sequence *sequence) {
    TAILQ_INSERT_TAIL(&roster->queue, sequence, link);
    sequence->queued = true;
    sequence->holders++;
}

void tn_roster_withdraw(tn_roster *roster, tn_sequence *sequence) {
    if (sequence->queued && sequence->slot < 0) {
        TAILQ_REMOVE(&roster->queue, sequence, link);
        sequence->queued = false;
        tn_sequence_release(sequence);
    }
}

static tn_sequence *if_running(tn_sequence *sequence) {
    return sequence && sequence->slot >= 0 ? sequence : NULL;
}

static tn_sequence *first_running(const tn_roster *roster) {
    return if_running(TAILQ_FIRST(&roster->queue));
}

static tn_sequence *next_running(const tn_sequence *sequence) {
    return if_running(TAILQ_NEXT(sequence, link));
}

/* A step in flight may still use the slot, but whichever step gets it next runs after that. */
static void vacate(tn_roster *roster, tn_sequence *sequence, bool keeps_pages) {
    if (sequence->slot < 0) {
        return;
    }
    if (keeps_pages) {
        tn_pages_rest(&roster->pool, sequence->transcript);
    } else {
        tn_pages_release(&roster->pool, sequence->transcript);
    }
    tn_stock_return(&roster->slots, sequence->slot);
    sequence->slot = -1;
}

void tn_roster_sweep(tn_roster *roster) {
    tn_sequence *next = TAILQ_FIRST(&roster->queue);
    for (int32_t live = 0; next && live < roster->slots.limit;) {
        tn_sequence *sequence = next;
        next = TAILQ_NEXT(sequence, link);
        if (sequence->answer.over || sequence->cancelled) {
            vacate(roster, sequence, !tn_is_request(sequence));
            tn_roster_withdraw(roster, sequence);
        } else {
            live++;
        }
    }
}

/* The positions that it is to have computed, as far as its tokens are known or being sampled. */
static int32_t length_of(const tn_sequence *sequence) {
    const bool only_scores = sequence->answer.max_tokens == 0;
    return sequence->transcript->token_count + sequence->unread - only_scores;
}

static bool is_scoring(const tn_sequence *sequence) {
    return sequence->scored < sequence->answer.prompt_tokens;
}

/* From this position on, each row's logits are wanted. */
static int32_t first_wanted(const tn_sequence *sequence) {
    return is_scoring(sequence) ? sequence->scored - 1 : length_of(sequence) - 1;
}

static int32_t rotary_table_for(const tn_roster *roster, const tn_sequence *sequence) {
    const int32_t rotary_switch = roster->engine->program->rotary_switch;
    return rotary_switch > 0 &&
           sequence->transcript->token_count + sequence->unread > rotary_switch;
}

/* Returns how many of the prompt's tokens that it has never had came from the cache. */
static int32_t catch_up(tn_roster *roster, tn_sequence *sequence) {
    tn_transcript *transcript = sequence->transcript;
    const int32_t table = rotary_table_for(roster, sequence);
    if (table != tn_rotary_table_of(transcript) && sequence->unread == 0) {
        tn_pages_release(&roster->pool, transcript); /* its keys were turned by the other table */
        transcript->scope.data[0] = (char)table;
    }
    const int32_t before = TN_MAX(transcript->computed, sequence->furthest);
    tn_pages_catch_up(&roster->pool, transcript,
                      TN_MIN(first_wanted(sequence), transcript->token_count));
    return TN_MAX(TN_MIN(transcript->computed, sequence->answer.prompt_tokens) - before, 0);
}

static void note_cached(tn_roster *roster, tn_sequence *sequence, int32_t tokens) {
    sequence->furthest = TN_MAX(sequence->furthest, sequence->transcript->computed);
    sequence->answer.cached_tokens += tokens;
    roster->totals.cached_tokens += tn_is_request(sequence) ? tokens : 0;
}

static bool has_outgrown_its_bans(const tn_sequence *sequence) {
    const tn_answer *answer = &sequence->answer;
    return sequence->early_biases &&
           answer->generated_tokens + sequence->unread >= answer->min_tokens;
}

static void start_slot(const tn_roster *roster, tn_sequence *sequence) {
    const tn_engine *engine = roster->engine;
    tn_slot_setup setup = sequence->setup;
    setup.tokens = sequence->transcript->tokens;
    setup.token_count = sequence->transcript->token_count;
    if (has_outgrown_its_bans(sequence)) {
        sequence->early_biases = NULL;
    }
    if (sequence->early_biases) {
        setup.biases = sequence->early_biases;
        setup.bias_count = sequence->early_bias_count;
    }
    tine_error error;
    if (engine->backend->start_slot(engine->device, sequence->slot, &setup, &error) != TINE_OK) {
        tn_answer_fail(&sequence->answer, &error);
    }
}

/* It needs room for all that it has to read, beyond what the running ones are `owed`. */
static bool admit(tn_roster *roster, tn_sequence *sequence, tn_demand owed) {
    tn_page_pool *pool = &roster->pool;
    tn_transcript *transcript = sequence->transcript;
    tn_pages_wake(pool, transcript);
    /* A session that grows by a few tokens at a time would leave a snapshot at every page. */
    if (tn_is_request(sequence) ||
        length_of(sequence) - transcript->computed > roster->engine->backend->page_tokens) {
        transcript->marks = sequence->marks;
    }
    if (transcript->computed > first_wanted(sequence)) { /* a session that has given its logits */
        tn_pages_go_back(pool, transcript);
    }
    const int32_t cached = catch_up(roster, sequence);
    if (tn_demand_add(&owed, pool, transcript, length_of(sequence)) &&
        tn_roster_running(roster) > 0 && !tn_demand_fits(&owed, pool)) {
        (tn_is_request(sequence) ? tn_pages_release : tn_pages_rest)(pool, transcript);
        return false;
    }
    note_cached(roster, sequence, cached);
    if (!sequence->started && tn_is_request(sequence)) {
        roster->totals.prompt_tokens += sequence->answer.prompt_tokens;
    }
    sequence->started = true;
    sequence->slot = tn_stock_take(&roster->slots);
    start_slot(roster, sequence);
    return true;
}

/* With a page to grow into, if it may, or a newcomer would soon be paused again. */
static void add_owed(tn_demand *owed, const tn_roster *roster, const tn_sequence *sequence) {
    const int32_t last = sequence->answer.prompt_tokens + sequence->answer.max_tokens - 1;
    const int32_t soon = length_of(sequence) + roster->engine->backend->page_tokens;
    tn_demand_add(owed, &roster->pool, sequence->transcript, TN_MIN(soon, last));
}

void tn_roster_update(tn_roster *roster) {
    tn_roster_sweep(roster);
    tn_demand owed = {0};
    for (tn_sequence *sequence = TAILQ_FIRST(&roster->queue); sequence;
         sequence = TAILQ_NEXT(sequence, link)) {
        if (sequence->slot >= 0) {
            note_cached(roster, sequence, catch_up(roster, sequence));
            if (has_outgrown_its_bans(sequence) && sequence->unread == 0) {
                start_slot(roster, sequence);
            }
        } else if (sequence->unread > 0 || tn_stock_available(&roster->slots) == 0 ||
                   !admit(roster, sequence, owed)) {
            return;
        }
        add_owed(&owed, roster, sequence);
    }
}

/* The next image that it has to read, if a chunk would reach that. */
static tn_image *image_ahead(const tn_roster *roster, const tn_sequence *sequence) {
    const tn_transcript *transcript = sequence->transcript;
    const tn_image_span *span = tn_span_from(&transcript->images, transcript->computed);
    return span && span->first - transcript->computed < roster->prefill_chunk ? span->image : NULL;
}

/* The oldest sequence always gets its image, and the others theirs while all that is needed at
 * once stays within bounds. */
tn_image *tn_roster_wanted_image(const tn_roster *roster, const tn_image *current, uint64_t round) {
    tn_image *wanted = NULL;
    int64_t bytes = 0;
    for (const tn_sequence *sequence = first_running(roster); sequence;
         sequence = next_running(sequence)) {
        tn_image *image = image_ahead(roster, sequence);
        if (image && image->needed_at != round) {
            const bool has_room = bytes == 0 || bytes + tn_feature_bytes(image) <= TN_FEATURE_BYTES;
            if (!image->features && ((!wanted && has_room) || image == current)) {
                wanted = image;
            }
            bytes += tn_feature_bytes(image);
            image->needed_at = round;
        }
    }
    return wanted;
}

void tn_roster_fail_image(const tn_roster *roster, const tn_image *image, const tine_error *cause) {
    for (tn_sequence *sequence = first_running(roster); sequence;
         sequence = next_running(sequence)) {
        if (image_ahead(roster, sequence) == image) {
            tn_answer_fail(&sequence->answer, cause);
        }
    }
}

/* How many of its positions could be submitted now. Some changes wait for its last token, and an
 * image's rows for the tower. */
static int32_t rows_ready(const tn_roster *roster, const tn_sequence *sequence) {
    const tn_answer *answer = &sequence->answer;
    const bool has_all = answer->generated_tokens + sequence->unread >= answer->max_tokens;
    if (answer->over || (has_all && !is_scoring(sequence)) || has_outgrown_its_bans(sequence) ||
        rotary_table_for(roster, sequence) != tn_rotary_table_of(sequence->transcript)) {
        return 0;
    }
    const int32_t computed = sequence->transcript->computed;
    return tn_seen_until(&sequence->transcript->images, computed, length_of(sequence)) - computed;
}

static bool pause_youngest_after(tn_roster *roster, const tn_sequence *older) {
    tn_sequence *youngest = NULL;
    for (tn_sequence *sequence = next_running(older); sequence; sequence = next_running(sequence)) {
        youngest = sequence;
    }
    if (youngest) {
        vacate(roster, youngest, false);
        roster->totals.pauses++;
    }
    return youngest != NULL;
}

/* Without pages it waits for the older ones to end, and fails only if there are none. */
static bool find_pages(tn_roster *roster, tn_sequence *sequence, int32_t length) {
    const bool may_go_back = sequence->logits && length == length_of(sequence);
    tine_error error;
    tine_status status = TINE_OK;
    do {
        status = tn_pages_provide(&roster->pool, sequence->transcript, length, may_go_back, &error);
    } while (status == TINE_OUT_OF_MEMORY && pause_youngest_after(roster, sequence));
    if (status != TINE_OK && (status != TINE_OUT_OF_MEMORY || tn_roster_running(roster) == 1)) {
        tn_answer_fail(&sequence->answer, &error);
    }
    return status == TINE_OK;
}

static tn_step_output output_for(tn_passenger *passenger, int32_t row, int32_t position) {
    tn_sequence *sequence = passenger->sequence;
    tn_step_output output = {row, sequence->slot, .position = position};
    if (is_scoring(sequence)) {
        output.scores = 1;
        output.token = sequence->transcript->tokens[sequence->scored];
        sequence->scored = tn_text_from(&sequence->transcript->images, sequence->scored + 1);
        passenger->scores++;
    } else if (sequence->logits) {
        output.slot = -1;
        passenger->wants_logits = true;
    } else {
        passenger->samples = true;
    }
    return output;
}

static const int32_t *table_for(const tn_roster *roster, const tn_transcript *transcript,
                                tn_store store) {
    return roster->engine->program->store_widths[store] > 0 ? transcript->tables[store].items
                                                            : NULL;
}

static void board(tn_step *step, tn_flight *flight, tn_roster *roster, tn_sequence *sequence,
                  int32_t rows) {
    tn_transcript *transcript = sequence->transcript;
    tn_passenger passenger = {sequence, transcript->computed + rows,
                              .first_output = step->output_count};
    roster->step_sequences[step->sequence_count++] = (tn_step_sequence){
        .first_row = step->token_count,
        .row_count = rows,
        .position = transcript->computed,
        .slot = sequence->slot,
        .rotary_table = tn_rotary_table_of(transcript),
        .pages = transcript->tables[TN_STORE_PAGES].items,
        .window_pages = table_for(roster, transcript, TN_STORE_WINDOW_PAGES),
        .state_from = tn_starting_state(transcript),
        .state_to = transcript->state,
        .snapshots = table_for(roster, transcript, TN_STORE_STATES),
        .rotary_shift = tn_rotary_shift_at(&transcript->images, transcript->computed),
    };
    for (int32_t position = transcript->computed; position < passenger.reached; position++) {
        if (position >= first_wanted(sequence)) {
            roster->step_outputs[step->output_count++] =
                output_for(&passenger, step->token_count, position);
        }
        roster->step_tokens[step->token_count++] =
            position < transcript->token_count ? transcript->tokens[position] : TN_TOKEN_SAMPLED;
    }
    transcript->computed = passenger.reached;
    sequence->furthest = TN_MAX(sequence->furthest, passenger.reached);
    sequence->unread += passenger.samples;
    sequence->holders++;
    flight->has_logits = flight->has_logits || passenger.wants_logits;
    flight->passengers[flight->count++] = passenger;
}

/* Sets aside up to half of the room for prompts that are much shorter than the oldest, so that
 * they need not wait for its end. Like ones do wait, and may then find its pages in the cache.
 * Returns the room that is left. */
static int32_t grant_rows(const tn_roster *roster, int32_t room) {
    int32_t oldest_rows = 0;
    int32_t spare = room / 2;
    for (tn_sequence *sequence = first_running(roster); sequence;
         sequence = next_running(sequence)) {
        const int32_t rows = rows_ready(roster, sequence);
        sequence->granted = rows > 1 && rows <= oldest_rows / 2 ? TN_MIN(rows, spare) : 0;
        spare -= sequence->granted;
        room -= sequence->granted;
        oldest_rows = oldest_rows > 1 ? oldest_rows : rows;
    }
    return room;
}

/* A step stops short of an image that sees ahead, or has all the rest of it. The step's first
 * prompt may overrun the chunk for that. */
static int32_t keep_image_whole(const tn_transcript *transcript, int32_t rows, bool may_overrun) {
    const int32_t computed = transcript->computed;
    const tn_image_span *span = tn_span_cut_by(&transcript->images, computed + rows);
    if (!span || span->first > computed) {
        return span ? span->first - computed : rows;
    }
    return may_overrun ? span->end - computed : 0;
}

/* Only a step with an image's rows has given rows and places. */
static void feed_images(tn_step *step, const tn_flight *flight, const tn_roster *roster) {
    bool any = false;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const tn_passenger *passenger = &flight->passengers[i];
        const tn_image_span *span =
            tn_span_from(&passenger->sequence->transcript->images, step->sequences[i].position);
        any = any || (span && span->first < passenger->reached);
    }
    for (int32_t i = 0; any && i < step->sequence_count; i++) {
        const int32_t row = step->sequences[i].first_row;
        const tn_row_arrays arrays = {roster->step_tokens + row, roster->step_given + row,
                                      roster->step_places + row};
        tn_feed_rows(arrays, &flight->passengers[i].sequence->transcript->images,
                     &step->sequences[i]);
    }
    step->given = any ? roster->step_given : NULL;
    step->places = any ? roster->step_places : NULL;
}

/* Every decoding sequence gets its row, and every sequence an output. Prompts share what is left
 * of the chunk and of the outputs. */
tn_step tn_roster_pack(tn_flight *flight, tn_roster *roster) {
    const tn_limits *limits = &roster->engine->limits;
    tn_step step = {.tokens = roster->step_tokens,
                    .sequences = roster->step_sequences,
                    .outputs = roster->step_outputs};
    tn_roster_update(roster);
    int32_t decoding = 0;
    for (const tn_sequence *sequence = first_running(roster); sequence;
         sequence = next_running(sequence)) {
        decoding += rows_ready(roster, sequence) == 1;
    }
    int32_t room = grant_rows(roster, TN_MIN(roster->prefill_chunk, limits->tokens - decoding));
    int32_t spare_outputs = limits->outputs - tn_roster_running(roster);
    bool is_first_prompt = true;
    for (tn_sequence *sequence = first_running(roster); sequence;
         sequence = next_running(sequence)) {
        const int32_t computed = sequence->transcript->computed;
        int32_t rows = rows_ready(roster, sequence);
        if (rows > 1) {
            const int32_t to_first_output = first_wanted(sequence) - computed + 1;
            room += sequence->granted;
            rows = TN_MIN(TN_MIN(rows, TN_MAX(room, 0)), to_first_output + spare_outputs);
            rows = keep_image_whole(sequence->transcript, rows, is_first_prompt);
            is_first_prompt = false;
            room -= rows;
            spare_outputs -= TN_MAX(rows - to_first_output, 0);
        }
        if (rows > 0 && find_pages(roster, sequence, computed + rows)) {
            board(&step, flight, roster, sequence, rows);
        }
    }
    for (int32_t i = 0; i < step.sequence_count; i++) {
        tn_pages_plan_snapshots(&roster->pool, flight->passengers[i].sequence->transcript,
                                step.sequences[i].position);
    }
    feed_images(&step, flight, roster);
    roster->totals.steps += step.token_count > 0;
    return step;
}
