/* Device memory that processes share by a file descriptor, through CUDA's virtual memory API. The driver
 * frees it only when every process has let go of its mappings, its handles and its descriptors. */
#include <fcntl.h>

#include "common/text.h"
#include "cuda/device.h"

#define HANDLE_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

/* How long renew() waits for other processes to let go of the old memory, and how often it looks. */
#define RENEW_POLL_MICROSECONDS 20000

#define TRY(call)                   \
    do {                            \
        cudaError_t tried = (call); \
        if (tried != cudaSuccess)   \
            return tried;           \
    } while (0)

/* Calls the driver, and gives its result as the runtime would. */
#define DRIVER(g, call, ...) dsp_cuda_status((g)->driver.call(__VA_ARGS__))

static CUdeviceptr address_of(const struct dsp_shared_memory *m)
{
    return (uintptr_t)m->memory;
}

static CUmemLocation location_of(const struct dsp_gpu *g)
{
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = g->queue.gpu};
}

/* Works out what to ask of this GPU, and fails if it cannot share memory. */
static cudaError_t describe(struct dsp_gpu *g, CUmemAllocationProp *out)
{
    CUdevice gpu;
    int virtual_memory, descriptors, rdma, rdma_flag;
    TRY(dsp_cuda_driver_load(&g->driver));
    TRY(DRIVER(g, device, &gpu, g->queue.gpu));
    TRY(DRIVER(g, attribute, &virtual_memory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, gpu));
    TRY(DRIVER(g, attribute, &descriptors, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
               gpu));
    if (!virtual_memory || !descriptors)
        return cudaErrorNotSupported;
    TRY(DRIVER(g, attribute, &rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, gpu));
    TRY(DRIVER(g, attribute, &rdma_flag, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, gpu));
    *out = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = HANDLE_TYPE,
        .location = location_of(g),
        .allocFlags.gpuDirectRDMACapable = rdma && rdma_flag,
    };
    return cudaSuccess;
}

static cudaError_t reserve(struct dsp_gpu *g, struct dsp_shared_memory *m)
{
    CUdeviceptr address;
    TRY(DRIVER(g, reserve, &address, m->size, 0, 0, 0));
    memcpy(&m->memory, &address, sizeof m->memory);
    m->state = DSP_SHARED_RESERVED;
    return cudaSuccess;
}

