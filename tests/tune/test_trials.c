/* What the tuner stages, for programs with any ops and stores. The fake device checks each step. */
#include <stdio.h>

#include "support/unit.h"
#include "tune/fake_device.h"
#include "tune/odd_programs.h"
#include "tune/stage.h"
#include "tune/tuner.h"

enum {
    ODD_PROGRAMS = 150,
    LAYERS = 4,
    MOST_EXPERTS = 129,
    MOST_ROWS = 512,
    EXPERT_NUMBERS = 3 * MIXTURE_WIDTH * MIXTURE_INNER,
};

typedef struct session {
    tn_program program;
    tn_engine engine;
    tn_tuner *tuner;
    tine_tuning_report *report;
} session;

static void refuse_warning(const char *message, void *user) {
    (void)user;
    fail_msg("%s", message);
}

/* As `tine tune` does, on the session's program. */
static void tune(session *test, tn_limits limits) {
    tine_error error;
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    options.threads = 1;
    options.timed_runs = 2;
    options.on_warning = refuse_warning;
    require_ok(tn_engine_open(&test->engine, &fake_backend, &(tn_device_options){0}, &error));
    tn_engine_assign(&test->engine, &test->program, &limits);
    require_ok(tn_tuner_open(&test->tuner, &test->engine, &options, fake_clock, &error));
    require_ok(tn_engine_prepare(&test->engine, &error));
    require_ok(tn_tuner_measure_all(test->tuner, NULL, &error));
    require_ok(tn_tuner_report(&test->report, test->tuner, &(tn_listener){0}, &error));
}

static void end(session *test) {
    tine_tuning_report_free(test->report);
    tn_engine_close(&test->engine);
    tn_tuner_free(test->tuner);
    tn_program_free(&test->program);
}

/* Tight stores hold from one item to what a runtime would give; ample ones hold any bucket. */
static tn_limits odd_limits(uint64_t *seed, const tn_program *program, bool ample) {
    tn_limits limits = {.tokens = draw(seed, 1, 70)};
    limits.sequences = draw(seed, 1, TN_MIN(limits.tokens, 7));
    limits.outputs = draw(seed, limits.sequences, limits.tokens);
    limits.context = draw(seed, 0, 3) ? draw(seed, 200, 2500) : draw(seed, 2, 40);
    const int32_t page_tokens = fake_backend.page_tokens;
    const int32_t each[TN_STORE_COUNT] = {
        TN_DIVIDE_UP(limits.context, page_tokens),
        TN_DIVIDE_UP(program->window + limits.tokens, page_tokens) + 1, 1};
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const int32_t most = limits.sequences * each[store];
        const int32_t items = ample ? 4 * most : draw(seed, 1, draw(seed, 1, most));
        limits.items[store] = program->store_widths[store] > 0 ? items : 0;
    }
    return limits;
}

static void expect_distinct_keys(const tine_tuning_report *report) {
    for (const tine_tuning_key *a = report->keys; a < report->keys + report->key_count; a++) {
        for (const tine_tuning_key *b = report->keys; b < a; b++) {
            if (a->family == b->family && strcmp(a->key, b->key) == 0) {
                fail_msg("two problems are both %s %s", a->family, a->key);
            }
        }
    }
}

TEST(every_step_obeys_the_rules_and_every_key_is_its_own) {
    unsigned mixes = 0; /* of stores: a bit for each that has run among layers */
    for (uint64_t index = 0; index < ODD_PROGRAMS; index++) {
        uint64_t seed = index;
        fake_reset();
        fake_backend.overlaps = draw(&seed, 0, 3) > 0;
        fake_backend.page_tokens = 16 << draw(&seed, 0, 2);
        fake.estimate = draw(&seed, 0, 3) ? 2e-5 : 1; /* the latter brings slices and stand-ins */
        const bool ample = draw(&seed, 0, 2) == 0;
        session test = {.program = odd_program(&seed)};
        const tn_limits limits = odd_limits(&seed, &test.program, ample);
        tune(&test, limits);
        expect_distinct_keys(test.report);
        for (size_t i = 0; ample && i < test.report->key_count; i++) {
            assert_int_equal(test.report->keys[i].source, TINE_SOURCE_MEASURED);
        }
        assert_true(test.report->step_count >= (ample && limits.sequences > 1 ? 3 : 2));
        const int32_t *widths = test.program.store_widths;
        const int mix = (widths[0] > 0) + 2 * (widths[1] > 0) + 4 * (widths[2] > 0);
        mixes |= (unsigned)(fake.layer_trials > 0) << mix;
        end(&test);
    }
    assert_int_equal(mixes, 0xfe);
}

