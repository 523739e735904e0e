/* The supervisor's status poll: what the head says of the job, and which of this node's processes are in it.
 */
#pragma once

#include "server/client.h"
#include "server/ctl/processes.h"

struct dsp_status_poll {
    struct dsp_processes *processes;
    pid_t head_pid; /* On the head's node, the supervisor sets it. A follower takes it from the status. */

    /* For a follower. Until this time, a final status may be an earlier run's. It is 0 once that is past. */
    double doubt_until_s;
    bool head_is_reachable;

    /* From the last status that was believed. */
    bool streams, streams_rewind;
    bool join_is_pending; /* One of this node's processes runs, and is not in the job. */
};

/* `processes` is borrowed. */
struct dsp_status_poll dsp_status_poll_make(struct dsp_processes *processes);

/* Asks for the status, notes which processes are in the job, and kills those that hang after being dropped
 * from it. Returns NULL if no status came that describes this run. The caller owns the reference. */
json_t *dsp_status_poll_run(struct dsp_status_poll *poll);

/* Has the head drain this node's workers. Any that it cannot drain gets SIGTERM. */
void dsp_status_poll_drain_workers(const struct dsp_status_poll *poll);
