/* On a shared machine, each claim on GPU N is a file memory-N-XXXXXX of that size, which counts while it is
 * locked. A lock of flock() goes wherever its descriptor does, and ends with the last copy or mapping of
 * that, so the kernel keeps the count of references. The file peak-N has the most that was ever taken, in
 * decimal. The directory itself is locked while any of them is read or changed. tests/e2e/emulator.py reads
 * them too. */
#include "tests/device/emulator/capacity.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/base.h"
#include "tests/device/emulator/machine.h"

#define DEFAULT_BYTES ((size_t)16 << 30)
#define CLAIM "memory-"

static struct {
    size_t private_bytes, created_bytes;
    int claim; /* For the private bytes, on a shared machine; it is open while there are any. */
} own[MACHINE_MAX_GPUS];

/* Returns NULL if the machine is not shared. */
static DIR *lock_directory(void)
{
    if (!machine.directory)
        return NULL;
    DIR *directory = opendir(machine.directory);
    DSP_ASSERT(directory);
    while (flock(dirfd(directory), LOCK_EX) != 0)
        DSP_ASSERT(errno == EINTR);
    return directory;
}

static void unlock_directory(DIR **directory)
{
    if (!*directory)
        return;
    flock(dirfd(*directory), LOCK_UN); /* A child that was forked meanwhile has the descriptor too. */
    closedir(*directory);
}

static int gpu_named(const char *name)
{
    return strncmp(name, CLAIM, strlen(CLAIM)) == 0 ? (int)strtol(name + strlen(CLAIM), NULL, 10) : -1;
}

/* Removes the claims that have ended. */
static size_t used_bytes(DIR *directory, int gpu)
{
    if (!directory)
        return own[gpu].private_bytes + own[gpu].created_bytes;
    size_t used = 0;
    rewinddir(directory);
    for (const struct dirent *entry; (entry = readdir(directory));) {
        if (gpu_named(entry->d_name) != gpu)
            continue;
        int claim = openat(dirfd(directory), entry->d_name, O_RDONLY | O_CLOEXEC);
        struct stat about;
        DSP_ASSERT(claim >= 0 && fstat(claim, &about) == 0);
        if (flock(claim, LOCK_EX | LOCK_NB) == 0)
            unlinkat(dirfd(directory), entry->d_name, 0);
        else
            used += (size_t)about.st_size;
        close(claim);
    }
    return used;
}

static void raise_peak(DIR *directory, int gpu, size_t used)
{
    DSP_AUTOFREE char *name = dsp_format("peak-%d", gpu);
    char text[32] = "";
    int file = openat(dirfd(directory), name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    DSP_ASSERT(file >= 0 && pread(file, text, sizeof text - 1, 0) >= 0);
    if (used > strtoull(text, NULL, 10))
        DSP_ASSERT(dprintf(file, "%zu\n", used) > 0);
    close(file);
}

/* If it returns true, the caller must take the bytes before it unlocks the directory. */
static bool admit(DIR *directory, int gpu, size_t bytes)
{
    size_t used = used_bytes(directory, gpu);
    if (used > capacity_total() || bytes > capacity_total() - used)
        return false;
    for (int each = 0; directory && each < machine.gpu_count; each++) /* So that every GPU has its file. */
        raise_peak(directory, each, each == gpu ? used + bytes : 0);
    return true;
}

static int new_claim(int gpu)
{
    DSP_AUTOFREE char *name = dsp_format(CLAIM "%d-XXXXXX", gpu);
    DSP_AUTOFREE char *path = machine.directory ? dsp_format("%s/%s", machine.directory, name) : NULL;
    int claim = path ? mkostemp(path, O_CLOEXEC) : memfd_create(name, MFD_CLOEXEC);
    DSP_ASSERT(claim >= 0 && flock(claim, LOCK_SH) == 0);
    return claim;
}

size_t capacity_total(void)
{
    return machine.memory_bytes ? machine.memory_bytes : DEFAULT_BYTES;
}

size_t capacity_spare(int gpu)
{
    MACHINE_HOLD();
    DSP_SCOPED(unlock_directory) DIR *directory = lock_directory();
    size_t used = used_bytes(directory, gpu);
    return capacity_total() - DSP_MIN(used, capacity_total());
}

bool capacity_charge(int gpu, long long bytes)
{
    MACHINE_HOLD();
    DSP_SCOPED(unlock_directory) DIR *directory = lock_directory();
    size_t before = own[gpu].private_bytes, after = before + (size_t)bytes;
    if (bytes < 0 ? after > before : !admit(directory, gpu, (size_t)bytes))
        return false;
    own[gpu].private_bytes = after;
    if (directory && after != before) {
        if (before == 0)
            own[gpu].claim = new_claim(gpu);
        DSP_ASSERT(ftruncate(own[gpu].claim, (off_t)after) == 0);
        if (after == 0)
            close(own[gpu].claim);
    }
    return true;
}

int capacity_create(int gpu, size_t bytes)
{
    MACHINE_HOLD();
    DSP_SCOPED(unlock_directory) DIR *directory = lock_directory();
    if (!admit(directory, gpu, bytes))
        return -1;
    int claim = new_claim(gpu);
    DSP_ASSERT(ftruncate(claim, (off_t)bytes) == 0);
    own[gpu].created_bytes += bytes;
    return claim;
}

void capacity_release(int gpu, size_t bytes)
{
    MACHINE_HOLD();
    own[gpu].created_bytes -= bytes;
    (void)capacity_spare(gpu); /* Frees the file's room on the disk, if that was its last reference. */
}

/* The file's name says which. That of a memfd follows a colon. */
int capacity_gpu_of(int fd)
{
    DSP_AUTOFREE char *link = dsp_format("/proc/self/fd/%d", fd);
    char path[PATH_MAX] = "";
    if (readlink(link, path, sizeof path - 1) < 0)
        return -1;
    const char *name = path + strlen(path);
    while (name > path && name[-1] != '/' && name[-1] != ':')
        name--;
    return gpu_named(name);
}

int emulator_charge(int device, long long bytes)
{
    int gpu = machine_physical_gpu(device);
    if (gpu < 0)
        return cudaErrorInvalidDevice;
    return capacity_charge(gpu, bytes) ? cudaSuccess : cudaErrorMemoryAllocation;
}
