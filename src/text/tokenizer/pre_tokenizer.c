/* Cuts normalised text into words. Every pre-tokenizer is lowered to three kinds of step, and each
 * piece goes through the remaining steps as soon as it is cut, so no list of pieces is kept. */
#include "text/tokenizer/pre_tokenizer.h"

#include <stdlib.h>

#include "text/tokenizer/fields.h"

#define BYTE_LEVEL_PATTERN                                                                         \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define WHITESPACE_PATTERN "[" TN_WORD_MEMBERS "]+|[^" TN_WORD_MEMBERS "\\s]+"

typedef enum step_kind {
    SPLIT,
    MARK_SPACES, /* puts a marker in place of each space, and perhaps at the start */
    SPELL_BYTES
} step_kind;

/* What becomes of a match. */
typedef enum behavior {
    REMOVED,
    ISOLATED,
    MERGED_WITH_PREVIOUS,
    MERGED_WITH_NEXT,
    CONTIGUOUS
} behavior;

typedef struct tn_pre_step {
    step_kind kind;
    tn_pattern pattern;
    behavior behavior;
    bool invert;
    tn_str marker;
    tn_prepend_scheme scheme;
} step;

/* Loading */

/* Takes over the step's pattern. */
static tine_status add(tn_pre_tokenizer *self, step added, tine_error *error) {
    if (!TN_RESERVE(self->steps, self->capacity, self->count + 1)) {
        tn_pattern_free(&added.pattern);
        return TN_FAIL_MEMORY(error);
    }
    self->steps[self->count++] = added;
    return TINE_OK;
}

static tine_status add_class_split(tn_pre_tokenizer *self, tn_char_class is_member, behavior how,
                                   tine_error *error) {
    return add(self, (step){.pattern = tn_pattern_of_class(is_member), .behavior = how}, error);
}

static tine_status read_behavior(behavior *out, const tn_json *json, tine_error *error) {
    static const char *const names[] = {"Removed",        "Isolated",   "MergedWithPrevious",
                                        "MergedWithNext", "Contiguous", NULL};
    int choice = 0;
    TN_TRY(tn_field_choice(&choice, json, "behavior", names, error));
    *out = (behavior)choice;
    return TINE_OK;
}

tine_status tn_prepend_scheme_read(tn_prepend_scheme *out, const tn_json *json, tine_error *error) {
    static const char *const names[] = {"always", "first", "never", NULL};
    bool add_prefix_space = true;
    TN_TRY(tn_field_flag(&add_prefix_space, json, "add_prefix_space", error));
    int scheme = add_prefix_space ? TN_PREPEND_ALWAYS : TN_PREPEND_NEVER;
    if (tn_json_get(json, "prepend_scheme")) {
        TN_TRY(tn_field_choice(&scheme, json, "prepend_scheme", names, error));
    }
    if (!add_prefix_space && scheme != TN_PREPEND_NEVER) {
        return TN_FAIL(error, TINE_BAD_FILE, "add_prefix_space contradicts prepend_scheme");
    }
    *out = (tn_prepend_scheme)scheme;
    return TINE_OK;
}

static tine_status read_metaspace(tn_pre_tokenizer *self, const tn_json *json, tine_error *error) {
    step mark = {.kind = MARK_SPACES};
    bool split = true;
    TN_TRY(tn_field_character(&mark.marker, &self->strings, json, "replacement", error));
    TN_TRY(tn_prepend_scheme_read(&mark.scheme, json, error));
    TN_TRY(tn_field_flag(&split, json, "split", error));
    TN_TRY(add(self, mark, error));
    const step before_markers = {.pattern.literal = mark.marker, .behavior = MERGED_WITH_NEXT};
    return split ? add(self, before_markers, error) : TINE_OK;
}

static tine_status read_byte_level(tn_pre_tokenizer *self, const tn_json *json, tine_error *error) {
    const tn_json *add_prefix_space = NULL;
    bool use_regex = true;
    TN_TRY(tn_field_require(&add_prefix_space, json, "add_prefix_space", TN_JSON_BOOLEAN, error));
    TN_TRY(tn_field_flag(&use_regex, json, "use_regex", error));
    if (add_prefix_space->boolean) {
        const step mark = {.kind = MARK_SPACES, .marker = {" ", 1}, .scheme = TN_PREPEND_ALWAYS};
        TN_TRY(add(self, mark, error));
    }
    if (use_regex) {
        step split = {.behavior = ISOLATED};
        TN_TRY(tn_pattern_compile(&split.pattern, tn_str_of(BYTE_LEVEL_PATTERN), error));
        TN_TRY(add(self, split, error));
    }
    return add(self, (step){.kind = SPELL_BYTES}, error);
}

