/* The Python values that a template works on. Each knows whether it came from the request, and a
 * string knows it of each byte. */
#ifndef TN_TEMPLATE_VALUE_H
#define TN_TEMPLATE_VALUE_H

#include "text/template/vm.h"

/* The order matters: numbers, things with a length and things to iterate over are ranges of it. */
typedef enum tn_py_kind {
    PY_ABSENT,    /* an optional argument that was not given; templates never see it */
    PY_UNDEFINED, /* `data` and `length` name what was sought; `why` says what went wrong */
    PY_NONE,
    PY_BOOL, /* in `integer` */
    PY_INT,
    PY_BIG_INT, /* beyond 64 bits: `data` and `length` are its digits */
    PY_FLOAT,
    PY_STRING,
    PY_LIST,
    PY_TUPLE,
    PY_RANGE, /* `length` numbers from `integer`, `step` apart */
    PY_KEYS,  /* the three views of a dict, held like lists */
    PY_VALUES,
    PY_ITEMS,
    PY_DICT,
    PY_GENERATOR, /* always true, of no length, and used up as it is read */
    PY_LOOP,
    PY_NAMESPACE,
    PY_CYCLER,
    PY_MACRO,
    PY_FUNCTION, /* a method if it has a `self` */
} tn_py_kind;

/* Room for a string or a list, of which [first, last) is in use. A sum grows into the room on
 * either side, so that adding to a value over and over takes linear time. A string's `capacity`
 * bytes are followed by as many origins. */
typedef struct tn_py_store {
    size_t capacity;
    size_t first;
    size_t last;
    char bytes[];
} tn_py_store;

typedef struct tn_py {
    uint8_t kind;
    uint8_t from_request; /* its origin, or 0; of a string, only if it has no store */
    bool markup;          /* a string marked `safe`, which escapes what is added to it */
    uint32_t length;      /* in bytes or items */
    union {
        int64_t integer;
        double real;
        const char *data;
        const struct tn_py *items;
        struct tn_py_dict *dict;
        struct tn_py_cursor *cursor;
        struct tn_jinja_loop *loop;
        const struct tn_jinja_node *macro;
        const struct tn_jinja_builtin *builtin;
    };
    union {
        tn_py_store *store; /* a string without one outlives the render */
        int64_t step;
        const char *why;
        struct tn_jinja_frame *frame;
        const struct tn_py *self;
    };
} tn_py;

typedef struct tn_py_dict {
    tn_py *keys; /* in the order set */
    tn_py *values;
    uint32_t *table; /* of a large dict: twice `capacity` entries, each 0 or an index plus 1 */
    uint32_t count;
    uint32_t capacity;
    size_t birth;
} tn_py_dict;

typedef struct tn_py_cursor {
    tn_py list;
    uint32_t next;
} tn_py_cursor;

/* ---- value.c ---- */

static inline tn_py tn_py_none(void) {
    return (tn_py){.kind = PY_NONE};
}

static inline tn_py tn_py_bool(bool truth) {
    return (tn_py){.kind = PY_BOOL, .integer = truth};
}

static inline tn_py tn_py_int(int64_t integer) {
    return (tn_py){.kind = PY_INT, .integer = integer};
}

static inline tn_py tn_py_float(double real) {
    return (tn_py){.kind = PY_FLOAT, .real = real};
}

/* Borrows `text`, which must outlive the render. */
static inline tn_py tn_py_string(tn_str text) {
    return (tn_py){.kind = PY_STRING, .length = (uint32_t)text.length, .data = text.data};
}

static inline tn_py tn_py_word(const char *text) {
    return tn_py_string(tn_str_of(text));
}

static inline tn_py tn_py_undefined(tn_str name, const char *why) {
    return (tn_py){
        .kind = PY_UNDEFINED, .length = (uint32_t)name.length, .data = name.data, .why = why};
}

static inline tn_py tn_py_array(tn_py_kind kind, const tn_py *items, size_t count) {
    return (tn_py){.kind = kind, .length = (uint32_t)count, .items = items};
}

static inline tn_str tn_py_text(tn_py string) {
    return (tn_str){string.data, string.length};
}

static inline bool tn_py_is_integer(tn_py value) {
    return value.kind == PY_INT || value.kind == PY_BOOL;
}

static inline bool tn_py_is_number(tn_py value) {
    return value.kind >= PY_BOOL && value.kind <= PY_FLOAT;
}

static inline bool tn_py_is_array(tn_py value) {
    return value.kind == PY_LIST || value.kind == PY_TUPLE;
}

static inline bool tn_py_is_iterable(tn_py value) {
    return value.kind == PY_UNDEFINED || (value.kind >= PY_STRING && value.kind <= PY_LOOP);
}

