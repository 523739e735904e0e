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

void dsp_window_free(struct dsp_window *window);

/* Drops all that belongs to a session. */
void dsp_window_reset(struct dsp_window *window, bool is_newcomer, bool mapped);

void dsp_window_request(struct dsp_window *window);

/* Takes the head's order to save or to load. */
enum dsp_status dsp_window_on_order(struct dsp_window *window, const Dsp__Handover *order, bool loads,
                                    struct dsp_error *err);
void dsp_window_on_packet(struct dsp_window *window, const struct dsp_packet *packet,
                          struct dsp_payload payload);

/* The caller is told of the order. */
void dsp_window_begin(struct dsp_window *window);

/* As dsp_worker_save() and dsp_worker_load(). */
enum dsp_status dsp_window_save(struct dsp_window *window, const void *bytes, size_t size,
                                struct dsp_error *err);
enum dsp_status dsp_window_load(struct dsp_window *window, void *bytes, size_t size, struct dsp_error *err);

/* Moves the last pieces, on the caller's report. Returns whether all have passed. */
bool dsp_window_finish(struct dsp_window *window);

static inline bool dsp_window_owes_report(const struct dsp_window *window)
{
    return window->state == DSP_WINDOW_LOADING || window->state == DSP_WINDOW_SAVING;
}
