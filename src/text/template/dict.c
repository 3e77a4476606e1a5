/* Dicts that keep their order. Small ones are searched; large ones are hashed. */
#include "text/template/value.h"

enum {
    LARGEST_UNHASHED = 16,
};

static uint64_t hash(tn_vm *vm, tn_py key) {
    const uint64_t multiplier = 0x9e3779b97f4a7c15;
    uint64_t state = 0;
    if (key.kind == PY_STRING) {
        tn_vm_spend(vm, key.length / 4);
        for (uint32_t i = 0; i < key.length; i++) {
            state = (state ^ (unsigned char)key.data[i]) * multiplier;
        }
    } else if (tn_py_is_number(key)) {
        const double real = tn_py_need_real(vm, key) + 0.0; /* 1 is 1.0, and -0.0 is 0 */
        memcpy(&state, &real, sizeof state);
    }
    return (state ^ (state >> 32)) * multiplier >> 32;
}

static bool is_same_key(tn_vm *vm, const tn_py *held, const tn_py *key) {
    return (key->kind != PY_STRING || held->length == key->length) && tn_py_equal(vm, *held, *key);
}

/* The table's entry for `key`, or the empty one where it would go. */
static uint32_t *probe(tn_vm *vm, const tn_py_dict *dict, tn_py key) {
    const size_t size = 2 * (size_t)dict->capacity;
    size_t at = hash(vm, key) % size;
    while (dict->table[at] && !is_same_key(vm, &dict->keys[dict->table[at] - 1], &key)) {
        tn_vm_spend(vm, 1);
        at = (at + 1) % size;
    }
    return &dict->table[at];
}

static void add(tn_vm *vm, tn_py_dict *dict, tn_py key, tn_py value) {
    dict->keys[dict->count] = key;
    dict->values[dict->count++] = value;
    if (dict->table) {
        *probe(vm, dict, key) = dict->count;
    }
}

static void resize(tn_vm *vm, tn_py_dict *dict, size_t capacity) {
    const tn_py_dict old = *dict;
    dict->keys = tn_vm_alloc(vm, 2 * capacity, sizeof(tn_py));
    dict->values = dict->keys + capacity;
    dict->capacity = (uint32_t)capacity;
    dict->count = 0;
    if (capacity > LARGEST_UNHASHED) {
        dict->table = tn_vm_alloc(vm, 2 * capacity, sizeof *dict->table);
        memset(dict->table, 0, 2 * capacity * sizeof *dict->table);
    }
    for (uint32_t i = 0; i < old.count; i++) {
        add(vm, dict, old.keys[i], old.values[i]);
    }
}

tn_py tn_py_new_dict(tn_vm *vm, size_t expected_count) {
    const size_t birth = vm->block_count;
    tn_py_dict *dict = TN_VM_NEW(vm, tn_py_dict, .birth = birth);
    resize(vm, dict, expected_count);
    return (tn_py){.kind = PY_DICT, .dict = dict};
}

bool tn_py_is_hashable(tn_vm *vm, tn_py key) {
    for (uint32_t i = 0; key.kind == PY_TUPLE && i < key.length; i++) {
        tn_vm_descend(vm);
        if (!tn_py_is_hashable(vm, key.items[i])) {
            return false;
        }
    }
    return key.kind != PY_LIST && key.kind != PY_DICT && key.kind != PY_KEYS &&
           key.kind != PY_ITEMS;
}

/* The key's index, or -1. */
static int64_t locate(tn_vm *vm, const tn_py_dict *dict, tn_py key) {
    if (key.kind != PY_STRING && !tn_py_is_hashable(vm, key)) {
        tn_vm_fail(vm, "%s cannot be a key", tn_py_type_name(key));
    }
    if (dict->table) {
        return (int64_t)*probe(vm, dict, key) - 1;
    }
    for (uint32_t i = 0; i < dict->count; i++) {
        if (is_same_key(vm, &dict->keys[i], &key)) {
            return i;
        }
    }
    return -1;
}

const tn_py *tn_py_dict_find(tn_vm *vm, const tn_py_dict *dict, tn_py key) {
    const int64_t index = dict ? locate(vm, dict, key) : -1;
    return index < 0 ? NULL : &dict->values[index];
}

void tn_py_dict_set(tn_vm *vm, tn_py_dict *dict, tn_py key, tn_py value) {
    const int64_t index = locate(vm, dict, key);
    if (index < 0 || !tn_py_outlives_render(value)) {
        tn_vm_note_change(vm, dict->birth);
    }
    if (index >= 0) {
        dict->values[index] = value;
        return;
    }
    if (dict->count == dict->capacity) {
        resize(vm, dict, 2 * (size_t)dict->capacity + 4);
    }
    add(vm, dict, key, value);
}

void tn_py_dict_update(tn_vm *vm, tn_py_dict *dict, const tn_py_dict *source) {
    for (uint32_t i = 0; source && i < source->count; i++) {
        tn_py_dict_set(vm, dict, source->keys[i], source->values[i]);
    }
}

tn_py tn_py_dict_items(tn_vm *vm, tn_py dict) {
    const size_t count = dict.dict->count;
    tn_py *tuples = tn_vm_alloc(vm, 3 * count, sizeof *tuples);
    for (size_t i = 0; i < count; i++) {
        tn_py *pair = tuples + count + 2 * i;
        pair[0] = dict.dict->keys[i];
        pair[1] = dict.dict->values[i];
        tuples[i] = tn_py_array(PY_TUPLE, pair, 2);
    }
    return tn_py_array(PY_LIST, tuples, count);
}
