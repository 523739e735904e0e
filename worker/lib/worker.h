/* A worker: the library's modules put together. The progress lock guards all of it. Only the files at the top
 * see this struct: api.c, report.c, step.c, next.c, join.c and dispatch.c. */
#pragma once

#include <stdatomic.h>

#include "proto/locator.h"
#include "worker/lib/declaration.h"
#include "worker/lib/flow_control.h"
#include "worker/lib/follower.h"
#include "worker/lib/rounds.h"
#include "worker/lib/stream.h"

struct dsp_worker {
    /* What the caller gave, and what the first head said. */
    char *name;
    struct dsp_locator locator;
    struct dsp_machine machine;
    union dsp_address local; /* Of the interface that reaches the head. */
    struct dsp_job job;

    /* Each of these may use those above it. */
    struct dsp_progress progress;
    struct dsp_session session;
    struct dsp_declaration declaration;
    struct dsp_vectors vectors;
    struct dsp_window window;
    struct dsp_exchange exchange;
    struct dsp_leases leases;
    struct dsp_own_stream stream;
    struct dsp_flow flow;
    struct dsp_follower follower;
    struct dsp_local_states states;
    struct dsp_sum sum;
    struct dsp_rounds rounds;

    struct {
        uint64_t step, updates; /* As of the last commit that the worker has heard of. */
        double loss_scale;      /* Of the step after it. */
        bool seen_any;          /* In any session, the job has been past step 0. */
    } committed;
    Dsp__Routes *routes;
    Dsp__Relays
        *relays; /* Until they are taken, which may be slow, and so waits for the caller's next call. */
    Dsp__JoinReply *join_reply;
    Dsp__Layout *job_layout; /* What the head has answered the last Join with, or NULL. */
    bool layout_requested;   /* In this session. */

    struct {
        uv_timer_t timer;
        Dsp__Transfer__Kind kind; /* As the head was last told, */
        uint64_t moves;           /* and the exchange's count then. */
    } transfer_news;
    unsigned idle_sessions; /* How many in a row have ended before the worker had any part in a step. */

    uv_async_t leave; /* Raised from any thread, to drain or to cancel. */
    atomic_bool cancelled;
};