enum {
    BYTE_LEVEL,
    METASPACE,
    PATTERN_SPLIT,
    BERT,
    WHITESPACE,
    WHITESPACE_SPLIT,
    DIGITS,
    PUNCTUATION,
    DELIMITER_SPLIT
};

static tine_status read_step(void *part, int type, const tn_json *json, tine_error *error) {
    tn_pre_tokenizer *self = part;
    step split = {.behavior = REMOVED};
    const tn_json *individual = NULL;
    switch (type) {
    case BYTE_LEVEL:
        return read_byte_level(self, json, error);
    case METASPACE:
        return read_metaspace(self, json, error);
    case PATTERN_SPLIT:
        TN_TRY(read_behavior(&split.behavior, json, error));
        TN_TRY(tn_field_flag(&split.invert, json, "invert", error));
        TN_TRY(tn_pattern_read(&split.pattern, &self->strings, json, error));
        return add(self, split, error);
    case BERT:
        TN_TRY(add_class_split(self, tn_char_is_space, REMOVED, error));
        return add_class_split(self, tn_char_is_punctuation, ISOLATED, error);
    case WHITESPACE:
        split.invert = true;
        TN_TRY(tn_pattern_compile(&split.pattern, tn_str_of(WHITESPACE_PATTERN), error));
        return add(self, split, error);
    case WHITESPACE_SPLIT:
        return add_class_split(self, tn_char_is_space, REMOVED, error);
    case DIGITS:
        TN_TRY(tn_field_require(&individual, json, "individual_digits", TN_JSON_BOOLEAN, error));
        return add_class_split(self, tn_char_is_number, individual->boolean ? ISOLATED : CONTIGUOUS,
                               error);
    case PUNCTUATION:
        split.behavior = ISOLATED;
        if (tn_json_get(json, "behavior")) {
            TN_TRY(read_behavior(&split.behavior, json, error));
        }
        return add_class_split(self, tn_char_is_punctuation, split.behavior, error);
    default:
        TN_TRY(
            tn_field_character(&split.pattern.literal, &self->strings, json, "delimiter", error));
        return add(self, split, error);
    }
}

tine_status tn_pre_tokenizer_load(tn_pre_tokenizer *self, const tn_json *root, tine_error *error) {
    static const char *const types[] = {
        [BYTE_LEVEL] = "ByteLevel",
        [METASPACE] = "Metaspace",
        [PATTERN_SPLIT] = "Split",
        [BERT] = "BertPreTokenizer",
        [WHITESPACE] = "Whitespace",
        [WHITESPACE_SPLIT] = "WhitespaceSplit",
        [DIGITS] = "Digits",
        [PUNCTUATION] = "Punctuation",
        [DELIMITER_SPLIT] = "CharDelimiterSplit",
        NULL,
    };
    static const tn_part_syntax syntax = {"pre_tokenizer", "pretokenizers", types, read_step};
    TN_TRY(tn_field_steps(self, root, &syntax, error));
    self->spells_bytes = self->count > 0 && self->steps[self->count - 1].kind == SPELL_BYTES;
    self->count -= self->spells_bytes;
    return TINE_OK;
}

void tn_pre_tokenizer_free(tn_pre_tokenizer *self) {
    for (size_t i = 0; i < self->count; i++) {
        tn_pattern_free(&self->steps[i].pattern);
    }
    free(self->steps);
    tn_arena_free(&self->strings);
}

/* Running */

static tine_status run_step(tn_pre_job *job, size_t index, const tn_traced *piece);

/* Passes part of a piece to the step at `index`. */
static tine_status pass_on(tn_pre_job *job, size_t index, const tn_traced *whole, size_t start,
                           size_t end) {
    if (start == end) {
        return TINE_OK;
    }
    if (index == job->pre_tokenizer->count) {
        return job->take_word(job->user, tn_slice(whole->text, start, end));
    }
    const tn_traced piece = tn_traced_slice(*whole, start, end);
    return run_step(job, index, &piece);
}

