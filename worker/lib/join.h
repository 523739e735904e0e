/* Takes the session from down to joined: finds a head, and becomes a member of its job. A worker that has
 * lost its head, or has been evicted, drops its sum and its leases and joins as a new one would. Each
 * function runs the loop, and a failure ends the worker. */
#pragma once

#include "worker/lib/worker.h"

/* Waits for a head, with growing pauses, until one has described the job. */
enum dsp_status dsp_join_connect(struct dsp_worker *w, double timeout_s, struct dsp_error *err);

/* Joins the job, and connects again first if the session is down. */
enum dsp_status dsp_join(struct dsp_worker *w, struct dsp_error *err);

/* The same for a caller that was training. It returns DSP_RESTORED if that has user state to load. */
enum dsp_status dsp_join_again(struct dsp_worker *w, struct dsp_error *err);

/* Makes sure that no shard of a session that is down writes to the parameters any more. */
enum dsp_status dsp_join_leave_shards(struct dsp_worker *w, struct dsp_error *err);

/* Makes ready for the relays that the head has named, and tells it so. The session may close meanwhile. */
void dsp_join_take_relays(struct dsp_worker *w);
