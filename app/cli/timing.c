/* Opens streams on random prompts and reads the clock between their tokens. */
#include "cli/timing.h"

#include <math.h>
#include <stdlib.h>

#include "base/system.h"

static int compare_doubles(const void *a, const void *b) {
    const double left = *(const double *)a;
    const double right = *(const double *)b;
    return (left > right) - (left < right);
}

double tn_median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_doubles);
    return count > 0 ? (values[(count - 1) / 2] + values[count / 2]) / 2 : NAN;
}

/* Knuth's 64-bit linear congruential generator. Its low bits are poor, and are dropped. */
static int32_t draw_token(tn_workload *workload) {
    workload->random = workload->random * 6364136223846793005U + 1442695040888963407U;
    return (int32_t)((workload->random >> 33) % (uint64_t)workload->vocabulary_size);
}

static tine_status open_stream(tine_stream **out, tn_workload *workload, int32_t prompt,
                               int32_t max_tokens, tine_error *error) {
    int32_t *tokens = calloc((size_t)prompt, sizeof *tokens);
    if (!tokens) {
        return TN_FAIL_MEMORY(error);
    }
    for (int32_t i = 0; i < prompt; i++) {
        tokens[i] = draw_token(workload);
    }
    tine_request request = workload->sampling;
    request.prompt = (tine_prompt){.tokens = tokens, .token_count = (size_t)prompt};
    request.max_tokens = max_tokens;
    request.ignore_eos = true;
    const tine_status status = tine_stream_open(out, workload->model, &request, error);
    free(tokens);
    return status;
}

static tine_status await_tokens(tine_stream *stream, int32_t count, tine_error *error) {
    while (count > 0) {
        const tine_event *event = NULL;
        TN_TRY(tine_stream_next(&event, stream, error));
        if (event->kind == TINE_EVENT_DONE) {
            return TN_FAIL(error, TINE_CONTEXT_EXCEEDED, "a stream ended %d tokens early", count);
        }
        count -= event->kind == TINE_EVENT_TOKEN;
    }
    return TINE_OK;
}

tine_status tn_time_prefill(tn_timing *out, tn_workload *workload, int32_t prompt,
                            tine_error *error) {
    tine_stream *stream = NULL;
    const double start = tn_seconds();
    TN_TRY(open_stream(&stream, workload, prompt, 1, error));
    const tine_status status = await_tokens(stream, 1, error);
    *out = (tn_timing){.tokens_per_second = prompt / (tn_seconds() - start), .kv_tokens = prompt};
    tine_stream_close(stream);
    return status;
}

/* A stream that was opened earlier must have kept pace to the end, or the steps were emptier than
 * the batch and the figure would flatter. */
static tine_status end_companion(tn_timing *timing, tine_stream *stream, tn_decode_case decode,
                                 tine_error *error) {
    const tine_event *event = NULL;
    tine_stream_cancel(stream);
    TN_TRY(tine_stream_next(&event, stream, error));
    if (event->generated_tokens >= decode.companion_tokens) {
        return TN_FAIL(error, TINE_CONTEXT_EXCEEDED,
                       "the %d sequences did not all run together to the end; raise --context or "
                       "--prefill-chunk, or lower --batch, --depth or --generate",
                       decode.batch);
    }
    timing->kv_tokens += event->prompt_tokens + event->generated_tokens - 1;
    return TINE_OK;
}

/* Streams start in the order opened, so from the last one's first token on, all are decoding. */
static tine_status time_batch(tn_timing *out, tine_stream **streams, tn_workload *workload,
                              tn_decode_case decode, tine_error *error) {
    const int32_t last = decode.batch - 1;
    for (int32_t i = 0; i <= last; i++) {
        const int32_t max_tokens = i == last ? decode.generate + 1 : decode.companion_tokens;
        TN_TRY(open_stream(&streams[i], workload, decode.depth, max_tokens, error));
    }
    TN_TRY(await_tokens(streams[last], 1, error));
    const double start = tn_seconds();
    TN_TRY(await_tokens(streams[last], decode.generate, error));
    out->tokens_per_second = (double)decode.batch * decode.generate / (tn_seconds() - start);
    out->kv_tokens = decode.depth + decode.generate;
    for (int32_t i = 0; i < last; i++) {
        TN_TRY(end_companion(out, streams[i], decode, error));
    }
    return TINE_OK;
}

tine_status tn_time_decode(tn_timing *out, tn_workload *workload, tn_decode_case decode,
                           tine_error *error) {
    tine_stream **streams = calloc((size_t)decode.batch, sizeof(tine_stream *));
    if (!streams) {
        return TN_FAIL_MEMORY(error);
    }
    const tine_status status = time_batch(out, streams, workload, decode, error);
    for (int32_t i = 0; i < decode.batch && streams[i]; i++) {
        tine_stream_close(streams[i]);
    }
    free(streams);
    return status;
}
