#include "worker/lib/flow_control.h"

Dsp__FlowControl dsp_flow_message(const struct dsp_flow *f)
{
    return (Dsp__FlowControl){DSP_MESSAGE(flow_control), .acked_step = f->acked_step, .hold = f->hold,
                              .epoch_limit = f->epoch_limit};
}

void dsp_flow_send(struct dsp_flow *f)
{
    Dsp__FlowControl message = dsp_flow_message(f);
    dsp_session_send(f->session, DSP_FRAME(FLOW_CONTROL, flow_control, &message), 0);
}

/* The head may have had the old limit in a Join already. */
void dsp_flow_follow_rollback(struct dsp_flow *f)
{
    if (f->epoch_limit <= f->epoch + 1)
        return;
    f->epoch_limit = f->epoch + 1;
    dsp_flow_send(f);
}

/* Records. */

void dsp_flow_on_record(struct dsp_flow *f, uint64_t step, const char *text)
{
    f->records = dsp_reserve(f->records, &f->capacity, f->count + 1, sizeof *f->records);
    f->records[f->count++] = (struct dsp_record){step, dsp_strdup(text)};
    f->record_due = false;
}

void dsp_flow_on_not_main(struct dsp_flow *f)
{
    f->main = false;
    while (f->count > 0)
        free(f->records[--f->count].text);
}

void dsp_flow_deliver_record(struct dsp_flow *f)
{
    DSP_ASSERT(f->count > 0 && !f->delivered.text);
    f->delivered = f->records[0];
    memmove(f->records, f->records + 1, --f->count * sizeof *f->records);
}

void dsp_flow_acknowledge(struct dsp_flow *f)
{
    if (!f->delivered.text)
        return;
    f->acked_step = f->delivered.step;
    free(f->delivered.text);
    f->delivered.text = NULL;
    dsp_flow_send(f);
}

void dsp_flow_reset(struct dsp_flow *f)
{
    dsp_flow_on_not_main(f);
    free(f->records);
    free(f->delivered.text);
    *f = (struct dsp_flow){f->session, f->can_be_main, f->hold, f->epoch, .epoch_limit = f->epoch_limit};
}
