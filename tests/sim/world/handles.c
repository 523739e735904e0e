/* libuv's small handles, and its threads. The product's work queues and progress thread run on these as they
 * are, and may lose the processor at every lock. */
#include <math.h>
#include <signal.h>
#include <string.h>

#include "tests/sim/world/loop.h"

static int attach(uv_loop_t *loop, void *handle, uv_handle_type type)
{
    sim_source_attach(DSP_NEW(struct sim_source), loop, handle, type);
    return 0;
}

static int set_active(void *handle, bool active)
{
    struct sim_source *s = sim_source_of(handle);
    if (s->closed)
        return UV_EINVAL;
    s->active = active;
    return 0;
}

/* Timers, and the hook before a sleep. */

int uv_timer_init(uv_loop_t *loop, uv_timer_t *handle)
{
    return attach(loop, handle, UV_TIMER);
}

int uv_timer_start(uv_timer_t *handle, uv_timer_cb cb, uint64_t timeout, uint64_t repeat)
{
    handle->timer_cb = cb;
    handle->timeout = handle->loop->time + timeout;
    handle->repeat = repeat;
    handle->start_id = handle->loop->timer_counter++;
    return set_active(handle, true);
}

int uv_timer_stop(uv_timer_t *handle)
{
    return set_active(handle, false);
}

int uv_prepare_init(uv_loop_t *loop, uv_prepare_t *prepare)
{
    return attach(loop, prepare, UV_PREPARE);
}

int uv_prepare_start(uv_prepare_t *prepare, uv_prepare_cb cb)
{
    prepare->prepare_cb = cb;
    return set_active(prepare, true);
}

int uv_prepare_stop(uv_prepare_t *prepare)
{
    return set_active(prepare, false);
}

/* Wake-ups and signals. */

int uv_async_init(uv_loop_t *loop, uv_async_t *async, uv_async_cb async_cb)
{
    async->async_cb = async_cb;
    attach(loop, async, UV_ASYNC);
    return set_active(async, true);
}

static void on_async(void *handle)
{
    uv_async_t *async = handle;
    if (sim_source_of(async)->active && async->async_cb)
        async->async_cb(async);
}

int uv_async_send(uv_async_t *async)
{
    struct sim_source *s = sim_source_of(async);
    if (!s->first_mail)
        sim_source_post(s, on_async, async);
    return 0;
}

int uv_signal_init(uv_loop_t *loop, uv_signal_t *handle)
{
    return attach(loop, handle, UV_SIGNAL);
}

static void on_sigterm(void *handle)
{
    if (sim_source_of(handle)->active)
        ((uv_signal_t *)handle)->signal_cb(handle, SIGTERM);
}

static void catch_sigterm(void *handle)
{
    sim_source_post(sim_source_of(handle), on_sigterm, handle);
}

static void restore_sigterm(DSP_UNUSED struct sim_source *s)
{
    sim_self()->on_sigterm = NULL;
}

int uv_signal_start(uv_signal_t *handle, uv_signal_cb signal_cb, int signum)
{
    handle->signal_cb = signal_cb;
    if (signum == SIGTERM) {
        sim_self()->on_sigterm = catch_sigterm;
        sim_self()->sigterm_context = handle;
        sim_source_of(handle)->on_close = restore_sigterm;
    }
    return set_active(handle, true);
}

/* Threads. Their objects are opaque, so each lends its first bytes: to a pointer or a flag. */

int uv_thread_create(uv_thread_t *tid, uv_thread_cb entry, void *arg)
{
    void *thread = sim_thread_start(sim_self(), entry, arg);
    memcpy(tid, &thread, sizeof thread);
    return 0;
}

int uv_thread_join(uv_thread_t *tid)
{
    void *thread;
    memcpy(&thread, tid, sizeof thread);
    sim_thread_join(thread);
    return 0;
}

static bool is_clear(void *flag)
{
    return !*(unsigned char *)flag;
}

static void set(void *flag)
{
    *(unsigned char *)flag = 1;
}

static void clear(void *flag)
{
    *(unsigned char *)flag = 0;
    sim_wake(sim_self());
}

int uv_mutex_init(uv_mutex_t *handle)
{
    clear(handle);
    return 0;
}

void uv_mutex_destroy(uv_mutex_t *handle)
{
    SIM_CHECK(is_clear(handle), "it destroyed a mutex that was locked");
}

void uv_mutex_lock(uv_mutex_t *handle)
{
    sim_preempt();
    sim_wait(is_clear, handle, INFINITY);
    set(handle);
}

void uv_mutex_unlock(uv_mutex_t *handle)
{
    clear(handle);
    sim_preempt();
}

void uv_sleep(unsigned msec)
{
    sim_sleep(1e-3 * msec);
}

int uv_cond_init(uv_cond_t *cond)
{
    clear(cond);
    return 0;
}

void uv_cond_destroy(DSP_UNUSED uv_cond_t *cond)
{
}

void uv_cond_wait(uv_cond_t *cond, uv_mutex_t *mutex)
{
    set(cond);
    clear(mutex);
    sim_wait(is_clear, cond, INFINITY);
    uv_mutex_lock(mutex);
}

void uv_cond_signal(uv_cond_t *cond)
{
    clear(cond);
}
