/* The part of transport.h that needs no network: packets without a payload, between processes that share a
 * network namespace. Each call is as its namesake there. */
#pragma once

#include "proto/transport.h"

struct dsp_local_transport;
struct dsp_local_link;

/* `number` is its address, and must be unguessable so that nobody else has it. */
enum dsp_status dsp_local_transport_open(uv_loop_t *loop, uint64_t number, dsp_packet_fn *on_packet,
                                         void *owner, struct dsp_local_transport **out,
                                         struct dsp_error *err);
void dsp_local_transport_close(struct dsp_local_transport *t);

/* Returns NULL if that transport is out of reach. The link learns that it has gone only by sending to it. */
struct dsp_local_link *dsp_local_link_open(uv_loop_t *loop, uint64_t number, dsp_broken_fn *broken,
                                           void *owner);
void dsp_local_link_close(struct dsp_local_link *link);
void dsp_local_link_notify(struct dsp_local_link *link, const struct dsp_packet *packet);
