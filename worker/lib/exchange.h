/* Pushes and pulls: vectors to and from the shards.
 *
 * A slice moves either as one packet, if its shard has mapped the worker's memory, or as messages, a few
 * chunks at a time. Messages may carry 16-bit values, which pass through a buffer of their own. The worker's
 * vectors are always fp32. */
#pragma once

#include "worker/lib/window.h"

struct dsp_exchange {
    struct dsp_session *session;
    struct dsp_vectors *vectors;
    struct dsp_window *window; /* It is given its packets. */
    enum dsp_dtype push_type, broadcast_type;
    struct dsp_route *routes; /* By shard. They outlast the session's links, until the transport is closed. */
    size_t route_count;
    uint64_t moves;                  /* It rises whenever any transfer makes progress. */
    struct dsp_halves *spare_halves; /* Registered buffers for 16-bit chunks. Closing UCX frees them. */
};

/* Opens the session's transport, which a Join needs, unless it is open. */
enum dsp_status dsp_exchange_open(struct dsp_exchange *x, struct dsp_error *err);

/* Makes a route and a link to each shard, and begins to prove them. */
enum dsp_status dsp_exchange_connect(struct dsp_exchange *x, const struct dsp_layout *layout,
                                     const Dsp__Routes *reply, struct dsp_error *err);

/* Registers the memory that messages will use, if there are to be any. No push or pull may start before it
 * has returned. The session may close meanwhile. */
enum dsp_status dsp_exchange_register(struct dsp_exchange *x, struct dsp_error *err);

/* Ends all transfers, once the session is down. Returns whether some shard may yet answer a pull by writing
 * to the worker's memory. */
bool dsp_exchange_close(struct dsp_exchange *x);

/* The kind of a transfer that is under way, and its shard. A pull counts only if its version is `committed`.
 */
Dsp__Transfer dsp_exchange_pending(const struct dsp_exchange *x, uint64_t committed);

/* How long a pull and a push take. Until they have been timed, it goes by the echoes. */
Dsp__TransferTimes dsp_exchange_times(const struct dsp_exchange *x);

/* Each starts to send a whole vector, and goes on between calls. */
void dsp_exchange_push_parameters(struct dsp_exchange *x);
void dsp_exchange_push_gradient(struct dsp_exchange *x, struct dsp_stamp stamp, double weight);

/* Whether the parameters are of `version`, and no shard will write to them. Unless they must
 * be `exact`, values that were rounded to the job's broadcast type will do. Any are of DSP_NO_VERSION. */
bool dsp_exchange_has(const struct dsp_exchange *x, uint64_t version, bool exact);

/* Asks each shard for that version, unless it has been asked. A shard may answer with a later one, whose
 * Commit is then on its way. Call it again after every turn of the loop until the above is true, since a pull
 * that an update overtakes has to be repeated. */
void dsp_exchange_pull(struct dsp_exchange *x, uint64_t version, bool exact);
