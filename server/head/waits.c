#include "server/head/waits.h"

static void add(struct dsp_waits *waits, struct dsp_wait wait)
{
    waits->items = dsp_reserve(waits->items, &waits->capacity, waits->count + 1, sizeof wait);
    waits->items[waits->count++] = wait;
}

static const char *describe_work(const struct dsp_ledger *l, const struct dsp_worker_entry *entry)
{
    const struct dsp_ledger_worker *w = &l->workers[entry->number];
    if (w->awaited == DSP_AWAITED_PUSH)
        return "to push its sum";
    if (w->awaited == DSP_AWAITED_GO_AHEAD)
        return w->flow.hold ? "to end its hold" : "to enter the next epoch";
    if (entry->transfer.kind == DSP__TRANSFER__KIND__PULL)
        return "to pull the parameters";
    if (dsp_ledger_owes_step(l, w) && w->awaited != DSP_AWAITED_DATA)
        return "to finish with the last step";
    if (w->validation.id != 0 || dsp_ledger_leases_in(w, l->open.plan.step) > 0)
        return "to run a micro-batch";
    return w->flow.main && w->flow.acked_step < l->committed ? "to finish with the last step"
                                                             : "to read its data";
}

static void add_worker(struct dsp_waits *waits, const struct dsp_lifecycle *life,
                       const struct dsp_handover *h, struct dsp_worker_entry *w)
{
    const struct dsp_steps *s = h->steps;
    const struct dsp_ledger *l = &s->ledger;
    struct dsp_wait wait = {
        .party = DSP_WAIT_FOR_WORKER, .since_s = w->since_s, .logged_s = &w->logged_wait_s};
    bool is_needed = (w->state == DSP_ENTRY_PROVING || w->state == DSP_ENTRY_NEWCOMER) &&
                     (w->is_returning || !dsp_ledger_has_enough_workers(l)) && !dsp_lifecycle_is_ending(life);
    if (w->state != DSP_ENTRY_WORKING && !is_needed && !dsp_handover_awaits(h, w))
        return;
    if (dsp_handover_awaits(h, w) || w->state == DSP_ENTRY_NEWCOMER) {
        wait.what = w == h->source ? "to give its training state" : "to load the training state";
        wait.since_s = fmax(wait.since_s, h->started_s);
    } else if (w->state == DSP_ENTRY_PROVING) {
        wait.what = "to prove its data path";
    } else if (dsp_lifecycle_has_ended(life)) {
        wait.what = "to take the final parameters";
        wait.since_s = life->since_s;
    } else if (!dsp_ledger_is_loaded(l)) {
        wait.what = "to supply the model";
    } else if (l->workers[w->number].awaited) {
        wait.what = describe_work(l, w);
        wait.since_s = l->workers[w->number].since_s;
    } else {
        return;
    }
    wait.name = dsp_workers_name_of(s->workers, w);
    add(waits, wait);
}

/* Returns NULL unless the job waits for one of the daemon's copies. */
static const char *describe_copies(const struct dsp_checkpointer *c, size_t daemon, double *since_s)
{
    const struct dsp_steps *steps = c->steps;
    const struct dsp_shards *s = steps->shards;
    bool awaits_replicas = steps->ledger.phase == DSP_PHASE_REDUCED && steps->ledger.awaits_replicas;
    for (size_t shard = 0; s->incarnation && shard < s->used; shard++) {
        const struct dsp_primary *p = &s->primaries[shard];
        const struct dsp_replica *r = &s->replicas[shard];
        bool is_replica = dsp_replica_follows(r) && r->copy.daemon == daemon;
        if (p->copy.daemon == daemon && p->awaited) {
            *since_s = fmin(*since_s, p->since_s);
            return s->awaited == DSP__NOTICE__WHAT_REDUCED ? "to reduce the sum" : "to update";
        }
        if (p->copy.daemon == daemon && dsp_transfer_awaits(c->transfers, shard))
            return "to copy a checkpoint";
        if (shard == 0 && steps->is_unconfirmed && daemon > 0 && (is_replica || p->copy.daemon == daemon))
            return "to hold the commit record";
        if (is_replica && awaits_replicas && (r->is_updating || r->link != DSP_LINK_IDLE) &&
            !s->model.update_on_workers) {
            *since_s = fmin(*since_s, r->since_s);
            return "to bring a replica up to date";
        }
    }
    return dsp_parts_await(dsp_checkpointer_parts(c), daemon) ? "to copy a checkpoint" : NULL;
}

/* A ping that has just been sent keeps nobody waiting. */
static void add_daemon(struct dsp_waits *waits, const struct dsp_lifecycle *life,
                       const struct dsp_checkpointer *c, const struct dsp_recovery *recovery, size_t daemon)
{
    const struct dsp_shards *shards = c->steps->shards;
    struct dsp_shard_slot *slot = &shards->slots[daemon];
    bool is_relay = dsp_shards_only_relays(shards, slot), is_surveyed = dsp_recovery_awaits(recovery, daemon);
    bool must_join = life->state == DSP_HEAD_RECOVERING
                         ? is_surveyed
                         : !dsp_shards_is_optional(shards, slot) && !dsp_shards_are_ready(shards) &&
                               !dsp_lifecycle_is_ending(life);
    struct dsp_wait wait = {.party = daemon == 0 ? DSP_WAIT_FOR_HEAD : DSP_WAIT_FOR_SHARD,
                            .since_s = slot->ping_s > 0 ? slot->ping_s : dsp_now_s(),
                            .logged_s = &slot->logged_wait_s};
    if (!slot->join) {
        wait.what = must_join ? "to join" : NULL;
        wait.since_s = slot->empty_s;
    } else if (slot->silent) {
        wait.what = "to answer at all";
        wait.logged_s = NULL; /* Its silence has a line of its own. */
    } else if (is_surveyed) {
        wait.what = "to show what it holds";
    } else if (!(wait.what = describe_copies(c, daemon, &wait.since_s)) && slot->stuck_s > 0) {
        wait.what = "to finish what its device is doing";
    }
    snprintf(wait.name.text, sizeof wait.name.text, "%s %zu", is_relay ? "relay" : "shard", daemon);
    if (wait.what)
        add(waits, wait);
}

struct dsp_waits dsp_waits_list(const struct dsp_lifecycle *life, const struct dsp_checkpointer *c,
                                const struct dsp_recovery *recovery)
{
    struct dsp_waits waits = {0};
    bool is_silent = false; /* If any shard is, no worker is to blame. */
    for (size_t shard = 0; shard < c->steps->shards->count; shard++)
        is_silent |= c->steps->shards->slots[shard].silent;
    DSP_EACH_WORKER(w, c->steps->workers)
        if (!is_silent)
            add_worker(&waits, life, c->handover, w);
    for (size_t shard = 0; shard < c->steps->shards->daemon_count && !dsp_lifecycle_has_ended(life); shard++)
        add_daemon(&waits, life, c, recovery, shard);
    struct dsp_disk_wait disk = dsp_disk_watch_wait(c->watch);
    if (disk.what && !dsp_lifecycle_has_ended(life)) /* Its watch has logged it. */
        add(&waits, (struct dsp_wait){{"disk"}, DSP_WAIT_FOR_HEAD, disk.what, .since_s = disk.since_s});
    return waits;
}
