/* The module's one export: finds a GPU, or says why there is none in words that a user can act on. */

#include "common/build_info.h"
#include "cuda/gpu.h"
#include "cuda/kernels.h"

static enum dsp_status count_visible(int *count, struct dsp_error *err)
{
    cudaError_t status = cudaGetDeviceCount(count);
    if (status == cudaSuccess)
        return DSP_OK;

    /* A missing driver is reported as an old one; only its version of 0 tells them apart. */
    int driver;
    if (status == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0)
        return dsp_fail(err, DSP_ERR_DEVICE,
                        "the NVIDIA driver supports CUDA %d.%d, and this build needs %d.0; update the driver",
                        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary)
        return dsp_fail(err, DSP_ERR_DEVICE, "no NVIDIA driver is installed");
    if (status != cudaErrorNoDevice)
        return dsp_fail(err, DSP_ERR_DEVICE, "CUDA cannot start: %s", cudaGetErrorString(status));

    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible)
        return dsp_fail(err, DSP_ERR_DEVICE, "no GPU is visible with CUDA_VISIBLE_DEVICES='%s'", visible);
    return dsp_fail(err, DSP_ERR_DEVICE, "the NVIDIA driver finds no GPU");
}

/* Refuses a GPU that is too old. It makes no context, so it is quick and takes no memory on the GPU. */
static enum dsp_status inspect(int index, struct cudaDeviceProp *gpu, struct dsp_error *err)
{
    cudaError_t status = cudaGetDeviceProperties(gpu, index);
    if (status != cudaSuccess)
        return dsp_fail(err, DSP_ERR_DEVICE, "GPU %d does not answer: %s", index, cudaGetErrorString(status));
    int architecture = 10 * gpu->major + gpu->minor;
    if (architecture < DSP_CUDA_OLDEST)
        return dsp_fail(err, DSP_ERR_DEVICE,
                        "GPU %d (%s) is too old for this build, which starts at sm_%d; "
                        "rebuild with -Dgpu_architectures=%d",
                        index, gpu->name, DSP_CUDA_OLDEST, architecture);
    return DSP_OK;
}

/* Callers take GPUs from 0 up, so the count stops at the first that would not open. */
static int count_gpus(void)
{
    int visible, usable = 0;
    struct cudaDeviceProp gpu;
    struct dsp_error ignored;
    if (count_visible(&visible, &ignored) != DSP_OK)
        return 0;
    while (usable < visible && inspect(usable, &gpu, &ignored) == DSP_OK)
        usable++;
    return usable;
}

static bool is_exclusive(int index)
{
    int mode;
    return cudaDeviceGetAttribute(&mode, cudaDevAttrComputeMode, index) == cudaSuccess &&
           mode == cudaComputeModeExclusiveProcess;
}

/* Finds out now, and not in the first step, that the GPU is taken or that no kernel suits it. `code` gets the
 * architecture of those that do. */
static enum dsp_status try_out(int index, const struct cudaDeviceProp *gpu, int *code, struct dsp_error *err)
{
    cudaError_t status = cudaSetDevice(index);
    if (status == cudaSuccess)
        status = dsp_cuda_probe_kernels(code);
    switch (status) {
    case cudaSuccess:
        return DSP_OK;
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorUnsupportedPtxVersion: /* The driver is too old to compile our PTX. */
        return dsp_fail(err, DSP_ERR_DEVICE,
                        "this build has no code for GPU %d (%s); rebuild with -Dgpu_architectures=%d%d",
                        index, gpu->name, gpu->major, gpu->minor);
    default:
        return dsp_fail(err, DSP_ERR_DEVICE, "cannot use GPU %d (%s): %s", index, gpu->name,
                        cudaGetErrorString(status));
    }
}

static enum dsp_status open_gpu(int index, struct dsp_device **out, struct dsp_error *err)
{
    int visible, code;
    struct cudaDeviceProp gpu;
    DSP_TRY(count_visible(&visible, err));
    if (index >= visible)
        return dsp_fail(err, DSP_ERR_DEVICE, "there is no GPU %d; this process sees %d, numbered from 0",
                        index, visible);
    DSP_TRY(inspect(index, &gpu, err));
    DSP_TRY(try_out(index, &gpu, &code, err));
    DSP_TRY(dsp_gpu_open(index, out, err));
    (*out)->mixes_precision = code >= 80; /* Older tensor cores lack bf16, and attention's instructions. */
    snprintf((*out)->name, sizeof(*out)->name, "cuda:%d (%.64s, sm_%d%d)", index, gpu.name, gpu.major,
             gpu.minor);
    return DSP_OK;
}

__attribute__((visibility("default"))) const struct dsp_cuda_entry dsp_cuda = {
    .version = DSP_VERSION,
    .count = count_gpus,
    .is_exclusive = is_exclusive,
    .open = open_gpu,
    .add_layers = dsp_gpu_add_layers,
};
