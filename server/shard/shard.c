/* A shard's two entrances: packets from workers, and commands from the head. */
#include "server/shard/shard.h"

#include "common/bounds.h"
#include "common/log.h"
#include "common/text.h"
#include "server/shard/admit.h"
#include "server/shard/apply.h"
#include "server/shard/echo.h"
#include "server/shard/part.h"
#include "server/shard/pipe.h"
#include "server/shard/pull.h"
#include "server/shard/push.h"
#include "server/shard/relay.h"
#include "server/shard/replica.h"

struct dsp_shard {
    struct dsp_shard_core core;
    struct dsp_peers peers;
    struct dsp_push_sum sum;
    struct dsp_pipe pipe;
    struct dsp_relay *relay;       /* NULL unless the head has opened one. */
    struct dsp_replica_link *link; /* Likewise. */
    struct dsp_part_writer *part;  /* NULL unless it is writing one. */
    Dsp__Init init;                /* The last. */
};

/* Packets. */

static void revoke_peer(struct dsp_shard *s, struct dsp_peer *p)
{
    dsp_relay_forget(s->relay, p);
    dsp_revoke(&s->peers, p);
    dsp_pipe_advance(&s->pipe);
}

static enum dsp_status take_packet(struct dsp_shard *s, struct dsp_peer *p, const struct dsp_packet *packet,
                                   struct dsp_payload payload, struct dsp_error *err)
{
    bool is_ours = packet->shard == s->core.slice.shard && s->core.slice.count > 0;
    if (!is_ours && (packet->kind == DSP_PACKET_PUSH || packet->kind == DSP_PACKET_PULL))
        return dsp_relay_on_packet(s->relay, p, packet, payload, err);
    switch (packet->kind) {
    case DSP_PACKET_PULL:
        dsp_transport_decline(s->core.transport, payload);
        p->pull.request = *packet;
        p->pull.waiting = true;
        dsp_pull_serve(p);
        return DSP_OK;
    case DSP_PACKET_ECHO:
        return dsp_echo_send_back(p, packet, payload, err);
    case DSP_PACKET_PUT:
    case DSP_PACKET_GET:
        return dsp_pipe_on_packet(&s->pipe, p, packet, payload, err);
    case DSP_PACKET_FETCH:
        return dsp_replica_serve(p, packet, payload, err);
    default:
        return dsp_push_on_packet(&s->sum, p, packet, payload, err);
    }
}

static void on_packet(void *shard, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_shard *s = shard;
    struct dsp_peer *p = dsp_peers_find(&s->peers, packet->stamp.credential);
    struct dsp_error err;
    if (!p || packet->stamp.incarnation != s->core.incarnation) {
        dsp_transport_decline(s->core.transport, payload);
    } else if (take_packet(s, p, packet, payload, &err) != DSP_OK) {
        dsp_transport_decline(s->core.transport, payload);
        revoke_peer(s, p);
        dsp_shard_notify(&s->core, DSP_NOTICE(LOST, lost, DSP_REASON(&err)), packet->stamp);
    }
}

/* A new incarnation. */

static void close_relay(struct dsp_shard *s)
{
    dsp_relay_close(s->relay);
    s->relay = NULL;
}

void dsp_shard_revoke_all(struct dsp_shard *s)
{
    close_relay(s);
    dsp_replica_close_link(&s->link);
    dsp_part_cancel(&s->part);
    while (s->peers.count > 0)
        dsp_revoke(&s->peers, s->peers.items[s->peers.count - 1]);
}

bool dsp_shard_has_workers(const struct dsp_shard *s)
{
    return s->peers.count > 0;
}

struct init {
    struct dsp_op op;
    struct dsp_store_shape shape;
    bool is_replica;
    struct dsp_error refusal; /* Of a replica's memory. */
};

static enum dsp_status read_init(const Dsp__Init *command, struct dsp_slice *slice,
                                 struct dsp_store_shape *shape, struct dsp_error *err)
{
    *slice = (struct dsp_slice){command->total, command->stripe, .shard_count = command->shard_count};
    bool fits = command->total <= DSP_MAX_PARAMETERS && command->stripe > 0 &&
                command->stripe <= command->total && command->shard_count > 0 &&
                command->shard_count <= DSP_MAX_SHARDS && command->shard < DSP_MAX_DAEMONS &&
                command->moments <= 2 && command->push_type <= DSP_Q4 &&
                (command->broadcast_type <= DSP_F16 ||
                 (dsp_dtype_is_quantized(command->broadcast_type) && command->moments == 2));
    if (fits)
        *slice = dsp_slice_of(*slice, command->shard);
    slice->count = command->id ? slice->count : 0;
    if (!fits || slice->count / dsp_store_norm_length(command->norm_block, slice) > DSP_MAX_STRIPES)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "no model has such a slice");
    *shape = (struct dsp_store_shape){slice->count, command->moments, command->averaged, command->norm_block,
                                      command->update_on_workers};
    return DSP_OK;
}

