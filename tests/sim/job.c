#include "tests/sim/job.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/random.h"
#include "tests/sim/world/kernel.h"

struct sim_job sim_job;

static void draw_model(struct sim_job *j)
{
    static const char *const names[SIM_MAX_TENSORS] = {"a", "b", "c", "d"};
    j->tensor_count = sim_between(1, SIM_MAX_TENSORS);
    for (size_t t = 0; t < j->tensor_count; t++) {
        unsigned count = sim_between(t == 0 ? 20 : 1, SIM_MAX_PARAMETERS / SIM_MAX_TENSORS);
        j->tensors[t] = (struct sim_tensor){names[t], j->parameter_count, .count = count};
        j->parameter_count += count;
    }
    for (size_t i = 0; i < j->parameter_count; i++)
        j->initial[i] = (float)sim_between(0, 32) / 16 - 1;
    j->optimizer = sim_between(SIM_SGD, SIM_LAMB);
    j->clip = sim_between(0, 1) * 4;
    j->overflows = sim_one_in(4);
}

static void draw_data(struct sim_job *j)
{
    j->sample_count = sim_between(8, SIM_MAX_SAMPLES);
    for (size_t i = 0; i < j->sample_count; i++)
        j->lengths[i] = sim_between(1, SIM_MAX_LENGTH);
    for (size_t i = 0; i < SIM_VALIDATION_SAMPLES; i++)
        j->validation_lengths[i] = sim_between(1, SIM_MAX_LENGTH);
    j->boundary = sim_between(SIM_BY_SAMPLES, SIM_BY_MICRO_STEPS);
    j->quota = j->boundary == SIM_BY_SAMPLES  ? sim_between(1, 12)
               : j->boundary == SIM_BY_TOKENS ? sim_between(SIM_MAX_LENGTH, 6 * SIM_MAX_LENGTH)
                                              : sim_between(1, 2);
    j->max_steps = sim_between(3, SIM_MAX_STEPS);
    j->epochs = j->streamed ? 1 : sim_between(1, 4);
    j->order_seed = sim_between(0, 999);
}

static void draw_followers(struct sim_job *j)
{
    j->update_on_workers = sim_one_in(3);
    j->has_followers = j->update_on_workers || sim_one_in(4);
    if (!j->update_on_workers)
        return;
    j->optimizer = SIM_SGD_WITH_MOMENTUM;
    j->has_large_blob = j->keeps_state && j->order_seed % 3 == 0;
    j->drifts = sim_one_in(2);
    j->compare_every = sim_between(0, 3);
    j->unfreezes = j->tensor_count > 1 && sim_one_in(3);
    for (size_t t = 1; j->unfreezes && t < j->tensor_count; t++)
        j->tensors[t].first_step = sim_between(0, j->max_steps + 1);
}

static void draw_main_role(struct sim_job *j)
{
    j->has_main = !sim_one_in(4);
    j->by_epochs = !j->streamed && sim_one_in(2);
    j->main_sets_rates = j->has_main && !j->update_on_workers && sim_one_in(2);
    for (unsigned step = 1; j->main_sets_rates && step <= j->max_steps; step++)
        j->sets_rate[step] = sim_one_in(2);
}

