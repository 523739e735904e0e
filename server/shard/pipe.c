#include "server/shard/pipe.h"

/* One piece on its way between the pipe and a worker, or the head if the op has no peer. */
struct copy {
    struct dsp_op op;
    struct dsp_pipe *pipe;
    uint8_t for_head[];
};

static struct dsp_packet make_packet(const struct dsp_pipe *pipe, enum dsp_packet_kind kind,
                                     uint64_t credential)
{
    return (struct dsp_packet){kind,
                               {pipe->core->incarnation, .attempt = pipe->serial, .credential = credential},
                               .chunk = pipe->piece,
                               .serial = pipe->serial,
                               .piece_size = pipe->size};
}

static struct dsp_op *new_copy(struct dsp_pipe *pipe, struct dsp_peer *p, enum dsp_packet_kind kind)
{
    struct copy *c = dsp_op_new(pipe->core, p, sizeof *c + (p ? 0 : pipe->size));
    c->pipe = pipe;
    c->op.packet = make_packet(pipe, kind, p ? p->credential : 0);
    return &c->op;
}

static struct dsp_pipe *pipe_of(const struct dsp_op *op)
{
    return ((const struct copy *)op)->pipe;
}

/* This is asked again after every wait, since another handover may have begun meanwhile. */
static bool is_wanted(const struct dsp_op *op)
{
    return op->packet.serial == pipe_of(op)->serial && (!op->peer || op->peer->link) &&
           dsp_shard_is_serving(op->core);
}

static bool is_message(const struct dsp_op *op)
{
    return op->peer && !op->peer->memory.window && op->packet.piece_size > 0;
}

static enum dsp_status copy_piece(struct dsp_op *op, DSP_UNUSED struct dsp_store *store,
                                  DSP_UNUSED struct dsp_error *err)
{
    struct copy *c = (struct copy *)op;
    void *theirs = !op->peer ? c->for_head : op->buffer.bytes ? op->buffer.bytes : op->peer->memory.window;
    bool is_put = op->packet.kind == DSP_PACKET_PUT;
    if (op->packet.piece_size > 0)
        memcpy(is_put ? c->pipe->bytes : theirs, is_put ? theirs : c->pipe->bytes, op->packet.piece_size);
    return DSP_OK;
}

static void notify_head(struct dsp_op *op)
{
    Dsp__Piece piece = {DSP_MESSAGE(piece),
                        .bytes = {op->peer ? 0 : op->packet.piece_size, ((struct copy *)op)->for_head},
                        .last = op->packet.piece_size < DSP_PIECE_SIZE};
    dsp_shard_notify(op->core, DSP_NOTICE(PIECE, piece, &piece), op->packet.stamp);
}

/* To a reader. */

static void on_sent(void *op, DSP_UNUSED bool ok)
{
    dsp_op_free(op);
}

static void on_copied_out(struct dsp_op *op)
{
    struct dsp_pipe *pipe = pipe_of(op);
    if (is_wanted(op)) {
        *(op->peer ? &op->peer->reader : &pipe->head) =
            (struct dsp_reader){DSP_READER_IDLE, op->packet.chunk + 1};
        dsp_pipe_advance(pipe);
        notify_head(op);
    }
    if (is_wanted(op) && is_message(op)) {
        dsp_link_send(op->peer->link, &op->packet, op->buffer.bytes, op->packet.piece_size,
                      UCS_MEMORY_TYPE_HOST, on_sent, op);
        return;
    }
    if (is_wanted(op) && op->peer)
        dsp_link_notify(op->peer->link, &op->packet);
    dsp_op_free(op);
}

static void copy_out(void *op)
{
    if (is_wanted(op))
        dsp_op_run(op, copy_piece, on_copied_out);
    else
        dsp_op_free(op);
}

/* Returns whether the reader has yet to get the piece. */
static bool serve(struct dsp_pipe *pipe, struct dsp_reader *reader, struct dsp_peer *p)
{
    if (reader->state == DSP_READER_NONE || reader->pieces > pipe->piece)
        return false;
    if (reader->state == DSP_READER_ASKING) {
        reader->state = DSP_READER_COPYING;
        struct dsp_op *op = new_copy(pipe, p, DSP_PACKET_GET);
        if (is_message(op))
            dsp_op_request_buffer(op, copy_out);
        else
            copy_out(op);
    }
    return true;
}

void dsp_pipe_advance(struct dsp_pipe *pipe)
{
    if (pipe->state != DSP_PIPE_FULL)
        return;
    bool is_needed = serve(pipe, &pipe->head, NULL);
    DSP_EACH_PEER(p, pipe->peers)
        is_needed |= serve(pipe, &p->reader, p);
    if (is_needed)
        return;
    const struct dsp_peer *source = dsp_peers_find(pipe->peers, pipe->source);
    struct dsp_packet answer = make_packet(pipe, DSP_PACKET_PUT, pipe->source);
    if (source)
        dsp_link_notify(source->link, &answer);
    pipe->state = DSP_PIPE_EMPTY;
    pipe->piece++;
}

