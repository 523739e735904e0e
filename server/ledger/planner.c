#include "server/ledger/planner.h"

#include "common/bounds.h"

#define SAMPLES_PER_CALL (1 << 15)

/* group_by_length sorts this many steps' worth of samples at a time, as Hugging Face does: enough to make
 * lengths alike, and few enough to leave the order random. A micro-step's size is not known beforehand, so it
 * is guessed. */
#define WINDOW_STEPS 50
#define WINDOW_SAMPLES_PER_MICRO_STEP 64
#define LARGEST_WINDOW (1 << 18)

static void begin_epoch(struct dsp_planner *p, uint64_t epoch, uint32_t count)
{
    p->order = dsp_order_make(count, p->config->shuffle, (uint64_t)p->config->seed, epoch);
    p->epoch = epoch;
    p->position = p->window_start = 0;
    p->epoch_trained = false;
}

void dsp_planner_init(struct dsp_planner *p, const struct dsp_config *config, const uint32_t *lengths,
                      uint32_t count)
{
    *p = (struct dsp_planner){.config = config, .lengths = lengths, .longest_allowed = UINT32_MAX};
    begin_epoch(p, 0, count);
}

void dsp_planner_free(struct dsp_planner *p)
{
    dsp_samples_free(&p->window);
    dsp_samples_free(&p->ahead.samples);
}

/* Reading the epoch. */

static struct dsp_sample sample_at(const struct dsp_planner *p, uint32_t position)
{
    uint32_t id = dsp_order_at(&p->order, position);
    return (struct dsp_sample){id, .length = p->lengths[id]};
}

static uint64_t progress_of(const struct dsp_planner *p, const struct dsp_samples *samples)
{
    return p->config->boundary == DSP_BOUNDARY_TOKENS ? samples->tokens : samples->count;
}

static void load_window(struct dsp_planner *p, uint32_t end, double wanted)
{
    struct dsp_samples block = {0};
    p->window_start = p->position;
    while (p->position < end && block.count < LARGEST_WINDOW && (double)progress_of(p, &block) < wanted) {
        struct dsp_sample sample = sample_at(p, p->position++);
        dsp_samples_append(&block, &sample, 1);
    }
    dsp_pending_add(&p->window, block.items, block.count);
    dsp_samples_free(&block);
}

/* Where grouping stops. The samples that drop_last may take are grouped apart, or they would always be the
 * shortest. */
static uint32_t grouping_end(const struct dsp_planner *p, uint64_t quota)
{
    uint32_t end = p->order.count;
    if (p->config->drop_last && p->config->boundary == DSP_BOUNDARY_SAMPLES)
        end -= (end - p->position) % quota;
    else if (p->config->drop_last)
        for (uint64_t tokens = 0; tokens < quota && end > p->position;)
            tokens += sample_at(p, --end).length;
    return end > p->position ? end : p->order.count;
}

static void fill_window(struct dsp_planner *p, int64_t quota)
{
    double wanted = (double)quota * WINDOW_STEPS;
    if (p->config->boundary == DSP_BOUNDARY_MICRO_STEPS)
        wanted *= WINDOW_SAMPLES_PER_MICRO_STEP;
    load_window(p, grouping_end(p, (uint64_t)quota), wanted);
}

void dsp_planner_seek(struct dsp_planner *p, uint64_t step, struct dsp_cursor cursor)
{
    begin_epoch(p, cursor.epoch, p->order.count);
    p->steps = step;
    p->epoch_trained = step > 0;
    p->position = cursor.window_start;
    if (cursor.window_left > 0)
        load_window(p, cursor.position, INFINITY);
    while (p->window.count > cursor.window_left)
        dsp_pending_pop(&p->window);
    p->position = cursor.position;
}

static void pass(struct dsp_planner *p)
{
    if (p->window.count > 0)
        dsp_pending_pop(&p->window);
    else
        p->position++;
}

static bool look(struct dsp_planner *p, const struct dsp_plan *plan, struct dsp_sample *sample)
{
    if (p->window.count == 0 && p->position == p->order.count)
        return false;
    if (p->config->group_by_length && p->window.count == 0)
        fill_window(p, plan->quota);
    *sample = p->window.count > 0 ? p->window.items[p->window.count - 1] : sample_at(p, p->position);
    sample->length = DSP_MIN(sample->length, plan->max_length);
    return true;
}

static bool skip_if_oversize(struct dsp_planner *p, struct dsp_plan *plan, struct dsp_sample sample)
{
    if (!p->config->skip_oversize || sample.length <= p->longest_allowed)
        return false;
    pass(p);
    plan->oversize++;
    p->oversize++;
    return true;
}

bool dsp_planner_peek(struct dsp_planner *p, struct dsp_plan *plan, struct dsp_sample *sample)
{
    while (look(p, plan, sample))
        if (!skip_if_oversize(p, plan, *sample))
            return true;
    return false;
}

void dsp_planner_take(struct dsp_planner *p, struct dsp_plan *plan, struct dsp_sample peeked)
{
    dsp_samples_append(&plan->samples, &peeked, 1);
    pass(p);
    plan->end = (struct dsp_cursor){p->epoch, p->position, p->window_start, (uint32_t)p->window.count};
}

