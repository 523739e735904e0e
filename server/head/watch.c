#include "server/head/watch.h"

#include "common/log.h"
#include "common/text.h"
#include "proto/locator.h"
#include "proto/loop.h"
#include "server/head/placement.h"
#include "server/head/waits.h"

static double worker_timeout_s(const struct dsp_watch *watch)
{
    return watch->job->setup->config->worker_timeout_s;
}

static double lease_timeout_s(const struct dsp_watch *watch)
{
    return dsp_spec_config(&watch->job->spec)->lease_timeout_s;
}

static double period_s(const struct dsp_watch *watch)
{
    return fmin(worker_timeout_s(watch), lease_timeout_s(watch)) / DSP_BEATS_PER_SILENCE;
}

static bool has_overslept(const struct dsp_watch *watch)
{
    return dsp_now_s() > watch->due_s + period_s(watch);
}

static void on_timer(uv_timer_t *timer)
{
    dsp_events_deliver(&DSP_OWNER_OF(timer, struct dsp_watch, timer)->job->events,
                       (struct dsp_head_event){.kind = DSP_HEAD_WATCH});
}

void dsp_watch_start(struct dsp_watch *watch)
{
    watch->due_s = dsp_now_s() + period_s(watch);
    dsp_timer_start(&watch->timer, on_timer, period_s(watch));
}

/* Shards. */

void dsp_watch_on_pong(struct dsp_shard_slot *slot)
{
    if (slot->silent)
        dsp_log("shard %u is back, with all that it had", slot->join->shard);
    slot->ping_s = slot->stuck_s = 0;
    slot->silent = false;
}

/* How many other hosts the head hears from, up to two. */
static unsigned count_hosts(const struct dsp_watch *watch)
{
    const char *first = NULL;
    for (const struct dsp_conn *c = TAILQ_FIRST(&watch->job->conns.list); c; c = TAILQ_NEXT(c, next)) {
        if (!(c->worker || c->slot) || !c->host.text[0] || !c->channel ||
            dsp_channel_silent_s(c->channel) >= worker_timeout_s(watch) / 2)
            continue;
        if (first && strcmp(first, c->host.text) != 0)
            return 2;
        first = c->host.text;
    }
    return first != NULL;
}

/* A head that loses two other hosts at once, and hears from none, has most likely been cut off itself. It
 * could go on alone if it has every shard, but the others would make a better job, so they get the time to
 * replace it. So they do if it cannot go on. */
static void check_isolation(struct dsp_watch *watch)
{
    struct dsp_head_job *j = watch->job;
    unsigned hosts = count_hosts(watch);
    if (hosts > 1)
        watch->yields_until_s = dsp_now_s() + worker_timeout_s(watch) + DSP_TAKE_OVER_S;
    watch->yields = hosts == 0 && dsp_now_s() < watch->yields_until_s;
    bool is_stuck = !dsp_shards_are_ready(&j->shards) && !dsp_lifecycle_is_ending(&j->life);
    for (size_t daemon = 0; daemon < j->shards.count; daemon++)
        is_stuck |= j->shards.slots[daemon].silent;
    j->replication.in_sync.is_cut_off = watch->yields || (hosts == 0 && is_stuck);
}

/* Before the first commit record, the job has nothing to lose. A recovery may yet need any daemon. */
static bool can_spare(const struct dsp_watch *watch, const struct dsp_shard_slot *slot)
{
    const struct dsp_head_job *j = watch->job;
    if (!j->shards.has_replicas || watch->yields)
        return false;
    if (j->steps.record.items.count == 0)
        return j->life.state != DSP_HEAD_RECOVERING;
    return j->shards.incarnation && dsp_placement_can_spare(&j->shards, slot->join->shard);
}

