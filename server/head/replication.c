#include "server/head/replication.h"

#include "common/log.h"
#include "proto/loop.h"
#include "server/head/placement.h"
#include "server/head/replicas.h"

#define TICK_S 1

static double timeout_s(const struct dsp_replication *r)
{
    return r->steps->spec->setup->config->worker_timeout_s;
}

/* Lines that are synced can leave the commit record, which so stays small. */
static void on_timer(uv_timer_t *timer)
{
    struct dsp_replication *r = DSP_OWNER_OF(timer, struct dsp_replication, timer);
    dsp_in_sync_on_tick(&r->in_sync);
    if (r->steps->shards->incarnation && r->steps->record.items.count > 0 && dsp_steps_have_model(r->steps))
        dsp_logs_begin_sync(r->steps->log.logs, r->steps->log.step);
    dsp_timer_start(timer, on_timer, TICK_S);
}

enum dsp_status dsp_replication_start(struct dsp_replication *r, struct dsp_error *err)
{
    if (!r->steps->shards->has_replicas)
        return DSP_OK;
    DSP_TRY(dsp_in_sync_read(&r->in_sync, err));
    dsp_timer_start(&r->timer, on_timer, TICK_S);
    return DSP_OK;
}

/* With the update on the workers, only the commit record needs a second daemon. */
static size_t count_replicated(const struct dsp_shards *s)
{
    return s->model.update_on_workers ? 1 : s->used;
}

bool dsp_replication_has_two_copies(const struct dsp_replication *r, size_t shard)
{
    const struct dsp_shards *s = r->steps->shards;
    const struct dsp_replica *replica = &s->replicas[shard];
    return s->incarnation && replica->content == DSP_REPLICA_IN_SYNC && replica->is_listed;
}

bool dsp_replication_secure(struct dsp_replication *r)
{
    struct dsp_shards *s = r->steps->shards;
    bool is_held = dsp_commit_record_spread(&r->steps->record);
    DSP_EACH_REPLICA(replica, s)
        if (dsp_replica_is_filled(s, replica) && (is_held || replica != s->replicas))
            dsp_replica_on_in_sync(s, replica);
    if (s->has_changed)
        dsp_in_sync_update(&r->in_sync, s);
    return is_held && dsp_in_sync_is_written(&r->in_sync);
}

/* Placing replicas. */

static void place(struct dsp_shards *s, size_t shard)
{
    struct dsp_replica *replica = &s->replicas[shard];
    uint32_t primary = s->primaries[shard].copy.daemon;
    bool is_beside = replica->content == DSP_REPLICA_IN_SYNC &&
                     dsp_placement_is_same_host(s, replica->copy.daemon, primary);
    if ((replica->content != DSP_REPLICA_NONE && !is_beside) || dsp_now_s() < replica->retry_s)
        return;
    uint32_t daemon = dsp_placement_choose_replica(s, shard);
    if (daemon == DSP_NO_DAEMON)
        return;
    if (!is_beside) {
        dsp_replica_place(s, replica, daemon);
    } else if (!dsp_placement_is_same_host(s, daemon, primary)) {
        dsp_log("the replica of shard %zu moves to another host than its primary's", shard);
        dsp_replica_drop(s, replica);
    }
}

static void log_news(struct dsp_replication *r)
{
    const struct dsp_shards *s = r->steps->shards;
    size_t single = 0;
    for (size_t shard = 0; shard < count_replicated(s); shard++)
        single += !dsp_replication_has_two_copies(r, shard);
    if (single == 0 && !r->was_whole && !s->model.update_on_workers)
        dsp_log("every shard has two copies");
    else if (single > 0 && r->was_whole && !r->hurries && !s->model.update_on_workers)
        dsp_warn("%zu of %zu shards %s only one copy for now", single, s->used, single == 1 ? "has" : "have");
    r->was_whole = single == 0;
}

/* Nothing is overwritten while the job directory may still list it, since the head may yet die. */
static void rearrange(struct dsp_replication *r)
{
    struct dsp_shards *s = r->steps->shards;
    s->has_changed = false;
    DSP_EACH_REPLICA(replica, s) {
        replica->is_listed = replica->content == DSP_REPLICA_IN_SYNC;
        if (replica->content == DSP_REPLICA_DROPPED)
            dsp_replica_forget(s, replica);
    }
    log_news(r);
    for (size_t daemon = 0; daemon < s->count; daemon++) {
        r->steps->nodes.has_changed |=
            s->slots[daemon].join && s->slots[daemon].incarnation != s->incarnation;
        dsp_shards_drop_earlier(s, daemon);
    }
    for (size_t shard = 0; shard < count_replicated(s) && !dsp_placement_expects_daemon(s, timeout_s(r));
         shard++)
        place(s, shard);
}

