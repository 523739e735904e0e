/* Makes the emulated machine's calls fail, when a test in this process or in another says so. Another
 * does that with these files, in the directory that DSPARAM_EMULATED_FAULTS names:
 *     hang                 Every call waits until the file is removed.
 *     fail                 Every process that makes a call gets a sticky error.
 *     fail-once-N          The first process to use physical GPU N removes the file, and alone gets one.
 *     fail-once-N-PROGRAM  The same, for the first process of that name. */
#pragma once

#include <cuda_runtime_api.h>

#define FAULTS_NO_GPU (-1)

/* Counts a call that works on that physical GPU, and returns the status that it is to have. */
cudaError_t faults_next(int gpu);
