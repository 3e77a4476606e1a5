/* Models that are split between a card and its host, against the same models in one piece. */
#include "runtime/jobs.h"
#include "runtime/machines.h"
#include "runtime/model.h"
#include "support/device_test.h"
#include "support/scratch.h"

enum {
    LAYERS = 4,
    PROMPT = 67, /* crosses a page, the window and two chunks */
    POSITIONS = 9,
    BATCH = 3,
    ANSWER = 5,
};

#define SIZES                                                                                      \
    "\"vocab_size\": 203, \"hidden_size\": 44, \"num_hidden_layers\": 4, \"head_dim\": 10,"        \
    " \"intermediate_size\": 52, \"num_attention_heads\": 2, \"num_key_value_heads\": 1,"          \
    " \"max_position_embeddings\": 256, \"dtype\": \"bfloat16\""
#define ROUTES "\"num_experts\": 6, \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 28, "
#define GEMMA                                                                                      \
    "\"model_type\": \"gemma4_text\", \"layer_types\": [\"sliding_attention\","                    \
    " \"full_attention\", \"sliding_attention\", \"full_attention\"], \"sliding_window\": 34,"     \
    " \"global_head_dim\": 16, " SIZES

typedef struct family {
    const char *name;
    const char *config;
    bool has_tables; /* that are only looked up */
    bool routed;
    bool shares_kv; /* so attention ops are parted from their layers */
    tine_kv_type kv_type;
} family;

static const family families[] = {
    {"routed", "{\"model_type\": \"qwen3_moe\", " ROUTES SIZES "}", .has_tables = true,
     .routed = true},
    {"dense", "{\"model_type\": \"qwen3\", " SIZES "}", .has_tables = true},
    {"tied",
     "{\"model_type\": \"gpt2\", \"vocab_size\": 203, \"n_embd\": 44, \"n_head\": 2,"
     " \"n_layer\": 4, \"n_positions\": 256}",
     .routed = false},
    {"windowed",
     "{\"model_type\": \"gpt_oss\", \"num_local_experts\": 6,"
     " \"num_experts_per_tok\": 2, \"sliding_window\": 16, " SIZES "}",
     .has_tables = true, .routed = true},
    {"hybrid",
     "{\"model_type\": \"qwen3_5_moe_text\", \"full_attention_interval\": 2,"
     " \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2,"
     " \"linear_key_head_dim\": 8, \"linear_value_head_dim\": 12,"
     " \"shared_expert_intermediate_size\": 36, " ROUTES SIZES "}",
     .has_tables = true, .routed = true},
    {"shared KV",
     "{" GEMMA ", \"num_kv_shared_layers\": 2, \"hidden_size_per_layer_input\": 8,"
     " \"vocab_size_per_layer_input\": 203}",
     .has_tables = true, .shares_kv = true},
    {"two feed-forwards",
     "{" GEMMA ", \"hidden_size_per_layer_input\": 0, " ROUTES
     "\"enable_moe_block\": true, \"top_k_experts\": 2}",
     .routed = true},
    {"quantised",
     "{\"model_type\": \"qwen3_moe\", \"vocab_size\": 203, \"hidden_size\": 64, \"head_dim\": 32,"
     " \"num_hidden_layers\": 4, \"num_attention_heads\": 2, \"num_key_value_heads\": 1,"
     " \"num_experts\": 4, \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 32,"
     " \"max_position_embeddings\": 256, \"dtype\": \"bfloat16\","
     " \"quantization\": {\"bits\": 4, \"group_size\": 32}}",
     .has_tables = true, .routed = true, .kv_type = TINE_KV_INT8},
};

static tine_device device_of(void **state) {
    return *(tine_device *)*state;
}

static tine_load_options auto_options(void **state) {
    tine_load_options options = options_for(state);
    options.device = TINE_DEVICE_AUTO;
    options.threads = 2;
    return options;
}

