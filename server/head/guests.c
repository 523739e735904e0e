#include "server/head/guests.h"

#include "common/log.h"
#include "proto/machine.h"

static enum dsp_status refuse(const char *what, struct dsp_error *err)
{
    return dsp_fail(err, DSP_ERR_KEY, DSP_ONLY_TRAINS "%s", what);
}

/* A daemon would open the memory of a worker that named its machine, and a relay would get its credential. */
static enum dsp_status check_machine(const struct dsp_conn *c, const char *machine, struct dsp_error *err)
{
    return !machine[0] || dsp_machine_is_guests(machine, c->guest.invitation)
               ? DSP_OK
               : refuse("speak for another machine", err);
}

static enum dsp_status check_flow(const Dsp__FlowControl *flow, struct dsp_error *err)
{
    return flow && flow->hold ? refuse("hold the job", err) : DSP_OK;
}

/* A relay has no copies. Nor does it speak for its shards, which say `admitted` of the relay itself. */
static enum dsp_status check_notice(const Dsp__Notice *notice, struct dsp_stamp stamp, struct dsp_error *err)
{
    Dsp__Notice__WhatCase what = notice->what_case;
    bool of_worker = dsp_credential_worker(stamp.credential) < DSP_MAX_WORKERS;
    bool is_relays = what == DSP__NOTICE__WHAT_PONG || what == DSP__NOTICE__WHAT_LOST ||
                     what == DSP__NOTICE__WHAT_LINK_DOWN || what == DSP__NOTICE__WHAT_RELAY_OPENED ||
                     what == DSP__NOTICE__WHAT_RELAY_READY || what == DSP__NOTICE__WHAT_RELAYED ||
                     (what == DSP__NOTICE__WHAT_ADMITTED && of_worker);
    return is_relays && notice->copy == 0 ? DSP_OK : refuse("speak for a shard", err);
}

enum dsp_status dsp_guest_check_frame(const struct dsp_conn *c, const Dsp__Frame *frame,
                                      struct dsp_error *err)
{
    switch (frame->body_case) {
    case DSP__FRAME__BODY_JOB_REQUEST:
        return frame->job_request->can_be_main ? refuse("be the main worker", err)
                                               : check_machine(c, frame->job_request->machine, err);
    case DSP__FRAME__BODY_ROOM_REQUEST:
        return check_machine(c, frame->room_request->machine, err);
    case DSP__FRAME__BODY_JOIN:
        DSP_TRY(check_flow(frame->join->flow_control, err));
        if (frame->join->rewinds)
            return refuse("keep its stream's position in the job", err);
        return frame->join->region ? check_machine(c, frame->join->region->machine, err) : DSP_OK;
    case DSP__FRAME__BODY_FLOW_CONTROL:
        return check_flow(frame->flow_control, err);
    case DSP__FRAME__BODY_REPORT:
        if (frame->report->n_rates > 0 || frame->report->group_options[0])
            return refuse(
                "set the optimizer's rates or options; put the schedule in the job's config, or the "
                "update on the workers",
                err);
        return DSP_OK;
    case DSP__FRAME__BODY_USER_STATE:
        return refuse("supply state", err);
    case DSP__FRAME__BODY_SHARD_JOIN:
        return frame->shard_join->only_relays ? check_machine(c, frame->shard_join->machine, err)
                                              : refuse("hold a shard", err);
    case DSP__FRAME__BODY_NOTICE:
        return check_notice(frame->notice, dsp_frame_stamp(frame), err);
    case DSP__FRAME__BODY_REQUEST:
    case DSP__FRAME__BODY_DRAIN:
    case DSP__FRAME__BODY_TRANSFER:
    case DSP__FRAME__BODY_READY:
    case DSP__FRAME__BODY_RELAYS_TAKEN:
    case DSP__FRAME__BODY_LENGTHS:
    case DSP__FRAME__BODY_CLAIM:
    case DSP__FRAME__BODY_CANCEL_GUESS:
    case DSP__FRAME__BODY_SUSPECTS_BEGUN:
    case DSP__FRAME__BODY_PUSH_SENT:
    case DSP__FRAME__BODY_PUSH_RETRACTED:
    case DSP__FRAME__BODY_NORM:
    case DSP__FRAME__BODY_STEP_DONE:
    case DSP__FRAME__BODY_LAYOUT_REQUEST:
    case DSP__FRAME__BODY_STATE_REQUEST:
    case DSP__FRAME__BODY_LOADED:
        return DSP_OK;
    default:
        return dsp_fail(err, DSP_ERR_PROTOCOL, DSP_ONLY_TRAINS "send a frame of kind %d", frame->body_case);
    }
}

void dsp_guests_warn_of_withheld_state(const struct dsp_workers *all, const struct dsp_commit *c)
{
    struct dsp_worker_entry *withholder = NULL;
    for (size_t n = 0; n < c->worker_count; n++) {
        struct dsp_worker_entry *w = all->by_number[n];
        if (!w || c->worker_micro_steps[n] == 0)
            continue;
        if (!dsp_worker_entry_is_guest(w))
            return;
        withholder = w->state_withheld == DSP_STATE_WITHHELD ? w : withholder;
    }
    if (!withholder)
        return;
    withholder->state_withheld = DSP_STATE_WITHHELD_AND_LOGGED;
    dsp_warn(
        "only guests had a share in step %" PRIu64 ", and worker %s has changed its buffers or other state, "
        "which the job does not take from a guest; the job's, such as BatchNorm's statistics, move on only "
        "when a worker with the job's key has a share",
        c->plan.step, withholder->name);
}
