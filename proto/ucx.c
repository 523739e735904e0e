#include "proto/ucx.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>

#include "common/file.h"

#define TCP_SEGMENT_SIZE "256k"

struct dsp_ucp dsp_ucp;

static struct {
    pthread_once_t once;
    struct dsp_error error;
    unsigned major, minor;
    char signature[256];
} library = {.once = PTHREAD_ONCE_INIT};

/* The environment is put back afterwards, so that the host program and its children see no change. */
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
    unsigned patch;
    dsp_ucp.get_version(&library.major, &library.minor, &patch);
    snprintf(library.signature, sizeof library.signature,
             "UCX %u.%u with TCP_TX_SEG_SIZE=%.32s TCP_RX_SEG_SIZE=%.32s MM_SEG_SIZE=%.32s", library.major,
             library.minor, setting("UCX_TCP_TX_SEG_SIZE", TCP_SEGMENT_SIZE),
             setting("UCX_TCP_RX_SEG_SIZE", TCP_SEGMENT_SIZE),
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

enum dsp_status dsp_ucx_check(ucs_status_t status, const char *doing, struct dsp_error *err)
{
    if (status == UCS_OK)
        return DSP_OK;
    return dsp_fail(err, DSP_ERR_SYSTEM, "UCX cannot %s: %s", doing, dsp_ucp.status_string(status));
}

/* Appends ",mlx5_0:1" for each RDMA port that is up. They open no TCP port, and UCX prefers them. */
static void list_rdma_ports(FILE *list)
{
    glob_t ports;
    if (glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &ports) != 0)
        return;
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        char device[64], port[8];
        DSP_AUTOFREE char *state = NULL;
        if (dsp_file_read(ports.gl_pathv[i], 4096, &state, NULL, &(struct dsp_error){0}) == DSP_OK &&
            strstr(state, ": ACTIVE") &&
            sscanf(ports.gl_pathv[i], "/sys/class/infiniband/%63[^/]/ports/%7[^/]", device, port) == 2)
            fprintf(list, ",%s:%s", device, port);
    }
    globfree(&ports);
}

static enum dsp_status list_devices(const union dsp_address *local, char *devices, size_t size,
                                    struct dsp_error *err)
{
    char interface[IF_NAMESIZE] = "all";
    bool everywhere = dsp_address_is_wildcard(local);
    if (!everywhere)
        DSP_TRY(dsp_address_interface(local, interface, err));
    FILE *list = fmemopen(devices, size, "w");
    DSP_ASSERT(list);
    fputs(interface, list);
    if (!everywhere && !dsp_address_is_loopback(local))
        list_rdma_ports(list);
    fclose(list);
    return DSP_OK;
}

static enum dsp_status configure(ucp_config_t *config, const union dsp_address *local, struct dsp_error *err)
{
    char devices[1024];
    DSP_TRY(list_devices(local, devices, sizeof devices, err));

    /* Before 1.17, a transport's own settings go by their names without its prefix. */
    size_t tcp = library.major == 1 && library.minor < 17 ? strlen("TCP_") : 0;
    const struct {
        const char *variable, *value;
        size_t skip;
    } settings[] = {
        {"UCX_NET_DEVICES", devices, 0},
        /* The newer protocols never complete a receive whose sender has died. */
        {"UCX_PROTO_ENABLE", "n", 0},
        /* Without this, an unreachable peer blocks the event loop. */
        {"UCX_TCP_CONN_NB", "y", tcp},
        /* TCP completes a zero-copy send twice, and aborts, if the peer dies in the middle of it. RDMA's
         * rendezvous is not affected by this threshold. */
        {"UCX_ZCOPY_THRESH", "inf", 0},
        /* Each segment costs a system call, and the default is only 8 kB. */
        {"UCX_TCP_TX_SEG_SIZE", TCP_SEGMENT_SIZE, tcp},
        {"UCX_TCP_RX_SEG_SIZE", TCP_SEGMENT_SIZE, tcp},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(settings); i++) {
        const char *name = settings[i].variable + strlen("UCX_") + settings[i].skip;
        if (!getenv(settings[i].variable) &&
            dsp_ucx_check(dsp_ucp.config_modify(config, name, settings[i].value), "take it", err) != DSP_OK)
            return dsp_wrap(err, "%s=%s", settings[i].variable, settings[i].value);
    }
    return DSP_OK;
}

enum dsp_status dsp_ucx_open(const union dsp_address *local, ucp_context_h *out, struct dsp_error *err)
{
    ucp_config_t *config;
    DSP_TRY(dsp_ucx_load(err));
    DSP_TRY(dsp_ucx_check(dsp_ucp.config_read(NULL, NULL, &config), "read its UCX_* settings", err));
    enum dsp_status status = configure(config, local, err);
    if (status == DSP_OK) {
        ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                               .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
        status = dsp_ucx_check(dsp_ucp.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, out),
                               "start", err);
    }
    dsp_ucp.config_release(config);
    return status;
}

bool dsp_ucx_supports_cuda(ucp_context_h context)
{
    ucp_context_attr_t about = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    return dsp_ucp.context_query(context, &about) == UCS_OK &&
           about.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA);
}
