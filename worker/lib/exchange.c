#include "worker/lib/exchange.h"

#include "worker/lib/gpu_paths.h"
#include "worker/lib/pull.h"
#include "worker/lib/push.h"

static void on_packet(void *exchange, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_exchange *x = exchange;
    struct dsp_session *s = x->session;
    struct dsp_route *r = packet->shard < x->route_count ? &x->routes[packet->shard] : NULL;
    bool is_ours = r && dsp_route_link(r, false) && packet->stamp.credential == s->stamp.credential &&
                   packet->stamp.incarnation == s->stamp.incarnation;
    x->moves += is_ours;
    if (is_ours && packet->kind == DSP_PACKET_ECHO) {
        dsp_echo_on_packet(&r->echo, packet, payload);
    } else if (is_ours && (packet->kind == DSP_PACKET_PUT || packet->kind == DSP_PACKET_GET)) {
        dsp_window_on_packet(x->window, packet, payload);
    } else if (is_ours && packet->kind == DSP_PACKET_VALUES) {
        dsp_route_on_values(r, packet, payload);
    } else {
        dsp_transport_decline(s->transport, payload);
    }
}

/* What the head is told of transfers. */

Dsp__Transfer dsp_exchange_pending(const struct dsp_exchange *x, uint64_t committed)
{
    Dsp__Transfer t = DSP__TRANSFER__INIT;
    for (size_t i = 0; i < x->route_count && t.kind == DSP__TRANSFER__KIND__NONE; i++) {
        const struct dsp_route *r = &x->routes[i];
        t.shard = (uint32_t)i;
        if (r->echo.rounds_left > 0)
            t.kind = DSP__TRANSFER__KIND__ECHO;
        else if (r->push.chunks_out > 0)
            t.kind = DSP__TRANSFER__KIND__PUSH;
        else if (r->pull.unanswered && r->pull.packet.stamp.step <= committed)
            t.kind = DSP__TRANSFER__KIND__PULL;
    }
    return t;
}

/* What was timed before there was a relay included the other workers' copies, so it no longer counts. */
static double seconds_for(const struct dsp_route *r, const struct dsp_stopwatch *w, enum dsp_dtype type)
{
    size_t bytes = dsp_dtype_bytes(type, r->slice.count);
    double estimate_s = dsp_echo_estimate_s(&r->echo, bytes);
    double seconds = w->count == 0 || (r->exchange->relays_pulls && dsp_route_has_relay(r))
                         ? estimate_s
                         : fmin(w->last_s[0], w->count == 1 ? estimate_s : w->last_s[1]);
    return r->exchange->session->is_guest ? dsp_echo_add_flight(&r->echo, bytes, seconds) : seconds;
}

Dsp__TransferTimes dsp_exchange_times(const struct dsp_exchange *x)
{
    Dsp__TransferTimes times = {DSP_MESSAGE(transfer_times), .bytes_sent = x->session->bytes_sent,
                                .bytes_received = x->session->bytes_received};
    DSP_EACH_ROUTE(r, x) {
        times.pull_s = fmax(times.pull_s, seconds_for(r, &r->pulls, x->broadcast_type));
        times.push_s = fmax(times.push_s, seconds_for(r, &r->pushes, x->push_type));
        times.round_trip_s = fmax(times.round_trip_s, isfinite(r->echo.bare_s) ? r->echo.bare_s : 0);
    }
    return times;
}

bool dsp_exchange_uses_network(const struct dsp_exchange *x)
{
    DSP_EACH_ROUTE(r, x)
        if (r->path == DSP__DATA_PATH__MESSAGES)
            return true;
    return false;
}

/* Opening and closing. */

static enum dsp_status check_route(const struct dsp_exchange *x, const Dsp__Route *route,
                                   struct dsp_error *err)
{
    if (route->daemon >= DSP_MAX_DAEMONS ||
        route->data_path > (x->vectors->lender ? DSP__DATA_PATH__CUDA_IPC : DSP__DATA_PATH__SHARED_MEMORY))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "daemon %u claims memory that it was not given",
                        route->daemon);
    return DSP_OK;
}

enum dsp_status dsp_exchange_open(struct dsp_exchange *x, struct dsp_error *err)
{
    struct dsp_session *s = x->session;
    if (s->transport)
        return DSP_OK;
    DSP_TRY(dsp_transport_open(&s->progress->loop, s->ucx, on_packet, x, &s->transport, err));
    if (s->is_guest)
        dsp_transport_use_tunnel(s->transport, s->channel);
    return DSP_OK;
}

