/* Makes a tokenizer.json and a tokenizer_config.json of a GGUF file's vocabulary. */
#include <stdio.h>

#include "base/gguf_name.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/gguf/header.h"

enum {
    NORMAL = 1,
    UNKNOWN = 2,
    CONTROL = 3,
    USER_DEFINED = 4,
    MOST_ADDED = 1 << 16,
};

/* A file only names its pre-tokenizer. These are the patterns of the published tokenizers. */
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define GPT4(number)                                                                               \
    CONTRACTION "|" LEAD "\\p{L}+|" number "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" SPACES
#define QWEN35                                                                                     \
    CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES
#define BY_CASE(tail, number)                                                                      \
    LEAD UPPER "*" LOWER "+" tail "|" LEAD UPPER "+" LOWER "*" tail "|" number                     \
               "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES

typedef struct pre_tokenizer {
    const char *names; /* each with a space on both sides */
    const char *patterns[5];
    bool ignores_merges; /* for a word that is a token; these also add BOS unless told not to */
} pre_tokenizer;

static const pre_tokenizer pre_tokenizers[] = {
    {" gpt-2 phi-2 mpt olmo exaone4 ", {GPT2}, false},
    {" smollm starcoder refact command-r exaone minerva-7b ", {"\\p{N}", GPT2}, false},
    {" llama-bpe llama3 llama-v3 falcon3 ", {GPT4("\\p{N}{1,3}")}, true},
    {" dbrx smaug-bpe ", {GPT4("\\p{N}{1,3}")}, false},
    {" qwen2 deepseek-r1-qwen stablelm2 megrez ", {GPT4("\\p{N}")}, false},
    {" qwen35 ", {QWEN35}, false},
    {" tekken pixtral ", {BY_CASE("", "\\p{N}")}, true},
    {" gpt-4o ", {BY_CASE(CONTRACTION "?", "\\p{N}{1,3}")}, false},
    {" deepseek-coder ",
     {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
      "\\p{N}"},
     false},
};

/* A file names one end token, or three at most, where the checkpoint may have listed more. */
static const char *const turn_endings[] = {
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>",  "<|end|>",
    "<|return|>", "<|call|>",   "<eos>",      "<end_of_turn>", "<|tool_response>", "<turn|>",
};

typedef struct job {
    tn_gguf_tokenizer *out;
    tn_arena *arena;
    tn_fields keys; /* under "tokenizer." */
    const tn_json *tokens;
    const tn_json *types;
    const pre_tokenizer *pre; /* NULL unless the tokens spell bytes */
    bool has_scores;          /* in place of merges, as in SentencePiece */
    bool is_phi3;
    tn_buffer text;
} job;

static const pre_tokenizer *find_pre_tokenizer(const tn_fields *keys) {
    const char *name = tn_field_string(keys, "ggml.pre", NULL);
    char word[64];
    snprintf(word, sizeof word, " %s ", name);
    for (size_t i = 0; i < TN_COUNT(pre_tokenizers); i++) {
        if (strstr(pre_tokenizers[i].names, word)) {
            return &pre_tokenizers[i];
        }
    }
    tn_field_fail(keys, TINE_UNSUPPORTED, "ggml.pre", "\"%.100s\" is not a supported pre-tokenizer",
                  name);
    return pre_tokenizers;
}

/* An array that must be there, with an item for each token if `like` is those. */
static const tn_json *read_array(const job *self, const char *key, tn_json_kind kind,
                                 const tn_json *like) {
    const tn_json *array = tn_field_array(&self->keys, key, kind);
    if (!array) {
        tn_field_fail(&self->keys, TINE_BAD_FILE, key, "is missing");
    } else if (like && array->count != like->count) {
        tn_field_fail(&self->keys, TINE_BAD_FILE, key, "has %u items for %u tokens", array->count,
                      like->count);
    }
    return array;
}

/* The id of "bos", "eos", ...; or -1. */
static int32_t read_id(const job *self, const char *role) {
    char key[64];
    snprintf(key, sizeof key, "ggml.%s_token_id", role);
    const tn_json *id = tn_json_get(self->keys.object, key);
    const bool is_unset = tn_json_is(id, TN_JSON_INTEGER) && (uint32_t)id->integer == UINT32_MAX;
    return is_unset ? -1
                    : tn_field_integer(&self->keys, key, -1, 0, (int32_t)self->tokens->count - 1);
}

