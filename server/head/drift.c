#include "server/head/drift.h"

#include "common/log.h"
#include "server/ledger/following.h"

#define SHARE_OF_TIME 0.01 /* For digests, and for mending what is only rounding. */
#define ROUNDING 1e-4

bool dsp_drift_begin_comparison(struct dsp_drift *d)
{
    const struct dsp_ledger *l = d->ledger;
    uint64_t every = (uint64_t)l->config->compare_every;
    bool was_last = l->open.plan.ready && l->open.plan.step == 0;
    bool is_due = was_last || (every > 0 ? l->committed % every == 0 : dsp_now_s() >= d->next_comparison_s);
    d->comparing = l->config->update_on_workers && l->live_count > 1 && is_due;
    d->comparison_s = 0;
    return d->comparing;
}

void dsp_drift_take_digest(struct dsp_drift *d, struct dsp_worker_entry *w, uint64_t step,
                           const Dsp__StepDone *done)
{
    w->digest = done->digest;
    w->digest_step = step;
    d->comparison_s = fmax(d->comparison_s, fmin(done->digest_s, 60));
}

void dsp_drift_compare(struct dsp_drift *d)
{
    const struct dsp_ledger *l = d->ledger;
    if (!d->comparing || !dsp_following_all_done(l))
        return;
    d->comparing = false;
    d->next_comparison_s = dsp_now_s() + d->comparison_s / SHARE_OF_TIME;
    const struct dsp_ledger_worker *first = dsp_following_leader(l);
    const struct dsp_worker_entry *leader = first ? d->workers->by_number[first - l->workers] : NULL;
    DSP_EACH_WORKER(w, d->workers)
        if (leader && leader->digest_step == l->committed && w->digest_step == l->committed &&
            w->digest != leader->digest)
            w->load = DSP_LOAD_DUE;
}

void dsp_drift_on_mended(struct dsp_drift *d, struct dsp_worker_entry *w, const Dsp__Loaded *loaded,
                         double seconds)
{
    uint64_t step = d->ledger->committed;
    if (loaded->drift <= ROUNDING) {
        d->next_comparison_s = fmax(d->next_comparison_s, dsp_now_s() + seconds / SHARE_OF_TIME);
        if (!w->has_drifted)
            dsp_log("worker %s rounds unlike the main worker, so it reloads that one's state now and then",
                    w->name);
        w->has_drifted = true;
        return;
    }
    const struct dsp_error *what = DSP_ERROR(
        DSP_ERR_TRAINING, "its '%.200s' differed from the main worker's by %.2g of the largest value",
        loaded->tensor, loaded->drift);
    dsp_faults_add(&d->workers->faults, w->name, step, what->text);
    dsp_warn("worker %s had drifted by step %" PRIu64
             ": %s, and it has reloaded that one's state; the script must "
             "change the model alike on every worker, and register all else that the update depends on",
             w->name, step, what->text);
}
