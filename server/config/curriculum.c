#include "server/config/curriculum.h"

#include "common/bounds.h"

#define LEGACY "curriculum_learning"
#define NEWER "data_efficiency.data_sampling.curriculum_learning"
#define METRICS NEWER ".curriculum_metrics"
#define MAX_DIFFICULTY (UINT32_MAX - 1)

/* A schedule has the same keys in either place, so they are named relative to a section. */
struct key {
    char text[192];
};

static struct key key_in(const char *section, const char *name)
{
    struct key key;
    snprintf(key.text, sizeof key.text, "%.128s.%.60s", section, name);
    return key;
}

/* 1 stands in for a value that is "auto" or at fault. */
static int64_t read_required(struct dsp_settings *s, struct key key, int64_t min, int64_t max)
{
    int64_t value = 1;
    dsp_settings_require(s, key.text);
    dsp_settings_integer(s, key.text, min, max, &value);
    return value;
}

static int64_t read_item(struct dsp_settings *s, struct key list, size_t index, int64_t max)
{
    DSP_AUTOFREE char *number = dsp_format("%zu", index);
    return read_required(s, key_in(list.text, number), 0, max);
}

static size_t read_list_size(struct dsp_settings *s, struct key key)
{
    dsp_settings_require(s, key.text);
    json_t *list = dsp_settings_value(s, key.text);
    if (list && json_array_size(list) == 0)
        dsp_settings_expected(s, key.text, list, "a list of whole numbers");
    return json_array_size(list);
}

static void read_levels(struct dsp_curriculum *c, struct dsp_settings *s, const char *section)
{
    struct key levels = key_in(section, "schedule_config.difficulty");
    struct key ends = key_in(section, "schedule_config.max_step");
    size_t level_count = read_list_size(s, levels), end_count = read_list_size(s, ends);
    if (!level_count || !end_count)
        return;
    if (level_count != end_count + 1)
        dsp_settings_refuse(s, ends.text, "has %zu items, but needs one fewer than the %zu of difficulty",
                            end_count, level_count);

    /* DeepSpeed looks at the last end first, and stays at the first level that reaches the maximum. */
    int64_t last_end = read_item(s, ends, end_count - 1, DSP_MAX_STEPS), from = 1;
    bool frozen = false;
    for (size_t i = 0; i < level_count; i++) {
        int64_t level = read_item(s, levels, i, MAX_DIFFICULTY);
        int64_t end = i < end_count ? read_item(s, ends, i, DSP_MAX_STEPS) : from;
        if (i < end_count)
            end = DSP_MIN(end, last_end);
        if (frozen || end < from)
            continue;
        dsp_piecewise_add(&c->levels, from, level);
        from = end + 1;
        frozen = level >= c->max;
    }
}

static void read_curve(struct dsp_curriculum *c, struct dsp_settings *s, const char *section, bool linear)
{
    c->total_steps =
        read_required(s, key_in(section, "schedule_config.total_curriculum_step"), 1, DSP_MAX_STEPS);
    c->multiple = read_required(s, key_in(section, "schedule_config.difficulty_step"), 1, MAX_DIFFICULTY);
    c->degree = 1;
    if (linear)
        return;
    struct key degree = key_in(section, "schedule_config.root_degree");
    dsp_settings_require(s, degree.text);
    dsp_settings_real(s, degree.text, 0.1, INFINITY, &c->degree);
}

static void read_schedule(struct dsp_curriculum *c, struct dsp_settings *s, const char *section)
{
    enum { LINEAR, ROOT, DISCRETE };
    static const char *const types[] = {"fixed_linear", "fixed_root", "fixed_discrete", NULL};
    c->min = read_required(s, key_in(section, "min_difficulty"), 0, MAX_DIFFICULTY);
    c->max = read_required(s, key_in(section, "max_difficulty"), 1, MAX_DIFFICULTY);

    struct key type_key = key_in(section, "schedule_type");
    int type;
    dsp_settings_require(s, type_key.text);
    if (!dsp_settings_choice(s, type_key.text, types, &type))
        return;
    c->kind = type == DISCRETE ? DSP_CURRICULUM_DISCRETE : DSP_CURRICULUM_CURVE;
    if (type == DISCRETE)
        read_levels(c, s, section);
    else
        read_curve(c, s, section, type == LINEAR);
}

/* Anything but `name` would choose samples by a measure of difficulty, instead of cutting them short. */
static void refuse_unless(struct dsp_settings *s, struct key key, const char *name)
{
    const char *given = name;
    dsp_settings_text(s, key.text, &given);
    if (strcasecmp(given, name) != 0)
        dsp_settings_refuse(
            s, key.text, "\"%.60s\" is not supported; only \"%s\" is, which truncates samples", given, name);
}

static void read_metrics(struct dsp_curriculum *c, struct dsp_settings *s)
{
    dsp_settings_require(s, METRICS);
    json_t *metrics = dsp_settings_value(s, METRICS);
    if (!metrics)
        return;
    if (json_object_size(metrics) != 1) {
        dsp_settings_refuse(s, METRICS, "needs exactly one metric, \"seqlen_truncate\"");
        return;
    }
    const char *name = json_object_iter_key(json_object_iter(metrics));
    struct key metric = key_in(METRICS, name);
    if (strcmp(name, "seqlen_truncate") != 0 && strcmp(name, "seqlen") != 0)
        dsp_settings_refuse(s, metric.text, "this metric is not supported; only \"seqlen_truncate\" is");
    refuse_unless(s, key_in(metric.text, "difficulty_type"), "value");
    refuse_unless(s, key_in(metric.text, "clustering_type"), "single_cluster");
    read_schedule(c, s, metric.text);
}

void dsp_curriculum_read(struct dsp_curriculum *c, struct dsp_settings *s)
{
    *c = (struct dsp_curriculum){0};
    json_t *sampling = json_object_get(json_object_get(s->values, "data_efficiency"), "data_sampling");
    bool legacy = dsp_settings_switch(s, LEGACY);
    bool newer = json_is_object(sampling) && dsp_settings_switch(s, NEWER);
    if (legacy && newer) {
        dsp_settings_refuse(s, NEWER, LEGACY " is enabled too; choose one");
    } else if (legacy) {
        refuse_unless(s, key_in(LEGACY, "curriculum_type"), "seqlen");
        read_schedule(c, s, LEGACY);
    } else if (newer) {
        read_metrics(c, s);
    }
}

int64_t dsp_curriculum_difficulty(const struct dsp_curriculum *c, uint64_t step)
{
    DSP_ASSERT(c->kind != DSP_CURRICULUM_NONE);
    if (c->min >= c->max)
        return c->min; /* DeepSpeed starts at the minimum, and moves only while below the maximum. */
    if (c->kind == DSP_CURRICULUM_DISCRETE)
        return dsp_piecewise_at(&c->levels, step, c->min);

    /* The product is rounded before the sum, as in Python. A fused multiply-add could land across a whole
     * number. */
    volatile double climbed =
        pow((double)step / (double)c->total_steps, 1 / c->degree) * (double)(c->max - c->min);
    double length = floor(climbed + (double)c->min);
    double multiple = (double)c->multiple, least = ceil((double)c->min / multiple) * multiple;
    return (int64_t)fmin(fmax(length - fmod(length, multiple), least), (double)c->max);
}
