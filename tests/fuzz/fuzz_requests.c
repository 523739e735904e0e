/* The input is a request from an operator, a worker or a guest, to a head of which only the commands, the
 * change log and the invitations are real. */
#include "common/log.h"
#include "server/head/admin.h"
#include "tests/fuzz/fuzz.h"

#define GROUPS 2

static const char *carried_out; /* The command that had an effect on the rest of the head. */
static unsigned replies;
static struct {
    dsp_work_fn *done;
    void *context;
} queued;

void dsp_job_request_stop(DSP_UNUSED struct dsp_head_job *j, DSP_UNUSED bool refusable)
{
    carried_out = "stop";
}

void dsp_checkpointer_request(DSP_UNUSED struct dsp_checkpointer *c)
{
    carried_out = "checkpoint";
}

void dsp_steps_drain_worker(DSP_UNUSED struct dsp_steps *s, DSP_UNUSED struct dsp_worker_entry *w)
{
    carried_out = "drain";
}

void dsp_steps_evict_worker(DSP_UNUSED struct dsp_steps *s, DSP_UNUSED struct dsp_worker_entry *w)
{
    carried_out = "evict";
}

void dsp_steps_apply(DSP_UNUSED struct dsp_steps *s, struct dsp_event event)
{
    carried_out = event.kind == DSP_EVENT_PAUSE ? "pause" : "resume";
}

void dsp_steps_apply_to(DSP_UNUSED struct dsp_steps *s, DSP_UNUSED const struct dsp_worker_entry *w,
                        DSP_UNUSED struct dsp_event event)
{
    carried_out = "set";
}

struct dsp_worker_entry *dsp_workers_find_name(DSP_UNUSED const struct dsp_workers *all, const char *name)
{
    static struct dsp_conn conn;
    static struct dsp_worker_entry worker = {
        .conn = &conn, .state = DSP_ENTRY_WORKING, .name = "w", .caps = {100, 10, false}};
    return strcmp(name, "w") == 0 ? &worker : NULL;
}

struct dsp_name dsp_workers_name_of(DSP_UNUSED const struct dsp_workers *all,
                                    DSP_UNUSED const struct dsp_worker_entry *w)
{
    return (struct dsp_name){"w"};
}

json_t *dsp_status_encode(DSP_UNUSED const struct dsp_status_view *v, DSP_UNUSED bool ended,
                          DSP_UNUSED bool with_losses)
{
    return json_object();
}

void dsp_work_queue_submit(DSP_UNUSED struct dsp_work_queue *q, DSP_UNUSED dsp_work_fn *run,
                           dsp_work_fn *done, void *context)
{
    queued.done = done;
    queued.context = context;
}

char *dsp_job_dir_file(DSP_UNUSED const struct dsp_job_dir *d, const char *name)
{
    return dsp_strdup(name);
}

void dsp_conns_revoke(DSP_UNUSED struct dsp_conns *all, DSP_UNUSED uint64_t invitation)
{
    carried_out = "revoke";
}

static void ignore_event(DSP_UNUSED void *owner, DSP_UNUSED const struct dsp_head_event *e)
{
}

static bool has_nothing_to_do(DSP_UNUSED void *owner)
{
    return false;
}

void dsp_disk_watch_report(DSP_UNUSED struct dsp_disk_watch *w, DSP_UNUSED enum dsp_disk_trouble kind,
                           DSP_UNUSED const struct dsp_error *outcome)
{
}

static void on_reply(DSP_UNUSED struct dsp_request *r, const char *text)
{
    DSP_ASSERT(!strchr(text, '\n'));
    replies++;
}

/* What is written must be read back as it was, or the job could not resume. */
static void check_line(const json_t *line, const struct dsp_change *made)
{
    struct dsp_change read;
    struct dsp_error err;
    DSP_ASSERT(dsp_change_read(&read, json_string_value(json_object_get(line, "key")),
                               json_object_get(line, "value"), DSP_BOUNDARY_TOKENS, GROUPS, &err) == DSP_OK);
    DSP_ASSERT(read.kind == made->kind && read.number == made->number && read.boundary == made->boundary);
    DSP_ASSERT(strcmp(read.worker, made->worker) == 0);
    DSP_ASSERT(read.rates ? json_equal(read.rates, made->rates) : !made->rates);
    json_decref(read.rates);
}

void fuzz(struct fuzz_input in)
{
    dsp_log_up_to(DSP_LOG_ERROR);
    struct dsp_job_dir dir = {0};
    struct dsp_head_job job = {
        .setup = &(struct dsp_head_setup){.dir = &dir},
        .endpoint = "192.0.2.1:29500",
        .events = {ignore_event, .advance = has_nothing_to_do},
        .invitations = {&dir, .events = &job.events},
        .agreed = {&dir, .events = &job.events},
        .life.state = (DSP_HEAD_TRAINING + fuzz_choose(&in, DSP_HEAD_EXITING)) % DSP_HEAD_EXITING,
        .spec = {.manifest = &(Dsp__Manifest){.n_groups = GROUPS},
                 .data = &(Dsp__Data){.sample_count = 100},
                 .groups = (struct dsp_optimizer[GROUPS]){0},
                 .longest = 5},
        .changes.file.fd = -1,
        .checkpointer = {&job.steps, .saved_step = DSP_NO_VERSION},
    };
    job.steps.ledger.config = &job.spec.config;
    job.steps.ledger.state = fuzz_choose(&in, 2) ? DSP_LEDGER_RUNNING : DSP_LEDGER_LOADING;
    job.spec.config.boundary = fuzz_choose(&in, DSP_BOUNDARY_MICRO_STEPS + 1);
    struct dsp_conn worker = {.worker = dsp_workers_find_name(NULL, "w")}, guest = {.guest.invitation = 7};
    const struct dsp_conn *const senders[] = {NULL, &worker, &guest}, *from = FUZZ_PICK(&in, senders);
    struct dsp_admin admin = {.job = &job};
    struct dsp_request request = {.reply = on_reply};
    carried_out = NULL;
    replies = 0;
    queued.done = NULL;
    dsp_admin_on_request(&admin, &request, from, (const char *)in.bytes, in.size);
    dsp_admin_answer(&admin);
    DSP_ASSERT(replies == (request.wait == DSP_REQUEST_IDLE));

    /* The disk here never finishes, so no change may have been acknowledged. */
    DSP_ASSERT(job.changes.count == json_array_size(job.changes.writing));
    if (job.changes.count > 0) {
        DSP_ASSERT(replies == 0);
        check_line(json_array_get(job.changes.writing, 0), &job.changes.items[0]);
    }

    json_auto_t *body = json_loadb((const char *)in.bytes, in.size, 0, NULL);
    const char *command = json_string_value(json_object_get(body, "cmd"));
    DSP_ASSERT(!carried_out || (command && strcmp(command, carried_out) == 0));
    DSP_ASSERT(from != &guest || !(carried_out || job.changes.count || job.invitations.changes));
    if (queued.done && job.changes.count == 0)
        queued.done(queued.context);
    dsp_request_cancel(&request);
    json_decref(job.agreed.values);
    free(job.invitations.items);
    free(job.events.queue);
    dsp_rates_restore(&job.steps.rates, NULL, NULL);
    json_decref(job.changes.writing);
    free(job.spec.config.set_quotas.items);
    dsp_change_log_close(&job.changes);
}