typedef struct problems {
    tn_problem *items;
    size_t count;
    size_t capacity;
} problems;

static tine_status note_problem(const tn_posing *posing, void *user, tine_error *error) {
    (void)error;
    problems *seen = user;
    require(TN_RESERVE(seen->items, seen->capacity, seen->count + 1));
    seen->items[seen->count++] = posing->problem;
    return TINE_OK;
}

/* A step on a program without full attention has no `pages` to look at. */
static tn_shape shape_of_any_step(uint64_t *seed, const tn_program *program,
                                  const tn_limits *limits) {
    int32_t pages[256];
    tn_step_sequence sequences[8];
    const int32_t stride = draw(seed, 1, 2);
    for (size_t i = 0; i < TN_COUNT(pages); i++) {
        pages[i] = (int32_t)i * stride;
    }
    tn_step step = {.sequence_count = draw(seed, 1, limits->sequences), .sequences = sequences};
    const int32_t longest = draw(seed, 1, limits->context);
    const int32_t most_rows = draw(seed, 0, 2) ? TN_MIN(limits->tokens, longest) : 1;
    for (int32_t i = 0; i < step.sequence_count; i++) {
        const int32_t room = limits->tokens - step.token_count - (step.sequence_count - 1 - i);
        const int32_t rows = draw(seed, 1, TN_MIN(room, most_rows));
        sequences[i] = (tn_step_sequence){step.token_count, rows, draw(seed, 0, longest - rows),
                                          .pages = program->store_widths[0] ? pages : NULL};
        step.token_count += rows;
    }
    step.output_count = draw(seed, 0, TN_MIN(step.token_count, limits->outputs));
    return tn_shape_of(&step, program, limits, fake_backend.page_tokens);
}

TEST(every_problem_that_a_step_poses_is_visited) {
    fake_reset();
    for (uint64_t index = 0; index < ODD_PROGRAMS; index++) {
        uint64_t seed = index;
        tn_program program = odd_program(&seed);
        const tn_limits given = odd_limits(&seed, &program, true);
        const tn_limits limits = tn_round_limits(&given);
        problems seen = {0};
        require(tn_visit_problems(&program, &limits, note_problem, &seen, NULL) == TINE_OK);
        for (int step = 0; step < 20; step++) {
            const tn_shape shape = shape_of_any_step(&seed, &program, &limits);
            for (const tn_op *op = program.ops; op < program.ops + program.op_count; op++) {
                const tn_problem problem = tn_problem_of(&program, op, &shape);
                bool found = problem.rows == 0;
                for (size_t i = 0; !found && i < seen.count; i++) {
                    found = tn_is_same_problem(&seen.items[i], &problem);
                }
                require(found);
            }
        }
        free(seen.items);
        tn_program_free(&program);
    }
}

static void note_longest(const tn_trial *trial, const float *scores, void *user) {
    (void)scores;
    int32_t *longest = user;
    if (trial->ops->kind == TN_OP_ATTENTION && trial->shape->decode) {
        *longest = TN_MAX(*longest, trial->step->sequences->position + 1);
    }
}

/* The fallback is fastest, so no winner is tried at other lengths. */
TEST(a_window_is_timed_full_on_no_more_pages_than_it_needs) {
    int32_t longest = 0;
    fake_reset();
    fake.kernels[USUAL].seconds = 1e-6;
    fake.on_trial = note_longest;
    fake.user = &longest;
    session test = {.program = mixture_program((mixture){1, 4, 2, .window = 512})};
    tune(&test, (tn_limits){1, 1, 1, 100000, {[TN_STORE_WINDOW_PAGES] = 512 / 64 + 1}});
    assert_true(longest > 512);
    assert_int_equal(test.report->steps[0].depth, 512);
    end(&test);
}

