#include "worker/lib/gpu_paths.h"

#include "worker/lib/gpu_probe.h"

static enum dsp_status share(struct dsp_gpu_handles *h, struct dsp_vectors *v, struct dsp_error *err)
{
    struct dsp_device *d = v->gpu;
    DSP_TRY(dsp_vectors_make_staging(v, err));
    h->message.probe = dsp_secret_number();
    d->ops->upload(d, v->staging + v->region.shape.count, &h->message.probe, sizeof h->message.probe);
    d->ops->upload(d, v->gradient + v->region.shape.count, &h->message.probe, sizeof h->message.probe);
    DSP_TRY(d->ops->sync(d, err));
    DSP_TRY(d->sharing->share(d, v->staging, &h->staging, err));
    DSP_TRY(d->sharing->share(d, v->gradient, &h->gradient, err));
    h->message.staging = (ProtobufCBinaryData){sizeof h->staging, h->staging.bytes};
    h->message.gradient = (ProtobufCBinaryData){sizeof h->gradient, h->gradient.bytes};
    return DSP_OK;
}

void dsp_gpu_handles_make(struct dsp_gpu_handles *h, struct dsp_vectors *v)
{
    dsp__gpu_handles__init(&h->message);
    if (share(h, v, &h->failure) != DSP_OK)
        h->message.failure = h->failure.text;
}

static bool uses(const Dsp__Routes *reply, Dsp__DataPath path)
{
    for (size_t i = 0; i < reply->n_routes; i++)
        if (reply->routes[i]->data_path == path)
            return true;
    return false;
}

/* An adapter may be able to reach a chunk of the GPU's memory, and yet not all of the vectors. */
static enum dsp_status register_on_gpu(struct dsp_vectors *v, struct dsp_error *err)
{
    struct dsp_ucx *ucx = v->session->ucx;
    size_t bytes = v->region.shape.count * sizeof(float);
    DSP_TRY(dsp_gpu_probe_ucx(v->session, v->gpu, err));
    DSP_TRY(dsp_ucx_register(ucx, v->params, bytes, UCS_MEMORY_TYPE_CUDA, err));
    enum dsp_status status = dsp_ucx_register(ucx, v->gradient, bytes, UCS_MEMORY_TYPE_CUDA, err);
    if (status != DSP_OK)
        dsp_ucx_deregister(ucx, v->params);
    return status;
}

static void choose_messages(struct dsp_vectors *v)
{
    struct dsp_error why;
    v->messages = register_on_gpu(v, &why) == DSP_OK ? DSP_UCX_DIRECT : DSP_UCX_STAGED;
    if (v->messages == DSP_UCX_STAGED)
        dsp_error_prefix(&why, "messages are staged through the host");
    dsp_session_log(v->session, v->messages == DSP_UCX_STAGED
                                    ? why.text
                                    : "messages of fp32 go straight between the GPU and UCX");
}

/* Pinning takes seconds, so the progress thread has the loop meanwhile. No vector is on its way yet, so that
 * thread needs no GPU. */
static void pin_region(struct dsp_vectors *v)
{
    struct dsp_error why;
    dsp_progress_leave(v->session->progress);
    v->pinned =
        v->gpu->sharing->pin(v->gpu, v->region.base, dsp_region_size(v->region.shape), &why) == DSP_OK;
    dsp_progress_enter(v->session->progress);
    if (!v->pinned) {
        dsp_error_prefix(&why, "copies to and from the GPU will be slower");
        dsp_session_log(v->session, why.text);
    }
}

void dsp_gpu_paths_prepare(struct dsp_vectors *v, const Dsp__Routes *reply)
{
    if (!uses(reply, DSP__DATA_PATH__CUDA_IPC))
        dsp_vectors_drop_staging(v);
    bool sends = uses(reply, DSP__DATA_PATH__MESSAGES);
    if (sends && v->messages == DSP_UCX_UNTRIED)
        choose_messages(v);
    bool narrows = reply->push_type != DSP_F32 || reply->broadcast_type != DSP_F32;
    if (!v->pinned &&
        ((sends && (v->messages == DSP_UCX_STAGED || narrows)) || uses(reply, DSP__DATA_PATH__SHARED_MEMORY)))
        pin_region(v);
}
