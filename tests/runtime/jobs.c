/* The small models and their requests. */
#include "runtime/jobs.h"

#include "runtime/machines.h"
#include "runtime/model.h"
#include "support/scratch.h"

#define SIZES                                                                                      \
    "\"vocab_size\": 203, \"hidden_size\": 32, \"eos_token_id\": 5, \"intermediate_size\": 40,"    \
    " \"num_attention_heads\": 4, \"num_key_value_heads\": 2, \"max_position_embeddings\": 256,"   \
    " \"dtype\": \"bfloat16\""
#define MISTRAL "\"model_type\": \"mistral\", \"num_hidden_layers\": 2, " SIZES
#define QWEN                                                                                       \
    "\"model_type\": \"qwen3_5_text\", \"num_hidden_layers\": 2, \"head_dim\": 8,"                 \
    " \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, \"linear_key_head_dim\": 8,"     \
    " \"linear_value_head_dim\": 12, " SIZES

static const char *const configs[] = {
    /* LongRoPE, so that sequences which grow past 100 tokens are read again in mid-answer. */
    [MODEL_PLAIN] =
        "{\"model_type\": \"phi3\", \"num_hidden_layers\": 2, " SIZES ","
        " \"original_max_position_embeddings\": 100, \"rope_scaling\": {\"type\":"
        " \"longrope\", \"short_factor\": [1, 1, 1, 1], \"long_factor\": [2, 3, 4, 5]}}",
    [MODEL_WINDOWED] = "{" MISTRAL ", \"sliding_window\": 16}",
    [MODEL_SHARED_KV] = "{\"model_type\": \"gemma4_text\", \"num_hidden_layers\": 4, " SIZES ","
                        " \"layer_types\": [\"sliding_attention\", \"full_attention\","
                        " \"sliding_attention\", \"full_attention\"], \"num_kv_shared_layers\": 2,"
                        " \"sliding_window\": 34, \"head_dim\": 4, \"global_head_dim\": 8,"
                        " \"hidden_size_per_layer_input\": 0}",
    [MODEL_HYBRID] = "{" QWEN ", \"full_attention_interval\": 2}",
    [MODEL_RECURRENT] = "{" QWEN ", \"full_attention_interval\": 3}",
    [MODEL_WIDE_WINDOW] = "{" MISTRAL ", \"sliding_window\": 210}",
};

static model_kind chosen;

void choose_model(model_kind kind) {
    static const char *const names[] = {"plain",  "windowed",  "shared KV",
                                        "hybrid", "recurrent", "wide window"};
    print_message("the %s model\n", names[kind]);
    chosen = kind;
}

static tine_device split_device;

void choose_split(tine_device device) {
    print_message(device == TINE_DEVICE_AUTO ? "not split\n" : "split with the host\n");
    split_device = device;
}

static const char *processor;

void choose_processor(const char *settings) {
    processor = settings;
}

static tine_status load_folder(tine_model **out, const char *folder, tine_load_options options,
                               tine_error *error) {
    if (split_device == TINE_DEVICE_AUTO || options.device != split_device) {
        return tine_model_load(out, folder, &options, error);
    }
    tn_machine machine = machine_for(split_device);
    machine.rung = chosen == MODEL_SHARED_KV ? 1 : 2; /* the others' tables come first */
    options.device = TINE_DEVICE_AUTO;
    return tn_model_load_on(out, machine, folder, &options, error);
}

const char *chosen_config(void) {
    return configs[chosen];
}

tine_load_options options_for(void **state) {
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    options.device = *(tine_device *)*state;
    options.random_weights = true;
    options.prefill_chunk = CHUNK;
    options.max_sequences = SLOTS;
    return options;
}

tine_status try_load_config(tine_model **out, const tine_load_options *options, const char *config,
                            const char *generation_config, tine_error *error) {
    const tn_path folder = scratch_new();
    scratch_write(&folder, "config.json", config);
    scratch_write(&folder, "generation_config.json", generation_config);
    if (processor) {
        scratch_write(&folder, "preprocessor_config.json", processor);
        scratch_write(&folder, "processor_config.json", processor);
    }
    const tine_status status = load_folder(out, folder.text, *options, error);
    scratch_remove(&folder);
    return status;
}

tine_status try_load(tine_model **out, const tine_load_options *options,
                     const char *generation_config, tine_error *error) {
    return try_load_config(out, options, configs[chosen], generation_config, error);
}

