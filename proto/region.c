#include "proto/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "proto/key.h"

#define HUGE_PAGE ((size_t)2 << 20)

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 has it, and glibc only from 2.37. */
#endif

/* A process id and a descriptor may have been reused by the time that a daemon opens them, so the memory's
 * name has a secret in it. */
#define NAME_FORMAT "dsparam-%016" PRIx64

/* A file's huge pages can be mapped as such only at an address that is a multiple of their size. */
static void *map_aligned(size_t size, int flags, int fd)
{
    size = dsp_round_up(size, (size_t)sysconf(_SC_PAGESIZE));
    char *room = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return MAP_FAILED;
    size_t before = -(uintptr_t)room % HUGE_PAGE;
    void *memory = mmap(room + before, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | flags, fd, 0);
    munmap(room, memory == MAP_FAILED ? before + size : before);
    munmap(room + before + size, HUGE_PAGE - before);
    return memory;
}

/* The worker's side. */

/* Pages are allocated before they are used, because one that could not be had later would raise SIGBUS,
 * perhaps in a daemon. */
static bool allocate_pages(int fd, size_t size)
{
    return size == 0 || TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, (off_t)size)) == 0;
}

static void *map_shared(size_t size, size_t used, Dsp__Region *handle)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_FSIZE, &files) != 0 || files.rlim_cur < size) /* ftruncate() would raise SIGXFSZ. */
        return MAP_FAILED;
    uint64_t secret = dsp_secret_number();
    DSP_AUTOFREE char *name = dsp_format(NAME_FORMAT, secret);
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return MAP_FAILED;
    void *memory = MAP_FAILED;
    if (ftruncate(fd, (off_t)size) == 0 && allocate_pages(fd, used) &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0)
        memory = map_aligned(size, used == size ? MAP_POPULATE : 0, fd);
    if (memory == MAP_FAILED) {
        close(fd);
        return MAP_FAILED;
    }
    madvise(memory, used, MADV_COLLAPSE); /* Most systems give shared memory no huge pages otherwise. */
    handle->pid = (uint32_t)getpid();
    handle->fd = fd;
    handle->secret = secret;
    return memory;
}

static size_t window_size(struct dsp_region_shape shape)
{
    return shape.has_window ? DSP_PIECE_SIZE : 0;
}

static enum dsp_status fail_for_memory(size_t size, struct dsp_error *err)
{
    return dsp_fail(err, DSP_ERR_MEMORY, "cannot allocate %zu bytes for parameters and gradients: %m", size);
}

enum dsp_status dsp_region_create(struct dsp_region *r, struct dsp_region_shape shape, bool share,
                                  bool sparse, struct dsp_error *err)
{
    size_t size = dsp_region_size(shape);
    Dsp__Region handle = DSP__REGION__INIT;
    float *memory = share ? map_shared(size, sparse ? window_size(shape) : size, &handle) : MAP_FAILED;
    if (memory == MAP_FAILED)
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | (sparse ? MAP_NORESERVE : 0), -1, 0);
    if (memory == MAP_FAILED)
        return fail_for_memory(size, err);
    madvise(memory, size, MADV_HUGEPAGE);
    *r = dsp_region_at(memory, shape);
    r->handle = handle;
    r->sparse = sparse;
    return DSP_OK;
}

enum dsp_status dsp_region_commit(struct dsp_region *r, struct dsp_error *err)
{
    size_t size = dsp_region_size(r->shape);
    return !r->handle.secret || allocate_pages(r->handle.fd, size) ? DSP_OK : fail_for_memory(size, err);
}

enum dsp_status dsp_region_renew(struct dsp_region *r, struct dsp_error *err)
{
    struct dsp_region made;
    size_t size = dsp_region_size(r->shape);
    DSP_TRY(dsp_region_create(&made, r->shape, r->handle.secret != 0, r->sparse, err));
    memcpy(made.base, r->base,
           r->sparse ? window_size(r->shape) : dsp_region_front(r->shape) * sizeof(float));
    if (mremap(made.base, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, r->base) == MAP_FAILED) {
        dsp_error_set(err, DSP_ERR_MEMORY, "cannot move the parameters to new memory: %m");
        dsp_region_destroy(&made);
        return DSP_ERR_MEMORY;
    }
    if (r->handle.secret)
        close(r->handle.fd);
    r->handle = made.handle;
    return DSP_OK;
}

void dsp_region_destroy(struct dsp_region *r)
{
    if (r->base)
        munmap(r->base, dsp_region_size(r->shape));
    if (r->handle.secret)
        close(r->handle.fd);
    *r = (struct dsp_region){0};
}

/* The daemon's side. */

/* Looks before it opens, since opening a device or a FIFO is not harmless. Returns -1 with errno set. */
static int open_handle(const Dsp__Region *handle)
{
    DSP_AUTOFREE char *name = dsp_format(NAME_FORMAT, handle->secret);
    char path[64], target[64] = "";
    snprintf(path, sizeof path, "/proc/%u/fd/%d", handle->pid, handle->fd);
    int place = open(path, O_PATH | O_CLOEXEC), fd = -1;
    if (place < 0)
        return -1;
    snprintf(path, sizeof path, "/proc/self/fd/%d", place);
    errno = ESTALE;
    if (readlink(path, target, sizeof target - 1) > 0 && strstr(target, name))
        fd = open(path, O_RDWR | O_CLOEXEC);
    close(place);
    return fd;
}

enum dsp_status dsp_mapping_open(struct dsp_mapping *m, const Dsp__Region *handle,
                                 struct dsp_region_shape shape, struct dsp_error *err)
{
    size_t size = dsp_region_size(shape);
    if (handle->secret == 0)
        return dsp_fail(err, DSP_ERR_MEMORY, "the worker has no memory that can be shared");
    int fd = open_handle(handle);
    if (fd < 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "the daemon cannot open the worker's memory: %m");
    struct stat about;
    float *memory = MAP_FAILED;
    errno = EINVAL;
    if (fstat(fd, &about) == 0 && (size_t)about.st_size == size)
        memory = map_aligned(size, 0, fd);
    close(fd);
    if (memory == MAP_FAILED)
        return dsp_fail(err, DSP_ERR_SYSTEM, "the daemon cannot map the worker's memory: %m");
    *m = (struct dsp_mapping){memory, size};
    return DSP_OK;
}

void dsp_mapping_close(struct dsp_mapping *m)
{
    if (m->base)
        munmap(m->base, m->size);
    *m = (struct dsp_mapping){0};
}