static tine_status try_on(tine_model **out, tn_machine machine, const char *config,
                          const tine_load_options *options, tine_error *error) {
    const tn_path folder = scratch_new();
    scratch_write(&folder, "config.json", config);
    const tine_status status = tn_model_load_on(out, machine, folder.text, options, error);
    scratch_remove(&folder);
    return status;
}

static tine_model *load_on(tn_machine machine, const char *config, tine_load_options options) {
    tine_model *model = NULL;
    tine_error error;
    require_ok(try_on(&model, machine, config, &options, &error));
    return model;
}

static tine_model *load_kind(void **state, const family *kind, tine_device device, int32_t rung) {
    tn_machine machine = machine_for(device_of(state));
    machine.rung = rung;
    tine_load_options options = auto_options(state);
    options.device = device;
    options.kv_type = kind->kv_type;
    return load_on(machine, kind->config, options);
}

typedef struct trace {
    float logits[POSITIONS][VOCABULARY];
} trace;

/* After a prefill in chunks, and then through decode. */
static trace trace_of(tine_model *model) {
    job work;
    set_up(&work, model, 7, PROMPT + POSITIONS, 0);
    tine_session *session = session_of(model, work.prompt, PROMPT);
    trace out;
    tine_error error;
    for (int32_t i = 0; i < POSITIONS; i++) {
        require_ok(tine_session_logits(out.logits[i], VOCABULARY, session, &error));
        require_ok(tine_session_append(session, &work.prompt[PROMPT + i], 1, &error));
    }
    tine_session_release(session);
    return out;
}

