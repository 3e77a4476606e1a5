/* Edits text, keeping track of where its bytes came from. */
#include "text/tokenizer/rewrite.h"

#include "base/memory.h"

bool tn_traced_touches_message(tn_traced whole, size_t start, size_t end) {
    for (size_t at = start; whole.from_message && at < end; at++) {
        if (whole.from_message[at]) {
            return true;
        }
    }
    return false;
}

void tn_draft_free(tn_draft *draft) {
    tn_buffer_free(&draft->text);
    tn_buffer_free(&draft->from_message);
}

static void keep_until(tn_rewriter *rewriter, size_t end) {
    if (end == rewriter->done) {
        return;
    }
    const tn_traced kept = tn_traced_slice(rewriter->source, rewriter->done, end);
    tn_draft *draft = rewriter->draft;
    if (kept.lead > 0) {
        rewriter->lead = draft->text.length + kept.lead;
    }
    tn_buffer_append(&draft->text, kept.text);
    if (kept.from_message) {
        tn_buffer_append(&draft->from_message,
                         (tn_str){(const char *)kept.from_message, kept.text.length});
    }
}

void tn_rewrite(tn_rewriter *rewriter, size_t start, size_t end, tn_str replacement) {
    tn_draft *draft = rewriter->draft;
    if (!rewriter->edited) {
        rewriter->edited = true;
        tn_buffer_truncate(&draft->text, 0);
        tn_buffer_truncate(&draft->from_message, 0);
    }
    if (draft->text.length > rewriter->limit) {
        return;
    }
    keep_until(rewriter, start);
    rewriter->done = end;
    tn_buffer_append(&draft->text, replacement);
    if ((rewriter->aligns_to_end ? TN_MAX(end, 1) - 1 : start) < rewriter->source.lead) {
        rewriter->lead = draft->text.length;
    }
    if (rewriter->source.from_message) {
        char *flags = tn_buffer_extend(&draft->from_message, replacement.length);
        if (flags) {
            memset(flags, tn_traced_touches_message(rewriter->source, start, end),
                   replacement.length);
        }
    }
}

void tn_rewrite_bytes_as_spelt(tn_rewriter *rewriter) {
    const tn_str text = rewriter->source.text;
    for (size_t at = 0; at < text.length; at++) {
        char spelt[2];
        const size_t length = tn_bytes_spell(spelt, tn_slice(text, at, at + 1));
        if (length > 1) {
            tn_rewrite(rewriter, at, at + 1, (tn_str){spelt, length});
        }
    }
}

tine_status tn_rewriter_finish(tn_traced *out, tn_rewriter *rewriter, tine_error *error) {
    if (!rewriter->edited) {
        *out = rewriter->source;
        return TINE_OK;
    }
    keep_until(rewriter, rewriter->source.text.length);
    const tn_draft *draft = rewriter->draft;
    if (draft->text.failed || draft->from_message.failed) {
        return TN_FAIL_MEMORY(error);
    }
    if (draft->text.length > rewriter->limit) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "the tokenizer's steps make the text longer than %zu bytes",
                       rewriter->limit);
    }
    *out = (tn_traced){
        .text = tn_buffer_str(&draft->text),
        .lead = rewriter->lead,
        .from_message =
            rewriter->source.from_message ? (const uint8_t *)draft->from_message.data : NULL,
    };
    return TINE_OK;
}
