/* Serves, in turn: one sequence of the whole context; a few snapshots; all the sequences at an
 * ordinary length; and then longer sequences, sessions and the cache. */
#include "runtime/store_plan.h"

#include "runtime/page_pool.h"

enum {
    ORDINARY_TOKENS = 4096,
    FEW_SNAPSHOTS = 4,
    FEW_SEQUENCES = 4,
    MOST_ITEMS = 1 << 22,
    MOST_EMPTY_PAGES = 1 << 17, /* those of no bytes still cost the host a node each */
    /* Each of these is one part in so many. */
    CACHE_SHARE = 4,    /* of the room, by default */
    SNAPSHOT_SHARE = 3, /* of what is served last, for windows and states */
    SESSION_SHARE = 8,  /* the same with no cache */
};

typedef struct counts {
    int64_t of[TN_STORE_COUNT];
} counts;

static int64_t bytes_of(const tn_store_needs *needs, counts items) {
    int64_t bytes = 0;
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        bytes += items.of[store] * needs->item_bytes[store];
    }
    return bytes;
}

static int64_t pages_for(const tn_store_needs *needs, int64_t tokens) {
    return TN_DIVIDE_UP(tokens, needs->page_tokens);
}

static bool has_cache(const tn_store_needs *needs) {
    return needs->cache_bytes != 0 && needs->cache_entries > 0;
}

/* A state, and a window with so many pages more. */
static counts fixed_items(const tn_store_needs *needs, int32_t context, int64_t more_pages) {
    const int64_t window = tn_window_reach(needs->window, needs->page_tokens) + more_pages;
    return (counts){{0, TN_MIN(window, pages_for(needs, context)), 1}};
}

/* For the input that is read in chunks, and a step of so many whole ones beside it. */
static counts packed_items(const tn_store_needs *needs, int32_t context, int32_t inputs) {
    const int64_t pages = tn_chunked_pages(context, needs->prefill_chunk, needs->page_tokens) +
                          pages_for(needs, needs->prefill_chunk) + inputs - 1;
    return (counts){{pages, pages, 1 + inputs}};
}

static counts lone_items(const tn_store_needs *needs, int32_t context) {
    if (needs->packed) {
        return packed_items(needs, context, 1);
    }
    counts items = fixed_items(needs, context, 1 + pages_for(needs, needs->prefill_chunk));
    items.of[TN_STORE_PAGES] = pages_for(needs, context);
    return items;
}

static counts resuming_items(const tn_store_needs *needs, int32_t context) {
    const counts snapshot = fixed_items(needs, context, 0);
    counts items = lone_items(needs, context);
    for (tn_store store = 0; store < TN_STORE_COUNT && has_cache(needs); store++) {
        items.of[store] += FEW_SNAPSHOTS * snapshot.of[store];
    }
    return items;
}

static counts busy_items(const tn_store_needs *needs, int32_t context) {
    const counts each = fixed_items(needs, context, TN_OPEN_WINDOW_PAGES);
    const int64_t ordinary = needs->sequences * pages_for(needs, TN_MIN(context, ORDINARY_TOKENS));
    counts items = resuming_items(needs, context);
    items.of[TN_STORE_PAGES] = TN_MAX(items.of[TN_STORE_PAGES], ordinary);
    for (tn_store store = TN_STORE_WINDOW_PAGES; store < TN_STORE_COUNT; store++) {
        items.of[store] += (needs->sequences - 1) * each.of[store];
    }
    items.of[TN_STORE_STATES] += has_cache(needs) ? needs->sequences : 0; /* the rolling ones */
    return items;
}

int64_t tn_context_bytes(const tn_store_needs *needs, int32_t context) {
    return bytes_of(needs, lone_items(needs, context));
}

int64_t tn_comfortable_bytes(const tn_store_needs *needs, int32_t context) {
    if (needs->packed) {
        return bytes_of(needs, packed_items(needs, context, FEW_SEQUENCES));
    }
    counts items = resuming_items(needs, context);
    const int64_t all = needs->sequences * pages_for(needs, context);
    items.of[TN_STORE_PAGES] =
        TN_MAX(items.of[TN_STORE_PAGES], TN_MIN(all, pages_for(needs, TN_AMPLE_CONTEXT)));
    const int32_t others = TN_MIN(needs->sequences, FEW_SEQUENCES) - 1;
    return bytes_of(needs, items) + others * tn_fixed_sequence_bytes(needs, context);
}

int64_t tn_fixed_sequence_bytes(const tn_store_needs *needs, int32_t context) {
    return bytes_of(needs, fixed_items(needs, context, TN_OPEN_WINDOW_PAGES));
}

int32_t tn_longest_context(const tn_store_needs *needs, int64_t room, int32_t most) {
    int32_t fitting = 0;
    most = (int32_t)TN_MIN(most, (int64_t)MOST_ITEMS * needs->page_tokens);
    while (fitting < most) {
        const int32_t middle = most - (most - fitting) / 2;
        if (tn_context_bytes(needs, middle) <= room) {
            fitting = middle;
        } else {
            most = middle - 1;
        }
    }
    return fitting;
}

