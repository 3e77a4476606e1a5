/* How the resident kernel's blocks hand rows to each other. A number and the sign that it has come
 * are one word, so there is no fence and no barrier: a hand-over is one store and one load. */
#ifndef TN_CUDA_MAIL_CUH
#define TN_CUDA_MAIL_CUH

#include "backend/cuda/kernels/launch_resident.h"
#include "backend/cuda/kernels/ptx.cuh"

constexpr uint32_t TAG_BITS = TN_RESIDENT_LAST_TAG;

/* Ends the kernel with an error after some seconds of waiting, rather than hang the card. */
struct Patience {
    int left = 1 << 24;

    __device__ void spend() {
        if (--left == 0) {
            __trap();
        }
    }
};

TN_DEVICE uint32_t tagged(float number, uint32_t tag) {
    return masked_into(__float_as_uint(number), ~TAG_BITS, tag);
}

TN_DEVICE float untagged(uint32_t word) {
    return __uint_as_float(word & ~TAG_BITS);
}

TN_DEVICE float4 untagged(uint4 words) {
    return {untagged(words.x), untagged(words.y), untagged(words.z), untagged(words.w)};
}

TN_DEVICE void post(const tn_cuda_mail &mail, int word, float number) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(mail.words + word),
                 "r"(tagged(number, mail.tag)));
}

TN_DEVICE void post(const tn_cuda_mail &mail, int word, float2 numbers) {
    asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(mail.words + word),
                 "r"(tagged(numbers.x, mail.tag)), "r"(tagged(numbers.y, mail.tag)));
}

TN_DEVICE void post(const tn_cuda_mail &mail, int word, float4 numbers) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(mail.words + word),
                 "r"(tagged(numbers.x, mail.tag)), "r"(tagged(numbers.y, mail.tag)),
                 "r"(tagged(numbers.z, mail.tag)), "r"(tagged(numbers.w, mail.tag)));
}

TN_DEVICE bool is_missing(uint4 words, uint32_t tag) {
    return ((words.x ^ tag) | (words.y ^ tag) | (words.z ^ tag) | (words.w ^ tag)) & TAG_BITS;
}

TN_DEVICE void peek(uint4 &words, const uint32_t *address, bool wanted) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;\n"
                 "@wanted ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
                 : "l"(address), "r"((int)wanted));
}

/* Waits for the four words from each `first(i)` on that is `wanted(i)`. The others are zeros. */
template <int COUNT, typename First, typename Wanted>
TN_DEVICE void receive(float4 (&out)[COUNT], const tn_cuda_mail &mail, First first, Wanted wanted) {
    const uint32_t *start = mail.words;
    const uint32_t tag = mail.tag;
    uint4 words[COUNT];
    bool missing[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        words[i] = {tag, tag, tag, tag};
        missing[i] = wanted(i);
    }
    Patience patience;
    for (bool waiting = true; waiting; patience.spend()) {
        waiting = false;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            peek(words[i], start + first(i), missing[i]);
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            missing[i] = is_missing(words[i], tag);
            waiting |= missing[i];
        }
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        out[i] = untagged(words[i]);
    }
}

TN_DEVICE float4 receive(const tn_cuda_mail &mail, int first, bool wanted) {
    float4 numbers[1];
    receive(
        numbers, mail, [&](int) { return first; }, [&](int) { return wanted; });
    return numbers[0];
}

#endif
