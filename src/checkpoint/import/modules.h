/* Whether a config's list, or pattern, speaks of a module. Only seeded weights need to know. */
#ifndef TN_CHECKPOINT_IMPORT_MODULES_H
#define TN_CHECKPOINT_IMPORT_MODULES_H

#include "checkpoint/scheme.h"

/* Whether it is a linear layer within the model's layers, which is what most quantisers take. */
static inline bool tn_is_inner_linear(const tn_module *module) {
    return module->role == TN_ROLE_MATRIX || module->role == TN_ROLE_EXPERT ||
           module->role == TN_ROLE_GATES;
}

/* A Python regular expression, matched from the start of the name. It is a part of field `key`. */
bool tn_module_matches(const tn_module *module, const char *expression, const tn_fields *config,
                       const char *key);

/* Whether the array `key` has the module's name, a part of it, a wildcard for it, or "re:" and an
 * expression. */
bool tn_module_is_listed(const tn_module *module, const tn_fields *config, const char *key);

/* The key of the object's member for the module, or for one that holds it; or NULL. */
const char *tn_module_key(const tn_module *module, const tn_fields *object);

#endif
