/* The job directory, which one head at a time has locked. */
#pragma once

#include "proto/locator.h"

struct dsp_job_dir {
    const char *path; /* Borrowed. It is for messages and for reading. */
    char *root;    /* The same directory, for writing. With replicas, it leads there only during the term. */
    uint64_t term; /* 0 without replicas. */
    bool has_taken_over; /* From a head that may still be running. */
    bool keeps_results; /* It is a finished job's. Nothing is exported, and closing puts the last status back.
                         */
    char *checkpoints;
    int lock;
    bool is_ours; /* It is locked, and holds no other job's results. */
    struct dsp_key key;
};

enum dsp_job_dir_claim {
    DSP_CLAIM_ALONE,     /* The job has no replicas. */
    DSP_CLAIM_TERM,      /* It has, so the head begins a term (term.h). */
    DSP_CLAIM_TAKE_OVER, /* The same, but the last head may be running, and may have the lock. */
};

/* Makes the directory and its key if need be, and locks it against other daemons. Refuses one that holds an
 * earlier job's results but no checkpoint to resume from, and changes nothing in it. So it does if `if_term`
 * is neither 0 nor the latest term. */
enum dsp_status dsp_job_dir_open(struct dsp_job_dir *d, const char *path, enum dsp_job_dir_claim claim,
                                 uint64_t if_term, struct dsp_error *err);

/* Hides the status of the last run, since there is going to be another. If there is not, closing puts it
 * back. If that run ended for good and left no checkpoint, the next is a new job, so the operators' changes
 * are removed. So is whatever in the workers' store is out of date. */
void dsp_job_dir_reopen(const struct dsp_job_dir *d);

/* Writes the last status. */
enum dsp_status dsp_job_dir_write_status(const struct dsp_job_dir *d, const char *status,
                                         struct dsp_error *err);

/* A model that was exported after `step`, which the job is going back to, becomes model.step-N. */
void dsp_job_dir_keep_later_model(const struct dsp_job_dir *d, uint64_t step);

/* Tells clients where the head listens. Do it last: they take it to mean that the head is ready. */
enum dsp_status dsp_job_dir_advertise(const struct dsp_job_dir *d, const char *endpoint,
                                      struct dsp_error *err);

/* Takes back the advertisement and the lock. It also takes a zeroed one, and one that failed to open. */
void dsp_job_dir_close(struct dsp_job_dir *d);

/* Release the result with free(). */
char *dsp_job_dir_file(const struct dsp_job_dir *d, const char *name);
