#include "worker/models/gpt2.h"

#define PREFIX "transformer."

struct dsp_gpt2 {
    struct dsp_device *device;
    struct dsp_gpt2_config config;
    struct dsp_embedding by_token, by_position;
    struct dsp_transformer blocks;
    struct dsp_classifier head;

    size_t max_tokens;
    void *memory; /* On the device. It contains the blocks' buffers, the head's and those below. */
    uint32_t *starts;
    int32_t *tokens, *positions;

    int32_t *host_positions;
};

struct dsp_gpt2 *dsp_gpt2_new(const struct dsp_gpt2_config *config, struct dsp_device *d,
                              struct dsp_weights *weights)
{
    size_t width = config->blocks.width;
    struct dsp_spread spread = {.deviation = config->blocks.deviation};
    struct dsp_gpt2 *m = DSP_NEW(struct dsp_gpt2);
    *m = (struct dsp_gpt2){
        .device = d, .config = *config, .by_token.width = width, .by_position.width = width};
    dsp_weights_add(weights, PREFIX, "wte.weight", config->vocab_size, width, spread, &m->by_token.table);
    dsp_weights_add(weights, PREFIX, "wpe.weight", config->positions, width, spread, &m->by_position.table);
    dsp_transformer_init(&m->blocks, &config->blocks, PREFIX, weights);
    m->head.layer = (struct dsp_linear){.inputs = width,
                                        .outputs = config->vocab_size,
                                        .transposed = true,
                                        .precision = config->blocks.precision};
    weights->optional_prefix = strlen(PREFIX);
    /* Older files contain the causal mask, and some contain a second copy of the tied table. */
    weights->ignored = "@(*.attn.bias|*.attn.masked_bias|lm_head.weight)";
    return m;
}

static void unreserve(struct dsp_gpt2 *m)
{
    free(m->host_positions);
    m->device->ops->release(m->device, m->memory);
    m->memory = m->host_positions = NULL;
}

void dsp_gpt2_free(struct dsp_gpt2 *m)
{
    if (!m)
        return;
    unreserve(m);
    dsp_transformer_free(&m->blocks);
    free(m);
}

/* Returns the bytes that it takes. */
static size_t place(struct dsp_gpt2 *m, void *memory)
{
    struct dsp_arena arena = {.base = memory};
    m->starts = dsp_arena_take(&arena, m->max_tokens + 1, 1);
    m->by_token.ids = m->tokens = dsp_arena_take(&arena, m->max_tokens, 1);
    m->by_position.ids = m->positions = dsp_arena_take(&arena, m->max_tokens, 1);
    dsp_transformer_place(&m->blocks, m->device, &arena, m->max_tokens);
    m->head.layer.in = m->blocks.out;
    m->head.d_in = m->blocks.d_out;
    dsp_classifier_place(&m->head, m->device, &arena, m->max_tokens);
    return arena.used;
}

enum dsp_status dsp_gpt2_reserve(struct dsp_gpt2 *m, size_t max_tokens, struct dsp_error *err)
{
    DSP_ASSERT(max_tokens > 0);
    unreserve(m);
    m->max_tokens = max_tokens;
    DSP_TRY(m->device->ops->alloc(m->device, place(m, NULL), &m->memory, err));
    place(m, m->memory);

    m->host_positions = malloc(max_tokens * sizeof *m->host_positions);
    return m->host_positions ? DSP_OK : dsp_fail(err, DSP_ERR_MEMORY, "out of host memory");
}

/* Runs everything but the head. */
static void forward(struct dsp_gpt2 *m, const struct dsp_text_batch *batch)
{
    struct dsp_device *d = m->device;
    size_t rows = batch->starts[batch->sequences];
    DSP_ASSERT(rows <= m->max_tokens && batch->sequences <= rows);
    for (const uint32_t *start = batch->starts; start < batch->starts + batch->sequences; start++) {
        DSP_ASSERT(start[1] - start[0] <= m->config.positions);
        for (uint32_t row = start[0]; row < start[1]; row++)
            m->host_positions[row] = (int32_t)(row - start[0]);
    }
    d->ops->upload(d, m->starts, batch->starts, (batch->sequences + 1) * sizeof *m->starts);
    d->ops->upload(d, m->tokens, batch->tokens, rows * sizeof *m->tokens);
    d->ops->upload(d, m->positions, m->host_positions, rows * sizeof *m->positions);

    /* The head is the token table again, so that table gets a gradient from both ends of the model. */
    m->head.layer.matrix = m->by_token.table;
    m->by_token.rows = m->by_position.rows = rows;
    d->layers->embed(d, &m->by_token, NULL, m->blocks.in);
    d->layers->embed(d, &m->by_position, m->blocks.in, m->blocks.in);
    dsp_transformer_forward(&m->blocks, d, (struct dsp_sequences){batch->sequences, rows, m->starts});
}

enum dsp_status dsp_gpt2_run(struct dsp_gpt2 *m, const struct dsp_text_batch *batch, struct dsp_pass pass,
                             struct dsp_marks *score, struct dsp_error *err)
{
    struct dsp_device *d = m->device;
    dsp_classifier_aim(&m->head, d, batch->starts[batch->sequences], batch->targets);
    forward(m, batch);
    dsp_classifier_run(&m->head, d, pass);
    if (pass.learn) {
        dsp_transformer_backward(&m->blocks, d);
        d->layers->embed_backward(d, &m->by_position, m->blocks.d_in);
        d->layers->embed_backward(d, &m->by_token, m->blocks.d_in);
    }
    return dsp_classifier_score(&m->head, d, score, err);
}

enum dsp_status dsp_gpt2_predict(struct dsp_gpt2 *m, const int32_t *tokens, uint32_t count, float *logits,
                                 struct dsp_error *err)
{
    const uint32_t starts[] = {0, count};
    forward(m, &(struct dsp_text_batch){.sequences = 1, .starts = starts, .tokens = tokens});
    return dsp_classifier_predict(&m->head, m->device, count - 1, logits, err);
}
