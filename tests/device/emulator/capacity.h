/* How much of each physical GPU's memory is taken: by this process, or by all that have the same directory in
 * DSPARAM_EMULATED_MACHINE. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

size_t capacity_total(void);
size_t capacity_spare(int gpu);

/* Counts memory that is this process's alone, or gives it back if `bytes` is negative. False if it does not
 * fit.
 */
bool capacity_charge(int gpu, long long bytes);

/* Returns an empty file of that size, to be memory that processes share, or -1 if it does not fit. Call
 * capacity_release() when its creator lets go of it. On a shared machine it counts for as long as any process
 * has the descriptor, or a mapping of it. */
int capacity_create(int gpu, size_t bytes);
void capacity_release(int gpu, size_t bytes);

/* Returns the GPU of a file that capacity_create() made in any process, or -1 for another file. */
int capacity_gpu_of(int fd);

/* For a stand-in for another library's runtime. It is capacity_charge() for a GPU as this process numbers
 * them, and returns 0 on success. */
__attribute__((visibility("default"))) int emulator_charge(int device, long long bytes);
