/* tine run: finds the prompt, loads the model, and answers once or starts a chat. */
#include <unistd.h>

#include "cli/answer.h"
#include "cli/console.h"
#include "cli/model.h"

/* Leaves what was meant: no byte order mark, Unix line ends, and none after the last line. */
static tine_status read_piped_prompt(tn_buffer *out, tine_error *error) {
    TN_TRY(tn_console_read(out, error));
    const tn_str text = tn_utf8_skip_mark(tn_buffer_str(out));
    if (strlen(text.data) != text.length) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "standard input is not text: it holds a NUL");
    }
    size_t length = 0;
    for (size_t i = 0; i < text.length; i++) {
        if (text.data[i] != '\r' || text.data[i + 1] != '\n') {
            out->data[length++] = text.data[i];
        }
    }
    tn_buffer_truncate(out, length - (length > 0 && out->data[length - 1] == '\n'));
    if (out->length == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "there is no prompt: give one after MODEL, or on standard input");
    }
    return TINE_OK;
}

/* With no prompt, a chat. */
static tine_status speak(tn_speaker speaker, const char *prompt, tine_error *error) {
    const tn_arguments *arguments = speaker.arguments;
    TN_TRY(tine_model_tokenizer(&speaker.tokenizer, speaker.model, error));
    if (!speaker.raw && !tine_tokenizer_has_chat_template(speaker.tokenizer)) {
        if (arguments->system) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "--system needs a chat template, and this model has none");
        }
        tn_console_note("this model has no chat template, so it continues the text as with --raw");
        speaker.raw = true;
    }
    if (!prompt) {
        return tn_chat_on_terminal(speaker, error);
    }
    const tine_message messages[] = {{"system", arguments->system}, {"user", prompt}};
    const size_t first = arguments->system ? 0 : 1;
    tn_buffer answer = {0};
    const tine_status status =
        tn_answer(&answer, &speaker, messages + first, TN_COUNT(messages) - first, error);
    tn_buffer_free(&answer);
    return status;
}

static tine_status load_and_speak(const tn_arguments *arguments, tn_attachments *attachments,
                                  const char *prompt, tine_error *error) {
    for (size_t i = 0; i < arguments->images.count; i++) {
        TN_TRY(
            tn_attach(attachments, arguments->images.items[i], arguments->system ? 1 : 0, error));
    }
    tine_load_options options = arguments->load;
    options.max_sequences = 1;
    options.task = "generation";
    const tn_model_need need = {
        .parts = TN_HUB_EVERYTHING, .needs_tokenizer = true, .load = &options};
    tn_path folder;
    tine_model *model = NULL;
    TN_TRY(tn_model_locate(&folder, arguments->operands[0], need, error));
    TN_TRY(tn_model_open(&model, folder.text, options, error));
    const tn_speaker speaker = {arguments, model, .attachments = attachments,
                                .raw = arguments->raw};
    const tine_status status = speak(speaker, prompt, error);
    tine_model_free(model);
    return status;
}

static tine_status check_options(const tn_arguments *arguments, tine_error *error) {
    if (arguments->raw && arguments->system) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "--system needs the chat template, which --raw skips");
    }
    if (arguments->request.logprobs >= 0 && !arguments->json) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "--logprobs needs --json");
    }
    return TINE_OK;
}

static tine_status run(const tn_arguments *arguments, tine_error *error) {
    const char *prompt = arguments->operand_count > 1 ? arguments->operands[1] : NULL;
    tn_buffer piped = {0};
    tn_attachments attachments = {0};
    tine_status status = TINE_OK;
    if (!prompt && !isatty(STDIN_FILENO)) {
        status = read_piped_prompt(&piped, error);
        prompt = piped.data;
    }
    if (status == TINE_OK) {
        status = load_and_speak(arguments, &attachments, prompt, error);
    }
    tn_attachments_free(&attachments);
    tn_buffer_free(&piped);
    return status;
}

static const tn_option option_table[] = {
    {"system", "TEXT", "a system message", TN_OPTION_TEXT, TN_FIELD(system), 0, 0},
    {"image", "FILE", "a JPEG, PNG or WebP image to go before the prompt; may be repeated",
     TN_OPTION_WORDS, TN_FIELD(images), 0, 0},
    {"raw", NULL, "skip the chat template, and continue the text", TN_OPTION_FLAG, TN_FIELD(raw), 0,
     0},
    {"max-tokens", "N", "most tokens in an answer (default: until the context is full)",
     TN_OPTION_INT32, TN_FIELD(request.max_tokens), 1, INT32_MAX},
    {"stop", "TEXT", "end the answer before TEXT; may be repeated", TN_OPTION_STOP,
     TN_FIELD(request), 0, 0},
    {"logit-bias", "ID=X", "add X to a token's logit, or ban it with -inf; may be repeated",
     TN_OPTION_BIAS, TN_FIELD(request), 0, 0},
    {"json", NULL, "print a JSON line for each token, and one at the end", TN_OPTION_FLAG,
     TN_FIELD(json), 0, 0},
    {"logprobs", "N", "with --json: each token's log-probability, and the N likeliest",
     TN_OPTION_INT32, TN_FIELD(request.logprobs), 0, TINE_MAX_TOP_LOGPROBS},
    {0},
};

const tn_command tn_command_run = {
    .name = "run",
    .operands = "MODEL [PROMPT]",
    .fewest_operands = 1,
    .most_operands = 2,
    .summary = "Stream an answer, or chat",
    .details = TN_MODEL_HELP
    "\nWith no PROMPT it reads standard input, or on a terminal starts a chat. Put -- before\n"
    "a prompt that starts with a dash. Sampling settings that you leave out come from the\n"
    "model's generation_config.json.",
    .options = {option_table, tn_sampling_option_table, tn_load_option_table},
    .check = check_options,
    .run = run,
};
