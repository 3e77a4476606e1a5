/* A parsed template: a tree whose names are already resolved to slots of frames. */
#ifndef TN_TEMPLATE_SYNTAX_H
#define TN_TEMPLATE_SYNTAX_H

#include "text/template/value.h"

/* Each comment says what the node's fields hold. "..." is a chain through `next`. */
typedef enum tn_jinja_node_kind {
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* value, at place */
    NODE_LIST,        /* [left...] */
    NODE_TUPLE,       /* (left...) */
    NODE_DICT,        /* {left...}, keys and values in turn */
    NODE_ATTRIBUTE,   /* left.value */
    NODE_ITEM,        /* left[right] */
    NODE_SLICE,       /* left[right...], the three bounds */
    NODE_CALL,        /* left(right...) */
    NODE_FILTER,      /* left | value(right...), which is builtin */
    NODE_TEST,        /* left is value(right...), which is builtin */
    NODE_KEYWORD,     /* the argument value=left; among parameters, `caller` */
    NODE_SPREAD,      /* the arguments *left; among parameters, `varargs` */
    NODE_SPREAD_DICT, /* the arguments **left; among parameters, `kwargs` */
    NODE_NOT,         /* not left */
    NODE_SIGN,        /* left times value, which is 1 or -1 */
    NODE_AND,         /* left and right... */
    NODE_OR,          /* left or right... */
    NODE_ARITHMETIC,  /* left + right..., each operand by its own operation */
    NODE_COMPARISON,  /* left < right..., likewise */
    NODE_CHOICE,      /* left if right else otherwise */
    NODE_CAPTURE,     /* what the statements body... print, in scope */
    NODE_MACRO,       /* value(left...) body..., in scope; a parameter's default is its right */

    NODE_TEXT,  /* value */
    NODE_PRINT, /* {{ left }} */
    NODE_IF,    /* if left: body... else: otherwise... */
    NODE_FOR,   /* for left in right if filter: body... else: otherwise; left->next is `loop` */
    NODE_SET,   /* set left = right */
    NODE_WITH,  /* with left... = right...: body..., in scope */
    NODE_BREAK,
    NODE_CONTINUE,
} tn_jinja_node_kind;

/* A slot of the frame that lies `hops` scopes further out. */
typedef struct tn_jinja_place {
    uint32_t hops;
    uint32_t slot;
} tn_jinja_place;

typedef struct tn_jinja_node {
    tn_jinja_node_kind kind;
    uint32_t line;
    tn_py_operator operation; /* between this operand and the one before it */
    bool is_recursive;        /* of a loop */
    bool may_be_method;       /* of an attribute: a dict has one of this name */
    tn_jinja_place place;
    tn_py value;
    struct tn_jinja_node *left;
    struct tn_jinja_node *right;
    struct tn_jinja_node *next;
    struct tn_jinja_node *body;
    struct tn_jinja_node *otherwise;
    struct tn_jinja_node *filter; /* a loop's condition: its right, in its scope */
    struct tn_jinja_scope *scope;
    const struct tn_jinja_builtin *builtin; /* NULL if there is none of that name */
} tn_jinja_node;

typedef struct tn_jinja_variable {
    tn_str name;
    bool is_inherited; /* starts as the value at `source`, not undefined */
    tn_jinja_place source;
    uint32_t slot;
    struct tn_jinja_variable *next;
} tn_jinja_variable;

/* The variables of the template, of a loop's body, of a macro... The outermost scope holds the
 * names that the template takes from its caller. */
typedef struct tn_jinja_scope {
    struct tn_jinja_scope *outer;
    tn_jinja_variable *variables;
    uint32_t count;
    /* While parsing: */
    struct tn_jinja_scope *next; /* in the order opened */
    struct tn_jinja_mention *mentions;
    struct tn_jinja_mention *last_mention;
} tn_jinja_scope;

/* Returns a NODE_WITH, which lives in the machine's memory. */
const tn_jinja_node *tn_jinja_parse(tn_vm *vm, tn_str source);

/* Writes to the machine's output. */
void tn_jinja_render(tn_vm *vm, const tn_jinja_node *root, const tn_py_dict *variables);

#endif
