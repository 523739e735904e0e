/* Shows a job's status to people. */
#pragma once

#include <jansson.h>

#include "common/text.h"

/* Formats a figure, or gives "-" if `value` is not finite. */
DSP_PRINTF(2) struct dsp_short_text dsp_view_figure(double value, const char *format, ...);

/* A field of a status as 950 or 12.3k, as 4.5%, and as 12ms or 1.2s; or likewise a dash. */
struct dsp_short_text dsp_view_count(const json_t *object, const char *key);
struct dsp_short_text dsp_view_percent(const json_t *object, const char *key);
struct dsp_short_text dsp_view_seconds(const json_t *object, const char *key);

/* Returns the width of plain text on a terminal. Only one thread may call it. */
int dsp_view_columns(const char *text);

/* Prints the job in a few lines, and then a row for each worker. */
void dsp_view_table(FILE *out, const json_t *status);

/* Returns the step, the loss, the speed and the time left, on one line without its newline. `seconds_left`
 * may be NAN. Release the line with free(). */
char *dsp_view_progress(const json_t *status, double seconds_left);

/* The point from which a job's speed is measured. Zero it to start over at the next update. */
struct dsp_forecast {
    double started_s, started_done;
};

/* Takes the part of the job that is done by `now_s`. Returns the seconds left, or NAN until it has moved. */
double dsp_forecast_update(struct dsp_forecast *f, double done, double now_s);
