/* Decides what closes a step (tokens, samples or micro-steps), the step's quota, and the default caps of a
 * micro-batch. DeepSpeed's three batch keys are resolved by DeepSpeed's rule first, so that an existing
 * config keeps its batch size. */
#include "server/config/batch.h"

#include "common/bounds.h"

#define TOKENS_KEY "dsparam.train_batch_tokens"
#define SCHEDULE_KEY "dsparam.batch_schedule"
#define MAX_SIZE (INT64_C(1) << 53) /* Doubles are exact up to here. */

const char *const dsp_boundary_names[] = {"tokens", "samples", "micro_steps", NULL};

int64_t dsp_boundary_max_quota(enum dsp_boundary boundary)
{
    return boundary == DSP_BOUNDARY_TOKENS ? DSP_MAX_STEP_TOKENS : DSP_MAX_STEP_SAMPLES;
}

static const char *const size_keys[] = {"train_batch_size", "batch.train_batch_size", NULL};
static const char *const micro_keys[] = {"train_micro_batch_size_per_gpu",
                                         "batch.train_micro_batch_size_per_gpu", "train_step_batch_size",
                                         "batch.train_step_batch_size", NULL};
static const char *const accumulation_keys[] = {"gradient_accumulation_steps",
                                                "batch.gradient_accumulation_steps", NULL};

static struct dsp_batch_keys read_given(struct dsp_settings *s)
{
    struct dsp_batch_keys given = {0};
    dsp_settings_integer(s, dsp_settings_spelling(s, size_keys), 1, MAX_SIZE, &given.size);
    dsp_settings_integer(s, dsp_settings_spelling(s, micro_keys), 1, UINT32_MAX, &given.micro_batch);
    dsp_settings_integer(s, dsp_settings_spelling(s, accumulation_keys), 1, DSP_MAX_STEP_SAMPLES,
                         &given.accumulation);
    return given;
}

static bool is_open(const struct dsp_settings *s, const char *const *keys)
{
    return *keys && (json_object_get(s->open, *keys) || is_open(s, keys + 1));
}

/* While one of the three is "auto", it is too early to judge them. */
static bool any_open(const struct dsp_settings *s)
{
    return is_open(s, size_keys) || is_open(s, micro_keys) || is_open(s, accumulation_keys);
}

static double product(struct dsp_batch_keys keys, uint32_t workers)
{
    return (double)keys.micro_batch * (double)keys.accumulation * workers;
}

static bool adds_up(struct dsp_batch_keys keys, uint32_t workers)
{
    return (double)keys.size == product(keys, workers);
}

static char *describe_product(struct dsp_batch_keys keys, uint32_t workers)
{
    return dsp_format("train_micro_batch_size_per_gpu %" PRId64 " x gradient_accumulation_steps %" PRId64
                      " x %" PRIu32 " worker%s = %.0f",
                      keys.micro_batch, keys.accumulation, workers, workers == 1 ? "" : "s",
                      product(keys, workers));
}

static void refuse_as_deepspeed(struct dsp_settings *s, struct dsp_batch_keys keys, uint32_t workers)
{
    if (!keys.size) {
        dsp_settings_refuse(s, size_keys[0], "strict_batch needs this or %s", micro_keys[0]);
    } else if (!adds_up(keys, workers)) {
        DSP_AUTOFREE char *arithmetic = describe_product(keys, workers);
        dsp_settings_refuse(s, dsp_settings_spelling(s, size_keys),
                            "is %" PRId64 ", but %s; strict_batch needs them equal", keys.size, arithmetic);
    }
}

struct dsp_batch_keys dsp_batch_resolve(struct dsp_settings *s, uint32_t workers)
{
    DSP_ASSERT(workers > 0);
    struct dsp_batch_keys keys = read_given(s);
    if (!keys.accumulation)
        keys.accumulation =
            keys.size && keys.micro_batch ? dsp_ceil_div(keys.size, keys.micro_batch * workers) : 1;
    if (!keys.micro_batch)
        keys.micro_batch = dsp_ceil_div(keys.size, keys.accumulation * workers);
    if (!keys.size && product(keys, workers) > (double)MAX_SIZE)
        dsp_settings_refuse(s, dsp_settings_spelling(s, micro_keys), "makes a batch of %g samples: too many",
                            product(keys, workers));
    else if (!keys.size)
        keys.size = (int64_t)product(keys, workers);

    bool strict = false;
    dsp_settings_bool(s, "dsparam.strict_batch", &strict);
    if (strict && !any_open(s))
        refuse_as_deepspeed(s, keys, workers);
    return keys;
}

static void ignore_if_given(struct dsp_config *config, struct dsp_settings *s, const char *key)
{
    DSP_AUTOFREE char *reason =
        dsp_format("the step's boundary is \"%s\"", dsp_boundary_names[config->boundary]);
    dsp_settings_ignore(s, key, reason);
}

