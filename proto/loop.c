#include "proto/loop.h"

enum dsp_status dsp_loop_open(uv_loop_t *loop, struct dsp_error *err)
{
    int fault = uv_loop_init(loop);
    return fault ? dsp_fail(err, DSP_ERR_SYSTEM, "cannot make an event loop: %s", uv_strerror(fault))
                 : DSP_OK;
}

void dsp_loop_close(uv_loop_t *loop)
{
    uv_run(loop, UV_RUN_DEFAULT);
    uv_loop_close(loop);
}

static void on_written(uv_write_t *request, DSP_UNUSED int status)
{
    free(request->data);
    free(request);
}

void dsp_socket_write(uv_stream_t *socket, void *bytes, size_t size)
{
    uv_write_t *request = DSP_NEW(uv_write_t);
    request->data = bytes;
    int status = uv_write(request, socket, &(uv_buf_t){.base = bytes, .len = size}, 1, on_written);
    if (status != 0)
        on_written(request, status);
}

void dsp_handle_free_data(uv_handle_t *handle)
{
    free(handle->data);
}

uint64_t dsp_milliseconds(double seconds)
{
    return (uint64_t)ceil(1000 * fmin(fmax(seconds, 0), 1e12));
}

void dsp_timer_start(uv_timer_t *timer, uv_timer_cb fired, double seconds)
{
    uv_update_time(timer->loop);
    uv_timer_start(timer, fired, dsp_milliseconds(seconds), 0);
}
