/* Loads the models of one server. */
#ifndef TN_CLI_SERVE_LOAD_H
#define TN_CLI_SERVE_LOAD_H

#include "server/server.h"

typedef struct tn_serve_load {
    tn_served_model *models;
    const char *const *sources; /* each MODEL as it was typed */
    size_t count;
    tine_load_options options;
} tn_serve_load;

/* `user` is a tn_serve_load. The models that were loaded stay so after a failure. */
tine_status tn_serve_load_models(void *user, tine_error *error);

#endif
