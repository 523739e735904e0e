/* What a folder and a glob stand for, and the command that is given for a file which would be misread. */
#include "tests/data/scratch.h"
#include "worker/data/texts.h"

struct outcome {
    struct dsp_error err;
    char firsts[16]; /* The first byte of each training sample. */
};

static struct outcome load(const char *keys, struct dsp_vocabulary vocabulary)
{
    struct dsp_texts texts = {0};
    struct dsp_catalog catalog = {0};
    struct outcome out = {0};
    enum dsp_status status = dsp_texts_open(&texts, &catalog, scratch_request(keys, "'eval_every': 1"),
                                            (struct dsp_corpus_limits){256, 8}, vocabulary, &out.err);
    for (size_t i = 0; status == DSP_OK && i < DSP_MIN(texts.train.count, sizeof out.firsts - 1); i++) {
        int32_t token, target;
        dsp_corpus_get(&texts.train, i, 1, &token, &target);
        out.firsts[i] = (char)token;
    }
    dsp_catalog_free(&catalog);
    dsp_texts_free(&texts);
    return out;
}

static void write_texts(const char *const files[][2], size_t count)
{
    for (size_t i = 0; i < count; i++)
        scratch_write(files[i][0], files[i][1], strlen(files[i][1]));
}

TEST(folders_and_globs_give_each_file_of_data_once_in_the_order_of_its_name)
{
    static const char *const files[][2] = {
        {"d/b.txt", "b"},
        {"d/Z.txt", "Z"},
        {"d/a/deep/c.txt", "c"},
        {"d/e.jsonl", "{\"text\": \"e\"}"},
        {"d/README.md", "R"},
        {"d/LICENSE", "L"},
        {"d/.hidden.txt", "h"},
        {"d/.git/x.txt", "x"},
        {"odd[1].txt", "o"},
        {"odd1.txt", "1"},
        {"d/e.jsonl.tokenizer/vocab.txt", "v"},
    };
    static const char *const rows[][2] = {
        {"'train': 'd'", "Zcbe"},
        {"'train': 'd//'", "Zcbe"},
        {"'train': 'd/*'", "Zcbe"},
        {"'train': 'd/*.txt'", "Zb"},
        {"'train': 'd/**/*.txt'", "Zcb"},
        {"'train': '*/*/*/?.txt'", "c"},
        {"'train': ['d/b.txt', 'd', 'd/b.txt']", "bZceb"},
        {"'train': 'd', 'validation': 'd/[a-b]*'", "Ze"},
        {"'train': 'odd[1].txt'", "o"},
        {"'train': 'd/README.md'", "R"},
    };
    write_texts(files, DSP_COUNT_OF(files));
    scratch_write("d/b.dat", BYTES("\0\0\0\2"));
    assert_true(symlink("b.txt", "d/b.u8") == 0 && symlink("..", "d/a/up") == 0);
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct outcome got = load(rows[i][0], (struct dsp_vocabulary){0});
        require(strcmp(got.firsts, rows[i][1]) == 0, "%s gave \"%s\": %s", rows[i][0], got.firsts,
                got.err.text);
    }
}

TEST(a_doubtful_folder_or_glob_is_refused)
{
    static const char *const files[][2] = {
        {"mixed/a.py", "a"},           {"mixed/b.txt", "b"},  {"splits/wiki.train.raw", "a"},
        {"splits/wiki.test.raw", "b"}, {"empty/README", "a"}, {"broken/a", "a"},
    };
    static const char *const rows[][2] = {
        {"'train': 'mixed'",
         "several types, such as a.py and b.txt; choose with a glob, such as ./mixed/**/*.txt"},
        {"'train': 'splits'", "has both wiki.train.raw and wiki.test.raw"},
        {"'train': 'empty'", "dsparam.data.train: ./empty has no files of text"},
        {"'train': 'mixed/*.md'", "mixed/*.md matches no files"},
        {"'train': 'absent/*'", "absent: No such file"},
        {"'train': 'splits/*', 'validation': 'splits/*'", "no files of text but the validation data"},
        {"'train': 'broken'", "broken/b is a link to nothing"},
    };
    write_texts(files, DSP_COUNT_OF(files));
    assert_int_equal(symlink("absent", "broken/b"), 0);
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct outcome got = load(rows[i][0], (struct dsp_vocabulary){0});
        assert_contains(got.err.text, rows[i][1]);
    }
}

