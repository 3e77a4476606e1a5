/* Drives libcurl, decides what is worth another try, and words the Hub's refusals. */
#include "hub/http.h"

#include <curl/curl.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

enum {
    MOST_FRUITLESS_TRIES = 5,
    FIRST_PAUSE_MS = 250,
    LONGEST_PAUSE_MS = 60000,
    CONNECT_MS = 15000,
    IMPATIENT_MS = 2000,
    MOST_REDIRECTS = 10,
    RECEIVE_BYTES = 512 << 10,
};

/* What one try heard from the last server in its chain of redirects. */
typedef struct response {
    long code;
    int64_t offset; /* of the body's next byte */
    char error_code[64];
    char error_message[300];
} response;

typedef struct attempt {
    tn_http_transfer *transfer;
    response response;
    CURLcode result;
    tine_status sink_status;
    tine_error *error;
    char curl_message[CURL_ERROR_SIZE];
} attempt;

void tn_http_escape(tn_buffer *out, const char *text, const char *kept) {
    while (*text) {
        const size_t length = strcspn(text, kept);
        char *escaped = length ? curl_easy_escape(NULL, text, (int)length) : NULL;
        out->failed |= length && !escaped;
        const size_t kept_length = strspn(text + length, kept);
        tn_buffer_printf(out, "%s%.*s", escaped ? escaped : "", (int)kept_length, text + length);
        curl_free(escaped);
        text += length + kept_length;
    }
}

static const char *header_value(const char *line, const char *name) {
    const size_t length = strlen(name);
    return strncasecmp(line, name, length) == 0 ? line + length + strspn(line + length, " ") : NULL;
}

/* Only the query of `<URL>; rel="next"` is kept, so that paging never leaves the endpoint. */
static void read_next_page(tn_http_transfer *transfer, const char *links) {
    const char *relation = strstr(links, "rel=\"next\"");
    const char *url = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    const char *query = url ? strchr(url, '?') : NULL;
    if (query) {
        snprintf(transfer->next_query, sizeof transfer->next_query, "%.*s",
                 (int)strcspn(query, ">"), query);
    }
}

static size_t on_header(char *data, size_t size, size_t count, void *user) {
    attempt *current = user;
    response *heard = &current->response;
    char line[4096];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), data);
    line[strcspn(line, "\r\n")] = '\0';
    const char *value = NULL;
    if (header_value(line, "HTTP/")) {
        *heard = (response){.code = strtol(line + strcspn(line, " "), NULL, 10)};
        current->transfer->next_query[0] = '\0';
    } else if ((value = header_value(line, "Content-Range: bytes")) && heard->code == 206) {
        heard->offset = strtoll(value, NULL, 10);
    } else if ((value = header_value(line, "X-Error-Code:"))) {
        snprintf(heard->error_code, sizeof heard->error_code, "%s", value);
    } else if ((value = header_value(line, "X-Error-Message:"))) {
        snprintf(heard->error_message, sizeof heard->error_message, ": %s", value);
    } else if ((value = header_value(line, "Link:"))) {
        read_next_page(current->transfer, value);
    }
    return size * count;
}

static bool has_content(const response *heard) {
    return heard->code == 200 || heard->code == 206;
}

/* A server that ignores Range answers 200, and its bytes then start again at offset 0. */
static size_t on_body(char *data, size_t size, size_t count, void *user) {
    attempt *current = user;
    tn_http_transfer *transfer = current->transfer;
    const tn_str bytes = {data, size * count};
    const int64_t offset = current->response.offset;
    if (!has_content(&current->response)) {
        return 0; /* the headers have said why */
    }
    if (offset < 0 || offset > transfer->received ||
        (transfer->size > 0 && (int64_t)bytes.length > transfer->size - offset)) {
        current->sink_status = TN_FAIL(current->error, TINE_IO_ERROR,
                                       "the server sent other bytes than were asked for");
        return 0;
    }
    current->sink_status = transfer->sink(offset, bytes, transfer->user, current->error);
    if (current->sink_status != TINE_OK) {
        return 0;
    }
    current->response.offset += (int64_t)bytes.length;
    transfer->received = TN_MAX(transfer->received, current->response.offset);
    return bytes.length;
}

/* libcurl sends the token to the first host, port and scheme only. */
static void configure(CURL *curl, const tn_hub_settings *settings) {
    const bool secure = strncmp(settings->endpoint.text, "https:", 6) == 0;
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR, secure ? "https" : "https,http");
#else
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS,
                     (long)(CURLPROTO_HTTPS | (secure ? 0 : CURLPROTO_HTTP)));
#endif
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MOST_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "tine/" TINE_VERSION);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, (long)CONNECT_MS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, settings->stall_seconds);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    if (settings->token[0]) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings->token);
    }
    if (settings->ca_file) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_file);
    }
    if (settings->ca_folder) {
        curl_easy_setopt(curl, CURLOPT_CAPATH, settings->ca_folder);
    }
}

static tine_status open_once(tn_http *http, tine_error *error) {
    if (http->curl) {
        return TINE_OK;
    }
    TN_TRY(tn_hub_settings_read(&http->settings, error));
    if (http->settings.offline) {
        return TN_FAIL(error, TINE_IO_ERROR, "a download is needed, but HF_HUB_OFFLINE is set");
    }
    http->curl = curl_easy_init();
    if (!http->curl) {
        return TN_FAIL_MEMORY(error);
    }
    configure(http->curl, &http->settings);
    return TINE_OK;
}