/* The limits are rounded up to 8 sequences and 256 rows, and the stores are not. */
TEST(whole_steps_shrink_to_the_stores) {
    fake_reset();
    session test = {.program = mixture_program((mixture){LAYERS, 4, 2, .window = 10})};
    tune(&test, (tn_limits){130, 5, 5, 4096, {[TN_STORE_WINDOW_PAGES] = 5}});
    require(test.report->step_count == 3);
    assert_int_equal(test.report->steps[1].sequences, 5);
    assert_int_equal(test.report->steps[1].depth, 511);
    end(&test);
    test = (session){.program = mixture_program((mixture){LAYERS, 4, 2, .window = 10})};
    tune(&test, (tn_limits){130, 1, 1, 4096, {[TN_STORE_WINDOW_PAGES] = 3}});
    assert_int_equal(test.report->steps[1].tokens, 192);
    end(&test);
}

/* What the trials of the experts problem with `rows` rows did, as the op's definition has it. */
typedef struct traffic {
    int32_t rows;
    int32_t staged_rows;
    int32_t reached;
    int32_t busiest;
    int32_t trials;
    int64_t clock;                     /* counts experts as they are read */
    int64_t read_at[64][MOST_EXPERTS]; /* by `up` weight, or 0 */
    int64_t soonest;                   /* that one was read again, in a timed run */
} traffic;

static void count_picks(int32_t counts[MOST_EXPERTS], const tn_experts *experts,
                        const float *scores, int32_t rows) {
    for (int32_t row = 0; row < rows; row++, scores += experts->routed + experts->shared) {
        for (int32_t expert = 0; expert < experts->routed; expert++) {
            int32_t ahead = 0;
            for (int32_t other = 0; other < experts->routed; other++) {
                ahead += scores[other] > scores[expert] ||
                         (scores[other] == scores[expert] && other < expert);
            }
            counts[expert] += ahead < experts->top_k;
        }
    }
}

static void note_traffic(const tn_trial *trial, const float *scores, void *user) {
    traffic *seen = user;
    if (trial->ops->kind != TN_OP_EXPERTS || trial->choices->problem.rows != seen->rows) {
        return;
    }
    int32_t counts[MOST_EXPERTS] = {0};
    count_picks(counts, &trial->ops->experts, scores, trial->step->token_count);
    int32_t reached = 0;
    int32_t busiest = 0;
    for (int32_t expert = 0; expert < MOST_EXPERTS; expert++) {
        reached += counts[expert] > 0;
        busiest = TN_MAX(busiest, counts[expert]);
    }
    require(seen->trials == 0 || (reached == seen->reached && busiest == seen->busiest));
    seen->staged_rows = trial->step->token_count;
    seen->reached = reached;
    seen->busiest = busiest;
    if (++seen->trials <= FAKE_KERNELS) { /* the checks, which must all have one input */
        return;
    }
    for (const tn_op *op = trial->ops; op < trial->ops + trial->op_count; op++) {
        require(op->experts.up < (int32_t)TN_COUNT(seen->read_at));
        seen->clock += reached;
        for (int32_t expert = 0; expert < MOST_EXPERTS; expert++) {
            int64_t *read_at = &seen->read_at[op->experts.up][expert];
            if (counts[expert] > 0) {
                seen->soonest =
                    *read_at ? TN_MIN(seen->soonest, seen->clock - *read_at) : seen->soonest;
                *read_at = seen->clock;
            }
        }
    }
}

static const tine_tuning_key *key_named(const session *test, const char *family, const char *text) {
    for (size_t i = 0; i < test->report->key_count; i++) {
        const tine_tuning_key *key = &test->report->keys[i];
        if (strcmp(key->family, family) == 0 && strcmp(key->key, text) == 0) {
            return key;
        }
    }
    fail_msg("there is no key %s %s", family, text);
    abort();
}

/* On 128 routed experts, of which a row picks 8, and a shared one. */
static void watch_experts(session *test, traffic *seen, int32_t rows, double estimate) {
    fake_reset();
    fake.estimate = estimate;
    fake.on_trial = note_traffic;
    fake.user = seen;
    *seen = (traffic){rows, .soonest = INT64_MAX};
    *test = (session){.program = mixture_program((mixture){LAYERS, 128, 8, .shared = 1})};
    tune(test, (tn_limits){MOST_ROWS, 4, 4, 1024, {64}});
    require(seen->trials > FAKE_KERNELS);
}

