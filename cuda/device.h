/* What the CUDA device's own files share. */
#pragma once

#include "cuda/blas.h"
#include "cuda/driver.h"
#include "cuda/kernels.h"
#include "cuda/queue.h"

/* Parts come to the GPU this many elements at a time, so that no buffer grows with the model. */
#define DSP_GPU_CHUNK (DSP_CUDA_SLOT_BYTES / sizeof(float))
#define DSP_GPU_BANKS 2
#define DSP_GPU_FLOATS (DSP_CUDA_MAX_PARTS * DSP_GPU_CHUNK)

/* In device memory. One is enough, since operations run in order. */
struct dsp_gpu_scratch {
    union {
        struct dsp_binned aligned; /* For binned parts. */
        float parts[DSP_GPU_BANKS][DSP_CUDA_MAX_PARTS][DSP_GPU_CHUNK];
        float floats[DSP_GPU_FLOATS];
        struct dsp_norms span_terms[DSP_CUDA_MAX_SPANS * DSP_CUDA_SPAN_TERMS];
    };
    double norm_terms[DSP_CUDA_NORM_TERMS];
};

struct dsp_gpu {
    struct dsp_device device;
    struct dsp_cuda_queue queue;
    struct dsp_gpu_scratch *scratch;
    cudaEvent_t bank_read[DSP_GPU_BANKS]; /* Follows the last kernel to read that bank of parts. */
    size_t pass_count;                    /* They take the banks in turn. */
    struct dsp_cuda_blas blas;            /* Open only with layers. */
    struct dsp_cuda_driver driver;        /* Loaded when memory is first shared. */
};

/* Starts an operation. */
static inline struct dsp_gpu *dsp_gpu_enter(struct dsp_device *d)
{
    struct dsp_gpu *g = DSP_OWNER_OF(d, struct dsp_gpu, device);
    dsp_cuda_queue_enter(&g->queue);
    return g;
}

/* Returns a download of up to DSP_GPU_FLOATS values, made as dsp_cuda_launch_narrow() makes them. */
struct dsp_cuda_download dsp_gpu_round(struct dsp_gpu *g, enum dsp_dtype type, bool widened,
                                       const float *from, size_t count, float scale);

/* Fails as an allocation would, if that many bytes would leave too little for cuBLAS. */
cudaError_t dsp_gpu_check_room(const struct dsp_gpu *g, size_t bytes);

/* Reports an allocation that failed. That is not a fault of the queue: the caller may go on with less. */
enum dsp_status dsp_gpu_cannot_allocate(const struct dsp_gpu *g, size_t bytes, cudaError_t status,
                                        struct dsp_error *err);

/* step.c */
void dsp_gpu_reduce(struct dsp_device *d, const struct dsp_reduce *r);
void dsp_gpu_merge(struct dsp_device *d, const struct dsp_merge *m);
void dsp_gpu_lamb_norms(struct dsp_device *d, const struct dsp_update *u, struct dsp_norms *norms);
void dsp_gpu_update(struct dsp_device *d, const struct dsp_update *u);

/* shared_memory.c */
enum dsp_status dsp_gpu_create(struct dsp_device *d, size_t bytes, struct dsp_shared_memory *out,
                               struct dsp_error *err);
enum dsp_status dsp_gpu_renew(struct dsp_device *d, struct dsp_shared_memory *m, double patience_s,
                              struct dsp_error *err);
enum dsp_status dsp_gpu_import(struct dsp_device *d, int fd, size_t size, struct dsp_shared_memory *out,
                               struct dsp_error *err);
void dsp_gpu_destroy(struct dsp_device *d, struct dsp_shared_memory *m);

/* sharing.c */
extern const struct dsp_sharing_ops dsp_gpu_sharing;

/* linear.c */
size_t dsp_gpu_linear_workspace(const struct dsp_linear *l);
void dsp_gpu_linear(struct dsp_device *d, const struct dsp_linear *l, const float *skip, float *out);
void dsp_gpu_linear_backward(struct dsp_device *d, const struct dsp_linear *l, const float *d_out,
                             float *d_in);

static inline void dsp_gpu_add_columns(struct dsp_gpu *g, const struct dsp_cuda_columns *c)
{
    DSP_CUDA_CALL(&g->queue, dsp_cuda_launch_column_sums, g->queue.stream, c, g->scratch->floats,
                  DSP_GPU_FLOATS);
}
