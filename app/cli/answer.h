/* Streams one answer to standard output, for both a single prompt and a chat. */
#ifndef TN_CLI_ANSWER_H
#define TN_CLI_ANSWER_H

#include <signal.h>

#include "cli/command.h"
#include "cli/images.h"

typedef struct tn_speaker {
    const tn_arguments *arguments;
    tine_model *model;
    const tine_tokenizer *tokenizer;
    tn_attachments *attachments;
    bool raw;                                 /* prompts skip the chat template */
    const volatile sig_atomic_t *interrupted; /* ends the answer once set; may be NULL */
} tn_speaker;

/* Answers the messages, or if the speaker is raw, continues the last one. The answer is also
 * appended to `out`. */
tine_status tn_answer(tn_buffer *out, const tn_speaker *speaker, const tine_message *messages,
                      size_t count, tine_error *error);

/* Holds a conversation on the terminal, until Ctrl-D. */
tine_status tn_chat_on_terminal(tn_speaker speaker, tine_error *error);

#endif