static tn_str spelling(const job *self, int32_t id) {
    return self->tokens->items[id].string;
}

static int64_t type_of(const job *self, int32_t id) {
    return self->types ? self->types->items[id].integer : NORMAL;
}

static bool ends_turn(tn_str token) {
    bool found = false;
    for (size_t i = 0; token.data[0] == '<' && i < TN_COUNT(turn_endings); i++) {
        found = found || tn_str_is(token, turn_endings[i]);
    }
    return found;
}

static void add_end_token(tn_gguf_tokenizer *out, int32_t id) {
    if (id >= 0 && out->end_token_count < TN_GGUF_END_TOKENS) {
        out->end_tokens[out->end_token_count++] = id;
    }
}

static void find_end_tokens(const job *self) {
    add_end_token(self->out, read_id(self, "eot"));
    add_end_token(self->out, read_id(self, "eom"));
    int32_t end = -1;
    bool has_return = false;
    for (int32_t id = 0; id < (int32_t)self->tokens->count; id++) {
        const tn_str token = spelling(self, id);
        has_return = has_return || tn_str_is(token, "<|return|>");
        if (tn_str_is(token, "<|end|>")) {
            end = id;
        } else if (ends_turn(token) || (tn_str_is(token, "</s>") && type_of(self, id) == CONTROL)) {
            add_end_token(self->out, id);
        }
    }
    add_end_token(self->out, has_return ? -1 : end); /* gpt-oss goes on after its <|end|> */
}

/* The converter makes some of Gemma 4's control tokens ordinary, to have llama.cpp print them. */
static bool is_control(const job *self, tn_str token, int64_t type) {
    const bool is_gemma4_mark =
        !self->pre && !self->has_scores && type == USER_DEFINED &&
        (tn_str_starts_with(token, tn_str_of("<|")) || tn_str_ends_with(token, tn_str_of("|>")));
    return type == CONTROL || type == UNKNOWN || is_gemma4_mark || ends_turn(token);
}

static void write_added_tokens(job *self) {
    tn_buffer_printf(&self->text, "\"added_tokens\": [");
    int32_t count = 0;
    for (int32_t id = 0; id < (int32_t)self->tokens->count; id++) {
        const tn_str token = spelling(self, id);
        const int64_t type = type_of(self, id);
        const bool control = is_control(self, token, type);
        if (!control && type != USER_DEFINED) {
            continue;
        }
        if (count == MOST_ADDED) {
            tn_field_fail(&self->keys, TINE_UNSUPPORTED, "ggml.token_type",
                          "marks over %d tokens as added", MOST_ADDED);
            break;
        }
        /* No key says that Phi-3's tokens swallow the spaces after them. */
        const bool strips = self->is_phi3 && self->has_scores && type != UNKNOWN &&
                            !tn_str_is(token, "<s>") && !tn_str_is(token, "<|endoftext|>");
        tn_buffer_printf(
            &self->text,
            "%s{\"id\": %d, \"special\": %s, \"rstrip\": %s, \"content\": ", count++ ? ", " : "",
            id, control ? "true" : "false", strips ? "true" : "false");
        tn_json_quote(&self->text, token);
        tn_buffer_printf(&self->text, "}");
    }
    tn_buffer_printf(&self->text, "], ");
}

static void write_byte_steps(job *self) {
    tn_buffer *text = &self->text;
    if (tn_field_boolean(&self->keys, "ggml.normalizer.nfc", false)) {
        tn_buffer_printf(text, "\"normalizer\": {\"type\": \"NFC\"}, ");
    }
    tn_buffer_printf(text, "\"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [");
    for (size_t i = 0; i < TN_COUNT(self->pre->patterns) && self->pre->patterns[i]; i++) {
        tn_buffer_printf(text, "{\"type\": \"Split\", \"behavior\": \"Isolated\", "
                               "\"pattern\": {\"Regex\": ");
        tn_json_quote(text, tn_str_of(self->pre->patterns[i]));
        tn_buffer_printf(text, "}}, ");
    }
    tn_buffer_printf(text,
                     "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"use_regex\": false}"
                     "]}, \"decoder\": {\"type\": \"ByteLevel\"}, ");
}

