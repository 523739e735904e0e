#include "proto/match.h"

#include <jansson.h>

#include "common/bounds.h"

#define VERSION_KEY "transformers_version"

struct description {
    char text[200 + 24 * DSP_MAX_RANK];
};

static struct description describe(const Dsp__Manifest *manifest, size_t index)
{
    struct description out = {"missing"};
    if (index >= manifest->n_tensors)
        return out;
    const Dsp__Tensor *t = manifest->tensors[index];
    char *end = out.text + sprintf(out.text, "'%.150s' [", t->name);
    for (size_t i = 0; i < t->n_shape; i++)
        end += sprintf(end, "%s%" PRIu64, i ? ", " : "", t->shape[i]);
    sprintf(end, t->group ? "] of group %u" : "]", t->group);
    return out;
}

static bool same_tensor(const Dsp__Tensor *a, const Dsp__Tensor *b)
{
    return strcmp(a->name, b->name) == 0 && a->group == b->group && a->n_shape == b->n_shape &&
           (a->n_shape == 0 || memcmp(a->shape, b->shape, a->n_shape * sizeof *a->shape) == 0);
}

/* Versions of transformers write one config in different ways, so between them only the plain values that
 * both have are compared. The type in which a worker holds the model is its own affair. */
static enum dsp_status match_transformers_configs(json_t *job, json_t *worker, struct dsp_error *err)
{
    bool same_version = json_equal(json_object_get(job, VERSION_KEY), json_object_get(worker, VERSION_KEY));
    json_auto_t *keys = json_object();
    json_object_update(keys, job);
    json_object_update(keys, worker);
    json_object_del(keys, VERSION_KEY);
    json_object_del(keys, "dtype");
    json_object_del(keys, "torch_dtype");
    const char *key;
    json_t *unused;
    json_object_foreach(keys, key, unused) {
        const json_t *ours = json_object_get(job, key), *theirs = json_object_get(worker, key);
        bool plain = (json_is_string(ours) && json_is_string(theirs)) ||
                     (json_is_boolean(ours) && json_is_boolean(theirs));
        bool differ = json_is_number(ours) && json_is_number(theirs)
                          ? json_number_value(ours) != json_number_value(theirs)
                          : (same_version || plain) && !json_equal(ours, theirs);
        if (differ)
            return dsp_fail(err, DSP_ERR_MISMATCH, "its config.json differs from the job's in '%.100s'", key);
    }
    return DSP_OK;
}

static enum dsp_status match_configs(const char *ours, const char *theirs, struct dsp_error *err)
{
    size_t i = 0;
    for (; ours[i] == theirs[i]; i++)
        if (!ours[i])
            return DSP_OK;
    json_auto_t *job = json_loads(ours, 0, NULL);
    json_auto_t *worker = json_loads(theirs, 0, NULL);
    if (json_object_get(job, VERSION_KEY) || json_object_get(worker, VERSION_KEY))
        return match_transformers_configs(job, worker, err);
    i -= DSP_MIN(i, 20);
    return dsp_fail(err, DSP_ERR_MISMATCH, "its config.json has '%.40s' where the job's has '%.40s'",
                    theirs + i, ours + i);
}

enum dsp_status dsp_manifest_match(const Dsp__Manifest *job, const Dsp__Manifest *worker,
                                   struct dsp_error *err)
{
    if (job->update_on_workers != worker->update_on_workers || job->own_optimizer != worker->own_optimizer)
        return dsp_fail(err, DSP_ERR_MISMATCH, "the job's update is on the %s, and the worker's is not",
                        job->update_on_workers || job->own_optimizer ? "workers" : "daemons");
    size_t shared = DSP_MIN(job->n_tensors, worker->n_tensors), i = 0;
    while (i < shared && same_tensor(job->tensors[i], worker->tensors[i]))
        i++;
    if (i < DSP_MAX(job->n_tensors, worker->n_tensors))
        return dsp_fail(err, DSP_ERR_MISMATCH, "tensor %zu is %s in the job and %s in the worker", i,
                        describe(job, i).text, describe(worker, i).text);

    if (job->n_groups != worker->n_groups)
        return dsp_fail(err, DSP_ERR_MISMATCH, "the job has %zu parameter groups and the worker %zu",
                        job->n_groups, worker->n_groups);
    for (i = 0; i < job->n_groups; i++)
        if (strcmp(job->groups[i], worker->groups[i]) != 0)
            return dsp_fail(err, DSP_ERR_MISMATCH,
                            "parameter group %zu is %s in the job and %s in the worker", i, job->groups[i],
                            worker->groups[i]);

    if (job->frozen_fingerprint != worker->frozen_fingerprint)
        return dsp_fail(err, DSP_ERR_MISMATCH, "the frozen tensors differ");

    return match_configs(job->export_config, worker->export_config, err);
}
