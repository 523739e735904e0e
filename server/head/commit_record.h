/* The commit record: all that a head needs, beside the vectors, to go on after a step. The daemons that hold
 * shard 0 keep it, so it lives for as long as the model does.
 *
 * It is a set of items, of which only those that have changed are sent. Besides the workers' user state, it
 * has the job's spec, the step's Decision, and the lines of the logs that are not yet known to be on disk.
 * Making it is the commit point: every copy has the step's sum by then, so a head that finds the record
 * carries the step out, and one that does not has a job in which nobody has seen that step. */
#pragma once

#include "server/checkpoint/manifest.h"
#include "server/head/shards.h"

struct dsp_commit_record {
    struct dsp_shards *shards;
    uint64_t id; /* Random. It is 0 if nothing has been committed since the job was loaded from the disk. */
    struct dsp_user_states items;
    struct dsp_user_states staged; /* For the next. */

    /* How it differs from the one before. */
    uint64_t previous_id;
    struct dsp_user_states changed, dropped;

    /* Shard 0's primary and replica, unless they are the head's own. */
    struct dsp_record_holder {
        uint64_t copy_id, sent, held;
    } holders[DSP_MAX_REPLICAS];
};

/* Leaves the job without one. */
void dsp_commit_record_clear(struct dsp_commit_record *r);

/* These go into the next record. A line's text is freed. */
void dsp_commit_record_stage_job(struct dsp_commit_record *r, const struct dsp_checkpoint *c);
void dsp_commit_record_stage_step(struct dsp_commit_record *r, uint64_t step, char *line);
void dsp_commit_record_stage_score(struct dsp_commit_record *r, uint64_t step, size_t set, char *line);

/* Makes the next record. `synced_step` is as in struct dsp_logs. With the update on the workers, they have
 * all that a head needs, so `decision` is NULL and the record has only its id. */
void dsp_commit_record_make(struct dsp_commit_record *r, const Dsp__Decision *decision,
                            const struct dsp_user_states *user_states, uint64_t synced_step);

/* Sends it to the holders that lack it, and returns whether all of them have it. */
bool dsp_commit_record_spread(struct dsp_commit_record *r);
void dsp_commit_record_on_held(struct dsp_commit_record *r, size_t daemon, uint64_t id);

/* A record, taken apart. */
struct dsp_commit_contents {
    struct dsp_checkpoint checkpoint; /* The job after the step. */
    Dsp__Decision *decision;
    json_t *steps, *scores; /* Lists of lines. The last of the steps is the record's own. */
};

/* Free the contents whatever this returns. */
enum dsp_status dsp_commit_record_read(const struct dsp_commit_record *r, struct dsp_commit_contents *out,
                                       struct dsp_error *err);
void dsp_commit_contents_free(struct dsp_commit_contents *c);
