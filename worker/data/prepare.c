#include "worker/data/prepare.h"

#include "common/bounds.h"
#include "common/text.h"

#define ADVICE "; convert the data, and name the output in its place: "
#define CONTEXT_BYTES 64 /* Room for what the head and dsrun put before a worker's error. */

static void put_word(FILE *out, const char *word)
{
    DSP_AUTOFREE char *quoted = dsp_text_shell_word(word);
    fprintf(out, " %s", quoted);
}

static void put_option(FILE *out, const char *name, const char *value)
{
    DSP_AUTOFREE char *joined = dsp_format("%s=%s", name, value);
    if (*value != '-') /* Otherwise it would be taken for another option. */
        put_word(out, name);
    put_word(out, *value == '-' ? joined : value);
}

static FILE *open_text(char **text, size_t *size)
{
    FILE *out = open_memstream(text, size);
    DSP_ASSERT(out);
    return out;
}

struct dsp_prepare dsp_prepare_make(const json_t *inputs, const char *output, const char *separator,
                                    struct dsp_vocabulary vocabulary, uint32_t max_length)
{
    struct dsp_prepare p = {.has_chat_template = vocabulary.has_chat_template, .max_length = max_length};
    size_t size;
    FILE *out = open_text(&p.command, &size);
    fputs("python -m dsparam.prepare", out);
    for (size_t i = 0; i < json_array_size(inputs); i++)
        put_word(out, json_string_value(json_array_get(inputs, i)));
    put_option(out, "--tokenizer", vocabulary.tokenizer ? vocabulary.tokenizer : "bytes");
    put_option(out, "--output", output);
    if (separator)
        put_option(out, "--separator", separator);
    fclose(out);
    return p;
}

void dsp_prepare_free(struct dsp_prepare *p)
{
    free(p->command);
}

void dsp_prepare_advise(const struct dsp_prepare *p, const struct dsp_conversion *c, struct dsp_error *err)
{
    if (!c->needed || !p->command)
        return;
    DSP_AUTOFREE char *command = NULL;
    size_t size;
    FILE *out = open_text(&command, &size);
    fputs(p->command, out);
    if (c->format)
        put_option(out, "--format", c->format);
    if (*c->field)
        put_option(out, "--field", c->field);
    if (c->is_chat && !p->has_chat_template)
        put_option(out, "--chat-template", "plain");
    if (c->is_unbroken && p->max_length < DSP_MAX_SAMPLE_LENGTH)
        fprintf(out, " --pack %u", p->max_length);
    fclose(out);

    if (strlen(err->text) + strlen(ADVICE) + size + CONTEXT_BYTES < sizeof err->text) {
        dsp_error_set(err, err->code, "%s" ADVICE "%s", err->text, command);
        return;
    }
    /* The log would cut a long line, too. */
    fprintf(stderr, "%s\n", command);
    dsp_error_set(err, err->code, "%s" ADVICE "the command is in this worker's log", err->text);
}
