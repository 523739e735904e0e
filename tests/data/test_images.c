/* Images: their pixels on the way to patches, the files and folders that hold them, and damage to those. */
#include <stb_image_write.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

#include "common/file.h"
#include "common/random.h"
#include "tests/data/scratch.h"
#include "worker/data/decode.h"
#include "worker/data/images.h"

#define MAX_VALUES 1024
#define IDX_IMAGES "\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x02\x00\xff\xff\x00" /* Two, of 1 x 2. */
#define IDX_LABELS "\0\0\x08\x01\0\0\0\x02\x02\x00"

static void write_noise(const char *path, int height, int width)
{
    unsigned char pixels[3 * MAX_VALUES];
    for (size_t i = 0; i < sizeof pixels; i++)
        pixels[i] = (unsigned char)dsp_mix(i);
    scratch_write(path, "", 0);
    assert_true(strstr(path, ".png") ? stbi_write_png(path, width, height, 3, pixels, 0)
                                     : stbi_write_jpg(path, width, height, 3, pixels, 90));
}

static void write_gzip(const char *path, const char *bytes, size_t size)
{
    gzFile file = gzopen(path, "wb");
    assert_int_equal(gzwrite(file, bytes, (unsigned)size), size);
    assert_int_equal(gzclose(file), Z_OK);
}

static char *read_file(const char *path, size_t *size)
{
    struct dsp_error err;
    char *bytes;
    assert_ok(dsp_file_read(path, SIZE_MAX, &bytes, size, &err), &err);
    return bytes;
}

struct fixture {
    struct dsp_images *images;
    struct dsp_catalog catalog;
    json_t *classes;
    struct dsp_error err;
    float patches[MAX_VALUES];
};

/* With grey patches of 2 x 2. */
static enum dsp_status set_up(struct fixture *f, const char *keys)
{
    *f = (struct fixture){.classes = json_object()};
    return dsp_images_open(&f->catalog, scratch_request(keys, "'eval_every': 1"), (struct dsp_patching){2, 1},
                           f->classes, &f->images, &f->err);
}

static void tear_down(struct fixture *f)
{
    json_decref(f->classes);
    dsp_catalog_free(&f->catalog);
    dsp_images_free(f->images);
}

static void expect_refusal(const char *keys, const char *reason)
{
    struct fixture f;
    require(set_up(&f, keys) == DSP_ERR_INPUT, "no \"%s\"", reason);
    assert_contains(f.err.text, reason);
    tear_down(&f);
}

static void expect_image(struct fixture *f, size_t index, struct dsp_image want)
{
    struct dsp_image got;
    assert_ok(dsp_images_get(f->images, index, f->patches, &got, &f->err), &f->err);
    assert_memory_equal(&got, &want, sizeof got);
    assert_int_equal(f->catalog.lengths[index], want.grid.height * want.grid.width);
}

TEST(pixels_become_patches)
{
    static struct {
        const char *name;
        struct dsp_sides stored, size;
        uint32_t channels;
        unsigned char bytes[9];
        struct dsp_patching patching;
        size_t count;
        float want[16];
    } rows[] = {
        {"edges are padded",
         {3, 3},
         {3, 3},
         1,
         {0, 51, 102, 153, 204, 255, 255, 0, 51},
         {2, 1},
         16,
         {-1, -0.6F, 0.2F, 0.6F, -0.2F, 0, 1, 0, 1, -1, 0, 0, -0.6F, 0, 0, 0}},
        {"grey to colour", {1, 1}, {1, 1}, 1, {51}, {1, 3}, 3, {-0.6F, -0.6F, -0.6F}},
        {"colour to grey", {1, 2}, {1, 2}, 3, {255, 0, 0, 0, 255, 0}, {1, 1}, 2, {-0.402F, 0.174F}},
        {"alpha fades to 0", {1, 1}, {1, 1}, 4, {255, 0, 51, 51}, {1, 3}, 3, {0.2F, -0.2F, -0.12F}},
        {"grey with alpha", {1, 2}, {1, 2}, 2, {255, 0, 0, 255}, {1, 1}, 2, {0, -1}},
        {"shrinking counts every pixel", {1, 4}, {1, 2}, 1, {255, 0, 0, 0}, {1, 1}, 2, {-1.0F / 7, -1}},
        {"growing interpolates", {2, 1}, {4, 1}, 1, {0, 255}, {1, 1}, 4, {-1, -0.5F, 0.5F, 1}},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        struct dsp_error err;
        struct dsp_picture picture = {rows[i].stored, rows[i].channels, rows[i].bytes};
        float *got = memset(dsp_alloc(rows[i].count, sizeof *got), 0xff, rows[i].count * sizeof *got);
        assert_ok(dsp_picture_cut(&picture, rows[i].size, rows[i].patching, got, &err), &err);
        for (size_t k = 0; k < rows[i].count; k++)
            require(is_close(got[k], rows[i].want[k], 0, 1e-6), "%s: value %zu is %g", rows[i].name, k,
                    got[k]);
        free(got);
    }
}

