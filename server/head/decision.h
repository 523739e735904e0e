/* Puts the step that has just been committed into the commit record. It is to snapshot.h what a step is to a
 * checkpoint: only what a commit can change, so that it costs little in every step. */
#pragma once

#include "server/head/steps.h"

/* Whether the job's commit records have any items. */
static inline bool dsp_decision_is_recorded(const struct dsp_steps *s)
{
    return s->shards->has_replicas && !s->spec->config.update_on_workers;
}

/* The step's rules must have been planned, and not yet sent. */
void dsp_decision_record(struct dsp_steps *s);
