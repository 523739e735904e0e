#include "server/head/advice.h"

#define COMPUTE_PER_TRANSFER 9 /* A round should then spend nine tenths of its time computing. */
#define LEAST_TRANSFER_S 0.05  /* Less than this is no slow link, however small the steps are. */

static int local_steps_for(double transfer_s, double step_s)
{
    static const int choices[] = {10, 25, 50, 100, 250, 500};
    size_t i = 0;
    while (i + 1 < DSP_COUNT_OF(choices) && choices[i] * step_s < COMPUTE_PER_TRANSFER * transfer_s)
        i++;
    return choices[i];
}

/* Workers that are left out for their links count too, since local steps would let them in. */
json_t *dsp_advice(const struct dsp_ledger *l)
{
    struct dsp_transfer_times slowest = {0};
    double speeds = 0;
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        speeds += dsp_ledger_speed(w);
        if (w->cost.transfers.pull_s + w->cost.transfers.push_s > slowest.pull_s + slowest.push_s)
            slowest = w->cost.transfers;
    }
    const struct dsp_config *c = l->config;
    if (speeds == 0 || l->commit.amount.tokens == 0 || c->local.steps > 0 || c->reproducible || c->streamed ||
        c->boundary == DSP_BOUNDARY_MICRO_STEPS)
        return json_null();
    double step_s = (double)l->commit.amount.tokens / speeds, transfer_s = slowest.pull_s + slowest.push_s;
    if (transfer_s <= fmax(step_s, LEAST_TRANSFER_S))
        return json_null();
    bool can_compress = c->push_type == DSP_F32 && c->broadcast_type == DSP_F32;
    double shrinkage = (double)dsp_dtype_bytes(can_compress ? DSP_Q4 : DSP_F32, DSP_QUANTIZED_BLOCK) /
                       (double)dsp_dtype_bytes(DSP_F32, DSP_QUANTIZED_BLOCK);
    return json_sprintf("the network takes up to %.2g s of a step, and computing %.2g s; a new job with "
                        "--set " DSP_LOCAL_STEPS_KEY "=%d%s would hide that, but would not be exact",
                        transfer_s, step_s,
                        local_steps_for(shrinkage * transfer_s + slowest.round_trip_s, step_s),
                        can_compress ? " --set dsparam.compress_bits=4" : "");
}
