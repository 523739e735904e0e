/* Decides which daemons hold each shard.
 *
 * A primary is on the daemon of the shard's own number, if that is there. A replica is on another host than
 * its primary if there is one, and otherwise on another daemon. Among equals, the daemon with the fewest
 * copies gets it. */
#pragma once

#include "server/head/shards.h"

/* Begins an incarnation in which every shard starts from nothing, as of `step`, and has no replica yet. */
void dsp_placement_begin_model(struct dsp_shards *s, Dsp__Init model, uint64_t step);

/* The best daemon for that shard's replica, which may be the one that has it; or DSP_NO_DAEMON. */
uint32_t dsp_placement_choose_replica(const struct dsp_shards *s, size_t shard);

/* Where the replicas of a model with so many shards would go, before there is one. Release it with free(). */
uint32_t *dsp_placement_foresee(const struct dsp_shards *s, size_t shard_count);

/* Both daemons must be there. */
bool dsp_placement_is_same_host(const struct dsp_shards *s, size_t daemon, size_t other);

/* Whether each shard of which that daemon is the primary has a replica that could take over now. */
bool dsp_placement_can_spare(const struct dsp_shards *s, size_t daemon);

/* Whether a daemon has been absent for less than that. It is likely to be started again, and would have more
 * room than the others. */
bool dsp_placement_expects_daemon(const struct dsp_shards *s, double timeout_s);
