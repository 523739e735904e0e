#include "tests/sim/liveness.h"

#include "tests/sim/oracle.h"
#include "tests/sim/sickness.h"

static double since_s;
static bool awaits_quorum;

void sim_liveness_begin(void)
{
    since_s = 0;
    awaits_quorum = false;
}

void sim_liveness_excuse(double until_s)
{
    since_s = fmax(since_s, until_s);
}

void sim_liveness_note_quorum(bool awaited)
{
    awaits_quorum = awaited;
}

/* The quorum does not wait for a worker that has come and cannot be reached, but a hung one may never come.
 */
static bool quorum_is_hung(void)
{
    for (unsigned worker = 0; worker < sim_job.workers; worker++)
        if (sim_sickness_of(worker) == SIM_HANGS)
            return awaits_quorum;
    return false;
}

/* A healthy worker whose stream has ended cannot help. */
static bool has_work_for_the_healthy(void)
{
    const struct sim_reference *now = sim_oracle_reference(sim_oracle_committed());
    for (unsigned worker = 0; worker < sim_job.workers; worker++)
        if (sim_sickness_of(worker) == SIM_HEALTHY &&
            !(sim_job.streamed && sim_reference_has_used_stream(now, worker)))
            return !sim_reference_has_ended(now);
    return false;
}

/* After a fault, a process may take two worker timeouts to be noticed, two to be started again, and two
 * seconds to load. A sick worker may then waste its timeout twice, since its first failure is free. */
static double bound_s(void)
{
    return 4 * sim_job.worker_timeout_s + 2 +
           2 * fmax(sim_job.lease_timeout_s, 2 * sim_job.worker_timeout_s) + 3;
}

void sim_liveness_check(void)
{
    if (!has_work_for_the_healthy() || quorum_is_hung())
        sim_liveness_excuse(sim_now_s());
    SIM_CHECK(sim_now_s() < since_s + bound_s(),
              "a healthy worker has work, and nothing has been committed for %g s", bound_s());
}
