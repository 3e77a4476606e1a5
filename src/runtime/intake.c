/* Checks a batch's request and its ids, and shares its texts among a pool of threads. */
#include "runtime/intake.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/threads.h"

enum {
    MOST_THREADS = 32,
    BYTES_PER_TOKEN = 5,
    /* With fewer, the pool's threads would only get in the way of the step that follows. */
    FEWEST_SHARED_TOKENS = 4096,
};

struct tn_intake {
    const tn_task *task;
    tn_passage_reader reader;
    tine_error no_reader;
    pthread_mutex_t pool_taken;
    tn_pool *pool;
};

tine_status tn_intake_new(tn_intake **out, const tn_task *task, const tine_model_info *info,
                          const tine_tokenizer *tokenizer, const tine_error *no_tokenizer,
                          tine_error *error) {
    tn_intake *intake = *out = calloc(1, sizeof *intake);
    if (!intake) {
        return TN_FAIL_MEMORY(error);
    }
    *intake = (tn_intake){.task = task};
    pthread_mutex_init(&intake->pool_taken, NULL);
    tine_error cause;
    if (!tokenizer) {
        intake->no_reader = *no_tokenizer;
    } else if (tn_passage_reader_open(&intake->reader, task, tokenizer, &cause) != TINE_OK) {
        intake->no_reader = cause;
    }
    return intake->no_reader.status == TINE_OUT_OF_MEMORY
               ? TN_FAIL_MEMORY(error)
               : tn_pool_new(&intake->pool, TN_MIN(info->threads, MOST_THREADS), error);
}

void tn_intake_free(tn_intake *intake) {
    if (intake) {
        tn_pool_free(intake->pool);
        pthread_mutex_destroy(&intake->pool_taken);
        tn_passage_reader_close(&intake->reader);
        free(intake);
    }
}

static tine_status check_numbers(const tn_task *task, const tine_batch_request *request,
                                 tine_error *error) {
    if (request->input_count > INT32_MAX || (request->input_count > 0 && !request->inputs)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "inputs is NULL, or input_count is over %d",
                       INT32_MAX);
    }
    if (request->max_tokens < 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "max_tokens cannot be negative");
    }
    if (task->kind == TN_TASK_SCORING) {
        return request->dimensions == 0
                   ? TINE_OK
                   : TN_FAIL(error, TINE_INVALID_ARGUMENT, "a score has no dimensions");
    }
    if (request->dimensions < 0 || request->dimensions > task->width) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "dimensions is %d; for this model it must be from 1 to %d",
                       request->dimensions, task->width);
    }
    return request->query ? TN_FAIL(error, TINE_INVALID_ARGUMENT, "only scoring takes a query")
                          : TINE_OK;
}

tine_status tn_intake_check(tn_passage_input *out, const tn_intake *intake,
                            const tine_batch_request *request, tine_error *error) {
    TN_TRY(check_numbers(intake->task, request, error));
    *out = (tn_passage_input){
        .text = {request->query, request->query ? request->query_length : 0},
        .limit =
            TN_MIN(request->max_tokens ? request->max_tokens : INT32_MAX, intake->task->max_tokens),
        .truncate = request->truncate,
    };
    TN_TRY(tn_utf8_check(out->text, "the query", error));
    if (!request->prompt) {
        return tn_passage_prompt(&out->prompt, intake->task, request->prompt_name, error);
    }
    if (request->prompt_name) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "give a prompt or its name, not both");
    }
    out->prompt = tn_str_of(request->prompt);
    return tn_utf8_check(out->prompt, "the prompt", error);
}

static size_t guess_tokens(const tn_passage_input *common, const tine_input *input) {
    const size_t bytes = common->prompt.length + common->text.length + input->text_length;
    return input->text ? 1 + bytes / BYTES_PER_TOKEN : input->token_count;
}

size_t tn_intake_slice(const tine_batch_request *request, const tn_passage_input *common,
                       size_t first, size_t tokens) {
    size_t end = first;
    for (size_t sum = 0; end < request->input_count && sum < tokens; end++) {
        sum += TN_MIN(guess_tokens(common, &request->inputs[end]), (size_t)common->limit);
    }
    return end;
}

