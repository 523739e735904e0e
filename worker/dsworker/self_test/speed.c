#include "worker/dsworker/self_test/speed.h"

#include "common/text.h"
#include "worker/models/gpt2.h"

#define QUICK_S 0.02 /* What takes less than this is tried at the next size. */
#define TIMING_S 0.02

/* The vectors are also matrices of this width. */
#define WIDTH ((size_t)768)
#define FIRST_ROWS 16
#define MOST_ROWS ((size_t)162030) /* 124M values. */

struct bench {
    struct dsp_device *device;
    size_t rows, count;
    float *a, *b, *c, *d; /* Each of `count` values, and one after the other. */
    float *spare;         /* Likewise, for the layers' small arrays. */
    enum dsp_rule_kind kind;
};

static void copy(const struct bench *b)
{
    b->device->ops->copy(b->device, b->a, b->b, b->count * sizeof(float));
}

static void sum(const struct bench *b)
{
    struct dsp_part parts[] = {{b->b, DSP_F32, 1}, {b->c, DSP_F32, 1}};
    static double squared_norm; /* Borrowed until the sync. */
    b->device->ops->reduce(b->device, &(struct dsp_reduce){b->a, b->count, false, parts, 2, &squared_norm});
}

static void update(const struct bench *b)
{
    struct dsp_span span = {0,
                            b->count,
                            {b->kind, .shrink = 1, .rate = 1e-3F, .beta1 = 0.9F, .gain1 = 0.1F,
                             .beta2 = 0.99F, .gain2 = 0.01F, .unbias2 = 1, .epsilon = 1e-8F}};
    struct dsp_update u = {b->a, b->b, b->c, b->d, 1, &span, .span_count = 1};
    static struct dsp_norms norms;
    if (b->kind == DSP_RULE_LAMB)
        b->device->ops->lamb_norms(b->device, &u, &norms);
    b->device->ops->update(b->device, &u);
}

static void gelu(const struct bench *b)
{
    b->device->layers->gelu(b->device, b->count, b->d, b->a);
}

static void gelu_backward(const struct bench *b)
{
    b->device->layers->gelu_backward(b->device, b->count, b->d, b->a);
}

static struct dsp_norm norm_layer(const struct bench *b)
{
    return (struct dsp_norm){
        b->rows, WIDTH, 1e-5F, b->d, {b->c, b->spare}, {b->c, b->spare + WIDTH}, b->spare + 2 * WIDTH};
}

static void norm(const struct bench *b)
{
    struct dsp_norm n = norm_layer(b);
    b->device->layers->norm(b->device, &n, b->a);
}

static void norm_backward(const struct bench *b)
{
    struct dsp_norm n = norm_layer(b);
    b->device->layers->norm_backward(b->device, &n, b->b, NULL, b->a);
}

/* Rows as long as a vocabulary, whose targets are 0: nothing writes to the second half of `spare`. */
static void cross_entropy(const struct bench *b)
{
    size_t rows = DSP_MAX(b->rows / 65, 1);
    struct dsp_cross_entropy c = {rows, b->count / rows, (const int32_t *)(b->spare + b->count / 2),
                                  b->a, b->spare,        b->spare + rows,
                                  1};
    b->device->layers->cross_entropy(b->device, &c);
}

static const struct kernel {
    const char *name;
    void (*run)(const struct bench *b);
    unsigned passes; /* The fewest times that it can read or write a whole vector. */
    enum dsp_rule_kind kind;
} kernels[] = {
    {"copy", copy, .passes = 2}, /* The others are compared with this one. */
    {"sum", sum, .passes = 3},
    {"sgd", update, 3, DSP_RULE_SGD},
    {"adagrad", update, 5, DSP_RULE_ADAGRAD},
    {"momentum", update, 5, DSP_RULE_MOMENTUM},
    {"lion", update, 5, DSP_RULE_LION},
    {"adam", update, 7, DSP_RULE_ADAM},
    {"lamb", update, 10, DSP_RULE_LAMB},
    {"gelu", gelu, .passes = 2},
    {"gelu-backward", gelu_backward, .passes = 3},
    {"layer-norm", norm, .passes = 2},
    {"norm-backward", norm_backward, .passes = 3},
    {"cross-entropy", cross_entropy, .passes = 2},
};

/* The seconds that one run takes. The shorter timings on the way warm the device up. */
static enum dsp_status time_kernel(struct bench *b, const struct kernel *k, double *seconds,
                                   struct dsp_error *err)
{
    b->kind = k->kind;
    for (unsigned runs = 1;; runs *= 2) {
        double start_s = dsp_now_s();
        for (unsigned i = 0; i < runs; i++)
            k->run(b);
        DSP_TRY(b->device->ops->sync(b->device, err));
        *seconds = (dsp_now_s() - start_s) / runs;
        if (runs > 1 && *seconds * runs >= TIMING_S)
            return DSP_OK;
    }
}

/* Zeros would take other paths through a division, so the vectors are filled, by doubling. */
static enum dsp_status resize(struct bench *b, size_t rows, struct dsp_error *err)
{
    struct dsp_device *d = b->device;
    size_t count = rows * WIDTH;
    void *memory;
    DSP_TRY(d->ops->alloc(d, 5 * count * sizeof(float), &memory, err));
    d->ops->release(d, b->a);
    float *a = memory, first[WIDTH];
    *b = (struct bench){d, rows, count, a, a + count, a + 2 * count, a + 3 * count, .spare = a + 4 * count};
    for (size_t i = 0; i < WIDTH; i++)
        first[i] = 0.25F + (float)i / WIDTH;
    d->ops->upload(d, a, first, sizeof first);
    for (size_t done = WIDTH; done < 4 * count; done *= 2)
        d->ops->copy(d, a + done, a, DSP_MIN(done, 4 * count - done) * sizeof *a);
    return d->ops->sync(d, err);
}

