/* Messages may carry 16-bit values, which pass through a buffer of their own. The worker's vectors are always
 * fp32. If they are on a GPU, gpu.h says how they get to and from there. */
#include <stdlib.h>

#include "cpu/convert.h"
#include "worker/lib/worker.h"

enum dsp_status dsp_exchange_open(struct dsp_worker *w,
                                  void (*broken)(void *route, const struct dsp_error *why),
                                  struct dsp_error *err)
{
    const Dsp__JoinReply *welcome = w->welcome;
    if ((welcome->push_type == DSP_BINNED) != w->job.reproducible)
        return dsp_fail(err, DSP_ERR_MISMATCH, "dsparam.reproducible has changed since this worker started");
    if (welcome->push_type > DSP_BINNED || welcome->broadcast_type > DSP_F16 || welcome->n_routes == 0 ||
        welcome->n_routes > dsp_layout_most_shards(&w->layout))
        return dsp_fail(err, DSP_ERR_PROTOCOL,
                        "the head asks for data types or shards that this library cannot serve");
    w->routes = dsp_alloc(welcome->n_routes, sizeof *w->routes);
    for (size_t i = 0; i < welcome->n_routes; i++) {
        struct dsp_route *r = &w->routes[w->route_count++];
        *r = (struct dsp_route){w, dsp_layout_slice(&w->layout, i, welcome->n_routes),
                                welcome->routes[i]->data_path, .version = DSP_NO_VERSION};
        if (r->in_place > (w->gpu.inbox ? DSP__DATA_PATH__CUDA_IPC : DSP__DATA_PATH__SHARED_MEMORY))
            return dsp_fail(err, DSP_ERR_PROTOCOL, "shard %zu claims memory that it was not offered", i);
        if (dsp_link_open(w->transport, welcome->routes[i]->ucx_address, broken, r, &r->link, err) != DSP_OK)
            return dsp_wrap(err, "shard %zu", i);
    }
    return DSP_OK;
}

void dsp_exchange_hang_up(struct dsp_worker *w)
{
    for (struct dsp_route *r = w->routes; r < w->routes + w->route_count; r++) {
        if (r->link)
            dsp_link_close(r->link);
        r->link = NULL;
    }
}

bool dsp_exchange_close(struct dsp_worker *w)
{
    if (w->transport)
        dsp_transport_close(w->transport);
    bool exposed = false;
    for (size_t i = 0; i < w->route_count; i++)
        exposed |= w->routes[i].in_place && w->routes[i].download.asked;
    free(w->routes);
    w->transport = NULL;
    w->routes = NULL;
    w->route_count = 0;
    return exposed;
}

/* A chunk on its way. */
struct transfer {
    struct dsp_route *route;
    struct dsp_extent extent; /* In the whole vector. */
    enum dsp_dtype type;
    void *halves;             /* NULL unless it is of 16 bits. */
    ucs_memory_type_t memory; /* Of what UCX is given. */
};

static struct transfer *new_transfer(struct dsp_route *r, const struct dsp_packet *packet)
{
    struct transfer *t = DSP_NEW(struct transfer);
    *t = (struct transfer){r, dsp_chunk_extent(r->slice.count, packet->type, packet->chunk),
                           .type = packet->type};
    t->extent.offset += r->slice.offset;
    bool direct = t->type == DSP_F32 && r->worker->gpu.messages == DSP_UCX_DIRECT;
    t->memory = direct ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    if (t->type == DSP_BF16 || t->type == DSP_F16)
        t->halves = dsp_reserve(NULL, &(size_t){0}, t->extent.count, dsp_dtype_size(t->type));
    return t;
}

static size_t size_of(const struct transfer *t)
{
    return t->extent.count * dsp_dtype_size(t->type);
}

static void free_transfer(struct transfer *t)
{
    free(t->halves);
    free(t);
}

/* To the shards. */

static void send_more(struct dsp_route *r);

