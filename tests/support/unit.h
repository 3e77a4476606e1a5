/* cmocka, after the headers that it needs. */
#ifndef TN_TESTS_UNIT_H
#define TN_TESTS_UNIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "tine.h"

#define TEST(name) static void name(void **state __attribute__((unused)))

/* Like assert_true, but analysers see that it does not return. */
#define require(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fail_msg("%s", #condition);                                                            \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

/* For a call that reports to a tine_error named `error`. */
#define require_ok(call)                                                                           \
    do {                                                                                           \
        if ((call) != TINE_OK) {                                                                   \
            fail_msg("%s: %s", #call, error.message);                                              \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        if (!strstr((text), (part))) {                                                             \
            fail_msg("\"%s\" lacks \"%s\"", (text), (part));                                       \
        }                                                                                          \
    } while (0)

#endif
