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

/* A ping that has just been sent keeps nobody waiting. */
static void add_shard(struct dsp_waits *waits, const struct dsp_lifecycle *life,
                      const struct dsp_transfers *transfers, size_t shard)
{
    struct dsp_shard_slot *slot = &transfers->shards->slots[shard];
    bool is_relay = dsp_shards_only_relays(transfers->shards, slot);
    struct dsp_wait wait = {.party = shard == 0 ? DSP_WAIT_FOR_HEAD : DSP_WAIT_FOR_SHARD,
                            .since_s = slot->ping_s > 0 ? slot->ping_s : dsp_now_s(),
                            .logged_s = &slot->logged_wait_s};
    if (!slot->join && !is_relay && !dsp_lifecycle_is_ending(life)) {
        wait.what = "to join";
        wait.since_s = slot->since_s;
    } else if (slot->silent) {
        wait.what = "to answer at all";
        wait.logged_s = NULL; /* Its silence has a line of its own. */
    } else if (slot->awaited) {
        wait.what =
            transfers->shards->awaited == DSP__NOTICE__WHAT_REDUCED ? "to reduce the sum" : "to update";
        wait.since_s = fmin(wait.since_s, slot->since_s);
    } else if (dsp_transfer_awaits(transfers, shard)) {
        wait.what = "to copy a checkpoint";
    } else if (slot->stuck_s > 0) {
        wait.what = "to finish what its device is doing";
    } else {
        return;
    }
    snprintf(wait.name.text, sizeof wait.name.text, "%s %zu", is_relay ? "relay" : "shard", shard);
    add(waits, wait);
}

struct dsp_waits dsp_waits_list(const struct dsp_lifecycle *life, const struct dsp_checkpointer *c)
{
    struct dsp_waits waits = {0};
    bool is_silent = false; /* If any shard is, no worker is to blame. */
    for (size_t shard = 0; shard < c->steps->shards->count; shard++)
        is_silent |= c->steps->shards->slots[shard].silent;
    DSP_EACH_WORKER(w, c->steps->workers)
        if (!is_silent)
            add_worker(&waits, life, c->handover, w);
    for (size_t shard = 0; shard < c->steps->shards->daemon_count && !dsp_lifecycle_has_ended(life); shard++)
        add_shard(&waits, life, c->transfers, shard);
    struct dsp_disk_wait disk = dsp_disk_watch_wait(c->watch);
    if (disk.what && !dsp_lifecycle_has_ended(life)) /* Its watch has logged it. */
        add(&waits, (struct dsp_wait){{"disk"}, DSP_WAIT_FOR_HEAD, disk.what, .since_s = disk.since_s});
    return waits;
}
