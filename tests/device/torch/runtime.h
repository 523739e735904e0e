/* As much of the CUDA runtime as PyTorch needs to keep tensors on the emulated GPUs. It is loaded before
 * PyTorch, whose calls then find it first. A call that is not here goes to the real runtime, and fails for
 * want of a driver. It runs no kernel: emulated_torch does that work on the CPU. */
#pragma once

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>

/* Notes that work on the library's buffers has been put in a stream. `what` is copied. */
void runtime_note_work(int gpu, cudaStream_t stream, const char *what);

/* Names such work that the host has not waited for, or returns NULL. */
const char *runtime_pending_work(void);
#pragma GCC visibility pop

#define MAX_GPUS 16

/* The calling thread's, among those that are visible. */
int runtime_current_gpu(void);

size_t runtime_gpu_bytes(void);
