/* Loads and runs the normaliser's steps. */
#include "text/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "text/tokenizer/charsmap.h"
#include "text/tokenizer/fields.h"
#include "text/tokenizer/normal_form.h"

enum {
    LONGEST_MAPPING = 3
};

/* Writes what a character becomes, and returns how many characters that is. */
typedef int (*char_map)(int32_t out[LONGEST_MAPPING], int32_t code);

/* The file's types. BERT is lowered to others, and several are run as a map. */
typedef enum step_type {
    NFC,
    NFD,
    NFKC,
    NFKD,
    BERT,
    LOWERCASE,
    STRIP,
    STRIP_ACCENTS,
    REPLACE,
    PREPEND,
    PRECOMPILED,
    NMT,
    BYTE_LEVEL
} step_type;

typedef struct tn_normalizer_step {
    step_type type;
    char_map map;
    bool keeps_ascii[128]; /* what `map` leaves alone */
    bool strip_left;
    bool strip_right;
    tn_pattern pattern;
    tn_str content;
    tn_charsmap charsmap;
} step;

/* Maps */

static int lower_case(int32_t out[LONGEST_MAPPING], int32_t code) {
    out[0] = utf8proc_tolower(code);
    out[1] = 0x307; /* a dotted capital I keeps its dot, as a mark */
    return code == 0x130 ? 2 : 1;
}

static int drop_marks(int32_t out[LONGEST_MAPPING], int32_t code) {
    out[0] = code;
    return !tn_char_is_mark(code);
}

static int drop_nonspacing_marks(int32_t out[LONGEST_MAPPING], int32_t code) {
    out[0] = code;
    return !tn_char_is_nonspacing_mark(code);
}

static int clean_for_bert(int32_t out[LONGEST_MAPPING], int32_t code) {
    out[0] = tn_char_is_space(code) ? ' ' : code;
    return code == '\t' || code == '\n' || code == '\r' ||
           !(code == 0xfffd || tn_char_is_other(code));
}

static int space_out_ideographs(int32_t out[LONGEST_MAPPING], int32_t code) {
    static const int32_t blocks[][2] = {{0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},
                                        {0x20000, 0x2a6df}, {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf},
                                        {0x2f800, 0x2fa1f}};
    for (size_t i = 0; i < TN_COUNT(blocks) && code >= blocks[i][0]; i++) {
        if (code <= blocks[i][1]) {
            out[0] = out[2] = ' ';
            out[1] = code;
            return 3;
        }
    }
    out[0] = code;
    return 1;
}

static int clean_for_nmt(int32_t out[LONGEST_MAPPING], int32_t code) {
    static const int32_t spaces[] = {'\t',   '\n',   '\f',   '\r',   0x1680, 0x200b, 0x200c, 0x200d,
                                     0x200e, 0x200f, 0x2028, 0x2029, 0x2581, 0xfeff, 0xfffd};
    out[0] = code;
    for (size_t i = 0; i < TN_COUNT(spaces); i++) {
        out[0] = code == spaces[i] ? ' ' : out[0];
    }
    return !((out[0] > 0 && out[0] < ' ') || code == 0x7f || code == 0x8f || code == 0x9f);
}

/* Loading */

/* Takes over the step's pattern. */
static tine_status add(tn_normalizer *self, step added, tine_error *error) {
    if (!TN_RESERVE(self->steps, self->capacity, self->count + 1)) {
        tn_pattern_free(&added.pattern);
        return TN_FAIL_MEMORY(error);
    }
    for (int32_t code = 0; added.map && code < 128; code++) {
        int32_t mapped[LONGEST_MAPPING];
        added.keeps_ascii[code] = added.map(mapped, code) == 1 && mapped[0] == code;
    }
    self->steps[self->count++] = added;
    return TINE_OK;
}

static tine_status read_bert(tn_normalizer *self, const tn_json *json, tine_error *error) {
    bool clean = true;
    bool ideographs = true;
    bool lowercase = true;
    TN_TRY(tn_field_flag(&clean, json, "clean_text", error));
    TN_TRY(tn_field_flag(&ideographs, json, "handle_chinese_chars", error));
    TN_TRY(tn_field_flag(&lowercase, json, "lowercase", error));
    bool strip_accents = lowercase;
    TN_TRY(tn_field_flag(&strip_accents, json, "strip_accents", error));
    if (clean) {
        TN_TRY(add(self, (step){.map = clean_for_bert}, error));
    }
    if (ideographs) {
        TN_TRY(add(self, (step){.map = space_out_ideographs}, error));
    }
    if (strip_accents) {
        TN_TRY(add(self, (step){.type = NFD}, error));
        TN_TRY(add(self, (step){.map = drop_nonspacing_marks}, error));
    }
    return lowercase ? add(self, (step){.map = lower_case}, error) : TINE_OK;
}

