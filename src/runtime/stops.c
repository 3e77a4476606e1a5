/* Stop strings. */
#include "runtime/stops.h"

tine_status tn_stops_copy(tn_stops *out, tn_arena *arena, const char *const *strings, size_t count,
                          tine_error *error) {
    if (count > TN_MAX_STOPS) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "there are %zu stop strings; the limit is %d",
                       count, TN_MAX_STOPS);
    }
    for (out->count = 0; out->count < count; out->count++) {
        const tn_str string = tn_str_of(strings[out->count] ? strings[out->count] : "");
        if (string.length == 0 || string.length > TN_MAX_STOP_BYTES) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "a stop string has %zu bytes; it must have 1 to %d", string.length,
                           TN_MAX_STOP_BYTES);
        }
        TN_TRY(tn_utf8_check(string, "a stop string", error));
        const char *copy = tn_arena_copy(arena, string.data, string.length);
        if (!copy) {
            return TN_FAIL_MEMORY(error);
        }
        out->strings[out->count] = (tn_str){copy, string.length};
    }
    return TINE_OK;
}

size_t tn_stops_scan(bool *stopped, const tn_stops *stops, tn_str text) {
    size_t match_start = 0;
    size_t match_end = SIZE_MAX;
    size_t safe = text.length;
    for (size_t at = 0; at < TN_MIN(text.length, match_end); at++) {
        const tn_str rest = tn_str_after(text, at);
        for (const tn_str *stop = stops->strings; stop < stops->strings + stops->count; stop++) {
            if (at + stop->length < match_end && tn_str_starts_with(rest, *stop)) {
                match_start = at;
                match_end = at + stop->length;
            } else if (at < safe && tn_str_starts_with(*stop, rest)) {
                safe = at;
            }
        }
    }
    *stopped = match_end != SIZE_MAX;
    return *stopped ? match_start : safe;
}
