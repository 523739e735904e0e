#include "server/head/commit_record.h"

#include "proto/key.h"

/* No worker's item has an @ in its name. The names of lines sort in the order of the files. */
#define JOB "@job"
#define DECISION "@decision"
#define STEP "@step "
#define SCORE "@score "

static void forget_changes(struct dsp_commit_record *r)
{
    r->previous_id = 0;
    dsp_user_states_clear(&r->changed);
    dsp_user_states_clear(&r->dropped);
}

void dsp_commit_record_clear(struct dsp_commit_record *r)
{
    forget_changes(r);
    dsp_user_states_clear(&r->items);
    dsp_user_states_clear(&r->staged);
    *r = (struct dsp_commit_record){.shards = r->shards};
}

/* Making one. */

/* It frees the name and the bytes. */
static void stage(struct dsp_commit_record *r, char *name, void *bytes, size_t size)
{
    Dsp__UserState item = DSP__USER_STATE__INIT;
    item.name = name;
    item.bytes = (ProtobufCBinaryData){size, bytes};
    dsp_user_states_put(&r->staged, &item);
    free(name);
    free(bytes);
}

void dsp_commit_record_stage_job(struct dsp_commit_record *r, const struct dsp_checkpoint *c)
{
    char *text = dsp_checkpoint_encode(c);
    stage(r, dsp_strdup(JOB), text, strlen(text) + 1);
}

void dsp_commit_record_stage_step(struct dsp_commit_record *r, uint64_t step, char *line)
{
    stage(r, dsp_format(STEP "%020" PRIu64, step), line, strlen(line));
}

void dsp_commit_record_stage_score(struct dsp_commit_record *r, uint64_t step, size_t set, char *line)
{
    stage(r, dsp_format(SCORE "%020" PRIu64 " %06zu", step, set), line, strlen(line));
}

/* Whether the item is such a line, of a step before `end`. */
static bool is_line(const Dsp__UserState *item, const char *kind, uint64_t end)
{
    return strncmp(item->name, kind, strlen(kind)) == 0 &&
           strtoull(item->name + strlen(kind), NULL, 10) < end;
}

/* A stored item never changes, so one that is not the record's own has been set since. */
void dsp_commit_record_make(struct dsp_commit_record *r, const Dsp__Decision *decision,
                            const struct dsp_user_states *user_states, uint64_t synced_step)
{
    forget_changes(r);
    r->previous_id = r->id;
    r->id = dsp_secret_number();
    if (!decision)
        return;
    uint8_t *bytes = dsp_alloc(dsp__decision__get_packed_size(decision), 1);
    stage(r, dsp_strdup(DECISION), bytes, dsp__decision__pack(decision, bytes));
    dsp_user_states_move(&r->changed, &r->staged, NULL);
    for (size_t i = 0; i < user_states->count; i++) {
        const Dsp__UserState *item = user_states->items[i];
        if (item != dsp_user_states_find(&r->items, item->name, item->owner))
            dsp_user_states_add(&r->changed, item);
    }
    for (size_t i = 0; i < r->items.count; i++)
        if (is_line(r->items.items[i], STEP, synced_step + 1) ||
            is_line(r->items.items[i], SCORE, synced_step))
            dsp_user_states_add(&r->dropped, r->items.items[i]);
    for (size_t i = 0; i < r->dropped.count; i++)
        dsp_user_states_remove(&r->items, r->dropped.items[i]->name);
    dsp_user_states_share(&r->items, &r->changed);
}

/* Sending it. */

static struct dsp_copy holding_copy(const struct dsp_shards *s, size_t holder)
{
    return holder == 0                        ? s->primaries->copy
           : dsp_replica_follows(s->replicas) ? s->replicas->copy
                                              : (struct dsp_copy){0};
}

