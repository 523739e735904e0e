/* The supervisor's status poll: what the head says of the job, and which of this node's processes are in it.
 */
#pragma once

#include "server/client.h"
#include "server/ctl/processes.h"

enum dsp_head_contact {
    DSP_CONTACT_NONE_YET, /* This head has never answered. It may be reading a checkpoint. */
    DSP_CONTACT_ANSWERS,  /* It answered the last poll. */
    DSP_CONTACT_LOST,     /* It is silent or gone. */
};

struct dsp_status_poll {
    struct dsp_processes *processes;
    pid_t head_pid; /* On the head's node, that of its process. A follower takes it from the status. */
    enum dsp_head_contact contact;
    json_t
        *earlier_status; /* The last status that was there when that head was started, or NULL. Release it. */
    double answered_s;   /* When the head last answered, or was started. */
    struct dsp_head_address address; /* That head's, for when the job directory or the socket is lost. */
    bool has_address;
    double reconnected_s; /* By when this node's processes should have reached a head that was silent. */

    /* For a follower. Until this time, a final status may be an earlier run's. It is 0 once that is past. */
    double doubt_until_s;

    /* Of the whole run. `progress` counts the times that either record was broken, so steps that are only
     * run again after a rollback add nothing to it. */
    double record_step, record_checkpoint;
    uint64_t progress;

    /* From the last status that was believed. */
    double worker_timeout_s; /* 0 until there has been one. */
    uint32_t shards, replicas;
    double term, reloads;
    size_t other_workers; /* In the job, and not this node's. */
    bool streams, streams_rewind;
    bool join_is_pending; /* Some process is on its way into the job. */
    bool device_failed;   /* The head's. */
    bool waits_for_disk;
};

/* `processes` is borrowed. */
struct dsp_status_poll dsp_status_poll_make(struct dsp_processes *processes);

/* From now on, only this head's statuses are believed, and all processes have yet to join it. */
void dsp_status_poll_expect_head(struct dsp_status_poll *poll, pid_t pid);

/* Asks for the status, notes which processes are in the job, and kills those that hang after being dropped
 * from it. Returns NULL if no status came that describes this run. The caller owns the reference. */
json_t *dsp_status_poll_run(struct dsp_status_poll *poll);

/* For the head's node, once nothing that an earlier run left in the job directory can mislead a follower. */
void dsp_status_poll_announce_run(const struct dsp_status_poll *poll);

/* Has the head drain this node's workers. Any that it cannot drain gets SIGTERM. */
void dsp_status_poll_drain_workers(const struct dsp_status_poll *poll);
