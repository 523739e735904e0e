/* Whom the job is waiting for, for what, and since when. Status and the log both tell from this one list. */
#pragma once

#include "server/head/lifecycle.h"
#include "server/head/recovery.h"

struct dsp_wait {
    struct dsp_name name; /* A worker's, or such as "shard 1". */
    enum { DSP_WAIT_FOR_WORKER, DSP_WAIT_FOR_SHARD, DSP_WAIT_FOR_HEAD } party;
    const char *what; /* Such as "to push its sum"; or for the disk, what is wrong. */
    double since_s;
    double
        *logged_s; /* Where the log notes the start of a wait that it has mentioned; NULL if it is not to. */
};

struct dsp_waits {
    struct dsp_wait *items; /* Release it with free(). */
    size_t count, capacity;
};

struct dsp_waits dsp_waits_list(const struct dsp_lifecycle *life, const struct dsp_checkpointer *c,
                                const struct dsp_recovery *recovery);
