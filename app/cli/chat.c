/* The chat on a terminal: line editing, the conversation so far, and Ctrl-C. */
#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <termios.h>
#include <unistd.h>

#include "base/file.h"
#include "cli/answer.h"
#include "cli/console.h"

enum {
    REMEMBERED_LINES = 1000
};

/* Bracketed paste: once asked to, a terminal puts these marks around pasted text. */
#define MARK_PASTES "\033[?2004h"
#define STOP_MARKING_PASTES "\033[?2004l"
#define PASTE_START "\033[200~"
#define PASTE_END "\033[201~"

/* A signal handler can reach nothing but static storage. */
static volatile sig_atomic_t interrupted;

typedef struct conversation {
    tn_speaker speaker;
    tine_message *messages;
    size_t count;
    size_t capacity;
    tn_arena texts;
} conversation;

static void on_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = 1;
}

static tine_status add_message(conversation *chat, const char *role, tn_str text,
                               tine_error *error) {
    char *content = tn_arena_copy(&chat->texts, text.data, text.length);
    if (!content || !TN_RESERVE(chat->messages, chat->capacity, chat->count + 1)) {
        return TN_FAIL_MEMORY(error);
    }
    chat->messages[chat->count++] = (tine_message){role, content};
    return TINE_OK;
}

static tine_status start_over(conversation *chat, tine_error *error) {
    const char *system = chat->speaker.arguments->system;
    tn_arena_free(&chat->texts);
    chat->count = 0;
    return system ? add_message(chat, "system", tn_str_of(system), error) : TINE_OK;
}

/* Takes back those of the message that would come next. */
static void drop_new_images(conversation *chat) {
    tn_attachments *all = chat->speaker.attachments;
    while (all->count > 0 && all->images[all->count - 1].message == chat->count) {
        tn_console_note("%s was dropped with it", all->paths[--all->count]);
    }
}

/* A terminal types a dragged file's path with quotes around it, or with backslashes in it. */
static tine_status attach(conversation *chat, tn_str typed, tine_error *error) {
    Tokenizer *splitter = tok_init(NULL);
    char *line = tn_arena_copy(&chat->texts, typed.data, typed.length);
    tine_status status = splitter && line ? TINE_OK : TN_FAIL_MEMORY(error);
    if (status == TINE_OK) {
        const char *path = line + strspn(line, " ");
        const char **words = NULL;
        int count = 0;
        if (!tn_path_exists(path) && tok_str(splitter, path, &count, &words) == 0 && count == 1) {
            path = words[0];
        }
        status = path[0] ? tn_attach(chat->speaker.attachments, path, chat->count, error)
                         : TN_FAIL(error, TINE_INVALID_ARGUMENT, "/image needs a file's path");
    }
    if (splitter) {
        tok_end(splitter);
    }
    if (status == TINE_OUT_OF_MEMORY) {
        return status;
    }
    tn_console_note("%s", status == TINE_OK ? "the image will go with your next message"
                                            : error->message);
    return TINE_OK;
}

/* A turn that is refused leaves the conversation as it was. An interrupted answer stays in it. */
static tine_status take_turn(conversation *chat, tn_str line, tine_error *error) {
    TN_TRY(add_message(chat, "user", line, error));
    tn_buffer answer = {0};
    interrupted = 0;
    tine_status status = tn_answer(&answer, &chat->speaker, chat->messages, chat->count, error);
    if (status == TINE_OK) {
        status = add_message(chat, "assistant", tn_buffer_str(&answer), error);
    } else if (status == TINE_CONTEXT_EXCEEDED || status == TINE_INVALID_ARGUMENT ||
               status == TINE_UNSUPPORTED) {
        tn_console_note("%s", error->message);
        tn_console_note("that message was not added, and the Up key brings it back%s",
                        status == TINE_CONTEXT_EXCEEDED ? "; shorten it, or /clear the chat" : "");
        chat->count--;
        drop_new_images(chat);
        status = TINE_OK;
    }
    if (chat->speaker.raw) { /* each line stands alone */
        tn_attachments_free(chat->speaker.attachments);
    }
    tn_buffer_free(&answer);
    return status;
}

/* Done before the prompt shows, or a key that follows it closely would be lost. Until the line is
 * entered Ctrl-C is a plain key, as a signal could slip in between two reads and be missed. */
static void prepare_terminal(EditLine *editor) {
    el_set(editor, EL_PREP_TERM, 1);
    struct termios modes;
    if (tcgetattr(STDIN_FILENO, &modes) == 0) {
        modes.c_cc[VINTR] = _POSIX_VDISABLE;
        modes.c_iflag &= ~(tcflag_t)(ICRNL | INLCR); /* libedit would have these two swapped */
        tcsetattr(STDIN_FILENO, TCSANOW, &modes);
    }
}

