/* Lists a program's keys, and names them and their candidates. */
#include "tune/keys.h"

#include <stdlib.h>

typedef struct listing {
    tn_keys *keys;
    const tn_engine *engine;
    const tn_kernel_family *family;
    tn_buffer text;
} listing;

/* Moves the text so far into the arena. */
static const char *keep_text(listing *list) {
    const char *kept = list->text.failed
                           ? NULL
                           : tn_arena_copy(&list->keys->arena, list->text.data, list->text.length);
    tn_buffer_truncate(&list->text, 0);
    return kept;
}

static const char *name_choice(listing *list, const tn_choice *choice) {
    const tn_kernel *kernel = choice->kernel;
    tn_buffer_append(&list->text, tn_str_of(kernel->name));
    for (int i = 0; i < TN_KERNEL_PARAMETERS && kernel->parameter_names[i]; i++) {
        tn_buffer_printf(&list->text, " %s=%d", kernel->parameter_names[i],
                         choice->config.parameter[i]);
    }
    return keep_text(list);
}

tn_key *tn_key_for(const tn_keys *keys, const tn_problem *problem) {
    for (size_t i = 0; i < keys->count; i++) {
        tn_key *key = &keys->items[i];
        if (tn_is_same_problem(&key->posing.problem, problem)) {
            return key;
        }
    }
    return NULL;
}

/* The estimates serve what only fed steps pose, which are few, and the decode of a program that
 * never decodes. */
static bool is_worth_a_key(const tn_posing *posing, const tn_program *program) {
    return !posing->shape.fed && (!posing->problem.decode || tn_decodes(program));
}

static tine_status add_key(const tn_posing *posing, void *user, tine_error *error) {
    listing *list = user;
    tn_keys *keys = list->keys;
    const tn_engine *engine = list->engine;
    if (!list->family->includes(&posing->problem) || !is_worth_a_key(posing, engine->program) ||
        tn_key_for(keys, &posing->problem)) {
        return TINE_OK;
    }
    tn_choice choices[TN_MAX_CANDIDATES];
    const int count =
        tn_list_candidates(choices, engine->backend, engine->device, &posing->problem);
    if (count < 2) {
        return TINE_OK;
    }
    tn_key key = {.family = list->family, .posing = *posing, .candidate_count = count};
    key.posing.shape = posing->op ? tn_staged_shape(engine, posing) : posing->shape;
    key.missing = true;
    key.chosen = key.fallback = tn_best_estimated(choices, count, engine->device);
    key.estimate = tn_estimate(&choices[key.fallback], engine->device);
    tn_buffer_append(&list->text, tn_str_of(list->family->name));
    list->family->write_key(&list->text, engine->backend, &posing->problem);
    key.text = keep_text(list);
    key.candidates = tn_arena_alloc(&keys->arena, count, sizeof *key.candidates);
    bool allocated =
        key.text && key.candidates && TN_RESERVE(keys->items, keys->capacity, keys->count + 1);
    for (int i = 0; allocated && i < count; i++) {
        key.candidates[i] = (tine_candidate){name_choice(list, &choices[i]), .seconds = NAN};
        allocated = key.candidates[i].name != NULL;
    }
    if (!allocated) {
        return TN_FAIL_MEMORY(error);
    }
    keys->items[keys->count++] = key;
    return TINE_OK;
}

static int by_text(const void *a, const void *b) {
    return strcmp((*(tn_key *const *)a)->text, (*(tn_key *const *)b)->text);
}

tine_status tn_keys_list(tn_keys *keys, const tn_engine *engine, tine_error *error) {
    listing list = {keys, engine, .family = tn_kernel_families};
    tine_status status = TINE_OK;
    for (; engine->backend->run_trial && list.family->name && status == TINE_OK; list.family++) {
        status = (list.family->stage ? tn_visit_problems : tn_visit_whole_steps)(
            engine->program, &engine->limits, add_key, &list, error);
    }
    tn_buffer_free(&list.text);
    TN_TRY(status);
    keys->by_text = tn_arena_alloc(&keys->arena, keys->count, sizeof(tn_key *));
    if (!keys->by_text) {
        return TN_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < keys->count; i++) {
        keys->by_text[i] = &keys->items[i];
    }
    qsort(keys->by_text, keys->count, sizeof(tn_key *), by_text);
    return TINE_OK;
}

void tn_keys_free(tn_keys *keys) {
    tn_arena_free(&keys->arena);
    free(keys->items);
    *keys = (tn_keys){0};
}

void tn_key_decide(tn_key *key, int32_t winner, const tn_stage *stage) {
    key->chosen = winner;
    key->source = TINE_SOURCE_MEASURED;
    key->stand_in = stage->stand_in;
    key->scale = stage->scale;
    key->unsaved = true;
}

static bool runs_same_race(const tn_key *key, const tn_key *other, tn_cast stand_in) {
    tn_problem problem = other->posing.problem;
    problem.context = key->posing.problem.context;
    bool same = memcmp(&other->stand_in, &stand_in, sizeof stand_in) == 0 &&
                tn_is_same_problem(&problem, &key->posing.problem) &&
                other->candidate_count == key->candidate_count && other->fallback == key->fallback;
    for (int32_t i = 0; same && i < key->candidate_count; i++) {
        same = strcmp(other->candidates[i].name, key->candidates[i].name) == 0;
    }
    return same;
}

bool tn_key_borrow(tn_key *key, const tn_keys *keys, const tn_stage *stage) {
    for (size_t index = 0; stage->stand_in.length > 0 && index < keys->count; index++) {
        const tn_key *other = &keys->items[index];
        if (runs_same_race(key, other, stage->stand_in)) {
            for (int32_t i = 0; i < key->candidate_count; i++) {
                key->candidates[i] = other->candidates[i];
                key->candidates[i].seconds *= stage->scale / other->scale;
            }
            tn_key_decide(key, other->chosen, stage);
            return true;
        }
    }
    return false;
}

tn_key *tn_key_named(const tn_keys *keys, const char *text) {
    const tn_key *wanted = &(tn_key){.text = text};
    tn_key **found = bsearch(&wanted, keys->by_text, keys->count, sizeof(tn_key *), by_text);
    return found ? *found : NULL;
}