tine_model *load(void **state, const char *generation_config) {
    const tine_load_options options = options_for(state);
    tine_model *model = NULL;
    tine_error error;
    require_ok(try_load(&model, &options, generation_config, &error));
    return model;
}

tine_model *load_with(const tine_load_options *options) {
    tine_model *model = NULL;
    tine_error error;
    require_ok(try_load(&model, options, "{}", &error));
    return model;
}

tine_model_info info_of(tine_model *model) {
    tine_model_info info = {.size = sizeof info};
    tine_model_describe(&info, model);
    return info;
}

tine_model_stats stats_of(tine_model *model) {
    tine_model_stats stats = {.size = sizeof stats};
    tine_model_get_stats(&stats, model);
    return stats;
}

int32_t whole_pages(tine_model *model, int32_t tokens) {
    const int32_t page = info_of(model).page_tokens;
    return tokens / page * page;
}

tine_session *session_of(tine_model *model, const int32_t *tokens, int32_t count) {
    tine_session *session = NULL;
    tine_error error;
    require_ok(tine_session_create(&session, model, NULL, &error));
    require_ok(tine_session_append(session, tokens, count, &error));
    return session;
}

bool is_exact(void **state) {
    return *(tine_device *)*state == TINE_DEVICE_REF;
}

double distance_between(const float *logits, const float *expected) {
    double size = 0;
    double distance = 0;
    for (size_t i = 0; i < VOCABULARY; i++) {
        size += pow(expected[i], 2);
        distance += pow(expected[i] - logits[i], 2);
    }
    return sqrt(distance / size);
}

static void widen(leeway *out, tine_model *const models[2], uint64_t seed) {
    tine_session *sessions[2];
    float logits[2][VOCABULARY];
    tine_error error;
    for (int i = 0; i < 2; i++) {
        require_ok(tine_session_create(&sessions[i], models[i], NULL, &error));
    }
    for (int32_t position = 0; position < 60; position++) {
        const int32_t token = (int32_t)(tn_random(seed, position) % VOCABULARY);
        for (int i = 0; i < 2; i++) {
            require_ok(tine_session_append(sessions[i], &token, 1, &error));
            require_ok(tine_session_logits(logits[i], VOCABULARY, sessions[i], &error));
        }
        out->logits = fmax(out->logits, 2 * distance_between(logits[0], logits[1]));
        for (size_t i = 0; i < VOCABULARY; i++) {
            out->logprob = fmax(out->logprob, 2 * fabsf(logits[0][i] - logits[1][i]));
        }
    }
    tine_session_release(sessions[0]);
    tine_session_release(sessions[1]);
}

leeway leeway_for(void **state) {
    static leeway by_kind[TN_COUNT(configs)]; /* a test program has one device */
    leeway *measured = &by_kind[chosen];
    if (measured->logits == 0 && !is_exact(state)) {
        tine_load_options options = options_for(state);
        options.device = TINE_DEVICE_REF;
        tine_model *const models[] = {load(state, "{}"), load_with(&options)};
        for (uint64_t seed = 0; seed < 4; seed++) {
            widen(measured, models, seed);
        }
        tine_model_free(models[0]);
        tine_model_free(models[1]);
        print_message("leeway: %.4f of the logits, %.4f in a logprob\n", measured->logits,
                      measured->logprob);
    }
    return *measured;
}

static struct {
    const tn_backend *inner;
    tn_backend outer;
    const tn_program *program;
    tn_sample samples[2][64];
    int submitted;
    int collected;
    int most_in_flight;
    int failing_step;
    int64_t rows;
} ahead;

static bool uses_state(const tn_step_sequence *sequence, int32_t state, int32_t page_tokens) {
    bool uses =
        state == sequence->state_to || (sequence->position > 0 && state == sequence->state_from);
    for (int32_t row = 0; row < sequence->row_count; row++) {
        uses = uses || state == tn_snapshot_after(sequence, sequence->position + row, page_tokens);
    }
    return uses;
}

/* A device that runs sequences one after another would hide this. */
static bool writes_over(const tn_step_sequence *writer, const tn_step_sequence *other,
                        const tn_program *program) {
    const int32_t size = ahead.inner->page_tokens;
    const bool has_states = program->store_widths[TN_STORE_STATES] > 0;
    bool clash = has_states && uses_state(other, writer->state_to, size);
    for (int32_t at = writer->position; at < writer->position + writer->row_count; at++) {
        const int32_t snapshot = tn_snapshot_after(writer, at, size);
        clash = clash || (snapshot >= 0 && uses_state(other, snapshot, size));
        for (int32_t read = TN_MAX(other->position - program->window + 1, 0);
             program->window > 0 && read < other->position + other->row_count; read++) {
            clash = clash || writer->window_pages[at / size] == other->window_pages[read / size];
        }
    }
    return clash;
}

