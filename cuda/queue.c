#include "cuda/queue.h"

/* Without the first flag, a thread that waits for the event spins. */
#define EVENT_FLAGS (cudaEventBlockingSync | cudaEventDisableTiming)

/* It has all that a wait needs, since the queue may be another thread's by then. */
struct dsp_device_event {
    int gpu;
    cudaEvent_t reached;
};

static void keep_first(struct dsp_error *fault, int gpu, cudaError_t status, const char *function)
{
    if (status != cudaSuccess && fault->code == DSP_OK)
        dsp_error_set(fault, status == cudaErrorMemoryAllocation ? DSP_ERR_MEMORY : DSP_ERR_DEVICE,
                      "GPU %d: %s (CUDA error %d in %s)", gpu, cudaGetErrorString(status), (int)status,
                      function);
}

bool dsp_cuda_check(struct dsp_cuda_queue *q, cudaError_t status, const char *function)
{
    keep_first(&q->fault, q->gpu, status, function);
    return q->fault.code == DSP_OK;
}

void dsp_cuda_queue_open(struct dsp_cuda_queue *q, int gpu)
{
    *q = (struct dsp_cuda_queue){.gpu = gpu};
    dsp_cuda_queue_enter(q);
    DSP_CUDA_CALL(q, cudaStreamCreateWithFlags, &q->stream, cudaStreamNonBlocking);
    DSP_CUDA_CALL(q, cudaStreamCreateWithFlags, &q->uploads, cudaStreamNonBlocking);
    DSP_CUDA_CALL(q, cudaStreamCreateWithFlags, &q->downloads, cudaStreamNonBlocking);
    DSP_CUDA_CALL(q, cudaEventCreateWithFlags, &q->mark, EVENT_FLAGS);
    for (size_t i = 0; i < DSP_CUDA_SLOTS; i++) {
        DSP_CUDA_CALL(q, cudaMallocHost, &q->slots[i].pinned, DSP_CUDA_SLOT_BYTES);
        DSP_CUDA_CALL(q, cudaEventCreateWithFlags, &q->slots[i].copied, EVENT_FLAGS);
    }
}

/* Failures are ignored, since no caller could act on them, and the rest should be given back regardless. */
void dsp_cuda_queue_close(struct dsp_cuda_queue *q)
{
    dsp_cuda_queue_wait(q);
    for (size_t i = 0; i < DSP_CUDA_SLOTS; i++) {
        if (q->slots[i].copied)
            (void)cudaEventDestroy(q->slots[i].copied);
        if (q->slots[i].pinned)
            (void)cudaFreeHost(q->slots[i].pinned);
    }
    if (q->mark)
        (void)cudaEventDestroy(q->mark);
    cudaStream_t streams[] = {q->stream, q->uploads, q->downloads};
    for (size_t i = 0; i < DSP_COUNT_OF(streams); i++)
        if (streams[i])
            (void)cudaStreamDestroy(streams[i]);
}

void dsp_cuda_queue_enter(struct dsp_cuda_queue *q)
{
    dsp_cuda_check(q, cudaSetDevice(q->gpu), "cudaSetDevice");
}

/* A wait is for the record that came before it, so the event can be recorded again at once. */
void dsp_cuda_follow(struct dsp_cuda_queue *q, cudaStream_t follower, cudaStream_t leader)
{
    DSP_CUDA_CALL(q, cudaEventRecord, q->mark, leader);
    DSP_CUDA_CALL(q, cudaStreamWaitEvent, follower, q->mark, 0);
}

void *dsp_cuda_device_pointer(struct dsp_cuda_queue *q, const void *memory)
{
    struct cudaPointerAttributes found = {0};
    if (!memory || !DSP_CUDA_CALL(q, cudaPointerGetAttributes, &found, memory))
        return NULL;
    return found.type == cudaMemoryTypeUnregistered ? NULL : found.devicePointer;
}

static void wait_for(struct dsp_cuda_queue *q, cudaStream_t stream)
{
    dsp_cuda_check(q, cudaEventRecord(q->mark, stream), "cudaEventRecord");
    dsp_cuda_check(q, cudaEventSynchronize(q->mark), "cudaEventSynchronize");
}

void dsp_cuda_queue_wait(struct dsp_cuda_queue *q)
{
    if (!q->mark) /* It never opened. */
        return;
    wait_for(q, q->stream);
    if (q->fault.code != DSP_OK) { /* An operation was cut short, and may have left transfers behind. */
        wait_for(q, q->uploads);
        wait_for(q, q->downloads);
    }
}

