#include "common/loss_scale.h"

#include <math.h>

double dsp_loss_scale_value(const struct dsp_loss_scale *ls)
{
    return ls->scale > 0 ? ls->scale : 1;
}

static enum dsp_overflow back_off(struct dsp_loss_scale *ls)
{
    ls->clean_steps = 0;
    if (ls->hysteresis == 0)
        return DSP_OVERFLOW_UNEXPLAINED;
    if (++ls->overflows < ls->hysteresis)
        return DSP_OVERFLOW_EXPECTED;
    if (ls->scale == ls->min_scale)
        return DSP_OVERFLOW_FATAL;
    ls->scale = fmax(ls->scale / 2, ls->min_scale);
    return DSP_OVERFLOW_EXPECTED;
}

static void recover(struct dsp_loss_scale *ls)
{
    /* The step does not count itself, so the first doubling comes one later than the window. */
    bool doubles = ls->clean_steps > 0 && ls->clean_steps % ls->window == 0;
    ls->clean_steps++;
    if (doubles)
        ls->scale *= 2;
    if (doubles || ls->consecutive)
        ls->overflows = 0;
}

enum dsp_overflow dsp_loss_scale_update(struct dsp_loss_scale *ls, bool overflow)
{
    if (ls->window == 0)
        return overflow ? DSP_OVERFLOW_UNEXPLAINED : DSP_OVERFLOW_NONE;
    if (overflow)
        return back_off(ls);
    recover(ls);
    return DSP_OVERFLOW_NONE;
}
