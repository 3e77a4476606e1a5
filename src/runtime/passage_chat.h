/* Passages whose texts go through a chat template. */
#ifndef TN_RUNTIME_PASSAGE_CHAT_H
#define TN_RUNTIME_PASSAGE_CHAT_H

#include "runtime/passage.h"

/* Gives the reader the checkpoint's own template if that takes its texts, or else the task's. */
tine_status tn_passage_choose_chat(tn_passage_reader *reader, const tn_chat *own,
                                   tine_error *error);

/* Fills in the tokens and their counts. A cut leaves the template's closing tokens in place. */
tine_status tn_passage_encode_chat(tn_passage *out, const tn_passage_reader *reader,
                                   const tn_passage_input *input, tine_error *error);

#endif
