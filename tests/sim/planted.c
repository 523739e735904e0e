#include "tests/sim/planted.h"

#include "server/head/in_sync.h"
#include "server/head/replicas.h"
#include "server/head/steps.h"
#include "server/io/term.h"

enum sim_planted sim_planted;

const char *const sim_planted_names[SIM_PLANTED_KINDS] = {
    [SIM_RECORD_NOT_AWAITED] = "a step is confirmed before its commit record is held",
    [SIM_SUM_NOT_AWAITED] = "a step is committed before the replicas have its sum",
    [SIM_FILL_NOT_AWAITED] = "a replica is listed before it is filled",
    [SIM_ANY_COPY_BELIEVED] = "a recovery believes copies that are not listed",
    [SIM_OLD_HEAD_NOT_FENCED] = "a head does not write through its term's directory",
    [SIM_SUCCESSOR_NOT_FORBIDDEN] = "a head that has the only copy of a shard can be replaced",
    [SIM_WORKERS_TOLD_EARLY] = "workers hear of a step that is not confirmed",
};

__typeof__(dsp_commit_record_spread) __wrap_dsp_commit_record_spread, __real_dsp_commit_record_spread;
bool __wrap_dsp_commit_record_spread(struct dsp_commit_record *r)
{
    return __real_dsp_commit_record_spread(r) || sim_planted == SIM_RECORD_NOT_AWAITED;
}

__typeof__(dsp_replica_advance) __wrap_dsp_replica_advance, __real_dsp_replica_advance;
bool __wrap_dsp_replica_advance(struct dsp_shards *s, struct dsp_replica *r, const struct dsp_ledger *l,
                                bool may_begin, bool hurries)
{
    return __real_dsp_replica_advance(s, r, l, may_begin, hurries) &&
           !(sim_planted == SIM_SUM_NOT_AWAITED && r->link == DSP_LINK_FETCHING_SUM);
}

__typeof__(dsp_replica_is_filled) __wrap_dsp_replica_is_filled, __real_dsp_replica_is_filled;
bool __wrap_dsp_replica_is_filled(const struct dsp_shards *s, const struct dsp_replica *r)
{
    return sim_planted == SIM_FILL_NOT_AWAITED ? r->content == DSP_REPLICA_FILLING
                                               : __real_dsp_replica_is_filled(s, r);
}

__typeof__(dsp_workers_cork) __wrap_dsp_workers_cork, __real_dsp_workers_cork;
void __wrap_dsp_workers_cork(struct dsp_workers *workers, bool corked)
{
    __real_dsp_workers_cork(workers, corked && sim_planted != SIM_WORKERS_TOLD_EARLY);
}

__typeof__(dsp_in_sync_has_copy) __wrap_dsp_in_sync_has_copy, __real_dsp_in_sync_has_copy;
bool __wrap_dsp_in_sync_has_copy(const struct dsp_in_sync *list, size_t shard, uint64_t id)
{
    return sim_planted == SIM_ANY_COPY_BELIEVED || __real_dsp_in_sync_has_copy(list, shard, id);
}

__typeof__(dsp_term_root) __wrap_dsp_term_root, __real_dsp_term_root;
char *__wrap_dsp_term_root(const char *job_dir, uint64_t term)
{
    return sim_planted == SIM_OLD_HEAD_NOT_FENCED ? dsp_strdup(job_dir) : __real_dsp_term_root(job_dir, term);
}

__typeof__(dsp_term_forbid_successor) __wrap_dsp_term_forbid_successor, __real_dsp_term_forbid_successor;
enum dsp_status __wrap_dsp_term_forbid_successor(const char *job_dir, uint64_t term, struct dsp_error *err)
{
    return sim_planted == SIM_SUCCESSOR_NOT_FORBIDDEN ? DSP_OK
                                                      : __real_dsp_term_forbid_successor(job_dir, term, err);
}
