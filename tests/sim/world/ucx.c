/* The part of proto/ucx.h that is called from outside the transport. It only keeps track of what is
 * registered. */
#include "tests/sim/world/ucx.h"

#include "tests/sim/world/kernel.h"

struct dsp_ucx {
    char unused;
};

struct range {
    SLIST_ENTRY(range) next;
    const struct sim_process *owner; /* NULL once it is deregistered. */
    const char *start;
    size_t size;
};

static SLIST_HEAD(, range) ranges;

static struct range *find(const void *start, size_t size)
{
    struct range *r;
    SLIST_FOREACH(r, &ranges, next)
    if (r->owner == sim_self() && size <= r->size && (uintptr_t)start - (uintptr_t)r->start <= r->size - size)
        return r;
    return NULL;
}

bool sim_ucx_is_registered(const void *start, size_t size)
{
    return find(start, size);
}

enum dsp_status dsp_ucx_register(DSP_UNUSED struct dsp_ucx *u, void *start, size_t size,
                                 DSP_UNUSED ucs_memory_type_t memory, DSP_UNUSED struct dsp_error *err)
{
    if (find(start, size))
        return DSP_OK;
    struct range *r = DSP_NEW(struct range);
    *r = (struct range){.owner = sim_self(), .start = start, .size = size};
    SLIST_INSERT_HEAD(&ranges, r, next);
    return DSP_OK;
}

void dsp_ucx_deregister(DSP_UNUSED struct dsp_ucx *u, const void *start)
{
    struct range *r = find(start, 1);
    if (r)
        r->owner = NULL;
}

enum dsp_status dsp_ucx_alloc(struct dsp_ucx *u, size_t size, void **out, struct dsp_error *err)
{
    *out = dsp_alloc(1, size);
    return dsp_ucx_register(u, *out, size, UCS_MEMORY_TYPE_HOST, err);
}

struct dsp_ucx *dsp_ucx_open(DSP_UNUSED const union dsp_address *local, DSP_UNUSED const char *name)
{
    return DSP_NEW(struct dsp_ucx);
}

void dsp_ucx_close(struct dsp_ucx *u)
{
    free(u);
}

bool dsp_ucx_supports_cuda(DSP_UNUSED const struct dsp_ucx *u)
{
    return false;
}

enum dsp_status dsp_ucx_load(DSP_UNUSED struct dsp_error *err)
{
    return DSP_OK;
}

const char *dsp_ucx_description(void)
{
    return "a simulated UCX";
}

const char *dsp_ucx_signature(void)
{
    return "a simulated UCX";
}

enum dsp_status dsp_ucx_check_peer(DSP_UNUSED const char *own_name, DSP_UNUSED const char *peer_name,
                                   DSP_UNUSED const char *signature, DSP_UNUSED bool over_loopback,
                                   DSP_UNUSED struct dsp_error *err)
{
    return DSP_OK;
}
