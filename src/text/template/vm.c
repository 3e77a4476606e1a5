/* The bounds, memory, output and failures of a parse or a render. */
#include "text/template/vm.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

struct tn_vm_block {
    struct tn_vm_block *older;
    size_t size;
    char bytes[];
};

static void run_until_failure(tn_vm *vm, tn_vm_job *job, void *argument) {
    if (setjmp(vm->way_out) == 0) {
        job(vm, argument);
    }
}

tine_status tn_vm_run(tn_vm *vm, tn_vm_job *job, void *argument, tine_status fault,
                      tine_error *error) {
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) {
        return TN_FAIL_MEMORY(error);
    }
    const locale_t callers = uselocale(plain);
    vm->error = error;
    vm->fault = fault;
    vm->outcome = TINE_OK;
    vm->stack_top = (uintptr_t)__builtin_frame_address(0);
    run_until_failure(vm, job, argument);
    uselocale(callers);
    freelocale(plain);
    return vm->outcome;
}

static void free_down_to(tn_vm *vm, size_t block_count) {
    for (; vm->block_count > block_count; vm->block_count--) {
        struct tn_vm_block *block = vm->newest;
        vm->newest = block->older;
        vm->bytes -= block->size;
        free(block);
    }
}

void tn_vm_free(tn_vm *vm) {
    free_down_to(vm, 0);
    tn_buffer_free(&vm->text);
    tn_buffer_free(&vm->origins);
}

static _Noreturn void stop(tn_vm *vm, tine_status status, const char *cause, const char *ending) {
    tn_error_set(vm->error, status, "%s%s", cause, ending);
    if (vm->line > 0) {
        tn_error_prefix(vm->error, "line %u", vm->line);
    }
    vm->outcome = status;
    longjmp(vm->way_out, 1);
}

void tn_vm_fail(tn_vm *vm, const char *format, ...) {
    char cause[sizeof vm->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    stop(vm, vm->fault, cause, "");
}

void tn_vm_lack(tn_vm *vm, const char *format, ...) {
    char feature[sizeof vm->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(feature, sizeof feature, format, arguments);
    va_end(arguments);
    stop(vm, TINE_UNSUPPORTED, feature, " is not supported");
}

void tn_vm_fail_memory(tn_vm *vm) {
    stop(vm, TINE_OUT_OF_MEMORY, "out of memory", "");
}

void *tn_vm_alloc(tn_vm *vm, size_t count, size_t item_size) {
    const size_t size = sizeof(struct tn_vm_block) + count * item_size;
    if (count > TN_VM_MAX_MEMORY || size > TN_VM_MAX_MEMORY - vm->bytes) {
        tn_vm_fail(vm, "the limit of %d MB of memory is reached", TN_VM_MAX_MEMORY >> 20);
    }
    tn_vm_scan(vm, size);
    struct tn_vm_block *block = malloc(size);
    if (!block) {
        tn_vm_fail_memory(vm);
    }
    *block = (struct tn_vm_block){.older = vm->newest, .size = size};
    vm->newest = block;
    vm->block_count++;
    vm->bytes += size;
    return block->bytes;
}

tn_vm_mark tn_vm_set_mark(tn_vm *vm) {
    const tn_vm_mark mark = {vm->block_count, vm->oldest_changed};
    vm->oldest_changed = SIZE_MAX;
    return mark;
}

void tn_vm_keep(tn_vm *vm, tn_vm_mark mark) {
    tn_vm_note_change(vm, mark.oldest_changed);
}

void tn_vm_release(tn_vm *vm, tn_vm_mark mark) {
    if (vm->oldest_changed >= mark.block_count) {
        free_down_to(vm, mark.block_count);
    }
    tn_vm_keep(vm, mark);
}

void tn_vm_check_length(tn_vm *vm, size_t length) {
    if (length > TN_VM_MAX_TEXT) {
        tn_vm_fail(vm, "the limit of %d MB of text is reached", TN_VM_MAX_TEXT >> 20);
    }
}

char *tn_vm_write(tn_vm *vm, tn_str text, uint8_t from_request) {
    tn_vm_check_length(vm, vm->text.length + text.length);
    tn_vm_scan(vm, text.length);
    tn_buffer_append(&vm->text, text);
    char *origins = tn_buffer_extend(&vm->origins, text.length);
    if (!origins || vm->text.failed) {
        tn_vm_fail_memory(vm);
    }
    return memset(origins, from_request, text.length);
}

void tn_vm_put(tn_vm *vm, const char *text, bool from_request) {
    tn_vm_write(vm, tn_str_of(text), from_request);
}

void tn_vm_put_code(tn_vm *vm, int32_t code_point, bool from_request) {
    utf8proc_uint8_t bytes[4];
    const size_t length = (size_t)utf8proc_encode_char(code_point, bytes);
    tn_vm_write(vm, (tn_str){(const char *)bytes, length}, from_request);
}

void tn_vm_printf(tn_vm *vm, bool from_request, const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    tn_vm_spend(vm, 16);
    tn_vm_put(vm, text, from_request);
}
