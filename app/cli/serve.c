/* tine serve: names the models, has them loaded, and runs the server. */
#include <float.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/gguf_name.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model.h"
#include "cli/serve_load.h"
#include "hub/names.h"

enum {
    MOST_SEQUENCES = 1024,
    LARGEST_BODY = 256 << 20,
    LONGEST_WAIT = 86400
};

/* Takes the last part off `path`, and returns it. */
static char *cut_last_part(char *path) {
    char *slash = strrchr(path, '/');
    if (slash) {
        *slash = '\0';
    }
    return slash ? slash + 1 : path;
}

/* Clients see the name, so it is never more of a path than its last part. It may change `path`. */
static const char *name_of_path(char *path, tn_hub_name *hub) {
    char *name = cut_last_part(path);
    if (strcmp(name, "config.json") == 0) {
        name = cut_last_part(path);
    } else if (tn_str_ends_with(tn_str_of(name), tn_str_of(".json"))) {
        name[strlen(name) - strlen(".json")] = '\0';
    } else if (tn_is_gguf_name(name)) {
        name[tn_gguf_name_of(name).stem.length] = '\0';
    }
    if (tn_hub_is_hash(name, TN_SHA1_DIGITS) && strcmp(cut_last_part(path), "snapshots") == 0 &&
        tn_hub_name_of_folder(hub, cut_last_part(path))) {
        return hub->repository;
    }
    return name[0] ? name : "model";
}

static const char *default_name(tn_arena *arena, const char *model) {
    if (tn_model_is_on_hub(model)) {
        return model;
    }
    tn_path path;
    snprintf(path.text, sizeof path.text, "%s", model);
    for (size_t end = strlen(path.text); end > 0 && path.text[end - 1] == '/'; end--) {
        path.text[end - 1] = '\0';
    }
    /* A link keeps its own name, so only "." and ".." and a lone config.json are looked up. */
    const bool is_nameless = tn_str_ends_with(tn_str_of(path.text), tn_str_of(".")) ||
                             strcmp(path.text, "config.json") == 0 ||
                             strcmp(path.text, "./config.json") == 0;
    char *whole = is_nameless ? realpath(model, NULL) : NULL;
    tn_hub_name hub;
    const char *name = name_of_path(whole ? whole : path.text, &hub);
    const char *kept = tn_arena_copy(arena, name, strlen(name));
    free(whole);
    return kept;
}

static bool is_printable(const char *name) {
    const tn_str text = tn_str_of(name);
    bool printable = text.length > 0 && tn_utf8_valid_length(text) == text.length;
    for (size_t i = 0; i < text.length; i++) {
        printable = printable && (unsigned char)name[i] >= ' ';
    }
    return printable;
}

static tine_status name_models(tn_served_model *models, tn_arena *arena,
                               const tn_arguments *arguments, tine_error *error) {
    for (size_t i = 0; i < arguments->operand_count; i++) {
        const char *name = i < arguments->names.count ? arguments->names.items[i]
                                                      : default_name(arena, arguments->operands[i]);
        if (!name) {
            return TN_FAIL_MEMORY(error);
        }
        if (!is_printable(name)) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "\"%.200s\" cannot be a model's name; give another with --name", name);
        }
        for (size_t earlier = 0; earlier < i; earlier++) {
            if (strcmp(name, models[earlier].name) == 0) {
                return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                               "two models are named \"%.200s\"; tell them apart with --name",
                               name);
            }
        }
        models[i].name = name;
    }
    return TINE_OK;
}

static void print_address(const char *url) {
    puts(url);
    fflush(stdout);
}

static tine_status run_server(tn_served_model *models, const tn_arguments *arguments,
                              tine_error *error) {
    tn_serve_load load = {models, arguments->operands, arguments->operand_count, arguments->load};
    load.options.max_sequences = TN_MAX(arguments->batch, 0);
    const tn_server_owner owner = {
        .models = models,
        .model_count = load.count,
        .defaults = &arguments->request,
        .load = tn_serve_load_models,
        .on_listening = print_address,
        .log = tn_console_note,
        .user = &load,
    };
    const tine_status status = tn_server_run(&arguments->server, &owner, error);
    for (size_t i = 0; i < load.count; i++) {
        tine_model_free(models[i].model);
    }
    return status;
}

static tine_status serve(const tn_arguments *arguments, tine_error *error) {
    tn_arena arena = {0};
    tn_served_model *models = tn_arena_alloc(&arena, arguments->operand_count, sizeof *models);
    tine_status status =
        models ? name_models(models, &arena, arguments, error) : TN_FAIL_MEMORY(error);
    if (status == TINE_OK) {
        status = run_server(models, arguments, error);
    }
    tn_arena_free(&arena);
    return status;
}

