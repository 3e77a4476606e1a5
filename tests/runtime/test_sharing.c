/* The prefix cache, sessions and the memory budget, one rule at a time. */
#include "runtime/jobs.h"
#include "runtime/model.h"
#include "support/device_test.h"

/* Past LongRoPE's switch, and over three pages on any device. */
enum {
    LONG = 200,
};

/* Of a model that is split, only the card's part. */
static int64_t device_page_bytes(tine_model *model) {
    return model->placement.shares[0].needs.item_bytes[TN_STORE_PAGES];
}

static int64_t page_bytes(tine_model *model) {
    return (int64_t)model->engine.item_bytes[TN_STORE_PAGES];
}

/* With room for one whole context and so many pages more. */
static tine_model *load_tight(void **state, int32_t spare_pages) {
    tine_load_options options = options_for(state);
    tine_model *roomy = load_with(&options);
    options.memory_bytes = info_of(roomy).needed_bytes + spare_pages * device_page_bytes(roomy);
    options.cache_bytes = INT64_MAX;
    tine_model_free(roomy);
    return load_with(&options);
}

static void only_the_changed_tail_is_computed(void **state) {
    tine_model *model = load(state, "{}");
    tine_load_options options = options_for(state);
    options.cache_bytes = 0;
    tine_model *cold = load_with(&options);
    assert_int_equal(cached_for(model, 1, LONG, NULL), 0);
    const int32_t branches[] = {0, 15, 16, 17, 63, 64, 65, 191, 192, LONG - 1};
    for (size_t i = 0; i < TN_COUNT(branches); i++) {
        job work;
        set_up(&work, model, 1, LONG, 6);
        work.prompt[branches[i]] = (work.prompt[branches[i]] + 1) % VOCABULARY;
        run(&work);
        assert_int_equal(work.cached, whole_pages(model, branches[i]));
        expect_as_alone(&work, cold, is_exact(state) ? 0 : 0.01);
    }
    assert_int_equal(cached_for(model, 1, 192, NULL), whole_pages(model, 191));
    assert_int_equal(cached_for(model, 1, 90, NULL), 0); /* it has the other rotary table */
    assert_true(stats_of(cold).cached_tokens == 0 && stats_of(cold).kv_resident_tokens == 0);
    tine_model_free(model);
    tine_model_free(cold);
}

static void an_answer_is_cached_for_the_next_turn(void **state) {
    tine_model *model = load(state, "{}");
    job first;
    job second;
    set_up(&first, model, 1, 110, 90);
    run(&first);
    set_up(&second, model, 1, LONG + 10, 1);
    memcpy(second.prompt + 110, first.tokens, 90 * sizeof *first.tokens);
    run(&second);
    assert_int_equal(second.cached, whole_pages(model, LONG - 1));
    const tine_model_stats stats = stats_of(model);
    assert_true(stats.prompt_tokens == 110 + LONG + 10 && stats.cached_tokens == second.cached);
    assert_true(stats.cache_entries == 1 && stats.kv_used_tokens == 0);
    assert_int_equal(stats.kv_resident_tokens, whole_pages(model, LONG + 10));
    tine_model_free(model);
}

static void namespaces_share_nothing_and_a_clear_forgets(void **state) {
    tine_model *model = load(state, "{}");
    const char *const scopes[] = {NULL, "a", "ab", "b"};
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < TN_COUNT(scopes); i++) {
            assert_int_equal(cached_for(model, 1, LONG, scopes[i]), 0);
            assert_int_equal(cached_for(model, 1, LONG, scopes[i]), whole_pages(model, LONG));
        }
        assert_int_equal(cached_for(model, 1, LONG, ""), whole_pages(model, LONG));
        tine_model_clear_cache(model);
        assert_true(stats_of(model).kv_resident_tokens == 0 && stats_of(model).cache_entries == 0);
    }
    tine_model_free(model);
}

static void requests_that_arrive_together_read_their_prompt_once(void **state) {
    tine_model *model = load(state, "{}");
    job jobs[3];
    tine_stream *streams[TN_COUNT(jobs)];
    tine_error error;
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        set_up(&jobs[i], model, 1, LONG + 15, 4);
        require_ok(tine_stream_open(&streams[i], model, &jobs[i].request, &error));
    }
    while (tine_model_step(model)) {
    }
    assert_true(stats_of(model).cached_tokens >= 2 * (192 - 24));
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        tine_stream_close(streams[i]);
    }
    tine_model_free(model);
}

