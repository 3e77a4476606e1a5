/* Prefix reuse, sessions and memory on models with windows or recurrent state. */
#include "runtime/jobs.h"
#include "runtime/model.h"
#include "support/device_test.h"

enum {
    LONG = 200,
};

static tine_model *load_cold(void **state) {
    tine_load_options options = options_for(state);
    options.cache_bytes = 0;
    return load_with(&options);
}

/* Asks with a prompt that leaves the usual one at `branch`, and returns the cached tokens. */
static int32_t branch_off(tine_model *model, tine_model *cold, int32_t branch, int32_t way,
                          void **state) {
    job work;
    set_up(&work, model, 1, TN_MIN(branch + 70, CONTEXT - 2), 2);
    work.prompt[branch] = (work.prompt[branch] + way) % VOCABULARY;
    run(&work);
    assert_int_equal(work.count, 2);
    expect_as_alone(&work, cold, leeway_for(state).logprob);
    return work.cached;
}

static void a_branch_is_right_at_once_and_cached_from_then_on(void **state) {
    tine_model *model = load(state, "{}");
    tine_model *cold = load_cold(state);
    const int32_t cases[][2] = {{50, 0},  {50, 15},   {50, 16},   {50, 17},    {50, 34},   {50, 49},
                                {50, 50}, {LONG, 64}, {LONG, 79}, {LONG, 129}, {LONG, 199}};
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        const int32_t pages = whole_pages(model, cases[i][1]);
        tine_model_clear_cache(model);
        cached_for(model, 1, cases[i][0], NULL);
        const int32_t first = branch_off(model, cold, cases[i][1], 1, state);
        assert_true(first == pages || pages < whole_pages(model, cases[i][0] - 1));
        assert_int_equal(branch_off(model, cold, cases[i][1], 2, state), pages);
    }
    tine_model_free(model);
    tine_model_free(cold);
}

static void a_repeat_and_the_next_turn_hit_and_cost_no_step(void **state) {
    tine_model *model = load(state, "{}");
    tine_model *cold = load_cold(state);
    run_ahead(model, -1);
    job first;
    set_up(&first, cold, 1, 128, 100);
    run(&first);
    first.model = model;
    run(&first);
    assert_int_equal(stats_of(model).steps, stats_of(cold).steps);
    assert_int_equal(cached_for(model, 1, 128, NULL), whole_pages(model, 127));
    assert_int_equal(cached_for(model, 1, 128, "other"), 0);
    job second;
    set_up(&second, model, 1, 240, 3);
    memcpy(second.prompt + 128, first.tokens, 100 * sizeof *first.tokens);
    run(&second);
    assert_int_equal(second.cached, whole_pages(model, 227));
    expect_as_alone(&second, cold, leeway_for(state).logprob);
    tine_model_free(model);
    tine_model_free(cold);
}

static void a_cancelled_prompt_resumes_where_it_was(void **state) {
    tine_model *model = load(state, "{}");
    job work;
    set_up(&work, model, 1, LONG, 1);
    work.cancel_after = 4;
    run(&work);
    assert_int_equal(work.finish, TINE_FINISH_CANCELLED);
    assert_true(cached_for(model, 1, LONG, NULL) >= whole_pages(model, 4 * CHUNK));
    tine_model_free(model);
}

static void choices_read_their_prompt_once_and_leave_one_snapshot(void **state) {
    tine_model *model = load(state, "{}");
    tine_model *cold = load_cold(state);
    cached_for(model, 1, LONG + 1, NULL);
    const int64_t one_prompt = stats_of(model).cache_bytes;
    tine_model_clear_cache(model);
    run_ahead(model, -1);
    job jobs[4];
    tine_stream *streams[TN_COUNT(jobs)];
    tine_error error;
    set_up(&jobs[0], model, 1, LONG + 1, 3);
    require_ok(tine_stream_open_many(streams, TN_COUNT(jobs), model, &jobs[0].request, &error));
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        set_up(&jobs[i], model, 1, LONG + 1, 3);
        jobs[i].request.seed += (int64_t)i;
        assert_int_equal(read_to_the_end(&jobs[i], streams[i]), TINE_OK);
        tine_stream_close(streams[i]);
        expect_as_alone(&jobs[i], cold, leeway_for(state).logprob);
    }
    assert_true(rows_submitted() <= LONG + CHUNK + 4 * (LONG + 4 - whole_pages(model, LONG)));
    assert_true(stats_of(model).cache_bytes <= one_prompt + info_of(model).kv_bytes_per_sequence);
    tine_model_free(model);
    tine_model_free(cold);
}

