/* /v1/rerank and /v2/rerank. One answer has the fields of both Cohere's shape and Jina's. */
#include <stdlib.h>

#include "base/floats.h"
#include "base/system.h"
#include "server/batches.h"
#include "server/fields.h"
#include "server/routes.h"

typedef struct document {
    size_t index;
    float score;
    tn_str text; /* has no data unless it is to be returned */
} document;

/* It lives in the call's arena. */
typedef struct ranking {
    document *documents;
    int32_t top;
} ranking;

static int by_rank(const void *left, const void *right) {
    const document *a = left;
    const document *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : (a->index > b->index) - (a->index < b->index);
}

static void write_document(tn_buffer *out, const document *each) {
    tn_buffer_printf(out, "{\"index\":%zu,\"relevance_score\":", each->index);
    tn_append_floats(out, &each->score, 1);
    if (each->text.data) {
        tn_buffer_append(out, tn_str_of(",\"document\":{\"text\":"));
        tn_json_quote(out, each->text);
        tn_buffer_append(out, tn_str_of("}"));
    }
    tn_buffer_append(out, tn_str_of("}"));
}

static void write_ranking(tn_call *call, const tine_results *results, size_t first) {
    const ranking *state = call->writer_state;
    for (size_t i = first; i < results->count; i++) {
        state->documents[i].score = results->numbers[i];
    }
    if (results->count < call->input_count) {
        return;
    }
    qsort(state->documents, results->count, sizeof *state->documents, by_rank);
    tn_buffer *out = &call->output;
    tn_buffer_printf(out, "{\"id\":\"rerank-%016llx\",\"object\":\"list\",\"results\":[",
                     (unsigned long long)tn_random_seed());
    for (size_t i = 0; i < TN_MIN(results->count, (size_t)state->top); i++) {
        tn_buffer_append(out, tn_str_of(i ? "," : ""));
        write_document(out, &state->documents[i]);
    }
    tn_buffer_append(out, tn_str_of("],"));
    tn_batches_write_usage(call);
    tn_buffer_printf(out, ",\"meta\":{\"tokens\":{\"input_tokens\":%lld}}}",
                     (long long)call->input_tokens);
}

static const tn_writer writer = {.results = write_ranking};

static bool check_rank_fields(tn_call *call) {
    const tn_json *fields = tn_json_get(call->json, "rank_fields");
    return !fields ||
           (fields->kind == TN_JSON_ARRAY && fields->count == 1 &&
            fields->items->kind == TN_JSON_STRING && tn_str_is(fields->items->string, "text")) ||
           TN_REFUSE(call, TN_HTTP_BAD_REQUEST, "unsupported_parameter", "rank_fields",
                     "rank_fields is not supported: only a document's \"text\" is ranked");
}

static bool read_documents(ranking *state, tine_batch_request *request, tn_call *call,
                           bool returns_text) {
    const char *field = "documents";
    const tn_json *given = tn_json_get(call->json, field);
    if (!tn_expect_kind(call, field, given, TN_JSON_ARRAY)) {
        return false;
    }
    tine_input *inputs = tn_batches_add_inputs(request, call, field, given->count);
    state->documents = inputs ? tn_call_alloc(call, given->count, sizeof(document)) : NULL;
    for (size_t i = 0; state->documents && i < given->count; i++) {
        const tn_json *item = &given->items[i];
        const tn_json *text = item->kind == TN_JSON_OBJECT ? tn_json_get(item, "text") : item;
        if (!tn_json_is(text, TN_JSON_STRING)) {
            return TN_REFUSE_FIELD(call, field,
                                   "%s[%zu] must be a string, or an object whose \"text\" is one",
                                   field, i);
        }
        inputs[i] = (tine_input){text->string.data, .text_length = text->string.length};
        const char *kept = returns_text
                               ? tn_arena_copy(&call->arena, text->string.data, text->string.length)
                               : NULL;
        if (returns_text && !kept) {
            return TN_REFUSE_MEMORY(call);
        }
        state->documents[i] = (document){i, .text = {kept, text->string.length}};
    }
    return state->documents != NULL;
}

static bool rerank(tn_call *call, bool returns_text) {
    tine_batch_request request;
    const tn_json *query = tn_json_get(call->json, "query");
    ranking *state = call->writer_state = tn_call_alloc(call, 1, sizeof *state);
    if (!state) {
        return false;
    }
    state->top = INT32_MAX;
    if (!tn_batches_read_request(&request, call, "scoring") ||
        !tn_batches_read_limit(&request, call, "max_tokens_per_doc") ||
        !tn_expect_kind(call, "query", query, TN_JSON_STRING) || !check_rank_fields(call) ||
        !tn_read_integer(&state->top, call, "top_n", 1, INT32_MAX) ||
        !tn_read_flag(&returns_text, call, call->json, "return_documents") ||
        !read_documents(state, &request, call, returns_text)) {
        return false;
    }
    request.query = query->string.data;
    request.query_length = query->string.length;
    if (!tn_batches_open(call, &request, "documents")) {
        return false;
    }
    call->writer = &writer;
    return true;
}

/* Jina's clients expect the documents back unless they say otherwise, and Cohere's do not mind. */
bool tn_route_rerank(tn_call *call) {
    return rerank(call, true);
}

bool tn_route_rerank_2(tn_call *call) {
    return rerank(call, false);
}
