#include "server/gateway/gateway.h"

#include <pthread.h>

#include "proto/loop.h"
#include "server/gateway/proxy.h"

#define LAST_FRAMES_MS 1000

/* A guest on its way from the head's thread. */
struct arrival {
    STAILQ_ENTRY(arrival) next;
    struct dsp_channel_in_transit *channel;
    int head_fd;
};
STAILQ_HEAD(arrivals, arrival);

struct dsp_gateway {
    uv_thread_t thread;
    uv_async_t wake;
    uv_mutex_t lock; /* Guards the next two. */
    struct arrivals arrivals;
    bool is_closing;

    /* Only the gateway's thread touches the rest. */
    uv_loop_t loop;
    uv_timer_t last_frames;
    union dsp_address local;
    struct dsp_proxies proxies;
};

/* The gateway's thread. */

static void on_out_of_time(uv_timer_t *timer)
{
    dsp_proxies_close(&DSP_OWNER_OF(timer, struct dsp_gateway, last_frames)->proxies);
}

static void on_wake(uv_async_t *wake)
{
    struct dsp_gateway *g = DSP_OWNER_OF(wake, struct dsp_gateway, wake);
    struct arrivals arrivals = STAILQ_HEAD_INITIALIZER(arrivals);
    uv_mutex_lock(&g->lock);
    STAILQ_CONCAT(&arrivals, &g->arrivals);
    bool is_closing = g->is_closing;
    uv_mutex_unlock(&g->lock);

    for (struct arrival *a; (a = STAILQ_FIRST(&arrivals)); free(a)) {
        STAILQ_REMOVE_HEAD(&arrivals, next);
        dsp_proxy_open(&g->proxies, a->channel, a->head_fd);
    }
    if (is_closing) { /* The loop now runs only for as long as it has guests. */
        uv_unref((uv_handle_t *)wake);
        uv_unref((uv_handle_t *)&g->last_frames);
        uv_timer_start(&g->last_frames, on_out_of_time, LAST_FRAMES_MS, 0);
    }
}

static void run(void *gateway)
{
    struct dsp_gateway *g = gateway;
    g->proxies = (struct dsp_proxies){&g->loop, .ucx = dsp_ucx_open(&g->local, "the gateway")};
    uv_run(&g->loop, UV_RUN_DEFAULT);
    dsp_ucx_close(g->proxies.ucx);
}

/* The head's thread. */

static void destroy(struct dsp_gateway *g)
{
    uv_close((uv_handle_t *)&g->wake, NULL);
    uv_close((uv_handle_t *)&g->last_frames, NULL);
    dsp_loop_close(&g->loop);
    uv_mutex_destroy(&g->lock);
    free(g);
}

enum dsp_status dsp_gateway_open(const union dsp_address *local, struct dsp_gateway **out,
                                 struct dsp_error *err)
{
    struct dsp_gateway *g = DSP_NEW(struct dsp_gateway);
    *g = (struct dsp_gateway){.arrivals = STAILQ_HEAD_INITIALIZER(g->arrivals), .local = *local};
    if (dsp_loop_open(&g->loop, err) != DSP_OK) {
        free(g);
        return dsp_error_code(err);
    }
    uv_mutex_init(&g->lock);
    uv_async_init(&g->loop, &g->wake, on_wake);
    uv_timer_init(&g->loop, &g->last_frames);
    sigset_t before = dsp_signals_block();
    int fault = uv_thread_create(&g->thread, run, g);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (fault) {
        destroy(g);
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot start a thread: %s", uv_strerror(fault));
    }
    *out = g;
    return DSP_OK;
}

enum dsp_status dsp_gateway_take(struct dsp_gateway *g, uv_loop_t *loop, struct dsp_channel **channel,
                                 const struct dsp_channel_events *events, void *owner, struct dsp_error *err)
{
    int fds[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds) != 0)
        return dsp_fail(err, DSP_ERR_LOST, "the head cannot take another guest: %m");
    struct arrival a = {.channel = dsp_channel_leave_loop(*channel), .head_fd = fds[1]};
    if (!a.channel) {
        dsp_error_set(err, DSP_ERR_LOST, "the head cannot take another guest: %m");
        close(fds[0]);
        close(fds[1]);
        return DSP_ERR_LOST;
    }
    *channel = dsp_channel_open_inner(loop, fds[0], events, owner);

    struct arrival *queued = dsp_duplicate(&a, sizeof a);
    uv_mutex_lock(&g->lock);
    STAILQ_INSERT_TAIL(&g->arrivals, queued, next);
    uv_mutex_unlock(&g->lock);
    uv_async_send(&g->wake);
    return DSP_OK;
}

void dsp_gateway_close(struct dsp_gateway *g)
{
    if (!g)
        return;
    uv_mutex_lock(&g->lock);
    g->is_closing = true;
    uv_mutex_unlock(&g->lock);
    uv_async_send(&g->wake);
    uv_thread_join(&g->thread);
    destroy(g);
}
