/* Requests through the public API, on a seeded model with no tokenizer. */
#include <pthread.h>

#include "base/memory.h"
#include "runtime/model.h"
#include "support/device_test.h"
#include "support/scratch.h"

enum {
    VOCABULARY = 203,
    CONTEXT = 256,
    CROWD = 12,
    SLOTS = 5,
};

/* LongRoPE, so that sequences which grow past 100 tokens are read again in mid-answer. */
static const char config[] =
    "{\"model_type\": \"phi3\", \"vocab_size\": 203, \"hidden_size\": 32, \"eos_token_id\": 5,"
    " \"intermediate_size\": 40, \"num_hidden_layers\": 2, \"num_attention_heads\": 4,"
    " \"num_key_value_heads\": 2, \"max_position_embeddings\": 256, \"dtype\": \"bfloat16\","
    " \"original_max_position_embeddings\": 100, \"rope_scaling\": {\"type\": \"longrope\","
    " \"short_factor\": [1, 1, 1, 1], \"long_factor\": [2, 3, 4, 5]}}";

static tine_load_options options_for(void **state) {
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    options.device = *(tine_device *)*state;
    options.random_weights = true;
    options.prefill_chunk = 24;
    options.max_sequences = SLOTS;
    return options;
}

static tine_status try_load(tine_model **out, const tine_load_options *options,
                            const char *generation_config, tine_error *error) {
    const tn_path folder = scratch_new();
    scratch_write(&folder, "config.json", config);
    scratch_write(&folder, "generation_config.json", generation_config);
    const tine_status status = tine_model_load(out, folder.text, options, error);
    scratch_remove(&folder);
    return status;
}

static tine_model *load(void **state, const char *generation_config) {
    const tine_load_options options = options_for(state);
    tine_model *model = NULL;
    tine_error error;
    require_ok(try_load(&model, &options, generation_config, &error));
    return model;
}

typedef struct job {
    tine_model *model;
    int32_t prompt[CONTEXT];
    tine_request request;
    int32_t cancel_after; /* events; 0: never */
    int32_t events;
    int32_t count;
    int32_t tokens[CONTEXT];
    float logprobs[CONTEXT];
    tine_finish finish;
    tine_status status;
    tine_error error;
} job;

static void set_up(job *work, tine_model *model, uint64_t seed, int32_t prompt, int32_t answer) {
    *work = (job){.model = model};
    for (int32_t i = 0; i < prompt; i++) {
        work->prompt[i] = (int32_t)(tn_random(seed, i) % VOCABULARY);
    }
    tine_request_init(&work->request, sizeof work->request);
    work->request.prompt = (tine_prompt){.tokens = work->prompt, .token_count = prompt};
    work->request.max_tokens = answer;
    work->request.seed = (int64_t)seed;
    work->request.ignore_eos = true;
    work->request.logprobs = 0;
}

static bool record(const tine_event *event, void *user) {
    job *work = user;
    if (event->kind == TINE_EVENT_TOKEN) {
        work->logprobs[work->count] = event->logprob;
        work->tokens[work->count++] = event->token;
    }
    work->finish = event->finish;
    return ++work->events != work->cancel_after;
}

static void *run(void *user) {
    job *work = user;
    work->count = work->events = 0;
    work->status = tine_generate(work->model, &work->request, record, work, &work->error);
    return NULL;
}

static bool same_answer(const job *a, const job *b) {
    return a->status == TINE_OK && b->status == TINE_OK && a->count == b->count &&
           memcmp(a->tokens, b->tokens, a->count * sizeof *a->tokens) == 0;
}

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
    scratch_write(&folder, "config.json", config);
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
    expect_refusal(&work, "messages[0].content[0] is of type \"image\"");
    tine_model_free(model);
}

/* Feeds the answer back as a prompt, so it holds even where a near tie went the other way. */
static void expect_as_alone(const job *work, bool exact) {
    const int32_t prompt = (int32_t)work->request.prompt.token_count;
    for (int32_t i = 0; i < work->count; i += 1 + i / 4) {
        job alone;
        set_up(&alone, work->model, work->request.seed, prompt, 1);
        memcpy(alone.prompt + prompt, work->tokens, i * sizeof *work->tokens);
        alone.request.prompt.token_count += i;
        const tine_logit_bias forced = {work->tokens[i], 100};
        alone.request.logit_bias = &forced;
        alone.request.logit_bias_count = exact ? 0 : 1;
        run(&alone);
        assert_int_equal(alone.tokens[0], work->tokens[i]);
        assert_true(fabsf(alone.logprobs[0] - work->logprobs[i]) <= (exact ? 0 : 0.01f));
    }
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
        expect_as_alone(work, *(tine_device *)*state == TINE_DEVICE_REF);
    }
    free(crowd);
}

static void a_crowd_gets_what_each_would_alone(void **state) {
    tine_model *model = load(state, "{}");
    expect_a_crowd_as_alone(state, model);
    tine_model_free(model);
}

/* Makes any device take a step before the last is collected, as a GPU does, and fail on cue. */
static struct {
    const tn_backend *inner;
    tn_backend outer;
    tn_sample samples[2][SLOTS];
    int submitted;
    int collected;
    int most_in_flight;
    int failing_step;
} ahead;

static tine_status submit_ahead(void *device, const tn_plan *plan, const tn_step *step,
                                tine_error *error) {
    if (ahead.submitted == ahead.failing_step) {
        return TN_FAIL(error, TINE_OUT_OF_MEMORY, "it fell off the bus");
    }
    const tn_sample *samples = NULL;
    TN_TRY(ahead.inner->submit(device, plan, step, error));
    TN_TRY(ahead.inner->collect(&samples, device, error));
    memcpy(ahead.samples[ahead.submitted++ % 2], samples, step->output_count * sizeof *samples);
    ahead.most_in_flight = TN_MAX(ahead.most_in_flight, ahead.submitted - ahead.collected);
    return TINE_OK;
}

static tine_status collect_behind(const tn_sample **out, void *device, tine_error *error) {
    (void)device;
    (void)error;
    *out = ahead.samples[ahead.collected++ % 2];
    return TINE_OK;
}

static tine_model *load_running_ahead(void **state, int failing_step) {
    tine_model *model = load(state, "{}");
    memset(&ahead, 0, sizeof ahead);
    ahead.failing_step = failing_step;
    ahead.inner = model->engine.backend;
    ahead.outer = *ahead.inner;
    ahead.outer.steps_ahead = 1;
    ahead.outer.submit = submit_ahead;
    ahead.outer.collect = collect_behind;
    model->engine.backend = &ahead.outer;
    return model;
}

static void running_a_step_ahead_changes_no_answer(void **state) {
    tine_model *model = load_running_ahead(state, -1);
    expect_a_crowd_as_alone(state, model);
    assert_int_equal(ahead.most_in_flight, 2);
    tine_model_free(model);
}

static void a_failed_device_ends_every_request_with_the_cause(void **state) {
    tine_model *model = load_running_ahead(state, 4);
    for (int turn = 0; turn < 2; turn++) {
        job work;
        set_up(&work, model, 1, 3, 20);
        run(&work);
        assert_int_equal(work.status, TINE_DEVICE_ERROR);
        assert_contains(work.error.message, "it fell off the bus");
        assert_int_equal(work.count, turn == 0 ? 3 : 0);
        ahead.failing_step = -1;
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
        expect_as_alone(&jobs[i], *(tine_device *)*state == TINE_DEVICE_REF);
    }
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
        cmocka_unit_test_prestate(a_load_can_be_cancelled, &device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
