#include "proto/ucx.h"

#include <glob.h>
#include <ifaddrs.h>
#include <sys/queue.h>

#include "common/file.h"

struct registration {
    LIST_ENTRY(registration) next;
    char *start;
    size_t size;
    ucp_mem_h handle;
    bool allocated; /* By dsp_ucx_alloc(). */
};

struct dsp_ucx {
    const char *name;
    bool on_loopback, is_unused;
    ucp_context_h context; /* NULL if it could not start. */
    struct dsp_error failure;
    LIST_HEAD(, registration) registrations;
};

/* Choosing devices. */

struct devices {
    char names[1024];
    bool has_bridge;
};

static bool is_bridge(const char *interface)
{
    DSP_AUTOFREE char *path = dsp_format("/sys/class/net/%s/bridge", interface);
    return access(path, F_OK) == 0;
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

/* Appends ",eth0" for each interface that is running and is no bridge. An alias such as eth0:1 is no device.
 */
static void list_plain_interfaces(FILE *list, sa_family_t family)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return;
    for (const struct ifaddrs *i = all; i; i = i->ifa_next)
        if (i->ifa_addr && i->ifa_addr->sa_family == family && i->ifa_flags & IFF_RUNNING &&
            !strchr(i->ifa_name, ':') && !is_bridge(i->ifa_name))
            fprintf(list, ",%s", i->ifa_name);
    freeifaddrs(all);
}

/* Whether the address by which other hosts know this one is on a bridge. */
static bool is_known_by_bridge(const union dsp_address *wildcard, char interface[IF_NAMESIZE])
{
    DSP_AUTOFREE char *text = dsp_address_for_others(wildcard);
    union dsp_address known;
    struct dsp_error ignored;
    return dsp_address_resolve(text, &known, &ignored) == DSP_OK &&
           dsp_address_interface(&known, interface, &ignored) == DSP_OK && is_bridge(interface);
}

/* From 1.16, UCX leaves out bridges, since most lead only to containers. The one that has this host's own
 * address is put back, and no other. */
static enum dsp_status choose_devices(const union dsp_address *local, struct devices *d,
                                      struct dsp_error *err)
{
    char interface[IF_NAMESIZE];
    bool everywhere = dsp_address_is_wildcard(local);
    *d = (struct devices){.names = "all"};
    if (everywhere && !is_known_by_bridge(local, interface))
        return DSP_OK;
    if (!everywhere)
        DSP_TRY(dsp_address_interface(local, interface, err));
    d->has_bridge = is_bridge(interface);
    FILE *list = fmemopen(d->names, sizeof d->names, "w");
    DSP_ASSERT(list);
    fputs(interface, list);
    if (everywhere)
        list_plain_interfaces(list, local->any.sa_family);
    if (!dsp_address_is_loopback(local))
        list_rdma_ports(list);
    fclose(list);
    return DSP_OK;
}

/* Opening and closing. */

static enum dsp_status configure(ucp_config_t *config, const struct devices *devices, struct dsp_error *err)
{
    /* Before 1.17, a transport's own settings go by their names without its prefix. */
    size_t tcp = dsp_ucp.minor < 17 ? strlen("TCP_") : 0;
    const struct {
        const char *variable, *value; /* A NULL value leaves the setting alone. */
        size_t skip;
    } settings[] = {
        {"UCX_NET_DEVICES", devices->names, 0},
        {"UCX_TCP_BRIDGE_ENABLE", devices->has_bridge && dsp_ucp.minor >= 16 ? "y" : NULL, tcp},
        /* No link uses UCX's shared memory, where one stopped sender blocks all others. It would still take
         * 4 MB of /dev/shm, and leave a file there if the process were killed as it started. */
        {"UCX_SHM_DEVICES", "", 0},
        /* The newer protocols never complete a receive whose sender has died. */
        {"UCX_PROTO_ENABLE", "n", 0},
        /* Without this, an unreachable peer blocks the event loop. */
        {"UCX_TCP_CONN_NB", "y", tcp},
        /* TCP completes a zero-copy send twice, and aborts, if the peer dies in the middle of it. RDMA's
         * rendezvous is not affected by this threshold. */
        {"UCX_ZCOPY_THRESH", "inf", 0},
        /* Each segment costs a system call, and the default is only 8 kB. */
        {"UCX_TCP_TX_SEG_SIZE", DSP_UCX_TCP_SEGMENT_SIZE, tcp},
        {"UCX_TCP_RX_SEG_SIZE", DSP_UCX_TCP_SEGMENT_SIZE, tcp},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(settings); i++) {
        const char *name = settings[i].variable + strlen("UCX_") + settings[i].skip;
        if (settings[i].value && !getenv(settings[i].variable) &&
            dsp_ucx_check(dsp_ucp.config_modify(config, name, settings[i].value), "take it", err) != DSP_OK)
            return dsp_wrap(err, "%s=%s", settings[i].variable, settings[i].value);
    }
    return DSP_OK;
}

