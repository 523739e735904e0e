/* The way back through a relay: pulls a distant shard's slice once, and writes each chunk to every worker of
 * the node that was waiting when the first one came.
 *
 * The relay keeps no copy, so a worker that asks later than that causes another pull. Workers ask before a
 * version exists, which makes that rare. */
#pragma once

#include "server/shard/upstream.h"

void dsp_node_pull_on_request(struct dsp_upstream *u, struct dsp_peer *p, const struct dsp_packet *packet);

/* Takes VALUES from the shard. After a failure, the payload is still the caller's. */
enum dsp_status dsp_node_pull_on_values(struct dsp_upstream *u, const struct dsp_packet *packet,
                                        struct dsp_payload payload, struct dsp_error *err);

/* Asks the shard for what the workers now need. Call it when a client has been removed. */
void dsp_node_pull_advance(struct dsp_upstream *u);
