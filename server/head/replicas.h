/* Each replica's life: its link to its primary, the sums that it fetches, its filling, and the checks on it.
 *
 * A replica fetches each finished sum from its primary, and makes the same update. Workers do not push to
 * both, since chunks are added as they arrive and the two sums would differ. A new replica does so from its
 * first fetch on, and between two commits it fetches more and more of the other vectors. After that it goes
 * round them again, a chunk at a time, to find whether it has drifted. shard/replica.h has the other side. */
#pragma once

#include "server/head/shards.h"
#include "server/ledger/ledger.h"

/* Gives a shard that has none a replica: a new one on that daemon, or a copy that is in sync already. */
void dsp_replica_place(struct dsp_shards *s, struct dsp_replica *r, uint32_t daemon);
void dsp_replica_keep(struct dsp_shards *s, struct dsp_replica *r, struct dsp_copy copy);

/* Leaves the shard with one copy. Call the second once the job directory says so. */
void dsp_replica_drop(struct dsp_shards *s, struct dsp_replica *r);
void dsp_replica_forget(struct dsp_shards *s, struct dsp_replica *r);

/* Begins the fetch that is due, if any, and returns whether the next commit must wait for this replica.
 * `may_begin` says whether one that is new may, and `hurries` whether commits wait for it to be filled. */
bool dsp_replica_advance(struct dsp_shards *s, struct dsp_replica *r, const struct dsp_ledger *l,
                         bool may_begin, bool hurries);

/* Whether it has all its vectors. It is in sync once the caller says so, since it may need more than those.
 */
bool dsp_replica_is_filled(const struct dsp_shards *s, const struct dsp_replica *r);
void dsp_replica_on_in_sync(struct dsp_shards *s, struct dsp_replica *r);

/* Takes a notice from the replica, or one about it from its primary. */
void dsp_replica_on_notice(struct dsp_shards *s, struct dsp_replica *r, const Dsp__Notice *notice,
                           struct dsp_stamp stamp, double timeout_s);

/* Call it a few times in each timeout. `counted_s` is how much of the time since was not some daemon's fault.
 */
void dsp_replica_on_tick(struct dsp_shards *s, struct dsp_replica *r, double counted_s, double timeout_s);
