/* Small seeded models with no tokenizer, and requests to them that record what they get. A `state`
 * is cmocka's, and points at the device under test. */
#ifndef TN_TESTS_JOBS_H
#define TN_TESTS_JOBS_H

#include "base/memory.h"
#include "base/random.h"
#include "tine.h"

enum {
    VOCABULARY = 203,
    END_TOKEN = 5,
    CONTEXT = 256,
    SLOTS = 5,
    CHUNK = 24,
};

typedef enum model_kind {
    MODEL_PLAIN,
    MODEL_WINDOWED,  /* with no other layers */
    MODEL_SHARED_KV, /* windowed and full layers, the last two of which write no KV */
    MODEL_HYBRID,
    MODEL_RECURRENT, /* with no other layers */
    MODEL_WIDE_WINDOW,
} model_kind;

/* For the loads that follow. At first it is the plain one. */
void choose_model(model_kind kind);
const char *chosen_config(void);

/* From now on, models on that device leave their first layer on its host: see machines.h. */
void choose_split(tine_device device);

/* From now on, models have these settings for their processor and its image processor. */
void choose_processor(const char *settings);

tine_load_options options_for(void **state);
tine_status try_load_config(tine_model **out, const tine_load_options *options, const char *config,
                            const char *generation_config, tine_error *error);
tine_status try_load(tine_model **out, const tine_load_options *options,
                     const char *generation_config, tine_error *error);
tine_model *load(void **state, const char *generation_config);
tine_model *load_with(const tine_load_options *options);
tine_model_info info_of(tine_model *model);
tine_model_stats stats_of(tine_model *model);

int32_t whole_pages(tine_model *model, int32_t tokens);
tine_session *session_of(tine_model *model, const int32_t *tokens, int32_t count);

/* Whether batching and caching must keep every bit. */
bool is_exact(void **state);

/* How far two sound runs of the same tokens may lie apart: twice the worst error that the device
 * shows against `ref` when it runs alone, which the accuracy tests bound in turn. 0 on `ref`. */
typedef struct leeway {
    double logits; /* relative L2 distance */
    double logprob;
} leeway;

leeway leeway_for(void **state);
double distance_between(const float *logits, const float *expected);

/* Makes any device take a step before the last is collected, as a GPU does, and fails one in
 * which a sequence writes what another uses. The step with that
 * number fails, once; -1: none does. For one model at a time. */
void run_ahead(tine_model *model, int failing_step);
int most_steps_in_flight(void);
int64_t rows_submitted(void);

typedef struct job {
    tine_model *model;
    int32_t prompt[CONTEXT];
    tine_request request;
    int32_t cancel_after; /* events; 0: never */
    int32_t events;
    int32_t count;
    int32_t tokens[CONTEXT];
    float logprobs[CONTEXT];
    int32_t scored;
    float scores[CONTEXT];
    int32_t cached;
    tine_finish finish;
    tine_status status;
    tine_error error;
} job;

/* A seeded prompt of that length, and an answer of that length with logprobs. */
void set_up(job *work, tine_model *model, uint64_t seed, int32_t prompt, int32_t answer);
bool record(const tine_event *event, void *user);
void *run(void *user);
tine_status read_to_the_end(job *work, tine_stream *stream);
bool same_answer(const job *a, const job *b);

/* Asks for one token, and returns how much of the prompt was cached. */
int32_t cached_for(tine_model *model, uint64_t seed, int32_t prompt, const char *scope);

/* Checks an answer with no penalties against requests that run alone on `model`. With a
 * tolerance of 0, the tokens must be the same too. */
void expect_as_alone(const job *work, tine_model *model, double tolerance);

#endif