/* A job that is to end does not wait for a daemon that may never wake. */
static void on_silence(const struct dsp_watch *watch, struct dsp_shard_slot *slot, double silent_s)
{
    const struct dsp_lifecycle *life = &watch->job->life;
    if (slot->join->only_relays || life->stop.code != DSP_OK || dsp_job_stop_is_pending(watch->job) ||
        life->outcome.code != DSP_OK || dsp_lifecycle_has_ended(life) || can_spare(watch, slot))
        dsp_conn_close(slot->conn,
                       DSP_ERROR(DSP_ERR_TIMEOUT, "the connection was silent for %g s", silent_s));
    else if (!slot->silent)
        dsp_warn("shard %u has been silent for %g s; %s", slot->join->shard, silent_s,
                 watch->yields ? "so has every other host, so the head waits a while to be replaced"
                               : "the job goes on when it wakes, or rolls back if it is replaced");
    slot->silent = true;
    slot->stuck_s = 0;
}

static void on_hung_device(const struct dsp_watch *watch, struct dsp_shard_slot *slot)
{
    const struct dsp_error *why = DSP_ERROR(
        DSP_ERR_DEVICE, "the device of %s has made no progress within %s", dsp_shard_slot_name(slot).text,
        slot->join->only_relays ? "twice dsparam.worker_timeout_s" : "dsparam.lease_timeout_s");
    if (slot->conn)
        dsp_conn_close(slot->conn, why);
    else if (!watch->job->life.device_error.code)
        dsp_job_on_shard_failed(watch->job, why);
}

/* Returns whether it has answered its last ping. A frozen daemon must be found silent before it is found
 * hung. A relay gets less time, since it has no long work, and the job can do without it. */
static bool check_shard(const struct dsp_watch *watch, struct dsp_shard_slot *slot)
{
    double silent_s = slot->conn ? dsp_channel_silent_s(slot->conn->channel) : 0;
    if (silent_s >= worker_timeout_s(watch)) {
        on_silence(watch, slot, silent_s);
    } else if (slot->ping_s > 0) {
        slot->stuck_s += period_s(watch);
        if (slot->stuck_s >=
            fmax(slot->join->only_relays ? 0 : lease_timeout_s(watch), 2 * worker_timeout_s(watch)))
            on_hung_device(watch, slot);
    }
    if (slot->ping_s > 0)
        return false;
    slot->ping_s = dsp_now_s();
    dsp_shards_send_daemon(&watch->job->shards, slot->join->shard, DSP_EMPTY_COMMAND(PING, ping),
                           (struct dsp_stamp){0});
    return true;
}

/* Workers' transfers. */

void dsp_watch_on_transfer(struct dsp_worker_entry *w, const Dsp__Transfer *news)
{
    if (news->moved || w->transfer.kind == DSP__TRANSFER__KIND__NONE)
        w->transfer.moved_s = dsp_now_s();
    w->transfer.kind = news->kind;
    w->transfer.shard = news->shard;
}

/* A worker knows only of the transfers that have not left it yet, so the head also times those that it
 * awaits. One that has fallen silent altogether is left to its heartbeats. A guest's word that its push is
 * moving holds only for so long. */
static void check_transfers(const struct dsp_watch *watch, struct dsp_worker_entry *w)
{
    const struct dsp_ledger *l = &watch->job->steps.ledger;
    bool owes_push = w->state == DSP_ENTRY_WORKING && w->number < l->worker_count &&
                     l->workers[w->number].awaited == DSP_AWAITED_PUSH;
    if (owes_push && dsp_worker_entry_is_guest(w) &&
        dsp_now_s() >= fmax(l->workers[w->number].since_s, watch->excused_s) + lease_timeout_s(watch)) {
        dsp_conn_close(w->conn,
                       DSP_ERROR(DSP_ERR_TIMEOUT,
                                 "evicted, because its push did not end within dsparam.lease_timeout_s"));
        return;
    }
    bool is_known = w->transfer.kind != DSP__TRANSFER__KIND__NONE;
    double since_s = fmax(fmax(w->transfer.moved_s, watch->excused_s),
                          owes_push ? l->workers[w->number].since_s : w->since_s);
    if (!(is_known || owes_push || w->state == DSP_ENTRY_PROVING) ||
        dsp_now_s() < since_s + worker_timeout_s(watch) || !w->conn->channel ||
        dsp_channel_silent_s(w->conn->channel) >= worker_timeout_s(watch) / 2)
        return;

    if (dsp_nodes_take_stall(&watch->job->steps.nodes, w))
        return;

    DSP_AUTOFREE char *shard = is_known ? dsp_format("shard %u", w->transfer.shard) : dsp_strdup("a shard");
    if (w->state == DSP_ENTRY_PROVING)
        dsp_conn_close(w->conn, DSP_ERROR(DSP_ERR_TIMEOUT,
                                          "its data path to %s did not work within dsparam.worker_timeout_s; "
                                          "each side must be able to connect to "
                                          "the other's UCX ports, which a firewall or NAT may prevent",
                                          shard));
    else
        dsp_conn_close(
            w->conn,
            DSP_ERROR(DSP_ERR_TIMEOUT,
                      "evicted, because its %s %s made no progress within dsparam.worker_timeout_s",
                      w->transfer.kind == DSP__TRANSFER__KIND__PULL && !owes_push ? "pull from" : "push to",
                      shard));
}

