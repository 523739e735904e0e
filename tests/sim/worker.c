#include "tests/sim/worker.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/error.h"
#include "tests/sim/copies.h"
#include "tests/sim/coverage.h"
#include "tests/sim/liveness.h"
#include "tests/sim/oracle.h"
#include "tests/sim/sickness.h"
#include "tests/sim/world/network.h"

static struct dsp_standing ask_standing(const struct sim_worker *w)
{
    struct dsp_standing standing = {.size = sizeof standing};
    struct dsp_error err;
    SIM_CHECK(dsp_worker_standing(w->handle, &standing, &err) == DSP_OK, "%s", err.text);
    if (!sim_copies_were_ever_lost() || (w->session && sim_session_is_open(w->session)))
        sim_copies_on_seen(standing.step);
    return standing;
}

bool sim_worker_is_main(const struct sim_worker *w)
{
    return ask_standing(w).main;
}

void sim_worker_note_session(struct sim_worker *w)
{
    struct sim_session s = {.connection = sim_self()->connection,
                            .stream = w->number,
                            .is_newcomer = sim_job.update_on_workers,
                            .follows = w->follows,
                            .watches = w->watches,
                            .epoch_limit = w->epoch_limit};
    if (w->session && w->session->connection == s.connection)
        return;
    if (w->session) {
        bool lost_its_source = sim_job.update_on_workers &&
                               (w->session->is_newcomer || w->session->has_loaded) && !sim_is_undisturbed();
        SIM_CHECK(!sim_is_blameless(w->number) || lost_its_source,
                  "it has lost its connection, though nothing was wrong with it");
        sim_count(SIM_REJOIN);
    } else { /* On a later connection the head may have added a suffix, which the worker is not told. */
        snprintf(s.name, sizeof s.name, "%s", dsp_worker_name(w->handle));
    }
    w->session = sim_session_add(&s);
    if (sim_worker_is_main(w) && !s.is_newcomer)
        sim_session_set_main(w->session);
}

struct dsp_standing sim_worker_standing(struct sim_worker *w)
{
    struct dsp_standing standing = ask_standing(w);
    if (w->session && !w->session->is_newcomer && standing.main && !w->session->main) {
        sim_trace("takes over as the main worker");
        sim_count(SIM_HANDOVER);
        sim_session_set_main(w->session);
    }
    return standing;
}

void sim_worker_enter_epoch(struct sim_worker *w, uint64_t epoch)
{
    sim_trace("enters epoch %" PRId64, (int64_t)epoch);
    w->epoch_limit = epoch;
    if (w->session)
        w->session->epoch_limit = epoch;
    dsp_worker_enter_epoch(w->handle, epoch);
}

/* Parameters. */

const float *sim_worker_parameters(const struct sim_worker *w)
{
    return sim_job.update_on_workers ? w->replica.parameters : w->parameters;
}

void sim_worker_read_parameters(struct sim_worker *w)
{
    for (size_t t = 0; !sim_job.update_on_workers && t < sim_job.tensor_count; t++)
        memcpy(w->parameters + sim_job.tensors[t].offset, dsp_worker_parameters(w->handle, t),
               sim_job.tensors[t].count * sizeof(float));
}

void sim_worker_check_parameters(const struct sim_worker *w)
{
    for (size_t t = 0; !sim_job.update_on_workers && t < sim_job.tensor_count; t++)
        SIM_CHECK(memcmp(w->parameters + sim_job.tensors[t].offset, dsp_worker_parameters(w->handle, t),
                         sim_job.tensors[t].count * sizeof(float)) == 0,
                  "tensor %zu has changed outside dsp_worker_next() and dsp_worker_hold()", t);
}

void sim_worker_show_parameters(const struct sim_worker *w, uint64_t step)
{
    if (!sim_job.update_on_workers) {
        sim_oracle_see(step, w->parameters, sim_session_is_open(w->session));
        return;
    }
    SIM_CHECK(w->replica.tag.step == step,
              "it needs the training state of step %" PRIu64 ", and has that of %" PRId64, step,
              (int64_t)w->replica.tag.step);
    sim_replica_show(&w->replica, sim_session_is_open(w->session));
}

