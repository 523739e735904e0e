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

void dsp_window_free(struct dsp_window *window)
{
    dsp_message_free(window->order);
}

void dsp_window_reset(struct dsp_window *window, bool is_newcomer, bool mapped)
{
    dsp_window_free(window);
    *window = (struct dsp_window){window->session, window->vectors,
                                  is_newcomer ? DSP_WINDOW_NEEDED : DSP_WINDOW_NONE, .mapped = mapped};
}

void dsp_window_request(struct dsp_window *window)
{
    DSP_FSM_MOVE(states, window->state, DSP_WINDOW_REQUESTED);
    dsp_session_send(window->session, DSP_EMPTY_FRAME(STATE_REQUEST, state_request), 0);
}

enum dsp_status dsp_window_on_order(struct dsp_window *window, const Dsp__Handover *order, bool loads,
                                    struct dsp_error *err)
{
    enum dsp_window_state due = loads ? DSP_WINDOW_LOAD_DUE : DSP_WINDOW_SAVE_DUE;
    if (!window->vectors->update_on_workers || !(states[window->state].next & DSP_TO(due)) ||
        (loads && !order->position))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head began a handover out of turn");
    DSP_FSM_MOVE(states, window->state, due);
    dsp_message_free(window->order);
    window->order = dsp_message_copy(order);
    return DSP_OK;
}

void dsp_window_begin(struct dsp_window *window)
{
    DSP_FSM_MOVE(states, window->state,
                 window->state == DSP_WINDOW_LOAD_DUE ? DSP_WINDOW_LOADING : DSP_WINDOW_SAVING);
    window->piece = 0;
    window->size = window->taken = window->state == DSP_WINDOW_LOADING ? DSP_PIECE_SIZE : 0;
}

/* A piece. */

static void on_received(void *context, bool ok)
{
    ((struct dsp_window *)context)->waiting = !ok;
}

void dsp_window_on_packet(struct dsp_window *window, const struct dsp_packet *packet,
                          struct dsp_payload payload)
{
    bool loads = window->state == DSP_WINDOW_LOADING;
    bool is_answer = window->waiting && packet->serial == window->order->serial &&
                     packet->chunk == window->piece && packet->piece_size <= DSP_PIECE_SIZE &&
                     payload.size == (loads && !window->mapped ? packet->piece_size : 0);
    if (is_answer)
        window->size = loads ? packet->piece_size : 0;
    if (is_answer && payload.size > 0) {
        dsp_transport_receive(window->session->transport, payload, window->vectors->region.base,
                              UCS_MEMORY_TYPE_HOST, on_received, window);
    } else {
        dsp_transport_decline(window->session->transport, payload);
        window->waiting &= !is_answer;
    }
}

static bool is_answered(void *context)
{
    const struct dsp_window *window = context;
    return !window->waiting || !window->session->channel;
}

static void send_packet(struct dsp_window *window, enum dsp_packet_kind kind)
{
    struct dsp_session *s = window->session;
    struct dsp_packet packet = {kind, s->stamp, window->piece, .serial = window->order->serial,
                                .piece_size = window->size};
    s->bytes_sent += kind == DSP_PACKET_PUT ? window->size : 0;
    if (kind == DSP_PACKET_PUT && !window->mapped && window->size > 0)
        dsp_link_send(s->links[0].link, &packet, window->vectors->region.base, window->size,
                      UCS_MEMORY_TYPE_HOST, NULL, NULL);
    else
        dsp_link_notify(s->links[0].link, &packet);
}

static enum dsp_status pass_piece(struct dsp_window *window, struct dsp_error *err)
{
    struct dsp_session *s = window->session;
    window->waiting = true;
    if (s->channel) {
        send_packet(window, window->state == DSP_WINDOW_LOADING ? DSP_PACKET_GET : DSP_PACKET_PUT);
        dsp_progress_wait(s->progress, is_answered, window, INFINITY);
    }
    DSP_TRY(dsp_session_outcome(s, err));
    if (window->waiting)
        return dsp_fail(err, DSP_UNANSWERED, "%s", s->why.text);
    s->bytes_received += window->size;
    window->piece++;
    window->taken = 0;
    return DSP_OK;
}

/* The whole. */

enum dsp_status dsp_window_save(struct dsp_window *window, const void *bytes, size_t size,
                                struct dsp_error *err)
{
    if (window->state != DSP_WINDOW_SAVING || (size > 0 && !bytes))
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_save() takes bytes, after DSP_BATCH_SAVE");
    for (size_t at = 0, count; at < size; at += count) {
        count = DSP_MIN(size - at, DSP_PIECE_SIZE - window->size);
        memcpy((char *)window->vectors->region.base + window->size, (const char *)bytes + at, count);
        if ((window->size += count) == DSP_PIECE_SIZE)
            DSP_TRY(pass_piece(window, err));
    }
    return DSP_OK;
}

enum dsp_status dsp_window_load(struct dsp_window *window, void *bytes, size_t size, struct dsp_error *err)
{
    if (window->state != DSP_WINDOW_LOADING || (size > 0 && !bytes))
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_load() takes room for bytes, after DSP_BATCH_LOAD");
    for (size_t at = 0, count; at < size; at += count) {
        if (window->taken == DSP_PIECE_SIZE)
            DSP_TRY(pass_piece(window, err));
        if (window->taken == window->size)
            return dsp_fail(err, DSP_ERR_INPUT, "the training state is shorter than what is being loaded");
        count = DSP_MIN(size - at, window->size - window->taken);
        memcpy((char *)bytes + at, (char *)window->vectors->region.base + window->taken, count);
        window->taken += count;
    }
    return DSP_OK;
}

/* The head may give its next order as soon as shard 0 has the last piece, so the worker does not wait to hear
 * that it has. The window is safe until then, since only an order leads to another write. */
bool dsp_window_finish(struct dsp_window *window)
{
    bool saves = window->state == DSP_WINDOW_SAVING;
    if (saves && window->session->channel)
        send_packet(window, DSP_PACKET_PUT);
    while (!saves && !window->waiting && window->size == DSP_PIECE_SIZE)
        pass_piece(window, &(struct dsp_error){0});
    DSP_FSM_MOVE(states, window->state, DSP_WINDOW_NONE);
    return !window->waiting;
}
