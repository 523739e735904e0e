#include "cuda/driver.h"

#include "common/base.h"

/* Each call has the signature in driver.h at this version of CUDA. */
#define SIGNATURES 11000

static cudaError_t find(const char *name, void **out)
{
    /* The older call asks for the runtime's own version, which an older driver of that series refuses. */
#if CUDART_VERSION >= 12050
    return cudaGetDriverEntryPointByVersion(name, out, SIGNATURES, cudaEnableDefault, NULL);
#elif CUDART_VERSION >= 12000
    return cudaGetDriverEntryPoint(name, out, cudaEnableDefault, NULL);
#else
    return cudaGetDriverEntryPoint(name, out, cudaEnableDefault);
#endif
}

cudaError_t dsp_cuda_driver_load(struct dsp_cuda_driver *driver)
{
    if (driver->device)
        return cudaSuccess;
    struct dsp_cuda_driver found;
    const struct {
        const char *name;
        void *slot;
    } calls[] = {
        {"cuDeviceGet", &found.device},
        {"cuDeviceGetAttribute", &found.attribute},
        {"cuMemGetAllocationGranularity", &found.granularity},
        {"cuMemAddressReserve", &found.reserve},
        {"cuMemAddressFree", &found.unreserve},
        {"cuMemCreate", &found.create},
        {"cuMemRelease", &found.release},
        {"cuMemMap", &found.map},
        {"cuMemUnmap", &found.unmap},
        {"cuMemSetAccess", &found.set_access},
        {"cuMemExportToShareableHandle", &found.export_handle},
        {"cuMemImportFromShareableHandle", &found.import_handle},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(calls); i++) {
        void *function = NULL;
        cudaError_t status = find(calls[i].name, &function);
        if (status != cudaSuccess)
            return status;
        if (!function)
            return cudaErrorNotSupported;
        memcpy(calls[i].slot, &function, sizeof function);
    }
    *driver = found;
    return cudaSuccess;
}
