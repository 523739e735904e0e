/* Proves a route to a shard, and times it, before the worker is given any work.
 *
 * One packet alone goes there and back, which is all that mapped memory needs. If the slice travels as
 * messages, a chunk follows a few times, since a network may pass small packets and drop large ones. */
#pragma once

#include "worker/lib/session.h"

/* Start it zeroed, and deregister its `bytes` once the transport is closed. */
struct dsp_echo {
    struct dsp_session *session;
    struct dsp_packet packet; /* Its serial is the number of the round. */
    unsigned rounds_left;     /* Counting the one that is under way. */
    void *bytes;              /* What is sent, and after that what comes back. */
    size_t size;
    double sent_s, quickest_s; /* The latter of a round with a chunk, or 0 if there is none. */
};

/* `size` is that of a chunk, or 0 if the route has no use for one. */
enum dsp_status dsp_echo_begin(struct dsp_echo *e, struct dsp_session *session, uint16_t shard, size_t size,
                               struct dsp_error *err);
void dsp_echo_on_packet(struct dsp_echo *e, const struct dsp_packet *packet, struct dsp_payload payload);
