/* Finds a string, a class of characters or a regular expression in UTF-8 text. */
#include "text/tokenizer/pattern.h"

#include "text/tokenizer/fields.h"
#include "text/tokenizer/oniguruma.h"

enum {
    /* Backtracking allowed for one match: enough to go over a huge run several times. */
    BASE_MATCH_STEPS = 10 * 1000 * 1000,
    MATCH_STEPS_PER_BYTE = 16,
    /* Address space, touched only as far as a match needs it. */
    FIRST_STACK_BYTES = 64 << 10,
    LARGEST_STACK_BYTES = 256 << 20,
};

tn_pattern tn_pattern_of_class(tn_char_class is_member) {
    tn_pattern pattern = {.is_member = is_member};
    for (int32_t code = 0; code < 128; code++) {
        pattern.ascii_members[code / 64] |= (uint64_t)is_member(code) << code % 64;
    }
    return pattern;
}

static tine_status fail_with_code(int code, tine_status status, tine_error *error) {
    PCRE2_UCHAR cause[256];
    pcre2_get_error_message(code, cause, sizeof cause);
    const bool memory = code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED;
    return TN_FAIL(error, memory ? TINE_OUT_OF_MEMORY : status, "%s", (const char *)cause);
}

static tine_status compile_translated(tn_pattern *out, tn_str source, tine_error *error) {
    int code = 0;
    PCRE2_SIZE offset = 0;
    out->regex = pcre2_compile((PCRE2_SPTR)source.data, source.length,
                               PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &code, &offset, NULL);
    if (!out->regex) {
        return fail_with_code(code, TINE_BAD_FILE, error);
    }
    /* Where a system forbids making code at run time, PCRE2 interprets instead. */
    out->is_machine_code = pcre2_jit_compile(out->regex, PCRE2_JIT_COMPLETE) == 0;
    return TINE_OK;
}

tine_status tn_pattern_compile(tn_pattern *out, tn_str source, tine_error *error) {
    tn_buffer translated = {0};
    tine_status status = tn_oniguruma_translate(&translated, source, error);
    if (status == TINE_OK) {
        status = compile_translated(out, tn_buffer_str(&translated), error);
    }
    tn_buffer_free(&translated);
    if (status != TINE_OK) {
        tn_error_prefix(error, "pattern \"%.*s\"", TN_STR_ARGS(source));
    }
    return status;
}

tine_status tn_pattern_read(tn_pattern *out, tn_arena *arena, const tn_json *step,
                            tine_error *error) {
    const tn_json *pattern = NULL;
    TN_TRY(tn_field_require(&pattern, step, "pattern", TN_JSON_OBJECT, error));
    const tn_json *regex = tn_json_get(pattern, "Regex");
    if (regex) {
        TN_TRY(tn_field_expect(regex, TN_JSON_STRING, "Regex", error));
        return tn_pattern_compile(out, regex->string, error);
    }
    if (!tn_json_get(pattern, "String")) {
        return TN_FAIL(error, TINE_BAD_FILE, "pattern has neither String nor Regex");
    }
    TN_TRY(tn_field_text(&out->literal, arena, pattern, "String", error));
    return out->literal.length > 0 ? TINE_OK : tn_pattern_compile(out, out->literal, error);
}

void tn_pattern_free(tn_pattern *pattern) {
    pcre2_code_free(pattern->regex);
}

void tn_matcher_free(tn_matcher *matcher) {
    pcre2_match_data_free(matcher->match);
    pcre2_match_context_free(matcher->context);
    pcre2_jit_stack_free(matcher->stack);
}

static int run_regex(const tn_pattern *pattern, tn_matcher *matcher, tn_str text, size_t from) {
    if (!matcher->match || !matcher->context) {
        tn_matcher_free(matcher);
        *matcher = (tn_matcher){.match = pcre2_match_data_create(1, NULL),
                                .context = pcre2_match_context_create(NULL)};
        if (!matcher->match || !matcher->context) {
            return PCRE2_ERROR_NOMEMORY;
        }
    }
    const uint64_t steps = BASE_MATCH_STEPS + (uint64_t)MATCH_STEPS_PER_BYTE * text.length;
    pcre2_set_match_limit(matcher->context, (uint32_t)TN_MIN(steps, UINT32_MAX));
    const int outcome = (pattern->is_machine_code ? pcre2_jit_match : pcre2_match)(
        pattern->regex, (PCRE2_SPTR)text.data, text.length, from, PCRE2_NO_UTF_CHECK,
        matcher->match, matcher->context);
    if (outcome != PCRE2_ERROR_JIT_STACKLIMIT || matcher->stack) {
        return outcome;
    }
    /* Until now it ran in 32 KB of the thread's stack, which serves all but repeated groups. */
    matcher->stack = pcre2_jit_stack_create(FIRST_STACK_BYTES, LARGEST_STACK_BYTES, NULL);
    if (!matcher->stack) {
        return PCRE2_ERROR_NOMEMORY;
    }
    pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
    return run_regex(pattern, matcher, text, from);
}

static bool next_of_regex(tn_search *search) {
    const tn_str text = search->text;
    for (size_t from = search->end;; from += tn_char_length(text.data[from])) {
        const int outcome = run_regex(search->pattern, search->matcher, text, from);
        if (outcome < 0) {
            if (outcome != PCRE2_ERROR_NOMATCH) {
                search->status = fail_with_code(outcome, TINE_INVALID_ARGUMENT, search->error);
                tn_error_prefix(search->error, "a pattern of the tokenizer fails on this text");
            }
            return false;
        }
        const PCRE2_SIZE *found = pcre2_get_ovector_pointer(search->matcher->match);
        /* An empty match does not count where the match before it ended. */
        if (found[1] > search->end || !search->has_matched) {
            search->start = found[0];
            search->end = found[1];
            search->has_matched = true;
            return true;
        }
        if (from == text.length) {
            return false;
        }
    }
}

static bool next_of_class(tn_search *search) {
    const tn_pattern *pattern = search->pattern;
    for (size_t at = search->end; at < search->text.length;) {
        const size_t start = at;
        const uint32_t code = (uint32_t)tn_char_next(search->text, &at);
        if (code < 128 ? pattern->ascii_members[code / 64] >> code % 64 & 1
                       : pattern->is_member((int32_t)code)) {
            search->start = start;
            search->end = at;
            return true;
        }
    }
    return false;
}

static bool next_of_literal(tn_search *search) {
    const tn_str literal = search->pattern->literal;
    const tn_str rest = tn_str_after(search->text, search->end);
    const char *found = memmem(rest.data, rest.length, literal.data, literal.length);
    if (found) {
        search->start = (size_t)(found - search->text.data);
        search->end = search->start + literal.length;
    }
    return found != NULL;
}

bool tn_search_next(tn_search *search) {
    if (search->text.length == 0) {
        return false;
    }
    if (search->pattern->regex) {
        return next_of_regex(search);
    }
    return search->pattern->is_member ? next_of_class(search) : next_of_literal(search);
}
