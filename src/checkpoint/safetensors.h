/* The safetensors container: one file, or shards and their index. */
#ifndef TN_CHECKPOINT_SAFETENSORS_H
#define TN_CHECKPOINT_SAFETENSORS_H

#include "checkpoint/tensors.h"

/* Adds and sorts the folder's tensors. If it has neither model.safetensors nor an index, nothing
 * is mapped. */
tine_status tn_safetensors_open(tn_tensors *tensors, const char *folder, tine_error *error);

/* Adds those of the model.safetensors that a folder must have, with `prefix` before their names. */
tine_status tn_safetensors_add_part(tn_tensors *tensors, const char *folder, const char *prefix,
                                    tine_error *error);

#endif
