/* What strings, lists and ranges share: sums, views, slices, iteration and sorting. */
#include "text/template/string_ops.h"

static size_t unit_of(tn_py run) {
    return run.kind == PY_STRING ? 1 : sizeof(tn_py);
}

static tn_py_store *new_store(tn_vm *vm, tn_py like, size_t count, size_t room) {
    const size_t capacity = count + 2 * room;
    const size_t item_size = like.kind == PY_STRING ? 2 : sizeof(tn_py);
    tn_py_store *store = tn_vm_alloc(vm, sizeof *store + capacity * item_size, 1);
    *store = (tn_py_store){.capacity = capacity, .first = room, .last = room + count};
    return store;
}

static void copy_into(tn_py_store *store, size_t index, tn_py run) {
    char *target = store->bytes + index * unit_of(run);
    memcpy(target, run.data, run.length * unit_of(run));
    if (run.kind == PY_STRING) {
        tn_py_copy_origins(target + store->capacity, run);
    }
}

tn_py tn_py_view(tn_py whole, size_t start, size_t count) {
    if (start > 0) {
        whole.data += start * unit_of(whole);
    }
    whole.length = (uint32_t)count;
    return whole;
}

static size_t index_in_store(tn_py run) {
    return (size_t)(run.data - run.store->bytes) / unit_of(run);
}

tn_py tn_py_concat(tn_vm *vm, tn_py a, tn_py b) {
    if (a.length == 0 || b.length == 0) {
        return a.length == 0 ? b : a;
    }
    const size_t count = (size_t)a.length + b.length;
    tn_vm_check_length(vm, count);
    tn_py sum = {.kind = a.kind, .length = (uint32_t)count};
    size_t start = 0;
    if (a.store && index_in_store(a) + a.length == a.store->last &&
        b.length <= a.store->capacity - a.store->last) {
        sum.store = a.store;
        start = index_in_store(a);
        copy_into(sum.store, sum.store->last, b);
        sum.store->last += b.length;
    } else if (b.store && index_in_store(b) == b.store->first && a.length <= b.store->first) {
        sum.store = b.store;
        start = sum.store->first -= a.length;
        copy_into(sum.store, start, a);
    } else {
        /* Only what has been built before is likely to go on growing. */
        const bool growing = (a.length >= b.length ? a.store : b.store) != NULL;
        sum.store = new_store(vm, a, count, growing ? count / 2 + 2 : 0);
        start = sum.store->first;
        copy_into(sum.store, start, a);
        copy_into(sum.store, start + a.length, b);
    }
    sum.data = sum.store->bytes + start * unit_of(a);
    return sum;
}

void tn_py_append(tn_vm *vm, tn_py *list, tn_py item) {
    if (list->length == 0) {
        list->store = new_store(vm, *list, 1, 3);
        list->data = list->store->bytes + list->store->first * sizeof item;
        list->length = 1;
        copy_into(list->store, list->store->first, tn_py_array(list->kind, &item, 1));
    } else {
        tn_vm_spend(vm, 1);
        *list = tn_py_concat(vm, *list, tn_py_array(list->kind, &item, 1));
    }
}

tn_py tn_py_take(tn_vm *vm, size_t start) {
    tn_py string = tn_py_word("");
    string.length = (uint32_t)(vm->text.length - start);
    if (string.length > 0) {
        string.store = new_store(vm, string, string.length, 0);
        string.data = memcpy(string.store->bytes, vm->text.data + start, string.length);
        memcpy(string.store->bytes + string.length, vm->origins.data + start, string.length);
        tn_buffer_truncate(&vm->text, start);
        tn_buffer_truncate(&vm->origins, start);
    }
    return string;
}

static tn_py characters_of(tn_vm *vm, tn_py string) {
    const size_t count = tn_py_count_characters(vm, string);
    tn_py *characters = tn_vm_alloc(vm, count, sizeof *characters);
    string.markup = false;
    for (size_t i = 0, at = 0; i < count; at += characters[i++].length) {
        characters[i] = tn_py_character(string, at);
    }
    return tn_py_array(PY_LIST, characters, count);
}

/* `count` items of a list or a range, from `start`, `step` apart. */
static tn_py gather(tn_vm *vm, tn_py sequence, int64_t start, int64_t step, size_t count) {
    tn_py *items = tn_vm_alloc(vm, count, sizeof *items);
    for (size_t i = 0; i < count; i++) {
        items[i] = tn_py_at(sequence, (size_t)(start + (int64_t)i * step));
    }
    return tn_py_array(sequence.kind == PY_TUPLE ? PY_TUPLE : PY_LIST, items, count);
}

tn_py tn_py_list(tn_vm *vm, tn_py value) {
    if (!tn_py_is_iterable(value)) {
        tn_py_refuse(vm, value, "something to iterate over");
    }
    switch (value.kind) {
    case PY_UNDEFINED:
        return tn_py_empty_list();
    case PY_STRING:
        return characters_of(vm, value);
    case PY_RANGE:
        return gather(vm, value, 0, 1, value.length);
    case PY_DICT:
        return tn_py_array(PY_LIST, value.dict->keys, value.dict->count);
    case PY_GENERATOR: {
        const tn_py_cursor before = *value.cursor;
        value.cursor->next = before.list.length;
        return tn_py_view(before.list, before.next, before.list.length - before.next);
    }
    case PY_LOOP:
        tn_vm_lack(vm, "iterating over `loop`");
    default:
        value.kind = PY_LIST;
        return value;
    }
}