static enum dsp_status print_kernels(struct bench *b, struct dsp_error *err)
{
    static const struct kernel probe = {"adam", update, 7, DSP_RULE_ADAM};
    double seconds = 0, copy_speed = 0;
    for (size_t rows = FIRST_ROWS; b->rows < MOST_ROWS && 8 * seconds < QUICK_S;
         rows = DSP_MIN(8 * rows, MOST_ROWS)) {
        DSP_TRY(resize(b, rows, err));
        DSP_TRY(time_kernel(b, &probe, &seconds, err));
    }
    printf("\nOn vectors of %s values:\n", dsp_text_count((double)b->count).text);
    for (const struct kernel *k = kernels; k < kernels + DSP_COUNT_OF(kernels); k++) {
        DSP_TRY(time_kernel(b, k, &seconds, err));
        double speed = (double)(k->passes * b->count * sizeof(float)) / seconds;
        copy_speed = k == kernels ? speed : copy_speed;
        printf("%-16s %9.2f GB/s %6.1f%% of a copy\n", k->name, speed / 1e9, 100 * speed / copy_speed);
    }
    return DSP_OK;
}

#define GPT2_BLOCKS .epsilon = 1e-5F, .deviation = 0.02F, .causal = true

static const struct model_size {
    struct dsp_gpt2_config config;
    size_t tokens;
} model_sizes[] = {
    {{{.layers = 1, .width = 64, .heads = 1, .inner = 256, GPT2_BLOCKS}, 257, 64}, 128},
    {{{.layers = 2, .width = 256, .heads = 4, .inner = 1024, GPT2_BLOCKS}, 4099, 512}, 2048},
    {{{.layers = 12, .width = 768, .heads = 12, .inner = 3072, GPT2_BLOCKS}, 50257, 1024}, 16384},
};

/* The sequences' lengths are spread evenly up to the model's limit. tests/gpu-check gives PyTorch the same.
 */
static enum dsp_status time_passes(struct dsp_gpt2 *model, const struct model_size *size, double *seconds,
                                   struct dsp_error *err)
{
    DSP_AUTOFREE uint32_t *starts = dsp_alloc(size->tokens + 1, sizeof *starts);
    DSP_AUTOFREE int32_t *tokens = dsp_alloc(size->tokens + 1, sizeof *tokens);
    size_t count = 0;
    for (; starts[count] < size->tokens; count++)
        starts[count + 1] =
            DSP_MIN(starts[count] + 1 + (count + 1) * 633 % size->config.positions, size->tokens);
    for (size_t i = 0; i <= size->tokens; i++)
        tokens[i] = (int32_t)(i * i % size->config.vocab_size);
    struct dsp_text_batch batch = {count, starts, tokens, tokens + 1};

    struct dsp_pass pass = {.learn = true, .loss_scale = 1};
    struct dsp_marks score;
    DSP_TRY(
        dsp_gpt2_run(model, &batch, pass, &score, err)); /* The first pass loads kernels, and is not timed. */
    double start_s = dsp_now_s();
    unsigned runs = 0;
    for (; dsp_now_s() - start_s < 10 * TIMING_S; runs++)
        DSP_TRY(dsp_gpt2_run(model, &batch, pass, &score, err));
    *seconds = (dsp_now_s() - start_s) / DSP_MAX(runs, 1);
    return DSP_OK;
}

static enum dsp_status print_model(struct dsp_device *d, const struct model_size *size, double *seconds,
                                   struct dsp_error *err)
{
    struct dsp_gpt2_config config = size->config;
    config.blocks.precision = d->mixes_precision ? DSP_BF16 : DSP_F32;
    struct dsp_weights weights = {0};
    struct dsp_gpt2 *model = dsp_gpt2_new(&config, d, &weights);
    void *memory = NULL;
    enum dsp_status status = dsp_weights_allocate(&weights, d, true, &memory, err);
    if (status == DSP_OK)
        status = dsp_gpt2_reserve(model, size->tokens, err);
    if (status == DSP_OK)
        status = dsp_weights_randomize(&weights, d, 0, err);
    if (status == DSP_OK)
        status = time_passes(model, size, seconds, err);
    if (status == DSP_OK)
        printf("gpt2 %-11s %9.0f tokens/s in %s, %zu at a time\n",
               dsp_text_count((double)weights.parameters).text, (double)size->tokens / *seconds,
               dsp_dtype_name(config.blocks.precision), size->tokens);
    d->ops->release(d, memory);
    dsp_gpt2_free(model);
    dsp_weights_free(&weights);
    return status;
}

static enum dsp_status print_models(struct dsp_device *d, struct dsp_error *err)
{
    puts("\nForward and backward, on text of mixed lengths:");
    double seconds = 0;
    for (size_t i = 0; i < DSP_COUNT_OF(model_sizes) && seconds < QUICK_S; i++)
        DSP_TRY(print_model(d, &model_sizes[i], &seconds, err));
    return DSP_OK;
}

/* A timing that runs out of memory is no failure, since a small GPU is not a faulty one. */
static enum dsp_status allow_out_of_memory(enum dsp_status status, const struct dsp_error *err)
{
    if (status != DSP_ERR_MEMORY)
        return status;
    printf("not timed at the next size: %s\n", err->text);
    return DSP_OK;
}

enum dsp_status dsp_print_speeds(struct dsp_device *d, struct dsp_error *err)
{
    struct bench b = {.device = d};
    enum dsp_status status = print_kernels(&b, err);
    d->ops->release(d, b.a);
    DSP_TRY(allow_out_of_memory(status, err));
    return allow_out_of_memory(print_models(d, err), err);
}
