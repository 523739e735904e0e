/* What the models' tasks share: the keys that all of them read, and the weights' first values. */

#include "worker/models/task.h"

char *dsp_task_init_folder(const struct dsp_data_request *request)
{
    const char *init;
    return dsp_settings_text(request->settings, "dsparam.model.init", &init) ? dsp_request_path(request, init)
                                                                             : NULL;
}

enum dsp_status dsp_task_check_keys(struct dsp_settings *s, struct dsp_error *err)
{
    dsp_settings_refuse_unknown(s, "dsparam.model");
    dsp_settings_refuse_open(s);
    return dsp_first_fault(s, err);
}

bool dsp_task_config_enables(const struct dsp_settings *s, const char *section)
{
    /* The settings reader would refuse a section that is only a switch or an "auto", so this walks the tree.
     */
    const json_t *value = s->values;
    for (const char *part = section, *end = section; *end; part = end + 1) {
        end = strchrnul(part, '.');
        DSP_AUTOFREE char *name = dsp_format("%.*s", (int)(end - part), part);
        value = json_object_get(value, name);
    }
    return dsp_settings_same(json_is_object(value) ? json_object_get(value, "enabled") : value, json_true());
}

enum dsp_dtype dsp_task_wanted_precision(const struct dsp_settings *s)
{
    if (dsp_task_config_enables(s, "bf16") || dsp_task_config_enables(s, "bfloat16"))
        return DSP_BF16;
    return dsp_task_config_enables(s, "fp16") ? DSP_F16 : DSP_F32;
}

enum dsp_dtype dsp_task_precision(const struct dsp_settings *s, const struct dsp_device *d)
{
    return d->mixes_precision ? dsp_task_wanted_precision(s) : DSP_F32;
}

enum dsp_status dsp_task_load_or_randomize(struct dsp_task *t, uint64_t seed, struct dsp_error *err)
{
    if (t->init_folder)
        return dsp_weights_load(&t->weights, t->device, t->init_folder, err);
    return dsp_weights_randomize(&t->weights, t->device, seed, err);
}
