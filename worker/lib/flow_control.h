/* How far this worker lets the job go: the records that it has acknowledged as the main worker, its hold, and
 * its epoch limit. The head makes commits wait for each of them. */
#pragma once

#include "worker/lib/session.h"

struct dsp_record {
    uint64_t step;
    char *text;
};

struct dsp_flow {
    struct dsp_session *session;
    bool can_be_main, hold;
    uint64_t epoch;       /* The job's. */
    uint64_t epoch_limit; /* The worker takes leases only of the epochs below this. 0 is no limit. */

    /* The rest lasts for one session. */
    bool main;
    bool record_due;            /* The last commit's record is on its way. */
    struct dsp_record *records; /* Those that the caller has not had, oldest first. */
    size_t count, capacity;
    struct dsp_record delivered; /* The one that the caller has had since its last dsp_worker_next(). */
    uint64_t acked_step;
};

Dsp__FlowControl dsp_flow_message(const struct dsp_flow *f);
void dsp_flow_send(struct dsp_flow *f);

/* Lowers the limit to the job's epoch, which may have gone back. */
void dsp_flow_follow_rollback(struct dsp_flow *f);
void dsp_flow_on_record(struct dsp_flow *f, uint64_t step, const char *text);
void dsp_flow_on_not_main(struct dsp_flow *f);

/* Makes the oldest record the `delivered` one. */
void dsp_flow_deliver_record(struct dsp_flow *f);

/* Tells the head that the caller is done with the delivered record. */
void dsp_flow_acknowledge(struct dsp_flow *f);

/* Drops all that belongs to a session. */
void dsp_flow_reset(struct dsp_flow *f);
