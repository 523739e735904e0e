#include "server/head/nodes.h"

#include "common/bounds.h"
#include "common/fsm.h"
#include "common/log.h"

#define MOST_TIMEOUTS \
    64 /* The longest pause after a failure, in workers' timeouts. As long a calm forgives it. */

enum node_state {
    NODE_DIRECT,
    NODE_OPENING,
    NODE_RELAYING,
    NODE_FAILED,
};

static const struct dsp_fsm_state states[] = {
    [NODE_DIRECT] = {"direct", DSP_TO(NODE_OPENING) | DSP_TO(NODE_DIRECT)},
    [NODE_OPENING] = {"opening its relays",
                      DSP_TO(NODE_RELAYING) | DSP_TO(NODE_FAILED) | DSP_TO(NODE_DIRECT)},
    [NODE_RELAYING] = {"relaying", DSP_TO(NODE_FAILED) | DSP_TO(NODE_DIRECT)},
    [NODE_FAILED] = {"without its relays", DSP_TO(NODE_DIRECT)},
};

struct relay {
    size_t daemon;
    struct dsp_stamp stamp;
    uint32_t *shards; /* A part of the node's `distant`. */
    size_t shard_count, admissions_due;
};

struct dsp_node {
    LIST_ENTRY(dsp_node) next;
    char *machine, *host;
    uint64_t incarnation;
    enum node_state state;
    size_t worker_count, attached_count;
    double failed_s, pause_s; /* Of the last failure. A node outlives its workers, to remember these. */

    struct relay *relays; /* There are none unless it is opening or relaying. */
    size_t relay_count, unready;
    uint32_t *distant;
    size_t distant_count;

    struct {
        struct dsp_stamp attempt;
        uint64_t *members;
        size_t member_count, member_capacity;
        bool is_named;      /* To the relays. */
        size_t notices_due; /* From relays, of each member's push; and from shards, of the sum. */
        size_t parts_due;   /* The first of those alone. */
        uint64_t last;      /* The member whose part is held back. */
    } sum;
};

#define EACH_RELAY(r, node) \
    for (struct relay * (r) = (node)->relays; (r) && (r) < (node)->relays + (node)->relay_count; (r)++)

static bool is_on(const struct dsp_shard_slot *slot, const struct dsp_node *node)
{
    return slot->join && strcmp(slot->join->machine, node->machine) == 0;
}

/* Such a daemon's relay is a shard too, and so has mapped the workers of its machine. */
static bool serves_at_home(const struct dsp_nodes *all, size_t daemon)
{
    return dsp_shards_served_by(all->shards, daemon, 0) != DSP_NOT_A_SHARD;
}

static struct relay *relay_of(const struct dsp_node *node, size_t daemon)
{
    EACH_RELAY(r, node)
        if (r->daemon == daemon)
            return r;
    return NULL;
}

/* Opening a node's relays. Each makes a transport, its shards admit that, and it then proves its links. */

/* Consecutive shards go to one daemon. With dsrun's numbering, those are on the same GPU of each other node
 * as the daemon itself, and so behind the same rail of the network. */
static void open_relays(struct dsp_nodes *all, struct dsp_node *node)
{
    struct dsp_shards *s = all->shards;
    DSP_AUTOFREE size_t *daemons = dsp_alloc(s->daemon_count, sizeof *daemons);
    DSP_AUTOFREE uint32_t *distant = dsp_alloc(s->used, sizeof *distant);
    size_t daemon_count = 0, distant_count = 0;
    for (size_t i = 0; i < s->daemon_count; i++)
        if (is_on(&s->slots[i], node) && s->slots[i].incarnation == node->incarnation)
            daemons[daemon_count++] = i;
    for (size_t shard = 0; shard < s->used; shard++)
        if (!is_on(&s->slots[s->primaries[shard].copy.daemon], node))
            distant[distant_count++] = (uint32_t)shard;
    if (daemon_count == 0 || distant_count == 0)
        return;

    DSP_FSM_MOVE(states, node->state, NODE_OPENING);
    node->distant = dsp_duplicate(distant, distant_count * sizeof *distant);
    node->distant_count = distant_count;
    node->relay_count = node->unready = DSP_MIN(daemon_count, distant_count);
    node->relays = dsp_alloc(node->relay_count, sizeof *node->relays);
    for (size_t i = 0; i < node->relay_count; i++) {
        size_t first = i * distant_count / node->relay_count,
               end = (i + 1) * distant_count / node->relay_count;
        uint64_t credential =
            dsp_credential_make(dsp_secret_number(), (uint16_t)(DSP_MAX_WORKERS + daemons[i]));
        struct relay *r = &node->relays[i];
        *r = (struct relay){daemons[i],
                            {node->incarnation, .credential = credential},
                            node->distant + first,
                            end - first,
                            end - first};
        dsp_shards_send_daemon(s, r->daemon, DSP_EMPTY_COMMAND(OPEN_RELAY, open_relay), r->stamp);
    }
}

