/* Opens the port, and checks each request's Host, Origin and key. */
#include "server/access.h"

#include <arpa/inet.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <strings.h>

static bool is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET) {
        const struct sockaddr_in *four = (const void *)address;
        return ntohl(four->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    }
    const struct sockaddr_in6 *six = (const void *)address;
    return address->sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&six->sin6_addr);
}

static void describe_address(tn_access *access, evutil_socket_t socket) {
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof address;
    char host[64] = "";
    char port[8] = "";
    getsockname(socket, (struct sockaddr *)&address, &length);
    getnameinfo((struct sockaddr *)&address, length, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(access->url, sizeof access->url,
             address.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

/* With no descriptor left, the sweep that follows closes idle connections. */
static void pass_over_failed_accept(struct evconnlistener *listener, void *user) {
    (void)listener;
    (void)user;
}

static tine_status listen_on(tn_access *access, struct event_base *base, struct evhttp *http,
                             const struct addrinfo *address, tine_error *error) {
    const tn_server_options *options = access->options;
    access->is_loopback = is_loopback(address->ai_addr);
    if (!access->is_loopback && access->keys.count == 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT,
                       "other machines can reach %.200s, so an API key is needed: give --api-key, "
                       "--api-key-file or " TN_KEY_VARIABLE,
                       options->host);
    }
    const unsigned flags = LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_CLOSE_ON_FREE;
    struct evconnlistener *listener = evconnlistener_new_bind(
        base, NULL, NULL, flags, SOMAXCONN, address->ai_addr, (int)address->ai_addrlen);
    if (!listener) {
        return TN_FAIL(error, TINE_IO_ERROR, "cannot listen on %.200s, port %d: %s", options->host,
                       options->port, strerror(errno));
    }
    if (!evhttp_bind_listener(http, listener)) {
        evconnlistener_free(listener);
        return TN_FAIL_MEMORY(error);
    }
    evconnlistener_set_error_cb(listener, pass_over_failed_accept);
    /* Accepted sockets inherit this. Without it a token would wait for the last one's ACK. */
    const int on = 1;
    setsockopt(evconnlistener_get_fd(listener), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    describe_address(access, evconnlistener_get_fd(listener));
    return TINE_OK;
}

tine_status tn_access_listen(tn_access *out, struct event_base *base, struct evhttp *http,
                             const tn_server_options *options, tine_error *error) {
    *out = (tn_access){.options = options};
    TN_TRY(tn_api_keys_gather(&out->keys, options, error));
    char port[16];
    snprintf(port, sizeof port, "%d", options->port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses = NULL;
    const int failure = getaddrinfo(options->host, port, &hints, &addresses);
    if (failure != 0) {
        return TN_FAIL(error, TINE_INVALID_ARGUMENT, "--host \"%.200s\": %s", options->host,
                       gai_strerror(failure));
    }
    const struct addrinfo *chosen = addresses; /* IPv4 if the name has it, as every client does */
    while (chosen->ai_family != AF_INET && chosen->ai_next) {
        chosen = chosen->ai_next;
    }
    const tine_status status = listen_on(out, base, http, chosen, error);
    freeaddrinfo(addresses);
    return status;
}

static bool same_text(tn_str a, tn_str b) {
    return a.length == b.length && strncasecmp(a.data, b.data, a.length) == 0;
}

/* An IPv6 address keeps its brackets. */
static tn_str without_port(const char *authority) {
    const char *colon = strrchr(authority, ':');
    const bool has_port = colon && colon[1 + strspn(colon + 1, "0123456789")] == '\0';
    return has_port ? (tn_str){authority, (size_t)(colon - authority)} : tn_str_of(authority);
}

/* The check is against names that an attacker's DNS points here, so a bare address is safe. */
static bool is_own_address(const tn_access *access, tn_str host) {
    char text[64];
    struct sockaddr_storage address;
    int length = sizeof address;
    return snprintf(text, sizeof text, "%.*s", TN_STR_ARGS(host)) < (int)sizeof text &&
           evutil_parse_sockaddr_port(text, (struct sockaddr *)&address, &length) == 0 &&
           (!access->is_loopback || is_loopback((struct sockaddr *)&address));
}

static bool is_allowed_host(const tn_access *access, const char *authority) {
    const tn_str host = without_port(authority);
    bool allowed = same_text(host, tn_str_of("localhost")) ||
                   same_text(host, tn_str_of(access->options->host)) ||
                   is_own_address(access, host);
    const tn_words listed = access->options->allowed_hosts;
    for (size_t i = 0; i < listed.count; i++) {
        allowed = allowed || strcmp(listed.items[i], "*") == 0 ||
                  same_text(host, without_port(listed.items[i]));
    }
    return allowed;
}

static bool is_listed_origin(const tn_access *access, const char *origin) {
    const tn_words listed = access->options->allowed_origins;
    for (size_t i = 0; i < listed.count; i++) {
        tn_str entry = tn_str_of(listed.items[i]);
        entry.length -= tn_str_ends_with(entry, tn_str_of("/")); /* as an address bar shows it */
        if (tn_str_is(entry, "*") || same_text(entry, tn_str_of(origin))) {
            return true;
        }
    }
    return false;
}

static bool is_own_origin(const char *origin, const char *host) {
    const char *scheme = "http://";
    return host && strncmp(origin, scheme, strlen(scheme)) == 0 &&
           strcasecmp(origin + strlen(scheme), host) == 0;
}

static const char *header_of(struct evhttp_request *request, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

bool tn_access_check_site(tn_call *call, const tn_access *access, struct evhttp_request *request) {
    const char *host = header_of(request, "Host");
    if (host && !is_allowed_host(access, host)) {
        return TN_REFUSE(call, TN_HTTP_FORBIDDEN, "host_not_allowed", NULL,
                         "the host \"%.200s\" is not allowed; --allow-host would list it", host);
    }
    const char *origin = header_of(request, "Origin");
    if (!origin || is_own_origin(origin, host)) {
        return true;
    }
    if (!is_listed_origin(access, origin)) {
        return TN_REFUSE(call, TN_HTTP_FORBIDDEN, "origin_not_allowed", NULL,
                         "the origin \"%.200s\" is not allowed; --allow-origin would list it",
                         origin);
    }
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Access-Control-Allow-Origin", origin);
    evhttp_add_header(headers, "Access-Control-Expose-Headers", "Retry-After");
    evhttp_add_header(headers, "Vary", "Origin");
    return true;
}

void tn_access_allow_preflight(struct evhttp_request *request) {
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    const char *wanted = header_of(request, "Access-Control-Request-Headers");
    if (wanted) {
        evhttp_add_header(headers, "Access-Control-Allow-Headers", wanted);
    }
    evhttp_add_header(headers, "Access-Control-Allow-Methods", "GET, POST");
    evhttp_add_header(headers, "Access-Control-Max-Age", "600");
}

bool tn_access_check_key(size_t *key_number, tn_call *call, const tn_access *access,
                         struct evhttp_request *request) {
    *key_number = 0;
    if (access->keys.count == 0) {
        return true;
    }
    const char *scheme = "Bearer ";
    const char *bearer = header_of(request, "Authorization");
    if (bearer && strncasecmp(bearer, scheme, strlen(scheme)) == 0) {
        bearer += strlen(scheme);
        *key_number = tn_api_keys_find(&access->keys, tn_str_of(bearer + strspn(bearer, " ")));
    }
    const char *plain = header_of(request, "X-Api-Key");
    if (plain && *key_number == 0) {
        *key_number = tn_api_keys_find(&access->keys, tn_str_of(plain));
    }
    return *key_number > 0 ||
           TN_REFUSE(call, TN_HTTP_UNAUTHORIZED, "invalid_api_key", NULL,
                     "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"");
}
