/* From steps to shapes, from shapes to problems, and from problems to the kernels that fit. */
#ifndef TN_BACKEND_PROBLEM_H
#define TN_BACKEND_PROBLEM_H

#include <string.h>

#include "backend/backend.h"

/* The size rounded up to a power of two, or 0. */
int32_t tn_bucket(int32_t size);
tn_limits tn_round_limits(const tn_limits *limits);

/* These take rounded limits. */
tn_shape tn_shape_of(const tn_step *step, const tn_program *program, const tn_limits *limits,
                     int32_t page_tokens);
/* Of a step in which one new sequence has `rows` tokens, or as many as it can. */
tn_shape tn_shape_of_rows(int32_t rows, const tn_limits *limits);
tn_problem tn_problem_of(const tn_program *program, const tn_op *op, const tn_shape *shape);

/* It has no rows unless the step is a lone decode that wants its logits. */
tn_problem tn_whole_problem_of(const tn_program *program, const tn_shape *shape);

/* Whether a store's pages are taken to be out of order in steps of that shape. */
bool tn_is_fragmented(const tn_shape *shape, tn_store store);

static inline bool tn_is_same_problem(const tn_problem *a, const tn_problem *b) {
    return a->rows == b->rows && memcmp(a, b, sizeof *a) == 0;
}

static inline bool tn_is_same_choice(const tn_choice *a, const tn_choice *b) {
    return a->kernel == b->kernel && tn_is_same_problem(&a->problem, &b->problem) &&
           memcmp(&a->config, &b->config, sizeof a->config) == 0;
}

/* Every legal kernel and config, in the table's order. Returns how many. */
int tn_list_candidates(tn_choice out[TN_MAX_CANDIDATES], const tn_backend *backend,
                       const void *device, const tn_problem *problem);

static inline double tn_estimate(const tn_choice *choice, const void *device) {
    return choice->kernel->estimate ? choice->kernel->estimate(device, choice) : 0;
}

/* The index of the candidate with the lowest estimate. */
int tn_best_estimated(const tn_choice *candidates, int count, const void *device);

/* A problem, with the first op and the smallest shape that pose it: a decode, if one does. */
typedef struct tn_posing {
    tn_problem problem;
    const tn_op *op;
    tn_shape shape;
} tn_posing;

typedef tine_status (*tn_problem_visitor)(const tn_posing *posing, void *user, tine_error *error);

/* Visits every problem that a step within the limits can pose, some of them more than once. */
tine_status tn_visit_problems(const tn_program *program, const tn_limits *limits,
                              tn_problem_visitor visit, void *user, tine_error *error);

/* The same for the problems of whole steps, whose posings have no op. */
tine_status tn_visit_whole_steps(const tn_program *program, const tn_limits *limits,
                                 tn_problem_visitor visit, void *user, tine_error *error);

#endif
