#include "server/head/findings.h"

#include "common/log.h"

struct phrase {
    char text[80];
};

static struct phrase describe(struct dsp_finding f)
{
    static const char *const measures[] = {
        [DSP_MEASURE_WEIGHT] = "weight", [DSP_MEASURE_LOSS] = "loss", [DSP_MEASURE_GRADIENT] = "gradient"};
    struct phrase out;
    if (f.kind == DSP_FOUND_NOT_FINITE)
        snprintf(out.text, sizeof out.text, "its %s was not finite", measures[f.measure]);
    else
        snprintf(out.text, sizeof out.text, "its %s was %.2g times its peers'", measures[f.measure], f.ratio);
    return out;
}

/* The worker's user state has seen the dropped micro-batches too, so it gets the job's, as if it had joined
 * again. */
void dsp_findings_drop_sum(const struct dsp_workers *all, struct dsp_worker_entry *w,
                           const struct dsp_action *a)
{
    dsp_log("others run the samples of worker %s again in step %" PRIu64 ", because %s", w->name, a->step,
            describe(a->finding).text);
    w->buffers_spoilt = false;
    dsp_workers_send_user_states(all, w);
    dsp_worker_entry_send(w, DSP_EMPTY_FRAME(DROP_SUM, drop_sum), a->step, a->attempt);
}

/* The log names a worker once in a session, and status has the latest cases. */
void dsp_findings_blame(struct dsp_workers *all, struct dsp_worker_entry *w, const struct dsp_action *a)
{
    dsp_faults_add(&all->faults, w->name, a->step, describe(a->finding).text);
    if (!w->blamed)
        dsp_warn("worker %s may be faulty: in step %" PRIu64
                 " %s; its sums still count, and dsctl evict would remove it",
                 w->name, a->step, describe(a->finding).text);
    w->blamed = true;
}

void dsp_findings_convict(struct dsp_worker_entry *w, const struct dsp_action *a)
{
    w->convicted = true;
    dsp_conn_close(w->conn,
                   DSP_ERROR(DSP_ERR_LOST, "evicted, because %s, and %s", describe(a->finding).text, a->why));
}

char *dsp_findings_why_left_out(const struct dsp_ledger_worker *w)
{
    const struct dsp_cost *c = &w->cost;
    if (!c->left_out || c->delay_s == 0)
        return NULL;
    double transfers_s = c->transfers.pull_s + c->transfers.push_s;
    if (transfers_s >= c->delay_s / 2)
        return dsp_format("its transfers take %.2g s, which would make each step %.2g s slower", transfers_s,
                          c->delay_s);
    return dsp_format("it computes so slowly that any share would make each step %.2g s slower", c->delay_s);
}
