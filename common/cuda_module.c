/* CUDA lives in a module, so that one binary serves machines with and without it. libdsparam links this, so
 * it must not log. */
#include <dlfcn.h>

#include "common/build_info.h"
#include "common/device.h"
#include "common/file.h"

#define MODULE_FILE "libdsparam-cuda.so"

/* Looks relative to libdsparam and to the program, so that an installed tree or a wheel can be moved, and a
 * build tree runs as it is. */
static char *find_module(void)
{
    const char *chosen = getenv("DSPARAM_CUDA_MODULE");
    if (chosen && *chosen)
        return dsp_strdup(chosen);
    DSP_AUTOFREE char *library = dsp_directory_of_library();
    DSP_AUTOFREE char *program = dsp_directory_of("/proc/self/exe");
    const struct {
        const char *base, *relative;
    } places[] = {{library, "."}, {library, "dsparam"}, {program, "../" DSP_MODULE_DIR}, {program, "cuda"}};
    for (size_t i = 0; i < DSP_COUNT_OF(places); i++) {
        if (!places[i].base)
            continue;
        DSP_AUTOFREE char *path = dsp_format("%s/%s/" MODULE_FILE, places[i].base, places[i].relative);
        if (access(path, F_OK) == 0)
            return dsp_strdup(path);
    }
    return NULL;
}

/* The module stays loaded: the CUDA runtime does not survive being unloaded. */
enum dsp_status dsp_cuda_load(const struct dsp_cuda_entry **out, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = find_module();
    if (!path)
        return dsp_fail(err, DSP_ERR_DEVICE, "this build has no CUDA module; build it with nvcc on PATH");
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const struct dsp_cuda_entry *entry = module ? dlsym(module, DSP_CUDA_ENTRY) : NULL;
    if (!entry)
        return dsp_fail(err, DSP_ERR_DEVICE, "cannot load the CUDA module: %s", dlerror());
    if (strcmp(entry->version, DSP_VERSION) != 0)
        return dsp_fail(err, DSP_ERR_DEVICE, "the CUDA module is version %s, not " DSP_VERSION,
                        entry->version);
    *out = entry;
    return DSP_OK;
}

enum dsp_status dsp_device_open_gpu(uint32_t index, struct dsp_device **out, struct dsp_error *err)
{
    const struct dsp_cuda_entry *cuda;
    DSP_TRY(dsp_cuda_load(&cuda, err));
    return cuda->open((int)DSP_MIN(index, INT32_MAX), out, err);
}

int dsp_device_gpu_count(void)
{
    const struct dsp_cuda_entry *cuda;
    struct dsp_error ignored;
    return dsp_cuda_load(&cuda, &ignored) == DSP_OK ? cuda->count() : 0;
}

bool dsp_device_gpus_are_exclusive(void)
{
    const struct dsp_cuda_entry *cuda;
    struct dsp_error ignored;
    if (dsp_cuda_load(&cuda, &ignored) != DSP_OK)
        return false;
    for (int index = 0, count = cuda->count(); index < count; index++)
        if (cuda->is_exclusive(index))
            return true;
    return false;
}