static void count_long_prefills(const tn_trial *trial, const float *scores, void *user) {
    (void)scores;
    const tn_problem *problem = &trial->choices->problem;
    *(int *)user += problem->op == TN_OP_ATTENTION && problem->rows == 2 && !problem->fragmented &&
                    problem->context >= 2048;
}

/* Two rows at the end of n tokens see 2n - 1 of them, and the stand-in has 1024. */
TEST(long_contexts_share_one_race_and_scale_its_times) {
    int trials[2] = {0};
    for (int longer = 0; longer < 2; longer++) {
        fake_reset();
        fake.estimate = 1;
        fake.on_trial = count_long_prefills;
        fake.user = &trials[longer];
        session test = {.program = mixture_program((mixture){1, 4, 2, .window = 0})};
        tune(&test, (tn_limits){2, 1, 1, longer ? 8192 : 2048, {128}});
        for (int32_t context = 2048; context <= test.engine.limits.context; context *= 2) {
            char text[128];
            snprintf(text, sizeof text,
                     "in=32 heads=2 kv_heads=1 head_size=8 page=64 kv_bits=16 causal batch=1 "
                     "queries=2 context=%d",
                     context);
            const tine_tuning_key *key = key_named(&test, "batched_prefill", text);
            assert_true(key->chosen == RIVAL && key->source == TINE_SOURCE_MEASURED);
            const double scale = (2 * 0.75 * context - 1) / (2 * 1024 - 1);
            assert_true(fabs(key->candidates[RIVAL].seconds - 80e-6 * scale) < 1e-9);
        }
        end(&test);
    }
    assert_true(trials[0] > 0 && trials[1] == trials[0]);
}

#define EXPERTS_KEY "experts=129 top_k=9 width=32 inner=64 format=bf16 silu"

/* The fake device reads 1e10 bytes a second, which bounds so few rows. */
TEST(few_rows_meet_cold_experts_and_the_limit_counts_those) {
    static const struct {
        int32_t rows;
        const char *family;
        const char *key;
        int32_t
            cold_steps; /* real steps that read as much as passes before an expert comes again */
    } cases[] = {
        {1, "experts", EXPERTS_KEY, 8},
        {2, "routing", EXPERTS_KEY " routes=32", 4},
        {8, "routing", EXPERTS_KEY " routes=128", 1},
    };
    static traffic seen;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        session test;
        watch_experts(&test, &seen, cases[i].rows, 3e-4);
        assert_true(seen.reached >= 4 * cases[i].rows + 4);
        assert_true(seen.soonest >= (int64_t)cases[i].cold_steps * LAYERS * seen.reached);
        const tine_tuning_key *key = key_named(&test, cases[i].family, cases[i].key);
        assert_int_equal(key->chosen, RIVAL);
        assert_int_equal(llround(key->limit_seconds * 1e10),
                         (seen.reached + 1) * EXPERT_NUMBERS * 2);
        end(&test);
    }
}

TEST(routing_is_skewed_and_a_stand_in_keeps_each_experts_rows) {
    static const struct {
        double estimate;
        int32_t reached;
    } cases[] = {{0.02, 128}, {0.08, 64}, {10, 16}};
    static traffic seen;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        session test;
        watch_experts(&test, &seen, MOST_ROWS, cases[i].estimate);
        const int32_t mean = MOST_ROWS * 8 / 128;
        assert_int_equal(seen.reached, cases[i].reached);
        assert_int_equal(seen.staged_rows * 8, mean * seen.reached);
        assert_in_range(seen.busiest, seen.reached > 16 ? 5 * mean / 2 : 3 * mean / 2, 5 * mean);
        const tine_tuning_key *key = key_named(&test, "routing", EXPERTS_KEY " routes=8192");
        assert_int_equal(llround(key->candidates[USUAL].seconds * 1e6), 100 * 128 / seen.reached);
        end(&test);
    }
}

