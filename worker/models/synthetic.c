/* A stand-in model of any size and speed, whose training can be worked out on paper.
 *
 * Parameter i starts at (i mod 251) / 128 - 1. Sample s has the target t = (s mod 61) / 64, and each of its
 * tokens has the loss sum_i (p_i - t)^2 / 2. The periods are primes, so that a slice in the wrong place
 * shows. It computes on the host, whatever the device. */

#include "common/bounds.h"
#include "worker/models/pause.h"
#include "worker/models/task.h"

/* Squares are summed in this many floats side by side, which compilers vectorise, then moved to a double. */
#define LANES 8
#define BLOCK 512

struct synthetic {
    struct dsp_task task;
    struct dsp_weight weight;
    double ms_per_token;
    uint32_t *equal_lengths; /* NULL if the lengths come from data. */
};

static struct synthetic *synthetic_of(struct dsp_task *t)
{
    return DSP_OWNER_OF(t, struct synthetic, task);
}

static enum dsp_status initialize(struct dsp_task *t, uint64_t seed DSP_UNUSED,
                                  struct dsp_error *err DSP_UNUSED)
{
    float *values = synthetic_of(t)->weight.values;
    for (size_t i = 0; i < t->weights.parameters; i++)
        values[i] = (float)(i % 251) / 128 - 1;
    return DSP_OK;
}

static enum dsp_status reserve(struct dsp_task *t DSP_UNUSED, size_t max_tokens DSP_UNUSED,
                               struct dsp_error *err DSP_UNUSED)
{
    return DSP_OK;
}

static inline void add_gradient_lanes(const float *restrict values, float *restrict gradient, size_t count,
                                      float target, float force, float *restrict squares)
{
    for (size_t i = 0; i < count; i++) {
        float distance = values[i] - target;
        gradient[i] += force * distance;
        squares[i] += distance * distance;
    }
}

/* Adds force * (p - target) to the gradient, and returns the sum of (p - target)^2. */
static double add_gradient(struct dsp_weight w, size_t count, float target, float force)
{
    double total = 0;
    for (size_t at = 0; at < count;) {
        float squares[LANES] = {0};
        size_t end = DSP_MIN(at + BLOCK, count);
        for (; at + LANES <= end; at += LANES)
            add_gradient_lanes(w.values + at, w.gradient + at, LANES, target, force, squares);
        for (; at < end; at++)
            add_gradient_lanes(w.values + at, w.gradient + at, 1, target, force, squares);
        for (size_t i = 0; i < LANES; i++)
            total += squares[i];
    }
    return total;
}

static double sum_of_squares(const float *values, size_t count, double target)
{
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += (values[i] - target) * (values[i] - target);
    return total;
}

/* The gradient depends only on the tokens' mean target. Their spread about it adds a constant to the loss. */
static enum dsp_status run(struct dsp_task *t, const struct dsp_task_batch *batch,
                           struct dsp_task_result *result, struct dsp_error *err DSP_UNUSED)
{
    struct synthetic *m = synthetic_of(t);
    const uint32_t *lengths =
        m->equal_lengths ? m->equal_lengths : dsp_texts_corpus(&t->texts, !batch->pass.learn)->lengths;
    uint64_t first = batch->samples ? 0 : t->texts.stream->passed;
    double start_s = dsp_now_s(), tokens = 0, targets = 0, squared_targets = 0;
    for (size_t i = 0; i < batch->count; i++) {
        size_t sample = dsp_task_batch_sample(batch, i);
        double length = DSP_MIN(lengths[sample], batch->max_length),
               target = (double)((first + sample) % 61) / 64;
        tokens += length;
        targets += length * target;
        squared_targets += length * target * target;
    }
    size_t count = t->weights.parameters;
    double mean = targets / tokens, spread = squared_targets - targets * mean;
    double distance = batch->pass.learn ? add_gradient(m->weight, count, (float)mean,
                                                       (float)tokens * batch->pass.loss_scale)
                                        : sum_of_squares(m->weight.values, count, mean);
    *result =
        (struct dsp_task_result){tokens, {.loss_sum = (tokens * distance + (double)count * spread) / 2}};
    dsp_pause_until(start_s + tokens * m->ms_per_token / 1000);
    return DSP_OK;
}

static void close_synthetic(struct dsp_task *t)
{
    struct synthetic *m = synthetic_of(t);
    free(m->equal_lengths);
    free(m);
}

static const struct dsp_task_ops ops = {initialize, reserve, run, close_synthetic};

static enum dsp_status make_lengths(struct synthetic *m, size_t samples, uint32_t length,
                                    struct dsp_error *err)
{
    m->equal_lengths = malloc(samples * sizeof *m->equal_lengths);
    if (!m->equal_lengths)
        return dsp_fail(err, DSP_ERR_MEMORY, "out of memory for the lengths of %zu samples", samples);
    for (size_t i = 0; i < samples; i++)
        m->equal_lengths[i] = length;
    m->task.catalog.lengths = m->equal_lengths;
    m->task.catalog.train.count = samples;
    return DSP_OK;
}

enum dsp_status dsp_synthetic_task_open(const struct dsp_data_request *request, struct dsp_device *d,
                                        struct dsp_task **out, struct dsp_error *err)
{
    struct synthetic *m = DSP_NEW(struct synthetic);
    struct dsp_task *t = *out = &m->task;
    *t = (struct dsp_task){.ops = &ops, .device = d, .on_host = true};
    struct dsp_settings *s = request->settings;
    int64_t parameters = 1000000, samples = 100000, length = 128;
    dsp_settings_integer(s, "dsparam.model.parameters", 1, DSP_MAX_PARAMETERS, &parameters);
    dsp_settings_real(s, "dsparam.model.ms_per_token", 0, 1e6, &m->ms_per_token);
    bool has_data = dsp_settings_value(s, "dsparam.data") != NULL;
    if (dsp_settings_integer(s, "dsparam.model.samples", 1, DSP_MAX_SAMPLES, &samples) && has_data)
        dsp_settings_refuse(s, "dsparam.model.samples",
                            "cannot go with dsparam.data, which gives the samples");
    if (dsp_settings_integer(s, "dsparam.model.sample_length", 1, DSP_MAX_SAMPLE_LENGTH, &length) && has_data)
        dsp_settings_refuse(s, "dsparam.model.sample_length",
                            "cannot go with dsparam.data, which gives the lengths");
    DSP_TRY(dsp_task_check_keys(s, err));

    dsp_weights_add(&t->weights, "", "weight", 0, (size_t)parameters, (struct dsp_spread){0}, &m->weight);
    if (!has_data && !request->stream)
        return make_lengths(m, (size_t)samples, (uint32_t)length, err);
    struct dsp_corpus_limits limits = {.vocab_size = INT32_MAX, .max_length = DSP_MAX_SAMPLE_LENGTH};
    DSP_TRY(dsp_texts_open(&t->texts, &t->catalog, request, limits, (struct dsp_vocabulary){0}, err));
    t->catalog.fingerprint = 0; /* Only the lengths matter. */
    return DSP_OK;
}