/* A reserved store is kept if it fits, since a worker could take the memory between a close and an open. */
static enum dsp_status open_store(struct dsp_op *op, struct dsp_store *store, struct dsp_error *err)
{
    struct init *init = (struct init *)op;
    struct dsp_store_shape had = store->shape, shape = init->shape;
    bool fits = op->core->store_is_reserved && had.count == shape.count && had.moments == shape.moments &&
                had.averaged == shape.averaged && had.norm_block == shape.norm_block &&
                had.sum_only == shape.sum_only;
    op->core->store_is_reserved = false;
    if (fits)
        return DSP_OK;
    dsp_store_close(store);
    struct dsp_device *device = op->core->daemon->setup.device;
    if (!init->is_replica)
        return dsp_store_open(store, device, shape, err);
    if (dsp_store_open(store, device, shape, &init->refusal) != DSP_OK)
        dsp_store_close(store);
    return DSP_OK;
}

static void on_store_opened(struct dsp_op *op)
{
    const struct dsp_error *refusal = &((struct init *)op)->refusal;
    if (refusal->code != DSP_OK)
        dsp_shard_notify(op->core, DSP_NOTICE(LOST, lost, DSP_REASON(refusal)), op->packet.stamp);
    dsp_op_free(op);
}

/* The shape is only the head's guess, so a want of memory is left for the `init` to find. */
static enum dsp_status reserve_store(struct dsp_op *op, struct dsp_store *store,
                                     DSP_UNUSED struct dsp_error *err)
{
    if (store->device)
        return DSP_OK;
    op->core->store_is_reserved =
        dsp_store_open(store, op->core->daemon->setup.device, ((struct init *)op)->shape,
                       &(struct dsp_error){0}) == DSP_OK;
    if (!op->core->store_is_reserved)
        dsp_store_close(store);
    return DSP_OK;
}

static enum dsp_status reserve(struct dsp_shard_core *c, const Dsp__Init *command, struct dsp_stamp stamp,
                               struct dsp_error *err)
{
    struct dsp_store_shape shape;
    DSP_TRY(read_init(command, &(struct dsp_slice){0}, &shape, err));
    struct init *op = dsp_op_new(c, NULL, sizeof *op);
    op->shape = shape;
    dsp_op_run(&op->op, c->daemon->setup.device->sharing ? reserve_store : NULL, dsp_op_free);
    dsp_op_notify(c, DSP_NOTICE(RESERVED, reserved, &(Dsp__Empty)DSP__EMPTY__INIT), stamp);
    return DSP_OK;
}

static enum dsp_status init(struct dsp_shard *s, const Dsp__Init *command, struct dsp_stamp stamp,
                            struct dsp_error *err)
{
    struct dsp_shard_core *c = &s->core;
    struct dsp_slice slice;
    struct dsp_store_shape shape;
    DSP_TRY(read_init(command, &slice, &shape, err));
    if (command->keeps && command->id != s->init.id)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the shard is to keep a copy that it does not have");
    dsp_shard_revoke_all(s);
    s->init = *command;
    s->init.base = (ProtobufCMessage)DSP_MESSAGE(init);
    c->incarnation = stamp.incarnation;
    c->version = c->pushed_step = command->keeps ? c->version : stamp.step;
    c->delta_base = DSP_NO_VERSION;
    c->slice = slice;
    c->shape = shape;
    c->push_type = (enum dsp_dtype)command->push_type;
    c->broadcast_type = (enum dsp_dtype)command->broadcast_type;
    c->is_replica = command->is_replica;
    free(s->sum.has_chunk);
    s->sum = (struct dsp_push_sum){c, &s->peers, .has_chunk = dsp_alloc(dsp_shard_most_chunks(c), 1)};
    if (command->keeps)
        return DSP_OK;

