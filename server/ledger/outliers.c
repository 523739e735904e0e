/* Finds sums that are finite, but far from their peers'.
 *
 * Shares differ in size and in samples, so each measure is divided by two kinds of size, and must stand out
 * in both ratios. It must also stand out from the job's own past, since near convergence every gradient is
 * noise, and one may well be a million times another. */
#include "server/ledger/outliers.h"

#define COMPARE_EVERY 64 /* Steps, if nothing calls for it sooner. */

/* A sum is an outlier if it is this far above its peers once, or FAR from them FAR_IN_A_ROW times. */
#define VERY_FAR 1e4
#define FAR 20
#define FAR_IN_A_ROW 3

#define FEW_SAMPLES 8 /* Fewer may all be easy ones, so a low value of theirs means nothing. */

struct dsp_sum_measures dsp_measure_share(const struct dsp_ledger *l, const struct dsp_share *t)
{
    return (struct dsp_sum_measures){
        t->amount,
        {t->weight, fabs(t->loss_sum), sqrt(t->squared_norm) / dsp_loss_scale_value(&l->loss_scale)}};
}

struct dsp_sum_measures dsp_measure_step(const struct dsp_ledger *l)
{
    struct dsp_share all = {.squared_norm = l->open.squared_norm};
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        all.amount.samples += w->share.amount.samples;
        all.amount.tokens += w->share.amount.tokens;
        all.weight += w->share.weight;
        all.loss_sum += w->share.loss_sum;
    }
    return dsp_measure_share(l, &all);
}

/* Ratio i is of measure i / 2. Gradients that are mostly noise add up as the root of their number. */
static double ratio(struct dsp_sum_measures m, size_t i)
{
    double weight = m.values[DSP_MEASURE_WEIGHT], samples = (double)m.amount.samples;
    const double sizes[DSP_RATIOS] = {samples,     (double)m.amount.tokens, weight, samples, weight,
                                      sqrt(weight)};
    return m.values[i / 2] / sizes[i];
}

static bool is_comparable(const struct dsp_ledger_worker *w)
{
    return w->share.weight > 0 && w->share.finding.kind == DSP_FOUND_NOTHING;
}

bool dsp_outliers_are_possible(const struct dsp_ledger *l)
{
    size_t sharers = 0;
    bool due = l->open.plan.last_step % COMPARE_EVERY < dsp_plan_steps(&l->open.plan);
    for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        sharers += w->share.weight > 0;
        due |= w->share.weight > 0 && (!w->health.compared || w->health.far_in_a_row > 0);
    }
    struct dsp_sum_measures step = dsp_measure_step(l);
    for (size_t i = 0; i < DSP_RATIOS; i += 2)
        due |= ratio(step, i) > 2 * l->baselines[i].peak;
    return due && sharers > 1;
}

/* The two in the middle of the workers' values of a ratio, which are the same one for an odd count. */
struct median {
    double lower, upper;
};

static int compare_doubles(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static struct median median_of(const struct dsp_ledger *l, size_t i, size_t count)
{
    DSP_AUTOFREE double *values = dsp_alloc(count, sizeof *values);
    for (size_t n = 0, at = 0; n < l->worker_count; n++)
        if (is_comparable(&l->workers[n]))
            values[at++] = ratio(dsp_measure_share(l, &l->workers[n].share), i);
    qsort(values, count, sizeof *values, compare_doubles);
    return (struct median){values[(count - 1) / 2], values[count / 2]};
}

/* Returns `value` over its peers' if it is far from them, and otherwise 1. Two workers are equally far from
 * each other, so the one that has moved away from the usual value is taken to be wrong. */
static double distance(double value, struct median peers, struct dsp_baseline past, size_t count)
{
    double above = value / fmax(peers.lower, past.peak / 10), below = value / peers.upper;
    bool has_risen = count > 2 || (past.usual > 0 ? value > sqrt(FAR) * past.usual : peers.lower > 0);
    bool has_fallen = count > 2 || value * FAR <= past.usual;
    if (above > FAR && isfinite(above) && has_risen)
        return above;
    return below * VERY_FAR < 1 && peers.upper > past.peak / 100 && has_fallen ? below : 1;
}

static struct dsp_finding examine(const struct dsp_ledger *l, const struct dsp_share *t,
                                  enum dsp_measure measure, const struct median *medians, size_t count)
{
    struct dsp_sum_measures own = dsp_measure_share(l, t);
    size_t i = 2 * (size_t)measure;
    double a = distance(ratio(own, i), medians[i], l->baselines[i], count);
    double b = distance(ratio(own, i + 1), medians[i + 1], l->baselines[i + 1], count);
    if (fmin(a, b) > 1 || (fmax(a, b) < 1 && t->amount.samples >= FEW_SAMPLES))
        return (struct dsp_finding){DSP_FOUND_OUTLIER, measure, a > 1 ? fmin(a, b) : fmax(a, b)};
    return (struct dsp_finding){0};
}

/* Returns DSP_MEASURES if all agree. A wrong weight distorts the other ratios, so only the first measure
 * counts. */
static enum dsp_measure first_in_dispute(const struct dsp_ledger *l, const struct median *medians,
                                         size_t count)
{
    for (enum dsp_measure m = 0; m < DSP_MEASURES; m++)
        for (const struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++)
            if (is_comparable(w) && examine(l, &w->share, m, medians, count).kind != DSP_FOUND_NOTHING)
                return m;
    return DSP_MEASURES;
}

size_t dsp_outliers_find(struct dsp_ledger *l)
{
    size_t count = 0;
    for (size_t n = 0; n < l->worker_count; n++)
        count += is_comparable(&l->workers[n]);
    if (count < 2)
        return count;
    struct median medians[DSP_RATIOS];
    for (size_t i = 0; i < DSP_RATIOS; i++)
        medians[i] = median_of(l, i, count);

    enum dsp_measure measure = first_in_dispute(l, medians, count);
    for (struct dsp_ledger_worker *w = l->workers; w < l->workers + l->worker_count; w++) {
        if (!is_comparable(w))
            continue;
        struct dsp_finding found =
            measure < DSP_MEASURES ? examine(l, &w->share, measure, medians, count) : (struct dsp_finding){0};
        w->health.compared = true;
        w->health.far_in_a_row = found.kind != DSP_FOUND_NOTHING ? w->health.far_in_a_row + 1 : 0;
        if (found.ratio > VERY_FAR || w->health.far_in_a_row >= FAR_IN_A_ROW) {
            w->share.finding = found;
            w->health.far_in_a_row = 0;
        }
    }
    for (size_t i = 0; i < DSP_RATIOS && measure == DSP_MEASURES; i++)
        l->baselines[i] =
            (struct dsp_baseline){medians[i].upper, fmax(l->baselines[i].peak, medians[i].upper)};
    return count;
}
