#include "server/ctl/processes.h"

#include "common/bounds.h"
#include "server/ctl/awake.h"

static void add(struct dsp_processes *t, enum dsp_process_role role, uint32_t shard, uint32_t index)
{
    struct dsp_process *p = &t->items[t->count++];
    *p = (struct dsp_process){role, shard, index, .name = "dsparamd", .child.errors = -1};
    if (role == DSP_PROCESS_SHARD)
        snprintf(p->name, sizeof p->name, "shard %u", shard);
    else if (role != DSP_PROCESS_HEAD)
        snprintf(p->name, sizeof p->name, "%s %u", role == DSP_PROCESS_RELAY ? "relay" : "worker", index);
}

static void add_once(struct dsp_processes *t, uint32_t shard, uint32_t index)
{
    for (const struct dsp_process *p = t->items; p < t->items + t->count; p++)
        if (p->shard == shard)
            return;
    if (shard < DSP_MAX_SHARDS)
        add(t, DSP_PROCESS_SHARD, shard, index);
}

/* With daemons on three nodes, two can still hold a copy each when one is lost. */
void dsp_processes_add_for_replicas(struct dsp_processes *t, uint32_t shards, uint32_t replicas)
{
    const struct dsp_launch *l = t->launch;
    uint32_t expected = DSP_MAX(shards, replicas);
    if (replicas < 2 || l->joins)
        return;
    if (shards == 1 && l->node == 1 % l->nodes)
        add_once(t, 1, l->nodes == 1);
    if (l->node == 2 && expected == 2)
        add_once(t, expected, 0);
    if (l->node == 0 && l->follows && expected <= l->nodes)
        add_once(t, expected + 1, 0);
}

/* Shards are assigned to the nodes in rotation, and shard 0 is the head's. If several workers have shards
 * elsewhere, each GPU that is left gets a relay, as does a node with no daemon at all. A guest has one link,
 * so one relay is enough. */
void dsp_processes_add_daemons(struct dsp_processes *t, uint32_t shards, uint32_t replicas, uint32_t here)
{
    const struct dsp_launch *l = t->launch;
    uint32_t index = 0;
    t->has_daemons = true;
    shards = DSP_MAX(shards, replicas);
    for (uint32_t shard = l->node; !l->joins && shard < shards; shard += l->nodes, index++)
        if (shard > 0)
            add(t, DSP_PROCESS_SHARD, shard, index);
    bool can_map = !l->data_path || strcmp(l->data_path, "messages") != 0;
    for (uint32_t useful = l->invitation ? 1 : DSP_MIN(DSP_MAX(l->daemon_gpus, 1), shards - index - here);
         l->workers > 1 && can_map && index < useful; index++)
        add(t, DSP_PROCESS_RELAY, DSP_NO_SHARD, index);
}

struct dsp_processes dsp_processes_make(const struct dsp_launch *launch)
{
    size_t most = (launch->shards ? launch->shards : DSP_MAX_SHARDS) + DSP_MAX_REPLICAS + DSP_EXTRA_DAEMONS +
                  (size_t)launch->workers;
    struct dsp_processes t = {launch, .items = dsp_alloc(most, sizeof *t.items)};
    add(&t, DSP_PROCESS_HEAD, 0, 0);
    if (launch->shards > 0)
        dsp_processes_add_daemons(&t, launch->shards, launch->replicas, 0);
    for (uint32_t worker = 0; worker < launch->workers; worker++)
        add(&t, DSP_PROCESS_WORKER, DSP_NO_SHARD, worker);
    return t;
}

void dsp_processes_free(struct dsp_processes *t)
{
    for (struct dsp_process *p = t->items; p < t->items + t->count; p++) {
        free(p->failure);
        free(p->last_failure);
    }
    free(t->items);
}

enum dsp_status dsp_processes_start(struct dsp_processes *t, struct dsp_process *p, struct dsp_error *err)
{
    DSP_ASSERT(p->child.pid == 0);
    dsp_child_close(&p->child);
    p->started_s = dsp_awake_s();
    p->restart_s = p->dropped_s = p->joined_pid = 0;
    return p->role == DSP_PROCESS_WORKER ? dsp_launch_worker(t->launch, p->index, &p->child, err)
                                         : dsp_launch_daemon(t->launch, p->shard, p->index, &p->child, err);
}

size_t dsp_processes_running(const struct dsp_processes *t, unsigned roles)
{
    size_t count = 0;
    for (const struct dsp_process *p = t->items; p < t->items + t->count; p++)
        count += (p->role & roles) && p->child.pid;
    return count;
}

size_t dsp_processes_awaiting_restart(const struct dsp_processes *t, unsigned roles)
{
    size_t count = 0;
    for (const struct dsp_process *p = t->items; p < t->items + t->count; p++)
        count += (p->role & roles) && p->restart_s > 0;
    return count;
}

void dsp_processes_signal(const struct dsp_processes *t, unsigned roles, int number)
{
    for (const struct dsp_process *p = t->items; p < t->items + t->count; p++)
        if (p->role & roles)
            dsp_child_signal(&p->child, number);
}

void dsp_processes_expect_rejoin(struct dsp_processes *t, unsigned roles)
{
    for (struct dsp_process *p = t->items; p < t->items + t->count; p++)
        if (p->role & roles)
            p->dropped_s = p->joined_pid = 0;
}

void dsp_processes_terminate(struct dsp_processes *t)
{
    if (!t->next_signal)
        t->next_signal = SIGTERM;
}

void dsp_processes_send_due_signals(struct dsp_processes *t)
{
    if (!t->next_signal || dsp_awake_s() < t->next_signal_s)
        return;
    dsp_processes_signal(t, DSP_PROCESS_BUT_HEAD, t->next_signal);
    t->next_signal = SIGKILL;
    t->next_signal_s = dsp_awake_s() + DSP_GRACE_S;
}
