/* Sessions: transcripts that callers extend, with a short-lived sequence for each computation. */
#include "runtime/model.h"

struct tine_session {
    tine_model *model;
    pthread_mutex_t turn; /* held for the whole of a call, and taken before the scheduler's lock */
    tn_transcript transcript; /* changed under the scheduler's lock, which may reclaim its pages */
    int32_t appended;         /* its length after the last append */
};

static void lock_pages(const tine_session *session) {
    pthread_mutex_lock(&session->model->scheduler->lock);
}

static void unlock_pages(const tine_session *session) {
    pthread_mutex_unlock(&session->model->scheduler->lock);
}

static tine_status reserve(tine_session *session, int32_t length, tine_error *error) {
    return tn_transcript_reserve(&session->transcript, length, session->model->rules.page_tokens,
                                 error);
}

tine_status tine_session_create(tine_session **out, tine_model *model, const char *cache_namespace,
                                tine_error *error) {
    *out = NULL;
    TN_TRY(tn_require_task(model, TN_TASK_GENERATION, error));
    tine_session *session = calloc(1, sizeof *session);
    if (!session) {
        return TN_FAIL_MEMORY(error);
    }
    session->model = model;
    pthread_mutex_init(&session->turn, NULL);
    lock_pages(session);
    model->scheduler->sessions++;
    unlock_pages(session);
    const tine_status status = tn_transcript_init(&session->transcript, cache_namespace, error);
    if (status != TINE_OK) {
        tine_session_release(session);
        return status;
    }
    *out = session;
    return TINE_OK;
}

void tine_session_release(tine_session *session) {
    if (!session) {
        return;
    }
    tn_scheduler *scheduler = session->model->scheduler;
    lock_pages(session);
    tn_pages_release(&scheduler->roster.pool, &session->transcript);
    scheduler->sessions--;
    unlock_pages(session);
    tn_transcript_free(&session->transcript);
    pthread_mutex_destroy(&session->turn);
    free(session);
}

static tine_status add_tokens(tine_session *session, const int32_t *tokens, size_t count,
                              tine_error *error) {
    const tn_sequence_rules *rules = &session->model->rules;
    tn_transcript *transcript = &session->transcript;
    if (count == 0) {
        return TINE_OK;
    }
    if (count > (size_t)(rules->context - transcript->token_count)) {
        return TN_FAIL(error, TINE_CONTEXT_EXCEEDED,
                       "the session has %d tokens and cannot take %zu more: the maximum context "
                       "length is %d tokens",
                       transcript->token_count, count, rules->context);
    }
    for (size_t i = 0; i < count; i++) {
        TN_TRY(tn_check_token(tokens[i], rules->vocabulary, "what is appended", error));
    }
    lock_pages(session);
    const tine_status status = reserve(session, transcript->token_count + (int32_t)count, error);
    if (status == TINE_OK) {
        memcpy(transcript->tokens + transcript->token_count, tokens, count * sizeof *tokens);
        session->appended = transcript->token_count += (int32_t)count;
    }
    unlock_pages(session);
    return status;
}

tine_status tine_session_append(tine_session *session, const int32_t *tokens, size_t count,
                                tine_error *error) {
    pthread_mutex_lock(&session->turn);
    const tine_status status = add_tokens(session, tokens, count, error);
    pthread_mutex_unlock(&session->turn);
    return status;
}

tine_status tine_session_fork(tine_session **out, tine_session *session, tine_error *error) {
    const tn_transcript *original = &session->transcript;
    TN_TRY(tine_session_create(out, session->model, tn_namespace_of(original), error));
    tine_session *copy = *out;
    pthread_mutex_lock(&session->turn);
    const tine_status status = add_tokens(copy, original->tokens, original->token_count, error);
    if (status == TINE_OK) {
        copy->appended = session->appended;
        lock_pages(session);
        tn_pages_fork(&session->model->scheduler->roster.pool, &copy->transcript, original);
        unlock_pages(session);
    }
    pthread_mutex_unlock(&session->turn);
    if (status != TINE_OK) {
        tine_session_release(copy);
        *out = NULL;
    }
    return status;
}

/* Fills whichever of `token` and `logits` is not NULL. */
static tine_status compute(tine_logprob *token, float *logits, tine_session *session,
                           const tine_request *settings, tine_error *error) {
    tine_model *model = session->model;
    tn_sequence *sequence = NULL;
    lock_pages(session);
    tine_status status = reserve(session, session->transcript.token_count + 1, error);
    unlock_pages(session);
    TN_TRY(status);
    TN_TRY(tn_sequence_on(&sequence, &session->transcript, session->appended, settings,
                          &model->rules, error));
    sequence->logits = logits;
    tn_scheduler_run(model->scheduler, sequence);
    const tn_answer *answer = &sequence->answer;
    for (const tn_queued_event *node = answer->first; token && node; node = node->next) {
        if (node->event.kind == TINE_EVENT_TOKEN) {
            *token = (tine_logprob){node->event.token, node->event.logprob};
        }
    }
    if (answer->failure.status != TINE_OK) {
        status = TN_FAIL(error, answer->failure.status, "%s", answer->failure.message);
        lock_pages(session);
        session->transcript.token_count = answer->prompt_tokens;
        unlock_pages(session);
    }
    tn_sequence_release(sequence);
    return status;
}

tine_status tine_session_sample(tine_logprob *out, tine_session *session,
                                const tine_request *settings, tine_error *error) {
    pthread_mutex_lock(&session->turn);
    const tine_status status = compute(out, NULL, session, settings, error);
    pthread_mutex_unlock(&session->turn);
    return status;
}

tine_status tine_session_logits(float *out, size_t count, tine_session *session,
                                tine_error *error) {
    const int32_t vocabulary = session->model->rules.vocabulary;
    if (!out || count != (size_t)vocabulary) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "there is room for %zu logits, and the model gives %d", out ? count : 0,
                       vocabulary);
    }
    pthread_mutex_lock(&session->turn);
    const tine_status status = compute(NULL, out, session, NULL, error);
    pthread_mutex_unlock(&session->turn);
    return status;
}

int32_t tine_session_tokens(tine_session *session) {
    lock_pages(session);
    const int32_t count = session->transcript.token_count;
    unlock_pages(session);
    return count;
}

int32_t tine_session_cached_tokens(tine_session *session) {
    lock_pages(session);
    const int32_t count = session->transcript.computed;
    unlock_pages(session);
    return count;
}
