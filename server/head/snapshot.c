#include "server/head/snapshot.h"

/* A checkpoint that a signal asks for cannot wait for the main worker. It then keeps the step as it was
 * before that worker's reaction, along with the record, and a job that resumes sends the record again. */
struct dsp_checkpoint dsp_snapshot_take(const struct dsp_steps *s)
{
    const struct dsp_spec *spec = s->spec;
    const struct dsp_main_role *m = &s->main_role;
    DSP_ASSERT(!s->ledger.applying);
    struct dsp_checkpoint c = {
        .position = dsp_ledger_position(&s->ledger),
        .tokens = s->log.tokens,
        .samples = s->log.samples,
        .losses = s->log.losses,
        .cut = dsp_layout_slice(&spec->layout, 0, spec->config.update_on_workers ? 1 : s->shards->used),
        .workers = spec->setup->workers,
        .spec = dsp_spec_encode(spec),
        .settings = dsp_checkpoint_settings(&spec->config),
        .config = json_deep_copy(spec->setup->source->values),
        .tensor_steps = dsp_alloc(spec->layout.tensor_count, sizeof *c.tensor_steps),
    };
    c.unacked = json_deep_copy(dsp_main_role_last_unacked(m));
    c.rates = json_deep_copy(c.unacked ? m->rates_before : s->rates.by_hand);
    c.group_options = json_deep_copy(c.unacked ? s->rates.committed_options : s->rates.options);
    for (size_t i = 0; i < spec->layout.tensor_count; i++)
        c.tensor_steps[i] = spec->tensors[i].steps;
    dsp_user_states_share(&c.states, &s->workers->user_states);
    return c;
}

enum dsp_status dsp_snapshot_restore(struct dsp_steps *s, const struct dsp_checkpoint *c,
                                     struct dsp_error *err)
{
    struct dsp_spec *spec = s->spec;
    struct dsp_main_role *m = &s->main_role;
    dsp_spec_clear(spec);
    dsp_user_states_clear(&s->workers->user_states);
    dsp_step_log_reset(&s->log, c);
    dsp_rates_restore(&s->rates, c ? c->rates : NULL, c ? c->group_options : NULL);
    dsp_followers_on_saved(&s->followers, c);
    dsp_main_role_resume(m, 0, NULL, NULL);
    if (!c)
        return DSP_OK;

    DSP_TRY(dsp_spec_build(spec, c->spec, &(bool){0}, err));
    DSP_TRY(dsp_checkpoint_match(c, &spec->config, err));
    for (size_t i = 0; i < spec->layout.tensor_count; i++)
        spec->tensors[i].steps = c->tensor_steps[i];
    dsp_user_states_share(&s->workers->user_states, &c->states);
    dsp_main_role_set_epoch(m, c->position.epoch);
    dsp_main_role_resume(m, c->position.step, c->unacked, c->rates);
    return DSP_OK;
}
