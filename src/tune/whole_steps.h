/* Times whole steps, submitted as a request's are. */
#ifndef TN_TUNE_WHOLE_STEPS_H
#define TN_TUNE_WHOLE_STEPS_H

#include "tune/race.h"

#define TN_TIMED_STEPS 3

/* With the engine's chooser and without: one sequence's decode, a full batch's, and a full chunk
 * of a prompt, as far as the stores allow. For a program that does not decode: one short sequence,
 * a full step of them, and a long one. Adds to `count`. */
tine_status tn_time_whole_steps(tine_step_timing out[TN_TIMED_STEPS], size_t *count,
                                tn_track *track, const tn_listener *progress, tine_error *error);

/* Gives a key back to its fallback where its winner makes a whole decode step slower. The engine's
 * chooser must answer from `keys`. */
tine_status tn_audit_winners(const tn_keys *keys, tn_track *track, const tn_listener *progress,
                             tine_error *error);

/* Times a whole step under each of the key's executors. Leaves the key as it was if that cannot end
 * by the deadline, or if the step would touch more of a store than a trial may. */
tine_status tn_race_executors(tn_key *key, tn_track *track, const tn_listener *progress,
                              tine_error *error);

#endif
