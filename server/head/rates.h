/* The one place that decides a step's learning rate, and the other options of each parameter group. A value
 * that was set by hand wins over a worker's schedule, and that wins over the config's.
 *
 * A script sets values by hand in two ways. The main worker's requests take effect at once. What any worker
 * has set for a micro-batch comes in its report, and takes effect with that step's commit, so it has the last
 * word. Either way the value then stays until it is set again. */
#pragma once

#include "proto/frame.h"
#include "server/head/spec.h"

/* The key under which a worker's `set` request has options, as in group_options.h. */
#define DSP_GROUP_OPTIONS_KEY "optimizer.groups"

/* Start it zeroed. `by_hand` and the options are replaced and never changed, so others may share them. */
struct dsp_rates {
    json_t *by_hand;           /* One for each group, from an operator or a worker; or NULL. */
    json_t *options;           /* The others that were set by hand, as in group_options.h; or NULL. */
    json_t *committed_options; /* Those that the last commit used. */

    /* From the open step's reports. Each may be NULL. */
    Dsp__Report *scheduled; /* One that has a worker's rates. */
    json_t *reported;       /* The options that they set, rates included. */
    uint64_t reported_nth;  /* The highest `nth` of those that set any. */
};

/* Forgets all but the open step's reports, and takes new references to a checkpoint's values, or NULLs. */
void dsp_rates_restore(struct dsp_rates *r, json_t *rates, json_t *options);

/* Takes a new reference to `rates`. NULL gives the say back to the schedules. */
void dsp_rates_set(struct dsp_rates *r, json_t *rates);

/* Sets the options that `options` has, from the next commit on. */
enum dsp_status dsp_rates_set_options(struct dsp_rates *r, const struct dsp_spec *spec, json_t *options,
                                      struct dsp_error *err);

/* Keeps the rates of a worker's own schedule, if the report is the step's first to have them, and the options
 * that it sets. As in one process, those of a step's later micro-batch replace those of an earlier one. `nth`
 * gives that order, and reports that are level in it must agree. */
enum dsp_status dsp_rates_take_report(struct dsp_rates *r, const struct dsp_spec *spec,
                                      const Dsp__Report *report, uint64_t nth, struct dsp_error *err);

/* Puts the reported options into effect, for the step that is being committed. */
void dsp_rates_commit(struct dsp_rates *r, const struct dsp_spec *spec);

/* Forgets the open step's reports. */
void dsp_rates_end_step(struct dsp_rates *r);

/* The settings of parameter group `group`, which was declared as `declared`, at that update. */
struct dsp_optimizer dsp_rates_at(const struct dsp_rates *r, const struct dsp_config *config,
                                  const struct dsp_optimizer *declared, size_t group, uint64_t update);

/* What a worker needs to make that update by itself. Release it with dsp_message_free(). */
Dsp__LocalSettings *dsp_rates_local_settings(const struct dsp_rates *r, const struct dsp_spec *spec,
                                             uint64_t update);