static void write_config(const struct sim_job *j, const char *path)
{
    static const char *const optimizers[] = {"SGD", "SGD", "AdamW", "Lamb"};
    static const char *const boundaries[] = {"samples", "tokens", "micro_steps"};
    static const char *const quotas[] = {"train_batch_size", "train_batch_tokens",
                                         "gradient_accumulation_steps"};
    char quota[64], momentum[32] = "", optimizer[128] = "", compare[32] = "", text[1024];
    snprintf(quota, sizeof quota, "%s: %u, ", quotas[j->boundary], j->quota);
    if (j->optimizer == SIM_SGD_WITH_MOMENTUM)
        snprintf(momentum, sizeof momentum, ", momentum: %g", SIM_MOMENTUM);
    if (!j->update_on_workers)
        snprintf(optimizer, sizeof optimizer, "optimizer: {type: %s, params: {lr: %g, weight_decay: %g%s}}, ",
                 optimizers[j->optimizer], SIM_RATE, SIM_DECAY, momentum);
    if (j->compare_every > 0)
        snprintf(compare, sizeof compare, ", compare_every: %u", j->compare_every);
    bool ours = j->boundary == SIM_BY_TOKENS;
    snprintf(text, sizeof text,
             "{%s%sgradient_clipping: %g, "
             "dsparam: {%sboundary: %s, max_steps: %u, epochs: %u, seed: %u, eval_every: %u, "
             "checkpoint_every: %u, keep_checkpoints: %u, worker_timeout_s: %g, lease_timeout_s: %g, "
             "stream_timeout_s: %g, log_samples: true%s%s}}",
             ours ? "" : quota, optimizer, j->clip, ours ? quota : "", boundaries[j->boundary], j->max_steps,
             j->epochs, j->order_seed, j->eval_every, j->checkpoint_every, j->keep_checkpoints,
             j->worker_timeout_s, j->lease_timeout_s, j->stream_timeout_s, compare,
             j->reproducible ? ", reproducible: true, max_tokens: 16" : "");
    FILE *file = fopen(path, "we");
    SIM_CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s: %m", path);
    sim_trace("%u workers, %u shards, %u replicas, %u samples, %zu parameters in %zu tensors, the update on "
              "the %s, and %s",
              j->workers, j->shards, j->replicas, j->sample_count, j->parameter_count, j->tensor_count,
              j->update_on_workers ? "workers" : "daemons", text);
}

void sim_job_draw(const char *directory, const char *config_path, bool replicated)
{
    struct sim_job *j = &sim_job;
    *j = (struct sim_job){.directory = directory};
    j->workers = sim_between(1, SIM_MAX_WORKERS);
    j->shards = sim_between(1, SIM_MAX_SHARDS);
    j->replicas = sim_one_in(2) || replicated ? 2 : 1;
    j->holders = DSP_MAX(j->shards, j->replicas);
    j->holders += j->replicas > 1 && j->holders < SIM_MAX_SHARDS && sim_one_in(3); /* An extra daemon. */
    j->daemons = j->holders + (j->workers > 1 ? sim_between(0, SIM_MAX_RELAYS) : 0);
    j->quorum = sim_one_in(2) ? sim_between(1, DSP_MAX(j->workers - 1, 1)) : j->workers;
    j->streamed = sim_one_in(4);
    j->keeps_state = j->streamed || sim_one_in(2);
    j->worker_timeout_s = 0.5 * sim_between(1, 4);
    j->lease_timeout_s =
        sim_between(2, 5) + 2 * j->streamed; /* A stream may be slow twice under one lease. */
    j->stream_timeout_s = 0.25 * sim_between(2, 4);
    j->checkpoint_every = sim_between(0, 4);
    j->keep_checkpoints = sim_between(1, 2);
    j->eval_every = !j->streamed && sim_one_in(3) ? sim_between(1, 3) : 0;
    draw_model(j);
    draw_data(j);
    draw_followers(j);
    draw_main_role(j);
    j->reproducible = !j->keeps_state && j->boundary != SIM_BY_MICRO_STEPS && sim_one_in(2);
    write_config(j, config_path);
}

void sim_job_compute(struct sim_sum *sum, const float *parameters, uint64_t step, uint32_t sample)
{
    const struct sim_job *j = &sim_job;
    uint64_t state = dsp_random_fork(step, sample);
    for (size_t i = 0; i < j->parameter_count; i++) {
        uint32_t bits;
        memcpy(&bits, &parameters[i], sizeof bits);
        state = 31 * state + bits;
    }
    uint64_t weight = dsp_random(&state) % 8 + j->streamed;
    sum->samples += (double)(UINT64_C(1) << sample);
    if (weight == 0)
        return;
    sum->weight += (double)weight;
    sum->loss += (double)(j->streamed ? UINT64_C(1) << sample : dsp_random(&state) % 100);

    for (size_t t = 0; t < j->tensor_count; t++) {
        /* Later tensors often sit out a step. */
        if (dsp_random(&state) % (1 + t * t) != 0 || step < j->tensors[t].first_step)
            continue;
        sum->used[t] = true;
        for (size_t i = 0; i < j->tensors[t].count; i++)
            sum->gradient[j->tensors[t].offset + i] += (float)(dsp_random(&state) % 15) - 7;
    }
    if (j->overflows && dsp_random(&state) % 32 == 0)
        sum->gradient[(size_t)(dsp_random_unit(&state) * (double)j->tensors[0].count)] = INFINITY;
}
