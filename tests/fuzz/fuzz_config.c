/* The input's parts are a config file, the first worker's offer, a parameter group, and any --set. */
#include "common/bounds.h"
#include "server/config/config.h"
#include "tests/fuzz/fuzz.h"

#define MAX_OVERRIDES 8

static json_t *object_of(struct fuzz_input part)
{
    json_t *value = json_loadb((const char *)part.bytes, part.size, 0, NULL);
    return value ? value : json_object();
}

/* The ledger and the shard take all this on trust. */
static void check_runnable(const struct dsp_config *c)
{
    static const uint64_t steps[] = {1, 2, 3, 100, 5000, DSP_MAX_STEPS};
    DSP_ASSERT(c->max_steps > 0 || c->epochs > 0);
    for (size_t i = 0; i < DSP_COUNT_OF(steps); i++) {
        int64_t quota = dsp_config_quota(c, steps[i]);
        DSP_ASSERT(quota > 0 && (c->boundary == DSP_BOUNDARY_TOKENS || quota <= DSP_MAX_STEP_SAMPLES));
        DSP_ASSERT(dsp_config_max_length(c, steps[i]) > 0);
        struct dsp_optimizer optimizer = dsp_schedule_at(&c->schedule, &c->optimizer, steps[i]);
        DSP_ASSERT(!(optimizer.lr < 0));
        dsp_optimizer_rule(&optimizer, steps[i]);
    }
    struct dsp_loss_scale scale = c->loss_scale;
    for (unsigned step = 0; step < 8; step++)
        dsp_loss_scale_update(&scale, step < 4);
}

static void found(enum dsp_config_purpose purpose, const struct dsp_config_source *source, json_t *offer,
                  json_t *group, uint32_t workers)
{
    struct dsp_config config;
    struct dsp_error err = {0};
    if (!fuzz_ok(dsp_config_read(&config, source, purpose, offer, workers, &err), &err))
        return;
    check_runnable(&config);
    fuzz_ok(dsp_config_group(&config, group, &(struct dsp_optimizer){0}, &err), &err);
    dsp_config_free(&config);
}

static void read_each_way(const struct dsp_config_source *source, json_t *offer, json_t *group,
                          uint32_t workers)
{
    struct dsp_config config;
    struct dsp_error err = {0};
    json_t *before = json_deep_copy(source->values);
    bool starts = fuzz_ok(dsp_config_read(&config, source, DSP_CONFIG_LEASED, NULL, workers, &err), &err);
    if (starts) {
        dsp_config_free(&config);
        found(DSP_CONFIG_LEASED, source, offer, group, workers);
        found(DSP_CONFIG_STREAMED, source, offer, group, workers);
    }
    if (fuzz_ok(dsp_config_read(&config, source, DSP_CONFIG_PREVIEW, NULL, workers, &err), &err))
        dsp_config_free(&config);
    else
        DSP_ASSERT(!starts);

    /* If the first worker is lost, the next must find the source as it was. */
    DSP_ASSERT(json_equal(before, source->values));
    json_decref(before);
}

void fuzz(struct fuzz_input in)
{
    static const uint32_t worker_counts[] = {1, 2, 3, DSP_MAX_WORKERS};
    uint32_t workers = FUZZ_PICK(&in, worker_counts);
    struct fuzz_path path = fuzz_write("job.json", fuzz_part(&in));
    json_t *offer = object_of(fuzz_part(&in)), *group = object_of(fuzz_part(&in));
    char *overrides[MAX_OVERRIDES];
    size_t count = 0;
    while (in.size > 0 && count < MAX_OVERRIDES)
        overrides[count++] = fuzz_text(fuzz_part(&in));

    struct dsp_config_source source;
    struct dsp_error err = {0};
    if (fuzz_ok(dsp_config_load(&source, path.text, (const char *const *)overrides, count, &err), &err)) {
        read_each_way(&source, offer, group, workers);
        dsp_config_source_free(&source);
    }
    while (count > 0)
        free(overrides[--count]);
    json_decref(group);
    json_decref(offer);
}