static int rising(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The worst; but in a routed model a near tie may pick another expert, so there the median. */
static double typical(double *errors, size_t count, const family *kind) {
    for (size_t i = 0; i < count; i++) {
        errors[i] = isnan(errors[i]) ? INFINITY : errors[i];
    }
    qsort(errors, count, sizeof *errors, rising);
    return errors[kind->routed ? count / 2 : count - 1];
}

static leeway error_of(tine_model *model, const trace *expected, const family *kind) {
    const trace found = trace_of(model);
    double distances[POSITIONS];
    double widest[POSITIONS] = {0};
    for (int32_t i = 0; i < POSITIONS; i++) {
        distances[i] = distance_between(found.logits[i], expected->logits[i]);
        for (int32_t token = 0; token < VOCABULARY; token++) {
            widest[i] = fmax(widest[i], fabsf(found.logits[i][token] - expected->logits[i][token]));
        }
    }
    return (leeway){typical(distances, POSITIONS, kind), typical(widest, POSITIONS, kind)};
}

/* Of the logprobs of sequences that share their steps, and fill no bucket. */
static double batch_error(tine_model *model, tine_model *oracle, const family *kind) {
    job jobs[BATCH];
    tine_stream *streams[BATCH];
    tine_error error;
    for (int32_t i = 0; i < BATCH; i++) {
        set_up(&jobs[i], model, i, 3 + 13 * i, ANSWER);
        jobs[i].request.top_k = i == 1 ? 20 : 0;
        require_ok(tine_stream_open(&streams[i], model, &jobs[i].request, &error));
    }
    double errors[BATCH * ANSWER];
    for (int32_t i = 0; i < BATCH; i++) {
        assert_int_equal(read_to_the_end(&jobs[i], streams[i]), TINE_OK);
        tine_stream_close(streams[i]);
        const int32_t length = (int32_t)jobs[i].request.prompt.token_count;
        job scored;
        set_up(&scored, oracle, i, length + ANSWER, 0);
        memcpy(scored.prompt + length, jobs[i].tokens, ANSWER * sizeof *scored.prompt);
        scored.request.prompt_logprobs = true;
        run(&scored);
        require(scored.scored == length + ANSWER && jobs[i].count == ANSWER);
        for (int32_t j = 0; j < ANSWER; j++) {
            errors[i * ANSWER + j] = fabsf(scored.scores[length + j] - jobs[i].logprobs[j]);
        }
    }
    return typical(errors, TN_COUNT(errors), kind);
}

/* Twice the error of the card or the CPU alone, which the accuracy tests bound in turn. The card
 * that stands in rounds the heads that cross to bfloat16, which it does not do when it is alone. */
static leeway bound_for(void **state, const trace *expected, const family *kind) {
    const double rounding = device_of(state) == TINE_DEVICE_CPU && kind->shares_kv ? 0.05 : 0;
    leeway bound = {rounding, rounding};
    for (tine_device device = TINE_DEVICE_CPU; device <= TINE_DEVICE_CUDA; device++) {
        tine_model *whole = load_kind(state, kind, device, 0);
        const leeway own = error_of(whole, expected, kind);
        bound = (leeway){fmax(bound.logits, 2 * own.logits), fmax(bound.logprob, 2 * own.logprob)};
        tine_model_free(whole);
    }
    return bound;
}

static int32_t rungs_of(const family *kind) {
    return kind->has_tables + (kind->routed ? 2 : 1) * LAYERS;
}

/* Returns how many placements were out of bounds. */
static int32_t try_each_placement(void **state, const family *kind) {
    tine_model *oracle = load_kind(state, kind, TINE_DEVICE_REF, 0);
    const tine_model_info whole = info_of(oracle);
    const trace expected = trace_of(oracle);
    const leeway bound = bound_for(state, &expected, kind);
    print_message("%s: bounds %.5f and %.5f\n", kind->name, bound.logits, bound.logprob);
    int64_t last_bytes = whole.weight_bytes;
    int32_t failures = 0;
    for (int32_t rung = 1; rung <= rungs_of(kind); rung++) {
        tine_model *model = load_kind(state, kind, TINE_DEVICE_AUTO, rung);
        const tine_model_info info = info_of(model);
        print_message("  %-64s", info.on_cpu);
        const double logits = error_of(model, &expected, kind).logits;
        const double logprob = batch_error(model, oracle, kind);
        const bool within = logits <= bound.logits && logprob <= bound.logprob;
        print_message("logits %.5f, batch %.5f%s\n", logits, logprob, within ? "" : " WRONG");
        failures += !within;

        /* Only the norm that a router shares with its experts is held twice. */
        const int64_t twice = info.weight_bytes + info.cpu_weight_bytes - whole.weight_bytes;
        assert_in_range(twice, 0, info.cpu_expert_layers * whole.hidden_size * sizeof(float));
        assert_true(info.weight_bytes < last_bytes);
        last_bytes = info.weight_bytes;
        const int32_t steps = rung - kind->has_tables;
        const int32_t experts = kind->routed ? TN_MIN(steps, LAYERS) : 0;
        assert_int_equal(info.cpu_layers, steps - experts);
        assert_int_equal(info.cpu_expert_layers, kind->routed ? experts - info.cpu_layers : 0);
        for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
            const int32_t on_card = tn_part(&model->engine, 0)->program->store_widths[store];
            assert_int_equal(on_card + tn_part(&model->engine, 1)->program->store_widths[store],
                             oracle->engine.program->store_widths[store]);
        }
        tine_model_free(model);
    }
    tine_model_free(oracle);
    return failures;
}

static void every_placement_gives_the_logits_of_the_whole(void **state) {
    int32_t failures = 0;
    for (const family *kind = families; kind < families + TN_COUNT(families); kind++) {
        failures += try_each_placement(state, kind);
    }
    assert_int_equal(failures, 0);
}

typedef struct heard {
    char warning[1024];
    double progress;
    bool went_back;
} heard;

static void hear_warning(const char *message, void *user) {
    if (strstr(message, "CPU")) {
        snprintf(((heard *)user)->warning, sizeof((heard *)user)->warning, "%s", message);
    }
}

static bool hear_progress(double fraction, void *user) {
    heard *log = user;
    log->went_back = log->went_back || fraction < log->progress;
    log->progress = fraction;
    return true;
}

