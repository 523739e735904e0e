#include "server/head/placement.h"

static const char *address_of(const struct dsp_shard_slot *slot)
{
    return slot->conn ? slot->conn->host.text : "";
}

/* Clones of one image have the same name, containers on one host are different machines, and a host may have
 * several addresses. A daemon that takes only messages gives no machine. */
bool dsp_placement_is_same_host(const struct dsp_shards *s, size_t daemon, size_t other)
{
    const struct dsp_shard_slot *a = &s->slots[daemon], *b = &s->slots[other];
    return strcmp(address_of(a), address_of(b)) == 0 ||
           (a->join->machine[0] && strcmp(a->join->machine, b->join->machine) == 0);
}

static bool is_fit(const struct dsp_shard_slot *slot)
{
    return slot->join && !slot->silent && !slot->draining;
}

/* The search begins after the primary, so that equal daemons form a ring. `failed` comes last of all. */
static uint32_t choose(const struct dsp_shards *s, const size_t *loads, uint32_t primary, uint32_t failed)
{
    uint32_t best = DSP_NO_DAEMON;
    size_t best_cost = SIZE_MAX, worst_load = (size_t)DSP_MAX_REPLICAS * DSP_MAX_SHARDS;
    for (size_t step = 1; step < s->count; step++) {
        uint32_t daemon = (uint32_t)((primary + step) % s->count);
        if (!is_fit(&s->slots[daemon]))
            continue;
        size_t rank = daemon == failed ? 2 : dsp_placement_is_same_host(s, daemon, primary);
        if (rank * worst_load + loads[daemon] < best_cost) {
            best = daemon;
            best_cost = rank * worst_load + loads[daemon];
        }
    }
    return best;
}

uint32_t dsp_placement_choose_replica(const struct dsp_shards *s, size_t shard)
{
    DSP_AUTOFREE size_t *loads = dsp_alloc(s->count, sizeof *loads);
    for (size_t other = 0; other < s->used; other++) {
        loads[s->primaries[other].copy.daemon]++;
        loads[s->replicas[other].copy.daemon] +=
            other != shard && s->replicas[other].content != DSP_REPLICA_NONE;
    }
    return choose(s, loads, s->primaries[shard].copy.daemon, s->replicas[shard].failed_daemon);
}

uint32_t *dsp_placement_foresee(const struct dsp_shards *s, size_t shard_count)
{
    DSP_AUTOFREE size_t *loads = dsp_alloc(s->count, sizeof *loads);
    uint32_t *daemons = dsp_alloc(shard_count, sizeof *daemons);
    for (size_t shard = 0; shard < shard_count; shard++)
        loads[shard] = 1;
    for (uint32_t shard = 0; shard < shard_count; shard++) {
        bool is_due = s->has_replicas && !s->incarnation && s->slots[shard].join;
        daemons[shard] = is_due ? choose(s, loads, shard, DSP_NO_DAEMON) : DSP_NO_DAEMON;
        if (daemons[shard] != DSP_NO_DAEMON)
            loads[daemons[shard]]++;
    }
    return daemons;
}

/* The shard of a daemon that is absent goes to the one that has the fewest. */
void dsp_placement_begin_model(struct dsp_shards *s, Dsp__Init model, uint64_t step)
{
    DSP_ASSERT(dsp_shards_are_ready(s));
    dsp_shards_begin_incarnation(s, model);
    DSP_AUTOFREE size_t *loads = dsp_alloc(s->count, sizeof *loads);
    for (size_t shard = 0; shard < s->used; shard++)
        loads[shard] = 1;
    for (uint32_t shard = 0; shard < s->used; shard++) {
        struct dsp_copy *copy = &s->primaries[shard].copy;
        *copy = s->slots[shard].join ? (struct dsp_copy){.daemon = shard}
                                     : (struct dsp_copy){.number = shard + 1};
        for (uint32_t daemon = 1; copy->number > 0 && daemon < s->count; daemon++)
            if (is_fit(&s->slots[daemon]) && loads[daemon] <= loads[copy->daemon])
                copy->daemon = daemon;
        loads[copy->daemon] += copy->number > 0;
        dsp_shards_init_copy(s, shard, copy, step);
    }
    for (size_t daemon = 0; daemon < s->daemon_count; daemon++)
        dsp_shards_drop_earlier(s, daemon);
}

bool dsp_placement_can_spare(const struct dsp_shards *s, size_t daemon)
{
    for (size_t shard = 0; shard < s->used; shard++) {
        const struct dsp_replica *r = &s->replicas[shard];
        if (s->primaries[shard].copy.daemon == daemon &&
            (r->content != DSP_REPLICA_IN_SYNC || s->slots[r->copy.daemon].silent))
            return false;
    }
    return true;
}

bool dsp_placement_expects_daemon(const struct dsp_shards *s, double timeout_s)
{
    for (const struct dsp_shard_slot *slot = s->slots; slot < s->slots + s->expected; slot++)
        if (!slot->join && dsp_now_s() < slot->empty_s + timeout_s)
            return true;
    return false;
}
