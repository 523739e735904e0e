/* The head works out each tensor's rule, so that shards need neither the model nor the config. Lamb's rate
 * depends on norms of the whole tensor, which may span shards, so it takes a round of its own. */
#include <math.h>
#include <stdlib.h>

#include "server/head/internal.h"

/* Where the tensor lies in the slice. Its count is 0 if it does not. */
static struct dsp_extent overlap(struct dsp_extent tensor, struct dsp_extent slice)
{
    size_t start = DSP_MAX(tensor.offset, slice.offset);
    size_t end = DSP_MIN(tensor.offset + tensor.count, slice.offset + slice.count);
    return (struct dsp_extent){start - slice.offset, end > start ? end - start : 0};
}

/* A walk over a shard's spans: its part of each tensor, cut where grains begin. */
struct walk {
    const struct dsp_layout *layout;
    struct dsp_extent slice, span;
    size_t tensor;
};

static struct walk begin_walk(const struct dsp_head *h, size_t shard)
{
    return (struct walk){&h->foundation.layout, .slice = h->crew.seats[shard].slice};
}

static bool walk_on(struct walk *w)
{
    size_t norm_block = w->layout->norm_block, from = w->span.offset + w->span.count;
    for (; w->tensor < w->layout->tensor_count; w->tensor++) {
        struct dsp_extent part = overlap(w->layout->tensors[w->tensor], w->slice);
        size_t start = DSP_MAX(from, part.offset), end = part.offset + part.count;
        if (start < end) {
            w->span = (struct dsp_extent){
                start, (norm_block ? DSP_MIN(end, dsp_round_up(start + 1, norm_block)) : end) - start};
            return true;
        }
    }
    return false;
}

size_t dsp_update_span_count(const struct dsp_head *h, size_t shard)
{
    size_t count = 0;
    for (struct walk w = begin_walk(h, shard); walk_on(&w);)
        count++;
    return count;
}

static void order_pass(struct dsp_head *h, bool only_lamb_norms)
{
    const struct dsp_foundation *f = &h->foundation;
    const struct dsp_commit *c = &h->ledger.commit;
    struct dsp_stamp stamp = {.step = c->plan.step};
    struct dsp_span *spans = dsp_alloc(f->layout.tensor_count + DSP_MAX_NORM_BLOCKS, sizeof *spans);
    Dsp__Update update = DSP__UPDATE__INIT;
    update.scale = (float)c->scale;
    update.average_gain = c->verdict == DSP_VERDICT_APPLY ? (float)(1 - f->config.ema_decay) : 0;

    dsp_crew_await(&h->crew, only_lamb_norms ? DSP__NOTICE__WHAT_LAMB_NORMS : DSP__NOTICE__WHAT_UPDATED,
                   stamp);
    for (size_t shard = 0; shard < h->crew.count; shard++) {
        size_t count = 0;
        for (struct walk w = begin_walk(h, shard); walk_on(&w);)
            spans[count++] = (struct dsp_span){w.span.offset, w.span.count, f->segments[w.tensor].rule};
        update.spans = (ProtobufCBinaryData){count * sizeof *spans, (uint8_t *)spans};
        dsp_crew_order(h, shard,
                       only_lamb_norms ? DSP_ORDER(LAMB_NORMS, lamb_norms, &update)
                                       : DSP_ORDER(UPDATE, update, &update),
                       stamp);
    }
    free(spans);
}

enum dsp_status dsp_update_take_rates(struct dsp_head *h, const Dsp__Report *report, struct dsp_error *err)
{
    if (report->n_rates == 0 || h->scheduled)
        return DSP_OK;
    bool fit = report->n_rates == h->foundation.manifest->n_groups &&
               (report->n_momenta == 0 || report->n_momenta == report->n_rates);
    for (size_t i = 0; fit && i < report->n_rates; i++)
        fit = isfinite(report->rates[i]) && report->rates[i] >= 0 &&
              (report->n_momenta == 0 || (report->momenta[i] >= 0 && report->momenta[i] < 1));
    if (!fit)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "its schedule must give each parameter group a finite rate of 0 or more, and a momentum below 1");
    h->scheduled = dsp_message_copy(report);
    return DSP_OK;
}

/* A rate that was set by hand wins over a worker's schedule, and that over the config's. */
static struct dsp_optimizer settle_group(const struct dsp_head *h, size_t group)
{
    const struct dsp_foundation *f = &h->foundation;
    struct dsp_optimizer o = dsp_schedule_at(&f->config.schedule, &f->groups[group], h->ledger.commit.update);
    if (h->scheduled)
        o.lr = h->scheduled->rates[group];
    if (h->scheduled && h->scheduled->n_momenta > 0) {
        o.beta1 = h->scheduled->momenta[group];
        o.momentum = o.momentum != 0 ? o.beta1 : 0; /* Or there would be no vector for it. */
    }
    if (h->rates)
        o.lr = json_number_value(json_array_get(h->rates, group));
    return o;
}

double dsp_update_begin(struct dsp_head *h)
{
    const struct dsp_foundation *f = &h->foundation;
    const struct dsp_commit *c = &h->ledger.commit;
    bool weigh = false;
    dsp_changes_apply_rate(h, c->plan.step);
    for (size_t i = 0; i < f->layout.tensor_count; i++) {
        struct dsp_segment *segment = &f->segments[i];
        segment->rule = (struct dsp_rule){.kind = DSP_RULE_KEEP};
        segment->norms = (struct dsp_norms){0};
        if (c->verdict == DSP_VERDICT_APPLY && c->used[i]) {
            struct dsp_optimizer now = settle_group(h, f->manifest->tensors[i]->group);
            segment->rule = dsp_optimizer_rule(&now, ++segment->steps);
        }
        weigh |= segment->rule.kind == DSP_RULE_LAMB;
    }
    order_pass(h, weigh);
    double lr = h->scheduled || h->rates ? settle_group(h, 0).lr : c->lr;
    dsp_message_free(h->scheduled);
    h->scheduled = NULL;
    return lr;
}

void dsp_update_on_weighed(struct dsp_head *h)
{
    const struct dsp_foundation *f = &h->foundation;
    for (size_t shard = 0; shard < h->crew.count; shard++) {
        const double *squares = h->crew.seats[shard].answer->lamb_norms->squares;
        for (struct walk w = begin_walk(h, shard); walk_on(&w);) {
            f->segments[w.tensor].norms.params += *squares++;
            f->segments[w.tensor].norms.direction += *squares++;
        }
    }
    for (struct dsp_segment *segment = f->segments; segment < f->segments + f->layout.tensor_count; segment++)
        if (segment->rule.kind == DSP_RULE_LAMB)
            segment->rule.rate *= dsp_optimizer_trust(segment->group, segment->norms);
    order_pass(h, false);
}
