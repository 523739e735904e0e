/* What `dsctl top` shows. */
#pragma once

#include <jansson.h>

#include "server/ctl/canvas.h"

struct dsp_dashboard {
    const json_t *status; /* With its losses; NULL if there has been none. */
    const char *trouble;  /* Why that is not current, or "". */
    double seconds_left;  /* May be NAN. */
    int first_worker;     /* How far the table is scrolled. Drawing brings it within range. */
    int page;             /* Drawing sets this to the rows that the table has room for. */
};

void dsp_dashboard_draw(struct dsp_dashboard *d, struct dsp_canvas *c);
