/* Requests with images: what is reused, that company and small steps change nothing, and where the
 * tower goes when memory is short. tests/models/test_towers.py checks the numbers themselves. */
#include <math.h>
#include <png.h>
#include <pthread.h>

#include "runtime/jobs.h"
#include "runtime/machines.h"
#include "runtime/model.h"
#include "support/device_test.h"
#include "support/failing_memory.h"
#include "support/scratch.h"

enum {
    IMAGE_TOKEN = 200,
    LEAD = 70, /* tokens before the first image: more than any page */
    ANSWER = 5,
    CROWD = 9,
    FEW_TOKENS = 576,
};

#define TEXT                                                                                       \
    "\"image_token_id\": 200, \"text_config\": {\"vocab_size\": 203, \"hidden_size\": 32,"         \
    " \"intermediate_size\": 40, \"num_hidden_layers\": 2, \"num_attention_heads\": 4,"            \
    " \"num_key_value_heads\": 2, \"head_dim\": 16, \"max_position_embeddings\": 512,"
#define TOWER                                                                                      \
    "\"vision_config\": {\"hidden_size\": 16, \"intermediate_size\": 24, \"patch_size\": 4,"
#define QWEN_TOWER                                                                                 \
    TOWER " \"depth\": 1, \"num_heads\": 2, \"out_hidden_size\": 32,"                              \
          " \"num_position_embeddings\": 16, \"deepstack_visual_indexes\": [0]}"
#define QWEN_PROCESSOR                                                                             \
    "{\"image_processor_type\": \"Qwen2VLImageProcessor\", \"patch_size\": 4, \"min_pixels\": 64}"

typedef struct family {
    const char *config;
    const char *processor;
    int32_t tokens; /* of an image of 48 by 96 pixels */
} family;

static const family deep = {"{\"model_type\": \"qwen3_vl\", " TEXT
                            " \"rope_parameters\": {\"mrope_section\": [4, 2, 2]}}, " QWEN_TOWER
                            "}",
                            QWEN_PROCESSOR, 72};

static const family hybrid = {
    "{\"model_type\": \"qwen3_5\", " TEXT " \"full_attention_interval\": 2,"
    " \"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, \"linear_key_head_dim\": 8,"
    " \"linear_value_head_dim\": 12}, " QWEN_TOWER "}",
    QWEN_PROCESSOR, 72};

/* Its images see ahead, and are longer than a chunk, a window and a page of `ref`. */
static const family windowed = {
    "{\"model_type\": \"gemma3\", \"mm_tokens_per_image\": 49, " TEXT
    " \"sliding_window\": 20, \"sliding_window_pattern\": 2}, " TOWER
    " \"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"image_size\": 56}}",
    "{\"image_processor_type\": \"Gemma3ImageProcessor\", \"image_seq_length\": 49,"
    " \"size\": {\"width\": 56, \"height\": 56}}",
    49};

static const family *chosen;

static tine_model *load_tower(const tine_load_options *options) {
    tine_model *model = NULL;
    tine_error error;
    require_ok(try_load_config(&model, options, chosen->config, "{}", &error));
    return model;
}

typedef struct picture {
    char file[1 << 15];
    size_t length;
} picture;

/* The bytes of its pixels depend on the seed alone, whatever its shape. */
static void draw(picture *out, uint64_t seed, bool tall) {
    uint8_t pixels[48 * 96 * 3];
    for (size_t i = 0; i < sizeof pixels; i++) {
        pixels[i] = (uint8_t)tn_random(seed, i / 24 * 3 + i % 3);
    }
    png_image image = {.version = PNG_IMAGE_VERSION,
                       .width = tall ? 48 : 96,
                       .height = tall ? 96 : 48,
                       .format = PNG_FORMAT_RGB};
    out->length = sizeof out->file;
    require(png_image_write_to_memory(&image, out->file, &out->length, 0, pixels, 0, NULL));
}

typedef struct question {
    job work;
    tine_image images[2];
} question;

/* Text that all share, then one or two images, each followed by text of the seed's. The answer is
 * forced, so that only its logprobs can differ. */
static void pose(question *out, tine_model *model, uint64_t seed, const picture *first,
                 const picture *second) {
    static const tine_logit_bias forced = {7, 100};
    const int32_t each = chosen->tokens + 3;
    const int32_t count = second ? 2 : 1;
    job *work = &out->work;
    set_up(work, model, seed, LEAD + count * each, ANSWER);
    for (int32_t i = 0; i < LEAD + count * each; i++) {
        work->prompt[i] = i < LEAD                             ? i
                          : (i - LEAD) % each < chosen->tokens ? IMAGE_TOKEN
                                                               : work->prompt[i] % IMAGE_TOKEN;
    }
    for (int32_t i = 0; i < count; i++) {
        const picture *own = i == 0 ? first : second;
        out->images[i] = (tine_image){own->file, .length = own->length};
    }
    work->request.images = out->images;
    work->request.image_count = count;
    work->request.logit_bias = &forced;
    work->request.logit_bias_count = 1;
}

