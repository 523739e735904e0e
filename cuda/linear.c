/* Linear layers. In fp32, cuBLAS takes the matrices as they are. In 16 bits it takes rounded copies, padded
 * with zeros: its fast kernels need rows of whole 16-byte accesses, and GPT-2's vocabulary is 50,257. */
#include "cuda/device.h"

/* What cuBLAS likes best. */
#define ALIGNMENT 256

static size_t padded(size_t size)
{
    return dsp_round_up(size, DSP_CUDA_PAD);
}

/* The workspace, as offsets in bytes. */
struct layout {
    size_t in, matrix, d_out; /* The copies. */
    size_t result;            /* Of a product whose own rows are not whole accesses. */
    size_t end;
};

static size_t copy_bytes(size_t rows, size_t columns)
{
    return dsp_round_up(padded(rows) * padded(columns) * 2, ALIGNMENT);
}

static size_t result_bytes(size_t rows, size_t columns)
{
    return columns % DSP_CUDA_PAD ? rows * padded(columns) * sizeof(float) : 0;
}

static struct layout lay_out(const struct dsp_linear *l)
{
    size_t of_out = result_bytes(l->rows, l->outputs), of_d_in = result_bytes(l->rows, l->inputs);
    size_t of_d_matrix =
        l->transposed ? result_bytes(l->outputs, l->inputs) : result_bytes(l->inputs, l->outputs);
    struct layout at = {0};
    at.matrix = at.in + copy_bytes(l->rows, l->inputs);
    at.d_out = at.matrix + copy_bytes(l->inputs, l->outputs);
    at.result = at.d_out + copy_bytes(l->rows, l->outputs);
    at.end = at.result + DSP_MAX(of_out, DSP_MAX(of_d_in, of_d_matrix));
    return at;
}

size_t dsp_gpu_linear_workspace(const struct dsp_linear *l)
{
    return l->precision == DSP_F32 ? 0 : ALIGNMENT + lay_out(l).end;
}

/* One pass over one layer. */
struct pass {
    struct dsp_gpu *gpu;
    const struct dsp_linear *layer;
    struct layout at;
};

static void *room(const struct pass *p, size_t offset)
{
    char *start = p->layer->workspace;
    return start + -(uintptr_t)start % ALIGNMENT + offset;
}

static struct dsp_cuda_factor factor(const struct pass *p, size_t offset, const float *values, size_t rows,
                                     size_t columns)
{
    if (p->layer->precision == DSP_F32)
        return (struct dsp_cuda_factor){.values = values, .stride = columns};
    struct dsp_cuda_queue *q = &p->gpu->queue;
    DSP_CUDA_CALL(q, dsp_cuda_launch_pad, q->stream, room(p, offset), p->layer->precision, values, rows,
                  columns);
    return (struct dsp_cuda_factor){.values = room(p, offset), .stride = padded(columns)};
}

static struct dsp_cuda_factor transpose(struct dsp_cuda_factor f)
{
    f.transposed = !f.transposed;
    return f;
}

/* As [inputs, outputs], however it is stored. */
static struct dsp_cuda_factor matrix_factor(const struct pass *p)
{
    const struct dsp_linear *l = p->layer;
    return l->transposed ? transpose(factor(p, p->at.matrix, l->matrix.values, l->outputs, l->inputs))
                         : factor(p, p->at.matrix, l->matrix.values, l->inputs, l->outputs);
}

/* A transposed `a` has the product's rows side by side in memory. The odd ones get a product of their own, so
 * as not to slow the rest. */
static void multiply_copies(struct dsp_cuda_blas *blas, struct dsp_cuda_product product)
{
    size_t odd = product.a.transposed ? product.rows % DSP_CUDA_PAD : 0;
    product.depth = padded(product.depth);
    product.rows -= odd;
    dsp_cuda_multiply(blas, &product);
    product.a.values = (const uint16_t *)product.a.values + product.rows;
    product.out += product.rows * product.columns;
    product.rows = odd;
    dsp_cuda_multiply(blas, &product);
}

/* terms.out = a b + the terms. */
static void multiply(const struct pass *p, struct dsp_cuda_factor a, struct dsp_cuda_factor b, size_t depth,
                     struct dsp_cuda_terms terms)
{
    struct dsp_cuda_queue *q = &p->gpu->queue;
    enum dsp_dtype type = p->layer->precision;
    struct dsp_cuda_product product = {terms.rows, terms.columns, depth, type, a, b, .out = terms.out};
    if (type != DSP_F32 && terms.columns % DSP_CUDA_PAD != 0) {
        product.columns = padded(terms.columns);
        terms.padded = product.out = room(p, p->at.result);
        multiply_copies(&p->gpu->blas, product);
        DSP_CUDA_CALL(q, dsp_cuda_launch_add_terms, q->stream, &terms);
        return;
    }

    product.add = terms.bias || terms.skip;
    if (terms.bias || (terms.skip && terms.skip != terms.out))
        DSP_CUDA_CALL(q, dsp_cuda_launch_add_terms, q->stream, &terms);
    if (type == DSP_F32)
        dsp_cuda_multiply(&p->gpu->blas, &product);
    else
        multiply_copies(&p->gpu->blas, product);
}

void dsp_gpu_linear(struct dsp_device *d, const struct dsp_linear *l, const float *skip, float *out)
{
    if (l->rows == 0)
        return;
    struct pass p = {dsp_gpu_enter(d), l, lay_out(l)};
    struct dsp_cuda_factor in = factor(&p, p.at.in, l->in, l->rows, l->inputs);
    multiply(&p, in, matrix_factor(&p), l->inputs,
             (struct dsp_cuda_terms){l->rows, l->outputs, l->bias.values, skip, .out = out});
}

void dsp_gpu_linear_backward(struct dsp_device *d, const struct dsp_linear *l, const float *d_out,
                             float *d_in)
{
    if (l->rows == 0)
        return;
    struct pass p = {dsp_gpu_enter(d), l, lay_out(l)};
    struct dsp_cuda_factor in = factor(&p, p.at.in, l->in, l->rows, l->inputs);
    struct dsp_cuda_factor by_out = factor(&p, p.at.d_out, d_out, l->rows, l->outputs);
    if (l->bias.values)
        dsp_gpu_add_columns(p.gpu,
                            &(struct dsp_cuda_columns){l->rows, l->outputs, d_out, .sums = l->bias.gradient});

    float *d_matrix = l->matrix.gradient;
    if (l->transposed)
        multiply(&p, transpose(by_out), in, l->rows,
                 (struct dsp_cuda_terms){l->outputs, l->inputs, .skip = d_matrix, .out = d_matrix});
    else
        multiply(&p, transpose(in), by_out, l->rows,
                 (struct dsp_cuda_terms){l->inputs, l->outputs, .skip = d_matrix, .out = d_matrix});
    if (d_in)
        multiply(&p, by_out, transpose(matrix_factor(&p)), l->outputs,
                 (struct dsp_cuda_terms){l->rows, l->inputs, .out = d_in});
}
