/* Opening the task that a config asks for, and closing it. Each model's own file does the rest. */
#include "worker/models/task.h"

enum dsp_status dsp_task_open(const struct dsp_data_request *request, struct dsp_device *d,
                              struct dsp_task **out, struct dsp_error *err)
{
    static const char *const types[] = {"gpt2", "vit", "synthetic", NULL};
    static dsp_task_open_fn *const openers[] = {dsp_gpt2_task_open, dsp_vit_task_open,
                                                dsp_synthetic_task_open};
    struct dsp_settings *s = request->settings;
    int type = 0;
    if (!dsp_settings_choice(s, "dsparam.model.type", types, &type))
        dsp_settings_refuse(s, "dsparam.model.type",
                            "dsworker needs a model to train: \"gpt2\", \"vit\" or \"synthetic\"");
    DSP_TRY(dsp_first_fault(s, err));
    return openers[type](request, d, out, err);
}

void dsp_task_close(struct dsp_task *t)
{
    if (!t)
        return;
    dsp_catalog_free(&t->catalog);
    dsp_texts_free(&t->texts);
    free(t->init_folder);
    json_decref(t->export_files);
    free(t->export_config);
    dsp_weights_free(&t->weights);
    t->ops->close(t);
}
