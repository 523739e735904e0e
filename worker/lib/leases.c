#include "worker/lib/leases.h"

void dsp_leases_add(struct dsp_leases *l, const Dsp__Lease *lease, uint64_t step)
{
    l->waiting = dsp_reserve(l->waiting, &l->capacity, l->count + 1, sizeof *l->waiting);
    l->waiting[l->count++] = (struct dsp_leased_batch){step, dsp_message_copy(lease)};
}

const struct dsp_leased_batch *dsp_leases_first(const struct dsp_leases *l)
{
    const struct dsp_leased_batch *first = NULL;
    for (size_t i = 0; i < l->count; i++)
        if (!first || l->waiting[i].step < first->step)
            first = &l->waiting[i];
    return first;
}

void dsp_leases_begin(struct dsp_leases *l)
{
    DSP_ASSERT(l->count > 0 && !l->running.lease);
    size_t index = (size_t)(dsp_leases_first(l) - l->waiting);
    l->running = l->waiting[index];
    memmove(l->waiting + index, l->waiting + index + 1, (--l->count - index) * sizeof *l->waiting);
    l->running_since_s = dsp_now_s();
}

void dsp_leases_finish(struct dsp_leases *l)
{
    dsp_message_free(l->running.lease);
    l->running.lease = NULL;
}

void dsp_leases_clear(struct dsp_leases *l)
{
    dsp_leases_finish(l);
    while (l->count > 0)
        dsp_message_free(l->waiting[--l->count].lease);
    free(l->waiting);
    *l = (struct dsp_leases){0};
}
