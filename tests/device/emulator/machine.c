/* The runtime's calls about GPUs. */
#include "tests/device/emulator/machine.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"

struct machine machine = {
    .driver_version = CUDART_VERSION,
    .gpu_count = 1,
    .architectures = {DSP_CUDA_OLDEST, DSP_CUDA_OLDEST},
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static _Thread_local int current_gpu;

/* For the tests that have the machine in another process. */
__attribute__((constructor)) static void read_environment(void)
{
    const char *gpus = getenv("DSPARAM_EMULATED_GPUS"), *megabytes = getenv("DSPARAM_EMULATED_MIB");
    machine.quirk = getenv("DSPARAM_EMULATED_QUIRK");
    if (gpus)
        machine.gpu_count = (int)strtol(gpus, NULL, 10);
    if (megabytes)
        machine.memory_bytes = strtoul(megabytes, NULL, 10) << 20;
    DSP_ASSERT(machine.gpu_count <= (int)DSP_COUNT_OF(machine.architectures));
}

int machine_hold(void)
{
    return pthread_mutex_lock(&lock);
}

void machine_let_go(const int *held DSP_UNUSED)
{
    pthread_mutex_unlock(&lock);
}

bool machine_has_quirk(const char *name)
{
    return machine.quirk && strstr(machine.quirk, name);
}

int machine_current_gpu(void)
{
    return current_gpu;
}

/* A test in another process makes the GPU hang, or fail, by creating a file of that name in a directory. */
static bool is_told_to(const char *fault)
{
    const char *directory = getenv("DSPARAM_EMULATED_FAULTS");
    DSP_AUTOFREE char *path = NULL;
    return directory && asprintf(&path, "%s/%s", directory, fault) > 0 && access(path, F_OK) == 0;
}

cudaError_t machine_call(void)
{
    MACHINE_HOLD();
    while (is_told_to("hang"))
        usleep(10000);
    if (is_told_to("fail"))
        return cudaErrorUnknown;
    return --machine.calls_to_failure == 0 ? cudaErrorUnknown : cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorMemoryAllocation ? "out of memory" : "emulated failure";
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = machine.driver_version;
    return machine_call();
}

cudaError_t cudaGetDeviceCount(int *count)
{
    if (machine.driver_version < CUDART_VERSION)
        return cudaErrorInsufficientDriver;
    if (machine.gpu_count == 0)
        return cudaErrorNoDevice;
    *count = machine.gpu_count;
    return machine_call();
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    DSP_ASSERT(device < machine.gpu_count);
    int architecture = machine.architectures[device];
    *prop = (struct cudaDeviceProp){
        .name = "emulated on the CPU", .major = architecture / 10, .minor = architecture % 10};
    return machine_call();
}

cudaError_t cudaSetDevice(int device)
{
    DSP_ASSERT(device < machine.gpu_count);
    current_gpu = device;
    return machine_call();
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func DSP_UNUSED)
{
    attr->ptxVersion = machine.architectures[current_gpu];
    bool lacking = machine.architectures[current_gpu] == machine.lacking_code;
    return lacking ? cudaErrorNoKernelImageForDevice : machine_call();
}
