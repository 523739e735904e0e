/* The calls of dsparam.h. Each reads the caller's structs, takes the lock, and hands over to the module that
 * does the work. */
#include <sys/eventfd.h>

#include "common/build_info.h"
#include "worker/lib/join.h"
#include "worker/lib/report.h"
#include "worker/lib/sized.h"
#include "worker/lib/step.h"

static void unlock(struct dsp_progress **progress)
{
    dsp_progress_leave(*progress);
}

/* Takes the lock until the end of the block. */
#define LOCK(w)                                                      \
    DSP_SCOPED(unlock) struct dsp_progress *locked = &(w)->progress; \
    dsp_progress_enter(locked)

/* Makes one call under the lock, and gives its result. */
#define LOCKED(w, call) \
    __extension__({     \
        LOCK(w);        \
        call;           \
    })

const char *dsp_version(void)
{
    return DSP_VERSION;
}

enum dsp_status dsp_ucx_version(const char **out, struct dsp_error *err)
{
    DSP_TRY(dsp_ucx_load(err));
    *out = dsp_ucx_description();
    return DSP_OK;
}

/* Leaving. */

static void on_asked_to_leave(uv_async_t *leave)
{
    struct dsp_worker *w = DSP_OWNER_OF(leave, struct dsp_worker, leave);
    w->session.draining = true;
    if (w->cancelled)
        dsp_session_end(&w->session, &(struct dsp_error){DSP_RELEASED, "it was interrupted"});
    else if (dsp_session_has_joined(&w->session))
        dsp_session_send(&w->session, DSP_EMPTY_FRAME(DRAIN, drain), 0);
    else if (!w->session.has_training_state)
        dsp_session_end(&w->session, &(struct dsp_error){DSP_RELEASED, "it was drained"});
}

void dsp_worker_drain(struct dsp_worker *w)
{
    uv_async_send(&w->leave);
}

void dsp_worker_cancel(struct dsp_worker *w)
{
    w->cancelled = true;
    uv_async_send(&w->leave);
}

void dsp_worker_disown(const struct dsp_worker *w)
{
    if (w->session.channel)
        dsp_channel_disown(w->session.channel);
    dsp_vectors_disown(&w->vectors);
}

void dsp_worker_abandon(struct dsp_worker *w, const char *why)
{
    if (!w)
        return;
    LOCK(w);
    dsp_session_end(&w->session, DSP_ERROR(DSP_ERR_LOST, "it gave up: %s", why ? why : ""));
}

void dsp_worker_close(struct dsp_worker *w)
{
    if (!w)
        return;
    dsp_progress_enter(&w->progress);
    dsp_session_end(&w->session, &(struct dsp_error){DSP_ERR_LOST, "it left"});
    dsp_exchange_close(&w->exchange);
    dsp_ucx_close(w->session.ucx);
    w->progress.gpu = NULL;
    dsp_vectors_close(&w->vectors);
    dsp_rounds_close(&w->rounds);
    uv_close((uv_handle_t *)&w->session.link_grace, NULL);
    uv_close((uv_handle_t *)&w->stream.expiry, NULL);
    uv_close((uv_handle_t *)&w->transfer_news.timer, NULL);
    uv_close((uv_handle_t *)&w->leave, NULL);
    dsp_progress_stop(&w->progress);

    close(w->session.wake_fd);
    dsp_leases_clear(&w->leases);
    dsp_local_states_free(&w->states);
    dsp_flow_reset(&w->flow);
    dsp_declaration_free(&w->declaration);
    dsp_follower_free(&w->follower);
    dsp_window_free(&w->window);
    dsp_metrics_clear(&w->sum.metrics);
    dsp_message_free(w->job_layout);
    dsp_message_free(w->routes);
    dsp_message_free(w->relays);
    dsp_message_free(w->join_reply);
    dsp_message_free(w->session.job);
    dsp_message_free(w->stream.claim);
    const char *texts[] = {w->name,           w->session.reply,    w->locator.job_dir,
                           w->locator.server, w->locator.key_file, w->locator.invitation,
                           w->job.config,     w->job.places,       w->job.directory,
                           w->job.data_root};
    for (size_t i = 0; i < DSP_COUNT_OF(texts); i++)
        free((char *)texts[i]);
    free(w);
}

/* Connecting. */

static char *copy_if_set(const char *text)
{
    return text ? dsp_strdup(text) : NULL;
}

