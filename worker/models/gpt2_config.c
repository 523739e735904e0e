#include "worker/models/gpt2_config.h"

#include "worker/models/sizes.h"

#define MAX_ENTRIES (1 << 24) /* Of an embedding table. */

static const struct dsp_gpt2_config defaults = {
    .blocks = {DSP_DEFAULT_BLOCKS, .causal = true},
    .vocab_size = 50257,
    .positions = 1024,
};

static void require_flag(struct dsp_sizes *r, const char *name, bool implemented)
{
    bool value;
    if (dsp_settings_bool(r->settings, dsp_sizes_key(r, name), &value) && value != implemented)
        dsp_settings_refuse(r->settings, r->key, "only %s is implemented", implemented ? "true" : "false");
}

static void refuse_variants(struct dsp_sizes *r)
{
    static const char *const tanh_gelus[] = {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", NULL};
    int which;
    dsp_settings_choice(r->settings, dsp_sizes_key(r, "activation_function"), tanh_gelus, &which);
    require_flag(r, "scale_attn_weights", true);
    require_flag(r, "scale_attn_by_inverse_layer_idx", false);
    require_flag(r, "add_cross_attention", false);
    require_flag(r, "tie_word_embeddings", true);
    if (json_object_size(dsp_settings_value(r->settings, dsp_sizes_key(r, "pruned_heads"))) > 0)
        dsp_settings_refuse(r->settings, r->key, "pruned heads are not implemented");
}

static void read_architecture(struct dsp_sizes *r, void *config)
{
    struct dsp_gpt2_config *c = config;
    dsp_sizes_read(r, dsp_sizes_either(r, "n_positions", "max_position_embeddings"), MAX_ENTRIES,
                   &c->positions);
    dsp_sizes_read(r, "vocab_size", MAX_ENTRIES, &c->vocab_size);
    dsp_sizes_read_blocks(r, &c->blocks, c->vocab_size + c->positions);
    refuse_variants(r);
}

enum dsp_status dsp_gpt2_config_load(struct dsp_gpt2_config *c, const char *folder, struct dsp_error *err)
{
    *c = defaults;
    json_auto_t *document = NULL;
    return dsp_sizes_load(folder, "gpt2", read_architecture, c, &document, err);
}

json_t *dsp_gpt2_config_read(struct dsp_gpt2_config *c, struct dsp_settings *s, const char *init_folder)
{
    *c = defaults;
    return dsp_sizes_read_job(s, init_folder, "gpt2", read_architecture, c);
}

char *dsp_gpt2_config_export(const struct dsp_gpt2_config *c, const json_t *init)
{
    json_t *document = json_pack("{s:[s], s:s, s:s}", "architectures", "GPT2LMHeadModel", "model_type",
                                 "gpt2", "activation_function", "gelu_new");
    json_object_set_new(document, "n_positions", json_integer((json_int_t)c->positions));
    json_object_set_new(document, "vocab_size", json_integer((json_int_t)c->vocab_size));
    json_object_set_new(document, "embd_pdrop", json_real(0));
    json_object_set_new(document, "attn_pdrop", json_real(0));
    json_object_set_new(document, "resid_pdrop", json_real(0));
    json_object_set_new(document, "tie_word_embeddings", json_true());

    /* Left out, these would default to an id in GPT-2's own vocabulary, which is right only for that one. */
    static const char *const special_tokens[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    for (size_t i = 0; i < DSP_COUNT_OF(special_tokens); i++) {
        json_t *id = json_object_get(init, special_tokens[i]);
        if (id || c->vocab_size != defaults.vocab_size)
            json_object_set(document, special_tokens[i], id ? id : json_null());
    }
    return dsp_sizes_export(document, &c->blocks);
}
