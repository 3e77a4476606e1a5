/* Tine: run language models from their Hugging Face checkpoints.
 *
 * Conventions
 * - A call that can fail returns a tine_status, takes its outputs first and a tine_error last.
 *   The tine_error may be NULL. After a failure there is nothing to free.
 * - A struct that starts with `size` may grow in later releases. Start from its *_init function,
 *   passing sizeof the struct, and then set what you need.
 * - Text is UTF-8. Inputs are borrowed for the length of the call only.
 * - Any thread may call with a model, a tokenizer or a session. One thread at a time may read a
 *   stream.
 * - The library never exits, prints, reads the environment or touches the network.
 */
#ifndef TINE_H
#define TINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TINE_API __attribute__((visibility("default")))

/* The library's version, as "major.minor.patch". */
TINE_API const char *tine_version(void);

/* ---- Errors ---- */

typedef enum tine_status {
    TINE_OK = 0,
    TINE_INVALID_ARGUMENT, /* an option, prompt or request that cannot be honoured */
    TINE_IO_ERROR,         /* a file that is missing or cannot be read or written */
    TINE_BAD_FILE,         /* a file that is damaged or contradicts another */
    TINE_UNSUPPORTED,      /* a sound checkpoint or device that needs something Tine lacks */
    TINE_CONTEXT_EXCEEDED, /* a prompt that leaves no room for an answer, or too long an input */
    TINE_OUT_OF_MEMORY,
    TINE_DEVICE_ERROR,
    TINE_CANCELLED /* a progress callback stopped the call */
} tine_status;

typedef struct tine_error {
    tine_status status;
    char message[1024]; /* names the file, the field and the cause, as far as there are any */
} tine_error;

/* ---- Prompts and tokens ---- */

typedef struct tine_message {
    const char *role; /* "system", "user", "assistant", or whatever the template knows */
    const char *content;
} tine_message;

/* Set exactly one of `messages`, `chat_json`, `text` and `tokens`; leave the rest zero.
 * The first two go through the model's chat template, and a control token typed inside a message
 * stays text. In `text`, a control token acts as one. */
typedef struct tine_prompt {
    const tine_message *messages;
    size_t message_count;
    /* A chat-completions request. Read are "messages", "tools", "chat_template_kwargs" and
     * "add_generation_prompt". An "image_url" part must hold a data: URL. */
    const char *chat_json;
    const char *text;   /* gains the tokens that the tokenizer adds, such as BOS */
    size_t text_length; /* in bytes; the text may hold NULs */
    const int32_t *tokens;
    size_t token_count;
} tine_prompt;

/* A text with its token ids. Release it with tine_encoding_free. */
typedef struct tine_encoding {
    char *text; /* followed by a NUL */
    size_t text_length;
    int32_t *tokens;
    size_t token_count;
} tine_encoding;

typedef struct tine_tokenizer tine_tokenizer;

/* Loads the tokenizer and chat template of a checkpoint folder or a .gguf file. No weights are
 * needed. */
TINE_API tine_status tine_tokenizer_load(tine_tokenizer **out, const char *path, tine_error *error);
TINE_API void tine_tokenizer_free(tine_tokenizer *tokenizer);
TINE_API bool tine_tokenizer_has_chat_template(const tine_tokenizer *tokenizer);

/* Makes it count an image's tokens as a model loaded with this `max_image_tokens` does. A limit can
 * only be lowered, and not while another thread uses the tokenizer. Below 1, nothing changes. */
TINE_API void tine_tokenizer_limit_images(tine_tokenizer *tokenizer, int32_t max_image_tokens);

/* Gives the text and the ids that a model sees for a prompt. Given `tokens`, it decodes them. */
TINE_API tine_status tine_tokenize(tine_encoding *out, const tine_tokenizer *tokenizer,
                                   const tine_prompt *prompt, tine_error *error);
TINE_API void tine_encoding_free(tine_encoding *encoding);

