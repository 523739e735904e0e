/* The driver's calls for virtual memory. Physical memory is a file, and its shareable handle is a descriptor
 * of that file. */
#include <cuda.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "common/base.h"
#include "tests/device/emulator/capacity.h"
#include "tests/device/emulator/machine.h"
#include "tests/device/emulator/memory.h"

#define GRANULARITY ((size_t)2 << 20)

/* What a handle points to. */
struct physical {
    int fd, gpu;
    size_t size;
    bool imported;
    int references; /* The handle, and each mapping. */
};

struct range {
    struct range *next;
    void *address;
    size_t size;
    enum { RESERVED, MAPPED, ACCESSIBLE } state;
    struct physical *physical;
};

static struct range *ranges;

static CUresult call(void)
{
    return (CUresult)machine_call();
}

static struct physical *physical_of(CUmemGenericAllocationHandle handle)
{
    void *physical;
    memcpy(&physical, &handle, sizeof physical);
    return physical;
}

static CUmemGenericAllocationHandle new_handle(int fd, int gpu, size_t size, bool imported)
{
    machine.live_objects++;
    return (uintptr_t)dsp_duplicate(&(struct physical){fd, gpu, size, imported, 1}, sizeof(struct physical));
}

static void drop(struct physical *p)
{
    if (--p->references > 0)
        return;
    close(p->fd);
    if (!p->imported)
        capacity_release(p->gpu, p->size);
    free(p);
    machine.live_objects--;
}

/* Only whole ranges can be mapped here. */
static struct range **find(CUdeviceptr address, size_t size)
{
    struct range **link = &ranges;
    while (*link && (uintptr_t)(*link)->address != address)
        link = &(*link)->next;
    DSP_ASSERT(*link && (*link)->size == size);
    return link;
}

static bool is_current(CUmemLocation location)
{
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == machine_current_gpu();
}

static bool is_visible(int gpu)
{
    for (int device = 0; machine_physical_gpu(device) >= 0; device++)
        if (machine_physical_gpu(device) == gpu)
            return true;
    return false;
}

static CUresult get_device(CUdevice *device, int ordinal)
{
    DSP_ASSERT(machine_physical_gpu(ordinal) >= 0);
    *device = ordinal;
    return call();
}

static CUresult get_attribute(int *value, CUdevice_attribute attribute, CUdevice device DSP_UNUSED)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        *value = !machine_has_quirk("no-vmm");
        return call();
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        *value = !machine_has_quirk("no-rdma");
        return call();
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

static CUresult get_granularity(size_t *granularity, const CUmemAllocationProp *wanted DSP_UNUSED,
                                CUmemAllocationGranularity_flags option DSP_UNUSED)
{
    *granularity = GRANULARITY;
    return call();
}

static CUresult reserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                        unsigned long long flags)
{
    MACHINE_HOLD();
    DSP_ASSERT(alignment == 0 && hint == 0 && flags == 0);
    if (machine_has_quirk("no-vmm"))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (size == 0 || size % GRANULARITY != 0)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = call();
    if (result != CUDA_SUCCESS)
        return result;
    void *reserved = memory_reserve(size);
    if (!reserved)
        return CUDA_ERROR_OUT_OF_MEMORY;
    ranges = dsp_duplicate(&(struct range){ranges, reserved, size, .state = RESERVED}, sizeof *ranges);
    machine.live_objects++;
    *address = (uintptr_t)reserved;
    return CUDA_SUCCESS;
}

static CUresult unreserve(CUdeviceptr address, size_t size)
{
    MACHINE_HOLD();
    struct range **link = find(address, size), *r = *link;
    DSP_ASSERT(r->state == RESERVED);
    memory_unreserve(r->address, size);
    *link = r->next;
    free(r);
    machine.live_objects--;
    return call();
}

