/* A status, for people. */
#pragma once

#include <jansson.h>
#include <stdio.h>

/* Returns the width of plain text on a terminal. Only one thread may call it. */
int dsp_view_columns(const char *text);

/* The job in a few lines, then a row per worker. */
void dsp_view_table(FILE *out, const json_t *status);

/* Step, loss, speed and time left, on one line without its newline. */
struct dsp_progress_line {
    char text[256];
};

/* `seconds_left` may be NAN. With `columns`, the line has a bar and fits a terminal that wide. */
struct dsp_progress_line dsp_view_progress(const json_t *status, double seconds_left, unsigned columns);
