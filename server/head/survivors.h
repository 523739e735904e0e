/* Chooses the first worker of a job whose update is on the workers, after the job has lost a daemon or its
 * layout.
 *
 * A survivor is a worker whose training state is at least as new as the checkpoint. The job goes on from the
 * newest, so it loses no step. Survivors come back one by one, and for a short while the head waits for the
 * rest. One that comes only after the job has resumed without it, and has logged a step, is no survivor: the
 * job may have taken its steps again in another way. */
#pragma once

#include "server/head/workers.h"

struct dsp_survivors {
    uint64_t logged_step;   /* The last that the job is known to have got to. */
    uint64_t resumed_at_ms; /* In that step's line, and as in a Position. */
    uint32_t expected;      /* How many the head knows of, or 0 if it has just started. */
    Dsp__Position *last;    /* The head's own from before it loaded the job again, or NULL. */
    double since_s;         /* When it began to look for them. */
};

/* The position from which the job would go on with that worker, or NULL if it is no survivor. */
const Dsp__Position *dsp_survivors_position(const struct dsp_survivors *s, const struct dsp_worker_entry *w,
                                            uint64_t checkpoint);

/* Returns the queued survivor to go on from, or NULL. Until `*until_s`, a better one may yet come. */
struct dsp_worker_entry *dsp_survivors_choose(const struct dsp_survivors *s,
                                              const struct dsp_workers *workers, uint64_t checkpoint,
                                              double timeout_s, double *until_s);

/* The `resumed_at_ms` of a job that goes on from that position, or from its checkpoint if that is NULL. */
uint64_t dsp_survivors_resumed_at_ms(const struct dsp_survivors *s, const struct dsp_workers *workers,
                                     const Dsp__Position *from);

/* Has the job wait for those that have the same state as `first`. */
void dsp_survivors_expect(const struct dsp_workers *workers, const struct dsp_worker_entry *first);
