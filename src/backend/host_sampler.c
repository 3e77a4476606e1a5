/* The sample op on the host, in time linear in the vocabulary: nothing is sorted. */
#include "backend/host_sampler.h"

#include <stdlib.h>

#include "base/memory.h"
#include "format/format.h"

enum {
    LANES = 16,
    DIGIT_BITS = 8,
    DIGITS = 1 << DIGIT_BITS,
};

typedef struct candidate {
    uint32_t rank; /* ordered as its logit is */
    float weight;
} candidate;

/* The arrays are as long as the vocabulary, and become resident only if a request needs them. */
typedef struct slot_state {
    tn_sampling sampling;
    int32_t last_token;
    tine_logit_bias *biases;
    int32_t bias_count;
    int32_t *seen; /* the distinct tokens of the prompt and the answer */
    int32_t seen_count;
    int32_t *uses; /* by token: 0 if unseen, else one more than its count in the answer */
    float *adjusted;
    candidate *candidates;
} slot_state;

struct tn_host_sampler {
    int32_t vocabulary;
    char *memory;
    size_t memory_bytes;
    slot_state slots[];
};

static void *carve(char **next, size_t count, size_t item_size) {
    void *start = *next;
    *next += count * item_size;
    return start;
}

tine_status tn_host_sampler_new(tn_host_sampler **out, int32_t slots, int32_t vocabulary,
                                tine_error *error) {
    const size_t count = (size_t)vocabulary;
    const size_t token_bytes =
        sizeof(tine_logit_bias) + 2 * sizeof(int32_t) + sizeof(float) + sizeof(candidate);
    tn_host_sampler *sampler = calloc(1, sizeof *sampler + (size_t)slots * sizeof(slot_state));
    char *next = sampler ? tn_pages_reserve((size_t)slots * count * token_bytes, false) : NULL;
    if (!next) {
        free(sampler);
        return TN_FAIL_MEMORY(error);
    }
    sampler->vocabulary = vocabulary;
    sampler->memory = next;
    sampler->memory_bytes = (size_t)slots * count * token_bytes;
    for (slot_state *slot = sampler->slots; slot < sampler->slots + slots; slot++) {
        slot->biases = carve(&next, count, sizeof *slot->biases);
        slot->seen = carve(&next, count, sizeof *slot->seen);
        slot->uses = carve(&next, count, sizeof *slot->uses);
        slot->adjusted = carve(&next, count, sizeof *slot->adjusted);
        slot->candidates = carve(&next, count, sizeof *slot->candidates);
    }
    *out = sampler;
    return TINE_OK;
}

void tn_host_sampler_free(tn_host_sampler *sampler) {
    if (sampler) {
        tn_pages_free(sampler->memory, sampler->memory_bytes);
        free(sampler);
    }
}

static void note_token(slot_state *slot, int32_t token, bool in_answer) {
    const tn_sampling *sampling = &slot->sampling;
    if (sampling->repetition_penalty == 1 && sampling->presence_penalty == 0 &&
        sampling->frequency_penalty == 0) {
        return;
    }
    if (slot->uses[token] == 0) {
        slot->uses[token] = 1;
        slot->seen[slot->seen_count++] = token;
    }
    slot->uses[token] += in_answer;
}

void tn_host_sampler_start(tn_host_sampler *sampler, int32_t index, const tn_slot_setup *setup) {
    slot_state *slot = &sampler->slots[index];
    while (slot->seen_count > 0) {
        slot->uses[slot->seen[--slot->seen_count]] = 0;
    }
    slot->sampling = setup->sampling;
    slot->bias_count = setup->bias_count;
    for (int32_t i = 0; i < setup->bias_count; i++) {
        slot->biases[i] = setup->biases[i];
    }
    for (int32_t i = 0; i < setup->token_count; i++) {
        note_token(slot, setup->tokens[i], i >= setup->prompt_count);
    }
}

