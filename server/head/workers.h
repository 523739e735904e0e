/* The worker table: what the head knows of each worker that the ledger need not know, such as its name, its
 * connection and its user state. */
#pragma once

#include "proto/metrics.h"
#include "proto/user_state.h"
#include "server/head/change.h"
#include "server/head/conn.h"
#include "server/head/faults.h"
#include "server/ledger/events.h"

enum dsp_entry_state {
    DSP_ENTRY_PREPARING, /* It has a number and the job's config, and is loading its model and data. */
    DSP_ENTRY_QUEUED,    /* It has asked to join. */
    DSP_ENTRY_ADMITTING, /* It has a name and a credential, which the shards are being told. */
    DSP_ENTRY_PROVING,   /* It has its routes, and is trying them. */
    DSP_ENTRY_NEWCOMER,  /* The update is on the workers, and it has yet to load the training state. */
    DSP_ENTRY_WORKING,   /* The ledger knows it. */
};

/* Whether a worker goes through its node's relays. It only ever rises. */
enum dsp_relaying {
    DSP_RELAYING_NOT_YET,
    DSP_RELAYING_MAPPING, /* They are mapping its memory. */
    DSP_RELAYING_OFFERED, /* It has been told of them. */
    DSP_RELAYING_ATTACHED,
    DSP_RELAYING_NEVER, /* One of them cannot, or has failed. */
};

struct dsp_worker_entry {
    struct dsp_conn *conn;
    TAILQ_ENTRY(dsp_worker_entry) next;
    uint32_t number;
    enum dsp_entry_state state;
    double since_s;               /* In that state. */
    struct dsp_flow_control flow; /* As the worker last sent it. */
    uint64_t epoch_sent;
    Dsp__Join *join; /* NULL until it is queued. From its admission on, it lacks the model's manifest. */
    double delayed_until_s; /* It has failed too often to be admitted before then, */
    bool on_probation;      /* or, with this, even when the job has no other worker. */
    bool is_unreachable;    /* The last two of those were of its data path, as it tried to join. */
    bool awaits_founder;    /* It is a guest, and has been told that it cannot be the first worker. */
    bool can_be_main;
    Dsp__RoomRequest *room_request; /* NULL unless it is waiting for the answer, */
    size_t reservations_due;        /* and how many shards have yet to give theirs. */

    /* From its admission on. */
    struct dsp_stamp stamp; /* The incarnation, and its credential. */
    char name[DSP_NAME_SIZE];
    struct dsp_caps caps;
    struct dsp_transfer_times estimate; /* From its echoes. */
    Dsp__DataPath *data_paths;          /* By shard. */
    char *fallback_reason;              /* Why some shard has no faster one, or NULL. */
    bool sends_lengths;                 /* It is the first worker. */
    bool sends_parameters;              /* It is the first worker of a new job. */
    size_t shards_due;                  /* How many have yet to admit it. */

    struct dsp_node *node; /* NULL unless it has its routes, and shares its memory. */
    enum dsp_relaying relaying;
    Dsp__DataPath *relay_paths; /* By its node's relays. */
    size_t relays_due;

    struct {
        Dsp__Transfer__Kind kind; /* These two are as the worker last said. */
        uint32_t shard;
        double moved_s; /* When any part of a transfer was last known to arrive. */
    } transfer;
    uint64_t bytes_sent, bytes_received; /* As it last said. */
    struct dsp_stamp push_sent;          /* The earliest step and attempt for which it may yet say that. */
    uint64_t joined_step;                /* How many were committed when it began to work. */
    bool convicted;
    bool buffers_spoilt; /* It has had a loss that was not finite, which BatchNorm never forgets. */
    bool blamed;         /* The log has named it for its sums. */
    bool link_broke;     /* A shard has said so. */
    enum { DSP_STATE_NOT_WITHHELD, DSP_STATE_WITHHELD, DSP_STATE_WITHHELD_AND_LOGGED } state_withheld;
    double logged_wait_s; /* The start of the last wait for it that the log has mentioned. */

    /* If the update is on the workers. */
    enum { DSP_LOAD_NONE, DSP_LOAD_DUE, DSP_LOAD_UNDER_WAY, DSP_LOAD_BROKEN_OFF } load;
    uint32_t pieces;              /* That it has had in that load. */
    uint64_t digest, digest_step; /* Its last. */
    bool has_drifted;             /* The log has said so. */
    bool is_returning; /* It had the training state when the job was last loaded, so the job waits for it. */

    Dsp__Metrics metrics;           /* Of its last push. */
    struct dsp_user_states pushed;  /* In this attempt. They become the job's with the commit. */
    struct dsp_user_states at_once; /* An item that waits for no commit, while it arrives. */
};

struct dsp_workers {
    TAILQ_HEAD(, dsp_worker_entry) list; /* Oldest first. */
    struct dsp_worker_entry **by_number; /* DSP_MAX_WORKERS long, and NULL where there is none. */
    size_t queued;
    bool has_room_requests;             /* That no shard has been told of. */
    struct dsp_user_states user_states; /* The job's, as of the last commit. */
    struct dsp_faults faults;
};

#define DSP_EACH_WORKER(w, all) \
    for (struct dsp_worker_entry * (w) = TAILQ_FIRST(&(all)->list); (w); (w) = TAILQ_NEXT(w, next))

static inline bool dsp_worker_entry_is_guest(const struct dsp_worker_entry *w)
{
    return w->conn->guest.invitation != 0;
}

/* Makes the connection a worker's. A worker that has been here before gets its old number, if that is free.
 */
enum dsp_status dsp_workers_add(struct dsp_workers *all, struct dsp_conn *conn, uint64_t former_credential,
                                struct dsp_error *err);
void dsp_workers_remove(struct dsp_workers *all, struct dsp_worker_entry *w);
void dsp_workers_move(struct dsp_workers *all, struct dsp_worker_entry *w, enum dsp_entry_state state);

/* Each returns NULL unless such a worker has been admitted. */
struct dsp_worker_entry *dsp_workers_find_name(const struct dsp_workers *all, const char *name);
struct dsp_worker_entry *dsp_workers_find_credential(const struct dsp_workers *all, uint64_t credential);

/* The name that a queued worker would get if it were admitted now, or else the one that it has. */
struct dsp_name {
    char text[DSP_NAME_SIZE];
} dsp_workers_name_of(const struct dsp_workers *all, const struct dsp_worker_entry *w);

/* Closes the connection of each worker that has reached that state. */
void dsp_workers_close(struct dsp_workers *all, enum dsp_entry_state at_least, const struct dsp_error *why);

/* Corks the connection of every worker, or uncorks it. */
void dsp_workers_cork(struct dsp_workers *all, bool corked);

void dsp_worker_entry_send(const struct dsp_worker_entry *w, const Dsp__Frame *frame, uint64_t step,
                           uint32_t attempt);

/* Sends the user state that all workers share, and this worker's own. */
void dsp_workers_send_user_states(const struct dsp_workers *all, const struct dsp_worker_entry *w);

/* Whether any worker keeps user state of its own in the job, as a stream does to rewind. */
bool dsp_workers_have_own_state(const struct dsp_workers *all);

/* How many of the shards reach the worker by that path. */
size_t dsp_worker_entry_paths(const struct dsp_worker_entry *w, size_t shard_count, Dsp__DataPath path);
