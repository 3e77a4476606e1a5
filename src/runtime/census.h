/* How many weights a program has, and in which formats. */
#ifndef TN_RUNTIME_CENSUS_H
#define TN_RUNTIME_CENSUS_H

#include "program/program.h"
#include "tine.h"

int64_t tn_count_weight_bytes(const tn_program *program);
int64_t tn_count_parameters(const tn_program *program);

/* All the parameters, less those of the experts that a token does not pick. */
int64_t tn_count_active(const tn_program *program);

/* Adds to `info->formats`. */
void tn_describe_formats(tine_model_info *info, const tn_program *program);

#endif
