/* Rewrites a regular expression in Oniguruma's Ruby syntax as one that means the same to PCRE2. */
#include "text/tokenizer/oniguruma.h"

#include "text/tokenizer/pattern.h"

#define WORD_MEMBERS "\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}"
/* Outside a class, Oniguruma also counts Latin-1's superscripts and fractions. */
#define BARE_WORD_MEMBERS WORD_MEMBERS "\\xb2\\xb3\\xb9\\xbc-\\xbe"
#define WORD "[" BARE_WORD_MEMBERS "]"

enum {
    MAX_PATTERN_BYTES = 1 << 16,
    MAX_GROUP_DEPTH = 32,
};

typedef struct translator {
    tn_buffer *out;
    tn_str source; /* followed by a NUL */
    size_t at;
    size_t atom; /* where, in `out`, the thing that a quantifier would repeat starts */
    size_t groups[MAX_GROUP_DEPTH];
    int group_depth;
    int class_depth;
    tine_error *error;
} translator;

static void put(translator *t, const char *text) {
    tn_buffer_append(t->out, tn_str_of(text));
}

static void copy(translator *t, size_t length) {
    length = TN_MIN(length, t->source.length - t->at);
    tn_buffer_append(t->out, tn_slice(t->source, t->at, t->at + length));
    t->at += length;
}

static void replace(translator *t, size_t length, const char *text) {
    put(t, text);
    t->at += length;
}

static tine_status refuse(const translator *t, size_t length) {
    return TN_FAIL(t->error, TINE_UNSUPPORTED, "%.*s at offset %zu is not supported", (int)length,
                   t->source.data + t->at, t->at);
}

/* A script's bare name means its extensions to PCRE2, so \p{Han} would match CJK punctuation. */
static void translate_property(translator *t) {
    const char *escape = t->source.data + t->at;
    copy(t, escape[3] == '^' ? 4 : 3);
    const char *name = t->source.data + t->at;
    const size_t length = strcspn(name, "}");
    tn_buffer trial = {0};
    tn_buffer_printf(&trial, "\\p{sc:%.*s}", (int)length, name);
    int code = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *script = pcre2_compile((PCRE2_SPTR)tn_buffer_str(&trial).data, trial.length,
                                       PCRE2_UTF, &code, &offset, NULL);
    t->out->failed = t->out->failed || trial.failed || code == PCRE2_ERROR_HEAP_FAILED;
    put(t, script && length > 2 ? "sc:" : "");
    copy(t, length + 1);
    pcre2_code_free(script);
    tn_buffer_free(&trial);
}

static tine_status translate_escape(translator *t) {
    static const struct {
        char letter;
        const char *bare;
        const char *in_class; /* NULL if it has no such form */
    } rewritten[] = {
        /* PCRE2's own \s also matches U+180E. */
        {'s', "\\p{White_Space}", "\\p{White_Space}"},
        {'S', "\\P{White_Space}", "\\P{White_Space}"},
        {'w', WORD, WORD_MEMBERS},
        {'W', "[^" BARE_WORD_MEMBERS "]", NULL},
        {'b', "(?:(?<=" WORD ")(?!" WORD ")|(?<!" WORD ")(?=" WORD "))", "\\x08"},
        {'B', "(?:(?<=" WORD ")(?=" WORD ")|(?<!" WORD ")(?!" WORD "))", NULL},
        {'h', "\\p{ASCII_Hex_Digit}", "\\p{ASCII_Hex_Digit}"},
        {'H', "\\P{ASCII_Hex_Digit}", "\\P{ASCII_Hex_Digit}"},
        {'v', "\\x0b", "\\x0b"},
    };
    const char *escape = t->source.data + t->at;
    const char letter = escape[1];
    for (size_t i = 0; i < TN_COUNT(rewritten); i++) {
        const char *text = t->class_depth > 0 ? rewritten[i].in_class : rewritten[i].bare;
        if (rewritten[i].letter == letter && text) {
            replace(t, 2, text);
            return TINE_OK;
        }
    }
    const size_t hex_digits = letter ? strspn(escape + 2, "0123456789abcdefABCDEF") : 0;
    const bool is_letter = (letter | 0x20) >= 'a' && (letter | 0x20) <= 'z';
    if ((letter == 'p' || letter == 'P') && escape[2] == '{') {
        translate_property(t);
    } else if (letter == 'u' && hex_digits >= 4) {
        replace(t, 2, "\\x{");
        copy(t, 4);
        put(t, "}");
    } else if (letter == 'x' && escape[2] == '{') {
        copy(t, strcspn(escape, "}") + 1);
    } else if (letter == 'x' && hex_digits >= 2 && escape[2] < '8') { /* above, a bare byte */
        copy(t, 4);
    } else if (!is_letter || strchr("AzZdDtnrfaeR", letter)) {
        copy(t, 1 + tn_char_length(letter));
    } else {
        return refuse(t, 2);
    }
    return TINE_OK;
}

