/* Which instruction sets there are routines for, and which of them this processor has. */
#include "backend/cpu/device.h"

typedef struct target {
    const tn_cpu_routines *routines;
    bool usable;
} target;

#ifdef __x86_64__
#include <cpuid.h>

const char *const tn_cpu_targets[] = {"avx512-bf16", "avx512", "avx2", "portable", NULL};

/* Clang before 19 has no name for it in __builtin_cpu_supports. */
static bool has_f16c(void) {
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

/* In the order of their names. The builtin also asks whether the system saves the registers. */
static void list_targets(target *out) {
    __builtin_cpu_init();
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    out[0] = (target){&tn_cpu_avx512_bf16_routines, avx512 && __builtin_cpu_supports("avx512bf16")};
    out[1] = (target){&tn_cpu_avx512_routines, avx512};
    out[2] = (target){&tn_cpu_avx2_routines, avx2};
    out[3] = (target){&tn_cpu_portable_routines, true};
}
#else
const char *const tn_cpu_targets[] = {"portable", NULL};

static void list_targets(target *out) {
    out[0] = (target){&tn_cpu_portable_routines, true};
}
#endif

tine_status tn_cpu_choose_target(tn_cpu_device *device, const char *newest, tine_error *error) {
    target targets[TN_COUNT(tn_cpu_targets) - 1];
    list_targets(targets);
    bool allowed = newest == NULL;
    for (size_t i = 0; i < TN_COUNT(targets); i++) {
        allowed = allowed || strcmp(newest, tn_cpu_targets[i]) == 0;
        if (allowed && targets[i].usable) {
            device->target = tn_cpu_targets[i];
            device->routines = targets[i].routines;
            return TINE_OK;
        }
    }
    return TN_FAIL(error, TINE_UNSUPPORTED, "the cpu back end has no target \"%s\"", newest);
}
