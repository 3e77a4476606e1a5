/* A back end that computes nothing, whose kernels take the time that a test says, on a clock that
 * only they move. It fails the test if it is used against the rules. */
#ifndef TN_TESTS_FAKE_DEVICE_H
#define TN_TESTS_FAKE_DEVICE_H

#include "backend/engine.h"

enum {
    USUAL, /* the estimates' favourite */
    RIVAL,
    THIRD,
    FAKE_KERNELS,
};

typedef enum fake_fault {
    FAKE_SOUND,
    FAKE_WRONG_ELEMENT,
    FAKE_WRITES_NOTHING,
    FAKE_NOT_A_NUMBER,
    FAKE_FAILS,
    FAKE_ABSENT,
} fake_fault;

typedef struct fake_kernel {
    double seconds;      /* for one op, whatever its size */
    double jitter;       /* its runs are, in turn, longer by 0 to 4 times this */
    double delay;        /* of the op after it, if that poses another problem */
    double burden;       /* added in a real step, which no trial shows */
    double slowness;     /* by its estimate, as a multiple of USUAL's */
    int32_t slow_length; /* it takes twice as long on a sequence of just this many tokens */
    fake_fault fault;
    int trials;
    int launches; /* in real steps */
    bool warmed;
} fake_kernel;

/* The clock has no argument, so the device is global. */
typedef struct fake_world {
    double now;
    char name[32];
    char software[32];
    double estimate; /* of USUAL */
    double attention_slowdown;
    float output_scale;
    fake_kernel kernels[FAKE_KERNELS];
    fake_kernel executor; /* of all ops but the first and the last; the estimates are against it */
    uint64_t weights_met; /* a bit for each, by its index modulo 64 */
    int32_t narrowest_slice;
    int32_t furthest_column;
    int longest_streak; /* of one kernel's trials in a row */
    int layer_trials;
    /* Sees each trial once it has passed the rules, with the scores that were written last. */
    void (*on_trial)(const tn_trial *trial, const float *scores, void *user);
    void *user;
} fake_world;

extern fake_world fake;
extern tn_backend fake_backend;
extern tn_kernel fake_product;

void fake_reset(void);
double fake_clock(void);

#endif
