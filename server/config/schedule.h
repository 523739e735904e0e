/* Learning-rate schedules. Each is a function of the number of updates alone. */
#pragma once

#include "server/config/optimizer.h"

enum dsp_schedule_kind {
    DSP_SCHEDULE_CONSTANT,
    DSP_SCHEDULE_WARMUP,
    DSP_SCHEDULE_WARMUP_DECAY,
    DSP_SCHEDULE_WARMUP_COSINE,
    DSP_SCHEDULE_ONE_CYCLE,
    DSP_SCHEDULE_RANGE_TEST,
};

struct dsp_warmup {
    int64_t steps, total_steps;
    bool linear;                   /* Or else logarithmic. */
    double min_lr, max_lr;         /* A negative max_lr stands for the optimizer's own rate. */
    double start_ratio, end_ratio; /* The cosine schedule has these shares of that rate instead. */
};

struct dsp_cycle {
    struct {
        int64_t steps, stairs; /* No stairs make a smooth slope. */
    } up, down;
    double min_lr, max_lr;
    bool moves_betas;
    double min_beta1, max_beta1;
    int64_t decay_steps; /* After the cycle; 0 for no decay. */
    double lr_decay, beta1_decay;
};

struct dsp_range_test {
    double min_lr, growth;
    int64_t steps;
    bool staircase;
};

struct dsp_schedule {
    enum dsp_schedule_kind kind;
    union {
        struct dsp_warmup warmup;
        struct dsp_cycle cycle;
        struct dsp_range_test range_test;
    };
};

/* Reads the "scheduler" section. Where DeepSpeed does something that its author may not expect, so do we, and
 * warn of it. */
void dsp_schedule_read(struct dsp_schedule *schedule, const struct dsp_optimizer *base,
                       struct dsp_settings *s);

/* The optimizer as the job's `nth` update uses it, counted from 1. Skipped steps do not count. */
struct dsp_optimizer dsp_schedule_at(const struct dsp_schedule *s, const struct dsp_optimizer *base,
                                     uint64_t nth);
