/* The buffers through which chunks pass between the network and the device. There is a fixed number of them,
 * so a shard's memory does not grow with the number of workers. They are granted in the order of asking. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "proto/layout.h"
#include "proto/ucx.h"

#define DSP_SHARD_BUFFERS 16

/* The buffers that the chunks of one worker or relay have. */
struct dsp_buffer_user {
    int count;
    bool written_off;
};

struct dsp_buffer {
    struct dsp_buffer_pool *pool;
    struct dsp_buffer_user *user;
    void (*granted)(void *context);
    void *context;
    void *bytes; /* NULL until it is granted. */
    STAILQ_ENTRY(dsp_buffer) next;
};

struct dsp_buffer_pool {
    float (*memory)[DSP_CHUNK_ELEMENTS];
    struct dsp_device *pinned_by; /* NULL unless that memory is pinned. */
    struct dsp_ucx *ucx;
    struct dsp_spare_buffers {
        void **items;
        size_t count, capacity;
    } spare, spare_extra; /* Those of `memory`, and those that were allocated one by one. */
    int granted, extra;   /* How many are out, and how many may be beyond DSP_SHARD_BUFFERS. */
    STAILQ_HEAD(, dsp_buffer) waiting;
    bool granting;
    bool was_refused; /* An extra buffer could not be had, and the log has said so. */
    uv_timer_t stall_timer;
    const size_t *device_work; /* How much the device has yet to do. */
};

/* Both use the device, so the work queue must be idle. Close it before `ucx`. */
struct dsp_buffer_pool *dsp_buffer_pool_open(uv_loop_t *loop, struct dsp_device *d, struct dsp_ucx *ucx,
                                             const size_t *device_work);
void dsp_buffer_pool_close(struct dsp_buffer_pool *p);

/* Registers the buffers with UCX, unless that has been done. None may be requested before. */
enum dsp_status dsp_buffer_pool_register(struct dsp_buffer_pool *p, struct dsp_error *err);

/* Calls the buffer's `granted` with `bytes` set, now or when one comes free. */
void dsp_buffer_request(struct dsp_buffer *b);

/* Calls `granted` for every request of that user that is waiting, without `bytes`. */
void dsp_buffer_cancel(struct dsp_buffer_pool *p, const struct dsp_buffer_user *user);

/* Takes one that was never requested too. */
void dsp_buffer_release(struct dsp_buffer b);

/* Stops counting the buffers of a worker that was revoked, since its link may keep them for as long as it is
 * frozen. */
void dsp_buffer_write_off(struct dsp_buffer_pool *p, struct dsp_buffer_user *user);
