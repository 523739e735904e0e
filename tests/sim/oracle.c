#include "tests/sim/oracle.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "tests/sim/coverage.h"
#include "tests/sim/world/kernel.h"

#define ROUNDING 1e-5 /* Of one step in fp32. One sample more or less moves a parameter by 1e-3 or so. */

struct version {
    SLIST_ENTRY(version) next;
    uint64_t number; /* The first, of step 0, has 0. */
    struct version *parent;
    struct sim_reference want;
    bool current; /* It may be the outcome of its step's last commit. Seeing the parameters narrows that down.
                   */
    bool seen;
    float parameters[SIM_MAX_PARAMETERS]; /* As first seen. */
};

static struct {
    SLIST_HEAD(, version) versions[SIM_MAX_STEPS + 1];
    bool ended_a_run[SIM_MAX_STEPS + 1];
    uint64_t committed, furthest, saved, samples, version_count;
    uint64_t serials[SIM_MAX_STEPS + 1]; /* Of each step's last commit. */
    bool may_switch; /* The job has been loaded, and nobody has shown yet with which version. */
} oracle;

void sim_oracle_begin(void)
{
    memset(&oracle, 0, sizeof oracle);
    struct version *v = DSP_NEW(struct version);
    sim_reference_begin(&v->want);
    v->current = true;
    SLIST_INSERT_HEAD(&oracle.versions[0], v, next);
}

static struct version *current_version(uint64_t step)
{
    struct version *v = step <= SIM_MAX_STEPS ? SLIST_FIRST(&oracle.versions[step]) : NULL;
    while (v && !v->current)
        v = SLIST_NEXT(v, next);
    SIM_CHECK(v, "step %" PRIu64 " was never committed", step);
    return v;
}

uint64_t sim_oracle_furthest(void)
{
    return oracle.furthest;
}

uint64_t sim_oracle_committed(void)
{
    return oracle.committed;
}

uint64_t sim_oracle_samples(void)
{
    return oracle.samples;
}

const struct sim_reference *sim_oracle_reference(uint64_t step)
{
    return &current_version(step)->want;
}

const float *sim_oracle_parameters(uint64_t step)
{
    return current_version(step)->parameters;
}

bool sim_oracle_allows_rate(uint64_t step, double rate)
{
    for (const struct version *v = current_version(step); v; v = SLIST_NEXT(v, next))
        if (v->current && v->want.rate == rate)
            return true;
    return false;
}

/* Commits. */

static struct version *successor(struct version *parent, uint64_t samples, double rate)
{
    struct sim_reference want = parent->want;
    sim_reference_step(&want, parent->parameters, samples, rate);
    SIM_CHECK(samples == want.samples, "it has the set of samples %#" PRIx64 ", not %#" PRIx64, samples,
              want.samples);
    for (struct version *v = SLIST_FIRST(&oracle.versions[want.step]); v; v = SLIST_NEXT(v, next))
        if (v->parent == parent && v->want.samples == samples && v->want.rate == rate)
            return v;
    struct version *v = DSP_NEW(struct version);
    *v = (struct version){.number = ++oracle.version_count, .parent = parent, .want = want};
    SLIST_INSERT_HEAD(&oracle.versions[want.step], v, next);
    return v;
}

void sim_oracle_commit(uint64_t step, uint64_t samples, uint32_t rates)
{
    SIM_CHECK(step == oracle.committed + 1, "the job stands at step %" PRIu64, oracle.committed);
    SIM_CHECK(step > oracle.saved, "step %" PRIu64 " was said to be saved", oracle.saved);
    struct version *parent = current_version(step - 1);
    SIM_CHECK(!sim_reference_has_ended(&parent->want), "the job should have ended");
    SIM_CHECK(parent->seen, "no worker has computed with the parameters of the step before");

    for (struct version *v = SLIST_FIRST(&oracle.versions[step]); v; v = SLIST_NEXT(v, next))
        v->current = false;
    for (unsigned rate = 0; rate < SIM_RATES; rate++)
        if (rates >> rate & 1)
            successor(parent, samples, sim_rate(rate))->current = true;
    sim_count(SIM_COMMIT);
    oracle.serials[step] = sim_coverage.counts[SIM_COMMIT];
    oracle.samples += (uint64_t)__builtin_popcountll(samples);
    oracle.committed = step;
    oracle.furthest = DSP_MAX(oracle.furthest, step);
}

bool sim_oracle_stands_on(uint64_t step, uint64_t serial)
{
    return step <= oracle.committed && oracle.serials[step] == serial;
}

void sim_oracle_on_first_worker(void)
{
    oracle.may_switch = true;
}

void sim_oracle_load(uint64_t step)
{
    SIM_CHECK(step >= oracle.saved, "it goes on after step %" PRIu64 ", with %" PRIu64 " saved", step,
              oracle.saved);
    if (step < oracle.committed)
        sim_count(SIM_ROLLBACK);
    oracle.committed = step;
    oracle.may_switch = true;
}

