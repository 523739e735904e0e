/* A request to the head, from the control socket or from an authenticated connection. Each client embeds one
 * of these, and so has one request pending at a time. */
#pragma once

#include <sys/queue.h>

#include "common/base.h"

struct dsp_request {
    /* Sends the reply, which is one line without its newline. It never takes up the client's next request. */
    void (*reply)(struct dsp_request *r, const char *text);

    /* The head sets the rest. */
    enum dsp_request_wait {
        DSP_REQUEST_IDLE,        /* No reply is owed. */
        DSP_REQUEST_READY,       /* The reply goes out once the events that it caused have been handled. */
        DSP_REQUEST_CHANGES,     /* It waits until `number` changes are on disk. */
        DSP_REQUEST_INVITATIONS, /* It waits until `number` changes to those are on disk. */
        DSP_REQUEST_AGREED,      /* It waits for reading `number` of the workers' store. */
        DSP_REQUEST_CHECKPOINT,  /* It waits until step `number` is saved. */
        DSP_REQUEST_SAVED_END,   /* It waits for the job's end, and fails if the disk holds that up. */
        DSP_REQUEST_END,         /* It waits for the job's end. */
    } wait;
    uint64_t number;
    bool with_losses;
    bool needs_save;    /* It fails if the job ends without its last step saved. */
    uint64_t from_step; /* Of the change that it made, or 0. */
    char *invitation;   /* For the reply, or NULL. */
    LIST_ENTRY(dsp_request) pending;
};

/* Takes it off the head's list, when it is answered or its client goes away. */
static inline void dsp_request_cancel(struct dsp_request *r)
{
    if (r->wait != DSP_REQUEST_IDLE)
        LIST_REMOVE(r, pending);
    r->wait = DSP_REQUEST_IDLE;
    free(r->invitation);
    r->invitation = NULL;
}
