#include "server/shard/op.h"

void *dsp_op_new(struct dsp_shard_core *c, struct dsp_peer *peer, size_t size)
{
    struct dsp_op *op = dsp_alloc(1, size);
    op->core = c;
    op->peer = peer ? dsp_peer_ref(peer) : NULL;
    return op;
}

void dsp_op_free(struct dsp_op *op)
{
    dsp_buffer_release(&op->core->buffers, op->buffer);
    if (op->peer)
        dsp_peer_unref(op->peer);
    free(op);
}

void dsp_op_request_buffer(struct dsp_op *op, void (*granted)(void *op))
{
    op->buffer = (struct dsp_buffer){.user = &op->peer->buffers, .granted = granted, .context = op};
    dsp_buffer_request(&op->core->buffers, &op->buffer);
}

static void on_queue(void *context)
{
    struct dsp_op *op = context;
    struct dsp_shard_core *c = op->core;
    if (op->work && c->store_error.code == DSP_OK)
        op->work(op, &c->store, &c->store_error);
    op->failed = c->store_error.code != DSP_OK;
}

/* The work queue never writes `store_error` again once it is set, so the loop may then read it. */
static void on_loop(void *context)
{
    struct dsp_op *op = context;
    struct dsp_shard_core *c = op->core;
    c->buffers.device_work--;
    if (op->failed && c->state == DSP_SHARD_SERVING) {
        c->state = DSP_SHARD_FAILED;
        c->setup.failed(c->setup.owner, &c->store_error);
    }
    op->done(op);
}

void dsp_op_run(struct dsp_op *op, dsp_op_work_fn *work, void (*done)(struct dsp_op *op))
{
    op->work = work;
    op->done = done;
    op->core->buffers.device_work++;
    dsp_work_queue_submit(op->core->queue, on_queue, on_loop, op);
}