TEST(a_subsampled_jpeg_keeps_its_colour)
{
    static const unsigned char orange[] = {230, 120, 20, 255};
    assert_true(stbi_write_jpg("a.jpg", 1, 1, 4, orange, 90));
    struct dsp_error err;
    struct dsp_picture picture;
    assert_ok(dsp_decode("a.jpg", &picture, &err), &err);
    assert_int_equal(picture.channels, 4);
    for (size_t i = 0; i < 4; i++)
        assert_true(abs(picture.bytes[i] - orange[i]) <= 2);
    free(picture.bytes);
}

TEST(a_folder_is_read_in_order_of_name_without_what_is_hidden_or_stray)
{
    write_noise("d/dog/b.JPEG", 3, 8);
    write_noise("d/dog/a/deep.png", 2, 2);
    write_noise("d/cat/z.jpg", 5, 1);
    write_noise("d/loose.png", 2, 2);
    write_noise("d/.cache/a.png", 2, 2);
    scratch_write("d/cat/._z.jpg", BYTES("a resource fork"));
    scratch_write("d/ant/notes.txt", BYTES("no class"));
    assert_int_equal(symlink("..", "d/dog/loop"), 0);
    write_noise("v/dog/a.png", 4, 6);

    struct fixture f;
    assert_ok(set_up(&f, "'train': 'd/', 'validation': {'a.b': 'v', 'big': {'path': 'v', 'resize': 8}, "
                         "'tall': [{'path': 'v', 'resize': [6, 2]}]}"),
              &f.err);
    assert_true(f.catalog.train.count == 3 && f.catalog.validation_set_count == 3);
    assert_string_equal(f.catalog.validation[0].name, "a.b");
    static const struct dsp_image want[] = {{{3, 1}, 0}, {{1, 1}, 1}, {{2, 4}, 1},
                                            {{2, 3}, 1}, {{4, 6}, 1}, {{3, 1}, 1}};
    for (size_t i = 0; i < DSP_COUNT_OF(want); i++)
        expect_image(&f, i, want[i]);

    write_noise("d/cat/z.jpg", 9, 9);
    assert_int_equal(dsp_images_get(f.images, 0, f.patches, &(struct dsp_image){0}, &f.err), DSP_ERR_INPUT);
    assert_contains(f.err.text, "z.jpg has changed");
    tear_down(&f);
}

static uint64_t fingerprint_of(const char *keys)
{
    struct fixture f;
    assert_ok(set_up(&f, keys), &f.err);
    uint64_t fingerprint = f.catalog.fingerprint;
    tear_down(&f);
    return fingerprint;
}

TEST(training_and_held_out_folders_are_not_taken_for_classes)
{
    static const char *const rows[][3] = {
        {"a/train/cat/1.png", "a/val/cat/1.png",
         "train to ./a/train, and dsparam.data.validation to ./a/val"},
        {"b/Train/1.png", "b/Test/1.png", "\"Train\" and \"Test\" would be taken for classes"},
        {"c/seg_train/cat/1.png", "c/seg_test/cat/1.png", "to ./c/seg_train, and"},
        {"d/bullet_train/1.png", "d/test_tube/1.png", NULL},
        {"e/train/1.png", "e/tractor/1.png", NULL},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        write_noise(rows[i][0], 2, 2);
        write_noise(rows[i][1], 2, 2);
        struct fixture f;
        DSP_AUTOFREE char *keys = dsp_format("'train': '%c'", rows[i][0][0]);
        assert_int_equal(set_up(&f, keys), rows[i][2] ? DSP_ERR_INPUT : DSP_OK);
        if (rows[i][2])
            assert_contains(f.err.text, rows[i][2]);
        tear_down(&f);
    }
}

