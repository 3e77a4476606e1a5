/* The stages that a sentence-transformers pipeline has after its transformer. */
#ifndef TN_MODELS_STAGES_H
#define TN_MODELS_STAGES_H

#include "models/loader.h"

/* Before the family builds: reads the stage that decides the ending, and which rows it takes. */
void tn_read_pooling_stage(tn_loader *loader, const tn_pipeline_stage *stage);

/* Afterwards: adds the stages that follow, to the value that was made last. */
void tn_add_later_stages(tn_loader *loader);

/* A field that names a class of torch.nn. Tanh is the soft cap, with a limit of 1. */
tn_activation tn_read_torch_activation(const tn_fields *fields, const char *key,
                                       tn_activation fallback);

#endif
