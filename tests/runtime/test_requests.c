/* Requests through the public API, on a seeded model with no tokenizer. */
#include <pthread.h>

#include "runtime/jobs.h"
#include "support/device_test.h"
#include "support/scratch.h"

enum {
    CROWD = 12,
};

static void the_context_is_never_cut_silently(void **state) {
    tine_model *model = load(state, "{}");
    job work;
    set_up(&work, model, 1, CONTEXT - 1, 1000);
    run(&work);
    assert_true(work.status == TINE_OK && work.count == 1 && work.finish == TINE_FINISH_LENGTH);
    set_up(&work, model, 1, CONTEXT, 1);
    run(&work);
    assert_int_equal(work.status, TINE_CONTEXT_EXCEEDED);
    assert_contains(work.error.message, "has 256 tokens, and the maximum context length is 256");
    set_up(&work, model, 1, 3, -1);
    run(&work);
    assert_true(work.count == CONTEXT - 3 && work.finish == TINE_FINISH_LENGTH);
    set_up(&work, model, 1, 3, 0);
    run(&work);
    assert_true(work.count == 0 && work.finish == TINE_FINISH_LENGTH);
    tine_model_free(model);
}

static void settings_come_from_the_request_then_the_checkpoint(void **state) {
    tine_model *warm = load(state, "{\"temperature\": 0.3, \"max_new_tokens\": 30}");
    tine_model *greedy = load(state, "{\"temperature\": 0.3, \"do_sample\": false}");
    job unset;
    job other;
    set_up(&unset, warm, 0, 9, -1);
    run(&unset);
    set_up(&other, greedy, 0, 9, 30);
    other.request.temperature = 0.3f;
    run(&other);
    assert_true(same_answer(&unset, &other));
    assert_memory_equal(unset.logprobs, other.logprobs, sizeof unset.logprobs);
    other.request.seed = -1;
    run(&other);
    assert_false(same_answer(&unset, &other));

    job zero;
    set_up(&zero, warm, 0, 9, 30);
    zero.request.temperature = 0;
    run(&zero);
    other.request.temperature = NAN;
    run(&other);
    assert_true(same_answer(&zero, &other));
    assert_false(same_answer(&zero, &unset));
    tine_model_free(warm);
    tine_model_free(greedy);
}

static void expect_refusal(job *work, const char *words) {
    run(work);
    assert_int_not_equal(work->status, TINE_OK);
    assert_contains(work->error.message, words);
    set_up(work, work->model, 1, 4, 2);
}

static void a_bad_request_is_refused_by_name(void **state) {
    tine_model *model = load(state, "{}");
    job work;
    set_up(&work, model, 1, 4, 2);
    work.prompt[2] = -3;
    expect_refusal(&work, "token id -3");
    work.prompt[3] = VOCABULARY;
    expect_refusal(&work, "token id 203");
    work.request.prompt.token_count = 0;
    expect_refusal(&work, "no tokens");
    work.request.prompt = (tine_prompt){.text = "hi", .text_length = 2};
    expect_refusal(&work, "tokenizer.json");
    work.request.prompt = (tine_prompt){0};
    expect_refusal(&work, "exactly one");
    work.request.temperature = -1;
    expect_refusal(&work, "temperature");
    work.request.top_p = 1.5f;
    expect_refusal(&work, "top_p");
    work.request.logprobs = 21;
    expect_refusal(&work, "logprobs");
    work.request.logit_bias = (tine_logit_bias[]){{VOCABULARY, 1}};
    work.request.logit_bias_count = 1;
    expect_refusal(&work, "logit_bias has token id 203");
    work.request.size = 0;
    expect_refusal(&work, "tine_request_init");
    run(&work);
    assert_true(work.status == TINE_OK && work.count == 2);
    tine_model_free(model);
}