/* The caller builds its model from the first head's config, so that one is kept whatever later heads say. */
static enum dsp_status connect_first(struct dsp_worker *w, double timeout_s, struct dsp_error *err)
{
    uv_timer_init(&w->progress.loop, &w->session.link_grace);
    uv_timer_init(&w->progress.loop, &w->stream.expiry);
    uv_timer_init(&w->progress.loop, &w->transfer_news.timer);
    uv_async_init(&w->progress.loop, &w->leave, on_asked_to_leave);
    DSP_TRY(dsp_join_connect(w, timeout_s > 0 ? timeout_s : DSP_CONNECT_TIMEOUT_S, err));
    const Dsp__Job *job = w->session.job;
    const char *root = w->job.data_root;
    char *directory = root ? dsp_strdup(root)
                           : dsp_format("%.*s", (int)job->directory.len,
                                        job->directory.len ? (char *)job->directory.data : "");
    w->job = (struct dsp_job){
        dsp_strdup(job->config), dsp_strdup(job->places), directory,           job->seed, job->max_tokens,
        job->micro_batch,        job->reproducible,       w->session.is_guest, root,      job->local_steps};
    w->local = dsp_channel_local_address(w->session.channel);
    return DSP_OK;
}

static const char *option_or_variable(const char *option, const char *variable)
{
    const char *value = option && option[0] ? option : getenv(variable);
    return value && value[0] ? value : NULL;
}

static bool is_for_guest(const struct dsp_worker_options *o)
{
    return !o->job_dir && !o->server && option_or_variable(o->invitation, DSP_INVITATION_VARIABLE);
}

enum dsp_status dsp_worker_connect(const struct dsp_worker_options *options, struct dsp_worker **out,
                                   struct dsp_error *err)
{
    struct dsp_worker_options o;
    struct dsp_machine machine;
    DSP_TRY(dsp_read_sized(&o, sizeof o, options, "dsp_worker_options", err));
    if (!is_for_guest(&o)) /* The first load changes the environment, which other threads read below. */
        DSP_TRY(dsp_ucx_load(err));
    struct dsp_locator locator = {o.job_dir, o.server, o.key_file, o.invitation};
    if (dsp_locator_is_empty(&locator)) /* The program may have none of our options. */
        return dsp_fail(err, DSP_ERR_INPUT,
                        "which job? To start one, put \"dsrun -- \" before this command; to join one, set "
                        "DSPARAM_JOB_DIR, or DSPARAM_SERVER and DSPARAM_KEY_FILE, or as a "
                        "guest " DSP_INVITATION_VARIABLE);
    DSP_TRY(dsp_locator_complete(&locator, err));
    DSP_TRY(dsp_machine_identify(&machine, NULL, err));
    dsp_machine_set_guest(&machine, dsp_locator_invitation(&locator));

    struct dsp_worker *w = DSP_NEW(struct dsp_worker);
    struct dsp_session *s = &w->session;
    *w = (struct dsp_worker){
        .machine = machine,
        .session = {&w->progress, .is_guest = locator.invitation,
                    .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .log = o.log,
                    .log_context = o.log_context},
        .vectors.session = s,
        .window = {s, .vectors = &w->vectors},
        .exchange = {s, &w->vectors, &w->window,
                     .staging = {&w->vectors, .spare = STAILQ_HEAD_INITIALIZER(w->exchange.staging.spare)}},
        .follower.session = s,
        .stream = {s, &w->leases, .guess = DSP__CLAIM__INIT},
        .flow = {s, .can_be_main = o.watches && !locator.invitation},
        .states.session = s,
        .sum = {&w->exchange, &w->leases, .states = &w->states, .metrics = DSP__METRICS__INIT},
    };
    if ((s->wake_fd < 0 ? dsp_fail(err, DSP_ERR_SYSTEM, "cannot make an eventfd: %m")
                        : dsp_progress_start(&w->progress, err)) != DSP_OK) {
        close(s->wake_fd);
        free(w);
        return dsp_error_code(err);
    }
    const char *name = option_or_variable(o.name, "DSPARAM_WORKER_NAME");
    w->job.data_root = copy_if_set(option_or_variable(o.data_root, "DSPARAM_DATA_ROOT"));
    w->name = dsp_strdup(name ? name : "");
    w->locator = (struct dsp_locator){copy_if_set(locator.job_dir), copy_if_set(locator.server),
                                      copy_if_set(locator.key_file), copy_if_set(locator.invitation)};
    enum dsp_status status = LOCKED(w, connect_first(w, o.connect_timeout_s, err));
    if (status == DSP_OK)
        *out = w;
    else
        dsp_worker_close(w);
    return status;
}

