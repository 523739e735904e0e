/* Proves a route to a shard, and times it, before the worker is given any work.
 *
 * One packet alone goes there and back, which is all that mapped memory needs. If the slice travels as
 * messages, it takes turns with a chunk a few times, since a network may pass small packets and drop large
 * ones. */
#pragma once

#include "worker/lib/session.h"

/* Start it zeroed, and deregister its `bytes` once the transport is closed. */
struct dsp_echo {
    struct dsp_session *session;
    struct dsp_packet packet; /* Its serial is the number of the round. */
    unsigned rounds_left;     /* Counting the one that is under way. */
    void *bytes;              /* What is sent, and after that what comes back. */
    size_t size;
    double sent_s;
    double bare_s, chunk_s; /* The quickest round without a chunk, and with one. */
};

/* `size` is that of a chunk, or 0 if the route has no use for one. */
enum dsp_status dsp_echo_begin(struct dsp_echo *e, struct dsp_session *session, uint16_t shard, size_t size,
                               struct dsp_error *err);
void dsp_echo_on_packet(struct dsp_echo *e, const struct dsp_packet *packet, struct dsp_payload payload);

/* How long so many bytes would take in one direction; or 0 if the route has had no chunk. */
double dsp_echo_estimate_s(const struct dsp_echo *e, size_t bytes);

/* Completes the time of a transfer through a tunnel. A sender there is done when the socket has the bytes,
 * and a receiver begins when the first have come, so neither sees them on their way. */
double dsp_echo_add_flight(const struct dsp_echo *e, size_t bytes, double seconds);
