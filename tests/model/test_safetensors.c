#include <stdlib.h>
#include <unistd.h>

#include "common/safetensors.h"
#include "tests/model/rig.h"

/* Writes a file by hand. A ' in the header stands for a ". */
static const char *craft(const char *header, const void *data, size_t size)
{
    struct dsp_error err;
    struct dsp_draft draft;
    const char *path = rig_path("crafted");
    uint64_t length = strlen(header);
    assert_ok(dsp_draft_open(&draft, path, 0600, &err), &err);
    dsp_draft_write(&draft, &length, sizeof length);
    for (; *header; header++)
        dsp_draft_write(&draft, *header == '\'' ? "\"" : header, 1);
    dsp_draft_write(&draft, data, size);
    assert_ok(dsp_draft_publish(&draft, &err), &err);
    return path;
}

static void expect_refusal(const char *path, const char *reason)
{
    struct dsp_error err;
    struct dsp_safetensors f;
    require(dsp_safetensors_open(&f, path, &err) == DSP_ERR_INPUT, "not refused: %s", reason);
    assert_contains(err.text, path);
    assert_contains(err.text, reason);
}

static void read_values(const struct dsp_safetensors *f, const char *name, uint64_t first, size_t count,
                        float *out)
{
    struct dsp_error err;
    const struct dsp_stored_tensor *t = dsp_safetensors_find(f, name);
    require(t, "no tensor %s", name);
    assert_ok(dsp_safetensors_read(f, t, first, count, out, &err), &err);
}

static const struct dsp_named_shape tensors[] = {
    {"z.weight", (const uint64_t[]){3, 5}, 2, "F32"},
    {"empty", (const uint64_t[]){4, 0}, 2, "F32"},
    {"a \"scalar\"", NULL, 0, "F32"},
    {"b", (const uint64_t[]){7}, 1, "F32"},
};
#define VALUES 23

static const char *write_tensors(const float *values)
{
    struct dsp_error err;
    struct dsp_safetensors_writer w;
    const char *path = rig_path("model.safetensors");
    assert_ok(dsp_safetensors_create(&w, path, tensors, DSP_COUNT_OF(tensors), &err), &err);
    dsp_safetensors_append_bytes(&w, values, 4 * sizeof *values);
    dsp_safetensors_append_bytes(&w, values + 4, (VALUES - 4) * sizeof *values);
    assert_int_not_equal(access(path, F_OK), 0);
    assert_ok(dsp_safetensors_publish(&w, &err), &err);
    return path;
}

TEST(what_is_written_in_pieces_reads_back)
{
    struct dsp_error err;
    struct dsp_safetensors f;
    float *values = rig_random(VALUES, 1), *back = rig_random(VALUES, 1);
    assert_ok(dsp_safetensors_open(&f, write_tensors(values), &err), &err);
    read_values(&f, "z.weight", 0, 6, back);
    read_values(&f, "z.weight", 6, 9, back + 6);
    read_values(&f, "a \"scalar\"", 0, 1, back + 15);
    read_values(&f, "b", 0, 7, back + 16);
    assert_memory_equal(back, values, VALUES * sizeof *values);

    const struct dsp_stored_tensor *matrix = dsp_safetensors_find(&f, "z.weight");
    assert_true(matrix->rank == 2 && matrix->shape[0] == 3 && matrix->shape[1] == 5);
    assert_int_equal((uintptr_t)matrix->bytes % 8, 0);
    assert_int_equal(f.tensor_count, DSP_COUNT_OF(tensors));
    assert_null(dsp_safetensors_find(&f, "z"));
    static const char metadata[] = "\"__metadata__\":{\"format\":\"pt\"}";
    assert_non_null(memmem(f.mapping, f.size, metadata, strlen(metadata)));
    dsp_safetensors_close(&f);
}

TEST(a_writer_that_does_not_finish_leaves_nothing)
{
    static const struct dsp_named_shape twins[] = {{.name = "a", .type = "F32"},
                                                   {.name = "a", .type = "F32"}};
    struct dsp_error err;
    struct dsp_safetensors_writer w;
    assert_int_equal(dsp_safetensors_create(&w, rig_path("x"), twins, 2, &err), DSP_ERR_INPUT);
    assert_contains(err.text, "'a' is taken");
    assert_ok(dsp_safetensors_create(&w, rig_path("x"), twins, 1, &err), &err);
    dsp_safetensors_discard(&w);
    assert_int_equal(rmdir(rig_path("")), 0);
}