/* Steps. */

/* A new replica waits until the others have made the last update. If they had to be rolled forward, it could
 * not give Lamb's norms for that. */
static bool advance_replicas(struct dsp_replication *r)
{
    struct dsp_shards *s = r->steps->shards;
    bool is_updating = false, is_filling = false, blocks = false;
    DSP_EACH_REPLICA(replica, s) {
        is_updating |= replica->is_updating;
        is_filling |= replica->content == DSP_REPLICA_EMPTY || replica->content == DSP_REPLICA_FILLING;
    }
    r->hurries &= is_filling || s->has_changed;
    DSP_EACH_REPLICA(replica, s)
        blocks |= dsp_replica_advance(s, replica, &r->steps->ledger,
                                      !is_updating && dsp_in_sync_is_written(&r->in_sync), r->hurries);
    return blocks || r->hurries;
}

bool dsp_replication_advance(struct dsp_replication *r)
{
    struct dsp_steps *steps = r->steps;
    struct dsp_shards *s = steps->shards;
    if (!s->has_replicas || !s->incarnation || !dsp_steps_have_model(steps))
        return false;
    if (dsp_replication_secure(r) && steps->is_unconfirmed) {
        dsp_steps_confirm(steps);
        return true;
    }
    bool is_listed = dsp_in_sync_is_written(&r->in_sync);
    if (s->has_changed && is_listed) {
        rearrange(r);
        return true;
    }
    bool blocks = advance_replicas(r) || !is_listed;
    if (blocks == steps->ledger.awaits_replicas || !dsp_ledger_is_loaded(&steps->ledger))
        return s->has_changed && is_listed;
    dsp_steps_apply(steps, (struct dsp_event){DSP_EVENT_REPLICAS, .blocks = blocks});
    return true;
}

/* News. */

bool dsp_replication_take_notice(struct dsp_replication *r, size_t daemon, const Dsp__Notice *notice,
                                 struct dsp_stamp stamp)
{
    struct dsp_shards *s = r->steps->shards;
    if (notice->what_case == DSP__NOTICE__WHAT_HELD) {
        dsp_commit_record_on_held(&r->steps->record, daemon, notice->held->id);
        return true;
    }
    size_t served = dsp_shards_served_by(s, daemon, notice->copy), shard = (size_t)notice->copy - 1;
    bool is_about_replica = dsp_credential_worker(stamp.credential) == DSP_REPLICA_NUMBER;
    if (served != DSP_NOT_A_SHARD && is_about_replica)
        dsp_replica_on_notice(s, &s->replicas[served], notice, stamp, timeout_s(r));
    else if (served == DSP_NOT_A_SHARD && shard < s->used && s->replicas[shard].copy.daemon == daemon)
        dsp_replica_on_notice(s, &s->replicas[shard], notice, stamp, timeout_s(r));
    return is_about_replica || (served == DSP_NOT_A_SHARD && notice->copy > 0);
}

void dsp_replication_on_daemon_lost(struct dsp_replication *r, size_t daemon)
{
    struct dsp_shards *s = r->steps->shards;
    DSP_EACH_REPLICA(replica, s)
        if (replica->copy.daemon == daemon &&
            (dsp_replica_follows(replica) || replica->content == DSP_REPLICA_EMPTY))
            dsp_replica_drop(s, replica);
}

void dsp_replication_on_progress(struct dsp_replication *r, size_t daemon)
{
    DSP_EACH_REPLICA(replica, r->steps->shards)
        if (replica->copy.daemon == daemon && replica->link > DSP_LINK_IDLE)
            replica->stalled_s = 0;
}

void dsp_replication_on_tick(struct dsp_replication *r, double counted_s)
{
    struct dsp_shards *s = r->steps->shards;
    if (!s->has_replicas || !s->incarnation)
        return;
    DSP_EACH_REPLICA(replica, s)
        dsp_replica_on_tick(s, replica, counted_s, timeout_s(r));
    s->has_changed = true; /* A wait for a daemon, or after a failure, may be over. */
}
