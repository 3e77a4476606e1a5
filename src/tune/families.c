/* The table of kernel families. */
#include "tune/families.h"

/* The typical request: a prompt of about one chunk, and an answer of this many tokens. */
#define ANSWER_TOKENS 128.0
#define USUAL_CONTEXT 2048.0
/* In a program that does not decode: the rows of the longest query, and of the typical text. */
#define QUERY_ROWS 32
#define TEXT_ROWS 64.0

static void write_flag(tn_buffer *out, const char *name, bool set) {
    tn_buffer_printf(out, "%s%s", set ? " " : "", set ? name : "");
}

static void write_epilogue(tn_buffer *out, const tn_problem *problem) {
    write_flag(out, "bias", problem->bias);
    write_flag(out, tn_activation_name((tn_activation)problem->activation),
               problem->activation != TN_ACTIVATION_NONE);
}

/* Full steps take most of the time. A lone query takes little, but somebody waits for it, so it
 * counts as a quarter of one. A tower has no queries. */
static double whole_sequence_frequency(const tn_problem *problem, const tn_engine *engine) {
    const double fullness = (double)problem->rows / engine->limits.tokens;
    const bool query = engine->program->vocabulary > 0 && problem->rows <= QUERY_ROWS &&
                       problem->rows >= QUERY_ROWS / 4;
    return fullness == 1 ? 1 : query ? 0.25 / fullness : 0.125;
}

/* Small batches are the commonest, then the largest batch and the full chunk, where a busy engine
 * and a long prompt spend their time. */
static double row_frequency(const tn_problem *problem, const tn_engine *engine) {
    if (!tn_decodes(engine->program)) {
        return whole_sequence_frequency(problem, engine);
    }
    const tn_limits *limits = &engine->limits;
    const double rows = problem->rows;
    const double decode = ANSWER_TOKENS / rows / (problem->rows == limits->sequences ? 1 : rows);
    return fmax(decode, problem->rows == limits->tokens ? 1 : 0.125);
}

static bool is_linear(const tn_problem *problem) {
    return problem->op == TN_OP_LINEAR && !problem->gated;
}

static bool is_gate_up(const tn_problem *problem) {
    return problem->op == TN_OP_LINEAR && problem->gated;
}

static void write_linear_key(tn_buffer *out, const tn_backend *backend, const tn_problem *problem) {
    (void)backend;
    tn_buffer_printf(out, " in=%d out=%d format=%s", problem->in, problem->out,
                     tn_format_name(problem->format).text);
    write_flag(out, tn_norm_name((tn_norm_kind)problem->norm), problem->norm != TN_NORM_NONE);
    write_flag(out, "precise_input", problem->precise_input && problem->norm == TN_NORM_NONE);
    write_epilogue(out, problem);
    write_flag(out, "residual", problem->residual);
    write_flag(out, "ordered", problem->ordered);
    if (problem->first_column > 0) {
        tn_buffer_printf(out, " first_column=%d", problem->first_column);
    }
    write_flag(out, "gathers", problem->gathers);
    write_flag(out, "logits", tn_makes_logits(problem));
    tn_buffer_printf(out, " rows=%d", problem->rows);
}

static bool is_lone_experts(const tn_problem *problem) {
    return problem->op == TN_OP_EXPERTS && problem->rows == 1;
}

static bool is_routing(const tn_problem *problem) {
    return problem->op == TN_OP_EXPERTS && problem->rows > 1;
}

/* Rows are a power of two, so with `top_k` the rounded routes tell them apart. */
static void write_experts_key(tn_buffer *out, const tn_backend *backend,
                              const tn_problem *problem) {
    (void)backend;
    tn_buffer_printf(out, " experts=%d top_k=%d width=%d inner=%d format=%s", problem->experts,
                     problem->top_k, problem->in, problem->inner,
                     tn_format_name(problem->format).text);
    if (problem->down_format != problem->format) {
        tn_buffer_printf(out, " down_format=%s", tn_format_name(problem->down_format).text);
    }
    write_flag(out, "ordered", problem->ordered);
    write_epilogue(out, problem);
    if (is_routing(problem)) {
        tn_buffer_printf(out, " routes=%d", tn_bucket((int32_t)tn_routes_of(problem)));
    }
}

static bool is_decode_attention(const tn_problem *problem) {
    return problem->op == TN_OP_ATTENTION && problem->decode && problem->sequences == 1;
}

static bool is_batched_decode(const tn_problem *problem) {
    return problem->op == TN_OP_ATTENTION && problem->decode && problem->sequences > 1;
}

