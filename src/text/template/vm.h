/* What a parse or a render runs inside: its bounds, its memory, its output and its way out.
 *
 * A failure jumps straight back to tn_vm_run. That is safe because the machine owns all that a
 * job allocates, and it means that the interpreter's functions never return errors.
 */
#ifndef TN_TEMPLATE_VM_H
#define TN_TEMPLATE_VM_H

#include <setjmp.h>

#include "base/memory.h"
#include "base/text.h"

enum {
    TN_VM_BASIC_STEPS = 20 * 1000 * 1000,
    TN_VM_MAX_STEPS = 200 * 1000 * 1000,
    TN_VM_BYTES_PER_STEP = 32, /* of text copied, compared or searched */
    TN_VM_MAX_STACK = 160 << 10,
    TN_VM_MAX_MEMORY = 512 << 20,
    TN_VM_MAX_TEXT = 64 << 20,
};

/* Start from {0}, and end with tn_vm_free. */
typedef struct tn_vm {
    jmp_buf way_out;
    tine_error *error;
    tine_status fault;   /* the status that tn_vm_fail gives */
    tine_status outcome; /* of the job */
    uint32_t line;       /* of the template, for messages; 0 outside it */
    uint64_t steps;
    uint32_t extra_steps; /* allowed beyond the basic ones */
    uintptr_t stack_top;

    struct tn_vm_block *newest;
    size_t block_count;
    size_t bytes;
    size_t oldest_changed; /* see tn_vm_note_change */

    /* The output so far. A string under construction is written after it, then taken off. */
    tn_buffer text;
    tn_buffer origins;
} tn_vm;

typedef void tn_vm_job(tn_vm *vm, void *argument);

/* Runs `job` in the C locale. */
tine_status tn_vm_run(tn_vm *vm, tn_vm_job *job, void *argument, tine_status fault,
                      tine_error *error);
void tn_vm_free(tn_vm *vm);

/* For what Jinja refuses too, and for a bound that is reached. */
_Noreturn TN_PRINTF(2) void tn_vm_fail(tn_vm *vm, const char *format, ...);

/* For what Jinja may accept: fails with TINE_UNSUPPORTED and "... is not supported". */
_Noreturn TN_PRINTF(2) void tn_vm_lack(tn_vm *vm, const char *format, ...);

_Noreturn void tn_vm_fail_memory(tn_vm *vm);

static inline void tn_vm_spend(tn_vm *vm, size_t steps) {
    vm->steps += steps;
    if (vm->steps > TN_VM_BASIC_STEPS + vm->extra_steps) {
        tn_vm_fail(vm, "the limit of %u steps is reached", TN_VM_BASIC_STEPS + vm->extra_steps);
    }
}

/* Raises the bound on steps, for a large input. */
static inline void tn_vm_allow(tn_vm *vm, uint64_t steps) {
    vm->extra_steps =
        (uint32_t)TN_MIN(vm->extra_steps + steps, TN_VM_MAX_STEPS - TN_VM_BASIC_STEPS);
}

static inline void tn_vm_scan(tn_vm *vm, size_t bytes) {
    tn_vm_spend(vm, 1 + bytes / TN_VM_BYTES_PER_STEP);
}

/* Every recursive function calls this. It measures the stack, so the bound holds in any build. */
static inline void tn_vm_descend(tn_vm *vm) {
    if (vm->stack_top > (uintptr_t)__builtin_frame_address(0) + TN_VM_MAX_STACK) {
        tn_vm_fail(vm, "the limit on nesting and recursion is reached");
    }
    tn_vm_spend(vm, 1);
}

/* Not zeroed. */
__attribute__((returns_nonnull)) void *tn_vm_alloc(tn_vm *vm, size_t count, size_t item_size);

#define TN_VM_NEW(vm, type, ...)                                                                   \
    ((type *)memcpy(tn_vm_alloc((vm), 1, sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

/* Brackets work that yields only output, such as one turn of a loop. tn_vm_release frees what it
 * allocated, unless something older was changed meanwhile, and so may point into it. */
typedef struct tn_vm_mark {
    size_t block_count;
    size_t oldest_changed;
} tn_vm_mark;

tn_vm_mark tn_vm_set_mark(tn_vm *vm);
void tn_vm_release(tn_vm *vm, tn_vm_mark mark);

/* Ends the bracket and frees nothing. */
void tn_vm_keep(tn_vm *vm, tn_vm_mark mark);

/* An object made when `block_count` was `birth` now points at memory that may be newer. */
static inline void tn_vm_note_change(tn_vm *vm, size_t birth) {
    vm->oldest_changed = TN_MIN(vm->oldest_changed, birth);
}

/* Fails if a string of `length` bytes would be past the bound. */
void tn_vm_check_length(tn_vm *vm, size_t length);

/* Appends to the output, and returns the origins of the new bytes. */
char *tn_vm_write(tn_vm *vm, tn_str text, uint8_t from_request);
void tn_vm_put(tn_vm *vm, const char *text, bool from_request);
void tn_vm_put_code(tn_vm *vm, int32_t code_point, bool from_request);

/* Of at most 511 bytes: any double in full, with up to 100 decimals. */
TN_PRINTF(3) void tn_vm_printf(tn_vm *vm, bool from_request, const char *format, ...);

#endif
