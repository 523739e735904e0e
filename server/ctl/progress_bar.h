/* The job's progress on dsrun's standard error: a bar on a terminal, and plain lines anywhere else. */
#pragma once

#include "server/ctl/view.h"

/* Start it zeroed. */
struct dsp_progress_bar {
    bool is_the_scripts; /* A script draws its own, which is only cleared. */
    bool is_showing;
    struct dsp_forecast forecast;
    double printed_s, printed_step;
};

void dsp_progress_bar_update(struct dsp_progress_bar *bar, const json_t *status);

/* Erases the bar until its next update. Call it before writing anything else to standard error. */
void dsp_progress_bar_clear(struct dsp_progress_bar *bar);
