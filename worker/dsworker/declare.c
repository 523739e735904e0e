#include "worker/dsworker/declare.h"

#include <fnmatch.h>

#include "common/log.h"
#include "proto/user_state.h"

#define NO_DECAY "dsparam.model.no_decay"

enum { GROUP_DEFAULT, GROUP_NO_DECAY };
static const char *const groups[] = {[GROUP_DEFAULT] = "{}", [GROUP_NO_DECAY] = "{\"weight_decay\": 0}"};

/* Moves the tensors that a pattern matches to their own group. A pattern that matches no tensor is an error.
 */
static void exempt_from_decay(struct dsp_settings *s, const json_t *pattern, struct dsp_tensor *tensors,
                              size_t count)
{
    if (!json_is_string(pattern)) {
        dsp_settings_expected(s, NO_DECAY, pattern, "a list of patterns, such as [\"*.bias\"]");
        return;
    }
    bool matched = false;
    for (size_t i = 0; i < count; i++) {
        if (fnmatch(json_string_value(pattern), tensors[i].name, 0) == 0) {
            tensors[i].group = GROUP_NO_DECAY;
            matched = true;
        }
    }
    if (!matched)
        dsp_settings_refuse(s, NO_DECAY,
                            "\"%s\" matches no tensor; a pattern must match a whole name, like \"%s\"",
                            json_string_value(pattern), tensors[count - 1].name);
}

/* Release the result with free(). */
static struct dsp_tensor *describe(const struct dsp_weights *weights, struct dsp_settings *s,
                                   const json_t *no_decay)
{
    struct dsp_tensor *tensors = dsp_alloc(weights->count, sizeof *tensors);
    for (size_t i = 0; i < weights->count; i++) {
        const struct dsp_named_weight *weight = &weights->items[i];
        tensors[i] = (struct dsp_tensor){.name = weight->name, .shape = weight->shape, .rank = weight->rank};
    }
    if (no_decay && !json_is_array(no_decay))
        exempt_from_decay(s, no_decay, tensors, weights->count);
    for (size_t i = 0; i < json_array_size(no_decay); i++)
        exempt_from_decay(s, json_array_get(no_decay, i), tensors, weights->count);
    return tensors;
}

static enum dsp_status set_export_files(struct dsp_worker *w, json_t *files, struct dsp_error *err)
{
    const char *name;
    json_t *content;
    json_object_foreach(files, name, content) {
        DSP_AUTOFREE char *blob = dsp_format(DSP_EXPORT_FILE_PREFIX "%s", name);
        struct dsp_state state = {sizeof state, blob, json_string_value(content),
                                  .byte_count = json_string_length(content)};
        DSP_TRY(dsp_worker_set_state(w, &state, err));
    }
    return DSP_OK;
}

static enum dsp_status declare(struct dsp_worker *w, struct dsp_task *task, const struct dsp_tensor *tensors,
                               struct dsp_error *err)
{
    struct dsp_model model = {
        .size = sizeof model,
        .tensors = tensors,
        .tensor_count = task->weights.count,
        .tensor_size = sizeof *tensors,
        .groups = groups,
        .export_config = task->export_config,
        .gpu = task->on_host ? 0 : task->device->gpu,
    };
    for (size_t i = 0; i < model.tensor_count; i++)
        model.group_count = DSP_MAX(model.group_count, tensors[i].group + 1);
    DSP_TRY(dsp_worker_declare(w, &model, err));

    for (size_t i = 0; i < model.tensor_count; i++)
        *task->weights.items[i].slot =
            (struct dsp_weight){dsp_worker_parameters(w, i), dsp_worker_gradient(w, i)};
    return set_export_files(w, task->export_files, err);
}

static void note_precision(const struct dsp_settings *s, const struct dsp_device *d)
{
    enum dsp_dtype wanted = dsp_task_wanted_precision(s);
    if (wanted == DSP_F32)
        return;
    if (d->mixes_precision)
        dsp_log("matrix products take %s, and are summed in fp32", dsp_dtype_name(wanted));
    else
        dsp_log("%s is enabled, but on this device dsworker computes in fp32", dsp_dtype_name(wanted));
}

enum dsp_status dsp_declare_task(struct dsp_worker *w, const char *stream, struct dsp_device *d,
                                 struct dsp_task **out, struct dsp_error *err)
{
    const struct dsp_job *job = dsp_worker_job(w);
    json_auto_t *values = json_loads(job->config, 0, NULL);
    json_auto_t *places = json_loads(job->places, 0, NULL);
    struct dsp_settings s;
    dsp_settings_init(&s, values, places);
    note_precision(&s, d);

    const json_t *no_decay = dsp_settings_value(&s, NO_DECAY);
    struct dsp_data_request request = {&s, job->directory, stream,
                                       job->data_root  ? DSP_DATA_UNDER_ROOT
                                       : job->is_guest ? DSP_DATA_AS_NAMED_OR_HERE
                                                       : DSP_DATA_AS_NAMED};
    enum dsp_status status = dsp_task_open(&request, d, out, err);
    if (status == DSP_ERR_INPUT && request.place == DSP_DATA_AS_NAMED_OR_HERE &&
        strstr(err->text, strerror(ENOENT)))
        dsp_error_set(err, status, "%s; a guest needs its own copy, in this folder or under --data-root",
                      err->text);
    DSP_AUTOFREE struct dsp_tensor *tensors =
        status == DSP_OK ? describe(&(*out)->weights, &s, no_decay) : NULL;
    DSP_TRY(dsp_settings_finish(&s, err));
    return status == DSP_OK ? declare(w, *out, tensors, err) : status;
}
