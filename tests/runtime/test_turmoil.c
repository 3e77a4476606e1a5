/* A property test: under seeded arrivals, cancels, forks and evictions on a tiny budget, every
 * request and session gets what it would alone, and no page is lost. */
#include <pthread.h>

#include "runtime/jobs.h"
#include "support/device_test.h"

enum {
    MOST_CLIENTS = 4,
    STREAMS = 4, /* of each client, at once */
    SESSIONS = 3,
    MOVES = 240, /* of all the clients together */
    STEMS = 2,   /* that prompts start with, so that they share prefixes */
};

typedef struct dialogue {
    tine_session *session;
    int32_t count;
    int32_t tokens[CONTEXT];
    float logits[VOCABULARY];
} dialogue;

typedef struct client {
    tine_model *model;
    uint64_t seed;
    uint64_t draws;
    int32_t moves;
    tine_stream *streams[STREAMS];
    job *streamed[STREAMS];
    dialogue dialogues[SESSIONS];
    job jobs[MOVES];
    int32_t job_count;
    dialogue snapshots[MOVES];
    int32_t snapshot_count;
    tine_error error; /* the last one; cmocka cannot fail on another thread */
} client;

static int32_t below(client *self, int32_t limit) {
    return (int32_t)(tn_random(self->seed, self->draws++) % (uint64_t)limit);
}

/* Most of the tokens continue a stem. */
static void extend(client *self, int32_t *tokens, int32_t from, int32_t to) {
    const int32_t stem = from > 0 ? tokens[0] % STEMS : below(self, STEMS);
    const int32_t branch = to - below(self, 1 + (to - from) / 3);
    for (int32_t i = from; i < to; i++) {
        const int32_t usual = i == 0 ? stem : (int32_t)(tn_random(stem, i) % VOCABULARY);
        tokens[i] = i < branch ? usual : below(self, VOCABULARY);
    }
}

static void open_stream(client *self, int32_t place) {
    job *work = self->streamed[place] = &self->jobs[self->job_count++];
    const bool grows = below(self, 2); /* far past the room that it was admitted with */
    const int32_t prompt = grows ? 1 + below(self, 40) : 90 + below(self, 110);
    const int32_t answer = grows ? 150 + below(self, 100) : below(self, 30);
    set_up(work, self->model, below(self, 1000), prompt, answer);
    extend(self, work->prompt, 0, prompt);
    work->request.cache_namespace = below(self, 4) ? NULL : "other";
    work->request.prompt_logprobs = below(self, 6) == 0;
    work->request.frequency_penalty = below(self, 4) ? 0 : 3;
    work->request.ignore_eos = below(self, 4);
    work->request.min_tokens = below(self, 30);
    tine_stream_open(&self->streams[place], self->model, &work->request, &self->error);
}

static void close_stream(client *self, int32_t place) {
    tine_stream_close(self->streams[place]);
    self->streams[place] = NULL;
}

/* Takes the events that are ready, after waiting for so many. */
static void read_stream(client *self, int32_t place, int32_t awaited) {
    for (int32_t i = 0; self->streams[place]; i++) {
        const tine_event *event = NULL;
        const tine_status status = (i < awaited ? tine_stream_next : tine_stream_poll)(
            &event, self->streams[place], &self->error);
        if (event) {
            record(event, self->streamed[place]);
        }
        if (status != TINE_OK || (event && event->kind == TINE_EVENT_DONE)) {
            close_stream(self, place);
        } else if (!event) {
            return;
        }
    }
}

static void move_a_stream(client *self) {
    const int32_t place = below(self, STREAMS);
    const int32_t move = below(self, 12);
    if (!self->streams[place]) {
        for (int32_t i = place; i < STREAMS && self->job_count < MOVES; i++) { /* a burst */
            if (!self->streams[i]) {
                open_stream(self, i);
            }
        }
    } else if (move == 0) {
        tine_stream_cancel(self->streams[place]);
    } else if (move == 1) {
        close_stream(self, place);
    } else if (move == 2) {
        tine_model_step(self->model);
    } else {
        read_stream(self, place, below(self, 100));
    }
}

