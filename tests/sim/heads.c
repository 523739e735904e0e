#include "tests/sim/heads.h"

#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "server/head/steps.h"
#include "server/io/job_dir.h"
#include "tests/sim/copies.h"
#include "tests/sim/coverage.h"
#include "tests/sim/job.h"
#include "tests/sim/oracle.h"

struct head {
    SLIST_ENTRY(head) next;
    const struct sim_process *process;
    uint64_t term;
    uint64_t commit; /* The oracle's serial of its last, or 0 if that did not count. */
};

static struct {
    SLIST_HEAD(, head) list;
    const struct head *current;
    uint64_t loaded_term;
    void (*on_new_head)(void);
} heads;

void sim_heads_begin(void (*on_new_head)(void))
{
    heads = (__typeof__(heads)){.on_new_head = on_new_head};
}

/* NULL for any process that has never had the job directory. */
static struct head *find_head(const struct sim_process *p)
{
    struct head *h = SLIST_FIRST(&heads.list);
    while (h && h->process != p)
        h = SLIST_NEXT(h, next);
    return h;
}

__typeof__(dsp_job_dir_open) __wrap_dsp_job_dir_open, __real_dsp_job_dir_open;
enum dsp_status __wrap_dsp_job_dir_open(struct dsp_job_dir *d, const char *path, enum dsp_job_dir_claim claim,
                                        uint64_t if_term, struct dsp_error *err)
{
    DSP_TRY(__real_dsp_job_dir_open(d, path, claim, if_term, err));
    const struct head *last = heads.current;
    struct head *h = DSP_NEW(struct head);
    *h = (struct head){.process = sim_self(), .term = d->term};
    SLIST_INSERT_HEAD(&heads.list, h, next);
    SIM_CHECK(!last || h->term == 0 || h->term != last->term, "another head has had term %" PRIu64, h->term);
    if (last && h->term < last->term)
        return DSP_OK;
    if (last && h->term > 0 && last->process->alive)
        sim_count(SIM_TAKE_OVER);
    if (last && d->has_taken_over && last->process->alive)
        sim_copies_check_take_over(last->process);
    heads.current = h;
    heads.on_new_head();
    return DSP_OK;
}

const struct sim_process *sim_heads_current(void)
{
    return heads.current ? heads.current->process : NULL;
}

uint64_t sim_heads_current_term(void)
{
    return heads.current->term;
}

bool sim_head_is_replaced(void)
{
    const struct head *h = find_head(sim_self());
    return h && h != heads.current;
}

/* Steps. */

void sim_heads_on_loaded(void)
{
    heads.loaded_term = DSP_MAX(heads.loaded_term, find_head(sim_self())->term);
}

bool sim_head_is_superseded(const struct sim_process *head)
{
    return find_head(head)->term < heads.loaded_term;
}

void sim_heads_on_commit(void)
{
    find_head(sim_self())->commit = sim_head_is_superseded(sim_self()) ? 0 : sim_coverage.counts[SIM_COMMIT];
    if (sim_head_is_replaced())
        sim_count(SIM_COMMIT_BY_OLD_HEAD);
}

/* A head may hear late that its record is held. That is no harm if its successor has gone on from it. */
__typeof__(dsp_steps_confirm) __wrap_dsp_steps_confirm, __real_dsp_steps_confirm;
void __wrap_dsp_steps_confirm(struct dsp_steps *s)
{
    uint64_t step = s->ledger.committed;
    sim_trace("confirms step %" PRIu64, step);
    SIM_CHECK(find_head(sim_self())->commit > 0,
              "there are two heads: this one has committed after its successor");
    SIM_CHECK(sim_oracle_stands_on(step, find_head(sim_self())->commit) || sim_copies_were_ever_lost() ||
                  sim_job.update_on_workers,
              "there are two heads: the other has gone on without this step");
    SIM_CHECK(s->followers.origin == s->shards->incarnation,
              "a worker that has this step from before the job was loaded would pass for up to date");
    __real_dsp_steps_confirm(s);
}

/* Files. */

void sim_heads_check_rename(const char *path)
{
    SIM_CHECK(!sim_head_is_replaced(), "there are two heads: this one has been replaced, and has made %s",
              path);
}

void sim_heads_check_write(int fd)
{
    static const char *const logs[] = {DSP_STEPS_FILE, DSP_SCORES_FILE, DSP_CHANGES_FILE};
    for (size_t i = 0; sim_head_is_replaced() && i < DSP_COUNT_OF(logs); i++) {
        DSP_AUTOFREE char *path = dsp_format("%s/%s", sim_job.directory, logs[i]);
        struct stat written, named;
        SIM_CHECK(fstat(fd, &written) != 0 || stat(path, &named) != 0 || written.st_ino != named.st_ino,
                  "there are two heads: this one has been replaced, and writes to %s", logs[i]);
    }
}