static void the_least_recently_used_goes_first_under_either_cap(void **state) {
    tine_model *probe = load(state, "{}");
    const int32_t kept = whole_pages(probe, LONG);
    const int64_t two_prompts = 2 * kept / info_of(probe).page_tokens * page_bytes(probe);
    tine_model_free(probe);
    for (int by_bytes = 0; by_bytes < 2; by_bytes++) {
        tine_load_options options = options_for(state);
        options.cache_bytes = by_bytes ? two_prompts : -1;
        options.cache_entries = by_bytes ? 100 : 2;
        tine_model *model = load_with(&options);
        const uint64_t seeds[] = {1, 2, 1, 3, 1, 2, 3};
        const bool hits[] = {false, false, true, false, true, false, false};
        for (size_t i = 0; i < TN_COUNT(seeds); i++) {
            assert_int_equal(cached_for(model, seeds[i], LONG, NULL), hits[i] ? kept : 0);
            assert_true(stats_of(model).cache_bytes <= two_prompts);
        }
        assert_int_equal(stats_of(model).evicted_tokens, 3 * kept);
        tine_model_free(model);
    }
}

static void a_session_samples_as_a_request_does(void **state) {
    tine_load_options options = options_for(state);
    options.cache_bytes = 0;
    tine_model *model = load_with(&options);
    job work;
    set_up(&work, model, 7, 80, 40);
    work.request.frequency_penalty = 2;
    work.request.repetition_penalty = 1.5f;
    run(&work);
    tine_session *session = session_of(model, work.prompt, 80);
    assert_int_equal(tine_session_cached_tokens(session), 0);
    tine_error error;
    for (int32_t i = 0; i < work.count; i++) {
        tine_logprob next;
        require_ok(tine_session_sample(&next, session, &work.request, &error));
        assert_true(next.token == work.tokens[i] && next.logprob == work.logprobs[i]);
        assert_int_equal(tine_session_tokens(session), 81 + i);
        assert_int_equal(tine_session_cached_tokens(session), 80 + i);
    }
    tine_session_release(session);
    tine_model_free(model);
}

static void raw_logits_are_those_that_are_sampled(void **state) {
    tine_model *model = load(state, "{}");
    job work;
    set_up(&work, model, 7, 64, 1);
    tine_session *session = session_of(model, work.prompt, 64);
    float logits[VOCABULARY];
    tine_logprob next;
    tine_error error;
    require_ok(tine_session_logits(logits, VOCABULARY, session, &error));
    assert_true(tine_session_tokens(session) == 64 && tine_session_cached_tokens(session) == 64);
    require_ok(tine_session_sample(&next, session, NULL, &error));
    double total = 0;
    for (size_t i = 0; i < VOCABULARY; i++) {
        total += exp((double)logits[i]);
    }
    assert_true(fabs(logits[next.token] - log(total) - next.logprob) <
                (is_exact(state) ? 1e-5 : 0.01));
    tine_session_release(session);
    tine_model_free(model);
}

static void a_fork_costs_a_page_only_when_it_writes(void **state) {
    tine_model *model = load(state, "{}");
    const int32_t page = info_of(model).page_tokens;
    job work;
    set_up(&work, model, 7, LONG + 1, 1);
    tine_session *sessions[2] = {session_of(model, work.prompt, LONG + 1)};
    float logits[VOCABULARY];
    tine_error error;
    require_ok(tine_session_logits(logits, VOCABULARY, sessions[0], &error));
    const int64_t before = stats_of(model).kv_used_tokens;
    require_ok(tine_session_fork(&sessions[1], sessions[0], &error));
    assert_true(stats_of(model).kv_used_tokens == before && stats_of(model).sessions == 2);
    assert_int_equal(tine_session_cached_tokens(sessions[1]), LONG + 1);
    for (int32_t i = 0; i < 2; i++) {
        require_ok(tine_session_append(sessions[i], &i, 1, &error));
        require_ok(tine_session_logits(logits, VOCABULARY, sessions[i], &error));
        assert_int_equal(stats_of(model).kv_used_tokens, before + page);
    }
    tine_session_release(sessions[0]);
    tine_session_release(sessions[1]);
    assert_true(stats_of(model).kv_used_tokens == 0 && stats_of(model).sessions == 0);
    tine_model_free(model);
}

