/* The profile: a JSON file of the choices measured for one model's shapes on one device. */
#ifndef TN_TUNE_PROFILE_H
#define TN_TUNE_PROFILE_H

#include "base/file.h"
#include "tune/keys.h"

/* A hash of the back ends' sources and how they were compiled. The build generates it. */
extern const char tn_kernel_build[];

typedef struct tn_profile {
    tn_path path;
    const char *backend;
    tn_device_info device;
    int32_t threads;
} tn_profile;

tine_status tn_profile_locate(tn_profile *out, const char *folder, const tn_engine *engine,
                              int32_t threads, tine_error *error);

/* Gives the keys what the file holds for them. A file that is missing, damaged or from another
 * build or device holds nothing. */
void tn_profile_load(tn_keys *keys, const tn_profile *profile, const tn_listener *listener);

/* Merges the unsaved keys into the file. An estimate never replaces a measurement. */
tine_status tn_profile_save(tn_keys *keys, const tn_profile *profile, double patience_seconds,
                            tine_error *error);

#endif
