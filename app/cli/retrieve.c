/* tine embed and tine rerank: lines of text in, and a JSON line out for each as it is done. */
#include <stdlib.h>

#include "base/floats.h"
#include "base/json.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/lines.h"
#include "cli/model.h"

typedef struct document {
    int64_t index;
    float score;
    int32_t tokens;
    tn_buffer text;
} document;

typedef struct job {
    const tn_arguments *arguments;
    tine_model *model;
    bool scores;
    tine_batch_request request;
    tn_buffer query;
    tn_lines lines;
    tine_input block[TN_BLOCK_LINES];
    int64_t done; /* inputs */
    tn_buffer output;
    tn_progress progress;
    /* With --top: the best so far, and as many again that are not yet sorted. */
    document *best;
    size_t best_count;
    size_t best_capacity;
} job;

static void write_start(tn_buffer *out, int64_t index, int32_t tokens) {
    tn_buffer_printf(out, "{\"index\": %lld, \"tokens\": %d, ", (long long)index, tokens);
}

static void write_embedding(tn_buffer *out, const float *numbers, int32_t width) {
    tn_buffer_append(out, tn_str_of("\"embedding\": ["));
    tn_append_floats(out, numbers, width);
    tn_buffer_append(out, tn_str_of("]}\n"));
}

static void write_score(tn_buffer *out, float score, const tn_buffer *text) {
    tn_buffer_append(out, tn_str_of("\"score\": "));
    tn_append_floats(out, &score, 1);
    if (text) {
        tn_buffer_append(out, tn_str_of(", \"text\": "));
        tn_json_quote(out, tn_buffer_str(text));
    }
    tn_buffer_append(out, tn_str_of("}\n"));
}

static int by_rank(const void *left, const void *right) {
    const document *a = left;
    const document *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : (a->index > b->index) - (a->index < b->index);
}

static void keep_best(job *run, size_t count) {
    if (run->best_count > 0) {
        qsort(run->best, run->best_count, sizeof *run->best, by_rank);
    }
    while (run->best_count > count) {
        tn_buffer_free(&run->best[--run->best_count].text);
    }
}

static tine_status consider(job *run, document candidate, const tine_input *line,
                            tine_error *error) {
    const size_t top = (size_t)run->arguments->top;
    if (run->best_count == 2 * top) {
        keep_best(run, top);
    }
    if (!TN_RESERVE(run->best, run->best_capacity, run->best_count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    tn_buffer_append(&candidate.text, (tn_str){line->text, line->text_length});
    run->best[run->best_count++] = candidate;
    return candidate.text.failed ? TN_FAIL_MEMORY(error) : TINE_OK;
}

static tine_status print_best(job *run, tine_error *error) {
    keep_best(run, (size_t)run->arguments->top);
    for (size_t i = 0; i < run->best_count; i++) {
        const document *each = &run->best[i];
        write_start(&run->output, each->index, each->tokens);
        write_score(&run->output, each->score, &each->text);
    }
    return tn_console_write(&run->output, error);
}

/* Takes the results from `first` on. */
static tine_status take_results(job *run, const tine_results *results, size_t first,
                                tine_error *error) {
    for (size_t i = first; i < results->count; i++, run->done++) {
        const float *numbers = results->numbers + i * results->width;
        const int32_t tokens = results->token_counts[i];
        if (run->arguments->top > 0) {
            const document candidate = {run->done, numbers[0], .tokens = tokens};
            TN_TRY(consider(run, candidate, &run->block[i], error));
            continue;
        }
        write_start(&run->output, run->done, tokens);
        if (run->scores) {
            write_score(&run->output, numbers[0], NULL);
        } else {
            write_embedding(&run->output, numbers, results->width);
        }
    }
    if (results->count > first) {
        tn_progress_texts(&run->progress, run->done,
                          tn_lines_fraction(&run->lines, &run->block[results->count - 1]),
                          run->output.length > 0);
    }
    return tn_console_write(&run->output, error);
}

/* Gives the results of the block's first lines. `*failed` is set as by the library. */
static tine_status run_lines(size_t *failed, job *run, size_t count, tine_error *error) {
    tine_batch *batch = NULL;
    run->request.input_count = count;
    tine_status status = tine_batch_open(&batch, failed, run->model, &run->request, error);
    for (tine_results results = {0}; status == TINE_OK && results.count < count;) {
        const size_t taken = results.count;
        tine_model_step(run->model);
        status = tine_batch_poll(&results, batch, error);
        *failed = results.failed_input;
        const tine_status written = take_results(run, &results, taken, error);
        status = written == TINE_OK ? status : written;
    }
    tine_batch_close(batch);
    return status;
}

/* Every line before a bad one gets its result, wherever the blocks happen to start. */
static tine_status run_block(job *run, size_t count, tine_error *error) {
    const int64_t done = run->done;
    size_t failed = TINE_NO_INPUT;
    tine_status status = run_lines(&failed, run, count, error);
    if (failed == TINE_NO_INPUT) {
        return status;
    }
    if (run->done == done && failed > 0) {
        size_t earlier = TINE_NO_INPUT;
        tine_error cause;
        if (run_lines(&earlier, run, failed, &cause) != TINE_OK) {
            *error = cause;
            status = cause.status;
            failed = earlier;
        }
    }
    if (failed != TINE_NO_INPUT) {
        const bool may_cut = status == TINE_CONTEXT_EXCEEDED && !run->request.truncate;
        const long long line = run->lines.count - (int64_t)(count - failed) + 1;
        const tine_error cause = *error;
        tn_error_set(error, status, "line %lld: %s%s", line, cause.message,
                     may_cut ? "; --truncate would cut it" : "");
    }
    return status;
}

static tine_status read_query(job *run, tine_error *error) {
    if (run->arguments->operand_count > 1) {
        tn_buffer_append(&run->query, tn_str_of(run->arguments->operands[1]));
    } else {
        size_t count = 0;
        TN_TRY(tn_lines_read(run->block, &count, 1, &run->lines, error));
        if (count == 0) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "there is no query: give one after MODEL, or as the first line");
        }
        tn_buffer_append(&run->query, (tn_str){run->block[0].text, run->block[0].text_length});
    }
    run->request.query = tn_buffer_str(&run->query).data;
    run->request.query_length = run->query.length;
    return run->query.failed ? TN_FAIL_MEMORY(error) : TINE_OK;
}

