/* A UCX that was built for CUDA may still lack the driver's help, or be set up without it. So it is tried, on
 * a transport of its own, where a failure breaks nothing. */
#include <stdlib.h>

#include "worker/lib/worker.h"

#define PATIENCE_MS 2000
#define BYTES (DSP_CHUNK_ELEMENTS * sizeof(float))

struct probe {
    struct dsp_transport *transport;
    const uv_timer_t *timer;
    char *from, *to; /* On the GPU. */
    unsigned ends_done;
    bool failed;
};

static void on_end_done(void *probe, bool ok)
{
    struct probe *p = probe;
    p->ends_done++;
    p->failed |= !ok;
}

static void on_broken(void *probe, DSP_UNUSED const struct dsp_error *why)
{
    on_end_done(probe, false);
}

static void on_packet(void *probe, DSP_UNUSED const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct probe *p = probe;
    if (payload.size == BYTES)
        dsp_transport_receive(p->transport, payload, p->to, UCS_MEMORY_TYPE_CUDA, on_end_done, p);
    else
        dsp_transport_decline(p->transport, payload);
}

static void on_alarm(DSP_UNUSED uv_timer_t *timer)
{
}

static bool is_over(void *probe)
{
    const struct probe *p = probe;
    return p->failed || p->ends_done == 2 || !uv_is_active((const uv_handle_t *)p->timer);
}

/* A worker that is joining holds no guess, so that timer is free. */
static enum dsp_status send_to_self(struct dsp_worker *w, struct probe *p, struct dsp_error *err)
{
    struct dsp_link *link;
    DSP_TRY(dsp_transport_open(&w->pump.loop, w->context, on_packet, p, &p->transport, err));
    enum dsp_status status =
        dsp_link_open(p->transport, dsp_transport_address(p->transport), on_broken, p, &link, err);
    if (status == DSP_OK) {
        dsp_link_send(link, &(struct dsp_packet){.kind = DSP_PACKET_PUSH}, p->from, BYTES,
                      UCS_MEMORY_TYPE_CUDA, on_end_done, p);
        p->timer = &w->expiry;
        uv_update_time(&w->pump.loop);
        uv_timer_start(&w->expiry, on_alarm, PATIENCE_MS, 0);
        dsp_pump_wait(&w->pump, is_over, p);
        uv_timer_stop(&w->expiry);
        if (p->failed || p->ends_done < 2)
            status = dsp_fail(err, DSP_ERR_SYSTEM, "UCX did not complete a trial transfer from the GPU");
        dsp_link_close(link);
    }
    dsp_transport_close(p->transport);
    return status;
}

static enum dsp_status compare(struct dsp_worker *w, struct probe *p, char *sent, struct dsp_error *err)
{
    struct dsp_device *d = w->gpu.device;
    char *received = sent + BYTES;
    for (size_t i = 0; i < BYTES; i++)
        sent[i] = (char)(1 + i % 127);
    d->ops->upload(d, p->from, sent, BYTES);
    DSP_TRY(d->ops->sync(d, err));
    DSP_TRY(send_to_self(w, p, err));
    d->ops->download(d, received, p->to, BYTES);
    DSP_TRY(d->ops->sync(d, err));
    if (memcmp(sent, received, BYTES) != 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "UCX spoilt a trial transfer from the GPU");
    return DSP_OK;
}

enum dsp_status dsp_gpu_probe_ucx(struct dsp_worker *w, struct dsp_error *err)
{
    if (!dsp_ucx_supports_cuda(w->context))
        return dsp_fail(err, DSP_ERR_SYSTEM, "this UCX has no CUDA support");
    struct dsp_device *d = w->gpu.device;
    void *memory;
    DSP_TRY(d->ops->alloc(d, 2 * BYTES, &memory, err));
    struct probe p = {.from = memory, .to = (char *)memory + BYTES};
    char *host = dsp_alloc(2, BYTES);
    enum dsp_status status = compare(w, &p, host, err);
    free(host);
    d->ops->release(d, memory);
    return status;
}
