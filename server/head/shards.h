/* The daemon table and the shard table: which daemons there are, which of them hold each slice of the model,
 * and which shards owe an answer.
 *
 * Daemon 0 is the head's own process and takes commands by a call. The others take them over their
 * connections. Nothing else in the head knows the difference. Without replicas, daemon N holds shard N. With
 * them, a shard is wherever placement.h has put it. Daemons that only relay have the last slots, and come and
 * go without harm to the model. */
#pragma once

#include "server/head/conn.h"
#include "server/shard/daemon.h"

/* A command around one message, as with DSP_FRAME. */
#define DSP_COMMAND(KIND, field, message) \
    (&(Dsp__Command){DSP_MESSAGE(command), .what_case = DSP__COMMAND__WHAT_##KIND, .field = (message)})
#define DSP_EMPTY_COMMAND(KIND, field) DSP_COMMAND(KIND, field, &(Dsp__Empty)DSP__EMPTY__INIT)

#define DSP_NOT_A_SHARD SIZE_MAX
#define DSP_NO_DAEMON UINT32_MAX

/* A daemon's place in the table. */
struct dsp_shard_slot {
    Dsp__ShardJoin *join;  /* NULL while the slot is empty. */
    struct dsp_conn *conn; /* NULL for daemon 0. */
    double empty_s;        /* When an empty slot's last daemon was last heard from. */
    uint64_t incarnation;  /* That of its home's last `init`. */
    bool draining;         /* It will exit once the job is saved. */
    bool cannot_save;      /* It has failed to write a part of a checkpoint, so the head does that for it. */

    double ping_s;        /* When the ping that it has not answered was sent, or 0. */
    double stuck_s;       /* For how much of the time since then it has been heard from. */
    bool silent;          /* It has not been heard from for worker_timeout_s. */
    double logged_wait_s; /* As in struct dsp_worker_entry. */

    bool is_surveyed; /* It has been asked for these, in this recovery. */
    Dsp__Holdings *holdings;
};

/* One copy of a shard, as shard/daemon.h numbers them. */
struct dsp_copy {
    uint32_t daemon, number;
    uint64_t id; /* As in an `init`. It is 0 if there is no such copy. */
};

struct dsp_primary {
    struct dsp_copy copy;
    struct dsp_slice slice;
    Dsp__Admitted *admitted; /* Its first such notice, which has its address. */

    bool awaited;
    double since_s;      /* When it was asked. */
    size_t norm_count;   /* How many its answer must have. */
    Dsp__Notice *answer; /* To the last question. */
};

/* Only replicas.c changes `content` and `link`. */
struct dsp_replica {
    struct dsp_copy copy;
    enum dsp_replica_content {
        DSP_REPLICA_NONE,
        DSP_REPLICA_EMPTY,
        DSP_REPLICA_FILLING, /* From here on it takes every sum and makes every update. */
        DSP_REPLICA_IN_SYNC,
        DSP_REPLICA_DROPPED, /* It keeps what it has until the job directory no longer lists it. */
    } content;
    enum dsp_link_state {
        DSP_LINK_DOWN,
        DSP_LINK_OPENING,
        DSP_LINK_ADMITTING,
        DSP_LINK_PROVING,
        DSP_LINK_IDLE,
        DSP_LINK_FETCHING_SUM,
        DSP_LINK_FILLING,
        DSP_LINK_CHECKING,
    } link;
    uint64_t credential;
    double since_s;   /* In the link's state. */
    double stalled_s; /* For how long the link has owed something and moved nothing. */
    struct dsp_error link_error;

    bool is_listed, is_updating;
    struct dsp_stamp sum;    /* The attempt whose sum it has, or is fetching. */
    size_t filled, checked;  /* Chunks. The second goes round and round. */
    uint64_t piece_version;  /* At which it last fetched anything but a sum. */
    double check_s, drift;   /* When the next check is due, and the most that any has found. */
    double retry_s, pause_s; /* After a failure: when to place another, and how long that wait was. */
    uint32_t failed_daemon;
};

struct dsp_shards {
    struct dsp_events *events;
    struct dsp_daemon *own;
    struct dsp_error own_error; /* Of a command to that. */
    bool has_replicas;

    struct dsp_shard_slot *slots;
    size_t count, draining;   /* Of daemons that may hold shards. */
    size_t expected, present; /* Of those that are not extra. */
    size_t daemon_count;      /* No later slot has ever been used. */
    bool does_without;        /* The job has replicas, and no longer waits for those that are absent. */

    struct dsp_primary *primaries;
    struct dsp_replica *replicas;
    size_t wanted, used; /* How many shards were asked for, and how many the model is cut into. */
    Dsp__Init model;     /* As the last `init` had it. */
    uint64_t
        incarnation;  /* Of the model that the shards hold; or 0 if they hold none, or have lost a part. */
    bool has_changed; /* A daemon or a copy has come or gone since replication.c last looked. */

    Dsp__Notice__WhatCase awaited; /* The answer to the last question, which was asked under `stamp`. */
    struct dsp_stamp stamp;
    size_t answers_due;
};

#define DSP_EACH_REPLICA(r, s) \
    for (struct dsp_replica * (r) = (s)->replicas; (r) < (s)->replicas + (s)->used; (r)++)

/* Opens daemon 0, and makes empty slots for the others. Close the table whatever this returns. */
enum dsp_status dsp_shards_open(struct dsp_shards *s, size_t wanted, size_t replicas,
                                struct dsp_daemon_setup setup, struct dsp_error *err);
void dsp_shards_close(struct dsp_shards *s);

static inline bool dsp_shards_only_relays(const struct dsp_shards *s, const struct dsp_shard_slot *slot)
{
    return slot >= s->slots + s->count;
}

/* Such a relay is slow whenever its link is, which excuses nobody else. */
static inline bool dsp_shard_slot_is_guests(const struct dsp_shard_slot *slot)
{
    return slot->conn && slot->conn->guest.invitation;
}

/* Whether that is the slot of a relay or of an extra daemon, for which the job never waits. */
static inline bool dsp_shards_is_optional(const struct dsp_shards *s, const struct dsp_shard_slot *slot)
{
    return slot >= s->slots + s->expected;
}

/* Whether the job has all the daemons that it waits for. */
static inline bool dsp_shards_are_ready(const struct dsp_shards *s)
{
    return s->present == s->expected || s->does_without;
}

static inline bool dsp_replica_follows(const struct dsp_replica *r)
{
    return r->content == DSP_REPLICA_FILLING || r->content == DSP_REPLICA_IN_SYNC;
}

/* "shard 3" or "relay 8", for a slot that is not empty. That is how the daemon was started. */
struct dsp_daemon_name {
    char text[24];
} dsp_shard_slot_name(const struct dsp_shard_slot *slot);

/* The slot that `join` names must be empty. */
void dsp_shards_add(struct dsp_shards *s, struct dsp_conn *conn, const Dsp__ShardJoin *join);

/* Whether the job must be loaded again if it loses that daemon. */
bool dsp_shards_need(const struct dsp_shards *s, size_t daemon);
void dsp_shards_remove(struct dsp_shards *s, struct dsp_shard_slot *slot);

/* Ends the incarnation, as removing a daemon that is needed also does. Nothing that the shards still have to
 * say counts. */
void dsp_shards_lose_model(struct dsp_shards *s);

/* The shard of which that copy is the primary, or DSP_NOT_A_SHARD. */
size_t dsp_shards_served_by(const struct dsp_shards *s, size_t daemon, uint32_t number);

/* Whether a shard is on that machine, or may yet be. */
bool dsp_shards_are_near(const struct dsp_shards *s, const char *machine);

/* The region that shards are to be offered, or NULL if all data is to move as messages. */
Dsp__Region *dsp_shards_region(const struct dsp_shards *s, const Dsp__Join *join);

/* A shard gives its address when it admits somebody. */
void dsp_shards_take_address(struct dsp_shards *s, size_t shard, const Dsp__Admitted *notice);

/* To a shard that has admitted somebody; and to a daemon as a relay. */
Dsp__Route dsp_shards_route(const struct dsp_shards *s, size_t shard, Dsp__DataPath path);
Dsp__Route dsp_shards_relay_route(const struct dsp_shards *s, size_t daemon, Dsp__DataPath path);

/* A tiny model has too few elements or norm blocks for a shard on every GPU. */
static inline size_t dsp_shards_to_use(const struct dsp_shards *s, const struct dsp_layout *layout)
{
    return DSP_MIN(s->wanted, dsp_layout_most_shards(layout));
}

/* An `init` that lacks its shard's number and its data types. The shape's count is not used. */
Dsp__Init dsp_shards_describe_model(const struct dsp_shards *s, const struct dsp_layout *layout,
                                    struct dsp_store_shape shape);

/* Begins a new incarnation, with no copies yet. Give each shard its primary and any replica that it keeps,
 * and only then have the daemons drop the rest. */
void dsp_shards_begin_incarnation(struct dsp_shards *s, Dsp__Init model);

/* Sends the `init` of a copy as of `step`. If `copy` has no id, it starts from nothing and gets one. */
void dsp_shards_init_copy(struct dsp_shards *s, size_t shard, struct dsp_copy *copy, uint64_t step);

/* Has the daemon drop that copy; and, unless it has done so, all that it had before this incarnation. */
void dsp_shards_empty_copy(struct dsp_shards *s, struct dsp_copy copy);
void dsp_shards_drop_earlier(struct dsp_shards *s, size_t daemon);

/* These go to any copy, to a daemon's home, to a shard's primary, and to every primary. They fill in the
 * stamp's incarnation if it has none. A command to an empty slot is dropped. */
void dsp_shards_send_copy(struct dsp_shards *s, struct dsp_copy to, const Dsp__Command *command,
                          struct dsp_stamp stamp);
void dsp_shards_send_daemon(struct dsp_shards *s, size_t daemon, const Dsp__Command *command,
                            struct dsp_stamp stamp);
void dsp_shards_send(struct dsp_shards *s, size_t shard, const Dsp__Command *command, struct dsp_stamp stamp);
void dsp_shards_send_all(struct dsp_shards *s, const Dsp__Command *command, struct dsp_stamp stamp);

/* Sends a `reduce`, `lamb_norms` or `update`, and awaits the primary's answer in place of any earlier one. A
 * replica gets the last two as well. Ask every shard in turn. */
void dsp_shards_ask(struct dsp_shards *s, size_t shard, const Dsp__Command *command, struct dsp_stamp stamp,
                    size_t norm_count);

/* Keeps an answer, and sets `*complete` if it was the last. An answer that is not awaited is about a void
 * attempt, and is dropped. */
enum dsp_status dsp_shards_take_answer(struct dsp_shards *s, size_t shard, const Dsp__Notice *notice,
                                       struct dsp_stamp stamp, bool *complete, struct dsp_error *err);

/* Of the parameters in a reproducible job, once every shard has answered an `update`. */
uint64_t dsp_shards_digest(const struct dsp_shards *s);
