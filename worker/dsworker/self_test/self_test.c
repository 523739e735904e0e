#include "worker/dsworker/self_test/self_test.h"

#include "cpu/cpu.h"
#include "cpu/simd/kernels.h"
#include "worker/dsworker/self_test/cases.h"
#include "worker/dsworker/self_test/speed.h"

/* Prints one line, and returns false if the check failed. */
static bool run_check(const struct dsp_check *check, enum dsp_dtype type, struct dsp_device *d,
                      struct dsp_device *reference)
{
    printf("%-16s %s  ", check->name, dsp_dtype_name(type));
    if (check->types == DSP_CHECK_EVERY_PRECISION && type != DSP_F32 && !d->mixes_precision) {
        puts("not on this device");
        return true;
    }
    for (size_t i = 0; i < check->shape_count; i++) {
        const size_t *shape = check->shapes[i];
        struct dsp_error err;
        if (dsp_case_compare(check->run, shape, type, check->variant, d, reference, &err) != DSP_OK) {
            printf("FAILED at %zu x %zu x %zu: %s\n", shape[0], shape[1], shape[2], err.text);
            return false;
        }
    }
    puts("ok");
    return true;
}

enum dsp_status dsp_self_test(struct dsp_device *d, struct dsp_error *err)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct dsp_device *reference;
    DSP_TRY(dsp_cpu_open_with_layers_at(&dsp_simd_portable, 1, &reference, err));
    size_t failures = 0;
    for (const struct dsp_check *check = dsp_checks; check->name; check++) {
        enum dsp_dtype last = check->types == DSP_CHECK_FP32 ? DSP_F32 : DSP_F16;
        for (enum dsp_dtype type = DSP_F32; type <= last; type++)
            failures += !run_check(check, type, d, reference);
    }
    reference->ops->close(reference);
    if (failures > 0)
        return dsp_fail(err, DSP_ERR_DEVICE, "%s failed %zu of the checks", d->name, failures);
    return dsp_print_speeds(d, err);
}
