/* Streams and events. Work is done at once, so they only keep track of what a real GPU might still be doing
 * to the library's buffers: all that the host has not waited for, directly or through events.
 *
 * That is a vector clock, with a count for each stream that has touched those buffers. */
#include <pthread.h>

#include "common/base.h"
#include "tests/device/torch/runtime.h"

#define MAX_USERS 64

struct clock {
    unsigned long counts[MAX_USERS];
};

struct CUstream_st {
    struct CUstream_st *next;
    int gpu;
    struct clock clock; /* What has been done by the time that its last work has. */
};

struct CUevent_st {
    struct clock clock;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUstream_st default_streams[MAX_GPUS], *created;
static struct clock awaited;
static struct {
    cudaStream_t stream;
    char last_work[100];
} users[MAX_USERS];

static cudaStream_t resolve(int gpu, cudaStream_t stream)
{
    return stream ? stream : &default_streams[gpu];
}

static struct clock *clock_of(cudaStream_t stream)
{
    return &resolve(runtime_current_gpu(), stream)->clock;
}

static cudaError_t follow(struct clock *later, const struct clock *earlier)
{
    pthread_mutex_lock(&lock);
    for (int i = 0; i < MAX_USERS; i++)
        later->counts[i] = DSP_MAX(later->counts[i], earlier->counts[i]);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

static cudaError_t query(const struct clock *clock)
{
    bool done = true;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < MAX_USERS; i++)
        done &= clock->counts[i] <= awaited.counts[i];
    pthread_mutex_unlock(&lock);
    return done ? cudaSuccess : cudaErrorNotReady;
}

void runtime_note_work(int gpu, cudaStream_t stream, const char *what)
{
    stream = resolve(gpu, stream);
    pthread_mutex_lock(&lock);
    int i = 0;
    while (i < MAX_USERS && users[i].stream && users[i].stream != stream)
        i++;
    DSP_ASSERT(i < MAX_USERS);
    users[i].stream = stream;
    snprintf(users[i].last_work, sizeof users[i].last_work, "%s", what);
    stream->clock.counts[i]++;
    pthread_mutex_unlock(&lock);
}

const char *runtime_pending_work(void)
{
    const char *work = NULL;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < MAX_USERS && users[i].stream; i++)
        if (users[i].stream->clock.counts[i] > awaited.counts[i])
            work = users[i].last_work;
    pthread_mutex_unlock(&lock);
    return work;
}

/* Streams. PyTorch's do not wait for the default one, and it never destroys them. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    *leastPriority = 0;
    *greatestPriority = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority DSP_UNUSED)
{
    DSP_ASSERT(flags == cudaStreamNonBlocking);
    pthread_mutex_lock(&lock);
    struct CUstream_st stream = {created, .gpu = runtime_current_gpu()};
    *pStream = created = dsp_duplicate(&stream, sizeof stream);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    return follow(&awaited, clock_of(stream));
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    return query(clock_of(stream));
}

cudaError_t cudaDeviceSynchronize(void)
{
    for (cudaStream_t stream = created; stream; stream = stream->next)
        if (stream->gpu == runtime_current_gpu())
            cudaStreamSynchronize(stream);
    return cudaStreamSynchronize(NULL);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags DSP_UNUSED)
{
    return follow(clock_of(stream), &event->clock);
}

/* Events. */

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags DSP_UNUSED)
{
    *event = dsp_duplicate(&(struct CUevent_st){0}, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    *event = (struct CUevent_st){0};
    return follow(&event->clock, clock_of(stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags DSP_UNUSED)
{
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    return follow(&awaited, &event->clock);
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    return query(&event->clock);
}

/* No graph is ever being captured. */

cudaError_t cudaStreamIsCapturing(cudaStream_t stream DSP_UNUSED,
                                  enum cudaStreamCaptureStatus *pCaptureStatus)
{
    *pCaptureStatus = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *captureStatus_out,
                                     unsigned long long *id_out DSP_UNUSED, cudaGraph_t *graph_out DSP_UNUSED,
                                     const cudaGraphNode_t **dependencies_out DSP_UNUSED,
                                     const cudaGraphEdgeData **edgeData_out DSP_UNUSED,
                                     size_t *numDependencies_out DSP_UNUSED)
{
    return cudaStreamIsCapturing(stream, captureStatus_out);
}
#endif

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode DSP_UNUSED)
{
    return cudaSuccess;
}
