/* The kernel table: problems, the kernels that solve them, and the choice between those. It feeds
 * dispatch, the kernel tests and the kernel benchmarks, and knows no back end. */
#ifndef TN_BACKEND_KERNEL_H
#define TN_BACKEND_KERNEL_H

#include "base/error.h"
#include "program/program.h"

/* The sizes of a step, each rounded up to a power of two. */
typedef struct tn_shape {
    int32_t tokens;
    int32_t sequences;
    int32_t outputs; /* may be 0 */
    int32_t context; /* the longest sequence's length after the step; at least 256 or the limit */
    int32_t decode;  /* 1 if every sequence has one row, and the step is not fed */
    int32_t fragmented; /* 1 if some sequence's pages are not consecutive; 0 in a lone decode */
    int32_t fed;        /* 1 if the step has `given` rows */
} tn_shape;

/* Stands for an op in the problem of how to run a whole step. Its kernels are executors. */
#define TN_WHOLE_STEP TN_OP_KIND_COUNT

/* All that a choice of kernel may depend on. Fields that do not concern the op are 0. A kernel
 * that is chosen for a problem must be right for any smaller rows, sequences and context. */
typedef struct tn_problem {
    const tn_program *program; /* these two of a whole step, which also has rows and a context */
    int32_t ops;
    int32_t op; /* tn_op_kind */
    int32_t rows;
    int32_t in;  /* the input's width */
    int32_t out; /* the output's width: half the weight's rows if gated */
    /* embed, linear and experts */
    int32_t format;
    /* linear and experts */
    int32_t bias;
    int32_t activation;
    int32_t ordered;
    /* linear */
    int32_t first_column;
    int32_t norm; /* tn_norm_kind */
    int32_t precise_input;
    int32_t gated;
    int32_t residual;
    int32_t gathers;
    int32_t precise; /* the output */
    /* experts */
    int32_t experts; /* the shared one included, as it is in `top_k` */
    int32_t top_k;
    int32_t inner;
    int32_t down_format;
    /* both kinds of attention, and delta, whose heads are its value heads and whose KV heads its
     * key heads */
    int32_t decode;
    int32_t sequences;
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    /* both kinds of attention */
    int32_t context; /* no more than the window's bucket, if there is a window and KV */
    int32_t windowed;
    /* two-way attention */
    int32_t prepares; /* its heads are normed or rotated */
    /* attention with KV */
    int32_t soft_cap;
    int32_t sinks;
    int32_t shares_kv;
    int32_t narrow_kv;
    int32_t causal;     /* 0 if some rows may see ahead */
    int32_t fragmented; /* a hint of speed only: any kernel must be right on any pages */
} tn_problem;

_Static_assert(offsetof(tn_problem, fragmented) + sizeof(int32_t) == sizeof(tn_problem),
               "problems are compared as bytes, so they must have no padding");

/* Of a linear problem: whether it is a head's or a router's. */
static inline bool tn_makes_logits(const tn_problem *problem) {
    return problem->precise && !problem->residual;
}

/* Of an experts problem. Untuned, they are sorted by expert from TN_SORTED_ROUTES up. */
static inline int64_t tn_routes_of(const tn_problem *problem) {
    return (int64_t)problem->rows * problem->top_k;
}

#define TN_SORTED_ROUTES 64

#define TN_KERNEL_PARAMETERS 4
#define TN_MAX_CONFIGS 16
#define TN_MAX_CANDIDATES 64

/* Tile sizes, splits and the like. Each kernel says what its own mean. */
typedef struct tn_config {
    int32_t parameter[TN_KERNEL_PARAMETERS];
} tn_config;

typedef struct tn_choice {
    const struct tn_kernel *kernel; /* NULL for an op that a plan leaves out */
    tn_problem problem;
    tn_config config;
} tn_choice;

/* The parts of an op that a kernel leaves to launches of their own. */
typedef enum tn_kernel_split {
    TN_SPLITS_PROLOGUE = 1, /* norms, rotary and the cache write */
    TN_SPLITS_EPILOGUE = 2, /* bias, activation and gate */
} tn_kernel_split;

typedef struct tn_op_run {
    int32_t first;
    int32_t count;
} tn_op_run;

/* `device` is the back end's own state. All but `launch` are cheap, and work before `prepare`. */
typedef struct tn_kernel {
    const char *name;
    tn_op_kind op;
    const char *parameter_names[TN_KERNEL_PARAMETERS];
    const void *variant; /* for the back end, where several kernels share their functions */
    /* Lists the legal configs, and returns how many: 0 if the kernel cannot solve the problem on
     * this device. NULL: it solves every problem, with no parameters. */
    int (*configs)(tn_config out[TN_MAX_CONFIGS], const void *device,
                   const struct tn_kernel *kernel, const tn_problem *problem);
    /* Expected seconds. The lowest is chosen, and of equals the first. NULL: 0. */
    double (*estimate)(const void *device, const tn_choice *choice);
    /* Bytes of the shared scratch that a launch overwrites. NULL: 0. The scratch is sized for the
     * hungriest legal config, so leave out configs that ask for a great deal. */
    size_t (*scratch)(const void *device, const tn_choice *choice);
    /* Runs or queues the op on the step that is being submitted. */
    tine_status (*launch)(void *device, const tn_op *op, const tn_choice *choice,
                          tine_error *error);
    unsigned splits; /* tn_kernel_split flags */
    /* Roughly what a first launch costs on top, if it loads a library or compiles. */
    double setup_seconds;
    /* Begins that setup in the background, for a choice that a profile holds, so that it passes
     * while the weights load. It is called before `prepare`, maybe many times. May be NULL. */
    void (*warm)(void *device, const tn_choice *choice);
    /* Whether the choice rounds its input to 8 bits: each TN_CODE_BLOCK columns to the nearest
     * multiples of their greatest size over 127. One that makes logits must add a second such term,
     * for what the first left over. NULL: it never does. */
    bool (*quantises_input)(const tn_choice *choice);
    /* Of an executor: the ops that its one launch stands for. NULL: each has its own kernel. */
    tn_op_run (*runs)(const tn_program *program);
} tn_kernel;

static inline bool tn_quantises_input(const tn_choice *choice) {
    return choice->kernel->quantises_input && choice->kernel->quantises_input(choice);
}

/* The choices for every op of a program at one shape, so that a step looks nothing up. */
typedef struct tn_plan {
    tn_shape shape;
    tn_choice *choices; /* by op */
    tn_choice executor; /* may have no kernel */
    /* For a back end that compiles plans: `index` is below TN_MAX_PLANS, and what was compiled for
     * it holds until `serial`, which is never 0, changes. */
    int32_t index;
    uint64_t serial;
    struct tn_engine *engine;
} tn_plan;

#define TN_MAX_PLANS 64

/* Whether the program's steps pose a problem as a whole: it samples, and is no part of another. */
static inline bool tn_has_whole_steps(const tn_program *program) {
    return !program->whole && program->ops[program->op_count - 1].kind == TN_OP_SAMPLE;
}

/* Launches each op that the plan has a kernel for, in order, or the executor for some of them. A
 * tuned choice that fails gives way to the estimate's, and any executor to the ops' kernels. */
tine_status tn_plan_launch(void *device, const tn_program *program, const tn_plan *plan,
                           tine_error *error);

/* The same for the ops of one of the program's segments. */
tine_status tn_plan_launch_segment(void *device, const tn_program *program, const tn_plan *plan,
                                   int32_t segment, tine_error *error);

#endif
