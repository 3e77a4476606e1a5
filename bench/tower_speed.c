/* tower_speed MODEL DEVICE QUANTIZE THREADS IMAGE TOKEN ROUNDS: has a model with seeded weights
 * read one image again and again, and prints the tower's seconds for each round but the first as
 * JSON. QUANTIZE is 0 or 1, THREADS may be 0, and TOKEN is the model's image token. The tuning
 * profile goes into MODEL. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tine.h"

enum {
    LARGEST_FILE = 64 << 20
};

static int32_t number(const char *word) {
    return (int32_t)strtol(word, NULL, 10);
}

static bool note_length(const tine_event *event, void *user) {
    *(int32_t *)user = event->prompt_tokens;
    return true;
}

static tine_status measure(tine_model *model, tine_image image, int32_t token, int32_t rounds,
                           tine_error *error) {
    tine_request request;
    tine_request_init(&request, sizeof request);
    request.prompt = (tine_prompt){.tokens = &token, .token_count = 1};
    request.images = &image;
    request.image_count = 1;
    request.max_tokens = 1;
    tine_model_stats stats = {.size = sizeof stats};
    int32_t tokens = 0;
    printf("{\"seconds\": [");
    for (int32_t round = 0; round <= rounds; round++) {
        const double before = stats.tower_seconds;
        tine_model_clear_cache(model);
        const tine_status status = tine_generate(model, &request, note_length, &tokens, error);
        if (status != TINE_OK) {
            return status;
        }
        tine_model_get_stats(&stats, model);
        if (round > 0) {
            printf("%s%.6f", round > 1 ? ", " : "", stats.tower_seconds - before);
        }
    }
    printf("], \"tokens\": %d, \"runs\": %d}\n", tokens, (int)stats.tower_runs);
    return TINE_OK;
}

int main(int argc, char **argv) {
    FILE *file = argc == 8 ? fopen(argv[5], "rb") : NULL;
    if (!file) {
        fputs("usage: tower_speed MODEL DEVICE QUANTIZE THREADS IMAGE TOKEN ROUNDS\n", stderr);
        return 2;
    }
    char *bytes = malloc(LARGEST_FILE);
    const tine_image image = {bytes, .length = bytes ? fread(bytes, 1, LARGEST_FILE, file) : 0};
    fclose(file);
    tine_load_options options;
    tine_load_options_init(&options, sizeof options);
    options.device = strcmp(argv[2], "cuda") == 0 ? TINE_DEVICE_CUDA : TINE_DEVICE_CPU;
    options.quantize = (tine_quantize)number(argv[3]);
    options.threads = number(argv[4]);
    options.random_weights = true;
    options.profile_folder = argv[1];
    tine_model *model = NULL;
    tine_error error;
    tine_status status = tine_model_load(&model, argv[1], &options, &error);
    if (status == TINE_OK) {
        status = measure(model, image, number(argv[6]), number(argv[7]), &error);
    }
    if (status != TINE_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    tine_model_free(model);
    free(bytes);
    return (int)status;
}
