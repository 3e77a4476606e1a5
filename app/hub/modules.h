/* What a snapshot's own files say about the others that its model needs. A file that is missing or
 * damaged says nothing here; the library reports it. */
#ifndef TN_HUB_MODULES_H
#define TN_HUB_MODULES_H

#include "base/json.h"

/* Of the sub-folders that modules.json names, whether one directly holds the file at `path`. */
bool tn_modules_hold(const tn_json *modules, const char *path);

/* NULL if there is none. */
const tn_json *tn_modules_read(tn_arena *arena, const char *snapshot);

/* Whether each module that has settings has them in the snapshot. */
bool tn_modules_are_cached(const tn_json *modules, const char *snapshot);

/* By config.json: whether the model might embed or score, and whether it takes images. */
bool tn_config_may_have_modules(const tn_json *config);
bool tn_config_has_vision(const tn_json *config);

#endif
