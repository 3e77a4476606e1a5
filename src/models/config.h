/* The config fields that families spell alike. */
#ifndef TN_MODELS_CONFIG_H
#define TN_MODELS_CONFIG_H

#include "models/loader.h"

/* What a family's config means by leaving a field out. Unless it says otherwise, a size that is 0
 * here must be stated. */
typedef struct tn_usual_sizes {
    int32_t vocabulary;
    int32_t layers;
    int32_t hidden_size;
    int32_t inner;
    int32_t heads;
    int32_t kv_heads;  /* 0: as many as there are heads */
    int32_t head_size; /* 0: the hidden size over the heads */
    int32_t window;    /* 0: none */
    int32_t context;
    double epsilon;
} tn_usual_sizes;

/* A number from 1 to `most`, which must be stated if `usual` is 0. */
int32_t tn_read_size(const tn_fields *config, const char *key, int32_t usual, int32_t most);

/* Fills in the loader's sizes, context and epsilon. */
void tn_read_sizes(tn_loader *loader, const tn_usual_sizes *usual);

/* An attention op with the config's heads. */
tn_attention tn_read_heads(const tn_loader *loader, const tn_usual_sizes *usual);

int32_t tn_read_kv_heads(const tn_fields *config, const char *key, int32_t usual, int32_t heads);

/* Refuses a head size that the attention op cannot take, blaming `key`. */
void tn_check_head_size(const tn_fields *config, const char *key, int32_t head_size);

/* 0 if there is none. */
int32_t tn_read_window(const tn_fields *config, const tn_usual_sizes *usual);
float tn_read_soft_cap(const tn_fields *config, const char *key, double usual);

tn_activation tn_read_activation(const tn_fields *config, const char *key, const char *fallback);
float tn_read_epsilon(const tn_fields *config, const char *key, double fallback);

/* Reads the most positions that a model was trained for. */
int32_t tn_read_context(const tn_fields *config, const char *key, int32_t fallback);

/* A family's layers have full attention, or are of one other type. */
typedef enum tn_layer_type {
    TN_LAYER_FULL,
    TN_LAYER_SLIDING,
    TN_LAYER_LINEAR
} tn_layer_type;

typedef struct tn_layer_types {
    tn_layer_type of[TN_MAX_LAYERS];
} tn_layer_types;

const char *tn_layer_type_name(tn_layer_type type);

/* If the config does not list them, the last layer of every `period` has full attention. */
void tn_read_layer_types(tn_layer_types *out, const tn_loader *loader, tn_layer_type other,
                         int32_t period);

/* The first layer of a type, or TN_NONE. */
int32_t tn_first_layer(const tn_loader *loader, const tn_layer_types *types, tn_layer_type type);

#endif