static tine_status read_segments(tn_passage *out, const tn_task *task, const tine_input *input,
                                 tine_error *error) {
    const int32_t kinds = task->ignores_segments ? 0 : task->lookups.segments;
    if (kinds < 2 || (!input->segments && task->kind == TN_TASK_EMBEDDING)) {
        return TINE_OK;
    }
    if (!input->segments) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "this model tells a query from a document by segments, so ids need those");
    }
    tn_tokens *segments = &out->segments;
    if (!TN_RESERVE(segments->ids, segments->capacity, input->token_count)) {
        return TN_FAIL_MEMORY(error);
    }
    for (; segments->count < input->token_count; segments->count++) {
        const int32_t segment = segments->ids[segments->count] = input->segments[segments->count];
        if (segment < 0 || segment >= kinds) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "the input has segment %d, but the model's are 0 to %d", segment,
                           kinds - 1);
        }
    }
    return TINE_OK;
}

static tine_status read_text(tn_passage *out, const tn_intake *intake, tn_passage_input whole,
                             tn_str text, tine_error *error) {
    if (intake->no_reader.status != TINE_OK) {
        return TN_FAIL(error, intake->no_reader.status, "%s", intake->no_reader.message);
    }
    const bool scores = intake->task->kind == TN_TASK_SCORING;
    if (scores && !whole.text.data) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "a text cannot be scored without a query");
    }
    *(scores ? &whole.document : &whole.text) = text;
    return tn_passage_encode(out, &intake->reader, &whole, error);
}

static tine_status read_input(tn_passage *out, const tn_intake *intake,
                              const tn_passage_input *common, const tine_input *input,
                              tine_error *error) {
    if (!input->text == !input->tokens) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "an input has exactly one of text and tokens");
    }
    if (input->text) {
        return read_text(out, intake, *common, (tn_str){input->text, input->text_length}, error);
    }
    TN_TRY(tn_passage_of_ids(out, intake->task, input->tokens, input->token_count, common->limit,
                             error));
    return read_segments(out, intake->task, input, error);
}

typedef struct reading {
    const tn_intake *intake;
    const tn_passage_input *common;
    const tine_input *inputs;
    tn_passage *passages;
    pthread_mutex_t lock; /* held to change the next two */
    atomic_int failed;
    tine_error failure;
} reading;

static void read_one(void *context, int32_t index, int32_t thread) {
    (void)thread;
    reading *job = context;
    tine_error cause;
    if (index < job->failed && read_input(&job->passages[index], job->intake, job->common,
                                          &job->inputs[index], &cause) != TINE_OK) {
        pthread_mutex_lock(&job->lock);
        if (index < job->failed) {
            job->failed = index;
            job->failure = cause;
        }
        pthread_mutex_unlock(&job->lock);
    }
}

/* A call that finds the pool taken works alone, and so never waits behind a larger one. */
tine_status tn_intake_read(tn_passage *out, size_t *failed, tn_intake *intake,
                           const tn_passage_input *common, const tine_input *inputs, size_t count,
                           tine_error *error) {
    reading job = {intake, common, inputs, out, PTHREAD_MUTEX_INITIALIZER, .failed = INT32_MAX};
    size_t tokens = 0;
    for (size_t i = 0; i < count && tokens < FEWEST_SHARED_TOKENS; i++) {
        tokens += guess_tokens(common, &inputs[i]);
    }
    if (tokens >= FEWEST_SHARED_TOKENS && pthread_mutex_trylock(&intake->pool_taken) == 0) {
        tn_pool_run(intake->pool, (int32_t)count, read_one, &job);
        pthread_mutex_unlock(&intake->pool_taken);
    } else {
        for (size_t i = 0; i < count; i++) {
            read_one(&job, (int32_t)i, 0);
        }
    }
    pthread_mutex_destroy(&job.lock);
    *failed = (size_t)job.failed;
    return job.failure.status == TINE_OK
               ? TINE_OK
               : TN_FAIL(error, job.failure.status, "%s", job.failure.message);
}