static tine_status load_and_run(job *run, tine_error *error) {
    tine_load_options options = run->arguments->load;
    options.max_sequences = TN_MAX(run->arguments->batch, 0);
    options.task = run->scores ? "scoring" : "embedding";
    const tn_model_need need = {
        .parts = TN_HUB_EVERYTHING, .needs_tokenizer = true, .load = &options};
    tn_path folder;
    TN_TRY(tn_model_locate(&folder, run->arguments->operands[0], need, error));
    TN_TRY(tn_model_open(&run->model, folder.text, options, error));
    const tine_tokenizer *tokenizer = NULL;
    TN_TRY(tine_model_tokenizer(&tokenizer, run->model, error));
    if (run->scores) {
        TN_TRY(read_query(run, error));
    }
    TN_TRY(run_block(run, 0, error)); /* checks the options before any input is waited for */
    for (size_t count = 1; count > 0;) {
        TN_TRY(tn_lines_read(run->block, &count, TN_BLOCK_LINES, &run->lines, error));
        TN_TRY(run_block(run, count, error));
    }
    tn_progress_clear(&run->progress);
    return run->arguments->top > 0 ? print_best(run, error) : TINE_OK;
}

static tine_status retrieve(const tn_arguments *arguments, bool scores, tine_error *error) {
    job *run = calloc(1, sizeof *run);
    if (!run) {
        return TN_FAIL_MEMORY(error);
    }
    run->arguments = arguments;
    run->scores = scores;
    run->request = arguments->retrieval;
    run->request.inputs = run->block;
    tn_lines_init(&run->lines);
    const tine_status status = load_and_run(run, error);
    tine_model_free(run->model);
    keep_best(run, 0);
    free(run->best);
    tn_buffer_free(&run->output);
    tn_buffer_free(&run->query);
    tn_buffer_free(&run->lines.bytes);
    free(run);
    return status;
}

static tine_status embed(const tn_arguments *arguments, tine_error *error) {
    return retrieve(arguments, false, error);
}

static tine_status rerank(const tn_arguments *arguments, tine_error *error) {
    return retrieve(arguments, true, error);
}

static const tn_option shared_options[] = {
    {"prompt-name", "NAME", "use this prompt of the checkpoint's, such as query", TN_OPTION_TEXT,
     TN_FIELD(retrieval.prompt_name), 0, 0},
    {"prompt", "TEXT", "use a prompt of your own (default: the checkpoint's, if any)",
     TN_OPTION_TEXT, TN_FIELD(retrieval.prompt), 0, 0},
    {"truncate", NULL, "cut a text that is too long, instead of refusing it", TN_OPTION_FLAG,
     TN_FIELD(retrieval.truncate), 0, 0},
    {"batch", "N", "most texts in one step (default: the device's own)", TN_OPTION_INT32,
     TN_FIELD(batch), 1, 1024},
    {0},
};

static const tn_option embed_options[] = {
    {"dimensions", "N", "keep a vector's first N numbers, scaled to length 1", TN_OPTION_INT32,
     TN_FIELD(retrieval.dimensions), 1, INT32_MAX},
    {0},
};

static const tn_option rerank_options[] = {
    {"top", "N", "print only the N best, best first, with their text", TN_OPTION_INT32,
     TN_FIELD(top), 1, INT32_MAX},
    {0},
};

const tn_command tn_command_embed = {
    .name = "embed",
    .operands = "MODEL",
    .fewest_operands = 1,
    .most_operands = 1,
    .summary = "Turn each line of standard input into a vector",
    .details = "Prints {\"index\", \"tokens\", \"embedding\"} for each, in order.\n" TN_MODEL_HELP,
    .options = {embed_options, shared_options, tn_load_option_table},
    .run = embed,
};

const tn_command tn_command_rerank = {
    .name = "rerank",
    .operands = "MODEL [QUERY]",
    .fewest_operands = 1,
    .most_operands = 2,
    .summary = "Score each line of standard input against a query",
    .details = "Prints {\"index\", \"tokens\", \"score\"} for each, in order. With no QUERY, the "
               "first line\nis the query.\n" TN_MODEL_HELP,
    .options = {rerank_options, shared_options, tn_load_option_table},
    .run = rerank,
};