static void the_card_stays_within_a_budget_and_keeps_what_it_can(void **state) {
    const family *kind = &families[0];
    tine_load_options options = auto_options(state);
    options.max_sequences = 1;
    options.cache_bytes = 0;
    options.on_warning = hear_warning;
    options.on_progress = hear_progress;
    int32_t rung = 0;
    for (; rung <= rungs_of(kind); rung++) {
        heard log = {0};
        options.user = &log;
        tine_model *model = load_on(machine_for(device_of(state)), kind->config, options);
        job work;
        set_up(&work, model, 1, CONTEXT - 4, -1);
        run(&work);
        const tine_model_info info = info_of(model);
        const int64_t held = stats_of(model).device_bytes;
        print_message("budget %lld, held %lld, peak %lld: %s\n", (long long)options.memory_bytes,
                      (long long)held, (long long)info.peak_bytes, info.on_cpu);
        assert_true(work.status == TINE_OK && work.count == 4 && info.context == CONTEXT);
        assert_true(log.progress == 1 && !log.went_back);
        assert_int_equal(info.cpu_expert_layers + 2 * info.cpu_layers, TN_MAX(rung - 1, 0));
        assert_true((info.cpu_weight_bytes > 0) == (rung > 0));
        assert_true(rung == 0 ? !log.warning[0] : held <= options.memory_bytes);
        assert_contains(log.warning, info.on_cpu);
        options.memory_bytes = info.needed_bytes - 1;
        tine_model_free(model);
    }
    heard log = {0};
    options.user = &log;
    tine_model *model = NULL;
    const tine_status status =
        try_on(&model, machine_for(device_of(state)), kind->config, &options, NULL);
    assert_contains(log.warning, "using the CPU");
    if (device_of(state) != TINE_DEVICE_CUDA) {
        assert_int_equal(status, TINE_OUT_OF_MEMORY);
        return;
    }
    /* cuBLASLt's workspace is so large that the CPU has room for all in the same budget. */
    assert_int_equal(status, TINE_OK);
    assert_string_equal(info_of(model).device, "cpu");
    assert_true(info_of(model).needed_bytes <= options.memory_bytes);
    tine_model_free(model);
}

static void a_split_leaves_room_for_an_ample_context(void **state) {
    const char *config = "{\"model_type\": \"qwen3_moe\", \"vocab_size\": 203, \"head_dim\": 4,"
                         " \"hidden_size\": 64, \"num_hidden_layers\": 4, \"num_experts\": 32,"
                         " \"num_attention_heads\": 1, \"num_key_value_heads\": 1,"
                         " \"moe_intermediate_size\": 64, \"max_position_embeddings\": 40000}";
    tine_load_options options = auto_options(state);
    tine_model *model = load_on(machine_for(device_of(state)), config, options);
    const tine_model_info whole = info_of(model);
    tine_model_free(model);
    int32_t most_layers = 0;
    for (int32_t eighths = 7; eighths >= 3; eighths--) {
        options.memory_bytes = whole.work_bytes + whole.weight_bytes * eighths / 8;
        model = load_on(machine_for(device_of(state)), config, options);
        const tine_model_info info = info_of(model);
        assert_true(info.context >= 8192 && info.needed_bytes <= options.memory_bytes);
        assert_true(info.cpu_expert_layers >= most_layers && info.cpu_layers == 0);
        most_layers = info.cpu_expert_layers;
        tine_model_free(model);
    }
    assert_true(most_layers >= 3);
}

static int64_t host_free_bytes;

static void describe_small_host(tn_device_info *out, void *device) {
    (void)device;
    out->free_bytes = host_free_bytes;
}

