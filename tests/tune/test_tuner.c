/* The tuner, on a fake device with an injected clock. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/json.h"
#include "base/store.h"
#include "models/family.h"
#include "support/scratch.h"
#include "tune/fake_device.h"
#include "tune/state.h"

enum {
    LAYERS = 4,
    TUNED_OPS = 5 * LAYERS + 1,
};

static const char config[] =
    "{\"model_type\": \"llama\", \"vocab_size\": 4096, \"hidden_size\": 64, \"intermediate_size\": "
    "96, \"num_hidden_layers\": 4, \"num_attention_heads\": 2, \"max_position_embeddings\": 4096}";

typedef struct bench {
    tn_path folder;
    tn_path profiles;
    tn_checkpoint checkpoint;
    tn_architecture architecture;
    tine_load_options options;
    tn_limits limits;
    tn_engine engine;
    tn_tuner *tuner;
    tine_tuning_report *report;
    double seconds; /* that the last start took */
    int warnings;
    char warning[1024];
} bench;

static void note_warning(const char *message, void *user) {
    bench *test = user;
    test->warnings++;
    snprintf(test->warning, sizeof test->warning, "%s", message);
}

static int set_up(void **state) {
    bench *test = *state = calloc(1, sizeof *test);
    require(test);
    tine_error error;
    fake_reset();
    test->folder = scratch_new();
    scratch_write(&test->folder, "config.json", config);
    require_ok(tn_path_join(&test->profiles, test->folder.text, "cache/tine", &error));
    require_ok(tn_checkpoint_open(&test->checkpoint, test->folder.text, &error));
    require_ok(tn_architecture_build(&test->architecture, &test->checkpoint,
                                     (tn_build_options){.seeded = true}, &error));
    tine_load_options_init(&test->options, sizeof test->options);
    test->options.threads = 1;
    test->options.profile_folder = test->profiles.text;
    test->options.tuning_seconds = 100;
    test->options.on_warning = note_warning;
    test->options.user = test;
    test->limits = (tn_limits){.tokens = 8, .sequences = 2, .outputs = 2, .context = 500, {16}};
    return 0;
}

static void stop(bench *test) {
    tine_tuning_report_free(test->report);
    tn_engine_close(&test->engine);
    tn_tuner_free(test->tuner);
    test->report = NULL;
    test->tuner = NULL;
}

static int tear_down(void **state) {
    bench *test = *state;
    stop(test);
    tn_program_free(&test->architecture.program);
    tn_checkpoint_close(&test->checkpoint);
    scratch_remove(&test->folder);
    free(test);
    return 0;
}

static void refresh_report(bench *test, bool time_steps) {
    tine_error error;
    tine_tuning_report_free(test->report);
    require_ok(
        tn_tuner_report(&test->report, test->tuner, time_steps ? &(tn_listener){0} : NULL, &error));
    require(test->report->key_count > 0);
}

/* As a new process would. */
static void start(bench *test) {
    tine_error error;
    stop(test);
    test->warnings = 0;
    require_ok(tn_engine_open(&test->engine, &fake_backend, &(tn_device_options){0}, &error));
    const double before = fake.now;
    tn_engine_assign(&test->engine, &test->architecture.program, &test->limits);
    require_ok(tn_tuner_open(&test->tuner, &test->engine, &test->options, fake_clock, &error));
    require_ok(tn_engine_prepare(&test->engine, &error));
    require_ok(tn_tuner_start(test->tuner, &test->options, &error));
    test->seconds = fake.now - before;
    refresh_report(test, false);
}

static size_t count_keys(const bench *test, const char *family, tine_choice_source source) {
    size_t count = 0;
    for (size_t i = 0; i < test->report->key_count; i++) {
        const tine_tuning_key *key = &test->report->keys[i];
        count += key->source == source && (!family || strcmp(key->family, family) == 0);
    }
    return count;
}

static int launches_in_a_step(bench *test, int kernel, int32_t rows, int32_t depth) {
    tine_error error;
    tn_arena arena = {0};
    tn_step step;
    const tn_cast roles = tn_plain_cast(1, rows, depth);
    const int32_t items[TN_STORE_COUNT] = {tn_items_wanted(&test->engine, roles, TN_STORE_PAGES)};
    require_ok(tn_track_fill(&test->tuner->track, items, &error));
    require(tn_plain_step(&step, &arena, &test->engine, roles));
    fake.kernels[kernel].launches = 0;
    require_ok(tn_engine_submit(&test->engine, &step, &error));
    tn_arena_free(&arena);
    return fake.kernels[kernel].launches;
}

