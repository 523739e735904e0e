/* Tells a worker that returns wrong sums from samples that give them.
 *
 * A shard sees only the total. So if that is not finite, and now and then anyway, each worker is asked for
 * the norm of its own sum. A bad sum is dropped, its worker is accused, and its samples go to a healthy
 * worker as suspects. If they come out well there, the accused worker is evicted. If not, the samples are the
 * cause, and the step is decided as it would be in one process. */
#include "server/ledger/inspect.h"

#include "server/ledger/outliers.h"
#include "server/ledger/rank.h"

#define MAX_REDOS 4  /* Of one step, when no worker has been there long enough to be trusted. */
#define DOMINANCE 10 /* An outlier is run again only if it outweighs all the rest this many times. */

/* An overflow is not the loss scale's doing if sums have been finite with this many times the headroom. */
#define ORDINARY_FALL 8

/* A stream's samples cannot be run elsewhere. Its worker is evicted once it has had this many steps skipped,
 * each within so many steps of the last. */
#define MAX_SKIPS_CAUSED 3
#define SKIP_MEMORY 100

#define EACH_WORKER(w, l) \
    for (struct dsp_ledger_worker * (w) = (l)->workers; (w) < (l)->workers + (l)->worker_count; (w)++)

static void emit(struct dsp_ledger *l, enum dsp_action_kind kind, const struct dsp_ledger_worker *w,
                 struct dsp_finding finding)
{
    dsp_ledger_emit(l, (struct dsp_action){kind, (uint32_t)(w - l->workers), l->open.plan.step, l->attempt,
                                           .finding = finding});
}

static void convict(struct dsp_ledger *l, struct dsp_ledger_worker *w, struct dsp_finding finding,
                    const char *why)
{
    uint32_t worker = (uint32_t)(w - l->workers);
    dsp_ledger_emit(l, (struct dsp_action){DSP_ACTION_CONVICT, worker, l->open.plan.step, .finding = finding,
                                           .why = why});
    dsp_ledger_remove_worker(l, worker);
}

/* `weight` is that of the whole step. */
static struct dsp_finding check_finite(struct dsp_sum_measures m, double weight)
{
    bool overflows = dsp_norm_overflows(m.values[DSP_MEASURE_GRADIENT] / weight);
    if (!isfinite(m.values[DSP_MEASURE_LOSS]) || overflows)
        return (struct dsp_finding){DSP_FOUND_NOT_FINITE,
                                    .measure = overflows ? DSP_MEASURE_GRADIENT : DSP_MEASURE_LOSS};
    return (struct dsp_finding){0};
}

static bool has_overflowed(const struct dsp_ledger_worker *w)
{
    return w->share.finding.kind == DSP_FOUND_NOT_FINITE && w->share.finding.measure == DSP_MEASURE_GRADIENT;
}

static bool is_accused(const struct dsp_ledger_worker *w)
{
    return w->health.accusation.kind != DSP_FOUND_NOTHING;
}

/* The loss scale. A worker scales the summed loss of a micro-batch, so larger ones overflow sooner. */

static bool has_dynamic_scale(const struct dsp_ledger *l)
{
    return l->loss_scale.window > 0 && l->loss_scale.hysteresis > 0;
}

static double load_of(const struct dsp_ledger *l, const struct dsp_share *t)
{
    return l->loss_scale.scale * t->weight / t->micro_steps;
}

static bool is_within_headroom(const struct dsp_ledger *l, const struct dsp_share *t)
{
    return ORDINARY_FALL * l->loss_scale.scale <= l->headroom.scale &&
           ORDINARY_FALL * load_of(l, t) <= l->headroom.load;
}

/* An overflow that stands although there seemed to be room shows that the gradients have grown. */
static void note_headroom(struct dsp_ledger *l)
{
    EACH_WORKER(w, l)
        if (has_overflowed(w) && is_within_headroom(l, &w->share))
            l->headroom = (struct dsp_headroom){0};
    EACH_WORKER(w, l)
        if (w->share.micro_steps > 0 && !has_overflowed(w))
            l->headroom = (struct dsp_headroom){fmax(l->headroom.scale, l->loss_scale.scale),
                                                fmax(l->headroom.load, load_of(l, &w->share))};
}

