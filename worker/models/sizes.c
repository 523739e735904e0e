#include "worker/models/sizes.h"

#include "common/bounds.h"
#include "common/file.h"
#include "common/text.h"

#define MAX_LAYERS 4096
#define MAX_WIDTH (1 << 20)

const char *dsp_sizes_key(struct dsp_sizes *r, const char *name)
{
    snprintf(r->key, sizeof r->key, "%s%s", r->prefix, name);
    return r->key;
}

const char *dsp_sizes_either(struct dsp_sizes *r, const char *own, const char *general)
{
    DSP_AUTOFREE char *own_key = dsp_strdup(dsp_sizes_key(r, own));
    const char *const keys[] = {own_key, dsp_sizes_key(r, general), NULL};
    return dsp_settings_spelling(r->settings, keys) == own_key ? own : general;
}

void dsp_sizes_read(struct dsp_sizes *r, const char *name, int64_t max, size_t *size)
{
    int64_t value;
    if (!dsp_settings_integer(r->settings, dsp_sizes_key(r, name), 1, max, &value))
        return;
    if (r->from_init && (size_t)value != *size)
        dsp_settings_refuse(r->settings, r->key, "is %zu, but the model in \"init\" has %zu", (size_t)value,
                            *size);
    *size = (size_t)value;
}

static void read_real(struct dsp_sizes *r, const char *name, double min, double max, float *real)
{
    double value;
    if (!dsp_settings_real(r->settings, dsp_sizes_key(r, name), min, max, &value))
        return;
    if (r->from_init && (float)value != *real)
        dsp_settings_refuse(r->settings, r->key, "is %g, but the model in \"init\" has %g", value, *real);
    *real = (float)value;
}

static void check_blocks(struct dsp_sizes *r, const struct dsp_transformer_config *b, uint64_t other_rows)
{
    uint64_t in_matrices = b->width * (other_rows + b->layers * (4 * b->width + 2 * b->inner));
    if (b->width % b->heads != 0)
        dsp_settings_refuse(r->settings, dsp_sizes_key(r, "n_head"),
                            "%zu does not divide n_embd, which is %zu", b->heads, b->width);
    else if (b->width / b->heads > DSP_MAX_HEAD_WIDTH)
        dsp_settings_refuse(r->settings, dsp_sizes_key(r, "n_head"),
                            "n_embd / n_head is %zu; the limit is %d", b->width / b->heads,
                            DSP_MAX_HEAD_WIDTH);
    else if (in_matrices > DSP_MAX_PARAMETERS)
        dsp_settings_refuse(
            r->settings, dsp_sizes_key(r, "n_embd"), "these sizes make %s parameters; the limit is %s",
            dsp_text_count((double)in_matrices).text, dsp_text_count(DSP_MAX_PARAMETERS).text);
}

void dsp_sizes_read_blocks(struct dsp_sizes *r, struct dsp_transformer_config *b, uint64_t other_rows)
{
    dsp_sizes_read(r, dsp_sizes_either(r, "n_layer", "num_hidden_layers"), MAX_LAYERS, &b->layers);
    dsp_sizes_read(r, dsp_sizes_either(r, "n_embd", "hidden_size"), MAX_WIDTH, &b->width);
    dsp_sizes_read(r, dsp_sizes_either(r, "n_head", "num_attention_heads"), MAX_WIDTH, &b->heads);
    dsp_sizes_read(r, dsp_sizes_either(r, "n_inner", "intermediate_size"), 4 * MAX_WIDTH, &b->inner);
    if (b->inner == 0)
        b->inner = 4 * b->width;
    read_real(r, "layer_norm_epsilon", 0, 1, &b->epsilon);
    read_real(r, "initializer_range", 0, 100, &b->deviation);
    check_blocks(r, b, other_rows);
}

/* The names of many classes can make it far larger than a job's config. */
static enum dsp_status load_document(const char *path, json_t **out, struct dsp_error *err)
{
    DSP_AUTOFREE char *text = NULL;
    size_t size;
    DSP_TRY(dsp_file_read(path, 64 * DSP_MAX_CONFIG_BYTES, &text, &size, err));
    json_error_t fault;
    *out = json_loadb(text, size, JSON_REJECT_DUPLICATES, &fault);
    if (!*out)
        return dsp_fail(err, DSP_ERR_INPUT, "%s:%d:%d: %s", path, fault.line, fault.column, fault.text);
    return json_is_object(*out) ? DSP_OK : dsp_fail(err, DSP_ERR_INPUT, "%s: expected a JSON object", path);
}

enum dsp_status dsp_sizes_load(const char *folder, const char *model_type, dsp_sizes_read_fn *read,
                               void *config, json_t **document, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/config.json", folder);
    DSP_TRY(load_document(path, document, err));
    struct dsp_settings s;
    dsp_settings_init(&s, *document, NULL);
    dsp_settings_choice(&s, "model_type", (const char *const[]){model_type, NULL}, &(int){0});
    read(&(struct dsp_sizes){.settings = &s, .prefix = ""}, config);
    return dsp_settings_finish(&s, err) == DSP_OK ? DSP_OK : dsp_wrap(err, "%s", path);
}

json_t *dsp_sizes_read_job(struct dsp_settings *s, const char *init_folder, const char *model_type,
                           dsp_sizes_read_fn *read, void *config)
{
    json_t *document = NULL;
    struct dsp_error err;
    if (init_folder && dsp_sizes_load(init_folder, model_type, read, config, &document, &err) != DSP_OK)
        dsp_settings_refuse(s, "dsparam.model.init", "%s", err.text);

    static const char *const dropouts[] = {"dropout", "embd_pdrop", "attn_pdrop", "resid_pdrop"};
    struct dsp_sizes r = {.settings = s, .prefix = "dsparam.model.", .from_init = init_folder != NULL};
    for (size_t i = 0; i < DSP_COUNT_OF(dropouts); i++) {
        double rate;
        if (dsp_settings_real(s, dsp_sizes_key(&r, dropouts[i]), 0, 1, &rate) && rate != 0)
            dsp_settings_refuse(s, r.key, "dropout is not implemented; set it to 0 or leave it out");
    }
    read(&r, config);
    return document;
}

char *dsp_sizes_export(json_t *document, const struct dsp_transformer_config *b)
{
    json_object_set_new(document, "n_layer", json_integer((json_int_t)b->layers));
    json_object_set_new(document, "n_embd", json_integer((json_int_t)b->width));
    json_object_set_new(document, "n_head", json_integer((json_int_t)b->heads));
    json_object_set_new(document, "n_inner", json_integer((json_int_t)b->inner));
    json_object_set_new(document, "layer_norm_epsilon", json_real(b->epsilon));
    json_object_set_new(document, "initializer_range", json_real(b->deviation));

    /* Seven digits show a float as it was typed. */
    char *text = json_dumps(document, JSON_INDENT(2) | JSON_REAL_PRECISION(7));
    DSP_ASSERT(text);
    json_decref(document);
    return text;
}
