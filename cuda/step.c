/* The operations of a step: summing parts, and applying optimizers. Kernels read and write device memory and
 * pinned memory directly. Only pageable host memory is staged. */

#include "cuda/device.h"

/* One launch, for `pass`'s elements from `at` on. Its parts arrive in one bank of the scratch while the
 * launch before it reads the other. `mapped` has each part's device pointer, or NULL if it is to be staged.
 */
static void reduce_pass(struct dsp_gpu *g, struct dsp_reduce pass, const char *const *mapped, size_t at,
                        double *norm_terms)
{
    struct dsp_cuda_queue *q = &g->queue;
    struct dsp_part parts[DSP_CUDA_MAX_PARTS];
    size_t bank = g->pass_count++ % DSP_GPU_BANKS;
    DSP_CUDA_CALL(q, cudaStreamWaitEvent, q->uploads, g->bank_read[bank], 0);
    for (size_t i = 0; i < pass.part_count; i++) {
        size_t size = dsp_dtype_size(pass.parts[i].type);
        parts[i] = pass.parts[i];
        if (mapped[i]) {
            parts[i].values = mapped[i] + at * size;
        } else {
            void *room = g->scratch->parts[bank][i];
            dsp_cuda_upload(q, room, (const char *)parts[i].values + at * size, pass.count * size);
            parts[i].values = room;
        }
    }
    pass.parts = parts;
    dsp_cuda_follow(q, q->stream, q->uploads);
    DSP_CUDA_CALL(q, dsp_cuda_launch_reduce, q->stream, &pass, norm_terms);
    DSP_CUDA_CALL(q, cudaEventRecord, g->bank_read[bank], q->stream);
}

static void reduce_parts(struct dsp_gpu *g, const struct dsp_reduce *r, double *norm_terms)
{
    DSP_AUTOFREE const char **mapped = dsp_alloc(r->part_count, sizeof *mapped);
    size_t chunk = r->count;
    for (size_t i = 0; i < r->part_count; i++) {
        mapped[i] = dsp_cuda_device_pointer(&g->queue, r->parts[i].values);
        if (!mapped[i])
            chunk = DSP_GPU_CHUNK;
    }
    dsp_cuda_follow(&g->queue, g->queue.uploads, g->queue.stream); /* Other operations use the scratch too. */
    for (size_t at = 0; at < r->count; at += chunk) {
        for (size_t first = 0; first < r->part_count; first += DSP_CUDA_MAX_PARTS) {
            struct dsp_reduce pass = {
                .sum = r->sum + at,
                .count = DSP_MIN(r->count - at, chunk),
                .accumulate = r->accumulate || first > 0,
                .parts = r->parts + first,
                .part_count = DSP_MIN(r->part_count - first, DSP_CUDA_MAX_PARTS),
            };
            bool last = first + pass.part_count == r->part_count;
            reduce_pass(g, pass, mapped + first, at, last ? norm_terms : NULL);
        }
    }
}

static double add_norm_terms(struct dsp_gpu *g)
{
    double total = 0;
    struct dsp_cuda_download download = {.from = g->scratch->norm_terms,
                                         .bytes = sizeof g->scratch->norm_terms};
    while (dsp_cuda_download_next(&g->queue, &download))
        for (size_t i = 0; i < download.size / sizeof(double); i++)
            total += ((const double *)download.piece)[i];
    return total;
}

void dsp_gpu_reduce(struct dsp_device *d, const struct dsp_reduce *r)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    struct dsp_cuda_queue *q = &g->queue;
    double *norm_terms = r->squared_norm ? g->scratch->norm_terms : NULL;
    if (norm_terms)
        DSP_CUDA_CALL(q, cudaMemsetAsync, norm_terms, 0, sizeof g->scratch->norm_terms, q->stream);

    if (r->part_count == 0)
        DSP_CUDA_CALL(q, dsp_cuda_launch_reduce, q->stream, r, norm_terms);
    else
        reduce_parts(g, r, norm_terms);

    if (r->squared_norm)
        *r->squared_norm = add_norm_terms(g);
}

static void merge_part(struct dsp_gpu *g, const struct dsp_merge *m)
{
    struct dsp_cuda_queue *q = &g->queue;
    const char *mapped = dsp_cuda_device_pointer(q, m->parts->values);
    size_t size = dsp_dtype_size(m->parts->type),
           chunk = mapped ? m->count : sizeof g->scratch->floats / size;
    for (size_t at = 0; at < m->count; at += chunk) {
        struct dsp_part part = {mapped ? (const void *)mapped : g->scratch->floats, m->parts->type, 1};
        struct dsp_merge pass = {m->bins + at,
                                 DSP_MIN(m->count - at, chunk),
                                 m->accumulate,
                                 &part,
                                 1,
                                 m->sum ? m->sum + at : NULL};
        if (!mapped) {
            dsp_cuda_follow(q, q->uploads, q->stream);
            dsp_cuda_upload(q, g->scratch->floats, (const char *)m->parts->values + at * size,
                            pass.count * size);
            dsp_cuda_follow(q, q->stream, q->uploads);
        }
        DSP_CUDA_CALL(q, dsp_cuda_launch_merge, q->stream, &pass);
    }
}

