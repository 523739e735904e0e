/* Notices that this node's head is frozen: it has given no sign of life for the job's worker_timeout_s, and a
 * grace period.
 *
 * The head's event loop does no arithmetic and no disk I/O, so it answers at once whatever the job is waiting
 * for. But before that loop, the head reads a checkpoint, and after it, it closes its files and its device.
 * Either may take any time, so the use of a CPU is a sign of life then. */
#pragma once

#include "server/ctl/status_poll.h"

/* All zero to begin with. */
struct dsp_head_watch {
    double cpu_s;     /* The head's CPU time, at the last look. */
    double busy_s;    /* When that last changed while it was a sign of life. */
    pid_t frozen_pid; /* The last head that was found frozen. */
};

/* Returns true, once, for a head that is frozen. Call it after each poll. `may_be_exiting` means that the
 * head has been told to end the job, or has ended it. */
bool dsp_head_watch_finds_frozen(struct dsp_head_watch *w, const struct dsp_status_poll *poll,
                                 bool may_be_exiting);
