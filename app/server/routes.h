/* Which function answers which path. */
#ifndef TN_SERVER_ROUTES_H
#define TN_SERVER_ROUTES_H

#include "server/call.h"

/* Writes a fault as a dialect does: as a body, or as the last event of a stream. */
typedef void (*tn_fault_writer)(tn_buffer *out, const tn_fault *fault, bool streamed);

typedef struct tn_route {
    const char *path; /* one that ends in a slash takes all the paths below it */
    bool (*answer)(tn_call *call);
    tn_fault_writer write_fault;
    bool is_post; /* which runs on a worker; a GET runs on the event loop */
    bool needs_no_key;
    bool needs_no_model; /* so it answers during the load and the drain too */
} tn_route;

/* For a path that is unknown, a route that says so. */
const tn_route *tn_route_for(const char *path);
bool tn_route_is_known(const tn_route *route);

/* Refuses a call while the models load or the server drains. */
bool tn_call_need_service(tn_call *call);

bool tn_route_chat(tn_call *call);
bool tn_route_completions(tn_call *call);
bool tn_route_embeddings(tn_call *call);
bool tn_route_rerank(tn_call *call);
bool tn_route_rerank_2(tn_call *call);
bool tn_route_models(tn_call *call);
bool tn_route_model(tn_call *call);
bool tn_route_tokenize(tn_call *call);
bool tn_route_detokenize(tn_call *call);
bool tn_route_metrics(tn_call *call);

#endif
