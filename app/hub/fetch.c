/* Chooses the commit and the files that a request needs, and asks the network only for the rest. */
#include <stdio.h>
#include <sys/statvfs.h>

#include "hub/blob.h"
#include "hub/gguf.h"
#include "hub/hub.h"
#include "hub/modules.h"

#define MORE_TEMPLATES_FOLDER "additional_chat_templates/"

typedef enum file_need {
    ESSENTIAL, /* the part is useless without it */
    USUAL,     /* transformers asks for it too, so its cache has the file or marks its absence */
    RARE
} file_need;

static const struct {
    const char *name;
    tn_hub_part part;
    file_need need;
} small_files[] = {
    {"config.json", TN_HUB_CONFIG, ESSENTIAL},
    {"generation_config.json", TN_HUB_WEIGHTS, USUAL},
    {"hf_quant_config.json", TN_HUB_CONFIG, RARE},
    {"quantize_config.json", TN_HUB_CONFIG, RARE},
    {"modules.json", TN_HUB_CONFIG, RARE},
    {"sentence_bert_config.json", TN_HUB_CONFIG, RARE},
    {"sentence_roberta_config.json", TN_HUB_CONFIG, RARE},
    {"sentence_xlm-roberta_config.json", TN_HUB_CONFIG, RARE},
    {"config_sentence_transformers.json", TN_HUB_CONFIG, RARE},
    {"tokenizer_config.json", TN_HUB_TOKENIZER, USUAL},
    {"special_tokens_map.json", TN_HUB_TOKENIZER, USUAL},
    {"chat_template.jinja", TN_HUB_TOKENIZER, USUAL},
    {"chat_template.json", TN_HUB_TOKENIZER, RARE},
    {"tokenizer.json", TN_HUB_TOKENIZER, ESSENTIAL},
};

static const char *const processor_files[] = {"preprocessor_config.json", "processor_config.json"};

typedef struct fetch {
    const tn_hub_request *request;
    tn_cache cache;
    tn_path snapshot;
    tn_path gguf; /* the model's first file, if it is one */
    tn_listing listing;
    tn_http http;
} fetch;

static bool is_cached(const fetch *job, const tn_hub_file *file) {
    const int64_t size = tn_cache_file_size(job->snapshot.text, file->path);
    return tn_hub_is_inner_path(file->path) &&
           (job->request->refresh ? size == file->size : size >= 0);
}

static tine_status fetch_file(fetch *job, const tn_hub_file *file, tine_error *error) {
    if (is_cached(job, file)) {
        return TINE_OK;
    }
    const tine_status status = tn_blob_fetch(&job->cache, file, &job->http, job->request, error);
    if (status != TINE_OK) {
        tn_error_prefix(error, "%.200s", file->path);
    }
    return status;
}

static tine_status fetch_small_files(fetch *job, tine_error *error) {
    const tn_hub_part parts = job->request->parts;
    for (size_t i = 0; i < TN_COUNT(small_files); i++) {
        const tn_hub_file *file = tn_listing_find(&job->listing, small_files[i].name);
        if (file && (parts & small_files[i].part)) {
            TN_TRY(fetch_file(job, file, error));
        }
        /* A whole model can do without a tokenizer: it runs on token ids. */
        const bool needed = small_files[i].part == TN_HUB_CONFIG ? parts & TN_HUB_CONFIG
                                                                 : parts == small_files[i].part;
        if (!file && needed && small_files[i].need == ESSENTIAL) {
            return TN_FAIL(error, TINE_UNSUPPORTED, "the repository has no %s",
                           small_files[i].name);
        }
    }
    for (size_t i = 0; (parts & TN_HUB_TOKENIZER) && i < job->listing.count; i++) {
        const tn_str path = tn_str_of(job->listing.files[i].path);
        if (tn_str_starts_with(path, tn_str_of(MORE_TEMPLATES_FOLDER)) &&
            tn_str_ends_with(path, tn_str_of(".jinja"))) {
            TN_TRY(fetch_file(job, &job->listing.files[i], error));
        }
    }
    return TINE_OK;
}

