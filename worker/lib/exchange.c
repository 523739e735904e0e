#include "worker/lib/exchange.h"

#include "cpu/convert.h"
#include "worker/lib/echo.h"

/* The times of the last two transfers of one kind. The shorter counts, since a shard may have paused in one.
 */
struct stopwatch {
    double started_s, last_s[2];
    unsigned count;
};

static void stop(struct stopwatch *w)
{
    w->last_s[w->count++ % 2] = dsp_now_s() - w->started_s;
}

/* The way to one shard. */
struct dsp_route {
    struct dsp_exchange *exchange;
    struct dsp_extent slice;
    Dsp__DataPath path;
    uint64_t version; /* Of the slice in the worker's parameters, or DSP_NO_VERSION. */
    struct dsp_echo echo;
    struct stopwatch pushes, pulls; /* Of messages only. */

    struct {
        struct dsp_packet packet; /* A newer push replaces one that is under way. */
        size_t chunks_unsent, chunks_out;
    } push;

    struct pull {
        bool unanswered;
        struct dsp_packet packet; /* Once it is answered, its type is what the slice was rounded to. */
        size_t chunks_begun, chunks_in;
        uint64_t version; /* Of the chunks so far, or DSP_NO_VERSION if they differ. */
    } pull;
};

/* Returns NULL once the session is down, which a failure of the GPU may cause in the middle of anything. */
static struct dsp_link *link_of(const struct dsp_route *r)
{
    const struct dsp_session *s = r->exchange->session;
    return s->link_count > 0 ? s->links[r - r->exchange->routes].link : NULL;
}

/* A buffer for 16-bit values, while it is spare. */
struct dsp_halves {
    struct dsp_halves *next;
};

/* A chunk on its way. */
struct chunk {
    struct dsp_route *route;
    struct dsp_extent extent; /* In the whole vector. */
    enum dsp_dtype type;
    void *halves;             /* NULL unless its values have 16 bits. */
    ucs_memory_type_t memory; /* Of what UCX is given. */
};

/* There are as many buffers as chunks have been on their way at once. A failure ends the worker. */
static bool take_halves(struct dsp_exchange *x, void **out)
{
    struct dsp_error err;
    if (x->spare_halves) {
        *out = x->spare_halves;
        x->spare_halves = x->spare_halves->next;
    } else if (dsp_ucx_alloc(x->session->ucx, DSP_CHUNK_ELEMENTS * sizeof(uint16_t), out, &err) != DSP_OK) {
        dsp_session_end(x->session, &err);
        return false;
    }
    return true;
}

/* Returns NULL if the worker has ended for want of memory. */
static struct chunk *new_chunk(struct dsp_route *r, const struct dsp_packet *packet)
{
    void *halves = NULL;
    if ((packet->type == DSP_BF16 || packet->type == DSP_F16) && !take_halves(r->exchange, &halves))
        return NULL;
    struct chunk *c = DSP_NEW(struct chunk);
    *c = (struct chunk){r, dsp_chunk_extent(r->slice.count, packet->type, packet->chunk),
                        .type = packet->type, .halves = halves};
    c->extent.offset += r->slice.offset;
    bool direct = c->type == DSP_F32 && r->exchange->vectors->messages == DSP_UCX_DIRECT;
    c->memory = direct ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    return c;
}

static void free_chunk(struct chunk *c)
{
    struct dsp_exchange *x = c->route->exchange;
    if (c->halves) {
        *(struct dsp_halves *)c->halves = (struct dsp_halves){x->spare_halves};
        x->spare_halves = c->halves;
    }
    free(c);
}

/* Pushes. */

static void export_range(struct dsp_route *r, struct dsp_extent extent)
{
    bool is_init = r->push.packet.kind == DSP_PACKET_INIT_PUSH;
    (is_init ? dsp_vectors_export_parameters : dsp_vectors_export_gradient)(r->exchange->vectors, r->path,
                                                                            extent);
}

