/* Commands and their options, as tables that drive both parsing and help. */
#ifndef TN_CLI_COMMAND_H
#define TN_CLI_COMMAND_H

#include "base/memory.h"
#include "base/text.h"
#include "server/server.h"

/* Everything that a command line can say. A number that it did not give is -1, or NAN. */
typedef struct tn_arguments {
    const char **operands;
    size_t operand_count;
    tine_load_options load;
    tine_request request;         /* with no prompt */
    tine_batch_request retrieval; /* with no inputs */
    tn_server_options server;     /* with its defaults */
    tn_words names;
    const char *system;
    tn_words images;
    int32_t prompt;
    int32_t generate;
    int32_t depth;
    int32_t batch;
    int32_t repeat;
    tn_words cases;
    int32_t top;
    bool raw;
    bool chat;
    bool json;
    bool help;
    tn_arena arena; /* holds the arrays above */
} tn_arguments;

typedef enum tn_option_kind {
    TN_OPTION_FLAG,     /* bool */
    TN_OPTION_TEXT,     /* const char * */
    TN_OPTION_INT32,    /* from `least` to `most` */
    TN_OPTION_INT64,    /* from `least` */
    TN_OPTION_SIZE,     /* int64_t bytes, from `least` to `most`, with an optional unit */
    TN_OPTION_WORDS,    /* adds to a tn_words */
    TN_OPTION_FLOAT,    /* from `least` to `most` */
    TN_OPTION_POSITIVE, /* a float above 0, up to `most` */
    TN_OPTION_DEVICE,   /* tine_device */
    TN_OPTION_QUANTIZE, /* tine_quantize */
    TN_OPTION_KV_TYPE,  /* tine_kv_type */
    TN_OPTION_TUNING,   /* tine_tuning */
    TN_OPTION_STOP,     /* adds to a tine_request */
    TN_OPTION_BIAS      /* adds to a tine_request */
} tn_option_kind;

/* A table of these ends with {0}. */
typedef struct tn_option {
    const char *name;
    const char *value_name; /* NULL for a flag */
    const char *help;
    tn_option_kind kind;
    size_t offset; /* in tn_arguments */
    double least;
    double most;
} tn_option;

#define TN_FIELD(member) offsetof(tn_arguments, member)

enum {
    TN_MOST_OPTION_TABLES = 4
};

typedef struct tn_command {
    const char *name;
    const char *operands; /* as the usage line shows them */
    size_t fewest_operands;
    size_t most_operands;
    const char *summary;
    const char *details;
    const tn_option *options[TN_MOST_OPTION_TABLES];
    /* Refuses options that do not go together. May be NULL. */
    tine_status (*check)(const tn_arguments *arguments, tine_error *error);
    tine_status (*run)(const tn_arguments *arguments, tine_error *error);
} tn_command;

extern const tn_command tn_command_run;
extern const tn_command tn_command_serve;
extern const tn_command tn_command_embed;
extern const tn_command tn_command_rerank;
extern const tn_command tn_command_tokenize;
extern const tn_command tn_command_inspect;
extern const tn_command tn_command_tune;
extern const tn_command tn_command_bench;
extern const tn_command tn_command_pull;
extern const tn_command tn_command_list;
extern const tn_command tn_command_rm;

extern const tn_option tn_load_option_table[];
extern const tn_option tn_sampling_option_table[];
extern const tn_option tn_json_option_table[];

/* `words` starts with the command's name. Free `out->arena`, also after a failure. */
tine_status tn_arguments_parse(tn_arguments *out, const tn_command *command, int count,
                               char **words, tine_error *error);

tine_status tn_option_set(tn_arguments *arguments, const tn_option *option, const char *text,
                          tine_error *error);

void tn_command_print_help(const tn_command *command);

#endif
