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
    DSP_ASSERT(p == dsp_peers_find(peers, p->credential));
    peers->by_worker[dsp_credential_worker(p->credential)] = NULL;
    dsp_link_close(p->link);
    p->link = NULL;
    dsp_buffer_write_off(&p->core->buffers, &p->buffers);
    dsp_op_run(dsp_op_new(p->core, p, sizeof(struct dsp_op)), close_memory, dsp_op_free);
    dsp_peer_unref(p);
}

/* Even a refusal goes through the work queue, since no notice may come from inside a command. */
struct admission {
    struct dsp_op op;
    struct dsp_peers *peers;
    Dsp__Region *region; /* NULL unless the worker is on this machine. */
    size_t total;
    Dsp__DataPath path;
    struct dsp_error reason; /* For a refusal, or for a path that is slower than it should be. */
};

static enum dsp_status open_memory(struct dsp_op *op, struct dsp_store *store,
                                   DSP_UNUSED struct dsp_error *err)
{
    struct admission *a = (struct admission *)op;
    struct dsp_region_shape shape = {a->total, store->bins, store->shape.sum_only};
    dsp_peer_memory_open(&op->peer->memory, store->device, a->region, shape, op->extent, &a->reason);
    a->path = op->peer->memory.path;
    return DSP_OK;
}

/* Returns false, and revokes the peer, if messages cannot pass. */
static bool prepare_messages(struct admission *a)
{
    struct dsp_peer *p = a->op.peer;
    struct dsp_error why;
    if (dsp_link_allow_payloads(p->link, &why) == DSP_OK &&
        dsp_buffer_pool_register(&p->core->buffers, &why) == DSP_OK)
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
    bool needs_messages = op->peer && op->peer->link && a->path == DSP__DATA_PATH__MESSAGES;
    Dsp__Admitted admitted = {DSP_MESSAGE(admitted), .data_path = a->path, .fallback_reason = a->reason.text};
    if (op->peer && (!needs_messages || prepare_messages(a)))
        dsp_shard_notify(op->core, DSP_NOTICE(ADMITTED, admitted, &admitted), op->packet.stamp);
    else
        dsp_shard_notify(op->core, DSP_NOTICE(LOST, lost, DSP_REASON(&a->reason)), op->packet.stamp);
    dsp_message_free(a->region);
    dsp_op_free(op);
}

enum dsp_status dsp_admit(struct dsp_shard_core *c, struct dsp_peers *peers, const Dsp__Admit *command,
                          struct dsp_stamp stamp, struct dsp_error *err)
{
    size_t worker = dsp_credential_worker(stamp.credential);
    peers->by_worker = dsp_reserve(peers->by_worker, &peers->capacity, worker + 1, sizeof(struct dsp_peer *));
    while (peers->count <= worker)
        peers->by_worker[peers->count++] = NULL;
    if (peers->by_worker[worker])
        return dsp_fail(err, DSP_ERR_PROTOCOL, "worker %zu is admitted twice", worker);

    struct admission *a = dsp_op_new(c, NULL, sizeof *a);
    struct dsp_peer *p = DSP_NEW(struct dsp_peer);
    *p = (struct dsp_peer){c, .references = 1, .credential = stamp.credential,
                           .push.is_init = command->init_push};
    if (dsp_link_open(c->transport, command->ucx_address, dsp_peer_notify_link_down, p, &p->link,
                      &a->reason) == DSP_OK) {
        const char *machine = c->setup.machine.id;
        if (command->region && machine[0] && strcmp(machine, command->region->machine) == 0)
            a->region = dsp_message_copy(command->region);
        else if (command->region && command->region->gpu)
            dsp_error_set(&a->reason, DSP_ERR_DEVICE,
                          "shard %u is on another machine, or takes only messages", c->index);
        p->push.started = dsp_alloc(dsp_shard_most_chunks(c), 1);
        peers->by_worker[worker] = p;
        a->op.peer = dsp_peer_ref(p);
    } else {
        free(p);
    }
    a->op.packet.stamp = stamp;
    a->op.extent = (struct dsp_extent){c->offset, c->shape.count};
    a->peers = peers;
    a->total = c->total;
    dsp_op_run(&a->op, a->region ? open_memory : NULL, answer);
    return DSP_OK;
}