static const void *prepare_payload(const struct chunk *c)
{
    const struct dsp_vectors *v = c->route->exchange->vectors;
    const struct dsp_packet *packet = &c->route->push.packet;
    bool is_init = packet->kind == DSP_PACKET_INIT_PUSH;
    if (c->memory == UCS_MEMORY_TYPE_CUDA)
        return (is_init ? v->params : v->gradient) + c->extent.offset;

    export_range(c->route, c->extent);
    if (c->type == DSP_BINNED)
        return v->region.bins + c->extent.offset;
    const float *values = (is_init ? v->region.params : v->region.gradient) + c->extent.offset;
    if (!c->halves)
        return values;
    dsp_narrow(c->halves, c->type, values, c->extent.count, 1 / packet->scale);
    return c->halves;
}

static void send_more(struct dsp_route *r);

/* A send fails only with its link, which says so itself. */
static void on_sent(void *chunk, DSP_UNUSED bool ok)
{
    struct dsp_route *r = ((struct chunk *)chunk)->route;
    free_chunk(chunk);
    r->exchange->moves++;
    if (--r->push.chunks_out == 0 && r->push.chunks_unsent == 0)
        stop(&r->pushes);
    send_more(r);
}

static void send_more(struct dsp_route *r)
{
    struct dsp_packet *packet = &r->push.packet;
    while (link_of(r) && r->push.chunks_unsent > 0 && r->push.chunks_out < DSP_PACKET_WINDOW) {
        packet->chunk = (uint32_t)(dsp_chunk_count(r->slice.count, packet->type) - r->push.chunks_unsent--);
        struct chunk *c = new_chunk(r, packet);
        if (!c)
            return;
        const void *payload = prepare_payload(c);
        if (!link_of(r)) {
            free_chunk(c);
            return;
        }
        r->push.chunks_out++;
        dsp_link_send(link_of(r), packet, payload, c->extent.count * dsp_dtype_size(c->type), c->memory,
                      on_sent, c);
    }
}

static void push_slice(struct dsp_route *r, struct dsp_packet packet)
{
    r->push.packet = packet;
    if (r->path == DSP__DATA_PATH__MESSAGES) {
        r->push.chunks_unsent = dsp_chunk_count(r->slice.count, packet.type);
        r->pushes.started_s = dsp_now_s();
        send_more(r);
        return;
    }
    export_range(r, r->slice);
    if (link_of(r))
        dsp_link_notify(link_of(r), &packet);
}

void dsp_exchange_push_parameters(struct dsp_exchange *x)
{
    for (struct dsp_route *r = x->routes; r < x->routes + x->route_count; r++) {
        push_slice(r, (struct dsp_packet){DSP_PACKET_INIT_PUSH, x->session->stamp, .scale = 1});
        if (x->broadcast_type == DSP_F32) /* Otherwise it must pull rounded values, like the other workers. */
            r->version = 0;
    }
}

/* Mapped memory has no wire to save bytes on. As messages, 16 bits carry the mean, since a sum would overflow
 * fp16. */
void dsp_exchange_push_gradient(struct dsp_exchange *x, struct dsp_stamp stamp, double weight)
{
    for (struct dsp_route *r = x->routes; r < x->routes + x->route_count; r++) {
        enum dsp_dtype type =
            r->path == DSP__DATA_PATH__MESSAGES || x->push_type == DSP_BINNED ? x->push_type : DSP_F32;
        float scale = dsp_dtype_size(type) == 2 && weight > 0 ? (float)weight : 1;
        push_slice(r, (struct dsp_packet){DSP_PACKET_PUSH, stamp, .type = type, .scale = scale});
    }
}

/* Pulls. */

static uint64_t usable_version(const struct dsp_route *r, bool exact)
{
    return exact && r->pull.packet.type != DSP_F32 ? DSP_NO_VERSION : r->version;
}

bool dsp_exchange_has(const struct dsp_exchange *x, uint64_t version, bool exact)
{
    for (size_t i = 0; i < x->route_count && version != DSP_NO_VERSION; i++)
        if (x->routes[i].pull.unanswered || usable_version(&x->routes[i], exact) != version)
            return false;
    return true;
}

/* A worker that gets more work in the open step after its push needs the old version again. A pull for that
 * withdraws the one for the next version. */
