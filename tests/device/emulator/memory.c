/* Each allocation on a GPU is a mapping of a file. */
#include "tests/device/emulator/memory.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base.h"
#include "tests/device/emulator/capacity.h"
#include "tests/device/emulator/machine.h"

#define PAGE ((size_t)4096)

/* Heaps, stacks and mappings lie above this, and no count or pair of floats in the tests points into them. */
#define LOWEST_ADDRESS ((uintptr_t)0x5000 << 32)

struct allocation {
    struct allocation *next;
    enum origin { ALLOCATED, MAPPED, HOST_ALLOCATED, REGISTERED } origin;
    int place;
    char *memory;
    size_t size;
    int fd; /* The rest is for one on a GPU. */
    bool open;
    bool loses_writes; /* The mapping is private, so a page that is written parts from the file. */
};

static struct allocation *allocations;

/* Without AddressSanitizer, these are NULL. */
__attribute__((weak)) void __asan_poison_memory_region(const volatile void *memory, size_t size);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *memory, size_t size);

static struct allocation *find(const void *memory, size_t size)
{
    for (struct allocation *a = allocations; a; a = a->next) {
        size_t offset = (uintptr_t)memory - (uintptr_t)a->memory;
        if (offset <= a->size && size <= a->size - offset)
            return a;
    }
    return NULL;
}

bool memory_holds(int place, const void *memory, size_t size)
{
    MACHINE_HOLD();
    const struct allocation *a = find(memory, size);
    return a && a->place == place;
}

static void protect(struct allocation *a, bool open)
{
    if (a->place == MEMORY_PINNED || a->open == open || (!open && machine_has_quirk("open-memory")))
        return;
    /* The file keeps the values. Otherwise mprotect() would walk every page that was ever used. */
    if (!open && !a->loses_writes)
        madvise(a->memory, a->size, MADV_DONTNEED);
    int refused = mprotect(a->memory, a->size, open ? PROT_READ | PROT_WRITE : PROT_NONE);
    DSP_ASSERT(!refused);
    a->open = open;
}

static struct allocation *reach(const void *memory, size_t size)
{
    struct allocation *a = find(memory, size);
    DSP_ASSERT(a);
    return a;
}

/* To and from the host it goes through the file, which is far cheaper than opening the mapping. */
void memory_copy(void *to, const void *from, size_t size)
{
    struct allocation *target = reach(to, size), *source = reach(from, size);
    if (target->loses_writes || source->loses_writes) {
        protect(target, true);
        protect(source, true);
        memcpy(to, from, size);
        return;
    }
    ssize_t moved;
    if (target->place == MEMORY_PINNED) {
        moved = pread(source->fd, to, size, (const char *)from - source->memory);
    } else {
        protect(source, true);
        moved = pwrite(target->fd, from, size, (char *)to - target->memory);
    }
    DSP_ASSERT((size_t)moved == size);
}

static void fill_file(int fd, size_t offset, int value, size_t size)
{
    static char piece[16 * PAGE];
    memset(piece, value, DSP_MIN(size, sizeof piece));
    for (size_t at = 0; at < size; at += sizeof piece) {
        ssize_t written = pwrite(fd, piece, DSP_MIN(size - at, sizeof piece), (off_t)(offset + at));
        DSP_ASSERT((size_t)written == DSP_MIN(size - at, sizeof piece));
    }
}

void memory_fill(void *to, int value, size_t size)
{
    struct allocation *a = reach(to, size);
    if (a->loses_writes) {
        protect(a, true);
        memset(to, value, size);
    } else {
        fill_file(a->fd, (char *)to - a->memory, value, size);
    }
}

void memory_spoil(int fd, size_t size)
{
    if (machine.skips_nans)
        DSP_ASSERT(ftruncate(fd, (off_t)size) == 0);
    else
        fill_file(fd, 0, 0xff, size);
}

static char *word_at(const void *arguments, size_t index)
{
    char *word;
    memcpy(&word, (const char *)arguments + index * sizeof word, sizeof word);
    return (uintptr_t)word >= LOWEST_ADDRESS && (uintptr_t)word >> 47 == 0 ? word : NULL;
}

void memory_expose(const void *arguments, size_t size)
{
    for (size_t i = 0; i < size / sizeof(char *); i++) {
        struct allocation *a = word_at(arguments, i) ? find(word_at(arguments, i), 0) : NULL;
        if (a)
            protect(a, true);
    }
}

void memory_conceal(void)
{
    for (struct allocation *a = allocations; a; a = a->next)
        protect(a, false);
}

void memory_refuse_pageable(const void *arguments, size_t size)
{
    MACHINE_HOLD();
    for (size_t i = 0; i < size / sizeof(char *); i++) {
        char *word = word_at(arguments, i);
        if (!word || find(word, 0))
            continue;
        bool points_into_host_memory = msync(word - (uintptr_t)word % PAGE, PAGE, MS_ASYNC) == 0;
        DSP_ASSERT(!points_into_host_memory);
    }
}

