/* What a family works with: the config, the builder, and weights bound by name and shape. */
#ifndef TN_MODELS_LOADER_H
#define TN_MODELS_LOADER_H

#include "checkpoint/scheme.h"
#include "models/task.h"
#include "program/builder.h"

#define TN_MAX_SLICES 6

/* These keep every product of sizes within its type. */
enum {
    TN_MAX_LAYERS = 1024,
    TN_MAX_HEADS = 1024,
    TN_MAX_WIDTH = 1 << 19,
    TN_MAX_VOCABULARY = 1 << 22,
    TN_MAX_CONTEXT = 1 << 24, /* float32 counts positions exactly up to here */
};

/* What a family puts after its last layer. */
typedef enum tn_ending {
    TN_ENDING_LOGITS,
    TN_ENDING_POOLED,
    TN_ENDING_CLASSIFIER, /* of sequences, with one label */
    TN_ENDING_ANSWERS     /* the logits of a token for "yes", and perhaps of one for "no" */
} tn_ending;

/* The config's failures go to the builder's, so the first of either kind is the one kept. */
typedef struct tn_loader {
    tn_builder builder;
    tn_checkpoint *checkpoint;
    tn_fields config;
    tn_scheme scheme;
    bool wrapped;     /* inside a multimodal model */
    bool seeded;      /* make weights up rather than bind them */
    tn_format format; /* of seeded weights */
    tine_quantize quantize;
    tn_task task;
    tn_ending ending;
    int32_t answers[2]; /* those tokens; the second may be TN_NONE */
    const char *root;   /* "model.", or whatever this checkpoint's names start with */
    char scope[96];     /* the root, and perhaps a layer: names are looked up under it */
    int32_t layer;      /* the one entered last */
    int32_t layers;     /* the family fills in the rest */
    int32_t hidden_size;
    int32_t vocabulary;
    int32_t context;
    float epsilon;          /* of its norms */
    float norm_offset;      /* what tn_bind_rms_norm adds to a stored weight */
    bool routed;            /* it has experts */
    struct tn_tower *tower; /* to build beside a text model, or NULL */
} tn_loader;

/* Seeds the weights, or refuses a tensor that is left unused; then as tn_build_finish. */
tine_status tn_loader_finish(tn_program *out, tn_loader *loader, tine_error *error);

/* Takes the first of `roots`, which end with NULL, that has tensors under `root + probe`. */
void tn_loader_find_root(tn_loader *loader, const char *const *roots, const char *probe);

/* Looks names up under `scope` from now on, or the root, or "<root><list>.<layer>.". */
void tn_loader_enter(tn_loader *loader, const char *scope);
void tn_loader_enter_root(tn_loader *loader);
void tn_loader_enter_layer(tn_loader *loader, const char *list, int32_t layer);

typedef struct tn_name {
    char text[256];
} tn_name;

TN_PRINTF(1) tn_name tn_name_of(const char *format, ...);

/* A tensor of the current scope. NULL if it is not there, as with seeded weights none is. */
const tn_tensor *tn_loader_find(const tn_loader *loader, const char *name);

/* These pass over tensors, if they are there, that do not affect the result: one of the current
 * scope, or all whose whole names start with `prefix`. */
void tn_loader_skip(tn_loader *loader, const char *name);
void tn_loader_skip_all(tn_loader *loader, const char *prefix);

/* A tensor's sizes, up to the first 0. */
typedef struct tn_sizes {
    int64_t of[5];
} tn_sizes;

/* All the rows of a tensor of the current scope that must be there with these sizes. With seeded
 * weights it has a format and nothing to read. After any failure it has no rows. */
tn_weight_part tn_claim(tn_loader *loader, const char *name, tn_sizes sizes, tn_role role);

/* The same for [out, in] matrices that the family stores as [in, out] when they are floats. */
tn_weight_part tn_claim_transposed(tn_loader *loader, const char *name, tn_sizes sizes,
                                   tn_role role);

/* Gives a weight its parts' format, and adds it. */
int32_t tn_add_weight(tn_loader *loader, tn_weight weight);

/* The spread of a seeded stand-in for a bias, a norm, and a matrix with `columns` inputs. */
#define TN_SEEDED_BIAS ((tn_seeded){.reach = 0.125f})
#define TN_SEEDED_NORM ((tn_seeded){.center = 1, .reach = 0.125f})
tn_seeded tn_seeded_matrix(int32_t columns);

/* `out` outputs of a module such as "self_attn.q_proj": all that it has, or, if there is a `run`,
 * that many from `first` on in every `stride`. */
typedef struct tn_slice {
    const char *module;
    int32_t out;
    int32_t first;
    int32_t run;
    int32_t stride;
    tn_role role;
} tn_slice;

/* Slices that are laid side by side as one product. */
typedef struct tn_projection {
    int32_t in;
    tn_slice parts[TN_MAX_SLICES];
    bool bias;
    bool transposed; /* stored as [in, out] */
} tn_projection;

tn_linear tn_bind_linear(tn_loader *loader, tn_projection projection);
int32_t tn_bind_table(tn_loader *loader, const char *module, int32_t rows, int32_t width,
                      tn_role role);

/* A whole tensor, as one vector. */
int32_t tn_bind_vector(tn_loader *loader, const char *name, tn_sizes sizes, tn_seeded stand_in);

/* The value of a tensor that holds one number; 1 with seeded weights. */
float tn_read_factor(tn_loader *loader, const char *name);

/* With its weight as it is stored, and with the loader's `norm_offset` added. */
tn_norm tn_bind_norm(tn_loader *loader, const char *module, tn_norm_kind kind, int32_t width);
tn_norm tn_bind_rms_norm(tn_loader *loader, const char *module, int32_t width);

/* An RMS norm whose weight is the tensor `name` times `factor`, and one with no weight. */
tn_norm tn_bind_scaled_norm(tn_loader *loader, const char *name, int32_t width, float factor);
tn_norm tn_bare_norm(tn_loader *loader, int32_t width);

typedef struct tn_vocabulary {
    int32_t table;
    int32_t head; /* the same weight if they are tied; TN_NONE if the ending needs none */
} tn_vocabulary;

/* Binds the token embedding, which is `module` under the root, and the rows of lm_head that the
 * ending needs. */
tn_vocabulary tn_bind_vocabulary(tn_loader *loader, const char *module, bool tied_by_default);

#endif
