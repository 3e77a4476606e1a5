/* Compares modules' names, however a library or a multimodal wrapper spells them. */
#include "checkpoint/import/modules.h"

#define PCRE2_CODE_UNIT_WIDTH 8

#include <fnmatch.h>
#include <pcre2.h>
#include <stdio.h>

typedef struct spelling {
    char text[320];
} spelling;

static void append(spelling *to, tn_str text) {
    const size_t used = strlen(to->text);
    const size_t length = TN_MIN(text.length, sizeof to->text - 1 - used);
    memcpy(to->text + used, text.data, length);
    to->text[used + length] = '\0';
}

/* As "*.layers.0.mlp.experts.up_proj.*": one spelling of each word, less wrappers and the number of
 * an expert. */
static spelling plain_spelling(const char *name) {
    spelling out = {"*."};
    bool in_experts = false;
    for (const char *at = name; *at; at += *at == '.') {
        tn_str word = {at, strcspn(at, ".")};
        const bool is_expert = in_experts && strspn(at, "0123456789") == word.length;
        at += word.length;
        if (is_expert || tn_str_is(word, "model") || tn_str_is(word, "language_model") ||
            tn_str_is(word, "transformer") || tn_str_is(word, "switch_glu")) {
            continue;
        }
        word = tn_str_is(word, "switch_mlp")                   ? tn_str_of("experts")
               : tn_str_is(word, "block_sparse_moe")           ? tn_str_of("mlp")
               : in_experts && tn_str_is(word, "gate_up_proj") ? tn_str_of("gate_proj")
                                                               : word;
        in_experts = tn_str_is(word, "experts");
        append(&out, word);
        append(&out, tn_str_of("."));
    }
    append(&out, tn_str_of("*"));
    return out;
}

static bool is_named(const spelling *module, const char *pattern) {
    spelling plain = plain_spelling(pattern);
    if (strchr(pattern, '*')) {
        return fnmatch(plain.text, module->text, 0) == 0;
    }
    plain.text[strlen(plain.text) - 1] = '\0';
    return strlen(plain.text) > 2 && strstr(module->text, plain.text + 1);
}

bool tn_module_matches(const tn_module *module, const char *expression, const tn_fields *config,
                       const char *key) {
    if (config->failure->status != TINE_OK) {
        return false;
    }
    int problem = 0;
    PCRE2_SIZE place = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                     &problem, &place, NULL);
    pcre2_match_data *match = code ? pcre2_match_data_create(1, NULL) : NULL;
    if (!match) {
        tn_field_fail(config, TINE_BAD_FILE, key, "has \"%.100s\", which does not compile",
                      expression);
    }
    const char *name = module->name;
    const char *inner = strncmp(name, "model.", 6) == 0 ? name + 6 : name;
    const char *const spellings[][2] = {
        {"", name}, {"language_model.", name}, {"model.language_model.", inner}};
    int result = PCRE2_ERROR_NOMATCH;
    for (size_t i = 0; match && result == PCRE2_ERROR_NOMATCH && i < TN_COUNT(spellings); i++) {
        spelling whole;
        snprintf(whole.text, sizeof whole.text, "%s%s", spellings[i][0], spellings[i][1]);
        result =
            pcre2_match(code, (PCRE2_SPTR)whole.text, PCRE2_ZERO_TERMINATED, 0, 0, match, NULL);
    }
    if (result < PCRE2_ERROR_NOMATCH) {
        tn_field_fail(config, TINE_BAD_FILE, key, "has \"%.100s\", which takes too long to match",
                      expression);
    }
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return result >= 0;
}

bool tn_module_is_listed(const tn_module *module, const tn_fields *config, const char *key) {
    const tn_json *list = tn_field_array(config, key, TN_JSON_STRING);
    const spelling plain = plain_spelling(module->name);
    for (uint32_t i = 0; list && i < list->count; i++) {
        const char *item = list->items[i].string.data;
        if (strncmp(item, "re:", 3) == 0 ? tn_module_matches(module, item + 3, config, key)
                                         : is_named(&plain, item)) {
            return true;
        }
    }
    return false;
}

const char *tn_module_key(const tn_module *module, const tn_fields *object) {
    const spelling plain = plain_spelling(module->name);
    for (uint32_t i = 0; object->object && i < object->object->count; i++) {
        if (is_named(&plain, object->object->keys[i].data)) {
            return object->object->keys[i].data;
        }
    }
    return NULL;
}
