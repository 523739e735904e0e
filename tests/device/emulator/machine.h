/* The emulated machine. The files beside this implement on it the part of the CUDA
 * runtime, of the driver and of cuBLAS that cuda/ uses. Threads take turns at it.
 *
 * They do as little as CUDA promises: work stays in its stream until something waits for it, new memory is
 * full of NaNs, and the host cannot touch it. What real CUDA would do slowly or by luck stops the process: a
 * wait that spins, a copy of pageable memory, a 16-bit product that is not aligned for tensor cores, work for
 * a GPU that is not the calling thread's current one.
 *
 * The environment describes the machine:
 *     DSPARAM_EMULATED_GPUS     How many GPUs there are; 1 by default.
 *     DSPARAM_EMULATED_MIB      The memory of each; 16 GiB by default.
 *     DSPARAM_EMULATED_MACHINE  A directory, which must exist. Processes that name the same one share the
 * GPUs. Memory that they share counts once, until none of them has it. DSPARAM_FIBER_ORDER       With
 * "reverse", the warps run in the other order. DSPARAM_EMULATED_QUIRK    Any of these, with commas between:
 *         no-vmm                    Memory cannot be shared, as under WSL.
 *         no-ipc, no-peer           No memory can be imported; or none of another GPU's.
 *         isolated                  Nor can that of an unseen GPU, as under Slurm's --gpus-per-task.
 *         wrong-ipc                 An import leads to other memory.
 *         lost-writes               The creator never sees an importer's writes, as with a broken IOMMU.
 *         exclusive                 A second process cannot make a context on a GPU.
 *         no-rdma                   The GPUs lack GPUDirect RDMA.
 *         no-pinning, no-downloads  Those calls fail.
 *         open-memory               The host may touch device memory, as PyTorch's CPU kernels must.
 *         lossy-ucx, locked-ucx, mute-ucx   These are for tests/proto/fake_ucx.c. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>

#define MACHINE_MAX_GPUS 16

/* For tests to change and inspect. It starts with a current driver and one suitable GPU. Its GPUs are the
 * physical ones, and the runtime's calls take their numbers among those in CUDA_VISIBLE_DEVICES. */
struct machine {
    int driver_version; /* As cudaDriverGetVersion() gives it; 0 for no driver. */
    int gpu_count;
    int architectures[MACHINE_MAX_GPUS]; /* 90 for sm_90. */
    int lacking_code;                    /* An architecture for which there are no kernels. */
    long calls_to_failure;               /* Counts down; the call that takes it to 0 fails. */
    bool failure_sticks;                 /* That failure is a sticky error. */
    cudaError_t sticky_error; /* Once it is set, every call returns it, and no more work is done. */
    long live_objects;        /* Allocations, streams, events and the like. */
    size_t memory_bytes;      /* Of each GPU; 0 for 16 GiB. */
    bool lacks_cublas;
    bool skips_nans;       /* New memory on a GPU is left zero, which is quicker. */
    const char *quirk;     /* Any of those above. */
    const char *directory; /* Through which processes share the machine, or NULL. */
    long allocations;      /* So far. */
    long waits;            /* How often the host has waited for the GPU. */
    long kernel_waits;     /* How often that was for work that included a kernel. */
    bool has_context[MACHINE_MAX_GPUS];
    bool started; /* CUDA_VISIBLE_DEVICES has been read into these. */
    int visible_count, visible[MACHINE_MAX_GPUS];
};
extern struct machine machine;

/* Holds the machine until the end of the scope. It may be held already. */
#define MACHINE_HOLD() __attribute__((cleanup(machine_let_go), unused)) int machine_held = machine_hold()
int machine_hold(void);
void machine_let_go(const int *held);

/* The calling thread's, as the runtime numbers it. */
int machine_current_gpu(void);

/* Returns the physical GPU that has that number in this process, or -1. */
int machine_physical_gpu(int device);

bool machine_has_quirk(const char *name);

/* Counts a call, which makes a context on the current GPU if there is none, and returns the status that it is
 * to have. */
cudaError_t machine_call(void);
