/* Text and JSON Lines files, loaded whole. */
#include <zlib.h>

#include "common/file.h"
#include "tests/data/scratch.h"
#include "worker/data/texts.h"

static const struct dsp_corpus_limits roomy = {.vocab_size = 20000000, .max_length = 4000000};

static enum dsp_status load(struct dsp_corpus *c, const char *keys, struct dsp_corpus_limits limits,
                            struct dsp_error *err)
{
    struct dsp_texts texts = {0};
    struct dsp_catalog catalog = {0};
    enum dsp_status status =
        dsp_texts_open(&texts, &catalog, scratch_request(keys, "'eval_every': 1"), limits, err);
    if (status == DSP_OK) {
        *c = texts.train;
        texts.train = (struct dsp_corpus){0};
    }
    dsp_catalog_free(&catalog);
    dsp_texts_free(&texts);
    return status;
}

/* Loads one file, with more keys after "train". */
static enum dsp_status load_file(struct dsp_corpus *c, const char *name, const char *more, const char *bytes,
                                 size_t size, struct dsp_corpus_limits limits, struct dsp_error *err)
{
    scratch_write(name, bytes, size);
    char *keys = dsp_format("'train': '%s'%s%s", name, *more ? ", " : "", more);
    enum dsp_status status = load(c, keys, limits, err);
    free(keys);
    return status;
}

static struct dsp_corpus corpus_of(const char *name, const char *more, const char *text)
{
    struct dsp_corpus c;
    struct dsp_error err;
    assert_ok(load_file(&c, name, more, text, strlen(text), roomy, &err), &err);
    return c;
}

/* `want` has each sample's bytes, followed by '|'. */
static void assert_samples(const char *name, const struct dsp_corpus *c, const char *want)
{
    char got[64] = "", *end = got;
    int32_t tokens[16], targets[16];
    for (size_t sample = 0; sample < c->count; sample++) {
        require(c->count < 4 && c->lengths[sample] < DSP_COUNT_OF(tokens), "%s: far too much", name);
        assert_int_equal(dsp_corpus_get(c, sample, c->lengths[sample], tokens, targets),
                         c->lengths[sample] - 1);
        for (uint32_t i = 0; i < c->lengths[sample]; i++)
            *end++ = (char)tokens[i];
        *end++ = '|';
    }
    require(strcmp(got, want) == 0, "%s: got \"%s\"", name, got);
}

