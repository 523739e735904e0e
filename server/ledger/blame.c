/* Tells a sample that crashes workers from a worker that crashes on any sample.
 *
 * The samples that were being run in a crash become suspects. They are run last, by the healthiest worker
 * there is, and a run without a crash clears them. Only the crash of a worker that has run other samples
 * counts against them, so neither a broken worker nor a series of unrelated kills can fail the job. The
 * worker must also have said that it began them, since many may die at once, and the head hears of them one
 * by one. */
#include "server/ledger/blame.h"

#include "common/random.h"

/* A worker runs the oldest of its leases of the open step, of which its validation lease is one. */
static struct dsp_lease *running_lease(const struct dsp_ledger *l, struct dsp_ledger_worker *w)
{
    struct dsp_lease *oldest = w->validation.id ? &w->validation : NULL;
    for (struct dsp_lease *lease = w->leases; lease < w->leases + w->lease_count; lease++)
        if (lease->step == l->open.plan.step && (!oldest || lease->id < oldest->id))
            oldest = lease;
    return oldest;
}

void dsp_blame_begin(const struct dsp_ledger *l, struct dsp_ledger_worker *w)
{
    struct dsp_lease *lease = running_lease(l, w);
    if (lease && lease->suspicion == DSP_SUSPECTED)
        lease->suspicion = DSP_SUSPECTED_AND_BEGUN;
}

/* A lone worker that was given the only work there is had no way to prove itself. */
static bool is_witness(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    size_t other_work =
        dsp_step_unassigned(&l->open) + l->validation.pending.count + l->validation.suspects.count;
    return w->health.proven || (l->live_count == 1 && other_work == 0 &&
                                dsp_ledger_leases_in(w, l->open.plan.step) + (w->validation.id != 0) == 1);
}

static bool may_split(const struct dsp_ledger *l, enum dsp_lease_kind kind)
{
    return kind == DSP_LEASE_VALIDATION || !(l->config->reproducible || l->config->whole_micro_batches);
}

void dsp_blame_crash(struct dsp_ledger *l, struct dsp_ledger_worker *w)
{
    struct dsp_lease *lease = running_lease(l, w);
    if (w->awaited != DSP_AWAITED_WORK || !lease || lease->samples.count == 0 || w->is_guest)
        return;
    if (!l->crash_counts && !(l->crash_counts = calloc(l->setup.length_count, 1)))
        return;

    const struct dsp_samples *batch = &lease->samples;
    bool counts = lease->suspicion == DSP_SUSPECTED_AND_BEGUN && is_witness(l, w);
    lease->suspicion = DSP_SUSPECTED;
    for (size_t i = 0; i < batch->count; i++) {
        uint8_t *count = dsp_ledger_crash_count(l, lease->kind, batch->items[i]);
        *count += counts || *count == 0;
    }
    struct dsp_sample worst = batch->items[0];
    for (size_t i = 1; i < batch->count; i++)
        if (*dsp_ledger_crash_count(l, lease->kind, batch->items[i]) >
            *dsp_ledger_crash_count(l, lease->kind, worst))
            worst = batch->items[i];
    int crashes = *dsp_ledger_crash_count(l, lease->kind, worst);

    /* A micro-batch that cannot be split is blamed as a whole. */
    if (crashes >= DSP_CRASHES_TO_FAIL && (batch->count == 1 || !may_split(l, lease->kind)))
        dsp_error_set(&l->failure, DSP_ERR_TRAINING,
                      "%ssample %u has brought down a worker each of the %d times that it was run",
                      lease->kind == DSP_LEASE_VALIDATION ? "validation "
                      : batch->count == 1                 ? ""
                      : l->config->reproducible           ? "the micro-batch that starts with "
                                                          : "the micro-batch with ",
                      worst.id, crashes);
}

void dsp_blame_clear(struct dsp_ledger *l, struct dsp_ledger_worker *w, const struct dsp_lease *lease)
{
    w->health.proven = true;
    for (size_t i = 0; l->crash_counts && i < lease->samples.count; i++) {
        uint8_t *count = dsp_ledger_crash_count(l, lease->kind, lease->samples.items[i]);
        if (*count > 0) /* Pages that are only read take no memory. */
            *count = 0;
    }
}

static void keep_only(struct dsp_samples *batch, size_t index, struct dsp_samples *suspects)
{
    struct dsp_sample kept = batch->items[index];
    dsp_pending_remove(batch, index);
    dsp_pending_add(suspects, batch->items, batch->count);
    dsp_samples_free(batch);
    dsp_samples_append(batch, &kept, 1);
}

/* A worker that has run nothing yet gets as few samples as it can to prove itself with, and others the next
 * time. */
struct dsp_samples dsp_blame_cut(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                 enum dsp_lease_kind kind, struct dsp_samples *suspects, double budget)
{
    const struct dsp_caps *caps = dsp_ledger_caps_in(w, l->committed + 1);
    struct dsp_samples batch = {0};
    size_t least = may_split(l, kind) ? 1 : DSP_MIN(suspects->count, caps->samples);
    while (!w->health.proven && batch.count < least) {
        size_t pick = dsp_mix(l->serial + ((uint64_t)batch.count << 40)) % suspects->count;
        if (suspects->items[pick].length > caps->tokens)
            break;
        dsp_samples_append(&batch, &suspects->items[pick], 1);
        dsp_pending_remove(suspects, pick);
    }
    if (batch.count > 0)
        return batch;
    batch = dsp_pending_cut(suspects, caps, budget);
    for (size_t i = 0; l->crash_counts && may_split(l, kind) && i < batch.count; i++)
        if (*dsp_ledger_crash_count(l, kind, batch.items[i]) >= DSP_CRASHES_TO_ISOLATE)
            keep_only(&batch, i, suspects);
    return batch;
}
