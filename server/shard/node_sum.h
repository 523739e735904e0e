/* The way out through a relay: adds up the sums of the node's workers, a chunk at a time, and pushes that.
 *
 * The head names the members of each attempt's sum. A chunk leaves once all of them have said that it is
 * ready, and chunks go from the last to the first, as a backward pass finishes them. If a member is lost the
 * rest never leaves, and need not, since the attempt is then void. */
#pragma once

#include "server/shard/upstream.h"

/* Replaces any sum that is under way. The members' memory is mapped. */
void dsp_node_sum_begin(struct dsp_upstream *u, struct dsp_stamp attempt, struct dsp_peer *const *members,
                        size_t member_count);
void dsp_node_sum_abandon(struct dsp_upstream *u);

/* A PUSH may come before the head's word, and a worker that pushes early sends several. */
void dsp_node_sum_on_push(struct dsp_upstream *u, struct dsp_peer *p, const struct dsp_packet *packet);
