/* The arithmetic of every optimizer, written once for all devices.
 *
 * Before including this, define DSP_INLINE; and for the arithmetic, DSP_REAL (float, or a vector of floats),
 * with DSP_SQRT(x) and DSP_SIGN(x) for that type. Pass `kind` as a constant where speed matters, and the
 * branches fold away. */
#pragma once

#include "common/device.h"

DSP_INLINE unsigned dsp_rule_moments(enum dsp_rule_kind kind)
{
    return kind == DSP_RULE_KEEP || kind == DSP_RULE_SGD    ? 0
           : kind == DSP_RULE_ADAM || kind == DSP_RULE_LAMB ? 2
                                                            : 1;
}

/* If not, dsp_rule_apply() ignores the gradient and changes no moment. */
DSP_INLINE bool dsp_rule_takes_gradient(enum dsp_rule_kind kind)
{
    return kind != DSP_RULE_KEEP && kind != DSP_RULE_LAMB;
}

#ifdef DSP_REAL

DSP_INLINE void dsp_rule_adam_moments(const struct dsp_rule *r, DSP_REAL g, DSP_REAL *m, DSP_REAL *v)
{
    *m = r->beta1 * *m + r->gain1 * g;
    *v = r->beta2 * *v + r->gain2 * g * g;
}

/* Both of Lamb's passes work this out, which costs less than a vector to keep it in. */
DSP_INLINE DSP_REAL dsp_rule_lamb_direction(const struct dsp_rule *r, DSP_REAL p, DSP_REAL m, DSP_REAL v)
{
    return m / (DSP_SQRT(v + r->floor2) + r->epsilon) + r->decay * p;
}

/* Lamb's first pass. Returns the direction that its second will take. */
DSP_INLINE DSP_REAL dsp_rule_lamb_moments(const struct dsp_rule *r, DSP_REAL p, DSP_REAL gradient,
                                          DSP_REAL *m, DSP_REAL *v)
{
    dsp_rule_adam_moments(r, gradient + r->l2 * p, m, v);
    return dsp_rule_lamb_direction(r, p, *m, *v);
}

/* Returns the new value of `p`, given its scaled gradient. Uses only the first dsp_rule_moments() of m and v.
 */
DSP_INLINE DSP_REAL dsp_rule_apply(enum dsp_rule_kind kind, const struct dsp_rule *r, DSP_REAL p,
                                   DSP_REAL gradient, DSP_REAL *m, DSP_REAL *v)
{
    DSP_REAL g = gradient + r->l2 * p;
    DSP_REAL direction = g;
    switch (kind) {
    case DSP_RULE_KEEP:
        return p;
    case DSP_RULE_SGD:
        break;
    case DSP_RULE_MOMENTUM:
        direction = *m = r->beta1 * *m + r->gain1 * g;
        break;
    case DSP_RULE_NESTEROV:
        *m = r->beta1 * *m + r->gain1 * g;
        direction = g + r->lookahead * *m;
        break;
    case DSP_RULE_ADAM:
        dsp_rule_adam_moments(r, g, m, v);
        direction = *m / (r->unbias2 * DSP_SQRT(*v) + r->epsilon);
        break;
    case DSP_RULE_LION:
        direction = DSP_SIGN(r->beta1 * *m + r->gain1 * g);
        *m = r->beta2 * *m + r->gain2 * g;
        break;
    case DSP_RULE_ADAGRAD:
        *m += g * g;
        direction = g / (DSP_SQRT(*m + r->floor2) + r->epsilon);
        break;
    case DSP_RULE_LAMB:
        direction = dsp_rule_lamb_direction(r, p, *m, *v);
        break;
    }
    return r->shrink * p - r->rate * direction;
}

/* Not as decay * average + gain * p: in fp32 those two miss a sum of 1, by an error that builds up. */
DSP_INLINE DSP_REAL dsp_rule_average(DSP_REAL average, float gain, DSP_REAL p)
{
    return average + gain * (p - average);
}

#endif
