#include "server/head/whole_batches.h"

#include "common/bounds.h"

#define KEY DSP_WHOLE_MICRO_BATCHES_KEY

static enum dsp_status check_quota(const struct dsp_config *config, int64_t size, const char *what,
                                   int64_t quota, struct dsp_error *err)
{
    if (config->boundary != DSP_BOUNDARY_SAMPLES || quota % size == 0)
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_INPUT,
                    KEY " needs a step of whole micro-batches, but %s is %" PRId64
                        " and micro_batch is %" PRId64,
                    what, quota, size);
}

enum dsp_status dsp_whole_batches_check_quota(const struct dsp_config *config, const char *what,
                                              int64_t quota, struct dsp_error *err)
{
    return config->whole_micro_batches ? check_quota(config, config->micro_batch, what, quota, err) : DSP_OK;
}

static enum dsp_status check_quotas_from(const struct dsp_config *config, int64_t size, const char *what,
                                         const struct dsp_piecewise *quotas, int64_t initial, uint64_t step,
                                         struct dsp_error *err)
{
    DSP_TRY(check_quota(config, size, what, dsp_piecewise_at(quotas, step, initial), err));
    for (size_t i = 0; i < quotas->count; i++)
        if (quotas->items[i].from_step > step)
            DSP_TRY(check_quota(config, size, what, quotas->items[i].value, err));
    return DSP_OK;
}

static enum dsp_status check_unshrunk(const Dsp__Join *join, struct dsp_error *err)
{
    if (!join->has_shrunk)
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_MISMATCH,
                    KEY " allows no smaller micro-batch, and this worker has run out of memory; lower "
                        "micro_batch on every worker");
}

/* Any samples may meet in a micro-batch, so there must be room for that many of the longest. */
static enum dsp_status check_room(const struct dsp_spec *spec, int64_t size, const Dsp__Join *join,
                                  struct dsp_error *err)
{
    uint64_t cap = join->max_tokens ? join->max_tokens : (uint64_t)spec->config.max_tokens;
    uint32_t longest = DSP_MIN(spec->longest, dsp_config_max_length(&spec->config, DSP_MAX_STEPS));
    cap = cap ? cap : UINT32_MAX;
    if (cap >= (uint64_t)size * longest)
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_MISMATCH,
                    KEY " needs room for %" PRId64
                        " samples of length %u, but this worker's max_tokens is %" PRIu64,
                    size, longest, cap);
}

enum dsp_status dsp_whole_batches_begin(struct dsp_spec *spec, const Dsp__Join *first, uint64_t step,
                                        struct dsp_error *err)
{
    struct dsp_config *c = &spec->config;
    if (!c->whole_micro_batches)
        return DSP_OK;
    DSP_TRY(check_unshrunk(first, err));
    int64_t size = first->micro_batch ? first->micro_batch : c->micro_batch;
    if (size == 0 || size > DSP_MAX_LEASE_SAMPLES)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            KEY " needs a micro_batch from 1 to %d, from the worker or as train_micro_batch_size_per_gpu",
            DSP_MAX_LEASE_SAMPLES);
    const char *configured =
        c->batch_schedule.count ? "a quota of dsparam.batch_schedule, or the first," : "train_batch_size";
    DSP_TRY(check_quotas_from(c, size, configured, &c->batch_schedule, c->quota, step, err));
    DSP_TRY(check_quotas_from(c, size, "the quota that an operator has set", &c->set_quotas, 0, step, err));
    DSP_TRY(check_room(spec, size, first, err));
    c->micro_batch = size;
    return DSP_OK;
}

enum dsp_status dsp_whole_batches_check_worker(const struct dsp_spec *spec, const Dsp__Join *join,
                                               struct dsp_error *err)
{
    int64_t size = spec->config.micro_batch;
    if (!spec->config.whole_micro_batches)
        return DSP_OK;
    DSP_TRY(check_unshrunk(join, err));
    if (join->micro_batch && join->micro_batch != size)
        return dsp_fail(err, DSP_ERR_MISMATCH,
                        KEY " needs every worker's micro_batch to be the job's, %" PRId64
                            ", but this one's is %u",
                        size, join->micro_batch);
    return check_room(spec, size, join, err);
}