void dsp_exchange_pull(struct dsp_exchange *x, uint64_t version, bool exact)
{
    DSP_ASSERT(dsp_session_has_joined(x->session));
    for (struct dsp_route *r = x->routes; r < x->routes + x->route_count; r++) {
        uint64_t have = usable_version(r, exact);
        if (r->pull.unanswered ? r->pull.packet.stamp.step <= version
                               : have != DSP_NO_VERSION && have >= version)
            continue;
        struct dsp_packet packet = {DSP_PACKET_PULL, x->session->stamp,
                                    .type = exact ? DSP_F32 : x->broadcast_type,
                                    .serial = r->pull.packet.serial + 1, .have_version = have};
        packet.stamp.step = version;
        r->pull = (struct pull){.unanswered = true, .packet = packet};
        dsp_link_notify(link_of(r), &packet);
    }
}

static void on_received(void *chunk, bool ok)
{
    struct chunk *c = chunk;
    struct dsp_route *r = c->route;
    struct dsp_vectors *v = r->exchange->vectors;
    if (ok && c->halves)
        dsp_widen(v->region.params + c->extent.offset, c->halves, c->type, c->extent.count);
    if (ok && c->memory == UCS_MEMORY_TYPE_HOST)
        dsp_vectors_import_parameters(v, r->path, c->extent);
    r->exchange->moves++;
    if (ok && ++r->pull.chunks_in == dsp_chunk_count(r->slice.count, c->type)) {
        stop(&r->pulls);
        r->version = r->pull.version;
        r->pull.unanswered = false;
    }
    free_chunk(c);
}

static void receive_chunk(struct dsp_route *r, const struct dsp_packet *packet, struct dsp_payload payload)
{
    const struct dsp_vectors *v = r->exchange->vectors;
    if (r->pull.chunks_begun == 0) /* Until then, it was waiting for the update. */
        r->pulls.started_s = dsp_now_s();
    bool agrees = r->pull.chunks_begun++ == 0 || r->pull.version == packet->stamp.step;
    r->pull.version = agrees ? packet->stamp.step : DSP_NO_VERSION;
    r->version = DSP_NO_VERSION;
    struct chunk *c = new_chunk(r, packet);
    if (!c) {
        dsp_transport_decline(r->exchange->session->transport, payload);
        return;
    }
    float *params = c->memory == UCS_MEMORY_TYPE_CUDA ? v->params : v->region.params;
    dsp_transport_receive(r->exchange->session->transport, payload,
                          c->halves ? c->halves : params + c->extent.offset, c->memory, on_received, c);
}

static bool is_whole_chunk(const struct dsp_route *r, const struct dsp_packet *packet, size_t size)
{
    return packet->chunk < dsp_chunk_count(r->slice.count, packet->type) &&
           size == dsp_chunk_extent(r->slice.count, packet->type, packet->chunk).count *
                       dsp_dtype_size(packet->type);
}

