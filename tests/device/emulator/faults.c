/* A test in another process gives its orders by creating files in the directory DSPARAM_EMULATED_FAULTS. */
#include "tests/device/emulator/faults.h"

#include "common/base.h"
#include "tests/device/emulator/machine.h"

static bool exists(const char *directory, const char *name)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory, name);
    return access(path, F_OK) == 0;
}

/* Only one process can unlink a file. */
static bool takes_failure(const char *directory, int gpu)
{
    DSP_AUTOFREE char *for_any = dsp_format("%s/fail-once-%d", directory, gpu);
    DSP_AUTOFREE char *for_us = dsp_format("%s-%s", for_any, program_invocation_short_name);
    return unlink(for_us) == 0 || unlink(for_any) == 0;
}

cudaError_t faults_next(int gpu)
{
    MACHINE_HOLD();
    const char *directory = getenv("DSPARAM_EMULATED_FAULTS");
    if (directory && machine.sticky_error == cudaSuccess) {
        while (exists(directory, "hang"))
            usleep(10000);
        if (exists(directory, "fail") || (gpu != FAULTS_NO_GPU && takes_failure(directory, gpu)))
            machine.sticky_error = cudaErrorUnknown;
    }
    if (machine.sticky_error != cudaSuccess)
        return machine.sticky_error;
    if (--machine.calls_to_failure != 0)
        return cudaSuccess;
    if (machine.failure_sticks)
        machine.sticky_error = cudaErrorUnknown;
    return cudaErrorUnknown;
}
