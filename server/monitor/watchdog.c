#include "server/monitor/watchdog.h"

#include "common/service.h"
#include "proto/loop.h"

struct dsp_watchdog {
    uv_timer_t timer;
    struct dsp_service service;
    dsp_status_line_fn *status_line;
    void *owner;
};

static void report(uv_timer_t *timer)
{
    struct dsp_watchdog *w = timer->data;
    DSP_AUTOFREE char *line = w->status_line(w->owner);
    dsp_service_report(&w->service, true, line);
}

struct dsp_watchdog *dsp_watchdog_open(uv_loop_t *loop, dsp_status_line_fn *status_line, void *owner)
{
    struct dsp_service service;
    if (!dsp_service_open(&service))
        return NULL;
    struct dsp_watchdog *w = DSP_NEW(struct dsp_watchdog);
    *w = (struct dsp_watchdog){.service = service, .status_line = status_line, .owner = owner};
    uv_timer_init(loop, &w->timer);
    w->timer.data = w;
    uv_timer_start(&w->timer, report, 0, dsp_milliseconds(service.period_s));
    return w;
}

void dsp_watchdog_close(struct dsp_watchdog *w)
{
    if (!w)
        return;
    DSP_AUTOFREE char *line = w->status_line(w->owner);
    dsp_service_close(&w->service, line);
    uv_close((uv_handle_t *)&w->timer, dsp_handle_free_data);
}
