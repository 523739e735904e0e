/* The one place that decides a step's learning rate. A rate that was set by hand wins over a worker's
 * schedule, and that wins over the config's. */
#pragma once

#include "proto/frame.h"
#include "server/config/config.h"

/* Start it zeroed. */
struct dsp_rates {
    json_t *by_hand;        /* One for each group, from an operator or a worker; or NULL. */
    Dsp__Report *scheduled; /* A report of the open step that has a worker's rates; or NULL. */
};

/* Takes a new reference to `rates`. NULL gives the say back to the schedules. */
void dsp_rates_set(struct dsp_rates *r, json_t *rates);

/* Keeps the rates of a worker's own schedule, if the report has any and is the step's first to have them. */
enum dsp_status dsp_rates_take_report(struct dsp_rates *r, const Dsp__Report *report, size_t group_count,
                                      struct dsp_error *err);

/* Forgets the open step's report. */
void dsp_rates_end_step(struct dsp_rates *r);

/* The settings of parameter group `group`, which was declared as `declared`, at that update. */
struct dsp_optimizer dsp_rates_at(const struct dsp_rates *r, const struct dsp_config *config,
                                  const struct dsp_optimizer *declared, size_t group, uint64_t update);