TEST(programs_that_never_decode_are_tuned_on_whole_sequences) {
    for (uint64_t index = 0; index < 24; index++) {
        uint64_t seed = index;
        const role kind = (role)(index % DECODER);
        fake_reset();
        fake_backend.overlaps = true;
        fake.estimate = draw(&seed, 0, 1) ? 2e-5 : 1;
        session test = {.program = program_in_role(kind)};
        tn_limits limits = odd_limits(&seed, &test.program, true);
        limits.tokens = kind != EMBEDDING_DECODER && index % 2 ? 3000 : limits.tokens;
        tune(&test, limits);
        expect_distinct_keys(test.report);
        for (size_t i = 0; i < test.report->key_count; i++) {
            assert_int_equal(test.report->keys[i].source, TINE_SOURCE_MEASURED);
            assert_null(strstr(test.report->keys[i].family, "decode"));
        }
        assert_int_equal(fake.layer_trials, 0);
        assert_true(test.report->step_count >= 2);
        end(&test);
    }
}

TEST(an_encoder_times_a_query_a_full_step_and_a_long_text) {
    fake_reset();
    session test = {.program = program_in_role(ENCODER)};
    tune(&test, (tn_limits){1024, 64, 64, .context = 512});
    static const int32_t expected[][2] = {{1, 16}, {16, 64}, {1, 256}};
    require(test.report->step_count == TN_COUNT(expected));
    for (size_t i = 0; i < TN_COUNT(expected); i++) {
        const tine_step_timing *step = &test.report->steps[i];
        assert_true(step->sequences == expected[i][0] && step->tokens == expected[i][1]);
        assert_true(step->depth == 0 && step->tuned_seconds < step->untuned_seconds);
    }
    end(&test);
}

static void note_most_rows(const tn_trial *trial, const float *scores, void *user) {
    (void)scores;
    int32_t *most = user;
    *most = trial->ops->kind == TN_OP_TWO_WAY ? TN_MAX(*most, trial->step->token_count) : *most;
}

/* A quarter of the rows have a sixteenth of the pairs. */
TEST(a_large_image_is_timed_on_a_smaller_one) {
    int32_t most = 0;
    fake_reset();
    fake.estimate = 1;
    fake.on_trial = note_most_rows;
    fake.user = &most;
    session test = {.program = program_in_role(TOWER)};
    tune(&test, (tn_limits){4096, 1, 1024, .context = 4096});
    const tine_tuning_key *key = key_named(
        &test, "two_way", "in=32 heads=2 kv_heads=1 head_size=8 batch=1 queries=4096 context=4096");
    assert_int_equal(most, 1024);
    assert_int_equal(key->chosen, RIVAL);
    assert_int_equal(llround(key->candidates[RIVAL].seconds * 1e6), 16 * 80);
    end(&test);
}

TEST(feed_ops_add_no_keys_and_no_trials) {
    size_t keys[2];
    int trials[2];
    for (int pictured = 0; pictured < 2; pictured++) {
        fake_reset();
        fake_backend.overlaps = true;
        fake.estimate = 2e-5;
        session test = {.program = program_in_role(pictured ? PICTURED_DECODER : DECODER)};
        tune(&test, (tn_limits){64, 4, 4, 512, {64}});
        keys[pictured] = test.report->key_count;
        trials[pictured] = fake.layer_trials;
        end(&test);
    }
    assert_int_equal(keys[1], keys[0]);
    assert_true(trials[0] > 0 && trials[1] == trials[0]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_step_obeys_the_rules_and_every_key_is_its_own),
        cmocka_unit_test(every_problem_that_a_step_poses_is_visited),
        cmocka_unit_test(a_window_is_timed_full_on_no_more_pages_than_it_needs),
        cmocka_unit_test(whole_steps_shrink_to_the_stores),
        cmocka_unit_test(long_contexts_share_one_race_and_scale_its_times),
        cmocka_unit_test(few_rows_meet_cold_experts_and_the_limit_counts_those),
        cmocka_unit_test(routing_is_skewed_and_a_stand_in_keeps_each_experts_rows),
        cmocka_unit_test(programs_that_never_decode_are_tuned_on_whole_sequences),
        cmocka_unit_test(an_encoder_times_a_query_a_full_step_and_a_long_text),
        cmocka_unit_test(a_large_image_is_timed_on_a_smaller_one),
        cmocka_unit_test(feed_ops_add_no_keys_and_no_trials),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
