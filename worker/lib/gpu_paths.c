#include "worker/lib/gpu_paths.h"

#include "worker/lib/gpu_probe.h"

/* Each offer has a new probe, and clears the daemons' copies of the last. */
static enum dsp_status lend(struct dsp_vectors *v, Dsp__GpuHandles *handles, struct dsp_error *err)
{
    struct dsp_device *d = v->gpu;
    const struct dsp_shared_memory *params = &v->shared_params;
    const struct dsp_shared_memory *sums = v->shared_sums.memory ? &v->shared_sums : params;
    if (params->fd < 0 || sums->fd < 0)
        return dsp_fail(err, DSP_ERR_DEVICE, "its driver cannot share memory between processes");
    *handles = (Dsp__GpuHandles){DSP_MESSAGE(gpu_handles), .lender = dsp_secret_number(),
                                 .params_size = params->size, .sums_size = sums->size,
                                 .probe = 1 + dsp_secret_number() % DSP_MAX_PROBE};
    v->probe = (float)handles->probe;
    d->ops->reduce(d, &(struct dsp_reduce){v->params + v->region.shape.count, .count = DSP_MAX_DAEMONS});
    d->ops->upload(d, dsp_probe_at(sums->memory, v->region.shape), &v->probe, sizeof v->probe);
    dsp_vectors_sync(v);
    return dsp_lender_open(&v->session->progress->loop, handles->lender, (int[]){params->fd, sums->fd},
                           &v->lender, err);
}

Dsp__GpuHandles dsp_gpu_paths_offer(struct dsp_vectors *v)
{
    Dsp__GpuHandles handles = DSP__GPU_HANDLES__INIT;
    dsp_vectors_stop_lending(v);
    if (v->not_lent.code != DSP_OK || lend(v, &handles, &v->not_lent) != DSP_OK)
        handles.failure = v->not_lent.text;
    return handles;
}

void dsp_gpu_paths_check(struct dsp_vectors *v, const Dsp__Route *route)
{
    float seen = 0;
    v->gpu->ops->download(v->gpu, &seen, v->params + v->region.shape.count + route->daemon, sizeof seen);
    dsp_vectors_sync(v);
    if (seen == v->probe)
        return;
    dsp_error_set(&v->not_lent, DSP_RELEASED,
                  "what a daemon's GPU writes does not reach the worker's, as when an IOMMU is in the way");
    dsp_session_close(v->session, &v->not_lent);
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

void dsp_gpu_paths_choose_messages(struct dsp_vectors *v)
{
    struct dsp_error why;
    if (v->messages != DSP_UCX_UNTRIED)
        return;
    v->messages = register_on_gpu(v, &why) == DSP_OK ? DSP_UCX_DIRECT : DSP_UCX_STAGED;
    if (v->messages == DSP_UCX_STAGED)
        dsp_error_prefix(&why, "messages are staged through the host");
    dsp_session_log(v->session, v->messages == DSP_UCX_STAGED
                                    ? why.text
                                    : "messages of fp32 go straight between the GPU and UCX");
}
