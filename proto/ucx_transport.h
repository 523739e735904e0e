/* The part of transport.h that UCX carries: packets as active messages, and their payloads by rendezvous.
 * Each call is as its namesake there. */
#pragma once

#include "proto/transport.h"

struct dsp_ucx_transport;
struct dsp_ucx_link;

enum dsp_status dsp_ucx_transport_open(uv_loop_t *loop, const struct dsp_ucx *ucx, dsp_packet_fn *on_packet,
                                       void *owner, struct dsp_ucx_transport **out, struct dsp_error *err);
void dsp_ucx_transport_close(struct dsp_ucx_transport *t);
ProtobufCBinaryData dsp_ucx_transport_address(const struct dsp_ucx_transport *t);

void dsp_ucx_transport_receive(struct dsp_ucx_transport *t, struct dsp_payload payload, void *buffer,
                               ucs_memory_type_t memory, dsp_transfer_fn *done, void *context);
void dsp_ucx_transport_decline(struct dsp_ucx_transport *t, struct dsp_payload payload);

enum dsp_status dsp_ucx_link_open(struct dsp_ucx_transport *t, const void *address, dsp_broken_fn *broken,
                                  void *owner, struct dsp_ucx_link **out, struct dsp_error *err);
void dsp_ucx_link_close(struct dsp_ucx_link *link);

/* A packet alone has a `size` of 0, and needs no `done`. */
void dsp_ucx_link_send(struct dsp_ucx_link *link, const struct dsp_packet *packet, const void *payload,
                       size_t size, ucs_memory_type_t memory, dsp_transfer_fn *done, void *context);
