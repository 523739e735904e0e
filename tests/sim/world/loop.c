#include "tests/sim/world/loop.h"

#include <math.h>
#include <poll.h>
#include <stdlib.h>

struct sim_mail {
    struct sim_mail *next;
    sim_fn *fn;
    void *context;
};

struct sim_loop {
    struct sim_process *process;
    TAILQ_HEAD(, sim_source) sources;
};

/* Sources. */

void sim_source_attach(struct sim_source *s, uv_loop_t *loop, uv_handle_t *handle, uv_handle_type type)
{
    s->loop = loop->internal_fields;
    s->handle = handle;
    TAILQ_INSERT_TAIL(&s->loop->sources, s, next);
    if (!handle)
        return;
    handle->loop = loop;
    handle->type = type;
    handle->u.reserved[0] = s;
}

struct sim_source *sim_source_of(const void *handle)
{
    return ((const uv_handle_t *)handle)->u.reserved[0];
}

void sim_source_post(struct sim_source *s, sim_fn *fn, void *context)
{
    if (s->closed)
        return;
    struct sim_mail *m = DSP_NEW(struct sim_mail);
    *m = (struct sim_mail){.fn = fn, .context = context};
    *(s->first_mail ? &s->last_mail->next : &s->first_mail) = m;
    s->last_mail = m;
    if (s->loop)
        sim_wake(s->loop->process);
}

void sim_source_deliver(struct sim_source *s)
{
    while (s->first_mail) {
        struct sim_mail m = *s->first_mail;
        free(s->first_mail);
        s->first_mail = m.next;
        m.fn(m.context);
    }
}

void sim_source_close(struct sim_source *s)
{
    DSP_ASSERT(!s->closed);
    s->closed = true;
    s->active = false;
    if (s->on_close)
        s->on_close(s);
}

void uv_close(uv_handle_t *handle, uv_close_cb close_cb)
{
    handle->close_cb = close_cb;
    sim_source_close(sim_source_of(handle));
}

int uv_is_active(const uv_handle_t *handle)
{
    return sim_source_of(handle)->active;
}

int uv_is_closing(const uv_handle_t *handle)
{
    return sim_source_of(handle)->closed;
}

/* One turn of the loop, in libuv's order. */

static bool is_running(const struct sim_source *s, uv_handle_type type)
{
    return s->active && s->handle && s->handle->type == type;
}

static uv_timer_t *first_timer(const struct sim_loop *l)
{
    uv_timer_t *first = NULL;
    const struct sim_source *s;
    TAILQ_FOREACH(s, &l->sources, next) {
        uv_timer_t *t = (uv_timer_t *)s->handle;
        if (is_running(s, UV_TIMER) && (!first || t->timeout < first->timeout ||
                                        (t->timeout == first->timeout && t->start_id < first->start_id)))
            first = t;
    }
    return first;
}

static void run_timers(uv_loop_t *loop)
{
    for (uv_timer_t *t; (t = first_timer(loop->internal_fields)) && t->timeout <= loop->time;) {
        uv_timer_stop(t);
        if (t->repeat)
            uv_timer_start(t, t->timer_cb, t->repeat, t->repeat);
        t->timer_cb(t);
    }
}

static void run_prepares(struct sim_loop *l)
{
    struct sim_source *s;
    TAILQ_FOREACH(s, &l->sources, next)
        if (is_running(s, UV_PREPARE))
            ((uv_prepare_t *)s->handle)->prepare_cb((uv_prepare_t *)s->handle);
}

static bool has_mail(void *loop)
{
    const struct sim_source *s;
    TAILQ_FOREACH(s, &((struct sim_loop *)loop)->sources, next)
        if (s->first_mail)
            return true;
    return false;
}

static void await_mail(struct sim_loop *l, int timeout_ms)
{
    sim_wait(has_mail, l, timeout_ms < 0 ? INFINITY : sim_now_s() + 1e-3 * timeout_ms);
}