static enum dsp_status init(const ucp_config_t *config, ucp_context_h *out, struct dsp_error *err)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                           .mt_workers_shared = true}; /* For dsp_ucx_register() beside the loop. */
    /* Nothing that an older library lacks is asked of it, so it need not warn of newer headers. */
    unsigned minor = DSP_MIN(UCP_API_MINOR, dsp_ucp.minor);
    return dsp_ucx_check(dsp_ucp.init_version(UCP_API_MAJOR, minor, &params, config, out), "start", err);
}

static enum dsp_status start(const union dsp_address *local, ucp_context_h *out, struct dsp_error *err)
{
    struct devices devices;
    ucp_config_t *config;
    DSP_TRY(dsp_ucx_load(err));
    DSP_TRY(choose_devices(local, &devices, err));
    DSP_TRY(dsp_ucx_check(dsp_ucp.config_read(NULL, NULL, &config), "read its UCX_* settings", err));
    enum dsp_status status = configure(config, &devices, err);
    if (status == DSP_OK)
        status = init(config, out, err);
    dsp_ucp.config_release(config);
    return status;
}

struct dsp_ucx *dsp_ucx_open(const union dsp_address *local, const char *name)
{
    struct dsp_ucx *u = DSP_NEW(struct dsp_ucx);
    u->name = name;
    if ((u->is_unused = !local)) {
        dsp_error_set(&u->failure, DSP_ERR_SYSTEM, "it is a guest");
        return u;
    }
    const char *devices = getenv("UCX_NET_DEVICES");
    u->on_loopback = devices ? strcmp(devices, "lo") == 0 : dsp_address_is_loopback(local);
    if (start(local, &u->context, &u->failure) == DSP_OK)
        return u;
    u->context = NULL;
    if (dsp_ucp.is_bundled && (devices || getenv("UCX_TLS"))) /* Clusters set these for their own UCX. */
        dsp_wrap(&u->failure, "UCX_TLS or UCX_NET_DEVICES is set, and RDMA needs DSPARAM_UCX=system");
    return u;
}

static void release(const struct dsp_ucx *u, struct registration *r)
{
    if (u->context)
        dsp_ucp.mem_unmap(u->context, r->handle);
    if (r->allocated)
        free(r->start);
    free(r);
}

void dsp_ucx_close(struct dsp_ucx *u)
{
    if (!u)
        return;
    for (struct registration *r = LIST_FIRST(&u->registrations), *after; r; r = after) {
        after = LIST_NEXT(r, next);
        release(u, r);
    }
    if (u->context)
        dsp_ucp.cleanup(u->context);
    free(u);
}

enum dsp_status dsp_ucx_context(const struct dsp_ucx *u, ucp_context_h *out, struct dsp_error *err)
{
    *out = u->context;
    if (u->context)
        return DSP_OK;
    *err = u->failure;
    return dsp_error_code(err);
}

const char *dsp_ucx_name(const struct dsp_ucx *u)
{
    return u->name;
}

