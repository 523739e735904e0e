#include "proto/metrics.h"

#include "common/bounds.h"
#include "common/text.h"

enum dsp_status dsp_metrics_add(Dsp__Metrics *m, const char *name, double value, struct dsp_error *err)
{
    if (!name || !name[0] || strlen(name) > DSP_METRIC_NAME_LIMIT || !dsp_text_is_plain(name))
        return dsp_fail(err, DSP_ERR_INPUT, "a metric's name is 1 to %d bytes of plain text, not '%.200s'",
                        DSP_METRIC_NAME_LIMIT, name ? name : "");
    size_t i = 0;
    while (i < m->n_items && strcmp(m->items[i]->name, name) != 0)
        i++;
    if (i == DSP_MAX_METRICS)
        return dsp_fail(err, DSP_ERR_INPUT, "the metric '%s' is one too many: a step has up to %d", name,
                        DSP_MAX_METRICS);
    if (!m->items)
        m->items = dsp_alloc(DSP_MAX_METRICS, sizeof(Dsp__Metric *));
    if (i == m->n_items)
        m->items[m->n_items++] = dsp_message_copy(&(Dsp__Metric){DSP_MESSAGE(metric), .name = (char *)name});
    m->items[i]->sum += value;
    return DSP_OK;
}

void dsp_metrics_clear(Dsp__Metrics *m)
{
    for (size_t i = 0; i < m->n_items; i++)
        dsp_message_free(m->items[i]);
    free(m->items);
    *m = (Dsp__Metrics)DSP__METRICS__INIT;
}
