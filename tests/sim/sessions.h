/* What the head owes to workers, and the checks that it keeps those promises at each commit.
 *
 * A *session* is one connection of a worker that has joined. The head's promises last as long as it keeps its
 * end open, which the simulated network can see. A rollback closes every session, so one that is still open
 * also shows that there has been no rollback since it began. */
#pragma once

#include "common/base.h"
#include "tests/sim/world/kernel.h"

#define SIM_NO_LIMIT UINT64_MAX

/* The worker keeps these fields up to date. Each says only what the public API has shown it. */
struct sim_session {
    SLIST_ENTRY(sim_session) next;
    const struct sim_socket *connection;
    char name[32];
    unsigned stream;
    double began_s;
    uint64_t commits_before; /* How many the job had made by then. */

    /* With the update on the workers, it has not shown that the head counts on its training state. Until it
     * does, it is owed nothing, and does not count as open. */
    bool is_newcomer;
    bool follows;
    bool has_loaded;    /* Since it last reported a step's end. */
    uint64_t done_step; /* The last whose end it has reported, */
    uint64_t digest;    /* and what it gave then, or 0. */

    uint64_t commits_before_main;
    bool watches, main;
    bool holds;           /* The head has acknowledged its hold. */
    uint64_t epoch_limit; /* It has entered no later epoch. */
    uint64_t last_record; /* The step of the last one that it was given, or 0. */
    uint64_t last_rate;   /* The last record on which it has set a rate, or 0. */
    bool asks_to_save;    /* It waits for the reply to a checkpoint or a stop. */
    bool cut_stream;      /* It was asked to end its stream early. */
    double claimed_s;     /* When it made the last claim that was granted. */
    uint64_t leave_by;    /* It has been drained, and must be gone before this step's commit; or 0. */
};

void sim_sessions_begin(void);

/* Sessions with any earlier head count as closed; with replicas, only once this one has loaded the job. */
void sim_sessions_on_head_started(const struct sim_process *head);

/* A worker that can be the main worker has connected, and may not have joined yet. */
void sim_sessions_on_candidate(const struct sim_socket *connection);

/* Returns a copy that lasts for the run. */
struct sim_session *sim_session_add(const struct sim_session *s);
bool sim_session_is_open(const struct sim_session *s);

/* The worker has been given something that a newcomer never is. Returns whether that is news. */
bool sim_session_on_working(struct sim_session *s);

/* The last step that the head has committed in the session, or 0. */
uint64_t sim_session_last_commit(const struct sim_session *s);

void sim_session_set_main(struct sim_session *elected);

/* The worker is about to ask for a checkpoint or a stop, which stands for dealing with the last record. */
void sim_session_ask_to_save(struct sim_session *s, uint64_t step);

/* A request that was sent at `sent_s` has drained the worker of that name, after `step`. */
void sim_sessions_on_drained(const char *name, double sent_s, uint64_t step);

/* Records. */

/* The worker has been given a record. Returns whether the one before must have been dealt with, and checks
 * that it has. */
bool sim_session_on_record(struct sim_session *s, uint64_t step);

/* The worker is about to ask for its next batch. */
void sim_session_on_record_done(const struct sim_session *s);

/* Followers. */

/* Checks that the main worker is done with the step before, and that this one has no drift left to mend. */
void sim_sessions_on_step_begun(const struct sim_session *follower, uint64_t step);

/* The worker is about to report a step's end. `digest` is 0 if it was not asked for one. */
void sim_session_on_step_done(struct sim_session *s, uint64_t step, uint64_t digest);

/* Checks that the worker has reason to load a training state. */
void sim_session_on_load(struct sim_session *s);

/* The job goes on from a training state of `step`, which may have come by other commits than the last ones.
 */
void sim_sessions_on_state_adopted(uint64_t step);

/* Commits. */

/* Checks that nothing should have kept the head from committing `step`, which is of that epoch. Returns the
 * last record on which the main worker's rate is sure to be in force, or 0. */
uint64_t sim_sessions_on_commit(uint64_t step, uint64_t epoch);

/* Returns a session that the job must not end without, unless that stream has ended; or NULL. One that began
 * after the last commit, and has had no place, may have come after the decision to end. */
const struct sim_session *sim_sessions_find_stream(unsigned stream);
