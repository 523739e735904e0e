#include "cuda/blas.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include "common/build_info.h"

#define QUOTE(word) #word
#define EXPANDED(macro) QUOTE(macro)
#define LIBRARY "libcublas.so." EXPANDED(CUBLAS_VER_MAJOR)

/* deploy/wheel puts this package's directory on the module's search path. */
#define PIP_PACKAGE "nvidia-cublas-cu" EXPANDED(CUBLAS_VER_MAJOR)

/* What its manual advises for Hopper. With a workspace of ours, cuBLAS allocates none, and repeats its bits.
 */
#define WORKSPACE_BYTES ((size_t)32 << 20)

static struct {
    __typeof__(cublasCreate) *create;
    __typeof__(cublasDestroy) *destroy;
    __typeof__(cublasSetStream) *set_stream;
    __typeof__(cublasSetWorkspace) *set_workspace;
    __typeof__(cublasGemmEx) *gemm;
    __typeof__(cublasGetStatusString) *status_string;
} cublas;

/* The header renames some functions, to cublasCreate_v2 and the like. */
#define FIND(field, function) (cublas.field = dlsym(library, EXPANDED(function)))

static enum dsp_status load(struct dsp_error *err)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        library = dlopen(DSP_CUDA_LIBRARIES "/" LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (library && FIND(create, cublasCreate) && FIND(destroy, cublasDestroy) &&
        FIND(set_stream, cublasSetStream) && FIND(set_workspace, cublasSetWorkspace) &&
        FIND(gemm, cublasGemmEx) && FIND(status_string, cublasGetStatusString))
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_DEVICE, "models need cuBLAS; %sput " LIBRARY " on LD_LIBRARY_PATH (%s)",
                    DSP_SELF_CONTAINED ? "run `pip install " PIP_PACKAGE "`, or " : "", dlerror());
}

static void check(struct dsp_cuda_queue *q, cublasStatus_t status, const char *function)
{
    if (status != CUBLAS_STATUS_SUCCESS)
        dsp_error_set(&q->fault, DSP_ERR_DEVICE, "GPU %d: %s (cuBLAS error %d in %s)", q->gpu,
                      cublas.status_string(status), (int)status, function);
}

/* As DSP_CUDA_CALL(). */
#define CALL(q, function, ...) \
    check(q, (q)->fault.code == DSP_OK ? cublas.function(__VA_ARGS__) : CUBLAS_STATUS_SUCCESS, #function)

enum dsp_status dsp_cuda_blas_open(struct dsp_cuda_blas *b, struct dsp_cuda_queue *q, struct dsp_error *err)
{
    *b = (struct dsp_cuda_blas){.queue = q};
    DSP_TRY(load(err));
    DSP_CUDA_CALL(q, cudaMalloc, &b->workspace, WORKSPACE_BYTES);
    CALL(q, create, &b->handle);
    CALL(q, set_stream, b->handle, q->stream); /* First, since it resets the workspace. */
    CALL(q, set_workspace, b->handle, b->workspace, WORKSPACE_BYTES);
    return dsp_cuda_queue_sync(q, err);
}

/* Failures are ignored, since no caller could act on them. */
void dsp_cuda_blas_close(struct dsp_cuda_blas *b)
{
    if (b->handle)
        (void)cublas.destroy(b->handle);
    if (b->workspace)
        (void)cudaFree(b->workspace);
}

static cublasOperation_t operation(struct dsp_cuda_factor f)
{
    return f.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/* cuBLAS is column-major, and so sees each of our matrices as its transpose. It is asked for out' = b' a'. */
void dsp_cuda_multiply(struct dsp_cuda_blas *b, const struct dsp_cuda_product *p)
{
    static const cudaDataType types[] = {
        [DSP_F32] = CUDA_R_32F, [DSP_BF16] = CUDA_R_16BF, [DSP_F16] = CUDA_R_16F};
    if (p->rows == 0)
        return;
    DSP_ASSERT((p->rows | p->columns | p->depth | p->a.stride | p->b.stride) <= INT32_MAX);
    const float alpha = 1, beta = p->add ? 1 : 0;
    CALL(b->queue, gemm, b->handle, operation(p->b), operation(p->a), (int)p->columns, (int)p->rows,
         (int)p->depth, &alpha, p->b.values, types[p->type], (int)p->b.stride, p->a.values, types[p->type],
         (int)p->a.stride, &beta, p->out, CUDA_R_32F, (int)p->columns, CUBLAS_COMPUTE_32F,
         CUBLAS_GEMM_DEFAULT);
}
