/* The device itself: its memory, and transfers to and from that. */
#include "cuda/gpu.h"

#include "common/text.h"
#include "cuda/device.h"

/* cuBLAS loads each of its kernels into the GPU's memory on first use, which is too late to make do with
 * less. */
#define LAYERS_HEADROOM ((size_t)256 << 20)

cudaError_t dsp_gpu_check_room(const struct dsp_gpu *g, size_t bytes)
{
    if (!g->device.layers)
        return cudaSuccess;
    size_t spare, total;
    cudaError_t status = cudaMemGetInfo(&spare, &total);
    if (status != cudaSuccess)
        return status;
    return spare < LAYERS_HEADROOM || bytes > spare - LAYERS_HEADROOM ? cudaErrorMemoryAllocation
                                                                      : cudaSuccess;
}

enum dsp_status dsp_gpu_cannot_allocate(const struct dsp_gpu *g, size_t bytes, cudaError_t status,
                                        struct dsp_error *err)
{
    return dsp_fail(err, status == cudaErrorMemoryAllocation ? DSP_ERR_MEMORY : DSP_ERR_DEVICE,
                    "GPU %d: cannot allocate %sB: %s", g->queue.gpu, dsp_text_count((double)bytes).text,
                    cudaGetErrorString(status));
}

static enum dsp_status gpu_alloc(struct dsp_device *d, size_t bytes, void **out, struct dsp_error *err)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    struct dsp_cuda_queue *q = &g->queue;
    void *memory;
    cudaError_t status = dsp_gpu_check_room(g, bytes);
    if (status == cudaSuccess)
        status = cudaMalloc(&memory, DSP_MAX(bytes, 1));
    if (status != cudaSuccess)
        return dsp_gpu_cannot_allocate(g, bytes, status, err);
    /* Even after a fault, since the memory outlives the sync() that reports it. */
    dsp_cuda_check(q, cudaMemsetAsync(memory, 0, bytes, q->stream), "cudaMemsetAsync");
    *out = memory;
    return DSP_OK;
}

static void gpu_release(struct dsp_device *d, void *memory)
{
    if (!memory)
        return;
    struct dsp_cuda_queue *q = &dsp_gpu_enter(d)->queue;
    dsp_cuda_queue_wait(q); /* The memory may not even have been zeroed yet. */
    dsp_cuda_check(q, cudaFree(memory), "cudaFree");
}

static void gpu_upload(struct dsp_device *d, void *to, const void *host, size_t bytes)
{
    struct dsp_cuda_queue *q = &dsp_gpu_enter(d)->queue;
    dsp_cuda_follow(q, q->uploads, q->stream);
    if (bytes > 0 && dsp_cuda_device_pointer(q, host))
        DSP_CUDA_CALL(q, cudaMemcpyAsync, to, host, bytes, cudaMemcpyHostToDevice, q->uploads);
    else
        dsp_cuda_upload(q, to, host, bytes);
    dsp_cuda_follow(q, q->stream, q->uploads);
}

static void fetch(struct dsp_cuda_queue *q, void *host, struct dsp_cuda_download download)
{
    if (download.bytes > 0 && dsp_cuda_device_pointer(q, host)) {
        dsp_cuda_follow(q, q->downloads, q->stream);
        DSP_CUDA_CALL(q, cudaMemcpyAsync, host, download.from, download.bytes, cudaMemcpyDeviceToHost,
                      q->downloads);
        dsp_cuda_follow(q, q->stream, q->downloads);
        return;
    }
    while (dsp_cuda_download_next(q, &download))
        memcpy((char *)host + download.offset, download.piece, download.size);
}

static void gpu_download(struct dsp_device *d, void *host, const void *from, size_t bytes)
{
    fetch(&dsp_gpu_enter(d)->queue, host, (struct dsp_cuda_download){.from = from, .bytes = bytes});
}

