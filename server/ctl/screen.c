#include "server/ctl/screen.h"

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

void dsp_screen_clear(struct dsp_screen *s)
{
    if (s->bar_showing)
        fputs(ERASE_LINE, stderr);
    s->bar_showing = false;
}

/* Workers pass on the daemon's error behind words of their own, so it is the endings that are compared. */
static bool repeats_last_error(struct dsp_screen *s, const char *line, size_t size)
{
    static const char mark[] = ": error: ";
    const char *cause = memmem(line, size, mark, strlen(mark));
    if (!cause || size >= sizeof s->last_error)
        return false;
    cause += strlen(mark);
    size_t ours = (size_t)(line + size - cause), theirs = strlen(s->last_error),
           shared = DSP_MIN(ours, theirs);
    if (shared > 1 && memcmp(cause + ours - shared, s->last_error + theirs - shared, shared) == 0)
        return true;
    snprintf(s->last_error, sizeof s->last_error, "%.*s", (int)ours, cause);
    return false;
}

void dsp_screen_write(void *screen, const char *line, size_t size)
{
    struct dsp_screen *s = screen;
    if (repeats_last_error(s, line, size))
        return;
    dsp_screen_clear(s);
    fwrite(line, 1, size, stderr);
}

/* Timed from the first step that we see, since loading says nothing about the pace. */
static double seconds_left(struct dsp_screen *s, double done, double now_s)
{
    if (s->started_s == 0) {
        s->started_s = s->printed_s = now_s;
        s->started_done = done;
    }
    return done > s->started_done && done < 1 ? (1 - done) * (now_s - s->started_s) / (done - s->started_done)
                                              : NAN;
}

void dsp_screen_progress(struct dsp_screen *s, const json_t *status)
{
    double step = dsp_field_number(status, "step"), now_s = dsp_now_s();
    if (!(step > 0))
        return;
    bool ended = dsp_job_state_is_final(dsp_job_state_of(status));
    double left_s = seconds_left(s, dsp_field_number(status, "done"), now_s);
    unsigned columns = ended ? 0 : terminal_columns();
    struct dsp_progress_line line = dsp_view_progress(status, ended ? NAN : left_s, columns);

    /* Plain lines come every two seconds at first, and every minute in the long run. */
    double interval_s = fmin(fmax(2, (now_s - s->started_s) / 10), 60);
    if (columns > 0) {
        fprintf(stderr, ERASE_LINE "%s", line.text);
        s->bar_showing = true;
    } else if (step != s->printed_step && (ended || now_s >= s->printed_s + interval_s)) {
        dsp_screen_clear(s);
        dsp_log("%s", line.text);
        s->printed_s = now_s;
        s->printed_step = step;
    }
}
