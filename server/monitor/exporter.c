/* Serves /metrics with libmicrohttpd. Every callback here runs on that library's one thread, so nothing is
 * locked. The port has no authentication, so clients must not be able to load the head or to shut a scraper
 * out: the page is cached, and a new connection displaces the oldest one when there are too many. */
#include "server/monitor/exporter.h"

#include <microhttpd.h>

#include "common/log.h"
#include "server/client.h"
#include "server/monitor/metrics.h"

#define CLIENT_LIMIT 32U
#define CLIENT_IDLE_S 10U
#define CLIENT_BYTES ((size_t)8192) /* The library keeps a request and its reply's header in this much. */
#define STATUS_TIMEOUT_S 5

/* A page is served again for this long, or for this many times what it took to make if that is longer. */
#define PAGE_LIFE_S 0.25
#define PAGE_LIFE_FACTOR 20

struct dsp_exporter {
    struct dsp_target head;
    struct MHD_Daemon *server;
    char *page; /* This is NULL if the head gave no status. */
    double page_until_s;
    struct client {
        struct MHD_Connection *connection; /* An empty slot is all zeros. */
        double since_s;
    } clients[CLIENT_LIMIT];
};

static char *make_page(const struct dsp_exporter *e)
{
    json_auto_t *status = NULL;
    struct dsp_error err;
    if (dsp_client_ask(&e->head, "status", STATUS_TIMEOUT_S, &status, &err) != DSP_OK)
        return NULL;
    char *page;
    size_t size;
    FILE *out = open_memstream(&page, &size);
    DSP_ASSERT(out);
    dsp_metrics_print(out, status);
    fclose(out);
    return page;
}

static const char *current_page(struct dsp_exporter *e)
{
    double start_s = dsp_now_s();
    if (start_s >= e->page_until_s) {
        free(e->page);
        e->page = make_page(e);
        double now_s = dsp_now_s();
        e->page_until_s =
            now_s + fmin(fmax(PAGE_LIFE_S, PAGE_LIFE_FACTOR * (now_s - start_s)), STATUS_TIMEOUT_S);
    }
    return e->page;
}

static enum MHD_Result reply(struct MHD_Connection *connection, unsigned code, const char *body)
{
    struct MHD_Response *r =
        MHD_create_response_from_buffer(strlen(body), (void *)body, MHD_RESPMEM_MUST_COPY);
    if (!r)
        return MHD_NO;
    MHD_add_response_header(r, "Content-Type", code == MHD_HTTP_OK ? DSP_METRICS_TYPE : "text/plain");
    MHD_add_response_header(r, "Allow", "GET");
    MHD_add_response_header(r, "Connection", "close");
    enum MHD_Result queued = MHD_queue_response(connection, code, r);
    MHD_destroy_response(r);
    return queued;
}

static enum MHD_Result on_request(void *exporter, struct MHD_Connection *connection, const char *path,
                                  const char *method, DSP_UNUSED const char *version,
                                  DSP_UNUSED const char *body, DSP_UNUSED size_t *body_size,
                                  DSP_UNUSED void **context)
{
    if (strcmp(method, "GET") != 0)
        return reply(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "Method Not Allowed");
    if (strcmp(path, "/metrics") != 0)
        return reply(connection, MHD_HTTP_NOT_FOUND, "Not Found: there is only /metrics");
    const char *page = current_page(exporter);
    return page ? reply(connection, MHD_HTTP_OK, page)
                : reply(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "Service Unavailable");
}

/* At its own limit the library stops accepting, so idle connections would keep a scraper waiting. This keeps
 * it below that limit by shutting the oldest connection down, which the library then closes. */
static void on_connection(void *exporter, struct MHD_Connection *connection, DSP_UNUSED void **context,
                          enum MHD_ConnectionNotificationCode event)
{
    struct dsp_exporter *e = exporter;
    struct client *oldest = e->clients;
    for (struct client *c = e->clients; c < e->clients + CLIENT_LIMIT; c++) {
        if (c->connection == connection)
            *c = (struct client){0};
        oldest = c->since_s < oldest->since_s ? c : oldest;
    }
    if (event != MHD_CONNECTION_NOTIFY_STARTED)
        return;
    if (oldest->connection)
        shutdown(MHD_get_connection_info(oldest->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
                 SHUT_RDWR);
    *oldest = (struct client){connection, dsp_now_s()};
}

/* Returns 0 or an errno, and puts the port that was bound in `address`. The socket is made here because the
 * library does not say why it could not bind one. */
static int start(struct dsp_exporter *e, union dsp_address *address)
{
    socklen_t size = dsp_address_size(address);
    int listener = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(listener, &address->any, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
        getsockname(listener, &address->any, &size) != 0) {
        int fault = errno;
        close(listener);
        return fault;
    }
    /* The library's thread inherits this mask, which leaves all signals to the event loop's thread. */
    sigset_t before = dsp_signals_block();
    /* The library takes the socket over. Its limit leaves room for displaced connections that are closing. */
    e->server =
        MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, on_request, e,
                         MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_NOTIFY_CONNECTION, on_connection, e,
                         MHD_OPTION_CONNECTION_LIMIT, CLIENT_LIMIT + 2, MHD_OPTION_CONNECTION_TIMEOUT,
                         CLIENT_IDLE_S, MHD_OPTION_CONNECTION_MEMORY_LIMIT, CLIENT_BYTES, MHD_OPTION_END);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return e->server ? 0 : EAGAIN; /* It can lack only memory, a descriptor or a thread. */
}

enum dsp_status dsp_exporter_open(const char *address, const char *control_path, struct dsp_exporter **out,
                                  struct dsp_error *err)
{
    union dsp_address resolved;
    if (dsp_address_resolve(address, &resolved, err) != DSP_OK)
        return dsp_fail(err, DSP_ERR_INPUT, "--metrics: %s", err->text);
    struct dsp_exporter *e = DSP_NEW(struct dsp_exporter);
    e->head.control = control_path;
    int fault = start(e, &resolved);
    if (fault) {
        free(e);
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot serve metrics on %s: %s", address, strerror(fault));
    }
    dsp_log("metrics are at http://%s/metrics", dsp_address_text(&resolved).text);
    *out = e;
    return DSP_OK;
}

void dsp_exporter_close(struct dsp_exporter *e)
{
    if (!e)
        return;
    MHD_stop_daemon(e->server);
    free(e->page);
    free(e);
}
