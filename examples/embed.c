/* Prints how like a query each text is: example_embed MODEL_FOLDER QUERY TEXT... */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tine.h>

static tine_status print_cosines(tine_model *model, const tine_input *inputs, size_t count,
                                 tine_error *error) {
    tine_model_info info = {.size = sizeof info};
    tine_model_describe(&info, model);
    tine_batch_request request;
    tine_batch_request_init(&request, sizeof request);
    request.inputs = inputs;
    request.input_count = count;
    request.dimensions = info.dimensions; /* gives length 1, so that a product is a cosine */
    tine_results vectors;
    const tine_status status = tine_embed(&vectors, model, &request, error);
    for (size_t i = 1; i < vectors.count; i++) {
        float cosine = 0;
        for (int32_t column = 0; column < vectors.width; column++) {
            cosine += vectors.numbers[column] * vectors.numbers[i * vectors.width + column];
        }
        printf("%.4f %s\n", cosine, inputs[i].text);
    }
    tine_results_free(&vectors);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s MODEL_FOLDER QUERY TEXT...\n", argv[0]);
        return 2;
    }
    const size_t count = (size_t)argc - 2;
    tine_input *inputs = calloc(count, sizeof *inputs);
    for (size_t i = 0; inputs && i < count; i++) {
        inputs[i] = (tine_input){.text = argv[2 + i], .text_length = strlen(argv[2 + i])};
    }
    tine_error error = {TINE_OUT_OF_MEMORY, "out of memory"};
    tine_model *model = NULL;
    const bool done = inputs && tine_model_load(&model, argv[1], NULL, &error) == TINE_OK &&
                      print_cosines(model, inputs, count, &error) == TINE_OK;
    tine_model_free(model);
    free(inputs);
    if (!done) {
        fprintf(stderr, "%s\n", error.message);
    }
    return !done || fflush(stdout) != 0 || ferror(stdout);
}
