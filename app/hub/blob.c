/* Downloads into blobs/HASH.incomplete under the blob's lock, verifies it, and renames it. */
#include "hub/blob.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MOST_DOWNLOADS = 2,
    READ_BYTES = 64 << 10
};

typedef struct download {
    const tn_cache *cache;
    const tn_hub_file *file;
    const char *hash;
    tn_http *http;
    const tn_hub_request *request;
    tn_path partial_path;
    int partial;
} download;

static int64_t stored_bytes(const tn_cache *cache, const char *hash, const char *suffix) {
    char name[128];
    snprintf(name, sizeof name, "blobs/%s%s", hash, suffix);
    return tn_cache_file_size(cache->folder.text, name);
}

int64_t tn_blob_missing_bytes(const tn_cache *cache, const tn_hub_file *file) {
    const char *hash = tn_hub_file_hash(file);
    if (!hash || stored_bytes(cache, hash, "") == file->size) {
        return 0;
    }
    const int64_t begun = stored_bytes(cache, hash, ".incomplete");
    return file->size - TN_MIN(TN_MAX(begun, 0), file->size);
}

static tine_status store(int64_t offset, tn_str bytes, void *user, tine_error *error) {
    const download *job = user;
    while (bytes.length > 0) {
        const ssize_t written = pwrite(job->partial, bytes.data, bytes.length, offset);
        if (written < 0) {
            return tn_fail_with_errno(job->partial_path.text, error);
        }
        offset += written;
        bytes = tn_str_after(bytes, (size_t)written);
    }
    job->request->on_progress(job->file->path, offset, job->file->size, job->request->user);
    return TINE_OK;
}

static tine_status complete_partial(download *job, tine_error *error) {
    const int64_t begun = lseek(job->partial, 0, SEEK_END);
    if (begun >= job->file->size) {
        return TINE_OK;
    }
    tn_buffer path = {0};
    tn_buffer_printf(&path, "%s/resolve/%s/", job->cache->name.repository, job->cache->commit);
    tn_http_escape(&path, job->file->path, "/");
    tn_http_transfer transfer = {
        .path = &path, .sink = store, .user = job, .size = job->file->size, .received = begun};
    const tine_status status = tn_http_get(job->http, &transfer, error);
    tn_buffer_free(&path);
    return status;
}

/* Hashes what is on the disk, so that earlier tries and other writers are checked as well. */
static tine_status verify_partial(bool *intact, const download *job, tine_error *error) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    const bool in_lfs = job->file->lfs_hash != NULL;
    bool hashed = context && EVP_DigestInit_ex(context, in_lfs ? EVP_sha256() : EVP_sha1(), NULL);
    char block[READ_BYTES];
    if (hashed && !in_lfs) { /* git hashes a header and its NUL first */
        const int length = snprintf(block, sizeof block, "blob %lld", (long long)job->file->size);
        hashed = EVP_DigestUpdate(context, block, (size_t)length + 1);
    }
    ssize_t length = 0;
    for (off_t at = 0; hashed && (length = pread(job->partial, block, sizeof block, at)) > 0;
         at += length) {
        hashed = EVP_DigestUpdate(context, block, (size_t)length);
    }
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned digest_length = 0;
    hashed = hashed && length == 0 && EVP_DigestFinal_ex(context, digest, &digest_length);
    EVP_MD_CTX_free(context);
    if (!hashed) {
        return TN_FAIL(error, TINE_IO_ERROR, "%s cannot be hashed", job->partial_path.text);
    }
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < digest_length; i++) {
        snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    }
    *intact = strcmp(digits, job->hash) == 0;
    return TINE_OK;
}

static tine_status download_verified(download *job, const char *blob, tine_error *error) {
    for (int downloads = 1;; downloads++) {
        bool intact = false;
        TN_TRY(complete_partial(job, error));
        TN_TRY(verify_partial(&intact, job, error));
        if (intact) {
            const bool kept = fsync(job->partial) == 0 && rename(job->partial_path.text, blob) == 0;
            return kept ? TINE_OK : tn_fail_with_errno(blob, error);
        }
        if (ftruncate(job->partial, 0) != 0) {
            return tn_fail_with_errno(job->partial_path.text, error);
        }
        if (downloads == MOST_DOWNLOADS) {
            return TN_FAIL(error, TINE_BAD_FILE, "the download does not match its checksum, %s",
                           job->hash);
        }
        tn_warn(job->http->listener, "%s does not match its checksum; downloading it again",
                job->file->path);
    }
}

/* A failure keeps the bytes that came, for the next run to resume from. */
static tine_status download_if_missing(download *job, tine_error *error) {
    if (stored_bytes(job->cache, job->hash, "") == job->file->size) {
        return TINE_OK;
    }
    tn_path blob;
    TN_TRY(tn_cache_path(&blob, job->cache, error, "blobs/%s", job->hash));
    TN_TRY(tn_cache_path(&job->partial_path, job->cache, error, "blobs/%s.incomplete", job->hash));
    job->partial = open(job->partial_path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (job->partial < 0) {
        return tn_fail_with_errno(job->partial_path.text, error);
    }
    const tine_status status = download_verified(job, blob.text, error);
    if (status != TINE_OK && lseek(job->partial, 0, SEEK_END) == 0) {
        unlink(job->partial_path.text);
    }
    close(job->partial);
    return status;
}

/* On a file system without locks the download goes ahead, as its checksum still guards it. */
static tine_status take_lock(int *lock, const download *job, tine_error *error) {
    char name[sizeof job->cache->name.folder + 128];
    snprintf(name, sizeof name, ".locks/%s/%s.lock", job->cache->name.folder, job->hash);
    tn_path path;
    TN_TRY(tn_path_join(&path, job->cache->root.text, name, error));
    *lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (*lock < 0) {
        return tn_fail_with_errno(path.text, error);
    }
    if (flock(*lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        tn_warn(job->http->listener, "waiting for another download of %s", job->file->path);
        flock(*lock, LOCK_EX);
    }
    return TINE_OK;
}

tine_status tn_blob_fetch(const tn_cache *cache, const tn_hub_file *file, tn_http *http,
                          const tn_hub_request *request, tine_error *error) {
    download job = {.cache = cache,
                    .file = file,
                    .hash = tn_hub_file_hash(file),
                    .http = http,
                    .request = request};
    if (!tn_hub_is_inner_path(file->path)) {
        return TN_FAIL(error, TINE_BAD_FILE, "this name would leave the model's folder");
    }
    if (!job.hash) {
        const bool hidden = file->lfs_hash && file->lfs_hash[0] == '*';
        return hidden ? tn_http_fail_gated(http, error)
                      : TN_FAIL(error, TINE_BAD_FILE, "the Hub lists no valid hash for it");
    }
    int lock = -1;
    TN_TRY(tn_cache_prepare(cache, error));
    TN_TRY(take_lock(&lock, &job, error));
    const tine_status status = download_if_missing(&job, error);
    close(lock);
    TN_TRY(status);
    return tn_cache_link(cache, file->path, job.hash, error);
}
