/* Chooses the first worker of a job whose update is on the workers, after the job has lost a daemon or its
 * layout.
 *
 * A survivor is a worker whose training state is at least as new as the checkpoint. The job goes on from the
 * newest, so it loses no step. Survivors come back one by one, and for a short while the head waits for the
 * rest. */
#pragma once

#include "server/head/workers.h"

struct dsp_survivors {
    uint64_t logged_step; /* The last that the job is known to have got to. */
    uint32_t expected;    /* How many the head knows of, or 0 if it has just started. */
    Dsp__Position *last;  /* The head's own from before it loaded the job again, or NULL. */
    double since_s;       /* When it began to look for them. */
};

/* The position from which the job would go on with that worker, or NULL if it is no survivor. */
const Dsp__Position *dsp_survivors_position(const struct dsp_survivors *s, const struct dsp_worker_entry *w,
                                            uint64_t checkpoint);

/* Returns the queued survivor to go on from, or NULL. Until `*until_s`, a better one may yet come. */
struct dsp_worker_entry *dsp_survivors_choose(const struct dsp_survivors *s,
                                              const struct dsp_workers *workers, uint64_t checkpoint,
                                              double timeout_s, double *until_s);

/* Has the job wait for those that have the same state as `first`. */
void dsp_survivors_expect(const struct dsp_workers *workers, const struct dsp_worker_entry *first);