/* A class inside a class is a union, so its brackets are dropped. */
static tine_status translate_in_class(translator *t) {
    const char *next = t->source.data + t->at;
    if (next[0] == '\\') {
        return translate_escape(t);
    }
    if ((next[0] == '[' && next[1] && strchr("^:]", next[1])) ||
        (next[0] == '&' && next[1] == '&')) {
        return refuse(t, 2);
    }
    if (next[0] == '[') {
        t->class_depth++;
        replace(t, next[1] == '-' ? 2 : 1, next[1] == '-' ? "\\-" : "");
    } else if (next[0] == ']') {
        replace(t, 1, --t->class_depth > 0 ? "" : "]");
    } else if (next[0] == '-' && (next[1] == ']' || next[1] == '[')) {
        replace(t, 1, "\\-");
    } else {
        copy(t, 1);
    }
    return TINE_OK;
}

static tine_status open_group(translator *t) {
    const char *group = t->source.data + t->at;
    if (t->group_depth == MAX_GROUP_DEPTH) {
        return TN_FAIL(t->error, TINE_UNSUPPORTED, "groups nest over %d deep", MAX_GROUP_DEPTH);
    }
    t->groups[t->group_depth++] = t->out->length;
    if (group[1] != '?') {
        if (group[1] == '*') {
            return refuse(t, 2);
        }
        copy(t, 1);
        return TINE_OK;
    }
    const size_t options = strspn(group + 2, "im-");
    const char after = group[2 + options];
    /* Past the start, a bare (?i) would also swallow the alternatives that follow it. */
    const bool sets_options = after == ':' || (after == ')' && t->at == 0);
    if (!sets_options && (options > 0 || !strchr("=!<>", after))) {
        return refuse(t, 3 + options);
    }
    copy(t, 2);
    for (size_t i = 0; i < options; i++) {
        replace(t, 1, group[2 + i] == 'm' ? "s" : group[2 + i] == 'i' ? "i" : "-");
    }
    return TINE_OK;
}

/* {,n} is {0,n}. In {n,m}+ and {n}? the last sign repeats the whole, and is no modifier. */
static void translate_brace(translator *t) {
    const char *brace = t->source.data + t->at;
    const size_t low = strspn(brace + 1, "0123456789");
    const bool comma = brace[1 + low] == ',';
    const size_t high = comma ? strspn(brace + 2 + low, "0123456789") : 0;
    const size_t length = 2 + low + comma + high;
    if (low + high == 0 || brace[length - 1] != '}') {
        t->atom = t->out->length;
        replace(t, 1, "\\{");
        return;
    }
    replace(t, 1, low > 0 ? "{" : "{0");
    copy(t, length - 1);
    if (brace[length] == '+' || (brace[length] == '?' && !comma)) {
        const size_t atom_length = t->out->length - t->atom;
        if (tn_buffer_extend(t->out, 3)) {
            memmove(t->out->data + t->atom + 3, t->out->data + t->atom, atom_length);
            memcpy(t->out->data + t->atom, (char[]){'(', '?', ':'}, 3);
            put(t, ")");
        }
    }
}

static tine_status translate_outside_class(translator *t) {
    const char *next = t->source.data + t->at;
    if (!strchr("{*+?", next[0]) || next[0] == '\0') {
        t->atom = t->out->length;
    }
    switch (next[0]) {
    case '\\':
        return translate_escape(t);
    case '(':
        return open_group(t);
    case ')':
        t->atom = t->group_depth > 0 ? t->groups[--t->group_depth] : t->atom;
        copy(t, 1);
        break;
    case '{':
        translate_brace(t);
        break;
    case '[':
        t->class_depth = 1;
        copy(t, next[1] == '^' ? 2 : 1);
        /* Escaped, a first sign cannot close the class or make it look like [.a.] or [:a:]. */
        if (t->source.data[t->at] && strchr("].:=", t->source.data[t->at])) {
            put(t, "\\");
            copy(t, 1);
        }
        break;
    default:
        copy(t, tn_char_length(next[0]));
    }
    return TINE_OK;
}

tine_status tn_oniguruma_translate(tn_buffer *out, tn_str source, tine_error *error) {
    if (source.length > MAX_PATTERN_BYTES) {
        return TN_FAIL(error, TINE_UNSUPPORTED, "%zu bytes; the limit is %d", source.length,
                       MAX_PATTERN_BYTES);
    }
    translator t = {.out = out, .source = source, .error = error};
    put(&t, "(*LF)");
    while (t.at < source.length) {
        TN_TRY(t.class_depth > 0 ? translate_in_class(&t) : translate_outside_class(&t));
    }
    return out->failed ? TN_FAIL_MEMORY(error) : TINE_OK;
}