TEST(text_becomes_samples_of_bytes)
{
    static const struct {
        const char *name, *file, *more, *text, *want;
    } rows[] = {
        {"a sample per line", "t", "", "ab\n c \nd", "ab| c |d|"},
        {"blank lines are no samples", "t", "", "\na\n \t\n\nb\n\n", "a|b|"},
        {"a BOM and CRLF", "t", "", "\xef\xbb\xbfx\r\ny\r\n", "x|y|"},
        {"CR alone", "t", "", "a\rb\r", "a|b|"},
        {"CR inside a line", "t", "", "a\rb\n", "a\rb|"},
        {"any encoding", "t", "", "caf\xe9\n", "caf\xe9|"},
        {"not quite bzip2", "t", "", "BZh\n1AY&SY", "BZh|1AY&SY|"},
        {"records", "t", "'separator': '%'", "%\na\n\nb\n%\n%\n5%\n\n%\n", "a\n\nb|5%\n|"},
        {"records with CRLF", "t", "'separator': '%'", "a\r\nb\r\n% \r\nc\r\n\r\n", "a\nb|c|"},
        {"paragraphs", "t", "'separator': ''", "a\nb\n\n \nc", "a\nb|c|"},
        {"JSON Lines", "t.JSONL", "", "{\"text\": \"a\\nb\"}\r\n\n{\"text\": \"\"}\n{\"text\": \"é\"}",
         "a\nb|é|"},
        {"other fields", "t.ndjson", "",
         "{\"text\": \"\\\"NaN\", \"a\": [NaN, -Infinity], \"b\": 99999999999999999999}", "\"NaN|"},
        {"ids before text", "t.json", "", "{\"text\": \"a\", \"input_ids\": [98], \"labels\": null}", "b|"},
        {"format jsonl", "t", "'format': 'jsonl'", "{\"text\": \"a\"}", "a|"},
        {"format text", "t.json", "'format': 'text'", "{\"text\": \"a\"}", "{\"text\": \"a\"}|"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_corpus c = corpus_of(rows[i].file, rows[i].more, rows[i].text);
        assert_samples(rows[i].name, &c, rows[i].want);
        dsp_corpus_free(&c);
    }
}

TEST(targets_are_the_labels_shifted_and_padding_is_gone)
{
    enum { NONE = DSP_NO_LABEL };
    static const struct {
        const char *line;
        int32_t tokens[3], targets[3];
        uint32_t weight;
    } rows[] = {
        {"{\"input_ids\": [0, 70000, 19999999]}", {0, 70000, 19999999}, {70000, 19999999, NONE}, 2},
        {"{\"input_ids\": [1, 2, 3], \"labels\": [1, -100, 255]}", {1, 2, 3}, {NONE, 255, NONE}, 1},
        {"{\"input_ids\": [1, 2, 3], \"labels\": [-100, 0, 300]}", {1, 2, 3}, {0, 300, NONE}, 2},
        {"{\"input_ids\": [1, 2, 3], \"labels\": [1, -100, -100]}", {1, 2, 3}, {NONE, NONE, NONE}, 0},
        {"{\"input_ids\": [9, 1, 2, 3, 9], \"labels\": [9, 4, 5, 6, 9], \"attention_mask\": [0, 1, 1, 1, 0]}",
         {1, 2, 3},
         {5, 6, NONE},
         2},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_corpus c = corpus_of("t.jsonl", "", rows[i].line);
        int32_t tokens[3], targets[3];
        require(c.count == 1 && c.lengths[0] == 3, "%s: not one sample of 3", rows[i].line);
        assert_int_equal(dsp_corpus_get(&c, 0, 3, tokens, targets), rows[i].weight);
        assert_memory_equal(tokens, rows[i].tokens, sizeof tokens);
        assert_memory_equal(targets, rows[i].targets, sizeof targets);
        assert_int_equal(dsp_corpus_get(&c, 0, 2, tokens, targets), rows[i].targets[0] != NONE);
        assert_true(targets[0] == rows[i].targets[0] && targets[1] == NONE);
        dsp_corpus_free(&c);
    }
}

TEST(files_follow_each_other_and_long_samples_are_cut)
{
    scratch_write("a.txt", BYTES("abc\n%\nd"));
    scratch_write("b.jsonl", BYTES("{\"input_ids\": [101, 102, 103, 104]}"));
    struct dsp_corpus c;
    struct dsp_error err;
    struct dsp_corpus_limits limits = {.vocab_size = 256, .max_length = 3};
    assert_ok(load(&c, "'train': ['a.txt', 'b.jsonl'], 'separator': '%'", limits, &err), &err);
    assert_samples("two files", &c, "abc|d|efg|");
    assert_true(c.tally.long_documents == 1 && c.tally.lost_tokens == 1 && c.longest == 3 &&
                c.token_count == 7);
    dsp_corpus_free(&c);
}

TEST(a_split_document_has_each_target_in_exactly_one_sample)
{
    static const char *const rows[][2] = {
        {"{\"text\": \"abc\"}", "abc|"},
        {"{\"text\": \"abcd\"}", "abc|cd|"},
        {"{\"text\": \"a     b\"}", "a  |   |  b|"},
        {"{\"input_ids\": [97, 98, 99, 100, 101]}", "abc|cde|"},
        {"{\"input_ids\": [97, 98, 99, 100, 101], \"labels\": [97, -100, -100, 100, 101]}", "cde|"},
    };
    struct dsp_corpus_limits limits = {.vocab_size = 256, .max_length = 3};
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_corpus c;
        struct dsp_error err;
        assert_ok(load_file(&c, "t.jsonl", "'long': 'split'", rows[i][0], strlen(rows[i][0]), limits, &err),
                  &err);
        assert_samples(rows[i][0], &c, rows[i][1]);
        assert_int_equal(c.tally.lost_tokens, 0);
        dsp_corpus_free(&c);
    }
}

TEST(empty_records_are_skipped_and_counted)
{
    struct dsp_corpus c = corpus_of("t.jsonl", "",
                                    "{\"text\": null}\n{\"text\": \"\"}\n\n{\"text\": \"a\"}\n"
                                    "{\"input_ids\": []}\n{\"input_ids\": null}\n");
    assert_samples("empty records", &c, "a|");
    assert_int_equal(c.tally.empty_records, 4);
    dsp_corpus_free(&c);
}

static void append_gzip(const char *path, const char *text)
{
    gzFile file = gzopen(path, "ab");
    require(file && gzputs(file, text) >= 0 && gzclose(file) == Z_OK, "cannot write %s", path);
}

