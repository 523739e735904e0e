#include "server/head/rates.h"

void dsp_rates_set(struct dsp_rates *r, json_t *rates)
{
    json_incref(rates);
    json_decref(r->by_hand);
    r->by_hand = rates;
}

enum dsp_status dsp_rates_take_report(struct dsp_rates *r, const Dsp__Report *report, size_t group_count,
                                      struct dsp_error *err)
{
    if (report->n_rates == 0 || r->scheduled)
        return DSP_OK;
    bool fit = report->n_rates == group_count && (report->n_momenta == 0 || report->n_momenta == group_count);
    for (size_t i = 0; fit && i < group_count; i++)
        fit = isfinite(report->rates[i]) && report->rates[i] >= 0 &&
              (report->n_momenta == 0 || (report->momenta[i] >= 0 && report->momenta[i] < 1));
    if (!fit)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "its schedule must give each parameter group a finite rate of 0 or more, and a momentum below 1");
    r->scheduled = dsp_message_copy(report);
    return DSP_OK;
}

void dsp_rates_end_step(struct dsp_rates *r)
{
    dsp_message_free(r->scheduled);
    r->scheduled = NULL;
}

struct dsp_optimizer dsp_rates_at(const struct dsp_rates *r, const struct dsp_config *config,
                                  const struct dsp_optimizer *declared, size_t group, uint64_t update)
{
    struct dsp_optimizer o = dsp_schedule_at(&config->schedule, declared, update);
    if (r->scheduled)
        o.lr = r->scheduled->rates[group];
    if (r->scheduled && r->scheduled->n_momenta > 0) {
        o.beta1 = r->scheduled->momenta[group];
        o.momentum = o.momentum != 0 ? o.beta1 : 0; /* A group that began without one has no vector for it. */
    }
    if (r->by_hand)
        o.lr = json_number_value(json_array_get(r->by_hand, group));
    return o;
}
