/* The parting of memory among the stores, at the sizes of real models. */
#include "base/random.h"
#include "runtime/store_plan.h"
#include "support/unit.h"

#define MB ((int64_t)1 << 20)

/* Ten full layers with 2 KV heads of 256, and 30 recurrent ones. */
static const tn_store_needs hybrid = {
    .item_bytes = {64 * 10 * 2048, 0, 64 * MB},
    .page_tokens = 64,
    .prefill_chunk = 2048,
    .sequences = 16,
    .cache_bytes = -1,
    .cache_entries = 4096,
};

TEST(any_plan_is_within_the_room_and_runs_the_whole_context) {
    for (uint64_t seed = 0; seed < 2000; seed++) {
        tn_store_needs needs = hybrid;
        const uint64_t used = 1 + seed % 7;
        for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
            const int64_t bytes = 1000 + (int64_t)(tn_random(seed, store) % (20 * MB));
            needs.item_bytes[store] = used >> store & 1 ? bytes : 0;
        }
        needs.window = used & 2 ? 1 + (int32_t)(tn_random(seed, 3) % 5000) : 0;
        needs.sequences = 1 + (int32_t)(tn_random(seed, 4) % 100);
        needs.cache_bytes = (int64_t[]){-1, 0, 100 * MB}[seed % 3];
        const int64_t room = 100 * MB + (int64_t)(tn_random(seed, 5) % (20000 * MB));
        const int32_t context = tn_usual_context(&needs, room, 100000);
        int32_t items[TN_STORE_COUNT];
        tn_cache_caps caps;
        tn_plan_stores(items, &caps, &needs, room, context);
        int64_t bytes = 0;
        for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
            bytes += items[store] * needs.item_bytes[store];
        }
        assert_true(context > 0 && bytes <= room && bytes > room - 60 * MB);
        assert_true(items[TN_STORE_PAGES] * 64 >= context);
        assert_true(!needs.window ||
                    items[TN_STORE_WINDOW_PAGES] * 64 >= TN_MIN(context, needs.window - 1 + 2048));
        assert_int_equal(items[TN_STORE_STATES] > 0, (used & 4) != 0);
    }
}

TEST(a_default_context_leaves_room_for_every_sequence_and_some_snapshots) {
    const int32_t trained = 262144;
    const int64_t room = 5400 * MB;
    assert_int_equal(tn_longest_context(&hybrid, room, trained), trained);
    assert_int_equal(tn_usual_context(&hybrid, 2 * room, trained), trained);
    const int32_t context = tn_usual_context(&hybrid, room, trained);
    int32_t items[TN_STORE_COUNT];
    tn_cache_caps caps;
    tn_plan_stores(items, &caps, &hybrid, room, context);
    assert_true(context > trained / 2 && items[TN_STORE_STATES] >= 2 * hybrid.sequences + 4);
    assert_true(caps.items[TN_STORE_STATES] >= 2 * caps.marks);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_plan_is_within_the_room_and_runs_the_whole_context),
        cmocka_unit_test(a_default_context_leaves_room_for_every_sequence_and_some_snapshots),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
