#include "tests/model/rig.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/random.h"
#include "common/safetensors.h"
#include "cpu/cpu.h"
#include "cpu/simd/kernels.h"

#define GUARD 33               /* Longer than any two vectors, and odd, so that arrays are not aligned. */
#define GUARD_BITS 0x7fa00000U /* A signalling NaN, which even adding to it changes. */

static struct owned {
    void *memory;
    bool guarded;
    size_t count;
} * owned;
static size_t owned_count, owned_capacity;
static uint64_t random_state;
static char *directory;

static void *own(struct owned item)
{
    owned = dsp_reserve(owned, &owned_capacity, owned_count + 1, sizeof *owned);
    owned[owned_count++] = item;
    return item.memory;
}

struct dsp_device *rig_open(const char *level, unsigned threads)
{
    struct dsp_error err;
    const struct dsp_simd *simd = &dsp_simd_wide;
    enum dsp_status status =
        level && strcmp(level, "wide") == 0 ? DSP_OK : dsp_simd_choose(level, &simd, &err);
    struct dsp_device *d;
    assert_ok(status, &err);
    assert_ok(dsp_cpu_open_with_layers_at(simd, threads, &d, &err), &err);
    return d;
}

float *rig_random(size_t count, float scale)
{
    uint32_t *all = own((struct owned){dsp_alloc(count + 2 * GUARD, sizeof *all), true, count});
    for (size_t i = 0; i < GUARD; i++)
        all[i] = all[GUARD + count + i] = GUARD_BITS;
    float *values = (float *)all + GUARD;
    for (size_t i = 0; i < count; i++)
        values[i] = scale * (float)(2 * dsp_random_unit(&random_state) - 1);
    return values;
}

float *rig_copy(const float *values, size_t count)
{
    return memcpy(rig_random(count, 0), values, count * sizeof *values);
}

struct dsp_weight rig_weight(size_t count)
{
    float *values = rig_random(count, 1);
    return (struct dsp_weight){values, rig_random(count, 1)};
}

double *rig_doubles(size_t count)
{
    return own((struct owned){.memory = dsp_alloc(count, sizeof(double))});
}

void rig_compare(const char *what, const float *got, const double *want, size_t count, double tolerance)
{
    double largest = 1;
    for (size_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(want[i]));
    for (size_t i = 0; i < count; i++)
        require(is_close(got[i], want[i], 0, tolerance * largest), "%s[%zu] of %zu is %.9g, not %.9g", what,
                i, count, got[i], want[i]);
}

struct dsp_weight rig_place(const struct dsp_weights *weights)
{
    float *values = rig_random(weights->parameters, 1), *gradient = rig_random(weights->parameters, 0);
    for (size_t i = 0, at = 0; i < weights->count; at += weights->items[i++].count)
        *weights->items[i].slot = (struct dsp_weight){values + at, gradient + at};
    return (struct dsp_weight){values, gradient};
}

void rig_check_gradient(const struct dsp_weights *weights, struct dsp_weight all,
                        double (*train)(void *context), void *context)
{
    size_t count = weights->parameters;
    const float *noise = rig_random(count, 0.2F), step = 0x1p-7F;
    for (size_t i = 0; i < count; i++)
        all.values[i] += noise[i]; /* Gains of 1 and biases of 0 would hide mistakes. */
    train(context);
    const float *gradient = rig_copy(all.gradient, count);

    double *want = rig_doubles(count);
    for (size_t i = 0; i < count; i++) {
        static const double stencil[][2] = {{-2, 1}, {-1, -8}, {1, 8}, {2, -1}}; /* Steps, twelfths. */
        float value = all.values[i];
        for (size_t k = 0; k < DSP_COUNT_OF(stencil); k++) {
            all.values[i] = value + (float)stencil[k][0] * step;
            want[i] += stencil[k][1] * train(context) / (12 * step);
        }
        all.values[i] = value;
    }
    for (size_t i = 0, at = 0; i < weights->count; at += weights->items[i++].count)
        rig_compare(weights->items[i].name, gradient + at, want + at, weights->items[i].count, 1e-3);
}

const char *rig_path(const char *name)
{
    if (!directory) {
        directory = dsp_format("%s/dsparam-model-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
        assert_non_null(mkdtemp(directory));
    }
    return own((struct owned){.memory = dsp_format("%s/%s", directory, name)});
}

void rig_export(const struct dsp_weights *weights, const char *config, size_t cut)
{
    const struct dsp_named_weight *items = weights->items;
    struct dsp_named_shape *shapes =
        own((struct owned){.memory = dsp_alloc(weights->count + 1, sizeof *shapes)});
    shapes[0] = (struct dsp_named_shape){.name = "h.0.attn.masked_bias", .type = "F32"};
    for (size_t i = 0; i < weights->count; i++)
        shapes[i + 1] = (struct dsp_named_shape){items[i].name + cut, items[i].shape, items[i].rank, "F32"};

    struct dsp_error err;
    struct dsp_safetensors_writer w;
    assert_ok(dsp_safetensors_create(&w, rig_path("model.safetensors"), shapes, weights->count + 1, &err),
              &err);
    dsp_safetensors_append_bytes(&w, &(float){-1e4F}, sizeof(float));
    for (size_t i = 0; i < weights->count; i++)
        dsp_safetensors_append_bytes(&w, items[i].slot->values, items[i].count * sizeof(float));
    assert_ok(dsp_safetensors_publish(&w, &err), &err);
    assert_ok(dsp_file_write(rig_path("config.json"), 0600, config, &err), &err);
}

static int remove_entry(const char *path, const struct stat *about DSP_UNUSED, int kind DSP_UNUSED,
                        struct FTW *walk DSP_UNUSED)
{
    return remove(path);
}

static bool guards_hold(struct owned item)
{
    const uint32_t *all = item.memory;
    for (size_t i = 0; item.guarded && i < GUARD; i++)
        if (all[i] != GUARD_BITS || all[GUARD + item.count + i] != GUARD_BITS)
            return false;
    return true;
}

int rig_clear(void **state DSP_UNUSED)
{
    bool intact = true;
    while (owned_count > 0) {
        intact &= guards_hold(owned[--owned_count]);
        free(owned[owned_count].memory);
    }
    if (directory)
        nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(directory);
    directory = NULL;
    random_state = 0;
    if (!intact)
        print_error("something wrote past the end of an array\n");
    return intact ? 0 : -1;
}
