/* Edits text from left to right, keeping track of where its bytes came from. */
#ifndef TN_TOKENIZER_REWRITE_H
#define TN_TOKENIZER_REWRITE_H

#include "text/tokenizer/unicode.h"

typedef struct tn_traced {
    tn_str text;
    /* How many bytes at the start stem from the input's first character. Metaspace asks. */
    size_t lead;
    const uint8_t *from_message; /* NULL, or a flag for each byte */
} tn_traced;

static inline tn_traced tn_traced_slice(tn_traced whole, size_t start, size_t end) {
    return (tn_traced){
        .text = tn_slice(whole.text, start, end),
        .lead = whole.lead > start ? (whole.lead < end ? whole.lead : end) - start : 0,
        .from_message = whole.from_message ? whole.from_message + start : NULL,
    };
}

bool tn_traced_touches_message(tn_traced whole, size_t start, size_t end);

/* How long the steps of one part may make a text. NFKC reaches 11 times; a file whose steps each
 * double it must not use up memory. */
static inline size_t tn_growth_limit(size_t length) {
    return 64 * length + 4096;
}

/* Holds edited text. Start from {0}. */
typedef struct tn_draft {
    tn_buffer text;
    tn_buffer from_message;
} tn_draft;

void tn_draft_free(tn_draft *draft);

/* Set the first three fields. `draft` must not hold the source. */
typedef struct tn_rewriter {
    tn_traced source;
    tn_draft *draft;
    size_t limit;       /* on the edited text's length */
    bool aligns_to_end; /* new text stems from the last byte that it replaces, not the first */
    size_t done;        /* bytes of the source */
    size_t lead;
    bool edited;
} tn_rewriter;

/* Replaces the source's bytes from `start` to `end`, which lie after every earlier edit. */
void tn_rewrite(tn_rewriter *rewriter, size_t start, size_t end, tn_str replacement);

/* Replaces the whole source with its byte-level spelling. */
void tn_rewrite_bytes_as_spelt(tn_rewriter *rewriter);

/* Gives the source itself, uncopied, if there was no edit. */
tine_status tn_rewriter_finish(tn_traced *out, tn_rewriter *rewriter, tine_error *error);

#endif
