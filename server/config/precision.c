#include "server/config/precision.h"

#include <float.h>

#include "server/config/unknown_keys.h"

#define SCALE_KEY "fp16.loss_scale"

static enum dsp_dtype read_type(struct dsp_settings *s, const char *key)
{
    static const struct {
        const char *name;
        enum dsp_dtype type;
    } spellings[] = {
        {"fp32", DSP_F32},  {"float32", DSP_F32},   {"fp16", DSP_F16},   {"float16", DSP_F16},
        {"bf16", DSP_BF16}, {"bfloat16", DSP_BF16}, {"bfp16", DSP_BF16},
    };
    const char *name;
    if (!dsp_settings_text(s, key, &name))
        return DSP_F32;
    for (size_t i = 0; i < DSP_COUNT_OF(spellings); i++)
        if (strcasecmp(name, spellings[i].name) == 0)
            return spellings[i].type;
    dsp_settings_expected(s, key, dsp_settings_value(s, key), "\"fp32\", \"fp16\" or \"bf16\"");
    return DSP_F32;
}

static enum dsp_dtype read_precision(struct dsp_settings *s)
{
    dsp_settings_allow_auto(s, "fp16");
    bool fp16 = dsp_settings_switch(s, "fp16");
    bool bf16 = dsp_settings_switch(s, "bf16"), bfloat16 = dsp_settings_switch(s, "bfloat16");
    if (bfloat16 && !bf16 && dsp_settings_value(s, "bf16"))
        dsp_settings_refuse(s, "bfloat16", "contradicts bf16, which is the same setting");
    if (fp16 && (bf16 || bfloat16))
        dsp_settings_refuse(s, bf16 ? "bf16" : "bfloat16", "fp16 is enabled too; choose one");
    return fp16 ? DSP_F16 : bf16 || bfloat16 ? DSP_BF16 : DSP_F32;
}

static const struct dsp_loss_scale default_scale = {
    .scale = 0x1p16, .window = 1000, .hysteresis = 2, .min_scale = 1};

/* Workers multiply in fp32, which bounds every scale. */
static struct dsp_loss_scale read_dynamic_scale(struct dsp_settings *s)
{
    struct dsp_loss_scale ls = default_scale;
    int64_t power;
    if (dsp_settings_integer(s, "fp16.initial_scale_power", FLT_MIN_EXP - 1, FLT_MAX_EXP - 1, &power))
        ls.scale = ldexp(1, (int)power);
    dsp_settings_integer(s, "fp16.loss_scale_window", 1, INT64_MAX, &ls.window);
    dsp_settings_integer(s, "fp16.hysteresis", 0, INT64_MAX, &ls.hysteresis);
    dsp_settings_bool(s, "fp16.consecutive_hysteresis", &ls.consecutive);
    dsp_settings_real(s, "fp16.min_loss_scale", FLT_MIN, FLT_MAX, &ls.min_scale);
    return ls;
}

static void ignore_dynamic_keys(struct dsp_settings *s, const char *reason)
{
    static const char *const keys[] = {"fp16.initial_scale_power", "fp16.loss_scale_window",
                                       "fp16.hysteresis", "fp16.consecutive_hysteresis",
                                       "fp16.min_loss_scale"};
    for (size_t i = 0; i < DSP_COUNT_OF(keys); i++)
        dsp_settings_ignore(s, keys[i], reason);
}

static struct dsp_loss_scale read_loss_scale(struct dsp_settings *s, bool enabled)
{
    if (!json_is_object(dsp_settings_value(s, "fp16")))
        return enabled ? default_scale : (struct dsp_loss_scale){0};
    if (!enabled) {
        dsp_settings_ignore(s, SCALE_KEY, DSP_FEATURE_IS_OFF);
        ignore_dynamic_keys(s, DSP_FEATURE_IS_OFF);
        return (struct dsp_loss_scale){0};
    }
    double scale = 0;
    dsp_settings_real(s, SCALE_KEY, 0, FLT_MAX, &scale);
    if (scale == 0)
        return read_dynamic_scale(s);
    ignore_dynamic_keys(s, "the loss scale is static");
    return (struct dsp_loss_scale){.scale = scale};
}

/* Users often rename an fp16 section to bf16, and leave its loss-scale keys in it. */
static void refuse_fp16_keys(struct dsp_settings *s, const char *section)
{
    const char *name;
    json_t *unused;
    json_object_foreach(json_object_get(s->values, section), name, unused) {
        if (!strstr(name, "scale") && !strstr(name, "hysteresis") && strcmp(name, "auto_cast") != 0)
            continue;
        DSP_AUTOFREE char *key = dsp_format("%s.%s", section, name);
        dsp_settings_refuse(s, key, "as in DeepSpeed, this key is for fp16 only; remove it");
    }
}

void dsp_precision_read(struct dsp_config *config, struct dsp_settings *s)
{
    config->precision = read_precision(s);
    refuse_fp16_keys(s, "bf16");
    refuse_fp16_keys(s, "bfloat16");
    config->loss_scale = read_loss_scale(s, config->precision == DSP_F16);
    config->push_type = read_type(s, "communication_data_type");
    config->broadcast_type = read_type(s, "dsparam.broadcast_data_type");
}
