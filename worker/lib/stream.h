/* A worker with a stream gets no samples from the head. It claims a place in the step for each micro-batch,
 * and the head's lease is the permission to run it. */
#pragma once

#include "worker/lib/leases.h"
#include "worker/lib/session.h"

enum dsp_stream_state {
    DSP_STREAM_NONE,    /* The worker leases the job's samples, or has not joined. */
    DSP_STREAM_READING, /* The caller owes a claim, or the stream's end. */
    DSP_STREAM_CLAIMED,
    DSP_STREAM_ENDED,
};

struct dsp_own_stream {
    struct dsp_session *session;
    struct dsp_leases *leases;
    enum dsp_stream_state state;
    bool is_muted;     /* The worker is a newcomer, and the head takes no claims from it yet. */
    Dsp__Claim *claim; /* The last. */
    Dsp__Claim guess;  /* The size of the last batch that was reported. */
    uv_timer_t expiry; /* Of a guess that has not been confirmed. */
};

/* Sends a claim, a guess or the stream's end. */
enum dsp_status dsp_own_stream_claim_or_end(struct dsp_own_stream *s, const Dsp__Claim *claim,
                                            struct dsp_error *err);

/* Tells a new session of a claim that was not granted, or of the stream's end. */
void dsp_own_stream_send_claim(struct dsp_own_stream *s);

/* Call it when the lease of a claim begins to run. */
void dsp_own_stream_on_lease(struct dsp_own_stream *s);

/* As dsp_worker_confirm(). */
bool dsp_own_stream_confirm(struct dsp_own_stream *s);
