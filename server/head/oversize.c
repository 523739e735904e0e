#include "server/head/oversize.h"

#include "common/log.h"

/* The look ahead runs on the event loop, so it stops after about a tenth of a second. */
#define MOST_SAMPLES (1 << 22)

#define ADVICE                                                                                            \
    "raise --max-tokens or dsparam.max_tokens to %u, have --workers wait for a worker that takes it, or " \
    "set "                                                                                                \
    "dsparam.oversize to \"skip\""

/* Under the boundary `micro_steps`, the workers decide how many samples a step has. It gets the fewest that
 * it can have, unless the job is to go through whole epochs anyway. */
static void fill_micro_steps(struct dsp_planner *p, struct dsp_plan *plan)
{
    size_t count = p->config->max_steps ? (size_t)plan->quota : MOST_SAMPLES;
    for (struct dsp_sample sample; plan->samples.count < count && dsp_planner_peek(p, plan, &sample);)
        dsp_planner_take(p, plan, sample);
}

/* Plans the steps to come, as the ledger will, and gives the first sample among them that is too long. */
static bool find_in_training(const struct dsp_spec *spec, const struct dsp_ledger *l,
                             struct dsp_sample *found)
{
    struct dsp_planner p;
    dsp_planner_init(&p, &spec->config, spec->lengths, spec->data->sample_count);
    dsp_planner_seek(&p, l->committed, dsp_ledger_position(l).cursor);
    *found = (struct dsp_sample){0};
    for (size_t seen = 0, more = 1; more > 0 && seen < MOST_SAMPLES && !found->length; seen += more) {
        struct dsp_plan plan = {0};
        while (!plan.ready && dsp_planner_advance(&p, &plan, &(struct dsp_error){0}) == DSP_OK) {
        }
        if (plan.step > 0 && spec->config.boundary == DSP_BOUNDARY_MICRO_STEPS)
            fill_micro_steps(&p, &plan);
        more = plan.step > 0 ? plan.samples.count : 0;
        for (size_t i = 0; i < more && !found->length; i++)
            if (plan.samples.items[i].length > l->max_token_cap)
                *found = plan.samples.items[i];
        dsp_samples_free(&plan.samples);
    }
    dsp_planner_free(&p);
    return found->length > 0;
}

static bool find_in_validation(const struct dsp_spec *spec, uint32_t cap, struct dsp_sample *found)
{
    size_t first = spec->data->sample_count;
    for (size_t i = first; spec->config.eval_every > 0 && i < spec->length_count; i++) {
        if (spec->lengths[i] > cap) {
            *found = (struct dsp_sample){.id = i - first, .length = spec->lengths[i]};
            return true;
        }
    }
    return false;
}

enum dsp_status dsp_oversize_check(const struct dsp_spec *spec, const struct dsp_ledger *l,
                                   struct dsp_error *err)
{
    uint32_t cap = l->max_token_cap;
    if (spec->longest <= cap || spec->config.skip_oversize)
        return DSP_OK;
    struct dsp_sample sample;
    bool in_training = find_in_training(spec, l, &sample);
    if (in_training || find_in_validation(spec, cap, &sample))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "%ssample %u has length %u, and no worker takes more than %u; " ADVICE,
                        in_training ? "" : "validation ", sample.id, sample.length, cap, spec->longest);
    if (dsp_config_max_length(&spec->config, DSP_MAX_STEPS) > cap)
        dsp_warn(
            "the longest sample has length %u, and no worker takes more than %u, so the job will fail if it "
            "gets that far; " ADVICE,
            spec->longest, cap, spec->longest);
    return DSP_OK;
}