const struct dsp_job *dsp_worker_job(const struct dsp_worker *w)
{
    return &w->job;
}

const char *dsp_worker_name(const struct dsp_worker *w)
{
    return w->name;
}

int dsp_worker_wake_fd(const struct dsp_worker *w)
{
    return w->session.wake_fd;
}

/* Declaring and joining. Their slow parts run without the lock, so that heartbeats go on. */

static enum dsp_status open_buffers(struct dsp_worker *w, uint32_t gpu, bool share, struct dsp_error *err)
{
    const struct dsp_declaration *d = &w->declaration;
    if (w->job.local_steps == 0)
        return dsp_vectors_open(&w->vectors, &d->layout, gpu, share, err);
    DSP_TRY(dsp_rounds_open(&w->rounds, &w->sum, &d->layout, d->manifest, gpu, err));
    return dsp_vectors_open(&w->vectors, &d->layout, 0, share, err);
}

enum dsp_status dsp_worker_declare(struct dsp_worker *w, const struct dsp_model *model, struct dsp_error *err)
{
    LOCK(w);
    struct dsp_model ours;
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (w->declaration.manifest)
        return dsp_fail(err, DSP_ERR_INPUT, "a worker declares its model once");
    DSP_TRY(dsp_read_sized(&ours, sizeof ours, model, "dsp_model", err));
    DSP_TRY(dsp_declare_model(&w->declaration, &ours, &w->job, err));

    bool share = w->session.job->share;
    w->vectors.update_on_workers = ours.update_on_workers;
    dsp_progress_leave(&w->progress);
    enum dsp_status status = open_buffers(w, ours.gpu, share, err);
    if (status == DSP_OK)
        w->session.ucx = dsp_ucx_open(w->session.is_guest ? NULL : &w->local, "the worker");
    dsp_progress_enter(&w->progress);
    if (status != DSP_OK) {
        dsp_session_end(&w->session, err);
        return status;
    }
    if (dsp_ucx_supports_cuda(w->session.ucx))
        w->progress.gpu = w->vectors.gpu;
    if (ours.gpu && share)
        dsp_session_request_room(&w->session,
                                 &(Dsp__RoomRequest){DSP_MESSAGE(room_request), w->machine.id,
                                                     w->declaration.layout.count, ours.update_on_workers});
    return DSP_OK;
}

static float *tensor_in(const struct dsp_worker *w, float *vector, size_t tensor)
{
    const struct dsp_layout *layout = &w->declaration.layout;
    bool declared = w->session.ucx; /* That is the last thing that declaring opens. */
    return declared && tensor < layout->tensor_count &&
                   !dsp_manifest_is_frozen(w->declaration.manifest, tensor)
               ? vector + layout->tensors[tensor].offset
               : NULL;
}

float *dsp_worker_parameters(const struct dsp_worker *w, size_t tensor)
{
    float *params = dsp_rounds_are_on(&w->rounds) ? w->rounds.inner.params : w->vectors.params;
    return w->vectors.update_on_workers ? NULL : tensor_in(w, params, tensor);
}

float *dsp_worker_gradient(const struct dsp_worker *w, size_t tensor)
{
    return tensor_in(w, dsp_rounds_are_on(&w->rounds) ? w->rounds.inner.gradient : w->vectors.gradient,
                     tensor);
}

enum dsp_status dsp_worker_unfreeze(struct dsp_worker *w, size_t tensor, struct dsp_error *err)
{
    LOCK(w);
    if (!w->vectors.update_on_workers || tensor >= w->declaration.layout.tensor_count)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsp_worker_unfreeze() is for a tensor of a model whose update is on the workers");
    w->declaration.unfrozen[tensor] = true;
    return DSP_OK;
}