static void on_relay_opened(struct dsp_shards *s, const struct relay *r, const Dsp__Route *route)
{
    Dsp__Admit admit = {DSP_MESSAGE(admit), .ucx_address = route->ucx_address};
    for (size_t i = 0; i < r->shard_count; i++)
        dsp_shards_send(s, r->shards[i], DSP_COMMAND(ADMIT, admit, &admit), r->stamp);
}

static void connect_relay(struct dsp_shards *s, const struct relay *r)
{
    DSP_AUTOFREE Dsp__Route *routes = dsp_alloc(r->shard_count, sizeof *routes);
    DSP_AUTOFREE Dsp__Route **list = dsp_alloc(r->shard_count, sizeof(Dsp__Route *));
    for (size_t i = 0; i < r->shard_count; i++) {
        routes[i] = dsp_shards_route(s, r->shards[i], DSP__DATA_PATH__MESSAGES);
        list[i] = &routes[i];
    }
    Dsp__Routes message = {DSP_MESSAGE(routes), .n_routes = r->shard_count, .routes = list};
    dsp_shards_send_daemon(s, r->daemon, DSP_COMMAND(CONNECT_RELAY, connect_relay, &message), r->stamp);
}

static void on_relay_ready(struct dsp_nodes *all, struct dsp_node *node)
{
    if (--node->unready > 0)
        return;
    DSP_FSM_MOVE(states, node->state, NODE_RELAYING);
    all->has_changed = true;
    dsp_log("the workers on %s share %zu relay%s to %zu shard%s elsewhere", node->host, node->relay_count,
            node->relay_count == 1 ? "" : "s", node->distant_count, node->distant_count == 1 ? "" : "s");
}

/* Closing them. */

static void close_relays(struct dsp_nodes *all, struct dsp_node *node)
{
    EACH_RELAY(r, node) {
        dsp_shards_send_daemon(all->shards, r->daemon, DSP_EMPTY_COMMAND(CLOSE_RELAY, close_relay), r->stamp);
        for (size_t i = 0; i < r->shard_count; i++)
            dsp_shards_send(all->shards, r->shards[i], DSP_EMPTY_COMMAND(REVOKE, revoke), r->stamp);
    }
    free(node->relays);
    free(node->distant);
    node->relays = NULL;
    node->distant = NULL;
    node->relay_count = node->attached_count = node->sum.member_count = 0;
}

/* A relay may yet write to its workers, and only joining again takes their memory out of its reach. That also
 * voids any attempt that was waiting for their sum. They are not to blame. Each failure costs their work on
 * a step, so a node whose relays keep failing does without them for longer each time. */
static void fail(struct dsp_nodes *all, struct dsp_node *node, const char *why)
{
    DSP_FSM_MOVE(states, node->state, NODE_FAILED);
    double longest_s = MOST_TIMEOUTS * all->timeout_s;
    bool is_first = dsp_now_s() > node->failed_s + node->pause_s + longest_s;
    node->pause_s = is_first ? 0 : fmin(fmax(2 * node->pause_s, all->timeout_s), longest_s);
    node->failed_s = dsp_now_s();
    dsp_warn("the workers on %s each send their own gradient for now, because a relay has failed: %s",
             node->host, why);
    close_relays(all, node);
    const struct dsp_error *news = DSP_ERROR(DSP_ERR_LOST, "its relay has failed: %s", why);
    DSP_EACH_WORKER(w, all->workers) {
        if (w->node == node && w->relaying > DSP_RELAYING_NOT_YET && w->relaying < DSP_RELAYING_NEVER) {
            w->relaying = DSP_RELAYING_NEVER;
            w->transfer.moved_s = dsp_now_s();
            dsp_worker_entry_send(w, DSP_FRAME(LINK_DOWN, link_down, DSP_REASON(news)), 0, 0);
        }
    }
}

void dsp_nodes_on_daemon_lost(struct dsp_nodes *all, const struct dsp_shard_slot *slot)
{
    struct dsp_node *node;
    LIST_FOREACH(node, &all->list, next)
        if (relay_of(node, slot->join->shard))
            fail(all, node, "its daemon was lost");
}

