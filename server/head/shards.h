/* The shard table: which daemon holds each slice of the model, and which shards owe an answer.
 *
 * Shard 0 is in the head's own process and takes commands by a call. The others take them over their
 * connections. Nothing else in the head knows the difference. Daemons that only relay have the slots after
 * the shards', and come and go without harm to the model. */
#pragma once

#include "server/head/conn.h"
#include "server/shard/shard.h"

/* A command around one message, as with DSP_FRAME. */
#define DSP_COMMAND(KIND, field, message) \
    (&(Dsp__Command){DSP_MESSAGE(command), .what_case = DSP__COMMAND__WHAT_##KIND, .field = (message)})

struct dsp_shard_slot {
    Dsp__ShardJoin *join;  /* NULL while the slot is empty. */
    struct dsp_conn *conn; /* NULL for shard 0. */
    struct dsp_slice slice;
    bool draining; /* Its daemon will exit once the job is saved. */

    double ping_s;        /* When the ping that it has not answered was sent, or 0. */
    double stuck_s;       /* For how much of the time since then its daemon has been heard from. */
    bool silent;          /* Its daemon has not been heard from for worker_timeout_s. */
    double logged_wait_s; /* As in struct dsp_worker_entry. */

    bool awaited;
    double since_s;      /* When it was asked; or, for an empty slot, when that became so. */
    size_t norm_count;   /* How many its answer must have. */
    Dsp__Notice *answer; /* To the last question. */
};

struct dsp_shards {
    struct dsp_events *events;
    struct dsp_shard *own;
    struct dsp_shard_slot *slots;
    size_t count, present, draining; /* Of shards. */
    size_t used;                     /* How many of those hold a slice. Any others only relay. */
    size_t daemon_count;             /* No later slot has ever been used. */
    Dsp__Init model;                 /* As the last `init` had it. */

    uint64_t
        incarnation; /* Of the model that the shards hold; or 0 if they hold none, or have lost a part. */
    Dsp__Notice__WhatCase awaited; /* The answer to the last question, which was asked under `stamp`. */
    struct dsp_stamp stamp;
    size_t answers_due;
};

/* Opens shard 0, and makes empty slots for the others. Close the table whatever this returns. */
enum dsp_status dsp_shards_open(struct dsp_shards *s, size_t count, struct dsp_shard_setup setup,
                                struct dsp_error *err);
void dsp_shards_close(struct dsp_shards *s);

static inline bool dsp_shards_only_relays(const struct dsp_shards *s, const struct dsp_shard_slot *slot)
{
    return slot >= s->slots + s->count;
}

/* "shard 3" or "relay 8", for a slot that is not empty. */
struct dsp_daemon_name {
    char text[24];
} dsp_shard_slot_name(const struct dsp_shard_slot *slot);

/* The slot that `join` names must be empty. */
void dsp_shards_add(struct dsp_shards *s, struct dsp_conn *conn, const Dsp__ShardJoin *join);
void dsp_shards_remove(struct dsp_shards *s, struct dsp_shard_slot *slot);

/* Ends the incarnation, as removing a shard also does. Nothing that the shards still have to say counts. */
void dsp_shards_lose_model(struct dsp_shards *s);

/* Whether a shard is on that machine, or may yet be. */
bool dsp_shards_are_near(const struct dsp_shards *s, const char *machine);

/* The region that shards are to be offered, or NULL if all data is to move as messages. */
Dsp__Region *dsp_shards_region(const struct dsp_shards *s, const Dsp__Join *join);

Dsp__Route dsp_shards_route(const struct dsp_shards *s, size_t daemon, Dsp__DataPath path);

/* A tiny model has too few elements or norm blocks for a shard on every GPU. */
static inline size_t dsp_shards_to_use(const struct dsp_shards *s, const struct dsp_layout *layout)
{
    return DSP_MIN(s->count, dsp_layout_most_shards(layout));
}

/* An `init` that lacks its shard's number and its data types. The shape's count is not used. */
Dsp__Init dsp_shards_describe_model(const struct dsp_shards *s, const struct dsp_layout *layout,
                                    struct dsp_store_shape shape);

/* Begins a new incarnation: every shard drops what it had, and makes room for its slice as of `step`. */
void dsp_shards_init_model(struct dsp_shards *s, Dsp__Init init, uint64_t step);

/* These fill in the stamp's incarnation if it has none. A command to an empty slot is dropped. The second
 * leaves out daemons without a slice. */
void dsp_shards_send(struct dsp_shards *s, size_t shard, const Dsp__Command *command, struct dsp_stamp stamp);
void dsp_shards_send_all(struct dsp_shards *s, const Dsp__Command *command, struct dsp_stamp stamp);

/* Sends a `reduce`, `lamb_norms` or `update`, and awaits the answer in place of any earlier one. Ask every
 * shard in turn. */
void dsp_shards_ask(struct dsp_shards *s, size_t shard, const Dsp__Command *command, struct dsp_stamp stamp,
                    size_t norm_count);

/* Keeps an answer, and sets `*complete` if it was the last. An answer that is not awaited is about a void
 * attempt, and is dropped. */
enum dsp_status dsp_shards_take_answer(struct dsp_shards *s, size_t shard, const Dsp__Notice *notice,
                                       struct dsp_stamp stamp, bool *complete, struct dsp_error *err);