/* Whether a value certainly points at nothing that the render allocated. */
static inline bool tn_py_outlives_render(tn_py value) {
    return value.kind == PY_NONE || tn_py_is_number(value) ||
           (value.kind == PY_STRING && !value.store);
}

/* Whether an optional argument was given, as anything but None. */
static inline bool tn_py_is_given(tn_py value) {
    return value.kind != PY_ABSENT && value.kind != PY_NONE;
}

static inline tn_py tn_py_or(tn_py argument, tn_py if_absent) {
    return argument.kind == PY_ABSENT ? if_absent : argument;
}

const char *tn_py_type_name(tn_py value);

/* Fails with "expected `wanted`, found ...", or with why the value is undefined. */
_Noreturn void tn_py_refuse(tn_vm *vm, tn_py value, const char *wanted);

int64_t tn_py_need_int(tn_vm *vm, tn_py value);
int64_t tn_py_int_or(tn_vm *vm, tn_py value, int64_t if_not_given);
double tn_py_need_real(tn_vm *vm, tn_py value);
tn_py tn_py_need_string(tn_vm *vm, tn_py value);

/* Python's int() of a number. */
tn_py tn_py_truncate(tn_vm *vm, tn_py number);

bool tn_py_truth(tn_py value);
bool tn_py_equal(tn_vm *vm, tn_py a, tn_py b);
bool tn_py_less(tn_vm *vm, tn_py a, tn_py b);

/* ---- dict.c ---- */

tn_py tn_py_new_dict(tn_vm *vm, size_t expected_count);
bool tn_py_is_hashable(tn_vm *vm, tn_py key);

/* NULL if the key is not there, or `dict` is NULL. */
const tn_py *tn_py_dict_find(tn_vm *vm, const tn_py_dict *dict, tn_py key);
void tn_py_dict_set(tn_vm *vm, tn_py_dict *dict, tn_py key, tn_py value);

/* Sets all that `source`, which may be NULL, holds. */
void tn_py_dict_update(tn_vm *vm, tn_py_dict *dict, const tn_py_dict *source);

/* A list of (key, value) tuples. */
tn_py tn_py_dict_items(tn_vm *vm, tn_py dict);

/* ---- sequence.c ---- */

static inline tn_py tn_py_empty_list(void) {
    return (tn_py){.kind = PY_LIST};
}

/* Of a list, a tuple or a range. */
static inline tn_py tn_py_at(tn_py sequence, size_t index) {
    if (sequence.kind != PY_RANGE) {
        return sequence.items[index];
    }
    tn_py number = tn_py_int(sequence.integer + (int64_t)index * sequence.step);
    number.from_request = sequence.from_request;
    return number;
}

/* `count` bytes of a string or items of an array, with nothing copied. */
tn_py tn_py_view(tn_py whole, size_t start, size_t count);

/* Two strings, two lists or two tuples. */
tn_py tn_py_concat(tn_vm *vm, tn_py a, tn_py b);
void tn_py_append(tn_vm *vm, tn_py *list, tn_py item);

/* A new string of the output after its first `start` bytes, which is taken off the output. */
tn_py tn_py_take(tn_vm *vm, size_t start);

/* What iterating over `value` gives. */
tn_py tn_py_list(tn_vm *vm, tn_py value);
tn_py tn_py_generator(tn_vm *vm, tn_py list);
size_t tn_py_length(tn_vm *vm, tn_py value);
tn_py tn_py_reversed(tn_vm *vm, tn_py list);

/* A stable sort of `list` by the matching items of `keys`. */
tn_py tn_py_sorted(tn_vm *vm, tn_py list, tn_py keys, bool descending);

/* whole[start:stop:step]; each bound may be absent or None. */
tn_py tn_py_slice(tn_vm *vm, tn_py whole, tn_py start, tn_py stop, tn_py step);

/* ---- operators.c ---- */

typedef enum tn_py_operator {
    PY_ADD,
    PY_SUBTRACT,
    PY_MULTIPLY,
    PY_DIVIDE,
    PY_FLOOR_DIVIDE,
    PY_MODULO,
    PY_POWER,
    PY_JOIN, /* Jinja's ~ */
    PY_EQUAL,
    PY_NOT_EQUAL,
    PY_LESS,
    PY_LESS_EQUAL,
    PY_GREATER,
    PY_GREATER_EQUAL,
    PY_IN,
    PY_NOT_IN,
} tn_py_operator;

tn_py tn_py_operate(tn_vm *vm, tn_py_operator operation, tn_py a, tn_py b);

#endif
