/* Reads, merges and writes profiles:
 *
 *     {"identity": {"backend": ..., "build": ..., "device": ..., "schema": 1, ...},
 *      "keys": {KEY: {"choice": CANDIDATE, "nanoseconds": {CANDIDATE: 1200, OTHER: "wrong"}},
 *               OTHER_KEY: "estimated"}}
 */
#include "tune/profile.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/json.h"
#include "base/store.h"

enum {
    SCHEMA = 1,
};

static const char *const verdict_names[] = {
    [TINE_VERDICT_UNTIMED] = "untimed",
    [TINE_VERDICT_WRONG] = "wrong",
    [TINE_VERDICT_FAILED] = "failed",
};

/* Models and devices each get a file, which keeps it short. Builds share one, so that an upgrade
 * leaves no litter. */
tine_status tn_profile_locate(tn_profile *out, const char *folder, const tn_engine *engine,
                              int32_t threads, tine_error *error) {
    *out = (tn_profile){.backend = engine->backend->name, .threads = threads};
    engine->backend->describe(&out->device, engine->device);
    /* However a model is split, a device has one profile for it. */
    const tn_program *program = engine->program->whole ? engine->program->whole : engine->program;
    uint64_t hash = XXH3_64bits_withSeed(out->device.name, strlen(out->device.name), threads);
    for (const tn_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const tn_problem problem = tn_problem_of(program, op, &(tn_shape){1, 1, 1, .context = 1});
        hash = XXH3_64bits_withSeed(&problem, sizeof problem, hash);
    }
    char name[64];
    snprintf(name, sizeof name, "%s-%016llx.json", out->backend, (unsigned long long)hash);
    return tn_path_join(&out->path, folder, name, error);
}

/* A member of an object that is being written. Its value is JSON text. */
typedef struct member {
    const char *name;
    const char *value;
} member;

static int by_name(const void *a, const void *b) {
    return strcmp(((const member *)a)->name, ((const member *)b)->name);
}

static void write_object(tn_buffer *out, member *members, size_t count, int depth) {
    qsort(members, count, sizeof *members, by_name);
    tn_buffer_printf(out, "{");
    for (size_t i = 0; i < count; i++) {
        tn_buffer_printf(out, "%s\n%*s", i ? "," : "", 2 * depth + 2, "");
        tn_json_quote(out, tn_str_of(members[i].name));
        tn_buffer_printf(out, ": %s", members[i].value);
    }
    tn_buffer_printf(out, "\n%*s}", 2 * depth, "");
}

/* The pieces of a file that is being put together. Once memory runs out, all are "". */
typedef struct draft {
    tn_arena arena;
    tn_buffer piece;
} draft;

static const char *keep_piece(draft *text) {
    const char *kept = tn_arena_copy(&text->arena, text->piece.data, text->piece.length);
    text->piece.failed = text->piece.failed || !kept;
    tn_buffer_truncate(&text->piece, 0);
    return kept ? kept : "";
}

static const char *quoted(draft *text, const char *string) {
    tn_json_quote(&text->piece, tn_str_of(string));
    return keep_piece(text);
}

static const char *number(draft *text, long long value) {
    tn_buffer_printf(&text->piece, "%lld", value);
    return keep_piece(text);
}

static const char *object(draft *text, member *members, size_t count, int depth) {
    write_object(&text->piece, members, count, depth);
    return keep_piece(text);
}

/* Profiles hold nothing but objects, strings and integers. */
static const char *rewritten(draft *text, const tn_json *value, int depth) {
    if (value->kind != TN_JSON_OBJECT) {
        return value->kind == TN_JSON_INTEGER
                   ? number(text, value->integer)
                   : quoted(text, value->kind == TN_JSON_STRING ? value->string.data : "");
    }
    member *members = tn_arena_alloc(&text->arena, value->count, sizeof *members);
    if (!members) {
        text->piece.failed = true;
        return "";
    }
    for (uint32_t i = 0; i < value->count; i++) {
        members[i] = (member){value->keys[i].data, rewritten(text, &value->items[i], depth + 1)};
    }
    return object(text, members, value->count, depth);
}

static const char *identity_of(draft *text, const tn_profile *profile) {
    member members[] = {
        {"backend", quoted(text, profile->backend)},
        {"build", quoted(text, tn_kernel_build)},
        {"device", quoted(text, profile->device.name)},
        {"schema", number(text, SCHEMA)},
        {"software", quoted(text, profile->device.software)},
        {"threads", number(text, profile->threads)},
    };
    return object(text, members, TN_COUNT(members), 1);
}

/* The file's keys, or NULL if it has none that hold here. */
static const tn_json *read_keys(draft *text, const tn_profile *profile) {
    const tn_json *root = NULL;
    if (tn_json_load(&root, &text->arena, profile->path.text, NULL) != TINE_OK) {
        return NULL;
    }
    const tn_json *identity = tn_json_get(root, "identity");
    const tn_json *stored = tn_json_get(root, "keys");
    const bool matches = identity && tn_json_is(stored, TN_JSON_OBJECT) &&
                         strcmp(rewritten(text, identity, 1), identity_of(text, profile)) == 0;
    return matches && !text->piece.failed ? stored : NULL;
}

