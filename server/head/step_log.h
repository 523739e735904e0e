/* What the head says about its steps: a record of each in steps.jsonl, a score in eval.jsonl, a line in the
 * log now and then, and the totals that status shows. */
#pragma once

#include "server/head/shards.h"
#include "server/head/spec.h"
#include "server/head/workers.h"
#include "server/io/logs.h"

struct dsp_step_log {
    struct dsp_logs *logs;
    json_t *record; /* Of the step that is being applied. */

    /* These sum up the steps that have their records. */
    uint64_t step, tokens, samples, oversize, epoch, samples_in_epoch;
    double loss, lr, grad_norm, seconds; /* Of the last one. */
    double recent_tokens, recent_seconds;
    struct dsp_curve losses;
    double logged_s;
};

/* Takes the totals from a checkpoint, or starts them at zero if `from` is NULL. */
void dsp_step_log_reset(struct dsp_step_log *log, const struct dsp_checkpoint *from);

/* Has later steps go to TensorBoard too, if the config asks for that. */
void dsp_step_log_begin_tensorboard(struct dsp_step_log *log, const struct dsp_spec *spec);

/* A step's record is begun at its commit, since the workers that it names may be gone by the time that it is
 * applied. */
void dsp_step_log_begin_record(struct dsp_step_log *log, const struct dsp_ledger *l,
                               const struct dsp_workers *workers, double lr);

/* A new head needs the line even if this one dies during the update, so a job with replicas fills in the
 * times at the commit too, and a recovery adds the digest of a reproducible job. Release the line with
 * free(). */
void dsp_step_log_time_record(struct dsp_step_log *log, const struct dsp_ledger *l);
void dsp_step_log_add_digest(json_t *record, const struct dsp_shards *shards);
char *dsp_step_log_line(const struct dsp_step_log *log, const struct dsp_ledger *l);

/* Completes `record`, once every shard has answered the update. */
void dsp_step_log_complete_record(struct dsp_step_log *log, const struct dsp_ledger *l,
                                  const struct dsp_shards *shards);

/* Hands `record` to the disk queue. */
void dsp_step_log_write_record(struct dsp_step_log *log, const struct dsp_ledger *l);

/* Returns the line. Release it with free(). */
char *dsp_step_log_write_score(struct dsp_step_log *log, const char *set_name, const struct dsp_score *score);
