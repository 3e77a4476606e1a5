/* A back end's sample op against a slow oracle that sorts, on logits that the test dictates. */
#include <sys/mman.h>

#include "base/memory.h"
#include "kernels/compare.h"
#include "support/device_test.h"

enum {
    SLOTS = 3,
    PROMPT = 6,
    MOST_DRAWS = 64,
};

static const tn_sampling plain = {
    .temperature = 1, .top_p = 1, .repetition_penalty = 1, .logprobs = -1};

/* A model whose weight is zero, so that its logits are its bias. */
typedef struct fixed_model {
    int32_t count;
    float *logits;
    tn_program program;
    test_rig rig;
} fixed_model;

static void open_model(fixed_model *model, void **state, const float *logits, int32_t count) {
    FILE *file = tmpfile(); /* weights must lie in a mapped file */
    require(file && fwrite(logits, sizeof *logits, count, file) == (size_t)count && !fflush(file));
    model->count = count;
    model->logits = mmap(NULL, count * sizeof *logits, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    require(model->logits != MAP_FAILED && !fclose(file));
    tn_builder builder = {0};
    const int32_t width = 8;
    const tn_embed embed = tn_embed_of(seeded_table(&builder, count, width, TN_F32));
    const tn_weight bias = {
        count, 1, TN_F32, 0, 1, .parts = &(tn_weight_part){model->logits, TN_F32, .rows = count}};
    const int32_t zero = tn_build_weight(&builder, (tn_weight){.rows = count, .columns = width});
    tn_linear head = tn_linear_of(zero, tn_build_weight(&builder, bias));
    head.norm = seeded_norm(&builder, TN_NORM_RMS, width, TN_F32);
    head.gathers = true;
    tn_build_head(&builder, tn_build_embed(&builder, embed), head);
    tine_error error;
    require_ok(tn_build_finish(&model->program, &builder, &error));
    require_ok(rig_open(&model->rig, *(tine_device *)*state, NULL, 2, &error));
    require_ok(rig_prepare(&model->rig, &model->program,
                           (tn_limits){SLOTS, SLOTS, SLOTS, .context = 8192}, &error));
}

static void close_model(fixed_model *model) {
    rig_close(&model->rig);
    tn_program_free(&model->program);
    munmap(model->logits, model->count * sizeof(float));
}

static void start(test_rig *rig, int32_t slot, const tn_slot_setup *setup) {
    tine_error error;
    rig->lengths[slot] = 0;
    require_ok(rig->engine.backend->start_slot(rig->engine.device, slot, setup, &error));
}

static void submit(test_rig *rig, int32_t slots, int32_t token) {
    tine_error error;
    for (int32_t slot = 0; slot < slots; slot++) {
        rig_append(rig, slot, &token, 1, 0);
        rig_want(rig, 0, true);
    }
    require_ok(rig_submit(rig, &error));
}

/* Rows of one sequence score tokens 500, 501 and so on, with its one slot. */
static void submit_scored(test_rig *rig, int32_t slot) {
    tine_error error;
    rig_append(rig, slot, (int32_t[SLOTS]){0}, SLOTS, 0);
    for (int32_t row = 0; row < SLOTS; row++) {
        rig_want(rig, row, true);
        rig->outputs[row].scores = 1;
        rig->outputs[row].token = 500 + row;
    }
    require_ok(rig_submit(rig, &error));
}

static const tn_sample *collect(test_rig *rig) {
    tine_error error;
    const tn_sample *samples = NULL;
    require_ok(rig->engine.backend->collect(&samples, rig->engine.device, &error));
    return samples;
}

typedef struct ranked {
    int32_t token;
    double logit;
} ranked;

static int likeliest_first(const void *left, const void *right) {
    const ranked *a = left;
    const ranked *b = right;
    return a->logit != b->logit ? (a->logit < b->logit) - (a->logit > b->logit)
                                : a->token - b->token;
}

static void rank_adjusted(ranked *out, const fixed_model *model, const tn_slot_setup *setup) {
    const tn_sampling *sampling = &setup->sampling;
    for (int32_t token = 0; token < model->count; token++) {
        float logit = model->logits[token];
        int seen = 0;
        int answered = 0;
        for (int32_t i = 0; i < setup->bias_count; i++) {
            logit += setup->biases[i].token == token ? setup->biases[i].bias : 0;
        }
        for (int32_t i = 0; i < setup->token_count; i++) {
            seen += setup->tokens[i] == token;
            answered += setup->tokens[i] == token && i >= setup->prompt_count;
        }
        logit = !seen       ? logit
                : logit > 0 ? logit / sampling->repetition_penalty
                            : logit * sampling->repetition_penalty;
        logit -= answered ? sampling->presence_penalty + answered * sampling->frequency_penalty : 0;
        out[token] = (ranked){token, logit};
    }
    qsort(out, model->count, sizeof *out, likeliest_first);
}

/* How many of the ranked tokens survive the cuts. Equal logits stand or fall together. */
static int32_t count_kept(const ranked *order, int32_t count, const tn_sampling *sampling) {
    int32_t kept = sampling->top_k ? TN_MIN(sampling->top_k, count) : count;
    while (kept < count && order[kept].logit == order[kept - 1].logit) {
        kept++;
    }
    double total = 0;
    for (int32_t i = 0; i < kept; i++) {
        total += exp((order[i].logit - order[0].logit) / sampling->temperature);
    }
    double above = 0;
    for (int32_t i = 0; i < kept; i++) {
        const double weight = exp((order[i].logit - order[0].logit) / sampling->temperature);
        const bool new_level = i > 0 && order[i].logit != order[i - 1].logit;
        if (new_level && ((sampling->top_p < 1 && above >= sampling->top_p * total) ||
                          weight < sampling->min_p)) {
            return i;
        }
        above += weight;
    }
    return kept;
}

static int32_t oracle(const fixed_model *model, const tn_slot_setup *setup, int32_t position) {
    const tn_sampling *sampling = &setup->sampling;
    ranked *order = calloc(model->count, sizeof *order);
    require(order);
    rank_adjusted(order, model, setup);
    const int32_t kept = sampling->temperature > 0 ? count_kept(order, model->count, sampling) : 0;
    const uint64_t key = tn_noise_key(sampling->seed, position);
    int32_t winner = order[0].token;
    double best = -INFINITY;
    for (int32_t i = 0; i < kept; i++) {
        const double score = order[i].logit / sampling->temperature -
                             log(-log1p(-(double)tn_noise_uniform(key, order[i].token)));
        winner = score > best ? order[i].token : winner;
        best = fmax(best, score);
    }
    free(order);
    return winner;
}

/* Slots with different settings share each step, and each is fed its own last token. */
static void check_draws(fixed_model *model, const tn_sampling *settings, int32_t draws) {
    const tine_logit_bias biases[] = {{3, 2.5f}, {model->count - 1, 4}, {5, -INFINITY}};
    int32_t history[SLOTS][PROMPT + MOST_DRAWS];
    tn_slot_setup setups[SLOTS];
    for (int32_t slot = 0; slot < SLOTS; slot++) {
        memcpy(history[slot], (int32_t[PROMPT]){3, 9, 3, 11, 7, 7}, sizeof(int32_t[PROMPT]));
        setups[slot] = (tn_slot_setup){settings[slot], biases,     slot == 1 ? 3 : 0,
                                       history[slot],  PROMPT - 2, PROMPT};
        start(&model->rig, slot, &setups[slot]);
    }
    for (int32_t position = 0; position < draws; position++) {
        submit(&model->rig, SLOTS, position ? TN_TOKEN_SAMPLED : 7);
        const tn_sample *samples = collect(&model->rig);
        for (int32_t slot = 0; slot < SLOTS; slot++) {
            assert_int_equal(samples[slot].token, oracle(model, &setups[slot], position));
            history[slot][setups[slot].token_count++] = samples[slot].token;
        }
    }
}

static tn_sampling random_sampling(uint64_t seed) {
    static const float temperatures[] = {0, 0.25f, 1, 1.75f};
    static const int32_t top_ks[] = {0, 0, 1, 2, 5, 30, 700, 100000};
    static const float top_ps[] = {1, 1, 0.01f, 0.31f, 0.83f};
    static const float min_ps[] = {0, 0, 0.21f, 1};
    const bool penalised = tn_random(seed, 4) % 2;
    return (tn_sampling){
        .temperature = temperatures[tn_random(seed, 0) % TN_COUNT(temperatures)],
        .top_k = top_ks[tn_random(seed, 1) % TN_COUNT(top_ks)],
        .top_p = top_ps[tn_random(seed, 2) % TN_COUNT(top_ps)],
        .min_p = min_ps[tn_random(seed, 3) % TN_COUNT(min_ps)],
        .repetition_penalty = penalised && tn_random(seed, 5) % 2 ? 2 : 1,
        .presence_penalty = penalised && tn_random(seed, 6) % 2 ? 0.75f : 0,
        .frequency_penalty = penalised && tn_random(seed, 7) % 2 ? 0.375f : 0,
        .logprobs = -1,
        .seed = seed,
    };
}

/* Bell-shaped, in steps that are exact in float32 and that make some equal. */
static float *random_logits(int32_t count, int32_t steps, float center) {
    float *logits = calloc(count, sizeof *logits);
    require(logits);
    for (int32_t token = 0; token < count; token++) {
        logits[token] = center - 6;
        for (int term = 0; term < 3; term++) {
            logits[token] += (float)(tn_random(term, token) % (4 * steps)) / (float)steps;
        }
    }
    return logits;
}

static void draws_what_the_oracle_draws(void **state) {
    static const struct {
        int32_t count, steps, rounds, draws;
        float center;
    } sizes[] = {{37, 2, 40, 40, 0}, {1003, 4096, 20, 12, -9}, {151936, 65536, 3, 2, 3}};
    for (size_t i = 0; i < TN_COUNT(sizes); i++) {
        float *logits = random_logits(sizes[i].count, sizes[i].steps, sizes[i].center);
        fixed_model model;
        open_model(&model, state, logits, sizes[i].count);
        for (int32_t round = 0; round < sizes[i].rounds; round++) {
            tn_sampling settings[SLOTS];
            for (int32_t slot = 0; slot < SLOTS; slot++) {
                settings[slot] = random_sampling(i * 1000 + round * SLOTS + slot);
            }
            check_draws(&model, settings, sizes[i].draws);
        }
        close_model(&model);
        free(logits);
    }
}

/* The oracle shares the noise, so this alone shows that the noise gives the softmax. */
static void draws_in_proportion(void **state) {
    const float logits[] = {0, 1, 2, -1, 0.5f, -2, 1.5f, -INFINITY};
    const int32_t draws = 2000;
    fixed_model model;
    open_model(&model, state, logits, TN_COUNT(logits));
    for (int32_t slot = 0; slot < SLOTS; slot++) {
        tn_slot_setup setup = {.sampling = plain};
        setup.sampling.seed = slot;
        start(&model.rig, slot, &setup);
    }
    double counts[TN_COUNT(logits)] = {0};
    for (int32_t draw = 0; draw < draws; draw++) {
        submit(&model.rig, SLOTS, 0);
        const tn_sample *samples = collect(&model.rig);
        for (int32_t slot = 0; slot < SLOTS; slot++) {
            counts[samples[slot].token]++;
        }
    }
    double total = 0;
    for (size_t token = 0; token < TN_COUNT(logits); token++) {
        total += expf(logits[token]);
    }
    double chi_squared = 0;
    for (size_t token = 0; token < 7; token++) {
        const double expected = draws * SLOTS * expf(logits[token]) / total;
        chi_squared += pow(counts[token] - expected, 2) / expected;
    }
    assert_true(chi_squared < 22.46); /* the 99.9th percentile at six degrees of freedom */
    assert_true(counts[7] == 0);
    close_model(&model);
}

static void reports_raw_logprobs(void **state) {
    const int32_t count = 50257;
    float *logits = random_logits(count, 8, 0);
    ranked *order = calloc(count, sizeof *order);
    require(order);
    fixed_model model;
    open_model(&model, state, logits, count);
    rank_adjusted(order, &model, &(tn_slot_setup){.sampling = plain});
    double total = 0;
    for (int32_t token = 0; token < count; token++) {
        total += expf(logits[token]);
    }
    const int32_t listed[SLOTS] = {0, 1, TINE_MAX_TOP_LOGPROBS};
    for (int32_t slot = 0; slot < SLOTS; slot++) {
        tn_slot_setup setup = {plain, &(tine_logit_bias){17, 100}, .bias_count = 1};
        setup.sampling.temperature = 0.5f;
        setup.sampling.logprobs = listed[slot];
        start(&model.rig, slot, &setup);
    }
    submit(&model.rig, SLOTS, 0);
    const tn_sample *samples = collect(&model.rig);
    for (int32_t slot = 0; slot < SLOTS; slot++) {
        assert_int_equal(samples[slot].token, 17);
        assert_true(fabs(samples[slot].logprob - (logits[17] - log(total))) < 1e-4);
        for (int32_t i = 0; i < listed[slot]; i++) {
            assert_int_equal(samples[slot].top[i].token, order[i].token);
            assert_true(fabs(samples[slot].top[i].logprob - (order[i].logit - log(total))) < 1e-4);
        }
    }
    submit_scored(&model.rig, 1);
    samples = collect(&model.rig);
    for (int32_t row = 0; row < SLOTS; row++) {
        assert_true(samples[row].token == 500 + row && samples[row].top[0].token == order[0].token);
        assert_true(fabs(samples[row].logprob - (logits[500 + row] - log(total))) < 1e-4);
    }
    close_model(&model);
    free(order);
    free(logits);
}

static void reports_logits_that_are_no_numbers(void **state) {
    const float faults[] = {NAN, INFINITY};
    for (size_t i = 0; i < TN_COUNT(faults); i++) {
        float *logits = random_logits(1003, 8, 0);
        logits[1001] = faults[i];
        fixed_model model;
        open_model(&model, state, logits, 1003);
        for (int32_t slot = 0; slot < SLOTS; slot++) {
            tn_slot_setup setup = {.sampling = plain};
            setup.sampling.temperature = (float)slot;
            setup.sampling.top_p = slot == 2 ? 0.5f : 1;
            start(&model.rig, slot, &setup);
        }
        for (int32_t step = 0; step < 2; step++) {
            submit(&model.rig, SLOTS, step ? TN_TOKEN_SAMPLED : 1);
            const tn_sample *samples = collect(&model.rig);
            for (int32_t slot = 0; slot < SLOTS; slot++) {
                assert_int_equal(samples[slot].token, -1);
            }
        }
        tn_slot_setup scoring = {.sampling = plain};
        scoring.sampling.logprobs = 0;
        start(&model.rig, 0, &scoring);
        submit_scored(&model.rig, 0);
        assert_int_equal(collect(&model.rig)->token, -1);
        close_model(&model);
        free(logits);
    }
}

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(draws_what_the_oracle_draws, &device),
        cmocka_unit_test_prestate(draws_in_proportion, &device),
        cmocka_unit_test_prestate(reports_raw_logprobs, &device),
        cmocka_unit_test_prestate(reports_logits_that_are_no_numbers, &device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
