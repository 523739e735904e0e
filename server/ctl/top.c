/* `dsctl top`. The main thread only draws, so that keys and resizing work while the head is frozen or away. A
 * second thread polls the status.
 *
 * A job directory keeps the last status, but without one, only a client that is waiting learns how the job
 * ended. So with --server or --control a third thread waits, and a polled status is shown only if it is from
 * the head that has that wait. Once top has shown a job, it is sure to show the job's end. */
#include "server/ctl/top.h"

#include <langinfo.h>
#include <locale.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include "server/ctl/dashboard.h"
#include "server/ctl/terminal.h"
#include "server/ctl/view.h"

#define REFRESH_US 500000

static struct {
    struct dsp_target target;
    double timeout_s;
    int news; /* An eventfd that wakes the main thread. */

    pthread_mutex_t lock; /* Guards the rest. */
    double awaited_pid;   /* The pid of the head that has our wait, or NAN. */
    json_t *status;
    double status_s;
    struct dsp_error trouble;
    struct dsp_forecast forecast; /* It covers only the present stretch of running. */
    double seconds_left;
} feed = {.lock = PTHREAD_MUTEX_INITIALIZER, .awaited_pid = NAN};

/* As in the client, --control wins over --job-dir. */
static bool has_directory(void)
{
    return feed.target.job.job_dir && !feed.target.control;
}

static enum dsp_status ask_status(json_t **status, struct dsp_error *err)
{
    return dsp_client_send(&feed.target, json_pack("{ss sb}", "cmd", "status", "losses", true),
                           feed.timeout_s, status, err);
}

/* Shows `status`, or if that is NULL the trouble, unless something later than `as_of_s` is shown already. The
 * caller has the lock. */
static void publish(json_t *status, const struct dsp_error *trouble, double as_of_s)
{
    if (as_of_s < feed.status_s)
        return;
    if (status) {
        json_object_update_missing(status, feed.status); /* The reply to a wait has no losses. */
        json_decref(feed.status);
        feed.status = json_incref(status);
        feed.status_s = as_of_s;
        feed.trouble.text[0] = '\0';
    } else if (!dsp_job_state_is_final(dsp_job_state_of(feed.status))) {
        feed.trouble = *trouble;
    }
    if (dsp_job_state_of(status) == DSP_JOB_RUNNING) {
        feed.seconds_left = dsp_forecast_update(&feed.forecast, dsp_field_number(status, "done"), as_of_s);
    } else {
        feed.forecast = (struct dsp_forecast){0};
        feed.seconds_left = NAN;
    }
    eventfd_write(feed.news, 1);
}

static void *poll_status(DSP_UNUSED void *unused)
{
    for (;; usleep(REFRESH_US)) {
        json_auto_t *status = NULL;
        struct dsp_error err;
        double asked_s = dsp_now_s();
        ask_status(&status, &err);
        pthread_mutex_lock(&feed.lock);
        if (!status || has_directory() || dsp_field_number(status, "pid") == feed.awaited_pid)
            publish(status, &err, asked_s);
        pthread_mutex_unlock(&feed.lock);
    }
    return NULL;
}

static void on_wait_registered(DSP_UNUSED void *unused, json_t *status)
{
    pthread_mutex_lock(&feed.lock);
    feed.awaited_pid = dsp_field_number(status, "pid");
    publish(status, &(struct dsp_error){0}, dsp_now_s());
    pthread_mutex_unlock(&feed.lock);
}

static void *await_end(DSP_UNUSED void *unused)
{
    for (;; usleep(REFRESH_US)) {
        json_auto_t *last = NULL;
        struct dsp_error err;
        dsp_client_wait(&feed.target, INFINITY, on_wait_registered, NULL, &last, &err);
        pthread_mutex_lock(&feed.lock);
        feed.awaited_pid = NAN;
        publish(last, &err, dsp_now_s());
        pthread_mutex_unlock(&feed.lock);
    }
    return NULL;
}

static struct dsp_canvas make_canvas(bool live)
{
    const char *no_colour = getenv("NO_COLOR");
    locale_t users = newlocale(LC_CTYPE_MASK, "", (locale_t)0);
    struct dsp_canvas c = {.out = stdout,
                           .columns = 80,
                           .rows = live ? 24 : INT_MAX / 2,
                           .live = live,
                           .colour = live && !(no_colour && no_colour[0]),
                           .unicode = users && strcmp(nl_langinfo_l(CODESET, users), "UTF-8") == 0};
    if (users)
        freelocale(users);
    return c;
}

static void draw(struct dsp_dashboard *d, struct dsp_canvas c)
{
    dsp_terminal_size(&c.columns, &c.rows);
    fputs("\033[H", stdout);
    pthread_mutex_lock(&feed.lock);
    d->status = feed.status;
    d->trouble = feed.trouble.text;
    d->seconds_left = feed.seconds_left;
    dsp_dashboard_draw(d, &c);
    pthread_mutex_unlock(&feed.lock);
    fflush(stdout);
}

static void show_until_quit(void)
{
    struct dsp_dashboard d = {0};
    struct dsp_canvas blank = make_canvas(true);
    for (int key = DSP_KEY_NONE; key != 'q' && key != DSP_KEY_QUIT; key = dsp_terminal_wait(feed.news)) {
        if (key == DSP_KEY_UP || key == DSP_KEY_PAGE_UP)
            d.first_worker -= key == DSP_KEY_UP ? 1 : d.page;
        else if (key == DSP_KEY_DOWN || key == DSP_KEY_PAGE_DOWN)
            d.first_worker += key == DSP_KEY_DOWN ? 1 : d.page;
        eventfd_read(feed.news, &(eventfd_t){0});
        draw(&d, blank);
    }
}

static enum dsp_status print_once(struct dsp_error *err)
{
    json_auto_t *status = NULL;
    DSP_TRY(ask_status(&status, err));
    struct dsp_canvas c = make_canvas(false);
    dsp_dashboard_draw(&(struct dsp_dashboard){.status = status, .trouble = "", .seconds_left = NAN}, &c);
    return DSP_OK;
}

enum dsp_status dsp_top_run(const struct dsp_target *target, double timeout_s, struct dsp_error *err)
{
    static char frame[1 << 16]; /* Written at once, it does not flicker. */
    feed.target = *target;
    feed.timeout_s = timeout_s;
    if (!dsp_terminal_is_usable())
        return print_once(err);

    setvbuf(stdout, frame, _IOFBF, sizeof frame);
    dsp_error_set(&feed.trouble, DSP_ERR_LOST, "asking the head");
    dsp_terminal_open();
    pthread_t thread;
    feed.news = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    bool started = feed.news >= 0 && pthread_create(&thread, NULL, poll_status, NULL) == 0 &&
                   (has_directory() || pthread_create(&thread, NULL, await_end, NULL) == 0);
    if (started)
        show_until_quit();
    dsp_terminal_close();
    return started ? DSP_OK : dsp_fail(err, DSP_ERR_SYSTEM, "cannot start a thread");
}