/* Gives the bytes that one token stands for in mid-text, which may be part of a character. An id
 * that the tokenizer lacks has none. */
TINE_API tine_status tine_token_bytes(tine_encoding *out, const tine_tokenizer *tokenizer,
                                      int32_t token, tine_error *error);

/* ---- Models ---- */

typedef enum tine_device {
    TINE_DEVICE_AUTO = 0, /* a GPU, with what it has no room for on the CPU; else the CPU */
    TINE_DEVICE_CPU,
    TINE_DEVICE_CUDA,
    TINE_DEVICE_REF /* plain scalar float32: slow, and the definition of the right answer */
} tine_device;

/* Hears how far a load is, from 0 to 1, on the loading thread. Returns false to cancel it.
 * Neither this nor the warning callback may call the library with the model. */
typedef bool (*tine_progress_fn)(double fraction, void *user);

/* Hears of something that did not stop a call but that its user should know. It is kept for as
 * long as the model, and may be called on any thread that uses the model. */
typedef void (*tine_warning_fn)(const char *message, void *user);

/* How kernels are chosen. The profile is what earlier measuring on this machine found. */
typedef enum tine_tuning {
    TINE_TUNING_DEFAULT = 0, /* STARTUP if there is a profile folder, else CACHED */
    TINE_TUNING_STARTUP,     /* use the profile, and measure what it lacks during the load */
    TINE_TUNING_CACHED,      /* use the profile, and measure nothing */
    TINE_TUNING_OFF          /* use the built-in estimates */
} tine_tuning;

/* What a float checkpoint's matrices are rounded to as they load. */
typedef enum tine_quantize {
    TINE_QUANTIZE_NONE = 0,
    TINE_QUANTIZE_INT8,
    TINE_QUANTIZE_INT4
} tine_quantize;

typedef enum tine_kv_type {
    TINE_KV_16_BIT = 0,
    TINE_KV_INT8
} tine_kv_type;

typedef struct tine_load_options {
    size_t size;
    tine_device device;
    int32_t threads;       /* 0: as many as the process may use */
    int32_t context;       /* most tokens in one sequence; 0: the model's own, or what fits */
    int32_t max_sequences; /* most requests or inputs in a step; 0: 16, or many inputs */
    int32_t prefill_chunk; /* most tokens in one step; 0: the default for the model and device */
    bool random_weights;   /* make seeded weights from config.json alone, for benchmarks */
    tine_progress_fn on_progress;
    tine_warning_fn on_warning;
    void *user; /* passed to both callbacks */
    tine_tuning tuning;
    const char *profile_folder;  /* made if it is missing; NULL: nothing is read or saved */
    double tuning_seconds;       /* the most that measuring adds to a load; starts as 2 */
    int32_t warmup_runs;         /* of each candidate; starts as 1 */
    int32_t timed_runs;          /* starts as 5 */
    int32_t margin_basis_points; /* that a candidate must gain on the estimate's; starts as 300 */
    /* The budget for weights, work and KV; 0: what the device has free. It does not bound what a
     * GPU leaves on the CPU. */
    int64_t memory_bytes;
    /* Caps on what the prefix cache keeps that nothing is using. Either at 0 turns it off. */
    int64_t cache_bytes;   /* starts as -1: it takes no new memory past about 1/4 of KV's room */
    int32_t cache_entries; /* distinct prefixes; starts as 4096 */
    tine_quantize quantize;
    tine_kv_type kv_type;
    int64_t max_image_pixels; /* a larger image is refused before it is decoded; 0: 2^26 */
    const char *task; /* as in tine_model_info: refuse a model for any other; NULL: take any */
    int32_t max_image_tokens; /* a larger image is scaled down; 0: as the model's processor says */
} tine_load_options;

TINE_API void tine_load_options_init(tine_load_options *options, size_t size);

