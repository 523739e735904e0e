/* PyTorch's allocations. They are the host's memory, and count against that of the emulated GPU. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include "common/base.h"
#include "tests/device/torch/runtime.h"

#define PINNED (-1)

struct allocation {
    struct allocation *next;
    int place; /* A GPU, or PINNED. */
    char *memory;
    size_t size;
};

static struct allocation *allocations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool charge(int place, long long bytes)
{
    /* It is not linked, since it reads its settings on loading, and a forked process may have its own. */
    void *module = dlopen("libdsparam-cuda-emulated.so", RTLD_NOW | RTLD_LOCAL);
    int (*emulator_charge)(int, long long) = module ? dlsym(module, "emulator_charge") : NULL;
    DSP_ASSERT(emulator_charge);
    return place == PINNED || emulator_charge(place, bytes) == 0;
}

/* New memory is full of NaNs. */
static cudaError_t allocate(int place, void **out, size_t size)
{
    if (!charge(place, (long long)size))
        return cudaErrorMemoryAllocation;
    *out = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    DSP_ASSERT(*out != MAP_FAILED);
    memset(*out, 0xff, size);
    pthread_mutex_lock(&lock);
    allocations = dsp_duplicate(&(struct allocation){allocations, place, *out, size}, sizeof *allocations);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

/* The caller has the lock. The link is to NULL if that is no address of ours. */
static struct allocation **find(const void *memory)
{
    struct allocation **link = &allocations;
    while (*link && (uintptr_t)memory - (uintptr_t)(*link)->memory >= (*link)->size)
        link = &(*link)->next;
    return link;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    return allocate(runtime_current_gpu(), devPtr, size);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags DSP_UNUSED)
{
    return allocate(PINNED, pHost, size);
}

cudaError_t cudaFree(void *devPtr)
{
    if (!devPtr)
        return cudaSuccess;
    pthread_mutex_lock(&lock);
    struct allocation **link = find(devPtr), *a = *link;
    DSP_ASSERT(a && a->memory == devPtr);
    *link = a->next;
    pthread_mutex_unlock(&lock);
    charge(a->place, -(long long)a->size);
    munmap(a->memory, a->size);
    free(a);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *ptr)
{
    return cudaFree(ptr);
}

/* It counts only PyTorch's own memory, so an allocation may fail that seems to fit. */
cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    *free = *total = runtime_gpu_bytes();
    pthread_mutex_lock(&lock);
    for (const struct allocation *a = allocations; a; a = a->next)
        *free -= a->place == runtime_current_gpu() ? a->size : 0;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

/* Of memory that is not its own, PyTorch asks only whether it is pinned, or on which GPU a buffer of the
 * library's is. The answer to that is the current one. */
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    pthread_mutex_lock(&lock);
    const struct allocation *a = *find(ptr);
    int place = a ? a->place : runtime_current_gpu();
    pthread_mutex_unlock(&lock);
    *attributes = (struct cudaPointerAttributes){
        .type = place == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
        .device = DSP_MAX(place, 0),
        .devicePointer = (void *)ptr,
    };
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind DSP_UNUSED,
                            cudaStream_t stream DSP_UNUSED)
{
    memmove(dst, src, count);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    return cudaMemcpyAsync(dst, src, count, kind, NULL);
}