/* Of each module's own folder: its settings, and its weights along with the model's. */
static tine_status fetch_module_files(fetch *job, tine_error *error) {
    const tn_hub_part parts = job->request->parts;
    const tn_json *modules =
        parts & TN_HUB_CONFIG ? tn_modules_read(&job->listing.arena, job->snapshot.text) : NULL;
    const bool weighty =
        modules && (parts & TN_HUB_WEIGHTS || tn_hub_has_weights(job->snapshot.text));
    for (size_t i = 0; modules && i < job->listing.count; i++) {
        const tn_hub_file *file = &job->listing.files[i];
        const tn_str path = tn_str_of(file->path);
        if (tn_modules_hold(modules, file->path) &&
            (tn_str_ends_with(path, tn_str_of("/config.json")) ||
             (weighty && tn_str_ends_with(path, tn_str_of("/" TN_HUB_SINGLE_FILE))))) {
            TN_TRY(fetch_file(job, file, error));
        }
    }
    return TINE_OK;
}

/* A cached model serves text without these, so it does not wait long for them. */
static tine_status fetch_processor_files(fetch *job, bool is_usable, tine_error *error) {
    tine_status status = TINE_OK;
    job->http.impatient = is_usable;
    for (size_t i = 0; status == TINE_OK && i < TN_COUNT(processor_files); i++) {
        const tn_hub_file *file = tn_listing_find(&job->listing, processor_files[i]);
        status = file ? fetch_file(job, file, error) : TINE_OK;
    }
    job->http.impatient = false;
    if (status != TINE_OK && is_usable) {
        tn_warn(job->http.listener,
                "%s will take no images: the cache lacks its processor's settings, and the Hub "
                "did not give them",
                job->request->name);
        return TINE_OK;
    }
    return status;
}

static tine_status check_room(const fetch *job, double bytes, tine_error *error) {
    struct statvfs disk;
    if (statvfs(job->cache.folder.text, &disk) != 0 || disk.f_blocks == 0) {
        return TINE_OK; /* unknown: a write will tell */
    }
    const double room = (double)disk.f_bavail * (double)disk.f_frsize;
    if (bytes > room) {
        return TN_FAIL(error, TINE_IO_ERROR,
                       "the weights need %.0f MB more, but %s has %.0f MB free; make room, or set "
                       "HF_HUB_CACHE to a folder on another disk",
                       bytes / 1e6, job->cache.root.text, room / 1e6);
    }
    return TINE_OK;
}

static tine_status fetch_weight_files(fetch *job, const char *const *names, size_t count,
                                      tine_error *error) {
    bool complete = true;
    double missing_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        const tn_hub_file *file = tn_listing_find(&job->listing, names[i]);
        if (!file) {
            return TN_FAIL(error, TINE_BAD_FILE, "%s names %.200s, which the repository lacks",
                           job->gguf.text[0] ? "the split set" : TN_HUB_INDEX_FILE, names[i]);
        }
        if (!is_cached(job, file)) {
            complete = false;
            missing_bytes += (double)tn_blob_missing_bytes(&job->cache, file);
        }
    }
    if (!complete && !(job->request->parts & TN_HUB_WEIGHTS)) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "a GGUF file has its config and tokenizer inside it; `tine pull` fetches "
                       "the %.0f MB",
                       missing_bytes / 1e6);
    }
    if (!complete && !job->gguf.text[0] && job->request->approve) {
        TN_TRY(job->request->approve(job->snapshot.text, job->request->user, error));
    }
    TN_TRY(check_room(job, missing_bytes, error));
    for (size_t i = 0; i < count; i++) {
        TN_TRY(fetch_file(job, tn_listing_find(&job->listing, names[i]), error));
    }
    return TINE_OK;
}

