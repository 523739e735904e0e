/* What the head is waiting for its disk to do, and since when.
 *
 * Whoever writes a file reports each outcome here, so that the log names a fault once, and status for as long
 * as it lasts. A disk that hangs reports nothing, so the watch also looks at the queues' progress. All of it
 * is for the event loop. */
#pragma once

#include "server/io/work_queue.h"

/* The most pressing comes first. */
enum dsp_disk_trouble {
    DSP_DISK_STALL,   /* A queue has made no progress for the watch's `patience_s`. */
    DSP_DISK_BACKLOG, /* So many lines are unwritten that commits wait. */
    DSP_DISK_IN_SYNC, /* So they do for the list of copies. */
    DSP_DISK_CHECKPOINT,
    DSP_DISK_EXPORT,
    DSP_DISK_STATUS,
    DSP_DISK_CHANGES,
    DSP_DISK_LOGS,
    DSP_DISK_TROUBLES,
};

/* Fill in the first four fields and each `queue`, and zero the rest. */
struct dsp_disk_watch {
    const char *path; /* Of the job directory. */
    double patience_s;
    void (*wake)(void *owner); /* Comes from the loop, as the time to try again. */
    void *owner;

    uv_timer_t timer; /* The owner initialises and closes it. */
    struct dsp_watched_queue {
        struct dsp_work_queue *queue;
        uint64_t progress;
        bool has_moved; /* In the last tick. */
        double still_s;
    } queues[2];
    struct dsp_error troubles[DSP_DISK_TROUBLES];
    double since_s; /* From when there has been one. */
};

/* Call it after every event, a wake included. It sees to a wake within a second if the disk has work or a
 * trouble, or if the caller `has_retry` to make. So an idle head sleeps. */
void dsp_disk_watch_arm(struct dsp_disk_watch *w, bool has_retry);

/* Notes how the last try went. A code of DSP_OK, or NULL, ends that trouble. */
void dsp_disk_watch_report(struct dsp_disk_watch *w, enum dsp_disk_trouble kind,
                           const struct dsp_error *outcome);

static inline bool dsp_disk_watch_has(const struct dsp_disk_watch *w, enum dsp_disk_trouble kind)
{
    return w->troubles[kind].code != DSP_OK;
}

struct dsp_disk_wait {
    const char *what; /* NULL if the job is not waiting for the disk. It is valid until the next report. */
    double since_s;   /* By dsp_now_s(). */
};

/* Whether the disk owes the job anything that it has failed to do, or is overdue with. Training may be going
 * on meanwhile. */
struct dsp_disk_wait dsp_disk_watch_wait(const struct dsp_disk_watch *w);
