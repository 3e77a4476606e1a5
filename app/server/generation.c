/* Seats a call's choices, passes their events on, and times them. */
#include "server/generation.h"

#include "base/system.h"

/* Or a model that outran its writer, or a long echo, would keep the loop from other clients. */
enum {
    EVENTS_PER_TURN = 2 * TN_MOST_CHOICES
};

static bool take_seats(tn_call *call, size_t count) {
    const int32_t most = TN_MIN(call->engine->seats, TN_MOST_CHOICES);
    if (count > (size_t)most) {
        return TN_REFUSE_FIELD(call, "n", "n times the number of prompts is %zu; the limit is %d",
                               count, most);
    }
    return tn_call_take_seats(call, (int32_t)count);
}

static void return_seats(tn_call *call, int32_t count) {
    call->seats -= count;
    atomic_fetch_sub(&call->engine->seats_taken, count);
}

static void close_stream(tn_call *call, tn_choice *choice) {
    tine_stream_close(choice->stream);
    choice->stream = NULL;
    return_seats(call, 1);
}

static bool open_streams(tn_call *call, const tine_request *settings, const tine_prompt *prompts,
                         size_t each) {
    for (size_t first = 0; first < call->choice_count; first += each) {
        if (atomic_load(&call->abandoned)) {
            return TN_REFUSE(call, TN_HTTP_CLIENT_LEFT, NULL, NULL, "the client has left");
        }
        tine_request request = *settings;
        request.prompt = prompts[first / each];
        if (request.seed >= 0) {
            request.seed = (int64_t)(((uint64_t)request.seed + first) & INT64_MAX);
        }
        tine_stream *streams[TN_MOST_CHOICES];
        tine_error cause;
        if (tine_stream_open_many(streams, each, call->engine->model, &request, &cause)) {
            return tn_call_refuse_as(call, &cause);
        }
        for (size_t i = 0; i < each; i++) {
            call->choices[first + i].stream = streams[i];
        }
    }
    return true;
}

bool tn_generation_open(tn_call *call, const tine_request *settings, const tine_prompt *prompts,
                        size_t prompt_count, size_t each) {
    if (!take_seats(call, prompt_count * each)) {
        return false;
    }
    call->choices = tn_call_alloc(call, prompt_count * each, sizeof *call->choices);
    if (!call->choices) {
        return false;
    }
    call->choice_count = prompt_count * each;
    const bool opened = open_streams(call, settings, prompts, each);
    if (opened) {
        tn_server_engine_wake(call->engine);
    }
    return opened;
}

static void record(tn_call *call, tn_choice *choice, const tine_event *event) {
    tn_model_metrics *metrics = &call->engine->metrics;
    const double now = tn_seconds();
    if (event->kind == TINE_EVENT_TOKEN) {
        if (choice->last_token_time > 0) {
            tn_histogram_add(&metrics->between_tokens, now - choice->last_token_time);
        } else {
            tn_histogram_add(&metrics->first_token, now - call->arrival);
        }
        choice->last_token_time = now;
    } else if (event->kind == TINE_EVENT_DONE) {
        tn_histogram_add(&metrics->duration, now - call->arrival);
        metrics->endings[event->finish == TINE_FINISH_STOP ? TN_ENDING_STOP : TN_ENDING_LENGTH]++;
    }
    choice->prompt_tokens = event->prompt_tokens;
    choice->cached_tokens = event->cached_tokens;
    choice->generated_tokens = event->generated_tokens;
}

static bool poll_choice(tn_call *call, size_t index) {
    tn_choice *choice = &call->choices[index];
    for (size_t left = EVENTS_PER_TURN / call->choice_count; choice->stream; left--) {
        if (left == 0) {
            tn_bell_ring(call->engine->stepped);
            break;
        }
        const tine_event *event = NULL;
        tine_error cause;
        if (tine_stream_poll(&event, choice->stream, &cause) != TINE_OK) {
            return tn_call_fail_as(call, &cause);
        }
        if (!event) {
            break;
        }
        record(call, choice, event);
        call->writer->event(call, index, event);
        if (event->kind == TINE_EVENT_DONE) {
            close_stream(call, choice);
        }
    }
    return call->fault.status == 0 &&
           tn_call_check_answer(call, call->held_bytes,
                                call->streamed ? "ask for less" : "stream it, or ask for less");
}

bool tn_generation_poll(tn_call *call) {
    for (size_t i = 0; i < call->choice_count; i++) {
        if (!poll_choice(call, i)) {
            return true;
        }
    }
    if (call->seats == 0) {
        call->writer->end(call);
    }
    return call->seats == 0;
}

void tn_generation_close(tn_call *call) {
    if (call->seats > 0) {
        const bool failed = call->fault.status == TN_HTTP_FAILED;
        for (size_t i = 0; i < call->choice_count; i++) {
            if (call->choices[i].stream) {
                call->engine->metrics.endings[failed ? TN_ENDING_ERROR : TN_ENDING_CANCELLED]++;
                close_stream(call, &call->choices[i]);
            }
        }
        return_seats(call, call->seats);
        tn_server_engine_wake(call->engine);
    }
    if (call->writer && call->writer->release) {
        call->writer->release(call);
    }
}