TEST(the_fingerprint_is_of_the_images_not_of_where_they_lie)
{
    write_noise("d/a/1.png", 2, 2);
    write_noise("d/b/1.png", 2, 2);
    uint64_t first = fingerprint_of("'train': 'd'");
    assert_int_equal(rename("d", "moved"), 0);
    assert_int_equal(first, fingerprint_of("'train': 'moved/'"));
    assert_int_not_equal(first, fingerprint_of("'train': {'path': 'moved', 'resize': 1}"));
    assert_int_equal(rename("moved/b", "moved/c"), 0);
    assert_int_not_equal(first, fingerprint_of("'train': 'moved'"));
}

TEST(idx_files_are_read_plain_or_gzipped)
{
    write_gzip("x-images-idx3-ubyte.gz", BYTES(IDX_IMAGES));
    write_gzip("x-labels-idx1-ubyte.gz", BYTES(IDX_LABELS));
    scratch_write("i", BYTES(IDX_IMAGES));
    scratch_write("l", BYTES(IDX_LABELS));
    struct fixture f;
    assert_ok(set_up(&f, "'train': ['x-images-idx3-ubyte.gz', {'path': 'i', 'labels': 'l'}]"), &f.err);
    assert_true(f.catalog.train.count == 4 && json_object_size(f.classes) == 3);
    for (size_t i = 0; i < 4; i++) {
        expect_image(&f, i, (struct dsp_image){{1, 1}, i % 2 ? 0 : 2});
        assert_true(f.patches[0] == (i % 2 ? 1 : -1) && f.patches[1] == -f.patches[0]);
    }
    tear_down(&f);
}

TEST(a_bad_idx_file_is_named)
{
    static const struct {
        const char *bytes;
        size_t size;
        const char *reason;
    } rows[] = {
        {BYTES(""), "./i: not an IDX file"},
        {BYTES("\0\0\x0d\x03"), "only IDX files of unsigned bytes"},
        {BYTES("\0\0\x08\x03\0\0"), "cut short in its header"},
        {IDX_IMAGES, sizeof IDX_IMAGES - 2, "cut short: fewer than the 4 bytes"},
        {IDX_IMAGES, sizeof IDX_IMAGES, "more than the 4 bytes"},
        {BYTES("\0\0\x08\x02\xff\xff\xff\xff\xff\xff\xff\xff"), "cut short: fewer"},
        {BYTES("\0\0\x08\x03\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"), "its header is damaged"},
        {BYTES(IDX_LABELS), "./i does not hold images"},
        {BYTES("\0\0\x08\x03\0\0\0\x02\0\0\0\0\0\0\0\x01"), "./i does not hold images"},
        {BYTES("\0\0\x08\x03\0\0\0\x01\0\0\0\x01\0\0\0\x01x"),
         "./l does not hold one label for each of the 1"},
    };
    static const char keys[] = "'train': {'path': 'i', 'labels': 'l'}";
    scratch_write("l", BYTES(IDX_LABELS));
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        scratch_write("i", rows[i].bytes, rows[i].size);
        expect_refusal(keys, rows[i].reason);
    }

    size_t size;
    write_gzip("i", BYTES(IDX_IMAGES));
    char *bytes = read_file("i", &size);
    scratch_write("i", bytes, size - 3);
    expect_refusal(keys, "./i: damaged or cut short");
    bytes[size - 5] ^= 1; /* In the checksum. */
    scratch_write("i", bytes, size);
    expect_refusal(keys, "./i: damaged or cut short");
    free(bytes);
}

