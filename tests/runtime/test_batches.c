/* Embedding and scoring: inputs that are packed, chunked, shared, dropped and refused, against the
 * same inputs alone and whole. */
#include <math.h>
#include <pthread.h>

#include "base/random.h"
#include "runtime/machines.h"
#include "runtime/model.h"
#include "support/device_test.h"
#include "support/failing_memory.h"
#include "support/scratch.h"

enum {
    WIDTH = 32,
    CONTEXT = 160,
    CHUNK = 48,
    INPUTS = 12,
    THREADS = 3,
};

#define SIZES                                                                                      \
    "\"vocab_size\": 203, \"hidden_size\": 32, \"intermediate_size\": 40, \"num_hidden_layers\": " \
    "2,"                                                                                           \
    " \"num_attention_heads\": 2, \"max_position_embeddings\": 160, \"dtype\": \"bfloat16\"}"
#define DECODER "\"num_key_value_heads\": 1, \"head_dim\": 16, " SIZES
#define CLASSIFIER "\"architectures\": [\"XForSequenceClassification\"], \"num_labels\": 1, "

typedef struct family {
    const char *config;
    const char *pooling; /* NULL: there is no pipeline */
} family;

static const family encoder = {"{\"model_type\": \"bert\", " SIZES, NULL};
static const family decoder = {"{\"model_type\": \"qwen3\", " DECODER, "lasttoken"};
static const family averaged = {"{\"model_type\": \"qwen3\", " DECODER, "mean"};
static const family windowed = {"{\"model_type\": \"mistral\", \"sliding_window\": 20, " DECODER,
                                "lasttoken"};
static const family hybrid = {
    "{\"model_type\": \"qwen3_5_text\", \"full_attention_interval\": 2, \"linear_key_head_dim\": 8,"
    " \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, \"linear_value_head_dim\": "
    "12, " DECODER,
    "lasttoken"};
static const family scorer = {"{\"model_type\": \"bert\", " CLASSIFIER SIZES, NULL};
static const family generator = {"{\"model_type\": \"qwen3\", " DECODER, NULL};

static const int32_t lengths[INPUTS] = {3, 160, 1, 47, 48, 49, 130, 65, 7, 20, 2, 30};
static int32_t tokens[CONTEXT + INPUTS + 1];
static tine_input inputs[INPUTS];
static tine_device device;

static tine_model *load_within(tn_machine machine, const family *kind, int32_t chunk,
                               int64_t bytes) {
    const tn_path folder = scratch_new();
    scratch_write(&folder, "config.json", kind->config);
    if (kind->pooling) {
        tn_path stage;
        char config[64];
        require(tn_path_join(&stage, folder.text, "pool", NULL) == TINE_OK);
        require(mkdir(stage.text, 0700) == 0);
        snprintf(config, sizeof config, "{\"pooling_mode\": \"%s\"}", kind->pooling);
        scratch_write(&stage, "config.json", config);
        scratch_write(&folder, "modules.json",
                      "[{\"type\": \"sentence_transformers.models.Transformer\"},"
                      " {\"type\": \"sentence_transformers.models.Pooling\", \"path\": \"pool\"}]");
    }
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    options.device = machine.rung ? TINE_DEVICE_AUTO : TINE_DEVICE_CUDA;
    options.random_weights = true;
    options.threads = 1;
    options.prefill_chunk = chunk;
    options.max_sequences = 4;
    options.memory_bytes = bytes;
    tine_model *model = NULL;
    tine_error error;
    require_ok(tn_model_load_on(&model, machine, folder.text, &options, &error));
    scratch_remove(&folder);
    return model;
}

static tine_model *load_on(tn_machine machine, const family *kind, int32_t chunk) {
    return load_within(machine, kind, chunk, 0);
}

static tine_model *load(const family *kind, int32_t chunk) {
    return load_on((tn_machine){.card = tn_backend_for(device)}, kind, chunk);
}

static tine_batch_request request_of(size_t first, size_t count) {
    return (tine_batch_request){sizeof(tine_batch_request), inputs + first, .input_count = count};
}

