/* The options that commands share, and the parser and the help that read option tables. */
#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "cli/command.h"
#include "cli/console.h"

enum {
    MOST_OPTIONS = 64,
    OPERAND = 1,
    FIRST_OPTION = 256,
    HELP_COLUMN = 28
};

const tn_option tn_load_option_table[] = {
    {"device", "NAME", "auto, cpu, cuda or ref (default: auto, a GPU for as much as fits)",
     TN_OPTION_DEVICE, TN_FIELD(load.device), 0, 0},
    {"threads", "N", "CPU threads (default: one for each core that may be used)", TN_OPTION_INT32,
     TN_FIELD(load.threads), 1, 1024},
    {"context", "N", "most tokens in a sequence, prompt and answer together", TN_OPTION_INT32,
     TN_FIELD(load.context), 1, INT32_MAX},
    {"memory", "SIZE", "for weights, work and KV, such as 8GB (default: what is free)",
     TN_OPTION_SIZE, TN_FIELD(load.memory_bytes), 1, DBL_MAX},
    {"prefill-chunk", "N", "most tokens in one step (default: the device's own)", TN_OPTION_INT32,
     TN_FIELD(load.prefill_chunk), 1, INT32_MAX},
    {"quantize", "TYPE", "round a float model's weights to int8 or int4 as they load",
     TN_OPTION_QUANTIZE, TN_FIELD(load.quantize), 0, 0},
    {"max-image-tokens", "N", "scale a larger image down (default: as the model's processor does)",
     TN_OPTION_INT32, TN_FIELD(load.max_image_tokens), 1, INT32_MAX},
    {"kv-type", "TYPE", "of the KV cache: 16bit (default) or int8", TN_OPTION_KV_TYPE,
     TN_FIELD(load.kv_type), 0, 0},
    {"max-image-pixels", "N", "refuse a larger image before decoding it (default: 67108864)",
     TN_OPTION_INT64, TN_FIELD(load.max_image_pixels), 1, 0},
    {"tuning", "MODE", "startup (default: measure what the profile lacks), cached or off",
     TN_OPTION_TUNING, TN_FIELD(load.tuning), 0, 0},
    {0},
};

const tn_option tn_sampling_option_table[] = {
    {"temperature", "X", "0 picks the likeliest token; higher is more random", TN_OPTION_FLOAT,
     TN_FIELD(request.temperature), 0, FLT_MAX},
    {"top-k", "N", "keep the N likeliest tokens; 0 keeps all", TN_OPTION_INT32,
     TN_FIELD(request.top_k), 0, INT32_MAX},
    {"top-p", "X", "keep the likeliest tokens up to a total probability of X", TN_OPTION_FLOAT,
     TN_FIELD(request.top_p), 0, 1},
    {"min-p", "X", "drop tokens less than X times as likely as the best", TN_OPTION_FLOAT,
     TN_FIELD(request.min_p), 0, 1},
    {"repetition-penalty", "X", "above 1 discourages tokens of the prompt and the answer",
     TN_OPTION_POSITIVE, TN_FIELD(request.repetition_penalty), 0, FLT_MAX},
    {"presence-penalty", "X", "taken from the logit of each token in the answer", TN_OPTION_FLOAT,
     TN_FIELD(request.presence_penalty), -FLT_MAX, FLT_MAX},
    {"frequency-penalty", "X", "the same, times the token's count", TN_OPTION_FLOAT,
     TN_FIELD(request.frequency_penalty), -FLT_MAX, FLT_MAX},
    {"seed", "N", "makes sampling repeatable", TN_OPTION_INT64, TN_FIELD(request.seed), 0, 0},
    {0},
};

const tn_option tn_json_option_table[] = {
    {"json", NULL, "print JSON", TN_OPTION_FLAG, TN_FIELD(json), 0, 0},
    {0},
};

static const tn_option help_option = {
    "help", NULL, "print this help", TN_OPTION_FLAG, TN_FIELD(help), 0, 0};

