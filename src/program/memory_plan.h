/* Assigns a program's values to a few reused buffers. */
#ifndef TN_PROGRAM_MEMORY_PLAN_H
#define TN_PROGRAM_MEMORY_PLAN_H

#include "program/program.h"

/* Fills in `buffers` and each value's `buffer`. False if memory is short. */
bool tn_plan_memory(tn_program *program);

#endif