static void close_by_tokens(struct dsp_config *config, struct dsp_settings *s, int64_t tokens)
{
    dsp_settings_require(s, TOKENS_KEY);
    config->quota = tokens;
    config->micro_batch = read_given(s).micro_batch; /* An unused size must not give rise to a cap. */
    ignore_if_given(config, s, dsp_settings_spelling(s, size_keys));
    ignore_if_given(config, s, dsp_settings_spelling(s, accumulation_keys));
}

static void close_by_samples(struct dsp_config *config, struct dsp_settings *s, struct dsp_batch_keys keys,
                             uint32_t workers)
{
    config->quota = keys.size;
    if (any_open(s))
        return;
    if (!keys.size)
        dsp_settings_refuse(s, "dsparam.boundary", "\"samples\" needs %s or %s", size_keys[0], micro_keys[0]);
    if (adds_up(keys, workers) || config->reproducible)
        return;
    DSP_AUTOFREE char *arithmetic = describe_product(keys, workers);
    dsp_settings_warn(s,
                      "train_batch_size is %" PRId64 ", but %s; train_batch_size decides each step, "
                      "in micro-batches of at most %" PRId64,
                      keys.size, arithmetic, keys.micro_batch);
}

static void close_by_micro_steps(struct dsp_config *config, struct dsp_settings *s,
                                 struct dsp_batch_keys keys, uint32_t workers, bool expected)
{
    config->quota = keys.accumulation;
    bool mismatch = !adds_up(keys, workers);
    if (config->streamed && !mismatch && keys.size > 0 && dsp_settings_value(s, "dsparam.max_tokens"))
        dsp_settings_warn(
            s, "dsparam.max_tokens may cut a stream's micro-batches short, and its steps with them; "
               "to hold train_batch_size, set dsparam.boundary to \"samples\"");
    if ((expected && !mismatch) || any_open(s) || config->boundary_is_open)
        return;
    dsp_settings_warn(s,
                      "%s: a step will be %" PRId64 " micro-batch%s from each live worker, so "
                      "its size depends on the workers",
                      mismatch ? "train_batch_size does not decide" : "no batch size is given",
                      keys.accumulation, keys.accumulation == 1 ? "" : "es");
}

static void read_schedule_entry(struct dsp_piecewise *schedule, struct dsp_settings *s, size_t index,
                                const json_t *entry, int64_t max_quota)
{
    bool named = json_is_object(entry);
    DSP_AUTOFREE char *key = dsp_format(SCHEDULE_KEY ".%zu", index);
    DSP_AUTOFREE char *step_key = dsp_format("%s.%s", key, named ? "step" : "0");
    DSP_AUTOFREE char *quota_key = dsp_format("%s.%s", key, named ? "quota" : "1");
    if (named ? json_object_size(entry) != 2 : json_array_size(entry) != 2)
        dsp_settings_expected(s, key, entry, "{\"step\": N, \"quota\": Q} or [N, Q]");
    dsp_settings_require(s, step_key);
    dsp_settings_require(s, quota_key);

    int64_t step, quota;
    if (!dsp_settings_integer(s, step_key, 1, DSP_MAX_STEPS, &step) ||
        !dsp_settings_integer(s, quota_key, 1, max_quota, &quota))
        return;
    uint64_t previous = schedule->count > 0 ? schedule->items[schedule->count - 1].from_step : 0;
    if ((uint64_t)step > previous)
        dsp_piecewise_add(schedule, step, quota);
    else
        dsp_settings_refuse(s, step_key, "steps must rise, but %" PRId64 " follows %" PRIu64, step, previous);
}

static void read_schedule(struct dsp_config *config, struct dsp_settings *s)
{
    json_t *entries = dsp_settings_value(s, SCHEDULE_KEY);
    if (entries && !json_is_array(entries))
        dsp_settings_expected(s, SCHEDULE_KEY, entries, "a list such as [{\"step\": 100, \"quota\": 512}]");
    int64_t max_quota = dsp_boundary_max_quota(config->boundary);
    for (size_t i = 0; i < json_array_size(entries); i++)
        read_schedule_entry(&config->batch_schedule, s, i, json_array_get(entries, i), max_quota);
}

static void check_step_size(struct dsp_config *config, struct dsp_settings *s, bool preview)
{
    if (config->boundary != DSP_BOUNDARY_SAMPLES || config->quota <= DSP_MAX_STEP_SAMPLES)
        return;
    DSP_AUTOFREE char *excess = dsp_format("a step of %" PRId64 " samples is past the limit of %d",
                                           config->quota, DSP_MAX_STEP_SAMPLES);
    if (preview)
        dsp_settings_warn(s, "%s: dsparamd refuses it", excess);
    else
        dsp_settings_refuse(s, dsp_settings_spelling(s, size_keys), "%s", excess);
}

