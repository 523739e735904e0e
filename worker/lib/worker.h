/* The inside of a worker, shared by:
 *
 *     worker.c    its beginning and its end
 *     session.c   the connection to a head, of which it may have several in turn
 *     model.c     declaring the model
 *     join.c      joining, and joining again
 *     steps.c     leases and reports
 *     sum.c       the gradient, between the two
 *     stream.c    claims
 *     steering.c  records, epochs, holds and requests
 *     exchange.c  vectors to and from the shards
 *     gpu.c       vectors that are on a GPU, and probe.c, which tries UCX on them
 *     state.c     buffers and blobs
 *
 * All of it is guarded by the pump. */
#pragma once

#include <stdatomic.h>

#include "dsparam.h"
#include "proto/channel.h"
#include "proto/layout.h"
#include "proto/locator.h"
#include "proto/region.h"
#include "proto/transport.h"
#include "proto/user_state.h"
#include "worker/lib/gpu.h"
#include "worker/lib/pump.h"

/* A slice on its way to a shard. A newer one replaces it. */
struct dsp_upload {
    struct dsp_packet packet;
    size_t chunks_unsent, chunks_out;
};

struct dsp_download {
    bool asked;
    uint64_t wanted, held;
    enum dsp_dtype type; /* Afterwards, what the parameters in the buffer were rounded to. */
    uint32_t serial;
    size_t chunks_offered, chunks_in;
    uint64_t version; /* Of the chunks so far; DSP_NO_VERSION if they differ. */
};

/* The way to one shard. */
struct dsp_route {
    struct dsp_worker *worker;
    struct dsp_extent slice;
    Dsp__DataPath in_place;
    struct dsp_link *link; /* NULL once the session is over. */
    struct dsp_upload upload;
    struct dsp_download download;
    uint64_t version; /* Of the slice in the buffer, or DSP_NO_VERSION. */
};

struct dsp_worker_states {
    bool used, has_own;              /* By the caller, ever. */
    struct dsp_user_states initial;  /* As set before joining. */
    struct dsp_user_states arriving; /* From the head, ahead of a Welcome or the finish. */
    struct dsp_user_states bequest;  /* The shared blobs that came with the main worker's role. */
    struct dsp_user_states settled;  /* The job's, in place of `initial`. */
    struct dsp_user_states staged;   /* Set since the last report. */
    struct dsp_user_states changed;  /* To go with the next push. */
};

/* What the gradient buffer holds. */
struct dsp_sum {
    uint64_t step; /* 0 if it is clear. */
    double weight;
    bool pushed;
    bool spent;   /* Its step is decided, or its session over. */
    bool suspect; /* The step's gradient was not finite. */
};

struct dsp_record {
    uint64_t step;
    char *text;
};

struct dsp_worker_watch {
    bool offered, main, hold;
    bool record_due;            /* Of the last commit. */
    struct dsp_record *records; /* Oldest first. */
    size_t count, capacity;
    struct dsp_record shown; /* To the caller, who has not come back since. */
    uint64_t seen;
    uint64_t epoch, epochs; /* The job's, and how many this worker may take leases of, or 0. */
    char *reply;
};

struct dsp_held_lease {
    uint64_t step;
    Dsp__Lease *lease;
};

struct dsp_worker {
    struct dsp_pump pump;
    enum { DSP_WORKER_NEW, DSP_WORKER_CONNECTED, DSP_WORKER_DECLARED, DSP_WORKER_JOINED } stage;
    struct dsp_error end; /* Once its code is set, the worker can only be closed. */
    int wake_fd;          /* An eventfd, raised when a session ends or is about to. */
    char *name;
    void (*log)(void *context, const char *line);
    void *log_context;

    struct dsp_locator locator;
    struct dsp_channel *channel; /* NULL between sessions. */
    struct dsp_error lost;       /* Why the last one ended. */
    unsigned fruitless_sessions; /* In a row, without a micro-batch. */
    double reconnect_s;
    bool greeted, may_share;
    struct dsp_address_text head;
    uv_timer_t timer, expiry; /* For sessions; for a guess. */
    uv_async_t drain_wish;
    atomic_bool cancelled; /* That wish is to leave at once. */
    bool draining;
    uint32_t index;
    Dsp__Job *job_message;
    struct dsp_job job;
    struct dsp_worker_watch watch;
    struct dsp_stamp identity; /* The incarnation and our token. */

    Dsp__Manifest *manifest;
    char *config_offer;
    Dsp__Join *application; /* All of a Join but the UCX address and the region. */
    uint32_t *lengths;      /* For a head that has to be told them. */
    size_t length_count;
    struct dsp_layout layout;
    union dsp_address local;
    ucp_context_h context;
    struct dsp_transport *transport;
    struct dsp_machine machine;
    struct dsp_region region;
    struct dsp_worker_gpu gpu;
    Dsp__JoinReply *welcome;
    struct dsp_route *routes; /* By shard. */
    size_t route_count;
    struct dsp_error link_error;
    struct dsp_worker_states state;

    struct dsp_held_lease *leases; /* Oldest first. */
    size_t lease_count, lease_capacity;
    struct dsp_held_lease running;
    double running_since_s;
    enum { DSP_STREAM_NONE, DSP_STREAM_READING, DSP_STREAM_CLAIMED, DSP_STREAM_ENDED } stream;
    Dsp__Claim *claim; /* The last. */
    Dsp__Claim guess;  /* The size of the last batch that was reported. */
    uint64_t updates;
    struct dsp_sum sum;
    uint64_t committed;          /* The last step known to be decided. */
    double loss_scale;           /* Of the step after it. */
    struct dsp_stamp push_asked; /* Step 0 when no push is owed. */
    bool buffers_asked;          /* With it. */
    bool trained;                /* Some session has committed a step. */
    bool finishing;              /* `committed` was the job's last step. */
};

