/* The head's events, and the one place where they are handled.
 *
 * Every callback of the event loop ends by delivering an event. A module that is called while an event is
 * being handled never calls back up: it returns a result, or posts another event. Each event is handled to
 * its end before the next begins, so no function ever finds that the head has changed under it. */
#pragma once

#include "proto/frame.h"

/* The comment on each kind names the fields that it uses. */
enum dsp_head_event_kind {
    /* From outside. */
    DSP_HEAD_WAKE,         /* It only lets the job advance: at the start, and once a checkpoint is copied. */
    DSP_HEAD_CONNECTION,   /* A peer is waiting to be accepted. */
    DSP_HEAD_OPENED,       /* conn: its peer has shown a key. */
    DSP_HEAD_FRAME,        /* conn, frame. */
    DSP_HEAD_CLOSED,       /* conn: it is closed, and is freed when this has been handled. */
    DSP_HEAD_REQUEST,      /* request, text, number: so many bytes from the control socket. */
    DSP_HEAD_NOTICE,       /* notice, stamp: from the head's own shard. */
    DSP_HEAD_SHARD_FAILED, /* error: the device of the head's own shard has failed. */
    DSP_HEAD_SIGNAL,       /* number. */
    DSP_HEAD_TICK,         /* The ledger's deadline has come. */
    DSP_HEAD_WATCH,        /* It is time to check on transfers and devices. */
    DSP_HEAD_TIMEOUT,      /* The deadline of the job's present state has come. */

    /* From the ledger. */
    DSP_HEAD_LEDGER_STARTED,
    DSP_HEAD_LEDGER_ENDED,

    /* From the disk. The `error` of each is DSP_OK if the work succeeded. */
    DSP_HEAD_CHECKPOINT_SAVED,    /* number, error: of that step. */
    DSP_HEAD_CHECKPOINT_FOUND,    /* error: the one to roll back to. */
    DSP_HEAD_CHECKPOINT_RESTORED, /* error: the shards have its vectors. */
    DSP_HEAD_CHANGES_WRITTEN,     /* error. */
    DSP_HEAD_INVITATIONS_WRITTEN, /* number, error: with so many changes. */
    DSP_HEAD_MODEL_EXPORTED,      /* error. */
    DSP_HEAD_STATUS_WRITTEN,      /* error. */
    DSP_HEAD_DISK_TICK,           /* It is time to try again what has failed. */

    /* From the job. */
    DSP_HEAD_STOP_REFUSED, /* error: why it cannot end yet. */
};

/* What its pointers lead to must last until the queue is empty. */
struct dsp_head_event {
    enum dsp_head_event_kind kind;
    struct dsp_conn *conn;
    const Dsp__Frame *frame;
    const Dsp__Notice *notice;
    struct dsp_stamp stamp;
    struct dsp_request *request;
    const char *text;
    uint64_t number;
    const struct dsp_error *error;
};

struct dsp_events {
    void (*handle)(void *owner, const struct dsp_head_event *event);
    /* Called whenever the queue is empty, to do one thing that has become possible. It returns false if there
     * was none. */
    bool (*advance)(void *owner);
    void *owner;

    struct dsp_head_event *queue; /* Release it with free(). It is empty unless a delivery is under way. */
    size_t count, capacity;
};

/* Handles the event and all that follows from it. Call it only from the loop. */
void dsp_events_deliver(struct dsp_events *e, struct dsp_head_event event);

/* Has the event handled after the present one. Call it only during a delivery. */
void dsp_events_post(struct dsp_events *e, struct dsp_head_event event);
