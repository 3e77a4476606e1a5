/* The rules of backend/step.h and of tn_trial, which fail a test where a GPU would fault. */
#ifndef TN_TESTS_STEP_RULES_H
#define TN_TESTS_STEP_RULES_H

#include "backend/backend.h"

typedef struct device_state {
    const tn_program *program;
    tn_limits limits;
    int32_t page_tokens;
    int32_t committed[TN_STORE_COUNT];
    int32_t filled[TN_STORE_COUNT];
    /* What write_value gave last. It has no rows once something else may have overwritten it. */
    float *scores;
    int32_t scored_value;
    int32_t scored_rows;
} device_state;

/* The value has room for that many rows. */
void check_rows(const device_state *device, int32_t value, int32_t rows);

void check_trial(const device_state *device, const tn_trial *trial);
void check_whole_step(const device_state *device, const tn_plan *plan, const tn_step *step);

#endif
