/* The streams behind a call, whatever its dialect: opening, reading and closing them. */
#ifndef TN_SERVER_GENERATION_H
#define TN_SERVER_GENERATION_H

#include "server/call.h"

enum {
    TN_MOST_CHOICES = 256
};

/* Opens `each` streams for every prompt, on a worker. A seed grows by the choice's index. */
bool tn_generation_open(tn_call *call, const tine_request *settings, const tine_prompt *prompts,
                        size_t prompt_count, size_t each);

/* Gives the writer some of the events that are ready, on the event loop, and rings for another turn
 * if there may be more. Returns whether the call is over, by a fault or as all its choices are. */
bool tn_generation_poll(tn_call *call);

/* Cancels what is still running, on the event loop. */
void tn_generation_close(tn_call *call);

#endif