/* Every key has that source, and real steps of any size launch that kernel alone. */
static void expect_all(bench *test, tine_choice_source source, int kernel) {
    assert_int_equal(count_keys(test, NULL, source), test->report->key_count);
    for (int32_t rows = 1; rows <= test->limits.tokens; rows++) {
        assert_int_equal(launches_in_a_step(test, kernel, rows, 60 * rows), TUNED_OPS);
    }
}

static void a_first_start_measures_and_a_second_remembers(void **state) {
    bench *test = *state;
    start(test);
    expect_all(test, TINE_SOURCE_MEASURED, RIVAL);
    start(test);
    assert_true(test->seconds == 0 && test->warnings == 0);
    expect_all(test, TINE_SOURCE_PROFILE, RIVAL);
    assert_true(fake.kernels[RIVAL].warmed && !fake.kernels[THIRD].warmed);
    const tine_tuning_key *key = &test->report->keys[0];
    assert_true(key->fallback == USUAL && fabs(key->candidates[THIRD].seconds - 110e-6) < 1e-9);

    const size_t known = test->report->key_count;
    test->limits.tokens = 16;
    start(test);
    assert_int_equal(count_keys(test, NULL, TINE_SOURCE_PROFILE), known);
    assert_int_equal(count_keys(test, NULL, TINE_SOURCE_MEASURED), test->report->key_count - known);
}

static void cached_and_off_never_measure(void **state) {
    bench *test = *state;
    test->options.tuning = TINE_TUNING_CACHED;
    start(test);
    assert_true(test->seconds == 0 && !tn_path_exists(test->profiles.text));
    expect_all(test, TINE_SOURCE_ESTIMATE, USUAL);
    test->options.tuning = TINE_TUNING_STARTUP;
    start(test);
    test->options.tuning = TINE_TUNING_CACHED;
    start(test);
    expect_all(test, TINE_SOURCE_PROFILE, RIVAL);
    test->options.tuning = TINE_TUNING_OFF;
    start(test);
    assert_true(test->seconds == 0);
    expect_all(test, TINE_SOURCE_ESTIMATE, USUAL);
}

static void with_no_folder_only_an_explicit_startup_measures(void **state) {
    bench *test = *state;
    test->options.profile_folder = NULL;
    start(test);
    assert_true(test->seconds == 0);
    test->options.tuning = TINE_TUNING_STARTUP;
    start(test);
    expect_all(test, TINE_SOURCE_MEASURED, RIVAL);
}

static void the_budget_holds_and_no_family_starves(void **state) {
    static const char *const families[] = {"decode_attention", "batched_decode", "batched_prefill",
                                           "gate_up", "linear"};
    bench *test = *state;
    tine_load_options usual;
    tine_load_options_init(&usual, sizeof usual);
    test->options.tuning_seconds = usual.tuning_seconds;
    test->limits = (tn_limits){512, 16, 16, 4096, {1024}};
    fake.attention_slowdown = 10; /* far beyond its estimate, and first in line */
    start(test);
    assert_true(test->seconds > 1 && test->seconds <= 2);
    for (size_t i = 0; i < TN_COUNT(families); i++) {
        assert_true(count_keys(test, families[i], TINE_SOURCE_MEASURED) > 0);
    }
    const size_t left = count_keys(test, NULL, TINE_SOURCE_ESTIMATE);
    assert_true(left > 0);
    start(test);
    assert_true(test->seconds == 0 && count_keys(test, NULL, TINE_SOURCE_ESTIMATE) == left);
    tine_error error;
    require_ok(tn_tuner_measure_all(test->tuner, NULL, &error));
    start(test);
    assert_int_equal(count_keys(test, NULL, TINE_SOURCE_PROFILE), test->report->key_count);
}

