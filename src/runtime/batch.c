/* The public face of embedding and scoring: a batch, waited for or polled. */
#include "runtime/model.h"
#include "runtime/sized.h"

struct tine_batch {
    tine_model *model;
    tn_batch work;
};

/* What a batch needs only until its inputs are read. */
typedef struct order {
    tine_batch_request request;
    tn_passage_input common;
    size_t failed_input;
} order;

static const tine_results no_results = {.failed_input = TINE_NO_INPUT};

void tine_batch_request_init(tine_batch_request *request, size_t size) {
    tn_sized_export(request, size, &(tine_batch_request){0}, sizeof *request);
}

void tine_results_free(tine_results *results) {
    free(results->numbers);
    free(results->token_counts);
    *results = no_results;
}

void tine_batch_close(tine_batch *batch) {
    if (!batch) {
        return;
    }
    tn_batch *work = &batch->work;
    tn_batcher_drop(batch->model->batcher, work);
    for (size_t i = 0; work->passages && i < work->count; i++) {
        tn_passage_free(&work->passages[i]);
    }
    free(work->passages);
    tine_results_free(&work->results);
    free(batch);
}

/* Close `*out` after a failure too. */
static tine_status make_batch(tine_batch **out, order *asked, tine_model *model,
                              const tine_batch_request *given, tine_error *error) {
    const tine_batch_request *request = &asked->request;
    TN_TRY(tn_sized_import(&asked->request, sizeof *request, given, "tine_batch_request", error));
    TN_TRY(tn_intake_check(&asked->common, model->intake, request, error));
    tine_batch *batch = *out = calloc(1, sizeof *batch);
    if (!batch) {
        return TN_FAIL_MEMORY(error);
    }
    batch->model = model;
    tn_batch *work = &batch->work;
    work->count = request->input_count;
    work->dimensions = request->dimensions;
    tine_results *results = &work->results;
    *results = no_results;
    results->width = request->dimensions ? request->dimensions : model->architecture.task.width;
    const size_t room = TN_MAX(work->count, 1);
    work->passages = calloc(room, sizeof *work->passages);
    results->numbers = calloc(room, results->width * sizeof(float));
    results->token_counts = calloc(room, sizeof *results->token_counts);
    return work->passages && results->numbers && results->token_counts ? TINE_OK
                                                                       : TN_FAIL_MEMORY(error);
}

/* Reads the next inputs, of about so many tokens, and lets steps take them. */
static tine_status read_inputs(tine_batch *batch, order *asked, size_t tokens, tine_error *error) {
    tn_batch *work = &batch->work;
    const size_t first = work->ready;
    const size_t end = tn_intake_slice(&asked->request, &asked->common, first, tokens);
    if (end == first) {
        return TINE_OK;
    }
    size_t failed = 0;
    const tine_status status =
        tn_intake_read(work->passages + first, &failed, batch->model->intake, &asked->common,
                       asked->request.inputs + first, end - first, error);
    if (status != TINE_OK) {
        asked->failed_input = first + failed;
        return status;
    }
    for (size_t i = first; i < end; i++) {
        work->results.token_counts[i] = (int32_t)work->passages[i].tokens.count;
    }
    tn_batcher_offer(batch->model->batcher, work, end);
    return TINE_OK;
}

tine_status tine_batch_open(tine_batch **out, size_t *failed_input, tine_model *model,
                            const tine_batch_request *request, tine_error *error) {
    *out = NULL;
    order asked = {.failed_input = TINE_NO_INPUT};
    tine_status status = model->batcher ? make_batch(out, &asked, model, request, error)
                                        : tn_refuse_task(model, "embedding or scoring", error);
    if (status == TINE_OK) {
        status = read_inputs(*out, &asked, SIZE_MAX, error);
    }
    if (status != TINE_OK) {
        tine_batch_close(*out);
        *out = NULL;
    }
    if (failed_input) {
        *failed_input = asked.failed_input;
    }
    return status;
}

tine_status tine_batch_poll(tine_results *out, tine_batch *batch, tine_error *error) {
    return tn_batcher_poll(out, batch->model->batcher, &batch->work, error);
}

/* While a GPU runs a step, the next one's inputs are read. The CPU has nothing to gain by that, and
 * so finds a bad input before it has computed any. */
static tine_status compute(tine_batch *batch, order *asked, tine_error *error) {
    const tine_model *model = batch->model;
    const tine_batch_request *request = &asked->request;
    const size_t chunk = model->placement.info.prefill_chunk;
    const size_t slice = model->engine.backend->steps_ahead > 0 ? chunk + chunk / 4 : SIZE_MAX;
    for (tine_results results = no_results; results.count < request->input_count;) {
        TN_TRY(read_inputs(batch, asked, slice, error));
        tn_batcher_step(model->batcher, &batch->work);
        const tine_status status = tine_batch_poll(&results, batch, error);
        asked->failed_input = results.failed_input;
        TN_TRY(status);
        const double fraction = (double)results.count / (double)request->input_count;
        if (request->on_progress && !request->on_progress(fraction, request->user)) {
            return TN_FAIL(error, TINE_CANCELLED, "the call was cancelled");
        }
    }
    return TINE_OK;
}

static tine_status run(tine_results *out, tine_model *model, tn_task_kind kind,
                       const tine_batch_request *request, tine_error *error) {
    *out = no_results;
    TN_TRY(tn_require_task(model, kind, error));
    tine_batch *batch = NULL;
    order asked = {.failed_input = TINE_NO_INPUT};
    tine_status status = make_batch(&batch, &asked, model, request, error);
    if (status == TINE_OK) {
        status = compute(batch, &asked, error);
    }
    if (status == TINE_OK) {
        *out = batch->work.results;
        batch->work.results = no_results;
    }
    out->failed_input = asked.failed_input;
    tine_batch_close(batch);
    return status;
}

tine_status tine_embed(tine_results *out, tine_model *model, const tine_batch_request *request,
                       tine_error *error) {
    return run(out, model, TN_TASK_EMBEDDING, request, error);
}

tine_status tine_score(tine_results *out, tine_model *model, const tine_batch_request *request,
                       tine_error *error) {
    return run(out, model, TN_TASK_SCORING, request, error);
}
