#include "tests/sim/sessions.h"

#include <inttypes.h>
#include <string.h>

#include "tests/sim/coverage.h"
#include "tests/sim/heads.h"
#include "tests/sim/job.h"
#include "tests/sim/world/network.h"

/* Runs a statement for each open session, as `s`. */
#define FOR_EACH_OPEN                                                       \
    for (struct sim_session *s = first_open(SLIST_FIRST(&all.sessions)); s; \
         s = first_open(SLIST_NEXT(s, next)))

/* The last commit of a step, and what became of its record. */
struct commit {
    uint64_t serial; /* From 1, over all commits of the job. */
    bool awaited;    /* It had to wait until the record before was dealt with. */
    bool recorded;   /* The head had met a worker that can be the main worker, so it keeps the record. */
    bool waived;     /* A worker may have asked to save it, and that checkpoint need not have the record. */
    bool dealt_with;
    bool is_compared; /* The workers are to give their digests. */
};

static struct {
    SLIST_HEAD(, sim_session) sessions;
    const struct sim_process *head;
    bool met_candidate;
    struct commit commits[SIM_MAX_STEPS + 1];
    bool ever_dealt_with[SIM_MAX_STEPS + 1]; /* The record of any commit of that step. */
    uint64_t serial, last_step;
    double last_commit_s;
    double last_timeout_s; /* The end of the last gap between commits that outlasted stream_timeout_s. */
} all;

void sim_sessions_begin(void)
{
    memset(&all, 0, sizeof all);
}

void sim_sessions_on_head_started(const struct sim_process *head)
{
    all.head = head;
    all.met_candidate = false;
}

void sim_sessions_on_candidate(const struct sim_socket *connection)
{
    all.met_candidate |= sim_tcp_server(connection) == all.head;
}

bool sim_session_is_open(const struct sim_session *s)
{
    const struct sim_process *head = sim_tcp_server(s->connection);
    return !s->is_newcomer &&
           (head == all.head || (head && sim_job.replicas > 1 && !sim_head_is_superseded(head)));
}

bool sim_session_on_working(struct sim_session *s)
{
    if (!s->is_newcomer)
        return false;
    s->is_newcomer = false;
    s->began_s = sim_now_s();
    s->commits_before = s->commits_before_main = all.serial;
    return true;
}

static struct sim_session *first_open(struct sim_session *s)
{
    while (s && !sim_session_is_open(s))
        s = SLIST_NEXT(s, next);
    return s;
}

struct sim_session *sim_session_add(const struct sim_session *s)
{
    struct sim_session *added = dsp_duplicate(s, sizeof *s);
    added->began_s = sim_now_s();
    added->commits_before = all.serial;
    SLIST_INSERT_HEAD(&all.sessions, added, next);
    if (s->watches)
        sim_sessions_on_candidate(s->connection);
    return added;
}

uint64_t sim_session_last_commit(const struct sim_session *s)
{
    return sim_session_is_open(s) && s->commits_before < all.serial ? all.last_step : 0;
}

void sim_session_set_main(struct sim_session *elected)
{
    SIM_CHECK(elected->watches, "it is the main worker, though it does not watch");
    FOR_EACH_OPEN
    {
        SIM_CHECK(!s->main || !sim_session_is_open(elected), "worker%u is the main worker too", s->stream);
    }
    elected->main = true;
    elected->commits_before_main = all.serial;
}

void sim_session_ask_to_save(struct sim_session *s, uint64_t step)
{
    s->asks_to_save = true;
    for (step -= step > 0; step <= SIM_MAX_STEPS; step++) /* The last step's update may be under way. */
        all.commits[step].waived = true;
}

/* A follower may have begun the next step with leases from before. */
void sim_sessions_on_drained(const char *name, double sent_s, uint64_t step)
{
    FOR_EACH_OPEN
    {
        if (!sim_job.streamed && s->began_s < sent_s && strcmp(s->name, name) == 0)
            s->leave_by = step + 2 + s->follows;
    }
}

const struct sim_session *sim_sessions_find_stream(unsigned stream)
{
    FOR_EACH_OPEN
    {
        if (s->stream == stream && !s->cut_stream && (s->commits_before < all.serial || s->claimed_s > 0))
            return s;
    }
    return NULL;
}

/* Records. */

/* Whether some session has been open since before the step's last commit. */
static bool is_spanned(uint64_t step, bool by_candidate)
{
    FOR_EACH_OPEN
    {
        if (s->commits_before < all.commits[step].serial && (s->watches || !by_candidate))
            return true;
    }
    return false;
}

/* A checkpoint keeps the record of its own step and no other, so a rollback may drop those that had queued.
 */