/* Gradients. */

void sim_worker_note_layout(struct sim_worker *w, const struct dsp_batch *batch)
{
    bool is_new = !w->knows_layout || w->layout != batch->layout;
    for (size_t t = 0; t < sim_job.tensor_count; t++) {
        float *gradient = dsp_worker_gradient(w->handle, t);
        SIM_CHECK(is_new || w->gradients[t] == gradient, "the gradient of tensor %zu has moved", t);
        w->gradients[t] = gradient;
    }
    if (is_new && w->knows_layout)
        sim_count(SIM_NEW_LAYOUT);
    w->knows_layout = true;
    w->layout = batch->layout;
}

float *sim_worker_gradient(const struct sim_worker *w, size_t tensor)
{
    SIM_CHECK(w->gradients[tensor], "tensor %zu is trained, and has no gradient buffer", tensor);
    return w->gradients[tensor];
}

/* Holds. */

static void keep_holding(struct sim_worker *w)
{
    uint64_t step = sim_worker_standing(w).step, last_commit = sim_session_last_commit(w->session);
    SIM_CHECK(last_commit == 0 || step == last_commit || (w->follows && step + 1 == last_commit),
              "it holds the job, and has not heard of step %" PRIu64, last_commit);
    if (!w->in_batch && !w->follows && sim_tcp_is_open(w->session->connection))
        sim_worker_show_parameters(w, step);
    bool is_long = sim_one_in(sim_is_undisturbed() ? 3 : 12);
    sim_count(is_long ? SIM_LONG_HOLD : SIM_HOLD);
    sim_moment();
    double seconds = is_long ? 1.1 * sim_job.lease_timeout_s : sim_span_s(1e-3, 0.1);
    sim_liveness_excuse(is_long ? sim_now_s() + seconds : 0);
    sim_sleep(seconds);
}

enum dsp_status sim_worker_hold(struct sim_worker *w, struct dsp_error *err)
{
    sim_worker_check_parameters(w);
    enum dsp_status status = dsp_worker_hold(w->handle, true, err);
    if (!w->in_batch)
        sim_worker_read_parameters(w);
    if (status != DSP_OK && status != DSP_UNANSWERED)
        return status;
    if (status == DSP_OK) {
        sim_trace("holds the job");
        w->session->holds = true;
        keep_holding(w);
        w->session->holds = false;
        sim_trace("releases its hold");
    }
    return dsp_worker_hold(w->handle, false, err);
}

/* Requests. */

enum dsp_status sim_worker_request(struct sim_worker *w, struct sim_request r, struct dsp_error *err)
{
    static const enum sim_kind kinds[] = {[SIM_STATUS] = SIM_WORKER_STATUS,
                                          [SIM_CHECKPOINT] = SIM_WORKER_CHECKPOINT,
                                          [SIM_SET] = SIM_WORKER_SET,
                                          [SIM_STOP] = SIM_WORKER_STOP,
                                          [SIM_DRAIN] = SIM_WORKER_DRAIN};
    r.by_worker = true;
    r.step = sim_worker_standing(w).step;
    if (r.command == SIM_CHECKPOINT || r.command == SIM_STOP)
        sim_session_ask_to_save(w->session, r.step);
    if (r.command == SIM_DRAIN && r.worker == w->number) /* The head may release it in place of a reply. */
        sim_count(SIM_WORKER_DRAIN_SELF);
    char text[SIM_REQUEST_SIZE];
    const char *reply;
    sim_request_send(&r, text);
    enum dsp_status status = dsp_worker_request(w->handle, text, &reply, err);
    if (status != DSP_OK)
        return status == DSP_UNANSWERED ? DSP_OK : status;
    w->session->asks_to_save = false;
    if (!sim_request_on_reply(&r, reply))
        return DSP_OK;
    if (r.command != SIM_DRAIN || r.worker != w->number)
        sim_count(kinds[r.command]);
    if (r.command == SIM_SET)
        w->session->last_rate = r.rate;
    return DSP_OK;
}