static void write_space_steps(job *self) {
    const bool prefix = tn_field_boolean(&self->keys, "ggml.add_space_prefix", self->has_scores);
    tn_buffer_printf(
        &self->text,
        "\"normalizer\": {\"type\": \"Sequence\", \"normalizers\": [%s"
        "{\"type\": \"Replace\", \"pattern\": {\"String\": \" \"}, \"content\": \"\u2581\"}]}, "
        "\"decoder\": {\"type\": \"Sequence\", \"decoders\": ["
        "{\"type\": \"Replace\", \"pattern\": {\"String\": \"\u2581\"}, \"content\": \" \"}, "
        "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}, "
        "{\"type\": \"Strip\", \"content\": \" \", \"start\": %d, \"stop\": 0}]}, ",
        prefix ? "{\"type\": \"Prepend\", \"prepend\": \"\u2581\"}, " : "", prefix);
}

static void write_frame(job *self) {
    const bool usual = !self->pre || self->pre->ignores_merges;
    const int32_t bos = read_id(self, "bos");
    const int32_t eos = read_id(self, "eos");
    const bool has_bos = tn_field_boolean(&self->keys, "ggml.add_bos_token", usual) && bos >= 0;
    const bool has_eos = tn_field_boolean(&self->keys, "ggml.add_eos_token", false) && eos >= 0;
    tn_buffer_printf(&self->text,
                     "\"post_processor\": {\"type\": \"TemplateProcessing\", "
                     "\"single\": [%s{\"Sequence\": {\"id\": \"A\"}}%s], "
                     "\"special_tokens\": {\"bos\": {\"ids\": [%d]}, \"eos\": {\"ids\": [%d]}}}, ",
                     has_bos ? "{\"SpecialToken\": {\"id\": \"bos\"}}, " : "",
                     has_eos ? ", {\"SpecialToken\": {\"id\": \"eos\"}}" : "", bos, eos);
}

/* Its long lists are left null, and put in place once the text is parsed. */
static void write_model(job *self) {
    tn_buffer_printf(&self->text,
                     "\"model\": {\"vocab\": null, \"%s\": null, \"type\": \"BPE\", "
                     "\"ignore_merges\": %s, \"byte_fallback\": %s",
                     self->has_scores ? "scores" : "merges",
                     self->pre && self->pre->ignores_merges ? "true" : "false",
                     self->pre ? "false" : "true");
    const int32_t unknown = read_id(self, "unknown");
    if (!self->pre && unknown >= 0) {
        tn_buffer_printf(&self->text, ", \"unk_token\": ");
        tn_json_quote(&self->text, spelling(self, unknown));
    }
    tn_buffer_printf(&self->text, "}");
}

static tine_status parse_text(const tn_json **out, job *self) {
    tine_error *error = self->keys.failure;
    TN_TRY(error->status);
    if (self->text.failed) {
        return TN_FAIL_MEMORY(error);
    }
    TN_TRY(tn_json_parse(out, self->arena, tn_buffer_str(&self->text), error));
    tn_buffer_truncate(&self->text, 0);
    return TINE_OK;
}

static tine_status make_pipeline(job *self) {
    const tn_json *joins = self->has_scores
                               ? read_array(self, "ggml.scores", TN_JSON_REAL, self->tokens)
                               : read_array(self, "ggml.merges", TN_JSON_STRING, NULL);
    tn_buffer_printf(&self->text, "{");
    write_added_tokens(self);
    (self->pre ? write_byte_steps : write_space_steps)(self);
    write_frame(self);
    write_model(self);
    tn_buffer_printf(&self->text, "}");
    TN_TRY(parse_text(&self->out->pipeline, self));
    const uint32_t count = self->tokens->count;
    tn_json *ids = tn_arena_alloc(self->arena, count, sizeof *ids);
    tn_str *spellings = tn_arena_alloc(self->arena, count, sizeof *spellings);
    if (!ids || !spellings) {
        return TN_FAIL_MEMORY(self->keys.failure);
    }
    for (int32_t id = 0; id < (int32_t)count; id++) {
        ids[id] = (tn_json){TN_JSON_INTEGER, .integer = id};
        spellings[id] = spelling(self, id);
    }
    tn_json *members = (tn_json *)tn_json_get(self->out->pipeline, "model")->items;
    members[0] = (tn_json){TN_JSON_OBJECT, count, .items = ids, .keys = spellings};
    members[1] = *joins;
    return TINE_OK;
}