/* A worker that is in the job may be running the script's own code until its first piece. It has as long as
 * it likes for that while it holds the job, or is at an epoch's end. */
static void check_handover(const struct dsp_watch *watch, struct dsp_worker_entry *w)
{
    struct dsp_handover *h = &watch->job->handover;
    bool is_busy = w->state == DSP_ENTRY_WORKING && (w == h->source ? h->pieces : w->pieces) == 0;
    double timeout_s = is_busy ? lease_timeout_s(watch) : worker_timeout_s(watch);
    if (!dsp_handover_awaits(h, w))
        return;
    if (is_busy && (w->flow.hold || dsp_main_role_is_at_epoch_end(&h->steps->main_role, w)))
        h->moved_s = dsp_now_s();
    else if (dsp_now_s() >= fmax(h->moved_s, watch->excused_s) + timeout_s)
        dsp_conn_close(
            w->conn,
            DSP_ERROR(DSP_ERR_TIMEOUT, "evicted, because it did not %s the training state within dsparam.%s",
                      w == h->source ? "give" : "load", is_busy ? "lease_timeout_s" : "worker_timeout_s"));
}

/* The log. A wait is long if it is so both for a timeout and for this job's steps. */

static void log_long_waits(const struct dsp_watch *watch)
{
    const struct dsp_head_job *j = watch->job;
    double long_s = fmax(worker_timeout_s(watch) / 2, 2 * j->steps.log.seconds);
    struct dsp_waits waits = dsp_waits_list(&j->life, &j->checkpointer, &j->recovery);
    for (const struct dsp_wait *w = waits.items; w < waits.items + waits.count; w++) {
        if (!w->logged_s || *w->logged_s == w->since_s || dsp_now_s() < w->since_s + long_s)
            continue;
        *w->logged_s = w->since_s;
        dsp_log("still waiting, after %s, for %s%s %s",
                dsp_text_duration(ceil(dsp_now_s() - w->since_s)).text,
                w->party == DSP_WAIT_FOR_WORKER ? "worker " : "", w->name.text, w->what);
    }
    free(waits.items);
}

void dsp_watch_on_tick(struct dsp_watch *watch)
{
    struct dsp_head_job *j = watch->job;
    bool excused = has_overslept(watch);
    watch->woke_s = excused ? dsp_now_s() : watch->woke_s;
    if (j->shards.has_replicas)
        check_isolation(watch);
    dsp_parts_on_tick(dsp_checkpointer_parts(&j->checkpointer), period_s(watch), worker_timeout_s(watch));
    for (struct dsp_shard_slot *slot = j->shards.slots; slot < j->shards.slots + j->shards.daemon_count;
         slot++)
        if (slot->join && !check_shard(watch, slot) && !dsp_shard_slot_is_guests(slot))
            excused = true;
    if (excused) {
        watch->excused_s = dsp_now_s();
        if (j->steps.ledger.state == DSP_LEDGER_RUNNING)
            dsp_steps_apply(&j->steps, (struct dsp_event){.kind = DSP_EVENT_WOKE});
    }
    DSP_EACH_WORKER(w, &j->workers) {
        check_transfers(watch, w);
        check_handover(watch, w);
    }
    dsp_replication_on_tick(&j->replication, excused ? 0 : period_s(watch));
    j->steps.nodes.has_changed = true;
    log_long_waits(watch);
    dsp_watch_start(watch);
}

