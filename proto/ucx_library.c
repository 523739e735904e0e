#include "proto/ucx_library.h"

#include <dlfcn.h>
#include <pthread.h>

struct dsp_ucp dsp_ucp;

static struct {
    pthread_once_t once;
    struct dsp_error error;
    char signature[192];
} library = {.once = PTHREAD_ONCE_INIT};

/* The memory hooks would rewrite libc's code under the host program's running threads, and have every
 * munmap() take UCX's locks, in forked children too. The environment is put back afterwards, so that the
 * program and its children see no change. */
static void *load_quietly(void)
{
    static const char *const settings[][2] = {
        {"UCX_HANDLE_ERRORS", "none"},
        {"UCX_DEBUG_SIGNO", "0"},
        {"UCX_MEM_EVENTS", "no"},
        {"UCX_LOG_FILE", "stderr"},
    };
    bool ours[DSP_COUNT_OF(settings)];
    for (size_t i = 0; i < DSP_COUNT_OF(settings); i++)
        ours[i] = !getenv(settings[i][0]) && setenv(settings[i][0], settings[i][1], 0) == 0;
    void *handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
    for (size_t i = 0; i < DSP_COUNT_OF(settings); i++)
        if (ours[i])
            unsetenv(settings[i][0]);
    return handle;
}

static const char *setting(const char *variable, const char *otherwise)
{
    const char *value = getenv(variable);
    return value ? value : otherwise;
}

static void load(void)
{
    void *handle = load_quietly();
    bool found = handle && (dsp_ucp.status_string = dlsym(handle, "ucs_status_string"));
#define DSP_UCX_FIND(name) found = found && (dsp_ucp.name = dlsym(handle, "ucp_" #name));
    DSP_UCX_CALLS(DSP_UCX_FIND)
#undef DSP_UCX_FIND
    if (!found) {
        dsp_error_set(&library.error, DSP_ERR_SYSTEM, "cannot load UCX (the package libucx0): %s", dlerror());
        return;
    }
    unsigned major, patch;
    dsp_ucp.get_version(&major, &dsp_ucp.minor, &patch);
    snprintf(library.signature, sizeof library.signature,
             "UCX %u.%u with TCP_TX_SEG_SIZE=%.32s TCP_RX_SEG_SIZE=%.32s MM_SEG_SIZE=%.32s", major,
             dsp_ucp.minor, setting("UCX_TCP_TX_SEG_SIZE", DSP_UCX_TCP_SEGMENT_SIZE),
             setting("UCX_TCP_RX_SEG_SIZE", DSP_UCX_TCP_SEGMENT_SIZE),
             setting("UCX_MM_SEG_SIZE", setting("UCX_SEG_SIZE", "default")));
}

enum dsp_status dsp_ucx_load(struct dsp_error *err)
{
    pthread_once(&library.once, load);
    if (library.error.code != DSP_OK)
        *err = library.error;
    return library.error.code;
}

const char *dsp_ucx_signature(void)
{
    return library.signature;
}

/* Any two versions can talk over a network. An address on loopback has a namespace's id in it, which 1.22
 * made shorter; an older UCX that is sent one aborts. */
static bool versions_mix(unsigned a, unsigned b, bool over_loopback)
{
    return !over_loopback || (a >= 22) == (b >= 22);
}

enum dsp_status dsp_ucx_check_peer(const char *own_name, const char *peer_name, const char *signature,
                                   bool over_loopback, struct dsp_error *err)
{
    const char *settings = strstr(signature, " with "), *own_settings = strstr(library.signature, " with ");
    if (!settings || strncmp(signature, "UCX 1.", strlen("UCX 1.")) != 0)
        return dsp_fail(err, DSP_ERR_MISMATCH, "%s has a UCX that is unknown here: '%s'", peer_name,
                        signature);
    unsigned minor = (unsigned)strtoul(signature + strlen("UCX 1."), NULL, 10);
    if (!versions_mix(minor, dsp_ucp.minor, over_loopback))
        return dsp_fail(err, DSP_ERR_MISMATCH,
                        "%s has UCX 1.%u and %s has UCX 1.%u, which cannot exchange messages over loopback: "
                        "use one version, or give --listen the address of another interface",
                        peer_name, minor, own_name, dsp_ucp.minor);
    if (strcmp(settings, own_settings) != 0)
        return dsp_fail(err, DSP_ERR_MISMATCH, "%s has UCX%s, but %s has it%s; UCX needs them equal",
                        peer_name, settings, own_name, own_settings);
    return DSP_OK;
}

enum dsp_status dsp_ucx_check(ucs_status_t status, const char *doing, struct dsp_error *err)
{
    if (status == UCS_OK)
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_SYSTEM, "UCX cannot %s: %s", doing, dsp_ucp.status_string(status));
}