enum dsp_status dsp_worker_join(struct dsp_worker *w, const struct dsp_data *data, struct dsp_error *err)
{
    struct dsp_data ours;
    DSP_TRY(dsp_read_sized(&ours, sizeof ours, data, "dsp_data", err));
    LOCK(w);
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!w->declaration.manifest || w->session.took_part)
        return dsp_fail(err, DSP_ERR_INPUT, "a worker joins once, after declaring its model");
    dsp_progress_leave(&w->progress);
    enum dsp_status status = dsp_declare_data(&w->declaration, &ours, err);
    dsp_progress_enter(&w->progress);
    DSP_TRY(status);
    bool has_rounds = dsp_rounds_are_on(&w->rounds);
    w->declaration.join->follows = ours.follows && !has_rounds;
    w->follower.state = w->declaration.join->follows ? DSP_FOLLOWER_BETWEEN : DSP_FOLLOWER_OFF;
    DSP_TRY(dsp_join(w, err));
    w->rounds.state = ours.follows && has_rounds ? DSP_ROUNDS_BETWEEN : DSP_ROUNDS_UNFOLLOWED;
    free(w->name);
    w->name = dsp_strdup(w->join_reply->name);
    w->session.took_part = true;
    if (ours.stream)
        w->stream.state = DSP_STREAM_READING;
    return DSP_OK;
}

/* User state. */

enum dsp_status dsp_worker_set_state(struct dsp_worker *w, const struct dsp_state *state,
                                     struct dsp_error *err)
{
    struct dsp_state given;
    DSP_TRY(dsp_read_sized(&given, sizeof given, state, "dsp_state", err));
    if (!given.name || (given.byte_count > 0 && !given.bytes) || (given.rank > 0 && !given.shape))
        return dsp_fail(err, DSP_ERR_INPUT, "a state lacks its name, its bytes or its shape");
    Dsp__UserState item = DSP__USER_STATE__INIT;
    item.name = (char *)given.name;
    item.own = given.own;
    item.at_once = given.at_once && !given.type && w->session.took_part;
    item.type = given.type ? (char *)given.type : "";
    item.n_shape = given.rank;
    item.shape = (uint64_t *)given.shape;
    item.bytes = (ProtobufCBinaryData){given.byte_count, (uint8_t *)given.bytes};
    DSP_TRY(dsp_user_state_check(&item, err));

    LOCK(w);
    DSP_TRY(dsp_session_outcome(&w->session, err));
    if (!w->declaration.manifest)
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_worker_set_state() comes after declaring the model");
    if (w->session.is_guest && item.own)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "a guest may only train, so the job cannot keep its own state '%s'", item.name);
    DSP_TRY(w->session.took_part ? dsp_local_states_set(&w->states, &item, w->job.reproducible, err)
                                 : dsp_local_states_declare(&w->states, &item, w->declaration.manifest, err));
    w->states.used = true;
    w->states.has_own |= item.own;
    return DSP_OK;
}

const void *dsp_worker_get_state(struct dsp_worker *w, const char *name, size_t *byte_count)
{
    const Dsp__UserState *item = LOCKED(w, dsp_local_states_get(&w->states, name));
    if (byte_count)
        *byte_count = item ? item->bytes.len : 0;
    return !item ? NULL : item->bytes.len ? (const void *)item->bytes.data : "";
}

/* Steps. */

enum dsp_status dsp_worker_next(struct dsp_worker *w, struct dsp_batch *batch, struct dsp_error *err)
{
    struct dsp_batch ours = {.size = sizeof ours};
    DSP_TRY(dsp_write_sized(batch, &ours, "dsp_batch", err));
    DSP_TRY(LOCKED(w, dsp_step_next(w, &ours, err)));
    return dsp_write_sized(batch, &ours, "dsp_batch", err);
}

enum dsp_status dsp_worker_set_step(struct dsp_worker *w, uint64_t step, struct dsp_error *err)
{
    LOCK(w);
    if (w->rounds.state != DSP_ROUNDS_BETWEEN)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsp_worker_set_step() is for a follower with local steps, between two of them");
    w->rounds.step = step;
    return DSP_OK;
}

bool dsp_worker_is_ready(struct dsp_worker *w)
{
    return LOCKED(w, dsp_step_is_ready(w));
}

bool dsp_worker_peek(struct dsp_worker *w, size_t nth, struct dsp_batch *batch)
{
    LOCK(w);
    bool exists = nth < w->leases.count;
    struct dsp_batch ours = exists ? dsp_step_describe(w, &w->leases.waiting[nth]) : (struct dsp_batch){0};
    return exists && dsp_write_sized(batch, &ours, "dsp_batch", &(struct dsp_error){0}) == DSP_OK;
}

enum dsp_status dsp_worker_report(struct dsp_worker *w, const struct dsp_result *result,
                                  struct dsp_error *err)
{
    struct dsp_result ours;
    DSP_TRY(dsp_read_sized(&ours, sizeof ours, result, "dsp_result", err));
    return LOCKED(w, dsp_report_result(w, &ours, err));
}

