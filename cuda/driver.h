/* The driver's calls for virtual memory, which the runtime does not wrap. They are fetched through the
 * runtime, so that the module loads on a machine without the driver. */
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

struct dsp_cuda_driver {
    PFN_cuDeviceGet_v2000 device;
    PFN_cuDeviceGetAttribute_v2000 attribute;
    PFN_cuMemGetAllocationGranularity_v10020 granularity;
    PFN_cuMemAddressReserve_v10020 reserve;
    PFN_cuMemAddressFree_v10020 unreserve;
    PFN_cuMemCreate_v10020 create;
    PFN_cuMemRelease_v10020 release;
    PFN_cuMemMap_v10020 map;
    PFN_cuMemUnmap_v10020 unmap;
    PFN_cuMemSetAccess_v10020 set_access;
    PFN_cuMemExportToShareableHandle_v10020 export_handle;
    PFN_cuMemImportFromShareableHandle_v10020 import_handle;
};

/* Fills a zeroed `driver`, wholly or not at all. It does nothing to one that is filled. */
cudaError_t dsp_cuda_driver_load(struct dsp_cuda_driver *driver);

/* The driver and the runtime give their errors the same numbers. */
static inline cudaError_t dsp_cuda_status(CUresult result)
{
    return (cudaError_t)result;
}
