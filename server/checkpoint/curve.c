#include "server/checkpoint/curve.h"

#include "common/bounds.h"

static void halve(struct dsp_curve *c)
{
    struct dsp_curve_point *p = c->points;
    for (size_t i = 0; i < DSP_CURVE_POINTS / 2; i++)
        p[i] = (struct dsp_curve_point){p[2 * i].sum + p[2 * i + 1].sum, p[2 * i].count + p[2 * i + 1].count};
    memset(p + DSP_CURVE_POINTS / 2, 0, sizeof c->points / 2);
    c->doublings++;
}

void dsp_curve_add(struct dsp_curve *c, uint64_t first, uint64_t last, double value)
{
    for (uint64_t step = first; step <= last && isfinite(value); step++) {
        while ((step - 1) >> c->doublings >= DSP_CURVE_POINTS)
            halve(c);
        struct dsp_curve_point *p = &c->points[(step - 1) >> c->doublings];
        p->sum += value;
        p->count++;
    }
}

json_t *dsp_curve_encode(const struct dsp_curve *c)
{
    size_t count = DSP_CURVE_POINTS;
    while (count > 0 && c->points[count - 1].count == 0)
        count--;
    json_t *means = json_array();
    for (const struct dsp_curve_point *p = c->points; p < c->points + count; p++)
        json_array_append_new(means,
                              p->count > 0 && isfinite(p->sum) ? json_real(p->sum / p->count) : json_null());
    return json_pack("{sI so}", "stride", (json_int_t)1 << c->doublings, "means", means);
}

struct dsp_curve dsp_curve_decode(const json_t *value)
{
    struct dsp_curve c = {0};
    json_int_t stride = json_integer_value(json_object_get(value, "stride"));
    while ((json_int_t)1 << c.doublings < DSP_MIN(stride, DSP_MAX_STEPS))
        c.doublings++;
    for (size_t i = 0; i < DSP_CURVE_POINTS; i++) {
        const json_t *mean = json_array_get(json_object_get(value, "means"), i);
        double count = ldexp(1, (int)c.doublings);
        if (json_is_number(mean) && isfinite(count * json_number_value(mean)))
            c.points[i] = (struct dsp_curve_point){count * json_number_value(mean), count};
    }
    return c;
}
