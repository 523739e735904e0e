#include "server/head/parts.h"

#include "common/log.h"
#include "proto/key.h"
#include "proto/locator.h"
#include "server/checkpoint/directory.h"

struct part {
    struct dsp_slice slice;
    enum { DUE, AT_DAEMON, SYNCING, SYNCED, FOR_HEAD, AT_HEAD, WRITTEN } state; /* Two ways, from DUE. */
    struct dsp_copy writer;
    double stalled_s;
    char *checksum;
    bool has_file;
    struct dsp_safetensors_writer file;
    struct dsp_error error; /* Of making that. */
};

struct dsp_parts {
    struct dsp_parts_request request;
    struct dsp_shards *shards;
    enum { UNBEGUN, RUNNING, ENDED } state;
    struct part *at_head; /* NULL unless the head is writing one. */
    struct dsp_error error;

    /* Daemons write in a directory of the draft that has this name, so one that is late spoils no later
     * draft. Its low half is the attempt in their stamps. */
    uint64_t name;
    struct part items[];
};

#define EACH_PART(part, p)                                              \
    for (struct part * (part) = (p) ? (struct part *)(p)->items : NULL; \
         (part) && (part) < (p)->items + (p)->request.cut.shard_count; (part)++)

static char *inbox_path(const struct dsp_parts *p, const char *root)
{
    return dsp_format("%s/" DSP_DRAFT_DIR "/%016" PRIx64, root, p->name);
}

struct dsp_parts *dsp_parts_new(const struct dsp_parts_request *request)
{
    struct dsp_parts *p = dsp_alloc(1, sizeof *p + request->cut.shard_count * sizeof *p->items);
    *p = (struct dsp_parts){*request, request->transfers->shards, .name = dsp_secret_number()};
    for (size_t shard = 0; shard < request->cut.shard_count; shard++)
        p->items[shard].slice = dsp_slice_of(request->cut, shard);
    return p;
}

enum dsp_status dsp_parts_prepare(struct dsp_parts *p, struct dsp_error *err)
{
    DSP_AUTOFREE char *inbox = inbox_path(p, p->request.root);
    return p->shards->count > 1 ? dsp_directory_make(inbox, err) : DSP_OK;
}

static bool needs_shard(const struct part *part)
{
    return part->state != SYNCING && part->state != SYNCED && part->state != WRITTEN;
}

bool dsp_parts_need_shards(const struct dsp_parts *p)
{
    EACH_PART(part, p)
        if (p->state != ENDED && needs_shard(part))
            return true;
    return false;
}

bool dsp_parts_await(const struct dsp_parts *p, size_t daemon)
{
    EACH_PART(part, p)
        if (p->state == RUNNING && part->state == AT_DAEMON && part->writer.daemon == daemon)
            return true;
    return false;
}

/* The end. It goes through the disk queue, so that it comes from the loop. */

static void on_ended(void *parts)
{
    struct dsp_parts *p = parts;
    p->request.done(p->request.owner, &p->error);
}

static void fail(struct dsp_parts *p, const struct dsp_error *error)
{
    if (p->error.code == DSP_OK)
        p->error = *error;
    if (p->at_head)
        dsp_transfer_abort(p->request.transfers, error->text);
}

static void write_at_head(struct dsp_parts *p, struct part *part);

static void advance(struct dsp_parts *p)
{
    bool is_over = !p->at_head;
    EACH_PART(part, p) {
        if (part->state == FOR_HEAD && !p->at_head && p->error.code == DSP_OK)
            write_at_head(p, part);
        is_over &= p->error.code != DSP_OK || part->state == SYNCED || part->state == WRITTEN;
    }
    if (!is_over || p->state != RUNNING)
        return;
    p->state = ENDED;
    dsp_work_queue_submit(p->request.transfers->disk, NULL, on_ended, p);
}

void dsp_parts_abort(struct dsp_parts *p, const char *why)
{
    if (!dsp_parts_need_shards(p) || p->state == UNBEGUN)
        return;
    fail(p, DSP_ERROR(DSP_ERR_LOST, "%s", why));
    advance(p);
}

/* Through the head. */