static const job *ask(question *out, tine_model *model, uint64_t seed, const picture *image,
                      const char *scope) {
    pose(out, model, seed, image, NULL);
    out->work.request.cache_namespace = scope;
    run(&out->work);
    assert_int_equal(out->work.status, TINE_OK);
    return &out->work;
}

static double gap_between(const job *a, const job *b) {
    assert_true(a->count == a->request.max_tokens && a->count <= b->count);
    assert_int_equal(a->scored, b->scored);
    double gap = 0;
    for (int32_t i = 0; i < a->count; i++) {
        assert_false(isnan(a->logprobs[i]));
        gap = fmax(gap, fabsf(a->logprobs[i] - b->logprobs[i]));
    }
    for (int32_t i = 1; i < a->scored; i++) {
        assert_int_equal(!!isnan(a->scores[i]), a->prompt[i] == IMAGE_TOKEN);
        gap = fmax(gap, fabsf(a->scores[i] - b->scores[i]));
    }
    return gap;
}

static void only_the_same_image_is_reused(void **state) {
    static picture green, orange, turned;
    draw(&green, 1, false);
    draw(&orange, 2, false);
    draw(&turned, 1, true);
    const tine_load_options options = options_for(state);
    tine_model *model = load_tower(&options);
    const int64_t bytes_for_text = stats_of(model).device_bytes;
    question first, next;
    ask(&first, model, 1, &green, NULL);
    assert_true(stats_of(model).device_bytes > bytes_for_text + info_of(model).tower_weight_bytes);
    assert_int_equal(ask(&next, model, 2, &green, NULL)->cached,
                     whole_pages(model, LEAD + chosen->tokens));
    assert_int_equal(stats_of(model).tower_runs, 1);
    const picture *others[] = {&orange, &turned};
    for (size_t i = 0; i < TN_COUNT(others); i++) {
        assert_true(ask(&next, model, 1, others[i], NULL)->cached <= LEAD);
        assert_true(gap_between(&first.work, &next.work) > 0);
    }
    assert_int_equal(ask(&next, model, 1, &green, "another's")->cached, 0);
    assert_int_equal(stats_of(model).tower_runs, 4);
    tine_model_clear_cache(model);
    assert_int_equal(stats_of(model).image_bytes, 0);
    assert_int_equal(ask(&next, model, 1, &green, NULL)->cached, 0);
    assert_true(gap_between(&first.work, &next.work) == 0);
    assert_int_equal(stats_of(model).tower_runs, 5);
    tine_model_free(model);
}

static void with_no_cache_only_twins_share(void **state) {
    static picture image;
    draw(&image, 1, false);
    tine_load_options options = options_for(state);
    options.cache_bytes = 0;
    tine_model *model = load_tower(&options);
    question asked;
    for (int64_t round = 1; round <= 2; round++) {
        tine_stream *streams[2];
        tine_error error;
        pose(&asked, model, 1, &image, NULL);
        asked.work.request.max_tokens = 1;
        require_ok(tine_stream_open_many(streams, 2, model, &asked.work.request, &error));
        for (size_t i = 0; i < TN_COUNT(streams); i++) {
            job own = asked.work;
            assert_int_equal(read_to_the_end(&own, streams[i]), TINE_OK);
            tine_stream_close(streams[i]);
        }
        assert_int_equal(stats_of(model).tower_runs, round);
        assert_int_equal(stats_of(model).image_bytes, 0);
    }
    tine_model_free(model);
}

static void pose_in_crowd(question *out, tine_model *model, int32_t index) {
    static picture images[3];
    for (size_t i = 0; i < TN_COUNT(images) && !images[i].length; i++) {
        draw(&images[i], i, i == 1);
    }
    pose(out, model, index, &images[index % 3], index % 2 ? &images[index / 3] : NULL);
    tine_request *request = &out->work.request;
    request->max_tokens = index == 0 || index == 2 ? CONTEXT : ANSWER; /* so that memory runs out */
    request->prompt_logprobs = index == 4;
    request->repetition_penalty = 1.5f;
    if (index == 6) {
        request->prompt.token_count = LEAD;
        request->image_count = 0;
    }
}