/* The relays have all that they need for the sum, and it has not arrived. */
static bool is_stalled_sum(const struct dsp_node *node, const struct dsp_worker_entry *w)
{
    return node->sum.member_count > 0 && node->sum.parts_due == 0 && node->sum.notices_due > 0 &&
           node->sum.last == w->stamp.credential;
}

/* One worker's pull may stall for its own reasons, and those of two hardly do. */
static bool are_stalled_pulls(const struct dsp_nodes *all, const struct dsp_node *node, double since_s)
{
    size_t count = 0;
    DSP_EACH_WORKER(w, all->workers)
        count += w->node == node && w->relaying == DSP_RELAYING_ATTACHED &&
                 w->transfer.kind == DSP__TRANSFER__KIND__PULL && w->transfer.moved_s < since_s;
    return count > 1;
}

bool dsp_nodes_take_stall(struct dsp_nodes *all, const struct dsp_worker_entry *w)
{
    if (w->relaying != DSP_RELAYING_ATTACHED ||
        !(is_stalled_sum(w->node, w) || are_stalled_pulls(all, w->node, dsp_now_s() - all->timeout_s / 2)))
        return false;
    fail(all, w->node, "a transfer made no progress within dsparam.worker_timeout_s");
    return true;
}

void dsp_nodes_on_progress(struct dsp_nodes *all, const struct dsp_shard_slot *slot)
{
    DSP_EACH_WORKER(w, all->workers)
        if (w->relaying == DSP_RELAYING_ATTACHED && is_on(slot, w->node))
            w->transfer.moved_s = dsp_now_s();
}

/* Workers. */

void dsp_nodes_add_worker(struct dsp_nodes *all, struct dsp_worker_entry *w)
{
    const Dsp__Region *region = dsp_shards_region(all->shards, w->join);
    if (!region || !region->machine[0])
        return;
    struct dsp_node *node;
    LIST_FOREACH(node, &all->list, next)
        if (strcmp(node->machine, region->machine) == 0)
            break;
    if (!node) {
        node = DSP_NEW(struct dsp_node);
        *node = (struct dsp_node){
            .machine = dsp_strdup(region->machine), dsp_strdup(w->join->host), .failed_s = -INFINITY};
        LIST_INSERT_HEAD(&all->list, node, next);
    }
    /* An incarnation's workers have all gone before the next one admits any. */
    DSP_ASSERT(node->worker_count == 0 || node->incarnation == w->stamp.incarnation);
    node->incarnation = w->stamp.incarnation;
    node->worker_count++;
    w->node = node;
    all->has_changed = true;
}

static void free_node(struct dsp_node *node)
{
    LIST_REMOVE(node, next);
    free(node->machine);
    free(node->host);
    free(node->sum.members);
    free(node);
}

void dsp_nodes_free(struct dsp_nodes *all)
{
    for (struct dsp_node *node = LIST_FIRST(&all->list), *after; node; node = after) {
        after = LIST_NEXT(node, next);
        free_node(node);
    }
}

void dsp_nodes_remove_worker(struct dsp_nodes *all, struct dsp_worker_entry *w)
{
    struct dsp_node *node = w->node;
    if (!node)
        return;
    for (size_t i = 0; i < all->shards->daemon_count; i++)
        if (is_on(&all->shards->slots[i], node) && !serves_at_home(all, i))
            dsp_shards_send_daemon(all->shards, i, DSP_EMPTY_COMMAND(REVOKE, revoke), w->stamp);
    node->attached_count -= w->relaying == DSP_RELAYING_ATTACHED;
    if (--node->worker_count > 0)
        return;
    close_relays(all, node);
    if (isinf(node->failed_s))
        free_node(node);
    else if (node->state != NODE_FAILED)
        DSP_FSM_MOVE(states, node->state, NODE_DIRECT);
}

static void send_relays(const struct dsp_nodes *all, struct dsp_worker_entry *w)
{
    struct dsp_node *node = w->node;
    DSP_AUTOFREE Dsp__Route *routes = dsp_alloc(node->relay_count, sizeof *routes);
    DSP_AUTOFREE Dsp__Relay *relays = dsp_alloc(node->relay_count, sizeof *relays);
    DSP_AUTOFREE Dsp__Relay **list = dsp_alloc(node->relay_count, sizeof(Dsp__Relay *));
    for (size_t i = 0; i < node->relay_count; i++) {
        const struct relay *r = &node->relays[i];
        routes[i] = dsp_shards_relay_route(all->shards, r->daemon, w->relay_paths[i]);
        relays[i] = (Dsp__Relay){DSP_MESSAGE(relay), &routes[i], r->shard_count, r->shards};
        list[i] = &relays[i];
    }
    Dsp__Relays message = {DSP_MESSAGE(relays), node->relay_count, list};
    dsp_worker_entry_send(w, DSP_FRAME(RELAYS, relays, &message), 0, 0);
    w->relaying = DSP_RELAYING_OFFERED;
}

