/* The calls about the GPUs themselves, and about kernels. */
#include <dlfcn.h>

#include "common/base.h"
#include "tests/device/torch/runtime.h"

#define EXPORTED __attribute__((visibility("default")))

static _Thread_local int current_gpu;

int runtime_current_gpu(void)
{
    return current_gpu;
}

static long setting(const char *name, long otherwise)
{
    const char *value = getenv(name);
    return value ? strtol(value, NULL, 10) : otherwise;
}

size_t runtime_gpu_bytes(void)
{
    return (size_t)setting("DSPARAM_EMULATED_MIB", 16 << 10) << 20;
}

/* As in CUDA, the list ends at the first entry that names no GPU. */
static int count_visible(void)
{
    long gpus = getenv("DSPARAM_EMULATED_TORCH") ? setting("DSPARAM_EMULATED_GPUS", 1) : 0;
    DSP_ASSERT(gpus <= MAX_GPUS);
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list)
        return (int)gpus;
    int count = 0;
    for (char *end; count < gpus; list = end + (*end == ','), count++) {
        long index = strtol(list, &end, 10);
        if (end == list || index < 0 || index >= gpus)
            break;
    }
    return count;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = count_visible();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = current_gpu;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    if (device < 0 || device >= count_visible())
        return cudaErrorInvalidDevice;
    current_gpu = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device DSP_UNUSED)
{
    *prop = (struct cudaDeviceProp){.name = "emulated on the CPU",
                                    .major = 8,
                                    .totalGlobalMem = runtime_gpu_bytes(),
                                    .multiProcessorCount = 1,
                                    .maxThreadsPerMultiProcessor = 2048,
                                    .warpSize = 32};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr DSP_UNUSED, int device DSP_UNUSED)
{
    *value = 0;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = CUDART_VERSION;
    return cudaSuccess;
}

/* Each call returns its own failure, so none is left to ask for. */
cudaError_t cudaGetLastError(void)
{
    return cudaSuccess;
}

cudaError_t cudaPeekAtLastError(void)
{
    return cudaSuccess;
}

/* The driver's part. Every GPU always has its context. */

EXPORTED int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active);
int cuDevicePrimaryCtxGetState(int device DSP_UNUSED, unsigned *flags, int *active)
{
    *flags = 0;
    *active = 1;
    return 0;
}

EXPORTED int cuCtxGetCurrent(void **context);
int cuCtxGetCurrent(void **context)
{
    *context = &current_gpu;
    return 0;
}

/* Only a real runtime asks this, such as the one in the real CUDA module. To that the driver is too old. */
EXPORTED int cuDriverGetVersion(int *version);
int cuDriverGetVersion(int *version)
{
    *version = 11000;
    return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned cudaVersion DSP_UNUSED,
                                             unsigned long long flags DSP_UNUSED,
                                             enum cudaDriverEntryPointQueryResult *driverStatus)
{
    *funcPtr = dlsym(RTLD_DEFAULT, symbol);
    if (driverStatus)
        *driverStatus = *funcPtr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

/* Every launch by <<<...>>> begins here. PyTorch does not check each one, so a failure could go unseen. */
EXPORTED unsigned __cudaPushCallConfiguration(void);
unsigned __cudaPushCallConfiguration(void)
{
    fputs("PyTorch has launched a kernel that tests/device/torch does not emulate\n", stderr);
    abort();
}