bool dsp_worker_push_early(struct dsp_worker *w, size_t tensor, double weight)
{
    LOCK(w);
    const struct dsp_layout *layout = &w->declaration.layout;
    return !dsp_rounds_are_on(&w->rounds) &&
           dsp_sum_push_early(&w->sum,
                              tensor < layout->tensor_count ? layout->tensors[tensor].offset : layout->count,
                              weight);
}

void dsp_worker_retract_push(struct dsp_worker *w)
{
    LOCK(w);
    dsp_sum_retract_push(&w->sum);
}

enum dsp_status dsp_worker_out_of_memory(struct dsp_worker *w, struct dsp_error *err)
{
    return LOCKED(w, dsp_report_out_of_memory(w, err));
}

enum dsp_status dsp_worker_drop_sum(struct dsp_worker *w, struct dsp_error *err)
{
    return LOCKED(w, dsp_report_spoilt_sum(w, err));
}

enum dsp_status dsp_worker_save(struct dsp_worker *w, const void *bytes, size_t size, struct dsp_error *err)
{
    return LOCKED(w, dsp_window_save(&w->window, bytes, size, err));
}

enum dsp_status dsp_worker_load(struct dsp_worker *w, void *bytes, size_t size, struct dsp_error *err)
{
    return LOCKED(w, dsp_window_load(&w->window, bytes, size, err));
}

/* Streams. */

enum dsp_status dsp_worker_claim(struct dsp_worker *w, uint32_t samples, uint64_t tokens,
                                 struct dsp_error *err)
{
    if (samples == 0)
        return dsp_fail(err, DSP_ERR_INPUT, "a micro-batch has at least one sample");
    Dsp__Claim claim = {DSP_MESSAGE(claim), .samples = samples, .tokens = tokens > 0 ? tokens : samples};
    return LOCKED(w, dsp_own_stream_claim_or_end(&w->stream, &claim, err));
}

enum dsp_status dsp_worker_guess(struct dsp_worker *w, struct dsp_error *err)
{
    Dsp__Claim claim = w->stream.guess;
    claim.guess = true;
    return LOCKED(w, dsp_own_stream_claim_or_end(&w->stream, &claim, err));
}

enum dsp_status dsp_worker_end_stream(struct dsp_worker *w, const char *fault, struct dsp_error *err)
{
    Dsp__Claim claim = {DSP_MESSAGE(claim), .fault = (char *)fault};
    return LOCKED(w, dsp_own_stream_claim_or_end(&w->stream, &claim, err));
}

bool dsp_worker_confirm(struct dsp_worker *w)
{
    return LOCKED(w, dsp_own_stream_confirm(&w->stream));
}

enum dsp_status dsp_worker_attend(struct dsp_worker *w, struct dsp_error *err)
{
    return LOCKED(w, dsp_step_attend(w, err));
}

/* Flow control, and requests. */

enum dsp_status dsp_worker_standing(struct dsp_worker *w, struct dsp_standing *standing,
                                    struct dsp_error *err)
{
    LOCK(w);
    dsp_local_states_take_handover(&w->states);
    const Dsp__StepEnd *news = w->follower.news;
    struct dsp_standing now = {sizeof now,
                               dsp_step_committed(w),
                               w->committed.updates,
                               news ? news->epoch : w->flow.epoch,
                               w->session.job->index,
                               w->flow.main,
                               w->rounds.generation};
    return dsp_write_sized(standing, &now, "dsp_standing", err);
}

void dsp_worker_enter_epoch(struct dsp_worker *w, uint64_t epoch)
{
    LOCK(w);
    w->flow.epoch_limit = epoch + 1; /* UINT64_MAX makes it 0, which is no limit. */
    dsp_flow_send(&w->flow);
}

enum dsp_status dsp_worker_hold(struct dsp_worker *w, bool hold, struct dsp_error *err)
{
    if (w->session.is_guest && hold)
        return dsp_fail(err, DSP_ERR_INPUT, "a guest may only train, so it cannot hold the job");
    return LOCKED(w, dsp_step_hold(w, hold, err));
}

enum dsp_status dsp_worker_request(struct dsp_worker *w, const char *request, const char **reply,
                                   struct dsp_error *err)
{
    if (!request || !reply || strlen(request) > DSP_FRAME_LIMIT / 2)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "a request is missing or too long, or has no place for its reply");
    enum dsp_status status = LOCKED(w, dsp_session_request(&w->session, request, err));
    *reply = status == DSP_OK ? w->session.reply : NULL;
    return status;
}
