/* Watches for peers that are alive but get nowhere: a transfer that has stalled, a device that hangs, a
 * worker that keeps failing.
 *
 * A transfer has two ends. So a few times in each timeout the head pings every shard, through the queue of
 * its device, and workers' time runs only while all of them answer. A shard that falls silent and has no
 * replica is waited for, since it may only have paused, and the job could not go on without a replacement
 * anyway. */
#pragma once

#include "server/head/job.h"

struct dsp_watch {
    struct dsp_head_job *job;
    uv_timer_t timer, delay_timer;
    double due_s;     /* Of the first. */
    double excused_s; /* The last time at which a shard, or the head itself, may have kept workers waiting. */
    double woke_s;    /* The last time at which the head found that it had not been running. */

    bool yields; /* The head seems to be cut off, and so goes on without no daemon; but only until this time.
                  */
    double yields_until_s;
};

/* The caller initialises the timers, and closes them. */
void dsp_watch_start(struct dsp_watch *watch);

/* Call it when a worker has been queued. It wakes the job when that worker's delay ends. */
void dsp_watch_delays(struct dsp_watch *watch);

/* Each handles the event or the message of that name. A closed connection comes here before it goes to the
 * job. */
void dsp_watch_on_tick(struct dsp_watch *watch);
void dsp_watch_on_closed(struct dsp_watch *watch, const struct dsp_conn *c);
void dsp_watch_on_pong(struct dsp_shard_slot *slot);
void dsp_watch_on_transfer(struct dsp_worker_entry *w, const Dsp__Transfer *news);