/* A send fails only with its link, which says so itself. */
static void on_sent(void *transfer, DSP_UNUSED bool ok)
{
    struct dsp_route *r = ((struct transfer *)transfer)->route;
    free_transfer(transfer);
    r->upload.chunks_out--;
    send_more(r);
}

/* Puts a stretch of the upload where its route has it. If the GPU fails, the link is gone. */
static void put(struct dsp_route *r, struct dsp_extent extent)
{
    if (r->upload.packet.kind == DSP_PACKET_INIT_PUSH)
        dsp_gpu_put_parameters(r->worker, r->in_place, extent);
    else
        dsp_gpu_put_gradient(r->worker, r->in_place, extent);
}

static const void *prepare_payload(const struct transfer *t)
{
    const struct dsp_worker *w = t->route->worker;
    const struct dsp_packet *packet = &t->route->upload.packet;
    bool supplying = packet->kind == DSP_PACKET_INIT_PUSH;
    if (t->memory == UCS_MEMORY_TYPE_CUDA)
        return (supplying ? w->gpu.params : w->gpu.gradient) + t->extent.offset;

    put(t->route, t->extent);
    if (t->type == DSP_BINNED)
        return w->region.bins + t->extent.offset;
    const float *values = (supplying ? w->region.params : w->region.gradient) + t->extent.offset;
    if (!t->halves)
        return values;
    dsp_narrow(t->halves, t->type, values, t->extent.count, 1 / packet->scale);
    return t->halves;
}

static void send_more(struct dsp_route *r)
{
    struct dsp_upload *u = &r->upload;
    while (r->link && u->chunks_unsent > 0 && u->chunks_out < DSP_PACKET_WINDOW) {
        u->packet.chunk = (uint32_t)(dsp_chunk_count(r->slice.count, u->packet.type) - u->chunks_unsent--);
        struct transfer *t = new_transfer(r, &u->packet);
        const void *payload = prepare_payload(t);
        if (!r->link) {
            free_transfer(t);
            return;
        }
        u->chunks_out++;
        dsp_link_send(r->link, &u->packet, payload, size_of(t), t->memory, on_sent, t);
    }
}

static void upload(struct dsp_route *r, struct dsp_packet packet)
{
    struct dsp_upload *u = &r->upload;
    u->packet = packet;
    if (r->in_place) {
        put(r, r->slice);
        if (r->link)
            dsp_link_notify(r->link, &u->packet);
    } else {
        u->chunks_unsent = dsp_chunk_count(r->slice.count, packet.type);
        send_more(r);
    }
}

void dsp_exchange_supply(struct dsp_worker *w)
{
    for (struct dsp_route *r = w->routes; r < w->routes + w->route_count; r++) {
        upload(r, (struct dsp_packet){DSP_PACKET_INIT_PUSH, w->identity, .scale = 1});
        /* Or else it must compute with rounded values, like the others. */
        if (w->welcome->broadcast_type == DSP_F32)
            r->version = 0;
    }
}

void dsp_exchange_push(struct dsp_worker *w, struct dsp_stamp stamp, double weight)
{
    for (struct dsp_route *r = w->routes; r < w->routes + w->route_count; r++) {
        /* In place there is no wire to save. On one, 16 bits carry the mean, since a sum would overflow fp16.
         */
        enum dsp_dtype type =
            r->in_place && !w->region.bins ? DSP_F32 : (enum dsp_dtype)w->welcome->push_type;
        float scale = dsp_dtype_size(type) == 2 && weight > 0 ? (float)weight : 1;
        upload(r, (struct dsp_packet){DSP_PACKET_PUSH, stamp, .type = type, .scale = scale});
    }
}

/* From the shards. */