static void sample(client *self, dialogue *own) {
    tine_logprob next = {0};
    tine_request settings;
    tine_request_init(&settings, sizeof settings);
    settings.seed = below(self, 1000);
    tine_session_sample(&next, own->session, &settings, &self->error);
    own->tokens[own->count++] = next.token;
}

static void take_snapshot(client *self, dialogue *own) {
    tine_session_logits(own->logits, VOCABULARY, own->session, &self->error);
    self->snapshots[self->snapshot_count++] = *own;
}

/* Half of the time the two go their own ways at once, within the page that they share. */
static void fork_from(client *self, dialogue *own, dialogue *other) {
    tine_session_release(own->session);
    *own = *other;
    tine_session_fork(&own->session, other->session, &self->error);
    if (own->count > 0 && own->count < CONTEXT - 50 && below(self, 2)) {
        for (int turn = 0; turn < 6; turn++) {
            sample(self, turn % 2 ? other : own);
        }
        take_snapshot(self, own);
    }
}

static void move_a_session(client *self) {
    dialogue *own = &self->dialogues[below(self, SESSIONS)];
    dialogue *other = &self->dialogues[below(self, SESSIONS)];
    const int32_t move = below(self, 8);
    if (!own->session) {
        own->count = 0;
        tine_session_create(&own->session, self->model, NULL, &self->error);
    }
    if (move == 0 || own->count > CONTEXT - 50) {
        tine_session_release(own->session);
        own->session = NULL;
    } else if (move <= 2 && other != own && other->session) {
        fork_from(self, own, other);
    } else if (move == 3 || own->count == 0) {
        const int32_t count = 1 + below(self, own->count > 0 ? 40 : 140);
        extend(self, own->tokens, own->count, own->count + count);
        tine_session_append(own->session, own->tokens + own->count, count, &self->error);
        own->count += count;
    } else if (move == 4) {
        sample(self, own);
    } else {
        take_snapshot(self, own);
    }
}

static void *act(void *user) {
    client *self = user;
    for (int32_t move = 0; move < self->moves; move++) {
        const int32_t kind = below(self, 100);
        if (kind == 0) {
            tine_model_clear_cache(self->model);
        } else if (kind < 50) {
            move_a_session(self);
        } else {
            move_a_stream(self);
        }
    }
    for (int32_t place = 0; place < STREAMS; place++) {
        read_stream(self, place, INT32_MAX);
    }
    for (int32_t i = 0; i < SESSIONS; i++) {
        tine_session_release(self->dialogues[i].session);
    }
    return NULL;
}

/* Where bits may differ, a near tie may too, so the answer's own tokens are fed back. */
static void check_job(const job *work, tine_model *alone, void **state) {
    const bool exact = is_exact(state);
    job twin = *work;
    twin.model = alone;
    twin.request.prompt.tokens = twin.prompt;
    twin.request.max_tokens = exact ? twin.request.max_tokens : TN_MIN(work->count, 1);
    run(&twin);
    for (int32_t i = 1; i < work->scored; i++) {
        assert_true(fabsf(work->scores[i] - twin.scores[i]) <= leeway_for(state).logprob);
    }
    if (!exact) {
        expect_as_alone(work, alone, leeway_for(state).logprob);
        return;
    }
    assert_memory_equal(work->tokens, twin.tokens, work->count * sizeof *work->tokens);
    assert_memory_equal(work->logprobs, twin.logprobs, work->count * sizeof *work->logprobs);
    if (work->finish == TINE_FINISH_STOP || work->finish == TINE_FINISH_LENGTH) {
        assert_true(work->count == twin.count && work->scored == twin.scored);
        assert_int_equal(work->finish, twin.finish);
    }
}

static double error_of(const dialogue *seen, tine_model *alone) {
    tine_session *session = NULL;
    float expected[VOCABULARY];
    tine_error error;
    require_ok(tine_session_create(&session, alone, NULL, &error));
    require_ok(tine_session_append(session, seen->tokens, seen->count, &error));
    require_ok(tine_session_logits(expected, VOCABULARY, session, &error));
    tine_session_release(session);
    return distance_between(seen->logits, expected);
}

