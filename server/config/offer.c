#include "server/config/offer.h"

static json_t *complete(struct dsp_settings *s, const char *key, json_t *given, json_t *offered);

static void complete_object(struct dsp_settings *s, const char *section, json_t *given, json_t *offered)
{
    const char *name;
    json_t *value;
    json_object_foreach(offered, name, value) {
        DSP_AUTOFREE char *key = dsp_format("%s%s%s", section, *section ? "." : "", name);
        json_t *filling = complete(s, key, json_object_get(given, name), value);
        if (filling)
            json_object_set_new(given, name, filling);
    }
}

static void complete_list(struct dsp_settings *s, const char *list, json_t *given, json_t *offered)
{
    for (size_t i = 0; i < json_array_size(given); i++) {
        DSP_AUTOFREE char *key = dsp_format("%s.%zu", list, i);
        json_t *filling = complete(s, key, json_array_get(given, i), json_array_get(offered, i));
        if (filling)
            json_array_set_new(given, i, filling);
    }
}

/* Returns a new value to replace `given`, or NULL to keep it. */
static json_t *complete(struct dsp_settings *s, const char *key, json_t *given, json_t *offered)
{
    if (dsp_settings_is_unset(offered))
        return NULL;
    if (dsp_settings_is_unset(given)) {
        json_object_set_new(s->places, key, json_string("the first worker's offer"));
        return json_deep_copy(offered);
    }

    if (json_is_object(given) && json_is_object(offered)) {
        complete_object(s, key, given, offered);
    } else if (json_array_size(given) > 0 && json_array_size(given) == json_array_size(offered)) {
        complete_list(s, key, given, offered);
    } else if (!dsp_settings_same(given, offered)) {
        DSP_AUTOFREE char *shown = json_dumps(offered, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        dsp_settings_refuse(s, key, "the first worker has %.100s; make them agree, or write \"auto\" here",
                            shown);
    }
    return NULL;
}

void dsp_offer_apply(struct dsp_settings *s, json_t *offer)
{
    complete_object(s, "", s->values, offer);
}

/* Defaults. */

static bool has_key(json_t *tree, const char *key)
{
    struct dsp_settings s;
    dsp_settings_init(&s, tree, NULL);
    bool has = dsp_settings_value(&s, key);
    dsp_settings_finish(&s, &(struct dsp_error){0});
    return has;
}

static bool says_what_a_step_is(json_t *tree)
{
    return has_key(tree, "train_batch_size") || has_key(tree, "batch.train_batch_size") ||
           has_key(tree, "dsparam.train_batch_tokens");
}

static enum dsp_status add_default(json_t *offer, json_t *config, bool has_step, const char *section,
                                   const char *name, json_t *value, struct dsp_error *err)
{
    static const struct {
        const char *key;
        bool sizes_step;
    } allowed[] = {
        {"train_batch_size", true},   {"dsparam.train_batch_tokens", true},
        {"dsparam.boundary", true},   {"dsparam.epochs", false},
        {"dsparam.max_steps", false}, {"dsparam.whole_micro_batches", false},
    };
    DSP_AUTOFREE char *key = section ? dsp_format("%s.%s", section, name) : dsp_strdup(name);
    size_t i = 0;
    while (i < DSP_COUNT_OF(allowed) && strcmp(allowed[i].key, key) != 0)
        i++;
    if (i == DSP_COUNT_OF(allowed))
        return dsp_fail(err, DSP_ERR_INPUT, "%.100s cannot be among a worker's config defaults; offer it",
                        key);
    json_auto_t *one = section ? json_pack("{s{sO}}", section, name, value) : json_pack("{sO}", name, value);
    if (!has_key(config, key) && !has_key(offer, key) && !(allowed[i].sizes_step && has_step))
        json_object_update_recursive(offer, one);
    return DSP_OK;
}

enum dsp_status dsp_offer_add_defaults(json_t *offer, json_t *config, json_t *defaults, struct dsp_error *err)
{
    bool has_step = says_what_a_step_is(config) || says_what_a_step_is(offer);
    const char *name, *inner_name;
    json_t *value, *inner_value;
    json_object_foreach(defaults, name, value) {
        if (!json_is_object(value))
            DSP_TRY(add_default(offer, config, has_step, NULL, name, value, err));
        json_object_foreach(value, inner_name, inner_value)
            DSP_TRY(add_default(offer, config, has_step, name, inner_name, inner_value, err));
    }
    return DSP_OK;
}