static const char *const device_names[] = {[TINE_DEVICE_AUTO] = "auto",
                                           [TINE_DEVICE_CPU] = "cpu",
                                           [TINE_DEVICE_CUDA] = "cuda",
                                           [TINE_DEVICE_REF] = "ref"};

static const char *const tuning_names[] = {
    [TINE_TUNING_STARTUP] = "startup", [TINE_TUNING_CACHED] = "cached", [TINE_TUNING_OFF] = "off"};

static const char *const quantize_names[] = {
    [TINE_QUANTIZE_INT8] = "int8", [TINE_QUANTIZE_INT4] = "int4"};

static const char *const kv_type_names[] = {[TINE_KV_16_BIT] = "16bit", [TINE_KV_INT8] = "int8"};

static size_t gather_options(const tn_option *out[MOST_OPTIONS], const tn_command *command) {
    size_t count = 0;
    for (size_t i = 0; i < TN_MOST_OPTION_TABLES && command->options[i]; i++) {
        for (const tn_option *option = command->options[i];
             option->name && count + 1 < MOST_OPTIONS; option++) {
            out[count++] = option;
        }
    }
    out[count++] = &help_option;
    return count;
}

void tn_command_print_help(const tn_command *command) {
    printf("Usage: tine %s %s%s[OPTIONS]\n\n%s.\n%s\n\nOptions:\n", command->name,
           command->operands, command->operands[0] ? " " : "", command->summary, command->details);
    const tn_option *options[MOST_OPTIONS];
    const size_t count = gather_options(options, command);
    for (size_t i = 0; i < count; i++) {
        const char *value_name = options[i]->value_name;
        const int width = printf("  --%s %s", options[i]->name, value_name ? value_name : "");
        printf("%*s%s\n", TN_MAX(HELP_COLUMN - width, 1), "", options[i]->help);
    }
}

/* Reads digits up to the character `end`. */
static bool read_integer(int64_t *out, const char *text, char end, int64_t least, int64_t most) {
    char *rest = NULL;
    errno = 0;
    *out = strtoll(text, &rest, 10);
    return isdigit((unsigned char)text[0]) && *rest == end && errno == 0 && *out >= least &&
           *out <= most;
}

static bool read_float(float *out, const char *text, double least, double most) {
    char *rest = NULL;
    *out = strtof(text, &rest);
    return rest != text && *rest == '\0' && *out >= least && *out <= most;
}

static tine_status set_integer(void *field, const tn_option *option, const char *text,
                               tine_error *error) {
    const bool wide = option->kind == TN_OPTION_INT64;
    const int64_t most = wide ? INT64_MAX : (int64_t)option->most;
    int64_t value = 0;
    if (!read_integer(&value, text, '\0', (int64_t)option->least, most)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "a whole number from %.0f to %lld",
                       option->least, (long long)most);
    }
    if (wide) {
        *(int64_t *)field = value;
    } else {
        *(int32_t *)field = (int32_t)value;
    }
    return TINE_OK;
}

static tine_status set_float(float *field, const tn_option *option, const char *text,
                             tine_error *error) {
    const bool positive = option->kind == TN_OPTION_POSITIVE;
    if (read_float(field, text, positive ? FLT_MIN : option->least, option->most)) {
        return TINE_OK;
    }
    char lower[32] = "";
    char upper[32] = "";
    if (option->least > -FLT_MAX) {
        snprintf(lower, sizeof lower, positive ? " above %g" : " from %g", option->least);
    }
    if (option->most < FLT_MAX) {
        snprintf(upper, sizeof upper, " up to %g", option->most);
    }
    return TN_FAIL(error, TINE_INVALID_ARGUMENT, "a number%s%s", lower, upper);
}

/* NAN unless `unit` is nothing, B, or one such as k, MB or GiB, in any case. */
static double bytes_in_unit(const char *unit) {
    static const char prefixes[] = "kmgt";
    const char *prefix = unit[0] ? strchr(prefixes, tolower((unsigned char)unit[0])) : NULL;
    const bool binary = prefix && tolower((unsigned char)unit[1]) == 'i';
    const char *rest = unit + (prefix != NULL) + binary;
    if (rest[0] && strcasecmp(rest, "b") != 0) {
        return NAN;
    }
    return prefix ? pow(binary ? 1024 : 1000, (double)(prefix - prefixes + 1)) : 1;
}

