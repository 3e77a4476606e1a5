/* Turns the inputs of an embedding or scoring call into passages, on several threads. */
#ifndef TN_RUNTIME_INTAKE_H
#define TN_RUNTIME_INTAKE_H

#include "runtime/passage.h"

typedef struct tn_intake tn_intake;

/* Without a `tokenizer`, `no_tokenizer` is what a text is refused with. */
tine_status tn_intake_new(tn_intake **out, const tn_task *task, const tine_model_info *info,
                          const tine_tokenizer *tokenizer, const tine_error *no_tokenizer,
                          tine_error *error);
void tn_intake_free(tn_intake *intake);

/* Checks a request, and gives what all its inputs have in common. */
tine_status tn_intake_check(tn_passage_input *out, const tn_intake *intake,
                            const tine_batch_request *request, tine_error *error);

/* The end of a run of inputs, from `first`, that has about so many tokens. */
size_t tn_intake_slice(const tine_batch_request *request, const tn_passage_input *common,
                       size_t first, size_t tokens);

/* Any number of threads may call. After a failure, `*failed` is the first input at fault. */
tine_status tn_intake_read(tn_passage *out, size_t *failed, tn_intake *intake,
                           const tn_passage_input *common, const tine_input *inputs, size_t count,
                           tine_error *error);

#endif
