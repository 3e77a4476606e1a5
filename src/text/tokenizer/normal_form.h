/* Unicode's four normal forms. */
#ifndef TN_TOKENIZER_NORMAL_FORM_H
#define TN_TOKENIZER_NORMAL_FORM_H

#include "text/tokenizer/rewrite.h"

typedef struct tn_normal_form {
    bool composed;
    bool compatibility;
} tn_normal_form;

tine_status tn_normal_form_apply(tn_rewriter *rewriter, tn_normal_form form, tine_error *error);

#endif
