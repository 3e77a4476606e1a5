/* Times the tokenizer for tokenizer_speed.py: tokenizer_speed FOLDER FILE.
 *
 * FILE holds texts, each ended by a NUL. Each is encoded once, by a tokenizer that was just loaded.
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/system.h"
#include "text/tokenizer/tokenizer.h"

/* 0 where there is no /proc. */
static long resident_kilobytes(void) {
    long kilobytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256]; status && fgets(line, sizeof line, status);) {
        if (tn_str_starts_with(tn_str_of(line), tn_str_of("VmRSS:"))) {
            kilobytes = strtol(line + strlen("VmRSS:"), NULL, 10);
        }
    }
    if (status) {
        fclose(status);
    }
    return kilobytes;
}

static tine_status encode_each(size_t *count, const tn_tokenizer *tokenizer, tn_str texts,
                               tine_error *error) {
    for (size_t at = 0; at < texts.length;) {
        const tn_encode_input input = {
            .text = {texts.data + at, strnlen(texts.data + at, texts.length - at)},
            .post_process = true,
        };
        tn_tokens tokens = {0};
        const tine_status status = tn_tokenizer_encode(&tokens, tokenizer, &input, error);
        free(tokens.ids);
        TN_TRY(status);
        *count += tokens.count;
        at += input.text.length + 1;
    }
    return TINE_OK;
}

static tine_status measure(const char *folder, tn_str texts, tine_error *error) {
    const long resident_before = resident_kilobytes();
    const double load_start = tn_seconds();
    tn_tokenizer *tokenizer = NULL;
    TN_TRY(tn_tokenizer_load(&tokenizer, folder, error));
    const double load_seconds = tn_seconds() - load_start;
    const long resident = resident_kilobytes() - resident_before;

    size_t count = 0;
    const double encode_start = tn_seconds();
    const tine_status status = encode_each(&count, tokenizer, texts, error);
    printf("{\"load_s\": %g, \"resident_kb\": %ld, \"encode_s\": %g, \"tokens\": %zu}\n",
           load_seconds, resident, tn_seconds() - encode_start, count);
    tn_tokenizer_free(tokenizer);
    return status;
}

int main(int argc, char **argv) {
    tine_error error = {.message = "usage: tokenizer_speed FOLDER FILE"};
    tn_str texts = {0};
    if (argc != 3 || tn_file_map(&texts, argv[2], &error) != TINE_OK ||
        measure(argv[1], texts, &error) != TINE_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    tn_file_unmap(&texts);
    return 0;
}