/* Every op is as slow as any other, so those that each layer has cost a step most. */
static void a_short_budget_goes_to_the_costliest_keys(void **state) {
    bench *test = *state;
    fake.estimate = 4e-4; /* a run is one op, so no cheaper race fits where a costly one did not */
    test->options.tuning_seconds = 0.018;
    test->limits.sequences = test->limits.outputs = 8;
    test->limits.tokens = 64;
    start(test);
    assert_true(count_keys(test, "linear", TINE_SOURCE_MEASURED) > 0);
    for (size_t i = 0; i < test->report->key_count; i++) {
        const tine_tuning_key *key = &test->report->keys[i];
        if (strcmp(key->family, "linear") == 0 && key->source == TINE_SOURCE_MEASURED) {
            assert_true(tn_str_ends_with(tn_str_of(key->key), tn_str_of("rows=1")));
            assert_true(!strstr(key->key, "logits") && !strstr(key->key, "gathers"));
        }
    }
}

static void the_fallback_stays_within_the_margin_and_the_noise(void **state) {
    static const struct {
        double rival, jitter;
        int32_t margin;
        int winner;
    } cases[] = {
        {97.1e-6, 0, 300, USUAL}, {96.9e-6, 0, 300, RIVAL},  {96.9e-6, 0, 500, USUAL},
        {99.5e-6, 0, 0, RIVAL},   {90e-6, 6e-6, 300, USUAL}, {90e-6, 2e-6, 300, RIVAL},
    };
    bench *test = *state;
    test->options.profile_folder = NULL;
    test->options.tuning = TINE_TUNING_STARTUP;
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        fake.kernels[USUAL].jitter = fake.kernels[RIVAL].jitter = cases[i].jitter;
        fake.kernels[RIVAL].seconds = cases[i].rival;
        fake.kernels[THIRD].seconds = 1e-3;
        test->options.margin_basis_points = cases[i].margin;
        start(test);
        expect_all(test, TINE_SOURCE_MEASURED, cases[i].winner);
    }
}

static void a_wrong_or_failing_candidate_never_wins(void **state) {
    static const fake_fault faults[] = {FAKE_WRONG_ELEMENT, FAKE_WRITES_NOTHING, FAKE_NOT_A_NUMBER,
                                        FAKE_FAILS};
    static const float scales[] = {1e-6f, 1, 1e6f};
    bench *test = *state;
    test->options.profile_folder = NULL;
    test->options.tuning = TINE_TUNING_STARTUP;
    for (size_t i = 0; i < TN_COUNT(faults) * TN_COUNT(scales); i++) {
        const fake_fault fault = faults[i / TN_COUNT(scales)];
        fake.kernels[THIRD] = (fake_kernel){.seconds = 1e-6, .slowness = 3, .fault = fault};
        fake.output_scale = scales[i % TN_COUNT(scales)];
        start(test);
        expect_all(test, TINE_SOURCE_MEASURED, RIVAL);
        assert_contains(test->warning, "product kind=2 is left out");
        assert_int_equal(test->report->keys[0].candidates[THIRD].verdict,
                         fault == FAKE_FAILS ? TINE_VERDICT_FAILED : TINE_VERDICT_WRONG);
    }
}

static void a_hopeless_candidate_is_not_waited_for(void **state) {
    bench *test = *state;
    tine_error error;
    fake.kernels[THIRD] = (fake_kernel){.seconds = 3, .slowness = 3 / fake.estimate};
    test->options.tuning_seconds = 2;
    start(test);
    assert_true(test->seconds <= 2 && fake.kernels[THIRD].trials == 0);
    expect_all(test, TINE_SOURCE_MEASURED, RIVAL);
    require_ok(tn_tuner_measure_all(test->tuner, NULL, &error));
    refresh_report(test, false);
    assert_int_equal(fake.kernels[THIRD].trials, test->report->key_count);
    assert_true(test->report->keys[0].candidates[THIRD].seconds == 3);
}

static void a_stored_choice_that_breaks_gives_way(void **state) {
    bench *test = *state;
    start(test);
    test->options.tuning = TINE_TUNING_CACHED;
    fake.kernels[RIVAL].fault = FAKE_FAILS;
    start(test);
    expect_all(test, TINE_SOURCE_PROFILE, USUAL);
    assert_contains(test->warning, "it would not launch");
    fake.kernels[RIVAL].fault = FAKE_ABSENT;
    start(test);
    assert_contains(test->warning, "product kind=1, is not available");
    expect_all(test, TINE_SOURCE_ESTIMATE, USUAL);
}

