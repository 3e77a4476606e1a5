/* Finds the cache, the endpoint and the token. */
#include "hub/settings.h"

#include <ctype.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/memory.h"

enum {
    DEFAULT_STALL_SECONDS = 30,
    LONGEST_STALL_SECONDS = 3600
};

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either_variable(const char *name, const char *other_name) {
    return variable(name) ? variable(name) : variable(other_name);
}

/* A leading "~/" stands for the home folder even where no shell has expanded it. */
static tine_status expand(tn_path *out, const char *path, tine_error *error) {
    if (strncmp(path, "~/", 2) != 0) {
        if (snprintf(out->text, sizeof out->text, "%s", path) >= (int)sizeof out->text) {
            return TN_FAIL(error, TINE_IO_ERROR, "the path %.200s is too long", path);
        }
        return TINE_OK;
    }
    const char *home = variable("HOME");
    if (!home) {
        const struct passwd *user = getpwuid(getuid());
        if (!user) {
            return TN_FAIL(error, TINE_IO_ERROR, "there is no home folder: set HF_HOME");
        }
        home = user->pw_dir;
    }
    return tn_path_join(out, home, path + 2, error);
}

tine_status tn_user_cache(tn_path *out, const char *name, tine_error *error) {
    const char *chosen = variable("XDG_CACHE_HOME");
    tn_path caches;
    TN_TRY(expand(&caches, chosen ? chosen : "~/.cache", error));
    return tn_path_join(out, caches.text, name, error);
}

/* `chosen` if the user set it, else `name` in the Hugging Face home folder. */
static tine_status locate(tn_path *out, const char *chosen, const char *name, tine_error *error) {
    if (chosen) {
        return expand(out, chosen, error);
    }
    tn_path home;
    if (variable("HF_HOME")) {
        TN_TRY(expand(&home, variable("HF_HOME"), error));
    } else {
        TN_TRY(tn_user_cache(&home, "huggingface", error));
    }
    return tn_path_join(out, home.text, name, error);
}

tine_status tn_hub_cache_root(tn_path *out, tine_error *error) {
    return locate(out, either_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", error);
}

static tine_status keep_token(tn_hub_settings *out, tn_str token, const char *source,
                              tine_error *error) {
    while (token.length > 0 && isspace((unsigned char)token.data[0])) {
        token = tn_str_after(token, 1);
    }
    while (token.length > 0 && isspace((unsigned char)token.data[token.length - 1])) {
        token.length--;
    }
    bool valid = token.length < sizeof out->token;
    for (size_t i = 0; valid && i < token.length; i++) {
        valid = token.data[i] > ' ' && token.data[i] <= '~'; /* it goes into a header */
    }
    if (!valid) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "%s does not hold a token, which is one word in ASCII", source);
    }
    memcpy(out->token, token.data, token.length);
    return TINE_OK;
}

static tine_status read_token(tn_hub_settings *out, tine_error *error) {
    const char *token = either_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (token) {
        return keep_token(out, tn_str_of(token), "HF_TOKEN", error);
    }
    tn_path path;
    TN_TRY(locate(&path, variable("HF_TOKEN_PATH"), "token", error));
    if (!tn_path_exists(path.text)) {
        return TINE_OK;
    }
    tn_str text;
    TN_TRY(tn_file_map(&text, path.text, error));
    const tine_status status = keep_token(out, tn_utf8_skip_mark(text), path.text, error);
    tn_file_unmap(&text);
    return status;
}

static tine_status read_endpoint(tn_path *out, tine_error *error) {
    const char *text = variable("HF_ENDPOINT") ? variable("HF_ENDPOINT") : "https://huggingface.co";
    size_t length = strlen(text);
    if ((strncmp(text, "https://", 8) != 0 && strncmp(text, "http://", 7) != 0) ||
        length >= sizeof out->text) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "HF_ENDPOINT is no https:// or http:// URL");
    }
    while (text[length - 1] == '/') {
        length--;
    }
    snprintf(out->text, sizeof out->text, "%.*s", (int)length, text);
    return TINE_OK;
}

static bool is_true(const char *value) {
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

tine_status tn_hub_settings_read(tn_hub_settings *out, tine_error *error) {
    const char *timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT");
    const long seconds = timeout ? strtol(timeout, NULL, 10) : 0;
    *out = (tn_hub_settings){
        .ca_file = either_variable("CURL_CA_BUNDLE", "SSL_CERT_FILE"),
        .ca_folder = variable("SSL_CERT_DIR"),
        .stall_seconds =
            seconds > 0 ? TN_MIN(seconds, LONGEST_STALL_SECONDS) : DEFAULT_STALL_SECONDS,
        .offline = is_true(either_variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")),
    };
    TN_TRY(read_endpoint(&out->endpoint, error));
    return read_token(out, error);
}
