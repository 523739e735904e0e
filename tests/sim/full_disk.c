#include "tests/sim/full_disk.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "tests/sim/copies.h"
#include "tests/sim/coverage.h"
#include "tests/sim/heads.h"
#include "tests/sim/job_files.h"
#include "tests/sim/liveness.h"
#include "tests/sim/operator.h"
#include "tests/sim/world/disk.h"

#define RETRY_S 2 /* How long a head may take to notice that there is room. */

static unsigned fills_at_end; /* How many more times. */

static void count_lost_write(void)
{
    sim_count(SIM_LOST_WRITE);
}

static void on_renamed(const char *path)
{
    sim_heads_check_rename(path);
    sim_files_check_renamed(path);
    sim_copies_on_renamed(path);
}

void sim_full_disk_begin(void)
{
    sim_disk = (struct sim_disk){.fails_late = sim_one_in(3),
                                 .on_lost_write = count_lost_write,
                                 .on_renamed = on_renamed,
                                 .on_write = sim_heads_check_write,
                                 .keeps_locks = sim_job.replicas > 1};
    fills_at_end = sim_one_in(6) ? sim_between(1, 2) : 0;
}

/* What room is left decides which file is the first to fail, and where. */
static void fill(double until_s)
{
    sim_disk.full_until_s = fmax(sim_disk.full_until_s, until_s);
    sim_liveness_excuse(until_s + RETRY_S);
    sim_disk.room = sim_one_in(3) ? 0 : (size_t)sim_span_s(100, 10000);
}

void sim_full_disk_inject(DSP_UNUSED struct sim_slot *s, double until_s)
{
    fill(until_s);
    if (sim_one_in(4))
        sim_operator_run((struct sim_script){SIM_STOP, .resume_s = until_s});
    else if (sim_one_in(4))
        sim_operator_run((struct sim_script){SIM_PAUSE, .resume_s = until_s});
}

void sim_full_disk_on_commit(void)
{
    SIM_CHECK(sim_files_have_checkpoint(), "it has no checkpoint to go back to");
    if (sim_disk_is_full())
        sim_count(SIM_COMMIT_ON_FULL_DISK);
}

/* This is no disturbance: the job must end with no worker lost and no work done twice. */
void sim_full_disk_on_end(void)
{
    if (fills_at_end == 0)
        return;
    fills_at_end--;
    double seconds = sim_span_s(0.1, 2 * sim_job.lease_timeout_s);
    sim_trace("FAULT: the disk is full for %.3f s", seconds);
    sim_count(SIM_FULL_DISK_AT_END);
    fill(sim_now_s() + seconds);
}

bool sim_full_disk_explains(const struct sim_request *r, const char *error)
{
    bool was_full = sim_disk.full_until_s > 0 && strstr(error, strerror(ENOSPC));
    bool has_stalled = sim_coverage.counts[SIM_STALL] > 0 && strstr(error, "has made no progress");
    bool is_shut_out = sim_coverage.counts[SIM_REPLACE_HEAD] > 0 && strstr(error, strerror(ENOENT));
    if (r->by_worker || r->command == SIM_CHECKPOINT || !(was_full || has_stalled || is_shut_out))
        return false;
    bool is_stop = r->command == SIM_STOP;
    sim_count(is_stop ? SIM_REFUSED_STOP : SIM_UNWRITTEN_CHANGE);
    return is_stop || strstr(error, "the change is in effect");
}
