#include "server/head/between_steps.h"

#include "server/ledger/following.h"

bool dsp_between_steps_delays_stop(const struct dsp_head_job *j)
{
    enum dsp_status code = j->life.stop.code;
    double until_s;
    if (!j->spec.config.update_on_workers || (code != DSP_DONE && code != DSP_ERR_LOST) ||
        j->life.device_error.code || j->life.patience == DSP_GIVEN_UP)
        return false;
    if (j->life.state == DSP_HEAD_TRAINING)
        return !dsp_handover_source(&j->handover) && (dsp_ledger_key_holders(&j->steps.ledger) > 0 ||
                                                      !dsp_checkpointer_is_up_to_date(&j->checkpointer));
    if (j->life.state == DSP_HEAD_LOADING)
        return j->steps.followers.adopted_step > 0;
    return dsp_shards_are_ready(&j->shards) && dsp_bootstrap_lacks_steps(&j->bootstrap) &&
           (dsp_bootstrap_choose_survivor(&j->bootstrap, &until_s) || dsp_now_s() < until_s);
}

bool dsp_between_steps_has_lost_state(const struct dsp_head_job *j)
{
    return j->spec.config.update_on_workers && dsp_ledger_key_holders(&j->steps.ledger) == 0 &&
           !j->checkpointer.current && !dsp_checkpointer_is_up_to_date(&j->checkpointer);
}

bool dsp_between_steps_needs_reload(const struct dsp_head_job *j)
{
    const struct dsp_ledger *l = &j->steps.ledger;
    return dsp_between_steps_has_lost_state(j) ||
           (j->steps.followers.layout_requested && !l->applying && dsp_following_all_done(l));
}

bool dsp_between_steps_advance(struct dsp_head_job *j)
{
    struct dsp_steps *s = &j->steps;
    const struct dsp_ledger *l = &s->ledger;
    bool pauses = j->changes.paused && !l->open.begun;
    if (pauses != l->paused) {
        dsp_steps_apply(s, (struct dsp_event){.kind = pauses ? DSP_EVENT_PAUSE : DSP_EVENT_UNPAUSE});
        return true;
    }
    dsp_drift_compare(&s->drift);
    if (!dsp_checkpointer_is_copying(&j->checkpointer) &&
        dsp_handover_begin_loads(&j->handover, j->checkpointer.saved_step))
        return true;
    dsp_handover_advance(&j->handover);

    bool saved = dsp_checkpointer_is_up_to_date(&j->checkpointer);
    bool blocks = j->life.stop.code != DSP_OK || j->changes.paused || s->drift.comparing ||
                  j->handover.state != DSP_HANDOVER_IDLE || dsp_handover_is_due(&j->handover) ||
                  dsp_checkpointer_holds_job(&j->checkpointer) || dsp_followers_are_returning(&s->followers);
    if (blocks == l->awaits_state && saved == l->state_saved)
        return false;
    dsp_steps_apply(s, (struct dsp_event){DSP_EVENT_TRAINING_STATE, .blocks = blocks, .saved = saved});
    return true;
}
