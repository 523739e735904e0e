/* Two copies that are made of a device's other operations. */
#pragma once

#include "common/device.h"

/* An upload of `count` values of `type`, which become fp32. Those of 16 bits are widened on the device. */
static inline void dsp_device_upload_from(struct dsp_device *d, float *to, const void *host,
                                          enum dsp_dtype type, size_t count)
{
    struct dsp_part values = {host, type, 1};
    if (type == DSP_F32)
        d->ops->upload(d, to, host, count * sizeof(float));
    else
        d->ops->reduce(d, &(struct dsp_reduce){to, count, .parts = &values, .part_count = 1});
}

/* Writes values, rounded to `type`, to vectors anywhere, as an update that changes nothing does. */
static inline void dsp_device_broadcast(struct dsp_device *d, float *const *copies, size_t copy_count,
                                        enum dsp_dtype type, float *from, size_t count)
{
    struct dsp_span all = {.count = count, .rule.kind = DSP_RULE_KEEP};
    d->ops->update(d, &(struct dsp_update){.params = from,
                                           .spans = &all,
                                           .span_count = 1,
                                           .copies = copies,
                                           .copy_count = copy_count,
                                           .copy_type = type});
}