/* Set `size` to sizeof this struct before asking for it. */
typedef struct tine_model_info {
    size_t size;
    char family[32];       /* "llama", "qwen3", ... */
    char task[32];         /* "generation", "embedding" or "scoring" */
    char formats[64];      /* of the weights, most bytes first: "bf16", or "f16, f32" */
    char device[16];       /* "cpu", "cuda" or "ref" */
    char device_name[128]; /* the processor or the card */
    int32_t threads;
    int32_t layers;
    int32_t hidden_size;
    int32_t vocabulary_size;
    int32_t trained_context; /* the most that the checkpoint allows */
    int32_t context;         /* the most that these options and this device allow */
    int32_t prefill_chunk;
    int64_t parameters;
    int64_t weight_bytes;
    int64_t kv_bytes_per_token; /* of the layers that see the whole context */
    int64_t work_bytes;         /* activations and scratch */
    int64_t needed_bytes;       /* weights, work, and one sequence's KV at the whole context */
    int64_t free_bytes;         /* on the device, before loading */
    int64_t peak_bytes;         /* so far: the process's resident memory, or Tine's own on a GPU */
    bool fits;
    bool has_weights; /* false: there is only a config.json */
    int32_t max_sequences;
    int32_t page_tokens;  /* KV is shared, cached and evicted in pages of this many tokens */
    int64_t budget_bytes; /* the most that weights, work and KV together will take */
    /* The most that a decoding sequence holds on top of its tokens' KV: the windows of layers that
     * have one, and the state of recurrent layers. */
    int64_t kv_bytes_per_sequence;
    int64_t active_parameters; /* all but those of the experts that a token does not pick */
    /* A model that is too large for its GPU leaves a part on the CPU. The bytes above are then the
     * GPU's alone, except for KV by token and by sequence. Otherwise these are "" and 0. */
    char on_cpu[96];           /* "the embeddings and the experts of 30 layers" */
    int32_t cpu_layers;        /* the first so many, whole */
    int32_t cpu_expert_layers; /* the next so many that have experts: only those */
    int64_t cpu_weight_bytes;
    int64_t cpu_needed_bytes;
    int64_t cpu_budget_bytes;
    int32_t dimensions; /* of an embedding; 1 for a score, and 0 for generation */
    /* Of the vision tower. It is loaded with the first image, and is in none of the numbers above
     * but the needed bytes of the device that it shares. */
    bool takes_images;
    char why_no_images[512];
    char tower_device[16];
    int32_t max_image_tokens; /* that one image may become */
    int64_t tower_parameters;
    int64_t tower_weight_bytes;
    int64_t tower_work_bytes; /* for the largest image */
} tine_model_info;

/* Describes a checkpoint without loading its weights. `path` is its folder, its config.json or
 * a .gguf file.
 * `options` may be NULL. A model that is too large is no error here: see `fits`. */
TINE_API tine_status tine_inspect(tine_model_info *out, const char *path,
                                  const tine_load_options *options, tine_error *error);

typedef struct tine_model tine_model;

/* `path` and `options` are as for tine_inspect. A checkpoint with no usable tokenizer still loads,
 * and runs on token ids. */
TINE_API tine_status tine_model_load(tine_model **out, const char *path,
                                     const tine_load_options *options, tine_error *error);

/* Close the model's streams and batches and release its sessions first. */
TINE_API void tine_model_free(tine_model *model);
TINE_API void tine_model_describe(tine_model_info *out, tine_model *model);

/* Lends the model's tokenizer, or says why there is none. */
TINE_API tine_status tine_model_tokenizer(const tine_tokenizer **out, const tine_model *model,
                                          tine_error *error);

/* Set `size` to sizeof this struct before asking for it. Tokens of KV are counted in whole pages,
 * of the layers that see the whole context or, if there are none, of those with a window. */