static CUresult create(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *wanted,
                       unsigned long long flags)
{
    MACHINE_HOLD();
    DSP_ASSERT(size > 0 && size % GRANULARITY == 0 && flags == 0 && is_current(wanted->location));
    DSP_ASSERT(wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    DSP_ASSERT(wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    DSP_ASSERT(wanted->allocFlags.gpuDirectRDMACapable == !machine_has_quirk("no-rdma"));
    CUresult result = call();
    if (result != CUDA_SUCCESS)
        return result;
    int gpu = machine_physical_gpu(wanted->location.id), fd = capacity_create(gpu, size);
    if (fd < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    memory_spoil(fd, size);
    *handle = new_handle(fd, gpu, size, false);
    return CUDA_SUCCESS;
}

static CUresult release(CUmemGenericAllocationHandle handle)
{
    MACHINE_HOLD();
    drop(physical_of(handle));
    return call();
}

static CUresult map(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                    unsigned long long flags)
{
    MACHINE_HOLD();
    struct range *r = *find(address, size);
    DSP_ASSERT(r->state == RESERVED && offset == 0 && flags == 0);
    CUresult result = size == physical_of(handle)->size ? call() : CUDA_ERROR_NOT_SUPPORTED;
    if (result == CUDA_SUCCESS) {
        r->state = MAPPED;
        r->physical = physical_of(handle);
        r->physical->references++;
    }
    return result;
}

static CUresult unmap(CUdeviceptr address, size_t size)
{
    MACHINE_HOLD();
    struct range *r = *find(address, size);
    DSP_ASSERT(r->state != RESERVED);
    if (r->state == ACCESSIBLE)
        memory_unmap(r->address);
    drop(r->physical);
    r->state = RESERVED;
    return call();
}

static CUresult set_access(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count)
{
    MACHINE_HOLD();
    struct range *r = *find(address, size);
    DSP_ASSERT(r->state == MAPPED && count == 1 && is_current(access->location));
    DSP_ASSERT(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    if (r->physical->gpu != machine_physical_gpu(access->location.id) && machine_has_quirk("no-peer"))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    CUresult result = call();
    if (result == CUDA_SUCCESS) {
        memory_map(r->address, size, r->physical->fd, r->physical->imported);
        r->state = ACCESSIBLE;
    }
    return result;
}

/* Nothing promises that the descriptor closes on exec. */
static CUresult export_handle(void *out, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                              unsigned long long flags)
{
    DSP_ASSERT(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0);
    CUresult result = call();
    if (result != CUDA_SUCCESS)
        return result;
    *(int *)out = fcntl(physical_of(handle)->fd, F_DUPFD, 0);
    return *(int *)out >= 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

static CUresult import_handle(CUmemGenericAllocationHandle *handle, void *shared,
                              CUmemAllocationHandleType type)
{
    MACHINE_HOLD();
    DSP_ASSERT(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (machine_has_quirk("no-ipc"))
        return CUDA_ERROR_NOT_SUPPORTED;
    int theirs = (int)(intptr_t)shared, gpu = capacity_gpu_of(theirs);
    struct stat about;
    CUresult result = gpu >= 0 && fstat(theirs, &about) == 0 ? call() : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    if (machine_has_quirk("isolated") && !is_visible(gpu))
        return CUDA_ERROR_INVALID_DEVICE;
    int fd = fcntl(theirs, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    *handle = new_handle(fd, gpu, (size_t)about.st_size, true);
    return CUDA_SUCCESS;
}

/* The conditional has the compiler check our function against the driver's declaration. */
#define ENTRY(name, function)                                                 \
    {                                                                         \
#name, (void (*)(void))(true ? (function) : (__typeof__(name) *)NULL) \
    }

static cudaError_t find_entry(const char *symbol, void **out)
{
    const struct {
        const char *name;
        void (*function)(void);
    } entries[] = {
        ENTRY(cuDeviceGet, get_device),
        ENTRY(cuDeviceGetAttribute, get_attribute),
        ENTRY(cuMemGetAllocationGranularity, get_granularity),
        ENTRY(cuMemAddressReserve, reserve),
        ENTRY(cuMemAddressFree, unreserve),
        ENTRY(cuMemCreate, create),
        ENTRY(cuMemRelease, release),
        ENTRY(cuMemMap, map),
        ENTRY(cuMemUnmap, unmap),
        ENTRY(cuMemSetAccess, set_access),
        ENTRY(cuMemExportToShareableHandle, export_handle),
        ENTRY(cuMemImportFromShareableHandle, import_handle),
    };
    *out = NULL;
    for (size_t i = 0; i < DSP_COUNT_OF(entries); i++)
        if (strcmp(entries[i].name, symbol) == 0)
            memcpy(out, &entries[i].function, sizeof *out);
    return machine_call();
}

#if CUDART_VERSION >= 13000
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned cudaVersion DSP_UNUSED,
                                             unsigned long long flags DSP_UNUSED,
                                             enum cudaDriverEntryPointQueryResult *driverStatus DSP_UNUSED)
#elif CUDART_VERSION >= 12000
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long flags DSP_UNUSED,
                                    enum cudaDriverEntryPointQueryResult *driverStatus DSP_UNUSED)
#else
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long flags DSP_UNUSED)
#endif
{
    return find_entry(symbol, funcPtr);
}
