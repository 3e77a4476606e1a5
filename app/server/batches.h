/* The batch behind a call that embeds or scores, whatever its dialect. */
#ifndef TN_SERVER_BATCHES_H
#define TN_SERVER_BATCHES_H

#include "server/call.h"

enum {
    TN_MOST_INPUTS = 2048
};

/* Reads the model, which must be for `task`, and the fields that both tasks share. */
bool tn_batches_read_request(tine_batch_request *out, tn_call *call, const char *task);

/* Reads an optional limit on an input's tokens, which also asks for truncation. */
bool tn_batches_read_limit(tine_batch_request *request, tn_call *call, const char *field);

/* Makes room for the inputs that `field` lists. NULL after a fault. */
tine_input *tn_batches_add_inputs(tine_batch_request *request, tn_call *call, const char *field,
                                  size_t count);

/* Takes seats and tokenises, on a worker. Then the call needs a writer that has `results`. */
bool tn_batches_open(tn_call *call, const tine_batch_request *request, const char *field);

/* Gives the writer what is new, on the event loop. Returns whether the call is over. */
bool tn_batches_poll(tn_call *call);

/* Cancels what is still running, on the event loop. The seats stay taken. */
void tn_batches_close(tn_call *call);

/* Appends the answer's "model" and "usage". */
void tn_batches_write_usage(tn_call *call);

#endif
