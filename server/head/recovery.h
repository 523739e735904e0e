/* Takes a job with replicas up from the daemons' copies, after it has lost a primary or its head.
 *
 * The head asks every daemon what it holds, and believes the copies that are listed as in sync. A new head
 * gets the commit record from one of shard 0. Each of them has made that record's step, or has its sum. So
 * the head chooses the primaries, has the step's update made wherever it is missing, and completes the logs.
 * Workers then join as after a restart. A loss on the way only makes it begin again. */
#pragma once

#include "server/head/bootstrap.h"
#include "server/head/replication.h"

enum dsp_recovery_state {
    DSP_RECOVERY_IDLE,
    DSP_RECOVERY_SURVEYING,
    DSP_RECOVERY_RECALLING, /* A daemon is sending the commit record. */
    DSP_RECOVERY_SECURING,  /* The copies that go on are being listed, and given that record. */
    DSP_RECOVERY_UPDATING,
    DSP_RECOVERY_MENDING, /* The logs are getting the lines that they lack. */
    DSP_RECOVERY_MENDED,
};

struct dsp_recovery {
    struct dsp_replication *replication;
    struct dsp_bootstrap *bootstrap;
    enum dsp_recovery_state state;
    uint32_t serial; /* Of the survey, which is the attempt in its stamps. */
    double since_s;
    bool may_lack_steps; /* The checkpoint may. A head that has died may have made one that its log lacks too.
                          */
    double grace_until_s; /* A new head gives the daemons until then to find it. */

    struct dsp_copy source; /* Of the record, while that is being recalled. */
    struct dsp_user_states arriving;
    struct dsp_commit_contents contents;
    bool has_laggard; /* Some copy has yet to make the record's step. */
    bool validated;   /* As in struct dsp_bootstrap. */

    size_t missing_shard; /* One that has no copy so far, or DSP_NOT_A_SHARD. */
};

void dsp_recovery_begin(struct dsp_recovery *r);

enum dsp_recovery_outcome {
    DSP_RECOVERY_WAITS,
    DSP_RECOVERY_MOVED,  /* Call it again. */
    DSP_RECOVERY_DONE,   /* The head and the shards are at the record's step. */
    DSP_RECOVERY_FAILED, /* The job must go back to its checkpoint. */
};
enum dsp_recovery_outcome dsp_recovery_advance(struct dsp_recovery *r);

/* Ends a recovery that is not mending the logs. */
void dsp_recovery_end(struct dsp_recovery *r);

/* Whether the recovery cannot go on without that daemon. */
bool dsp_recovery_awaits(const struct dsp_recovery *r, size_t daemon);

/* What daemons say. */
void dsp_recovery_on_holdings(struct dsp_recovery *r, size_t daemon, const Dsp__Holdings *holdings,
                              struct dsp_stamp stamp);
enum dsp_status dsp_recovery_on_item(struct dsp_recovery *r, const Dsp__UserState *piece,
                                     struct dsp_stamp stamp, struct dsp_error *err);
void dsp_recovery_on_recalled(struct dsp_recovery *r, const Dsp__Hold *record, struct dsp_stamp stamp);

/* Call it once every primary has answered that question. */
void dsp_recovery_on_answered(struct dsp_recovery *r, Dsp__Notice__WhatCase what);
