/* Executes a tokenizer.json: text to token ids, and ids back to text. */
#ifndef TN_TEXT_TOKENIZER_H
#define TN_TEXT_TOKENIZER_H

#include "base/json.h"

/* Immutable once loaded, so any number of threads may use it. */
typedef struct tn_tokenizer tn_tokenizer;

/* A growing heap array. Start from {0}; free `ids`. */
typedef struct tn_tokens {
    int32_t *ids;
    size_t count;
    size_t capacity;
} tn_tokens;

/* Loads `folder`/tokenizer.json. */
tine_status tn_tokenizer_load(tn_tokenizer **out, const char *folder, tine_error *error);

/* The same from the parsed file; errors name `path`. A BPE model may have "scores", one for each
 * id, in place of "merges": any two tokens then merge into the one that they spell, highest score
 * first. */
tine_status tn_tokenizer_new(tn_tokenizer **out, const tn_json *root, const char *path,
                             tine_error *error);
void tn_tokenizer_free(tn_tokenizer *tokenizer);

/* One more than the highest id. */
int32_t tn_tokenizer_size(const tn_tokenizer *tokenizer);

/* The id of the added or vocabulary token spelt so, or -1. */
int32_t tn_tokenizer_find(const tn_tokenizer *tokenizer, tn_str token);

/* Whether one of its ids is that of a control token. */
bool tn_tokenizer_is_control(const tn_tokenizer *tokenizer, int32_t id);

typedef struct tn_encode_input {
    tn_str text; /* refused unless it is UTF-8 */
    /* NULL, or a flag for each byte of `text`: set where it came from a message. A control token
     * (`special: true`) that touches such a byte is encoded as ordinary text, also where the
     * normaliser or the model would make one of it. */
    const uint8_t *from_message;
    bool post_process; /* add the post-processor's tokens, such as BOS */
    bool lower_case;   /* before the normaliser, unless that has a Lowercase step */
    size_t enough; /* if not 0, the text ends with the first word that brings it to so many ids */
} tn_encode_input;

/* Appends the text's ids to `out`, or none if it fails. */
tine_status tn_tokenizer_encode(tn_tokens *out, const tn_tokenizer *tokenizer,
                                const tn_encode_input *input, tine_error *error);

typedef struct tn_segmented_input {
    tn_str texts[2];
    bool is_pair;
    bool lower_case;
    /* The texts are cut, the longer first, to this many tokens with their frame. They are not if it
     * is 0, or leaves them no room. */
    size_t limit;
    bool cuts_start; /* of each text, and not its end */
} tn_segmented_input;

/* Start from {0}; free both arrays, after a failure too. */
typedef struct tn_segmented {
    tn_tokens tokens;
    tn_tokens segments; /* of each token */
    size_t full_count;  /* before any cut; with one, it may be fewer */
} tn_segmented;

/* Replaces what `out` holds with one text or a pair, and the post-processor's tokens. */
tine_status tn_tokenizer_encode_segments(tn_segmented *out, const tn_tokenizer *tokenizer,
                                         const tn_segmented_input *input, tine_error *error);

/* Turns ids into text as they arrive. What it appends is always whole UTF-8, with U+FFFD for stray
 * bytes. Ids that the tokenizer lacks, as in a padded embedding, give no text. */
typedef struct tn_detokenizer tn_detokenizer;

typedef struct tn_detokenizer_options {
    bool keep_control_tokens;
    /* The ids continue earlier text, so the first one keeps its leading space or word joint. */
    bool continues_text;
    bool keep_stray_bytes; /* as they are, in place of U+FFFD; only for a single token */
} tn_detokenizer_options;

tine_status tn_detokenizer_new(tn_detokenizer **out, const tn_tokenizer *tokenizer,
                               tn_detokenizer_options options, tine_error *error);
void tn_detokenizer_free(tn_detokenizer *detokenizer);

/* Both append to `out`, and set its `failed` flag if memory runs out. */
void tn_detokenizer_push(tn_buffer *out, tn_detokenizer *detokenizer, int32_t id);
void tn_detokenizer_finish(tn_buffer *out, tn_detokenizer *detokenizer);

#endif
