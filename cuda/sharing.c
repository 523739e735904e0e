/* Memory that is not the device's own: the host's, pinned, and other processes'. */
#include "cuda/device.h"

/* Not a fault of the queue: the caller has a slower way. */
static enum dsp_status explain(const struct dsp_gpu *g, cudaError_t status, const char *what,
                               struct dsp_error *err)
{
    if (status == cudaSuccess)
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_DEVICE, "GPU %d: cannot %s: %s", g->queue.gpu, what,
                    cudaGetErrorString(status));
}

static enum dsp_status pin(struct dsp_device *d, void *host, size_t bytes, struct dsp_error *err)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    return explain(g, cudaHostRegister(host, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable),
                   "pin host memory", err);
}

static void unpin(struct dsp_device *d, void *host)
{
    struct dsp_cuda_queue *q = &dsp_gpu_enter(d)->queue;
    dsp_cuda_queue_wait(q);
    dsp_cuda_check(q, cudaHostUnregister(host), "cudaHostUnregister");
}

/* The queue may be another thread's just now. Its next operation makes the same call, and checks it. */
static void bind_thread(const struct dsp_device *d)
{
    (void)cudaSetDevice((int)d->gpu - 1);
}

const struct dsp_sharing_ops dsp_gpu_sharing = {
    .pin = pin,
    .unpin = unpin,
    .create = dsp_gpu_create,
    .renew = dsp_gpu_renew,
    .import = dsp_gpu_import,
    .destroy = dsp_gpu_destroy,
    .bind = bind_thread,
};
