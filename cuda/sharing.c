/* Memory that is not the device's own: the host's, pinned, and other processes'. */
#include "cuda/device.h"

/* It leaves the queue alone, which may be another thread's, and a failure is no fault of that. */
static enum dsp_status pin(struct dsp_device *d, void *host, size_t bytes, struct dsp_error *err)
{
    int gpu = (int)d->gpu - 1;
    cudaError_t status = cudaSetDevice(gpu);
    if (status == cudaSuccess)
        status = cudaHostRegister(host, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable);
    if (status == cudaSuccess)
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_DEVICE, "GPU %d: cannot pin host memory: %s", gpu,
                    cudaGetErrorString(status));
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
