#include "common/optimizer.h"

unsigned dsp_optimizer_moments(const struct dsp_optimizer *o)
{
    if (o->kind == DSP_OPTIMIZER_SGD)
        return o->momentum != 0;
    return o->kind == DSP_OPTIMIZER_ADAM || o->kind == DSP_OPTIMIZER_LAMB ? 2 : 1;
}

/* The share of a moment that gradients have filled after `nth` updates. The rest is still its initial 0. */
static double filled(const struct dsp_optimizer *o, double beta, uint64_t nth)
{
    return o->bias_correction ? 1 - pow(beta, (double)nth) : 1;
}

struct dsp_rule dsp_optimizer_rule(const struct dsp_optimizer *o, uint64_t nth)
{
    DSP_ASSERT(nth > 0);
    struct dsp_rule rule = {
        .kind = DSP_RULE_SGD,
        .l2 = o->decoupled ? 0 : o->weight_decay,
        .shrink = o->decoupled ? 1 - o->lr * o->weight_decay : 1,
        .rate = o->lr,
        .beta1 = o->beta1,
        .gain1 = 1 - o->beta1,
        .beta2 = o->beta2,
        .gain2 = 1 - o->beta2,
        .epsilon = o->epsilon,
    };
    switch (o->kind) {
    case DSP_OPTIMIZER_SGD:
        if (o->momentum == 0)
            break;
        rule.kind = o->nesterov ? DSP_RULE_NESTEROV : DSP_RULE_MOMENTUM;
        rule.beta1 = rule.lookahead = o->momentum;
        rule.gain1 = nth == 1 ? 1 : 1 - o->dampening; /* torch starts from the first gradient, undamped. */
        break;
    case DSP_OPTIMIZER_ADAM:
        rule.kind = DSP_RULE_ADAM;
        rule.rate = o->lr / filled(o, o->beta1, nth);
        rule.unbias2 = 1 / sqrt(filled(o, o->beta2, nth));
        break;
    case DSP_OPTIMIZER_LAMB: /* DeepSpeed corrects the rate only, and not the direction whose norm it takes.
                              */
        rule.kind = DSP_RULE_LAMB;
        rule.rate = o->lr * sqrt(filled(o, o->beta2, nth)) / filled(o, o->beta1, nth);
        rule.l2 = 0;
        rule.decay = o->weight_decay;
        rule.floor2 = o->epsilon_inside_root ? o->epsilon : 0;
        rule.epsilon = o->epsilon_inside_root ? 0 : o->epsilon;
        break;
    case DSP_OPTIMIZER_LION:
        rule.kind = DSP_RULE_LION;
        break;
    case DSP_OPTIMIZER_ADAGRAD:
        rule.kind = DSP_RULE_ADAGRAD;
        rule.rate = o->lr / (1 + (double)(nth - 1) * o->lr_decay);
        rule.floor2 = o->initial_squares; /* It is added at each use, so that moments start at 0. */
        break;
    }
    return rule;
}

double dsp_optimizer_trust(const struct dsp_optimizer *o, struct dsp_norms norms)
{
    if (norms.params == 0 || norms.direction == 0)
        return 1;
    return fmin(fmax(sqrt(norms.params / norms.direction), o->min_trust), o->max_trust);
}
