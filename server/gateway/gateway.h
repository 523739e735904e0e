/* The gateway stands in for guests inside the cluster. It is a thread of the head's process, with a loop of
 * its own, so that their encryption and their payloads never hold up the head's.
 *
 *     guest <== TLS: frames and packets ==> gateway <--- frames ---> head
 *                                              ^---- packets, over UCX ---> every shard
 *
 * To the head a guest is then one more channel, and to a shard one more worker or relay. The head decides
 * what a guest may ask for (head/guests.h), and the gateway what packets it may send (forwarder.h). */
#pragma once

#include "proto/channel.h"

struct dsp_gateway;

/* `local` is as for dsp_ucx_open(). */
enum dsp_status dsp_gateway_open(const union dsp_address *local, struct dsp_gateway **out,
                                 struct dsp_error *err);

/* Takes over a guest's channel, from inside its `opened`, and replaces it by one of the caller's loop that
 * leads to the guest through the gateway. A failure changes nothing. */
enum dsp_status dsp_gateway_take(struct dsp_gateway *g, uv_loop_t *loop, struct dsp_channel **channel,
                                 const struct dsp_channel_events *events, void *owner, struct dsp_error *err);

/* Call it once those channels have closed. It gives their last frames a moment to leave. Takes NULL. */
void dsp_gateway_close(struct dsp_gateway *g);
