/* Turns the MODEL of a command line into a path, and that into a loaded model. */
#ifndef TN_CLI_MODEL_H
#define TN_CLI_MODEL_H

#include "hub/hub.h"

#define TN_MODEL_HELP                                                                              \
    "MODEL is a folder, a .gguf file, or a Hub name such as Qwen/Qwen3-0.6B,\n"                    \
    "org/name@revision or, for a GGUF file, org/name:Q4_K_M."

typedef struct tn_model_need {
    tn_hub_part parts;
    bool refresh;                  /* the newest commit, even if an older one is cached */
    bool takes_config;             /* a .json file will do */
    bool needs_tokenizer;          /* so weights without one are not worth downloading */
    const tine_load_options *load; /* NULL unless the model will be loaded */
} tn_model_need;

/* What is on the disk wins over a Hub name that is spelt the same. */
bool tn_model_is_on_hub(const char *model);
tine_status tn_model_locate(tn_path *out, const char *model, tn_model_need need, tine_error *error);

/* Fetches a Hub model, with its progress and notes on standard error. */
tine_status tn_model_download(tn_path *out, const char *name, tn_model_need need,
                              tine_error *error);

/* Asks for seeded weights, and says so, if there are no real ones. */
void tn_model_allow_bare_config(tine_load_options *options, const tine_model_info *info);

/* Shows the library's progress and warnings on standard error. */
tine_status tn_model_open(tine_model **out, const char *path, tine_load_options options,
                          tine_error *error);

#endif
