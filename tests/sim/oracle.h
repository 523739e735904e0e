/* Follows a run's commits beside the reference, and fails it if anyone has parameters that the reference does
 * not. A *version* is the outcome of a step. A step that is taken again after a rollback may have another
 * outcome, if the workers decide its size or its rate was changed. */
#pragma once

#include "tests/sim/reference.h"

void sim_oracle_begin(void);

/* The head has committed this set of samples. `rates` has a bit for each sim_rate() that the step may have;
 * there are several if a request to set one was under way, or was lost. */
void sim_oracle_commit(uint64_t step, uint64_t samples, uint32_t rates);

/* Whether that commit, counting all of the job's from 1, is among the steps that the job now has. */
bool sim_oracle_stands_on(uint64_t step, uint64_t serial);

/* The head has chosen a worker to load the job with, which may bring another version. */
void sim_oracle_on_first_worker(void);

/* The head has loaded the job, and goes on after this step. */
void sim_oracle_load(uint64_t step);

/* The head has ended a run after this step. It may have rolled back, and committed nothing since. */
void sim_oracle_end_run(uint64_t step);

/* The head has said that this step is saved, so no rollback may undo it. */
void sim_oracle_saved(uint64_t step);

uint64_t sim_oracle_committed(void);
uint64_t sim_oracle_furthest(void); /* The highest step ever committed, even if it was rolled back. */
uint64_t sim_oracle_samples(void);  /* In all commits, those that were rolled back too. */

/* The job after the last commit of `step`. Its rate and parameters may be those of any rate that it may have.
 */
const struct sim_reference *sim_oracle_reference(uint64_t step);

/* Someone has these as the parameters after `step`. They must be the reference's to within one step's
 * rounding, and bit for bit what anyone else has had, before a rollback or since. Unless they are `current`,
 * they may be from before a rollback. */
void sim_oracle_see(uint64_t step, const float *parameters, bool current);

/* Whether sim_oracle_see() would pass. */
bool sim_oracle_accepts(uint64_t step, const float *parameters, bool current);

/* For someone who has been told that the job has ended after `step`. */
void sim_oracle_see_final(uint64_t step, const float *parameters);

/* For a step whose parameters have been seen since its last commit: those, and whether it can have had a
 * rate. */
const float *sim_oracle_parameters(uint64_t step);
bool sim_oracle_allows_rate(uint64_t step, double rate);

/* With the update on the workers, a training state carries the number of its version. */

/* Moves `version` on from the step before `step` to the outcome that had those samples, and returns that. */
const struct sim_reference *sim_oracle_follow(uint64_t step, uint64_t *version, uint64_t samples);

/* As sim_oracle_see(), and returns the version. */
const struct sim_reference *sim_oracle_see_version(uint64_t step, uint64_t version, const float *parameters,
                                                   bool current);

/* Whether it is among the steps that the job now stands on. */
bool sim_oracle_is_current(uint64_t step, uint64_t version);