/* Planning a step. */

enum filling { FULL, UNFINISHED, EPOCH_ENDED };

static enum filling fill(struct dsp_planner *p, struct dsp_plan *plan)
{
    struct dsp_sample sample;

    for (int seen = 0; seen < SAMPLES_PER_CALL; seen++) {
        uint64_t progress = progress_of(p, &plan->samples);
        if (progress >= (uint64_t)plan->quota)
            return FULL;
        if (!look(p, plan, &sample))
            return EPOCH_ENDED;
        if (skip_if_oversize(p, plan, sample))
            continue;
        if (p->config->boundary == DSP_BOUNDARY_MICRO_STEPS)
            return FULL;
        if (p->config->boundary == DSP_BOUNDARY_TOKENS && progress > 0 &&
            progress + sample.length > (uint64_t)plan->quota)
            return FULL;
        dsp_planner_take(p, plan, sample);
    }
    return UNFINISHED;
}

static enum dsp_status refuse_idle_epoch(const struct dsp_planner *p, const struct dsp_plan *plan,
                                         struct dsp_error *err)
{
    if (plan->samples.count == 0)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "nothing would be trained: every sample is longer than the %u that workers take, and is skipped",
            p->longest_allowed);
    return dsp_fail(err, DSP_ERR_INPUT,
                    "nothing would be trained: the data's %zu samples do not fill one step of %" PRId64
                    " %s, and dsparam.drop_last drops them",
                    plan->samples.count, plan->quota, dsp_boundary_names[p->config->boundary]);
}

static bool is_over(const struct dsp_planner *p)
{
    const struct dsp_config *c = p->config;
    return (c->max_steps > 0 && p->steps >= (uint64_t)c->max_steps) ||
           (c->epochs > 0 && p->epoch >= (uint64_t)c->epochs);
}

static enum dsp_status plan_step(struct dsp_planner *p, struct dsp_plan *plan, struct dsp_error *err)
{
    plan->quota = dsp_config_quota(p->config, p->steps + 1);
    plan->max_length = dsp_config_max_length(p->config, p->steps + 1);
    while (!is_over(p)) {
        enum filling filling = p->config->streamed ? FULL : fill(p, plan);
        if (plan->samples.count > DSP_MAX_STEP_SAMPLES)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "step %" PRIu64 " would have more than %d samples, which is the limit",
                            p->steps + 1, DSP_MAX_STEP_SAMPLES);
        if (filling == UNFINISHED)
            return DSP_OK;
        if (filling == FULL || (plan->samples.count > 0 && !p->config->drop_last)) {
            plan->step = plan->last_step = ++p->steps;
            plan->epoch = p->epoch;
            p->epoch_trained = true;
            break;
        }
        if (!p->epoch_trained)
            return refuse_idle_epoch(p, plan, err);
        plan->dropped += plan->samples.count;
        dsp_samples_free(&plan->samples);
        begin_epoch(p, p->epoch + 1, p->order.count);
    }
    plan->ready = true;
    return DSP_OK;
}

/* Planning a round. It ends wherever the job needs all workers to have the same parameters, and its samples
 * are of one epoch and one length of the curriculum. */

static bool is_multiple(uint64_t step, int64_t every)
{
    return every > 0 && step % (uint64_t)every == 0;
}

static bool ends_round(const struct dsp_config *c, uint64_t step)
{
    return is_multiple(step, c->local.steps) || is_multiple(step, c->eval_every) ||
           is_multiple(step, c->checkpoint_every);
}

static bool may_join(const struct dsp_plan *round, const struct dsp_plan *step)
{
    return step->step > 0 && step->epoch == round->epoch && step->max_length == round->max_length &&
           round->samples.count + step->samples.count <= DSP_MAX_STEP_SAMPLES;
}

static void add_step(struct dsp_plan *round, struct dsp_plan *step)
{
    if (round->step == 0) {
        *round = *step;
    } else {
        dsp_samples_append(&round->samples, step->samples.items, step->samples.count);
        dsp_samples_free(&step->samples);
        round->last_step = step->step;
        round->end = step->end;
        round->oversize += step->oversize;
    }
    *step = (struct dsp_plan){0};
}

static enum dsp_status plan_round(struct dsp_planner *p, struct dsp_plan *round, struct dsp_error *err)
{
    for (size_t before = round->samples.count;
         !round->ready && round->samples.count < before + SAMPLES_PER_CALL;) {
        if (!p->ahead.ready)
            DSP_TRY(plan_step(p, &p->ahead, err));
        if (!p->ahead.ready)
            break;
        bool joins = round->step == 0 || may_join(round, &p->ahead);
        if (joins)
            add_step(round, &p->ahead);
        round->ready = !joins || ends_round(p->config, round->last_step);
    }
    return DSP_OK;
}

enum dsp_status dsp_planner_advance(struct dsp_planner *p, struct dsp_plan *plan, struct dsp_error *err)
{
    return (p->config->local.steps > 0 ? plan_round : plan_step)(p, plan, err);
}
