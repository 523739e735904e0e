#include "worker/dsworker/pulse.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/log.h"

static void report(const struct dsp_pulse *p, bool moved)
{
    static const char *const doing[] = {[DSP_PULSE_SEEKING] = "waiting for the head",
                                        [DSP_PULSE_JOINING] = "loading the model and the data, and joining",
                                        [DSP_PULSE_WAITING] = "waiting for work",
                                        [DSP_PULSE_COMPUTING] = "computing"};
    unsigned phase = p->phase;
    char line[128];
    if (p->step == 0)
        snprintf(line, sizeof line, "%s", doing[phase]);
    else
        snprintf(line, sizeof line, "%s at step %" PRIu64 ", after %" PRIu64 " micro-batches", doing[phase],
                 p->step, p->batches_run);
    dsp_service_report(&p->service, moved || phase != DSP_PULSE_COMPUTING, line);
}

/* Returns false once it is to stop. */
static bool rest(struct dsp_pulse *p)
{
    double seconds, fraction = modf(dsp_now_s() + p->service.period_s, &seconds);
    struct timespec until = {(time_t)seconds, (long)(fraction * 1e9)};
    return sem_clockwait(&p->stop, CLOCK_MONOTONIC, &until) != 0;
}

static void *beat(void *pulse)
{
    struct dsp_pulse *p = pulse;
    uint64_t before = 0;
    do {
        uint64_t now = p->batches_run;
        report(p, now != before);
        before = now;
    } while (rest(p));
    return NULL;
}

void dsp_pulse_start(struct dsp_pulse *p)
{
    if (!dsp_service_open(&p->service))
        return;
    sem_init(&p->stop, 0, 0);
    sigset_t before = dsp_signals_block();
    int fault = pthread_create(&p->thread, NULL, beat, p);
    dsp_signals_restore(&before);
    p->beating = fault == 0;
    if (fault) {
        dsp_warn("systemd gets no reports: cannot start a thread: %s", strerror(fault));
        dsp_service_close(&p->service, "cannot start a thread");
    }
}

void dsp_pulse_stop(struct dsp_pulse *p, const char *last_words)
{
    if (!p->beating)
        return;
    sem_post(&p->stop);
    pthread_join(p->thread, NULL);
    sem_destroy(&p->stop);
    dsp_service_close(&p->service, last_words);
}
