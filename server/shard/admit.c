#include "server/shard/admit.h"

static enum dsp_status close_memory(struct dsp_op *op, struct dsp_store *store,
                                    DSP_UNUSED struct dsp_error *err)
{
    dsp_peer_memory_close(&op->peer->memory, store->device);
    return DSP_OK;
}

/* All the work that will ever touch the peer's memory is on the queue by now, so closing it goes last. */
void dsp_revoke(struct dsp_peers *peers, struct dsp_peer *p)
{
    dsp_peers_remove(peers, p);
    dsp_link_close(p->link);
    p->link = NULL;
    if (p->borrower)
        dsp_borrower_cancel(p->borrower);
    dsp_buffer_write_off(p->core->daemon->buffers, &p->buffers);
    dsp_op_run(dsp_op_new(p->core, p, sizeof(struct dsp_op)), close_memory, dsp_op_free);
    dsp_peer_unref(p);
}

/* Even a refusal goes through the work queue, since no notice may come from inside a command. */
struct admission {
    struct dsp_op op;
    struct dsp_peers *peers;
    Dsp__Region *region; /* NULL unless the worker is on this machine. */
    struct dsp_memory_offer offer;
    int gpu_fds[DSP_LOAN_SIZE];
    Dsp__DataPath path;
    struct dsp_error reason; /* For a refusal, or for a path that is slower than it should be. */
};

static enum dsp_status open_memory(struct dsp_op *op, struct dsp_store *store,
                                   DSP_UNUSED struct dsp_error *err)
{
    struct admission *a = (struct admission *)op;
    dsp_peer_memory_open(&op->peer->memory, store->device, &a->offer, &a->reason);
    a->path = op->peer->memory.path;
    return DSP_OK;
}

/* Returns false, and revokes the peer, if messages cannot pass. */
static bool prepare_messages(struct admission *a)
{
    struct dsp_peer *p = a->op.peer;
    struct dsp_error why;
    if (dsp_link_allow_payloads(p->link, &why) == DSP_OK &&
        dsp_buffer_pool_register(p->core->daemon->buffers, &why) == DSP_OK)
        return true;
    dsp_error_prefix(&why, "the worker's data must move as messages%s%s",
                     a->reason.text[0] ? ", because " : "", a->reason.text);
    a->reason = why;
    dsp_revoke(a->peers, p);
    return false;
}

static void answer(struct dsp_op *op)
{
    struct admission *a = (struct admission *)op;
    bool needs_messages =
        op->peer && op->peer->link && a->path == DSP__DATA_PATH__MESSAGES && op->core->slice.count > 0;
    Dsp__Admitted admitted = {DSP_MESSAGE(admitted), .data_path = a->path, .fallback_reason = a->reason.text,
                              .ucx_address = dsp_transport_address(op->core->transport)};
    if (op->peer && (!needs_messages || prepare_messages(a)))
        dsp_shard_notify(op->core, DSP_NOTICE(ADMITTED, admitted, &admitted), op->packet.stamp);
    else
        dsp_shard_notify(op->core, DSP_NOTICE(LOST, lost, DSP_REASON(&a->reason)), op->packet.stamp);
    for (size_t i = 0; a->offer.gpu_fds && i < DSP_LOAN_SIZE; i++)
        close(a->gpu_fds[i]);
    dsp_message_free(a->region);
    dsp_op_free(op);
}

static void on_loan(void *admission, const int *fds)
{
    struct admission *a = admission;
    a->op.peer->borrower = NULL;
    if (fds)
        a->offer.gpu_fds = memcpy(a->gpu_fds, fds, sizeof a->gpu_fds);
    else
        dsp_error_set(&a->reason, DSP_ERR_DEVICE,
                      "the worker did not lend its GPU's memory; is it another user's?");
    dsp_op_run(&a->op, open_memory, answer);
}

/* Fails with the reason why the worker's vectors cannot be reached on its GPU. */
static enum dsp_status borrow_gpu_memory(struct admission *a, struct dsp_error *err)
{
    const struct dsp_daemon_setup *setup = &a->op.core->daemon->setup;
    const Dsp__GpuHandles *handles = a->region->gpu;
    if (!setup->device->sharing)
        return dsp_fail(err, DSP_ERR_DEVICE, "the daemon is not on a GPU");
    if (handles->failure[0])
        return dsp_fail(err, DSP_ERR_DEVICE, "the worker cannot offer its GPU: %s", handles->failure);
    if (dsp_borrower_open(setup->loop, handles->lender, on_loan, a, &a->op.peer->borrower, err) != DSP_OK)
        return dsp_wrap(err, "the worker cannot offer its GPU");
    return DSP_OK;
}

enum dsp_status dsp_admit(struct dsp_shard_core *c, struct dsp_peers *peers, const Dsp__Admit *command,
                          struct dsp_stamp stamp, struct dsp_error *err)
{
    if (dsp_peers_have_number(peers, stamp.credential))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "worker %u is admitted twice",
                        dsp_credential_worker(stamp.credential));

    struct admission *a = dsp_op_new(c, NULL, sizeof *a);
    struct dsp_peer *p = DSP_NEW(struct dsp_peer);
    *p = (struct dsp_peer){c, .references = 1, .credential = stamp.credential,
                           .push.is_init = command->init_push};
    if (dsp_link_open(c->transport, command->ucx_address, dsp_peer_notify_link_down, p, &p->link,
                      &a->reason) == DSP_OK) {
        const char *machine = c->daemon->setup.machine.id;
        if (command->region && machine[0] && strcmp(machine, command->region->machine) == 0)
            a->region = dsp_message_copy(command->region);
        else if (command->region && command->region->gpu)
            dsp_error_set(&a->reason, DSP_ERR_DEVICE,
                          "shard %zu is on another machine, or takes only messages", c->slice.shard);
        p->push.started = dsp_alloc(dsp_shard_most_chunks(c), 1);
        dsp_peers_add(peers, p);
        a->op.peer = dsp_peer_ref(p);
    } else {
        free(p);
    }
    a->op.packet.stamp = stamp;
    a->peers = peers;
    a->offer = (struct dsp_memory_offer){a->region,
                                         .shape = {c->slice.total, c->shape.norm_block, c->shape.sum_only},
                                         .daemon = c->slice.shard};
    if (!a->region || !a->region->gpu || borrow_gpu_memory(a, &a->reason) != DSP_OK)
        dsp_op_run(&a->op, a->region ? open_memory : NULL, answer);
    return DSP_OK;
}