void dsp_gpu_merge(struct dsp_device *d, const struct dsp_merge *m)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    if (m->part_count == 0)
        DSP_CUDA_CALL(&g->queue, dsp_cuda_launch_merge, g->queue.stream, m);
    for (size_t i = 0; i < m->part_count; i++)
        merge_part(g, &(struct dsp_merge){m->bins, m->count, m->accumulate || i > 0, &m->parts[i], 1,
                                          i + 1 == m->part_count ? m->sum : NULL});
}

/* Takes up to DSP_CUDA_MAX_SPANS spans. */
static void lamb_norms_batch(struct dsp_gpu *g, const struct dsp_update *u, struct dsp_norms *norms)
{
    struct dsp_cuda_queue *q = &g->queue;
    struct dsp_norms *terms = g->scratch->span_terms;
    struct dsp_cuda_download download = {.from = terms,
                                         .bytes = u->span_count * DSP_CUDA_SPAN_TERMS * sizeof *terms};
    DSP_CUDA_CALL(q, cudaMemsetAsync, terms, 0, download.bytes, q->stream);
    DSP_CUDA_CALL(q, dsp_cuda_launch_lamb_norms, q->stream, u, terms);

    memset(norms, 0, u->span_count * sizeof *norms);
    for (size_t done = 0; dsp_cuda_download_next(q, &download);) {
        const struct dsp_norms *piece = download.piece;
        for (size_t i = 0; i < download.size / sizeof *piece; i++, done++) {
            norms[done / DSP_CUDA_SPAN_TERMS].params += piece[i].params;
            norms[done / DSP_CUDA_SPAN_TERMS].direction += piece[i].direction;
        }
    }
}

void dsp_gpu_lamb_norms(struct dsp_device *d, const struct dsp_update *u, struct dsp_norms *norms)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    struct dsp_update batch = *u;
    for (size_t first = 0; first < u->span_count; first += DSP_CUDA_MAX_SPANS) {
        batch.spans = u->spans + first;
        batch.span_count = DSP_MIN(u->span_count - first, DSP_CUDA_MAX_SPANS);
        lamb_norms_batch(g, &batch, norms + first);
    }
}

/* The values cross the bus once, however many copies there are. */
static void stage_range(struct dsp_gpu *g, const struct dsp_update *u, size_t begin, size_t end)
{
    for (size_t at = begin; at < end; at += DSP_GPU_FLOATS) {
        struct dsp_cuda_download download =
            dsp_gpu_round(g, u->copy_type, true, u->params + at, DSP_MIN(end - at, DSP_GPU_FLOATS), 1);
        while (dsp_cuda_download_next(&g->queue, &download))
            for (size_t i = 0; i < u->copy_count; i++)
                memcpy((char *)(u->copies[i] + at) + download.offset, download.piece, download.size);
    }
}

/* Each download ends in a wait, so spans that adjoin share one. */
static void stage_copies(struct dsp_gpu *g, const struct dsp_update *u)
{
    for (size_t i = 0; u->copy_count > 0 && i < u->span_count;) {
        size_t begin = u->spans[i].offset, end = begin;
        while (i < u->span_count && u->spans[i].offset == end)
            end += u->spans[i++].count;
        stage_range(g, u, begin, end);
    }
}

void dsp_gpu_update(struct dsp_device *d, const struct dsp_update *u)
{
    struct dsp_gpu *g = dsp_gpu_enter(d);
    DSP_AUTOFREE float **mapped = dsp_alloc(2 * u->copy_count, sizeof *mapped);
    float **pageable = mapped + u->copy_count;
    struct dsp_update direct = *u, staged = *u;
    direct.copies = mapped;
    staged.copies = pageable;
    direct.copy_count = staged.copy_count = 0;
    for (size_t i = 0; i < u->copy_count; i++) {
        float *copy = dsp_cuda_device_pointer(&g->queue, u->copies[i]);
        if (copy)
            mapped[direct.copy_count++] = copy;
        else
            pageable[staged.copy_count++] = u->copies[i];
    }
    DSP_CUDA_CALL(&g->queue, dsp_cuda_launch_update, g->queue.stream, &direct);
    stage_copies(g, &staged);
}
