/* A worker's connection to its job: the control channel to the head, and a link to each shard.
 *
 * A worker may have several sessions in turn, since it joins again when it is evicted or the head restarts.
 * Any module may close the session or end the worker at any time, and later sends are then dropped. The rest
 * of what a session leaves behind is cleared inside the caller's next call, by join.c. */
#pragma once

#include "proto/channel.h"
#include "proto/transport.h"
#include "worker/lib/progress.h"

enum dsp_session_state {
    DSP_SESSION_DOWN,
    DSP_SESSION_CONNECTING,
    DSP_SESSION_CONNECTED, /* The head has described the job. */
    DSP_SESSION_JOINING,   /* The Join has been sent. */
    DSP_SESSION_PROVING,   /* It has its routes, and gets its reply once it has shown that they work. */
    DSP_SESSION_JOINED,
    DSP_SESSION_FINISHING, /* The job's last step is committed, and only the final parameters remain. */
    DSP_SESSION_ENDED,     /* The worker can only be closed. */
};

struct dsp_session {
    struct dsp_progress *progress;
    enum dsp_session_state state;
    struct dsp_error why; /* Why it is down, or how the worker ended. */
    bool took_part;       /* The caller's dsp_worker_join() has succeeded. */
    bool is_guest;
    bool draining;
    bool has_training_state; /* It may be the last copy, so the worker leaves only when the head lets it. */
    int wake_fd;             /* An eventfd, raised when a session is over or about to be. */
    void (*log)(void *context, const char *line);
    void *log_context;

    struct dsp_channel *channel; /* NULL while it is down, and once it has ended. */
    struct dsp_address_text head;
    Dsp__Job *job;          /* As the latest head described it. */
    struct dsp_stamp stamp; /* The incarnation and our credential, as of the last join. */
    char *reply;            /* To the last request. */

    uint64_t bytes_sent, bytes_received; /* As in a TransferTimes. */

    struct dsp_ucx *ucx; /* NULL until the model is declared. */
    struct dsp_transport *transport;
    struct dsp_shard_link {
        struct dsp_session *session;
        struct dsp_link *link;
        char name[24];
    } * links; /* By shard. There are none unless the session has its routes and is still up. */
    size_t link_count;
    struct dsp_shard_link *relay_links; /* NULL until the head has named relays. */
    size_t relay_link_count;
    bool awaits_room;
    struct dsp_error link_error;
    uv_timer_t link_grace;
};

void dsp_session_move(struct dsp_session *s, enum dsp_session_state state);

static inline bool dsp_session_has_joined(const struct dsp_session *s)
{
    return s->state == DSP_SESSION_JOINED || s->state == DSP_SESSION_FINISHING;
}

/* Returns DSP_OK while the worker lives, and afterwards how it ended. */
enum dsp_status dsp_session_outcome(const struct dsp_session *s, struct dsp_error *err);

void dsp_session_send(struct dsp_session *s, const Dsp__Frame *frame, uint64_t step);
void dsp_session_log(const struct dsp_session *s, const char *line);

/* Sends a request of the control socket's, and runs the loop until `reply` is in or the session is over. */
enum dsp_status dsp_session_request(struct dsp_session *s, const char *text, struct dsp_error *err);

/* It closes the session, and succeeds, if a shard turns out to have died. */
enum dsp_status dsp_session_open_links(struct dsp_session *s, const Dsp__Routes *reply,
                                       struct dsp_error *err);

/* It closes the session if a relay is out of reach. */
void dsp_session_open_relay_links(struct dsp_session *s, const Dsp__Relays *relays);

/* Has the shards on this machine take their memory, and runs the loop until they have or the session is over.
 */
void dsp_session_request_room(struct dsp_session *s, const Dsp__RoomRequest *request);

/* Each tells the head why, and does nothing to a worker that has ended. A worker whose session is only closed
 * joins again. */
void dsp_session_close(struct dsp_session *s, const struct dsp_error *why);
void dsp_session_end(struct dsp_session *s, const struct dsp_error *why);

/* Ends a worker that no head will have. */
void dsp_session_give_up(struct dsp_session *s, struct dsp_error why);

/* Takes the news that the channel has closed by itself. */
void dsp_session_on_closed(struct dsp_session *s, const struct dsp_error *why);
