#include "worker/lib/window.h"

#include "common/fsm.h"

#define TO(state) DSP_TO(DSP_WINDOW_##state)

static const struct dsp_fsm_state states[] = {
    [DSP_WINDOW_NONE] = {"none", TO(LOAD_DUE) | TO(SAVE_DUE)},
    [DSP_WINDOW_NEEDED] = {"needed", TO(REQUESTED)},
    [DSP_WINDOW_REQUESTED] = {"requested", TO(LOAD_DUE)},
    [DSP_WINDOW_LOAD_DUE] = {"about to load", TO(LOADING)},
    [DSP_WINDOW_LOADING] = {"loading", TO(NONE)},
    [DSP_WINDOW_SAVE_DUE] = {"about to save", TO(SAVING)},
    [DSP_WINDOW_SAVING] = {"saving", TO(NONE)},
};

void dsp_window_reset(struct dsp_window *h, bool is_newcomer, bool mapped)
{
    dsp_message_free(h->order);
    *h = (struct dsp_window){h->session, h->vectors, is_newcomer ? DSP_WINDOW_NEEDED : DSP_WINDOW_NONE,
                             .mapped = mapped};
}

void dsp_window_request(struct dsp_window *h)
{
    DSP_FSM_MOVE(states, h->state, DSP_WINDOW_REQUESTED);
    dsp_session_send(h->session, DSP_EMPTY_FRAME(STATE_REQUEST, state_request), 0);
}

enum dsp_status dsp_window_on_order(struct dsp_window *h, const Dsp__Handover *order, bool loads,
                                    struct dsp_error *err)
{
    enum dsp_window_state due = loads ? DSP_WINDOW_LOAD_DUE : DSP_WINDOW_SAVE_DUE;
    if (!h->vectors->update_on_workers || !(states[h->state].next & DSP_TO(due)) ||
        (loads && !order->position))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head began a handover out of turn");
    DSP_FSM_MOVE(states, h->state, due);
    dsp_message_free(h->order);
    h->order = dsp_message_copy(order);
    return DSP_OK;
}

void dsp_window_begin(struct dsp_window *h)
{
    DSP_FSM_MOVE(states, h->state, h->state == DSP_WINDOW_LOAD_DUE ? DSP_WINDOW_LOADING : DSP_WINDOW_SAVING);
    h->piece = 0;
    h->size = h->taken = h->state == DSP_WINDOW_LOADING ? DSP_PIECE_SIZE : 0;
}

/* A piece. */

static void on_received(void *handover, bool ok)
{
    ((struct dsp_window *)handover)->waiting = !ok;
}

void dsp_window_on_packet(struct dsp_window *h, const struct dsp_packet *packet, struct dsp_payload payload)
{
    bool loads = h->state == DSP_WINDOW_LOADING;
    bool is_answer = h->waiting && packet->serial == h->order->serial && packet->chunk == h->piece &&
                     packet->piece_size <= DSP_PIECE_SIZE &&
                     payload.size == (loads && !h->mapped ? packet->piece_size : 0);
    if (is_answer)
        h->size = loads ? packet->piece_size : 0;
    if (is_answer && payload.size > 0) {
        dsp_transport_receive(h->session->transport, payload, h->vectors->region.base, UCS_MEMORY_TYPE_HOST,
                              on_received, h);
    } else {
        dsp_transport_decline(h->session->transport, payload);
        h->waiting &= !is_answer;
    }
}

static bool is_answered(void *handover)
{
    const struct dsp_window *h = handover;
    return !h->waiting || !h->session->channel;
}

static void send_packet(struct dsp_window *h, enum dsp_packet_kind kind)
{
    struct dsp_session *s = h->session;
    struct dsp_packet packet = {kind, s->stamp, h->piece, .serial = h->order->serial, .piece_size = h->size};
    if (kind == DSP_PACKET_PUT && !h->mapped && h->size > 0)
        dsp_link_send(s->links[0].link, &packet, h->vectors->region.base, h->size, UCS_MEMORY_TYPE_HOST, NULL,
                      NULL);
    else
        dsp_link_notify(s->links[0].link, &packet);
}

static enum dsp_status pass_piece(struct dsp_window *h, struct dsp_error *err)
{
    struct dsp_session *s = h->session;
    h->waiting = true;
    if (s->channel) {
        send_packet(h, h->state == DSP_WINDOW_LOADING ? DSP_PACKET_GET : DSP_PACKET_PUT);
        dsp_progress_wait(s->progress, is_answered, h, INFINITY);
    }
    DSP_TRY(dsp_session_outcome(s, err));
    if (h->waiting)
        return dsp_fail(err, DSP_UNANSWERED, "%s", s->why.text);
    h->piece++;
    h->taken = 0;
    return DSP_OK;
}

/* The whole. */

enum dsp_status dsp_window_save(struct dsp_window *h, const void *bytes, size_t size, struct dsp_error *err)
{
    if (h->state != DSP_WINDOW_SAVING || (size > 0 && !bytes))
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_save() takes bytes, after DSP_BATCH_SAVE");
    for (size_t at = 0, count; at < size; at += count) {
        count = DSP_MIN(size - at, DSP_PIECE_SIZE - h->size);
        memcpy((char *)h->vectors->region.base + h->size, (const char *)bytes + at, count);
        if ((h->size += count) == DSP_PIECE_SIZE)
            DSP_TRY(pass_piece(h, err));
    }
    return DSP_OK;
}

enum dsp_status dsp_window_load(struct dsp_window *h, void *bytes, size_t size, struct dsp_error *err)
{
    if (h->state != DSP_WINDOW_LOADING || (size > 0 && !bytes))
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_load() takes room for bytes, after DSP_BATCH_LOAD");
    for (size_t at = 0, count; at < size; at += count) {
        if (h->taken == DSP_PIECE_SIZE)
            DSP_TRY(pass_piece(h, err));
        if (h->taken == h->size)
            return dsp_fail(err, DSP_ERR_INPUT, "the training state is shorter than what is being loaded");
        count = DSP_MIN(size - at, h->size - h->taken);
        memcpy((char *)bytes + at, (char *)h->vectors->region.base + h->taken, count);
        h->taken += count;
    }
    return DSP_OK;
}

/* The head may give its next order as soon as shard 0 has the last piece, so the worker does not wait to hear
 * that it has. The window is safe until then, since only an order leads to another write. */
bool dsp_window_finish(struct dsp_window *h)
{
    bool saves = h->state == DSP_WINDOW_SAVING;
    if (saves && h->session->channel)
        send_packet(h, DSP_PACKET_PUT);
    while (!saves && !h->waiting && h->size == DSP_PIECE_SIZE)
        pass_piece(h, &(struct dsp_error){0});
    DSP_FSM_MOVE(states, h->state, DSP_WINDOW_NONE);
    return !h->waiting;
}