typedef struct tine_model_stats {
    size_t size;
    int32_t running; /* requests, batches, and calls on sessions */
    int32_t waiting; /* those not yet started, and those paused for memory */
    int32_t sessions;
    int32_t cache_entries; /* distinct prefixes that only the prefix cache holds */
    int64_t kv_capacity_tokens;
    int64_t kv_used_tokens;     /* that requests and sessions hold */
    int64_t kv_resident_tokens; /* those, and what only the prefix cache holds */
    int64_t cache_bytes;        /* that only the prefix cache holds */
    int64_t device_bytes;       /* weights, work, and KV that has been given memory, on `device` */
    /* Totals since the load. */
    int64_t prompt_tokens; /* of the requests that have started */
    int64_t cached_tokens; /* of those, the ones that the prefix cache gave */
    int64_t generated_tokens;
    int64_t evicted_tokens;
    int64_t pauses;
    int64_t steps;
    /* Now, with windows and recurrent states, each of which has room of its own. */
    int64_t kv_used_bytes; /* that requests and sessions hold */
    double kv_usage;       /* their share of whichever room is fullest, from 0 to 1 */
    int64_t tower_runs;    /* images that the vision tower has read since the load */
    double tower_seconds;  /* that those took, with its loading */
    int64_t image_bytes;   /* of the host's memory, that the tower's results hold now */
} tine_model_stats;

/* Does not wait for a step to end. */
TINE_API void tine_model_get_stats(tine_model_stats *out, tine_model *model);

/* Forgets every prefix and image, in all namespaces. Requests and sessions keep their own KV, which
 * does not go back into the cache. */
TINE_API void tine_model_clear_cache(tine_model *model);

/* Lists what is fused in a step where one sequence adds `rows` tokens: a line for each distinct op,
 * such as "matvec: rms_norm + linear + silu + gate". A comma parts what runs separately. As with
 * snprintf, it returns the whole length and cuts the text to `capacity`. */
TINE_API size_t tine_model_fusions(char *out, size_t capacity, tine_model *model, int32_t rows);

/* What the hardware allows, from its measured ceilings and the model's bytes and operations. For a
 * model that is split, the ceilings are the GPU's, and the limits count the CPU's turns too. */
typedef struct tine_speed_limit {
    double read_bytes_per_second;
    double operations_per_second;
    double prefill_tokens_per_second;
    double decode_tokens_per_second; /* summed over the batch */
} tine_speed_limit;

/* Measures the device, for under a second, and works out the limits for a prompt of `prompt`
 * tokens and for `batch` sequences that decode at `depth`. Running requests wait meanwhile.
 * A model that embeds or scores prefills `batch` such prompts together, and its decode is NAN. */
TINE_API tine_status tine_model_speed_limit(tine_speed_limit *out, tine_model *model,
                                            int32_t prompt, int32_t depth, int32_t batch,
                                            tine_error *error);

/* ---- Tuning ---- */

typedef enum tine_verdict {
    TINE_VERDICT_UNTIMED,
    TINE_VERDICT_TIMED,
    TINE_VERDICT_WRONG, /* its output differed from the fallback's */
    TINE_VERDICT_FAILED
} tine_verdict;

typedef struct tine_candidate {
    const char *name; /* a kernel and its config */
    tine_verdict verdict;
    double seconds; /* the median for one op; NAN unless it was timed */
} tine_candidate;

typedef enum tine_choice_source {
    TINE_SOURCE_ESTIMATE,
    TINE_SOURCE_PROFILE,
    TINE_SOURCE_MEASURED /* since this model was loaded */
} tine_choice_source;

/* One problem that several kernels can solve. */
typedef struct tine_tuning_key {
    const char *family;
    const char *key;
    const tine_candidate *candidates;
    int32_t candidate_count;
    int32_t chosen;   /* an index of `candidates` */
    int32_t fallback; /* the one that the estimates favour */
    tine_choice_source source;
    double limit_seconds; /* the least that the device's measured ceilings allow */
} tine_tuning_key;

/* A whole step, by the estimates and by the tuned choices. */
typedef struct tine_step_timing {
    int32_t sequences;
    int32_t tokens; /* that each adds */
    int32_t depth;  /* that each has cached */
    double untuned_seconds;
    double tuned_seconds;
} tine_step_timing;