enum dsp_status dsp_exchange_connect(struct dsp_exchange *x, const struct dsp_layout *layout,
                                     const Dsp__Routes *reply, struct dsp_error *err)
{
    if ((reply->push_type == DSP_BINNED) != (layout->norm_block > 0))
        return dsp_fail(err, DSP_ERR_MISMATCH, "dsparam.reproducible has changed since this worker started");
    bool is_quantized = dsp_dtype_is_quantized(reply->push_type) &&
                        reply->broadcast_type == reply->push_type && !x->vectors->gpu;
    if ((!is_quantized && (reply->push_type > DSP_BINNED || reply->broadcast_type > DSP_F16)) ||
        reply->n_routes == 0 || reply->n_routes > dsp_layout_most_shards(layout))
        return dsp_fail(err, DSP_ERR_PROTOCOL,
                        "the head asks for data types or shards that this library cannot serve");
    x->push_type = (enum dsp_dtype)reply->push_type;
    x->broadcast_type = (enum dsp_dtype)reply->broadcast_type;
    x->routes = dsp_alloc(x->route_count = reply->n_routes, sizeof *x->routes);
    for (size_t i = 0; i < x->route_count; i++) {
        x->routes[i] = (struct dsp_route){x, dsp_layout_slice(layout, i, x->route_count),
                                          reply->routes[i]->data_path, .version = DSP_NO_VERSION};
        STAILQ_INIT(&x->routes[i].push.staged);
        DSP_TRY(check_route(x, reply->routes[i], err));
    }
    DSP_TRY(dsp_session_open_links(x->session, reply, err));
    /* A guest's routes share one link, which may be slow. */
    size_t most = dsp_ceil_div(DSP_CHUNK_ELEMENTS, x->session->is_guest ? 4 * x->route_count : 1);
    for (size_t i = 0; i < x->route_count; i++) {
        struct dsp_route *r = &x->routes[i];
        size_t count = r->path == DSP__DATA_PATH__MESSAGES ? DSP_MIN(r->slice.count, most) : 0;
        DSP_TRY(dsp_echo_begin(&r->echo, x->session, (uint16_t)i, count * sizeof(float), err));
    }
    return DSP_OK;
}

enum dsp_status dsp_exchange_prepare(struct dsp_exchange *x, const Dsp__Routes *reply, struct dsp_error *err)
{
    struct dsp_vectors *v = x->vectors;
    bool uses_region = false;
    for (size_t i = 0; i < reply->n_routes; i++) {
        uses_region |= reply->routes[i]->data_path == DSP__DATA_PATH__SHARED_MEMORY;
        if (reply->routes[i]->data_path == DSP__DATA_PATH__CUDA_IPC)
            dsp_gpu_paths_check(v, reply->routes[i]);
    }
    if (uses_region)
        DSP_TRY(dsp_vectors_use_region(v, err));
    if (!dsp_exchange_uses_network(x))
        return DSP_OK;
    if (v->gpu)
        dsp_gpu_paths_choose_messages(v);
    return dsp_vectors_register(v, err);
}

static enum dsp_status add_relay(struct dsp_exchange *x, const Dsp__Relay *relay, size_t number,
                                 struct dsp_error *err)
{
    if (!relay->route || relay->route->data_path == DSP__DATA_PATH__MESSAGES)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head named a relay that has not mapped this worker");
    DSP_TRY(check_route(x, relay->route, err));
    for (size_t i = 0; i < relay->n_shards; i++) {
        if (relay->shards[i] >= x->route_count)
            return dsp_fail(err, DSP_ERR_PROTOCOL, "the head named a relay for a shard that is not there");
        x->routes[relay->shards[i]].relay_path = relay->route->data_path;
        x->routes[relay->shards[i]].relay = number;
    }
    if (relay->route->data_path == DSP__DATA_PATH__SHARED_MEMORY)
        return dsp_vectors_use_region(x->vectors, err);
    dsp_gpu_paths_check(x->vectors, relay->route);
    return DSP_OK;
}

enum dsp_status dsp_exchange_add_relays(struct dsp_exchange *x, const Dsp__Relays *relays,
                                        struct dsp_error *err)
{
    for (size_t i = 0; i < relays->n_relays; i++)
        DSP_TRY(add_relay(x, relays->relays[i], i, err));
    x->relays_pulls = true;
    if (x->session->channel)
        dsp_session_open_relay_links(x->session, relays);
    return DSP_OK;
}

bool dsp_exchange_close(struct dsp_exchange *x)
{
    DSP_ASSERT(!x->session->channel);
    if (x->session->transport)
        dsp_transport_close(x->session->transport);
    x->session->transport = NULL;
    bool exposed = false;
    DSP_EACH_ROUTE(r, x) {
        exposed |= r->pull.unanswered && dsp_route_path(r, r->pull.relayed) != DSP__DATA_PATH__MESSAGES;
        exposed |= x->window->waiting && r->path != DSP__DATA_PATH__MESSAGES;
        dsp_route_drop_push(r);
        dsp_feedback_clear(&r->push.feedback);
        dsp_ucx_deregister(x->session->ucx, r->echo.bytes);
    }
    dsp_staging_clear(&x->staging);
    dsp_vectors_stop_lending(x->vectors);
    free(x->routes);
    x->routes = NULL;
    x->route_count = 0;
    x->relays_push = x->relays_pulls = false;
    return exposed;
}
