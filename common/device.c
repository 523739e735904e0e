/* Turns the value of --device into an open device. It logs its choice, so only the programs use it. */
#include "common/device.h"

#include "common/cli.h"
#include "common/log.h"

#define ANY_GPU UINT32_MAX

/* With --gpus-per-node, Slurm shows every task all of the node's GPUs. */
static uint32_t own_gpu(const struct dsp_cuda_entry *cuda)
{
    const char *task = getenv("SLURM_LOCALID");
    uint32_t number;
    if (!task ||
        dsp_cli_number("SLURM_LOCALID", task, 0, INT32_MAX, &number, &(struct dsp_error){0}) != DSP_OK)
        return 0;
    int count = cuda->count();
    return count > 0 ? number % (uint32_t)count : 0;
}

static enum dsp_status open_cuda(uint32_t index, bool needs_layers, struct dsp_device **out,
                                 struct dsp_error *err)
{
    const struct dsp_cuda_entry *cuda;
    struct dsp_device *device;
    DSP_TRY(dsp_cuda_load(&cuda, err));
    DSP_TRY(cuda->open((int)(index == ANY_GPU ? own_gpu(cuda) : index), &device, err));
    if (needs_layers && cuda->add_layers(device, err) != DSP_OK) {
        device->ops->close(device);
        return dsp_error_code(err);
    }
    *out = device;
    return DSP_OK;
}

static enum dsp_status open_if_free(const struct dsp_device_request *request, uint32_t index,
                                    struct dsp_device **out, struct dsp_error *err)
{
    const struct dsp_cuda_entry *cuda;
    DSP_TRY(dsp_cuda_load(&cuda, err));
    index = index == ANY_GPU ? own_gpu(cuda) : index;
    if (request->shares_gpu && cuda->is_exclusive((int)index))
        return dsp_fail(err, DSP_ERR_DEVICE,
                        "GPU %" PRIu32 " is in exclusive-process compute mode, so it is left to a worker",
                        index);
    return open_cuda(index, request->needs_layers, out, err);
}

/* With or without a GPU's number. */
static bool names(const char *choice, const char *kind)
{
    return strncmp(choice, kind, strlen(kind)) == 0 && (!choice[strlen(kind)] || choice[strlen(kind)] == ':');
}

enum dsp_status dsp_device_open(const struct dsp_device_request *request, struct dsp_device **out,
                                struct dsp_error *err)
{
    const char *choice = request->choice;
    struct dsp_error no_gpu = {0};
    bool is_auto = names(choice, "auto");
    uint32_t index = ANY_GPU;
    if (strcmp(choice, "cpu") != 0 && !is_auto && !names(choice, "cuda"))
        return dsp_fail(err, DSP_ERR_INPUT, "--device takes auto, cpu, cuda, cuda:N or auto:N, not '%s'",
                        choice);
    if (strchr(choice, ':'))
        DSP_TRY(dsp_cli_number(is_auto ? "--device auto:N" : "--device cuda:N", strchr(choice, ':') + 1, 0,
                               1023, &index, err));

    if (strcmp(choice, "cpu") == 0 || (is_auto && open_if_free(request, index, out, &no_gpu) != DSP_OK))
        DSP_TRY(request->open_cpu(request->threads, out, err));
    else if (!is_auto && open_cuda(index, request->needs_layers, out, err) != DSP_OK)
        return dsp_wrap(err, "--device %s", choice);

    if (no_gpu.code != DSP_OK)
        dsp_log("using %s, not a GPU: %s", (*out)->name, no_gpu.text);
    else
        dsp_log("using %s", (*out)->name);
    return DSP_OK;
}
