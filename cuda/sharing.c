/* Memory that is not the device's own: the host's, pinned, and other processes', through CUDA IPC. */
#include <assert.h>

#include "cuda/device.h"

static_assert(sizeof(struct dsp_memory_handle) == sizeof(cudaIpcMemHandle_t), "a handle is CUDA's");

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

static enum dsp_status share(struct dsp_device *d, void *memory, struct dsp_memory_handle *out,
                             struct dsp_error *err)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    dsp_cuda_queue_wait(&g->queue); /* Or alloc()'s zeros could land on what the other process writes. */
    cudaIpcMemHandle_t handle;
    DSP_TRY(explain(g, cudaIpcGetMemHandle(&handle, memory), "share its memory", err));
    memcpy(out, &handle, sizeof handle);
    return DSP_OK;
}

static enum dsp_status attach(struct dsp_device *d, const struct dsp_memory_handle *handle, void **out,
                              struct dsp_error *err)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    cudaIpcMemHandle_t theirs;
    memcpy(&theirs, handle, sizeof theirs);
    void *memory;
    DSP_TRY(explain(g, cudaIpcOpenMemHandle(&memory, theirs, cudaIpcMemLazyEnablePeerAccess),
                    "reach another process's memory", err));
    /* A step would mistake memory without a device pointer for host memory, and read it with memcpy(). */
    struct cudaPointerAttributes found = {0};
    if (cudaPointerGetAttributes(&found, memory) != cudaSuccess || !found.devicePointer) {
        (void)cudaIpcCloseMemHandle(memory);
        return dsp_fail(err, DSP_ERR_DEVICE, "GPU %d: its kernels cannot reach another process's memory",
                        g->queue.gpu);
    }
    *out = memory;
    return DSP_OK;
}

static void detach(struct dsp_device *d, void *memory)
{
    struct dsp_cuda_queue *q = &dsp_gpu_enter(d)->queue;
    dsp_cuda_queue_wait(q);
    dsp_cuda_check(q, cudaIpcCloseMemHandle(memory), "cudaIpcCloseMemHandle");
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
    .share = share,
    .attach = attach,
    .detach = detach,
    .bind = bind_thread,
};
