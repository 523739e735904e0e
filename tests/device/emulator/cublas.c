/* cuBLAS, as far as cuda/blas.c uses it. The build points that file's dlopen() and dlsym() here. A product's
 * arguments are held to the manual's column-major rules; it is then worked out by CBLAS, in its stream's
 * turn. */
#include <cublas_v2.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/blas.h"
#include "cpu/convert.h"
#include "tests/device/emulator/machine.h"
#include "tests/device/emulator/memory.h"
#include "tests/device/emulator/stream.h"

struct cublasContext {
    int gpu;
    cudaStream_t stream;
    bool has_workspace;
};

static cublasStatus_t status_of(cudaError_t status)
{
    return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

const char *cublasGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_EXECUTION_FAILED ? "emulated failure" : "emulated refusal";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    MACHINE_HOLD();
    const char *kernels;
    if (dsp_blas_load(&kernels, &(struct dsp_error){0}) != DSP_OK)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    cudaError_t status = machine_call();
    if (status == cudaSuccess) {
        *handle = dsp_duplicate(&(struct cublasContext){.gpu = machine_current_gpu()}, sizeof **handle);
        machine.live_objects++;
    }
    return status_of(status);
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    MACHINE_HOLD();
    free(handle);
    machine.live_objects--;
    return status_of(machine_call());
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId)
{
    handle->stream = streamId;
    handle->has_workspace = false;
    return status_of(machine_call());
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t workspaceSizeInBytes)
{
    if ((uintptr_t)workspace % 256 != 0 || !memory_holds(handle->gpu, workspace, workspaceSizeInBytes))
        return CUBLAS_STATUS_INVALID_VALUE;
    handle->has_workspace = true;
    return status_of(machine_call());
}

/* Column-major, as it is stored. */
struct matrix {
    const void *values;
    enum dsp_dtype type;
    size_t height, width, leading;
};

struct gemm {
    struct matrix a, b, c;
    bool a_transposed, b_transposed;
    float alpha, beta;
};

/* Returns it dense and in fp32: as a row-major matrix, that is its transpose. */
static float *gather(struct matrix m)
{
    float *dense = dsp_alloc(m.height * m.width, sizeof *dense);
    for (size_t column = 0; column < m.width; column++)
        dsp_widen(dense + column * m.height,
                  (const char *)m.values + column * m.leading * dsp_dtype_size(m.type), m.type, m.height);
    return dense;
}

static void run_gemm(const void *context)
{
    const struct gemm *g = context;
    size_t m = g->c.height, n = g->c.width, k = g->a_transposed ? g->a.height : g->a.width;
    float *a = gather(g->a), *b = gather(g->b), *product = dsp_alloc(m * n, sizeof *product);
    struct dsp_product p = {m, n, k, a, b, !g->a_transposed, !g->b_transposed, .out = product};
    for (size_t tile = 0; tile < dsp_product_tile_count(&p); tile++)
        dsp_product_run(&p, dsp_product_tile(&p, tile));
    for (size_t column = 0; column < n; column++) {
        float *c = (float *)g->c.values + column * g->c.leading;
        for (size_t row = 0; row < m; row++) /* With a beta of 0, C need not hold numbers. */
            c[row] = g->alpha * product[row * n + column] + (g->beta == 0 ? 0 : g->beta * c[row]);
    }
    free(product);
    free(b);
    free(a);
}

static struct matrix stored(const void *values, enum dsp_dtype type, bool transposed, int rows, int columns,
                            int leading)
{
    return (struct matrix){values, type, transposed ? columns : rows, transposed ? rows : columns, leading};
}

static bool is_valid(int gpu, struct matrix m)
{
    return m.leading >= m.height &&
           memory_holds(gpu, m.values, ((m.width - 1) * m.leading + m.height) * dsp_dtype_size(m.type));
}

/* The manual's conditions for the best use of tensor cores. A sliver is quick either way. */
static bool is_fast(struct matrix m)
{
    size_t size = dsp_dtype_size(m.type);
    return (uintptr_t)m.values % 16 == 0 && m.leading * size % 16 == 0 &&
           (m.height * size % 16 == 0 || m.height < 8);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m,
                            int n, int k, const void *alpha, const void *A, cudaDataType Atype, int lda,
                            const void *B, cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo)
{
    DSP_ASSERT(handle->gpu == machine_current_gpu() && handle->stream && handle->has_workspace);
    bool known = Atype == CUDA_R_32F || Atype == CUDA_R_16BF || Atype == CUDA_R_16F;
    if (!known || Btype != Atype || Ctype != CUDA_R_32F || computeType != CUBLAS_COMPUTE_32F ||
        algo != CUBLAS_GEMM_DEFAULT)
        return CUBLAS_STATUS_NOT_SUPPORTED;

    enum dsp_dtype type = Atype == CUDA_R_32F ? DSP_F32 : Atype == CUDA_R_16BF ? DSP_BF16 : DSP_F16;
    struct gemm g = {.a_transposed = transa != CUBLAS_OP_N,
                     .b_transposed = transb != CUBLAS_OP_N,
                     .alpha = *(const float *)alpha,
                     .beta = *(const float *)beta};
    g.a = stored(A, type, g.a_transposed, m, k, lda);
    g.b = stored(B, type, g.b_transposed, k, n, ldb);
    g.c = stored(C, DSP_F32, false, m, n, ldc);
    if (m <= 0 || n <= 0 || k <= 0 || !is_valid(handle->gpu, g.a) || !is_valid(handle->gpu, g.b) ||
        !is_valid(handle->gpu, g.c))
        return CUBLAS_STATUS_INVALID_VALUE;
    DSP_ASSERT(type == DSP_F32 || (is_fast(g.a) && is_fast(g.b) && is_fast(g.c)));
    return status_of(stream_call(handle->stream, run_gemm, &g, sizeof g));
}

void *dlopen(const char *file, int mode DSP_UNUSED)
{
    return strstr(file, "libcublas.so.") && !machine.lacks_cublas ? &machine : NULL;
}

char *dlerror(void)
{
    return "emulated absence";
}

void *dlsym(void *restrict handle DSP_UNUSED, const char *restrict name)
{
    static const struct {
        const char *name;
        void *function;
    } exports[] = {
        {"cublasCreate_v2", cublasCreate},       {"cublasDestroy_v2", cublasDestroy},
        {"cublasGemmEx", cublasGemmEx},          {"cublasGetStatusString", cublasGetStatusString},
        {"cublasSetStream_v2", cublasSetStream}, {"cublasSetWorkspace_v2", cublasSetWorkspace},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(exports); i++)
        if (strcmp(name, exports[i].name) == 0)
            return exports[i].function;
    return NULL;
}