/* The end of an inspection, or of a step that needs none. */

/* Whether the step's samples have come out differently without the accused worker's sum. */
static bool is_guilty(const struct dsp_ledger_worker *w, struct dsp_sum_measures step)
{
    struct dsp_finding accusation = w->health.accusation;
    double now = step.values[accusation.measure];
    if (accusation.kind == DSP_FOUND_OUTLIER)
        return w->health.accused_value > sqrt(DOMINANCE) * now;
    return accusation.measure == DSP_MEASURE_LOSS
               ? isfinite(now)
               : !dsp_norm_overflows(now / step.values[DSP_MEASURE_WEIGHT]);
}

/* An accused worker has a share only if the others have gone, and it has then been its own witness. */
static void conclude(struct dsp_ledger *l)
{
    struct dsp_sum_measures step = dsp_measure_step(l);
    note_headroom(l);
    EACH_WORKER(w, l) {
        if (is_accused(w) && is_guilty(w, step) && !dsp_ledger_has_share(l, w))
            convict(l, w, w->health.accusation, "others' was sound on the same samples");
        w->health.accusation = (struct dsp_finding){0};
    }
    dsp_ledger_move_phase(l, DSP_PHASE_REDUCED);
}

void dsp_inspect_begin(struct dsp_ledger *l)
{
    struct dsp_sum_measures step = dsp_measure_step(l);
    double weight = step.values[DSP_MEASURE_WEIGHT];
    if (weight == 0 ||
        !(check_finite(step, weight).kind != DSP_FOUND_NOTHING || dsp_outliers_are_possible(l))) {
        conclude(l);
        return;
    }
    dsp_ledger_move_phase(l, DSP_PHASE_INSPECTING);
    EACH_WORKER(w, l) {
        w->share.norm_is_due = w->share.micro_steps > 0;
        if (w->share.norm_is_due)
            emit(l, DSP_ACTION_REQUEST_NORM, w, (struct dsp_finding){0});
    }
}

static void name_overflows(struct dsp_ledger *l)
{
    EACH_WORKER(w, l) {
        enum dsp_measure first = isfinite(w->share.loss_sum) ? DSP_MEASURE_GRADIENT : DSP_MEASURE_LOSS;
        if (has_overflowed(w))
            emit(l, DSP_ACTION_NOT_FINITE, w, (struct dsp_finding){DSP_FOUND_NOT_FINITE, .measure = first});
    }
}

/* Judging the findings. */

/* Whether some worker that nothing speaks against could run this one's samples. */
static bool has_witness(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    EACH_WORKER(o, l)
        if (o->live && o->share.finding.kind == DSP_FOUND_NOTHING && !is_accused(o) &&
            !dsp_rank_is_on_probation(l, o) &&
            dsp_ledger_caps_in(o, l->open.plan.step)->tokens >= w->share.done.longest)
            return true;
    return false;
}

/* A dynamic loss scale is meant to overflow now and then, on any worker, and that is not worth a second run.
 * The scale does not touch the loss. */
static bool is_ordinary_overflow(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    if (!has_dynamic_scale(l) || !has_overflowed(w) || !isfinite(w->share.loss_sum))
        return false;
    bool is_doubtful = dsp_rank_is_on_probation(l, w) || l->loss_scale.scale == l->loss_scale.min_scale ||
                       is_within_headroom(l, &w->share);
    return !is_doubtful || !has_witness(l, w);
}

