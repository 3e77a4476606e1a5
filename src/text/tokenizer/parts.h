/* The parts of a loaded tokenizer, in the order that a text meets them. */
#ifndef TN_TOKENIZER_PARTS_H
#define TN_TOKENIZER_PARTS_H

#include "text/tokenizer/added.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/model.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizer.h"

struct tn_tokenizer {
    tn_added added;
    tn_normalizer normalizer;
    tn_pre_tokenizer pre_tokenizer;
    tn_word_model model;
    tn_frames frames;
    tn_decoder decoder;
};

#endif