/* For a model that is split: the GPU's profile, both sides' keys, and no steps. */
typedef struct tine_tuning_report {
    const char *profile; /* the file's path, or "" */
    const tine_tuning_key *keys;
    size_t key_count;
    const tine_step_timing *steps;
    size_t step_count;
} tine_tuning_report;

/* Measures every key, with no budget, saves the profile, and times whole steps. It takes seconds
 * to minutes, and fails while a request is running or if it cannot save. It empties the prefix
 * cache and the sessions' KV. If `on_progress`, which may be NULL, cancels it, what was measured by
 * then is kept. */
TINE_API tine_status tine_model_tune(tine_tuning_report **out, tine_model *model,
                                     tine_progress_fn on_progress, void *user, tine_error *error);

/* Reports the choices in use, with no steps. It measures only the ceilings, as above. */
TINE_API tine_status tine_model_tuning(tine_tuning_report **out, tine_model *model,
                                       tine_error *error);
TINE_API void tine_tuning_report_free(tine_tuning_report *report);

/* ---- Generating ---- */

#define TINE_MAX_TOP_LOGPROBS 20

typedef struct tine_logit_bias {
    int32_t token;
    float bias; /* added to the logit; -INFINITY bans the token */
} tine_logit_bias;

/* The bytes of a JPEG, PNG or WebP file. */
typedef struct tine_image {
    const void *data;
    size_t length;
    size_t message; /* with `messages`: the index of the one whose text it goes before */
} tine_image;

/* tine_request_init leaves each setting unset: NAN for a float, -1 for an integer. An unset one
 * comes from the checkpoint's generation_config.json, else it is as stated here. */
typedef struct tine_request {
    size_t size;
    tine_prompt prompt;
    int32_t max_tokens;       /* unset, or more than fits: until the context is full */
    float temperature;        /* 0 is greedy; else 1 */
    int32_t top_k;            /* 0 keeps all; else 0 */
    float top_p;              /* 0 to 1; else 1 */
    float min_p;              /* 0 to 1; else 0 */
    float repetition_penalty; /* above 0, on tokens of the prompt and the answer; else 1 */
    float presence_penalty;   /* on tokens of the answer; else 0 */
    float frequency_penalty;  /* on tokens of the answer, times their count; else 0 */
    int64_t seed;             /* unset: a fresh one each time */
    const tine_logit_bias *logit_bias;
    size_t logit_bias_count;
    const char *const *stop; /* the answer ends before the first of these */
    size_t stop_count;
    int32_t logprobs; /* unset: none; 0: the chosen token's; N: also the N likeliest tokens' */
    bool ignore_eos;  /* go on past the model's end tokens */
    /* Until the answer has this many tokens, end tokens are banned and stop strings pass; else 0 */
    int32_t min_tokens;
    /* Also report each token of the prompt, with `logprobs` as for the answer. The prompt is then
     * computed in full, whatever the prefix cache holds. */
    bool prompt_logprobs;
    /* Only requests and sessions of one namespace share cached prefixes. NULL is "". */
    const char *cache_namespace;
    /* In the prompt's order. In `chat_json`, each {"type": "image"} part takes the next. In `text`,
     * each of the placeholders that the chat template would write does. In `tokens`, each run of
     * the model's image token does, and is one token long or as long as tine_tokenize makes it. */
    const tine_image *images;
    size_t image_count;
} tine_request;

TINE_API void tine_request_init(tine_request *request, size_t size);

typedef enum tine_event_kind {
    TINE_EVENT_PREFILL, /* a long prompt is partly read: see `prefilled_tokens` */
    TINE_EVENT_TOKEN,
    TINE_EVENT_DONE, /* always the last; its `text` is what was held back, unless cancelled */
    /* With `prompt_logprobs`, one for each token of the prompt, with no text. The first token's
     * logprob is NAN, and it has no list; and so for each token of an image. */
    TINE_EVENT_PROMPT_TOKEN
} tine_event_kind;