static tine_status set_size(int64_t *field, const tn_option *option, const char *text,
                            tine_error *error) {
    char *unit = NULL;
    const double number = strtod(text, &unit);
    const bool is_decimal = unit > text && unit <= text + strspn(text, "0123456789.");
    const double bytes = round(number * bytes_in_unit(unit + (*unit == ' ')));
    if (is_decimal && bytes >= option->least && bytes <= option->most && bytes < 0x1p63) {
        *field = (int64_t)bytes;
        return TINE_OK;
    }
    const bool bounded = option->most < DBL_MAX;
    return TN_FAIL(error, TINE_INVALID_ARGUMENT, "a size such as 64MB or 1.5GiB%s%s",
                   bounded ? ", up to " : "", bounded ? tn_size_of(option->most).text : "");
}

static void add_word(tn_words *words, const char *text) {
    words->items[words->count++] = text;
}

/* Sets an enum to the index of its name. `all` lists the names for people. */
static tine_status set_named(unsigned *field, const char *const *names, size_t count,
                             const char *all, const char *text, tine_error *error) {
    for (unsigned i = 0; i < count; i++) {
        if (names[i] && strcmp(text, names[i]) == 0) {
            *field = i;
            return TINE_OK;
        }
    }
    return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s", all);
}

static tine_status add_stop(tine_request *request, const char *text, tine_error *error) {
    if (text[0] == '\0') {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "some text");
    }
    ((const char **)request->stop)[request->stop_count++] = text;
    return TINE_OK;
}

static tine_status add_bias(tine_request *request, const char *text, tine_error *error) {
    int64_t token = 0;
    float bias = 0;
    if (!read_integer(&token, text, '=', 0, INT32_MAX) ||
        !read_float(&bias, strchr(text, '=') + 1, -INFINITY, FLT_MAX)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "a token id and a bias, such as 42=-1.5");
    }
    tine_logit_bias *biases = (tine_logit_bias *)request->logit_bias;
    biases[request->logit_bias_count++] = (tine_logit_bias){(int32_t)token, bias};
    return TINE_OK;
}

/* A failure's message is what the option takes. */
static tine_status set_value(void *field, const tn_option *option, const char *text,
                             tine_error *error) {
    switch (option->kind) {
    case TN_OPTION_FLAG:
        *(bool *)field = true;
        break;
    case TN_OPTION_TEXT:
        *(const char **)field = text;
        break;
    case TN_OPTION_INT32:
    case TN_OPTION_INT64:
        return set_integer(field, option, text, error);
    case TN_OPTION_SIZE:
        return set_size(field, option, text, error);
    case TN_OPTION_WORDS:
        add_word(field, text);
        break;
    case TN_OPTION_FLOAT:
    case TN_OPTION_POSITIVE:
        return set_float(field, option, text, error);
    case TN_OPTION_DEVICE:
        return set_named(field, device_names, TN_COUNT(device_names), "auto, cpu, cuda or ref",
                         text, error);
    case TN_OPTION_TUNING:
        return set_named(field, tuning_names, TN_COUNT(tuning_names), "startup, cached or off",
                         text, error);
    case TN_OPTION_QUANTIZE:
        return set_named(field, quantize_names, TN_COUNT(quantize_names), "int8 or int4", text,
                         error);
    case TN_OPTION_KV_TYPE:
        return set_named(field, kv_type_names, TN_COUNT(kv_type_names), "16bit or int8", text,
                         error);
    case TN_OPTION_STOP:
        return add_stop(field, text, error);
    case TN_OPTION_BIAS:
        return add_bias(field, text, error);
    }
    return TINE_OK;
}