void dsp_pipe_get(struct dsp_pipe *pipe)
{
    pipe->head.state = DSP_READER_ASKING;
    dsp_pipe_advance(pipe);
}

/* From the source. */

static void on_copied_in(struct dsp_op *op)
{
    if (is_wanted(op)) {
        pipe_of(op)->state = DSP_PIPE_FULL;
        dsp_pipe_advance(pipe_of(op));
        if (op->peer)
            notify_head(op);
    }
    dsp_op_free(op);
}

static void on_received(void *context, bool ok)
{
    struct dsp_op *op = context;
    if (!ok && op->peer->link)
        dsp_peer_notify_link_down(op->peer,
                                  &(struct dsp_error){DSP_ERR_LOST, "a transfer from it broke off"});
    if (ok && is_wanted(op))
        dsp_op_run(op, copy_piece, on_copied_in);
    else
        dsp_op_free(op);
}

static void receive(void *context)
{
    struct dsp_op *op = context;
    if (is_wanted(op)) {
        dsp_transport_receive(op->core->transport, op->payload, op->buffer.bytes, UCS_MEMORY_TYPE_HOST,
                              on_received, op);
    } else {
        dsp_transport_decline(op->core->transport, op->payload);
        dsp_op_free(op);
    }
}

static enum dsp_status begin_filling(struct dsp_pipe *pipe, size_t size, struct dsp_error *err)
{
    if (!pipe->bytes || pipe->state != DSP_PIPE_EMPTY || size > DSP_PIECE_SIZE)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a piece of the training state is too large, or out of turn");
    pipe->state = DSP_PIPE_FILLING;
    pipe->size = size;
    return DSP_OK;
}

enum dsp_status dsp_pipe_put(struct dsp_pipe *pipe, const Dsp__Piece *piece, struct dsp_error *err)
{
    DSP_TRY(begin_filling(pipe, piece->bytes.len, err));
    struct dsp_op *op = new_copy(pipe, NULL, DSP_PACKET_PUT);
    if (pipe->size > 0)
        memcpy(((struct copy *)op)->for_head, piece->bytes.data, pipe->size);
    dsp_op_run(op, copy_piece, on_copied_in);
    return DSP_OK;
}

enum dsp_status dsp_pipe_on_packet(struct dsp_pipe *pipe, struct dsp_peer *p, const struct dsp_packet *packet,
                                   struct dsp_payload payload, struct dsp_error *err)
{
    bool is_get = packet->kind == DSP_PACKET_GET;
    if (packet->serial != pipe->serial) {
        dsp_transport_decline(pipe->core->transport, payload);
        return DSP_OK;
    }
    if (payload.size != (is_get || p->memory.window ? 0 : packet->piece_size) ||
        !(is_get ? p->reader.state == DSP_READER_IDLE && packet->chunk == p->reader.pieces
                 : p->credential == pipe->source && packet->chunk == pipe->piece))
        return dsp_fail(err, DSP_ERR_PROTOCOL,
                        "it sent or asked for a piece of the training state out of turn");
    if (!is_get)
        DSP_TRY(begin_filling(pipe, packet->piece_size, err));
    if (payload.size == 0)
        dsp_transport_decline(pipe->core->transport, payload);
    if (is_get) {
        p->reader.state = DSP_READER_ASKING;
        dsp_pipe_advance(pipe);
        return DSP_OK;
    }
    struct dsp_op *op = new_copy(pipe, p, DSP_PACKET_PUT);
    op->payload = payload;
    if (is_message(op))
        dsp_op_request_buffer(op, receive);
    else
        dsp_op_run(op, copy_piece, on_copied_in);
    return DSP_OK;
}

void dsp_pipe_begin(struct dsp_pipe *pipe, const Dsp__Pipe *command, uint32_t serial)
{
    *pipe = (struct dsp_pipe){pipe->core, pipe->peers, serial, command->source,
                              .bytes = pipe->bytes ? pipe->bytes : dsp_alloc(DSP_PIECE_SIZE, 1)};
    DSP_EACH_PEER(p, pipe->peers)
        p->reader = (struct dsp_reader){.state = DSP_READER_NONE};
    for (size_t i = 0; i < command->n_readers; i++) {
        struct dsp_peer *p = dsp_peers_find(pipe->peers, command->readers[i]);
        if (p || command->readers[i] == 0)
            (p ? &p->reader : &pipe->head)->state = DSP_READER_IDLE;
    }
}
