/* Tags, whitespace control and literals. */
#include "text/template/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "text/template/string_ops.h"

tn_jinja_lexer tn_jinja_start_lexer(tn_vm *vm, tn_str source) {
    char *text = tn_vm_alloc(vm, source.length + 1, 1);
    size_t length = 0;
    for (size_t at = 0; at < source.length; at++) {
        const char byte = source.data[at];
        if (byte != '\n' || at == 0 || source.data[at - 1] != '\r') {
            text[length++] = byte == '\r' ? '\n' : byte;
        }
    }
    length -= length > 0 && text[length - 1] == '\n';
    text[length] = '\0';
    return (tn_jinja_lexer){.vm = vm, .start = text, .rest = {text, length}, .line = 1};
}

static tn_str advance(tn_jinja_lexer *lexer, size_t count) {
    const tn_str passed = {lexer->rest.data, count};
    for (size_t at = 0; at < count; at++) {
        lexer->line += passed.data[at] == '\n';
    }
    lexer->rest = tn_str_after(lexer->rest, count);
    return passed;
}

static tn_str strip(tn_vm *vm, tn_str text, tn_py_side side) {
    return tn_py_text(tn_py_strip(vm, tn_py_string(text), tn_py_none(), side));
}

static void skip_spaces(tn_jinja_lexer *lexer) {
    advance(lexer, lexer->rest.length - strip(lexer->vm, lexer->rest, PY_LEFT).length);
}

static bool accept(tn_jinja_lexer *lexer, const char *text) {
    const bool found = tn_str_starts_with(lexer->rest, tn_str_of(text));
    advance(lexer, found ? strlen(text) : 0);
    return found;
}

/* Passes the end of a tag, and the whitespace that goes with it. */
static bool accept_closer(tn_jinja_lexer *lexer, const char *closer, bool trims_newline) {
    const char sign = lexer->rest.data[0];
    const bool has_sign = sign == '-' || (sign == '+' && trims_newline);
    if (!tn_str_starts_with(tn_str_after(lexer->rest, has_sign), tn_str_of(closer))) {
        return false;
    }
    advance(lexer, has_sign + strlen(closer));
    if (sign == '-') {
        skip_spaces(lexer);
    } else if (!has_sign && trims_newline) {
        accept(lexer, "\n");
    }
    return true;
}

static void skip_opener(tn_jinja_lexer *lexer) {
    advance(lexer, 2 + (lexer->rest.data[2] == '-' || lexer->rest.data[2] == '+'));
}

/* Passes "{% word %}" if that comes next. */
static bool accept_tag(tn_jinja_lexer *lexer, const char *word, bool trims_newline) {
    tn_jinja_lexer trial = *lexer;
    if (!tn_str_starts_with(trial.rest, tn_str_of("{%"))) {
        return false;
    }
    skip_opener(&trial);
    skip_spaces(&trial);
    if (!accept(&trial, word)) {
        return false;
    }
    skip_spaces(&trial);
    if (!accept_closer(&trial, "%}", trims_newline)) {
        return false;
    }
    *lexer = trial;
    return true;
}

/* What is left of `text` once the tag that follows it has taken its whitespace. */
static tn_str trim_before_tag(const tn_jinja_lexer *lexer, tn_str text) {
    const char *tag = text.data + text.length;
    if (tag[0] == '\0' || tag[2] == '+' || (tag[1] == '{' && tag[2] != '-')) {
        return text;
    }
    const tn_str stripped = strip(lexer->vm, text, PY_RIGHT);
    if (tag[2] == '-') {
        return stripped;
    }
    size_t length = text.length;
    while (length > stripped.length && text.data[length - 1] != '\n') {
        length--;
    }
    const char *indent = text.data + length;
    return indent == lexer->start || indent[-1] == '\n' ? (tn_str){text.data, length} : text;
}

static bool is_at_tag(const char *text) {
    return text[0] == '{' && (text[1] == '{' || text[1] == '%' || text[1] == '#');
}

static tn_str read_raw(tn_jinja_lexer *lexer) {
    for (const char *start = lexer->rest.data; lexer->rest.length > 0; advance(lexer, 1)) {
        const tn_str text = {start, (size_t)(lexer->rest.data - start)};
        if (accept_tag(lexer, "endraw", true)) {
            return trim_before_tag(lexer, text);
        }
    }
    tn_vm_fail(lexer->vm, "a raw block is never closed");
}