/* Pasted tabs and line ends are text, not keys, so that a pasted passage is one message. */
static unsigned char insert_paste(EditLine *editor, int key) {
    (void)key;
    const tn_str end = tn_str_of(PASTE_END);
    tn_buffer pasted = {0};
    wchar_t previous = 0;
    for (wchar_t next; !pasted.failed && el_wgetc(editor, &next) == 1; previous = next) {
        if (next != L'\n' || previous != L'\r') {
            tn_buffer_append_code(&pasted, next == L'\r' ? '\n' : next);
        }
        if (tn_str_ends_with(tn_buffer_str(&pasted), end)) {
            tn_buffer_truncate(&pasted, pasted.length - end.length);
            break;
        }
    }
    const bool inserted = !pasted.failed && el_insertstr(editor, tn_buffer_str(&pasted).data) == 0;
    tn_buffer_free(&pasted);
    return inserted ? CC_REFRESH : CC_ERROR;
}

static const char *read_message(int *length, EditLine *editor) {
    FILE *screen = NULL;
    el_get(editor, EL_GETFP, 1, &screen);
    prepare_terminal(editor);
    fputs(MARK_PASTES, screen);
    const char *typed = el_gets(editor, length);
    const int cause = errno;
    fputs(STOP_MARKING_PASTES, screen);
    fflush(screen);
    errno = cause;
    return typed;
}

static tine_status converse(conversation *chat, EditLine *editor, History *lines,
                            tine_error *error) {
    TN_TRY(start_over(chat, error));
    tn_console_note(
        "Ctrl-C stops an answer, /image FILE adds an image, /clear starts over, Ctrl-D leaves");
    while (true) {
        int length = 0;
        const char *typed = read_message(&length, editor);
        if (length < 0 && errno == EINTR) {
            fputc('\n', stderr);
            continue;
        }
        if (length < 0) {
            return TN_FAIL(error, TINE_IO_ERROR, "the terminal: %s", strerror(errno));
        }
        if (!typed) {
            fputc('\n', stderr);
            return TINE_OK;
        }
        tn_str line = tn_str_of(typed);
        while (tn_str_ends_with(line, tn_str_of("\n"))) {
            line.length--;
        }
        if (line.length == 0) {
            continue;
        }
        history(lines, &(HistEvent){0}, H_ENTER, typed);
        if (tn_str_is(line, "/clear")) {
            TN_TRY(start_over(chat, error));
            tn_attachments_free(chat->speaker.attachments);
            tn_console_note("the chat is cleared");
        } else if (tn_str_is(line, "/image") || tn_str_starts_with(line, tn_str_of("/image "))) {
            TN_TRY(attach(chat, tn_str_after(line, strlen("/image")), error));
        } else {
            TN_TRY(take_turn(chat, line, error));
        }
    }
}

static const char *prompt_text(EditLine *editor) {
    (void)editor;
    return "> ";
}

tine_status tn_chat_on_terminal(tn_speaker speaker, tine_error *error) {
    setlocale(LC_CTYPE, "C.UTF-8"); /* in the C locale, libedit drops all but ASCII */
    conversation chat = {.speaker = speaker};
    chat.speaker.interrupted = &interrupted;
    History *lines = history_init();
    /* Standard output holds the answers alone, unless it is the terminal anyway. */
    EditLine *editor = el_init("tine", stdin, isatty(STDOUT_FILENO) ? stdout : stderr, stderr);
    tine_status status = lines && editor ? TINE_OK : TN_FAIL_MEMORY(error);
    if (status == TINE_OK) {
        history(lines, &(HistEvent){0}, H_SETSIZE, REMEMBERED_LINES);
        el_set(editor, EL_HIST, history, lines);
        el_set(editor, EL_EDITOR, "emacs");
        el_set(editor, EL_PROMPT, prompt_text);
        el_set(editor, EL_SIGNAL, 1);
        el_set(editor, EL_BIND, "^C", "ed-start-over", NULL);
        el_set(editor, EL_ADDFN, "insert-paste", "insert pasted text", insert_paste);
        el_set(editor, EL_BIND, PASTE_START, "insert-paste", NULL);
        sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
                  NULL);
        status = converse(&chat, editor, lines, error);
    }
    if (editor) {
        el_end(editor);
    }
    if (lines) {
        history_end(lines);
    }
    free(chat.messages);
    tn_arena_free(&chat.texts);
    return status;
}