bool dsp_ucx_is_on_loopback(const struct dsp_ucx *u)
{
    return u->on_loopback;
}

void dsp_ucx_describe_obstacle(const struct dsp_ucx *u, char *text, size_t size)
{
    const char *transports = getenv("UCX_TLS"), *devices = getenv("UCX_NET_DEVICES");
    if (access("/sys/class/net/lo", F_OK) != 0)
        snprintf(text, size, "has no /sys/class/net, where UCX looks for interfaces");
    else if (dsp_ucp.minor == 20 && u->on_loopback) /* It takes the host's id for an address to route to. */
        snprintf(text, size,
                 "has UCX 1.20, which cannot connect over loopback: use another version, or give "
                 "--listen the address of another interface");
    else if (transports || devices)
        snprintf(text, size, "has UCX_TLS=%s and UCX_NET_DEVICES=%s", transports ? transports : "(unset)",
                 devices ? devices : "(unset)");
    else
        snprintf(text, size, "%s", "");
}

bool dsp_ucx_supports_cuda(const struct dsp_ucx *u)
{
    ucp_context_attr_t about = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    return u->context && dsp_ucp.context_query(u->context, &about) == UCS_OK &&
           about.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA);
}

/* Registered memory. */

static struct registration *find(const struct dsp_ucx *u, const void *start, size_t size)
{
    struct registration *r;
    LIST_FOREACH(r, &u->registrations, next)
        if (size <= r->size && (uintptr_t)start - (uintptr_t)r->start <= r->size - size)
            return r;
    return NULL;
}

static enum dsp_status map(const struct dsp_ucx *u, void *start, size_t size, ucs_memory_type_t memory,
                           ucp_mem_h *handle, struct dsp_error *err)
{
    ucp_context_h context;
    DSP_TRY(dsp_ucx_context(u, &context, err));
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = start,
        .length = size,
        .memory_type = memory,
    };
    ucs_status_t status = dsp_ucp.mem_map(context, &params, handle);
    if (status != UCS_OK)
        return dsp_fail(err, DSP_ERR_MEMORY, "UCX cannot register %zu bytes of %s's %s: %s", size, u->name,
                        memory == UCS_MEMORY_TYPE_HOST ? "memory (see ulimit -l)" : "GPU",
                        dsp_ucp.status_string(status));
    return DSP_OK;
}

enum dsp_status dsp_ucx_register(struct dsp_ucx *u, void *start, size_t size, ucs_memory_type_t memory,
                                 struct dsp_error *err)
{
    ucp_mem_h handle = NULL;
    if (find(u, start, size))
        return DSP_OK;
    if (!u->is_unused)
        DSP_TRY(map(u, start, size, memory, &handle, err));
    struct registration *r = DSP_NEW(struct registration);
    *r = (struct registration){.start = start, .size = size, .handle = handle};
    LIST_INSERT_HEAD(&u->registrations, r, next);
    return DSP_OK;
}

void dsp_ucx_deregister(struct dsp_ucx *u, const void *start)
{
    struct registration *r = find(u, start, 1);
    if (!r)
        return;
    LIST_REMOVE(r, next);
    release(u, r);
}

enum dsp_status dsp_ucx_alloc(struct dsp_ucx *u, size_t size, void **out, struct dsp_error *err)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size = dsp_round_up(size, page);
    void *memory = aligned_alloc(page, size);
    if (!memory)
        return dsp_fail(err, DSP_ERR_MEMORY, "cannot allocate %zu bytes for messages", size);
    if (dsp_ucx_register(u, memory, size, UCS_MEMORY_TYPE_HOST, err) != DSP_OK) {
        free(memory);
        return dsp_error_code(err);
    }
    find(u, memory, size)->allocated = true;
    *out = memory;
    return DSP_OK;
}

ucp_mem_h dsp_ucx_handle(const struct dsp_ucx *u, const void *payload, size_t size)
{
    const struct registration *r = find(u, payload, size);
    DSP_ASSERT(r);
    return r->handle;
}