void tn_http_close(tn_http *http) {
    curl_easy_cleanup(http->curl);
    http->curl = NULL;
}

static const char *token_advice(const tn_http *http) {
    return http->settings.token[0] ? "check that your token is valid and may read it"
                                   : "set HF_TOKEN to a token that may read it";
}

tine_status tn_http_fail_gated(const tn_http *http, tine_error *error) {
    return TN_FAIL(error, TINE_IO_ERROR,
                   "this model is gated: accept its terms on its page on the Hub, and %s",
                   token_advice(http));
}

/* The Hub answers 401 to a stranger who asks for a model that does not exist. */
static tine_status fail_with_code(const tn_http *http, const response *heard, tine_error *error) {
    if (strcmp(heard->error_code, "GatedRepo") == 0) {
        return tn_http_fail_gated(http, error);
    }
    if (strcmp(heard->error_code, "RevisionNotFound") == 0) {
        return TN_FAIL(error, TINE_IO_ERROR,
                       "the Hub has no such revision; `tine pull` fetches the newest");
    }
    if (heard->code == 401 || heard->code == 403 || heard->code == 404) {
        return TN_FAIL(error, TINE_IO_ERROR,
                       "not found, or not allowed (HTTP %ld%s). Check the name; if the model is "
                       "private or gated, %s",
                       heard->code, heard->error_message, token_advice(http));
    }
    return TN_FAIL(error, TINE_IO_ERROR, "the server answered HTTP %ld%s", heard->code,
                   heard->error_message);
}

static tine_status try_once(tn_http *http, attempt *current, tine_error *error) {
    tn_http_transfer *transfer = current->transfer;
    char range[32];
    snprintf(range, sizeof range, "%lld-", (long long)transfer->received);
    curl_easy_setopt(http->curl, CURLOPT_RANGE,
                     transfer->size && transfer->received ? range : NULL);
    curl_easy_setopt(http->curl, CURLOPT_TIMEOUT_MS, http->impatient ? (long)IMPATIENT_MS : 0L);
    curl_easy_setopt(http->curl, CURLOPT_HEADERDATA, current);
    curl_easy_setopt(http->curl, CURLOPT_WRITEDATA, current);
    curl_easy_setopt(http->curl, CURLOPT_ERRORBUFFER, current->curl_message);
    current->result = curl_easy_perform(http->curl);
    curl_easy_setopt(http->curl, CURLOPT_ERRORBUFFER, NULL);
    http->reached |= current->response.code != 0;
    TN_TRY(current->sink_status);
    if (current->result != CURLE_OK && current->result != CURLE_WRITE_ERROR) {
        return TN_FAIL(error, TINE_IO_ERROR, "the download failed: %s",
                       current->curl_message[0] ? current->curl_message
                                                : curl_easy_strerror(current->result));
    }
    if (!has_content(&current->response)) {
        return fail_with_code(http, &current->response, error);
    }
    if (transfer->received < transfer->size) {
        return TN_FAIL(error, TINE_IO_ERROR, "the download ended after %lld of %lld bytes",
                       (long long)transfer->received, (long long)transfer->size);
    }
    return TINE_OK;
}

static bool may_pass(const tn_http *http, const attempt *failed) {
    const long code = failed->response.code;
    if (http->impatient || failed->sink_status != TINE_OK) {
        return false;
    }
    if (code >= 400) {
        return code == 408 || code == 429 || code >= 500;
    }
    switch (failed->result) {
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_OPERATION_TIMEDOUT:
        return http->reached; /* with no network at all, say so at once */
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
        return true;
    default:
        return failed->result == CURLE_OK && has_content(&failed->response); /* a short body */
    }
}

static void pause_before_retry(tn_http *http, int fruitless_tries, const tine_error *cause) {
    curl_off_t asked_seconds = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RETRY_AFTER, &asked_seconds);
    const long asked = (long)TN_MIN(TN_MAX(asked_seconds, 0), LONGEST_PAUSE_MS / 1000) * 1000;
    const long usual = fruitless_tries ? (long)FIRST_PAUSE_MS << (fruitless_tries - 1) : 0;
    const long pause = TN_MAX(asked, usual);
    tn_warn(http->listener, "%s; trying again", cause->message);
    nanosleep(&(struct timespec){pause / 1000, pause % 1000 * 1000000}, NULL);
}

tine_status tn_http_get(tn_http *http, tn_http_transfer *transfer, tine_error *error) {
    TN_TRY(open_once(http, error));
    tn_buffer url = {0};
    tn_buffer_printf(&url, "%s/%s", http->settings.endpoint.text,
                     tn_buffer_str(transfer->path).data);
    const bool named = !url.failed && !transfer->path->failed &&
                       curl_easy_setopt(http->curl, CURLOPT_URL, url.data) == CURLE_OK;
    tn_buffer_free(&url);
    if (!named) {
        return TN_FAIL_MEMORY(error);
    }
    for (int fruitless_tries = 0;;) {
        const int64_t before = transfer->received;
        attempt current = {.transfer = transfer, .error = error};
        const tine_status status = try_once(http, &current, error);
        fruitless_tries = transfer->size && transfer->received > before ? 0 : fruitless_tries + 1;
        if (status == TINE_OK || !may_pass(http, &current) ||
            fruitless_tries == MOST_FRUITLESS_TRIES) {
            return status;
        }
        pause_before_retry(http, fruitless_tries, error);
    }
}