TEST(sixteen_bit_values_widen_and_other_types_fail_only_when_read)
{
    static const uint16_t data[] = {0x3c00, 0xc100, 0x7bff, 0x0001, 0x0400,
                                    0xfc00, 0x7e00, 0x3f80, 0xc049, 0};
    static const float want[] = {1, -2.5F, 65504, 0x1p-24F, 0x1p-14F, -INFINITY, 1, -3.140625F};
    const char *path = craft("{'h':{'dtype':'F16','shape':[7],'data_offsets':[0,14]},"
                             "'b':{'dtype':'BF16','shape':[2],'data_offsets':[14,18]},"
                             "'mask':{'dtype':'BOOL','shape':[2],'data_offsets':[18,20]}} ",
                             data, sizeof data);
    struct dsp_error err;
    struct dsp_safetensors f;
    float got[DSP_COUNT_OF(want)], nan;
    assert_ok(dsp_safetensors_open(&f, path, &err), &err);
    read_values(&f, "h", 0, 6, got);
    read_values(&f, "h", 6, 1, &nan);
    read_values(&f, "b", 0, 2, got + 6);
    assert_memory_equal(got, want, sizeof want);
    assert_true(isnan(nan));
    assert_int_equal(dsp_safetensors_read(&f, dsp_safetensors_find(&f, "mask"), 0, 2, got, &err),
                     DSP_ERR_INPUT);
    assert_contains(err.text, "'mask' is BOOL");
    dsp_safetensors_close(&f);
}

TEST(a_bad_header_is_refused_with_the_reason)
{
    static const char *const rows[][2] = {
        {"", "header is damaged"},
        {"{'t':", "header is damaged"},
        {"{'t':{},'t':{}}", "duplicate"},
        {"[]", "not a JSON object"},
        {"{'t':7}", "tensor 't': it needs a dtype"},
        {"{'t':{'dtype':'F32','shape':[2],'data_offsets':[0,8,9]}}", "two data_offsets"},
        {"{'t':{'dtype':'F32','shape':2,'data_offsets':[0,8]}}", "not a list"},
        {"{'t':{'dtype':'F32','shape':[1,1,1,1,1,1,1,1,2],'data_offsets':[0,8]}}", "at most 8"},
        {"{'t':{'dtype':'F32','shape':[-1,-2],'data_offsets':[0,8]}}", "impossible size"},
        {"{'t':{'dtype':'F32','shape':[2.5],'data_offsets':[0,0]}}", "impossible size"},
        {"{'t':{'dtype':'F32','shape':[4294967296,4294967296],'data_offsets':[0,0]}}", "impossible size"},
        {"{'t':{'dtype':'F32','shape':[4611686018427387906],'data_offsets':[0,8]}}", "impossible size"},
        {"{'t':{'dtype':'F32','shape':[2],'data_offsets':[-4,4]}}", "bytes -4 to 4 of 8"},
        {"{'t':{'dtype':'F32','shape':[2],'data_offsets':[8,0]}}", "bytes 8 to 0 of 8"},
        {"{'t':{'dtype':'F32','shape':[2],'data_offsets':[1,9]}}", "bytes 1 to 9 of 8"},
        {"{'t':{'dtype':'F16','shape':[2],'data_offsets':[0,8]}}", "8 bytes, but its shape needs 4"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++)
        expect_refusal(craft(rows[i][0], "12345678", 8), rows[i][1]);
}

TEST(other_files_are_refused)
{
    struct dsp_error err;
    expect_refusal(rig_path("absent"), "No such file");
    expect_refusal(rig_path("."), "not a regular file");
    assert_ok(dsp_file_write(rig_path("pointer"), 0600, "version 1 of a large file's stand-in\n", &err),
              &err);
    expect_refusal(rig_path("pointer"), "not a safetensors file");
}

TEST(a_file_cut_anywhere_is_refused)
{
    struct dsp_error err;
    const char *path = write_tensors(rig_random(VALUES, 1));
    char *bytes;
    size_t size;
    assert_ok(dsp_file_read(path, SIZE_MAX, &bytes, &size, &err), &err);
    free(bytes);
    for (size_t data_at = size - VALUES * sizeof(float); size-- > 0;) {
        assert_int_equal(truncate(path, (off_t)size), 0);
        expect_refusal(path, size < 8         ? "too short"
                             : size < data_at ? "ends inside its header"
                                              : "cut short");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(what_is_written_in_pieces_reads_back),
        RIG_TEST(a_writer_that_does_not_finish_leaves_nothing),
        RIG_TEST(sixteen_bit_values_widen_and_other_types_fail_only_when_read),
        RIG_TEST(a_bad_header_is_refused_with_the_reason),
        RIG_TEST(other_files_are_refused),
        RIG_TEST(a_file_cut_anywhere_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
