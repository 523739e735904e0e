/* Lays out one frame of `dsctl top` on a canvas: the job's state and progress, the loss curve, and a table of
 * workers. It draws from the status that it is given, and never talks to the head. */
#include "server/ctl/dashboard.h"

#include "server/client.h"
#include "server/ctl/view.h"

#define LABEL_COLUMNS 7   /* Left of the bars and the chart. */
#define FIGURE_COLUMNS 41 /* Right of the bars. */
#define TABLE_COLUMNS 64  /* The columns after a worker's name, except its host and its bar. */
#define BAR_COLUMNS 11
#define LEAST_CHART_ROWS 5
#define MOST_CHART_ROWS 14
#define LONGEST_FORECAST_S 1e8

static struct dsp_short_text real(const json_t *object, const char *key, int digits)
{
    double value = dsp_field_number(object, key);
    return dsp_view_figure(value, "%.*g", digits, value);
}

/* The job. */

static void draw_state(const struct dsp_dashboard *d, struct dsp_canvas *c)
{
    enum dsp_job_state state = d->trouble[0] ? DSP_JOB_UNKNOWN : dsp_job_state_of(d->status);
    const char *label = d->trouble[0] ? "no answer" : dsp_field_text(d->status, "state");
    const char *detail = d->trouble[0] ? d->trouble : dsp_field_text(d->status, "detail");
    bool good = state == DSP_JOB_RUNNING || state == DSP_JOB_FINISHED;
    bool bad = d->trouble[0] || state == DSP_JOB_FAILED;
    dsp_canvas_put(c, good ? DSP_GREEN ";7" : bad ? DSP_RED ";7" : DSP_YELLOW ";7", " %s ", label);
    dsp_canvas_put(c, DSP_PLAIN, " %s", detail);

    const json_t *awaited = json_object_get(d->status, "waiting_for");
    size_t awaited_count = d->trouble[0] ? 0 : json_array_size(awaited);
    for (size_t i = 0; i < DSP_MIN(awaited_count, 2); i++) {
        const char *name = json_string_value(json_array_get(awaited, i));
        dsp_canvas_put(c, DSP_FAINT, "%s%s", i ? ", " : "; waits for ", name ? name : "");
    }
    if (awaited_count > 2)
        dsp_canvas_put(c, DSP_FAINT, " and %zu more", awaited_count - 2);
    dsp_canvas_end_line(c);
}

static void begin_bar(struct dsp_canvas *c, const char *label, double fraction)
{
    dsp_canvas_cell(c, DSP_FAINT, label, LABEL_COLUMNS);
    dsp_canvas_bar(c, DSP_GREEN, fraction, DSP_MAX(c->columns - LABEL_COLUMNS - FIGURE_COLUMNS, 5));
    dsp_canvas_put(c, DSP_BOLD, " %3d%%  ", (int)(100 * fmin(fmax(fraction, 0), 1)));
}

static void draw_progress(const struct dsp_dashboard *d, struct dsp_canvas *c)
{
    const json_t *s = d->status;
    begin_bar(c, "job", dsp_field_number(s, "done"));
    dsp_canvas_put(c, DSP_PLAIN, "step %s", real(s, "step", 15).text);
    if (isfinite(dsp_field_number(s, "max_steps")))
        dsp_canvas_put(c, DSP_PLAIN, " of %s", dsp_view_count(s, "max_steps").text);
    if (d->seconds_left < LONGEST_FORECAST_S)
        dsp_canvas_put(c, DSP_PLAIN, ", %s left", dsp_text_duration(d->seconds_left).text);
    dsp_canvas_end_line(c);

    begin_bar(c, "step", dsp_field_number(s, "progress") / dsp_field_number(s, "quota"));
    dsp_canvas_put(c, DSP_PLAIN, "%s of %s %s", dsp_view_count(s, "progress").text,
                   dsp_view_count(s, "quota").text, dsp_field_text(s, "boundary"));
    dsp_canvas_end_line(c);
}

static void draw_fact(struct dsp_canvas *c, const char *label, struct dsp_short_text value)
{
    dsp_canvas_put(c, DSP_FAINT, "%s%s ", c->x ? "  " : "", label);
    dsp_canvas_put(c, DSP_BOLD, "%s", value.text);
}

