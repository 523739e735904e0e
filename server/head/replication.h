/* Keeps two copies of every shard, and lets nobody see a step that only one of them has.
 *
 * The ledger commits once every replica has the step's sum. The commit record then goes to its holders. Until
 * they have it, and the job directory lists the copies as they are, the step is *unconfirmed*: no shard
 * updates, and no worker hears anything. recovery.h has the way back from a loss.
 *
 * Every function does nothing in a job without replicas. */
#pragma once

#include "server/head/in_sync.h"
#include "server/head/steps.h"

struct dsp_replication {
    struct dsp_steps *steps;
    struct dsp_in_sync in_sync;
    uv_timer_t timer; /* The owner initialises and closes it. */

    /* The job has been loaded from the disk or is new, so it loses nothing by waiting for its replicas. */
    bool hurries;
    bool was_whole; /* The log has last said that every shard has two copies. */
};

enum dsp_status dsp_replication_start(struct dsp_replication *r, struct dsp_error *err);

/* Returns whether the last commit would outlive the head, and otherwise works towards that. */
bool dsp_replication_secure(struct dsp_replication *r);

/* Does what is due in a job whose shards have the model. Returns whether it told the ledger anything, or
 * confirmed a step. */
bool dsp_replication_advance(struct dsp_replication *r);

/* Returns false for a notice that is not about a replica or the commit record. */
bool dsp_replication_take_notice(struct dsp_replication *r, size_t daemon, const Dsp__Notice *notice,
                                 struct dsp_stamp stamp);

/* For a daemon that had no primary, before it is removed. */
void dsp_replication_on_daemon_lost(struct dsp_replication *r, size_t daemon);

/* Some replica of that daemon has received a chunk. */
void dsp_replication_on_progress(struct dsp_replication *r, size_t daemon);

/* As dsp_replica_on_tick(). */
void dsp_replication_on_tick(struct dsp_replication *r, double counted_s);

/* Whether that shard would outlive either of its daemons. */
bool dsp_replication_has_two_copies(const struct dsp_replication *r, size_t shard);
