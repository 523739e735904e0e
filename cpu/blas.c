#include "cpu/blas.h"

#include <cblas.h>
#include <dlfcn.h>

#include "cpu/device.h"

#define LIBRARY "libopenblas.so.0"

/* The longest side of a tile. Each tile packs its operands anew, so smaller ones lose speed on one thread;
 * larger ones leave small models too few to share out. */
#define SIDE 256

/* Sides are multiples of this, which suits the register blocks of OpenBLAS's kernels. */
#define SIDE_UNIT 16

static void *library;
static __typeof__(cblas_sgemm) *sgemm;

/* OpenBLAS starts its threads as it loads, and only the environment can prevent that. A build that uses
 * OpenMP reads the second variable. */
static void *open_without_threads(void)
{
    static const char *const names[] = {"OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"};
    char *before[DSP_COUNT_OF(names)];
    for (size_t i = 0; i < DSP_COUNT_OF(names); i++) {
        const char *value = getenv(names[i]);
        before[i] = value ? dsp_strdup(value) : NULL;
        setenv(names[i], "1", true);
    }
    void *handle = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    for (size_t i = 0; i < DSP_COUNT_OF(names); i++) {
        if (before[i])
            setenv(names[i], before[i], true);
        else
            unsetenv(names[i]);
        free(before[i]);
    }
    return handle;
}

enum dsp_status dsp_blas_load(const char **kernels, struct dsp_error *err)
{
    if (!library)
        library = open_without_threads();
    if (!library)
        return dsp_fail(err, DSP_ERR_DEVICE, "cannot load OpenBLAS: %s", dlerror());
    __typeof__(openblas_get_corename) *core_name = dlsym(library, "openblas_get_corename");
    sgemm = dlsym(library, "cblas_sgemm");
    if (!core_name || !sgemm)
        return dsp_fail(err, DSP_ERR_DEVICE, LIBRARY " was built without CBLAS");
    *kernels = core_name();
    return DSP_OK;
}

/* Cuts `size` into nearly equal sides, so that no tile is a sliver. */
static size_t side_for(size_t size)
{
    return size <= SIDE ? SIDE : dsp_round_up(dsp_ceil_div(size, dsp_ceil_div(size, SIDE)), SIDE_UNIT);
}

size_t dsp_product_tile_count(const struct dsp_product *p)
{
    return dsp_ceil_div(p->rows, side_for(p->rows)) * dsp_ceil_div(p->columns, side_for(p->columns));
}

struct dsp_product_tile dsp_product_tile(const struct dsp_product *p, size_t index)
{
    size_t height = side_for(p->rows), width = side_for(p->columns), across = dsp_ceil_div(p->columns, width);
    return (struct dsp_product_tile){
        .rows = dsp_tile_range(index / across, height, p->rows),
        .columns = dsp_tile_range(index % across, width, p->columns),
    };
}

void dsp_product_run(const struct dsp_product *p, struct dsp_product_tile tile)
{
    size_t row = tile.rows.begin, column = tile.columns.begin;
    const float *a = p->a + (p->a_transposed ? row : row * p->depth);
    const float *b = p->b + (p->b_transposed ? column * p->depth : column);
    blasint a_step = (blasint)(p->a_transposed ? p->rows : p->depth);
    blasint b_step = (blasint)(p->b_transposed ? p->depth : p->columns);
    blasint height = (blasint)tile.rows.end - (blasint)row,
            width = (blasint)tile.columns.end - (blasint)column;
    sgemm(CblasRowMajor, p->a_transposed ? CblasTrans : CblasNoTrans,
          p->b_transposed ? CblasTrans : CblasNoTrans, height, width, (blasint)p->depth, 1, a, a_step, b,
          b_step, p->add ? 1 : 0, p->out + row * p->columns + column, (blasint)p->columns);
}
