/* A device: somewhere to keep vectors and do arithmetic on them. cpu/ and cuda/ each implement one.
 *
 * One thread at a time may use a device, though not always the same thread. Operations that return nothing
 * may only enqueue their work. They run in order, and the memory that they read or write stays borrowed until
 * sync(), which reports the first fault. Their argument structs and arrays are free again on return.
 *
 * A pointer is to device memory unless it is marked "host". Any count is allowed, and any alignment that
 * suits the element type. Results depend on the arguments alone: never on timing or on the number of threads.
 *
 * One marked "anywhere" is to host memory or to device memory, which may be another process's: the device
 * finds out which. A host vector must be pinned either wholly or not at all.
 */
#pragma once

#include "common/error.h"

/* The element type of a vector on its way to or from a device. The values travel between processes.
 * Rounding to one is to nearest, ties to even; what is too large becomes infinite, and a NaN stays a NaN. */
enum dsp_dtype {
    DSP_F32 = 0,
    DSP_BF16 = 1,
    DSP_F16 = 2,
    DSP_BINNED = 3, /* Only for a part of a merge. */
};

/* A sum that does not depend on the order of its terms; see binned.h. All zero is the sum of none. */
struct __attribute__((aligned(16))) dsp_binned {
    int64_t high, low;
};

static inline size_t dsp_dtype_size(enum dsp_dtype type)
{
    return type == DSP_BINNED ? sizeof(struct dsp_binned) : type == DSP_F32 ? 4 : 2;
}

static inline const char *dsp_dtype_name(enum dsp_dtype type)
{
    return type == DSP_F32 ? "fp32" : type == DSP_BF16 ? "bf16" : type == DSP_F16 ? "fp16" : "binned";
}

/* One worker's contribution to a sum. */
struct dsp_part {
    const void *values; /* Anywhere. */
    enum dsp_dtype type;
    float scale; /* 1 for a part that is a sum; its weight for one that is a mean. */
};

/* sum = (accumulate ? sum : 0) + scale * values of each part in turn, in fp32 and in one pass. */
struct dsp_reduce {
    float *sum;
    size_t count;
    bool accumulate;
    const struct dsp_part *parts;
    size_t part_count;    /* May be 0. */
    double *squared_norm; /* Host, or NULL. Of the new sum; not finite exactly if some element is not. */
};

/* bins = (accumulate ? bins : 0) + each part, which is DSP_F32 or DSP_BINNED, and whose scale is not used. */
struct dsp_merge {
    struct dsp_binned *bins;
    size_t count;
    bool accumulate;
    const struct dsp_part *parts;
    size_t part_count; /* May be 0. */
    float *sum;        /* NULL, or else it gets the new bins' values. */
};

enum dsp_rule_kind {
    DSP_RULE_KEEP,     /* p stays, and neither the sum nor a moment is read. */
    DSP_RULE_SGD,      /* d = g; no moments. */
    DSP_RULE_MOMENTUM, /* m = beta1 m + gain1 g; d = m. */
    DSP_RULE_NESTEROV, /* m likewise; d = g + lookahead m. */
    DSP_RULE_ADAM,     /* m likewise; v = beta2 v + gain2 g g; d = m / (unbias2 sqrt(v) + epsilon). */
    DSP_RULE_LION,     /* d = sign(beta1 m + gain1 g), which is 0 at 0; then m = beta2 m + gain2 g. */
    DSP_RULE_ADAGRAD,  /* m = m + g g; d = g / (sqrt(m + floor2) + epsilon). */
    /* Two passes. lamb_norms() moves m and v as Adam does. update() reads them, and not the sum:
     * d = m / (sqrt(v + floor2) + epsilon) + decay p. */
    DSP_RULE_LAMB,
};

/* One step of an optimizer, with all that is the same for every element worked out beforehand.
 * With g = scale * sum + l2 * p, and d as the kind says: p = shrink * p - rate * d. */
struct dsp_rule {
    enum dsp_rule_kind kind;
    float l2, shrink, rate, decay;
    float beta1, gain1, lookahead;
    float beta2, gain2, unbias2, floor2, epsilon;
};

struct dsp_span {
    size_t offset, count;
    struct dsp_rule rule;
};

/* Applies each span's rule to its part of some parallel vectors. Nothing outside the spans is touched. */
struct dsp_update {
    float *params;
    float *moment1, *moment2; /* m and v; NULL if no rule uses them. */
    const float *sum;
    float scale; /* The divisor and the clip factor in one. */
    const struct dsp_span *spans;
    size_t span_count;
    float *const *copies; /* Vectors anywhere, laid out like `params`, that get the spans' new values. */
    size_t copy_count;
    enum dsp_dtype copy_type; /* The copies are fp32, but of values rounded to this. */
    float *average;           /* NULL, or else in every span: average += average_gain * (new p - average). */
    float average_gain;
};

/* The squared norms of a span's p and d, from which Lamb takes its rate. */
struct dsp_norms {
    double params, direction;
};

/* Names an allocation to the other processes of its host. It is plain bytes, to send as they are. */
struct dsp_memory_handle {
    unsigned char bytes[64];
};

