/* A libucp.so.0 that stands in for RDMA and for CUDA support. It is the real library, except that it aborts
 * on a payload that would have to be registered for the occasion, and that a buffer which is said to be
 * CUDA's gets a second mapping, which the host may touch.
 *
 * So it checks the label on every buffer: the GPU's memory faults without one, and private memory cannot be
 * mapped again. It shows nothing about UCX's own CUDA transports. DSPARAM_EMULATED_QUIRK=lossy-ucx makes it
 * receive into the wrong place, `count-ucx` makes it report each registration, `locked-ucx` makes it
 * refuse them as a low `ulimit -l` would, and `mute-ucx` makes it fail every send that has a payload. */
#include "proto/ucx_library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PAGE 4096

static void *library;

__attribute__((constructor)) static void load(void)
{
    if (!(library = dlopen(REAL_UCX, RTLD_NOW | RTLD_LOCAL)))
        abort();
}

#define REAL(name) ((__typeof__(name) *)dlsym(library, #name))

static bool has_quirk(const char *name)
{
    const char *quirks = getenv("DSPARAM_EMULATED_QUIRK");
    return quirks && strstr(quirks, name);
}

static ucs_status_t map(ucp_context_h context, const ucp_mem_map_params_t *given, ucp_mem_h *handle)
{
    if (has_quirk("locked-ucx"))
        return UCS_ERR_IO_ERROR;
    if (has_quirk("count-ucx"))
        fprintf(stderr, "registered %zu bytes\n", given->length);
    ucp_mem_map_params_t params = *given;
    params.memory_type = UCS_MEMORY_TYPE_HOST;
    return REAL(ucp_mem_map)(context, &params, handle);
}

/* UCX itself checks that the payload lies in the handle's range, which a second mapping does not. */
static void check_handle(size_t size, ucp_request_param_t *param)
{
#if UCP_API_MINOR >= 13
    if (size > 0 && !(param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH))
        abort();
    if (param->memory_type == UCS_MEMORY_TYPE_CUDA)
        param->op_attr_mask &= ~UCP_OP_ATTR_FIELD_MEMH;
#else
    (void)size, (void)param;
#endif
}

/* The mapping is never undone: tests are short. */
static void *expose(const void *buffer, size_t size, ucp_request_param_t *param)
{
    check_handle(size, param);
    if (!(param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) || param->memory_type != UCS_MEMORY_TYPE_CUDA)
        return (void *)buffer;
    param->memory_type = UCS_MEMORY_TYPE_HOST;
    size_t lead = (uintptr_t)buffer % PAGE;
    char *alias = mremap((char *)buffer - lead, 0, lead + size, MREMAP_MAYMOVE);
    if (alias == MAP_FAILED || mprotect(alias, lead + size, PROT_READ | PROT_WRITE) != 0)
        abort();
    return alias + lead;
}

static ucs_status_t query(ucp_context_h context, ucp_context_attr_t *about)
{
    ucs_status_t status = REAL(ucp_context_query)(context, about);
    about->memory_types |= UCS_BIT(UCS_MEMORY_TYPE_CUDA);
    return status;
}

static ucs_status_ptr_t send_from(ucp_ep_h endpoint, unsigned id, const void *header, size_t header_size,
                                  const void *buffer, size_t size, const ucp_request_param_t *given)
{
    if (size > 0 && has_quirk("mute-ucx"))
        return UCS_STATUS_PTR(UCS_ERR_IO_ERROR);
    ucp_request_param_t param = *given;
    buffer = expose(buffer, size, &param);
    return REAL(ucp_am_send_nbx)(endpoint, id, header, header_size, buffer, size, &param);
}

static ucs_status_ptr_t receive_into(ucp_worker_h worker, void *descriptor, void *buffer, size_t size,
                                     const ucp_request_param_t *given)
{
    ucp_request_param_t param = *given;
    void *place = expose(buffer, size, &param);
    if (place != buffer && has_quirk("lossy-ucx"))
        place = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return REAL(ucp_am_recv_data_nbx)(worker, descriptor, place, size, &param);
}

static void *find(const char *name)
{
    if (strcmp(name, "ucp_context_query") == 0)
        return query;
    if (strcmp(name, "ucp_mem_map") == 0)
        return map;
    if (strcmp(name, "ucp_am_send_nbx") == 0)
        return send_from;
    if (strcmp(name, "ucp_am_recv_data_nbx") == 0)
        return receive_into;
    return dlsym(library, name);
}

/* dlsym() runs the resolver, and returns its answer. */
#define EXPORT(name)                                                    \
    __attribute__((used)) static __typeof__(name) *resolve_##name(void) \
    {                                                                   \
        return find(#name);                                             \
    }                                                                   \
    __attribute__((visibility("default"), ifunc("resolve_" #name))) __typeof__(name)(name);
#define EXPORT_UCP(name) EXPORT(ucp_##name)

DSP_UCX_CALLS(EXPORT_UCP)
EXPORT(ucs_status_string)
