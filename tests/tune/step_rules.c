/* Checks steps and trials against their contracts. */
#include "tune/step_rules.h"

#include "backend/problem.h"
#include "support/unit.h"

enum {
    UNUSED,
    READ,
    WRITTEN,
};

void check_rows(const device_state *device, int32_t value, int32_t rows) {
    require(value >= 0 && value < device->program->value_count && rows > 0);
    const bool per_output = device->program->values[value].per_output;
    require(rows <= (per_output ? device->limits.outputs : device->limits.tokens));
}

static void check_sizes(const device_state *device, const tn_shape *shape, const tn_step *step) {
    const tn_limits *limits = &device->limits;
    require(shape->tokens <= limits->tokens && shape->sequences <= limits->sequences);
    require(shape->outputs <= limits->outputs && shape->context <= limits->context);
    require(step->token_count <= shape->tokens && step->output_count <= shape->outputs);
    require(step->sequence_count > 0 && step->sequence_count <= shape->sequences);
    require(shape->decode == (step->token_count == step->sequence_count && !step->given));
    require(shape->fed == (step->given != NULL));
    require(!shape->decode || shape->tokens == shape->sequences);
}

static bool has_stores(const tn_program *program) {
    const int32_t *widths = program->store_widths;
    return widths[TN_STORE_PAGES] + widths[TN_STORE_WINDOW_PAGES] + widths[TN_STORE_STATES] > 0;
}

static void check_rows_and_outputs(const device_state *device, const tn_shape *shape,
                                   const tn_step *step) {
    const tn_step_output *output = step->outputs;
    int32_t row = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const tn_step_sequence *sequence = &step->sequences[i];
        require(sequence->first_row == row && sequence->row_count > 0 && sequence->position >= 0);
        require(sequence->position + sequence->row_count <= shape->context);
        require(sequence->position == 0 || has_stores(device->program));
        require(sequence->slot >= 0 && sequence->slot < device->limits.sequences);
        require(sequence->pages && sequence->window_pages && !sequence->snapshots);
        for (int32_t offset = 0; offset < sequence->row_count; offset++, row++) {
            require(step->tokens[row] >= 0 &&
                    step->tokens[row] < TN_MAX(device->program->vocabulary, 1));
            if (output != step->outputs + step->output_count && output->row == row) {
                require(output->slot == -1 && output->position == sequence->position + offset);
                output++;
            }
        }
    }
    require(row == step->token_count && output == step->outputs + step->output_count);
}

static void note_use(char *uses, int64_t count, int32_t item, char use) {
    require(item >= 0 && item < count);
    require(uses[item] == UNUSED || (uses[item] == READ && use == READ));
    uses[item] = use;
}

/* Every item lies in memory that holds numbers, and what one sequence writes no other touches. */
static void check_store(const device_state *device, const tn_step *step, tn_store store,
                        int32_t width) {
    const int32_t page_tokens = device->page_tokens;
    const int64_t count =
        (int64_t)device->filled[store] * device->program->store_widths[store] / width;
    char *uses = calloc(count + 1, 1);
    require(uses);
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const tn_step_sequence *sequence = &step->sequences[i];
        if (store == TN_STORE_STATES) {
            if (sequence->state_from != sequence->state_to) {
                note_use(uses, count, sequence->state_from, READ);
            }
            note_use(uses, count, sequence->state_to, WRITTEN);
            continue;
        }
        const int32_t oldest =
            store == TN_STORE_PAGES ? 0 : sequence->position - device->program->window + 1;
        const int32_t last = (sequence->position + sequence->row_count - 1) / page_tokens;
        for (int32_t page = TN_MAX(oldest, 0) / page_tokens; page <= last; page++) {
            note_use(uses, count, tn_pages_in(sequence, store)[page],
                     (page + 1) * page_tokens > sequence->position ? WRITTEN : READ);
        }
    }
    free(uses);
}

