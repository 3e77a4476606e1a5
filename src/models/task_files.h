/* Reads a checkpoint's task from its config, its pipeline and their side files. */
#ifndef TN_MODELS_TASK_FILES_H
#define TN_MODELS_TASK_FILES_H

#include "models/family.h"

/* Before the family builds: fills in the loader's `ending`, and what of its task that needs. */
void tn_begin_task(tn_loader *loader, const tn_family *family);

/* Afterwards: adds the pipeline's later stages, and fills in the rest. */
void tn_finish_task(tn_loader *loader, const tn_family *family);

#endif
