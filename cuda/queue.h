/* One GPU's queue of work: its streams, its first fault, and the pinned buffers that host memory goes
 * through.
 *
 * CUDA copies pageable memory by waiting for the stream, which by default it does by spinning. Copying
 * through our own ring of pinned slots lets memcpy() overlap the transfers, and makes every wait a sleep.
 *
 * Kernels run on `stream`, and transfers on one of their own for each direction. Between operations, `stream`
 * is behind all the work of the other two, so its order is the device's. */
#pragma once

#include <cuda_runtime_api.h>

#include "common/error.h"

#define DSP_CUDA_SLOTS 4
#define DSP_CUDA_SLOT_BYTES ((size_t)1 << 20)

struct dsp_cuda_slot {
    void *pinned;
    cudaEvent_t copied; /* Follows the last transfer to or from `pinned`. */
};

struct dsp_cuda_queue {
    int gpu;
    cudaStream_t stream, uploads, downloads;
    cudaEvent_t mark; /* Recorded and waited for in one go. */
    struct dsp_cuda_slot slots[DSP_CUDA_SLOTS];
    size_t upload_count;    /* Of pieces; they take the slots in turn. */
    struct dsp_error fault; /* The first since the last dsp_cuda_queue_sync(). */
};

/* Calls `function` unless the queue has a fault, and keeps a failure as its fault. True if all is well. */
#define DSP_CUDA_CALL(q, function, ...) \
    dsp_cuda_check(q, (q)->fault.code == DSP_OK ? function(__VA_ARGS__) : cudaSuccess, #function)

/* A failure becomes the queue's fault, unless it has one. True if it still has none. */
bool dsp_cuda_check(struct dsp_cuda_queue *q, cudaError_t status, const char *function);

/* A failure is left as the queue's fault. Close the queue either way. */
void dsp_cuda_queue_open(struct dsp_cuda_queue *q, int gpu);
void dsp_cuda_queue_close(struct dsp_cuda_queue *q);

/* CUDA keeps a current GPU for each thread, and callers change threads: start every operation with this. */
void dsp_cuda_queue_enter(struct dsp_cuda_queue *q);

/* Makes later work on `follower` wait for the work that is already on `leader`. */
void dsp_cuda_follow(struct dsp_cuda_queue *q, cudaStream_t follower, cudaStream_t leader);

/* Returns the address by which kernels access device memory or pinned memory, or NULL for other host memory.
 */
void *dsp_cuda_device_pointer(struct dsp_cuda_queue *q, const void *memory);

/* Sleeps until the streams are idle. It waits even after a fault, since earlier work may still be running. */
void dsp_cuda_queue_wait(struct dsp_cuda_queue *q);

/* Waits, then reports the fault, and lets later calls be tried. That does not clear a sticky error: CUDA
 * gives it again at the next call, so every later sync reports it too. */
enum dsp_status dsp_cuda_queue_sync(struct dsp_cuda_queue *q, struct dsp_error *err);

/* The device's record() and wait(). */
struct dsp_device_event;
enum dsp_status dsp_cuda_queue_record(struct dsp_cuda_queue *q, struct dsp_device_event **out,
                                      struct dsp_error *err);
enum dsp_status dsp_cuda_event_wait(struct dsp_device_event *event, struct dsp_error *err);

/* Has read all of `host` when it returns; the last pieces may still be on their way. The caller orders
 * `uploads` with `stream`. */
void dsp_cuda_upload(struct dsp_cuda_queue *q, void *to, const void *host, size_t bytes);

/* A download, piece by piece, of what `stream` leaves there. Set `from` and `bytes`, and zero the rest. */
struct dsp_cuda_download {
    const void *from;
    size_t bytes;
    const void *piece; /* Host: a copy of the `size` bytes at `offset`, good until the next call. */
    size_t offset, size;
    size_t requested; /* The offset up to which transfers have been enqueued. */
};

/* Waits for the next piece, while those after it are already in flight. False at the end or after a fault;
 * until then the queue is not to be used for anything else. */
bool dsp_cuda_download_next(struct dsp_cuda_queue *q, struct dsp_cuda_download *d);