static void check_step(const device_state *device, const tn_shape *shape, const tn_step *step,
                       const int32_t widths[TN_STORE_COUNT]) {
    check_sizes(device, shape, step);
    check_rows_and_outputs(device, shape, step);
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        require(widths[store] >= 0 && widths[store] <= device->program->store_widths[store]);
        if (widths[store] > 0) {
            check_store(device, step, store, widths[store]);
        }
    }
}

/* A choice serves any fewer rows and sequences, and any shorter context. */
static void check_choice(const device_state *device, const tn_op *op, const tn_choice *choice,
                         const tn_shape *shape) {
    tn_problem posed = tn_problem_of(device->program, op, shape);
    require(choice->kernel && choice->kernel->op == op->kind);
    posed.rows = TN_MAX(posed.rows, choice->problem.rows);
    posed.sequences = TN_MAX(posed.sequences, choice->problem.sequences);
    posed.context = TN_MAX(posed.context, choice->problem.context);
    require(tn_is_same_problem(&posed, &choice->problem));
}

void check_whole_step(const device_state *device, const tn_plan *plan, const tn_step *step) {
    require((step->given != NULL) == (device->program->vocabulary == 0));
    check_step(device, &plan->shape, step, device->program->store_widths);
}

/* The first ops of the program: each store ends where the builder had got to. */
static void check_first_ops(const device_state *device, const tn_trial *trial) {
    int32_t widths[TN_STORE_COUNT] = {0};
    const tn_op *own = device->program->ops;
    for (const tn_op *op = trial->ops; op < trial->ops + trial->op_count; op++, own++) {
        while (tn_needs_given_rows(own)) {
            own++;
        }
        require(op->output == own->output && op->kind != TN_OP_SAMPLE);
        if (op->kind == TN_OP_ATTENTION && op->attention.source != TN_KV_SHARED) {
            widths[tn_attention_store(&op->attention)] += tn_kv_width(&op->attention);
        } else if (op->kind == TN_OP_DELTA) {
            widths[TN_STORE_STATES] += tn_delta_state_width(&op->delta);
        }
    }
    assert_memory_equal(widths, trial->store_widths, sizeof widths);
}

static void check_lone_op(const device_state *device, const tn_trial *trial, const tn_op *op) {
    const tn_program *program = device->program;
    const int32_t rows =
        tn_op_is_per_output(program, op) ? trial->step->output_count : trial->step->token_count;
    if (op->kind == TN_OP_ATTENTION) {
        const int32_t own = tn_kv_width(&op->attention);
        const int32_t width = trial->store_widths[tn_attention_store(&op->attention)];
        require(op->attention.kv_offset % own == 0 && width % own == 0);
        require(op->attention.kv_offset + own <= width);
    } else if (op->kind == TN_OP_EXPERTS) {
        const int32_t count = op->experts.routed + op->experts.shared;
        const tn_weight *up = &program->weights[op->experts.up];
        const tn_weight *down = &program->weights[op->experts.down];
        require(up->matrices == count && down->matrices == count && up->format == down->format);
        require(up->rows == 2 * count * down->columns && down->rows == count * up->columns);
        require(device->scored_value == op->experts.scores && device->scored_rows >= rows);
    } else {
        require(op->kind == TN_OP_LINEAR || op->kind == TN_OP_TWO_WAY);
    }
    require(rows > 0 && (op->kind == TN_OP_LINEAR || trial->columns == 0));
    require(trial->first_column + trial->columns <= program->values[op->output].width);
}

void check_trial(const device_state *device, const tn_trial *trial) {
    check_step(device, trial->shape, trial->step, trial->store_widths);
    require(trial->op_count > 0);
    const bool among_layers = trial->ops->kind == TN_OP_EMBED;
    if (among_layers) {
        check_first_ops(device, trial);
    }
    for (int32_t i = 0; i < trial->op_count; i++) {
        check_choice(device, &trial->ops[i], &trial->choices[i], trial->shape);
        if (!among_layers) {
            check_lone_op(device, trial, &trial->ops[i]);
        }
    }
}
