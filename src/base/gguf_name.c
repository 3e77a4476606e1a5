/* Reads and writes the names of split GGUF files. */
#include "base/gguf_name.h"

#include <stdio.h>
#include <stdlib.h>

tn_gguf_name tn_gguf_name_of(const char *path) {
    const size_t length = strlen(path) - strlen(".gguf");
    const size_t numbers = strlen("-00001-of-00002");
    const char *at = length >= numbers ? path + length - numbers : "";
    const char *digits = "0123456789";
    if (at[0] == '-' && strspn(at + 1, digits) == 5 && strncmp(at + 6, "-of-", 4) == 0 &&
        strspn(at + 10, digits) == 5) {
        const int32_t number = (int32_t)strtol(at + 1, NULL, 10);
        const int32_t count = (int32_t)strtol(at + 10, NULL, 10);
        if (number >= 1 && number <= count) {
            return (tn_gguf_name){{path, length - numbers}, number, count, true};
        }
    }
    return (tn_gguf_name){{path, length}, 1, 1, false};
}

tn_path tn_gguf_sibling(tn_gguf_name name, int32_t number) {
    char numbers[32] = "";
    if (name.numbered) {
        snprintf(numbers, sizeof numbers, "-%05d-of-%05d", number, name.count);
    }
    tn_path out;
    snprintf(out.text, sizeof out.text, "%.*s%s.gguf", (int)name.stem.length, name.stem.data,
             numbers);
    return out;
}