static bool must_precede_next(uint64_t step)
{
    const struct commit *c = &all.commits[step];
    return c[1].awaited ||
           (c->recorded && (is_spanned(step, false) || (!c->waived && is_spanned(step + 1, false))));
}

bool sim_session_on_record(struct sim_session *s, uint64_t step)
{
    SIM_CHECK(step >= 1 && step <= SIM_MAX_STEPS && (s->last_record == 0 || step == s->last_record + 1),
              "it has the record of step %" PRIu64 " after that of step %" PRIu64, step, s->last_record);
    s->last_record = step;
    bool follows = sim_session_is_open(s) && must_precede_next(step - 1);
    SIM_CHECK(!follows || all.commits[step - 1].dealt_with, "the record of step %" PRIu64 " was skipped",
              step - 1);
    return follows;
}

void sim_session_on_record_done(const struct sim_session *s)
{
    all.commits[s->last_record].dealt_with |= sim_session_is_open(s);
    all.ever_dealt_with[s->last_record] = true;
}

/* Followers. */

/* Returns the main worker, if it follows and has had that role since before the step's last commit. */
static const struct sim_session *find_leader(uint64_t step)
{
    FOR_EACH_OPEN
    {
        if (s->main && s->follows && s->commits_before_main < all.commits[step].serial)
            return s;
    }
    return NULL;
}

void sim_sessions_on_step_begun(const struct sim_session *follower, uint64_t step)
{
    const struct sim_session *leader = sim_session_is_open(follower) ? find_leader(step - 1) : NULL;
    if (!leader)
        return;
    SIM_CHECK(leader->done_step >= step - 1, "the main worker has not finished with the step before");
    if (leader->done_step == step - 1 && follower->done_step == step - 1)
        SIM_CHECK(follower->digest == leader->digest || follower->has_loaded,
                  "it has drifted, and has not reloaded");
}

void sim_session_on_step_done(struct sim_session *s, uint64_t step, uint64_t digest)
{
    s->done_step = step;
    s->digest = digest;
    s->has_loaded = false;
    SIM_CHECK(digest || !all.commits[step].is_compared || !sim_is_undisturbed(),
              "it was not asked for its digest");
}

void sim_session_on_load(struct sim_session *s)
{
    const struct sim_session *leader = sim_session_is_open(s) ? find_leader(s->done_step) : NULL;
    SIM_CHECK(!leader || leader->digest != s->digest || leader->has_loaded ||
                  leader->done_step != s->done_step,
              "it has the main worker's state already");
    s->has_loaded = true;
}

void sim_sessions_on_state_adopted(uint64_t step)
{
    all.commits[step].dealt_with |= all.ever_dealt_with[step];
    while (step-- > 0)
        all.commits[step].dealt_with = true;
}

/* Commits. */

/* A stream that keeps the job waiting for stream_timeout_s is not waited for until it claims again. */
static bool main_may_be_absent(void)
{
    FOR_EACH_OPEN
    {
        if (s->main && s->claimed_s > all.last_timeout_s)
            return false;
    }
    return sim_job.streamed && all.last_timeout_s > 0;
}

uint64_t sim_sessions_on_commit(uint64_t step, uint64_t epoch)
{
    if (sim_now_s() - all.last_commit_s >= sim_job.stream_timeout_s)
        all.last_timeout_s = sim_now_s();
    struct commit c = {
        .awaited = is_spanned(step - 1, true) && !main_may_be_absent(),
        .recorded = all.met_candidate,
    };
    SIM_CHECK(!c.awaited || all.commits[step - 1].dealt_with,
              "the main worker has not dealt with the record before");
    if (c.awaited)
        sim_count(SIM_AWAITED_RECORD);

    unsigned open_count = 0;
    uint64_t last_rate = c.awaited && sim_job.sets_rate[step - 1] ? step - 1 : 0;
    FOR_EACH_OPEN
    {
        SIM_CHECK(!s->holds, "worker%u holds the job", s->stream);
        SIM_CHECK(!s->main || epoch <= s->epoch_limit, "the main worker has not entered epoch %" PRIu64,
                  epoch);
        SIM_CHECK(s->leave_by == 0 || step < s->leave_by, "%s was drained, and is still there", s->name);
        last_rate = DSP_MAX(last_rate, s->last_rate);
        open_count++;
    }
    for (const struct sim_session *s = SLIST_FIRST(&all.sessions); s; s = SLIST_NEXT(s, next))
        c.waived |= s->asks_to_save && sim_tcp_server(s->connection) == all.head;
    c.is_compared = open_count > 1 && sim_job.compare_every > 0 && step % sim_job.compare_every == 0;
    c.serial = ++all.serial;
    all.commits[step] = c;
    all.last_step = step;
    all.last_commit_s = sim_now_s();
    return last_rate;
}
