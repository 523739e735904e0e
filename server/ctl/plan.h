/* What a config will do, worked out without a job. plan.c does the arithmetic, and plan_view.c shows it. */
#pragma once

#include "server/config/config.h"

#define DSP_MAX_PLANNED_STEPS 1000000

/* What the user adds to the config. All but `workers` may be 0, for not given. */
struct dsp_plan_question {
    uint32_t workers;
    uint32_t samples; /* In an epoch. */
    uint32_t steps;   /* To list one by one. */
    int64_t parameters;
};

/* The first epoch, on workers of equal speed. Later ones differ only under a batch schedule. */
struct dsp_epoch_plan {
    int64_t full_steps;
    int64_t remainder;   /* Samples left after them: one short step, or dropped. */
    int64_t steps;       /* Including the short one. */
    int64_t micro_steps; /* Of each worker; negative if no micro-batch size is fixed. */
};

struct dsp_job_plan {
    struct dsp_config config;
    struct dsp_plan_question asked; /* With the synthetic model's `parameters`, if none were given. */
    bool has_epoch;                 /* `samples` is given, and the config fixes how many make a step. */
    struct dsp_epoch_plan epoch;
    double bytes_per_parameter; /* One push and one pull, by a worker on another machine than the head. */
    int64_t bytes_per_step;     /* The mean, if every worker is on another machine; 0 without `parameters`. */
};

/* A value is NAN if the config has none, or leaves it to the first worker. */
struct dsp_step_plan {
    double quota, lr, difficulty;
};

/* Time and memory do not depend on the question. A failure leaves `*plan` alone. Otherwise, release its
 * config with dsp_config_free(). */
enum dsp_status dsp_job_plan_make(struct dsp_job_plan *plan, const struct dsp_config_source *source,
                                  struct dsp_plan_question asked, struct dsp_error *err);

/* Plans a step, counted from 1, supposing that none before it was skipped. */
struct dsp_step_plan dsp_job_plan_step(const struct dsp_job_plan *plan, uint64_t step);

void dsp_job_plan_print(FILE *out, const struct dsp_job_plan *plan);
json_t *dsp_job_plan_json(const struct dsp_job_plan *plan); /* A new reference. */