void sim_oracle_end_run(uint64_t step)
{
    SIM_CHECK(oracle.saved <= step && step <= oracle.committed,
              "it ends after step %" PRIu64 ", with %" PRIu64 " saved and %" PRIu64 " committed", step,
              oracle.saved, oracle.committed);
    oracle.committed = step;
    oracle.ended_a_run[step] = true;
}

void sim_oracle_saved(uint64_t step)
{
    oracle.saved = DSP_MAX(oracle.saved, step);
}

/* Parameters. */

static double expected(const struct version *v, size_t i)
{
    return v->seen ? v->parameters[i] : v->want.parameters[i];
}

/* Returns the count of parameters if none differs. */
static size_t first_difference(const struct version *v, const float *parameters)
{
    size_t i = 0;
    while (i < sim_job.parameter_count && fabs(parameters[i] - expected(v, i)) <= (v->seen ? 0 : ROUNDING))
        i++;
    return i;
}

static bool matches(const struct version *v, const float *parameters, bool current)
{
    return (v->current || !current) && first_difference(v, parameters) == sim_job.parameter_count;
}

bool sim_oracle_accepts(uint64_t step, const float *parameters, bool current)
{
    const struct version *v = step <= SIM_MAX_STEPS ? SLIST_FIRST(&oracle.versions[step]) : NULL;
    while (v && !matches(v, parameters, current))
        v = SLIST_NEXT(v, next);
    return v;
}

void sim_oracle_see(uint64_t step, const float *parameters, bool current)
{
    if (!sim_oracle_accepts(step, parameters, current)) {
        const struct version *v = current_version(step);
        size_t i = first_difference(v, parameters);
        sim_fail("after step %" PRIu64 ", parameter %zu is %.9g, but %s %.9g, at a rate of %g", step, i,
                 parameters[i], v->seen ? "it has been seen as" : "the reference has", expected(v, i),
                 v->want.rate);
    }
    for (struct version *v = SLIST_FIRST(&oracle.versions[step]); v; v = SLIST_NEXT(v, next)) {
        if (matches(v, parameters, current)) {
            memcpy(v->parameters, parameters, sim_job.parameter_count * sizeof *parameters);
            v->seen = true;
        } else if (current) {
            v->current = false;
        }
    }
}

void sim_oracle_see_final(uint64_t step, const float *parameters)
{
    SIM_CHECK(step <= SIM_MAX_STEPS && oracle.ended_a_run[step], "no run has ended after step %" PRIu64,
              step);
    sim_oracle_see(step, parameters, true);
    sim_oracle_saved(step);
}

/* Versions by number. */

static struct version *find_version(uint64_t step, uint64_t number)
{
    struct version *v = step <= SIM_MAX_STEPS ? SLIST_FIRST(&oracle.versions[step]) : NULL;
    while (v && v->number != number)
        v = SLIST_NEXT(v, next);
    SIM_CHECK(v, "it has a training state that the job has never had");
    return v;
}

bool sim_oracle_is_current(uint64_t step, uint64_t version)
{
    return step <= oracle.committed && find_version(step, version)->current;
}

const struct sim_reference *sim_oracle_follow(uint64_t step, uint64_t *version, uint64_t samples)
{
    const struct version *parent = find_version(step - 1, *version);
    const struct version *v = step <= SIM_MAX_STEPS ? SLIST_FIRST(&oracle.versions[step]) : NULL;
    while (v && (v->parent != parent || v->want.samples != samples))
        v = SLIST_NEXT(v, next);
    SIM_CHECK(v, "no step with the samples %#" PRIx64 " has followed its training state", samples);
    *version = v->number;
    return &v->want;
}

/* A survivor may bring back steps that the job had given up, in place of those that it has taken since. */
static void switch_to(struct version *v)
{
    for (; v; v = v->parent) {
        if (v->current)
            continue;
        SIM_CHECK(oracle.may_switch, "its state of step %" PRIu64 " is not the job's", v->want.step);
        SIM_CHECK(v->want.step > oracle.saved, "it has undone step %" PRIu64 ", which was saved",
                  v->want.step);
        current_version(v->want.step)->current = false;
        v->current = true;
    }
    oracle.may_switch = false;
}

const struct sim_reference *sim_oracle_see_version(uint64_t step, uint64_t version, const float *parameters,
                                                   bool current)
{
    struct version *v = find_version(step, version);
    size_t i = first_difference(v, parameters);
    SIM_CHECK(i == sim_job.parameter_count, "after step %" PRIu64 ", parameter %zu is %.9g, not %.9g", step,
              i, parameters[i], expected(v, i));
    memcpy(v->parameters, parameters, sim_job.parameter_count * sizeof *parameters);
    v->seen = true;
    if (current)
        switch_to(v);
    return &v->want;
}