void dsp_nodes_on_relays_taken(struct dsp_worker_entry *w)
{
    if (w->relaying != DSP_RELAYING_OFFERED) /* They have failed since. */
        return;
    w->relaying = DSP_RELAYING_ATTACHED;
    w->node->attached_count++;
}

static void on_mapped(const struct dsp_nodes *all, struct dsp_worker_entry *w, const struct relay *r,
                      Dsp__DataPath path, const char *fallback_reason)
{
    if (w->relaying != DSP_RELAYING_MAPPING)
        return;
    w->relay_paths[r - w->node->relays] = path;
    if (path == DSP__DATA_PATH__MESSAGES) {
        w->relaying = DSP_RELAYING_NEVER;
        dsp_log("worker %s sends its own gradient, since a relay cannot map its memory%s%s", w->name,
                fallback_reason[0] ? ": " : "", fallback_reason);
    } else if (--w->relays_due == 0) {
        send_relays(all, w);
    }
}

static void map_worker(const struct dsp_nodes *all, struct dsp_worker_entry *w)
{
    Dsp__Admit admit = {DSP_MESSAGE(admit), .region = w->join->region,
                        .ucx_address =
                            dsp_worker_entry_is_guest(w) ? w->join->local_address : w->join->ucx_address};
    w->relaying = DSP_RELAYING_MAPPING;
    w->relays_due = w->node->relay_count;
    w->relay_paths = dsp_alloc(w->relays_due, sizeof *w->relay_paths);
    EACH_RELAY(r, w->node) {
        if (serves_at_home(all, r->daemon))
            on_mapped(all, w, r, w->data_paths[r->daemon], "");
        else
            dsp_shards_send_daemon(all->shards, r->daemon, DSP_COMMAND(ADMIT, admit, &admit), w->stamp);
    }
}

void dsp_nodes_advance(struct dsp_nodes *all)
{
    if (!all->has_changed)
        return;
    all->has_changed = false;
    DSP_EACH_WORKER(w, all->workers) {
        if (!w->node || w->node->incarnation != all->shards->incarnation || !w->conn->channel)
            continue;
        if (w->node->state == NODE_FAILED && dsp_now_s() >= w->node->failed_s + w->node->pause_s)
            DSP_FSM_MOVE(states, w->node->state, NODE_DIRECT);
        if (w->node->state == NODE_DIRECT && w->node->worker_count > 1)
            open_relays(all, w->node);
        if (w->node->state == NODE_RELAYING && w->relaying == DSP_RELAYING_NOT_YET &&
            w->state >= DSP_ENTRY_NEWCOMER)
            map_worker(all, w);
    }
}

/* Sums. */

static bool is_summing(const struct dsp_node *node, struct dsp_stamp attempt)
{
    return node->sum.member_count > 0 && node->sum.attempt.step == attempt.step &&
           node->sum.attempt.attempt == attempt.attempt;
}

/* A worker that is alone has nothing to gain from one more copy. */
bool dsp_nodes_join_sum(struct dsp_nodes *all, struct dsp_worker_entry *w, struct dsp_stamp attempt)
{
    struct dsp_node *node = w->node;
    if (w->relaying != DSP_RELAYING_ATTACHED || node->attached_count < 2)
        return false;
    if (!is_summing(node, attempt)) {
        node->sum.attempt = attempt;
        node->sum.member_count = node->sum.parts_due = 0;
        node->sum.notices_due = node->distant_count;
        node->sum.is_named = false;
    }
    DSP_ASSERT(!node->sum.is_named);
    node->sum.members = dsp_reserve(node->sum.members, &node->sum.member_capacity, node->sum.member_count + 1,
                                    sizeof *node->sum.members);
    node->sum.members[node->sum.member_count++] = w->stamp.credential;
    node->sum.parts_due += node->distant_count;
    node->sum.notices_due += node->distant_count;
    all->has_new_sums = true;
    return true;
}

