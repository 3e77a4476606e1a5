/* The tokens that go around an encoded text, such as BOS, or around a pair of texts. */
#ifndef TN_TOKENIZER_POST_PROCESSOR_H
#define TN_TOKENIZER_POST_PROCESSOR_H

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

/* In a frame, the places of the texts' own ids. */
#define TN_FRAME_TEXT (-1)
#define TN_FRAME_SECOND_TEXT (-2)

/* Every post-processor is lowered to frames: lists of ids, with each text once among them. */
typedef struct tn_frame {
    tn_tokens tokens;
    tn_tokens segments; /* of each */
} tn_frame;

typedef struct tn_frames {
    tn_frame single;
    tn_frame pair; /* empty if the post-processor takes none */
} tn_frames;

/* The caller frees them, after a failure too. */
tine_status tn_post_processor_load(tn_frames *frames, const tn_vocabulary *vocabulary,
                                   const tn_json *root, tine_error *error);
void tn_frames_free(tn_frames *frames);

#endif
