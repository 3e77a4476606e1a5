/* Encodes one text or a pair with segment ids, and cuts them as the tokenizers library does. */
#include <stdlib.h>

#include "text/tokenizer/parts.h"

/* "Longest first": the shorter text stays whole if it takes at most half the room. Otherwise each
 * has half, and an odd token goes to the longer, or of equals to the second. */
static void share_room(size_t kept[2], size_t room) {
    if (kept[0] + kept[1] > room) {
        const int shorter = kept[0] > kept[1];
        kept[shorter] = TN_MIN(kept[shorter], room / 2);
        kept[!shorter] = room - kept[shorter];
    }
}

static size_t added_by(const tn_frame *frame, const tn_segmented_input *input) {
    return frame->tokens.count - 1 - input->is_pair;
}

static tine_status fill_frame(tn_segmented *out, const tn_frame *frame, const tn_tokens *texts,
                              const size_t counts[2], const tn_segmented_input *input,
                              tine_error *error) {
    const size_t added = added_by(frame, input);
    size_t kept[2] = {counts[0], counts[1]};
    out->full_count = added + texts->count;
    if (input->limit > added) {
        share_room(kept, input->limit - added);
    }
    for (size_t i = 0; i < frame->tokens.count; i++) {
        const int32_t *ids = &frame->tokens.ids[i];
        size_t first = 0;
        size_t count = 1;
        if (*ids < 0) {
            const int text = *ids == TN_FRAME_SECOND_TEXT;
            ids = texts->ids;
            count = kept[text];
            first = (text ? counts[0] : 0) + (input->cuts_start ? counts[text] - count : 0);
        }
        for (size_t at = first; at < first + count; at++) {
            TN_TRY(tn_tokens_push(&out->tokens, ids[at], error));
            TN_TRY(tn_tokens_push(&out->segments, frame->segments.ids[i], error));
        }
    }
    return TINE_OK;
}

tine_status tn_tokenizer_encode_segments(tn_segmented *out, const tn_tokenizer *tokenizer,
                                         const tn_segmented_input *input, tine_error *error) {
    const tn_frame *frame = input->is_pair ? &tokenizer->frames.pair : &tokenizer->frames.single;
    if (frame->tokens.count == 0) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "tokenizer.json: post_processor has no sound template for a pair of texts");
    }
    out->tokens.count = out->segments.count = 0;
    /* The library stops there too, and so two texts that are both past it may count as equals. */
    const bool stops = !input->cuts_start && input->limit > added_by(frame, input);
    tn_tokens texts = {0};
    size_t counts[2] = {0};
    tine_status status = TINE_OK;
    for (int i = 0; i <= input->is_pair && status == TINE_OK; i++) {
        const tn_encode_input text = {input->texts[i], .lower_case = input->lower_case,
                                      .enough = stops ? input->limit : 0};
        status = tn_tokenizer_encode(&texts, tokenizer, &text, error);
        counts[i] = texts.count - counts[0];
    }
    if (status == TINE_OK) {
        status = fill_frame(out, frame, &texts, counts, input, error);
    }
    free(texts.ids);
    return status;
}