static void a_chat_runs_unless_it_holds_an_image(void **state) {
    const tine_load_options options = options_for(state);
    const tn_path folder = scratch_new();
    scratch_write(&folder, "config.json", chosen_config());
    scratch_write(&folder, "chat_template.jinja",
                  "{% for p in messages[0].content %}{{ p.text or 'b' }}{% endfor %}");
    scratch_write(
        &folder, "tokenizer.json",
        "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0, \"b\": 1}, \"merges\": []}}");
    tine_model *model = NULL;
    tine_error error;
    require_ok(tine_model_load(&model, folder.text, &options, &error));
    scratch_remove(&folder);
    job work;
    job by_ids;
    set_up(&by_ids, model, 1, 2, 8);
    memcpy(by_ids.prompt, (int32_t[]){1, 0}, sizeof(int32_t[2]));
    run(&by_ids);
    set_up(&work, model, 1, 0, 8);
    work.request.prompt = (tine_prompt){.messages = &(tine_message){"user", "ba"}, 1};
    run(&work);
    assert_true(same_answer(&work, &by_ids));
    work.request.prompt = (tine_prompt){
        .chat_json =
            "{\"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"image\"}]}]}"};
    expect_refusal(&work, "messages[0].content[0]: this model");
    tine_model_free(model);
}

static void expect_a_crowd_as_alone(void **state, tine_model *model) {
    job *crowd = calloc(CROWD, sizeof *crowd);
    require(crowd);
    pthread_t threads[CROWD];
    for (uint64_t i = 0; i < CROWD; i++) {
        set_up(&crowd[i], model, i, 1 + (int32_t)(tn_random(i, 900) % 130), 70);
        crowd[i].cancel_after = i % 4 == 3 ? (int32_t)i : 0;
        require(pthread_create(&threads[i], NULL, run, &crowd[i]) == 0);
    }
    for (size_t i = 0; i < CROWD; i++) {
        pthread_join(threads[i], NULL);
    }
    for (const job *work = crowd; work < crowd + CROWD; work++) {
        assert_int_equal(work->status, TINE_OK);
        assert_int_equal(work->finish,
                         work->cancel_after ? TINE_FINISH_CANCELLED : TINE_FINISH_LENGTH);
        assert_true(work->cancel_after ? work->events == work->cancel_after + 1
                                       : work->count == 70);
        expect_as_alone(work, model, is_exact(state) ? 0 : 0.01);
    }
    free(crowd);
}

static void a_crowd_gets_what_each_would_alone(void **state) {
    tine_model *model = load(state, "{}");
    expect_a_crowd_as_alone(state, model);
    tine_model_free(model);
}

static void running_a_step_ahead_changes_no_answer(void **state) {
    tine_model *model = load(state, "{}");
    run_ahead(model, -1);
    expect_a_crowd_as_alone(state, model);
    assert_int_equal(most_steps_in_flight(), 2);
    tine_model_free(model);
}

static void a_failed_device_ends_every_request_with_the_cause(void **state) {
    tine_model *model = load(state, "{}");
    run_ahead(model, 4);
    for (int turn = 0; turn < 2; turn++) {
        job work;
        set_up(&work, model, 1, 3, 20);
        run(&work);
        assert_int_equal(work.status, TINE_DEVICE_ERROR);
        assert_contains(work.error.message, "it fell off the bus");
        assert_int_equal(work.count, turn == 0 ? 3 : 0);
    }
    tine_model_free(model);
}