static bool is_batched_prefill(const tn_problem *problem) {
    return problem->op == TN_OP_ATTENTION && !problem->decode;
}

static void write_heads(tn_buffer *out, const tn_problem *problem) {
    tn_buffer_printf(out, " in=%d heads=%d kv_heads=%d head_size=%d", problem->in, problem->heads,
                     problem->kv_heads, problem->head_size);
}

static void write_attention_key(tn_buffer *out, const tn_backend *backend,
                                const tn_problem *problem) {
    write_heads(out, problem);
    tn_buffer_printf(out, " page=%d kv_bits=%d", backend->page_tokens,
                     problem->narrow_kv ? 8 : 8 * backend->kv_number_bytes);
    write_flag(out, "windowed", problem->windowed);
    write_flag(out, "soft_cap", problem->soft_cap);
    write_flag(out, "sinks", problem->sinks);
    write_flag(out, "shares_kv", problem->shares_kv);
    if (!is_decode_attention(problem)) {
        write_flag(out, "causal", problem->causal);
        write_flag(out, "fragmented", problem->fragmented);
        tn_buffer_printf(out, " batch=%d queries=%d", problem->sequences, problem->rows);
    }
    tn_buffer_printf(out, " context=%d", problem->context);
}

/* Not the steps whose sequences are mostly of one row, where there is nothing to attend to. */
static bool is_two_way(const tn_problem *problem) {
    return problem->op == TN_OP_TWO_WAY && problem->rows > problem->sequences;
}

static void write_two_way_key(tn_buffer *out, const tn_backend *backend,
                              const tn_problem *problem) {
    (void)backend;
    write_heads(out, problem);
    write_flag(out, "windowed", problem->windowed);
    write_flag(out, "prepares", problem->prepares);
    tn_buffer_printf(out, " batch=%d queries=%d context=%d", problem->sequences, problem->rows,
                     problem->context);
}

/* Texts are packed, so a step has as many as fit it. A tower mostly takes one image. */
static double packing_frequency(const tn_problem *problem, const tn_engine *engine) {
    const double fitting = fmin(fmax(problem->rows / TEXT_ROWS, 1), engine->limits.sequences);
    const double usual = engine->program->vocabulary > 0 ? fitting : 1;
    const double likeness = fmin(problem->sequences / usual, usual / problem->sequences);
    return row_frequency(problem, engine) * likeness * likeness;
}

/* A batch's pages interleave as it grows, while a lone prompt's mostly do not. Window pages
 * have only the one layout. */
static double attention_frequency(const tn_problem *problem, const tn_engine *engine) {
    const double shortness = fmin(USUAL_CONTEXT / problem->context, 1);
    const double company = problem->decode ? 1 : problem->sequences;
    const bool usual = problem->windowed || problem->fragmented == (problem->sequences > 1);
    const double layout = usual ? 1 : 0.25;
    const double steps = tn_decodes(engine->program)
                             ? row_frequency(problem, engine) / (company * company)
                             : packing_frequency(problem, engine);
    return steps * shortness * shortness * layout;
}

static bool is_whole_step(const tn_problem *problem) {
    return problem->op == TN_WHOLE_STEP;
}

static void write_step_key(tn_buffer *out, const tn_backend *backend, const tn_problem *problem) {
    (void)backend;
    tn_buffer_printf(out, " ops=%d narrow_kv=%d rows=%d context=%d", problem->ops,
                     problem->program->narrow_kv, problem->rows, problem->context);
}

static double step_frequency(const tn_problem *problem, const tn_engine *engine) {
    (void)engine;
    return ANSWER_TOKENS / problem->context;
}

#define LINEAR write_linear_key, row_frequency, tn_stage_linear, tn_linear_work
#define EXPERTS write_experts_key, row_frequency, tn_stage_experts, tn_routed_work
#define ATTENTION write_attention_key, attention_frequency, tn_stage_attention, tn_attention_work

const tn_kernel_family tn_kernel_families[] = {
    {"decode_attention", is_decode_attention, ATTENTION},
    {"batched_decode", is_batched_decode, ATTENTION},
    {"batched_prefill", is_batched_prefill, ATTENTION},
    {"two_way", is_two_way, write_two_way_key, packing_frequency, tn_stage_two_way,
     tn_attention_work},
    {"experts", is_lone_experts, EXPERTS},
    {"routing", is_routing, EXPERTS},
    {"gate_up", is_gate_up, LINEAR},
    {"linear", is_linear, LINEAR},
    {"step", is_whole_step, write_step_key, step_frequency, NULL, tn_step_work},
    {0},
};
