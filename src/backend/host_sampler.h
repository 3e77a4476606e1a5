/* The sample op and its slots, for back ends whose logits are in host memory. */
#ifndef TN_BACKEND_HOST_SAMPLER_H
#define TN_BACKEND_HOST_SAMPLER_H

#include "backend/sampling.h"
#include "backend/step.h"
#include "base/error.h"

typedef struct tn_host_sampler tn_host_sampler;

tine_status tn_host_sampler_new(tn_host_sampler **out, int32_t slots, int32_t vocabulary,
                                tine_error *error);
void tn_host_sampler_free(tn_host_sampler *sampler);
void tn_host_sampler_start(tn_host_sampler *sampler, int32_t index, const tn_slot_setup *setup);

/* Samples one output that has a slot. Threads may sample different slots at once. */
void tn_host_sampler_sample(tn_sample *out, tn_host_sampler *sampler, const tn_step_output *output,
                            const float *logits);

/* The token in a row of a step's sequence, with TN_TOKEN_SAMPLED looked up. */
int32_t tn_host_sampler_token(const tn_host_sampler *sampler, const tn_step *step,
                              const tn_step_sequence *sequence, int32_t row);

#endif
