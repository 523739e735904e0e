#include "worker/data/texts.h"

#include "common/random.h"
#include "worker/data/files.h"
#include "worker/data/names.h"
#include "worker/data/store.h"

struct loader {
    const struct dsp_data_request *request;
    struct dsp_text_layout layout;
    struct dsp_vocabulary vocabulary;
    struct dsp_texts *texts;
    json_t *validation_files; /* Their identities, as a set. */
};

static struct dsp_text_layout read_layout(struct dsp_settings *s, uint32_t max_length)
{
    static const char *const formats[] = {[DSP_FORMAT_TEXT] = "text", [DSP_FORMAT_JSONL] = "jsonl", NULL};
    int format = DSP_FORMAT_BY_NAME;
    dsp_settings_choice(s, "dsparam.data.format", formats, &format);
    json_object_del(s->open, "dsparam.data.format"); /* The extension fills in an "auto". */
    const char *separator = NULL;
    if (dsp_settings_text(s, "dsparam.data.separator", &separator) && strpbrk(separator, "\r\n"))
        dsp_settings_refuse(s, "dsparam.data.separator",
                            "is the text of one line, so it cannot hold a line break; \"\" is a blank line");
    int split = 0;
    dsp_settings_choice(s, "dsparam.data.long", (const char *const[]){"cut", "split", NULL}, &split);
    if (split && max_length < 2)
        dsp_settings_refuse(s, "dsparam.data.long", "cannot split for a model whose n_positions is 1");
    return (struct dsp_text_layout){format, separator, .split = split};
}

static char *path_of(const struct loader *l, const struct dsp_set *set, size_t source)
{
    return dsp_request_path(l->request, json_string_value(json_array_get(set->sources, source)));
}

/* Only one of several workers could read a pipe, so it cannot give samples that all must have. */
static void check_paths(const struct loader *l, const struct dsp_set *set, bool may_be_stream)
{
    struct dsp_settings *s = l->request->settings;
    for (size_t i = 0; i < json_array_size(set->sources); i++) {
        if (json_string_length(json_array_get(set->sources, i)) == 0) {
            dsp_settings_expected(s, set->key, json_array_get(set->sources, i), "a path");
            return;
        }
        DSP_AUTOFREE char *path = path_of(l, set, i);
        if (!may_be_stream && dsp_stream_is_pipe(path))
            dsp_settings_refuse(s, set->key, "%s is a stream, which can only stand alone in \"train\"", path);
    }
}

/* For corpus/part-*.csv.gz, the output is part.tokens.jsonl beside the config. That of a validation set also
 * has the set's name, so that it cannot replace the training data's. */
static struct dsp_prepare command_for(const struct loader *l, const json_t *inputs, const char *set_name)
{
    const char *name = basename(json_string_value(json_array_get(inputs, 0)));
    size_t size = strcspn(name, ".*?[");
    while (size > 0 && strchr("-_", name[size - 1]))
        size--;
    DSP_AUTOFREE char *output = dsp_format("%s/%.*s%s%s%stokens.jsonl", l->request->directory, (int)size,
                                           name, size > 0 ? "." : "", set_name, *set_name ? "." : "");
    return dsp_prepare_make(inputs, output, l->layout.separator, l->vocabulary,
                            l->texts->train.limits.max_length);
}

static void note_tokenizer(const struct loader *l, const char *path)
{
    DSP_AUTOFREE char *folder = dsp_format("%s" DSP_TOKENIZER_SUFFIX, path);
    if (access(folder, F_OK) == 0)
        json_array_append_new(l->texts->tokenizers, json_string_nocheck(folder));
}

static enum dsp_status load_file(const struct loader *l, const char *path, const struct dsp_prepare *prepare,
                                 struct dsp_corpus *c, struct dsp_error *err)
{
    struct dsp_reader reader;
    DSP_TRY(dsp_reader_open(&reader, path, l->layout, err));
    note_tokenizer(l, path);
    enum dsp_status status = DSP_OK;
    while (status == DSP_OK)
        status = dsp_reader_next(&reader, c, err);
    dsp_prepare_advise(prepare, &reader.conversion, err);
    dsp_reader_close(&reader);
    return status == DSP_DONE ? DSP_OK : status;
}

