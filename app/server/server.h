/* The HTTP server, as the command line sees it. */
#ifndef TN_SERVER_SERVER_H
#define TN_SERVER_SERVER_H

#include "base/file.h"

typedef struct tn_words {
    const char **items;
    size_t count;
} tn_words;

typedef struct tn_served_model {
    const char *name;
    tn_path path; /* kept out of everything that a client sees */
    tine_model *model;
} tn_served_model;

typedef struct tn_server_options {
    const char *host;
    int32_t port; /* 0: any that is free */
    tn_words keys;
    tn_words key_files;
    tn_words allowed_hosts;
    tn_words allowed_origins;
    int32_t queue; /* answers that may wait for each model, beyond its batch */
    int32_t max_connections;
    int64_t max_body;
    float client_timeout;
    float drain_timeout;
    float heartbeat;
    bool truncate; /* texts to embed or score, where a request does not say */
} tn_server_options;

tn_server_options tn_server_usual_options(void);

/* What the server needs of the program around it. */
typedef struct tn_server_owner {
    tn_served_model *models; /* the owner frees them, after the server has returned */
    size_t model_count;
    const tine_request *defaults; /* the operator's, for what a request leaves unset */
    /* Fills in `models`, on a thread of its own, while the port already answers. */
    tine_status (*load)(void *user, tine_error *error);
    void (*on_listening)(const char *url);
    TN_PRINTF(1) void (*log)(const char *format, ...);
    void *user;
} tn_server_owner;

/* Serves until SIGTERM or SIGINT. If that comes during the load, it ends the process. */
tine_status tn_server_run(const tn_server_options *options, const tn_server_owner *owner,
                          tine_error *error);

#endif
