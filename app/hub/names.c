/* The Hub's rules for names, and the cache's spelling of them. */
#include "hub/names.h"

#include <stdio.h>

#include "hub/hub.h"

#define FOLDER_PREFIX "models--"
#define WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

enum {
    LONGEST_PART = 96
};

/* The length of the organisation or model name that `text` starts with; 0 if it is none. */
static size_t part_length(const char *text) {
    const size_t length = strspn(text, WORD_CHARACTERS "-.");
    const bool valid = length > 0 && length <= LONGEST_PART && strchr(WORD_CHARACTERS, text[0]) &&
                       strchr(WORD_CHARACTERS, text[length - 1]) &&
                       !memmem(text, length, "--", 2) && !memmem(text, length, "..", 2);
    return valid ? length : 0;
}

static bool parse(tn_hub_name *out, const char *text) {
    const int owner_length = (int)part_length(text);
    if (owner_length == 0 || text[owner_length] != '/') {
        return false;
    }
    const char *model = text + owner_length + 1;
    const int model_length = (int)part_length(model);
    const char *rest = model + model_length;
    const char *tag = *rest == ':' ? rest + 1 : rest;
    const size_t tag_length = *rest == ':' ? strcspn(tag, "@") : 0;
    if (model_length == 0 || (*rest == ':' && tag_length == 0) || tag_length >= sizeof out->tag) {
        return false;
    }
    rest = tag + tag_length;
    if (*rest != '\0' && *rest != '@') {
        return false;
    }
    const char *revision = *rest ? rest + 1 : "main";
    if (strlen(revision) >= sizeof out->revision || strchr(revision, ':') ||
        !tn_hub_is_inner_path(revision)) {
        return false;
    }
    snprintf(out->repository, sizeof out->repository, "%.*s", owner_length + 1 + model_length,
             text);
    snprintf(out->tag, sizeof out->tag, "%.*s", (int)tag_length, tag);
    snprintf(out->folder, sizeof out->folder, FOLDER_PREFIX "%.*s--%.*s", owner_length, text,
             model_length, model);
    snprintf(out->revision, sizeof out->revision, "%s", revision);
    return true;
}

bool tn_hub_is_name(const char *text) {
    tn_hub_name name;
    return parse(&name, text);
}

tine_status tn_hub_name_parse(tn_hub_name *out, const char *text, tine_error *error) {
    if (!parse(out, text)) {
        return TN_FAIL(
            error, TINE_INVALID_ARGUMENT,
            "%.300s is not a Hub name, which reads org/name, org/name:TAG or org/name@revision",
            text);
    }
    return TINE_OK;
}

bool tn_hub_name_of_folder(tn_hub_name *out, const char *folder) {
    if (!tn_str_starts_with(tn_str_of(folder), tn_str_of(FOLDER_PREFIX))) {
        return false;
    }
    const char *owner = folder + strlen(FOLDER_PREFIX);
    const char *dashes = strstr(owner, "--");
    if (!dashes) {
        return false;
    }
    char text[sizeof out->repository];
    snprintf(text, sizeof text, "%.*s/%s", (int)(dashes - owner), owner, dashes + 2);
    return parse(out, text) && strcmp(out->folder, folder) == 0;
}

bool tn_hub_is_hash(const char *text, size_t digits) {
    return strspn(text, "0123456789abcdef") == digits && text[digits] == '\0';
}

bool tn_hub_is_inner_path(const char *path) {
    for (const char *at = path; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == '\\') {
            return false;
        }
    }
    for (const char *part = path;; part++) {
        const size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) {
            return false; /* empty, "." or ".." */
        }
        part += length;
        if (*part == '\0') {
            return true;
        }
    }
}
