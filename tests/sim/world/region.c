/* proto/region.h.
 *
 * A shared region is mapped twice from the start. Daemons get the second mapping, which is never undone, so
 * they can go on writing through it whatever becomes of the worker. */
#include "proto/region.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "proto/lending.h"
#include "tests/sim/world/kernel.h"
#include "tests/sim/world/ucx.h"

/* What a handle's secret points to. */
struct backing {
    const struct sim_process *owner;
    float *alias; /* NULL once the owner has let go. */
};

enum dsp_status dsp_machine_identify(struct dsp_machine *m, DSP_UNUSED const char *data_path,
                                     DSP_UNUSED struct dsp_error *err)
{
    snprintf(m->id, sizeof m->id, "machine %u", sim_self()->machine);
    return DSP_OK;
}

static struct backing *backing_of(const Dsp__Region *handle)
{
    void *backing;
    memcpy(&backing, &handle->secret, sizeof backing);
    return backing;
}

/* Puts new memory at `r->base`, or anywhere if that is NULL. */
static void back(struct dsp_region *r)
{
    int flags = MAP_SHARED | MAP_ANONYMOUS | (r->base ? MAP_FIXED : 0);
    size_t size = dsp_region_size(r->shape);
    *r = dsp_region_at(mmap(r->base, size, PROT_READ | PROT_WRITE, flags, -1, 0), r->shape);
    struct backing *b = DSP_NEW(struct backing);
    *b = (struct backing){sim_self(), mremap(r->base, 0, size, MREMAP_MAYMOVE)};
    DSP_ASSERT(r->base != MAP_FAILED && b->alias != MAP_FAILED);
    r->handle.secret = (uintptr_t)b;
}

enum dsp_status dsp_region_create(struct dsp_region *r, struct dsp_region_shape shape, DSP_UNUSED bool share,
                                  DSP_UNUSED bool sparse, DSP_UNUSED struct dsp_error *err)
{
    *r = (struct dsp_region){.shape = shape};
    back(r);
    return DSP_OK;
}

enum dsp_status dsp_region_renew(struct dsp_region *r, DSP_UNUSED struct dsp_error *err)
{
    SIM_CHECK(!sim_ucx_is_registered(r->base, 1), "it replaced memory that was registered");
    struct backing *old = backing_of(&r->handle);
    back(r);
    memcpy(r->base, old->alias, dsp_region_front(r->shape) * sizeof(float));
    old->alias = NULL;
    return DSP_OK;
}

void dsp_region_destroy(struct dsp_region *r)
{
    if (r->base) {
        backing_of(&r->handle)->alias = NULL;
        munmap(r->base, dsp_region_size(r->shape));
    }
    *r = (struct dsp_region){0};
}

enum dsp_status dsp_mapping_open(struct dsp_mapping *m, const Dsp__Region *handle,
                                 struct dsp_region_shape shape, struct dsp_error *err)
{
    struct backing *b = backing_of(handle);
    SIM_CHECK(b->owner->machine == sim_self()->machine, "it mapped memory on another machine");
    if (!b->alias || !b->owner->alive || sim_one_in(16))
        return dsp_fail(err, DSP_ERR_SYSTEM, "the daemon cannot map the worker's memory");
    *m = (struct dsp_mapping){b->alias, dsp_region_size(shape)};
    return DSP_OK;
}

void dsp_mapping_close(struct dsp_mapping *m)
{
    *m = (struct dsp_mapping){0};
}

/* Only a worker on a GPU leads to these, and the simulator has none. */

enum dsp_status dsp_region_commit(DSP_UNUSED struct dsp_region *r, DSP_UNUSED struct dsp_error *err)
{
    abort();
}

enum dsp_status dsp_lender_open(DSP_UNUSED uv_loop_t *loop, DSP_UNUSED uint64_t number,
                                DSP_UNUSED const int fds[DSP_LOAN_SIZE], DSP_UNUSED struct dsp_lender **out,
                                DSP_UNUSED struct dsp_error *err)
{
    abort();
}

void dsp_lender_close(struct dsp_lender *l)
{
    DSP_ASSERT(!l);
}

enum dsp_status dsp_borrower_open(DSP_UNUSED uv_loop_t *loop, DSP_UNUSED uint64_t number,
                                  DSP_UNUSED dsp_loan_fn *done, DSP_UNUSED void *context,
                                  DSP_UNUSED struct dsp_borrower **out, DSP_UNUSED struct dsp_error *err)
{
    abort();
}

void dsp_borrower_cancel(DSP_UNUSED struct dsp_borrower *b)
{
    abort();
}
