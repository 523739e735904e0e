#include "common/group_options.h"

#define FIELD(name) offsetof(struct dsp_optimizer, name)

/* Each is a number from 0 up to, and not including, its limit. The only other option is "nesterov". */
static const struct number {
    const char *key;
    size_t offset;
    double limit;
} numbers[] = {
    {"lr", FIELD(lr), INFINITY},
    {"weight_decay", FIELD(weight_decay), INFINITY},
    {"momentum", FIELD(momentum), INFINITY},
    {"dampening", FIELD(dampening), INFINITY},
    {"beta1", FIELD(beta1), 1},
    {"beta2", FIELD(beta2), 1},
    {"eps", FIELD(epsilon), INFINITY},
    {"lr_decay", FIELD(lr_decay), INFINITY},
};

static enum dsp_status check_option(const char *key, const json_t *value, struct dsp_error *err)
{
    if (strcmp(key, "nesterov") == 0)
        return json_is_boolean(value) ? DSP_OK
                                      : dsp_fail(err, DSP_ERR_INPUT, "nesterov must be true or false");
    for (const struct number *n = numbers; n < numbers + DSP_COUNT_OF(numbers); n++) {
        if (strcmp(key, n->key) != 0)
            continue;
        if (json_is_number(value) && json_number_value(value) >= 0 && json_number_value(value) < n->limit)
            return DSP_OK;
        return dsp_fail(err, DSP_ERR_INPUT, "%s must be a number of 0 or more%s", key,
                        isinf(n->limit) ? "" : ", and below 1");
    }
    return dsp_fail(err, DSP_ERR_INPUT, "'%.60s' is not an option that can change", key);
}

enum dsp_status dsp_group_options_check(json_t *options, size_t group_count, struct dsp_error *err)
{
    bool fit = json_is_array(options) && json_array_size(options) == group_count;
    for (size_t i = 0; fit && i < group_count; i++)
        fit = json_is_object(json_array_get(options, i));
    if (!fit)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "the options must be a JSON list with an object for each parameter group (there are %zu)",
            group_count);
    for (size_t i = 0; i < group_count; i++) {
        const char *key;
        json_t *value;
        json_object_foreach(json_array_get(options, i), key, value)
            if (check_option(key, value, err) != DSP_OK)
                return dsp_wrap(err, "parameter group %zu", i);
    }
    return DSP_OK;
}

void dsp_group_options_apply(const json_t *options, size_t group, struct dsp_optimizer *o)
{
    const json_t *own = json_array_get(options, group), *value;
    for (const struct number *n = numbers; n < numbers + DSP_COUNT_OF(numbers); n++)
        if ((value = json_object_get(own, n->key)))
            memcpy((char *)o + n->offset, &(double){json_number_value(value)}, sizeof(double));
    if ((value = json_object_get(own, "nesterov")))
        o->nesterov = json_is_true(value);
}