static void check_nothing_is_left(tine_model *model) {
    while (tine_model_step(model)) {
    }
    const tine_model_stats stats = stats_of(model);
    assert_true(stats.running == 0 && stats.waiting == 0 && stats.sessions == 0);
    assert_true(stats.kv_usage == 0 && stats.device_bytes <= info_of(model).budget_bytes);
    assert_true(stats.cache_entries >= (stats.cache_bytes > 0));
    assert_true(stats.cache_entries == 0 || stats.cache_bytes > 0 ||
                info_of(model).kv_bytes_per_token == 0);
    tine_model_clear_cache(model);
    assert_true(stats_of(model).kv_resident_tokens == 0 && stats_of(model).cache_bytes == 0);
}

typedef struct turmoil {
    uint64_t seed;
    int32_t clients;
    bool runs_ahead;
    int32_t contexts; /* whole ones that there is room for */
    int32_t moves;
} turmoil;

static tine_model_stats stir(void **state, turmoil how) {
    const int32_t count = how.clients;
    tine_load_options options = options_for(state);
    options.threads = 2;
    options.cache_bytes = 0;
    tine_model *alone = load_with(&options);
    const tine_model_info info = info_of(alone);
    options.memory_bytes =
        info.needed_bytes +
        (how.contexts - 1) * (info.needed_bytes - info.weight_bytes - info.work_bytes);
    options.cache_bytes = how.seed % 2 ? INT64_MAX : -1;
    tine_model *model = load_with(&options);
    if (how.runs_ahead) {
        run_ahead(model, -1);
    }
    client *clients = calloc(count, sizeof *clients);
    pthread_t threads[MOST_CLIENTS];
    require(clients);
    for (int32_t i = 0; i < count; i++) {
        clients[i].model = model;
        clients[i].seed = tn_random(how.seed, i);
        clients[i].moves = how.moves / count;
        require(pthread_create(&threads[i], NULL, act, &clients[i]) == 0);
    }
    for (int32_t i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
    }
    double worst = 0;
    for (const client *each = clients; each < clients + count; each++) {
        assert_string_equal(each->error.message, "");
        for (int32_t i = 0; i < each->job_count; i++) {
            check_job(&each->jobs[i], alone, state);
        }
        for (int32_t i = 0; i < each->snapshot_count; i++) {
            const double distance = error_of(&each->snapshots[i], alone);
            assert_false(isnan(distance));
            worst = fmax(worst, distance);
        }
    }
    print_message("sessions' logits are off by %.4f at worst\n", worst);
    assert_true(worst <= leeway_for(state).logits);
    check_nothing_is_left(model);
    const tine_model_stats stats = stats_of(model);
    free(clients);
    tine_model_free(model);
    tine_model_free(alone);
    return stats;
}

static void one_thread_with_many_streams(void **state) {
    for (uint64_t seed = 1; seed <= 2; seed++) {
        const tine_model_stats stats = stir(state, (turmoil){seed, 1, seed == 2, 2, MOVES});
        assert_int_equal(stats.kv_capacity_tokens, 2 * CONTEXT);
        assert_true(stats.pauses > 0 && stats.evicted_tokens > 0 && stats.cached_tokens > 0);
    }
}

static void many_threads(void **state) {
    for (uint64_t seed = 3; seed <= 4; seed++) {
        const tine_model_stats stats =
            stir(state, (turmoil){seed, MOST_CLIENTS, seed == 3, 2, MOVES});
        assert_true(stats.evicted_tokens > 0 && stats.cached_tokens > 0);
    }
}

static void windows_and_states(void **state) {
    const struct {
        model_kind kind;
        turmoil how;
    } cases[] = {
        {MODEL_WINDOWED, {5, 1, true, 2, MOVES / 2}},
        {MODEL_SHARED_KV, {6, MOST_CLIENTS, true, 3, MOVES / 2}},
        {MODEL_HYBRID, {7, 1, true, 2, MOVES / 2}},
        {MODEL_RECURRENT, {8, 1, true, 12, MOVES / 2}},
    };
    tine_model_stats total = {0};
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        choose_model(cases[i].kind);
        const tine_model_stats stats = stir(state, cases[i].how);
        total.pauses += stats.pauses;
        total.cached_tokens += stats.cached_tokens;
    }
    assert_true(total.pauses > 0 && total.cached_tokens > 0);
}

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(one_thread_with_many_streams, &device),
        cmocka_unit_test_prestate(many_threads, &device),
        cmocka_unit_test_prestate(windows_and_states, &device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