/* Gathers the stretches of a piece, which are matches or lie between them, into new pieces. */
typedef struct splitter {
    tn_pre_job *job;
    size_t next_step;
    behavior behavior;
    const tn_traced *whole;
    size_t start; /* of what is gathered */
    size_t end;
    bool after_match;
} splitter;

static inline tine_status take_stretch(splitter *s, size_t end, bool is_match) {
    const bool joins = (s->behavior == MERGED_WITH_PREVIOUS && is_match && !s->after_match) ||
                       (s->behavior == MERGED_WITH_NEXT && !is_match && s->after_match) ||
                       (s->behavior == CONTIGUOUS && is_match == s->after_match);
    if (!joins) {
        TN_TRY(pass_on(s->job, s->next_step, s->whole, s->start, s->end));
        s->start = s->behavior == REMOVED && is_match ? end : s->end;
    }
    s->end = end;
    s->after_match = is_match;
    return TINE_OK;
}

static tine_status split(tn_pre_job *job, size_t index, const tn_traced *piece) {
    const step *rule = &job->pre_tokenizer->steps[index];
    const size_t length = piece->text.length;
    splitter s = {.job = job, .next_step = index + 1, .behavior = rule->behavior, .whole = piece};
    tn_search search = {.pattern = &rule->pattern,
                        .matcher = job->matcher,
                        .text = piece->text,
                        .error = job->error};
    while (s.end < length && tn_search_next(&search)) {
        if (search.start > s.end) {
            TN_TRY(take_stretch(&s, search.start, rule->invert));
        }
        TN_TRY(take_stretch(&s, search.end, !rule->invert));
    }
    TN_TRY(search.status);
    if (s.end < length) {
        TN_TRY(take_stretch(&s, length, rule->invert));
    }
    return pass_on(job, index + 1, piece, s.start, s.end);
}

static void mark_spaces(tn_rewriter *rewriter, const step *rule) {
    const tn_str text = rewriter->source.text;
    const bool prepends = rule->scheme == TN_PREPEND_ALWAYS ||
                          (rule->scheme == TN_PREPEND_FIRST && rewriter->source.lead > 0);
    if (prepends && text.data[0] != ' ' && !tn_str_starts_with(text, rule->marker)) {
        tn_rewrite(rewriter, 0, 0, rule->marker);
    }
    for (size_t at = 0; rule->marker.data[0] != ' ' && at < text.length; at++) {
        if (text.data[at] == ' ') {
            tn_rewrite(rewriter, at, at + 1, rule->marker);
        }
    }
}

static tine_status run_step(tn_pre_job *job, size_t index, const tn_traced *piece) {
    const step *rule = &job->pre_tokenizer->steps[index];
    if (rule->kind == SPLIT) {
        return split(job, index, piece);
    }
    if (!job->drafts) {
        job->drafts = calloc(job->pre_tokenizer->count, sizeof *job->drafts);
        if (!job->drafts) {
            return TN_FAIL_MEMORY(job->error);
        }
    }
    tn_rewriter rewriter = {
        .source = *piece, .draft = &job->drafts[index], .limit = piece->text.length + job->room};
    if (rule->kind == MARK_SPACES) {
        mark_spaces(&rewriter, rule);
    } else {
        tn_rewrite_bytes_as_spelt(&rewriter);
    }
    tn_traced edited;
    TN_TRY(tn_rewriter_finish(&edited, &rewriter, job->error));
    job->room -= edited.text.length - piece->text.length;
    return pass_on(job, index + 1, &edited, 0, edited.text.length);
}

tine_status tn_pre_tokenize(tn_pre_job *job, tn_traced text) {
    text.from_message = NULL; /* no step asks */
    job->room = tn_growth_limit(text.text.length);
    return pass_on(job, 0, &text, 0, text.text.length);
}

void tn_pre_job_free(tn_pre_job *job) {
    for (size_t i = 0; job->drafts && i < job->pre_tokenizer->count; i++) {
        tn_draft_free(&job->drafts[i]);
    }
    free(job->drafts);
}