static void on_packet(void *exchange, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_exchange *x = exchange;
    struct dsp_session *s = x->session;
    struct dsp_route *r = packet->shard < x->route_count ? &x->routes[packet->shard] : NULL;
    bool is_ours = r && link_of(r) && packet->stamp.credential == s->stamp.credential &&
                   packet->stamp.incarnation == s->stamp.incarnation;
    x->moves += is_ours;
    if (is_ours && packet->kind == DSP_PACKET_ECHO) {
        dsp_echo_on_packet(&r->echo, packet, payload);
    } else if (is_ours && (packet->kind == DSP_PACKET_PUT || packet->kind == DSP_PACKET_GET)) {
        dsp_window_on_packet(x->window, packet, payload);
    } else if (!is_ours || packet->kind != DSP_PACKET_VALUES || !r->pull.unanswered ||
               packet->serial != r->pull.packet.serial) {
        dsp_transport_decline(s->transport, payload);
    } else if (!payload.descriptor) {
        if (packet->stamp.step != r->pull.packet.have_version) /* Otherwise the shard has written nothing. */
            dsp_vectors_import_parameters(x->vectors, r->path, r->slice);
        r->version = packet->stamp.step;
        r->pull.unanswered = false;
    } else if (is_whole_chunk(r, packet, payload.size)) {
        receive_chunk(r, packet, payload);
    } else {
        dsp_transport_decline(s->transport, payload);
        dsp_session_end(
            s, &(struct dsp_error){DSP_ERR_PROTOCOL, "a shard sent a chunk that does not fit the model"});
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

static double seconds_for(const struct dsp_route *r, const struct stopwatch *w, enum dsp_dtype type)
{
    double estimate_s = dsp_echo_estimate_s(&r->echo, r->slice.count * dsp_dtype_size(type));
    return w->count == 0 ? estimate_s : fmin(w->last_s[0], w->count == 1 ? estimate_s : w->last_s[1]);
}

Dsp__TransferTimes dsp_exchange_times(const struct dsp_exchange *x)
{
    Dsp__TransferTimes times = DSP__TRANSFER_TIMES__INIT;
    for (const struct dsp_route *r = x->routes; r < x->routes + x->route_count; r++) {
        times.pull_s = fmax(times.pull_s, seconds_for(r, &r->pulls, x->broadcast_type));
        times.push_s = fmax(times.push_s, seconds_for(r, &r->pushes, x->push_type));
    }
    return times;
}

/* Opening and closing. */

enum dsp_status dsp_exchange_open(struct dsp_exchange *x, struct dsp_error *err)
{
    struct dsp_session *s = x->session;
    return s->transport ? DSP_OK
                        : dsp_transport_open(&s->progress->loop, s->ucx, on_packet, x, &s->transport, err);
}

enum dsp_status dsp_exchange_connect(struct dsp_exchange *x, const struct dsp_layout *layout,
                                     const Dsp__Routes *reply, struct dsp_error *err)
{
    if ((reply->push_type == DSP_BINNED) != (layout->norm_block > 0))
        return dsp_fail(err, DSP_ERR_MISMATCH, "dsparam.reproducible has changed since this worker started");
    if (reply->push_type > DSP_BINNED || reply->broadcast_type > DSP_F16 || reply->n_routes == 0 ||
        reply->n_routes > dsp_layout_most_shards(layout))
        return dsp_fail(err, DSP_ERR_PROTOCOL,
                        "the head asks for data types or shards that this library cannot serve");
    x->push_type = (enum dsp_dtype)reply->push_type;
    x->broadcast_type = (enum dsp_dtype)reply->broadcast_type;
    x->routes = dsp_alloc(x->route_count = reply->n_routes, sizeof *x->routes);
    for (size_t i = 0; i < x->route_count; i++) {
        x->routes[i] = (struct dsp_route){x, dsp_layout_slice(layout, i, x->route_count),
                                          reply->routes[i]->data_path, .version = DSP_NO_VERSION};
        if (x->routes[i].path >
            (x->vectors->staging ? DSP__DATA_PATH__CUDA_IPC : DSP__DATA_PATH__SHARED_MEMORY))
            return dsp_fail(err, DSP_ERR_PROTOCOL, "shard %zu claims memory that it was not given", i);
    }
    DSP_TRY(dsp_session_open_links(x->session, reply, err));
    for (size_t i = 0; i < x->route_count; i++) {
        struct dsp_route *r = &x->routes[i];
        size_t count = r->path == DSP__DATA_PATH__MESSAGES ? DSP_MIN(r->slice.count, DSP_CHUNK_ELEMENTS) : 0;
        DSP_TRY(dsp_echo_begin(&r->echo, x->session, (uint16_t)i, count * sizeof(float), err));
    }
    return DSP_OK;
}

enum dsp_status dsp_exchange_register(struct dsp_exchange *x, struct dsp_error *err)
{
    for (size_t i = 0; i < x->route_count; i++)
        if (x->routes[i].path == DSP__DATA_PATH__MESSAGES)
            return dsp_vectors_register(x->vectors, err);
    return DSP_OK;
}

bool dsp_exchange_close(struct dsp_exchange *x)
{
    DSP_ASSERT(!x->session->channel);
    if (x->session->transport)
        dsp_transport_close(x->session->transport);
    x->session->transport = NULL;
    bool exposed = false;
    for (size_t i = 0; i < x->route_count; i++) {
        exposed |= x->routes[i].path != DSP__DATA_PATH__MESSAGES &&
                   (x->routes[i].pull.unanswered || x->window->waiting);
        dsp_ucx_deregister(x->session->ucx, x->routes[i].echo.bytes);
    }
    free(x->routes);
    x->routes = NULL;
    x->route_count = 0;
    return exposed;
}
