/* A worker that fits y = 3x - 2, as examples/line_fit.c does, and can be told to misbehave. */
#include <dsparam.h>
#include <sys/resource.h>

#include "common/cli.h"

enum { POINTS = 1000, SLOPE = 0, OFFSET = 1 };

static struct {
    const char *job_dir, *name, *fault;
    uint32_t every, from_step, padding, microseconds;
} settings = {.fault = "", .every = 1, .padding = 1};

static enum dsp_status join(struct dsp_worker *w, struct dsp_error *err)
{
    const struct dsp_tensor tensors[] = {
        {.name = "slope"},
        {.name = "offset"},
        {.name = "padding", .shape = &(uint64_t){settings.padding}, .rank = 1}};
    struct dsp_model model = {.size = sizeof model,
                              .tensors = tensors,
                              .tensor_count = DSP_COUNT_OF(tensors),
                              .tensor_size = sizeof *tensors};
    DSP_TRY(dsp_worker_declare(w, &model, err));
    uint32_t lengths[POINTS];
    for (size_t i = 0; i < POINTS; i++)
        lengths[i] = 1;
    return dsp_worker_join(
        w, &(struct dsp_data){.size = sizeof(struct dsp_data), .lengths = lengths, .sample_count = POINTS},
        err);
}

static bool fault_is(const char *name)
{
    return strcmp(settings.fault, name) == 0;
}

static void misbehave(float *gradient, struct dsp_result *result)
{
    if (fault_is("abort"))
        abort();
    while (fault_is("hang"))
        pause();
    *gradient += fault_is("nan") ? NAN : fault_is("1e30") ? 1e30F : fault_is("1e10") ? 1e10F : 0;
    result->weight = fault_is("weight") ? 1e30 : result->weight;
    result->loss_sum = fault_is("loss") ? NAN : result->loss_sum;
}

static enum dsp_status run_micro_batch(struct dsp_worker *w, uint64_t number, struct dsp_error *err)
{
    struct dsp_batch batch = {.size = sizeof batch};
    DSP_TRY(dsp_worker_next(w, &batch, err));
    struct dsp_result result = {.size = sizeof result, .weight = (double)batch.sample_count};
    for (size_t i = 0; i < batch.sample_count; i++) {
        float x = 2.0F * (float)batch.samples[i] / POINTS - 1;
        float miss = *dsp_worker_parameters(w, SLOPE) * x + *dsp_worker_parameters(w, OFFSET) - (3 * x - 2);
        result.loss_sum += miss * miss;
        *dsp_worker_gradient(w, SLOPE) += (float)batch.loss_scale * 2 * miss * x;
        *dsp_worker_gradient(w, OFFSET) += (float)batch.loss_scale * 2 * miss;
    }
    usleep(settings.microseconds * (uint32_t)batch.sample_count);
    if (number % settings.every == 0 && batch.step >= settings.from_step)
        misbehave(dsp_worker_gradient(w, SLOPE), &result);
    return dsp_worker_report(w, &result, err);
}

static void log_line(DSP_UNUSED void *context, const char *line)
{
    fprintf(stderr, "%s\n", line);
}

int main(int argc, char **argv)
{
    const struct dsp_option options[] = {
        {"job-dir", "DIR", "the job's directory", .text = &settings.job_dir},
        {"name", "NAME", "the worker's name", .text = &settings.name},
        {"fault", "KIND", "nan, 1e30 or 1e10 in the gradient; a wrong weight or loss; abort or hang",
         .text = &settings.fault},
        {"every", "N", "in every Nth micro-batch", .number = &settings.every, .min = 1, .max = UINT32_MAX},
        {"from-step", "N", "from this step on", .number = &settings.from_step, .max = UINT32_MAX},
        {"padding", "N", "more parameters, to be moved about", .number = &settings.padding, .min = 1,
         .max = UINT32_MAX},
        {"microseconds", "N", "for each sample", .number = &settings.microseconds, .max = 1000000},
    };
    const struct dsp_program program = {"faulty_worker", "Usage: faulty_worker [OPTION]...", options,
                                        .option_count = DSP_COUNT_OF(options)};
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    struct dsp_worker *w = NULL;
    struct dsp_error err;
    enum dsp_status status = dsp_cli_parse(&program, argc, argv, &err);
    struct dsp_worker_options how = {
        .size = sizeof how, .job_dir = settings.job_dir, .name = settings.name, .log = log_line};
    if (status == DSP_OK)
        status = dsp_worker_connect(&how, &w, &err);
    if (status == DSP_OK)
        status = join(w, &err);
    for (uint64_t number = 1; status == DSP_OK; number++)
        status = run_micro_batch(w, number, &err);
    dsp_worker_close(w);
    return dsp_cli_exit(program.name, status == DSP_RELEASED ? DSP_DONE : status, &err);
}
