/* Every kernel and config of a back end against `ref`, at odd sizes and at aligned ones. */
#include "kernels/cases.h"
#include "support/device_test.h"

int main(int argc, char **argv) {
    tine_device device = device_under_test(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(embeds_exactly, &device),
        cmocka_unit_test_prestate(embeds_from_quantised_tables, &device),
        cmocka_unit_test_prestate(merges_in_each_form, &device),
        cmocka_unit_test_prestate(gates_in_each_form, &device),
        cmocka_unit_test_prestate(multiplies_at_odd_sizes, &device),
        cmocka_unit_test_prestate(multiplies_at_aligned_sizes, &device),
        cmocka_unit_test_prestate(multiplies_long_rows, &device),
        cmocka_unit_test_prestate(makes_logits_from_a_tied_table, &device),
        cmocka_unit_test_prestate(makes_scores, &device),
        cmocka_unit_test_prestate(multiplies_in_every_quantised_format, &device),
        cmocka_unit_test_prestate(multiplies_quantised_in_every_row_bucket, &device),
        cmocka_unit_test_prestate(makes_logits_from_a_quantised_table, &device),
        cmocka_unit_test_prestate(multiplies_by_unlike_parts, &device),
        cmocka_unit_test_prestate(matches_a_twin_that_quantises_alike, &device),
        cmocka_unit_test_prestate(attends_in_mixed_steps, &device),
        cmocka_unit_test_prestate(attends_with_large_heads, &device),
        cmocka_unit_test_prestate(attends_with_and_without_windows, &device),
        cmocka_unit_test_prestate(attends_over_long_contexts, &device),
        cmocka_unit_test_prestate(attends_over_long_prompts, &device),
        cmocka_unit_test_prestate(attends_for_many_sequences, &device),
        cmocka_unit_test_prestate(attends_past_stale_nans, &device),
        cmocka_unit_test_prestate(mixes_experts_at_odd_sizes, &device),
        cmocka_unit_test_prestate(mixes_experts_at_aligned_sizes, &device),
        cmocka_unit_test_prestate(routes_among_many_experts, &device),
        cmocka_unit_test_prestate(mixes_experts_in_every_row_bucket, &device),
        cmocka_unit_test_prestate(routes_past_nan_scores, &device),
        cmocka_unit_test_prestate(mixes_quantised_experts, &device),
        cmocka_unit_test_prestate(mixes_experts_with_orders, &device),
        cmocka_unit_test_prestate(recurs_in_mixed_steps, &device),
        cmocka_unit_test_prestate(recurs_from_snapshots, &device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
