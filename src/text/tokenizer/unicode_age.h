/* The tokenizers library takes its normal forms and combining marks from Unicode 9, and BERT's
 * classes from Unicode 8. Models were trained so, hence later characters must stay unknown there.
 */
#ifndef TN_TOKENIZER_UNICODE_AGE_H
#define TN_TOKENIZER_UNICODE_AGE_H

#include <stdbool.h>
#include <stdint.h>

/* Right only for marks, punctuation, format characters and characters that decompose. */
bool tn_char_is_after_unicode_8(int32_t code);
bool tn_char_is_after_unicode_9(int32_t code);

#endif