static tine_status fetch_weights(fetch *job, tine_error *error) {
    if (tn_listing_find(&job->listing, TN_HUB_SINGLE_FILE)) {
        return fetch_weight_files(job, (const char *[]){TN_HUB_SINGLE_FILE}, 1, error);
    }
    const tn_hub_file *index = tn_listing_find(&job->listing, TN_HUB_INDEX_FILE);
    if (!index) {
        return TN_FAIL(error, TINE_UNSUPPORTED,
                       "the repository has neither " TN_HUB_SINGLE_FILE " nor " TN_HUB_INDEX_FILE
                       ", and Tine reads only safetensors and GGUF weights");
    }
    TN_TRY(fetch_file(job, index, error));
    const char **shards = NULL;
    size_t count = 0;
    TN_TRY(tn_cache_shards(&shards, &count, &job->listing.arena, job->snapshot.text, error));
    return fetch_weight_files(job, shards, count, error);
}

static tine_status fetch_gguf(fetch *job, tine_error *error) {
    const tn_hub_file *first = NULL;
    TN_TRY(tn_gguf_pick(&first, &job->listing, job->cache.name.tag, error));
    TN_TRY(tn_path_join(&job->gguf, job->snapshot.text, first->path, error));
    const tn_gguf_name name = tn_gguf_name_of(first->path);
    const size_t count = TN_MIN((size_t)name.count, job->listing.count + 1); /* so one is lacking */
    const char **names = tn_arena_alloc(&job->listing.arena, count, sizeof *names);
    for (size_t i = 0; i < count; i++) {
        const tn_path path = tn_gguf_sibling(name, (int32_t)i + 1);
        if (!names ||
            !(names[i] = tn_arena_copy(&job->listing.arena, path.text, strlen(path.text)))) {
            return TN_FAIL_MEMORY(error);
        }
    }
    return fetch_weight_files(job, names, count, error);
}

/* Looks among the files that another program may have fetched, with no listing. */
static bool find_cached_gguf(fetch *job) {
    const char *snapshot = job->snapshot.text;
    const char *tag = job->cache.name.tag;
    tn_listing cached = {0};
    const tn_hub_file *first = NULL;
    const bool found = (tag[0] || !tn_hub_has_weights(snapshot)) &&
                       tn_gguf_list_cached(&cached, snapshot, NULL) == TINE_OK &&
                       tn_gguf_pick(&first, &cached, tag, NULL) == TINE_OK &&
                       tn_gguf_cached_bytes(snapshot, first->path) >= 0 &&
                       tn_path_join(&job->gguf, snapshot, first->path, NULL) == TINE_OK;
    tn_listing_free(&cached);
    return found;
}

/* Whether a file is cached, or marked as one that the commit lacks. */
static bool is_settled(const fetch *job, const char *name) {
    char marker[128];
    snprintf(marker, sizeof marker, ".no_exist/%s/%s", job->cache.commit, name);
    return tn_cache_file_size(job->snapshot.text, name) >= 0 ||
           tn_cache_file_size(job->cache.folder.text, marker) >= 0;
}

/* A program that wanted only the model's text or hidden states leaves out the files of its task. */
static bool snapshot_covers_task(const fetch *job) {
    const char *snapshot = job->snapshot.text;
    tn_arena arena = {0};
    const tn_json *config = NULL;
    tn_json_load_optional(&config, &arena, snapshot, "config.json", NULL);
    const bool sees = !tn_config_has_vision(config) ||
                      (is_settled(job, processor_files[0]) && is_settled(job, processor_files[1]));
    const tn_json *modules = tn_modules_read(&arena, snapshot);
    const bool pools = modules
                           ? is_settled(job, "sentence_bert_config.json") &&
                                 is_settled(job, "config_sentence_transformers.json") &&
                                 tn_modules_are_cached(modules, snapshot)
                           : !tn_config_may_have_modules(config) || is_settled(job, "modules.json");
    tn_arena_free(&arena);
    return sees && (pools || !(job->request->parts & TN_HUB_CONFIG));
}

