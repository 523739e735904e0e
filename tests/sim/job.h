/* The job that a seed trains: its config, its data, and a model whose gradients are small whole numbers. Sums
 * of those are exact in any order, so every run of a job must give the same bits. */
#pragma once

#include "common/base.h"

#define SIM_MAX_WORKERS 4
#define SIM_MAX_SHARDS 3
#define SIM_MAX_RELAYS 2
#define SIM_MAX_TENSORS 4
#define SIM_MAX_PARAMETERS 160
#define SIM_MAX_SAMPLES 48
#define SIM_MAX_LENGTH 8
#define SIM_MAX_STEPS 12
#define SIM_VALIDATION_SAMPLES 5

#define SIM_METRIC "samples"

#define SIM_RATE 0.0625
#define SIM_RATES 24 /* How many different ones a job can have. */
#define SIM_DECAY 0.125
#define SIM_MOMENTUM 0.75

enum sim_boundary { SIM_BY_SAMPLES, SIM_BY_TOKENS, SIM_BY_MICRO_STEPS };
enum sim_optimizer { SIM_SGD, SIM_SGD_WITH_MOMENTUM, SIM_ADAMW, SIM_LAMB };

/* Here tensors lie one after another, without the product's gaps. */
struct sim_tensor {
    const char *name;
    uint64_t offset, count;
    unsigned first_step; /* It is frozen before that one. */
};

extern struct sim_job {
    const char *directory;
    unsigned workers, shards, replicas;
    unsigned holders; /* The daemons that may hold shards. */
    unsigned daemons; /* With those that only relay. */
    unsigned quorum;  /* How many workers the first step waits for. */
    double worker_timeout_s, lease_timeout_s, stream_timeout_s;
    unsigned checkpoint_every, keep_checkpoints, eval_every;

    bool streamed;    /* Each worker has its share of the samples as a stream. */
    bool keeps_state; /* A stream always does, and so rewinds. */
    enum sim_boundary boundary;
    unsigned quota, max_steps, epochs, order_seed;
    enum sim_optimizer optimizer;
    double clip; /* 0 for none. */
    bool overflows, reproducible;

    bool update_on_workers;
    bool has_followers; /* Some of its workers follow; all do, with the update on the workers. */
    bool unfreezes, drifts;
    bool has_large_blob; /* A position cannot carry it, so a new head can go on only from a checkpoint. */
    unsigned compare_every;

    bool has_main;                     /* Most of its workers can be the main worker. */
    bool by_epochs;                    /* Most of them enter one epoch at a time. */
    bool main_sets_rates;              /* Otherwise the operator may. */
    bool sets_rate[SIM_MAX_STEPS + 1]; /* On the record of step N, the main worker sets sim_rate(N). */

    struct sim_tensor tensors[SIM_MAX_TENSORS];
    size_t tensor_count, parameter_count;
    float initial[SIM_MAX_PARAMETERS];
    uint32_t lengths[SIM_MAX_SAMPLES], validation_lengths[SIM_VALIDATION_SAMPLES];
    uint32_t sample_count;
} sim_job;

/* Draws `sim_job`, and writes its config to `config_path`. `directory` is borrowed. Unless it is
 * `replicated`, it has replicas only by chance. */
void sim_job_draw(const char *directory, const char *config_path, bool replicated);

/* The config has rate 0. Any two are far enough apart for a step's outcome to show which it had. */
static inline double sim_rate(unsigned number)
{
    return SIM_RATE * (1 - number / 32.0);
}

/* At the stream's end, this is `sim_job.sample_count` or more. */
static inline uint32_t sim_stream_sample(unsigned stream, uint32_t position)
{
    return position * sim_job.workers + stream;
}

/* Start it zeroed. */
struct sim_sum {
    float gradient[SIM_MAX_PARAMETERS];
    double weight, loss;
    double samples; /* A bit for each, so that a sum of these is a set. Workers report it as a metric. */
    bool used[SIM_MAX_TENSORS];
};

/* Adds one sample's share, which depends on the step and on every bit of the parameters. In a stream its loss
 * is 2 to the power of its id, so that a sum tells which samples are in it, though the head never knows. */
void sim_job_compute(struct sim_sum *sum, const float *parameters, uint64_t step, uint32_t sample);