static tine_results embed(tine_model *model, size_t first, size_t count) {
    const tine_batch_request request = request_of(first, count);
    tine_results results;
    tine_error error;
    require_ok(tine_embed(&results, model, &request, &error));
    require(results.count == count && results.width == WIDTH);
    return results;
}

typedef struct vectors {
    float of[INPUTS][WIDTH];
} vectors;

static vectors embed_alone(const family *kind) {
    tine_model *model = load(kind, CONTEXT);
    vectors all;
    for (size_t i = 0; i < INPUTS; i++) {
        tine_results results = embed(model, i, 1);
        memcpy(all.of[i], results.numbers, sizeof all.of[i]);
        tine_results_free(&results);
    }
    tine_model_free(model);
    return all;
}

/* The same bits on `ref`, and elsewhere within the rounding of bfloat16. */
static bool agree(const tine_results *results, const vectors *alone, size_t first) {
    bool same = true;
    for (size_t i = 0; i < results->count; i++) {
        double distance = 0;
        double size = 0;
        for (size_t column = 0; column < WIDTH; column++) {
            const double expected = alone->of[first + i][column];
            distance += pow(results->numbers[i * WIDTH + column] - expected, 2);
            size += expected * expected;
        }
        same = same && size > 0 &&
               sqrt(distance / size) <= (device == TINE_DEVICE_REF ? 0 : 0.02) &&
               results->token_counts[i] == lengths[first + i];
    }
    return same;
}

static tine_batch *open_batch(tine_model *model, size_t first, size_t count) {
    const tine_batch_request request = request_of(first, count);
    tine_batch *batch = NULL;
    tine_error error;
    require_ok(tine_batch_open(&batch, NULL, model, &request, &error));
    return batch;
}

static tine_results poll_batch(tine_batch *batch) {
    tine_results results;
    tine_error error;
    require_ok(tine_batch_poll(&results, batch, &error));
    return results;
}

static tine_model_stats stats_of(tine_model *model) {
    tine_model_stats stats = {.size = sizeof stats};
    tine_model_get_stats(&stats, model);
    return stats;
}

TEST(batches_that_share_steps_get_what_each_input_gets_alone) {
    const family *kinds[] = {&encoder, &decoder, &averaged, &windowed, &hybrid};
    for (size_t kind = 0; kind < TN_COUNT(kinds); kind++) {
        const vectors alone = embed_alone(kinds[kind]);
        tine_model *model = load(kinds[kind], CHUNK);
        const size_t starts[] = {0, 5, 6, 8};
        tine_batch *batches[TN_COUNT(starts)];
        int64_t total = 0;
        for (size_t i = 0; i < TN_COUNT(starts); i++) {
            batches[i] = open_batch(model, starts[i], INPUTS - starts[i]);
            for (size_t input = starts[i]; input < INPUTS; input++) {
                total += lengths[input];
            }
        }
        assert_int_equal(stats_of(model).waiting, TN_COUNT(starts));
        while (tine_model_step(model)) {
        }
        for (size_t i = 0; i < TN_COUNT(starts); i++) {
            const tine_results results = poll_batch(batches[i]);
            assert_true(results.count == INPUTS - starts[i] && agree(&results, &alone, starts[i]));
            tine_batch_close(batches[i]);
        }
        assert_int_equal(stats_of(model).prompt_tokens, total);
        tine_model_free(model);
    }
}

TEST(a_step_takes_an_input_of_each_batch_in_turn) {
    tine_model *model = load(&encoder, CHUNK);
    tine_batch *batches[] = {open_batch(model, 8, 3), open_batch(model, 0, 1),
                             open_batch(model, 2, 1)};
    const size_t done[] = {2, 1, 1}; /* as a step has room for four */
    while (poll_batch(batches[0]).count == 0) {
        tine_model_step(model);
    }
    for (size_t i = 0; i < TN_COUNT(batches); i++) {
        assert_int_equal(poll_batch(batches[i]).count, done[i]);
        tine_batch_close(batches[i]);
    }
    tine_model_free(model);
}