static void runs_are_interleaved_rotated_and_sliced(void **state) {
    bench *test = *state;
    fake.estimate = 1;
    test->options.tuning_seconds = INFINITY;
    test->options.warmup_runs = 2;
    test->options.timed_runs = 9;
    fake.kernels[RIVAL].seconds = 100e-6;
    start(test);
    assert_int_equal(fake.kernels[THIRD].trials, test->report->key_count * (1 + 2 + 9));
    assert_true(fake.longest_streak <= 2);
    assert_int_equal(__builtin_popcountll(fake.weights_met), 4 * LAYERS + 1);
    assert_int_equal(fake.narrowest_slice, 512);
    assert_int_equal(fake.furthest_column, 4096);
}

static bool is_in_decode_layers(const tine_tuning_key *key) {
    const tn_str text = tn_str_of(key->key);
    const bool decodes = strstr(key->family, "decode") ||
                         tn_str_ends_with(text, tn_str_of("rows=1")) ||
                         tn_str_ends_with(text, tn_str_of("rows=2"));
    return decodes && !strstr(key->key, "gathers") && !strstr(key->key, "logits");
}

/* Alone, the rival is 20% faster than the fallback and the third kernel 5%. */
static void where_kernels_overlap_the_step_decides(void **state) {
    bench *test = *state;
    fake_backend.overlaps = true;
    fake.kernels[RIVAL].delay = 25e-6;
    fake.kernels[THIRD].seconds = 95e-6;
    start(test);
    size_t decided = 0;
    for (const tine_tuning_key *key = test->report->keys;
         key < test->report->keys + test->report->key_count; key++) {
        assert_int_equal(key->chosen, is_in_decode_layers(key) ? THIRD : RIVAL);
        if (key->chosen == THIRD) {
            assert_true(fabs(key->candidates[RIVAL].seconds - 105e-6) < 1e-9);
            decided++;
        }
    }
    assert_true(decided > 0);
}

static void a_decode_winner_must_hold_at_other_lengths(void **state) {
    bench *test = *state;
    test->options.profile_folder = NULL;
    test->options.tuning = TINE_TUNING_STARTUP;
    for (int i = 0; i < 4; i++) {
        const bool at_top = i % 2;
        fake_backend.overlaps = i / 2;
        fake.kernels[RIVAL].slow_length = at_top ? 512 : 257;
        start(test);
        for (const tine_tuning_key *key = test->report->keys;
             key < test->report->keys + test->report->key_count; key++) {
            const bool in_bucket = strstr(key->family, "decode") && strstr(key->key, "context=512");
            const bool among_layers = fake_backend.overlaps && is_in_decode_layers(key);
            const bool loses = in_bucket || (at_top && among_layers && strstr(key->key, "rows="));
            assert_int_equal(key->chosen, loses ? USUAL : RIVAL);
        }
    }
}

static void a_winner_that_slows_the_whole_step_is_dropped(void **state) {
    bench *test = *state;
    tine_error error;
    fake_backend.overlaps = true;
    for (int burdened = 0; burdened < 2; burdened++) {
        fake.kernels[RIVAL].burden = burdened ? 21e-6 : 19e-6;
        start(test);
        require_ok(tn_tuner_measure_all(test->tuner, NULL, &error));
        start(test);
        for (const tine_tuning_key *key = test->report->keys;
             key < test->report->keys + test->report->key_count; key++) {
            if (strstr(key->key, "rows=")) {
                const bool decodes = strstr(key->key, "rows=1") || strstr(key->key, "rows=2");
                assert_int_equal(key->chosen, burdened && decodes ? USUAL : RIVAL);
            }
        }
    }
}

static void an_executor_is_kept_where_a_whole_step_is_faster(void **state) {
    bench *test = *state;
    tine_error error;
    const double usual = TUNED_OPS * fake.kernels[RIVAL].seconds;
    for (int faster = 0; faster < 2; faster++) {
        fake.executor = (fake_kernel){.seconds = (faster ? 0.96 : 0.98) * usual};
        start(test);
        require_ok(tn_tuner_measure_all(test->tuner, NULL, &error));
        start(test);
        assert_int_equal(count_keys(test, "step", TINE_SOURCE_PROFILE), 2);
        fake.executor.launches = 0;
        assert_int_equal(launches_in_a_step(test, RIVAL, 1, 300), faster ? 0 : TUNED_OPS);
        assert_int_equal(launches_in_a_step(test, RIVAL, 2, 300), TUNED_OPS);
        assert_int_equal(fake.executor.launches, faster);
    }
    fake.executor.fault = FAKE_FAILS;
    assert_int_equal(launches_in_a_step(test, RIVAL, 1, 300), TUNED_OPS);
    assert_contains(test->warning, "it would not launch");
}