void dsp_nodes_send_sums(struct dsp_nodes *all)
{
    if (!all->has_new_sums)
        return;
    all->has_new_sums = false;
    struct dsp_node *node;
    LIST_FOREACH(node, &all->list, next) {
        if (node->sum.is_named || node->sum.member_count == 0)
            continue;
        node->sum.is_named = true;
        Dsp__NodeSum sum = {DSP_MESSAGE(node_sum), node->sum.member_count, node->sum.members};
        EACH_RELAY(r, node)
            dsp_shards_send_daemon(all->shards, r->daemon, DSP_COMMAND(NODE_SUM, node_sum, &sum),
                                   (struct dsp_stamp){r->stamp.incarnation, node->sum.attempt.step,
                                                      node->sum.attempt.attempt, r->stamp.credential});
    }
}

/* Counts a relay's word that it has a member's push or, if `member` is NULL, a shard's that it has the sum.
 * A member is not timed while it waits for the others, and the last is timed for the whole transfer. */
static struct dsp_worker_entry *count_push(const struct dsp_nodes *all, struct dsp_node *node,
                                           struct dsp_worker_entry *member, struct dsp_stamp attempt)
{
    if (!is_summing(node, attempt) || node->sum.notices_due == 0 || (member && node->sum.parts_due == 0))
        return NULL;
    node->sum.notices_due--;
    if (member && --node->sum.parts_due > 0)
        return member;
    if (member) {
        node->sum.last = member->stamp.credential;
        member->transfer.moved_s = dsp_now_s();
    }
    return node->sum.notices_due == 0 ? dsp_workers_find_credential(all->workers, node->sum.last) : NULL;
}

/* Notices. */

static void take_relay_notice(struct dsp_nodes *all, struct dsp_node *node, struct relay *r,
                              const Dsp__Notice *notice)
{
    Dsp__Notice__WhatCase what = notice->what_case;
    if (what == DSP__NOTICE__WHAT_RELAY_OPENED)
        on_relay_opened(all->shards, r, notice->relay_opened);
    else if (what == DSP__NOTICE__WHAT_ADMITTED && --r->admissions_due == 0)
        connect_relay(all->shards, r);
    else if (what == DSP__NOTICE__WHAT_RELAY_READY && node->state == NODE_OPENING)
        on_relay_ready(all, node);
    else if (what == DSP__NOTICE__WHAT_LOST || what == DSP__NOTICE__WHAT_LINK_DOWN)
        fail(all, node, (what == DSP__NOTICE__WHAT_LOST ? notice->lost : notice->link_down)->text);
}

static bool take_worker_notice(struct dsp_nodes *all, size_t daemon, const Dsp__Notice *notice,
                               struct dsp_stamp stamp, struct dsp_worker_entry **pushed)
{
    Dsp__Notice__WhatCase what = notice->what_case;
    struct dsp_worker_entry *w = dsp_workers_find_credential(all->workers, stamp.credential);
    if (what == DSP__NOTICE__WHAT_RELAYED) {
        *pushed = w && w->relaying == DSP_RELAYING_ATTACHED ? count_push(all, w->node, w, stamp) : NULL;
        return true;
    }
    if (dsp_shards_served_by(all->shards, daemon, notice->copy) != DSP_NOT_A_SHARD)
        return false;

    /* What a daemon that only relays has to say of a worker matters only to one that relies on it. */
    const struct relay *r = w && w->node ? relay_of(w->node, daemon) : NULL;
    if (r && what == DSP__NOTICE__WHAT_ADMITTED)
        on_mapped(all, w, r, notice->admitted->data_path, notice->admitted->fallback_reason);
    else if (r && what == DSP__NOTICE__WHAT_LOST)
        on_mapped(all, w, r, DSP__DATA_PATH__MESSAGES, notice->lost->text);
    bool is_failure = what == DSP__NOTICE__WHAT_LOST || what == DSP__NOTICE__WHAT_LINK_DOWN;
    return !(r && is_failure && w->relaying != DSP_RELAYING_NEVER);
}

bool dsp_nodes_take_notice(struct dsp_nodes *all, size_t daemon, const Dsp__Notice *notice,
                           struct dsp_stamp stamp, struct dsp_worker_entry **pushed)
{
    *pushed = NULL;
    size_t number = dsp_credential_worker(stamp.credential);
    if (number < DSP_MAX_WORKERS)
        return take_worker_notice(all, daemon, notice, stamp, pushed);
    struct dsp_node *node;
    LIST_FOREACH(node, &all->list, next) {
        struct relay *r = relay_of(node, number - DSP_MAX_WORKERS);
        if (r && r->stamp.credential == stamp.credential && notice->what_case == DSP__NOTICE__WHAT_PUSHED)
            *pushed = count_push(all, node, NULL, stamp);
        else if (r && r->stamp.credential == stamp.credential)
            take_relay_notice(all, node, r, notice);
    }
    return true;
}
