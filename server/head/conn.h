/* The head's TCP connections, from workers, shard servers and dsctl. A guest's goes through the gateway.
 *
 * Closing one takes two steps, so that any code may do it at any time. dsp_conn_close() ends the channel at
 * once, and later sends are dropped. The connection, and the worker or shard on it, stay valid until the
 * DSP_HEAD_CLOSED event has been handled. */
#pragma once

#include "proto/channel.h"
#include "server/gateway/gateway.h"
#include "server/head/invitations.h"
#include "server/io/request.h"

enum dsp_conn_role {
    DSP_ROLE_UNAUTHENTICATED,
    DSP_ROLE_CLIENT, /* It has shown a key, and may make requests or take one of the other roles. */
    DSP_ROLE_SHARD,
    DSP_ROLE_WORKER,
};

struct dsp_conn {
    struct dsp_conns *all;
    TAILQ_ENTRY(dsp_conn) next;
    struct dsp_channel *channel; /* NULL once it is closed. */
    struct dsp_error why_closed;
    struct dsp_address_text address;
    struct dsp_address_text host; /* The same without the port; or empty, if it is the head's own. */
    struct dsp_request request;

    Dsp__Frame *deferred; /* A JobRequest that came too soon, or NULL. */
    bool is_deferred;     /* It has yet to be handled. */

    enum dsp_conn_role role;
    struct dsp_guest guest;
    struct dsp_worker_entry *worker;
    struct dsp_shard_slot *slot; /* A shard server that comes as the job is ending gets none. */
};

struct dsp_conns {
    struct dsp_events *events;
    const struct dsp_key *key;
    const struct dsp_invitations *invitations;
    uv_tcp_t listener;
    struct dsp_gateway *gateway; /* NULL until a guest has come. Close it once the loop has. */
    TAILQ_HEAD(, dsp_conn) list; /* Oldest first. */
    size_t unauthenticated;
    bool has_deferred;
    uint64_t warning_minute, warnings; /* How many refusals that minute has had. */
    double quiet_until_s;              /* Until then, the log says no more of a lack of descriptors. */
};

/* `listener` must have been initialised. This fills in the port of `address` if that is 0. */
enum dsp_status dsp_conns_listen(struct dsp_conns *all, union dsp_address *address, struct dsp_error *err);
void dsp_conns_accept(struct dsp_conns *all);

/* Takes DSP_HEAD_OPENED. After a failure, close the connection. */
enum dsp_status dsp_conn_on_opened(struct dsp_conn *c, struct dsp_error *err);

/* Closes the connections of an invitation that has been revoked. */
void dsp_conns_revoke(struct dsp_conns *all, uint64_t invitation);

/* Call it before the connection becomes a worker's. It fails as dsp_descriptors_check_worker() does, and says
 * so in the log once a minute. */
enum dsp_status dsp_conn_check_room(const struct dsp_conn *c, size_t unsettled, struct dsp_error *err);

/* `stamp` may be NULL. */
void dsp_conn_send(struct dsp_conn *c, const Dsp__Frame *frame, const struct dsp_stamp *stamp);

/* Tells the peer why. It does nothing to a connection that is closed already. */
void dsp_conn_close(struct dsp_conn *c, const struct dsp_error *why);

/* Logs why a peer was turned away, but only a few times a minute, so that no peer can fill the disk. */
void dsp_conn_log_refusal(const struct dsp_conn *c);
/* Keeps a frame, and has all that are kept handled as if they had just come. */
void dsp_conn_defer(struct dsp_conn *c, const Dsp__Frame *frame);
void dsp_conns_resume(struct dsp_conns *all);

void dsp_conn_free(struct dsp_conn *c);