static void free_draft(draft *text) {
    tn_arena_free(&text->arena);
    tn_buffer_free(&text->piece);
}

static void read_timing(tine_candidate *candidate, const tn_json *timing) {
    if (tn_json_is(timing, TN_JSON_INTEGER)) {
        candidate->verdict = TINE_VERDICT_TIMED;
        candidate->seconds = (double)timing->integer * 1e-9;
    }
    for (size_t verdict = 0; verdict < TN_COUNT(verdict_names); verdict++) {
        if (tn_json_is(timing, TN_JSON_STRING) && verdict_names[verdict] &&
            tn_str_is(timing->string, verdict_names[verdict])) {
            candidate->verdict = (tine_verdict)verdict;
        }
    }
}

/* The candidate that a record of the file chose, or -1 if it chose none that the key has. */
static int32_t chosen_in(const tn_json *record, const tn_key *key) {
    const tn_json *choice = tn_json_get(record, "choice");
    int32_t index = tn_json_is(choice, TN_JSON_STRING) ? key->candidate_count - 1 : -1;
    while (index >= 0 && !tn_str_is(choice->string, key->candidates[index].name)) {
        index--;
    }
    return index;
}

static void read_key(tn_key *key, const tn_json *record, const tn_listener *listener) {
    const tn_json *choice = tn_json_get(record, "choice");
    const int32_t chosen = chosen_in(record, key);
    key->missing = chosen < 0 && record->kind != TN_JSON_STRING;
    if (chosen >= 0) {
        key->chosen = chosen;
        key->source = TINE_SOURCE_PROFILE;
        for (tine_candidate *candidate = key->candidates;
             candidate < key->candidates + key->candidate_count; candidate++) {
            read_timing(candidate,
                        tn_json_get(tn_json_get(record, "nanoseconds"), candidate->name));
        }
    } else if (tn_json_is(choice, TN_JSON_STRING)) {
        tn_warn(listener, "tuning %s: the profile's choice, %.200s, is not available; using %s",
                key->text, choice->string.data, key->candidates[key->fallback].name);
    }
}

void tn_profile_load(tn_keys *keys, const tn_profile *profile, const tn_listener *listener) {
    draft text = {0};
    const tn_json *stored = read_keys(&text, profile);
    for (uint32_t i = 0; stored && i < stored->count; i++) {
        tn_key *key = tn_key_named(keys, stored->keys[i].data);
        if (key) {
            read_key(key, &stored->items[i], listener);
        }
    }
    free_draft(&text);
}

static const char *record_of(draft *text, const tn_key *key) {
    if (key->source == TINE_SOURCE_ESTIMATE) {
        return "\"estimated\"";
    }
    member timings[TN_MAX_CANDIDATES];
    for (int32_t i = 0; i < key->candidate_count; i++) {
        const tine_candidate *candidate = &key->candidates[i];
        timings[i].name = candidate->name;
        timings[i].value = candidate->verdict == TINE_VERDICT_TIMED
                               ? number(text, llround(candidate->seconds * 1e9))
                               : quoted(text, verdict_names[candidate->verdict]);
    }
    member members[] = {
        {"choice", quoted(text, key->candidates[key->chosen].name)},
        {"nanoseconds", object(text, timings, key->candidate_count, 3)},
    };
    return object(text, members, TN_COUNT(members), 2);
}

static tine_status merge(draft *text, tn_keys *keys, const tn_profile *profile, tine_error *error) {
    const tn_json *stored = read_keys(text, profile);
    const uint32_t stored_count = stored ? stored->count : 0;
    member *records = tn_arena_alloc(&text->arena, stored_count + keys->count, sizeof *records);
    if (!records) {
        return TN_FAIL_MEMORY(error);
    }
    size_t count = 0;
    for (uint32_t i = 0; i < stored_count; i++) {
        tn_key *key = tn_key_named(keys, stored->keys[i].data);
        if (key && key->source == TINE_SOURCE_ESTIMATE && chosen_in(&stored->items[i], key) >= 0) {
            key->unsaved = false;
        }
        if (!key || !key->unsaved) {
            records[count++] =
                (member){stored->keys[i].data, rewritten(text, &stored->items[i], 2)};
        }
    }
    for (tn_key *key = keys->items; key < keys->items + keys->count; key++) {
        if (key->unsaved) {
            records[count++] = (member){key->text, record_of(text, key)};
        }
        key->unsaved = false;
    }
    member root[] = {
        {"identity", identity_of(text, profile)},
        {"keys", object(text, records, count, 1)},
    };
    write_object(&text->piece, root, TN_COUNT(root), 0);
    tn_buffer_printf(&text->piece, "\n");
    return text->piece.failed
               ? TN_FAIL_MEMORY(error)
               : tn_file_replace(profile->path.text, tn_buffer_str(&text->piece), error);
}

tine_status tn_profile_save(tn_keys *keys, const tn_profile *profile, double patience_seconds,
                            tine_error *error) {
    int lock = -1;
    TN_TRY(tn_folder_lock(&lock, profile->path.text, patience_seconds, error));
    draft text = {0};
    const tine_status status = merge(&text, keys, profile, error);
    free_draft(&text);
    tn_folder_unlock(lock);
    return status;
}
