/* Runs the decoder on a stream of ids.
 *
 * Each step maps a list of tokens to a list of tokens, and some join many into one. So that those
 * stream too, a stage is fed a token in fragments of whole characters, then told that the token
 * has closed. It passes text on as soon as nothing later can change it.
 */
#include <stdlib.h>

#include "text/tokenizer/parts.h"

#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

typedef struct stage {
    const tn_decoder_step *step; /* NULL in the last stage, which is the output */
    tn_buffer held;              /* of the open token, not yet passed on */
    tn_buffer carried;           /* from closed tokens: a cut character, or the end of a word */
    bool is_first;               /* the open token starts the text */
    bool is_unclosed;            /* the latest token passed on may still grow */
    int32_t strippable;          /* how many more characters Strip may take from the start */
} stage;

struct tn_detokenizer {
    const tn_tokenizer *tokenizer;
    bool keep_control_tokens;
    bool keep_stray_bytes;
    tn_matcher matcher;
    tn_buffer *out; /* during a call */
    stage stages[];
};

static void feed(tn_detokenizer *d, stage *s, tn_str fragment);
static void close_token(tn_detokenizer *d, stage *s);

static void drop_start(tn_buffer *buffer, size_t length) {
    if (length > 0) {
        memmove(buffer->data, buffer->data + length, buffer->length - length);
        tn_buffer_truncate(buffer, buffer->length - length);
    }
}

static void close_if_unclosed(tn_detokenizer *d, stage *s) {
    if (s->is_unclosed) {
        s->is_unclosed = false;
        close_token(d, s + 1);
    }
}

/* Bytes */

/* How many bytes at the start of `bytes`, which is no whole character, could begin one. */
static size_t cut_character_length(tn_str bytes) {
    size_t length = TN_MIN(bytes.length, 3);
    for (; length > 0; length--) {
        /* Whatever can be completed at all is completed by the lowest or the highest bytes. */
        char low[] = "\x80\x80\x80\x80";
        char high[] = "\xbf\xbf\xbf\xbf";
        memcpy(low, bytes.data, length);
        memcpy(high, bytes.data, length);
        int32_t code = 0;
        if (tn_utf8_decode(&code, (tn_str){low, 4}) || tn_utf8_decode(&code, (tn_str){high, 4})) {
            break;
        }
    }
    return length;
}

/* Passes on the carried bytes, but for a character that later ones may complete. ByteLevel gives
 * one U+FFFD for a cut character, and ByteFallback one for each of its bytes. */
static void pass_bytes(tn_detokenizer *d, stage *s, bool more_may_come) {
    tn_str rest = tn_buffer_str(&s->carried);
    while (rest.length > 0) {
        size_t length = tn_utf8_valid_length(rest);
        if (length > 0) {
            feed(d, s + 1, tn_slice(rest, 0, length));
        } else {
            const size_t cut = cut_character_length(rest);
            if (cut == rest.length && more_may_come) {
                break;
            }
            length = s->step->type == TN_DECODE_BYTE_LEVEL ? TN_MAX(cut, 1) : 1;
            if (d->keep_stray_bytes) {
                tn_buffer_append(d->out, tn_slice(rest, 0, length));
            } else {
                feed(d, s + 1, tn_str_of(REPLACEMENT_CHARACTER));
            }
        }
        rest = tn_str_after(rest, length);
    }
    drop_start(&s->carried, s->carried.length - rest.length);
}

/* A token with a character outside the byte-level alphabet stands for itself. */
static void close_byte_level(tn_detokenizer *d, stage *s, tn_str token) {
    const size_t carried = s->carried.length;
    for (size_t at = 0; at < token.length;) {
        const int byte = tn_byte_spelt_by(tn_char_next(token, &at));
        if (byte < 0) {
            tn_buffer_truncate(&s->carried, carried);
            tn_buffer_append(&s->carried, token);
            break;
        }
        tn_buffer_append(&s->carried, (tn_str){&(char){(char)byte}, 1});
    }
    pass_bytes(d, s, true);
}

static void close_byte_fallback(tn_detokenizer *d, stage *s, tn_str token) {
    if (token.length == strlen("<0x00>") && tn_str_starts_with(token, tn_str_of("<0x")) &&
        strspn(token.data + 3, "0123456789abcdefABCDEF") == 2 && token.data[5] == '>') {
        const char byte = (char)strtol(token.data + 3, NULL, 16);
        tn_buffer_append(&s->carried, (tn_str){&byte, 1});
        pass_bytes(d, s, true);
        s->is_unclosed = true;
        return;
    }
    pass_bytes(d, s, false);
    close_if_unclosed(d, s);
    feed(d, s + 1, token);
    close_token(d, s + 1);
}