static void a_bad_call_leaves_a_session_as_it_was(void **state) {
    tine_model *model = load(state, "{}");
    static const int32_t zeros[CONTEXT];
    tine_session *session = session_of(model, NULL, 0);
    float logits[VOCABULARY];
    tine_logprob next;
    tine_error error;
    assert_int_equal(tine_session_sample(&next, session, NULL, &error), TINE_INVALID_ARGUMENT);
    assert_int_equal(tine_session_append(session, (int32_t[]){1, VOCABULARY}, 2, &error),
                     TINE_INVALID_ARGUMENT);
    assert_contains(error.message, "token id 203");
    require_ok(tine_session_append(session, zeros, CONTEXT - 1, &error));
    assert_int_equal(tine_session_append(session, zeros, 2, &error), TINE_CONTEXT_EXCEEDED);
    assert_int_equal(tine_session_logits(logits, 7, session, &error), TINE_INVALID_ARGUMENT);
    require_ok(tine_session_sample(&next, session, NULL, &error));
    assert_int_equal(tine_session_sample(&next, session, NULL, &error), TINE_CONTEXT_EXCEEDED);
    assert_int_equal(tine_session_tokens(session), CONTEXT);
    tine_session_release(session);
    tine_model_free(model);
}

static void the_cache_yields_before_an_idle_session_and_that_before_a_request(void **state) {
    tine_model *model = load_tight(state, 0);
    job work;
    set_up(&work, model, 7, 60, 1);
    tine_session *session = session_of(model, work.prompt, 60);
    float before[VOCABULARY];
    float after[VOCABULARY];
    tine_error error;
    require_ok(tine_session_logits(before, VOCABULARY, session, &error));
    cached_for(model, 1, 190, NULL);
    cached_for(model, 2, 190, NULL);
    assert_true(tine_session_cached_tokens(session) == 60 && stats_of(model).evicted_tokens > 0);
    cached_for(model, 3, CONTEXT - 1, NULL);
    assert_true(tine_session_cached_tokens(session) == 0 && tine_session_tokens(session) == 60);
    require_ok(tine_session_logits(after, VOCABULARY, session, &error));
    assert_memory_equal(before, after, sizeof before);
    assert_true(stats_of(model).device_bytes <= info_of(model).budget_bytes);
    tine_session_release(session);
    tine_model_free(model);
}

static void a_request_that_must_wait_costs_no_session_its_kv(void **state) {
    tine_model *model = load_tight(state, 0);
    job jobs[2];
    tine_stream *streams[TN_COUNT(jobs)];
    tine_error error;
    set_up(&jobs[0], model, 7, 60, 1);
    tine_session *session = session_of(model, jobs[0].prompt, 60);
    require_ok(tine_session_logits((float[VOCABULARY]){0}, VOCABULARY, session, &error));
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        set_up(&jobs[i], model, i, 180, 5);
        require_ok(tine_stream_open(&streams[i], model, &jobs[i].request, &error));
    }
    while (tine_model_step(model)) {
    }
    assert_true(stats_of(model).generated_tokens == 10 && stats_of(model).pauses == 0);
    assert_int_equal(tine_session_cached_tokens(session), 60);
    tine_stream_close(streams[0]);
    tine_stream_close(streams[1]);
    tine_session_release(session);
    tine_model_free(model);
}

static void by_default_the_cache_keeps_the_memory_that_it_has_and_takes_no_more(void **state) {
    tine_load_options options = options_for(state);
    tine_model *model = load_with(&options);
    const tine_model_info info = info_of(model);
    tine_model_free(model);
    options.memory_bytes = 2 * info.needed_bytes - info.weight_bytes - info.work_bytes;
    model = load_with(&options);
    cached_for(model, 1, LONG, NULL);
    assert_int_equal(cached_for(model, 1, LONG, NULL), whole_pages(model, LONG));
    for (uint64_t seed = 2; seed < 6; seed++) {
        cached_for(model, seed, LONG, NULL);
    }
    assert_true(stats_of(model).kv_resident_tokens <= CONTEXT / 2 + LONG);
    tine_model_free(model);
}

