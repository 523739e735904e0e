/* What each worker has been blamed for, and how long one that keeps failing must wait before it joins again.
 *
 * Records go by the worker's name, since they must outlast its connections and its processes. They last as
 * long as the head does. */
#pragma once

#include <jansson.h>

#include "server/head/change.h"

struct dsp_fault_record {
    char name[DSP_NAME_SIZE];
    json_t *faults; /* Sentences, oldest first. Only the last few are kept. */

    char host[HOST_NAME_MAX + 1]; /* These two are of the process that last failed. */
    uint32_t pid;
    unsigned failures; /* In a row, with no long spell of good work between them. */
    double until_s;    /* When it may join again. */
    bool wrong_sums;   /* It has been evicted for one, and has not served its probation. */
    unsigned unproven; /* How many times in a row it has failed to prove its data path. */

    struct dsp_eviction {
        uint64_t credential;
        char host[HOST_NAME_MAX + 1];
        uint32_t pid;
    } eviction; /* The last session that an operator has ended for good. All zero if there is none. */
};

/* Start it zeroed. */
struct dsp_faults {
    struct dsp_fault_record *records; /* In the order of their last faults. */
    size_t count, capacity;
};

void dsp_faults_free(struct dsp_faults *all);

/* Returns NULL if the worker has a clean record. The pointer is valid until the next fault is added. */
struct dsp_fault_record *dsp_faults_find(const struct dsp_faults *all, const char *name);

/* Adds a fault in `step` to the worker's record, and returns that. */
struct dsp_fault_record *dsp_faults_add(struct dsp_faults *all, const char *name, uint64_t step,
                                        const char *what);

/* Counts a failure that came after `uptime_s` in the job, and that may have cost the job `cost_s`. */
void dsp_faults_back_off(struct dsp_fault_record *r, double uptime_s, double cost_s);

void dsp_faults_forgive(struct dsp_fault_record *r);

bool dsp_faults_were_evicted(const struct dsp_faults *all, uint64_t credential);