    if (slice.shard_count > 1 && slice.count > 0 && !c->is_replica)
        dsp_log("shard %zu of %zu holds %s of the model's %s values", slice.shard, slice.shard_count,
                dsp_text_count((double)slice.count).text, dsp_text_count((double)slice.total).text);
    c->lamb.step = 0;
    struct init *op = dsp_op_new(c, NULL, sizeof *op);
    op->op.packet.stamp = stamp;
    op->shape = c->shape;
    op->is_replica = c->is_replica;
    dsp_op_run(&op->op, open_store, on_store_opened);
    return DSP_OK;
}

/* Chunks of checkpoints that pass through the head. It keeps only a few on the way, so they do not use the
 * buffer pool. */

struct copy {
    struct dsp_op op;
    enum dsp_vector vector;
    bool writing;
    float values[];
};

static enum dsp_status copy_values(struct dsp_op *op, struct dsp_store *store,
                                   DSP_UNUSED struct dsp_error *err)
{
    struct copy *c = (struct copy *)op;
    if (c->writing)
        dsp_store_put(store, c->vector, op->at, c->values);
    else
        dsp_store_get(store, c->vector, op->at, c->values);
    return DSP_OK;
}

static void on_copied(struct dsp_op *op)
{
    struct copy *c = (struct copy *)op;
    Dsp__Chunk chunk = {DSP_MESSAGE(chunk), .vector = c->vector, .offset = op->at.in_slice,
                        .count = op->at.count};
    chunk.values = (ProtobufCBinaryData){c->writing ? 0 : chunk.count * sizeof(float), (uint8_t *)c->values};
    dsp_shard_notify(op->core, DSP_NOTICE(CHUNK, chunk, &chunk), op->packet.stamp);
    dsp_op_free(op);
}

static enum dsp_status copy_chunk(struct dsp_shard_core *core, const Dsp__Chunk *chunk, bool writing,
                                  struct dsp_stamp stamp, struct dsp_error *err)
{
    size_t size = chunk->count * sizeof(float);
    if (!dsp_store_has(core->shape, chunk->vector) || chunk->count == 0 ||
        chunk->offset > core->shape.count ||
        chunk->count > DSP_MIN(DSP_CHUNK_ELEMENTS, core->shape.count - chunk->offset) ||
        chunk->values.len != (writing ? size : 0))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a chunk of a checkpoint does not fit the shard");
    struct copy *c = dsp_op_new(core, NULL, sizeof *c + size);
    c->op.packet.stamp = stamp;
    c->op.at = (struct dsp_stretch){chunk->offset, .count = chunk->count};
    c->vector = chunk->vector;
    c->writing = writing;
    if (writing)
        memcpy(c->values, chunk->values.data, size);
    dsp_op_run(&c->op, copy_values, on_copied);
    return DSP_OK;
}

/* Commands. */

/* A command may be for a relay that has failed to open, which the head has yet to hear. */
static enum dsp_status command_relay(struct dsp_shard *s, const Dsp__Command *command, struct dsp_stamp stamp,
                                     struct dsp_error *err)
{
    if (!s->relay || s->relay->stamp.credential != stamp.credential)
        return DSP_OK;
    if (command->what_case == DSP__COMMAND__WHAT_CONNECT_RELAY)
        return dsp_relay_connect(s->relay, command->connect_relay, err);
    if (command->what_case == DSP__COMMAND__WHAT_NODE_SUM)
        dsp_relay_node_sum(s->relay, &s->peers, command->node_sum, stamp);
    else
        close_relay(s);
    return DSP_OK;
}

enum dsp_status dsp_shard_execute(struct dsp_shard *s, const Dsp__Command *command, struct dsp_stamp stamp,
                                  struct dsp_error *err)
{
    if (command->what_case == DSP__COMMAND__WHAT_INIT)
        return init(s, command->init, stamp, err);
    if (command->what_case == DSP__COMMAND__WHAT_RESERVE)
        return reserve(&s->core, command->reserve, stamp, err);
    if (stamp.incarnation != s->core.incarnation || stamp.incarnation == 0)
        return DSP_OK;

