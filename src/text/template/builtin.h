/* Filters, tests, methods and global functions: tables of C functions with named parameters. */
#ifndef TN_TEMPLATE_BUILTIN_H
#define TN_TEMPLATE_BUILTIN_H

#include "text/template/string_ops.h"

enum {
    TN_JINJA_MAX_PARAMETERS = 4,
    TN_JINJA_VARIADIC = -1,
};

typedef struct tn_jinja_arguments {
    tn_py positional;     /* a list */
    tn_py_dict *keywords; /* NULL if there are none */
} tn_jinja_arguments;

typedef struct tn_jinja_call {
    int variant;
    tn_py self;                              /* what is filtered or tested, or owns the method */
    tn_py argument[TN_JINJA_MAX_PARAMETERS]; /* by parameter; PY_ABSENT if not given */
    tn_jinja_arguments given;                /* for a variadic function */
} tn_jinja_call;

/* A table of these ends with a row that has no name. */
typedef struct tn_jinja_builtin {
    const char *name;
    tn_py (*run)(tn_vm *vm, const tn_jinja_call *call);
    int variant;  /* tells apart the rows that share a function */
    int required; /* how many of the parameters, or TN_JINJA_VARIADIC */
    const char *parameters[TN_JINJA_MAX_PARAMETERS];
    bool refuses_keywords;
} tn_jinja_builtin;

/* A row's leading fields; the rest may be left out. */
#define TN_BUILTIN(...)                                                                            \
    { .name = __VA_ARGS__ }

/* The same for one of Python's own functions, most of which take no keyword arguments. */
#define TN_POSITIONAL(...) TN_BUILTIN(__VA_ARGS__, .refuses_keywords = true)

extern const tn_jinja_builtin tn_jinja_text_filters[];
extern const tn_jinja_builtin tn_jinja_list_filters[];
extern const tn_jinja_builtin tn_jinja_number_filters[];
extern const tn_jinja_builtin tn_jinja_tests[];
extern const tn_jinja_builtin tn_jinja_globals[];
extern const tn_jinja_builtin tn_jinja_string_methods[];
extern const tn_jinja_builtin tn_jinja_array_methods[];
extern const tn_jinja_builtin tn_jinja_dict_methods[];
extern const tn_jinja_builtin tn_jinja_loop_methods[];
extern const tn_jinja_builtin tn_jinja_cycler_methods[];

/* ---- builtin.c ---- */

/* Each gives NULL if there is none of that name. */
const tn_jinja_builtin *tn_jinja_find(const tn_jinja_builtin *table, tn_str name);
const tn_jinja_builtin *tn_jinja_find_filter(tn_str name);
const tn_jinja_builtin *tn_jinja_find_test(tn_str name);
const tn_jinja_builtin *tn_jinja_find_method(tn_py_kind owner, tn_str name);

_Noreturn void tn_jinja_lack_builtin(tn_vm *vm, bool is_filter, tn_py name);

tn_py tn_jinja_run(tn_vm *vm, const tn_jinja_builtin *builtin, tn_py self,
                   const tn_jinja_arguments *given);

tn_py tn_jinja_bind(tn_vm *vm, const tn_jinja_builtin *method, tn_py self);

/* ---- access.c ---- */

/* whole.name prefers a method to an item; whole[key] prefers the item. */
tn_py tn_jinja_attribute(tn_vm *vm, tn_py whole, tn_py name);
tn_py tn_jinja_item(tn_vm *vm, tn_py whole, tn_py key);

/* ---- tojson.c ---- */

/* Its arguments are ensure_ascii, indent, separators and sort_keys. */
tn_py tn_jinja_tojson(tn_vm *vm, const tn_jinja_call *call);

#endif
