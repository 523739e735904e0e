#include "proto/ucx_library.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include "common/build_info.h"
#include "common/file.h"

/* deploy/wheel renames the bundled libraries and all their symbols, so that neither copy of UCX in a process
 * can bind to the other. The path serves both the programs and libdsparam. */
#define BUNDLED_FILE "../lib/libdsparam-ucp.so.0"
#define BUNDLED_PREFIX "dsparam_"

struct dsp_ucp dsp_ucp;

static struct {
    pthread_once_t once;
    struct dsp_error error;
    char signature[192];
    char *description;
} library = {.once = PTHREAD_ONCE_INIT};

static enum dsp_status choose(bool *bundled, struct dsp_error *err)
{
    const char *choice = getenv("DSPARAM_UCX");
    if (!choice || !*choice)
        choice = DSP_SELF_CONTAINED ? "bundled" : "system";
    *bundled = strcmp(choice, "bundled") == 0;
    if (!*bundled && strcmp(choice, "system") != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "DSPARAM_UCX takes system or bundled, not '%s'", choice);
    if (*bundled && !DSP_SELF_CONTAINED)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "DSPARAM_UCX is bundled, but only the wheel has a UCX of its own");
    return DSP_OK;
}

/* By its whole path, since another UCX may have replaced dlopen(), and with it the caller's search path. */
static char *find_bundled(void)
{
    DSP_AUTOFREE char *directory = dsp_directory_of_library();
    if (!directory)
        directory = dsp_directory_of("/proc/self/exe");
    return dsp_format("%s/" BUNDLED_FILE, directory ? directory : "");
}

/* The memory hooks would rewrite libc's code under the host program's running threads, and have every
 * munmap() take UCX's locks, in forked children too. The environment is put back afterwards, so that the
 * program and its children see no change.
 *
 * The user's settings win, but for those that would entangle the bundled copy with another: both would patch
 * the same code, and the modules in a UCX_MODULE_DIR would bring the libraries that they were built for. */
static void *load_quietly(const char *file, bool bundled)
{
    const struct {
        const char *name, *value; /* A NULL value leaves the variable alone. */
        bool overrides;
    } settings[] = {
        {"UCX_HANDLE_ERRORS", "none", false},
        {"UCX_DEBUG_SIGNO", "0", false},
        {"UCX_LOG_FILE", "stderr", false},
        {"UCX_MEM_EVENTS", "no", bundled},
        {"UCX_MODULES", bundled ? "none" : NULL, true},
    };
    char *before[DSP_COUNT_OF(settings)];
    for (size_t i = 0; i < DSP_COUNT_OF(settings); i++) {
        const char *value = getenv(settings[i].name);
        before[i] = value ? dsp_strdup(value) : NULL;
        if (settings[i].value)
            setenv(settings[i].name, settings[i].value, settings[i].overrides);
    }
    void *handle = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    for (size_t i = 0; i < DSP_COUNT_OF(settings); i++) {
        if (!before[i])
            unsetenv(settings[i].name);
        else if (settings[i].value && settings[i].overrides)
            setenv(settings[i].name, before[i], true);
        free(before[i]);
    }
    return handle;
}

static void *find_call(void *handle, const char *name)
{
    DSP_AUTOFREE char *symbol = dsp_format("%s%s", dsp_ucp.is_bundled ? BUNDLED_PREFIX : "", name);
    return dlsym(handle, symbol);
}

static bool find_calls(void *handle)
{
    bool found = (dsp_ucp.status_string = find_call(handle, "ucs_status_string"));
#define DSP_UCX_FIND(name) found = found && (dsp_ucp.name = find_call(handle, "ucp_" #name));
    DSP_UCX_CALLS(DSP_UCX_FIND)
#undef DSP_UCX_FIND
    return found;
}

static char *describe(void *handle, unsigned major, unsigned patch)
{
    struct link_map *loaded;
    DSP_AUTOFREE char *directory =
        dlinfo(handle, RTLD_DI_LINKMAP, &loaded) == 0 ? dsp_directory_of(loaded->l_name) : NULL;
    return dsp_format("UCX %u.%u.%u (%s) in %s", major, dsp_ucp.minor, patch,
                      dsp_ucp.is_bundled ? "bundled, TCP only" : "system", directory ? directory : "?");
}

static const char *setting(const char *variable, const char *otherwise)
{
    const char *value = getenv(variable);
    return value ? value : otherwise;
}

static void load(void)
{
    if (choose(&dsp_ucp.is_bundled, &library.error) != DSP_OK)
        return;
    bool bundled = dsp_ucp.is_bundled;
    DSP_AUTOFREE char *file = bundled ? find_bundled() : dsp_strdup("libucp.so.0");
    void *handle = load_quietly(file, bundled);
    if (!handle || !find_calls(handle)) {
        dsp_error_set(&library.error, DSP_ERR_SYSTEM, "cannot load %s: %s",
                      bundled ? "the bundled UCX" : "the system's UCX (the package libucx0)", dlerror());
        return;
    }
    unsigned major, patch;
    dsp_ucp.get_version(&major, &dsp_ucp.minor, &patch);
    library.description = describe(handle, major, patch);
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

const char *dsp_ucx_description(void)
{
    return library.description;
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