static void *keep(struct allocation a)
{
    MACHINE_HOLD();
    a.next = allocations;
    allocations = dsp_duplicate(&a, sizeof a);
    machine.live_objects++;
    machine.allocations++;
    return a.memory;
}

/* There is a page that never opens on each side. */
void *memory_reserve(size_t size)
{
    char *fence =
        mmap(NULL, dsp_round_up(size, PAGE) + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return fence == MAP_FAILED ? NULL : fence + PAGE;
}

void memory_unreserve(void *address, size_t size)
{
    munmap((char *)address - PAGE, dsp_round_up(size, PAGE) + 2 * PAGE);
}

static int new_file(size_t size)
{
    int fd = memfd_create("emulated GPU", MFD_CLOEXEC);
    DSP_ASSERT(fd >= 0);
    memory_spoil(fd, size);
    return fd;
}

/* AddressSanitizer watches what is left of the last page. */
static void *map(struct allocation a)
{
    size_t pages = dsp_round_up(a.size, PAGE);
    a.place = machine_current_gpu();
    DSP_ASSERT(a.memory && a.fd >= 0);
    void *mapped =
        mmap(a.memory, pages, PROT_NONE, (a.loses_writes ? MAP_PRIVATE : MAP_SHARED) | MAP_FIXED, a.fd, 0);
    DSP_ASSERT(mapped != MAP_FAILED);
    if (__asan_poison_memory_region)
        __asan_poison_memory_region(a.memory + a.size, pages - a.size);
    protect(&a, machine_has_quirk("open-memory"));
    return keep(a);
}

static void unmap(const struct allocation *a)
{
    DSP_ASSERT(a->place == machine_current_gpu());
    size_t pages = dsp_round_up(a->size, PAGE);
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region(a->memory + a->size, pages - a->size);
    void *reserved = mmap(a->memory, pages, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    DSP_ASSERT(reserved != MAP_FAILED);
    close(a->fd);
}

/* Returns what it was. */
static struct allocation forget(enum origin origin, const void *memory)
{
    MACHINE_HOLD();
    struct allocation **link = &allocations;
    while (*link && (*link)->memory != memory)
        link = &(*link)->next;
    DSP_AUTOFREE struct allocation *a = *link;
    DSP_ASSERT(a && a->origin == origin);
    *link = a->next;
    machine.live_objects--;
    return *a;
}

void memory_map(void *address, size_t size, int fd, bool imported)
{
    map((struct allocation){
        .origin = MAPPED,
        .memory = address,
        .size = size,
        .fd = imported && machine_has_quirk("wrong-ipc") ? new_file(size) : fcntl(fd, F_DUPFD_CLOEXEC, 0),
        .loses_writes = imported && machine_has_quirk("lost-writes"),
    });
}

void memory_unmap(void *address)
{
    struct allocation a = forget(MAPPED, address);
    unmap(&a);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    *free = capacity_spare(machine_physical_gpu(machine_current_gpu()));
    *total = capacity_total();
    return machine_call();
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    MACHINE_HOLD();
    cudaError_t status = machine_call();
    if (status != cudaSuccess)
        return status;
    if (size > capacity_total() ||
        !capacity_charge(machine_physical_gpu(machine_current_gpu()), (long long)size))
        return cudaErrorMemoryAllocation;
    *devPtr = map((struct allocation){
        .origin = ALLOCATED, .memory = memory_reserve(size), .size = size, .fd = new_file(size)});
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr)
{
    struct allocation a = forget(ALLOCATED, devPtr);
    unmap(&a);
    memory_unreserve(a.memory, a.size);
    capacity_charge(machine_physical_gpu(a.place), -(long long)a.size);
    return machine_call();
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
    cudaError_t status = machine_call();
    if (status == cudaSuccess)
        *ptr = keep((struct allocation){NULL, HOST_ALLOCATED, MEMORY_PINNED,
                                        memset(dsp_alloc(size, 1), 0xff, size), .size = size});
    return status;
}

cudaError_t cudaFreeHost(void *ptr)
{
    forget(HOST_ALLOCATED, ptr);
    free(ptr);
    return machine_call();
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags DSP_UNUSED)
{
    MACHINE_HOLD();
    for (const struct allocation *a = allocations; a; a = a->next)
        if ((uintptr_t)ptr < (uintptr_t)a->memory + a->size && (uintptr_t)a->memory < (uintptr_t)ptr + size)
            return cudaErrorHostMemoryAlreadyRegistered;
    cudaError_t status =
        size > 0 && !machine_has_quirk("no-pinning") ? machine_call() : cudaErrorInvalidValue;
    if (status == cudaSuccess)
        keep((struct allocation){NULL, REGISTERED, MEMORY_PINNED, ptr, .size = size});
    return status;
}

cudaError_t cudaHostUnregister(void *ptr)
{
    forget(REGISTERED, ptr);
    return machine_call();
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    MACHINE_HOLD();
    const struct allocation *a = find(ptr, 1);
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    if (a) {
        attributes->type = a->place == MEMORY_PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->devicePointer = (void *)ptr;
    }
    return machine_call();
}