TEST(a_short_query_passes_a_large_batch_and_one_that_leaves_frees_its_pages) {
    const family *kinds[] = {&encoder, &decoder};
    for (size_t kind = 0; kind < TN_COUNT(kinds); kind++) {
        const vectors alone = embed_alone(kinds[kind]);
        tine_model *model = load(kinds[kind], CHUNK);
        tine_batch *large = open_batch(model, 1, INPUTS - 1);
        tine_model_step(model);
        tine_batch *query = open_batch(model, 0, 1);
        while (poll_batch(query).count == 0) {
            tine_model_step(model);
        }
        assert_true(stats_of(model).steps <= 3 && poll_batch(large).count <= 2);
        assert_int_equal(stats_of(model).running, 1);
        tine_tuning_report *report = NULL;
        assert_int_equal(tine_model_tune(&report, model, NULL, NULL, NULL), TINE_INVALID_ARGUMENT);
        tine_batch_close(large);
        tine_batch_close(query);
        tine_results next = embed(model, 6, 2);
        assert_true(agree(&next, &alone, 6) && !tine_model_step(model));
        tine_results_free(&next);
        tine_model_free(model);
    }
}

typedef struct caller {
    pthread_t thread;
    tine_model *model;
    const vectors *alone;
    size_t first;
    bool agreed;
} caller;

static bool stop_midway(double fraction, void *user) {
    (void)user;
    return fraction == 0;
}

static void *cancel_and_embed(void *user) {
    caller *self = user;
    tine_batch_request request = request_of(self->first, INPUTS - self->first);
    tine_results results;
    request.on_progress = stop_midway;
    self->agreed = tine_embed(&results, self->model, &request, NULL) == TINE_CANCELLED;
    tine_model_describe(&(tine_model_info){.size = sizeof(tine_model_info)}, self->model);
    request.on_progress = NULL;
    self->agreed = self->agreed && tine_embed(&results, self->model, &request, NULL) == TINE_OK &&
                   agree(&results, self->alone, self->first);
    tine_results_free(&results);
    return NULL;
}

TEST(threads_share_a_device_that_runs_ahead) {
    const vectors alone = embed_alone(&decoder);
    tn_backend eager = *tn_backend_for(device);
    eager.steps_ahead = 1;
    tine_model *model = load_on((tn_machine){.card = &eager}, &decoder, CHUNK);
    caller callers[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        callers[i] = (caller){.model = model, .alone = &alone, .first = i};
        require(pthread_create(&callers[i].thread, NULL, cancel_and_embed, &callers[i]) == 0);
    }
    for (size_t i = 0; i < THREADS; i++) {
        require(pthread_join(callers[i].thread, NULL) == 0);
        assert_true(callers[i].agreed);
    }
    assert_true(stats_of(model).running + stats_of(model).waiting == 0);
    tine_model_free(model);
}

TEST(a_model_that_is_split_with_the_host_embeds_alike) {
    const family *kinds[] = {&encoder, &decoder};
    for (size_t kind = 0; kind < TN_COUNT(kinds); kind++) {
        const vectors alone = embed_alone(kinds[kind]);
        tn_machine machine = machine_for(device);
        machine.rung = 1 + (int32_t)kind;
        tine_model *model = load_on(machine, kinds[kind], CHUNK);
        assert_int_equal(model->placement.share_count, 2);
        tine_results results = embed(model, 0, INPUTS);
        assert_true(agree(&results, &alone, 0));
        tine_results_free(&results);
        tine_model_free(model);
    }
}