static void on_copied(void *parts, const struct dsp_error *error)
{
    struct dsp_parts *p = parts;
    p->at_head->state = WRITTEN;
    p->at_head = NULL;
    if (error->code != DSP_OK)
        fail(p, error);
    advance(p);
    dsp_events_deliver(p->shards->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

static void on_created(void *parts)
{
    struct dsp_parts *p = parts;
    struct part *part = p->at_head;
    if (!part->has_file || p->error.code != DSP_OK) {
        on_copied(p, &part->error);
        return;
    }
    size_t stripes = dsp_ceil_div(part->slice.count, part->slice.stripe);
    DSP_AUTOFREE struct dsp_range *ranges = dsp_alloc(DSP_VECTOR_COUNT * stripes, sizeof *ranges);
    size_t count = 0;
    for (enum dsp_vector v = 0; v < DSP_VECTOR_COUNT; v++)
        DSP_EACH_STRIPE(stripe, &part->slice)
            if (dsp_store_has(p->request.shape, v))
                ranges[count++] = (struct dsp_range){v, {stripe.in_vector, stripe.count}};
    dsp_transfer_start(p->request.transfers,
                       &(struct dsp_transfer_request){ranges, count, NULL, &part->file, on_copied, p});
}

static void create_file(void *parts)
{
    struct dsp_parts *p = parts;
    struct part *part = p->at_head;
    DSP_AUTOFREE char *draft = dsp_format("%s/" DSP_DRAFT_DIR, p->request.root);
    part->has_file =
        dsp_part_create(&part->file, draft, &part->slice, p->request.shape, &part->error) == DSP_OK;
}

static void write_at_head(struct dsp_parts *p, struct part *part)
{
    part->state = AT_HEAD;
    p->at_head = part;
    dsp_work_queue_submit(p->request.transfers->disk, create_file, on_created, p);
}

/* By a daemon. */

static bool can_write(const struct dsp_shards *s, struct dsp_copy copy)
{
    const struct dsp_shard_slot *slot = &s->slots[copy.daemon];
    return slot->join && slot->join->has_job_dir && !slot->cannot_save && !slot->silent;
}

/* What the workers have is the primary's, so a replica that rounds otherwise is not saved. */
static void assign(struct dsp_parts *p, struct part *part)
{
    struct dsp_shards *s = p->shards;
    const struct dsp_replica *replica = &s->replicas[part->slice.shard];
    bool by_replica =
        replica->content == DSP_REPLICA_IN_SYNC && replica->drift == 0 && can_write(s, replica->copy);
    part->writer = by_replica ? replica->copy : s->primaries[part->slice.shard].copy;
    part->state = can_write(s, part->writer) ? AT_DAEMON : FOR_HEAD;
    DSP_AUTOFREE char *directory = inbox_path(p, DSP_CHECKPOINTS_DIR);
    Dsp__Save save = {DSP_MESSAGE(save), directory,
                      p->request.shape.moments == 0 && !p->request.shape.averaged};
    if (part->state == AT_DAEMON)
        dsp_shards_send_copy(s, part->writer, DSP_COMMAND(SAVE, save, &save),
                             (struct dsp_stamp){.attempt = (uint32_t)p->name});
}

void dsp_parts_begin(struct dsp_parts *p)
{
    p->state = RUNNING;
    if (!p->shards->incarnation)
        fail(p, &(struct dsp_error){DSP_ERR_LOST, "a shard has been lost"});
    EACH_PART(part, p)
        if (p->error.code == DSP_OK)
            assign(p, part);
    advance(p);
}

static bool is_at(const struct dsp_parts *p, const struct part *part, size_t daemon)
{
    return p->state == RUNNING && (part->state == AT_DAEMON || part->state == SYNCING) &&
           part->writer.daemon == daemon;
}

/* Once a part has been read, training may have gone on, so only a later checkpoint can make up for it. */
static void take_back(struct dsp_parts *p, struct part *part, const struct dsp_error *why)
{
    if (part->state == AT_DAEMON && p->shards->incarnation)
        part->state = FOR_HEAD;
    else
        fail(p, why);
}

/* A full disk is the same for everybody. */
static void on_failure(struct dsp_parts *p, struct part *part, const char *cause)
{
    struct dsp_shard_slot *slot = &p->shards->slots[part->writer.daemon];
    const struct dsp_error *why = DSP_ERROR(DSP_ERR_SYSTEM, "%s", cause);
    if (dsp_error_is_no_room(why)) {
        fail(p, why);
        return;
    }
    if (!slot->cannot_save)
        dsp_warn("the checkpoints of %s pass through the head from now on: %s",
                 dsp_shard_slot_name(slot).text, cause);
    slot->cannot_save = true;
    take_back(p, part, DSP_ERROR(DSP_ERR_LOST, "%s", cause));
}

void dsp_parts_on_saved(struct dsp_parts *p, size_t daemon, const Dsp__Notice *notice, struct dsp_stamp stamp)
{
    const Dsp__Saved *saved = notice->saved;
    EACH_PART(part, p) {
        if (!is_at(p, part, daemon) || part->writer.number != notice->copy ||
            stamp.attempt != (uint32_t)p->name)
            continue;
        part->stalled_s = 0;
        if (saved->failure)
            on_failure(p, part, saved->failure->text);
        else
            part->state = saved->checksum[0] ? SYNCED : SYNCING;
        part->checksum = part->state == SYNCED ? dsp_strdup(saved->checksum) : NULL;
        advance(p);
    }
}

void dsp_parts_on_progress(struct dsp_parts *p, size_t daemon)
{
    EACH_PART(part, p)
        part->stalled_s = is_at(p, part, daemon) ? 0 : part->stalled_s;
}

void dsp_parts_on_daemon_lost(struct dsp_parts *p, size_t daemon)
{
    EACH_PART(part, p) {
        if (is_at(p, part, daemon)) {
            take_back(p, part, DSP_ERROR(DSP_ERR_LOST, "shard %zu was lost", daemon));
            advance(p);
        }
    }
}

/* A daemon that does not answer at all says nothing of its disk. */
void dsp_parts_on_tick(struct dsp_parts *p, double period_s, double timeout_s)
{
    EACH_PART(part, p) {
        const struct dsp_shard_slot *slot = &p->shards->slots[part->writer.daemon];
        if (!is_at(p, part, part->writer.daemon) || (part->stalled_s += period_s) <= timeout_s)
            continue;
        if (slot->ping_s == 0)
            on_failure(p, part, "its disk has made no progress within dsparam.worker_timeout_s");
        else
            take_back(p, part, DSP_ERROR(DSP_ERR_LOST, "%s does not answer", dsp_shard_slot_name(slot).text));
        advance(p);
    }
}

/* The draft. */

static enum dsp_status collect(const struct dsp_parts *p, const struct part *part, struct dsp_error *err)
{
    struct dsp_part_name name = dsp_part_name(part->slice.shard, part->slice.shard_count);
    DSP_AUTOFREE char *inbox = inbox_path(p, p->request.root), *from = dsp_format("%s/%s", inbox, name.text),
                      *to = dsp_format("%s/" DSP_DRAFT_DIR "/%s", p->request.root, name.text);
    dsp_directory_revalidate(inbox);
    return rename(from, to) == 0 ? DSP_OK : dsp_fail(err, DSP_ERR_SYSTEM, "cannot make %s: %m", to);
}

char *dsp_parts_end(struct dsp_parts *p, struct dsp_error *err)
{
    char *checksums = dsp_strdup("");
    EACH_PART(part, p) {
        if (err->code == DSP_OK && part->has_file)
            dsp_checkpoint_dir_seal(&part->file, p->request.transfers->disk, &part->checksum, err);
        else if (err->code == DSP_OK)
            collect(p, part, err);
        else if (part->has_file)
            dsp_safetensors_discard(&part->file);
        DSP_AUTOFREE char *before = checksums, *line = part->checksum;
        checksums = dsp_format("%s%s", before, line ? line : "");
    }
    DSP_AUTOFREE char *inbox = inbox_path(p, p->request.root);
    dsp_directory_remove(inbox);
    return checksums;
}
