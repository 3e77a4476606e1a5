/* Draws a step's given rows, places, lookups and spans. */
#include "kernels/script.h"

#include <stdlib.h>

#include "support/unit.h"

enum {
    LONGEST_RUN = 150, /* of rows that see each other: over two pages */
    FURTHEST_PLACE = 300,
};

static int32_t draw(uint64_t seed, uint64_t index, int32_t choices) {
    return (int32_t)(tn_random(seed, index) % (uint64_t)choices);
}

script_step crowded_step(int32_t sequences, int32_t longest, unsigned extras) {
    script_step step = {.extras = extras};
    for (int32_t i = 0; i < sequences; i++) {
        step.rows[i] = 1 + draw(sequences, i, longest);
    }
    return step;
}

static void give_rows(const float **given, float *numbers, const test_rig *rig, unsigned extras,
                      uint64_t seed) {
    const size_t rows = rig->step.token_count;
    const size_t width = rig->engine.program->given_width;
    for (size_t i = 0; i < rows * width; i++) {
        numbers[i] = tn_seeded_value((tn_seeded){seed, 0, 1}, i);
    }
    for (size_t row = 0; row < rows; row++) {
        const bool among_some = extras & FEEDS_SOME && row % 3 != 1;
        given[row] = extras & FEEDS_ALL ? numbers + row * width
                     : among_some       ? numbers + (rows - 1 - row) * width
                                        : NULL;
    }
}

static void place_rows(tn_row_place *places, const tn_step_sequence *sequence, uint64_t seed) {
    const int32_t end = sequence->first_row + sequence->row_count;
    bool two_way = sequence->slot % 2;
    for (int32_t row = sequence->first_row, run_end = row; row < end; row++) {
        if (row == run_end) {
            two_way = !two_way;
            run_end = TN_MIN(row + 1 + draw(seed, row, two_way ? LONGEST_RUN : 12), end);
        }
        places[row].ahead = two_way ? run_end - 1 - row : 0;
        for (int axis = 0; axis < TN_AXES; axis++) {
            places[row].on[axis] = draw(seed + 1, row * TN_AXES + axis, FURTHEST_PLACE);
        }
    }
}

/* An entry with no weight names a row that is not there. */
static tn_row_lookups some_lookups(uint64_t seed) {
    tn_row_lookups own = {0};
    for (int i = 0; i < TN_LOOKUPS; i++) {
        const bool used = draw(seed, i, 3) > 0;
        own.rows[i] = used ? draw(seed + 1, i, LOOKUP_ROWS) : INT32_MAX / 2;
        own.weights[i] = used ? tn_seeded_value((tn_seeded){seed, 0.5f, 1}, i) : 0;
    }
    return own;
}

static void span_outputs(test_rig *rig, unsigned extras, uint64_t seed) {
    const tn_step_sequence *sequence = rig->sequences;
    for (int32_t i = 0; i < rig->step.output_count; i++) {
        tn_step_output *output = &rig->outputs[i];
        while (output->row >= sequence->first_row + sequence->row_count) {
            sequence++;
        }
        const int32_t most = output->row - sequence->first_row + 1;
        output->span = extras & WANTS_ENDS ? most : draw(seed, i, most + 1);
    }
}

void *add_extras(test_rig *rig, unsigned extras, uint64_t seed) {
    tn_step *step = &rig->step;
    const size_t rows = step->token_count;
    const float **given =
        calloc(rows, sizeof *given + sizeof(tn_row_place) + sizeof(tn_row_lookups) +
                         rig->engine.program->given_width * sizeof(float));
    require(given);
    tn_row_place *places = (tn_row_place *)(given + rows);
    tn_row_lookups *lookups = (tn_row_lookups *)(places + rows);
    give_rows(given, (float *)(lookups + rows), rig, extras, seed);
    for (tn_step_sequence *own = rig->sequences; own < rig->sequences + step->sequence_count;
         own++) {
        place_rows(places, own, seed);
        own->rotary_shift = extras & SHIFTS ? draw(seed, own->slot, 90) - own->position / 2 : 0;
    }
    for (size_t row = 0; row < rows; row++) {
        lookups[row] = some_lookups(tn_random(seed, row));
    }
    span_outputs(rig, extras, seed);
    step->given = extras & (FEEDS_ALL | FEEDS_SOME | FEEDS_NONE) ? given : NULL;
    step->places = extras & PLACES ? places : NULL;
    step->lookups = extras & LOOKUPS ? lookups : NULL;
    return (void *)given;
}
