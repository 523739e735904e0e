/* The runtime's streams and events. Work is done as late as possible, so that a missing wait shows. */
#include "tests/device/emulator/stream.h"

#include <stdlib.h>

#include "common/base.h"
#include "tests/device/emulator/grid.h"
#include "tests/device/emulator/machine.h"
#include "tests/device/emulator/memory.h"

/* A point in a stream's work. */
struct point {
    cudaStream_t stream; /* NULL for one that has always been passed. */
    size_t done_count;   /* What the stream's must reach. */
};

struct work {
    struct work *next;
    enum { COPY, FILL, KERNEL, CALL, WAIT } kind;
    union {
        struct {
            void *to;
            const void *from;
            int value;
            size_t size;
        };
        struct {
            unsigned blocks, block_threads;
            void (*body)(const void *);
            void *context; /* Owned. */
            size_t context_size;
        };
        struct point awaited;
    };
};

struct CUstream_st {
    int gpu;
    struct work *first, *last;
    size_t enqueued_count, done_count;
};

struct CUevent_st {
    unsigned flags;
    struct point recorded;
};

static size_t kernels_run;

/* Even a call that is to fail enqueues, as when real CUDA uses it to report an earlier kernel's fault. */
static cudaError_t enqueue(cudaStream_t stream, struct work work)
{
    MACHINE_HOLD();
    DSP_ASSERT(stream->gpu == machine_current_gpu());
    struct work **end = stream->first ? &stream->last->next : &stream->first;
    *end = stream->last = dsp_duplicate(&work, sizeof work);
    stream->enqueued_count++;
    return machine_call();
}

static void retire(cudaStream_t stream)
{
    struct work *w = stream->first;
    if (w->kind == KERNEL || w->kind == CALL)
        free(w->context);
    stream->first = w->next;
    stream->done_count++;
    free(w);
}

/* Runs nothing but what the point depends on, and nothing at all after a sticky error. */
static void run_until(struct point point)
{
    cudaStream_t stream = point.stream;
    while (machine.sticky_error == cudaSuccess && stream && stream->done_count < point.done_count) {
        struct work *w = stream->first;
        switch (w->kind) {
        case COPY:
            memory_copy(w->to, w->from, w->size);
            break;
        case FILL:
            memory_fill(w->to, w->value, w->size);
            break;
        case KERNEL:
        case CALL:
            memory_expose(w->context, w->context_size);
            kernels_run++;
            if (w->kind == KERNEL)
                grid_run(w->blocks, w->block_threads, w->body, w->context);
            else
                w->body(w->context);
            break;
        case WAIT:
            run_until(w->awaited);
            break;
        }
        retire(stream);
    }
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    DSP_ASSERT(memory_holds(kind == cudaMemcpyDeviceToHost ? MEMORY_PINNED : stream->gpu, dst, count));
    DSP_ASSERT(memory_holds(kind == cudaMemcpyHostToDevice ? MEMORY_PINNED : stream->gpu, src, count));
    if (kind == cudaMemcpyDeviceToHost && machine_has_quirk("no-downloads"))
        return cudaErrorUnknown;
    return enqueue(stream, (struct work){.kind = COPY, .to = dst, .from = src, .size = count});
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    DSP_ASSERT(memory_holds(stream->gpu, devPtr, count));
    return enqueue(stream, (struct work){.kind = FILL, .to = devPtr, .value = value, .size = count});
}

cudaError_t stream_launch(const cudaLaunchConfig_t *config, void (*body)(const void *), const void *context,
                          size_t size)
{
    if (config->gridDim.x == 0)
        return cudaErrorInvalidConfiguration;
    return enqueue(config->stream, (struct work){.kind = KERNEL,
                                                 .blocks = config->gridDim.x,
                                                 .block_threads = config->blockDim.x,
                                                 .body = body,
                                                 .context = dsp_duplicate(context, size),
                                                 .context_size = size});
}

cudaError_t stream_call(cudaStream_t stream, void (*body)(const void *), const void *context, size_t size)
{
    return enqueue(stream, (struct work){.kind = CALL,
                                         .body = body,
                                         .context = dsp_duplicate(context, size),
                                         .context_size = size});
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags DSP_UNUSED)
{
    MACHINE_HOLD();
    cudaError_t status = machine_call();
    if (status == cudaSuccess) {
        *pStream = dsp_duplicate(&(struct CUstream_st){.gpu = machine_current_gpu()}, sizeof **pStream);
        machine.live_objects++;
    }
    return status;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    MACHINE_HOLD();
    while (stream->first) { /* A wait with nothing behind it is no work. */
        DSP_ASSERT(stream->first->kind == WAIT || machine.sticky_error != cudaSuccess);
        retire(stream);
    }
    free(stream);
    machine.live_objects--;
    return machine_call();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    MACHINE_HOLD();
    cudaError_t status = machine_call();
    if (status == cudaSuccess) {
        *event = dsp_duplicate(&(struct CUevent_st){.flags = flags}, sizeof **event);
        machine.live_objects++;
    }
    return status;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    MACHINE_HOLD();
    free(event);
    machine.live_objects--;
    return machine_call();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    MACHINE_HOLD();
    event->recorded = (struct point){stream, stream->enqueued_count};
    return machine_call();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags DSP_UNUSED)
{
    MACHINE_HOLD();
    return enqueue(stream, (struct work){.kind = WAIT, .awaited = event->recorded});
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    MACHINE_HOLD();
    DSP_ASSERT(event->flags & cudaEventBlockingSync);
    size_t before = kernels_run;
    cudaError_t status = machine_call();
    run_until(event->recorded);
    memory_conceal();
    machine.waits++;
    machine.kernel_waits += kernels_run > before;
    return status != cudaSuccess ? status : machine.sticky_error;
}

/* It is called only for other libraries' streams, of which there are none here. */
cudaError_t cudaDeviceSynchronize(void)
{
    return machine_call();
}