TEST(a_file_that_would_be_misread_is_refused_with_its_cause_and_a_command)
{
    static const char *const rows[][4] = {
        {"a.CSV", "x", "a.CSV is CSV", " ./a.CSV --tokenizer bytes --output ./a.tokens.jsonl"},
        {"a b.tsv.gz", "x", "is TSV", " './a b.tsv.gz' --tokenizer bytes --output './a b.tokens.jsonl'"},
        {"a.txt", "id;\"Text\"\n", "a.txt:1: this is the header of a table", "jsonl --format csv"},
        {"a", "PAR1\x15", "a is a Parquet file", "jsonl --format parquet --chat-template plain"},
        {"a.bin", "\xff\xfe", "nanoGPT", "jsonl --pack 8"},
        {"a.json", " [\n{}]", "a.json:1: this is a JSON array", "jsonl --chat-template plain"},
        {"a.jsonl", "{\"text\": null, \"messages\": []}", "a chat", "jsonl --chat-template plain"},
        {"a.jsonl", "{\"prompt\": \"a\", \"completion\": \"b\"}", "\"completion\"", "a.tokens.jsonl"},
        {"a.jsonl", "{\"id\": \"1\", \"it's\": \"abc\"}", "neither", "jsonl --field 'it'\\''s'"},
        {"a.jsonl", "{\"\\t\": \"abc\"}", "neither", "jsonl --field $'\\x09'"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        scratch_write(rows[i][0], rows[i][1], strlen(rows[i][1]));
        DSP_AUTOFREE char *keys = dsp_format("'train': '%s'", rows[i][0]);
        struct outcome got = load(keys, (struct dsp_vocabulary){0});
        assert_contains(got.err.text, rows[i][2]);
        assert_contains(got.err.text, ": python -m dsparam.prepare ");
        assert_string_equal(strchr(got.err.text, '\0') - strlen(rows[i][3]), rows[i][3]);
    }
}

TEST(a_format_has_a_table_read_as_lines_but_not_text_as_a_tokenizers_ids)
{
    scratch_write("a.csv", BYTES("id,text\n1,one\n"));
    scratch_write("prose", BYTES("Well,text, he said\n"));
    const char *keys = "'train': ['a.csv', 'prose'], 'format': 'text'";
    struct outcome got = load(keys, (struct dsp_vocabulary){0});
    assert_string_equal(got.firsts, "i1W");
    got = load("'train': 'prose'", (struct dsp_vocabulary){0});
    assert_string_equal(got.firsts, "W");
    got = load("'train': 'a.csv', 'format': 'text', 'separator': '--'",
               (struct dsp_vocabulary){"m", .refuses_text = true});
    assert_contains(got.err.text, "--tokenizer m --output ./a.tokens.jsonl --separator=-- --format text");
    assert_contains(got.err.text, "take out dsparam.data.format");
    got = load("'train': 'prose', 'validation': '*.csv'", (struct dsp_vocabulary){0});
    assert_contains(got.err.text, "'././*.csv' --tokenizer bytes --output ./validation.tokens.jsonl");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(folders_and_globs_give_each_file_of_data_once_in_the_order_of_its_name),
        SCRATCH_TEST(a_doubtful_folder_or_glob_is_refused),
        SCRATCH_TEST(a_file_that_would_be_misread_is_refused_with_its_cause_and_a_command),
        SCRATCH_TEST(a_format_has_a_table_read_as_lines_but_not_text_as_a_tokenizers_ids),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