static void what_cannot_fit_is_refused_with_the_cause(void **state) {
    const char *config = families[0].config;
    tn_machine machine = machine_for(device_of(state));
    tine_load_options options = auto_options(state);
    tine_model *model = load_on(machine, config, options);
    options.memory_bytes = info_of(model).needed_bytes - info_of(model).weight_bytes / 2;
    tine_model_free(model);
    tine_error error;
    tine_load_options on_card = options;
    on_card.device = TINE_DEVICE_CUDA;
    assert_int_equal(try_on(&model, machine, config, &on_card, &error), TINE_OUT_OF_MEMORY);
    assert_contains(error.message, "`auto` would split it");

    tn_backend small_host = *machine.host;
    small_host.describe = describe_small_host;
    machine.host = &small_host;
    host_free_bytes = 1 << 30;
    model = load_on(machine, config, options);
    host_free_bytes = info_of(model).cpu_weight_bytes / 2;
    tine_model_free(model);
    assert_int_equal(try_on(&model, machine, config, &options, &error), TINE_OUT_OF_MEMORY);
    assert_contains(error.message, "that the card has no room for does not fit on");
    assert_contains(error.message, small_host.name);
    assert_int_equal(try_on(&model, machine, config, &on_card, &error), TINE_OUT_OF_MEMORY);
    assert_null(strstr(error.message, "auto"));
}

static size_t host_keys_from(const tine_tuning_report *report, tine_choice_source source) {
    size_t count = 0;
    for (size_t i = 0; i < report->key_count; i++) {
        count += strstr(report->keys[i].key, " on=cpu") && report->keys[i].source == source;
    }
    return count;
}

static void each_side_is_tuned_and_measured(void **state) {
    if (is_exact(state)) {
        skip(); /* it has nothing to tune */
    }
    const family *kind = &families[0];
    const tn_path profiles = scratch_new();
    tn_machine machine = machine_for(device_of(state));
    machine.rung = 3;
    tine_load_options options = auto_options(state);
    options.profile_folder = profiles.text;
    options.tuning = TINE_TUNING_CACHED;
    options.max_sequences = options.timed_runs = 1;
    options.prefill_chunk = 4;
    tine_model *model = load_on(machine, kind->config, options);
    tine_tuning_report *report = NULL;
    tine_error error;
    require_ok(tine_model_tune(&report, model, NULL, NULL, &error));
    const size_t measured = host_keys_from(report, TINE_SOURCE_MEASURED);
    assert_true(measured > 0 && measured < report->key_count && report->step_count == 0);
    tine_tuning_report_free(report);
    tine_model *oracle = load_kind(state, kind, TINE_DEVICE_REF, 0);
    const trace expected = trace_of(oracle);
    assert_true(error_of(model, &expected, kind).logits <=
                bound_for(state, &expected, kind).logits);
    tine_model_free(oracle);
    tine_model_free(model);

    machine.rung = 1 + LAYERS; /* another placement, with no experts left on the card */
    model = load_on(machine, kind->config, options);
    require_ok(tine_model_tuning(&report, model, &error));
    assert_true(host_keys_from(report, TINE_SOURCE_PROFILE) >= measured);
    tine_tuning_report_free(report);
    char fusions[2048];
    tine_model_fusions(fusions, sizeof fusions, model, 1);
    assert_contains(fusions, "experts_up");
    assert_contains(fusions, "attention");
    tine_model_free(model);

    machine.rung = 1; /* the host has no matrix to measure */
    model = load_on(machine, kind->config, options);
    tine_speed_limit limit;
    require_ok(tine_model_speed_limit(&limit, model, 16, 16, 1, &error));
    assert_true(isfinite(limit.decode_tokens_per_second) && limit.decode_tokens_per_second > 0);
    tine_model_free(model);
    scratch_remove(&profiles);
}

#define CASE(name) cmocka_unit_test_prestate(name, &device)

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE(every_placement_gives_the_logits_of_the_whole),
        CASE(the_card_stays_within_a_budget_and_keeps_what_it_can),
        CASE(a_split_leaves_room_for_an_ample_context),
        CASE(what_cannot_fit_is_refused_with_the_cause),
        CASE(each_side_is_tuned_and_measured),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
