/* The worker's end of a handover: the caller's training state, on its way to or from shard 0.
 *
 * It passes through the region's window a piece at a time, so it is never copied whole. Nothing moves unless
 * the caller is inside a call, which waits for each piece. */
#pragma once

#include "worker/lib/vectors.h"

enum dsp_window_state {
    DSP_WINDOW_NONE,
    DSP_WINDOW_NEEDED,    /* The worker is a newcomer, */
    DSP_WINDOW_REQUESTED, /* and has said that it is ready to load. */
    DSP_WINDOW_LOAD_DUE,
    DSP_WINDOW_LOADING,
    DSP_WINDOW_SAVE_DUE,
    DSP_WINDOW_SAVING,
};

struct dsp_window {
    struct dsp_session *session;
    struct dsp_vectors *vectors;
    enum dsp_window_state state;
    bool mapped;          /* Shard 0 reaches the window itself. */
    Dsp__Handover *order; /* The head's last. */

    uint32_t piece; /* How many have passed. */
    bool waiting;   /* For the shard's answer about the next. */
    size_t size;    /* Of what is in the window, */
    size_t taken;   /* and how much of that the caller has loaded. */
};

/* Drops all that belongs to a session. */
void dsp_window_reset(struct dsp_window *h, bool is_newcomer, bool mapped);

void dsp_window_request(struct dsp_window *h);

/* Takes the head's order to save or to load. */
enum dsp_status dsp_window_on_order(struct dsp_window *h, const Dsp__Handover *order, bool loads,
                                    struct dsp_error *err);
void dsp_window_on_packet(struct dsp_window *h, const struct dsp_packet *packet, struct dsp_payload payload);

/* The caller is told of the order. */
void dsp_window_begin(struct dsp_window *h);

/* As dsp_worker_save() and dsp_worker_load(). */
enum dsp_status dsp_window_save(struct dsp_window *h, const void *bytes, size_t size, struct dsp_error *err);
enum dsp_status dsp_window_load(struct dsp_window *h, void *bytes, size_t size, struct dsp_error *err);

/* Moves the last pieces, on the caller's report. Returns whether all have passed. */
bool dsp_window_finish(struct dsp_window *h);

static inline bool dsp_window_owes_report(const struct dsp_window *h)
{
    return h->state == DSP_WINDOW_LOADING || h->state == DSP_WINDOW_SAVING;
}
