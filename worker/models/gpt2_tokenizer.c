#include "worker/models/gpt2_tokenizer.h"

#include "common/log.h"

#define BYTES 256
#define GPT2_TOKENS 50257
#define GPT2_PADDED_TOKENS 50304 /* As nanoGPT has it. */
#define GENERATION_FILE "generation_config.json"

/* A pipeline adds 256 tokens unless the model says otherwise, which would overrun one that is shorter than
 * this. */
#define ROOMY_POSITIONS 512

void dsp_gpt2_tokenizer_free(struct dsp_gpt2_tokenizer *g)
{
    dsp_tokenizer_free(&g->chosen);
}

/* Takes the folder's tokenizer, if it has one. */
static enum dsp_status take(struct dsp_gpt2_tokenizer *g, const char *folder, struct dsp_error *err)
{
    DSP_SCOPED(dsp_tokenizer_free) struct dsp_tokenizer other = {0};
    DSP_TRY(dsp_tokenizer_load(&other, folder, err));
    if (!other.files)
        return DSP_OK;
    if (g->chosen.files && !dsp_tokenizer_agrees(&g->chosen, &other))
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "the tokenizer in %s is not the one in %s, so its ids mean other tokens; prepare all the "
            "data with the model's tokenizer",
            folder, g->chosen.origin);
    struct dsp_tokenizer former = g->chosen;
    g->chosen = other;
    other = former;
    return DSP_OK;
}

enum dsp_status dsp_gpt2_tokenizer_open(struct dsp_gpt2_tokenizer *g, const char *folder,
                                        struct dsp_error *err)
{
    if (g->init_folder)
        DSP_TRY(take(g, g->init_folder, err));
    if (!folder)
        return DSP_OK;
    DSP_TRY(take(g, folder, err));
    if (!g->chosen.files || strcmp(g->chosen.origin, folder) != 0)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsparam.model.tokenizer: there is no tokenizer in %s; name a folder that its "
                        "save_pretrained() has written",
                        folder);
    return DSP_OK;
}

/* An init folder may lack its tokenizer's files. A special token past the bytes then shows that it had one,
 * since dsworker gives none to a model that it starts. */
struct dsp_vocabulary dsp_gpt2_tokenizer_vocabulary(const struct dsp_gpt2_tokenizer *g)
{
    if (g->chosen.files)
        return (struct dsp_vocabulary){g->chosen.origin, !dsp_tokenizer_is_bytes(&g->chosen),
                                       dsp_tokenizer_has_chat_template(&g->chosen)};
    size_t size = g->config->vocab_size;
    bool had_one = size > BYTES && json_is_integer(json_object_get(g->init, "eos_token_id"));
    bool is_gpt2s = size >= GPT2_TOKENS && size <= GPT2_PADDED_TOKENS;
    return (struct dsp_vocabulary){is_gpt2s  ? "openai-community/gpt2"
                                   : had_one ? "NAME"
                                             : NULL,
                                   .refuses_text = had_one};
}

/* A tokenizer's ids exceed 255 within a sample or two, so this returns quickly for tokenized data. */
static bool holds_only_bytes(const struct dsp_corpus *c)
{
    DSP_AUTOFREE int32_t *tokens = dsp_alloc(2 * (size_t)c->longest, sizeof *tokens);
    int32_t highest = 0;
    for (size_t sample = 0; sample < c->count && highest < BYTES; sample++) {
        dsp_corpus_get(c, sample, c->lengths[sample], tokens, tokens + c->longest);
        for (uint32_t i = 0; i < c->lengths[sample]; i++)
            highest = DSP_MAX(highest, tokens[i]);
    }
    return highest < BYTES;
}

enum dsp_status dsp_gpt2_tokenizer_take_data(struct dsp_gpt2_tokenizer *g, const struct dsp_texts *texts,
                                             struct dsp_error *err)
{
    for (size_t i = 0; i < json_array_size(texts->tokenizers); i++)
        DSP_TRY(take(g, json_string_value(json_array_get(texts->tokenizers, i)), err));
    bool has_text = texts->train.tally.has_text || texts->validation.tally.has_text;
    if (has_text && g->chosen.files && !dsp_tokenizer_is_bytes(&g->chosen))
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "some of the data is text, which is read as bytes, and some is the ids of %s; prepare all "
            "of it with that tokenizer",
            g->chosen.origin);
    size_t size = g->config->vocab_size;
    if (size > BYTES && !texts->stream && (has_text || !g->chosen.files) && holds_only_bytes(&texts->train))
        dsp_warn("the data is bytes, but the model's vocabulary has %zu tokens; give \"input_ids\" from its "
                 "tokenizer, or use a model whose vocab_size is 256",
                 size);
    if (!g->chosen.files && size == BYTES && !has_text && !texts->stream)
        dsp_warn(
            "the export's tokenizer will take the data's ids for bytes; if they are not, name the folder of "
            "theirs in dsparam.model.tokenizer");
    if (!g->chosen.files && (has_text || size == BYTES))
        g->chosen = dsp_tokenizer_of_bytes();
    if (!g->chosen.files)
        dsp_warn(
            "the export will have no tokenizer, so pipeline() will not generate from it; name the folder of "
            "the data's in dsparam.model.tokenizer");
    return DSP_OK;
}

static enum dsp_status load_generation_config(const char *folder, json_t **out, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = folder ? dsp_format("%s/" GENERATION_FILE, folder) : NULL;
    json_error_t fault;
    *out = path && access(path, F_OK) == 0 ? json_load_file(path, 0, &fault) : json_object();
    if (!json_is_object(*out))
        return dsp_fail(err, DSP_ERR_INPUT, "%s: %s", path, *out ? "expected a JSON object" : fault.text);
    return DSP_OK;
}

/* The ids of special tokens are the tokenizer's before the init folder's, since the data has the former. They
 * are not put in config.json, which must be the same for a worker that has the data without its tokenizer. */
static void set_special_ids(const struct dsp_gpt2_tokenizer *g, json_t *generation)
{
    static const char *const keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    json_auto_t *ids = dsp_tokenizer_special_ids(&g->chosen);
    for (size_t i = 0; i < DSP_COUNT_OF(keys); i++) {
        json_t *given = json_object_get(generation, keys[i]), *id = json_object_get(ids, keys[i]);
        if (!id && !given)
            id = json_object_get(g->init, keys[i]);
        if (!id && !given && g->config->vocab_size == GPT2_TOKENS && strcmp(keys[i], "pad_token_id") != 0)
            json_object_set_new(generation, keys[i], json_integer(GPT2_TOKENS - 1));
        else if (json_is_integer(id) && (size_t)json_integer_value(id) < g->config->vocab_size &&
                 !json_is_array(given))
            json_object_set(generation, keys[i], id);
    }
}

enum dsp_status dsp_gpt2_tokenizer_export(const struct dsp_gpt2_tokenizer *g, json_t **files,
                                          struct dsp_error *err)
{
    json_auto_t *generation = NULL;
    DSP_TRY(load_generation_config(g->init_folder, &generation, err));
    json_object_del(generation, "_from_model_config"); /* With it, config.json would override this file. */
    set_special_ids(g, generation);
    if (g->config->positions < ROOMY_POSITIONS && !json_object_get(generation, "max_length") &&
        !json_object_get(generation, "max_new_tokens"))
        json_object_set_new(generation, "max_length", json_integer((json_int_t)g->config->positions));

    DSP_AUTOFREE char *text = json_dumps(generation, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    *files = json_pack("{ss}", GENERATION_FILE, text);
    json_object_update(*files, g->chosen.files);
    return DSP_OK;
}