static void answer_alone(question out[CROWD], tine_load_options options) {
    options.cache_bytes = 0;
    options.prefill_chunk = CONTEXT;
    tine_model *model = load_tower(&options);
    for (int32_t i = 0; i < CROWD; i++) {
        pose_in_crowd(&out[i], model, i);
        run(&out[i].work);
        assert_int_equal(out[i].work.status, TINE_OK);
    }
    tine_model_free(model);
}

typedef enum manner {
    PLAINLY,
    AHEAD,
    HELD_TO_FEW_PAGES /* and ahead */
} manner;

static tine_model_stats answer_together(const question alone[CROWD], double tolerance,
                                        const tine_load_options *options, manner how) {
    static question crowd[CROWD];
    tine_stream *streams[CROWD];
    tine_error error;
    tine_model *model = load_tower(options);
    assert_true(info_of(model).takes_images);
    model->vision.turn_seconds = how == AHEAD ? INFINITY : 0;
    if (how != PLAINLY) {
        run_ahead(model, -1);
    }
    if (how == HELD_TO_FEW_PAGES) { /* a smaller budget would take windows and states away first */
        const int32_t pages = FEW_TOKENS / info_of(model).page_tokens;
        model->engine.limits.items[TN_STORE_PAGES] = pages;
        model->scheduler->roster.pool.stores.shelves[TN_STORE_PAGES].stock.limit = pages;
    }
    for (int32_t i = 0; i < CROWD; i++) {
        pose_in_crowd(&crowd[i], model, i);
        if (how != HELD_TO_FEW_PAGES) {
            crowd[i].work.request.max_tokens = ANSWER;
        }
        tine_stream *leaver = NULL;
        require_ok(tine_stream_open(&leaver, model, &crowd[i].work.request, &error));
        require_ok(tine_stream_open(&streams[i], model, &crowd[i].work.request, &error));
        for (int32_t step = 0; step < i % 4; step++) {
            tine_model_step(model);
        }
        tine_stream_close(leaver);
    }
    for (int32_t i = 0; i < CROWD; i++) {
        assert_int_equal(read_to_the_end(&crowd[i].work, streams[i]), TINE_OK);
        assert_true(gap_between(&crowd[i].work, &alone[i].work) <= tolerance);
        tine_stream_close(streams[i]);
    }
    const tine_model_stats stats = stats_of(model);
    tine_model_free(model);
    return stats;
}

/* As in the other tests, a device may be twice as far from itself as it is from `ref`. */
static double tolerance_for(void **state, const question alone[CROWD]) {
    static question exact[CROWD];
    double tolerance = 0;
    if (!is_exact(state)) {
        tine_load_options on_ref = options_for(state);
        on_ref.device = TINE_DEVICE_REF;
        answer_alone(exact, on_ref);
        for (int32_t i = 0; i < CROWD; i++) {
            tolerance = fmax(tolerance, 2 * gap_between(&alone[i].work, &exact[i].work));
        }
    }
    return tolerance;
}

static void a_crowd_gets_what_each_would_alone(void **state) {
    static question alone[CROWD];
    tine_load_options options = options_for(state);
    answer_alone(alone, options);
    const double tolerance = tolerance_for(state, alone);
    const tine_model_stats roomy = answer_together(alone, tolerance, &options, AHEAD);
    assert_int_equal(roomy.tower_runs, 3);
    assert_true(roomy.cached_tokens > 0);

    choose_split(options.device);
    options.prefill_chunk = 1;
    answer_together(alone, tolerance, &options, PLAINLY);
    choose_split(TINE_DEVICE_AUTO);

    options.prefill_chunk = CHUNK;
    options.cache_bytes = chosen == &deep ? 0 : -1;
    assert_true(answer_together(alone, tolerance, &options, HELD_TO_FEW_PAGES).pauses > 0);
}

static void *leave_and_ask_again(void *user) {
    job *work = user;
    job leaver = *work;
    leaver.cancel_after = 1;
    run(&leaver);
    tine_stream *stream = NULL;
    if (tine_stream_open(&stream, work->model, &work->request, NULL) == TINE_OK) {
        tine_model_step(work->model);
        tine_stream_close(stream);
    }
    tine_model_clear_cache(work->model);
    return run(work);
}