/* Replacing */

/* Passes on `text` with `content` for each match, as far as the last one; returns the rest. */
static tn_str pass_matches(tn_detokenizer *d, stage *s, tn_str text, tn_str content) {
    tn_search search = {.pattern = &s->step->pattern, .matcher = &d->matcher, .text = text};
    size_t done = 0;
    while (tn_search_next(&search)) {
        feed(d, s + 1, tn_slice(text, done, search.start));
        feed(d, s + 1, content);
        done = search.end;
    }
    d->out->failed = d->out->failed || search.status != TINE_OK;
    return tn_str_after(text, done);
}

static void pass_replaced(tn_detokenizer *d, stage *s, tn_str text, tn_str content) {
    feed(d, s + 1, pass_matches(d, s, text, content));
}

/* Holds back only what may be the start of the string that is replaced. */
static void pass_replaced_so_far(tn_detokenizer *d, stage *s) {
    const tn_str literal = s->step->pattern.literal;
    const tn_str content = s->step->drops_first && s->is_first ? tn_str_of("") : s->step->content;
    const tn_str rest = pass_matches(d, s, tn_buffer_str(&s->held), content);
    size_t kept = TN_MIN(rest.length, literal.length - 1);
    while (!tn_str_ends_with(rest, tn_slice(literal, 0, kept))) {
        kept--;
    }
    feed(d, s + 1, tn_slice(rest, 0, rest.length - kept));
    drop_start(&s->held, s->held.length - kept);
}

/* A word's suffix becomes a space, but nothing in the last token, so it waits for the next. */
static void pass_word_end(tn_detokenizer *d, stage *s, tn_str content) {
    pass_replaced(d, s, tn_buffer_str(&s->carried), content);
    tn_buffer_truncate(&s->carried, 0);
    close_if_unclosed(d, s);
}

static void close_word_suffix(tn_detokenizer *d, stage *s, tn_str token) {
    pass_word_end(d, s, s->step->content);
    tn_search suffix = {.pattern = &s->step->pattern, .text = token};
    const size_t settled = tn_search_next(&suffix) ? suffix.start : token.length;
    feed(d, s + 1, tn_slice(token, 0, settled));
    tn_buffer_append(&s->carried, tn_str_after(token, settled));
    s->is_unclosed = true;
}

