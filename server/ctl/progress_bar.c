#include "server/ctl/progress_bar.h"

#include <sys/ioctl.h>

#include "common/log.h"
#include "server/client.h"

#define ERASE_LINE "\r\033[K"
#define FULL_BAR "##############################"

/* Returns 0 unless standard error is a terminal that can redraw a line. */
static int terminal_columns(void)
{
    const char *kind = getenv("TERM");
    struct winsize size;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || (kind && strcmp(kind, "dumb") == 0))
        return 0;
    return size.ws_col ? size.ws_col : 80;
}

void dsp_progress_bar_clear(struct dsp_progress_bar *bar)
{
    if (bar->is_showing || (bar->is_the_scripts && terminal_columns() > 0))
        fputs(ERASE_LINE, stderr);
    bar->is_showing = false;
}

/* The figures get more room than they usually need, so that the bar keeps still while they change. */
static void draw(const char *figures, double done, int columns)
{
    int width = DSP_MIN((int)strlen(FULL_BAR), columns - DSP_MAX((int)strlen(figures) + 10, 66));
    char bar[sizeof FULL_BAR + 3] = "";
    if (width >= 5)
        snprintf(bar, sizeof bar, "[%-*.*s] ", width, (int)(done * width), FULL_BAR);
    DSP_AUTOFREE char *line = dsp_format("%s%3d%%  %s", bar, (int)(100 * done), figures);
    fprintf(stderr, ERASE_LINE "%.*s", columns - 1, line); /* A line that wraps cannot be redrawn. */
}

/* The forecast starts at the first step that is seen, since the time to load says nothing about the speed. */
void dsp_progress_bar_update(struct dsp_progress_bar *bar, const json_t *status)
{
    double step = dsp_field_number(status, "step"), done = dsp_field_number(status, "done");
    if (!(step > 0) || bar->is_the_scripts)
        return;
    bool ended = dsp_job_state_is_final(dsp_job_state_of(status));
    double now_s = dsp_now_s(), left_s = dsp_forecast_update(&bar->forecast, done, now_s);
    int columns = ended ? 0 : terminal_columns();
    DSP_AUTOFREE char *figures = dsp_view_progress(status, ended || done >= 1 ? NAN : left_s);

    /* Plain lines come every two seconds at first, and every minute in the long run. */
    double started_s = bar->forecast.started_s, interval_s = fmin(fmax(2, (now_s - started_s) / 10), 60);
    bool is_due = ended || now_s >= fmax(started_s, bar->printed_s) + interval_s;
    if (columns > 0) {
        draw(figures, fmin(fmax(done, 0), 1), columns);
        bar->is_showing = true;
    } else if (step != bar->printed_step && is_due) {
        dsp_progress_bar_clear(bar);
        dsp_log("%s", figures);
        bar->printed_s = now_s;
        bar->printed_step = step;
    }
}
