/* CUDA's legacy IPC, whose handle names a file that another process has open. */
#include "tests/device/emulator/legacy_ipc.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/base.h"
#include "tests/device/emulator/machine.h"
#include "tests/device/emulator/memory.h"

/* The inode tells an allocation from a later one with the same descriptor. */
struct handle {
    char path[40];
    pid_t process;
    ino_t inode;
    size_t size;
};

static struct attachment {
    struct attachment *next;
    void *memory;
    struct handle handle;
} * attachments;

static struct attachment **find(const void *memory)
{
    struct attachment **link = &attachments;
    while (*link && (*link)->memory != memory)
        link = &(*link)->next;
    return link;
}

static bool is_alive(const struct handle *h)
{
    struct stat about;
    return stat(h->path, &about) == 0 && about.st_ino == h->inode;
}

void legacy_ipc_touch(const void *memory)
{
    const struct attachment *a = *find(memory);
    if (a && !is_alive(&a->handle))
        machine.sticky_error = cudaErrorIllegalAddress;
}

bool legacy_ipc_hides(const void *memory)
{
    return *find(memory) && machine_has_quirk("no-peer");
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *devPtr)
{
    struct stat about;
    int fd = memory_file(devPtr);
    if (fd < 0 || fstat(fd, &about) != 0)
        return cudaErrorInvalidValue;
    struct handle h = {.process = getpid(), .inode = about.st_ino, .size = (size_t)about.st_size};
    snprintf(h.path, sizeof h.path, "/proc/%d/fd/%d", h.process, fd);
    memcpy(handle, &h, sizeof *handle);
    return machine_call();
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned flags)
{
    MACHINE_HOLD();
    DSP_ASSERT(flags == cudaIpcMemLazyEnablePeerAccess);
    if (machine_has_quirk("no-ipc"))
        return cudaErrorPeerAccessUnsupported;
    struct handle h;
    memcpy(&h, &handle, sizeof h);
    h.path[sizeof h.path - 1] = 0;
    if (h.process == getpid()) /* CUDA refuses a process its own handles. */
        return cudaErrorDeviceUninitialized;
    cudaError_t status = is_alive(&h) ? machine_call() : cudaErrorInvalidResourceHandle;
    if (status != cudaSuccess)
        return status;
    int fd = open(h.path, O_RDWR | O_CLOEXEC);
    if (fd < 0) /* Its owner has just died. */
        return cudaErrorInvalidResourceHandle;
    *devPtr = memory_reserve(h.size);
    memory_map(*devPtr, h.size, fd, true);
    close(fd);
    attachments = dsp_duplicate(&(struct attachment){attachments, *devPtr, h}, sizeof *attachments);
    return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr)
{
    MACHINE_HOLD();
    struct attachment **link = find(devPtr), *a = *link;
    DSP_ASSERT(a);
    memory_unmap(devPtr);
    memory_unreserve(devPtr, a->handle.size);
    *link = a->next;
    free(a);
    return machine_call();
}
