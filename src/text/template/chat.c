/* Finds a checkpoint's special tokens and templates, by transformers' rules. */
#include "text/template/chat.h"

#include <dirent.h>
#include <stdlib.h>

#include "base/file.h"
#include "text/template/boundaries.h"

#define EXTRA_TEMPLATES "additional_chat_templates"

enum {
    LONGEST_TEMPLATE = 1 << 20,
};

/* A template for requests without tools, or one for requests with them. */
typedef struct variant {
    const char *file;
    tn_vm memory; /* of the parsed template */
    tn_chat_renderer renderer;
    tine_error failure; /* why there is no `renderer.root` */
} variant;

struct tn_chat {
    tn_arena arena;
    tn_chat_token *tokens; /* of two with one name, the later holds */
    size_t token_count;
    size_t token_capacity;
    variant plain;
    variant with_tools;
};

static tn_str copy(tn_chat *chat, tn_str text) {
    return (tn_str){tn_arena_copy(&chat->arena, text.data, text.length), text.length};
}

static tine_status add_tokens(tn_chat *chat, const tn_json *object, tn_str ending,
                              tine_error *error) {
    for (uint32_t i = 0; tn_json_is(object, TN_JSON_OBJECT) && i < object->count; i++) {
        const tn_str name = object->keys[i];
        const tn_json *value = &object->items[i];
        const tn_json *text = value->kind == TN_JSON_OBJECT ? tn_json_get(value, "content") : value;
        const bool unset = value->kind == TN_JSON_NULL;
        if (!tn_str_ends_with(name, ending) || !(unset || tn_json_is(text, TN_JSON_STRING))) {
            continue;
        }
        tn_chat_token token = {.name = copy(chat, name)};
        if (!unset) {
            token.text = copy(chat, text->string);
        }
        if (!token.name.data || !(unset || token.text.data) ||
            !TN_RESERVE(chat->tokens, chat->token_capacity, chat->token_count + 1)) {
            return TN_FAIL_MEMORY(error);
        }
        chat->tokens[chat->token_count++] = token;
    }
    return TINE_OK;
}

static tine_status add_tokens_of_file(tn_chat *chat, const tn_json *file, tine_error *error) {
    TN_TRY(add_tokens(chat, file, tn_str_of("_token"), error));
    TN_TRY(
        add_tokens(chat, tn_json_get(file, "model_specific_special_tokens"), tn_str_of(""), error));
    return add_tokens(chat, tn_json_get(file, "extra_special_tokens"), tn_str_of(""), error);
}

typedef struct parse_job {
    tn_str source;
    const tn_jinja_node *root;
} parse_job;

static void parse(tn_vm *vm, void *argument) {
    parse_job *job = argument;
    job->root = tn_jinja_parse(vm, job->source);
}

static tine_status compile(const tn_chat *chat, variant *chosen, tn_str source) {
    tine_error *error = &chosen->failure;
    if (source.length > LONGEST_TEMPLATE) {
        return TN_FAIL(error, TINE_BAD_FILE, "%s: the template has %zu bytes; the limit is %d",
                       chosen->file, source.length, LONGEST_TEMPLATE);
    }
    if (tn_utf8_check(source, chosen->file, error) != TINE_OK) {
        return error->status = TINE_BAD_FILE;
    }
    parse_job job = {.source = tn_utf8_skip_mark(source)};
    if (tn_vm_run(&chosen->memory, parse, &job, TINE_BAD_FILE, error) != TINE_OK) {
        tn_error_prefix(error, "%s", chosen->file);
        return error->status;
    }
    chosen->renderer = (tn_chat_renderer){
        .root = job.root, .tokens = chat->tokens, .token_count = chat->token_count};
    return tn_chat_learn_habits(&chosen->renderer, source, chosen == &chat->with_tools, error);
}

static bool has_extra_templates(const char *folder) {
    tn_path path;
    DIR *listing =
        tn_path_join(&path, folder, EXTRA_TEMPLATES, NULL) == TINE_OK ? opendir(path.text) : NULL;
    if (!listing) {
        return false;
    }
    const struct dirent *entry = readdir(listing);
    while (entry && !tn_str_ends_with(tn_str_of(entry->d_name), tn_str_of(".jinja"))) {
        entry = readdir(listing);
    }
    const bool found = entry != NULL;
    closedir(listing);
    return found;
}

static tine_status fail_without_default(variant *chosen, const char *place) {
    return TN_FAIL(&chosen->failure, TINE_UNSUPPORTED,
                   "%s: none of the chat templates is named \"default\"", place);
}

/* "chat_template" is a template, a list of {"name", "template"}, or an object of them by name. */
static const tn_json *find_named(const tn_json *templates, const char *name) {
    const tn_json *found = tn_json_get(templates, name);
    for (uint32_t i = 0; templates->kind == TN_JSON_ARRAY && i < templates->count; i++) {
        const tn_json *label = tn_json_get(&templates->items[i], "name");
        if (tn_json_is(label, TN_JSON_STRING) && tn_str_is(label->string, name)) {
            found = tn_json_get(&templates->items[i], "template");
        }
    }
    return found;
}

static tine_status compile_field(const tn_chat *chat, variant *chosen, const tn_json *field) {
    if (!field) {
        chosen->file = NULL;
        return TN_FAIL(&chosen->failure, TINE_UNSUPPORTED,
                       "this model has no chat template, so it takes plain text but not messages");
    }
    const tn_json *source = field;
    if (field->kind == TN_JSON_ARRAY || field->kind == TN_JSON_OBJECT) {
        source = chosen == &chat->with_tools ? find_named(field, "tool_use") : NULL;
        source = source ? source : find_named(field, "default");
    }
    if (!source) {
        return fail_without_default(chosen, chosen->file);
    }
    if (source->kind != TN_JSON_STRING) {
        return TN_FAIL(&chosen->failure, TINE_BAD_FILE,
                       "%s: chat_template: expected a string, found %s", chosen->file,
                       tn_json_kind_name(source->kind));
    }
    return compile(chat, chosen, source->string);
}