typedef enum tine_finish {
    TINE_FINISH_NONE,
    TINE_FINISH_STOP,   /* an end token or a stop string */
    TINE_FINISH_LENGTH, /* max_tokens, or the end of the context */
    TINE_FINISH_CANCELLED
} tine_finish;

/* Of the raw model: before bias, penalties, temperature and cuts. */
typedef struct tine_logprob {
    int32_t token;
    float logprob;
} tine_logprob;

/* The library owns an event. It lasts until the next one is asked for. */
typedef struct tine_event {
    tine_event_kind kind;
    tine_finish finish;
    /* The next piece of the answer, followed by a NUL: whole characters only, and often empty
     * while a character or a possible stop string is incomplete. */
    const char *text;
    size_t text_length;
    int32_t token; /* -1 unless this is a token's event; an end token is reported too */
    float logprob;
    const tine_logprob *top_logprobs; /* likeliest first */
    int32_t top_logprob_count;
    int32_t prompt_tokens;
    int32_t prefilled_tokens;
    int32_t generated_tokens;
    int32_t cached_tokens; /* of the prompt, that came from the prefix cache */
} tine_event;

/* Hears each event on the thread that called tine_generate. Returns false to cancel. */
typedef bool (*tine_event_fn)(const tine_event *event, void *user);

/* Runs a request to its end. A cancelled one returns TINE_OK, after TINE_FINISH_CANCELLED. */
TINE_API tine_status tine_generate(tine_model *model, const tine_request *request,
                                   tine_event_fn on_event, void *user, tine_error *error);

/* A request whose events you pull. A model's open streams advance together, in shared steps, on
 * whichever thread is waiting for an event. */
typedef struct tine_stream tine_stream;

TINE_API tine_status tine_stream_open(tine_stream **out, tine_model *model,
                                      const tine_request *request, tine_error *error);

/* Opens `count` streams on one request, whose prompt is templated and tokenised once. It opens all
 * or none. If the request has a seed, that of out[i] is `seed` + i. Close each stream by itself. */
TINE_API tine_status tine_stream_open_many(tine_stream **out, size_t count, tine_model *model,
                                           const tine_request *request, tine_error *error);

/* Waits for the next event. After TINE_EVENT_DONE there is none, and asking is an error. */
TINE_API tine_status tine_stream_next(const tine_event **out, tine_stream *stream,
                                      tine_error *error);

/* As tine_stream_next, but it neither waits nor computes: with no event ready, it gives NULL. */
TINE_API tine_status tine_stream_poll(const tine_event **out, tine_stream *stream,
                                      tine_error *error);

/* Moves the model's open streams or batches on by a step, or waits for another thread to. Returns
 * false if none had anything left to compute. By polling, one thread can serve them all. */
TINE_API bool tine_model_step(tine_model *model);

/* Ends the request within a step. The next event is TINE_EVENT_DONE, whose counts include the
 * tokens that were made but not read. Safe from any thread and from a signal handler. */
TINE_API void tine_stream_cancel(tine_stream *stream);

/* Cancels the request if it is still running, and frees the stream. */
TINE_API void tine_stream_close(tine_stream *stream);

/* ---- Sessions ---- */

/* A list of tokens, and its KV, that you extend yourself. Calls on one session take turns, and
 * calls on different ones share steps with each other and with requests. When memory is short an
 * idle session loses its KV, which its next call computes again. */
typedef struct tine_session tine_session;

/* `cache_namespace` is as in a request. */
TINE_API tine_status tine_session_create(tine_session **out, tine_model *model,
                                         const char *cache_namespace, tine_error *error);

/* A copy that shares the original's pages until either writes to one. */
TINE_API tine_status tine_session_fork(tine_session **out, tine_session *session,
                                       tine_error *error);

/* No other call on the session may be running. Its whole pages go to the prefix cache. */
TINE_API void tine_session_release(tine_session *session);

