/* The start of a test program that takes a device: PROGRAM DEVICE [TEST_NAME_PATTERN]. */
#ifndef TN_TESTS_DEVICE_TEST_H
#define TN_TESTS_DEVICE_TEST_H

#include <stdio.h>

#include "support/rig.h"
#include "support/unit.h"

/* Exits, with CTest's code for a skip, if this machine lacks the device. */
static inline tine_device device_under_test(int argc, char **argv) {
    const tine_device device = argc > 1 ? rig_device_named(argv[1]) : TINE_DEVICE_AUTO;
    if (device == TINE_DEVICE_AUTO) {
        fprintf(stderr, "usage: %s ref|cpu|cuda [PATTERN]\n", argv[0]);
        exit(2);
    }
    if (argc > 2) {
        cmocka_set_test_filter(argv[2]);
    }
    test_rig probe;
    tine_error error;
    const tine_status status = rig_open(&probe, device, NULL, 1, &error);
    rig_close(&probe);
    if (status != TINE_OK) {
        printf("%s: %s\n", argv[1], error.message);
        exit(status == TINE_UNSUPPORTED ? 77 : 1);
    }
    return device;
}

#endif
