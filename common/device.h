/* A device: somewhere to keep vectors and do arithmetic on them. cpu/ and cuda/ each implement one.
 *
 * One thread at a time may use a device, though not always the same thread. Operations that return nothing
 * may only enqueue their work. They run in order, and the memory that they read or write stays borrowed until
 * sync(), which reports the first fault. Their argument structs and arrays are free again on return. With
 * pinned host memory, upload(), download(), download_as() and a reduce() without a norm never wait.
 *
 * A GPU's fault may be sticky: CUDA then fails every later call of the process, and only a new process can
 * use the GPU again. Nothing tells the two kinds apart, so never discard a fault. All memory can still be
 * released after one, and the device closed.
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
    DSP_Q8 = 4,     /* No device takes these two: see cpu/quantize.h. */
    DSP_Q4 = 5,
};

#define DSP_QUANTIZED_BLOCK 64 /* So many values share a scale. */

static inline bool dsp_dtype_is_quantized(enum dsp_dtype type)
{
    return type == DSP_Q8 || type == DSP_Q4;
}

/* A sum that does not depend on the order of its terms; see binned.h. All zero is the sum of none. */
struct __attribute__((aligned(16))) dsp_binned {
    int64_t high, low;
};

/* A quantized element counts as one byte. */
static inline size_t dsp_dtype_size(enum dsp_dtype type)
{
    return type == DSP_BINNED ? sizeof(struct dsp_binned) : type == DSP_F32 ? 4 : type <= DSP_F16 ? 2 : 1;
}

static inline size_t dsp_dtype_bytes(enum dsp_dtype type, size_t count)
{
    if (!dsp_dtype_is_quantized(type))
        return count * dsp_dtype_size(type);
    return 2 * ((count + DSP_QUANTIZED_BLOCK - 1) / DSP_QUANTIZED_BLOCK) +
           (type == DSP_Q4 ? (count + 1) / 2 : count);
}

static inline const char *dsp_dtype_name(enum dsp_dtype type)
{
    static const char *const names[] = {"fp32", "bf16", "fp16", "binned", "8-bit", "4-bit"};
    return names[type];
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

/* What a struct dsp_shared_memory holds. Each of the last three states adds to the one before it. */
enum dsp_shared_state {
    DSP_SHARED_EMPTY,
    DSP_SHARED_PRIVATE,  /* Ordinary memory, on a GPU that cannot share any. */
    DSP_SHARED_RESERVED, /* An address. */
    DSP_SHARED_HELD,     /* A handle of physical memory. */
    DSP_SHARED_MAPPED,   /* That memory at that address. */
};

/* Device memory that the other processes of its host can map. It lasts while any of them has it mapped or has
 * a copy of its descriptor, as a forked child does. All zero is empty. */
struct dsp_shared_memory {
    void *memory;
    size_t size;
    int fd; /* Owned; send it over a Unix socket. It is -1 if the memory was imported, or cannot be shared. */
    enum dsp_shared_state state; /* These two are for the device. */
    unsigned long long handle;
};

struct dsp_device;
struct dsp_device_event;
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
    /* A download of `count` values that multiplies each by `scale` in fp32, rounds it to `type`, and stores
     * it as that. But for a NaN's payload, the bits are those of dsp_narrow(). */
    void (*download_as)(struct dsp_device *d, void *host, enum dsp_dtype type, const float *from,
                        size_t count, float scale);
    void (*reduce)(struct dsp_device *d, const struct dsp_reduce *args);
    void (*merge)(struct dsp_device *d, const struct dsp_merge *args);
    /* Lamb's first pass over an update: it changes moments only. `norms` is host, with one for each span.
     * Spans of other kinds are left alone, and get zeros. */
    void (*lamb_norms)(struct dsp_device *d, const struct dsp_update *args, struct dsp_norms *norms);
    void (*update)(struct dsp_device *d, const struct dsp_update *args);
    enum dsp_status (*sync)(struct dsp_device *d, struct dsp_error *err);
    /* These two are NULL for a device whose operations have finished when they return.
     *
     * record() marks the work that is enqueued so far, and does not wait for it. After a fault it acts as
     * sync() does, and `*out` is NULL. Every event must be given to wait() before the device is closed. */
    enum dsp_status (*record)(struct dsp_device *d, struct dsp_device_event **out, struct dsp_error *err);
    /* Sleeps until that work is done, so that what it borrowed is free again, and releases the event, even if
     * it reports a fault. Any thread may call this, while another goes on using the device. */
    enum dsp_status (*wait)(struct dsp_device *d, struct dsp_device_event *event, struct dsp_error *err);
    void (*close)(struct dsp_device *d);
};

