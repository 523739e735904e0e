#include "cpu/cpu.h"

#include <sys/mman.h>

#include "common/text.h"
#include "cpu/device.h"

/* Elements in a tile: about as much work as it takes to wake a thread, so smaller calls wake none. */
#define TILE ((size_t)1 << 16)

/* Tiles are run in rounds of this many, so that what is kept per tile fits on the stack. */
#define ROUND 1024

/* Smaller sums and copies are written through the cache, where the reader may still find them. */
#define NON_TEMPORAL_FROM TILE

#define HUGE_PAGE ((size_t)2 << 20)

static enum dsp_status alloc(struct dsp_device *d DSP_UNUSED, size_t bytes, void **out, struct dsp_error *err)
{
    bool huge = bytes >= HUGE_PAGE;
    void *memory;
    if (posix_memalign(&memory, huge ? HUGE_PAGE : DSP_CACHE_LINE, DSP_MAX(bytes, 1)) != 0)
        return dsp_fail(err, DSP_ERR_MEMORY, "cannot allocate %sB", dsp_text_count((double)bytes).text);
    if (huge)
        madvise(memory, bytes, MADV_HUGEPAGE); /* Only advice: small pages work too. */
    *out = memset(memory, 0, bytes);
    return DSP_OK;
}

static void release(struct dsp_device *d DSP_UNUSED, void *memory)
{
    free(memory);
}

/* The kernel takes the pages only if it needs them. Otherwise the next write need not wait for zeroed ones.
 */
static void discard(struct dsp_device *d DSP_UNUSED, void *memory, size_t bytes)
{
    if (bytes >= HUGE_PAGE)
        madvise(memory, bytes / HUGE_PAGE * HUGE_PAGE, MADV_FREE);
}

static void copy(struct dsp_device *d DSP_UNUSED, void *to, const void *from, size_t bytes)
{
    if (bytes > 0)
        memcpy(to, from, bytes);
}

static void download_as(struct dsp_device *d, void *host, enum dsp_dtype type, const float *from,
                        size_t count, float scale)
{
    dsp_cpu_of(d)->simd->convert->narrow(host, type, from, count, scale);
}

struct reduce_round {
    const struct dsp_step_kernels *kernels;
    const struct dsp_reduce *args;
    size_t first_tile;
    double *squares; /* Per tile. */
};

static void reduce_tile(void *context, size_t tile)
{
    const struct reduce_round *r = context;
    /* A sum that is added to is read anyway. */
    bool non_temporal = !r->args->accumulate && r->args->count >= NON_TEMPORAL_FROM;
    r->squares[tile] =
        r->kernels->reduce(r->args, dsp_tile_range(r->first_tile + tile, TILE, r->args->count), non_temporal);
}

static void reduce(struct dsp_device *d, const struct dsp_reduce *args)
{
    struct dsp_cpu *cpu = dsp_cpu_of(d);
    double squares[ROUND], total = 0;
    struct reduce_round round = {.kernels = cpu->simd->step, .args = args, .squares = squares};
    for (size_t tiles = dsp_ceil_div(args->count, TILE); round.first_tile < tiles;
         round.first_tile += ROUND) {
        size_t count = DSP_MIN(ROUND, tiles - round.first_tile);
        dsp_pool_run(cpu->pool, count, reduce_tile, &round);
        for (size_t tile = 0; tile < count; tile++)
            total += squares[tile];
    }
    if (args->squared_norm)
        *args->squared_norm = total;
}

struct merge_run {
    const struct dsp_convert_kernels *kernels;
    const struct dsp_merge *args;
};

static void merge_tile(void *context, size_t tile)
{
    const struct merge_run *r = context;
    r->kernels->merge(r->args, dsp_tile_range(tile, TILE, r->args->count));
}

static void merge(struct dsp_device *d, const struct dsp_merge *args)
{
    struct dsp_cpu *cpu = dsp_cpu_of(d);
    dsp_pool_run(cpu->pool, dsp_ceil_div(args->count, TILE), merge_tile,
                 &(struct merge_run){cpu->simd->convert, args});
}

/* A place in an update's spans laid end to end. Tiles are cut from that line, so many small spans make one.
 */
struct place {
    size_t span, done;
};

/* Moves `at` over at most `limit` elements of its span, and returns them. */
static struct dsp_range advance(const struct dsp_update *args, struct place *at, size_t limit)
{
    const struct dsp_span *span = &args->spans[at->span];
    size_t begin = span->offset + at->done, count = DSP_MIN(limit, span->count - at->done);
    at->done += count;
    if (at->done == span->count)
        *at = (struct place){.span = at->span + 1};
    return (struct dsp_range){begin, begin + count};
}

static void skip_tile(const struct dsp_update *args, struct place *at)
{
    for (size_t left = TILE; left > 0 && at->span < args->span_count;) {
        struct dsp_range piece = advance(args, at, left);
        left -= piece.end - piece.begin;
    }
}