/* The first of the highest; -1 if any is NaN or +INFINITY. In lanes, so that it vectorises. */
static int32_t find_highest(const float *logits, int32_t count) {
    float lanes[LANES];
    int32_t sound[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        lanes[lane] = -INFINITY;
        sound[lane] = 1;
    }
    for (int32_t start = 0; start < count; start += LANES) {
        const int32_t width = TN_MIN(count - start, LANES);
        for (int lane = 0; lane < width; lane++) {
            const float logit = logits[start + lane];
            lanes[lane] = logit > lanes[lane] ? logit : lanes[lane];
            sound[lane] &= logit < INFINITY;
        }
    }
    float highest = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) {
        if (!sound[lane]) {
            return -1;
        }
        highest = TN_MAX(highest, lanes[lane]);
    }
    int32_t first = count;
    for (int lane = 0; lane < LANES; lane++) {
        for (int32_t token = lane; lanes[lane] == highest && token < first; token += LANES) {
            first = logits[token] == highest ? token : first;
        }
    }
    return first;
}

/* Fills the sample's list, and returns what to subtract from a logit to get its logprob. */
static float list_likeliest(tn_sample *out, int32_t wanted, const float *logits, int32_t count,
                            float highest) {
    double total = 0;
    int32_t listed = 0;
    for (int32_t token = 0; token < count; token++) {
        const float logit = logits[token];
        total += expf(logit - highest);
        if (listed < wanted || (wanted > 0 && logit > out->top[wanted - 1].logprob)) {
            int32_t at = listed < wanted ? listed++ : wanted - 1;
            for (; at > 0 && logit > out->top[at - 1].logprob; at--) {
                out->top[at] = out->top[at - 1];
            }
            out->top[at] = (tine_logprob){token, logit};
        }
    }
    const float normaliser = highest + (float)log(total);
    for (int32_t i = 0; i < listed; i++) {
        out->top[i].logprob -= normaliser;
    }
    return normaliser;
}

static void adjust(slot_state *slot, const float *logits, int32_t count) {
    const tn_sampling *sampling = &slot->sampling;
    memcpy(slot->adjusted, logits, (size_t)count * sizeof *logits);
    for (int32_t i = 0; i < slot->bias_count; i++) {
        slot->adjusted[slot->biases[i].token] += slot->biases[i].bias;
    }
    for (int32_t i = 0; i < slot->seen_count; i++) {
        float *logit = &slot->adjusted[slot->seen[i]];
        const int32_t in_answer = slot->uses[slot->seen[i]] - 1;
        *logit = *logit > 0 ? *logit / sampling->repetition_penalty
                            : *logit * sampling->repetition_penalty;
        if (in_answer > 0) {
            *logit -= sampling->presence_penalty + (float)in_answer * sampling->frequency_penalty;
        }
    }
}

static uint32_t rank_of(float logit) {
    const uint32_t bits = tn_bits_from_float(logit + 0.0f); /* the sum turns -0 into 0 */
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

static float logit_of(uint32_t rank) {
    return tn_float_from_bits(rank >> 31 ? rank & 0x7fffffffu : ~rank);
}

/* The lowest logit above which the candidates weigh less than `target`, found a digit of its rank
 * at a time. It overwrites the candidates. */
static float find_cut(candidate *candidates, int32_t count, double target) {
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double weights[DIGITS] = {0};
        for (int32_t i = 0; i < count; i++) {
            weights[candidates[i].rank >> shift & (DIGITS - 1)] += candidates[i].weight;
        }
        uint32_t digit = 0;
        double above = 0;
        double total = 0;
        for (int next = DIGITS - 1; next >= 0 && total < target; next--) {
            if (weights[next] > 0) {
                digit = (uint32_t)next;
                above = total;
                total += weights[next];
            }
        }
        target -= above;
        int32_t kept = 0;
        for (int32_t i = 0; i < count; i++) {
            candidates[kept] = candidates[i];
            kept += (candidates[i].rank >> shift & (DIGITS - 1)) == digit;
        }
        count = kept;
    }
    return logit_of(candidates[0].rank);
}