/* For a device with memory of its own: ways to move vectors with no copy through the host's buffers. A
 * refusal by pin() or import() leaves no fault behind, so a caller can fall back on a slower way. If its
 * cause was a sticky fault, the next sync() reports that. */
struct dsp_sharing_ops {
    /* Lets the device reach host memory directly. Unpin it, by the same address, before it is unmapped. Any
     * thread may pin, while another goes on using the device. */
    enum dsp_status (*pin)(struct dsp_device *d, void *host, size_t bytes, struct dsp_error *err);
    void (*unpin)(struct dsp_device *d, void *host); /* Waits for the work that is enqueued. */

    /* Makes zeroed memory, and ends as sync() does. Its size is `bytes` rounded up to the GPU's granularity.
     * If the GPU or its driver cannot share memory, as under WSL, it is as alloc() gives it, and has no
     * descriptor. A failure leaves `*out` empty. */
    enum dsp_status (*create)(struct dsp_device *d, size_t bytes, struct dsp_shared_memory *out,
                              struct dsp_error *err);
    /* Puts new memory with the same values at the same address, and gives it a new descriptor, so that no
     * process that had the old memory reaches it. The values wait on the host, so the GPU needs no room for
     * both, if the others let go of the old memory within `patience_s`. It ends as sync() does, and does
     * nothing to memory without a descriptor. After a failure, only destroy() is allowed. */
    enum dsp_status (*renew)(struct dsp_device *d, struct dsp_shared_memory *m, double patience_s,
                             struct dsp_error *err);
    /* Makes what another process created device memory here too, any number of times. `fd` is borrowed, and
     * `size` is the creator's. The memory stays until destroy(), whatever becomes of its creator. It fails,
     * and leaves `*out` empty, if this GPU has no peer access to that one. Nothing orders the two processes'
     * work: one must sync() before it lets the other go on. */
    enum dsp_status (*import)(struct dsp_device *d, int fd, size_t size, struct dsp_shared_memory *out,
                              struct dsp_error *err);
    /* Waits for the work that is enqueued, and leaves `m` empty. It takes an empty one too. */
    void (*destroy)(struct dsp_device *d, struct dsp_shared_memory *m);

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
    /* True if only one process at a time may use that GPU. Like count(), it makes no context. */
    bool (*is_exclusive)(int index);
    enum dsp_status (*open)(int index, struct dsp_device **out, struct dsp_error *err);
    enum dsp_status (*add_layers)(struct dsp_device *d, struct dsp_error *err); /* Only this loads cuBLAS. */
};
#define DSP_CUDA_ENTRY "dsp_cuda"
enum dsp_status dsp_cuda_load(const struct dsp_cuda_entry **out, struct dsp_error *err);

struct dsp_device_request {
    const char *choice; /* As users write it: auto, cpu, cuda, cuda:N or auto:N. */
    unsigned threads;   /* For the CPU; 0 means every core that the process may use. */
    bool needs_layers;
    bool shares_gpu; /* A worker needs the same GPU, so "auto" leaves one in exclusive-process mode alone. */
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

/* True if any of those is in exclusive-process compute mode. It makes no context, and so takes none of them.
 */
bool dsp_device_gpus_are_exclusive(void);
