/* A relay stands between the workers of its daemon's node and some shards on other nodes, so that one copy of
 * each slice crosses the network each way, however many workers there are.
 *
 * To the workers it is those shards, with their memory mapped. To the shards it is one more worker, with a
 * credential of its own. It holds nothing that outlasts a transfer, so losing it costs no step. node_sum.h
 * and node_pull.h have the two directions, and head/nodes.h decides who relays what. */
#pragma once

#include "server/shard/upstream.h"

/* These carry out the commands of the same names. A relay that cannot be opened is NULL, and the head is told
 * why. */
struct dsp_relay *dsp_relay_open(struct dsp_shard_core *c, struct dsp_stamp stamp);
enum dsp_status dsp_relay_connect(struct dsp_relay *r, const Dsp__Routes *routes, struct dsp_error *err);
void dsp_relay_node_sum(struct dsp_relay *r, const struct dsp_peers *peers, const Dsp__NodeSum *command,
                        struct dsp_stamp stamp);

/* The rest take NULL for a relay. */

void dsp_relay_close(struct dsp_relay *r);

/* Takes a worker's PUSH or PULL for another shard. After a failure, decline the payload and revoke the peer.
 */
enum dsp_status dsp_relay_on_packet(struct dsp_relay *r, struct dsp_peer *p, const struct dsp_packet *packet,
                                    struct dsp_payload payload, struct dsp_error *err);

/* Call it before a peer is revoked. */
void dsp_relay_forget(struct dsp_relay *r, const struct dsp_peer *p);

/* Whether a chunk has left or arrived since the last call. */
bool dsp_relay_take_progress(struct dsp_relay *r);