static enum dsp_status load_set(const struct loader *l, struct dsp_set *set, struct dsp_corpus *c,
                                struct dsp_error *err)
{
    bool is_train = c == &l->texts->train;
    DSP_SCOPED(dsp_files_free) struct dsp_files files = {0};
    DSP_TRY(dsp_files_list(&files, l->request, set, is_train ? l->validation_files : NULL, err));
    if (!is_train)
        json_object_update(l->validation_files, files.identities);
    /* Given a folder, the command would take in the validation files that are in it. */
    DSP_SCOPED(dsp_prepare_free)
    struct dsp_prepare prepare =
        command_for(l, files.held_out ? files.paths : files.sources, is_train ? "" : set->name);
    size_t before = c->count;
    for (size_t i = 0; i < json_array_size(files.paths); i++)
        DSP_TRY(load_file(l, json_string_value(json_array_get(files.paths, i)), &prepare, c, err));
    set->count = c->count - before;
    return dsp_set_check_count(set, l->request->settings, err);
}

/* A set that is not read need not be there, or be well formed. */
static void hold_out(const struct loader *l, const struct dsp_set *set)
{
    for (size_t i = 0; i < json_array_size(set->sources); i++) {
        json_auto_t *one = json_pack("[O]", json_array_get(set->sources, i));
        DSP_SCOPED(dsp_files_free) struct dsp_files files = {0};
        if (json_string_length(json_array_get(one, 0)) > 0 &&
            dsp_files_list(&files, l->request, &(struct dsp_set){.key = set->key, .sources = one}, NULL,
                           &(struct dsp_error){0}) == DSP_OK)
            json_object_update(l->validation_files, files.identities);
    }
}

static enum dsp_status open_train(const struct loader *l, struct dsp_set *set, struct dsp_error *err)
{
    static const char *const policies[] = {"error", "skip", NULL};
    int skip = 0;
    dsp_settings_choice(l->request->settings, "dsparam.oversize", policies, &skip);
    DSP_AUTOFREE char *path = l->request->stream ? dsp_strdup(l->request->stream) : path_of(l, set, 0);
    struct dsp_texts *t = l->texts;
    if (!l->request->stream && !dsp_stream_is_pipe(path))
        return load_set(l, set, &t->train, err);
    DSP_TRY(dsp_stream_open(path, l->layout, t->train.limits, skip, &t->stream, err));
    json_auto_t *inputs = json_pack("[o]", json_string_nocheck(dsp_stream_is_pipe(path) ? "FILE" : path));
    t->stream->prepare = command_for(l, inputs, "");
    note_tokenizer(l, path);
    return DSP_OK;
}

enum dsp_status dsp_texts_open(struct dsp_texts *t, struct dsp_catalog *catalog,
                               const struct dsp_data_request *request, struct dsp_corpus_limits limits,
                               struct dsp_vocabulary vocabulary, struct dsp_error *err)
{
    json_auto_t *validation_files = json_object();
    struct loader l = {request, read_layout(request->settings, limits.max_length), vocabulary, t,
                       validation_files};
    l.layout.refuses_text = vocabulary.refuses_text;
    t->tokenizers = json_array();
    DSP_TRY(dsp_catalog_read(catalog, request, err));
    check_paths(&l, &catalog->train, json_array_size(catalog->train.sources) == 1);
    for (size_t i = 0; i < catalog->validation_set_count; i++)
        check_paths(&l, &catalog->validation[i], false);
    DSP_TRY(dsp_first_fault(request->settings, err));

    dsp_corpus_init(&t->train, limits);
    dsp_corpus_init(&t->validation, limits);
    for (size_t i = 0; i < catalog->validation_set_count; i++)
        DSP_TRY(load_set(&l, &catalog->validation[i], &t->validation, err));
    for (size_t i = catalog->validation_set_count; i < catalog->named_set_count; i++)
        hold_out(&l, &catalog->validation[i]);
    DSP_TRY(open_train(&l, &catalog->train, err));
    dsp_corpus_seal(&t->train);
    dsp_corpus_seal(&t->validation);
    dsp_corpus_report(&t->train, "the training data");
    dsp_corpus_report(&t->validation, "the validation data");

    catalog->lengths = t->train.lengths;
    catalog->validation_lengths = t->validation.lengths;
    catalog->fingerprint = t->train.fingerprint ^ dsp_mix(t->validation.fingerprint);
    return DSP_OK;
}

void dsp_texts_free(struct dsp_texts *t)
{
    json_decref(t->tokenizers);
    dsp_stream_close(t->stream);
    dsp_corpus_free(&t->validation);
    dsp_corpus_free(&t->train);
}

const struct dsp_corpus *dsp_texts_corpus(const struct dsp_texts *t, bool validation)
{
    return validation ? &t->validation : t->stream ? &t->stream->window : &t->train;
}
