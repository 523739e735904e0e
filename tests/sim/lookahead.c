#include "tests/sim/lookahead.h"

#include <inttypes.h>

#include "tests/sim/coverage.h"

static uint64_t samples_of(const struct dsp_batch *batch)
{
    uint64_t set = 0;
    for (size_t i = 0; i < batch->sample_count; i++)
        set |= UINT64_C(1) << batch->samples[i];
    return set;
}

struct sim_lookahead sim_look_ahead(struct sim_worker *w, uint64_t last_step)
{
    struct sim_lookahead l = {0};
    for (; l.count < SIM_MOST_PEEKS; l.count++) {
        l.peeked[l.count].size = sizeof *l.peeked;
        if (!dsp_worker_peek(w->handle, l.count, &l.peeked[l.count]))
            break;
        l.samples[l.count] = samples_of(&l.peeked[l.count]);
    }
    if (dsp_worker_is_ready(w->handle)) {
        SIM_CHECK(last_step > 0, "another micro-batch is ready, before any");
        l.ready_step = last_step;
    }
    sim_sleep(sim_delay_s(10 * sim_delays.network_s));
    for (size_t i = 0; i < l.count; i++)
        SIM_CHECK(samples_of(&l.peeked[i]) == l.samples[i], "the samples that it peeked at have changed");
    return l;
}

void sim_lookahead_check(const struct sim_lookahead *l, const struct dsp_batch *batch)
{
    /* A worker may take over the main role at any time, and a follower's job may be stopped in mid-step. */
    bool is_overtaken = batch->kind == DSP_BATCH_RECORD || batch->kind == DSP_BATCH_SAVE ||
                        (batch->kind == DSP_BATCH_STEP_END && !batch->record);
    if (l->ready_step > 0 && !is_overtaken) {
        sim_count(SIM_READY);
        SIM_CHECK(batch->step + (batch->kind == DSP_BATCH_VALIDATION) == l->ready_step,
                  "another micro-batch of step %" PRIu64 " was said to be ready", l->ready_step);
    }
    bool same_step = false, same_samples = false;
    for (size_t i = 0; i < l->count; i++) {
        if (l->peeked[i].step == batch->step && l->peeked[i].kind == batch->kind) {
            same_step = true;
            same_samples |= l->samples[i] == samples_of(batch) && l->peeked[i].seed == batch->seed;
        }
    }
    SIM_CHECK(same_samples || !same_step, "it has none of the leases that it peeked at");
    if (same_samples)
        sim_count(SIM_PEEKED);
}
