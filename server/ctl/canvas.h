/* Lines of styled text that never outgrow a screen, whatever is written to them. */
#pragma once

#include "common/base.h"

/* Parameters of the terminal's "select graphic rendition". */
#define DSP_PLAIN "0"
#define DSP_BOLD "1"
#define DSP_FAINT "90"
#define DSP_RED "1;31"
#define DSP_GREEN "32"
#define DSP_YELLOW "33"
#define DSP_CYAN "36"
#define DSP_INVERSE "7"

struct dsp_canvas {
    FILE *out;
    int columns, rows;
    bool live; /* Each frame is drawn over the last, rather than printed. */
    bool colour;
    bool unicode; /* Otherwise only ASCII is written. */
    int x, y;     /* Start them at 0. */
};

/* Escapes the text, and cuts it at the edge. */
DSP_PRINTF(3) void dsp_canvas_put(struct dsp_canvas *c, const char *style, const char *format, ...);

/* The same, cut or padded to so many columns. */
void dsp_canvas_cell(struct dsp_canvas *c, const char *style, const char *text, int columns);
void dsp_canvas_bar(struct dsp_canvas *c, const char *style, double fraction, int columns);
void dsp_canvas_end_line(struct dsp_canvas *c);

/* One of the `rows` rows, from the top, of a line chart. Heights run from 0 to 1, and NAN is left out. */
void dsp_canvas_plot(struct dsp_canvas *c, const char *style, const double *heights, size_t count, int row,
                     int rows, int columns);
