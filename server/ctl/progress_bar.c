#include "server/ctl/progress_bar.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/log.h"
#include "server/client.h"

#define ERASE_LINE "\r\033[K"

/* Returns 0 unless standard error is a terminal that can redraw a line. */
static unsigned terminal_columns(void)
{
    const char *kind = getenv("TERM");
    struct winsize size;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || (kind && strcmp(kind, "dumb") == 0))
        return 0;
    return size.ws_col ? size.ws_col : 80;
}

void dsp_progress_bar_clear(struct dsp_progress_bar *bar)
{
    if (bar->is_showing)
        fputs(ERASE_LINE, stderr);
    bar->is_showing = false;
}

/* The estimate starts at the first step that is seen, since the time to load says nothing about the speed. */
static double seconds_left(struct dsp_progress_bar *bar, double done, double now_s)
{
    if (bar->started_s == 0) {
        bar->started_s = bar->printed_s = now_s;
        bar->started_done = done;
    }
    return done > bar->started_done && done < 1
               ? (1 - done) * (now_s - bar->started_s) / (done - bar->started_done)
               : NAN;
}

void dsp_progress_bar_update(struct dsp_progress_bar *bar, const json_t *status)
{
    double step = dsp_field_number(status, "step"), now_s = dsp_now_s();
    if (!(step > 0))
        return;
    bool ended = dsp_job_state_is_final(dsp_job_state_of(status));
    double left_s = seconds_left(bar, dsp_field_number(status, "done"), now_s);
    unsigned columns = ended ? 0 : terminal_columns();
    struct dsp_progress_line line = dsp_view_progress(status, ended ? NAN : left_s, columns);

    /* Plain lines come every two seconds at first, and every minute in the long run. */
    double interval_s = fmin(fmax(2, (now_s - bar->started_s) / 10), 60);
    if (columns > 0) {
        fprintf(stderr, ERASE_LINE "%s", line.text);
        bar->is_showing = true;
    } else if (step != bar->printed_step && (ended || now_s >= bar->printed_s + interval_s)) {
        dsp_progress_bar_clear(bar);
        dsp_log("%s", line.text);
        bar->printed_s = now_s;
        bar->printed_step = step;
    }
}