static void draw_facts(const json_t *s, struct dsp_canvas *c)
{
    draw_fact(c, "loss  ", real(s, "loss", 5));
    draw_fact(c, "lr", real(s, "lr", 3));
    draw_fact(c, "grad norm", real(s, "grad_norm", 3));
    draw_fact(c, "tokens/s", dsp_view_count(s, "tokens_per_second"));
    draw_fact(c, "saved", real(s, "checkpoint", 15));
    dsp_canvas_end_line(c);
    size_t single = json_array_size(json_object_get(s, "single_copy"));
    if (dsp_field_text(s, "checkpoint_error")[0])
        dsp_canvas_put(c, DSP_RED, "%s", dsp_field_text(s, "checkpoint_error"));
    else if (single > 0 && !dsp_job_state_is_final(dsp_job_state_of(s)))
        dsp_canvas_put(c, DSP_RED, "%zu shard%s only one copy", single, single == 1 ? " has" : "s have");
    else if (dsp_field_text(s, "advice")[0])
        dsp_canvas_put(c, DSP_YELLOW, "The network takes most of a step; dsctl status has advice.");
    dsp_canvas_end_line(c);
}

/* A loss that falls by orders of magnitude would be a corner on a linear scale. */
static void draw_losses(const json_t *status, struct dsp_canvas *c, int rows)
{
    const json_t *means = json_object_get(json_object_get(status, "losses"), "means");
    size_t points = json_array_size(means);
    DSP_AUTOFREE double *heights = dsp_alloc(points + 1, sizeof *heights);
    double low = NAN, high = NAN;
    for (size_t i = 0; i < points; i++) {
        const json_t *mean = json_array_get(means, i);
        heights[i] = json_is_number(mean) ? json_number_value(mean) : NAN;
        low = fmin(low, heights[i]);
        high = fmax(high, heights[i]);
    }
    bool logarithmic = low > 0 && high > 10 * low;
    for (size_t i = 0; i < points && high > low; i++)
        heights[i] =
            logarithmic ? log(heights[i] / low) / log(high / low) : (heights[i] - low) / (high - low);
    for (size_t i = 0; i < points && high == low; i++)
        heights[i] = 0;

    for (int row = 0; row < rows; row++) {
        double mark = row == 0 ? high : row == rows - 1 ? low : NAN;
        const char *label = logarithmic && row == rows / 2 ? "log" : "";
        struct dsp_short_text number =
            dsp_view_figure(mark, "%.*g", fabs(mark) >= 0.1 && fabs(mark) < 1e3 ? 3 : 1, mark);
        dsp_canvas_put(c, DSP_FAINT, "%*s%s", LABEL_COLUMNS - 1, isnan(mark) ? label : number.text,
                       !c->unicode   ? "|"
                       : isnan(mark) ? "│"
                                     : "┤");
        dsp_canvas_plot(c, DSP_CYAN, heights, points, row, rows, c->columns - c->x - 1);
        dsp_canvas_end_line(c);
    }
    dsp_canvas_end_line(c);
}

/* The workers. */

struct table {
    const json_t *straggler; /* Or NULL. */
    json_t *overdue;
    int name_columns, host_columns, bar_columns; /* The last two are 0 if there is no room. */
    double largest_share;
};

static struct table lay_out(const json_t *status, int columns)
{
    const json_t *workers = json_object_get(status, "workers");
    struct table t = {.overdue = dsp_status_overdue(status), .name_columns = (int)strlen("WORKER")};
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *w = json_array_get(workers, i);
        t.name_columns = DSP_MAX(t.name_columns, dsp_view_columns(dsp_field_text(w, "name")));
        t.host_columns = DSP_MAX(t.host_columns, dsp_view_columns(dsp_field_text(w, "host")) + 2);
        t.largest_share = fmax(t.largest_share, dsp_field_number(w, "share"));
        if (json_equal(json_object_get(w, "name"), json_object_get(status, "straggler")))
            t.straggler = w;
    }
    int room = DSP_MAX(columns - TABLE_COLUMNS, 8);
    t.host_columns = DSP_MAX(t.host_columns, (int)strlen("  HOST"));
    t.host_columns = t.name_columns + t.host_columns <= room ? t.host_columns : 0;
    t.name_columns = DSP_MIN(DSP_MAX(t.name_columns, 16 - t.host_columns), room);
    t.bar_columns = t.name_columns + t.host_columns + BAR_COLUMNS <= room ? BAR_COLUMNS : 0;
    return t;
}

static void draw_names(const struct table *t, struct dsp_canvas *c, const char *style, const char *name,
                       const char *host)
{
    dsp_canvas_cell(c, style, name, t->name_columns);
    if (t->host_columns > 0) {
        dsp_canvas_put(c, style, "  ");
        dsp_canvas_cell(c, style, host, t->host_columns - 2);
    }
}