static tine_status submit_ahead(void *device, const tn_plan *plan, const tn_step *step,
                                tine_error *error) {
    if (ahead.submitted == ahead.failing_step) {
        ahead.failing_step = -1;
        return TN_FAIL(error, TINE_OUT_OF_MEMORY, "it fell off the bus");
    }
    for (int32_t i = 0; i < step->sequence_count; i++) {
        for (int32_t j = 0; j < step->sequence_count; j++) {
            if (i != j && writes_over(&step->sequences[i], &step->sequences[j], ahead.program)) {
                return TN_FAIL(error, TINE_DEVICE_ERROR, "sequence %d writes what %d uses", i, j);
            }
        }
    }
    ahead.rows += step->token_count;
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

void run_ahead(tine_model *model, int failing_step) {
    memset(&ahead, 0, sizeof ahead);
    ahead.failing_step = failing_step;
    ahead.inner = model->engine.backend;
    ahead.program = model->engine.program;
    ahead.outer = *ahead.inner;
    ahead.outer.steps_ahead = 1;
    ahead.outer.submit = submit_ahead;
    ahead.outer.collect = collect_behind;
    model->engine.backend = &ahead.outer;
}

int most_steps_in_flight(void) {
    return ahead.most_in_flight;
}

int64_t rows_submitted(void) {
    return ahead.rows;
}

void set_up(job *work, tine_model *model, uint64_t seed, int32_t prompt, int32_t answer) {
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

bool record(const tine_event *event, void *user) {
    job *work = user;
    if (event->kind == TINE_EVENT_TOKEN) {
        work->logprobs[work->count] = event->logprob;
        work->tokens[work->count++] = event->token;
    }
    if (event->kind == TINE_EVENT_PROMPT_TOKEN) {
        assert_int_equal(event->token, work->prompt[work->scored]);
        work->scores[work->scored++] = event->logprob;
    }
    work->cached = event->cached_tokens;
    work->finish = event->finish;
    return ++work->events != work->cancel_after;
}

void *run(void *user) {
    job *work = user;
    work->count = work->events = work->scored = 0;
    work->status = tine_generate(work->model, &work->request, record, work, &work->error);
    return NULL;
}

tine_status read_to_the_end(job *work, tine_stream *stream) {
    while (work->finish == TINE_FINISH_NONE) {
        const tine_event *event = NULL;
        const tine_status status = tine_stream_next(&event, stream, NULL);
        if (status != TINE_OK) {
            return status;
        }
        record(event, work);
    }
    return TINE_OK;
}

int32_t cached_for(tine_model *model, uint64_t seed, int32_t prompt, const char *scope) {
    job work;
    set_up(&work, model, seed, prompt, 1);
    work.request.cache_namespace = scope;
    run(&work);
    assert_int_equal(work.status, TINE_OK);
    return work.cached;
}

bool same_answer(const job *a, const job *b) {
    return a->status == TINE_OK && b->status == TINE_OK && a->count == b->count &&
           memcmp(a->tokens, b->tokens, a->count * sizeof *a->tokens) == 0;
}

/* Feeds the answer back as a prompt, so it holds even where a near tie went the other way. */
void expect_as_alone(const job *work, tine_model *model, double tolerance) {
    const bool exact = tolerance == 0;
    const int32_t prompt = (int32_t)work->request.prompt.token_count;
    for (int32_t i = 0; i < work->count; i += 1 + i / 4) {
        job alone;
        set_up(&alone, model, work->request.seed, prompt, 1);
        memcpy(alone.prompt, work->prompt, prompt * sizeof *work->prompt);
        memcpy(alone.prompt + prompt, work->tokens, i * sizeof *work->tokens);
        alone.request.prompt.token_count += i;
        const tine_logit_bias forced = {work->tokens[i], 100};
        alone.request.logit_bias = &forced;
        alone.request.logit_bias_count = exact ? 0 : 1;
        run(&alone);
        assert_int_equal(alone.tokens[0], work->tokens[i]);
        assert_true(fabsf(alone.logprobs[0] - work->logprobs[i]) <= tolerance);
    }
}
