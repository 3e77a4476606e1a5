/* Reads what embedding and scoring requests share, seats them, and passes their results on. */
#include "server/batches.h"

#include "base/system.h"
#include "server/fields.h"

enum {
    BYTES_PER_SEAT = 256 << 10 /* so that the queue bounds the tokens that wait, too */
};

static bool read_string(const char **out, tn_call *call, const char *field) {
    const tn_json *value = tn_json_get(call->json, field);
    if (!value) {
        return true;
    }
    if (!tn_expect_kind(call, field, value, TN_JSON_STRING)) {
        return false;
    }
    *out = value->string.data;
    return strlen(*out) == value->string.length ||
           TN_REFUSE_FIELD(call, field, "%s cannot hold a NUL", field);
}

bool tn_batches_read_limit(tine_batch_request *request, tn_call *call, const char *field) {
    if (!tn_json_get(call->json, field)) {
        return true;
    }
    int32_t limit = 0;
    if (!tn_read_integer(&limit, call, field, -1, INT32_MAX)) {
        return false;
    }
    request->truncate = true;
    request->max_tokens = TN_MAX(limit, 0);
    return limit != 0 ||
           TN_REFUSE_FIELD(call, field, "%s cannot be 0; -1 is the model's own limit", field);
}

bool tn_batches_read_request(tine_batch_request *out, tn_call *call, const char *task) {
    tine_batch_request_init(out, sizeof *out);
    out->truncate = call->service->truncates;
    return tn_read_model(call) && tn_call_need_task(call, task) &&
           read_string(&out->prompt_name, call, "prompt_name") &&
           read_string(&out->prompt, call, "prompt") &&
           tn_read_flag(&out->truncate, call, call->json, "truncate") &&
           tn_read_flag(&out->truncate, call, call->json, "truncation") &&
           tn_batches_read_limit(out, call, "truncate_prompt_tokens");
}

tine_input *tn_batches_add_inputs(tine_batch_request *request, tn_call *call, const char *field,
                                  size_t count) {
    if (count == 0 || count > TN_MOST_INPUTS) {
        (void)TN_REFUSE_FIELD(call, field, "%s lists %zu texts; it must list from 1 to %d", field,
                              count, TN_MOST_INPUTS);
        return NULL;
    }
    tine_input *inputs = tn_call_alloc(call, count, sizeof *inputs);
    request->inputs = inputs;
    request->input_count = count;
    return inputs;
}

/* The query and the prompt are read again for each input, so a small body can ask for much. */
static bool take_seats(tn_call *call, const tine_batch_request *request, const char *field) {
    const size_t shared = request->query_length + (request->prompt ? strlen(request->prompt) : 0);
    size_t bytes = 0;
    for (size_t i = 0; i < request->input_count; i++) {
        bytes += shared + request->inputs[i].text_length;
    }
    if (bytes > call->service->most_body_bytes) {
        return TN_REFUSE_FIELD(call, field,
                               "with the query and the prompt counted for each, the texts have %zu "
                               "bytes; the limit is %zu",
                               bytes, call->service->most_body_bytes);
    }
    const size_t seats = TN_MIN(1 + bytes / BYTES_PER_SEAT, (size_t)call->engine->seats);
    return tn_call_take_seats(call, (int32_t)seats);
}

bool tn_batches_open(tn_call *call, const tine_batch_request *request, const char *field) {
    if (!take_seats(call, request, field)) {
        return false;
    }
    size_t failed = TINE_NO_INPUT;
    tine_error cause;
    if (tine_batch_open(&call->batch, &failed, call->engine->model, request, &cause) == TINE_OK) {
        call->input_count = request->input_count;
        tn_server_engine_wake(call->engine);
        return true;
    }
    if (failed != TINE_NO_INPUT) {
        const bool may_cut = cause.status == TINE_CONTEXT_EXCEEDED && !request->truncate;
        const tine_error own = cause;
        tn_error_set(&cause, own.status, "%s[%zu]: %s%s", field, failed, own.message,
                     may_cut ? "; \"truncate\": true, or the server's --truncate, would cut it"
                             : "");
    }
    tn_call_refuse_as(call, &cause);
    call->fault.field = failed != TINE_NO_INPUT ? field : NULL;
    return false;
}

bool tn_batches_poll(tn_call *call) {
    tine_results results;
    tine_error cause;
    if (tine_batch_poll(&results, call->batch, &cause) != TINE_OK) {
        return !tn_call_fail_as(call, &cause);
    }
    const size_t first = call->inputs_done;
    for (; call->inputs_done < results.count; call->inputs_done++) {
        call->input_tokens += results.token_counts[call->inputs_done];
    }
    if (results.count > first) {
        call->writer->results(call, &results, first);
    }
    return results.count == call->input_count ||
           !tn_call_check_answer(call, call->output.length, "ask for less");
}

void tn_batches_close(tn_call *call) {
    if (!call->batch) {
        return;
    }
    tn_model_metrics *metrics = &call->engine->metrics;
    if (call->inputs_done == call->input_count) {
        metrics->endings[TN_ENDING_STOP]++;
        tn_histogram_add(&metrics->duration, tn_seconds() - call->arrival);
    } else {
        const bool failed = call->fault.status == TN_HTTP_FAILED;
        metrics->endings[failed ? TN_ENDING_ERROR : TN_ENDING_CANCELLED]++;
    }
    tine_batch_close(call->batch);
    call->batch = NULL;
}

void tn_batches_write_usage(tn_call *call) {
    tn_buffer_append(&call->output, tn_str_of("\"model\":"));
    tn_json_quote(&call->output, tn_str_of(call->engine->name));
    tn_buffer_printf(&call->output, ",\"usage\":{\"prompt_tokens\":%lld,\"total_tokens\":%lld}",
                     (long long)call->input_tokens, (long long)call->input_tokens);
}
