/* DeepSpeed's curriculum of sequence lengths. Its "difficulty" is a function of the step alone. */
#pragma once

#include "common/settings.h"
#include "server/config/piecewise.h"

enum dsp_curriculum_kind { DSP_CURRICULUM_NONE, DSP_CURRICULUM_CURVE, DSP_CURRICULUM_DISCRETE };

struct dsp_curriculum {
    enum dsp_curriculum_kind kind;
    int64_t min, max;

    int64_t total_steps, multiple; /* A curve. */
    double degree;                 /* Of its root; 1 is a line. */

    struct dsp_piecewise levels; /* Discrete. */
};

/* Reads "curriculum_learning", at the top level or under "data_efficiency". Free `levels.items` even after a
 * fault. */
void dsp_curriculum_read(struct dsp_curriculum *c, struct dsp_settings *s);

/* At a step, counted from 1, skipped steps included; there must be a curriculum. As in DeepSpeed, rounding
 * can take it below `min`, even to 0. */
int64_t dsp_curriculum_difficulty(const struct dsp_curriculum *c, uint64_t step);