/* Adds all the tokens or none. Nothing is computed until one of the next two calls. */
TINE_API tine_status tine_session_append(tine_session *session, const int32_t *tokens, size_t count,
                                         tine_error *error);

/* Samples the next token and appends it. Of `settings`, which may be NULL, it reads temperature to
 * logit_bias. For the penalties, the answer is what has been sampled since the last append. */
TINE_API tine_status tine_session_sample(tine_logprob *out, tine_session *session,
                                         const tine_request *settings, tine_error *error);

/* Gives the raw logits of the next token. `count` must be the model's vocabulary_size. */
TINE_API tine_status tine_session_logits(float *out, size_t count, tine_session *session,
                                         tine_error *error);

TINE_API int32_t tine_session_tokens(tine_session *session);

/* How many of those have their KV on the device now. */
TINE_API int32_t tine_session_cached_tokens(tine_session *session);

/* ---- Embedding and scoring ---- */

/* Set `text` or `tokens`, and leave the rest zero. */
typedef struct tine_input {
    const char *text;   /* to embed, or the document to score */
    size_t text_length; /* in bytes; the text may hold NULs */
    /* All that the model reads: its special tokens, any prompt and any query. They are never cut.
     */
    const int32_t *tokens;
    size_t token_count;
    /* The `token_type_ids` of those. A scoring model that has them needs them; else NULL will do.
     */
    const int32_t *segments;
} tine_input;

typedef struct tine_batch_request {
    size_t size;
    const tine_input *inputs;
    size_t input_count;
    const char *query; /* for scoring only: what each text is scored against */
    size_t query_length;
    /* What goes before each text, or before the query: one of the checkpoint's named prompts, or
     * your own. With neither, it is the checkpoint's default, if it has one. */
    const char *prompt_name;
    const char *prompt;
    int32_t dimensions; /* keep so many of an embedding's numbers, scaled to length 1; 0: all */
    int32_t max_tokens; /* of an input; 0, or more than the model's context: that */
    bool truncate;      /* cut a longer text, which is otherwise TINE_CONTEXT_EXCEEDED */
    /* Hears the share of the inputs that are done, after each step, on the calling thread. */
    tine_progress_fn on_progress;
    void *user;
} tine_batch_request;

TINE_API void tine_batch_request_init(tine_batch_request *request, size_t size);

#define TINE_NO_INPUT SIZE_MAX

typedef struct tine_results {
    float *numbers;        /* `width` for each input, in their order; all are finite */
    int32_t *token_counts; /* what the model read of each */
    size_t count;
    int32_t width;
    size_t failed_input; /* after a failure: the index of the one at fault, or TINE_NO_INPUT */
} tine_results;

/* These give a vector, or a score, for each input. Calls from several threads share steps, and a
 * small one does not wait for a large one to end. Release `out` with tine_results_free. */
TINE_API tine_status tine_embed(tine_results *out, tine_model *model,
                                const tine_batch_request *request, tine_error *error);
TINE_API tine_status tine_score(tine_results *out, tine_model *model,
                                const tine_batch_request *request, tine_error *error);
TINE_API void tine_results_free(tine_results *results);

/* Whichever of those two the model does, as a call that you poll. tine_model_step computes it. */
typedef struct tine_batch tine_batch;

/* Checks and tokenises every input. `failed_input` may be NULL, and is set as in tine_results. The
 * request's `on_progress` is not used. */
TINE_API tine_status tine_batch_open(tine_batch **out, size_t *failed_input, tine_model *model,
                                     const tine_batch_request *request, tine_error *error);

/* Lends the results of the first inputs, as many as are done, until the batch is closed. It does so
 * after a failure too, and neither waits nor computes. */
TINE_API tine_status tine_batch_poll(tine_results *out, tine_batch *batch, tine_error *error);

/* Cancels what is not done, and frees the batch. It does not wait for a step to end. */
TINE_API void tine_batch_close(tine_batch *batch);

#ifdef __cplusplus
}
#endif

#endif
