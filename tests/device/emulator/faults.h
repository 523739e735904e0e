/* Makes the emulated machine's calls fail, when a test in this process or in another says so. */
#pragma once

#include <cuda_runtime_api.h>

#define FAULTS_NO_GPU (-1)

/* Counts a call that works on that physical GPU, and returns the status that it is to have. */
cudaError_t faults_next(int gpu);