static void what_a_sequence_holds_grows_only_by_its_full_layers(void **state) {
    tine_model *model = load(state, "{}");
    run_ahead(model, -1);
    const tine_model_info info = info_of(model);
    const int64_t page_bytes = (int64_t)model->engine.item_bytes[TN_STORE_PAGES];
    job work;
    set_up(&work, model, 1, 1, CONTEXT - 1);
    tine_stream *stream = NULL;
    tine_error error;
    require_ok(tine_stream_open(&stream, model, &work.request, &error));
    int64_t most = 0;
    while (tine_model_step(model)) {
        const tine_model_stats stats = stats_of(model);
        const int64_t pages = stats.kv_used_tokens / info.page_tokens;
        const int64_t fixed = stats.kv_used_bytes - pages * page_bytes;
        const int64_t submitted = stats.generated_tokens + 1; /* a step is in flight */
        const bool writes_snapshot = submitted % info.page_tokens == 0;
        most = TN_MAX(most, writes_snapshot ? 0 : fixed);
        assert_true(stats.kv_usage <= 1 && (stats.kv_usage > 0) == (stats.running > 0));
    }
    tine_stream_close(stream);
    assert_true(most > info.kv_bytes_per_sequence / 2 && most <= info.kv_bytes_per_sequence);
    const int64_t rest = stats_of(model).device_bytes - info.weight_bytes - info.work_bytes;
    assert_true(rest - CONTEXT / info.page_tokens * page_bytes <= 3 * info.kv_bytes_per_sequence);
    const tn_stock *windows =
        &model->scheduler->roster.pool.stores.shelves[TN_STORE_WINDOW_PAGES].stock;
    assert_true(windows->reached * info.page_tokens <=
                model->engine.program->window + 3 * info.page_tokens - 1);
    tine_model_free(model);
}

static void snapshots_count_towards_the_byte_cap(void **state) {
    tine_model *model = load(state, "{}");
    cached_for(model, 1, LONG, NULL);
    const int64_t one_prompt = stats_of(model).cache_bytes;
    const int32_t kept = whole_pages(model, LONG);
    assert_true(one_prompt > kept * info_of(model).kv_bytes_per_token);
    tine_model_free(model);
    tine_load_options options = options_for(state);
    options.cache_bytes = 2 * one_prompt + one_prompt / 8;
    model = load_with(&options);
    const uint64_t seeds[] = {1, 2, 2, 3, 1};
    const bool hits[] = {false, false, true, false, false};
    for (size_t i = 0; i < TN_COUNT(seeds); i++) {
        assert_int_equal(cached_for(model, seeds[i], LONG, NULL) == kept, hits[i]);
        assert_true(stats_of(model).cache_bytes <= options.cache_bytes);
    }
    tine_model_free(model);
}

static void a_session_gets_its_last_row_again_without_starting_over(void **state) {
    tine_model *model = load_cold(state);
    const int32_t page = info_of(model).page_tokens;
    run_ahead(model, -1);
    const int32_t lengths[] = {3, 128, 129, 150};
    for (size_t i = 0; i < TN_COUNT(lengths); i++) {
        job work;
        set_up(&work, model, 7, lengths[i], 4);
        tine_session *session = session_of(model, work.prompt, lengths[i]);
        float logits[2][VOCABULARY];
        tine_error error;
        require_ok(tine_session_logits(logits[0], VOCABULARY, session, &error));
        int64_t rows = rows_submitted();
        require_ok(tine_session_logits(logits[1], VOCABULARY, session, &error));
        assert_true(rows_submitted() - rows <= page);
        assert_true(distance_between(logits[0], logits[1]) <= leeway_for(state).logits);
        for (; work.count < 4; work.count++) {
            tine_session *fork = NULL;
            tine_logprob next;
            rows = rows_submitted();
            require_ok(tine_session_logits(logits[0], VOCABULARY, session, &error));
            require_ok(tine_session_fork(&fork, session, &error));
            require_ok(tine_session_sample(&next, fork, &work.request, &error));
            assert_true(rows_submitted() - rows <= (work.count == 0 ? 2 * page : 2));
            work.tokens[work.count] = next.token;
            work.logprobs[work.count] = next.logprob;
            tine_session_release(session);
            session = fork;
        }
        tine_session_release(session);
        expect_as_alone(&work, model, leeway_for(state).logprob);
    }
    assert_int_equal(stats_of(model).kv_used_bytes, 0);
    tine_model_free(model);
}

