/* The head's process: its event loop, its signals, its control socket and its reports to systemd. */
#include "server/head/head.h"

#include <signal.h>

#include "common/log.h"
#include "server/head/dispatch.h"
#include "server/io/control_socket.h"
#include "server/monitor/watchdog.h"

static void on_signal(uv_signal_t *handle, int number)
{
    dsp_events_deliver(handle->data, (struct dsp_head_event){DSP_HEAD_SIGNAL, .number = (uint64_t)number});
}

static void on_request(void *events, struct dsp_request *r, const char *text, size_t size)
{
    dsp_events_deliver(events,
                       (struct dsp_head_event){DSP_HEAD_REQUEST, .request = r, .text = text, .number = size});
}

static enum dsp_status serve(struct dsp_head_job *j, uv_loop_t *loop, struct dsp_error *err)
{
    DSP_TRY(dsp_job_dir_advertise(j->setup->dir, &j->address, err));
    dsp_log("listening on %s; the first step waits for %u worker%s", dsp_address_text(&j->address).text,
            j->steps.quorum, j->steps.quorum == 1 ? "" : "s");
    struct dsp_watchdog *watchdog = dsp_watchdog_open(loop, dsp_status_line, &j->status);
    dsp_events_deliver(&j->events, (struct dsp_head_event){.kind = DSP_HEAD_OPENED});
    uv_run(loop, UV_RUN_DEFAULT);
    dsp_watchdog_close(watchdog);
    *err = j->life.outcome;
    return err->code;
}

enum dsp_status dsp_head_run(const struct dsp_head_setup *setup, struct dsp_error *err)
{
    uv_loop_t loop;
    int fault = uv_loop_init(&loop);
    if (fault)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make an event loop: %s", uv_strerror(fault));
    struct dsp_head_job job;
    struct dsp_admin admin = {.job = &job};
    struct dsp_control *control = NULL;
    enum dsp_status status = dsp_job_open(&job, setup, &loop, dsp_dispatcher(&admin), err);
    if (status == DSP_OK)
        status = dsp_control_open(&loop, setup->control_path, on_request, &job.events, &control, err);
    uv_signal_t signals[2];
    for (size_t i = 0; i < DSP_COUNT_OF(signals); i++) {
        uv_signal_init(&loop, &signals[i]);
        signals[i].data = &job.events;
        uv_signal_start(&signals[i], on_signal, i ? SIGINT : SIGTERM);
    }
    if (status == DSP_OK)
        status = serve(&job, &loop, err);

    for (size_t i = 0; i < DSP_COUNT_OF(signals); i++)
        uv_close((uv_handle_t *)&signals[i], NULL);
    if (control)
        dsp_control_close(control);
    dsp_job_close(&job);
    uv_run(&loop, UV_RUN_DEFAULT); /* The last frames leave, and handles finish closing. */
    uv_loop_close(&loop);
    return status;
}