static void write_template(job *self, const char *name, const char *key) {
    tn_buffer_printf(&self->text, "\"%s\": ", name);
    tn_json_quote(&self->text, tn_str_of(tn_field_string(&self->keys, key, NULL)));
}

static tine_status make_config(job *self) {
    static const char *const roles[][2] = {
        {"bos", "bos"}, {"eos", "eos"}, {"unknown", "unk"}, {"padding", "pad"}};
    tn_buffer_printf(&self->text, "{");
    for (size_t i = 0; i < TN_COUNT(roles); i++) {
        const int32_t id = read_id(self, roles[i][0]);
        if (id >= 0) {
            tn_buffer_printf(&self->text, "\"%s_token\": ", roles[i][1]);
            tn_json_quote(&self->text, spelling(self, id));
            tn_buffer_printf(&self->text, ", ");
        }
    }
    const bool has_template = tn_field_is_set(&self->keys, "chat_template");
    tn_buffer_printf(&self->text, "\"chat_template\": %s", has_template ? "{" : "null");
    if (has_template) {
        write_template(self, "default", "chat_template");
        if (tn_field_is_set(&self->keys, "chat_template.tool_use")) {
            tn_buffer_printf(&self->text, ", ");
            write_template(self, "tool_use", "chat_template.tool_use");
        }
        tn_buffer_printf(&self->text, "}");
    }
    tn_buffer_printf(&self->text, "}");
    return parse_text(&self->out->config, self);
}

static tine_status read_tokenizer(job *self, tn_str file, const char *path, tine_error *error) {
    tn_gguf_header header;
    TN_TRY(tn_gguf_header_read(&header, file, path, error));
    const tn_fields general = tn_gguf_fields(&header, "general.", self->arena, error);
    self->is_phi3 = strcmp(tn_field_string(&general, "architecture", ""), "phi3") == 0;
    self->keys = tn_gguf_fields(&header, "tokenizer.", self->arena, error);
    const char *model = tn_field_string(&self->keys, "ggml.model", NULL);
    self->has_scores = strcmp(model, "llama") == 0;
    if (strcmp(model, "gpt2") == 0) {
        self->pre = find_pre_tokenizer(&self->keys);
    } else if (!self->has_scores && strcmp(model, "gemma4") != 0) {
        tn_field_fail(&self->keys, TINE_UNSUPPORTED, "ggml.model",
                      "\"%.100s\" is not a supported tokenizer; those are gpt2, llama and gemma4",
                      model);
    }
    self->tokens = read_array(self, "ggml.tokens", TN_JSON_STRING, NULL);
    if (self->tokens && self->tokens->count == 0) {
        tn_field_fail(&self->keys, TINE_BAD_FILE, "ggml.tokens", "is empty");
    }
    if (tn_field_is_set(&self->keys, "ggml.token_type")) {
        self->types = read_array(self, "ggml.token_type", TN_JSON_INTEGER, self->tokens);
    }
    TN_TRY(error->status);
    find_end_tokens(self);
    TN_TRY(make_pipeline(self));
    return make_config(self);
}

tine_status tn_gguf_read_tokenizer(tn_gguf_tokenizer *out, const char *path, tn_arena *arena,
                                   tine_error *error) {
    const tn_path first = tn_gguf_sibling(tn_gguf_name_of(path), 1);
    tn_str file;
    TN_TRY(tn_file_map(&file, first.text, error));
    *out = (tn_gguf_tokenizer){0};
    tine_error failure = {0};
    job self = {.out = out, .arena = arena};
    const tine_status status = read_tokenizer(&self, file, first.text, &failure);
    tn_buffer_free(&self.text);
    tn_file_unmap(&file);
    return status == TINE_OK ? TINE_OK : TN_FAIL(error, status, "%s", failure.message);
}
