/* How a checkpoint's config says that its weights are quantised. */
#ifndef TN_CHECKPOINT_SCHEME_H
#define TN_CHECKPOINT_SCHEME_H

#include "checkpoint/checkpoint.h"

/* What a tensor is for, as far as that decides whether a quantiser takes it. */
typedef enum tn_role {
    TN_ROLE_MATRIX,
    TN_ROLE_EXPERT,
    TN_ROLE_GATES, /* a few rows, each of which steers a whole head */
    TN_ROLE_ROUTER,
    TN_ROLE_TABLE,
    TN_ROLE_HEAD,
    TN_ROLE_TIED, /* a table that is the head too */
    TN_ROLE_POSITIONS,
    TN_ROLE_VECTOR
} tn_role;

#endif
