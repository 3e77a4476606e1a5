/* What the sample op does, on every back end. To one row of logits, in this order:
 *
 * 1. Log-probabilities, if wanted, are taken from the raw logits.
 * 2. The logit biases are added.
 * 3. A token of the prompt or the answer has its logit divided by the repetition penalty if it is
 *    positive, else multiplied. A token that is n > 0 times in the answer loses presence_penalty +
 *    n * frequency_penalty.
 * 4. At temperature 0 the highest logit wins, and of equals the lowest id. Otherwise the logits are
 *    divided by the temperature, and
 * 5. top-k keeps a token if fewer than k have a higher logit;
 * 6. top-p keeps one if those with a higher logit hold less than top_p of what top-k kept;
 * 7. min-p keeps one whose probability is at least min_p times the highest;
 * 8. of those kept, the highest logit + tn_gumbel_noise wins. That is an exact draw, needs no sort,
 *    and gives one seed the same meaning on every device.
 *
 * The slot then counts the token as part of the answer, and keeps it for TN_TOKEN_SAMPLED.
 */
#ifndef TN_BACKEND_SAMPLING_H
#define TN_BACKEND_SAMPLING_H

#include <math.h>

#include "base/random.h"
#include "tine.h"

/* Checked by the runtime: all are set, finite and in range. */
typedef struct tn_sampling {
    float temperature; /* 0, or at least 1e-5 */
    int32_t top_k;     /* 0 keeps all */
    float top_p;
    float min_p;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
    int32_t logprobs; /* -1: none; else how many of the likeliest to list */
    uint64_t seed;
} tn_sampling;

/* What a slot needs to start, or to resume, a sequence. */
typedef struct tn_slot_setup {
    tn_sampling sampling;
    const tine_logit_bias *biases; /* of distinct tokens; finite or -INFINITY */
    int32_t bias_count;
    const int32_t *tokens; /* the prompt, then the answer so far */
    int32_t prompt_count;
    int32_t token_count;
} tn_slot_setup;

typedef struct tn_sample {
    int32_t token; /* -1 if a raw logit is NaN or +INFINITY; the slot then keeps token 0 */
    float logprob;
    tine_logprob top[TINE_MAX_TOP_LOGPROBS]; /* likeliest first, and of equals the lowest id */
} tn_sample;

static inline TN_HOST_DEVICE uint64_t tn_noise_key(uint64_t seed, int32_t position) {
    return tn_random(tn_random(seed, 0), (uint64_t)position);
}

/* No noise is below or above these. */
#define TN_GUMBEL_LOWEST (-2.82f)
#define TN_GUMBEL_HIGHEST 22.9f

/* Strictly between 0 and 1, and finest near 0, which is where the winners are. */
static inline TN_HOST_DEVICE float tn_noise_uniform(uint64_t key, int32_t token) {
    const float uniform =
        ((float)(uint32_t)(tn_random(key, (uint64_t)token) >> 32) + 0.5f) / 0x1p32f;
    return uniform < 1 ? uniform : 0x1.fffffep-1f;
}

static inline TN_HOST_DEVICE float tn_gumbel_noise(uint64_t key, int32_t token) {
    return -logf(-log1pf(-tn_noise_uniform(key, token)));
}

#endif
