/* A gpt2 that learns text. */

#include "common/log.h"
#include "worker/models/gpt2_config.h"
#include "worker/models/task.h"

struct gpt2_task {
    struct dsp_task task;
    struct dsp_gpt2 *model;

    /* The micro-batch being put together. */
    uint32_t *starts;
    int32_t *tokens, *targets;
};

static struct gpt2_task *gpt2_of(struct dsp_task *t)
{
    return DSP_OWNER_OF(t, struct gpt2_task, task);
}

static void free_batch(struct gpt2_task *g)
{
    free(g->targets);
    free(g->tokens);
    free(g->starts);
}

static enum dsp_status reserve(struct dsp_task *t, size_t max_tokens, struct dsp_error *err)
{
    struct gpt2_task *g = gpt2_of(t);
    DSP_TRY(dsp_gpt2_reserve(g->model, max_tokens, err));
    free_batch(g);
    g->starts = calloc(max_tokens + 1, sizeof *g->starts);
    g->tokens = calloc(max_tokens, sizeof *g->tokens);
    g->targets = calloc(max_tokens, sizeof *g->targets);
    return g->starts && g->tokens && g->targets ? DSP_OK
                                                : dsp_fail(err, DSP_ERR_MEMORY, "out of host memory");
}

static enum dsp_status run(struct dsp_task *t, const struct dsp_task_batch *batch,
                           struct dsp_task_result *result, struct dsp_error *err)
{
    struct gpt2_task *g = gpt2_of(t);
    const struct dsp_corpus *corpus = dsp_texts_corpus(&t->texts, !batch->pass.learn);
    result->weight = 0;
    for (size_t i = 0; i < batch->count; i++) {
        size_t sample = dsp_task_batch_sample(batch, i);
        uint32_t start = g->starts[i], length = DSP_MIN(corpus->lengths[sample], batch->max_length);
        result->weight += dsp_corpus_get(corpus, sample, length, g->tokens + start, g->targets + start);
        g->starts[i + 1] = start + length;
    }
    struct dsp_text_batch packed = {batch->count, g->starts, g->tokens, g->targets};
    return dsp_gpt2_run(g->model, &packed, batch->pass, &result->score, err);
}

static void close_gpt2(struct dsp_task *t)
{
    struct gpt2_task *g = gpt2_of(t);
    free_batch(g);
    dsp_gpt2_free(g->model);
    free(g);
}

static const struct dsp_task_ops ops = {dsp_task_load_or_randomize, reserve, run, close_gpt2};

/* A tokenizer's ids exceed 255 within a sample or two, so this returns quickly for tokenized data. */
static bool holds_only_bytes(const struct dsp_corpus *c)
{
    DSP_AUTOFREE int32_t *tokens = dsp_alloc(2 * (size_t)c->longest, sizeof *tokens);
    int32_t highest = 0;
    for (size_t sample = 0; sample < c->count && highest <= UINT8_MAX; sample++) {
        dsp_corpus_get(c, sample, c->lengths[sample], tokens, tokens + c->longest);
        for (uint32_t i = 0; i < c->lengths[sample]; i++)
            highest = DSP_MAX(highest, tokens[i]);
    }
    return highest <= UINT8_MAX;
}

static void warn_of_misfit(const struct dsp_texts *texts, const struct dsp_gpt2_config *config)
{
    if (config->vocab_size > UINT8_MAX + 1 && !texts->stream && holds_only_bytes(&texts->train))
        dsp_warn("the data is bytes, but the model's vocabulary has %zu tokens; give \"input_ids\" from its "
                 "tokenizer, or use a model whose vocab_size is 256",
                 config->vocab_size);
}

enum dsp_status dsp_gpt2_task_open(const struct dsp_data_request *request, struct dsp_device *d,
                                   struct dsp_task **out, struct dsp_error *err)
{
    struct gpt2_task *g = DSP_NEW(struct gpt2_task);
    struct dsp_task *t = *out = &g->task;
    *t = (struct dsp_task){.ops = &ops, .device = d, .init_folder = dsp_task_init_folder(request)};
    struct dsp_gpt2_config config;
    json_auto_t *init = dsp_gpt2_config_read(&config, request->settings, t->init_folder);
    DSP_TRY(dsp_task_check_keys(request->settings, err));
    t->export_config = dsp_gpt2_config_export(&config, init);

    struct dsp_corpus_limits limits = {(uint32_t)config.vocab_size, (uint32_t)config.positions};
    DSP_TRY(dsp_texts_open(&t->texts, &t->catalog, request, limits, err));
    warn_of_misfit(&t->texts, &config);
    config.blocks.precision = dsp_task_precision(request->settings, d);
    g->model = dsp_gpt2_new(&config, d, &t->weights);
    return DSP_OK;
}