/* Puts the memory of a new `handle` at the reserved address. Only the last call asks for peer access. */
static cudaError_t map(struct dsp_gpu *g, struct dsp_shared_memory *m, CUmemGenericAllocationHandle handle)
{
    m->handle = handle;
    m->state = DSP_SHARED_HELD;
    TRY(DRIVER(g, map, address_of(m), m->size, 0, handle, 0));
    m->state = DSP_SHARED_MAPPED;
    CUmemAccessDesc access = {.location = location_of(g), .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return DRIVER(g, set_access, address_of(m), m->size, &access, 1);
}

/* Puts new memory at the reserved address, and gives it a descriptor. */
static cudaError_t back(struct dsp_gpu *g, struct dsp_shared_memory *m, const CUmemAllocationProp *wanted)
{
    CUmemGenericAllocationHandle handle;
    int fd;
    TRY(DRIVER(g, create, &handle, m->size, wanted, 0));
    TRY(map(g, m, handle));
    TRY(DRIVER(g, export_handle, &fd, handle, HANDLE_TYPE, 0));
    (void)fcntl(fd, F_SETFD, FD_CLOEXEC); /* Or a program that this one starts would keep the memory. */
    m->fd = fd;
    return cudaSuccess;
}

/* Undoes map() and back(), as far as they got, and keeps the address. */
static void let_go(struct dsp_gpu *g, struct dsp_shared_memory *m)
{
    if (m->fd >= 0)
        close(m->fd);
    m->fd = -1;
    if (m->state == DSP_SHARED_MAPPED) {
        dsp_cuda_check(&g->queue, DRIVER(g, unmap, address_of(m), m->size), "cuMemUnmap");
        m->state = DSP_SHARED_HELD;
    }
    if (m->state == DSP_SHARED_HELD) {
        dsp_cuda_check(&g->queue, DRIVER(g, release, m->handle), "cuMemRelease");
        m->state = DSP_SHARED_RESERVED;
    }
}

/* No work that is enqueued may use the memory. */
static void dispose(struct dsp_gpu *g, struct dsp_shared_memory *m)
{
    let_go(g, m);
    if (m->state == DSP_SHARED_RESERVED)
        dsp_cuda_check(&g->queue, DRIVER(g, unreserve, address_of(m), m->size), "cuMemAddressFree");
    if (m->state == DSP_SHARED_PRIVATE)
        dsp_cuda_check(&g->queue, cudaFree(m->memory), "cudaFree");
    *m = (struct dsp_shared_memory){.fd = -1};
}

void dsp_gpu_destroy(struct dsp_device *d, struct dsp_shared_memory *m)
{
    if (m->state == DSP_SHARED_EMPTY)
        return;
    struct dsp_gpu *g = dsp_gpu_enter(d);
    dsp_cuda_queue_wait(&g->queue);
    dispose(g, m);
}

static cudaError_t create_shareable(struct dsp_gpu *g, size_t bytes, struct dsp_shared_memory *m)
{
    CUmemAllocationProp wanted;
    size_t granularity;
    TRY(describe(g, &wanted));
    TRY(DRIVER(g, granularity, &granularity, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    if (bytes > SIZE_MAX - granularity)
        return cudaErrorMemoryAllocation;
    m->size = dsp_round_up(bytes, granularity);
    TRY(dsp_gpu_check_room(g, m->size));
    TRY(reserve(g, m));
    return back(g, m, &wanted);
}

static cudaError_t create_private(struct dsp_gpu *g, size_t bytes, struct dsp_shared_memory *m)
{
    void *memory;
    TRY(dsp_gpu_check_room(g, bytes));
    TRY(cudaMalloc(&memory, bytes));
    *m = (struct dsp_shared_memory){memory, bytes, .fd = -1, .state = DSP_SHARED_PRIVATE};
    return cudaSuccess;
}

enum dsp_status dsp_gpu_create(struct dsp_device *d, size_t bytes, struct dsp_shared_memory *out,
                               struct dsp_error *err)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    *out = (struct dsp_shared_memory){.fd = -1};
    cudaError_t status = create_shareable(g, DSP_MAX(bytes, 1), out);
    if (status != cudaSuccess)
        dispose(g, out);
    /* Any refusal counts, since a driver may claim to share memory and then fail to. */
    if (status != cudaSuccess && status != cudaErrorMemoryAllocation)
        status = create_private(g, DSP_MAX(bytes, 1), out);
    if (status != cudaSuccess)
        return dsp_gpu_cannot_allocate(g, bytes, status, err);

    DSP_CUDA_CALL(&g->queue, cudaMemsetAsync, out->memory, 0, out->size, g->queue.stream);
    if (dsp_cuda_queue_sync(&g->queue, err) != DSP_OK) {
        dispose(g, out);
        return dsp_error_code(err);
    }
    return DSP_OK;
}

static cudaError_t back_when_there_is_room(struct dsp_gpu *g, struct dsp_shared_memory *m, double patience_s)
{
    CUmemAllocationProp wanted;
    TRY(describe(g, &wanted));
    for (double deadline = dsp_now_s() + patience_s;; usleep(RENEW_POLL_MICROSECONDS)) {
        cudaError_t status = back(g, m, &wanted);
        if (status != cudaErrorMemoryAllocation || dsp_now_s() > deadline)
            return status;
        let_go(g, m);
    }
}

enum dsp_status dsp_gpu_renew(struct dsp_device *d, struct dsp_shared_memory *m, double patience_s,
                              struct dsp_error *err)
{
    if (m->state != DSP_SHARED_MAPPED || m->fd < 0)
        return DSP_OK;
    struct dsp_gpu *g = dsp_gpu_enter(d);
    DSP_AUTOFREE void *values = malloc(m->size);
    if (!values)
        return dsp_fail(err, DSP_ERR_MEMORY, "cannot allocate %sB on the host, to renew memory of GPU %d",
                        dsp_text_count((double)m->size).text, g->queue.gpu);
    dsp_cuda_check(&g->queue, cudaDeviceSynchronize(),
                   "cudaDeviceSynchronize"); /* Another library's kernel may still be reading it. */
    d->ops->download(d, values, m->memory, m->size);
    DSP_TRY(d->ops->sync(d, err));

    let_go(g, m);
    cudaError_t status = back_when_there_is_room(g, m, patience_s);
    if (status != cudaSuccess)
        return dsp_gpu_cannot_allocate(g, m->size, status, err);
    d->ops->upload(d, m->memory, values, m->size);
    return d->ops->sync(d, err);
}

static cudaError_t import(struct dsp_gpu *g, int fd, struct dsp_shared_memory *m)
{
    CUmemGenericAllocationHandle handle;
    TRY(dsp_cuda_driver_load(&g->driver));
    TRY(reserve(g, m));
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the descriptor in place of a pointer. */
    TRY(DRIVER(g, import_handle, &handle, (void *)(intptr_t)fd, HANDLE_TYPE));
    TRY(map(g, m, handle));
    /* A step would mistake memory without a device pointer for host memory, and read it with memcpy(). */
    struct cudaPointerAttributes found = {0};
    TRY(cudaPointerGetAttributes(&found, m->memory));
    bool reached = found.type != cudaMemoryTypeUnregistered && found.devicePointer;
    return reached ? cudaSuccess : cudaErrorPeerAccessUnsupported;
}

enum dsp_status dsp_gpu_import(struct dsp_device *d, int fd, size_t size, struct dsp_shared_memory *out,
                               struct dsp_error *err)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    *out = (struct dsp_shared_memory){.size = size, .fd = -1};
    cudaError_t status = import(g, fd, out);
    if (status == cudaSuccess)
        return DSP_OK;
    dispose(g, out);
    return dsp_fail(err, DSP_ERR_DEVICE, "GPU %d: cannot reach another process's memory: %s", g->queue.gpu,
                    cudaGetErrorString(status));
}
