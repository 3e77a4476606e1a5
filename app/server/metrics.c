/* Keeps histograms, and writes /metrics in Prometheus' text format. */
#include "server/metrics.h"

#include "server/routes.h"

static const double bounds[TN_HISTOGRAM_BOUNDS] = {
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
    0.5,    1,     2.5,    5,     10,   30,    60,   180, 600,
};

void tn_histogram_add(tn_histogram *histogram, double seconds) {
    size_t bucket = 0;
    while (bucket < TN_COUNT(bounds) && seconds > bounds[bucket]) {
        bucket++;
    }
    histogram->counts[bucket]++;
    histogram->sum += seconds;
}

typedef struct reading {
    const char *name; /* a counter's ends in _total */
    const char *help;
    double value;
} reading;

enum {
    READING_COUNT = 19
};

typedef struct readings {
    reading items[READING_COUNT];
} readings;

static readings read_model(tine_model *model) {
    tine_model_stats now = {.size = sizeof now};
    tine_model_get_stats(&now, model);
    return (readings){{
        {"requests_running", "Answers being computed.", now.running},
        {"requests_waiting", "Answers not yet started, or paused for memory.", now.waiting},
        {"kv_usage_ratio", "The share that answers hold of the fullest kind of KV.", now.kv_usage},
        {"kv_used_bytes", "KV that answers hold, with windows and states.", now.kv_used_bytes},
        {"kv_capacity_tokens", "Tokens of KV that the budget allows.", now.kv_capacity_tokens},
        {"kv_used_tokens", "Tokens of KV that answers hold.", now.kv_used_tokens},
        {"kv_resident_tokens", "Those, and the prefix cache's.", now.kv_resident_tokens},
        {"cache_entries", "Prefixes in the cache.", now.cache_entries},
        {"cache_bytes", "KV that only the prefix cache holds.", now.cache_bytes},
        {"device_bytes", "Weights, work, and the KV that has memory.", now.device_bytes},
        {"prompt_tokens_total", "Prompt tokens of answers that started.", now.prompt_tokens},
        {"cached_tokens_total", "Prompt tokens that the cache gave.", now.cached_tokens},
        {"generated_tokens_total", "Tokens generated.", now.generated_tokens},
        {"evicted_tokens_total", "Tokens evicted from the cache.", now.evicted_tokens},
        {"pauses_total", "Times that an answer was paused for memory.", now.pauses},
        {"steps_total", "Steps run.", now.steps},
        {"tower_runs_total", "Images that the vision tower has read.", now.tower_runs},
        {"tower_seconds_total", "Time that the vision tower has taken.", now.tower_seconds},
        {"image_bytes", "Host memory that the tower's results hold.", now.image_bytes},
    }};
}

static void write_heading(tn_buffer *out, const char *name, const char *type, const char *help) {
    tn_buffer_printf(out, "# HELP tine_%s %s\n# TYPE tine_%s %s\n", name, help, name, type);
}

/* Leaves the braces open for more labels. */
static void start_sample(tn_buffer *out, const char *name, const char *suffix, const char *model) {
    tn_buffer_printf(out, "tine_%s%s{model=", name, suffix);
    tn_json_quote(out, tn_str_of(model)); /* the same escapes, as a name has no control codes */
}

static void write_readings(tn_buffer *out, const tn_service *service, const readings *models) {
    for (size_t row = 0; row < READING_COUNT; row++) {
        const reading *first = &models[0].items[row];
        const bool counts = tn_str_ends_with(tn_str_of(first->name), tn_str_of("_total"));
        write_heading(out, first->name, counts ? "counter" : "gauge", first->help);
        for (size_t i = 0; i < service->engine_count; i++) {
            start_sample(out, first->name, "", service->engines[i].name);
            tn_buffer_printf(out, "} %.15g\n", models[i].items[row].value);
        }
    }
}

static void write_endings(tn_buffer *out, const tn_service *service) {
    static const char *const names[TN_ENDING_COUNT] = {"stop", "length", "cancelled", "error"};
    write_heading(out, "answers_total", "counter", "Answers, by how they ended.");
    for (size_t i = 0; i < service->engine_count; i++) {
        for (size_t ending = 0; ending < TN_ENDING_COUNT; ending++) {
            start_sample(out, "answers_total", "", service->engines[i].name);
            tn_buffer_printf(out, ",ending=\"%s\"} %lld\n", names[ending],
                             (long long)service->engines[i].metrics.endings[ending]);
        }
    }
}

static void write_histogram(tn_buffer *out, const char *name, const char *model,
                            const tn_histogram *histogram) {
    long long count = 0;
    for (size_t bucket = 0; bucket <= TN_COUNT(bounds); bucket++) {
        count += histogram->counts[bucket];
        start_sample(out, name, "_bucket", model);
        if (bucket < TN_COUNT(bounds)) {
            tn_buffer_printf(out, ",le=\"%g\"} %lld\n", bounds[bucket], count);
        } else {
            tn_buffer_printf(out, ",le=\"+Inf\"} %lld\n", count);
        }
    }
    start_sample(out, name, "_sum", model);
    tn_buffer_printf(out, "} %.15g\n", histogram->sum);
    start_sample(out, name, "_count", model);
    tn_buffer_printf(out, "} %lld\n", count);
}

static void write_histograms(tn_buffer *out, const tn_service *service) {
    static const struct {
        const char *name;
        const char *help;
        size_t offset;
    } rows[] = {
        {"time_to_first_token_seconds", "From a request's arrival to an answer's first token.",
         offsetof(tn_model_metrics, first_token)},
        {"time_between_tokens_seconds", "From one token of an answer to the next.",
         offsetof(tn_model_metrics, between_tokens)},
        {"answer_duration_seconds", "From a request's arrival to an answer's end.",
         offsetof(tn_model_metrics, duration)},
    };
    for (size_t row = 0; row < TN_COUNT(rows); row++) {
        write_heading(out, rows[row].name, "histogram", rows[row].help);
        for (size_t i = 0; i < service->engine_count; i++) {
            const tn_server_engine *engine = &service->engines[i];
            write_histogram(out, rows[row].name, engine->name,
                            (const void *)((const char *)&engine->metrics + rows[row].offset));
        }
    }
}

bool tn_route_metrics(tn_call *call) {
    const tn_service *service = call->service;
    tn_buffer *out = &call->output;
    call->content_type = "text/plain; version=0.0.4; charset=utf-8";
    write_heading(out, "ready", "gauge", "Whether requests are accepted.");
    tn_buffer_printf(out, "tine_ready %d\n", service->phase == TN_PHASE_SERVING);
    write_heading(out, "http_responses_total", "counter", "Responses; 499 if the client left.");
    for (size_t status = 0; status < TN_COUNT(service->responses); status++) {
        if (service->responses[status] > 0) {
            tn_buffer_printf(out, "tine_http_responses_total{status=\"%zu\"} %lld\n", status,
                             (long long)service->responses[status]);
        }
    }
    if (service->engine_count == 0) {
        return true;
    }
    readings *models = tn_call_alloc(call, service->engine_count, sizeof *models);
    if (!models) {
        return false;
    }
    for (size_t i = 0; i < service->engine_count; i++) {
        models[i] = read_model(service->engines[i].model);
    }
    write_readings(out, service, models);
    write_endings(out, service);
    write_histograms(out, service);
    return true;
}