static void deliver_mail(struct sim_loop *l)
{
    struct sim_source *ready[64], *s;
    unsigned count = 0;
    TAILQ_FOREACH(s, &l->sources, next)
        if (s->first_mail && count < DSP_COUNT_OF(ready))
            ready[count++] = s;
    while (count > 0) {
        unsigned pick = sim_between(0, --count);
        sim_source_deliver(ready[pick]);
        ready[pick] = ready[count];
    }
}

static struct sim_source *any_closed(const struct sim_loop *l)
{
    struct sim_source *s;
    TAILQ_FOREACH(s, &l->sources, next)
        if (s->closed)
            return s;
    return NULL;
}

static void finish_closing(struct sim_loop *l)
{
    for (struct sim_source *s; (s = any_closed(l));) {
        sim_source_deliver(s);
        TAILQ_REMOVE(&l->sources, s, next);
        if (s->handle && s->handle->close_cb)
            s->handle->close_cb(s->handle);
    }
}

static bool is_alive(const struct sim_loop *l)
{
    const struct sim_source *s;
    TAILQ_FOREACH(s, &l->sources, next)
        if (s->active || s->closed)
            return true;
    return false;
}

int uv_backend_timeout(const uv_loop_t *loop)
{
    const struct sim_loop *l = loop->internal_fields;
    if (loop->stop_flag || !is_alive(l) || any_closed(l))
        return 0;
    const uv_timer_t *t = first_timer(l);
    return !t ? -1 : t->timeout <= loop->time ? 0 : (int)DSP_MIN(t->timeout - loop->time, INT_MAX);
}

int uv_run(uv_loop_t *loop, uv_run_mode mode)
{
    struct sim_loop *l = loop->internal_fields;
    DSP_ASSERT(mode != UV_RUN_ONCE);
    while (is_alive(l) && !loop->stop_flag) {
        uv_update_time(loop);
        run_timers(loop);
        run_prepares(l);
        await_mail(l, mode == UV_RUN_NOWAIT ? 0 : uv_backend_timeout(loop));
        uv_update_time(loop);
        deliver_mail(l);
        finish_closing(l);
        if (mode == UV_RUN_NOWAIT)
            break;
    }
    loop->stop_flag = 0;
    return is_alive(l);
}

/* The loop's life. A process has one at a time. */

int uv_loop_init(uv_loop_t *loop)
{
    struct sim_loop *l = sim_self()->loop = DSP_NEW(struct sim_loop);
    l->process = sim_self();
    TAILQ_INIT(&l->sources);
    *loop = (uv_loop_t){.internal_fields = l};
    uv_update_time(loop);
    return 0;
}

int uv_loop_close(uv_loop_t *loop)
{
    struct sim_loop *l = loop->internal_fields;
    SIM_CHECK(TAILQ_EMPTY(&l->sources), "it closed its loop with a handle still open");
    return 0;
}

void uv_stop(uv_loop_t *loop)
{
    loop->stop_flag = 1;
}

uint64_t uv_now(const uv_loop_t *loop)
{
    return loop->time;
}

void uv_update_time(uv_loop_t *loop)
{
    loop->time = (uint64_t)(1000 * sim_now_s() + 1e-6); /* Or a wait could end a rounding error too soon. */
}

/* libdsparam's thread sleeps in poll(), on its loop's descriptor and no other. The control socket also
 * polls, for no event, to learn whether a client has hung up. The operator never does. */

int uv_backend_fd(DSP_UNUSED const uv_loop_t *loop)
{
    return -1;
}

int __wrap_poll(struct pollfd *fds, nfds_t count, int timeout_ms); /* glibc declares `fds` as only written. */
int __wrap_poll(struct pollfd *fds, DSP_UNUSED nfds_t count, int timeout_ms)
{
    if (fds->events == 0)
        return 0;
    await_mail(sim_self()->loop, timeout_ms);
    return has_mail(sim_self()->loop);
}
