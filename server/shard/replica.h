/* Both ends of the link between a replica and its primary.
 *
 * The replica fetches chunks: all of each step's sum, and some of the other vectors while it is being filled
 * or checked. To the primary it is one more peer, for which nothing has to be remembered. The head asks for
 * one fetch at a time, and commits nothing meanwhile, so both copies are at the same version throughout.
 * head/replicas.h decides what is fetched when. */
#pragma once

#include "server/shard/op.h"

struct dsp_replica_link;

/* The replica's end. These carry out the commands of the same names. A link that cannot be opened is NULL,
 * and the head is told why. The others take that too. */
struct dsp_replica_link *dsp_replica_open_link(struct dsp_shard_core *c, struct dsp_stamp stamp);
void dsp_replica_connect_link(struct dsp_replica_link *l, const Dsp__Route *route);
enum dsp_status dsp_replica_fetch(struct dsp_replica_link *l, const Dsp__Fetch *command,
                                  struct dsp_stamp stamp, struct dsp_error *err);
void dsp_replica_close_link(struct dsp_replica_link **link);

/* The primary's end, which answers a FETCH. After a failure, the payload is still the caller's. */
enum dsp_status dsp_replica_serve(struct dsp_peer *p, const struct dsp_packet *packet,
                                  struct dsp_payload payload, struct dsp_error *err);