static tine_status read_step(void *part, int type, const tn_json *json, tine_error *error) {
    tn_normalizer *self = part;
    step added = {.type = (step_type)type};
    const tn_json *blob = NULL;
    switch (added.type) {
    case BERT:
        return read_bert(self, json, error);
    case LOWERCASE:
        added.map = lower_case;
        self->has_lowercase = true;
        break;
    case STRIP_ACCENTS:
        added.map = drop_marks;
        break;
    case NMT:
        added.map = clean_for_nmt;
        break;
    case STRIP:
        TN_TRY(tn_field_flag(&added.strip_left, json, "strip_left", error));
        TN_TRY(tn_field_flag(&added.strip_right, json, "strip_right", error));
        break;
    case REPLACE:
        TN_TRY(tn_field_text(&added.content, &self->data, json, "content", error));
        TN_TRY(tn_pattern_read(&added.pattern, &self->data, json, error));
        break;
    case PREPEND:
        TN_TRY(tn_field_text(&added.content, &self->data, json, "prepend", error));
        break;
    case PRECOMPILED:
        TN_TRY(tn_field_require(&blob, json, "precompiled_charsmap", TN_JSON_STRING, error));
        TN_TRY(tn_charsmap_load(&added.charsmap, &self->data, blob->string, error));
        break;
    default:
        break;
    }
    return add(self, added, error);
}

tine_status tn_normalizer_load(tn_normalizer *self, const tn_json *root, tine_error *error) {
    static const char *const types[] = {
        [NFC] = "NFC",
        [NFD] = "NFD",
        [NFKC] = "NFKC",
        [NFKD] = "NFKD",
        [BERT] = "BertNormalizer",
        [LOWERCASE] = "Lowercase",
        [STRIP] = "Strip",
        [STRIP_ACCENTS] = "StripAccents",
        [REPLACE] = "Replace",
        [PREPEND] = "Prepend",
        [PRECOMPILED] = "Precompiled",
        [NMT] = "Nmt",
        [BYTE_LEVEL] = "ByteLevel",
        NULL,
    };
    static const tn_part_syntax syntax = {"normalizer", "normalizers", types, read_step};
    return tn_field_steps(self, root, &syntax, error);
}

void tn_normalizer_free(tn_normalizer *self) {
    for (size_t i = 0; i < self->count; i++) {
        tn_pattern_free(&self->steps[i].pattern);
    }
    free(self->steps);
    tn_arena_free(&self->data);
}

/* Running */

static void apply_map(tn_rewriter *rewriter, const step *rule) {
    const tn_str text = rewriter->source.text;
    for (size_t at = 0; at < text.length;) {
        const size_t start = at;
        const int32_t code = tn_char_next(text, &at);
        if (code < 128 && rule->keeps_ascii[code]) {
            continue;
        }
        int32_t mapped[LONGEST_MAPPING];
        const int count = rule->map(mapped, code);
        if (count != 1 || mapped[0] != code) {
            uint8_t bytes[4 * LONGEST_MAPPING];
            size_t length = 0;
            for (int i = 0; i < count; i++) {
                length += (size_t)utf8proc_encode_char(mapped[i], bytes + length);
            }
            tn_rewrite(rewriter, start, at, (tn_str){(const char *)bytes, length});
        }
    }
}

static void apply_strip(tn_rewriter *rewriter, const step *rule) {
    const tn_str text = rewriter->source.text;
    const size_t start = rule->strip_left ? tn_skip_spaces(text, 0) : 0;
    const size_t end = rule->strip_right ? tn_skip_spaces_back(text, text.length) : text.length;
    rewriter->source = tn_traced_slice(rewriter->source, start, TN_MAX(start, end));
}

static tine_status apply(tn_rewriter *rewriter, const step *rule, tn_matcher *matcher,
                         tine_error *error) {
    if (rule->map) {
        apply_map(rewriter, rule);
        return TINE_OK;
    }
    tn_search search = {.pattern = &rule->pattern,
                        .matcher = matcher,
                        .text = rewriter->source.text,
                        .error = error};
    switch (rule->type) {
    case STRIP:
        apply_strip(rewriter, rule);
        return TINE_OK;
    case REPLACE:
        rewriter->aligns_to_end = true;
        while (tn_search_next(&search)) {
            tn_rewrite(rewriter, search.start, search.end, rule->content);
        }
        return search.status;
    case PREPEND:
        tn_rewrite(rewriter, 0, 0, rule->content);
        return TINE_OK;
    case PRECOMPILED:
        tn_charsmap_apply(rewriter, &rule->charsmap);
        return TINE_OK;
    case BYTE_LEVEL:
        tn_rewrite_bytes_as_spelt(rewriter);
        return TINE_OK;
    default:
        return tn_normal_form_apply(
            rewriter,
            (tn_normal_form){.composed = rule->type == NFC || rule->type == NFKC,
                             .compatibility = rule->type == NFKC || rule->type == NFKD},
            error);
    }
}

tine_status tn_normalize(tn_traced *text, const tn_normalizer *self, tn_normalizer_scratch *scratch,
                         tine_error *error) {
    const size_t limit = tn_growth_limit(text->text.length);
    int spare = 0; /* the draft that does not hold the text */
    static const step lowering = {.map = lower_case};
    const bool lowers = scratch->lowers_first && !self->has_lowercase;
    for (size_t i = !lowers; i <= self->count && text->text.length > 0; i++) {
        tn_rewriter rewriter = {.source = *text, .draft = &scratch->drafts[spare], .limit = limit};
        TN_TRY(apply(&rewriter, i > 0 ? &self->steps[i - 1] : &lowering, &scratch->matcher, error));
        TN_TRY(tn_rewriter_finish(text, &rewriter, error));
        spare ^= rewriter.edited;
    }
    return TINE_OK;
}

void tn_normalizer_scratch_free(tn_normalizer_scratch *scratch) {
    tn_draft_free(&scratch->drafts[0]);
    tn_draft_free(&scratch->drafts[1]);
    tn_matcher_free(&scratch->matcher);
}
