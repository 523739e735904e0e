#include "worker/lib/gpu_probe.h"

#include "proto/layout.h"

#define PATIENCE_S 2
#define BYTES DSP_CHUNK_BYTES

struct probe {
    struct dsp_transport *transport;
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

static bool is_over(void *probe)
{
    const struct probe *p = probe;
    return p->failed || p->ends_done == 2;
}

static enum dsp_status send_to_self(struct dsp_session *s, struct probe *p, struct dsp_error *err)
{
    struct dsp_link *link = NULL;
    DSP_TRY(dsp_transport_open(&s->progress->loop, s->ucx, on_packet, p, &p->transport, err));
    enum dsp_status status =
        dsp_link_open(p->transport, dsp_transport_address(p->transport), on_broken, p, &link, err);
    if (status == DSP_OK && (status = dsp_link_allow_payloads(link, err)) == DSP_OK) {
        dsp_link_send(link, &(struct dsp_packet){.kind = DSP_PACKET_PUSH}, p->from, BYTES,
                      UCS_MEMORY_TYPE_CUDA, on_end_done, p);
        dsp_progress_wait(s->progress, is_over, p, PATIENCE_S);
        if (p->failed || p->ends_done < 2)
            status = dsp_fail(err, DSP_ERR_SYSTEM, "UCX did not complete a trial transfer from the GPU");
    }
    if (link)
        dsp_link_close(link);
    dsp_transport_close(p->transport);
    return status;
}

static enum dsp_status compare(struct dsp_session *s, struct dsp_device *d, struct probe *p, char *sent,
                               struct dsp_error *err)
{
    char *received = sent + BYTES;
    for (size_t i = 0; i < BYTES; i++)
        sent[i] = (char)(1 + i % 127);
    d->ops->upload(d, p->from, sent, BYTES);
    DSP_TRY(d->ops->sync(d, err));
    DSP_TRY(send_to_self(s, p, err));
    d->ops->download(d, received, p->to, BYTES);
    DSP_TRY(d->ops->sync(d, err));
    if (memcmp(sent, received, BYTES) != 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "UCX spoilt a trial transfer from the GPU");
    return DSP_OK;
}

enum dsp_status dsp_gpu_probe_ucx(struct dsp_session *s, struct dsp_device *d, struct dsp_error *err)
{
    if (!dsp_ucx_supports_cuda(s->ucx))
        return dsp_fail(err, DSP_ERR_SYSTEM, "this UCX has no CUDA support");
    void *memory;
    DSP_TRY(d->ops->alloc(d, 2 * BYTES, &memory, err));
    struct probe p = {.from = memory, .to = (char *)memory + BYTES};
    DSP_AUTOFREE char *host = dsp_alloc(2, BYTES);
    enum dsp_status status = dsp_ucx_register(s->ucx, memory, 2 * BYTES, UCS_MEMORY_TYPE_CUDA, err);
    if (status == DSP_OK)
        status = compare(s, d, &p, host, err);
    dsp_ucx_deregister(s->ucx, memory);
    d->ops->release(d, memory);
    return status;
}