int32_t tn_usual_context(const tn_store_needs *needs, int64_t room, int32_t most) {
    const int32_t longest = tn_longest_context(needs, room, most);
    if (needs->item_bytes[TN_STORE_PAGES] == 0 || needs->packed) {
        return longest;
    }
    counts busy = busy_items(needs, longest);
    busy.of[TN_STORE_PAGES] = pages_for(needs, longest);
    const int64_t others = bytes_of(needs, busy) - tn_context_bytes(needs, longest);
    const int32_t modest = tn_longest_context(needs, room - TN_MIN(others, room / 2), most);
    return TN_MAX(modest, TN_MIN(longest, TN_AMPLE_CONTEXT));
}

/* Adds as many times `unit`, whole or not, as `bytes` pay for. */
static void add_items(counts *items, const tn_store_needs *needs, counts unit, int64_t bytes) {
    const int64_t unit_bytes = bytes_of(needs, unit);
    for (tn_store store = 0; store < TN_STORE_COUNT && unit_bytes > 0 && bytes > 0; store++) {
        const double more = (double)unit.of[store] * (double)bytes / (double)unit_bytes;
        items->of[store] += (int64_t)TN_MIN(more, MOST_ITEMS);
    }
}

/* Grows `items` towards `wanted`, all stores alike, as far as they then fit in `room`. */
static void grow_towards(counts *items, const tn_store_needs *needs, counts wanted, int64_t room) {
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        wanted.of[store] -= items->of[store];
    }
    add_items(items, needs, wanted,
              TN_MIN(bytes_of(needs, wanted), room - bytes_of(needs, *items)));
}

/* Snapshots get one part in `share` of the bytes, and pages the rest, if the model has both. */
static void add_shares(counts *items, const tn_store_needs *needs, counts snapshot, int64_t bytes,
                       int32_t share) {
    const int64_t before = bytes_of(needs, *items);
    add_items(items, needs, snapshot, needs->item_bytes[TN_STORE_PAGES] ? bytes / share : bytes);
    add_items(items, needs, (counts){{1}}, bytes - (bytes_of(needs, *items) - before));
}

static tn_cache_caps plan_cache(const int32_t items[TN_STORE_COUNT], const tn_store_needs *needs,
                                counts snapshot, int64_t room) {
    const bool given = needs->cache_bytes >= 0;
    tn_cache_caps caps = {given ? needs->cache_bytes : INT64_MAX, needs->cache_entries,
                          .marks = TN_MOST_MARKS};
    counts usual = {{0, FEW_SNAPSHOTS * snapshot.of[TN_STORE_WINDOW_PAGES], FEW_SNAPSHOTS}};
    add_shares(&usual, needs, snapshot, room / CACHE_SHARE, 2);
    int64_t snapshots = caps.bytes / TN_MAX(bytes_of(needs, snapshot), 1);
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        const bool limited = !given && needs->item_bytes[store] > 0;
        caps.items[store] = (int32_t)TN_MIN(limited ? usual.of[store] : MOST_ITEMS, items[store]);
        if (items[store] > 0 && snapshot.of[store] > 0) {
            snapshots = TN_MIN(snapshots, caps.items[store] / snapshot.of[store]);
        }
    }
    caps.marks = (int32_t)TN_MIN(TN_MAX(snapshots / 2, TN_CHIEF_MARKS), TN_MOST_MARKS);
    return caps;
}

void tn_plan_stores(int32_t items[TN_STORE_COUNT], tn_cache_caps *caps, const tn_store_needs *needs,
                    int64_t room, int32_t context) {
    const counts snapshot = fixed_items(needs, context, 0);
    counts planned = lone_items(needs, context);
    if (needs->packed) {
        grow_towards(&planned, needs, packed_items(needs, context, needs->sequences), room);
    } else {
        grow_towards(&planned, needs, resuming_items(needs, context), room);
        grow_towards(&planned, needs, busy_items(needs, context), room);
        add_shares(&planned, needs, snapshot, room - bytes_of(needs, planned),
                   has_cache(needs) ? SNAPSHOT_SHARE : SESSION_SHARE);
    }
    for (tn_store store = 0; store < TN_STORE_COUNT; store++) {
        items[store] =
            needs->item_bytes[store] ? (int32_t)TN_MIN(planned.of[store], MOST_ITEMS) : 0;
    }
    if (needs->item_bytes[TN_STORE_PAGES] == 0 && !needs->packed) {
        const int64_t all = needs->sequences * pages_for(needs, context);
        items[TN_STORE_PAGES] = (int32_t)TN_MIN(TN_MAX(all, MOST_EMPTY_PAGES), MOST_ITEMS);
    }
    *caps = plan_cache(items, needs, snapshot, room);
}
