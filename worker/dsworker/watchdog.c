#include "worker/dsworker/watchdog.h"

#include "common/log.h"

static void report(const struct dsp_worker_watchdog *w, bool has_progressed)
{
    static const char *const doing[] = {[DSP_WATCHDOG_CONNECTING] = "waiting for the head",
                                        [DSP_WATCHDOG_JOINING] =
                                            "loading the model and the data, and joining",
                                        [DSP_WATCHDOG_WAITING] = "waiting for work",
                                        [DSP_WATCHDOG_COMPUTING] = "computing"};
    unsigned phase = w->phase;
    char line[128];
    if (w->step == 0)
        snprintf(line, sizeof line, "%s", doing[phase]);
    else
        snprintf(line, sizeof line, "%s at step %" PRIu64 ", after %" PRIu64 " micro-batches", doing[phase],
                 w->step, w->batches_run);
    dsp_service_report(&w->service, has_progressed || phase != DSP_WATCHDOG_COMPUTING, line);
}

/* Returns false once the thread is to stop. */
static bool sleep_one_period(struct dsp_worker_watchdog *w)
{
    double seconds, fraction = modf(dsp_now_s() + w->service.period_s, &seconds);
    struct timespec until = {(time_t)seconds, (long)(fraction * 1e9)};
    return sem_clockwait(&w->stop, CLOCK_MONOTONIC, &until) != 0;
}

static void *report_periodically(void *watchdog)
{
    struct dsp_worker_watchdog *w = watchdog;
    uint64_t before = 0;
    do {
        uint64_t now = w->batches_run;
        report(w, now != before);
        before = now;
    } while (sleep_one_period(w));
    return NULL;
}

void dsp_worker_watchdog_start(struct dsp_worker_watchdog *w)
{
    if (!dsp_service_open(&w->service))
        return;
    sem_init(&w->stop, 0, 0);
    sigset_t before = dsp_signals_block();
    int fault = pthread_create(&w->thread, NULL, report_periodically, w);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    w->has_thread = fault == 0;
    if (fault) {
        dsp_warn("systemd gets no reports: cannot start a thread: %s", strerror(fault));
        dsp_service_close(&w->service, "cannot start a thread");
    }
}

void dsp_worker_watchdog_stop(struct dsp_worker_watchdog *w, const char *last_status)
{
    if (!w->has_thread)
        return;
    sem_post(&w->stop);
    pthread_join(w->thread, NULL);
    sem_destroy(&w->stop);
    dsp_service_close(&w->service, last_status);
}
