#include "server/head/faults.h"

#include "common/bounds.h"

#define FAULTS_KEPT 8

/* A worker's wait is its failure's cost, or at least LEAST_COST_S, doubled for each earlier failure in a row.
 * So whatever it does, it wastes little of the job's time in the long run. */
#define LEAST_COST_S 0.5
#define LONGEST_WAIT_S 3600
#define FORGIVENESS 20 /* A worker starts afresh if it had lasted this many times the cost. */

void dsp_faults_free(struct dsp_faults *all)
{
    for (size_t i = 0; i < all->count; i++)
        json_decref(all->records[i].faults);
    free(all->records);
}

struct dsp_fault_record *dsp_faults_find(const struct dsp_faults *all, const char *name)
{
    for (size_t i = 0; i < all->count; i++)
        if (strcmp(all->records[i].name, name) == 0)
            return &all->records[i];
    return NULL;
}

static struct dsp_fault_record take_out(struct dsp_faults *all, struct dsp_fault_record *r)
{
    struct dsp_fault_record taken = *r;
    memmove(r, r + 1, (size_t)(all->records + --all->count - r) * sizeof *r);
    return taken;
}

struct dsp_fault_record *dsp_faults_add(struct dsp_faults *all, const char *name, uint64_t step,
                                        const char *what)
{
    struct dsp_fault_record *r = dsp_faults_find(all, name);
    struct dsp_fault_record record = r ? take_out(all, r) : (struct dsp_fault_record){.faults = json_array()};
    snprintf(record.name, sizeof record.name, "%s", name);
    if (all->count == DSP_MAX_WORKERS)
        json_decref(take_out(all, all->records).faults);
    all->records = dsp_reserve(all->records, &all->capacity, all->count + 1, sizeof record);
    r = &all->records[all->count++];
    *r = record;
    if (json_array_size(r->faults) == FAULTS_KEPT)
        json_array_remove(r->faults, 0);
    json_array_append_new(r->faults, json_sprintf("step %" PRIu64 ": %s", step, what));
    return r;
}

/* The first failure is free, since machines are preempted and restarted. A wrong sum is not. */
void dsp_faults_back_off(struct dsp_fault_record *r, double uptime_s, double cost_s)
{
    r->failures = uptime_s > FORGIVENESS * cost_s && !r->wrong_sums ? 1 : r->failures + 1;
    int doublings = (int)DSP_MIN(r->failures - 1 + r->wrong_sums, 64);
    r->until_s = dsp_now_s() +
                 (doublings > 0 ? fmin(ldexp(fmax(cost_s, LEAST_COST_S), doublings), LONGEST_WAIT_S) : 0);
}

void dsp_faults_forgive(struct dsp_fault_record *r)
{
    r->failures = 0;
    r->until_s = 0;
    r->wrong_sums = false;
}

bool dsp_faults_were_evicted(const struct dsp_faults *all, uint64_t credential)
{
    for (size_t i = 0; i < all->count && credential; i++)
        if (all->records[i].eviction.credential == credential)
            return true;
    return false;
}
