#include "tests/sim/reference.h"

#include <math.h>

#include "server/ledger/order.h"

/* DeepSpeed's defaults. */
#define BETA1 0.9
#define BETA2 0.999
#define EPSILON 1e-8
#define LEAST_TRUST 0.01
#define MOST_TRUST 10
#define CLIP_EPSILON 1e-6

void sim_reference_begin(struct sim_reference *r)
{
    *r = (struct sim_reference){0};
    for (size_t i = 0; i < sim_job.parameter_count; i++)
        r->parameters[i] = sim_job.initial[i];
}

bool sim_reference_has_ended(const struct sim_reference *r)
{
    return r->step == sim_job.max_steps || r->epoch == sim_job.epochs;
}

bool sim_reference_has_used_stream(const struct sim_reference *r, unsigned stream)
{
    return sim_stream_sample(stream, r->stream_positions[stream]) >= sim_job.sample_count;
}

static uint64_t take_from_epoch(struct sim_reference *r, uint64_t proposed)
{
    const struct sim_job *j = &sim_job;
    struct dsp_order order = dsp_order_make(j->sample_count, true, j->order_seed, r->epoch);
    unsigned room = j->boundary == SIM_BY_MICRO_STEPS ? (unsigned)__builtin_popcountll(proposed) : j->quota;
    uint64_t samples = 0;
    for (; r->position < j->sample_count; r->position++) {
        uint32_t sample = dsp_order_at(&order, r->position);
        unsigned progress = j->boundary == SIM_BY_TOKENS ? j->lengths[sample] : 1;
        if (progress > room)
            break;
        room -= progress;
        samples |= UINT64_C(1) << sample;
    }
    return samples;
}

static uint64_t take_from_streams(struct sim_reference *r, uint64_t proposed)
{
    uint64_t samples = 0;
    for (unsigned w = 0; w < sim_job.workers; w++) {
        for (uint32_t *at = &r->stream_positions[w]; proposed >> sim_stream_sample(w, *at) & 1; ++*at) {
            samples |= UINT64_C(1) << sim_stream_sample(w, *at);
            r->position++;
        }
    }
    return samples;
}

static struct sim_sum run_samples(struct sim_reference *r, const float *parameters, uint64_t proposed)
{
    r->samples = sim_job.streamed ? take_from_streams(r, proposed) : take_from_epoch(r, proposed);
    if (r->position == sim_job.sample_count) {
        r->epoch++;
        r->position = 0;
    }
    struct sim_sum sum = {0};
    for (uint32_t sample = 0; sample < sim_job.sample_count; sample++)
        if (r->samples >> sample & 1)
            sim_job_compute(&sum, parameters, r->step, sample);
    return sum;
}

/* Moves the moments on, and returns what the rate multiplies. */
static double direction_of(struct sim_reference *r, size_t i, double g, unsigned nth)
{
    double *m = &r->moment1[i], *v = &r->moment2[i], decay = SIM_DECAY * r->parameters[i];
    if (sim_job.optimizer == SIM_SGD)
        return g + decay;
    if (sim_job.optimizer == SIM_SGD_WITH_MOMENTUM)
        return *m = SIM_MOMENTUM * *m + g + decay;
    *m = BETA1 * *m + (1 - BETA1) * g;
    *v = BETA2 * *v + (1 - BETA2) * g * g;
    if (sim_job.optimizer == SIM_LAMB)
        return *m / (sqrt(*v) + EPSILON) + decay;
    return *m / (1 - pow(BETA1, nth)) / (sqrt(*v / (1 - pow(BETA2, nth))) + EPSILON) + decay;
}

static void update(struct sim_reference *r, size_t tensor, const float *gradient, double scale)
{
    size_t first = sim_job.tensors[tensor].offset, end = first + sim_job.tensors[tensor].count;
    unsigned nth = ++r->updates[tensor];
    double direction[SIM_MAX_PARAMETERS], size = 0, stride = 0, rate = r->rate;
    for (size_t i = first; i < end; i++) {
        r->mean[i] = (float)scale * gradient[i];
        direction[i] = direction_of(r, i, scale * gradient[i], nth);
        size += r->parameters[i] * r->parameters[i];
        stride += direction[i] * direction[i];
    }
    if (sim_job.optimizer == SIM_LAMB) {
        rate *= sqrt(1 - pow(BETA2, nth)) / (1 - pow(BETA1, nth));
        rate *= size > 0 && stride > 0 ? fmin(fmax(sqrt(size / stride), LEAST_TRUST), MOST_TRUST) : 1;
    }
    for (size_t i = first; i < end; i++)
        r->parameters[i] -= rate * direction[i];
}

void sim_reference_step(struct sim_reference *r, const float *parameters, uint64_t proposed, double rate)
{
    r->step++;
    r->rate = rate;
    struct sim_sum sum = run_samples(r, parameters, proposed);
    double squares = 0;
    for (size_t i = 0; i < sim_job.parameter_count; i++) {
        r->parameters[i] = parameters[i];
        squares += (double)sum.gradient[i] * sum.gradient[i];
    }
    r->weight = sum.weight;
    r->loss = sum.weight > 0 ? sum.loss / sum.weight : NAN;
    r->grad_norm = sum.weight > 0 ? sqrt(squares) / sum.weight : 0;
    r->skipped = sum.weight == 0 || !isfinite(squares);

    double clipping = sim_job.clip > 0 ? fmin(1, sim_job.clip / (r->grad_norm + CLIP_EPSILON)) : 1;
    for (size_t t = 0; t < sim_job.tensor_count; t++) {
        r->used[t] = !r->skipped && sum.used[t];
        if (r->used[t])
            update(r, t, sum.gradient, clipping / sum.weight);
    }
}
