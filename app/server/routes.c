/* The table of routes, and the probes of liveness and readiness. */
#include "server/routes.h"

#include "server/openai.h"

bool tn_call_need_service(tn_call *call) {
    switch (call->service->phase) {
    case TN_PHASE_LOADING:
        return TN_REFUSE(call, TN_HTTP_UNAVAILABLE, "loading", NULL, "the server is still loading");
    case TN_PHASE_DRAINING:
        return TN_REFUSE(call, TN_HTTP_UNAVAILABLE, "draining", NULL, "the server is stopping");
    default:
        return true;
    }
}

/* A model whose device has failed never recovers, so a supervisor should restart the process. */
static bool report_health(tn_call *call) {
    for (size_t i = 0; i < call->service->engine_count; i++) {
        const tn_server_engine *engine = &call->service->engines[i];
        if (engine->broken) {
            return TN_REFUSE(call, TN_HTTP_UNAVAILABLE, "device_failed", NULL,
                             "a model's device has failed");
        }
    }
    tn_buffer_append(&call->output, tn_str_of("{\"status\":\"ok\"}"));
    return true;
}

static bool report_unknown(tn_call *call) {
    return TN_REFUSE(call, TN_HTTP_NOT_FOUND, "unknown_url", NULL, "there is no route %.200s",
                     call->path);
}

static const tn_route routes[] = {
    {"/v1/chat/completions", tn_route_chat, tn_openai_write_fault, .is_post = true},
    {"/v1/completions", tn_route_completions, tn_openai_write_fault, .is_post = true},
    {"/v1/embeddings", tn_route_embeddings, tn_openai_write_fault, .is_post = true},
    {"/v1/rerank", tn_route_rerank, tn_openai_write_fault, .is_post = true},
    {"/v2/rerank", tn_route_rerank_2, tn_openai_write_fault, .is_post = true},
    {"/v1/models", tn_route_models, tn_openai_write_fault, .is_post = false},
    {"/v1/models/", tn_route_model, tn_openai_write_fault, .is_post = false},
    {"/tokenize", tn_route_tokenize, tn_openai_write_fault, .is_post = true},
    {"/detokenize", tn_route_detokenize, tn_openai_write_fault, .is_post = true},
    {"/health", report_health, tn_openai_write_fault, .needs_no_key = true, .needs_no_model = true},
    {"/ready", report_health, tn_openai_write_fault, .needs_no_key = true},
    {"/metrics", tn_route_metrics, tn_openai_write_fault, .needs_no_model = true},
};

static const tn_route unknown = {"(unknown path)", report_unknown, tn_openai_write_fault,
                                 .needs_no_model = true};

const tn_route *tn_route_for(const char *path) {
    for (size_t i = 0; i < TN_COUNT(routes); i++) {
        const tn_str own = tn_str_of(routes[i].path);
        if (tn_str_ends_with(own, tn_str_of("/")) ? tn_str_starts_with(tn_str_of(path), own)
                                                  : tn_str_is(own, path)) {
            return &routes[i];
        }
    }
    return &unknown;
}

bool tn_route_is_known(const tn_route *route) {
    return route != &unknown;
}