static void a_budget_too_small_is_refused_with_what_would_fit(void **state) {
    tine_load_options options = options_for(state);
    tine_model *model = load_with(&options);
    options.context = CONTEXT;
    options.memory_bytes =
        info_of(model).needed_bytes - 64 / info_of(model).page_tokens * device_page_bytes(model);
    tine_model_free(model);
    tine_error error;
    assert_int_equal(try_load(&model, &options, "{}", &error), TINE_OUT_OF_MEMORY);
    assert_contains(error.message, "a context of 192 would fit");
    options.context = 192;
    tine_model_free(load_with(&options));
}

static const tn_backend *real_backend;

static tine_status commit_half(void *device, tn_store store, int32_t count, tine_error *error) {
    if (count * real_backend->page_tokens > CONTEXT / 2) {
        return TN_FAIL_MEMORY(error);
    }
    return real_backend->commit ? real_backend->commit(device, store, count, error) : TINE_OK;
}

static void memory_that_vanishes_fails_only_what_cannot_fit_alone(void **state) {
    tine_model *model = load(state, "{}");
    real_backend = model->engine.backend;
    tn_backend poorer = *real_backend;
    poorer.commit = commit_half;
    model->engine.backend = &poorer;
    const int32_t prompts[] = {60, 60, LONG, 60};
    job jobs[TN_COUNT(prompts)];
    tine_stream *streams[TN_COUNT(jobs)];
    tine_error error;
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        set_up(&jobs[i], model, i, prompts[i], 30);
        require_ok(tine_stream_open(&streams[i], model, &jobs[i].request, &error));
    }
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        const tine_event *event = NULL;
        tine_status status = TINE_OK;
        while (!jobs[i].finish && (status = tine_stream_next(&event, streams[i], &error)) == 0) {
            record(event, &jobs[i]);
        }
        assert_int_equal(status, prompts[i] == LONG ? TINE_OUT_OF_MEMORY : TINE_OK);
        assert_int_equal(jobs[i].count, prompts[i] == LONG ? 0 : 30);
        tine_stream_close(streams[i]);
    }
    tine_model_free(model);
}

static void tuning_leaves_no_overwritten_page_in_use(void **state) {
    tine_load_options options = options_for(state);
    options.timed_runs = 1;
    options.prefill_chunk = options.max_sequences = 2;
    tine_model *model = load_with(&options);
    job work;
    set_up(&work, model, 1, 70, 1);
    tine_session *session = session_of(model, work.prompt, 70);
    tine_tuning_report *report = NULL;
    tine_error error;
    require_ok(tine_session_sample(&(tine_logprob){0}, session, NULL, &error));
    require_ok(tine_model_tune(&report, model, NULL, NULL, &error));
    assert_true(tine_session_cached_tokens(session) == 0 && cached_for(model, 1, 70, NULL) == 0);
    tine_tuning_report_free(report);
    tine_session_release(session);
    tine_model_free(model);
}

#define CASE(name) cmocka_unit_test_prestate(name, &device)

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE(only_the_changed_tail_is_computed),
        CASE(an_answer_is_cached_for_the_next_turn),
        CASE(namespaces_share_nothing_and_a_clear_forgets),
        CASE(requests_that_arrive_together_read_their_prompt_once),
        CASE(the_least_recently_used_goes_first_under_either_cap),
        CASE(a_session_samples_as_a_request_does),
        CASE(raw_logits_are_those_that_are_sampled),
        CASE(a_fork_costs_a_page_only_when_it_writes),
        CASE(a_bad_call_leaves_a_session_as_it_was),
        CASE(the_cache_yields_before_an_idle_session_and_that_before_a_request),
        CASE(a_request_that_must_wait_costs_no_session_its_kv),
        CASE(by_default_the_cache_keeps_the_memory_that_it_has_and_takes_no_more),
        CASE(a_budget_too_small_is_refused_with_what_would_fit),
        CASE(memory_that_vanishes_fails_only_what_cannot_fit_alone),
        CASE(tuning_leaves_no_overwritten_page_in_use),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    choose_split(device);
    return failures + cmocka_run_group_tests(tests, NULL, NULL);
}
