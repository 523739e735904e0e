#include "worker/dsworker/sample.h"

#include "common/random.h"
#include "common/text.h"
#include "worker/models/gpt2_config.h"

#define BYTES 256

/* Returns -1 if the logits are not numbers. */
static int32_t draw(const float logits[BYTES], double temperature, uint64_t *random)
{
    double top = -INFINITY, below[BYTES], total = 0;
    for (size_t i = 0; i < BYTES; i++)
        top = fmax(top, logits[i]);
    for (size_t i = 0; i < BYTES; i++)
        below[i] = total += exp((logits[i] - top) / temperature);
    double point = total * dsp_random_unit(random);
    for (int32_t i = 0; i < BYTES; i++)
        if (point < below[i])
            return i;
    return -1;
}

static void print_safely(const int32_t *text, size_t size)
{
    for (size_t at = 0, taken; at < size; at += taken) {
        char character[5] = "";
        for (size_t i = 0; i < 4 && at + i < size; i++)
            character[i] = (char)text[at + i];
        taken = dsp_utf8_size(character, 4);
        character[taken] = '\0';
        if (text[at] == '\n' || text[at] == '\t' || (character[0] && dsp_text_is_plain(character))) {
            fputs(character, stdout);
        } else {
            printf("\\x%02x", (unsigned)text[at]);
            taken = 1;
        }
    }
    putchar('\n');
}

/* Each byte is drawn from the `window` bytes before it, which is all that the model can see. */
static enum dsp_status print_sample(struct dsp_gpt2 *model, size_t window,
                                    const struct dsp_sample_options *options, struct dsp_error *err)
{
    size_t given = strlen(options->prompt), size = given + options->length;
    DSP_AUTOFREE int32_t *text = dsp_alloc(size, sizeof *text);
    for (size_t i = 0; i < given; i++)
        text[i] = (unsigned char)options->prompt[i];
    DSP_TRY(dsp_gpt2_reserve(model, DSP_MIN(window, size), err));
    uint64_t random = options->seed;
    for (size_t at = given; at < size; at++) {
        float logits[BYTES];
        size_t seen = DSP_MIN(window, at);
        DSP_TRY(dsp_gpt2_predict(model, text + at - seen, (uint32_t)seen, logits, err));
        text[at] = draw(logits, options->temperature, &random);
        if (text[at] < 0)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "the model's output is not finite; did its training diverge?");
    }
    print_safely(text, size);
    return DSP_OK;
}

enum dsp_status dsp_sample(const struct dsp_sample_options *options, struct dsp_device *d,
                           struct dsp_error *err)
{
    struct dsp_gpt2_config config;
    DSP_TRY(dsp_gpt2_config_load(&config, options->folder, err));
    if (config.vocab_size != BYTES)
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "%s has a vocabulary of %zu tokens; --sample has no tokenizer, and needs one of 256 bytes",
            options->folder, config.vocab_size);

    struct dsp_weights weights = {0};
    struct dsp_gpt2 *model = dsp_gpt2_new(&config, d, &weights);
    void *memory = NULL;
    enum dsp_status status = dsp_weights_allocate(&weights, d, false, &memory, err);
    if (status == DSP_OK)
        status = dsp_weights_load(&weights, d, options->folder, err);
    if (status == DSP_OK) /* The last position never has a target, so it has learnt to predict nothing. */
        status = print_sample(model, DSP_MAX(config.positions - 1, 1), options, err);
    d->ops->release(d, memory);
    dsp_gpt2_free(model);
    dsp_weights_free(&weights);
    return status;
}