tine_status tn_option_set(tn_arguments *arguments, const tn_option *option, const char *text,
                          tine_error *error) {
    if (set_value((char *)arguments + option->offset, option, text, error) != TINE_OK) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "--%s takes %s, not \"%.100s\"", option->name,
                       error->message, text);
    }
    return TINE_OK;
}

/* No list can be longer than the command line. */
static tine_status start_arguments(tn_arguments *out, size_t words, tine_error *error) {
    *out = (tn_arguments){
        .prompt = -1, .generate = -1, .depth = -1, .batch = -1, .repeat = -1, .top = -1};
    tine_load_options_init(&out->load, sizeof out->load);
    tine_request_init(&out->request, sizeof out->request);
    tine_batch_request_init(&out->retrieval, sizeof out->retrieval);
    out->operands = tn_arena_alloc(&out->arena, words, sizeof *out->operands);
    out->request.stop = tn_arena_alloc(&out->arena, words, sizeof *out->request.stop);
    out->request.logit_bias = tn_arena_alloc(&out->arena, words, sizeof *out->request.logit_bias);
    bool allocated = out->operands && out->request.stop && out->request.logit_bias;
    out->server = tn_server_usual_options();
    tn_words *lists[] = {&out->names,
                         &out->images,
                         &out->cases,
                         &out->server.keys,
                         &out->server.key_files,
                         &out->server.allowed_hosts,
                         &out->server.allowed_origins};
    for (size_t i = 0; i < TN_COUNT(lists); i++) {
        lists[i]->items = tn_arena_alloc(&out->arena, words, sizeof *lists[i]->items);
        allocated = allocated && lists[i]->items;
    }
    return allocated ? TINE_OK : TN_FAIL_MEMORY(error);
}

/* `found` is getopt_long's answer for `word`. It takes abbreviations, but those are refused here,
 * as a later option could change what they mean. */
static tine_status take_option(tn_arguments *out, const tn_option *const *options, int found,
                               const char *word, tine_error *error) {
    const int index = (found >= FIRST_OPTION ? found : optopt) - FIRST_OPTION;
    const tn_option *option = index >= 0 ? options[index] : NULL;
    if (!option || strcspn(word, "=") != strlen("--") + strlen(option->name)) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "unknown option %.*s",
                       (int)TN_MIN(strcspn(word, "="), 100), word); /* its value may be a key */
    }
    if (found < FIRST_OPTION) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "--%s %s value", option->name,
                       option->value_name ? "needs a" : "takes no");
    }
    return tn_option_set(out, option, optarg, error);
}

static tine_status check_arguments(const tn_arguments *arguments, const tn_command *command,
                                   tine_error *error) {
    if (arguments->operand_count < command->fewest_operands) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "%s needs %s", command->name,
                       command->operands);
    }
    if (arguments->operand_count > command->most_operands) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "\"%.100s\" is one argument too many; put quotes around text with spaces",
                       arguments->operands[command->most_operands]);
    }
    return command->check ? command->check(arguments, error) : TINE_OK;
}

tine_status tn_arguments_parse(tn_arguments *out, const tn_command *command, int count,
                               char **words, tine_error *error) {
    TN_TRY(start_arguments(out, (size_t)count, error));
    const tn_option *options[MOST_OPTIONS];
    struct option long_options[MOST_OPTIONS + 1] = {{0}};
    const size_t option_count = gather_options(options, command);
    for (size_t i = 0; i < option_count; i++) {
        const int value = options[i]->value_name ? required_argument : no_argument;
        long_options[i] = (struct option){options[i]->name, value, NULL, FIRST_OPTION + (int)i};
    }
    while (optind < count) {
        const char *word = words[optind];
        const int found = getopt_long(count, words, "-:h", long_options, NULL);
        if (found == -1) {
            break;
        }
        if (found == OPERAND) {
            out->operands[out->operand_count++] = optarg;
        } else if (found == 'h') {
            out->help = true;
        } else {
            TN_TRY(take_option(out, options, found, word, error));
        }
    }
    while (optind < count) { /* after "--" */
        out->operands[out->operand_count++] = words[optind++];
    }
    return out->help ? TINE_OK : check_arguments(out, command, error);
}