static bool fetch_slice(struct dsp_route *r, uint64_t wanted, bool exact)
{
    const struct dsp_worker *w = r->worker;
    struct dsp_download *d = &r->download;
    uint64_t held = exact && d->type != DSP_F32 ? DSP_NO_VERSION : r->version;
    if (!d->asked && held != DSP_NO_VERSION && held >= wanted)
        return true;

    /* More work in the open step makes a pull for the next version premature. The new pull withdraws it. */
    if (!d->asked || wanted < d->wanted) {
        enum dsp_dtype type = exact ? DSP_F32 : (enum dsp_dtype)w->welcome->broadcast_type;
        *d = (struct dsp_download){
            .asked = true, .wanted = wanted, .held = held, .type = type, .serial = d->serial + 1};
        struct dsp_packet pull = {DSP_PACKET_PULL, w->identity, .type = type, .serial = d->serial,
                                  .have_version = held};
        pull.stamp.step = wanted;
        dsp_link_notify(r->link, &pull);
    }
    return false;
}

bool dsp_exchange_fetch(struct dsp_worker *w, uint64_t wanted, bool exact)
{
    bool whole = true;
    for (size_t i = 0; i < w->route_count; i++)
        whole &= fetch_slice(&w->routes[i], wanted, exact);
    return whole;
}

static void on_received(void *transfer, bool ok)
{
    struct transfer *t = transfer;
    struct dsp_route *r = t->route;
    struct dsp_download *d = &r->download;
    if (ok && t->halves)
        dsp_widen(r->worker->region.params + t->extent.offset, t->halves, t->type, t->extent.count);
    if (ok && t->memory == UCS_MEMORY_TYPE_HOST)
        dsp_gpu_take_parameters(r->worker, r->in_place, t->extent);
    if (ok && ++d->chunks_in == dsp_chunk_count(r->slice.count, t->type)) {
        r->version = d->version;
        d->asked = false;
    }
    free_transfer(t);
}

static void receive_chunk(struct dsp_route *r, const struct dsp_packet *packet, struct dsp_payload payload)
{
    const struct dsp_worker *w = r->worker;
    struct dsp_download *d = &r->download;
    bool agrees = d->chunks_offered++ == 0 || d->version == packet->stamp.step;
    d->version = agrees ? packet->stamp.step : DSP_NO_VERSION;
    r->version = DSP_NO_VERSION;
    struct transfer *t = new_transfer(r, packet);
    float *params = t->memory == UCS_MEMORY_TYPE_CUDA ? w->gpu.params : w->region.params;
    dsp_transport_receive(w->transport, payload, t->halves ? t->halves : params + t->extent.offset, t->memory,
                          on_received, t);
}

static bool is_whole_chunk(const struct dsp_route *r, const struct dsp_packet *packet, size_t size)
{
    return packet->chunk < dsp_chunk_count(r->slice.count, packet->type) &&
           size == dsp_chunk_extent(r->slice.count, packet->type, packet->chunk).count *
                       dsp_dtype_size(packet->type);
}

void dsp_exchange_packet(void *worker, const struct dsp_packet *packet, struct dsp_payload payload)
{
    struct dsp_worker *w = worker;
    struct dsp_route *r = packet->shard < w->route_count ? &w->routes[packet->shard] : NULL;
    bool expected = r && r->link && r->download.asked && packet->kind == DSP_PACKET_VALUES &&
                    packet->serial == r->download.serial &&
                    packet->stamp.credential == w->identity.credential &&
                    packet->stamp.incarnation == w->identity.incarnation;
    if (!expected) {
        dsp_transport_decline(w->transport, payload);
    } else if (!payload.descriptor) {
        if (packet->stamp.step != r->download.held) /* Or else the shard has written nothing. */
            dsp_gpu_take_parameters(w, r->in_place, r->slice);
        r->version = packet->stamp.step;
        r->download.asked = false;
    } else if (is_whole_chunk(r, packet, payload.size)) {
        receive_chunk(r, packet, payload);
    } else {
        dsp_transport_decline(w->transport, payload);
        dsp_worker_end(
            w, &(struct dsp_error){DSP_ERR_PROTOCOL, "a shard sent a chunk that does not fit the model"});
    }
}
