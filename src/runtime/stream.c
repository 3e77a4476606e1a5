/* The public face of a request: a stream of events, pulled or sent to a callback. */
#include "runtime/model.h"

struct tine_stream {
    tn_scheduler *scheduler;
    tn_sequence *sequence;
    tn_queued_event *lent;
};

static bool has_ended(const tine_stream *stream) {
    return stream->lent && stream->lent->event.kind == TINE_EVENT_DONE;
}

static tine_status make_stream(tine_stream **out, tine_model *model, const tine_request *request,
                               tn_sequence_series *series, tine_error *error) {
    tn_sequence *sequence = NULL;
    TN_TRY(tn_sequence_new(&sequence, request, series, &model->rules, error));
    *out = malloc(sizeof **out);
    if (!*out) {
        tn_sequence_release(sequence);
        return TN_FAIL_MEMORY(error);
    }
    **out = (tine_stream){.scheduler = model->scheduler, .sequence = sequence};
    return TINE_OK;
}

tine_status tine_stream_open_many(tine_stream **out, size_t count, tine_model *model,
                                  const tine_request *request, tine_error *error) {
    for (size_t i = 0; i < count; i++) {
        out[i] = NULL;
    }
    TN_TRY(tn_require_task(model, TN_TASK_GENERATION, error));
    tn_sequence_series series = {0};
    tine_status status = TINE_OK;
    for (size_t i = 0; status == TINE_OK && i < count; i++) {
        series.index = i;
        status = make_stream(&out[i], model, request, &series, error);
    }
    tn_encoded_prompt_free(&series.prompt);
    for (size_t i = 0; i < count && out[i]; i++) {
        if (status == TINE_OK) {
            tn_scheduler_add(model->scheduler, out[i]->sequence);
        } else {
            tn_sequence_release(out[i]->sequence);
            free(out[i]);
            out[i] = NULL;
        }
    }
    return status;
}

tine_status tine_stream_open(tine_stream **out, tine_model *model, const tine_request *request,
                             tine_error *error) {
    return tine_stream_open_many(out, 1, model, request, error);
}

static tine_status next_event(const tine_event **out, tine_stream *stream, bool waits,
                              tine_error *error) {
    *out = NULL;
    if (has_ended(stream)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "the stream has ended");
    }
    free(stream->lent);
    TN_TRY(tn_scheduler_next(&stream->lent, stream->scheduler, stream->sequence, waits, error));
    *out = stream->lent ? &stream->lent->event : NULL;
    return TINE_OK;
}

tine_status tine_stream_next(const tine_event **out, tine_stream *stream, tine_error *error) {
    return next_event(out, stream, true, error);
}

tine_status tine_stream_poll(const tine_event **out, tine_stream *stream, tine_error *error) {
    return next_event(out, stream, false, error);
}

void tine_stream_cancel(tine_stream *stream) {
    stream->sequence->cancelled = true;
}

void tine_stream_close(tine_stream *stream) {
    if (stream) {
        tn_scheduler_drop(stream->scheduler, stream->sequence);
        free(stream->lent);
        free(stream);
    }
}

tine_status tine_generate(tine_model *model, const tine_request *request, tine_event_fn on_event,
                          void *user, tine_error *error) {
    tine_stream *stream = NULL;
    tine_status status = tine_stream_open(&stream, model, request, error);
    while (status == TINE_OK && !has_ended(stream)) {
        const tine_event *event = NULL;
        status = tine_stream_next(&event, stream, error);
        if (status == TINE_OK && !on_event(event, user)) {
            tine_stream_cancel(stream);
        }
    }
    tine_stream_close(stream);
    return status;
}