/* worker.c */

void dsp_worker_log(const struct dsp_worker *w, const char *line);

/* Ends the worker, unless it has ended already, and tells the head why. */
void dsp_worker_end(struct dsp_worker *w, const struct dsp_error *why);

/* The same, for a head that will not have it. To a worker that has joined, DSP_DONE would promise too much.
 */
void dsp_worker_turn_back(struct dsp_worker *w, const struct dsp_error *why);

/* DSP_OK while the worker lives; afterwards, how it ended. */
enum dsp_status dsp_worker_outcome(const struct dsp_worker *w, struct dsp_error *err);

/* The same, but it also fails with `rule` unless the worker is at that stage. */
enum dsp_status dsp_worker_expect_stage(const struct dsp_worker *w, unsigned stage, const char *rule,
                                        struct dsp_error *err);

/* Copies a caller's struct that starts with its size. Fields that the caller's version lacks are zero. */
enum dsp_status dsp_read_sized(void *to, size_t our_size, const void *from, const char *type,
                               struct dsp_error *err);

/* The reverse: `from` is ours, and fills as much as the caller's version has. */
enum dsp_status dsp_write_sized(void *to, const void *from, const char *type, struct dsp_error *err);

/* session.c */

/* Waits for a head, with back-off, until it has described the job. A failure ends the worker. */
enum dsp_status dsp_session_open(struct dsp_worker *w, double timeout_s, struct dsp_error *err);
void dsp_session_close(struct dsp_worker *w, const struct dsp_error *why);

/* Does nothing between sessions. */
void dsp_worker_send(struct dsp_worker *w, const Dsp__Frame *frame, uint64_t step);

/* join.c */

/* Returns once the worker is a member of the job again, in a new session: DSP_RESTORED if the caller has
 * state to load. A failure ends the worker. */
enum dsp_status dsp_worker_rejoin(struct dsp_worker *w, struct dsp_error *err);

/* steps.c */

/* Drops the leases and the sum of a session that is over. */
void dsp_steps_forget(struct dsp_worker *w);

enum dsp_status dsp_steps_frame(struct dsp_worker *w, const Dsp__Frame *frame, struct dsp_error *err);

/* sum.c */

void dsp_sum_add(struct dsp_worker *w, uint64_t step, double weight); /* The caller has run a micro-batch. */
void dsp_sum_clear(struct dsp_worker *w); /* Once it is spent. It runs the loop. */

/* stream.c */

/* Tells a new session of the stream's claim, or its end. */
void dsp_stream_renew_claim(struct dsp_worker *w);
void dsp_stream_on_lease(struct dsp_worker *w); /* The running one is the claim's. */

/* steering.c */

/* Takes a frame that may come at any time. Returns false for any other. */
bool dsp_steering_frame(struct dsp_worker *w, const Dsp__Frame *frame);
void dsp_steering_forget(struct dsp_worker *w); /* Of a session that is over. */
Dsp__FlowControl dsp_steering_pace(const struct dsp_worker *w);

/* Makes the oldest record the one `shown`; and tells the head that the caller is done with that. */
void dsp_steering_show(struct dsp_worker *w);
void dsp_steering_acknowledge(struct dsp_worker *w);

/* exchange.c */

/* Makes the Welcome's routes. `broken` gets a route. */
enum dsp_status dsp_exchange_open(struct dsp_worker *w,
                                  void (*broken)(void *route, const struct dsp_error *why),
                                  struct dsp_error *err);
void dsp_exchange_hang_up(struct dsp_worker *w);

/* Closes the transport and frees the routes. Returns whether some shard might still write to the parameters.
 */
bool dsp_exchange_close(struct dsp_worker *w);

dsp_packet_fn dsp_exchange_packet;

/* Each starts to send a whole vector, and goes on between calls. */
void dsp_exchange_supply(struct dsp_worker *w);
void dsp_exchange_push(struct dsp_worker *w, struct dsp_stamp stamp, double weight);

/* Returns true once the buffer holds version `wanted`, or a later one, and the shards will write no more to
 * it. Until then, asks for it as need be: call it again after every turn of the loop. Unless they are to be
 * `exact`, the values are rounded to the job's broadcast type. */
bool dsp_exchange_fetch(struct dsp_worker *w, uint64_t wanted, bool exact);

/* state.c */

/* Each sends what goes with that vector, and then tells the head that it is on its way. */
void dsp_state_supply(struct dsp_worker *w);
void dsp_state_push(struct dsp_worker *w, struct dsp_stamp stamp, bool with_buffers);

void dsp_state_on_report(struct dsp_worker *w);
void dsp_state_on_commit(struct dsp_worker *w);

/* Whether the buffers that have arrived are of the same model as the worker's. */
enum dsp_status dsp_state_match(const struct dsp_worker *w, struct dsp_error *err);

/* Puts what has arrived in place of all that was set since joining. Only inside the caller's call, as is
 * dsp_state_on_commit(), since the caller may hold pointers. */
void dsp_state_take(struct dsp_worker *w);

/* The bequest must be taken before the caller can learn that it is the main worker. */
void dsp_state_on_elected(struct dsp_worker *w);
void dsp_state_take_bequest(struct dsp_worker *w);

void dsp_state_free(struct dsp_worker *w);