tn_py tn_py_generator(tn_vm *vm, tn_py list) {
    return (tn_py){.kind = PY_GENERATOR, .cursor = TN_VM_NEW(vm, tn_py_cursor, .list = list)};
}

size_t tn_py_length(tn_vm *vm, tn_py value) {
    if (value.kind == PY_UNDEFINED) {
        return 0;
    }
    if (value.kind < PY_STRING || value.kind > PY_DICT) {
        tn_py_refuse(vm, value, "something with a length");
    }
    if (value.kind == PY_STRING) {
        return tn_py_count_characters(vm, value);
    }
    return value.kind == PY_DICT ? value.dict->count : value.length;
}

tn_py tn_py_reversed(tn_vm *vm, tn_py list) {
    return gather(vm, list, (int64_t)list.length - 1, -1, list.length);
}

/* A merge sort of indices. qsort would not do: a comparison may fail, and jump out. */
static void sort_indices(tn_vm *vm, uint32_t *order, uint32_t *spare, size_t count,
                         const tn_py *keys, bool descending) {
    if (count < 2) {
        return;
    }
    const size_t half = count / 2;
    sort_indices(vm, order, spare, half, keys, descending);
    sort_indices(vm, order + half, spare, count - half, keys, descending);
    memcpy(spare, order, half * sizeof *order);
    for (size_t left = 0, right = half, next = 0; left < half; next++) {
        const bool overtakes =
            right < count && (descending ? tn_py_less(vm, keys[spare[left]], keys[order[right]])
                                         : tn_py_less(vm, keys[order[right]], keys[spare[left]]));
        order[next] = overtakes ? order[right++] : spare[left++];
    }
}

tn_py tn_py_sorted(tn_vm *vm, tn_py list, tn_py keys, bool descending) {
    const size_t count = list.length;
    uint32_t *order = tn_vm_alloc(vm, 2 * count, sizeof *order);
    for (size_t i = 0; i < count; i++) {
        order[i] = (uint32_t)i;
    }
    sort_indices(vm, order, order + count, count, keys.items, descending);
    tn_py *items = tn_vm_alloc(vm, count, sizeof *items);
    for (size_t i = 0; i < count; i++) {
        items[i] = list.items[order[i]];
    }
    return tn_py_array(PY_LIST, items, count);
}

/* A slice's bound, counted from the start and clamped to [lowest, lowest + length]. */
static int64_t place_bound(tn_vm *vm, tn_py bound, int64_t length, int64_t lowest, bool at_end) {
    if (!tn_py_is_given(bound)) {
        return lowest + (at_end ? length : 0);
    }
    const int64_t index = tn_py_need_int(vm, bound);
    return index < 0 ? TN_MAX(index + length, lowest) : TN_MIN(index, lowest + length);
}

static tn_py slice_sequence(tn_vm *vm, tn_py whole, tn_py start, tn_py stop, int64_t step) {
    const bool backward = step < 0;
    const int64_t first = place_bound(vm, start, whole.length, -backward, backward);
    const int64_t end = place_bound(vm, stop, whole.length, -backward, !backward);
    const int64_t span = backward ? first - end : end - first;
    const size_t count = span > 0 ? (size_t)((span - 1) / (backward ? -step : step)) + 1 : 0;
    if (whole.kind == PY_RANGE) {
        whole.integer = count > 0 ? tn_py_at(whole, (size_t)first).integer : 0;
        whole.step *= count > 1 ? step : 1;
        whole.length = (uint32_t)count;
        return whole;
    }
    return step == 1 ? tn_py_view(whole, (size_t)first, count)
                     : gather(vm, whole, first, step, count);
}

tn_py tn_py_slice(tn_vm *vm, tn_py whole, tn_py start, tn_py stop, tn_py step) {
    if (whole.kind < PY_STRING || whole.kind > PY_RANGE) {
        tn_py_refuse(vm, whole, "a string or a list to slice");
    }
    const int64_t stride = TN_MAX(tn_py_int_or(vm, step, 1), -INT64_MAX);
    if (stride == 0) {
        tn_vm_fail(vm, "a slice's step cannot be zero");
    }
    if (whole.kind != PY_STRING) {
        return slice_sequence(vm, whole, start, stop, stride);
    }
    if (stride == 1) {
        const size_t first = tn_py_offset_of(vm, whole, tn_py_int_or(vm, start, 0));
        const size_t end = tn_py_offset_of(vm, whole, tn_py_int_or(vm, stop, INT64_MAX));
        return tn_py_view(whole, first, end > first ? end - first : 0);
    }
    tn_py picked = tn_py_join(vm, tn_py_word(""),
                              slice_sequence(vm, characters_of(vm, whole), start, stop, stride));
    picked.markup = whole.markup;
    return picked;
}
