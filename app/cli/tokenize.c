/* tine tokenize: shows the text and the ids that a model would see. */
#include "base/json.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model.h"

static tine_status print_encoding(const tine_tokenizer *tokenizer, tn_str input, bool chat,
                                  tine_error *error) {
    tine_prompt prompt = {.text = input.data, .text_length = input.length};
    if (chat) {
        if (strlen(input.data) != input.length) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "standard input is not JSON: it holds a NUL byte");
        }
        prompt = (tine_prompt){.chat_json = tn_utf8_skip_mark(input).data};
    }
    tine_encoding encoding;
    TN_TRY(tine_tokenize(&encoding, tokenizer, &prompt, error));
    tn_buffer line = {0};
    tn_buffer_printf(&line, "{\"text\": ");
    tn_json_quote(&line, (tn_str){encoding.text, encoding.text_length});
    tn_buffer_printf(&line, ", \"tokens\": [");
    for (size_t i = 0; i < encoding.token_count; i++) {
        tn_buffer_printf(&line, i ? ", %d" : "%d", encoding.tokens[i]);
    }
    tn_buffer_printf(&line, "]}\n");
    tine_encoding_free(&encoding);
    return tn_console_write(&line, error);
}

static tine_status tokenize(const tn_arguments *arguments, tine_error *error) {
    tn_path folder;
    const tn_model_need need = {.parts = TN_HUB_TOKENIZER};
    TN_TRY(tn_model_locate(&folder, arguments->operands[0], need, error));
    tine_tokenizer *tokenizer = NULL;
    TN_TRY(tine_tokenizer_load(&tokenizer, folder.text, error));
    tine_tokenizer_limit_images(tokenizer, arguments->load.max_image_tokens);
    tn_buffer input = {0};
    tine_status status = tn_console_read(&input, error);
    if (status == TINE_OK) {
        status = print_encoding(tokenizer, tn_buffer_str(&input), arguments->chat, error);
    }
    tn_buffer_free(&input);
    tine_tokenizer_free(tokenizer);
    return status;
}

static const tn_option option_table[] = {
    {"chat", NULL, "the input is a chat-completions request: apply the chat template",
     TN_OPTION_FLAG, TN_FIELD(chat), 0, 0},
    {"max-image-tokens", "N", "count an image's tokens as run and serve do with this option",
     TN_OPTION_INT32, TN_FIELD(load.max_image_tokens), 1, INT32_MAX},
    {0},
};

const tn_command tn_command_tokenize = {
    .name = "tokenize",
    .operands = "MODEL",
    .fewest_operands = 1,
    .most_operands = 1,
    .summary = "Turn standard input into token ids",
    .details =
        "Reads it byte for byte and prints {\"text\", \"tokens\"}, with the tokens that the\n"
        "tokenizer adds, such as BOS. No weights are needed.\n" TN_MODEL_HELP,
    .options = {option_table},
    .run = tokenize,
};