static void send_to(struct dsp_commit_record *r, struct dsp_copy to, bool is_whole)
{
    const struct dsp_user_states *items = is_whole ? &r->items : &r->changed;
    struct dsp_channel *channel = r->shards->slots[to.daemon].conn->channel;
    for (size_t i = 0; channel && i < items->count; i++)
        dsp_user_state_send(channel, items->items[i], &(struct dsp_stamp){0});
    DSP_AUTOFREE char **names = dsp_alloc(r->dropped.count, sizeof *names);
    Dsp__Hold hold = {DSP_MESSAGE(hold), r->id, is_whole, .dropped = names};
    for (; !is_whole && hold.n_dropped < r->dropped.count; hold.n_dropped++)
        names[hold.n_dropped] = r->dropped.items[hold.n_dropped]->name;
    dsp_shards_send_copy(r->shards, to, DSP_COMMAND(HOLD, hold, &hold), (struct dsp_stamp){0});
}

bool dsp_commit_record_spread(struct dsp_commit_record *r)
{
    bool is_held = true;
    for (size_t i = 0; i < DSP_COUNT_OF(r->holders); i++) {
        struct dsp_record_holder *h = &r->holders[i];
        struct dsp_copy copy = holding_copy(r->shards, i);
        if (copy.daemon == 0)
            continue;
        if (h->copy_id != copy.id)
            *h = (struct dsp_record_holder){.copy_id = copy.id};
        if (h->sent != r->id)
            send_to(r, copy, h->sent == 0 || h->sent != r->previous_id);
        h->sent = r->id;
        is_held &= h->held == r->id;
    }
    return is_held;
}

void dsp_commit_record_on_held(struct dsp_commit_record *r, size_t daemon, uint64_t id)
{
    for (size_t i = 0; i < DSP_COUNT_OF(r->holders); i++)
        if (holding_copy(r->shards, i).daemon == daemon)
            r->holders[i].held = id;
}

/* Taking it apart. */

void dsp_commit_contents_free(struct dsp_commit_contents *c)
{
    dsp_checkpoint_free(&c->checkpoint);
    dsp_message_free(c->decision);
    json_decref(c->steps);
    json_decref(c->scores);
    *c = (struct dsp_commit_contents){0};
}

static void replace(json_t **value, const char *text)
{
    json_decref(*value);
    *value = json_loads(text, 0, NULL);
}

enum dsp_status dsp_commit_record_read(const struct dsp_commit_record *r, struct dsp_commit_contents *out,
                                       struct dsp_error *err)
{
    const Dsp__UserState *job = dsp_user_states_find(&r->items, JOB, "");
    const Dsp__UserState *packed = dsp_user_states_find(&r->items, DECISION, "");
    struct dsp_checkpoint *c = &out->checkpoint;
    *out = (struct dsp_commit_contents){.steps = json_array(), .scores = json_array()};
    const Dsp__Decision *d = out->decision =
        packed ? dsp_message_unpack(&dsp__decision__descriptor, packed->bytes.data, packed->bytes.len) : NULL;
    if (!d || !job || !memchr(job->bytes.data, '\0', job->bytes.len))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its commit record is not whole");
    DSP_TRY(dsp_checkpoint_decode(c, (const char *)job->bytes.data, err));
    size_t tensor_count = c->spec->manifest->n_tensors;
    if (d->n_tensor_steps != tensor_count || d->rules.len != tensor_count * sizeof(struct dsp_rule) ||
        d->losses.len != sizeof c->losses)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "its commit record does not fit its model");

    Dsp__Position position = {DSP_MESSAGE(position), .step = d->step, .text = d->position, .unacked = ""};
    DSP_TRY(dsp_checkpoint_decode_position(c, &position, err));
    memcpy(c->tensor_steps, d->tensor_steps, tensor_count * sizeof *c->tensor_steps);
    memcpy(&c->losses, d->losses.data, sizeof c->losses);
    replace(&c->rates, d->rates);
    replace(&c->group_options, d->group_options);
    replace(&c->unacked, "");
    for (size_t i = 0; i < r->items.count; i++) {
        const Dsp__UserState *item = r->items.items[i];
        json_t *lines = is_line(item, STEP, UINT64_MAX)    ? out->steps
                        : is_line(item, SCORE, UINT64_MAX) ? out->scores
                                                           : NULL;
        if (lines)
            json_array_append_new(lines,
                                  json_loadb((const char *)item->bytes.data, item->bytes.len, 0, NULL));
        else if (item->name[0] != '@')
            dsp_user_states_add(&c->states, item);
    }
    return DSP_OK;
}