TEST(gzip_is_read_through_all_its_members_and_checked)
{
    enum { LONG = 300000 };
    DSP_AUTOFREE char *text = dsp_format("{\"text\": \"%*s\"}\n{\"te", LONG, "z");
    append_gzip("z.jsonl.gz", text);
    append_gzip("z.jsonl.gz", "");
    append_gzip("z.jsonl.gz", "xt\": \"bc\"}");
    struct dsp_corpus c;
    struct dsp_error err;
    assert_ok(load(&c, "'train': 'z.jsonl.gz'", roomy, &err), &err);
    require(c.count == 2, "%zu samples", c.count);
    assert_true(c.lengths[0] == LONG && c.lengths[1] == 2);
    dsp_corpus_free(&c);

    DSP_AUTOFREE char *bytes = NULL;
    size_t size;
    assert_ok(dsp_file_read("z.jsonl.gz", LONG, &bytes, &size, &err), &err);
    assert_int_equal(load_file(&c, "z.jsonl.gz", "", bytes, size - 1, roomy, &err), DSP_ERR_INPUT);
    assert_contains(err.text, "gzip data that is cut short");
    bytes[size - 5] ^= 1;
    assert_int_equal(load_file(&c, "z.jsonl.gz", "", bytes, size, roomy, &err), DSP_ERR_INPUT);
    assert_contains(err.text, "damaged gzip data: incorrect data check");
}

TEST(validation_sets_follow_each_other_and_are_read_only_to_be_used)
{
    static const char keys[] = "'train': 'a', 'validation': {'two': ['b', 'a'], 'one': 'b'}";
    scratch_write("a", BYTES("a"));
    scratch_write("b", BYTES("bb"));
    for (size_t used = 0; used < 2; used++) {
        struct dsp_texts texts = {0};
        struct dsp_catalog catalog = {0};
        struct dsp_error err;
        assert_ok(dsp_texts_open(&texts, &catalog, scratch_request(keys, used ? "'eval_every': 5" : ""),
                                 roomy, &err),
                  &err);
        assert_samples("validation", &texts.validation, used ? "bb|a|bb|" : "");
        assert_int_equal(catalog.validation_set_count, 2 * used);
        assert_true(!used ||
                    (catalog.validation[0].count == 2 && strcmp(catalog.validation[1].name, "one") == 0));
        dsp_catalog_free(&catalog);
        dsp_texts_free(&texts);
    }
}

TEST(a_line_may_span_many_reads)
{
    enum { LONG = 2500000 };
    char *text = dsp_format("a\n%*s\nbc\n", LONG, "z");
    struct dsp_corpus c = corpus_of("t", "", text);
    require(c.count == 3, "%zu samples", c.count);
    assert_true(c.lengths[0] == 1 && c.lengths[1] == LONG && c.lengths[2] == 2);
    dsp_corpus_free(&c);
    free(text);
}

static uint64_t fingerprint_of(const char *name, const char *text)
{
    struct dsp_corpus c = corpus_of(name, "", text);
    uint64_t fingerprint = c.fingerprint;
    dsp_corpus_free(&c);
    return fingerprint;
}

TEST(the_fingerprint_is_of_the_samples_not_of_the_file)
{
    uint64_t plain = fingerprint_of("t", "ab\nc\n");
    assert_int_equal(plain, fingerprint_of("t.jsonl", "{\"input_ids\": [97, 98]}\n{\"text\": \"c\"}"));
    assert_int_not_equal(plain, fingerprint_of("t", "ab\nd\n"));
    assert_int_not_equal(plain, fingerprint_of("t", "a\nbc\n"));
    assert_int_not_equal(plain,
                         fingerprint_of("t.jsonl", "{\"input_ids\": [97, 98], \"labels\": [97, -100]}\n"
                                                   "{\"text\": \"c\"}"));
}