TEST(a_bad_source_is_named)
{
    static const char *const rows[][2] = {
        {"'train': 'absent'", "dsparam.data.train: path: cannot open ./absent"},
        {"'train': [7]", "path: expected a string, not 7"},
        {"'train': {'path': 'd', 'resise': 2}", "resise: unknown key; did you mean \"resize\"?"},
        {"'train': {'path': 'd', 'resize': [2]}", "resize: expected the shorter side, or [height, width]"},
        {"'train': {'path': 'd', 'resize': 60000}", "1.png comes to 60000 x 60000 pixels"},
        {"'train': {'path': 'd', 'labels': 'l'}", "labels: is for IDX files"},
        {"'train': 'd/a/1.png'", "labels: is needed if"},
        {"'train': '/dev/null'", "is a stream"},
        {"'train': 'd/a'", "there are no samples in d/a"},
        {"'train': 'v'", "has only the class \"c\""},
        {"'train': 'd', 'validation': 'v'", "./v has the class \"c\", which the training data lacks"},
        {"'train': 'latin'", "a class's name must be UTF-8"},
        {"'train': 'd', 'separator': '%'", "separator: unknown key"},
    };
    write_noise("d/a/1.png", 2, 2);
    write_noise("d/b/1.png", 2, 2);
    write_noise("v/c/1.png", 2, 2);
    write_noise("latin/caf\xe9/1.png", 2, 2);
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++)
        expect_refusal(rows[i][0], rows[i][1]);
    assert_int_equal(symlink("nowhere", "d/a/2.png"), 0);
    expect_refusal("'train': 'd'", "2.png is a link to nothing");
}

TEST(a_file_cut_short_anywhere_is_refused_at_once_and_a_longer_one_is_not)
{
    static const char *const names[] = {"a.png", "a.jpg"};
    for (size_t i = 0; i < DSP_COUNT_OF(names); i++) {
        struct dsp_error err;
        struct dsp_sides found;
        size_t size;
        write_noise(names[i], 9, 11);
        char *bytes = read_file(names[i], &size);
        for (size_t kept = 0; kept < size; kept++) {
            scratch_write(names[i], bytes, kept);
            require(dsp_decode_size(names[i], &found, &err) == DSP_ERR_INPUT, "%zu bytes of %s pass", kept,
                    names[i]);
            assert_contains(err.text, names[i]);
        }
        scratch_write(names[i], bytes, size + 1);
        assert_ok(dsp_decode_size(names[i], &found, &err), &err);
        assert_true(found.height == 9 && found.width == 11);
        free(bytes);
    }
}

/* A JPEG has no checksum, so it may decode to other pixels. */
TEST(a_changed_byte_is_refused_in_a_png_and_survived_in_a_jpeg)
{
    static const char *const names[] = {"a.png", "a.jpg"};
    static const unsigned char flips[] = {0x01, 0x10, 0xff};
    for (size_t i = 0; i < DSP_COUNT_OF(names); i++) {
        size_t size;
        write_noise(names[i], 9, 11);
        unsigned char *bytes = (unsigned char *)read_file(names[i], &size);
        for (size_t flip = 0; flip < size * sizeof flips; flip++) {
            bytes[flip % size] ^= flips[flip / size];
            scratch_write(names[i], bytes, size);
            bytes[flip % size] ^= flips[flip / size];
            struct dsp_error err;
            struct dsp_picture picture;
            if (dsp_decode(names[i], &picture, &err) == DSP_OK) {
                require(i == 1, "a PNG passes with byte %zu changed", flip % size);
                free(picture.bytes);
            } else {
                assert_contains(err.text, names[i]);
            }
        }
        free(bytes);
    }
}

TEST(a_huge_image_is_refused_from_its_header)
{
    size_t size;
    write_noise("d/a/big.jpg", 8, 8);
    char *bytes = read_file("d/a/big.jpg", &size), *frame = memmem(bytes, size, "\xff\xc0", 2);
    require(frame, "the file has no frame");
    memset(frame + 5, 0x40, 4);
    scratch_write("d/a/big.jpg", bytes, size);
    expect_refusal("'train': 'd'", "big.jpg has 16448 x 16448 pixels; the limit is");
    free(bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(pixels_become_patches),
        SCRATCH_TEST(a_subsampled_jpeg_keeps_its_colour),
        SCRATCH_TEST(a_folder_is_read_in_order_of_name_without_what_is_hidden_or_stray),
        SCRATCH_TEST(training_and_held_out_folders_are_not_taken_for_classes),
        SCRATCH_TEST(the_fingerprint_is_of_the_images_not_of_where_they_lie),
        SCRATCH_TEST(idx_files_are_read_plain_or_gzipped),
        SCRATCH_TEST(a_bad_idx_file_is_named),
        SCRATCH_TEST(a_bad_source_is_named),
        SCRATCH_TEST(a_file_cut_short_anywhere_is_refused_at_once_and_a_longer_one_is_not),
        SCRATCH_TEST(a_changed_byte_is_refused_in_a_png_and_survived_in_a_jpeg),
        SCRATCH_TEST(a_huge_image_is_refused_from_its_header),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