static void threads_share_images_while_the_cache_is_cleared(void **state) {
    static question alone[CROWD], crowd[CROWD];
    const tine_load_options options = options_for(state);
    answer_alone(alone, options);
    const double tolerance = tolerance_for(state, alone);
    tine_model *model = load_tower(&options);
    model->vision.turn_seconds = 0;
    pthread_t threads[CROWD];
    for (int32_t i = 0; i < CROWD; i++) {
        pose_in_crowd(&crowd[i], model, i);
        crowd[i].work.request.max_tokens = ANSWER;
        require(pthread_create(&threads[i], NULL, leave_and_ask_again, &crowd[i].work) == 0);
    }
    for (int32_t i = 0; i < CROWD; i++) {
        require(pthread_join(threads[i], NULL) == 0);
    }
    for (int32_t i = 0; i < CROWD; i++) {
        assert_int_equal(crowd[i].work.status, TINE_OK);
        assert_true(gap_between(&crowd[i].work, &alone[i].work) <= tolerance);
    }
    tine_model_free(model);
}

/* Whether the cache had the image's features, which it has now. */
static bool see(tn_image_cache *cache, const picture *file) {
    const tn_image_fit fit = {{96, 48}, chosen->tokens};
    tn_image *image = NULL;
    tine_error error;
    require_ok(tn_image_open(&image, cache, (tn_str){file->file, file->length}, fit, "", &error));
    const bool had_them = image->features != NULL;
    if (!had_them) {
        tn_image_give_features(image, calloc(1, sizeof(float))); /* nothing reads them */
    }
    tn_image_release(image);
    return had_them;
}

/* A photo's features may be several times TN_FEATURE_BYTES. */
static void the_largest_image_is_kept_unless_a_cap_says_otherwise(void **state) {
    (void)state;
    static picture green, orange;
    draw(&green, 1, false);
    draw(&orange, 2, false);
    const tn_image_processor processor = {.filter = TN_FILTER_BICUBIC,
                                          .most_tokens = chosen->tokens};
    const int32_t width = 1 << 22;
    tn_image_cache cache;
    tn_image_cache_init(&cache, &processor, width, -1, CROWD);
    assert_false(see(&cache, &green));
    assert_true(see(&cache, &green));
    assert_false(see(&cache, &orange));
    assert_false(see(&cache, &green));
    tn_image_cache_free(&cache);
    tn_image_cache_init(&cache, &processor, width, 2 * TN_FEATURE_BYTES, CROWD);
    assert_false(see(&cache, &green));
    assert_false(see(&cache, &green));
    tn_image_cache_free(&cache);
}

static void a_prompt_that_is_too_long_counts_its_images(void **state) {
    static picture image;
    draw(&image, 1, false);
    tine_load_options options = options_for(state);
    options.context = LEAD + 2 * chosen->tokens;
    tine_model *model = load_tower(&options);
    question asked;
    pose(&asked, model, 1, &image, &image);
    run(&asked.work);
    assert_int_equal(asked.work.status, TINE_CONTEXT_EXCEEDED);
    assert_contains(asked.work.error.message, "it has 220 tokens");
    assert_contains(asked.work.error.message, "its images take 144");
    tine_model_free(model);
}

static void a_large_image_is_scaled_down_if_that_is_asked(void **state) {
    static picture image;
    draw(&image, 1, false);
    tine_load_options options = options_for(state);
    options.max_image_tokens = 20;
    tine_model *model = load_tower(&options);
    question asked;
    pose(&asked, model, 1, &image, NULL);
    asked.work.request.prompt.token_count = LEAD + 1;
    run(&asked.work);
    assert_int_equal(stats_of(model).prompt_tokens, LEAD + 6 * 3);
    tine_model_free(model);
}

static void text_goes_on_while_the_tower_works(void **state) {
    static picture image;
    draw(&image, 1, false);
    const tine_load_options options = options_for(state);
    tine_model *model = load_tower(&options);
    if (model->engine.backend->steps_ahead > 0) {
        tine_model_free(model);
        skip();
    }
    model->vision.turn_seconds = 0;
    question asked;
    pose(&asked, model, 1, &image, NULL);
    asked.work.request.prompt = (tine_prompt){.tokens = asked.work.prompt + LEAD, .token_count = 1};
    tine_stream *stream = NULL;
    tine_error error;
    require_ok(tine_stream_open(&stream, model, &asked.work.request, &error));
    assert_int_equal(cached_for(model, 1, LEAD, NULL), 0);
    assert_non_null(model->vision.run.image);
    tine_stream_close(stream);
    assert_null(model->vision.run.image);
    ask(&asked, model, 1, &image, NULL);
    assert_int_equal(stats_of(model).tower_runs, 1);
    tine_model_free(model);
}

