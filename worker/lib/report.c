#include "worker/lib/report.h"

static void finish_lease(struct dsp_worker *w)
{
    uv_timer_stop(&w->stream.expiry);
    dsp_leases_finish(&w->leases);
}

/* The head hears first, so that its go-ahead comes while the gradient is being cleared. */
static void finish_step(struct dsp_worker *w, const struct dsp_result *result)
{
    bool has_mean = w->vectors.update_on_workers && w->follower.state == DSP_FOLLOWER_ENDING;
    dsp_follower_finish(&w->follower, result->digest, result->digest_s);
    if (has_mean)
        dsp_sum_clear(&w->sum);
}

static void finish_handover(struct dsp_worker *w, const struct dsp_result *result)
{
    bool loads = w->window.state == DSP_WINDOW_LOADING;
    if (!dsp_window_finish(&w->window) || !loads)
        return;
    dsp_follower_set_position(&w->follower, w->window.order->position);
    w->follower.is_half_loaded = false;
    w->committed.step = w->follower.step;
    Dsp__Loaded loaded = {DSP_MESSAGE(loaded), result->drift, (char *)result->drifted_tensor};
    dsp_session_send(&w->session, DSP_FRAME(LOADED, loaded, &loaded), w->follower.step);
    if (w->stream.is_muted) {
        w->stream.is_muted = false;
        dsp_own_stream_send_claim(&w->stream);
    }
}

/* They are first added to a copy, so that a bad one changes nothing. */
static enum dsp_status add_metrics(Dsp__Metrics *sums, const struct dsp_result *result, struct dsp_error *err)
{
    if (!result->metrics || result->metric_count == 0)
        return DSP_OK;
    DSP_SCOPED(dsp_metrics_clear) Dsp__Metrics made = DSP__METRICS__INIT;
    for (size_t i = 0; i < sums->n_items; i++)
        DSP_TRY(dsp_metrics_add(&made, sums->items[i]->name, sums->items[i]->sum, err));
    for (size_t i = 0; i < result->metric_count; i++)
        DSP_TRY(dsp_metrics_add(&made, result->metrics[i].name, result->metrics[i].sum, err));
    Dsp__Metrics old = *sums;
    *sums = made;
    made = old;
    return DSP_OK;
}

enum dsp_status dsp_report_result(struct dsp_worker *w, const struct dsp_result *result,
                                  struct dsp_error *err)
{
    const struct dsp_leased_batch *running = &w->leases.running;
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (dsp_follower_owes_report(&w->follower)) {
        finish_step(w, result);
        return DSP_OK;
    }
    if (dsp_rounds_owe_report(&w->rounds)) {
        dsp_rounds_finish_step(&w->rounds);
        return DSP_OK;
    }
    if (dsp_window_owes_report(&w->window)) {
        finish_handover(w, result);
        return DSP_OK;
    }
    if (!running->lease)
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_report() comes once after each dsp_worker_next()");
    if (!(isfinite(result->weight) && result->weight >= 0))
        return dsp_fail(err, DSP_ERR_INPUT, "a batch's weight is a count of 0 or more, not %g",
                        result->weight);
    if (running->lease->kind != DSP_BATCH_VALIDATION)
        DSP_TRY(add_metrics(&w->sum.metrics, result, err));

    Dsp__TransferTimes transfers = dsp_exchange_times(&w->exchange);
    Dsp__Report report = {DSP_MESSAGE(report),
                          .transfers = &transfers,
                          .lease = running->lease->id,
                          .weight = result->weight,
                          .loss_sum = result->loss_sum,
                          .seconds = dsp_now_s() - w->leases.running_since_s,
                          .used = (ProtobufCBinaryData){result->used ? w->declaration.layout.tensor_count : 0,
                                                        (uint8_t *)result->used},
                          .correct = result->correct,
                          .tokens = result->tokens,
                          .samples = result->samples,
                          .rates = (double *)result->rates,
                          .momenta = (double *)result->momenta,
                          .n_rates = result->rates ? w->declaration.manifest->n_groups : 0};
    report.group_options = (char *)result->group_options;
    report.withholds_state = w->states.is_withheld;
    report.n_momenta = result->momenta ? report.n_rates : 0;
    bool is_local = running->lease->local_step > 0;
    if (is_local)
        DSP_TRY(dsp_rounds_add(&w->rounds, running->lease, result, &report, err));
    dsp_session_send(&w->session, DSP_FRAME(REPORT, report, &report), running->step);
    w->stream.guess.samples = result->samples;
    w->stream.guess.tokens = result->tokens ? result->tokens : result->samples;

    if (running->lease->kind != DSP_BATCH_VALIDATION)
        dsp_sum_on_micro_batch(&w->sum, running->step, result->weight, is_local);
    finish_lease(w);
    dsp_sum_push_if_due(&w->sum);
    return DSP_OK;
}

/* The worker leaves and joins again with lower caps, which returns its leases and voids any push. It leaves
 * as if it had crashed only for a lone sample, so that the head counts that against the sample. */
enum dsp_status dsp_report_out_of_memory(struct dsp_worker *w, struct dsp_error *err)
{
    const Dsp__Lease *lease = w->leases.running.lease;
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!lease)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsp_worker_out_of_memory() comes in place of dsp_worker_report()");
    if (lease->n_samples > 1)
        dsp_declaration_shrink_caps(&w->declaration, lease, w->job.max_tokens);
    dsp_session_close(&w->session,
                      lease->n_samples == 1
                          ? &(struct dsp_error){DSP_ERR_MEMORY, "it ran out of memory on one sample"}
                          : &(struct dsp_error){DSP_RELEASED, "it ran out of memory"});
    finish_lease(w);
    return DSP_OK;
}

enum dsp_status dsp_report_spoilt_sum(struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!w->leases.running.lease)
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_drop_sum() comes in place of dsp_worker_report()");
    dsp_session_close(&w->session,
                      &(struct dsp_error){DSP_RELEASED, "a micro-batch failed halfway, and spoilt its sum"});
    finish_lease(w);
    return DSP_OK;
}