/* Moves `at` over one round, and returns how many tiles that has. */
static size_t cut_tiles(const struct dsp_update *args, struct place *at, struct place starts[ROUND])
{
    size_t tiles = 0;
    for (; tiles < ROUND && at->span < args->span_count; skip_tile(args, at))
        starts[tiles++] = *at;
    return tiles;
}

struct lamb_norms_round {
    const struct dsp_step_kernels *kernels;
    const struct dsp_update *args;
    struct dsp_norms *norms; /* Per span. The tile in which it begins writes here. */
    struct place starts[ROUND];
    struct dsp_norms carried[ROUND]; /* A tile's share of a span that began before it. */
};

static void lamb_norms_tile(void *context, size_t tile)
{
    struct lamb_norms_round *r = context;
    struct place at = r->starts[tile];
    r->carried[tile] = (struct dsp_norms){0};
    for (size_t left = TILE; left > 0 && at.span < r->args->span_count;) {
        const struct dsp_rule *rule = &r->args->spans[at.span].rule;
        struct dsp_norms *norms = at.done == 0 ? &r->norms[at.span] : &r->carried[tile];
        struct dsp_range piece = advance(r->args, &at, left);
        *norms = rule->kind == DSP_RULE_LAMB ? r->kernels->lamb_norms(r->args, rule, piece)
                                             : (struct dsp_norms){0};
        left -= piece.end - piece.begin;
    }
}

static void lamb_norms(struct dsp_device *d, const struct dsp_update *args, struct dsp_norms *norms)
{
    struct dsp_cpu *cpu = dsp_cpu_of(d);
    struct lamb_norms_round round = {.kernels = cpu->simd->step, .args = args, .norms = norms};
    for (struct place at = {0}; at.span < args->span_count;) {
        size_t tiles = cut_tiles(args, &at, round.starts);
        dsp_pool_run(cpu->pool, tiles, lamb_norms_tile, &round);
        for (size_t tile = 0; tile < tiles; tile++) {
            norms[round.starts[tile].span].params += round.carried[tile].params;
            norms[round.starts[tile].span].direction += round.carried[tile].direction;
        }
    }
}

struct update_round {
    const struct dsp_step_kernels *kernels;
    const struct dsp_update *args;
    bool non_temporal;
    struct place *starts; /* Per tile. */
};

static void update_tile(void *context, size_t tile)
{
    const struct update_round *r = context;
    struct place at = r->starts[tile];
    for (size_t left = TILE; left > 0 && at.span < r->args->span_count;) {
        const struct dsp_rule *rule = &r->args->spans[at.span].rule;
        struct dsp_range piece = advance(r->args, &at, left);
        r->kernels->update(r->args, rule, piece, r->non_temporal);
        left -= piece.end - piece.begin;
    }
}

static void update(struct dsp_device *d, const struct dsp_update *args)
{
    struct dsp_cpu *cpu = dsp_cpu_of(d);
    size_t elements = 0;
    for (size_t i = 0; i < args->span_count; i++)
        elements += args->spans[i].count;

    struct place starts[ROUND];
    struct update_round round = {cpu->simd->step, args, .non_temporal = elements >= NON_TEMPORAL_FROM,
                                 .starts = starts};
    for (struct place at = {0}; at.span < args->span_count;)
        dsp_pool_run(cpu->pool, cut_tiles(args, &at, starts), update_tile, &round);
}

static enum dsp_status sync_device(struct dsp_device *d DSP_UNUSED, struct dsp_error *err DSP_UNUSED)
{
    return DSP_OK;
}

static void close_cpu(struct dsp_device *d)
{
    struct dsp_cpu *cpu = dsp_cpu_of(d);
    dsp_pool_close(cpu->pool);
    free(cpu);
}

static const struct dsp_device_ops ops = {
    .alloc = alloc,
    .release = release,
    .discard = discard,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .download_as = download_as,
    .reduce = reduce,
    .merge = merge,
    .lamb_norms = lamb_norms,
    .update = update,
    .sync = sync_device,
    .close = close_cpu,
};

enum dsp_status dsp_cpu_open_at(const struct dsp_simd *level, unsigned threads, struct dsp_device **out,
                                struct dsp_error *err)
{
    struct dsp_pool *pool;
    DSP_TRY(dsp_pool_open(threads, &pool, err));
    struct dsp_cpu *cpu = DSP_NEW(struct dsp_cpu);
    *cpu = (struct dsp_cpu){.device.ops = &ops, .simd = level, .pool = pool};
    threads = dsp_pool_threads(pool);
    snprintf(cpu->device.name, sizeof cpu->device.name, "cpu (%s, %u thread%s)", level->name, threads,
             threads == 1 ? "" : "s");
    *out = &cpu->device;
    return DSP_OK;
}

enum dsp_status dsp_cpu_open(unsigned threads, struct dsp_device **out, struct dsp_error *err)
{
    const struct dsp_simd *level;
    DSP_TRY(dsp_simd_choose(getenv("DSPARAM_SIMD"), &level, err));
    return dsp_cpu_open_at(level, threads, out, err);
}
