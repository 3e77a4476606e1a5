/* What a family works with: the config, the builder, and weights bound by name and shape. */
#ifndef TN_MODELS_LOADER_H
#define TN_MODELS_LOADER_H

#include "checkpoint/checkpoint.h"
#include "program/builder.h"

#define TN_MAX_WEIGHT_PARTS 3

/* These keep every product of sizes within its type. */
enum {
    TN_MAX_LAYERS = 1024,
    TN_MAX_HEADS = 1024,
    TN_MAX_WIDTH = 1 << 19,
    TN_MAX_VOCABULARY = 1 << 22,
    TN_MAX_CONTEXT = 1 << 24, /* float32 counts positions exactly up to here */
};

/* The config's failures go to the builder's, so the first of either kind is the one kept. */
typedef struct tn_loader {
    tn_builder builder;
    tn_checkpoint *checkpoint;
    tn_fields config;
    bool seeded;      /* make weights up rather than bind them */
    tn_format format; /* of seeded weights */
    const char *root; /* "model.", or whatever this checkpoint's names start with */
    char scope[96];   /* the root, and perhaps a layer: names are looked up under it */
    int32_t layers;   /* the family fills in these three */
    int32_t hidden_size;
    int32_t context;
} tn_loader;

/* Takes the first of `roots`, which end with NULL, that has tensors under `root + probe`. */
void tn_loader_find_root(tn_loader *loader, const char *const *roots, const char *probe);

/* Looks names up under the root from now on, or under "<root><list>.<layer>.". */
void tn_loader_enter_root(tn_loader *loader);
void tn_loader_enter_layer(tn_loader *loader, const char *list, int32_t layer);

/* Passes over a tensor of the current scope, if it is there, that does not affect the result. */
void tn_loader_skip(tn_loader *loader, const char *name);

/* Modules, such as "self_attn.q_proj", whose outputs are laid side by side as one product. */
typedef struct tn_projection {
    int32_t in;
    struct {
        const char *module;
        int32_t out;
    } parts[TN_MAX_WEIGHT_PARTS];
    bool bias;
    bool transposed; /* stored as [in, out] */
} tn_projection;

tn_linear tn_bind_linear(tn_loader *loader, tn_projection projection);
tn_norm tn_bind_norm(tn_loader *loader, const char *module, tn_norm_kind kind, int32_t width,
                     float epsilon);
int32_t tn_bind_table(tn_loader *loader, const char *module, int32_t rows, int32_t width);

typedef struct tn_vocabulary {
    int32_t table;
    int32_t head; /* the same weight if they are tied */
} tn_vocabulary;

/* Binds the token embedding, which is `module` under the root, and lm_head. */
tn_vocabulary tn_bind_vocabulary(tn_loader *loader, const char *module, bool tied_by_default);

#endif