/* The lowest logit that top-k, top-p and min-p keep. */
static float find_floor(slot_state *slot, const float *logits, int32_t count, float highest) {
    const tn_sampling *sampling = &slot->sampling;
    float floor = -INFINITY;
    if (sampling->top_k > 0 && sampling->top_k < count) {
        for (int32_t token = 0; token < count; token++) {
            slot->candidates[token] = (candidate){rank_of(logits[token]), 1};
        }
        floor = find_cut(slot->candidates, count, sampling->top_k);
    }
    if (sampling->top_p < 1) {
        int32_t kept = 0;
        double total = 0;
        for (int32_t token = 0; token < count; token++) {
            if (logits[token] >= floor) {
                const float weight = expf((logits[token] - highest) / sampling->temperature);
                slot->candidates[kept++] = (candidate){rank_of(logits[token]), weight};
                total += weight;
            }
        }
        floor = find_cut(slot->candidates, kept, total * sampling->top_p);
    }
    return fmaxf(floor, highest + sampling->temperature * logf(sampling->min_p));
}

static int32_t draw(slot_state *slot, const float *logits, int32_t count, int32_t likeliest,
                    int32_t position) {
    const float highest = logits[likeliest];
    const float floor = find_floor(slot, logits, count, highest);
    const uint64_t key = tn_noise_key(slot->sampling.seed, position);
    int32_t winner = likeliest;
    float best = tn_gumbel_noise(key, likeliest);
    for (int32_t token = 0; token < count; token++) {
        if (logits[token] < floor) {
            continue;
        }
        /* The noise is below -log(uniform), which the uniform's exponent bounds: that spares
         * nearly every token two logarithms. */
        const float scaled = (logits[token] - highest) / slot->sampling.temperature;
        const int32_t exponent = (int32_t)(tn_bits_from_float(tn_noise_uniform(key, token)) >> 23);
        if (scaled + (float)(127 - exponent) * 0.7f > best) {
            const float score = scaled + tn_gumbel_noise(key, token);
            winner = score > best ? token : winner;
            best = TN_MAX(score, best);
        }
    }
    return winner;
}

void tn_host_sampler_sample(tn_sample *out, tn_host_sampler *sampler, const tn_step_output *output,
                            const float *logits) {
    slot_state *slot = &sampler->slots[output->slot];
    const int32_t count = sampler->vocabulary;
    const int32_t raw_likeliest = find_highest(logits, count);
    const float *adjusted = logits;
    int32_t token = raw_likeliest;
    if (output->scores) {
        token = token >= 0 ? output->token : token;
    } else if (token >= 0 && (slot->bias_count > 0 || slot->seen_count > 0)) {
        adjust(slot, logits, count);
        adjusted = slot->adjusted;
        token = find_highest(adjusted, count);
    }
    if (!output->scores && token >= 0 && slot->sampling.temperature > 0 &&
        adjusted[token] > -INFINITY) {
        token = draw(slot, adjusted, count, token, output->position);
    }
    out->token = token;
    if (token >= 0 && slot->sampling.logprobs >= 0) {
        out->logprob = logits[token] - list_likeliest(out, slot->sampling.logprobs, logits, count,
                                                      logits[raw_likeliest]);
    }
    if (!output->scores) {
        slot->last_token = TN_MAX(token, 0);
        note_token(slot, slot->last_token, true);
    }
}

int32_t tn_host_sampler_token(const tn_host_sampler *sampler, const tn_step *step,
                              const tn_step_sequence *sequence, int32_t row) {
    const int32_t token = step->tokens[row];
    return token == TN_TOKEN_SAMPLED ? sampler->slots[sequence->slot].last_token : token;
}
