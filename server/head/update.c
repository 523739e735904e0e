#include "server/head/update.h"

/* A walk over the vector's spans: each tensor, cut where stripes and norm blocks begin. */
struct walk {
    const struct dsp_layout *layout;
    const struct dsp_slice *cut; /* Any shard's. */
    struct dsp_stretch span;
    size_t tensor, shard;
};

static bool next_span(struct walk *w)
{
    size_t block = w->layout->norm_block, from = w->span.in_vector + w->span.count;
    for (; w->tensor < w->layout->tensor_count; w->tensor++) {
        struct dsp_extent tensor = w->layout->tensors[w->tensor];
        size_t start = DSP_MAX(from, tensor.offset), end = tensor.offset + tensor.count;
        if (start < end) {
            end = block ? DSP_MIN(end, dsp_round_up(start + 1, block)) : end;
            w->span = dsp_vector_stretch(w->cut, start);
            w->span.count = DSP_MIN(w->span.count, end - start);
            w->shard = dsp_slice_owner(w->cut, start);
            return true;
        }
    }
    return false;
}

static void send_rules(const struct dsp_spec *spec, struct dsp_shards *shards, struct dsp_update_order order,
                       bool for_norms)
{
    DSP_AUTOFREE struct list {
        struct dsp_span *spans;
        size_t count, capacity;
    } *lists = dsp_alloc(shards->used, sizeof *lists);
    for (struct walk w = {&spec->layout, .cut = &shards->primaries->slice}; next_span(&w);) {
        struct list *l = &lists[w.shard];
        l->spans = dsp_reserve(l->spans, &l->capacity, l->count + 1, sizeof *l->spans);
        l->spans[l->count++] = (struct dsp_span){w.span.in_slice, w.span.count, spec->tensors[w.tensor].rule};
    }
    Dsp__Update update = {DSP_MESSAGE(update), .scale = order.scale, .average_gain = order.average_gain,
                          .steps = order.steps};
    for (size_t shard = 0; shard < shards->used; shard++) {
        const struct list *l = &lists[shard];
        update.spans = (ProtobufCBinaryData){l->count * sizeof *l->spans, (uint8_t *)l->spans};
        dsp_shards_ask(shards, shard,
                       for_norms ? DSP_COMMAND(LAMB_NORMS, lamb_norms, &update)
                                 : DSP_COMMAND(UPDATE, update, &update),
                       (struct dsp_stamp){.step = order.step}, 2 * l->count);
        free(l->spans);
    }
}

struct dsp_update_order dsp_update_plan(struct dsp_spec *spec, const struct dsp_rates *rates,
                                        const struct dsp_commit *c)
{
    for (size_t i = 0; i < spec->layout.tensor_count; i++) {
        struct dsp_tensor_optimizer *t = &spec->tensors[i];
        t->rule = (struct dsp_rule){.kind = DSP_RULE_KEEP};
        if (c->verdict == DSP_VERDICT_APPLY && spec->config.update_on_workers) {
            /* A shard's parameters are then its sum itself. This keeps none of them, and adds the mean. */
            t->rule = (struct dsp_rule){DSP_RULE_SGD, .rate = -1, .shrink = 0};
        } else if (c->verdict == DSP_VERDICT_APPLY && c->used[i] && spec->config.local.steps > 0) {
            t->rule = dsp_optimizer_rule(&spec->config.local.outer, ++t->steps);
        } else if (c->verdict == DSP_VERDICT_APPLY && c->used[i]) {
            struct dsp_optimizer now =
                dsp_rates_at(rates, &spec->config, t->group, spec->manifest->tensors[i]->group, c->update);
            t->rule = dsp_optimizer_rule(&now, ++t->steps);
        }
    }
    uint32_t steps = (uint32_t)dsp_plan_steps(&c->plan);
    float average_gain =
        c->verdict == DSP_VERDICT_APPLY ? (float)(1 - pow(spec->config.ema_decay, steps)) : 0;
    return (struct dsp_update_order){c->plan.last_step, (float)c->scale, average_gain, steps};
}

void dsp_update_send(struct dsp_spec *spec, struct dsp_shards *shards, struct dsp_update_order order)
{
    bool has_lamb = false;
    for (struct dsp_tensor_optimizer *t = spec->tensors; t < spec->tensors + spec->layout.tensor_count; t++) {
        t->norms = (struct dsp_norms){0};
        has_lamb |= t->rule.kind == DSP_RULE_LAMB;
    }
    send_rules(spec, shards, order, has_lamb);
}

void dsp_update_on_lamb_norms(struct dsp_spec *spec, struct dsp_shards *shards, struct dsp_update_order order)
{
    DSP_AUTOFREE size_t *taken = dsp_alloc(shards->used, sizeof *taken);
    for (struct walk w = {&spec->layout, .cut = &shards->primaries->slice}; next_span(&w);) {
        const double *squares = shards->primaries[w.shard].answer->lamb_norms->squares;
        spec->tensors[w.tensor].norms.params += squares[taken[w.shard]++];
        spec->tensors[w.tensor].norms.direction += squares[taken[w.shard]++];
    }
    for (struct dsp_tensor_optimizer *t = spec->tensors; t < spec->tensors + spec->layout.tensor_count; t++)
        if (t->rule.kind == DSP_RULE_LAMB)
            t->rule.rate *= dsp_optimizer_trust(t->group, t->norms);
    send_rules(spec, shards, order, false);
}