TEST(a_bad_file_is_named_with_its_line_and_cause)
{
    static const struct {
        const char *file, *bytes;
        size_t size;
        const char *message;
    } rows[] = {
        {"t", BYTES("\xff\xfex\0"), "/t is UTF-16"},
        {"t", BYTES("x\0y\0"), "/t is UTF-16"},
        {"t", BYTES("BZh91AY&SY"), "/t is compressed with bzip2"},
        {"t.jsonl", BYTES("\x1f\x8b\x08"), "/t.jsonl has gzip data that is cut short"},
        {"t", BYTES("abc\nd\0e"), "/t:2: a NUL byte"},
        {"t", BYTES("a\né"), "/t:2: the byte 195 is past the model's vocab_size of 128"},
        {"t", BYTES("{\"text\": \"a\"}"), "/t:1: this looks like JSON Lines"},
        {"t", BYTES("\n[\n  {\"text\": \"a\"}\n]"), "/t:2: this looks like JSON Lines"},
        {"t", BYTES(" \n\n"), "dsparam.data.train: there are no samples in t"},
        {"t.jsonl", BYTES("{\"text\": \"a\"}\n\n{\"text\": a}"), "/t.jsonl:3: bad JSON at column 10"},
        {"t.jsonl", BYTES("{\"text\": \"a\", \"text\": \"b\"}"), "duplicate object key"},
        {"t.json", BYTES("[{\"text\": \"a\"}]"), ":1: not an object"},
        {"t.jsonl", BYTES("{\"body\": \"a\"}"), ":1: the object has neither \"text\" nor \"input_ids\""},
        {"t.jsonl", BYTES("{\"text\": NaN}"), "\"text\" is not a string"},
        {"t.jsonl", BYTES("{\"input_ids\": \"1 2\"}"), "\"input_ids\" is not a list"},
        {"t.jsonl", BYTES("{\"input_ids\": [1, 2.5]}"), "input_ids[1] is not a whole number"},
        {"t.jsonl", BYTES("{\"input_ids\": [127, 128]}"), "input_ids[1] is 128, outside"},
        {"t.jsonl", BYTES("{\"input_ids\": [-100]}"), "input_ids[0] is -100, outside"},
        {"t.jsonl", BYTES("{\"input_ids\": [1], \"labels\": [-1]}"), "the mask is -100"},
        {"t.jsonl", BYTES("{\"input_ids\": [1, 2], \"labels\": [2]}"), "\"labels\" has 1 items"},
        {"t.jsonl", BYTES("{\"input_ids\": [1], \"attention_mask\": [2]}"),
         "attention_mask[0] is not 0 or 1"},
        {"t.jsonl", BYTES("{\"input_ids\": [1, 2, 3], \"attention_mask\": [1, 0, 1]}"),
         "attention_mask[1] is a 0"},
    };
    struct dsp_corpus_limits limits = {.vocab_size = 128, .max_length = 8};
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_corpus c;
        struct dsp_error err;
        require(load_file(&c, rows[i].file, "", rows[i].bytes, rows[i].size, limits, &err) == DSP_ERR_INPUT,
                "no \"%s\"", rows[i].message);
        assert_contains(err.text, rows[i].message);
    }
}

TEST(a_bad_data_section_is_named_by_key)
{
    static const char *const rows[][2] = {
        {"", "dsparam.data.train: needs a path"},
        {"'train': []", "dsparam.data.train: needs a path"},
        {"'train': ['t', 7]", "dsparam.data.train: expected a path, not 7"},
        {"'trian': 't'", "dsparam.data.trian: unknown key; did you mean \"train\"?"},
        {"'train': 't', 'format': 'csv'", "dsparam.data.format: expected \"text\" or \"jsonl\""},
        {"'train': 't', 'separator': '%\\n'", "dsparam.data.separator: is the text of one line"},
        {"'train': 'absent'", "/absent: No such file"},
        {"'train': '/'", "/ cannot be read: Is a directory"},
        {"'train': 't', 'validation': {}", "dsparam.data.validation: expected a path"},
        {"'train': 't', 'validation': {'a': []}", "dsparam.data.validation.a: needs a path"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_corpus c;
        struct dsp_error err;
        require(load(&c, rows[i][0], roomy, &err) == DSP_ERR_INPUT, "no \"%s\"", rows[i][1]);
        assert_contains(err.text, rows[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_becomes_samples_of_bytes),
        cmocka_unit_test(targets_are_the_labels_shifted_and_padding_is_gone),
        cmocka_unit_test(files_follow_each_other_and_long_samples_are_cut),
        cmocka_unit_test(a_split_document_has_each_target_in_exactly_one_sample),
        cmocka_unit_test(empty_records_are_skipped_and_counted),
        cmocka_unit_test(gzip_is_read_through_all_its_members_and_checked),
        cmocka_unit_test(validation_sets_follow_each_other_and_are_read_only_to_be_used),
        cmocka_unit_test(a_line_may_span_many_reads),
        cmocka_unit_test(the_fingerprint_is_of_the_samples_not_of_the_file),
        cmocka_unit_test(a_bad_file_is_named_with_its_line_and_cause),
        cmocka_unit_test(a_bad_data_section_is_named_by_key),
    };
    return cmocka_run_group_tests(tests, scratch_make, scratch_remove);
}
