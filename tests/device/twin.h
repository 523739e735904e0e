/* The twin test compares any device with the plain loops that define its operations. Its parts share this. */
#pragma once

#include <sys/types.h>

#include "common/device.h"
#include "tests/check.h"

/* The device under test. */
extern struct dsp_device *device;

/* Another of the same kind. A GPU ignores `threads`. */
struct dsp_device *open_device(unsigned threads);

/* Around each size at which some device takes another path: a vector, a block, a tile, a staging buffer. */
extern const size_t awkward_counts[];
extern const size_t awkward_count_count;

/* Uniform in [-1, 1), from one sequence for the whole run. */
float random_float(void);

/* From the definition of an IEEE format, so as to share nothing with a device's bit tricks. */
float plain_widen(uint16_t bits, enum dsp_dtype type);
float plain_round(float x, enum dsp_dtype type); /* Takes DSP_F32 too. */

/* Fails the test on a fault. */
void sync_device(struct dsp_device *d);

/* A vector on a device, and on the host what it should hold. Both start equal and random, and have guard
 * values on each side, which nothing may change. */
struct twin {
    struct dsp_device *owner;
    float *on_device, *want;
    size_t count, lead;
};

/* The vector starts `skew` elements past an aligned address. */
struct twin twin_new(struct dsp_device *d, size_t count, size_t skew);
void twin_free(struct twin *t);

/* Makes the device's side what `want` is now. */
void twin_upload(const struct twin *t);

/* Syncs the device and compares. `tolerance` is both relative and absolute; a NaN never passes. */
void twin_check(const struct twin *t, const char *name, double tolerance);

/* Each returns how many of its tests failed. */
int run_memory_tests(void);
int run_convert_tests(void);
int run_reduce_tests(void);
int run_merge_tests(void);
int run_update_tests(void);
int run_repeat_tests(void);
int run_sharing_tests(void);
int run_shared_memory_tests(void);
int run_event_tests(void);

/* How many GPUs there are. The device under test is the first. */
int gpu_count(void);

/* Starts this program again on that GPU, with a socket as its stdin. There it runs serve_as_peer(), which
 * returns its exit status. */
pid_t start_peer(int gpu, int *socket);
int serve_as_peer(void);
