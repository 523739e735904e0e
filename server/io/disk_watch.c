#include "server/io/disk_watch.h"

#include "common/log.h"
#include "common/text.h"
#include "proto/loop.h"

#define LONGEST_TICK_S 1.0

struct dsp_disk_wait dsp_disk_watch_wait(const struct dsp_disk_watch *w)
{
    for (enum dsp_disk_trouble kind = 0; kind < DSP_DISK_TROUBLES; kind++)
        if (dsp_disk_watch_has(w, kind))
            return (struct dsp_disk_wait){w->troubles[kind].text, w->since_s};
    return (struct dsp_disk_wait){0};
}

void dsp_disk_watch_report(struct dsp_disk_watch *w, enum dsp_disk_trouble kind,
                           const struct dsp_error *outcome)
{
    bool had_it = dsp_disk_watch_has(w, kind);
    if (!outcome || outcome->code == DSP_OK) {
        w->troubles[kind].code = DSP_OK;
        if (had_it && !dsp_disk_watch_wait(w).what)
            dsp_log("no longer waiting for the disk, after %s",
                    dsp_text_duration(dsp_now_s() - w->since_s).text);
        return;
    }
    if (!dsp_disk_watch_wait(w).what)
        w->since_s = dsp_now_s() - (kind == DSP_DISK_STALL ? w->patience_s : 0);
    w->troubles[kind] = *outcome;
    if (!had_it)
        dsp_warn("%s", outcome->text);
}

static double tick_s(const struct dsp_disk_watch *w)
{
    return fmin(w->patience_s / 4, LONGEST_TICK_S);
}

/* Time is counted in ticks, so that the disk is not blamed for a while in which the head did not run. */
static bool has_stalled(const struct dsp_disk_watch *w, struct dsp_watched_queue *q)
{
    uint64_t progress = dsp_work_queue_progress(q->queue);
    q->has_moved = progress != q->progress;
    q->progress = progress;
    q->still_s = !q->has_moved && dsp_work_queue_is_busy(q->queue) ? q->still_s + tick_s(w) : 0;
    return q->still_s >= w->patience_s;
}

static void on_tick(uv_timer_t *timer)
{
    struct dsp_disk_watch *w = DSP_OWNER_OF(timer, struct dsp_disk_watch, timer);
    struct dsp_error stall = {0};
    for (size_t i = 0; i < DSP_COUNT_OF(w->queues); i++)
        if (has_stalled(w, &w->queues[i]))
            dsp_error_set(&stall, DSP_ERR_TIMEOUT,
                          "the disk of %s has made no progress within dsparam.worker_timeout_s, and nothing "
                          "can be saved until it does",
                          w->path);
    dsp_disk_watch_report(w, DSP_DISK_STALL, &stall);
    w->wake(w->owner);
}

/* A queue that has just moved may be between two stages of a task, and the next begins without an event. */
void dsp_disk_watch_arm(struct dsp_disk_watch *w, bool has_retry)
{
    if (uv_is_active((uv_handle_t *)&w->timer))
        return;
    bool is_needed = has_retry || dsp_disk_watch_wait(w).what;
    for (size_t i = 0; i < DSP_COUNT_OF(w->queues); i++)
        is_needed |= w->queues[i].has_moved || dsp_work_queue_is_busy(w->queues[i].queue);
    if (is_needed)
        dsp_timer_start(&w->timer, on_tick, tick_s(w));
}
