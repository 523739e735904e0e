/* The CPU device. Its memory is ordinary host memory, and its operations finish before they return. */
#pragma once

#include "common/device.h"

/* `threads` is as for dsp_pool_open(). Takes the widest SIMD level that the processor has, or the one that
 * DSPARAM_SIMD names: portable, avx2 or avx512. Naming one that it lacks fails with DSP_ERR_DEVICE.
 * Sums, norms and updates have the same bits at every level. The device has no layers. */
enum dsp_status dsp_cpu_open(unsigned threads, struct dsp_device **out, struct dsp_error *err);

/* The same at a given level (simd/kernels.h), which the processor must be able to run. */
struct dsp_simd;
enum dsp_status dsp_cpu_open_at(const struct dsp_simd *level, unsigned threads, struct dsp_device **out,
                                struct dsp_error *err);

/* The same two, for a device with layers. The first call loads OpenBLAS and changes the environment while it
 * does, so make it before starting other threads. A program that calls neither never loads OpenBLAS. */
enum dsp_status dsp_cpu_open_with_layers(unsigned threads, struct dsp_device **out, struct dsp_error *err);
enum dsp_status dsp_cpu_open_with_layers_at(const struct dsp_simd *level, unsigned threads,
                                            struct dsp_device **out, struct dsp_error *err);
