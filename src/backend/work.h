/* The bytes and operations that ops cannot do without, and the time that those must take. */
#ifndef TN_BACKEND_WORK_H
#define TN_BACKEND_WORK_H

#include "backend/engine.h"

typedef struct tn_work {
    double bytes;
    double operations;
} tn_work;

/* Of one op on `sequences` that each add `rows` rows to `depth` cached tokens. */
void tn_add_work(tn_work *total, const tn_engine *engine, const tn_op *op, double sequences,
                 double rows, double depth);

/* Of `rows` that between them reach that many of the routed experts. */
tn_work tn_experts_work(const tn_program *program, const tn_experts *experts, double rows,
                        double reached);

double tn_least_seconds(tn_work work, const tn_ceilings *ceilings);

#endif
