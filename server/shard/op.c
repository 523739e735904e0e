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
    dsp_buffer_release(op->buffer);
    if (op->peer)
        dsp_peer_unref(op->peer);
    free(op);
}

void dsp_op_request_buffer(struct dsp_op *op, void (*granted)(void *op))
{
    op->buffer = (struct dsp_buffer){op->core->daemon->buffers, &op->peer->buffers, granted, .context = op};
    dsp_buffer_request(&op->buffer);
}

/* The way through the device: enqueue() on the work queue, on_enqueued(), await() on the second thread if the
 * device needs that, and finish(). */

static void submit_deferred(struct dsp_shard_core *c);

static void finish(void *context)
{
    struct dsp_op *op = context;
    struct dsp_shard_core *c = op->core;
    c->daemon->device_work--;
    c->deferred_out -= op->was_deferred;
    if (c->deferred_out == 0 && !STAILQ_EMPTY(&c->deferred))
        submit_deferred(c);
    if (op->fault.code != DSP_OK && dsp_shard_is_serving(c)) {
        c->daemon->state = DSP_DAEMON_FAILED;
        c->daemon->setup.failed(c->daemon->setup.owner, &op->fault);
    }
    op->done(op);
}

static void await(void *context)
{
    struct dsp_op *op = context;
    struct dsp_device *d = op->core->daemon->setup.device;
    if (op->event)
        d->ops->wait(d, op->event, &op->fault);
}

static void on_enqueued(void *context)
{
    struct dsp_op *op = context;
    if (op->core->daemon->waits) {
        dsp_work_queue_submit(op->core->daemon->waits, await, finish, op);
    } else {
        await(op);
        finish(op);
    }
}

static void enqueue(void *context)
{
    struct dsp_op *op = context;
    struct dsp_shard_core *c = op->core;
    struct dsp_device *d = c->daemon->setup.device;
    if (op->work && c->store_error.code == DSP_OK && op->work(op, &c->store, &c->store_error) == DSP_OK &&
        d->ops->record)
        d->ops->record(d, &op->event, &c->store_error);
    if (c->store_error.code != DSP_OK)
        op->fault = c->store_error;
}

static void submit(struct dsp_op *op)
{
    op->core->daemon->device_work++;
    dsp_work_queue_submit(op->core->daemon->queue, enqueue, on_enqueued, op);
}

static void submit_deferred(struct dsp_shard_core *c)
{
    struct dsp_op *op = STAILQ_FIRST(&c->deferred);
    STAILQ_REMOVE_HEAD(&c->deferred, next_deferred);
    c->deferred_out++;
    submit(op);
}

static void submit_deferred_before(struct dsp_shard_core *c, size_t end)
{
    while (!STAILQ_EMPTY(&c->deferred) && STAILQ_FIRST(&c->deferred)->at.in_slice < end)
        submit_deferred(c);
}

void dsp_op_run_needing(struct dsp_op *op, size_t count, dsp_op_work_fn *work, dsp_op_done_fn *done)
{
    op->work = work;
    op->done = done;
    submit_deferred_before(op->core, count);
    submit(op);
}

void dsp_op_run(struct dsp_op *op, dsp_op_work_fn *work, dsp_op_done_fn *done)
{
    dsp_op_run_needing(op, SIZE_MAX, work, done);
}

void dsp_op_defer(struct dsp_op *op, dsp_op_work_fn *work, dsp_op_done_fn *done)
{
    struct dsp_shard_core *c = op->core;
    op->work = work;
    op->done = done;
    op->was_deferred = true;
    STAILQ_INSERT_TAIL(&c->deferred, op, next_deferred);
    if (c->deferred_out == 0)
        submit_deferred(c);
}

/* Notices. */

struct notice {
    struct dsp_op op;
    Dsp__Notice *message;
};

static void send_notice(struct dsp_op *op)
{
    Dsp__Notice *message = ((struct notice *)op)->message;
    dsp_shard_notify(op->core, message, op->packet.stamp);
    dsp_message_free(message);
    dsp_op_free(op);
}

void dsp_op_notify(struct dsp_shard_core *c, const Dsp__Notice *notice, struct dsp_stamp stamp)
{
    struct notice *n = dsp_op_new(c, NULL, sizeof *n);
    n->op.packet.stamp = stamp;
    n->message = dsp_message_copy(notice);
    dsp_op_run(&n->op, NULL, send_notice);
}

/* The queues. */

enum dsp_status dsp_op_queues_open(struct dsp_daemon_core *d, struct dsp_error *err)
{
    DSP_TRY(dsp_work_queue_open(d->setup.loop, &d->queue, err));
    if (!d->setup.device->ops->record || dsp_work_queue_open(d->setup.loop, &d->waits, err) == DSP_OK)
        return DSP_OK;
    dsp_work_queue_close(d->queue);
    return dsp_error_code(err);
}

bool dsp_op_queues_are_busy(const struct dsp_daemon_core *d)
{
    return dsp_work_queue_is_busy(d->queue) || (d->waits && dsp_work_queue_is_busy(d->waits));
}

/* The second thread has the older ops. Those that are left after it do their own waiting. */
void dsp_op_queues_close(struct dsp_daemon_core *d)
{
    if (d->waits)
        dsp_work_queue_close(d->waits);
    d->waits = NULL;
    dsp_work_queue_close(d->queue);
}
