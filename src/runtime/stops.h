/* Finds stop strings in an answer as it grows, and holds back text that may yet become one. */
#ifndef TN_RUNTIME_STOPS_H
#define TN_RUNTIME_STOPS_H

#include "base/memory.h"
#include "base/text.h"

#define TN_MAX_STOPS 64
#define TN_MAX_STOP_BYTES 1024

typedef struct tn_stops {
    tn_str strings[TN_MAX_STOPS];
    size_t count;
} tn_stops;

/* Checks the strings and copies them into `arena`. */
tine_status tn_stops_copy(tn_stops *out, tn_arena *arena, const char *const *strings, size_t count,
                          tine_error *error);

/* How much of `text`, the part of the answer not yet given out, may be given out now. If a stop
 * string is complete, `stopped` is set and that is all that ever will be. The one that completes
 * first counts, so the result does not depend on how the answer was cut into tokens. */
size_t tn_stops_scan(bool *stopped, const tn_stops *stops, tn_str text);

#endif