struct dsp_device;
struct dsp_layer_ops;

struct dsp_device_ops {
    /* The memory is zeroed, and aligned to 64 bytes or more. */
    enum dsp_status (*alloc)(struct dsp_device *d, size_t bytes, void **out, struct dsp_error *err);
    void (*release)(struct dsp_device *d, void *memory); /* Takes NULL. */
    /* The values of what alloc() gave are no longer needed, so the system may have its pages until they are
     * next written. It is NULL for a device that cannot do that. */
    void (*discard)(struct dsp_device *d, void *memory, size_t bytes);
    void (*upload)(struct dsp_device *d, void *to, const void *host, size_t bytes);
    void (*download)(struct dsp_device *d, void *host, const void *from, size_t bytes);
    void (*copy)(struct dsp_device *d, void *to, const void *from, size_t bytes);
    /* A download of `count` values that rounds each to `type`, and stores it as that. */
    void (*download_as)(struct dsp_device *d, void *host, enum dsp_dtype type, const float *from,
                        size_t count);
    void (*reduce)(struct dsp_device *d, const struct dsp_reduce *args);
    void (*merge)(struct dsp_device *d, const struct dsp_merge *args);
    /* Lamb's first pass over an update: it changes moments only. `norms` is host, with one for each span.
     * Spans of other kinds are left alone, and get zeros. */
    void (*lamb_norms)(struct dsp_device *d, const struct dsp_update *args, struct dsp_norms *norms);
    void (*update)(struct dsp_device *d, const struct dsp_update *args);
    enum dsp_status (*sync)(struct dsp_device *d, struct dsp_error *err);
    void (*close)(struct dsp_device *d);
};

/* For a device with memory of its own: ways to move vectors with no copy through the host's buffers. A
 * failure of these does the device no harm, so a caller can fall back on a slower way. */
struct dsp_sharing_ops {
    /* Lets the device reach host memory directly. Unpin it, by the same address, before it is unmapped. */
    enum dsp_status (*pin)(struct dsp_device *d, void *host, size_t bytes, struct dsp_error *err);
    void (*unpin)(struct dsp_device *d, void *host); /* Waits for the work that is enqueued. */

    /* `memory` is what alloc() gave; release it only once the others have detached. They may also reach its
     * neighbours in a page of 2 MiB, unless its size is a multiple of that. */
    enum dsp_status (*share)(struct dsp_device *d, void *memory, struct dsp_memory_handle *out,
                             struct dsp_error *err);
    /* Makes another process's allocation device memory here too. The handle does not say how large it is.
     * Nothing orders the two processes' work: one must sync() before it lets the other go on. */
    enum dsp_status (*attach)(struct dsp_device *d, const struct dsp_memory_handle *handle, void **out,
                              struct dsp_error *err);
    void (*detach)(struct dsp_device *d, void *memory); /* Waits likewise. */

    /* Makes it the calling thread's GPU, for another library's sake. Any thread may call this at any time. */
    void (*bind)(const struct dsp_device *d);
};

/* The head of each implementation's own struct. */
struct dsp_device {
    const struct dsp_device_ops *ops;
    const struct dsp_layer_ops *layers;    /* What models are made of (layers.h); NULL if it runs none. */
    const struct dsp_sharing_ops *sharing; /* NULL exactly if its memory is the host's. */
    uint32_t gpu;                          /* 1 + its CUDA index; 0 for the CPU. */
    bool mixes_precision;                  /* Its layers take a `precision` other than DSP_F32. */
    char name[128];                        /* For the log: "cpu (avx2, 4 threads)". */
};

/* What the CUDA module exports, under the name DSP_CUDA_ENTRY. It is built from the same tree as its loader.
 */
struct dsp_cuda_entry {
    const char *version; /* DSP_VERSION. */
    int (*count)(void);  /* Of usable GPUs; 0 on any fault. */
    enum dsp_status (*open)(int index, struct dsp_device **out, struct dsp_error *err);
    enum dsp_status (*add_layers)(struct dsp_device *d, struct dsp_error *err); /* Only this loads cuBLAS. */
};
#define DSP_CUDA_ENTRY "dsp_cuda"
enum dsp_status dsp_cuda_load(const struct dsp_cuda_entry **out, struct dsp_error *err);

struct dsp_device_request {
    const char *choice; /* As users write it: auto, cpu, cuda or cuda:N. */
    unsigned threads;   /* For the CPU; 0 means every core that the process may use. */
    bool needs_layers;
    enum dsp_status (*open_cpu)(unsigned threads, struct dsp_device **out, struct dsp_error *err);
};

/* Opens the chosen device and logs which it is. "auto" is "cuda", or else says why it takes the CPU. "cuda"
 * is the first GPU, except that Slurm's tasks on a node take those that they see in turn. */
enum dsp_status dsp_device_open(const struct dsp_device_request *request, struct dsp_device **out,
                                struct dsp_error *err);

/* Opens a GPU without layers, and logs nothing. */
enum dsp_status dsp_device_open_gpu(uint32_t index, struct dsp_device **out, struct dsp_error *err);

/* How many GPUs dsp_device_open() could choose from. */
int dsp_device_gpu_count(void);
