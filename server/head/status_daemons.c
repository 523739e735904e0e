#include "server/head/status_daemons.h"

#include "common/text.h"
#include "server/head/placement.h"
#include "server/io/json.h"

json_t *dsp_status_text(const char *text)
{
    char plain[DSP_NAME_SIZE];
    dsp_text_escape(plain, sizeof plain, text);
    return json_string(plain);
}

static size_t count_values(const struct dsp_shards *s, size_t daemon)
{
    size_t count = 0;
    for (const struct dsp_primary *p = s->primaries; p < s->primaries + s->used; p++)
        count += p->copy.daemon == daemon ? p->slice.count : 0;
    return count;
}

json_t *dsp_status_daemons(const struct dsp_shards *shards)
{
    json_t *daemons = json_array();
    for (size_t i = 0; i < shards->count; i++) {
        const Dsp__ShardJoin *join = shards->slots[i].join;
        if (join && !shards->slots[i].silent)
            json_array_append_new(
                daemons, json_pack("{so sI so sI sI}", "machine", dsp_status_text(join->machine), "shard",
                                   (json_int_t)i, "host", dsp_status_text(join->host), "pid",
                                   (json_int_t)join->pid, "values", (json_int_t)count_values(shards, i)));
    }
    return daemons;
}

json_t *dsp_status_relays(const struct dsp_shards *shards)
{
    json_t *relays = json_array();
    for (size_t i = shards->count; i < shards->daemon_count; i++) {
        const Dsp__ShardJoin *join = shards->slots[i].join;
        if (join)
            json_array_append_new(relays, json_pack("{so sI}", "host", dsp_status_text(join->host), "pid",
                                                    (json_int_t)join->pid));
    }
    return relays;
}

static json_t *describe_copies(const struct dsp_shards *s, size_t shard)
{
    const struct dsp_primary *p = &s->primaries[shard];
    const struct dsp_replica *r = &s->replicas[shard];
    bool has_replica = dsp_replica_follows(r) || r->content == DSP_REPLICA_EMPTY;
    double filled = (double)r->filled / (double)dsp_slice_chunks(&p->slice, DSP_F32);
    /* clang-format off */
    return json_pack("{sI sI so sb so so}",
        "shard", (json_int_t)shard,
        "primary", (json_int_t)p->copy.daemon,
        "replica", has_replica ? json_integer(r->copy.daemon) : json_null(),
        "apart", has_replica && !dsp_placement_is_same_host(s, p->copy.daemon, r->copy.daemon),
        "filled", dsp_json_rounded(has_replica ? filled : 0, 1e3),
        "drift", dsp_json_number(has_replica ? r->drift : NAN));
    /* clang-format on */
}

/* With the update on the workers, it is they who have the copies. */
json_t *dsp_status_copies(const struct dsp_recovery *recovery)
{
    const struct dsp_steps *steps = recovery->replication->steps;
    const struct dsp_shards *s = steps->shards;
    json_t *copies = json_array(), *single = json_array();
    size_t count = s->has_replicas && !steps->spec->config.update_on_workers ? s->used : 0;
    for (size_t shard = 0; shard < count; shard++) {
        if (s->incarnation)
            json_array_append_new(copies, describe_copies(s, shard));
        if (!dsp_replication_has_two_copies(recovery->replication, shard))
            json_array_append_new(single, json_integer((json_int_t)shard));
    }
    /* clang-format off */
    return json_pack("{sI so so sb sI sI sI}",
        "replicas", (json_int_t)steps->spec->setup->config->replicas,
        "copies", copies,
        "single_copy", single,
        "copies_unsaved", recovery->bootstrap->keeps_logs,
        "term", (json_int_t)steps->spec->setup->dir->term,
        "reloads", (json_int_t)recovery->bootstrap->reloads,
        "steps_lost", (json_int_t)recovery->bootstrap->steps_lost);
    /* clang-format on */
}
