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
