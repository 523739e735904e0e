#include <stdlib.h>

#include "common/random.h"
#include "common/text.h"
#include "tests/config/fixture.h"

static enum dsp_status read_bytes(const char *text, size_t size, struct dsp_error *err)
{
    struct dsp_config_source source = {0};
    enum dsp_status status = dsp_hjson_read("f", text, size, &source.values, &source.places, err);
    dsp_config_source_free(&source);
    return status;
}

TEST(text_reads_as_it_was_meant)
{
    static const struct {
        const char *name, *text, *json;
    } rows[] = {
        {"strict JSON", "{\"a\":[1,-2.5,null,{}],\"b\":true}", "{\"a\":[1,-2.5,null,{}],\"b\":true}"},
        {"comments", "# 1\n{/* 2\n*/a: 1 // 3\nb: x # 4\n}//", "{\"a\":1,\"b\":\"x\"}"},
        {"trailing commas", "{a: [1, 2,], b: 3,}", "{\"a\":[1,2],\"b\":3}"},
        {"line ends for commas", "{a: [\n1\nx\n]\nb: 3}", "{\"a\":[1,\"x\"],\"b\":3}"},
        {"no outer braces", "a: 1\nb: {c: 2}\n", "{\"a\":1,\"b\":{\"c\":2}}"},
        {"a BOM and CRLF", "\xef\xbb\xbf{\r\na: x\r\nb: 2\r\n}\r\n", "{\"a\":\"x\",\"b\":2}"},
        {"no-break spaces", "{\xc2\xa0\"a\":\xc2\xa0 1\xc2\xa0}", "{\"a\":1}"},
        {"single quotes", "{'a': 'it\\'s \"x\"'}", "{\"a\":\"it's \\\"x\\\"\"}"},
        {"escapes", "a: \"\\u00e9\\ud83d\\ude00\\n\\\\\t\"", "{\"a\":\"é😀\\n\\\\\\t\"}"},
        {"a multi-line string", "a:\r\n  '''\r\n  x\r\n   y\r\n  '''", "{\"a\":\"x\\n y\"}"},
        {"Python's words", "{a: True, b: False, c: None, d: none}",
         "{\"a\":true,\"b\":false,\"c\":null,\"d\":\"none\"}"},
        {"exponents", "{a: 5e8, b: 1e10}", "{\"a\":500000000.0,\"b\":10000000000.0}"},
        {"what is no JSON number", "{a: .5, b: 1e999}", "{\"a\":\".5\",\"b\":\"1e999\"}"},
        {"bare strings on one line", "{a: x, \"b\": [y, z], c: {d: w}}",
         "{\"a\":\"x\",\"b\":[\"y\",\"z\"],\"c\":{\"d\":\"w\"}}"},
        {"a bare sentence", "a: 3 cheers, see http://x/${y}#z,\n",
         "{\"a\":\"3 cheers, see http://x/${y}#z\"}"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        json_t *tree = tree_of(rows[i].text);
        char *json = json_dumps(tree, JSON_COMPACT);
        require(strcmp(json, rows[i].json) == 0, "%s: got %s", rows[i].name, json);
        free(json);
        json_decref(tree);
    }
}

#define BYTES(literal) literal, sizeof(literal) - 1

TEST(a_fault_names_its_line_and_column)
{
    static const struct {
        const char *text;
        size_t size;
        const char *message;
    } rows[] = {
        {BYTES("a: {\n b: 1\n b: 2}"), "f:3:5: a.b: duplicate key, first given at f:2:5"},
        {BYTES("{\r\n\"é\" 1}"), "f:2:4: expected ':' after the key \"é\""},
        {BYTES("{\ra: ,}"), "f:2:4: expected a value, not ','"},
        {BYTES("a:"), "f:1:3: expected a value, not the end"},
        {BYTES("{a: 1,, b: 2}"), "f:1:7: expected a key, not ','"},
        {BYTES("{\"\": 1}"), "f:1:4: the key is empty"},
        {BYTES("{\"a\": 1 \"b\": 2}"), "f:1:7: a comma or a quote is missing"},
        {BYTES("{a: [1,\n2"), "f:1:5: this '[' is never closed"},
        {BYTES("{a: 1}\n}"), "f:2:1: unexpected text"},
        {BYTES("a: \"x\nb: \"y\""), "f:1:4: this string is not closed"},
        {BYTES("a: '''x"), "f:1:4: this string is never closed"},
        {BYTES("a: 1 /* x"), "f:1:6: this comment is never closed"},
        {BYTES("a: \"C:\\data\""), "f:1:4: bad string: invalid escape"},
        {BYTES("a: \"\\u0000\""), "f:1:4: a string cannot hold a NUL"},
        {BYTES("{“a”: 1}"), "f:1:2: a curly quote"},
        {BYTES("a: 1\nb: caf\xe9\n"), "f:2:7: the byte 0xe9 is not UTF-8"},
        {BYTES("a: 1\n\0"), "f:2:1: a NUL byte"},
        {BYTES("\xff\xfe{\0}\0"), "f:1:1: the text is UTF-16"},
        {BYTES("\0{\0}"), "f:1:1: the text is UTF-16"},
        {BYTES("[1]"), "f:1:1: expected an object"},
        {BYTES("# nothing\n"), "f:2:1: the file is empty"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_error err;
        require(read_bytes(rows[i].text, rows[i].size, &err) == DSP_ERR_INPUT, "no \"%s\"", rows[i].message);
        assert_contains(err.text, rows[i].message);
    }
}

TEST(every_value_has_a_place)
{
    struct dsp_config_source source = source_of("{\n  a: {b: [1,\n    2]}\n}");
    assert_string_equal(json_string_value(json_object_get(source.places, "")), "job.json");
    assert_string_equal(json_string_value(json_object_get(source.places, "a")), "job.json:2:6");
    assert_string_equal(json_string_value(json_object_get(source.places, "a.b.1")), "job.json:3:5");
    dsp_config_source_free(&source);
}

TEST(depth_keys_and_size_are_bounded)
{
    static const struct {
        const char *start, *repeated, *end, *message;
    } rows[] = {
        {"a: ", "[", "", "nested more than"},
        {"", "k", ": 1", "key is longer than"},
        {"a: [", "1,", "]", "more than 50000 values"},
    };
    static char text[4 * DSP_HJSON_MAX_VALUES];
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        char *end = stpcpy(text, rows[i].start);
        for (size_t n = 0; n < DSP_HJSON_MAX_VALUES; n++)
            end = stpcpy(end, rows[i].repeated);
        end = stpcpy(end, rows[i].end);
        struct dsp_error err;
        assert_int_equal(read_bytes(text, (size_t)(end - text), &err), DSP_ERR_INPUT);
        assert_contains(err.text, rows[i].message);
    }
}

/* Overwrites, deletes or cuts at a few random spots. The copy is a tight fit, for the sanitizers' sake. */
static char *mutate(const char *original, uint64_t seed, size_t *size)
{
    static const char alphabet[] = "{}[]:,'\"\\/*#\n\r\t .-0e\xc2\xa0";
    char *text = dsp_strdup(original);
    *size = strlen(text);
    for (uint64_t edits = 1 + dsp_random(&seed) % 4; edits > 0 && *size > 0; edits--) {
        size_t at = dsp_random(&seed) % *size, kind = dsp_random(&seed) % 16;
        if (kind == 0) {
            text[ *size = at] = '\0';
        } else if (kind < 6) {
            memmove(text + at, text + at + 1, *size - at);
            --*size;
        } else {
            text[at] = alphabet[dsp_random(&seed) % sizeof alphabet];
        }
    }
    char *fitted = dsp_duplicate(text, *size + 1);
    free(text);
    return fitted;
}

TEST(a_damaged_file_is_read_or_refused_in_one_line)
{
    static const char original[] =
        "{ // é\n train_batch_size: 8, \"fp16\": {'enabled': False, clip: 5e-1}\n"
        " optimizer: {type: Adam, params: {betas: [.9, \"0.9\\u0039\"]}} /* x */\n"
        " scheduler: {type: OneCycle, params: {cycle_min_lr: 0, cycle_max_lr: 1}}\n"
        " note: '''\n  a\n  '''\n dsparam: {seed: auto, model: {}}\n}";
    enum { RUNS = 20000 };
    unsigned accepted = 0;
    for (uint64_t seed = 0; seed < RUNS; seed++) {
        size_t size;
        char *text = mutate(original, seed, &size);
        struct dsp_config_source source = {0};
        struct dsp_config config = {0};
        struct dsp_error err;
        enum dsp_status status = dsp_hjson_read("f", text, size, &source.values, &source.places, &err);
        if (status == DSP_OK)
            status = dsp_config_read(&config, &source, DSP_CONFIG_LEASED, NULL, 2, &err);
        accepted += status == DSP_OK;
        require(status == DSP_OK || (strncmp(err.text, "f:", 2) == 0 && dsp_text_is_plain(err.text)),
                "seed %u: %s", (unsigned)seed, err.text);
        dsp_config_free(&config);
        dsp_config_source_free(&source);
        free(text);
    }
    assert_in_range(accepted, RUNS / 100, RUNS / 2); /* The damage reaches both outcomes. */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_reads_as_it_was_meant),
        cmocka_unit_test(a_fault_names_its_line_and_column),
        cmocka_unit_test(every_value_has_a_place),
        cmocka_unit_test(depth_keys_and_size_are_bounded),
        cmocka_unit_test(a_damaged_file_is_read_or_refused_in_one_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
