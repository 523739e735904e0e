#include "server/head/room.h"

#include "common/bounds.h"
#include "server/head/placement.h"

enum dsp_status dsp_room_on_request(struct dsp_workers *all, struct dsp_worker_entry *w,
                                    const Dsp__RoomRequest *request, struct dsp_error *err)
{
    if (w->room_request || request->count == 0 || request->count > DSP_MAX_PARAMETERS)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "it asked for room twice, or for a model that cannot be");
    w->room_request = dsp_message_copy(request);
    w->reservations_due = 0;
    all->has_room_requests = true;
    return DSP_OK;
}

static void answer(struct dsp_worker_entry *w)
{
    dsp_message_free(w->room_request);
    w->room_request = NULL;
    dsp_conn_send(w->conn, DSP_EMPTY_FRAME(ROOM_MADE, room_made), NULL);
}

static void reserve(struct dsp_shards *shards, struct dsp_copy copy, Dsp__Init *init,
                    struct dsp_worker_entry *w)
{
    const Dsp__ShardJoin *daemon = shards->slots[copy.daemon].join;
    if (!daemon || strcmp(daemon->machine, w->room_request->machine) != 0)
        return;
    w->reservations_due++;
    dsp_shards_send_copy(shards, copy, DSP_COMMAND(RESERVE, reserve, init),
                         (struct dsp_stamp){.attempt = w->number});
}

/* The optimizer is the config's. A worker that offers its own sizes nothing before it has joined. */
static void pass_on(struct dsp_shards *shards, const struct dsp_config *config, struct dsp_worker_entry *w)
{
    const Dsp__RoomRequest *request = w->room_request;
    struct dsp_layout layout = {.count = request->count};
    if (config->reproducible)
        dsp_layout_cut_norm_blocks(&layout);
    bool sum_only = request->update_on_workers;
    struct dsp_store_shape shape = {.moments = sum_only ? 0 : dsp_config_moments(config, &config->optimizer),
                                    .averaged = !sum_only && config->ema_decay > 0,
                                    .sum_only = sum_only};
    Dsp__Init init = dsp_shards_describe_model(shards, &layout, shape);
    DSP_AUTOFREE uint32_t *replicas = dsp_placement_foresee(shards, init.shard_count);
    init.id = 1; /* Any but 0, which would make the slice empty. */
    for (init.shard = 0; init.shard < init.shard_count; init.shard++) {
        reserve(shards, (struct dsp_copy){.daemon = init.shard}, &init, w);
        if (replicas[init.shard] != DSP_NO_DAEMON && !sum_only)
            reserve(shards, (struct dsp_copy){replicas[init.shard], .number = init.shard + 1}, &init, w);
    }
    if (w->reservations_due == 0)
        answer(w);
}

void dsp_room_advance(struct dsp_workers *all, struct dsp_shards *shards, const struct dsp_spec *spec)
{
    if (!all->has_room_requests || !dsp_shards_are_ready(shards))
        return;
    all->has_room_requests = false;
    DSP_EACH_WORKER(w, all)
        if (w->room_request && w->reservations_due == 0)
            pass_on(shards, dsp_spec_config(spec), w);
}

void dsp_room_on_reserved(const struct dsp_workers *all, struct dsp_stamp stamp)
{
    struct dsp_worker_entry *w = stamp.attempt < DSP_MAX_WORKERS ? all->by_number[stamp.attempt] : NULL;
    if (w && w->room_request && w->reservations_due > 0 && --w->reservations_due == 0)
        answer(w);
}

void dsp_room_on_shard_lost(struct dsp_workers *all)
{
    DSP_EACH_WORKER(w, all)
        if (w->room_request)
            w->reservations_due = 0;
    all->has_room_requests = true;
}
