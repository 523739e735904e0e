/* The emulated machine's memory. A GPU's is mapped with no access, except while the GPU works: host code that
 * touches it crashes, as it would on real hardware. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Where memory is, if not on the GPU of that number. */
#define MEMORY_PINNED (-1)

/* True if one allocation in `place` has all these bytes. */
bool memory_holds(int place, const void *memory, size_t size);

/* Takes addresses with nothing at them, or returns NULL; and gives them back. */
void *memory_reserve(size_t size);
void memory_unreserve(void *address, size_t size);

/* Makes a file the current GPU's memory at a reserved address; and leaves that reserved again. `fd` is
 * borrowed. The quirks wrong-ipc and lost-writes spoil what is `imported`. */
void memory_map(void *address, size_t size, int fd, bool imported);
void memory_unmap(void *address);

/* Fills a file with NaNs, as new memory is. */
void memory_spoil(int fd, size_t size);

/* A transfer. It stops the process if the memory has been freed since it was enqueued. */
void memory_copy(void *to, const void *from, size_t size);
void memory_fill(void *to, int value, size_t size);

/* Opens the allocations that a kernel's arguments point into; and closes them all again. */
void memory_expose(const void *arguments, size_t size);
void memory_conceal(void);

/* Stops the process if a kernel's arguments hold an address in pageable host memory. An emulated kernel could
 * read that, and a real one cannot. */
void memory_refuse_pageable(const void *arguments, size_t size);

#ifdef __cplusplus
}
#endif