TEST(short_memory_shrinks_the_steps_and_keeps_the_context) {
    const vectors alone = embed_alone(&decoder);
    tn_backend roomy = *tn_backend_for(device);
    roomy.prefill_chunk = CHUNK;
    roomy.packed_chunk = 256;
    int64_t bytes = 0;
    for (int32_t chunk = roomy.packed_chunk; chunk >= 128; chunk /= 2) {
        tine_model *model = load_within((tn_machine){.card = &roomy}, &decoder, 0, bytes);
        const tine_model_info *info = &model->placement.info;
        assert_true(info->prefill_chunk <= chunk && info->context == CONTEXT);
        assert_true(bytes > 0 || info->prefill_chunk == chunk);
        tine_results results = embed(model, 0, INPUTS);
        assert_true(agree(&results, &alone, 0));
        assert_true(stats_of(model).device_bytes <= info->budget_bytes);
        bytes = info->needed_bytes - 1;
        tine_results_free(&results);
        tine_model_free(model);
    }
}

static void expect_refusal(tine_model *model, const tine_batch_request *request, bool scores,
                           tine_status status, size_t input, const char *message) {
    tine_results results;
    tine_error error;
    assert_int_equal((scores ? tine_score : tine_embed)(&results, model, request, &error), status);
    assert_true(results.failed_input == input && !results.numbers);
    assert_contains(error.message, message);
}

TEST(a_refusal_names_the_first_input_at_fault) {
    tine_model *model = load(&encoder, CHUNK);
    const tine_input given[] = {inputs[0],
                                {.tokens = tokens, .token_count = CONTEXT + 1},
                                {.tokens = (int32_t[]){203}, .token_count = 1},
                                {.tokens = tokens},
                                {.text = "no tokenizer", .text_length = 2},
                                {0}};
    const struct {
        tine_status status;
        const char *message;
    } expected[] = {
        {TINE_CONTEXT_EXCEEDED, "161 tokens"},  {TINE_INVALID_ARGUMENT, "id 203"},
        {TINE_INVALID_ARGUMENT, "no tokens"},   {TINE_IO_ERROR, "tokenizer.json"},
        {TINE_INVALID_ARGUMENT, "exactly one"},
    };
    tine_batch_request request = {sizeof request, given, TN_COUNT(given), .truncate = true};
    expect_refusal(model, &request, false, TINE_CONTEXT_EXCEEDED, 1, "160 tokens");
    for (size_t i = 0; i < TN_COUNT(expected); i++) {
        request.inputs++;
        request.input_count--;
        expect_refusal(model, &request, false, expected[i].status, 0, expected[i].message);
    }
    request = request_of(0, 1);
    request.dimensions = WIDTH + 1;
    expect_refusal(model, &request, false, TINE_INVALID_ARGUMENT, TINE_NO_INPUT, "from 1 to 32");
    tine_results none = embed(model, 0, 0);
    tine_results_free(&none);
    tine_model_free(model);
}

TEST(scored_ids_need_their_segments) {
    tine_model *model = load(&scorer, CHUNK);
    tine_batch_request request = request_of(0, 1);
    expect_refusal(model, &request, true, TINE_INVALID_ARGUMENT, 0, "segments");
    const tine_input pairs[] = {{.tokens = tokens, 3, .segments = (int32_t[]){0, 1, 1}},
                                {.tokens = tokens, 3, .segments = (int32_t[]){0, 0, 1}},
                                {.tokens = tokens, 3, .segments = (int32_t[]){0, 1, 2}}};
    request = (tine_batch_request){sizeof request, pairs, .input_count = 3};
    expect_refusal(model, &request, true, TINE_INVALID_ARGUMENT, 2, "segment 2");
    request.input_count = 2;
    tine_results results;
    tine_error error;
    require_ok(tine_score(&results, model, &request, &error));
    assert_true(results.width == 1 && results.numbers[0] != results.numbers[1]);
    tine_results_free(&results);
    tine_model_free(model);
}

