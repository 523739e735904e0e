/* The micro-batches of a reproducible job. They are cut before any worker asks for one and are never split,
 * so they do not depend on the cluster. The pending samples are then a stack of whole micro-batches, whose
 * weights and losses are added up in the order in which they were cut. */
#include "server/ledger/reproducible.h"

#include "common/bounds.h"

void dsp_reproducible_cut(const struct dsp_ledger *l, struct dsp_step *step)
{
    /* By the padded cost, which any worker with that cap can hold. The longest come first. */
    struct dsp_caps caps = {(uint32_t)l->config->max_tokens, DSP_MAX_LEASE_SAMPLES, true};
    struct dsp_samples batch = {0};
    for (size_t i = step->pending.count; i-- > 0;) {
        struct dsp_sample *sample = &step->pending.items[i];
        if (batch.count == 0 || !dsp_caps_admit(&caps, &batch, sample->length)) {
            batch = (struct dsp_samples){.longest = sample->length};
            step->batch_count++;
        }
        batch.count++;
        sample->batch = (uint32_t)step->batch_count - 1;
    }
    step->outcomes = dsp_alloc(step->batch_count, sizeof *step->outcomes);
}

struct dsp_samples dsp_reproducible_take(struct dsp_samples *pending, const struct dsp_caps *caps,
                                         double budget)
{
    const struct dsp_sample *end = pending->items + pending->count, *first = end - 1;
    while (first > pending->items && first[-1].batch == first->batch)
        first--;
    struct dsp_samples batch = {0};
    dsp_samples_append(&batch, first, (size_t)(end - first));
    if (batch.longest > caps->tokens || 0.5 * (double)batch.tokens > budget)
        dsp_samples_free(&batch);
    for (size_t i = 0; i < batch.count; i++)
        dsp_pending_pop(pending);
    return batch;
}

struct dsp_outcome dsp_reproducible_total(const struct dsp_step *step)
{
    struct dsp_outcome total = {0};
    for (size_t i = 0; i < step->batch_count; i++) {
        total.weight += step->outcomes[i].weight;
        total.loss_sum += step->outcomes[i].loss_sum;
    }
    return total;
}
