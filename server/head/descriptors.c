#include "server/head/descriptors.h"

#include <fcntl.h>
#include <sys/resource.h>

#define FOR_FILES 8   /* The logs that are opened late, and what a checkpoint or the export has at a time. */
#define FOR_CLIENTS 8 /* dsctl, dsrun, the exporter and handshakes. */
#define FOR_DATA_PATH 4 /* It is set aside for a peer only until what the peer has opened can be counted. */

static int limit(void)
{
    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    return (int)DSP_MIN(files.rlim_cur, INT_MAX);
}

/* The kernel gives out the lowest numbers first, so a count from the top is short unless few are left. */
static bool are_free(size_t count)
{
    for (int fd = limit() - 1; fd >= 0 && count > 0; fd--)
        count -= fcntl(fd, F_GETFD) < 0;
    return count == 0;
}

bool dsp_descriptors_suffice_for_files(void)
{
    return are_free(FOR_FILES);
}

enum dsp_status dsp_descriptors_check_worker(size_t unsettled, struct dsp_error *err)
{
    if (are_free(FOR_FILES + FOR_CLIENTS + FOR_DATA_PATH * (unsettled + 1)))
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_LOST,
                    "the head may have only %d open files, and keeps the last for checkpoints; to take more "
                    "workers, raise its limit (ulimit -Hn, LimitNOFILE, or prlimit --nofile --pid %d)",
                    limit(), (int)getpid());
}
