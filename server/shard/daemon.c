#include "server/shard/daemon.h"

#include <limits.h>
#include <unistd.h>

#include "common/bounds.h"
#include "common/log.h"
#include "proto/ucx_library.h"
#include "server/shard/op.h"
#include "server/shard/shard.h"

#define LAST_WORK_S 3

/* Runs a statement for each copy that has been opened. */
#define EACH_COPY(s, d)                                                                                   \
    for (struct dsp_shard **s##_at = (d)->copies, *(s); s##_at < (d)->copies + (d)->copy_count; s##_at++) \
        if (((s) = *s##_at))

struct dsp_daemon {
    struct dsp_daemon_core core;
    struct dsp_shard *copies[DSP_MAX_SHARDS + 1]; /* One that is no longer needed is emptied, and stays. */
    size_t copy_count;
    uint64_t disk_progress; /* At the last ping. */
    bool stuck;

    /* The head's commit record. It means nothing here, and goes with the daemon's copy of shard 0. */
    struct {
        uint64_t id, copy_id;
        struct dsp_user_states items, arriving;
    } record;
};

static enum dsp_status open_copy(struct dsp_daemon *d, uint32_t copy, struct dsp_error *err)
{
    if (copy >= DSP_COUNT_OF(d->copies))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "a daemon has no copy %u", copy);
    d->copy_count = DSP_MAX(d->copy_count, copy + 1);
    return d->copies[copy] ? DSP_OK : dsp_shard_open(&d->core, copy, &d->copies[copy], err);
}

void dsp_daemon_revoke_all(struct dsp_daemon *d)
{
    dsp_user_states_clear(&d->record.arriving);
    EACH_COPY(s, d)
        dsp_shard_revoke_all(s);
}

bool dsp_daemon_has_workers(const struct dsp_daemon *d)
{
    return dsp_shard_has_workers(d->copies[0]);
}

/* The commit record. */

enum dsp_status dsp_daemon_take_item(struct dsp_daemon *d, const Dsp__UserState *piece, struct dsp_error *err)
{
    return dsp_user_states_receive(&d->record.arriving, piece, NULL, err);
}

const struct dsp_user_states *dsp_daemon_record(const struct dsp_daemon *d)
{
    return &d->record.items;
}

/* The record changes all at once, so a head that dies halfway leaves the one before. */
static void hold(struct dsp_daemon *d, struct dsp_shard *s, const Dsp__Hold *command, struct dsp_stamp stamp)
{
    if (command->is_whole)
        dsp_user_states_clear(&d->record.items);
    for (size_t i = 0; i < command->n_dropped; i++)
        dsp_user_states_remove(&d->record.items, command->dropped[i]);
    dsp_user_states_move(&d->record.items, &d->record.arriving, NULL);
    d->record.id = command->id;
    d->record.copy_id = dsp_shard_last_init(s)->id;
    dsp_shard_answer(s, DSP_NOTICE(HELD, held, (&(Dsp__Hold){DSP_MESSAGE(hold), .id = command->id})), stamp);
}

static uint64_t record_of(const struct dsp_daemon *d, const struct dsp_shard *s)
{
    return dsp_shard_last_init(s)->id == d->record.copy_id ? d->record.id : 0;
}

/* Commands. */

static void survey(struct dsp_daemon *d, struct dsp_stamp stamp)
{
    DSP_AUTOFREE Dsp__Holding *copies = dsp_alloc(d->copy_count, sizeof *copies);
    DSP_AUTOFREE Dsp__Holding **list = dsp_alloc(d->copy_count, sizeof(Dsp__Holding *));
    Dsp__Holdings holdings = {DSP_MESSAGE(holdings), .copies = list};
    dsp_daemon_revoke_all(d);
    EACH_COPY(s, d) {
        const struct dsp_shard_core *c = dsp_shard_core(s);
        copies[c->copy] = (Dsp__Holding){DSP_MESSAGE(holding), c->copy, (Dsp__Init *)dsp_shard_last_init(s),
                                         c->version, record_of(d, s)};
        if (c->slice.count > 0)
            list[holdings.n_copies++] = &copies[c->copy];
    }
    dsp_shard_answer(d->copies[0], DSP_NOTICE(HOLDINGS, holdings, &holdings), stamp);
}

static void ping(struct dsp_daemon *d)
{
    uint64_t disk_progress = d->core.disk ? dsp_work_queue_progress(d->core.disk) : 0;
    Dsp__Pong pong = {DSP_MESSAGE(pong), .relay_moved = dsp_shard_take_relay_progress(d->copies[0]),
                      .fetch_moved = d->core.fetch_moved, .disk_moved = disk_progress != d->disk_progress};
    d->core.fetch_moved = false;
    d->disk_progress = disk_progress;
    dsp_shard_answer(d->copies[0], DSP_NOTICE(PONG, pong, &pong), (struct dsp_stamp){0});
}

/* A copy that has only had memory reserved keeps that. */
static enum dsp_status drop_earlier(struct dsp_daemon *d, const Dsp__Init *model, struct dsp_stamp stamp,
                                    struct dsp_error *err)
{
    Dsp__Command init = {DSP_MESSAGE(command), .what_case = DSP__COMMAND__WHAT_INIT,
                         .init = (Dsp__Init *)model};
    EACH_COPY(s, d)
        if (dsp_shard_core(s)->incarnation != stamp.incarnation &&
            (s == d->copies[0] || dsp_shard_last_init(s)->id))
            DSP_TRY(dsp_shard_execute(s, &init, stamp, err));
    return DSP_OK;
}

enum dsp_status dsp_daemon_execute(struct dsp_daemon *d, const Dsp__Command *command, struct dsp_stamp stamp,
                                   struct dsp_error *err)
{
    DSP_TRY(open_copy(d, command->copy, err));
    struct dsp_shard *s = d->copies[command->copy];
    switch (command->what_case) {
    case DSP__COMMAND__WHAT_PING:
        ping(d);
        return DSP_OK;
    case DSP__COMMAND__WHAT_SURVEY:
        survey(d, stamp);
        return DSP_OK;
    case DSP__COMMAND__WHAT_HOLD:
        hold(d, s, command->hold, stamp);
        return DSP_OK;
    case DSP__COMMAND__WHAT_RECALL:
        dsp_shard_answer(
            s, DSP_NOTICE(RECALLED, recalled, (&(Dsp__Hold){DSP_MESSAGE(hold), .id = record_of(d, s)})),
            stamp);
        return DSP_OK;
    case DSP__COMMAND__WHAT_DROP_EARLIER:
        return drop_earlier(d, command->drop_earlier, stamp, err);
    default:
        return dsp_shard_execute(s, command, stamp, err);
    }
}

/* Opening and closing. */

static struct dsp_transport *home_transport(const struct dsp_daemon *d)
{
    return dsp_shard_core(d->copies[0])->transport;
}

/* Without UCX, a daemon can still serve the workers of its own machine. */
static enum dsp_status check_ucx(const struct dsp_daemon *d, struct dsp_error *err)
{
    if (d->core.setup.tunnel || dsp_transport_check_ucx(home_transport(d), err) == DSP_OK)
        return DSP_OK;
    if (!d->core.setup.machine.id[0])
        return dsp_wrap(err, "all data must move as messages");
    if (!dsp_address_is_loopback(&d->core.setup.local))
        dsp_warn("workers on other machines cannot join: %s", err->text);
    *err = (struct dsp_error){0};
    return DSP_OK;
}

enum dsp_status dsp_daemon_open(const struct dsp_daemon_setup *setup, struct dsp_daemon **out,
                                struct dsp_error *err)
{
    struct dsp_daemon *d = DSP_NEW(struct dsp_daemon);
    struct dsp_daemon_core *c = &d->core;
    c->setup = *setup;
    c->ucx = dsp_ucx_open(setup->tunnel ? NULL : &setup->local, "the daemon");
    if (open_copy(d, 0, err) != DSP_OK)
        goto close_ucx;
    if (check_ucx(d, err) != DSP_OK || dsp_op_queues_open(c, err) != DSP_OK)
        goto close_home;
    c->buffers = dsp_buffer_pool_open(setup->loop, setup->device, c->ucx, &c->device_work);
    c->relay_buffers = dsp_buffer_pool_open(setup->loop, setup->device, c->ucx, &c->device_work);
    *out = d;
    return DSP_OK;

close_home:
    dsp_shard_close_transport(d->copies[0]);
    dsp_shard_free(d->copies[0]);
close_ucx:
    dsp_ucx_close(c->ucx);
    free(d);
    return dsp_error_code(err);
}

static bool is_busy(const struct dsp_daemon_core *c)
{
    return dsp_op_queues_are_busy(c) || (c->disk && dsp_work_queue_is_busy(c->disk));
}

bool dsp_daemon_is_stuck(struct dsp_daemon *d)
{
    double until_s = dsp_now_s() + (d->stuck ? 0 : LAST_WORK_S);
    while ((d->stuck = is_busy(&d->core)) && dsp_now_s() < until_s)
        uv_sleep(1);
    return d->stuck;
}

void dsp_daemon_close(struct dsp_daemon *d)
{
    struct dsp_daemon_core *c = &d->core;
    c->state = DSP_DAEMON_CLOSING;
    EACH_COPY(s, d)
        dsp_shard_begin_closing(s);
    dsp_op_queues_close(c);
    if (c->disk)
        dsp_work_queue_close(c->disk);
    EACH_COPY(s, d)
        dsp_shard_close_transport(s);
    EACH_COPY(s, d)
        dsp_shard_free(s);
    dsp_buffer_pool_close(c->buffers);
    dsp_buffer_pool_close(c->relay_buffers);
    dsp_ucx_close(c->ucx);
    dsp_user_states_clear(&d->record.items);
    dsp_user_states_clear(&d->record.arriving);
    free(d);
}

Dsp__ShardJoin *dsp_daemon_describe(const struct dsp_daemon *d)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    Dsp__ShardJoin join = {DSP_MESSAGE(shard_join),
                           .ucx = d->core.setup.tunnel ? "" : (char *)dsp_ucx_signature(),
                           .ucx_address = dsp_transport_address(home_transport(d)),
                           .machine = (char *)d->core.setup.machine.id,
                           .host = host,
                           .pid = (uint32_t)getpid(),
                           .has_job_dir = d->core.setup.job_dir != NULL};
    return dsp_message_copy(&join);
}