    struct dsp_peer *p = dsp_peers_find(&s->peers, stamp.credential);
    switch (command->what_case) {
    case DSP__COMMAND__WHAT_ADMIT:
        return dsp_admit(&s->core, &s->peers, command->admit, stamp, err);
    case DSP__COMMAND__WHAT_REVOKE:
        if (p)
            revoke_peer(s, p);
        return DSP_OK;
    case DSP__COMMAND__WHAT_REDUCE:
        dsp_push_reduce(&s->sum, stamp);
        return DSP_OK;
    case DSP__COMMAND__WHAT_DISCARD:
        dsp_push_discard(&s->sum, stamp.step);
        return DSP_OK;
    case DSP__COMMAND__WHAT_LAMB_NORMS:
        return dsp_apply_update(&s->core, &s->peers, command->lamb_norms, true, stamp, err);
    case DSP__COMMAND__WHAT_UPDATE:
        return dsp_apply_update(&s->core, &s->peers, command->update, false, stamp, err);
    case DSP__COMMAND__WHAT_READ:
        return copy_chunk(&s->core, command->read, false, stamp, err);
    case DSP__COMMAND__WHAT_WRITE:
        return copy_chunk(&s->core, command->write, true, stamp, err);
    case DSP__COMMAND__WHAT_PIPE:
        dsp_pipe_begin(&s->pipe, command->pipe, stamp.attempt);
        return DSP_OK;
    case DSP__COMMAND__WHAT_PUT:
        return dsp_pipe_put(&s->pipe, command->put, err);
    case DSP__COMMAND__WHAT_GET:
        dsp_pipe_get(&s->pipe);
        return DSP_OK;
    case DSP__COMMAND__WHAT_OPEN_RELAY:
        close_relay(s);
        s->relay = dsp_relay_open(&s->core, stamp);
        return DSP_OK;
    case DSP__COMMAND__WHAT_CONNECT_RELAY:
    case DSP__COMMAND__WHAT_NODE_SUM:
    case DSP__COMMAND__WHAT_CLOSE_RELAY:
        return command_relay(s, command, stamp, err);
    case DSP__COMMAND__WHAT_OPEN_LINK:
        dsp_replica_close_link(&s->link);
        s->link = dsp_replica_open_link(&s->core, stamp);
        return DSP_OK;
    case DSP__COMMAND__WHAT_CONNECT_LINK:
        dsp_replica_connect_link(s->link, command->connect_link);
        return DSP_OK;
    case DSP__COMMAND__WHAT_FETCH:
        return dsp_replica_fetch(s->link, command->fetch, stamp, err);
    case DSP__COMMAND__WHAT_SAVE:
        dsp_part_begin(&s->part, &s->core, command->save, stamp);
        return DSP_OK;
    default:
        return dsp_fail(err, DSP_ERR_PROTOCOL, "there is no command of kind %d", command->what_case);
    }
}

const struct dsp_shard_core *dsp_shard_core(const struct dsp_shard *s)
{
    return &s->core;
}

const Dsp__Init *dsp_shard_last_init(const struct dsp_shard *s)
{
    return &s->init;
}

void dsp_shard_answer(struct dsp_shard *s, const Dsp__Notice *notice, struct dsp_stamp stamp)
{
    dsp_op_notify(&s->core, notice, stamp);
}

bool dsp_shard_take_relay_progress(struct dsp_shard *s)
{
    return dsp_relay_take_progress(s->relay);
}

/* Opening and closing. */

enum dsp_status dsp_shard_open(struct dsp_daemon_core *daemon, uint32_t copy, struct dsp_shard **out,
                               struct dsp_error *err)
{
    struct dsp_shard *s = DSP_NEW(struct dsp_shard);
    *s = (struct dsp_shard){.core = {daemon, copy, .deferred = STAILQ_HEAD_INITIALIZER(s->core.deferred)},
                            .pipe = {&s->core, .peers = &s->peers},
                            .init = DSP__INIT__INIT};
    if (dsp_transport_open(daemon->setup.loop, daemon->ucx, on_packet, s, &s->core.transport, err) !=
        DSP_OK) {
        free(s);
        return dsp_error_code(err);
    }
    *out = s;
    return DSP_OK;
}

/* The ops of revoked peers end at their next stage, so the work queue and the transport each empty in one go.
 */
void dsp_shard_begin_closing(struct dsp_shard *s)
{
    dsp_shard_revoke_all(s);
    dsp_op_run(dsp_op_new(&s->core, NULL, sizeof(struct dsp_op)), NULL,
               dsp_op_free); /* After those deferred. */
}

void dsp_shard_close_transport(struct dsp_shard *s)
{
    dsp_transport_close(s->core.transport);
}

void dsp_shard_free(struct dsp_shard *s)
{
    dsp_store_close(&s->core.store);
    free(s->core.lamb.norms);
    free(s->sum.has_chunk);
    free(s->pipe.bytes);
    free(s->peers.items);
    free(s);
}