static void a_broken_stored_choice_does_not_stop_a_race_beside_it(void **state) {
    bench *test = *state;
    fake_backend.overlaps = true;
    start(test);
    start(test);
    fake.kernels[RIVAL].fault = FAKE_FAILS;
    tine_error error;
    require_ok(tn_tuner_measure_all(test->tuner, NULL, &error));
    refresh_report(test, false);
    expect_all(test, TINE_SOURCE_MEASURED, USUAL);
}

static void a_load_for_one_sequence_pays_for_no_costly_setup(void **state) {
    bench *test = *state;
    fake_product.setup_seconds = 1;
    start(test);
    test->limits.sequences = test->limits.outputs = 1;
    start(test);
    assert_false(fake.kernels[RIVAL].warmed);
    for (const tine_tuning_key *key = test->report->keys;
         key < test->report->keys + test->report->key_count; key++) {
        assert_int_equal(key->chosen, strstr(key->key, "heads=") ? RIVAL : USUAL);
    }
    test->limits.sequences = test->limits.outputs = 2;
    start(test);
    assert_true(fake.kernels[RIVAL].warmed);
    expect_all(test, TINE_SOURCE_PROFILE, RIVAL);
    fake_product.setup_seconds = 0.005;
    test->limits.sequences = test->limits.outputs = 1;
    start(test);
    expect_all(test, TINE_SOURCE_PROFILE, RIVAL);
}

static void whole_steps_are_timed_both_ways(void **state) {
    bench *test = *state;
    start(test);
    refresh_report(test, true);
    assert_int_equal(test->report->step_count, 3);
    for (size_t i = 0; i < test->report->step_count; i++) {
        assert_true(fabs(test->report->steps[i].untuned_seconds - TUNED_OPS * 100e-6) < 1e-9);
        assert_true(fabs(test->report->steps[i].tuned_seconds - TUNED_OPS * 80e-6) < 1e-9);
    }
    expect_all(test, TINE_SOURCE_MEASURED, RIVAL);
}

static void very_slow_steps_are_timed_twice_each_way(void **state) {
    bench *test = *state;
    start(test);
    fake.kernels[USUAL].burden = fake.kernels[RIVAL].burden = 1;
    refresh_report(test, true);
    assert_int_equal(fake.kernels[RIVAL].launches, 2 * test->report->step_count * TUNED_OPS);
}

static tn_buffer read_profile(const bench *test) {
    tine_error error;
    tn_str mapped;
    tn_buffer text = {0};
    require_ok(tn_file_map(&mapped, test->report->profile, &error));
    tn_buffer_append(&text, mapped);
    tn_file_unmap(&mapped);
    require(text.data);
    return text;
}

static void another_machine_or_build_is_a_miss(void **state) {
    bench *test = *state;
    start(test);
    for (int change = 0; change < 5; change++) {
        tn_buffer text = read_profile(test);
        const char *field = change == 0 ? "\"schema\": " : "\"build\": \"";
        char *value = strstr(text.data, field);
        require(value);
        value[strlen(field)] = change == 0 ? '7' : 'x';
        require(change > 1 || !tn_file_replace(test->report->profile, tn_buffer_str(&text), NULL));
        tn_buffer_free(&text);
        fake.software[0] += change == 2;
        fake.name[0] += change == 3;
        test->options.threads += change == 4;
        start(test);
        expect_all(test, TINE_SOURCE_MEASURED, RIVAL);
    }
}

static void a_damaged_profile_costs_only_the_tuning(void **state) {
    bench *test = *state;
    start(test);
    tn_buffer text = read_profile(test);
    const tn_str damaged[] = {
        tn_str_of(""),    {text.data, text.length / 2},
        tn_str_of("[1]"), tn_str_of("{\"identity\": 3, \"keys\": {\"linear\": [null]}}"),
        {"\0\xff", 2},
    };
    for (size_t i = 0; i < TN_COUNT(damaged); i++) {
        require(tn_file_replace(test->report->profile, damaged[i], NULL) == TINE_OK);
        start(test);
        expect_all(test, TINE_SOURCE_MEASURED, RIVAL);
        start(test);
        expect_all(test, TINE_SOURCE_PROFILE, RIVAL);
    }
    tn_buffer_free(&text);
}

