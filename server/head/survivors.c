#include "server/head/survivors.h"

#define LONGEST_WAIT_S 10

static const Dsp__Position *position_of(const struct dsp_worker_entry *w)
{
    return w->state == DSP_ENTRY_QUEUED ? w->join->position : NULL;
}

static bool is_same_state(const Dsp__Position *a, const Dsp__Position *b)
{
    return a && b && a->origin == b->origin && a->step == b->step;
}

/* The head's own position has all the blobs, and those that were set after the step's end too. */
const Dsp__Position *dsp_survivors_position(const struct dsp_survivors *s, const struct dsp_worker_entry *w,
                                            uint64_t checkpoint)
{
    const Dsp__Position *p = is_same_state(w->join->position, s->last) ? s->last : w->join->position;
    return p && p->checkpoint <= checkpoint && checkpoint <= p->step ? p : NULL;
}

static size_t count_frozen(const struct dsp_worker_entry *w)
{
    size_t count = 0;
    for (size_t i = 0; w->join->manifest && i < w->join->manifest->frozen.len; i++)
        count += w->join->manifest->frozen.data[i] != 0;
    return count;
}

/* Of two at the same step, one may have asked for a larger layout. */
static bool is_better(const struct dsp_worker_entry *w, const struct dsp_worker_entry *best)
{
    uint64_t step = position_of(w)->step, best_step = position_of(best)->step;
    return step != best_step ? step > best_step : count_frozen(w) < count_frozen(best);
}

struct dsp_worker_entry *dsp_survivors_choose(const struct dsp_survivors *s,
                                              const struct dsp_workers *workers, uint64_t checkpoint,
                                              double timeout_s, double *until_s)
{
    struct dsp_worker_entry *best = NULL;
    uint32_t count = 0;
    double first_s = INFINITY;
    DSP_EACH_WORKER(w, workers) {
        if (position_of(w) && dsp_survivors_position(s, w, checkpoint)) {
            count++;
            first_s = fmin(first_s, w->since_s);
            best = !best || is_better(w, best) ? w : best;
        }
    }
    bool more_may_come =
        best ? count < (s->expected ? s->expected : position_of(best)->workers) : s->logged_step > checkpoint;
    *until_s = more_may_come ? (best ? first_s : s->since_s) + fmin(timeout_s, LONGEST_WAIT_S) : 0;
    return best;
}

void dsp_survivors_expect(const struct dsp_workers *workers, const struct dsp_worker_entry *first)
{
    DSP_EACH_WORKER(w, workers) {
        w->is_returning = is_same_state(position_of(w), position_of(first));
        w->delayed_until_s = w->is_returning ? 0 : w->delayed_until_s;
    }
}