/* Whether the snapshot has the request's files up to a need, judged with no listing. */
static bool snapshot_covers(const fetch *job, file_need need) {
    const tn_hub_part parts = job->request->parts;
    for (size_t i = 0; i < TN_COUNT(small_files); i++) {
        const char *name = small_files[i].name;
        const bool settled = small_files[i].need == ESSENTIAL
                                 ? tn_cache_file_size(job->snapshot.text, name) >= 0
                                 : is_settled(job, name);
        if ((parts & small_files[i].part) && small_files[i].need <= need && !settled) {
            return false;
        }
    }
    return !(parts & TN_HUB_WEIGHTS) || tn_hub_has_weights(job->snapshot.text);
}

static tine_status fetch_all_but_weights(fetch *job, tine_error *error) {
    const bool is_usable = !job->request->refresh && snapshot_covers(job, ESSENTIAL);
    TN_TRY(fetch_small_files(job, error));
    TN_TRY(fetch_module_files(job, error));
    return fetch_processor_files(job, is_usable, error);
}

static tine_status fetch_listed(fetch *job, bool listing_is_new, tine_error *error) {
    const tn_listing *listing = &job->listing;
    const bool is_gguf = job->cache.name.tag[0] || (tn_gguf_has_models(listing) &&
                                                    !tn_listing_find(listing, TN_HUB_SINGLE_FILE) &&
                                                    !tn_listing_find(listing, TN_HUB_INDEX_FILE));
    TN_TRY((is_gguf ? fetch_gguf : fetch_all_but_weights)(job, error));
    if (listing_is_new) {
        tn_listing_save(listing, &job->cache);
    }
    return !is_gguf && job->request->parts & TN_HUB_WEIGHTS ? fetch_weights(job, error) : TINE_OK;
}

/* Another program may have filled the snapshot and left no listing. If it looks usable, but might
 * lack a chat template, say, then one short request finds out. */
static tine_status fetch_unlisted(fetch *job, tine_error *error) {
    if (!job->request->refresh && find_cached_gguf(job)) {
        return TINE_OK;
    }
    const bool usable =
        !job->request->refresh && !job->cache.name.tag[0] && snapshot_covers(job, ESSENTIAL);
    if (usable && snapshot_covers(job, USUAL) && snapshot_covers_task(job)) {
        return TINE_OK;
    }
    job->http.impatient = usable;
    const tine_status status = tn_listing_download(&job->listing, &job->cache, &job->http, error);
    job->http.impatient = false;
    if (status != TINE_OK && usable) {
        tn_warn(job->http.listener,
                "using the cached files of %s, though the Hub could not be asked if there are more",
                job->request->name);
        return TINE_OK;
    }
    TN_TRY(status);
    return fetch_listed(job, true, error);
}

static tine_status fetch_commit(fetch *job, tine_error *error) {
    tn_cache *cache = &job->cache;
    const bool names_commit = strcmp(cache->commit, cache->name.revision) == 0;
    const bool resolves = !cache->commit[0] || (job->request->refresh && !names_commit);
    if (resolves) {
        TN_TRY(tn_listing_resolve(cache, &job->http, error));
    }
    TN_TRY(tn_cache_path(&job->snapshot, cache, error, "snapshots/%s", cache->commit));
    TN_TRY(tn_listing_load(&job->listing, cache) ? fetch_listed(job, false, error)
                                                 : fetch_unlisted(job, error));
    /* The ref moves last, so that a refresh that fails leaves the older commit in use. */
    return resolves ? tn_cache_save_ref(cache, error) : TINE_OK;
}

tine_status tn_hub_fetch(tn_path *out, const tn_hub_request *request, tine_error *error) {
    const tn_listener listener = {.on_warning = request->on_note, .user = request->user};
    fetch job = {.request = request, .http.listener = &listener};
    TN_TRY(tn_cache_open(&job.cache, request->name, error));
    const tine_status status = fetch_commit(&job, error);
    tn_listing_free(&job.listing);
    tn_http_close(&job.http);
    if (status != TINE_OK) {
        tn_error_prefix(error,
                        job.cache.commit[0] || request->refresh
                            ? "%s"
                            : "%s is no local folder, and is not cached",
                        request->name);
        return status;
    }
    *out = job.gguf.text[0] ? job.gguf : job.snapshot;
    return TINE_OK;
}
