/* Finds samples that crash workers. Such a sample would otherwise go from worker to worker until none was
 * left. Each crash counts against the samples that were being run, in training or in validation, and a run
 * without a crash clears their counts. */
#include "server/ledger/blame.h"

/* The validation samples' counts follow the training samples'. */
static uint8_t *count_of(const struct dsp_ledger *l, enum dsp_lease_kind kind, struct dsp_sample sample)
{
    return &l->crash_counts[(kind == DSP_LEASE_VALIDATION ? l->setup.sample_count : 0) + (size_t)sample.id];
}

/* A worker runs the oldest of its leases of the open step, of which its validation lease is one. */
static const struct dsp_lease *running_lease(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    const struct dsp_lease *oldest = w->validation.id ? &w->validation : NULL;
    for (const struct dsp_lease *lease = w->leases; lease < w->leases + w->lease_count; lease++)
        if (lease->step == l->open.plan.step && (!oldest || lease->id < oldest->id))
            oldest = lease;
    return oldest;
}

void dsp_blame_crash(struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    const struct dsp_lease *lease = running_lease(l, w);
    if (w->awaited != DSP_AWAITED_WORK || !lease || lease->samples.count == 0)
        return;
    if (!l->crash_counts && !(l->crash_counts = calloc(l->setup.length_count, 1)))
        return;

    const struct dsp_samples *batch = &lease->samples;
    for (size_t i = 0; i < batch->count; i++)
        ++*count_of(l, lease->kind, batch->items[i]);
    int crashes = *count_of(l, lease->kind, batch->items[0]);
    bool validation = lease->kind == DSP_LEASE_VALIDATION;

    /* A reproducible job's micro-batch cannot be split, so it is blamed as a whole. */
    if (crashes >= DSP_CRASHES_TO_FAIL && (batch->count == 1 || (l->config->reproducible && !validation)))
        dsp_error_set(&l->failure, DSP_ERR_TRAINING,
                      "%ssample %u has brought down a worker each of the %d times that it was run",
                      validation         ? "validation "
                      : batch->count > 1 ? "the micro-batch that starts with "
                                         : "",
                      batch->items[0].id, crashes);
}

void dsp_blame_clear(struct dsp_ledger *l, const struct dsp_lease *lease)
{
    for (size_t i = 0; l->crash_counts && i < lease->samples.count; i++) {
        uint8_t *count = count_of(l, lease->kind, lease->samples.items[i]);
        if (*count > 0) /* Pages that are only read take no memory. */
            *count = 0;
    }
}

void dsp_blame_isolate(const struct dsp_ledger *l, enum dsp_lease_kind kind, struct dsp_samples *batch,
                       struct dsp_samples *pending)
{
    for (size_t i = 0; l->crash_counts && i < batch->count; i++) {
        struct dsp_sample suspect = batch->items[i];
        if (*count_of(l, kind, suspect) >= DSP_CRASHES_TO_ISOLATE) {
            batch->items[i] = batch->items[batch->count - 1];
            dsp_pending_add(pending, batch->items, batch->count - 1);
            dsp_samples_free(batch);
            dsp_samples_append(batch, &suspect, 1);
            return;
        }
    }
}
