/* tokenizer.json's regular expressions are written for Oniguruma. This rewrites them for PCRE2. */
#ifndef TN_TOKENIZER_ONIGURUMA_H
#define TN_TOKENIZER_ONIGURUMA_H

#include "base/text.h"

/* What PCRE2 would read otherwise, and cannot be rewritten, is TINE_UNSUPPORTED. Plain mistakes
 * are passed on, for PCRE2 to report. */
tine_status tn_oniguruma_translate(tn_buffer *out, tn_str source, tine_error *error);

#endif
