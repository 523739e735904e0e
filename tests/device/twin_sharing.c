/* Vectors that a GPU reaches in place: its own, and pinned ones. */
#include "tests/device/twin.h"

enum place { ON_DEVICE, PINNED, PAGEABLE, PLACES };

/* A twin, but used through `values`, which is either of its sides. */
struct vector {
    struct twin twin;
    enum place place;
    float *values;
};

static struct vector vector_new(size_t count, size_t skew, enum place place)
{
    struct vector v = {twin_new(device, count, skew), .place = place};
    v.values = place == ON_DEVICE ? v.twin.on_device : dsp_duplicate(v.twin.want, count * sizeof(float));
    struct dsp_error err;
    if (place == PINNED)
        assert_ok(device->sharing->pin(device, v.values, count * sizeof(float), &err), &err);
    return v;
}

static void vector_check_and_free(struct vector *v)
{
    if (v->place != ON_DEVICE)
        device->ops->upload(device, v->twin.on_device, v->values, v->twin.count * sizeof(float));
    twin_check(&v->twin, "vector", 0);
    if (v->place == PINNED)
        device->sharing->unpin(device, v->values);
    if (v->place != ON_DEVICE)
        free(v->values);
    twin_free(&v->twin);
}

/* The vectors take the first `places` places in turn. Each is a part of one sum, and then a copy of it. */
static void sum_and_copy(size_t count, size_t vector_count, unsigned places, enum dsp_dtype type)
{
    struct twin sum = twin_new(device, count, 1), average = twin_new(device, count, 0);
    struct vector *vectors = dsp_alloc(vector_count, sizeof *vectors);
    struct dsp_part *parts = dsp_alloc(vector_count, sizeof *parts);
    float **copies = dsp_alloc(vector_count, sizeof *copies);
    for (size_t v = 0; v < vector_count; v++) {
        vectors[v] = vector_new(count, v % 4, v % places);
        parts[v] = (struct dsp_part){copies[v] = vectors[v].values, DSP_F32, random_float()};
        for (size_t i = 0; i < count; i++)
            sum.want[i] += parts[v].scale * vectors[v].twin.want[i];
    }
    for (size_t i = 0; i < count; i++) {
        sum.want[i] *= 3;
        average.want[i] += 0.5F * (sum.want[i] - average.want[i]);
        for (size_t v = 0; v < vector_count; v++)
            vectors[v].twin.want[i] = plain_round(sum.want[i], type);
    }

    struct dsp_span triple = {0, count, {DSP_RULE_SGD, .shrink = 3}};
    device->ops->reduce(device,
                        &(struct dsp_reduce){sum.on_device, count, true, parts, .part_count = vector_count});
    device->ops->update(device, &(struct dsp_update){sum.on_device, NULL, NULL, sum.on_device, 0, &triple, 1,
                                                     copies, vector_count, type, average.on_device, 0.5F});
    for (size_t v = 0; v < vector_count; v++)
        vector_check_and_free(&vectors[v]);
    twin_check(&sum, "sum", 0);
    twin_check(&average, "average", 0);
    free(copies);
    free(parts);
    free(vectors);
    twin_free(&average);
    twin_free(&sum);
}

TEST(parts_and_copies_may_be_anywhere)
{
    sum_and_copy(4099, 2, ON_DEVICE + 1, DSP_F32);
    sum_and_copy(4099, 17, PINNED + 1, DSP_BF16);    /* More than two launches take. */
    sum_and_copy((1 << 18) + 5, 3, PLACES, DSP_F16); /* More than is staged at once. */
}

/* No transfer of pinned memory waits, so each must be held back on the device. */
TEST(pinned_transfers_keep_their_turn_among_kernels)
{
    enum { COUNT = 100 };
    struct vector relay = vector_new(COUNT, 0, PINNED), later = vector_new(COUNT, 0, PINNED);
    struct twin t = twin_new(device, COUNT, 0);
    struct dsp_span span = {0, COUNT, {DSP_RULE_SGD, .shrink = 2}};
    struct dsp_update doubling = {t.on_device, NULL, NULL, t.on_device, 0, &span, .span_count = 1};
    device->ops->update(device, &doubling);
    device->ops->download(device, relay.values, t.on_device, sizeof(float[COUNT]));
    device->ops->update(device, &doubling);
    device->ops->upload(device, t.on_device, later.values, sizeof(float[COUNT]));
    device->ops->update(device, &doubling);
    for (size_t i = 0; i < COUNT; i++) {
        relay.twin.want[i] = 2 * t.want[i];
        t.want[i] = 2 * later.twin.want[i];
    }
    twin_check(&t, "t", 0);
    twin_free(&t);
    vector_check_and_free(&later);
    vector_check_and_free(&relay);
}

TEST(a_refusal_does_the_device_no_harm)
{
    struct vector v = vector_new(100, 0, PINNED);
    struct dsp_error err;
    assert_int_equal(device->sharing->pin(device, v.values, sizeof(float[100]), &err), DSP_ERR_DEVICE);
    vector_check_and_free(&v);
}

int run_sharing_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parts_and_copies_may_be_anywhere),
        cmocka_unit_test(pinned_transfers_keep_their_turn_among_kernels),
        cmocka_unit_test(a_refusal_does_the_device_no_harm),
    };
    return cmocka_run_group_tests_name("sharing", tests, NULL, NULL);
}
