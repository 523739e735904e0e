#include "proto/machine.h"

#include <sys/stat.h>

#include "common/file.h"

#define GUEST_PREFIX "guest-%016" PRIx64 "/"

enum dsp_status dsp_machine_identify(struct dsp_machine *m, const char *data_path, struct dsp_error *err)
{
    const char *path = data_path ? data_path : getenv("DSPARAM_DATA_PATH");
    m->id[0] = '\0';
    if (path && strcmp(path, "messages") == 0)
        return DSP_OK;
    if (path && *path && strcmp(path, "auto") != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s takes auto or messages, not '%s'",
                        data_path ? "--data-path" : "DSPARAM_DATA_PATH", path);

    DSP_AUTOFREE char *boot = NULL;
    struct stat pids;
    struct dsp_error ignored;
    if (stat("/proc/self/ns/pid", &pids) == 0 &&
        dsp_file_read("/proc/sys/kernel/random/boot_id", 64, &boot, NULL, &ignored) == DSP_OK)
        snprintf(m->id, sizeof m->id, "%.36s/%ju", boot, (uintmax_t)pids.st_ino);
    return DSP_OK;
}

void dsp_machine_set_guest(struct dsp_machine *m, uint64_t invitation)
{
    struct dsp_machine own = *m;
    if (invitation && own.id[0])
        snprintf(m->id, sizeof m->id, GUEST_PREFIX "%.64s", invitation, own.id);
}

bool dsp_machine_is_guests(const char *id, uint64_t invitation)
{
    DSP_AUTOFREE char *prefix = dsp_format(GUEST_PREFIX, invitation);
    return strncmp(id, prefix, strlen(prefix)) == 0;
}
