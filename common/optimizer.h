/* An optimizer's settings, and the device rule that they come down to. */
#pragma once

#include <float.h>

#include "common/device.h"

enum dsp_optimizer_kind {
    DSP_OPTIMIZER_SGD,
    DSP_OPTIMIZER_ADAM,
    DSP_OPTIMIZER_LAMB,
    DSP_OPTIMIZER_LION,
    DSP_OPTIMIZER_ADAGRAD,
};

struct dsp_optimizer {
    enum dsp_optimizer_kind kind;
    bool decoupled;       /* Decay shrinks the parameters, as in AdamW, instead of joining the gradient. */
    bool nesterov;        /* SGD. */
    bool bias_correction; /* Adam and Lamb. */
    bool epsilon_inside_root; /* Lamb. */

    double lr, weight_decay;
    double momentum, dampening;       /* SGD. */
    double beta1, beta2;              /* Adam, Lamb and Lion. */
    double epsilon;                   /* Adam, Lamb and Adagrad. */
    double min_trust, max_trust;      /* Lamb. */
    double lr_decay, initial_squares; /* Adagrad. */
};

/* How many vectors of state it keeps: 0, 1 or 2. */
unsigned dsp_optimizer_moments(const struct dsp_optimizer *o);

/* The rule for a tensor's `nth` update, counted from 1. */
struct dsp_rule dsp_optimizer_rule(const struct dsp_optimizer *o, uint64_t nth);

/* What Lamb multiplies its rule's rate by, given the norms of the whole tensor. */
double dsp_optimizer_trust(const struct dsp_optimizer *o, struct dsp_norms norms);

/* What a gradient of that norm is multiplied by. A `clip_norm` of 0 is none. */
static inline double dsp_clip_factor(double clip_norm, double norm)
{
    return clip_norm > 0 ? fmin(1, clip_norm / (norm + 1e-6)) : 1; /* As in torch and DeepSpeed. */
}

/* A mean gradient counts as not finite if its square is beyond fp32, in which optimizers keep their moments.
 */
static inline bool dsp_norm_overflows(double norm)
{
    return !(norm * norm <= FLT_MAX);
}
