/* The node table: which workers share a machine, and which of its daemons relay for them (shard/relay.h).
 *
 * A node gets relays once it has two workers, a daemon, and a shard that is elsewhere. Its daemons share
 * those distant shards among them. Workers always have routes of their own too, and use them until the relays
 * are ready, so nothing waits for this. If a relay fails, its workers join again, as after any broken link.
 *
 * The ledger knows nothing of nodes. It counts a push in parts, and this table only holds the last part of a
 * node's sum back until the shards have all of it. */
#pragma once

#include "server/head/shards.h"
#include "server/head/workers.h"

struct dsp_nodes {
    struct dsp_shards *shards;
    struct dsp_workers *workers;
    double timeout_s; /* The config's for workers. */
    LIST_HEAD(, dsp_node) list;
    bool has_changed; /* Set it when a worker or a daemon has joined, and now and then for the time's sake. */
    bool has_new_sums; /* Since dsp_nodes_send_sums(). */
};

void dsp_nodes_free(struct dsp_nodes *all); /* Once every worker is removed. */

/* A worker counts from when it has its routes. */
void dsp_nodes_add_worker(struct dsp_nodes *all, struct dsp_worker_entry *w);
void dsp_nodes_remove_worker(struct dsp_nodes *all, struct dsp_worker_entry *w);

/* Opens the relays that are missing, and gives them the workers that have joined. */
void dsp_nodes_advance(struct dsp_nodes *all);

/* Returns whether the worker is to push that attempt through its relays, and if so makes it a member of its
 * node's sum. Once all pushes have been requested, have the members named to the relays. */
bool dsp_nodes_join_sum(struct dsp_nodes *all, struct dsp_worker_entry *w, struct dsp_stamp attempt);
void dsp_nodes_send_sums(struct dsp_nodes *all);

/* Returns false for a notice that is not about relaying. Otherwise, `*pushed` is a worker that now has one
 * more part of the stamp's push in, or NULL. */
bool dsp_nodes_take_notice(struct dsp_nodes *all, size_t daemon, const Dsp__Notice *notice,
                           struct dsp_stamp stamp, struct dsp_worker_entry **pushed);

void dsp_nodes_on_relays_taken(struct dsp_worker_entry *w);
void dsp_nodes_on_daemon_lost(struct dsp_nodes *all, const struct dsp_shard_slot *slot);

/* That daemon's relay has moved a chunk, which counts as progress for the workers that wait for it. */
void dsp_nodes_on_progress(struct dsp_nodes *all, const struct dsp_shard_slot *slot);

/* The worker's transfer has stalled. Returns whether its relays are to blame, and if so gives
 * them up. */
bool dsp_nodes_take_stall(struct dsp_nodes *all, const struct dsp_worker_entry *w);