/* It takes two peers that agree to say which of two finite sums is the wrong one. */
static bool is_worth_redoing(const struct dsp_ledger *l, const struct dsp_ledger_worker *w, size_t compared)
{
    struct dsp_finding finding = w->share.finding;
    bool has_last_word =
        !dsp_rank_is_on_probation(l, w) && (dsp_rank_is_known_healthy(w) || l->open.redos >= MAX_REDOS);
    if (is_accused(w) || (w->share.has_suspects && has_last_word))
        return false;
    if (finding.kind == DSP_FOUND_NOT_FINITE)
        return true;
    double rest = 0;
    EACH_WORKER(o, l)
        if (o->share.finding.kind == DSP_FOUND_NOTHING)
            rest += dsp_measure_share(l, &o->share).values[finding.measure];
    return compared > 2 && dsp_measure_share(l, &w->share).values[finding.measure] > DOMINANCE * rest;
}

static void accuse(struct dsp_ledger *l, struct dsp_ledger_worker *w)
{
    w->health.accusation = w->share.finding;
    w->health.accused_value = dsp_measure_share(l, &w->share).values[w->share.finding.measure];
    emit(l, DSP_ACTION_DROP_SUM, w, w->share.finding);
    dsp_ledger_put_back(l, &l->open.suspects, &w->share.done);
    dsp_share_clear(&w->share);
    if (l->phase == DSP_PHASE_INSPECTING) {
        l->open.redos++;
        dsp_ledger_begin_attempt(l);
    }
}

static bool keeps_causing_skips(const struct dsp_ledger *l, struct dsp_ledger_worker *w)
{
    struct dsp_health *h = &w->health;
    bool has_finite_peer = false;
    EACH_WORKER(o, l)
        has_finite_peer |= o->share.micro_steps > 0 && !has_overflowed(o);
    if (!has_finite_peer || h->last_skip_step == l->open.plan.step)
        return false;
    h->skips_caused = l->open.plan.step <= h->last_skip_step + SKIP_MEMORY ? h->skips_caused + 1 : 1;
    h->last_skip_step = l->open.plan.step;
    return h->skips_caused >= MAX_SKIPS_CAUSED;
}

/* The job would rather wait for a healthy worker than skip steps on the word of those that have been wrong
 * before. It does so once for each step, since the samples may be the cause after all. */
static bool only_probationers_overflow(const struct dsp_ledger *l)
{
    EACH_WORKER(o, l)
        if (has_overflowed(o) && !dsp_rank_is_on_probation(l, o))
            return false;
    return true;
}

static bool is_evicted_unchecked(struct dsp_ledger *l, struct dsp_ledger_worker *w)
{
    if (l->config->streamed)
        return keeps_causing_skips(l, w);
    if (l->open.has_evicted || !only_probationers_overflow(l))
        return false;
    l->open.has_evicted = true;
    return true;
}

static void judge(struct dsp_ledger *l, struct dsp_ledger_worker *w, size_t compared)
{
    struct dsp_finding finding = w->share.finding;
    if (!l->config->streamed && is_worth_redoing(l, w, compared) && has_witness(l, w))
        accuse(l, w);
    else if (has_overflowed(w) && is_evicted_unchecked(l, w))
        convict(l, w, finding, "not for the first time");
    else if (!w->share.has_suspects &&
             (finding.kind == DSP_FOUND_OUTLIER || (!has_overflowed(w) && compared > 0)))
        emit(l, DSP_ACTION_BLAME, w, finding);
}

void dsp_inspect_advance(struct dsp_ledger *l)
{
    EACH_WORKER(w, l)
        if (w->share.norm_is_due)
            return;
    double weight = dsp_measure_step(l).values[DSP_MEASURE_WEIGHT];
    EACH_WORKER(w, l)
        w->share.finding = check_finite(dsp_measure_share(l, &w->share), weight);
    name_overflows(l);
    size_t compared = dsp_outliers_find(l);

    /* A step that is skipped anyway is not worth putting right. */
    bool is_lost = false;
    EACH_WORKER(w, l)
        is_lost |= is_ordinary_overflow(l, w);
    EACH_WORKER(w, l)
        if (w->share.finding.kind != DSP_FOUND_NOTHING && !is_lost)
            judge(l, w, compared);
    if (l->phase == DSP_PHASE_INSPECTING)
        conclude(l);
    EACH_WORKER(w, l)
        w->share.finding = (struct dsp_finding){0};
}