TEST(a_model_does_only_its_own_task) {
    const tine_batch_request request = request_of(0, 1);
    tine_error error;
    tine_batch *batch = NULL;
    tine_model *model = load(&generator, CHUNK);
    expect_refusal(model, &request, false, TINE_INVALID_ARGUMENT, TINE_NO_INPUT,
                   "for generation, not for embedding");
    assert_int_equal(tine_batch_open(&batch, NULL, model, &request, NULL), TINE_INVALID_ARGUMENT);
    tine_model_free(model);

    model = load(&encoder, CHUNK);
    expect_refusal(model, &request, true, TINE_INVALID_ARGUMENT, TINE_NO_INPUT, "not for scoring");
    tine_request chat;
    tine_request_init(&chat, sizeof chat);
    assert_int_equal(tine_generate(model, &chat, NULL, NULL, &error), TINE_INVALID_ARGUMENT);
    assert_contains(error.message, "for embedding, not for generation");
    tine_session *session = NULL;
    assert_int_equal(tine_session_create(&session, model, NULL, NULL), TINE_INVALID_ARGUMENT);
    tine_model_clear_cache(model);
    char fusions[2048];
    tine_model_fusions(fusions, sizeof fusions, model, 8);
    assert_contains(fusions, "linear + bias + gelu");
    tine_model_free(model);
}

static tine_status fail_to_collect(const tn_sample **out, void *own, tine_error *error) {
    (void)out;
    (void)own;
    return TN_FAIL(error, TINE_DEVICE_ERROR, "the card fell out");
}

TEST(a_device_that_fails_fails_every_batch_from_then_on) {
    tn_backend failing = *tn_backend_for(device);
    failing.collect = fail_to_collect;
    tine_model *model = load_on((tn_machine){.card = &failing}, &encoder, CHUNK);
    tine_batch *batches[] = {open_batch(model, 1, 1), open_batch(model, 6, 1)};
    while (tine_model_step(model)) {
    }
    for (size_t i = 0; i < TN_COUNT(batches); i++) {
        assert_int_equal(tine_batch_poll(&(tine_results){0}, batches[i], NULL), TINE_DEVICE_ERROR);
        tine_batch_close(batches[i]);
    }
    const tine_batch_request request = request_of(0, 1);
    expect_refusal(model, &request, false, TINE_DEVICE_ERROR, TINE_NO_INPUT, "fell out");
    assert_int_equal(stats_of(model).steps, 1);
    tine_model_free(model);
}

TEST(a_failed_allocation_fails_only_its_call) {
    const vectors alone = embed_alone(&encoder);
    tine_model *model = load(&encoder, CHUNK);
    const tine_batch_request request = request_of(8, 3);
    tine_results results;
    long failing = 0;
    for (tine_status status = TINE_OUT_OF_MEMORY; status != TINE_OK; failing++) {
        allocations_left = failing;
        status = tine_embed(&results, model, &request, NULL);
        allocations_left = -1;
        require(status == TINE_OK || status == TINE_OUT_OF_MEMORY);
    }
    assert_true(failing > 4 && agree(&results, &alone, 8));
    tine_results_free(&results);
    tine_model_free(model);
}

int main(int argc, char **argv) {
    device = device_under_test(argc, argv);
    for (size_t i = 0; i < TN_COUNT(tokens); i++) {
        tokens[i] = (int32_t)(tn_random(0, i) % 203);
    }
    for (size_t i = 0; i < INPUTS; i++) {
        inputs[i] = (tine_input){.tokens = tokens + i, .token_count = lengths[i]};
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(batches_that_share_steps_get_what_each_input_gets_alone),
        cmocka_unit_test(a_step_takes_an_input_of_each_batch_in_turn),
        cmocka_unit_test(a_short_query_passes_a_large_batch_and_one_that_leaves_frees_its_pages),
        cmocka_unit_test(threads_share_a_device_that_runs_ahead),
        cmocka_unit_test(a_model_that_is_split_with_the_host_embeds_alike),
        cmocka_unit_test(short_memory_shrinks_the_steps_and_keeps_the_context),
        cmocka_unit_test(a_refusal_names_the_first_input_at_fault),
        cmocka_unit_test(scored_ids_need_their_segments),
        cmocka_unit_test(a_model_does_only_its_own_task),
        cmocka_unit_test(a_device_that_fails_fails_every_batch_from_then_on),
        cmocka_unit_test(a_failed_allocation_fails_only_its_call),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
