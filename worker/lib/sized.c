#include "worker/lib/sized.h"

#include "common/build_info.h"

enum dsp_status dsp_read_sized(void *to, size_t our_size, const void *from, const char *type,
                               struct dsp_error *err)
{
    size_t size = from ? *(const size_t *)from : 0;
    if (size < sizeof size || size > 4096)
        return dsp_fail(err, DSP_ERR_INPUT, "struct %s is missing, or its `size` is not set", type);
    for (size_t i = our_size; i < size; i++)
        if (((const char *)from)[i])
            return dsp_fail(err, DSP_ERR_INPUT,
                            "struct %s sets a field that libdsparam " DSP_VERSION " does not have", type);
    memset(to, 0, our_size);
    memcpy(to, from, DSP_MIN(size, our_size));
    return DSP_OK;
}

enum dsp_status dsp_write_sized(void *to, const void *from, const char *type, struct dsp_error *err)
{
    size_t size = to ? *(const size_t *)to : 0;
    if (size < sizeof size || size > 4096)
        return dsp_fail(err, DSP_ERR_INPUT, "struct %s is missing, or its `size` is not set", type);
    memset(to, 0, size);
    memcpy(to, from, DSP_MIN(size, *(const size_t *)from));
    *(size_t *)to = size;
    return DSP_OK;
}