static void a_damaged_image_is_refused_at_once(void **state) {
    static picture image;
    draw(&image, 1, false);
    const tine_load_options options = options_for(state);
    tine_model *model = load_tower(&options);
    question asked;
    pose(&asked, model, 1, &image, &image);
    asked.images[1].length /= 2;
    tine_stream *stream = NULL;
    tine_error error;
    assert_int_equal(tine_stream_open(&stream, model, &asked.work.request, &error),
                     TINE_INVALID_ARGUMENT);
    assert_contains(error.message, "images[1]");
    ask(&asked, model, 1, &image, NULL);
    tine_model_free(model);
}

static void a_failed_allocation_fails_one_request_at_most(void **state) {
    static picture image;
    draw(&image, 1, false);
    const tine_load_options options = options_for(state);
    question expected, asked;
    long failing = 0;
    for (bool failed = true; failed; failing++) {
        tine_model *model = load_tower(&options);
        pose(&asked, model, 1, &image, NULL);
        allocations_left = failing;
        run(&asked.work);
        failed = allocations_left < 0;
        allocations_left = -1;
        ask(&expected, model, 1, &image, "another's");
        assert_true(asked.work.status == TINE_OUT_OF_MEMORY ||
                    gap_between(&asked.work, &expected.work) == 0);
        tine_model_free(model);
    }
    assert_true(failing > 20);
}

static void note_warning(const char *message, void *user) {
    snprintf(user, sizeof(tine_error), "%s", message);
}

static void the_text_model_comes_first(void **state) {
    static picture image;
    draw(&image, 1, false);
    tine_load_options options = options_for(state);
    options.context = CONTEXT;
    choose_processor("{}");
    tine_model *model = load_tower(&options);
    choose_processor(chosen->processor);
    options.memory_bytes = info_of(model).needed_bytes;
    tine_model_free(model);

    const tn_path folder = scratch_new();
    scratch_write(&folder, "config.json", chosen->config);
    scratch_write(&folder, "preprocessor_config.json", chosen->processor);
    char warning[sizeof(tine_error)] = "";
    options.on_warning = note_warning;
    options.user = warning;
    const tn_machine machine = machine_for(options.device);
    question asked;
    tine_error error;
    if (options.device != TINE_DEVICE_CUDA) {
        model = load_tower(&options);
        assert_int_equal(cached_for(model, 1, LEAD, NULL), 0);
        pose(&asked, model, 1, &image, NULL);
        run(&asked.work);
        assert_int_equal(asked.work.status, TINE_UNSUPPORTED);
        assert_contains(asked.work.error.message, "no room");
        tine_model_free(model);
    }
    options.device = TINE_DEVICE_AUTO;
    require_ok(tn_model_load_on(&model, machine, folder.text, &options, &error));
    assert_string_equal(info_of(model).on_cpu, "");
    assert_string_equal(info_of(model).tower_device, machine.host->name);
    ask(&asked, model, 1, &image, NULL);
    assert_contains(warning, "memory is short");
    tine_model_free(model);
    scratch_remove(&folder);
}

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest for_each[] = {
        cmocka_unit_test_prestate(only_the_same_image_is_reused, &device),
        cmocka_unit_test_prestate(a_crowd_gets_what_each_would_alone, &device),
    };
    const struct CMUnitTest for_one[] = {
        cmocka_unit_test_prestate(with_no_cache_only_twins_share, &device),
        cmocka_unit_test_prestate(threads_share_images_while_the_cache_is_cleared, &device),
        cmocka_unit_test(the_largest_image_is_kept_unless_a_cap_says_otherwise),
        cmocka_unit_test_prestate(a_prompt_that_is_too_long_counts_its_images, &device),
        cmocka_unit_test_prestate(a_large_image_is_scaled_down_if_that_is_asked, &device),
        cmocka_unit_test_prestate(text_goes_on_while_the_tower_works, &device),
        cmocka_unit_test_prestate(a_damaged_image_is_refused_at_once, &device),
        cmocka_unit_test_prestate(the_text_model_comes_first, &device),
    };
    const struct CMUnitTest on_ref[] = {
        cmocka_unit_test_prestate(a_failed_allocation_fails_one_request_at_most, &device),
    };
    const family *families[] = {&windowed, &hybrid, &deep};
    int failures = 0;
    for (size_t i = 0; i < TN_COUNT(families); i++) {
        chosen = families[i];
        choose_processor(chosen->processor);
        failures += cmocka_run_group_tests(for_each, NULL, NULL);
    }
    failures += cmocka_run_group_tests(for_one, NULL, NULL);
    return failures + (device == TINE_DEVICE_REF ? cmocka_run_group_tests(on_ref, NULL, NULL) : 0);
}
