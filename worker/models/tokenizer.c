#include "worker/models/tokenizer.h"

#include "common/file.h"

#define MAX_FILE_BYTES (64 << 20)
#define WHOLE "tokenizer.json"
#define VOCABULARY "vocab.json"
#define SENTENCEPIECE "tokenizer.model"
#define CONFIG "tokenizer_config.json"
#define TEMPLATE "chat_template.jinja"

enum dsp_status dsp_tokenizer_load(struct dsp_tokenizer *t, const char *folder, struct dsp_error *err)
{
    static const char *const names[] = {WHOLE,
                                        VOCABULARY,
                                        "merges.txt",
                                        "vocab.txt",
                                        SENTENCEPIECE,
                                        CONFIG,
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        TEMPLATE};
    json_auto_t *files = json_object();
    for (size_t i = 0; i < DSP_COUNT_OF(names); i++) {
        DSP_AUTOFREE char *path = dsp_format("%s/%s", folder, names[i]), *bytes = NULL;
        size_t size;
        if (access(path, F_OK) != 0)
            continue;
        DSP_TRY(dsp_file_read(path, MAX_FILE_BYTES, &bytes, &size, err));
        json_object_set_new(files, names[i], json_stringn_nocheck(bytes, size));
    }
    if (json_object_size(files) > 0)
        *t = (struct dsp_tokenizer){dsp_strdup(folder), json_incref(files)};
    return DSP_OK;
}

void dsp_tokenizer_free(struct dsp_tokenizer *t)
{
    json_decref(t->files);
    free(t->origin);
    *t = (struct dsp_tokenizer){0};
}

/* Bytes. */

/* GPT-2's byte-level tokenizers write a byte as the Latin-1 character of that number, if it is a visible one.
 * The others take the characters from 256 on. */
static json_t *vocabulary_of_bytes(void)
{
    json_t *vocabulary = json_object();
    for (int byte = 0, spare = 256; byte < 256; byte++) {
        int code = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad) ? byte : spare++;
        char narrow[] = {(char)code, '\0'},
             wide[] = {(char)(0xc0 | code >> 6), (char)(0x80 | (code & 0x3f)), '\0'};
        json_object_set_new(vocabulary, code < 0x80 ? narrow : wide, json_integer(byte));
    }
    return vocabulary;
}

struct dsp_tokenizer dsp_tokenizer_of_bytes(void)
{
    static const char config[] = "{\n"
                                 "  \"tokenizer_class\": \"PreTrainedTokenizerFast\",\n"
                                 "  \"model_input_names\": [\"input_ids\", \"attention_mask\"],\n"
                                 "  \"clean_up_tokenization_spaces\": false\n"
                                 "}\n";
    json_auto_t *level = json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false,
                                   "trim_offsets", false, "use_regex", false);
    json_auto_t *whole =
        json_pack("{ss s[] sO sO s{ss so s[]}}", "version", "1.0", "added_tokens", "pre_tokenizer", level,
                  "decoder", level, "model", "type", "BPE", "vocab", vocabulary_of_bytes(), "merges");
    DSP_AUTOFREE char *text = json_dumps(whole, JSON_INDENT(2));
    return (struct dsp_tokenizer){dsp_strdup("bytes"), json_pack("{ss ss}", WHOLE, text, CONFIG, config)};
}

/* What the files say. */

/* Returns NULL if there is no such file, or it is not JSON. */
static json_t *parse(const struct dsp_tokenizer *t, const char *name)
{
    const json_t *file = json_object_get(t->files, name);
    return file ? json_loadb(json_string_value(file), json_string_length(file), JSON_ALLOW_NUL, NULL) : NULL;
}

static json_t *vocabulary_of(const struct dsp_tokenizer *t)
{
    json_auto_t *whole = parse(t, WHOLE);
    return whole ? json_incref(json_object_get(json_object_get(whole, "model"), "vocab"))
                 : parse(t, VOCABULARY);
}

bool dsp_tokenizer_agrees(const struct dsp_tokenizer *a, const struct dsp_tokenizer *b)
{
    if (json_equal(a->files, b->files))
        return true;
    json_auto_t *first = vocabulary_of(a), *second = vocabulary_of(b);
    return !first || !second || json_equal(first, second);
}

bool dsp_tokenizer_is_bytes(const struct dsp_tokenizer *t)
{
    json_auto_t *vocabulary = vocabulary_of(t), *bytes = vocabulary_of_bytes();
    return json_equal(vocabulary, bytes);
}

bool dsp_tokenizer_has_chat_template(const struct dsp_tokenizer *t)
{
    json_auto_t *config = parse(t, CONFIG);
    const json_t *inside = json_object_get(config, "chat_template");
    return json_object_get(t->files, TEMPLATE) || (inside && !json_is_null(inside));
}

json_t *dsp_tokenizer_special_ids(const struct dsp_tokenizer *t)
{
    static const char *const roles[][2] = {
        {"bos_token", "bos_token_id"}, {"eos_token", "eos_token_id"}, {"pad_token", "pad_token_id"}};
    json_auto_t *config = parse(t, CONFIG), *whole = parse(t, WHOLE);
    json_t *ids = json_object(), *added;
    size_t index;
    for (size_t i = 0; i < DSP_COUNT_OF(roles); i++) {
        const json_t *token = json_object_get(config, roles[i][0]);
        token = json_is_object(token) ? json_object_get(token, "content") : token;
        json_array_foreach(json_object_get(whole, "added_tokens"), index, added) {
            if (json_equal(json_object_get(added, "content"), token))
                json_object_set(ids, roles[i][1], json_object_get(added, "id"));
        }
    }
    return ids;
}
