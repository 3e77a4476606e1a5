/* The decoder's steps, as tokenizer.json gives them. detokenizer.c runs them. */
#ifndef TN_TOKENIZER_DECODER_H
#define TN_TOKENIZER_DECODER_H

#include "text/tokenizer/pattern.h"

typedef enum tn_decoder_type {
    TN_DECODE_BYTE_LEVEL,
    TN_DECODE_BYTE_FALLBACK,
    TN_DECODE_WORDPIECE,
    TN_DECODE_METASPACE,
    TN_DECODE_REPLACE,
    TN_DECODE_FUSE,
    TN_DECODE_STRIP,
    TN_DECODE_WORD_SUFFIX,
    TN_DECODE_JOIN_WITH_SPACES /* what a file with no decoder means */
} tn_decoder_type;

typedef struct tn_decoder_step {
    tn_decoder_type type;
    tn_pattern pattern; /* what Replace, Metaspace and BPEDecoder replace */
    tn_str content;     /* what they put there; WordPiece's prefix; Strip's character */
    bool cleans_up;     /* WordPiece */
    bool drops_first;   /* Metaspace: the first token's markers become nothing */
    int32_t strip_start;
    int32_t strip_stop;
} tn_decoder_step;

typedef struct tn_decoder {
    tn_decoder_step *steps;
    size_t count;
    size_t capacity;
    tn_arena strings;
} tn_decoder;

tine_status tn_decoder_load(tn_decoder *self, const tn_json *root, tine_error *error);
void tn_decoder_free(tn_decoder *self);

#endif
