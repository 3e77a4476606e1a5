/* The tine program: picks a command, runs it and reports how it went. */
#include <signal.h>
#include <stdio.h>

#include "cli/command.h"
#include "cli/console.h"
#include "cli/model.h"

enum {
    EXIT_FAILED = 1,
    EXIT_USAGE = 2
};

static const tn_command *const commands[] = {
    &tn_command_run,      &tn_command_serve,   &tn_command_embed, &tn_command_rerank,
    &tn_command_tokenize, &tn_command_inspect, &tn_command_tune,  &tn_command_bench,
    &tn_command_pull,     &tn_command_list,    &tn_command_rm,
};

static void print_overview(FILE *stream) {
    fputs("Tine runs language models from their Hugging Face checkpoints.\n\n"
          "Usage: tine COMMAND [ARGUMENTS] [OPTIONS]\n\nCommands:\n",
          stream);
    for (size_t i = 0; i < TN_COUNT(commands); i++) {
        const int width = fprintf(stream, "  %s %s", commands[i]->name, commands[i]->operands);
        fprintf(stream, "%*s%s\n", TN_MAX(24 - width, 1), "", commands[i]->summary);
    }
    fputs("\n" TN_MODEL_HELP "\n`tine COMMAND --help` lists a command's options, and "
          "`tine --version` prints the version.\n",
          stream);
}

static int finish(tine_status status, tine_error *error) {
    if (status == TINE_OK && tn_console_flush(error) == TINE_OK) {
        return 0;
    }
    tn_console_note("%s", error->message);
    return EXIT_FAILED;
}

static int run_command(const tn_command *command, int count, char **words) {
    tine_error error = {0};
    tn_arguments arguments;
    int exit_status = EXIT_USAGE;
    if (tn_arguments_parse(&arguments, command, count, words, &error) != TINE_OK) {
        tn_console_note("%s (see `tine %s --help`)", error.message, command->name);
    } else if (arguments.help) {
        tn_command_print_help(command);
        exit_status = finish(TINE_OK, &error);
    } else {
        exit_status = finish(command->run(&arguments, &error), &error);
    }
    tn_arena_free(&arguments.arena);
    return exit_status;
}

int main(int count, char **words) {
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    signal(SIGXFSZ, SIG_IGN); /* a file size limit then fails a write, with a message */
    if (count < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    for (size_t i = 0; i < TN_COUNT(commands); i++) {
        if (strcmp(words[1], commands[i]->name) == 0) {
            return run_command(commands[i], count - 1, words + 1);
        }
    }
    const bool wants_help = strcmp(words[1], "--help") == 0 || strcmp(words[1], "-h") == 0;
    if (!wants_help && strcmp(words[1], "--version") != 0) {
        tn_console_note("unknown command \"%.100s\" (see `tine --help`)", words[1]);
        return EXIT_USAGE;
    }
    if (count > 2) {
        tn_console_note("%s takes no arguments", words[1]);
        return EXIT_USAGE;
    }
    if (wants_help) {
        print_overview(stdout);
    } else {
        printf("tine %s\n", tine_version());
    }
    return finish(TINE_OK, &(tine_error){0});
}
