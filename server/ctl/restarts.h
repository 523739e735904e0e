/* How often, and how soon, one of dsrun's processes is restarted.
 *
 * Restarts are counted only while the job makes no progress, so a long job outlives any number of faults, and
 * one that dies at the same step every time still ends. A worker that crashes in a loop beside healthy ones
 * would then be restarted for ever, and each time cost them some work, so it waits longer and longer. */
#pragma once

#include "common/base.h"

/* All zero for a process that has never died. */
struct dsp_restarts {
    uint32_t count;    /* Since the job last made progress. */
    uint64_t progress; /* The job's, at the last restart. */
    double pause_s;    /* Before the next restart, unless the process runs for a good while. */
};

/* Counts a restart, unless `limit` have been made already. `progress` is a number that rises when the job
 * gets further than it has ever been. */
bool dsp_restarts_take(struct dsp_restarts *r, uint32_t limit, uint64_t progress);

/* Returns the pause before restarting a worker that ran for `life_s`. */
double dsp_restarts_back_off(struct dsp_restarts *r, double life_s);
