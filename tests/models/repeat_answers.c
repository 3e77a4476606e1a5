/* repeat_answers CONFIG DEVICE REPEATS (BATCH PROMPT CACHED)...: asks a model with seeded weights
 * the same requests again and again, through the public calls.
 *
 * For each three numbers it prints a line, with a hash for each repeat of every token and logprob
 * of BATCH answers. With CACHED at 1 the prompts are read once beforehand, and the repeats take
 * them from the prefix cache, which makes long ones cheap. */
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "support/rig.h"

enum {
    ANSWER_TOKENS = 6,
    FIRST_CASE = 4,
    CASE_WORDS = 3,
};

typedef struct repeated {
    int32_t batch;
    int32_t prompt;
    bool cached;
} repeated;

static int32_t number_in(const char *word) {
    return (int32_t)strtol(word, NULL, 10);
}

static repeated case_at(char **words) {
    return (repeated){number_in(words[0]), number_in(words[1]), number_in(words[2]) != 0};
}

static void mix(uint64_t *hash, tine_logprob entry) {
    uint32_t bits = 0;
    memcpy(&bits, &entry.logprob, sizeof bits);
    *hash = tn_random(*hash, (uint64_t)entry.token << 32 | bits);
}

static tine_status read_answer(uint64_t *hash, tine_stream *stream, tine_error *error) {
    for (int32_t tokens = 0; tokens < ANSWER_TOKENS;) {
        const tine_event *event = NULL;
        TN_TRY(tine_stream_next(&event, stream, error));
        if (event->kind != TINE_EVENT_TOKEN) {
            continue;
        }
        if (!isfinite(event->logprob)) { /* one NAN is much like another */
            return TN_FAIL(error, TINE_DEVICE_ERROR, "a logprob is %g", event->logprob);
        }
        tokens++;
        mix(hash, (tine_logprob){event->token, event->logprob});
        for (int32_t i = 0; i < event->top_logprob_count; i++) {
            mix(hash, event->top_logprobs[i]);
        }
    }
    return TINE_OK;
}

/* All streams are open before the first step, so every repeat has the same steps. The first is
 * greedy, and every second one samples. */
static tine_status ask(uint64_t *hash, tine_model *model, repeated sizes, const int32_t *tokens,
                       tine_error *error) {
    tine_stream *streams[RIG_MAX_SEQUENCES] = {0};
    tine_request request;
    tine_request_init(&request, sizeof request);
    request.max_tokens = ANSWER_TOKENS;
    request.ignore_eos = true;
    request.logprobs = TINE_MAX_TOP_LOGPROBS;
    request.top_p = 0.9F;
    tine_status status = TINE_OK;
    for (int32_t i = 0; i < sizes.batch && status == TINE_OK; i++) {
        request.prompt.tokens = tokens + (size_t)i * sizes.prompt;
        request.prompt.token_count = sizes.prompt;
        request.temperature = (float)(i % 2);
        request.seed = i;
        status = tine_stream_open(&streams[i], model, &request, error);
    }
    for (int32_t i = 0; i < sizes.batch && streams[i]; i++) {
        status = status == TINE_OK ? read_answer(hash, streams[i], error) : status;
        tine_stream_close(streams[i]);
    }
    return status;
}

static tine_status repeat(tine_model *model, repeated sizes, int32_t repeats, tine_error *error) {
    tine_model_info info = {.size = sizeof info};
    tine_model_describe(&info, model);
    const size_t count = (size_t)sizes.batch * sizes.prompt;
    int32_t *tokens = calloc(count, sizeof *tokens);
    if (!tokens) {
        return TN_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        tokens[i] = (int32_t)(tn_random(count, i) % (uint64_t)info.vocabulary_size);
    }
    tine_status status = sizes.cached ? ask(&(uint64_t){0}, model, sizes, tokens, error) : TINE_OK;
    for (int32_t i = 0; i < repeats && status == TINE_OK; i++) {
        uint64_t hash = 0;
        if (!sizes.cached) {
            tine_model_clear_cache(model);
        }
        status = ask(&hash, model, sizes, tokens, error);
        printf("%016llx ", (unsigned long long)hash);
    }
    putchar('\n');
    free(tokens);
    return status;
}

static tine_status run(tine_model **model, int argc, char **argv, tine_error *error) {
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    options.device = rig_device_named(argv[2]);
    options.random_weights = true;
    for (int word = FIRST_CASE; word < argc; word += CASE_WORDS) {
        const repeated sizes = case_at(argv + word);
        if (sizes.batch < 1 || sizes.batch > RIG_MAX_SEQUENCES || sizes.prompt < 1) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT, "a batch or a prompt is out of range");
        }
        options.max_sequences = TN_MAX(options.max_sequences, sizes.batch);
        options.context = TN_MAX(options.context, sizes.prompt + ANSWER_TOKENS);
    }
    TN_TRY(tine_model_load(model, argv[1], &options, error));
    for (int word = FIRST_CASE; word < argc; word += CASE_WORDS) {
        TN_TRY(repeat(*model, case_at(argv + word), number_in(argv[3]), error));
    }
    return TINE_OK;
}

int main(int argc, char **argv) {
    tine_error error = {TINE_INVALID_ARGUMENT,
                        "usage: CONFIG DEVICE REPEATS (BATCH PROMPT CACHED)..."};
    tine_model *model = NULL;
    const bool well_formed = argc > FIRST_CASE && (argc - FIRST_CASE) % CASE_WORDS == 0;
    const tine_status status = well_formed ? run(&model, argc, argv, &error) : error.status;
    if (status != TINE_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    tine_model_free(model);
    return (int)status;
}
