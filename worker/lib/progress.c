#include "worker/lib/progress.h"

#include <poll.h>
#include <pthread.h>

#include "proto/loop.h"

/* A timer that a call starts is not known to the thread until it next wakes. */
#define LONGEST_SLEEP_MS 50

static void take_loop(struct dsp_progress *p)
{
    uv_mutex_lock(&p->lock);
    if (p->gpu)
        p->gpu->sharing->bind(p->gpu);
}

static void run_between_calls(void *progress)
{
    struct dsp_progress *p = progress;
    struct pollfd events = {.fd = uv_backend_fd(&p->loop), .events = POLLIN};
    take_loop(p);
    while (!p->stopping) {
        uv_run(&p->loop, UV_RUN_NOWAIT);
        int timeout_ms = uv_backend_timeout(&p->loop);
        uv_mutex_unlock(&p->lock);
        poll(&events, 1, timeout_ms < 0 ? LONGEST_SLEEP_MS : DSP_MIN(timeout_ms, LONGEST_SLEEP_MS));
        take_loop(p);
    }
    uv_mutex_unlock(&p->lock);
}

static void close_loop(struct dsp_progress *p)
{
    uv_close((uv_handle_t *)&p->wake_thread, NULL);
    uv_close((uv_handle_t *)&p->before_sleep, NULL);
    uv_close((uv_handle_t *)&p->deadline, NULL);
    dsp_loop_close(&p->loop);
    uv_mutex_destroy(&p->lock);
}

enum dsp_status dsp_progress_start(struct dsp_progress *p, struct dsp_error *err)
{
    DSP_TRY(dsp_loop_open(&p->loop, err));
    uv_async_init(&p->loop, &p->wake_thread, NULL);
    uv_prepare_init(&p->loop, &p->before_sleep);
    uv_timer_init(&p->loop, &p->deadline);
    uv_mutex_init(&p->lock);

    sigset_t before = dsp_signals_block();
    int fault = uv_thread_create(&p->thread, run_between_calls, p);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!fault)
        return DSP_OK;

    close_loop(p);
    return dsp_fail(err, DSP_ERR_SYSTEM, "cannot start a thread: %s", uv_strerror(fault));
}

static sigset_t only_sigpipe(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    return set;
}

static _Thread_local sigset_t caller_signals;

void dsp_progress_enter(struct dsp_progress *p)
{
    sigset_t sigpipe = only_sigpipe();
    pthread_sigmask(SIG_BLOCK, &sigpipe, &caller_signals);
    take_loop(p);
}

static void restore_signals(void)
{
    sigset_t sigpipe = only_sigpipe();
    if (sigismember(&caller_signals, SIGPIPE))
        return;
    sigtimedwait(&sigpipe, NULL, &(struct timespec){0}); /* libuv's write() to a dead head raises one. */
    pthread_sigmask(SIG_UNBLOCK, &sigpipe, NULL);
}

void dsp_progress_turn(struct dsp_progress *p)
{
    uv_run(&p->loop, UV_RUN_NOWAIT);
}

static void on_about_to_sleep(uv_prepare_t *handle)
{
    struct dsp_progress *p = DSP_OWNER_OF(handle, struct dsp_progress, before_sleep);
    if (p->wait_is_over(p->wait_context))
        uv_stop(&p->loop);
}

static void on_deadline(uv_timer_t *timer)
{
    uv_stop(timer->loop);
}

void dsp_progress_wait(struct dsp_progress *p, bool (*is_over)(void *context), void *context,
                       double timeout_s)
{
    if (isfinite(timeout_s))
        dsp_timer_start(&p->deadline, on_deadline, timeout_s);
    p->wait_is_over = is_over;
    p->wait_context = context;
    uv_prepare_start(&p->before_sleep, on_about_to_sleep);
    uv_run(&p->loop, UV_RUN_DEFAULT);
    uv_prepare_stop(&p->before_sleep);
    uv_timer_stop(&p->deadline);
}

void dsp_progress_leave(struct dsp_progress *p)
{
    dsp_progress_turn(p);
    if (uv_backend_timeout(&p->loop) == 0)
        uv_async_send(&p->wake_thread);
    uv_mutex_unlock(&p->lock);
    restore_signals();
}

void dsp_progress_stop(struct dsp_progress *p)
{
    p->stopping = true;
    uv_async_send(&p->wake_thread);
    uv_mutex_unlock(&p->lock);
    uv_thread_join(&p->thread);

    close_loop(p);
    restore_signals();
}