/* A file in the folder's place cannot be written even by root. */
static void a_folder_that_cannot_be_written_costs_only_the_saving(void **state) {
    bench *test = *state;
    scratch_write(&test->folder, "cache", "");
    start(test);
    assert_contains(test->warning, "the tuning profile was not saved");
    expect_all(test, TINE_SOURCE_MEASURED, RIVAL);
    assert_int_equal(tn_tuner_measure_all(test->tuner, NULL, NULL), TINE_IO_ERROR);
}

static void a_kill_in_mid_write_leaves_the_old_profile(void **state) {
    bench *test = *state;
    start(test);
    const pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, 1000});
        signal(SIGXFSZ, SIG_DFL);
        test->limits.tokens = 16;
        start(test);
        _exit(0);
    }
    int outcome = 0;
    require(waitpid(child, &outcome, 0) == child);
    assert_true(WIFSIGNALED(outcome) && WTERMSIG(outcome) == SIGXFSZ);
    start(test);
    expect_all(test, TINE_SOURCE_PROFILE, RIVAL);
}

/* Holds a start back until both processes have read the profile, by the pipes in `user`. */
static bool meet(double fraction, void *user) {
    int *ends = user;
    char byte = 0;
    (void)fraction;
    if (ends[0] >= 0) {
        require(write(ends[1], &byte, 1) == 1 && read(ends[0], &byte, 1) == 1);
        ends[0] = -1;
    }
    return true;
}

/* One has keys that the other lacks, and the other's short budget leaves some as estimates. */
static void two_processes_that_write_at_once_lose_nothing(void **state) {
    bench *test = *state;
    const tn_limits wide = {16, 2, 2, 256, {16}};
    const tn_limits deep = {4, 2, 2, 2048, {64}};
    test->options.on_warning = NULL;
    for (int round = 0; round < 10; round++) {
        int down[2];
        int up[2];
        require(pipe(down) == 0 && pipe(up) == 0);
        fake.software[0]++;
        const pid_t child = fork();
        int ends[] = {child ? up[0] : down[0], child ? down[1] : up[1]};
        test->options.on_progress = meet;
        test->options.user = ends;
        test->options.tuning = TINE_TUNING_STARTUP;
        test->options.tuning_seconds = child && round % 2 ? 0.1 : 100;
        test->limits = child ? deep : wide;
        start(test);
        if (child == 0) {
            _exit(0);
        }
        require(waitpid(child, NULL, 0) == child);
        close(down[0]), close(down[1]), close(up[0]), close(up[1]);
        const size_t measured = count_keys(test, NULL, TINE_SOURCE_MEASURED);
        test->options.user = NULL;
        test->options.tuning = TINE_TUNING_CACHED;
        start(test);
        assert_true(count_keys(test, NULL, TINE_SOURCE_PROFILE) >= measured);
        test->limits = wide;
        start(test);
        assert_int_equal(count_keys(test, NULL, TINE_SOURCE_PROFILE), test->report->key_count);
    }
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(a_first_start_measures_and_a_second_remembers),
        CASE(cached_and_off_never_measure),
        CASE(with_no_folder_only_an_explicit_startup_measures),
        CASE(the_budget_holds_and_no_family_starves),
        CASE(a_short_budget_goes_to_the_costliest_keys),
        CASE(the_fallback_stays_within_the_margin_and_the_noise),
        CASE(a_wrong_or_failing_candidate_never_wins),
        CASE(a_hopeless_candidate_is_not_waited_for),
        CASE(a_stored_choice_that_breaks_gives_way),
        CASE(runs_are_interleaved_rotated_and_sliced),
        CASE(where_kernels_overlap_the_step_decides),
        CASE(a_decode_winner_must_hold_at_other_lengths),
        CASE(a_winner_that_slows_the_whole_step_is_dropped),
        CASE(an_executor_is_kept_where_a_whole_step_is_faster),
        CASE(a_broken_stored_choice_does_not_stop_a_race_beside_it),
        CASE(a_load_for_one_sequence_pays_for_no_costly_setup),
        CASE(whole_steps_are_timed_both_ways),
        CASE(very_slow_steps_are_timed_twice_each_way),
        CASE(another_machine_or_build_is_a_miss),
        CASE(a_damaged_profile_costs_only_the_tuning),
        CASE(a_folder_that_cannot_be_written_costs_only_the_saving),
        CASE(a_kill_in_mid_write_leaves_the_old_profile),
        CASE(two_processes_that_write_at_once_lose_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
