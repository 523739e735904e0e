/* How workers compare, for status. Nothing here steers the job. The figures are updated once a step, so that
 * a report costs the same however many workers there are. */
#include "server/ledger/stats.h"

#define MEMORY 0.8   /* The weight that earlier steps keep. */
#define LATENESS 0.1 /* A worker that is late by less of a step's time is no straggler. */
#define SILENCE_S 1  /* Nor is one that has been silent for less, however quick steps are. */

void dsp_stats_add_step(struct dsp_ledger *l)
{
    double tokens = 0, sharers = 0, finishes_s = 0;
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        tokens += (double)w->share.amount.tokens;
        sharers += w->share.micro_steps > 0;
        finishes_s += w->share.micro_steps > 0 ? w->share.reported_s : 0;
    }
    for (struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        if (!w->live)
            continue;
        const struct dsp_share *t = &w->share;
        struct dsp_worker_stats *s = &w->stats;
        bool has_rivals = t->micro_steps > 0 && sharers > 1;
        double late_s = has_rivals ? t->reported_s - (finishes_s - t->reported_s) / (sharers - 1) : 0;
        s->tokens = MEMORY * s->tokens + (double)t->amount.tokens;
        s->all_tokens = MEMORY * s->all_tokens + tokens;
        s->busy_s = MEMORY * s->busy_s + t->busy_s;
        s->all_s = MEMORY * s->all_s + l->time.now_s - l->time.committed_s;
        s->late_s = MEMORY * s->late_s + late_s;
    }
}

/* Finds a worker that has been silent for longer than whole steps take, while another has nothing to do. */
static const struct dsp_ledger_worker *find_stuck(const struct dsp_ledger *l, double now_s)
{
    const struct dsp_ledger_worker *oldest = NULL;
    bool others_wait = false;
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        others_wait |= w->live && !w->awaited;
        if (w->awaited && (!oldest || w->since_s < oldest->since_s))
            oldest = w;
    }
    double step_s = l->commit.closed_s - l->commit.opened_s;
    return oldest && others_wait && now_s - oldest->since_s > fmax(step_s, SILENCE_S) ? oldest : NULL;
}

const struct dsp_ledger_worker *dsp_stats_straggler(const struct dsp_ledger *l, double now_s)
{
    const struct dsp_ledger_worker *worst = find_stuck(l, now_s);
    if (worst || l->live_count < 2)
        return worst;
    double most = LATENESS;
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        if (w->stats.all_s > 0 && w->stats.late_s > most * w->stats.all_s) {
            most = w->stats.late_s / w->stats.all_s;
            worst = w;
        }
    }
    return worst;
}