static void open_streams_advance_together(void **state) {
    tine_model *model = load(state, "{}");
    job jobs[7]; /* two more than there are slots */
    tine_stream *streams[TN_COUNT(jobs)];
    const tine_event *event = NULL;
    tine_error error;
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        set_up(&jobs[i], model, i, i == 2 ? 200 : 90 + (int32_t)i, 20);
        require_ok(tine_stream_open(&streams[i], model, &jobs[i].request, &error));
    }
    require_ok(tine_stream_next(&event, streams[2], &error));
    assert_true(event->kind == TINE_EVENT_PREFILL && event->prefilled_tokens <= 24);
    tine_stream_cancel(streams[2]);
    require_ok(tine_stream_next(&event, streams[2], &error));
    assert_true(event->finish == TINE_FINISH_CANCELLED && event->generated_tokens == 0);
    assert_int_equal(tine_stream_next(&event, streams[2], &error), TINE_INVALID_ARGUMENT);
    for (size_t i = TN_COUNT(jobs); i-- > 0;) {
        while (i != 2 && jobs[i].finish == TINE_FINISH_NONE) {
            require_ok(tine_stream_next(&event, streams[i], &error));
            record(event, &jobs[i]);
        }
        tine_stream_close(streams[i]);
        assert_int_equal(jobs[i].count, i == 2 ? 0 : 20);
        expect_as_alone(&jobs[i], model, is_exact(state) ? 0 : 0.01);
    }
    tine_model_free(model);
}

static void min_tokens_holds_off_the_end(void **state) {
    tine_model *model = load(state, "{}");
    const tine_logit_bias eager = {END_TOKEN, 100};
    for (int32_t least = 0; least < 6; least++) {
        job work;
        set_up(&work, model, 1, 4, 20);
        work.request.ignore_eos = false;
        work.request.min_tokens = least;
        work.request.logit_bias = &eager;
        work.request.logit_bias_count = 1;
        run(&work);
        assert_true(work.count == least + 1 && work.finish == TINE_FINISH_STOP);
        assert_int_equal(work.tokens[least], END_TOKEN);
    }
    tine_model_free(model);
}

/* An answer, fed back as a prompt, must score as it was sampled. */
static void a_prompt_scores_as_it_was_sampled(void **state) {
    tine_model *model = load(state, "{}");
    const double tolerance = leeway_for(state).logprob;
    job made;
    set_up(&made, model, 1, 1, 90);
    run(&made);
    for (int32_t answer = 0; answer < 3; answer++) {
        job echo;
        set_up(&echo, model, 1, 1, answer);
        memcpy(echo.prompt + 1, made.tokens, 90 * sizeof *made.tokens);
        echo.request.prompt.token_count = 91;
        echo.request.prompt_logprobs = true;
        run(&echo);
        assert_true(echo.status == TINE_OK && echo.finish == TINE_FINISH_LENGTH);
        assert_true(echo.scored == 91 && echo.count == answer && echo.cached == 0);
        assert_true(isnan(echo.scores[0]));
        for (int32_t i = 0; i < 90; i++) {
            assert_true(fabsf(echo.scores[i + 1] - made.logprobs[i]) <= tolerance);
        }
    }
    tine_model_free(model);
}

static void polling_never_computes(void **state) {
    tine_model *model = load(state, "{}");
    job work;
    tine_stream *stream = NULL;
    const tine_event *event = NULL;
    tine_error error;
    assert_false(tine_model_step(model));
    set_up(&work, model, 1, 4, 3);
    require_ok(tine_stream_open(&stream, model, &work.request, &error));
    require_ok(tine_stream_poll(&event, stream, &error));
    assert_true(!event && stats_of(model).steps == 0 && stats_of(model).waiting == 1);
    while (tine_model_step(model)) {
    }
    while (work.finish == TINE_FINISH_NONE) {
        require_ok(tine_stream_poll(&event, stream, &error));
        require(event);
        record(event, &work);
    }
    assert_true(work.count == 3 && stats_of(model).generated_tokens == 3);
    tine_stream_close(stream);
    tine_model_free(model);
}

