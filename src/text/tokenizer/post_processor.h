/* The tokens that go around an encoded text, such as BOS. */
#ifndef TN_TOKENIZER_POST_PROCESSOR_H
#define TN_TOKENIZER_POST_PROCESSOR_H

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

/* In a frame, the place of the text's own ids. */
#define TN_FRAME_TEXT (-1)

/* Every post-processor is lowered to a frame: a list of ids, with TN_FRAME_TEXT once among them.
 * The caller frees `frame->ids`, after a failure too. */
tine_status tn_post_processor_load(tn_tokens *frame, const tn_vocabulary *vocabulary,
                                   const tn_json *root, tine_error *error);

#endif
