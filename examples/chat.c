/* Streams a chat model's answer: example_chat MODEL_FOLDER "Why is the sky blue?" */
#include <stdio.h>
#include <tine.h>

static bool print_text(const tine_event *event, void *stream) {
    fwrite(event->text, 1, event->text_length, stream);
    return fflush(stream) == 0; /* false cancels the request */
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL_FOLDER MESSAGE\n", argv[0]);
        return 2;
    }
    tine_error error;
    tine_model *model = NULL;
    tine_status status = tine_model_load(&model, argv[1], NULL, &error);
    if (status == TINE_OK) {
        const tine_message message = {.role = "user", .content = argv[2]};
        tine_request request;
        tine_request_init(&request, sizeof request);
        request.prompt = (tine_prompt){.messages = &message, .message_count = 1};
        request.temperature = 0;
        status = tine_generate(model, &request, print_text, stdout, &error);
        tine_model_free(model);
    }
    if (status != TINE_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    return putchar('\n') == EOF || fflush(stdout) != 0 || ferror(stdout);
}
