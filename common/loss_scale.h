/* The factor by which workers multiply an fp16 loss, and how it follows overflows: DeepSpeed's rule under
 * ZeRO, whatever stage the config names. A plain value: copy it freely. Zeroed, it scales nothing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct dsp_loss_scale {
    double scale; /* 0 without fp16. */

    /* The settings of a dynamic scale. */
    int64_t window;     /* Clean steps between doublings; 0 for a static scale. */
    int64_t hysteresis; /* The overflow that first halves the scale; 0 for never. */
    bool consecutive;   /* Any clean step forgives earlier overflows, not only a doubling. */
    double min_scale;

    /* Its state. */
    int64_t overflows;   /* Not yet forgiven. */
    int64_t clean_steps; /* Since the last overflow. */
};

enum dsp_overflow {
    DSP_OVERFLOW_NONE,
    DSP_OVERFLOW_EXPECTED,    /* A dynamic scale is still finding its level. */
    DSP_OVERFLOW_UNEXPLAINED, /* The scale cannot back off, so nothing says that the next step does better. */
    DSP_OVERFLOW_FATAL,       /* The scale would halve, but is at its minimum. */
};

double dsp_loss_scale_value(const struct dsp_loss_scale *ls);

/* Call it once per step, skipped or not. `overflow` is whether the step's gradient was not finite. */
enum dsp_overflow dsp_loss_scale_update(struct dsp_loss_scale *ls, bool overflow);