static void skip_comment(tn_jinja_lexer *lexer) {
    skip_opener(lexer);
    while (!accept_closer(lexer, "#}", true)) {
        if (lexer->rest.length == 0) {
            tn_vm_fail(lexer->vm, "a comment is never closed");
        }
        advance(lexer, 1);
    }
}

static void read_outside_tag(tn_jinja_lexer *lexer, tn_jinja_token *token) {
    tn_str text = {0};
    while (text.length == 0 && lexer->rest.length > 0) {
        token->line = lexer->vm->line = lexer->line;
        size_t length = 0;
        while (length < lexer->rest.length && !is_at_tag(lexer->rest.data + length)) {
            length++;
        }
        if (length > 0) {
            text = trim_before_tag(lexer, advance(lexer, length));
        } else if (lexer->rest.data[1] == '#') {
            skip_comment(lexer);
        } else if (accept_tag(lexer, "raw", false)) {
            text = read_raw(lexer);
        } else {
            const bool prints = lexer->rest.data[1] == '{';
            token->kind = prints ? TOKEN_PRINT_OPEN : TOKEN_BLOCK_OPEN;
            lexer->closer = prints ? "}}" : "%}";
            skip_opener(lexer);
            return;
        }
    }
    token->kind = text.length > 0 ? TOKEN_TEXT : TOKEN_END;
    token->value = tn_py_string(text);
}

/* The value of a digit in any base up to 36; 36 for anything else. */
static int digit_value(char byte) {
    const int c = (unsigned char)byte;
    return isdigit(c) ? c - '0' : isalpha(c) ? tolower(c) - 'a' + 10 : 36;
}

/* Reads between `fewest` and `most` digits, as a code point, and writes it. */
static void write_coded(tn_jinja_lexer *lexer, int base, int fewest, int most) {
    int64_t code = 0;
    int count = 0;
    for (; count < most && digit_value(lexer->rest.data[0]) < base; count++) {
        code = code * base + digit_value(*advance(lexer, 1).data);
    }
    if (count < fewest || code > 0x10ffff || !utf8proc_codepoint_valid((int32_t)code)) {
        tn_vm_fail(lexer->vm, "an escape in a string names no character");
    }
    tn_vm_put_code(lexer->vm, (int32_t)code, false);
}

/* Reads what follows a backslash. */
static void write_escape(tn_jinja_lexer *lexer) {
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char next = lexer->rest.data[0];
    const char *letter = memchr(letters, next, sizeof letters - 1);
    if (letter) {
        tn_vm_put_code(lexer->vm, meanings[letter - letters], false);
        advance(lexer, 1);
    } else if (next == 'x' || next == 'u' || next == 'U') {
        const int digits = next == 'x' ? 2 : next == 'u' ? 4 : 8;
        advance(lexer, 1);
        write_coded(lexer, 16, digits, digits);
    } else if (digit_value(next) < 8) {
        write_coded(lexer, 8, 1, 3);
    } else if (next == 'N') {
        tn_vm_lack(lexer->vm, "the escape \\N");
    } else if ((unsigned char)next >= 0x80) { /* Jinja spells it out before it reads escapes */
        int32_t code = 0;
        advance(lexer, tn_utf8_decode(&code, lexer->rest));
        char spelled[16];
        tn_py_spell_code(spelled, code);
        tn_vm_put(lexer->vm, spelled, false);
    } else if (!accept(lexer, "\n")) {
        tn_vm_put(lexer->vm, "\\", false);
    }
}

static tn_py read_string(tn_jinja_lexer *lexer) {
    const size_t start = lexer->vm->text.length;
    const char quote = *advance(lexer, 1).data;
    while (lexer->rest.data[0] != quote) {
        if (lexer->rest.length == 0) {
            tn_vm_fail(lexer->vm, "a string is never closed");
        }
        if (accept(lexer, "\\")) {
            write_escape(lexer);
        } else {
            tn_vm_write(lexer->vm, advance(lexer, 1), false);
        }
    }
    advance(lexer, 1);
    return tn_py_take(lexer->vm, start);
}

/* Passes digits that single underscores may separate. */
static const char *skip_digits(const char *text, int base) {
    while (digit_value(text[text[0] == '_']) < base) {
        text += 1 + (text[0] == '_');
    }
    return text;
}