static void a_long_prompt_stalls_nobody_and_cancels_within_a_step(void **state) {
    tine_model *model = load(state, "{}");
    job jobs[2];
    tine_stream *streams[2];
    tine_error error;
    set_up(&jobs[0], model, 2, 250, 1);
    set_up(&jobs[1], model, 1, 3, 50);
    for (size_t i = 0; i < TN_COUNT(jobs); i++) {
        require_ok(tine_stream_open(&streams[i], model, &jobs[i].request, &error));
    }
    for (int step = 1; step <= 5; step++) {
        tine_model_step(model);
        assert_true(stats_of(model).generated_tokens == step && stats_of(model).running == 2);
    }
    tine_stream_cancel(streams[0]);
    tine_model_step(model);
    assert_int_equal(stats_of(model).running, 1);
    tine_stream_close(streams[0]);
    tine_stream_close(streams[1]);
    tine_model_free(model);
}

static void the_fusions_are_listed(void **state) {
    tine_model *model = load(state, "{}");
    char text[1024];
    const size_t length = tine_model_fusions(text, sizeof text, model, 1);
    assert_int_equal(length, strlen(text));
    assert_contains(text, "linear + silu + gate\n");
    assert_contains(text, ": rotary + cache_write");
    assert_int_equal(tine_model_fusions(text, 4, model, 1), length);
    assert_int_equal(strlen(text), 3);
    tine_model_free(model);
}

static void the_fusions_of_experts_and_recurrent_layers_are_listed(void **state) {
    static const char config[] =
        "{\"model_type\": \"qwen3_next\", \"vocab_size\": 64, \"hidden_size\": 32, \"head_dim\": 8,"
        " \"num_hidden_layers\": 4, \"num_experts\": 4, \"num_experts_per_tok\": 2,"
        " \"moe_intermediate_size\": 32, \"shared_expert_intermediate_size\": 32,"
        " \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 1}";
    tine_load_options options = options_for(state);
    options.context = CONTEXT;
    tine_model *model = NULL;
    tine_error error;
    require_ok(try_load_config(&model, &options, config, "{}", &error));
    char text[4096];
    tine_model_fusions(text, sizeof text, model, 1);
    assert_contains(text, ": rms_norm + route");
    assert_contains(text, "silu + gate, experts_down + weighted_sum + residual\n");
    assert_contains(text, ": conv + silu + head_norm");
    assert_contains(text, ": sigmoid + gate\n");
    tine_model_free(model);
}

static bool stop_after_the_start(double fraction, void *user) {
    *(double *)user = fraction;
    return fraction == 0;
}

static void a_load_can_be_cancelled(void **state) {
    double reached = -1;
    tine_load_options options = options_for(state);
    options.on_progress = stop_after_the_start;
    options.user = &reached;
    tine_model *model = NULL;
    assert_int_equal(try_load(&model, &options, "{}", NULL), TINE_CANCELLED);
    assert_true(!model && reached > 0);
}

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(the_context_is_never_cut_silently, &device),
        cmocka_unit_test_prestate(settings_come_from_the_request_then_the_checkpoint, &device),
        cmocka_unit_test_prestate(a_bad_request_is_refused_by_name, &device),
        cmocka_unit_test_prestate(a_chat_runs_unless_it_holds_an_image, &device),
        cmocka_unit_test_prestate(a_crowd_gets_what_each_would_alone, &device),
        cmocka_unit_test_prestate(running_a_step_ahead_changes_no_answer, &device),
        cmocka_unit_test_prestate(a_failed_device_ends_every_request_with_the_cause, &device),
        cmocka_unit_test_prestate(open_streams_advance_together, &device),
        cmocka_unit_test_prestate(min_tokens_holds_off_the_end, &device),
        cmocka_unit_test_prestate(a_prompt_scores_as_it_was_sampled, &device),
        cmocka_unit_test_prestate(polling_never_computes, &device),
        cmocka_unit_test_prestate(a_long_prompt_stalls_nobody_and_cancels_within_a_step, &device),
        cmocka_unit_test_prestate(the_fusions_are_listed, &device),
        cmocka_unit_test_prestate(the_fusions_of_experts_and_recurrent_layers_are_listed, &device),
        cmocka_unit_test_prestate(a_load_can_be_cancelled, &device),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    choose_split(device);
    return failures + cmocka_run_group_tests(tests, NULL, NULL);
}