/* Returns the resolved keys that stay true while the job runs, with 0 for the others. */
static struct dsp_batch_keys fixed_keys(const struct dsp_config *config, struct dsp_settings *s,
                                        struct dsp_batch_keys keys, uint32_t workers)
{
    struct dsp_batch_keys given = read_given(s);
    if (config->boundary == DSP_BOUNDARY_TOKENS)
        return (struct dsp_batch_keys){.micro_batch = given.micro_batch};
    if (any_open(s) && (given.size > 0) + (given.micro_batch > 0) + (given.accumulation > 0) < 2)
        return given;
    if (adds_up(keys, workers))
        return keys;
    int64_t round = keys.micro_batch * workers;
    if (config->boundary == DSP_BOUNDARY_SAMPLES)
        keys.accumulation = keys.size % round == 0 ? keys.size / round : 0;
    else
        keys.size = 0;
    return keys;
}

/* In a reproducible job, the micro-batch size is no cap. It only serves to work out the batch size. */
static void drop_micro_batch(struct dsp_config *config, struct dsp_settings *s)
{
    struct dsp_batch_keys given = read_given(s);
    if (config->boundary == DSP_BOUNDARY_SAMPLES && !given.size)
        dsp_settings_warn(s, "the batch size depends on the number of workers, and the result with it; "
                             "for a job that is reproducible on any number, give train_batch_size");
    else if (given.micro_batch > 0)
        dsp_settings_warn(s, "the micro-batch size has no effect: a reproducible job is cut by "
                             "dsparam.max_tokens alone");
    config->micro_batch = config->batch_keys.micro_batch = config->batch_keys.accumulation = 0;
}

/* What depends on the workers is checked as they join. */
static void read_whole_micro_batches(struct dsp_config *config, struct dsp_settings *s)
{
    const char *key = DSP_WHOLE_MICRO_BATCHES_KEY;
    if (!dsp_settings_bool(s, key, &config->whole_micro_batches) || !config->whole_micro_batches)
        return;
    if (config->streamed)
        dsp_settings_refuse(s, key, "cannot go with streams, since each worker cuts its own micro-batches");
    else if (config->reproducible)
        dsp_settings_refuse(s, key, "cannot go with dsparam.reproducible, which cuts by dsparam.max_tokens");
    else if (config->boundary == DSP_BOUNDARY_TOKENS)
        dsp_settings_refuse(
            s, key, "cannot go with " TOKENS_KEY ", under which a step may have any number of samples");
}

/* A key that is "auto" will have a value by the time that the job runs. */
static enum dsp_boundary default_boundary(const struct dsp_settings *s, bool has_tokens, bool has_size,
                                          bool streamed)
{
    if (has_tokens || json_object_get(s->open, TOKENS_KEY))
        return DSP_BOUNDARY_TOKENS;
    has_size |= is_open(s, size_keys) || is_open(s, micro_keys);
    return has_size && !streamed ? DSP_BOUNDARY_SAMPLES : DSP_BOUNDARY_MICRO_STEPS;
}

void dsp_batch_read(struct dsp_config *config, struct dsp_settings *s, uint32_t workers, bool preview,
                    bool has_offer)
{
    struct dsp_batch_keys keys = dsp_batch_resolve(s, workers);
    int64_t tokens = 0;
    dsp_settings_integer(s, TOKENS_KEY, 1, DSP_MAX_STEP_TOKENS, &tokens);
    dsp_settings_integer(s, "dsparam.max_tokens", 1, UINT32_MAX, &config->max_tokens);
    config->micro_batch = DSP_MIN(keys.micro_batch, UINT32_MAX);

    int boundary = default_boundary(s, tokens > 0, keys.size > 0, config->streamed);
    bool chosen = dsp_settings_choice(s, "dsparam.boundary", dsp_boundary_names, &boundary);
    config->boundary = boundary;
    config->boundary_is_open =
        boundary == DSP_BOUNDARY_MICRO_STEPS && !chosen && !config->streamed && !has_offer && !preview;
    switch (config->boundary) {
    case DSP_BOUNDARY_TOKENS:
        close_by_tokens(config, s, tokens);
        break;
    case DSP_BOUNDARY_SAMPLES:
        close_by_samples(config, s, keys, workers);
        break;
    case DSP_BOUNDARY_MICRO_STEPS:
        close_by_micro_steps(config, s, keys, workers, chosen || config->streamed);
        break;
    }
    if (config->boundary != DSP_BOUNDARY_TOKENS)
        ignore_if_given(config, s, TOKENS_KEY);
    check_step_size(config, s, preview);
    config->batch_keys = fixed_keys(config, s, keys, workers);
    if (config->reproducible)
        drop_micro_batch(config, s);

    read_whole_micro_batches(config, s);
    read_schedule(config, s);
    if (config->batch_schedule.count > 0 && config->boundary == DSP_BOUNDARY_MICRO_STEPS && !chosen &&
        !config->boundary_is_open)
        dsp_settings_warn(s, SCHEDULE_KEY " counts micro-steps per worker here, not samples");
}