static const char *skip_fraction_and_exponent(const char *text) {
    if (text[0] == '.' && digit_value(text[1]) < 10) {
        text = skip_digits(text + 1, 10);
    }
    if (text[0] == 'e' || text[0] == 'E') {
        const char *digits = text + 1 + (text[1] == '+' || text[1] == '-');
        text = digit_value(*digits) < 10 ? skip_digits(digits, 10) : text;
    }
    return text;
}

static tn_py read_number(tn_jinja_lexer *lexer) {
    const char *text = lexer->rest.data;
    const int prefix = text[0] == '0' ? tolower((unsigned char)text[1]) : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    base = base != 10 && skip_digits(text + 2, base) > text + 2 ? base : 10;
    const char *first = base == 10 ? text : text + 2;
    const char *end = skip_digits(first, base);
    const bool real = base == 10 && text[-1] != '.' && skip_fraction_and_exponent(end) > end;
    if (real) {
        end = skip_fraction_and_exponent(end);
    } else if (base == 10 && text[0] == '0') {
        end = skip_digits(text, 1); /* only zero may start with 0 */
    }
    advance(lexer, (size_t)(end - text));

    char *digits = tn_vm_alloc(lexer->vm, (size_t)(end - first) + 1, 1);
    uint32_t count = 0;
    for (; first < end; first++) {
        digits[count] = *first;
        count += *first != '_';
    }
    digits[count] = '\0';
    errno = 0;
    const tn_py number =
        real ? tn_py_float(strtod(digits, NULL)) : tn_py_int(strtoll(digits, NULL, base));
    if (real || errno != ERANGE) {
        return number;
    }
    if (base != 10) {
        tn_vm_lack(lexer->vm, "an integer beyond 64 bits in base %d", base);
    }
    return (tn_py){.kind = PY_BIG_INT, .length = count, .data = digits};
}

static size_t name_length(tn_str text) {
    size_t length = 0;
    while (length < text.length) {
        const tn_py next = tn_py_character(tn_py_string(text), length);
        if (next.data[0] != '_' && !tn_py_code_is(tn_py_code(next), PY_ALPHANUMERIC)) {
            break;
        }
        length += next.length;
    }
    return length;
}

static void skip_symbol(tn_jinja_lexer *lexer) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < TN_COUNT(pairs); i++) {
        if (accept(lexer, pairs[i])) {
            return;
        }
    }
    const tn_py next = tn_py_character(tn_py_string(lexer->rest), 0);
    const char symbol = next.data[0];
    if (symbol == '\0' || !strchr("+-*/%~()[]{}<>=.:|,", symbol)) {
        tn_vm_fail(lexer->vm, "unexpected character '%.*s'", TN_STR_ARGS(tn_py_text(next)));
    }
    lexer->open_brackets += (strchr("([{", symbol) != NULL) - (strchr(")]}", symbol) != NULL);
    advance(lexer, 1);
}

static void read_inside_tag(tn_jinja_lexer *lexer, tn_jinja_token *token) {
    skip_spaces(lexer);
    token->line = lexer->vm->line = lexer->line;
    const char *start = lexer->rest.data;
    if (lexer->rest.length == 0) {
        return;
    }
    if (lexer->open_brackets == 0 && accept_closer(lexer, lexer->closer, lexer->closer[0] == '%')) {
        token->kind = TOKEN_CLOSE;
        lexer->closer = NULL;
    } else if (digit_value(*start) < 10 || *start == '"' || *start == '\'') {
        token->kind = TOKEN_LITERAL;
        token->value = digit_value(*start) < 10 ? read_number(lexer) : read_string(lexer);
    } else if (advance(lexer, name_length(lexer->rest)).length > 0) {
        token->kind = TOKEN_NAME;
    } else {
        token->kind = TOKEN_SYMBOL;
        skip_symbol(lexer);
    }
    token->spelling = (tn_str){start, (size_t)(lexer->rest.data - start)};
}

tn_jinja_token tn_jinja_next_token(tn_jinja_lexer *lexer) {
    tn_jinja_token token = {.kind = TOKEN_END, .line = lexer->line, .spelling = tn_str_of("")};
    if (lexer->closer) {
        read_inside_tag(lexer, &token);
    } else {
        read_outside_tag(lexer, &token);
    }
    return token;
}
