#include "worker/lib/follower.h"

#include "common/fsm.h"

#define RECORD_BYTES_KEPT (1 << 20)
#define TO(state) DSP_TO(DSP_FOLLOWER_##state)

static const struct dsp_fsm_state states[] = {
    [DSP_FOLLOWER_OFF] = {"off", 0},
    [DSP_FOLLOWER_BETWEEN] = {"between steps", TO(INSIDE)},
    [DSP_FOLLOWER_INSIDE] = {"inside a step", TO(ENDING) | TO(ABANDONED) | TO(LEAVING)},
    [DSP_FOLLOWER_ABANDONED] = {"abandoned", TO(LEAVING)},
    [DSP_FOLLOWER_ENDING] = {"ending a step", TO(BETWEEN)},
    [DSP_FOLLOWER_LEAVING] = {"leaving a step", TO(BETWEEN)},
};

void dsp_follower_free(struct dsp_follower *f)
{
    dsp_message_free(f->news);
    dsp_message_free(f->ended);
    dsp_message_free(f->position);
    json_decref(f->records);
}

/* Joining. */

void dsp_follower_fill_join(const struct dsp_follower *f, Dsp__Join *join)
{
    join->position = f->position;
    join->in_step = f->position && f->state == DSP_FOLLOWER_INSIDE;
    join->n_records = f->position ? json_array_size(f->records) : 0;
    join->records = dsp_alloc(join->n_records, sizeof *join->records);
    for (size_t i = 0; i < join->n_records; i++)
        join->records[i] = (char *)json_string_value(json_array_get(f->records, i));
}

void dsp_follower_set_position(struct dsp_follower *f, const Dsp__Position *position)
{
    dsp_message_free(f->position);
    f->position = position ? dsp_message_copy(position) : NULL;
    f->session->has_training_state = position;
    if (position)
        f->step = position->step;
}

void dsp_follower_begin_load(struct dsp_follower *f)
{
    dsp_follower_set_position(f, NULL);
    f->is_half_loaded = true;
}

void dsp_follower_on_joined(struct dsp_follower *f, uint64_t step, bool is_newcomer)
{
    if (f->state == DSP_FOLLOWER_INSIDE && (is_newcomer || step != f->step))
        DSP_FSM_MOVE(states, f->state, DSP_FOLLOWER_ABANDONED);
    if (is_newcomer) { /* The job may have taken those steps again without it. */
        json_array_clear(f->records);
        f->record_bytes = 0;
    }
    dsp_message_free(f->news);
    f->news = NULL;
    f->step = f->open_step = step;
}

/* A step. */

/* A worker that joins while a step is being carried out hears of that step's end, and has no part in it. */
enum dsp_status dsp_follower_on_step_end(struct dsp_follower *f, uint64_t step, const Dsp__StepEnd *news,
                                         struct dsp_error *err)
{
    if (f->state == DSP_FOLLOWER_OFF || step > f->step + 1 || f->news ||
        (f->position && !(news->position && news->position->step == step)))
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head ended step %" PRIu64 " out of turn", step);
    if (step > f->step)
        f->news = dsp_message_copy(news);
    return DSP_OK;
}

void dsp_follower_begin(struct dsp_follower *f)
{
    DSP_FSM_MOVE(states, f->state, DSP_FOLLOWER_INSIDE);
    f->begun_step = f->step + 1;
}

static void keep_record(struct dsp_follower *f, const char *record)
{
    f->records = f->records ? f->records : json_array();
    json_array_append_new(f->records, json_string_nocheck(record));
    for (f->record_bytes += strlen(record); f->record_bytes > RECORD_BYTES_KEPT;
         json_array_remove(f->records, 0))
        f->record_bytes -= json_string_length(json_array_get(f->records, 0));
}

void dsp_follower_end(struct dsp_follower *f, bool committed)
{
    DSP_FSM_MOVE(states, f->state, committed ? DSP_FOLLOWER_ENDING : DSP_FOLLOWER_LEAVING);
    if (!committed)
        return;
    dsp_message_free(f->ended);
    f->ended = f->news;
    f->news = NULL;
    f->step++;
    if (f->position) {
        dsp_follower_set_position(f, f->ended->position);
        keep_record(f, f->ended->record);
    }
}

void dsp_follower_finish(struct dsp_follower *f, uint64_t digest, double digest_s)
{
    Dsp__StepDone done = {DSP_MESSAGE(step_done), digest, digest_s};
    if (f->state == DSP_FOLLOWER_ENDING)
        dsp_session_send(f->session, DSP_FRAME(STEP_DONE, step_done, &done), f->step);
    DSP_FSM_MOVE(states, f->state, DSP_FOLLOWER_BETWEEN);
}