/* Takes the spaces out of English punctuation and contractions. No replacement is longer. */
static void clean_up(tn_buffer *text) {
    static const char *const rules[][2] = {
        {" .", "."},   {" ?", "?"},     {" !", "!"},     {" ,", ","},
        {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},   {" do not", " don't"},
        {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
    };
    for (size_t i = 0; i < TN_COUNT(rules); i++) {
        const tn_str from = tn_str_of(rules[i][0]);
        const tn_str to = tn_str_of(rules[i][1]);
        size_t length = 0;
        for (size_t at = 0; at < text->length;) {
            if (text->data[at] == ' ' &&
                tn_str_starts_with(tn_str_after(tn_buffer_str(text), at), from)) {
                memcpy(text->data + length, to.data, to.length);
                length += to.length;
                at += from.length;
            } else {
                text->data[length++] = text->data[at++];
            }
        }
        tn_buffer_truncate(text, length);
    }
}

static void close_wordpiece(tn_detokenizer *d, stage *s, tn_str token) {
    tn_buffer *text = &s->carried;
    if (!s->is_first && tn_str_starts_with(token, s->step->content)) {
        token = tn_str_after(token, s->step->content.length);
    } else if (!s->is_first) {
        tn_buffer_append(text, tn_str_of(" "));
    }
    tn_buffer_append(text, token);
    if (s->step->cleans_up) {
        clean_up(text);
    }
    feed(d, s + 1, tn_buffer_str(text));
    tn_buffer_truncate(text, 0);
    close_token(d, s + 1);
}

/* Holds back what would be stripped if the token closed here. */
static void pass_stripped_so_far(tn_detokenizer *d, stage *s) {
    const tn_str character = s->step->content;
    tn_str text = tn_buffer_str(&s->held);
    while (s->strippable > 0 && text.length > 0) {
        const bool strips = tn_str_starts_with(text, character);
        text = tn_str_after(text, strips ? character.length : 0);
        s->strippable = strips ? s->strippable - 1 : 0;
    }
    size_t kept = 0;
    for (int32_t i = 0; i < s->step->strip_stop && tn_str_ends_with(text, character); i++) {
        text.length -= character.length;
        kept += character.length;
    }
    feed(d, s + 1, text);
    drop_start(&s->held, s->held.length - kept);
}

/* The three events */

static void feed(tn_detokenizer *d, stage *s, tn_str fragment) {
    if (fragment.length == 0) {
        return;
    }
    if (!s->step) {
        tn_buffer_append(d->out, fragment);
    } else if (s->step->type == TN_DECODE_FUSE) {
        feed(d, s + 1, fragment);
    } else {
        tn_buffer_append(&s->held, fragment);
        const bool replaces =
            s->step->type == TN_DECODE_REPLACE || s->step->type == TN_DECODE_METASPACE;
        if (replaces && !s->step->pattern.regex) {
            pass_replaced_so_far(d, s);
        } else if (s->step->type == TN_DECODE_STRIP) {
            pass_stripped_so_far(d, s);
        }
    }
}

static void close_token(tn_detokenizer *d, stage *s) {
    if (!s->step) {
        return;
    }
    const tn_str token = tn_buffer_str(&s->held);
    switch (s->step->type) {
    case TN_DECODE_BYTE_LEVEL:
        close_byte_level(d, s, token);
        break;
    case TN_DECODE_BYTE_FALLBACK:
        close_byte_fallback(d, s, token);
        break;
    case TN_DECODE_WORDPIECE:
        close_wordpiece(d, s, token);
        break;
    case TN_DECODE_WORD_SUFFIX:
        close_word_suffix(d, s, token);
        break;
    case TN_DECODE_METASPACE:
    case TN_DECODE_REPLACE:
        pass_replaced(d, s, token, s->step->content);
        close_token(d, s + 1);
        break;
    case TN_DECODE_STRIP:
        s->strippable = s->step->strip_start;
        close_token(d, s + 1);
        break;
    case TN_DECODE_JOIN_WITH_SPACES:
        feed(d, s + 1, tn_str_of(s->is_first ? "" : " "));
        feed(d, s + 1, token);
        break;
    case TN_DECODE_FUSE:
        break;
    }
    tn_buffer_truncate(&s->held, 0);
    s->is_first = false;
}

static void end_text(tn_detokenizer *d, stage *s) {
    if (s->step->type == TN_DECODE_WORD_SUFFIX) {
        pass_word_end(d, s, tn_str_of(""));
    } else {
        pass_bytes(d, s, false);
        close_if_unclosed(d, s);
    }
}

static void report_failure(tn_detokenizer *d) {
    for (const stage *s = d->stages; s->step; s++) {
        d->out->failed = d->out->failed || s->held.failed || s->carried.failed;
    }
}

tine_status tn_detokenizer_new(tn_detokenizer **out, const tn_tokenizer *tokenizer,
                               tn_detokenizer_options options, tine_error *error) {
    const tn_decoder *decoder = &tokenizer->decoder;
    tn_detokenizer *d = *out = calloc(1, sizeof *d + (decoder->count + 1) * sizeof(stage));
    if (!d) {
        return TN_FAIL_MEMORY(error);
    }
    d->tokenizer = tokenizer;
    d->keep_control_tokens = options.keep_control_tokens;
    d->keep_stray_bytes = options.keep_stray_bytes;
    bool joined = false; /* earlier steps have made the whole text one token */
    for (size_t i = 0; i < decoder->count; i++) {
        const tn_decoder_step *step = &decoder->steps[i];
        const bool joins = step->type == TN_DECODE_FUSE || step->type == TN_DECODE_BYTE_LEVEL;
        d->stages[i] = (stage){
            .step = step,
            .is_first = !options.continues_text,
            .is_unclosed = joins,
            .strippable = joined && options.continues_text ? 0 : step->strip_start,
        };
        joined = joined || joins;
    }
    return TINE_OK;
}

void tn_detokenizer_free(tn_detokenizer *d) {
    if (d) {
        for (stage *s = d->stages; s->step; s++) {
            tn_buffer_free(&s->held);
            tn_buffer_free(&s->carried);
        }
        tn_matcher_free(&d->matcher);
        free(d);
    }
}

void tn_detokenizer_push(tn_buffer *out, tn_detokenizer *d, int32_t id) {
    const tn_vocabulary *vocabulary = &d->tokenizer->model.vocabulary;
    if (!tn_vocabulary_has(vocabulary, id) ||
        (!d->keep_control_tokens && tn_vocabulary_is_control(vocabulary, id))) {
        return;
    }
    d->out = out;
    /* A normalised added token gives back the form that it matched. */
    const tn_added_token *added = tn_added_by_id(&d->tokenizer->added.normalized, id);
    feed(d, d->stages, added ? added->content : tn_vocabulary_spelling(vocabulary, id));
    close_token(d, d->stages);
    report_failure(d);
}

void tn_detokenizer_finish(tn_buffer *out, tn_detokenizer *d) {
    d->out = out;
    for (stage *s = d->stages; s->step; s++) {
        end_text(d, s);
    }
    report_failure(d);
}