static void gpu_copy(struct dsp_device *d, void *to, const void *from, size_t bytes)
{
    struct dsp_cuda_queue *q = &dsp_gpu_enter(d)->queue;
    if (bytes > 0)
        DSP_CUDA_CALL(q, cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToDevice, q->stream);
}

struct dsp_cuda_download dsp_gpu_round(struct dsp_gpu *g, enum dsp_dtype type, bool widened,
                                       const float *from, size_t count, float scale)
{
    if (type != DSP_F32 || scale != 1) {
        DSP_CUDA_CALL(&g->queue, dsp_cuda_launch_narrow, g->queue.stream, g->scratch->floats, type, widened,
                      from, count, scale);
        from = g->scratch->floats;
    }
    return (struct dsp_cuda_download){.from = from,
                                      .bytes = count * dsp_dtype_size(widened ? DSP_F32 : type)};
}

static void gpu_download_as(struct dsp_device *d, void *host, enum dsp_dtype type, const float *from,
                            size_t count, float scale)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    for (size_t at = 0; at < count; at += DSP_GPU_FLOATS)
        fetch(&g->queue, (char *)host + at * dsp_dtype_size(type),
              dsp_gpu_round(g, type, false, from + at, DSP_MIN(count - at, DSP_GPU_FLOATS), scale));
}

static enum dsp_status gpu_sync(struct dsp_device *d, struct dsp_error *err)
{
    return dsp_cuda_queue_sync(&dsp_gpu_enter(d)->queue, err);
}

static enum dsp_status gpu_record(struct dsp_device *d, struct dsp_device_event **out, struct dsp_error *err)
{
    return dsp_cuda_queue_record(&dsp_gpu_enter(d)->queue, out, err);
}

static enum dsp_status gpu_wait(struct dsp_device *d DSP_UNUSED, struct dsp_device_event *event,
                                struct dsp_error *err)
{
    return dsp_cuda_event_wait(event, err);
}

static void gpu_close(struct dsp_device *d)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    gpu_release(d, g->scratch);
    dsp_cuda_blas_close(&g->blas);
    for (size_t i = 0; i < DSP_GPU_BANKS; i++)
        if (g->bank_read[i])
            (void)cudaEventDestroy(g->bank_read[i]);
    dsp_cuda_queue_close(&g->queue);
    free(g);
}

static const struct dsp_device_ops gpu_ops = {
    .alloc = gpu_alloc,
    .release = gpu_release,
    .upload = gpu_upload,
    .download = gpu_download,
    .copy = gpu_copy,
    .download_as = gpu_download_as,
    .reduce = dsp_gpu_reduce,
    .merge = dsp_gpu_merge,
    .lamb_norms = dsp_gpu_lamb_norms,
    .update = dsp_gpu_update,
    .sync = gpu_sync,
    .record = gpu_record,
    .wait = gpu_wait,
    .close = gpu_close,
};

enum dsp_status dsp_gpu_open(int index, struct dsp_device **out, struct dsp_error *err)
{
    struct dsp_gpu *g = DSP_NEW(struct dsp_gpu);
    g->device = (struct dsp_device){.ops = &gpu_ops, .sharing = &dsp_gpu_sharing, .gpu = 1 + (uint32_t)index};
    dsp_cuda_queue_open(&g->queue, index);
    for (size_t i = 0; i < DSP_GPU_BANKS; i++)
        DSP_CUDA_CALL(&g->queue, cudaEventCreateWithFlags, &g->bank_read[i], cudaEventDisableTiming);
    void *scratch = NULL;
    DSP_CUDA_CALL(&g->queue, cudaMalloc, &scratch, sizeof *g->scratch);
    g->scratch = scratch;
    if (dsp_cuda_queue_sync(&g->queue, err) != DSP_OK) {
        gpu_close(&g->device);
        return dsp_error_code(err);
    }
    *out = &g->device;
    return DSP_OK;
}
