#include "worker/dsworker/self_test/harness.h"

#include "common/random.h"
#include "cpu/convert.h"

#define GUARD ((size_t)32)
#define GUARD_BYTE 0xff /* These bits are a NaN, so reading a guard spoils a result. */
#define DEFAULT_TOLERANCE 1e-5

static size_t guarded_bytes(size_t count)
{
    return (count + 2 * GUARD) * sizeof(float);
}

void *dsp_case_copy(struct dsp_case *t, const char *name, const void *values, size_t count)
{
    struct dsp_device *d = t->device;
    void *memory;
    DSP_ASSERT(t->count < DSP_CASE_BUFFERS);
    if (t->fault.code != DSP_OK || d->ops->alloc(d, guarded_bytes(count), &memory, &t->fault) != DSP_OK)
        return NULL;
    t->buffers[t->count++] = (struct dsp_case_buffer){name, memory, count, t->tolerance};

    DSP_AUTOFREE float *host = memset(dsp_alloc(guarded_bytes(count), 1), GUARD_BYTE, guarded_bytes(count));
    memcpy(host + GUARD, values, count * sizeof *host);
    d->ops->upload(d, memory, host, guarded_bytes(count));
    return d->ops->sync(d, &t->fault) == DSP_OK ? (float *)memory + GUARD : NULL;
}

float *dsp_case_random(struct dsp_case *t, const char *name, size_t count, float scale)
{
    DSP_AUTOFREE float *values = dsp_alloc(2 * count, sizeof *values);
    float *rounded = values + count;
    uint64_t random = dsp_random(&t->random); /* A workspace's size must not change the later buffers. */
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(2 * dsp_random_unit(&random) - 1);
    dsp_narrow(rounded, t->type, values, count, scale);
    dsp_widen(values, rounded, t->type, count);
    return dsp_case_copy(t, name, values, count);
}

/* Returns the buffer with its guards; release that with free(). */
static float *fetch(struct dsp_case *t, size_t index)
{
    const struct dsp_case_buffer *b = &t->buffers[index];
    float *host = dsp_alloc(guarded_bytes(b->count), 1);
    t->device->ops->download(t->device, host, b->memory, guarded_bytes(b->count));
    t->device->ops->sync(t->device, &t->fault);
    return host;
}

static enum dsp_status compare_values(const struct dsp_case_buffer *b, const float *got, const float *want,
                                      struct dsp_error *err)
{
    const unsigned char *before = (const unsigned char *)(got - GUARD),
                        *after = (const unsigned char *)(got + b->count);
    for (size_t i = 0; i < GUARD * sizeof *got; i++)
        if (before[i] != GUARD_BYTE || after[i] != GUARD_BYTE)
            return dsp_fail(err, DSP_ERR_DEVICE, "something wrote outside %s",
                            b->name ? b->name : "a buffer");
    if (!b->name)
        return DSP_OK;

    double largest = 1;
    for (size_t i = 0; i < b->count; i++)
        largest = fmax(largest, fabsf(want[i]));
    for (size_t i = 0; i < b->count; i++)
        if (!(fabsf(got[i] - want[i]) <= b->tolerance * largest))
            return dsp_fail(err, DSP_ERR_DEVICE, "%s[%zu] is %.9g, not %.9g", b->name, i, got[i], want[i]);
    return DSP_OK;
}

enum dsp_status dsp_case_compare(dsp_case_fn *run, const size_t shape[3], enum dsp_dtype type, bool variant,
                                 struct dsp_device *d, struct dsp_device *reference, struct dsp_error *err)
{
    struct dsp_case cases[2] = {{.device = d}, {.device = reference}}, *const end = cases + 2;
    for (struct dsp_case *t = cases; t < end; t++) {
        t->type = type;
        t->variant = variant;
        t->precision = t->device->mixes_precision ? type : DSP_F32;
        t->tolerance = DEFAULT_TOLERANCE;
        run(t, t->device, shape);
        t->device->ops->sync(t->device, &t->fault);
    }

    enum dsp_status status = DSP_OK;
    for (size_t i = 0; status == DSP_OK && i < DSP_MIN(cases[0].count, cases[1].count); i++) {
        DSP_AUTOFREE float *got = fetch(&cases[0], i);
        DSP_AUTOFREE float *want = fetch(&cases[1], i);
        status = compare_values(&cases[0].buffers[i], got + GUARD, want + GUARD, err);
    }

    for (struct dsp_case *t = cases; t < end; t++) {
        while (t->count > 0)
            t->device->ops->release(t->device, t->buffers[--t->count].memory);
        if (t->fault.code != DSP_OK) { /* A fault explains any difference. */
            *err = t->fault;
            status = dsp_error_code(err);
        }
    }
    return status;
}
