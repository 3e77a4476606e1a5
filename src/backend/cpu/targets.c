/* Which instruction sets there are routines for, and which of them this processor has. */
#include "backend/cpu/device.h"

typedef struct target {
    const tn_cpu_routines *routines;
    const tn_cpu_coded_routines *coded;
    bool usable;
} target;

#ifdef __x86_64__
#include <cpuid.h>

const char *const tn_cpu_targets[] = {"avx512-bf16", "avx512-vnni", "avx512", "avx2-vnni",
                                      "avx2",        "portable",    NULL};

typedef struct leaf {
    unsigned eax, ebx, ecx, edx;
} leaf;

/* For the features that Clang before 19 has no name for in __builtin_cpu_supports. */
static leaf read_leaf(unsigned number, unsigned part) {
    leaf out = {0};
    __get_cpuid_count(number, part, &out.eax, &out.ebx, &out.ecx, &out.edx);
    return out;
}

/* In the order of their names. The builtin also asks whether the system saves the registers. */
static void list_targets(target *out) {
    __builtin_cpu_init();
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                      (read_leaf(1, 0).ecx & bit_F16C);
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    out[0] = (target){&tn_cpu_avx512_bf16_routines, &tn_cpu_avx512_vnni_coded_routines,
                      vnni && __builtin_cpu_supports("avx512bf16")};
    out[1] = (target){&tn_cpu_avx512_routines, &tn_cpu_avx512_vnni_coded_routines, vnni};
    out[2] = (target){&tn_cpu_avx512_routines, &tn_cpu_avx512_coded_routines, avx512};
    out[3] = (target){&tn_cpu_avx2_routines, &tn_cpu_avx2_vnni_coded_routines,
                      avx2 && (read_leaf(7, 1).eax & bit_AVXVNNI)};
    out[4] = (target){&tn_cpu_avx2_routines, &tn_cpu_avx2_coded_routines, avx2};
    out[5] = (target){&tn_cpu_portable_routines, &tn_cpu_portable_coded_routines, true};
}
#else
const char *const tn_cpu_targets[] = {"portable", NULL};

static void list_targets(target *out) {
    out[0] = (target){&tn_cpu_portable_routines, &tn_cpu_portable_coded_routines, true};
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
            device->coded = targets[i].coded;
            return TINE_OK;
        }
    }
    return TN_FAIL(error, TINE_UNSUPPORTED, "the cpu back end has no target \"%s\"", newest);
}