static tine_status check_options(const tn_arguments *arguments, tine_error *error) {
    if (arguments->names.count > arguments->operand_count) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "there are more of --name than of MODEL");
    }
    for (size_t i = 0; i < arguments->server.allowed_origins.count; i++) {
        const char *origin = arguments->server.allowed_origins.items[i];
        if (!strstr(origin, "://") && strcmp(origin, "*") != 0 && strcmp(origin, "null") != 0) {
            return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                           "--allow-origin takes a scheme too, as in https://%.200s", origin);
        }
    }
    return TINE_OK;
}

static const tn_option option_table[] = {
    {"host", "ADDRESS", "where to listen (default: 127.0.0.1); beyond loopback needs a key",
     TN_OPTION_TEXT, TN_FIELD(server.host), 0, 0},
    {"port", "N", "0 picks a free one (default: 8000)", TN_OPTION_INT32, TN_FIELD(server.port), 0,
     UINT16_MAX},
    {"name", "NAME", "what clients call a model; one for each MODEL, in order", TN_OPTION_WORDS,
     TN_FIELD(names), 0, 0},
    {"api-key", "KEY", "may be repeated; TINE_API_KEY is read too", TN_OPTION_WORDS,
     TN_FIELD(server.keys), 0, 0},
    {"api-key-file", "FILE", "a key on each line", TN_OPTION_WORDS, TN_FIELD(server.key_files), 0,
     0},
    {"allow-host", "NAME", "accept this Host header, or any for *; may be repeated",
     TN_OPTION_WORDS, TN_FIELD(server.allowed_hosts), 0, 0},
    {"allow-origin", "URL", "let this site's pages call, or any for *; may be repeated",
     TN_OPTION_WORDS, TN_FIELD(server.allowed_origins), 0, 0},
    {"batch", "N", "answers that a model computes together (default: 64)", TN_OPTION_INT32,
     TN_FIELD(batch), 1, MOST_SEQUENCES},
    {"queue", "N", "more answers that may wait for it (default: 256)", TN_OPTION_INT32,
     TN_FIELD(server.queue), 0, 1 << 20},
    {"cache-size", "SIZE", "of each prefix cache; 0 turns it off (default: a quarter of the KV)",
     TN_OPTION_SIZE, TN_FIELD(load.cache_bytes), 0, DBL_MAX},
    {"cache-entries", "N", "most prefixes in each cache (default: 4096)", TN_OPTION_INT32,
     TN_FIELD(load.cache_entries), 0, INT32_MAX},
    {"max-body", "SIZE", "of a request (default: 32MiB)", TN_OPTION_SIZE, TN_FIELD(server.max_body),
     1, LARGEST_BODY},
    {"max-connections", "N", "open at once (default: 1024)", TN_OPTION_INT32,
     TN_FIELD(server.max_connections), 1, 1 << 20},
    {"client-timeout", "SECONDS", "to wait for a client to send or to read (default: 60)",
     TN_OPTION_POSITIVE, TN_FIELD(server.client_timeout), 0, LONGEST_WAIT},
    {"heartbeat", "SECONDS", "of silence before a stream gets a comment (default: 10)",
     TN_OPTION_POSITIVE, TN_FIELD(server.heartbeat), 0, LONGEST_WAIT},
    {"drain-timeout", "SECONDS", "for answers to end after SIGTERM (default: 25)", TN_OPTION_FLOAT,
     TN_FIELD(server.drain_timeout), 0, LONGEST_WAIT},
    {"truncate", NULL, "cut overlong texts to embed or score, unless the request says",
     TN_OPTION_FLAG, TN_FIELD(server.truncate), 0, 0},
    {"random-weights", NULL, "serve seeded random weights, for benchmarks", TN_OPTION_FLAG,
     TN_FIELD(load.random_weights), 0, 0},
    {"max-tokens", "N", "most tokens in an answer, unless the request says", TN_OPTION_INT32,
     TN_FIELD(request.max_tokens), 1, INT32_MAX},
    {0},
};

const tn_command tn_command_serve = {
    .name = "serve",
    .operands = "MODEL...",
    .fewest_operands = 1,
    .most_operands = SIZE_MAX,
    .summary = "Serve models over an OpenAI-compatible HTTP API",
    .details = TN_MODEL_HELP "\nThe address goes to standard output, and the log to standard error."
                             "\nSampling options apply where a request does not say.",
    .options = {option_table, tn_sampling_option_table, tn_load_option_table},
    .check = check_options,
    .run = serve,
};
