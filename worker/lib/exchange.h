/* The worker's routes to the shards, over which push.h and pull.h move its vectors.
 *
 * A slice moves as a few packets if a daemon has mapped the worker's memory: the shard itself, or a relay on
 * the worker's machine. Otherwise it moves as messages, a few chunks at a time, which may carry 16-bit or
 * quantized values. The worker's vectors are always fp32. */
#pragma once

#include "worker/lib/staging.h"
#include "worker/lib/window.h"

struct dsp_exchange {
    struct dsp_session *session;
    struct dsp_vectors *vectors;
    struct dsp_window *window; /* It is given its packets. */
    struct dsp_staging staging;
    enum dsp_dtype push_type, broadcast_type;
    struct dsp_route *routes; /* By shard. They outlast the session's links, until the transport is closed. */
    size_t route_count;
    bool relays_push, relays_pulls; /* For the routes that have a relay, as the head last said. */
    uint64_t moves;                 /* It rises whenever any transfer makes progress. */
};

/* Opens the session's transport, which a Join needs, unless it is open. */
enum dsp_status dsp_exchange_open(struct dsp_exchange *x, struct dsp_error *err);

/* Makes a route and a link to each shard, and begins to prove them. */
enum dsp_status dsp_exchange_connect(struct dsp_exchange *x, const struct dsp_layout *layout,
                                     const Dsp__Routes *reply, struct dsp_error *err);

/* Checks the paths that the shards have chosen, and makes their memory ready. No push or pull may start
 * before it has returned. The session may close meanwhile. */
enum dsp_status dsp_exchange_prepare(struct dsp_exchange *x, const Dsp__Routes *reply, struct dsp_error *err);

/* Adds relays to the routes, and pulls through them from now on. The session may close meanwhile. */
enum dsp_status dsp_exchange_add_relays(struct dsp_exchange *x, const Dsp__Relays *relays,
                                        struct dsp_error *err);

/* Whether any slice has a network to cross. */
bool dsp_exchange_uses_network(const struct dsp_exchange *x);

/* Ends all transfers, once the session is down. Returns whether some shard may yet answer a pull by writing
 * to the worker's memory. */
bool dsp_exchange_close(struct dsp_exchange *x);

/* The kind of a transfer that is under way, and its shard. A pull counts only if its version is `committed`.
 */
Dsp__Transfer dsp_exchange_pending(const struct dsp_exchange *x, uint64_t committed);

/* How long a pull and a push take. Until they have been timed, it goes by the echoes. */
Dsp__TransferTimes dsp_exchange_times(const struct dsp_exchange *x);
