#include "server/head/decision.h"

void dsp_decision_record(struct dsp_steps *s)
{
    if (!dsp_decision_is_recorded(s)) {
        dsp_commit_record_make(&s->record, NULL, NULL, 0);
        return;
    }
    const struct dsp_ledger *l = &s->ledger;
    const struct dsp_commit *c = &l->commit;
    dsp_step_log_time_record(&s->log, l);
    dsp_commit_record_stage_step(&s->record, c->plan.last_step, dsp_step_log_line(&s->log, l));

    /* The log adds the step to its totals only after the update. */
    struct dsp_checkpoint after = {dsp_ledger_position(l), s->log.tokens + c->amount.tokens,
                                   s->log.samples + c->amount.samples, .losses = s->log.losses};
    dsp_curve_add(&after.losses, c->plan.step, c->plan.last_step, c->loss);

    size_t count = s->spec->layout.tensor_count;
    DSP_AUTOFREE uint64_t *tensor_steps = dsp_alloc(count, sizeof *tensor_steps);
    DSP_AUTOFREE struct dsp_rule *rules = dsp_alloc(count, sizeof *rules);
    for (size_t i = 0; i < count; i++) {
        tensor_steps[i] = s->spec->tensors[i].steps;
        rules[i] = s->spec->tensors[i].rule;
    }
    DSP_AUTOFREE char *position = dsp_checkpoint_encode_position(&after),
                      *rates = json_dumps(s->rates.by_hand, JSON_COMPACT),
                      *options = json_dumps(s->rates.options, JSON_COMPACT);
    Dsp__Decision decision = {DSP_MESSAGE(decision),
                              .step = c->plan.last_step,
                              .position = position,
                              .rates = rates,
                              .group_options = options,
                              .n_tensor_steps = count,
                              .tensor_steps = tensor_steps,
                              .rules = {count * sizeof *rules, (uint8_t *)rules},
                              .scale = s->order.scale,
                              .steps = s->order.steps,
                              .average_gain = s->order.average_gain,
                              .losses = {sizeof after.losses, (uint8_t *)&after.losses},
                              .for_main = s->main_role.unacked != NULL};
    dsp_commit_record_make(&s->record, &decision, &s->workers->user_states, s->log.logs->synced_step);
}
