#include "worker/lib/join.h"

#include "worker/lib/dispatch.h"
#include "worker/lib/gpu_paths.h"
#include "worker/lib/push.h"

#define LENGTHS_PER_FRAME (1 << 18)
#define MAX_IDLE_SESSIONS 20

/* Runs the loop until the session is not in the given state, which it may have left already. */

struct wait {
    const struct dsp_session *session;
    enum dsp_session_state state;
};

static bool has_moved(void *wait)
{
    const struct wait *w = wait;
    return w->session->state != w->state;
}

static void await_move(struct dsp_session *s, enum dsp_session_state from, double timeout_s)
{
    dsp_progress_wait(s->progress, has_moved, &(struct wait){s, from}, timeout_s);
}

/* Connecting. */

static enum dsp_status try_head(struct dsp_worker *w, const struct dsp_search *search, struct dsp_error *err)
{
    struct dsp_session *s = &w->session;
    union dsp_address address;
    struct dsp_key key;

    /* The last session, or even a try that failed, may have brought the main role and what goes with it. */
    dsp_flow_reset(&w->flow);
    dsp_user_states_clear(&w->states.arriving);
    dsp_user_states_clear(&w->states.handover);

    DSP_TRY(dsp_search_locate(search, &address, &key, err));
    s->head = dsp_address_text(&address);
    s->channel = dsp_channel_connect(&w->progress.loop, &address, &key, &dsp_worker_channel_events, w);
    dsp_session_move(s, DSP_SESSION_CONNECTING);
    await_move(s, DSP_SESSION_CONNECTING, fmax(search->start_s + search->timeout_s - dsp_now_s(), 1));
    if (s->state == DSP_SESSION_CONNECTING)
        dsp_session_close(s, DSP_ERROR(DSP_ERR_TIMEOUT, "the head at %s does not answer", s->head.text));
    if (s->channel)
        return DSP_OK;
    *err = s->why;
    return dsp_error_code(err);
}

enum dsp_status dsp_join_connect(struct dsp_worker *w, double timeout_s, struct dsp_error *err)
{
    struct dsp_session *s = &w->session;
    struct dsp_search search = {&w->locator, timeout_s, s->took_part, .start_s = dsp_now_s()};
    struct dsp_error why;
    while (s->state == DSP_SESSION_DOWN && try_head(w, &search, &why) != DSP_OK) {
        if (s->draining) /* It stays only for a head that is there. */
            dsp_session_end(s, &(struct dsp_error){DSP_RELEASED, "it was leaving when the head went"});
        if (s->state == DSP_SESSION_ENDED || !dsp_search_retry(&search, &why)) {
            dsp_session_give_up(s, why);
            break;
        }
        if (why.text[0])
            dsp_session_log(s, why.text);
        await_move(s, DSP_SESSION_DOWN, search.pause_s);
    }
    return dsp_session_outcome(s, err);
}

/* A daemon that was frozen, and has been replaced, may yet wake and answer a pull. */
enum dsp_status dsp_join_leave_shards(struct dsp_worker *w, struct dsp_error *err)
{
    if (dsp_exchange_close(&w->exchange) && dsp_vectors_renew(&w->vectors, err) != DSP_OK)
        dsp_session_end(&w->session, err);
    return dsp_session_outcome(&w->session, err);
}

static enum dsp_status reconnect(struct dsp_worker *w, struct dsp_error *err)
{
    struct dsp_error why = w->session.why;
    if (++w->idle_sessions > MAX_IDLE_SESSIONS)
        return dsp_fail(err, DSP_ERR_LOST, "gave up after joining %d times in vain: %s", MAX_IDLE_SESSIONS,
                        why.text);
    dsp_error_prefix(&why, "joining the job again");
    dsp_session_log(&w->session, why.text);
    DSP_TRY(dsp_join_leave_shards(w, err));
    dsp_leases_clear(&w->leases);
    dsp_sum_drop(&w->sum);
    dsp_message_free(w->relays);
    w->relays = NULL;
    dsp_message_free(w->job_layout);
    w->job_layout = NULL;
    return dsp_join_connect(w, w->session.job->reconnect_s, err);
}

/* Joining. */

/* A worker first offers a layout for all that it trains. If the job has another, it takes that. */
static enum dsp_status lay_out(struct dsp_worker *w, struct dsp_error *err)
{
    if (!w->job_layout && !dsp_declaration_outgrows_layout(&w->declaration))
        return DSP_OK;
    DSP_TRY(dsp_declaration_lay_out(&w->declaration, w->job_layout, err));
    dsp_message_free(w->job_layout);
    w->job_layout = NULL;
    return dsp_vectors_reopen(&w->vectors, &w->declaration.layout, w->session.job->share, err);
}

