#include "server/head/survivors.h"

#include <time.h>

#define LONGEST_WAIT_S 10

/* The job takes no state from a guest. */
static const Dsp__Position *position_of(const struct dsp_worker_entry *w)
{
    return w->state == DSP_ENTRY_QUEUED && !dsp_worker_entry_is_guest(w) ? w->join->position : NULL;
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
    return p && p->checkpoint <= checkpoint && checkpoint <= p->step && p->resumed_at_ms >= s->resumed_at_ms
               ? p
               : NULL;
}

/* A worker that has not come back to a new head may have one more step than the log has. */
static bool may_leave_out_step(const struct dsp_survivors *s, const struct dsp_workers *workers,
                               const Dsp__Position *from)
{
    uint32_t returned = 0;
    DSP_EACH_WORKER(w, workers)
        returned += position_of(w) && position_of(w)->step + 1 >= from->step;
    return from->step < s->logged_step || (from != s->last && returned < from->workers);
}

/* A count would not do, since the lines that have the last one may be gone with the steps that were given up.
 */
uint64_t dsp_survivors_resumed_at_ms(const struct dsp_survivors *s, const struct dsp_workers *workers,
                                     const Dsp__Position *from)
{
    if (from && !may_leave_out_step(s, workers, from))
        return from->resumed_at_ms;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t now_ms = (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
    return DSP_MAX(now_ms, (from ? from->resumed_at_ms : s->resumed_at_ms) + 1);
}

static size_t count_frozen(const struct dsp_worker_entry *w)
{
    size_t count = 0;
    for (size_t i = 0; w->join->manifest && i < w->join->manifest->frozen.len; i++)
        count += w->join->manifest->frozen.data[i] != 0;
    return count;
}

/* Of two at the same step, one may have asked for a larger layout, or have seen more steps. */
static bool is_better(const struct dsp_worker_entry *w, const struct dsp_worker_entry *best)
{
    uint64_t step = position_of(w)->step, best_step = position_of(best)->step;
    if (step != best_step)
        return step > best_step;
    size_t frozen = count_frozen(w), best_frozen = count_frozen(best);
    return frozen != best_frozen ? frozen < best_frozen : w->join->n_records > best->join->n_records;
}

static bool is_candidate(const struct dsp_survivors *s, const struct dsp_worker_entry *w, uint64_t checkpoint)
{
    return position_of(w) && dsp_survivors_position(s, w, checkpoint) && !w->is_unreachable;
}

/* Workers that were in the job together differ by one step at most. Any other had left it earlier. */
struct dsp_worker_entry *dsp_survivors_choose(const struct dsp_survivors *s,
                                              const struct dsp_workers *workers, uint64_t checkpoint,
                                              double timeout_s, double *until_s)
{
    struct dsp_worker_entry *best = NULL;
    DSP_EACH_WORKER(w, workers)
        if (is_candidate(s, w, checkpoint) && (!best || is_better(w, best)))
            best = w;
    uint64_t step = best ? position_of(best)->step : checkpoint;
    uint32_t count = 0, expected = !best ? 0 : s->expected ? s->expected : position_of(best)->workers;
    double first_s = best ? best->since_s : 0;
    DSP_EACH_WORKER(w, workers) {
        if (is_candidate(s, w, checkpoint) && position_of(w)->step + 1 >= step) {
            count++;
            first_s = fmin(first_s, w->since_s);
        }
    }
    bool more_may_come = step < s->logged_step || count < expected;
    *until_s = more_may_come ? fmax(first_s, s->since_s) + fmin(timeout_s, LONGEST_WAIT_S) : 0;
    return best;
}

void dsp_survivors_expect(const struct dsp_workers *workers, const struct dsp_worker_entry *first)
{
    DSP_EACH_WORKER(w, workers) {
        w->is_returning = is_same_state(position_of(w), position_of(first));
        w->delayed_until_s = w->is_returning ? 0 : w->delayed_until_s;
    }
}