/* Any failure is left in `chosen`. */
static tine_status load_variant(tn_chat *chat, variant *chosen, const char *folder,
                                const tn_json *config, tn_arena *scratch) {
    static const char *const files[] = {EXTRA_TEMPLATES "/tool_use.jinja",
                                        EXTRA_TEMPLATES "/default.jinja", "chat_template.jinja"};
    tine_error *error = &chosen->failure;
    for (size_t i = chosen == &chat->with_tools ? 0 : 1; i < TN_COUNT(files); i++) {
        tn_path path;
        TN_TRY(tn_path_join(&path, folder, files[i], error));
        if (tn_path_exists(path.text)) {
            tn_str source;
            chosen->file = files[i];
            TN_TRY(tn_file_map(&source, path.text, error));
            const tine_status status = compile(chat, chosen, source);
            tn_file_unmap(&source);
            return status;
        }
    }
    if (has_extra_templates(folder)) {
        chosen->file = EXTRA_TEMPLATES;
        return fail_without_default(chosen, chosen->file);
    }
    const tn_json *field = tn_json_get(config, "chat_template");
    chosen->file = "tokenizer_config.json";
    if (!field) { /* where processors used to keep theirs */
        const tn_json *legacy = NULL;
        chosen->file = "chat_template.json";
        TN_TRY(tn_json_load_optional(&legacy, scratch, folder, chosen->file, error));
        field = tn_json_get(legacy, "chat_template");
    }
    return compile_field(chat, chosen, field);
}

static tine_status load(tn_chat *chat, const char *folder, tn_arena *scratch, tine_error *error) {
    const tn_json *config = NULL;
    TN_TRY(tn_json_load_optional(&config, scratch, folder, "tokenizer_config.json", error));
    TN_TRY(add_tokens_of_file(chat, config, error));
    if (!tn_json_get(config, "added_tokens_decoder")) { /* the mark of a config that is complete */
        const tn_json *map = NULL;
        TN_TRY(tn_json_load_optional(&map, scratch, folder, "special_tokens_map.json", error));
        TN_TRY(add_tokens_of_file(chat, map, error));
    }
    if (load_variant(chat, &chat->plain, folder, config, scratch) == TINE_OUT_OF_MEMORY ||
        load_variant(chat, &chat->with_tools, folder, config, scratch) == TINE_OUT_OF_MEMORY) {
        return TN_FAIL_MEMORY(error);
    }
    return TINE_OK;
}

tine_status tn_chat_load(tn_chat **out, const char *folder, tine_error *error) {
    *out = calloc(1, sizeof **out);
    if (!*out) {
        return TN_FAIL_MEMORY(error);
    }
    tn_arena scratch = {0};
    const tine_status status = load(*out, folder, &scratch, error);
    tn_arena_free(&scratch);
    if (status != TINE_OK) {
        tn_chat_free(*out);
        *out = NULL;
    }
    return status;
}

tine_status tn_chat_new(tn_chat **out, const tn_json *config, const char *place,
                        tine_error *error) {
    tn_chat *chat = *out = calloc(1, sizeof **out);
    if (!chat) {
        return TN_FAIL_MEMORY(error);
    }
    const tn_json *field = tn_json_get(config, "chat_template");
    chat->plain.file = chat->with_tools.file = place;
    if (add_tokens_of_file(chat, config, error) != TINE_OK ||
        compile_field(chat, &chat->plain, field) == TINE_OUT_OF_MEMORY ||
        compile_field(chat, &chat->with_tools, field) == TINE_OUT_OF_MEMORY) {
        tn_chat_free(chat);
        *out = NULL;
        return TN_FAIL_MEMORY(error);
    }
    return TINE_OK;
}

void tn_chat_free(tn_chat *chat) {
    if (chat) {
        tn_vm_free(&chat->plain.memory);
        tn_vm_free(&chat->with_tools.memory);
        tn_arena_free(&chat->arena);
        free(chat->tokens);
        free(chat);
    }
}

bool tn_chat_has_template(const tn_chat *chat) {
    return chat->plain.file != NULL;
}

tn_str tn_chat_special_token(const tn_chat *chat, const char *name) {
    for (size_t i = chat->token_count; i > 0; i--) {
        if (tn_str_is(chat->tokens[i - 1].name, name)) {
            return chat->tokens[i - 1].text.data ? chat->tokens[i - 1].text : tn_str_of("");
        }
    }
    return tn_str_of("");
}

tine_status tn_chat_render(tn_chat_prompt *out, const tn_chat *chat, const tn_json *request,
                           tine_error *error) {
    const variant *chosen = tn_json_get(request, "tools") ? &chat->with_tools : &chat->plain;
    if (!chosen->renderer.root) {
        tn_error_set(error, chosen->failure.status, "%s", chosen->failure.message);
        return chosen->failure.status;
    }
    tn_vm vm = {0};
    const tine_status status = tn_chat_render_request(&vm, &chosen->renderer, request, error);
    if (status == TINE_OK) {
        *out = (tn_chat_prompt){.text = vm.text, .from_message = vm.origins};
        vm.text = vm.origins = (tn_buffer){0};
        tn_chat_find_boundaries(out);
    } else if (vm.line > 0) {
        tn_error_prefix(error, "the chat template in %s", chosen->file);
    }
    tn_vm_free(&vm);
    return status;
}