static enum dsp_status ask_to_join(struct dsp_worker *w, struct dsp_error *err)
{
    struct dsp_session *s = &w->session;
    DSP_TRY(lay_out(w, err));
    if (!s->channel)
        return DSP_OK;
    DSP_TRY(dsp_exchange_open(&w->exchange, err));
    Dsp__Join join = *w->declaration.join;
    Dsp__FlowControl flow = dsp_flow_message(&w->flow);
    Dsp__Region region = w->vectors.region.handle;
    Dsp__GpuHandles gpu;
    join.name = w->name;
    join.manifest = w->declaration.manifest;
    join.ucx_address = dsp_transport_address(s->transport);
    join.flow_control = &flow;
    join.rewinds = w->states.has_own;
    join.region = s->job->share ? &region : NULL;
    region.machine = w->machine.id;
    if (s->job->share && w->vectors.gpu) {
        gpu = dsp_gpu_paths_offer(&w->vectors);
        region.gpu = &gpu;
    }
    if (!s->channel) /* The GPU has failed. */
        return DSP_OK;
    dsp_follower_fill_join(&w->follower, &join);
    dsp_channel_send(s->channel, DSP_FRAME(JOIN, join, &join), NULL);
    free(join.records);
    dsp_session_move(s, DSP_SESSION_JOINING);
    await_move(s, DSP_SESSION_JOINING, INFINITY);
    return DSP_OK;
}

static bool is_proven(void *worker)
{
    const struct dsp_worker *w = worker;
    return w->session.state != DSP_SESSION_PROVING ||
           dsp_exchange_pending(&w->exchange, 0).kind != DSP__TRANSFER__KIND__ECHO;
}

/* The head ends the session if the echoes stall. Pinning memory is slow and may fail, so it too comes before
 * the worker can be given a lease. */
static enum dsp_status prove_routes(struct dsp_worker *w, struct dsp_error *err)
{
    struct dsp_session *s = &w->session;
    dsp_progress_wait(s->progress, is_proven, w, INFINITY);
    if (s->state != DSP_SESSION_PROVING)
        return DSP_OK;
    DSP_TRY(dsp_exchange_prepare(&w->exchange, w->routes, err));
    Dsp__TransferTimes times = dsp_exchange_times(&w->exchange);
    dsp_session_send(s, DSP_FRAME(READY, ready, &times), 0);
    await_move(s, DSP_SESSION_PROVING, INFINITY);
    return DSP_OK;
}

/* The first worker of a new job sends its parameters and the samples' lengths. That of a resumed job sends
 * only the lengths. */
static enum dsp_status send_what_is_asked(struct dsp_worker *w, struct dsp_error *err)
{
    struct dsp_session *s = &w->session;
    const struct dsp_declaration *d = &w->declaration;
    if (w->join_reply->send_parameters && w->committed.seen_any)
        return dsp_fail(err, DSP_ERR_MISMATCH,
                        "the head at %s has started a new job, not resumed this worker's", s->head.text);
    if (w->join_reply->send_parameters && w->follower.is_half_loaded)
        return dsp_fail(err, DSP_ERR_LOST,
                        "the job has begun anew while this worker was loading its training state, so the "
                        "worker has none to give it; start the worker again");
    if (w->join_reply->send_parameters) {
        if (dsp_rounds_are_on(&w->rounds))
            dsp_rounds_offer_parameters(&w->rounds);
        if (!w->vectors.update_on_workers)
            dsp_exchange_push_parameters(&w->exchange);
        DSP_TRY(dsp_session_outcome(s, err));
        dsp_local_states_send_initial(&w->states);
        dsp_session_send(s, DSP_FRAME(PUSH_SENT, push_sent, &(Dsp__Metrics)DSP__METRICS__INIT), 0);
    }
    for (size_t sent = 0; w->join_reply->send_lengths && sent < d->length_count && s->channel;
         sent += LENGTHS_PER_FRAME) {
        Dsp__Lengths lengths = {DSP_MESSAGE(lengths),
                                .n_lengths = DSP_MIN(LENGTHS_PER_FRAME, d->length_count - sent),
                                .lengths = d->lengths + sent};
        dsp_session_send(s, DSP_FRAME(LENGTHS, lengths, &lengths), 0);
        dsp_progress_turn(&w->progress);
    }
    return DSP_OK;
}

enum dsp_status dsp_join(struct dsp_worker *w, struct dsp_error *err)
{
    struct dsp_session *s = &w->session;
    enum dsp_status status = DSP_OK;
    while (status == DSP_OK && !dsp_session_has_joined(s) &&
           (status = dsp_session_outcome(s, err)) == DSP_OK) {
        if (s->state == DSP_SESSION_PROVING)
            status = prove_routes(w, err);
        else
            status = s->state == DSP_SESSION_DOWN ? reconnect(w, err) : ask_to_join(w, err);
    }
    if (status == DSP_OK)
        status = send_what_is_asked(w, err);
    if (status != DSP_OK)
        dsp_session_end(s, err);
    return status;
}

void dsp_join_take_relays(struct dsp_worker *w)
{
    struct dsp_error err;
    if (dsp_exchange_add_relays(&w->exchange, w->relays, &err) != DSP_OK)
        dsp_session_end(&w->session, &err);
    dsp_message_free(w->relays);
    w->relays = NULL;
    dsp_session_send(&w->session, DSP_EMPTY_FRAME(RELAYS_TAKEN, relays_taken), 0);
}

enum dsp_status dsp_join_again(struct dsp_worker *w, struct dsp_error *err)
{
    DSP_TRY(dsp_join(w, err));
    if (w->stream.state != DSP_STREAM_NONE && w->states.has_own) /* The caller will rewind it. */
        w->stream.state = DSP_STREAM_READING;
    dsp_own_stream_send_claim(&w->stream);
    return w->states.used ? dsp_fail(err, DSP_RESTORED, "the worker has joined again; load its state")
                          : DSP_OK;
}