/* Workers' failures. */

static void on_delay_over(uv_timer_t *timer)
{
    struct dsp_watch *watch = DSP_OWNER_OF(timer, struct dsp_watch, delay_timer);
    dsp_watch_delays(watch);
    dsp_events_deliver(&watch->job->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

void dsp_watch_delays(struct dsp_watch *watch)
{
    double now_s = dsp_now_s(), first_s = INFINITY;
    DSP_EACH_WORKER(w, &watch->job->workers)
        if (w->state == DSP_ENTRY_QUEUED && w->delayed_until_s > now_s)
            first_s = fmin(first_s, w->delayed_until_s);
    if (isfinite(first_s))
        dsp_timer_start(&watch->delay_timer, on_delay_over, first_s - now_s);
}

static bool a_shard_is_slow(const struct dsp_shards *shards)
{
    for (const struct dsp_shard_slot *slot = shards->slots; slot < shards->slots + shards->daemon_count;
         slot++)
        if ((slot->silent || slot->stuck_s > 0) && !dsp_shard_slot_is_guests(slot))
            return true;
    return false;
}

/* A shard that does not answer may be why a worker is lost, as when both are beyond a partition. Workers are
 * also right to leave a head that has been frozen, and it hears of that as it wakes. */
static bool has_failed(const struct dsp_watch *watch, const struct dsp_worker_entry *w)
{
    enum dsp_head_state state = watch->job->life.state;
    enum dsp_status code = w->conn->why_closed.code;
    if (w->state < DSP_ENTRY_PROVING || (state != DSP_HEAD_LOADING && state != DSP_HEAD_TRAINING))
        return false;
    if (code == DSP_ERR_TIMEOUT && (has_overslept(watch) || dsp_now_s() < watch->woke_s + period_s(watch)))
        return false;
    if ((a_shard_is_slow(&watch->job->shards) && !w->convicted) || w->load == DSP_LOAD_BROKEN_OFF)
        return false;
    return code != DSP_RELEASED || w->link_broke || w->state == DSP_ENTRY_PROVING;
}

static void lower_quorum(struct dsp_steps *s, const struct dsp_worker_entry *w)
{
    uint32_t quorum = s->spec->setup->quorum;
    for (size_t i = 0; i < s->workers->faults.count; i++)
        quorum -= quorum > 1 && s->workers->faults.records[i].unproven > 0;
    if (s->ledger.state > DSP_LEDGER_WAITING || quorum >= s->quorum)
        return;
    dsp_log("the first step no longer waits for worker %s", w->name);
    s->quorum = quorum;
    dsp_steps_apply(s, (struct dsp_event){DSP_EVENT_QUORUM, .quorum = quorum});
}

void dsp_watch_on_closed(struct dsp_watch *watch, const struct dsp_conn *c)
{
    struct dsp_steps *s = &watch->job->steps;
    const struct dsp_worker_entry *w = c->worker;
    if (!w || !has_failed(watch, w))
        return;
    struct dsp_fault_record *r =
        dsp_faults_add(&s->workers->faults, w->name, s->ledger.committed + 1, c->why_closed.text);
    double uptime_s = w->state == DSP_ENTRY_WORKING ? dsp_now_s() - w->since_s : 0;
    snprintf(r->host, sizeof r->host, "%s", w->join->host);
    r->pid = w->join->pid;
    r->wrong_sums =
        w->convicted || (w->on_probation && (w->state != DSP_ENTRY_WORKING ||
                                             s->ledger.committed < w->joined_step + DSP_PROBATION_STEPS));
    dsp_faults_back_off(r, uptime_s, fmin(uptime_s, dsp_ledger_seconds_since_step(&s->ledger, dsp_now_s())));
    r->unproven = w->state == DSP_ENTRY_PROVING ? r->unproven + 1 : 0;
    if (r->unproven > 0)
        lower_quorum(s, w);
}
