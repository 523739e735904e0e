#include "worker/models/vit_config.h"

#include "worker/models/sizes.h"

/* Not "vit": Hugging Face's model of that name has other tensors, and would load ours as random weights. */
#define MODEL_TYPE "dsparam-vit"
#define MAX_PATCH_SIZE 1024

struct target {
    struct dsp_vit_config *config;
    json_t *classes;
};

static void read_architecture(struct dsp_sizes *r, void *target)
{
    const struct target *t = target;
    struct dsp_vit_config *c = t->config;
    dsp_sizes_read(r, "patch_size", MAX_PATCH_SIZE, &c->patch_size);
    dsp_sizes_read(r, "num_channels", 3, &c->channels);
    if (c->channels == 2)
        dsp_settings_refuse(r->settings, r->key, "is 1 for grey or 3 for colour");
    dsp_sizes_read_blocks(r, &c->blocks, dsp_vit_patch_values(c));
    if (c->blocks.width % 4 != 0)
        dsp_settings_refuse(r->settings, dsp_sizes_key(r, "n_embd"),
                            "is %zu, but a vit's positions need a multiple of 4", c->blocks.width);
    if (*r->prefix) /* Only a folder lists its classes. A job's come from its data. */
        return;

    const json_t *names = dsp_settings_value(r->settings, "classes");
    for (size_t i = 0; i < json_array_size(names); i++)
        json_object_set_new(t->classes, json_string_value(json_array_get(names, i)),
                            json_integer((json_int_t)i));
    if (json_array_size(names) < 2 || json_object_size(t->classes) != json_array_size(names))
        dsp_settings_refuse(r->settings, "classes", "expected a list of two or more different names");
}

void dsp_vit_config_read(struct dsp_vit_config *c, struct dsp_settings *s, const char *init_folder,
                         json_t *classes)
{
    *c = (struct dsp_vit_config){.blocks = {DSP_DEFAULT_BLOCKS}, .patch_size = 16, .channels = 3};
    struct target target = {c, classes};
    json_decref(dsp_sizes_read_job(s, init_folder, MODEL_TYPE, read_architecture, &target));
}

char *dsp_vit_config_export(const struct dsp_vit_config *c, json_t *classes)
{
    json_t *names = json_array(), *label;
    const char *name;
    json_object_foreach(classes, name, label)
        json_array_append_new(names, json_string(name));
    json_t *document = json_pack("{s:s, s:o, s:i, s:i}", "model_type", MODEL_TYPE, "classes", names,
                                 "patch_size", (int)c->patch_size, "num_channels", (int)c->channels);
    return dsp_sizes_export(document, &c->blocks);
}