enum dsp_status dsp_cuda_queue_sync(struct dsp_cuda_queue *q, struct dsp_error *err)
{
    dsp_cuda_queue_wait(q);
    if (q->fault.code == DSP_OK)
        return DSP_OK;
    *err = q->fault;
    q->fault.code = DSP_OK;
    return dsp_error_code(err);
}

enum dsp_status dsp_cuda_queue_record(struct dsp_cuda_queue *q, struct dsp_device_event **out,
                                      struct dsp_error *err)
{
    struct dsp_device_event event = {.gpu = q->gpu};
    *out = NULL;
    if (!DSP_CUDA_CALL(q, cudaEventCreateWithFlags, &event.reached, EVENT_FLAGS))
        return dsp_cuda_queue_sync(q, err);
    if (!DSP_CUDA_CALL(q, cudaEventRecord, event.reached, q->stream)) {
        (void)cudaEventDestroy(event.reached);
        return dsp_cuda_queue_sync(q, err);
    }
    *out = dsp_duplicate(&event, sizeof event);
    return DSP_OK;
}

enum dsp_status dsp_cuda_event_wait(struct dsp_device_event *event, struct dsp_error *err)
{
    struct dsp_error fault = {0};
    /* Or a new thread would make a context on the first GPU. */
    keep_first(&fault, event->gpu, cudaSetDevice(event->gpu), "cudaSetDevice");
    keep_first(&fault, event->gpu, cudaEventSynchronize(event->reached), "cudaEventSynchronize");
    keep_first(&fault, event->gpu, cudaEventDestroy(event->reached), "cudaEventDestroy");
    free(event);
    if (fault.code != DSP_OK)
        *err = fault;
    return fault.code;
}

void dsp_cuda_upload(struct dsp_cuda_queue *q, void *to, const void *host, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += DSP_CUDA_SLOT_BYTES) {
        size_t size = DSP_MIN(bytes - at, DSP_CUDA_SLOT_BYTES);
        struct dsp_cuda_slot *slot = &q->slots[q->upload_count++ % DSP_CUDA_SLOTS];
        if (!DSP_CUDA_CALL(q, cudaEventSynchronize, slot->copied)) /* At once, if it was never recorded. */
            return;
        memcpy(slot->pinned, (const char *)host + at, size);
        DSP_CUDA_CALL(q, cudaMemcpyAsync, (char *)to + at, slot->pinned, size, cudaMemcpyHostToDevice,
                      q->uploads);
        DSP_CUDA_CALL(q, cudaEventRecord, slot->copied, q->uploads);
    }
}

static struct dsp_cuda_slot *download_slot(struct dsp_cuda_queue *q, size_t offset)
{
    return &q->slots[offset / DSP_CUDA_SLOT_BYTES % DSP_CUDA_SLOTS];
}

bool dsp_cuda_download_next(struct dsp_cuda_queue *q, struct dsp_cuda_download *d)
{
    d->offset += d->size;
    if (d->offset == d->bytes)
        return false;

    /* A slot may still contain an upload, but `stream` already waits for that. */
    if (d->requested == 0)
        dsp_cuda_follow(q, q->downloads, q->stream);
    size_t horizon = DSP_MIN(d->bytes, d->offset + DSP_CUDA_SLOTS * DSP_CUDA_SLOT_BYTES);
    for (; d->requested < horizon; d->requested += DSP_CUDA_SLOT_BYTES) {
        struct dsp_cuda_slot *ahead = download_slot(q, d->requested);
        DSP_CUDA_CALL(q, cudaMemcpyAsync, ahead->pinned, (const char *)d->from + d->requested,
                      DSP_MIN(d->bytes - d->requested, DSP_CUDA_SLOT_BYTES), cudaMemcpyDeviceToHost,
                      q->downloads);
        DSP_CUDA_CALL(q, cudaEventRecord, ahead->copied, q->downloads);
    }

    struct dsp_cuda_slot *slot = download_slot(q, d->offset);
    d->piece = slot->pinned;
    d->size = DSP_MIN(d->bytes - d->offset, DSP_CUDA_SLOT_BYTES);
    return DSP_CUDA_CALL(q, cudaEventSynchronize, slot->copied);
}
