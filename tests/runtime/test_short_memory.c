/* Requests and sessions with each of the library's allocations failing in turn. */
#include "runtime/jobs.h"
#include "support/failing_memory.h"
#include "support/unit.h"

enum {
    PROMPT = 40,
    ANSWER = 4,
};

/* `expected` has the answers for seeds 1 and 2. */
static void ask_twice_at_once(tine_model *model, const job expected[2]) {
    job jobs[2];
    tine_stream *streams[2];
    set_up(&jobs[0], model, 1, PROMPT, ANSWER);
    jobs[1] = jobs[0];
    tine_status status = tine_stream_open_many(streams, 2, model, &jobs[0].request, NULL);
    assert_true(status == TINE_OK || (status == TINE_OUT_OF_MEMORY && !streams[0] && !streams[1]));
    for (size_t i = 0; i < TN_COUNT(jobs) && streams[i]; i++) {
        status = read_to_the_end(&jobs[i], streams[i]);
        assert_true(status == TINE_OUT_OF_MEMORY || same_answer(&jobs[i], &expected[i]));
        tine_stream_close(streams[i]);
    }
}

/* Each call is made again if it fails, as it must then have changed nothing. */
#define INSIST(call) assert_true((call) == TINE_OK || (call) == TINE_OK)

static void sample_from_a_fork(tine_model *model, const job *expected) {
    tine_session *sessions[2];
    INSIST(tine_session_create(&sessions[0], model, "own", NULL));
    INSIST(tine_session_append(sessions[0], expected->prompt, PROMPT, NULL));
    for (int32_t i = 0; i < ANSWER; i++) {
        tine_logprob next = {-1, 0};
        INSIST(tine_session_fork(&sessions[1], sessions[0], NULL));
        INSIST(tine_session_sample(&next, sessions[1], &expected->request, NULL));
        assert_int_equal(next.token, expected->tokens[i]);
        tine_session_release(sessions[0]);
        sessions[0] = sessions[1];
    }
    tine_session_release(sessions[0]);
}

static void a_failed_allocation_fails_one_call_at_most(void **state) {
    tine_model *model = load(state, "{}");
    job expected[2];
    for (int64_t i = 0; i < 2; i++) {
        set_up(&expected[i], model, 1, PROMPT, ANSWER);
        expected[i].request.seed += i;
        run(&expected[i]);
    }
    assert_false(same_answer(&expected[0], &expected[1]));
    long failing = 0;
    for (bool failed = true; failed; failing++) {
        tine_model_clear_cache(model);
        allocations_left = failing;
        ask_twice_at_once(model, expected);
        sample_from_a_fork(model, &expected[0]);
        failed = allocations_left < 0;
        allocations_left = -1;
        assert_true(stats_of(model).kv_used_bytes == 0 && stats_of(model).sessions == 0);
    }
    assert_true(failing > 30);
    tine_model_free(model);
}

int main(void) {
    tine_device device = TINE_DEVICE_REF;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(a_failed_allocation_fails_one_call_at_most, &device),
    };
    int failures = 0;
    for (model_kind kind = MODEL_PLAIN; kind <= MODEL_HYBRID; kind++) {
        choose_model(kind);
        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }
    return failures;
}