/* Two requests that fill the context, and a session between, all with the same start. */
static void crowd(tine_model *model, tine_model *cold, void **state) {
    job jobs[2];
    tine_stream *streams[TN_COUNT(jobs)];
    tine_error error;
    set_up(&jobs[0], model, 1, 64, 1);
    tine_session *session = session_of(model, jobs[0].prompt, 64);
    float logits[2][VOCABULARY];
    require_ok(tine_session_logits(logits[0], VOCABULARY, session, &error));
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        set_up(&jobs[i], model, 1, 250 + (int32_t)i, CONTEXT);
        require_ok(tine_stream_open(&streams[i], model, &jobs[i].request, &error));
    }
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        assert_int_equal(read_to_the_end(&jobs[i], streams[i]), TINE_OK);
        assert_int_equal(jobs[i].count, CONTEXT - 250 - i);
        tine_stream_close(streams[i]);
    }
    expect_as_alone(&jobs[1], cold, leeway_for(state).logprob);
    for (int again = 0; again < 2; again++) {
        require_ok(tine_session_logits(logits[1], VOCABULARY, session, &error));
        assert_true(distance_between(logits[0], logits[1]) <= leeway_for(state).logits);
    }
    tine_session_release(session);
}

static void the_least_memory_runs_the_whole_context(void **state) {
    tine_model *cold = load_cold(state);
    tine_load_options options = options_for(state);
    options.memory_bytes = info_of(cold).needed_bytes - 1;
    tine_model *model = NULL;
    assert_int_equal(try_load(&model, &options, "{}", NULL), TINE_OUT_OF_MEMORY);
    options.memory_bytes++;
    model = load_with(&options);
    run_ahead(model, -1);
    crowd(model, cold, state);
    assert_true(stats_of(model).device_bytes <= options.memory_bytes);
    tine_model_free(model);
    tine_model_free(cold);
}

static const tn_backend *real_backend;
static int32_t most_items[TN_STORE_COUNT];

static tine_status commit_few(void *device, tn_store store, int32_t count, tine_error *error) {
    if (count > most_items[store]) {
        return TN_FAIL_MEMORY(error);
    }
    return real_backend->commit ? real_backend->commit(device, store, count, error) : TINE_OK;
}

static void memory_that_vanishes_fails_only_what_cannot_fit_alone(void **state) {
    tine_model *cold = load_cold(state);
    tine_model *model = load(state, "{}");
    real_backend = model->engine.backend;
    tn_backend poorer = *real_backend;
    poorer.commit = commit_few;
    model->engine.backend = &poorer;
    most_items[TN_STORE_PAGES] = INT32_MAX;
    most_items[TN_STORE_WINDOW_PAGES] = most_items[TN_STORE_STATES] = 0;
    job work;
    set_up(&work, model, 1, LONG, 1);
    run(&work);
    assert_int_equal(work.status, TINE_OUT_OF_MEMORY);
    assert_contains(work.error.message, model->engine.program->window ? "windowed" : "recurrent");
    const int32_t page = real_backend->page_tokens;
    most_items[TN_STORE_WINDOW_PAGES] =
        TN_DIVIDE_UP(model->engine.program->window - 1, page) + TN_DIVIDE_UP(CHUNK, page) + 1;
    most_items[TN_STORE_STATES] = 1;
    crowd(model, cold, state);
    tine_model_free(model);
    tine_model_free(cold);
}

static void within_its_window_a_prompt_goes_back_to_any_page(void **state) {
    tine_model *model = load(state, "{}");
    tine_model *cold = load_cold(state);
    const int32_t branches[] = {16, 34, 64, 79, 129};
    for (size_t i = 0; i < TN_COUNT(branches); i++) {
        tine_model_clear_cache(model);
        cached_for(model, 1, LONG, NULL);
        assert_int_equal(branch_off(model, cold, branches[i], 1, state),
                         whole_pages(model, branches[i]));
    }
    tine_model_free(model);
    tine_model_free(cold);
}

#define CASE(name) cmocka_unit_test_prestate(name, &device)

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE(a_branch_is_right_at_once_and_cached_from_then_on),
        CASE(a_repeat_and_the_next_turn_hit_and_cost_no_step),
        CASE(a_cancelled_prompt_resumes_where_it_was),
        CASE(choices_read_their_prompt_once_and_leave_one_snapshot),
        CASE(what_a_sequence_holds_grows_only_by_its_full_layers),
        CASE(snapshots_count_towards_the_byte_cap),
        CASE(a_session_gets_its_last_row_again_without_starting_over),
        CASE(the_least_memory_runs_the_whole_context),
        CASE(memory_that_vanishes_fails_only_what_cannot_fit_alone),
    };
    const struct CMUnitTest wide_tests[] = {CASE(within_its_window_a_prompt_goes_back_to_any_page)};
    int failures = 0;
    for (model_kind kind = MODEL_WINDOWED; kind < MODEL_WIDE_WINDOW; kind++) {
        choose_model(kind);
        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }
    choose_model(MODEL_WIDE_WINDOW);
    failures += cmocka_run_group_tests(wide_tests, NULL, NULL);
    choose_split(device);
    for (model_kind kind = MODEL_SHARED_KV; kind <= MODEL_HYBRID; kind++) {
        choose_model(kind);
        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }
    return failures;
}
