/* The runtime's calls about GPUs. */
#include "tests/device/emulator/machine.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>

#include "common/base.h"
#include "tests/device/emulator/faults.h"

struct machine machine = {.driver_version = CUDART_VERSION, .gpu_count = 1};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static _Thread_local int current_gpu;

/* For the tests that have the machine in another process. */
__attribute__((constructor)) static void read_environment(void)
{
    const char *gpus = getenv("DSPARAM_EMULATED_GPUS"), *megabytes = getenv("DSPARAM_EMULATED_MIB");
    const char *directory = getenv("DSPARAM_EMULATED_MACHINE");
    machine.quirk = getenv("DSPARAM_EMULATED_QUIRK");
    machine.directory = directory && *directory ? directory : NULL;
    if (gpus)
        machine.gpu_count = (int)strtol(gpus, NULL, 10);
    if (megabytes)
        machine.memory_bytes = strtoul(megabytes, NULL, 10) << 20;
    DSP_ASSERT(machine.gpu_count >= 0 && machine.gpu_count <= MACHINE_MAX_GPUS);
    for (int gpu = 0; gpu < MACHINE_MAX_GPUS; gpu++)
        machine.architectures[gpu] = DSP_CUDA_OLDEST;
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

/* CUDA takes the indices up to the first that names no GPU, and none at all if one is repeated. */
static int read_indices(const char *list, int *indices)
{
    bool seen[MACHINE_MAX_GPUS] = {0};
    int count = 0;
    for (const char *at = list; at;) {
        char *end;
        long gpu = strtol(at, &end, 10);
        if (end == at || gpu < 0 || gpu >= machine.gpu_count)
            break;
        if (seen[gpu])
            return 0;
        seen[gpu] = true;
        indices[count++] = (int)gpu;
        const char *comma = strchr(end, ',');
        at = comma ? comma + 1 : NULL;
    }
    return count;
}

/* CUDA reads the variable once, at its first call. */
static int visible_count(void)
{
    MACHINE_HOLD();
    if (!machine.started) {
        const char *list = getenv("CUDA_VISIBLE_DEVICES");
        for (int gpu = 0; gpu < machine.gpu_count; gpu++)
            machine.visible[gpu] = gpu;
        machine.visible_count = list ? read_indices(list, machine.visible) : machine.gpu_count;
        machine.started = true;
    }
    return machine.visible_count;
}

int machine_physical_gpu(int device)
{
    return device >= 0 && device < visible_count() ? machine.visible[device] : -1;
}

/* In exclusive mode, the process that has a GPU keeps a file locked until it ends. */
static bool make_context(int gpu)
{
    if (machine.directory && machine_has_quirk("exclusive")) {
        DSP_AUTOFREE char *path = dsp_format("%s/context-%d", machine.directory, gpu);
        int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        DSP_ASSERT(file >= 0);
        if (flock(file, LOCK_EX | LOCK_NB) != 0) {
            close(file);
            return false;
        }
    }
    machine.has_context[gpu] = true;
    return true;
}

cudaError_t machine_call(void)
{
    MACHINE_HOLD();
    int gpu = machine_physical_gpu(current_gpu);
    if (gpu < 0)
        return cudaErrorNoDevice;
    return machine.has_context[gpu] || make_context(gpu) ? faults_next(gpu) : cudaErrorDevicesUnavailable;
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorDevicesUnavailable:
        return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorPeerAccessUnsupported:
        return "peer access is not supported between these two devices";
    default:
        return "emulated failure";
    }
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = machine.driver_version;
    return faults_next(FAULTS_NO_GPU);
}

cudaError_t cudaGetDeviceCount(int *count)
{
    if (machine.driver_version < CUDART_VERSION)
        return cudaErrorInsufficientDriver;
    *count = visible_count();
    return *count > 0 ? faults_next(FAULTS_NO_GPU) : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    int gpu = machine_physical_gpu(device);
    DSP_ASSERT(gpu >= 0);
    int architecture = machine.architectures[gpu];
    *prop = (struct cudaDeviceProp){
        .name = "emulated on the CPU", .major = architecture / 10, .minor = architecture % 10};
    return faults_next(FAULTS_NO_GPU);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
    DSP_ASSERT(attr == cudaDevAttrComputeMode);
    if (machine_physical_gpu(device) < 0)
        return cudaErrorInvalidDevice;
    *value = machine_has_quirk("exclusive") ? cudaComputeModeExclusiveProcess : cudaComputeModeDefault;
    return faults_next(FAULTS_NO_GPU);
}

cudaError_t cudaSetDevice(int device)
{
    DSP_ASSERT(machine_physical_gpu(device) >= 0);
    current_gpu = device;
    return machine_call();
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func DSP_UNUSED)
{
    attr->ptxVersion = machine.architectures[machine_physical_gpu(current_gpu)];
    return attr->ptxVersion == machine.lacking_code ? cudaErrorNoKernelImageForDevice : machine_call();
}
