#include "tests/sim/main_role.h"

#include <inttypes.h>
#include <string.h>

#include "common/error.h"
#include "tests/sim/coverage.h"
#include "tests/sim/job_files.h"
#include "tests/sim/oracle.h"

#define BLOB_NAME "last record"

struct blob {
    uint64_t step, writer;
};

/* The buffers have the record's parameters, unless the job was free to go on and records have queued. */
static void check_parameters(const struct sim_worker *w, uint64_t record, uint64_t heard, uint64_t committed)
{
    uint64_t step = sim_job.update_on_workers ? committed : DSP_MAX(record, heard);
    while (step < committed && !sim_oracle_accepts(step, w->parameters, sim_session_is_open(w->session)))
        step++;
    if (step > record)
        sim_count(SIM_LATE_RECORD);
    if (step == committed) /* Otherwise they may only look like those, because a step was skipped. */
        sim_worker_show_parameters(w, step);
}

static void check_blob(const struct sim_worker *w, uint64_t record, bool follows)
{
    struct blob blob = {0};
    size_t size;
    const void *found = dsp_worker_get_state(w->handle, BLOB_NAME, &size);
    if (found && size == sizeof blob)
        memcpy(&blob, found, size);
    SIM_CHECK(blob.step <= record && (!follows || blob.step + 1 >= record),
              "on the record of step %" PRIu64 ", the main worker's blob is of step %" PRIu64, record,
              blob.step);
    if (follows && blob.writer != w->number)
        sim_count(SIM_INHERITED_BLOB);
}

enum dsp_status sim_main_on_record(struct sim_worker *w, const struct dsp_batch *batch, uint64_t heard,
                                   struct dsp_error *err)
{
    sim_trace("has the record of step %" PRIu64, batch->step);
    sim_count(SIM_RECORD);
    check_blob(w, batch->step, sim_session_on_record(w->session, batch->step));
    struct dsp_standing standing = sim_worker_standing(w);
    SIM_CHECK((standing.main || !sim_session_is_open(w->session)) && batch->step <= standing.step,
              "the record is not for this worker, or not yet");
    check_parameters(w, batch->step, heard, standing.step);
    json_t *record = json_loads(batch->record, 0, NULL);
    if (sim_session_is_open(w->session))
        sim_files_check_record(record, batch->step);
    json_decref(record);

    sim_moment();
    /* With leased data, or with one queued record after another, that would get it evicted. */
    bool is_late = sim_job.streamed && sim_one_in(6) && batch->step == standing.step;
    sim_sleep(is_late ? 2 * sim_job.stream_timeout_s : sim_delay_s(10 * sim_delays.thread_s));
    struct blob blob = {batch->step, w->number};
    struct dsp_state state = {sizeof state, BLOB_NAME, &blob, sizeof blob, .at_once = true};
    DSP_TRY(dsp_worker_set_state(w->handle, &state, err));
    if (!sim_job.sets_rate[batch->step])
        return DSP_OK;
    return sim_worker_request(w, (struct sim_request){SIM_SET, .rate = (unsigned)batch->step}, err);
}

void sim_main_on_epoch_end(struct sim_worker *w, const struct dsp_batch *batch, uint64_t limit)
{
    sim_trace("is at an epoch's end, after step %" PRIu64, batch->step);
    sim_count(SIM_EPOCH_END);
    SIM_CHECK(w->epoch_limit != SIM_NO_LIMIT, "it has entered no epoch");
    /* A follower that is late, and never had that step's parameters, gets the next one's. */
    bool is_late = w->follows && !sim_job.update_on_workers && !sim_worker_is_main(w) &&
                   sim_oracle_accepts(batch->step + 1, w->parameters, false);
    if (!w->session->is_newcomer && !is_late)
        sim_worker_show_parameters(w, batch->step);
    if (!sim_session_is_open(w->session))
        return;
    SIM_CHECK(sim_oracle_reference(batch->step)->epoch > limit, "epoch %" PRIu64 " has not ended", limit);
    SIM_CHECK(!dsp_worker_peek(w->handle, 0, &(struct dsp_batch){.size = sizeof *batch}) ||
                  sim_job.eval_every > 0,
              "it holds a lease");
}

void sim_main_on_done(const struct sim_worker *w, uint64_t step)
{
    SIM_CHECK(w->session->last_record == 0 || w->session->last_record == step,
              "its last record was of step %" PRIu64 ", not %" PRIu64, w->session->last_record, step);
}
