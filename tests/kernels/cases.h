/* The tests of `test_kernels`, and what they share. The state of each is the device. */
#ifndef TN_TESTS_KERNELS_CASES_H
#define TN_TESTS_KERNELS_CASES_H

#include "kernels/compare.h"
#include "kernels/formats.h"
#include "kernels/sources.h"
#include "support/unit.h"

/* bfloat16 rounds by up to 2^-9, and a value here is rounded a handful of times. */
#define ROUNDING_TOLERANCE 0.015

/* For clamps and soft caps: many of the numbers here go past it. */
#define BINDING_LIMIT 1.25f

#define ONES_8 1, 1, 1, 1, 1, 1, 1, 1

static inline tine_device device_of(void **state) {
    return *(tine_device *)*state;
}

/* With float32 weights, a back end that holds all values in float32 must round nothing. */
static inline double tolerance_on(tine_device device, bool narrow_weights) {
    return narrow_weights || tn_backend_for(device)->narrows_values ? ROUNDING_TOLERANCE : 2e-5;
}

/* rows.c */
void embeds_exactly(void **state);
void embeds_from_quantised_tables(void **state);
void merges_in_each_form(void **state);
void gates_in_each_form(void **state);
void merges_with_layer_norms(void **state);
void feeds_in_each_form(void **state);
void looks_up_in_each_form(void **state);
void pools_spans_and_joins(void **state);
void adjusts_in_each_form(void **state);
void multiplies_given_rows(void **state);

/* linear.c */
void multiplies_at_odd_sizes(void **state);
void multiplies_at_aligned_sizes(void **state);
void multiplies_long_rows(void **state);
void makes_logits_from_a_tied_table(void **state);
void makes_scores(void **state);
void multiplies_in_every_quantised_format(void **state);
void multiplies_quantised_in_every_row_bucket(void **state);
void makes_logits_from_a_quantised_table(void **state);
void multiplies_by_unlike_parts(void **state);

/* twin.c */
void matches_a_twin_that_quantises_alike(void **state);

/* attention.c */
void attends_in_mixed_steps(void **state);
void attends_with_large_heads(void **state);
void attends_with_and_without_windows(void **state);
void attends_over_long_contexts(void **state);
void attends_over_long_prompts(void **state);
void attends_for_many_sequences(void **state);
void attends_past_stale_nans(void **state);
void rotates_by_places_and_shifts(void **state);
void sees_ahead_across_pages(void **state);
void sees_ahead_in_long_contexts(void **state);

/* two_way.c */
void attends_two_way_with_each_head_size(void **state);
void attends_two_way_with_grouped_heads(void **state);
void attends_two_way_with_norms(void **state);
void attends_two_way_with_rotaries(void **state);
void attends_two_way_in_windows(void **state);
void attends_two_way_over_long_sequences(void **state);
void attends_two_way_for_many_sequences(void **state);
void attends_two_way_with_large_scores(void **state);
void runs_a_whole_encoder(void **state);

/* experts.c */
void mixes_experts_at_odd_sizes(void **state);
void mixes_experts_at_aligned_sizes(void **state);
void routes_among_many_experts(void **state);
void mixes_experts_in_every_row_bucket(void **state);
void routes_past_nan_scores(void **state);
void mixes_quantised_experts(void **state);
void mixes_experts_with_orders(void **state);

/* delta.c */
void recurs_in_mixed_steps(void **state);
void recurs_from_snapshots(void **state);

#endif