static void draw_worker(const struct table *t, struct dsp_canvas *c, const json_t *w)
{
    const char *name = dsp_field_text(w, "name"), *style = w == t->straggler ? DSP_YELLOW : DSP_PLAIN;
    struct dsp_short_text cap = dsp_view_count(w, "max_tokens");
    double samples = dsp_field_number(w, "micro_batch");
    if (isnan(dsp_field_number(w, "max_tokens")))
        cap = dsp_view_figure(samples, "%.0fx", samples);
    draw_names(t, c, style, name, dsp_field_text(w, "host"));
    dsp_canvas_put(c, style, " %5s %6s %5s ", dsp_view_count(w, "micro_steps").text,
                   dsp_view_count(w, "micro_steps_total").text, dsp_view_percent(w, "share").text);
    if (t->bar_columns > 0) {
        dsp_canvas_bar(c, w == t->straggler ? DSP_YELLOW : DSP_CYAN,
                       dsp_field_number(w, "share") / t->largest_share, t->bar_columns - 1);
        dsp_canvas_put(c, style, " ");
    }
    double bytes = dsp_field_number(w, "bytes_sent") + dsp_field_number(w, "bytes_received");
    dsp_canvas_put(c, style, "%8s %5s %4s %5s %8s ", dsp_view_count(w, "tokens_per_second").text, cap.text,
                   dsp_view_percent(w, "idle").text, isfinite(bytes) ? dsp_text_count(bytes).text : "-",
                   dsp_view_seconds(w, "transfer_seconds").text);
    if (w == t->straggler)
        dsp_canvas_put(c, DSP_YELLOW ";1", "straggler");
    else if (json_is_true(json_object_get(w, "draining")))
        dsp_canvas_put(c, DSP_FAINT, "draining");
    else if (json_array_size(json_object_get(w, "faults")) > 0)
        dsp_canvas_put(c, DSP_YELLOW, "faults");
    else if (dsp_field_text(w, "left_out")[0])
        dsp_canvas_put(c, DSP_FAINT, "left out");
    else if (json_object_get(t->overdue, name))
        dsp_canvas_put(c, DSP_FAINT, "awaited");
    dsp_canvas_end_line(c);
}

/* If not all fit, the straggler keeps the first row, wherever the rest is scrolled to. */
static void draw_workers(struct dsp_dashboard *d, struct dsp_canvas *c, int rows)
{
    const json_t *workers = json_object_get(d->status, "workers");
    struct table t = lay_out(d->status, c->columns);
    draw_names(&t, c, DSP_INVERSE, "WORKER", "HOST");
    dsp_canvas_cell(c, DSP_INVERSE, " MICRO  TOTAL SHARE ",
                    (int)strlen(" MICRO  TOTAL SHARE ") + t.bar_columns);
    dsp_canvas_cell(c, DSP_INVERSE, "TOKENS/S   CAP IDLE BYTES TRANSFER", c->columns);
    dsp_canvas_end_line(c);

    int all = (int)json_array_size(workers);
    bool pinned = t.straggler && all > rows;
    if (pinned)
        draw_worker(&t, c, t.straggler);
    d->page = DSP_MAX(rows - pinned, 0);
    d->first_worker = DSP_MAX(DSP_MIN(d->first_worker, all - d->page), 0);
    for (int i = d->first_worker; i < DSP_MIN(all, d->first_worker + d->page); i++)
        draw_worker(&t, c, json_array_get(workers, (size_t)i));
    json_decref(t.overdue);
}

static void draw_footer(const struct dsp_dashboard *d, struct dsp_canvas *c, int workers)
{
    while (c->y < c->rows - 1)
        dsp_canvas_end_line(c);
    dsp_canvas_put(c, DSP_FAINT, "q quits");
    if (workers > d->page)
        dsp_canvas_put(c, DSP_FAINT, "; arrows and PgUp/PgDn scroll; workers %d-%d of %d",
                       d->first_worker + 1, d->first_worker + d->page, workers);
    dsp_canvas_end_line(c);
}

void dsp_dashboard_draw(struct dsp_dashboard *d, struct dsp_canvas *c)
{
    int workers = (int)json_array_size(json_object_get(d->status, "workers"));
    draw_state(d, c);
    if (d->status) {
        draw_progress(d, c);
        draw_facts(d->status, c);
        /* The line under the chart, the table's heading and the footer take three rows. */
        int room = c->rows - c->y - 3;
        if (room >= LEAST_CHART_ROWS + 2)
            draw_losses(d->status, c, DSP_MIN(DSP_MAX(room - workers, LEAST_CHART_ROWS), MOST_CHART_ROWS));
        draw_workers(d, c, c->live ? c->rows - c->y - 2 : workers);
    }
    if (c->live)
        draw_footer(d, c, workers);
}
