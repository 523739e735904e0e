#include "common/safetensors.h"

#include <fcntl.h>
#include <jansson.h>
#include <sys/mman.h>
#include <sys/stat.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format's numbers are copied as they are");

#define METADATA "__metadata__"
#define MAX_HEADER_BYTES 100000000 /* The format's own limit. */

size_t dsp_safetensors_type_size(const char *type)
{
    static const struct {
        const char *name;
        size_t size;
    } types[] = {{"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2},
                 {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},     {"F32", 4},
                 {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8}};
    for (size_t i = 0; i < DSP_COUNT_OF(types); i++)
        if (strcmp(types[i].name, type) == 0)
            return types[i].size;
    return 0;
}

/* Adds a tensor that starts at byte `*offset`. Returns false if its name cannot be a key. */
static bool describe(json_t *header, const struct dsp_named_shape *tensor, json_int_t *offset)
{
    if (json_object_get(header, tensor->name))
        return false;
    json_t *shape = json_array();
    uint64_t count = 1;
    for (uint32_t i = 0; i < tensor->rank; i++) {
        json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));
        count *= tensor->shape[i];
    }
    json_int_t begin = *offset, end = begin + (json_int_t)(count * dsp_safetensors_type_size(tensor->type));
    *offset = end;
    json_t *entry =
        json_pack("{s:s, s:o, s:[II]}", "dtype", tensor->type, "shape", shape, "data_offsets", begin, end);
    return json_object_set_new(header, tensor->name, entry) == 0;
}

static void write_header(struct dsp_draft *draft, const json_t *header)
{
    /* Spaces bring the data to a multiple of 8 bytes, so that readers can use it without a copy. */
    size_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    uint64_t padded = dsp_round_up(length, 8);
    DSP_AUTOFREE char *text = memset(dsp_alloc(padded, 1), ' ', padded);
    json_dumpb(header, text, length, JSON_COMPACT);
    dsp_draft_write(draft, &padded, sizeof padded);
    dsp_draft_write(draft, text, padded);
}

enum dsp_status dsp_safetensors_create(struct dsp_safetensors_writer *w, const char *path,
                                       const struct dsp_named_shape *tensors, size_t count,
                                       struct dsp_error *err)
{
    json_auto_t *header = json_pack("{s:{s:s}}", METADATA, "format", "pt");
    json_int_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (!describe(header, &tensors[i], &bytes))
            return dsp_fail(err, DSP_ERR_INPUT, "cannot write %s: the name '%s' is taken, or is not UTF-8",
                            path, tensors[i].name);
    DSP_TRY(dsp_draft_open(&w->draft, path, 0666, err));
    write_header(&w->draft, header);
    w->bytes_left = (uint64_t)bytes;
    return DSP_OK;
}

void dsp_safetensors_append_bytes(struct dsp_safetensors_writer *w, const void *bytes, size_t size)
{
    DSP_ASSERT(size <= w->bytes_left);
    w->bytes_left -= size;
    dsp_draft_write(&w->draft, bytes, size);
}

enum dsp_status dsp_safetensors_publish(struct dsp_safetensors_writer *w, struct dsp_error *err)
{
    DSP_ASSERT(w->bytes_left == 0 || w->draft.fault);
    return dsp_draft_publish(&w->draft, err);
}

void dsp_safetensors_discard(struct dsp_safetensors_writer *w)
{
    dsp_draft_discard(&w->draft);
}

static enum dsp_status parse_shape(const json_t *shape, struct dsp_stored_tensor *t, struct dsp_error *err)
{
    if (!json_is_array(shape) || json_array_size(shape) > DSP_MAX_RANK)
        return dsp_fail(err, DSP_ERR_INPUT, "its shape is not a list of at most %d sizes", DSP_MAX_RANK);
    t->rank = (uint32_t)json_array_size(shape);
    t->count = 1;
    for (uint32_t i = 0; i < t->rank; i++) {
        const json_t *size = json_array_get(shape, i);
        t->shape[i] = (uint64_t)json_integer_value(size);
        if (!json_is_integer(size) || json_integer_value(size) < 0 ||
            __builtin_mul_overflow(t->count, t->shape[i], &t->count) || t->count > DSP_MAX_PARAMETERS)
            return dsp_fail(err, DSP_ERR_INPUT, "its shape has an impossible size");
    }
    return DSP_OK;
}

static enum dsp_status parse_tensor(json_t *entry, const unsigned char *data, size_t data_size,
                                    struct dsp_stored_tensor *t, struct dsp_error *err)
{
    const char *type;
    json_t *shape;
    json_int_t begin, end;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &type, "shape", &shape, "data_offsets", &begin,
                    &end))
        return dsp_fail(err, DSP_ERR_INPUT, "it needs a dtype, a shape and two data_offsets");
    DSP_TRY(parse_shape(shape, t, err));
    if (begin < 0 || begin > end || (uint64_t)end > data_size)
        return dsp_fail(err, DSP_ERR_INPUT, "it claims bytes %lld to %lld of %zu; is the file cut short?",
                        begin, end, data_size);
    json_int_t needed = (json_int_t)t->count * (json_int_t)dsp_safetensors_type_size(type);
    if (dsp_safetensors_type_size(type) != 0 && end - begin != needed)
        return dsp_fail(err, DSP_ERR_INPUT, "it has %lld bytes, but its shape needs %lld", end - begin,
                        needed);
    snprintf(t->type, sizeof t->type, "%s", type);
    t->bytes = data + begin;
    return DSP_OK;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct dsp_stored_tensor *)a)->name, ((const struct dsp_stored_tensor *)b)->name);
}

static enum dsp_status parse_tensors(struct dsp_safetensors *f, json_t *header, size_t data_at,
                                     struct dsp_error *err)
{
    if (!json_is_object(header))
        return dsp_fail(err, DSP_ERR_INPUT, "its header is not a JSON object");
    json_object_del(header, METADATA);
    f->tensors = dsp_alloc(json_object_size(header), sizeof *f->tensors);

    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        struct dsp_stored_tensor *t = &f->tensors[f->tensor_count++];
        t->name = dsp_strdup(name);
        if (parse_tensor(entry, f->mapping + data_at, f->size - data_at, t, err) != DSP_OK)
            return dsp_wrap(err, "tensor '%s'", name);
    }
    qsort(f->tensors, f->tensor_count, sizeof *f->tensors, by_name);
    return DSP_OK;
}

static enum dsp_status parse_header(struct dsp_safetensors *f, struct dsp_error *err)
{
    uint64_t length;
    memcpy(&length, f->mapping, sizeof length);
    if (length > MAX_HEADER_BYTES)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "not a safetensors file: it does not start with a header's length");
    if (length > f->size - sizeof length)
        return dsp_fail(err, DSP_ERR_INPUT, "the file ends inside its header");

    json_error_t fault;
    json_auto_t *header =
        json_loadb((const char *)f->mapping + sizeof length, length, JSON_REJECT_DUPLICATES, &fault);
    if (!header)
        return dsp_fail(err, DSP_ERR_INPUT, "its header is damaged at byte %d: %s", fault.position,
                        fault.text);
    return parse_tensors(f, header, sizeof length + length, err);
}

static enum dsp_status map_file(struct dsp_safetensors *f, int fd, struct dsp_error *err)
{
    struct stat about;
    if (fstat(fd, &about) != 0 || !S_ISREG(about.st_mode))
        return dsp_fail(err, DSP_ERR_INPUT, "not a regular file");
    if (about.st_size < (off_t)sizeof(uint64_t))
        return dsp_fail(err, DSP_ERR_INPUT, "too short to be a safetensors file");
    void *mapping = mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (mapping == MAP_FAILED)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot map it into memory: %m");
    f->mapping = mapping;
    f->size = (size_t)about.st_size;
    return DSP_OK;
}

enum dsp_status dsp_safetensors_open(struct dsp_safetensors *f, const char *path, struct dsp_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* Opening a FIFO would otherwise wait. */
    if (fd < 0)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot open %s: %m", path);
    struct dsp_safetensors file = {0};
    enum dsp_status status = map_file(&file, fd, err);
    close(fd);
    if (status != DSP_OK || parse_header(&file, err) != DSP_OK) {
        dsp_safetensors_close(&file);
        return dsp_wrap(err, "%s", path);
    }
    file.path = dsp_strdup(path);
    *f = file;
    return DSP_OK;
}

void dsp_safetensors_close(struct dsp_safetensors *f)
{
    for (size_t i = 0; i < f->tensor_count; i++)
        free(f->tensors[i].name);
    free(f->tensors);
    free(f->path);
    if (f->mapping)
        munmap(f->mapping, f->size);
}

const struct dsp_stored_tensor *dsp_safetensors_find(const struct dsp_safetensors *f, const char *name)
{
    struct dsp_stored_tensor key = {.name = (char *)name};
    return bsearch(&key, f->tensors, f->tensor_count, sizeof key, by_name);
}

static float from_bf16(uint16_t half)
{
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float from_f16(uint16_t half)
{
    int exponent = half >> 10 & 0x1f, fraction = half & 0x3ff;
    float size = exponent == 0   ? (float)fraction * 0x1p-24F
                 : exponent < 31 ? (float)(0x400 + fraction) * (float)(1 << exponent) * 0x1p-25F
                 : fraction == 0 ? INFINITY
                                 : NAN;
    return half & 0x8000 ? -size : size;
}

/* Drops pages that have been read. Otherwise all of a large file would count as this process's memory. */
static void forget_pages(const struct dsp_safetensors *f, const unsigned char *bytes, size_t size)
{
    size_t offset = (size_t)(bytes - f->mapping), into_page = offset % (size_t)getpagesize();
    madvise(f->mapping + offset - into_page, into_page + size, MADV_DONTNEED);
}

enum dsp_status dsp_safetensors_read(const struct dsp_safetensors *f, const struct dsp_stored_tensor *t,
                                     uint64_t first, size_t count, float *out, struct dsp_error *err)
{
    DSP_ASSERT(first <= t->count && count <= t->count - first);
    size_t size = dsp_safetensors_type_size(t->type);
    bool bf16 = strcmp(t->type, "BF16") == 0;
    if (!bf16 && strcmp(t->type, "F16") != 0 && strcmp(t->type, "F32") != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s: tensor '%s' is %s; only F32, F16 and BF16 can be read",
                        f->path, t->name, t->type);

    const unsigned char *bytes = t->bytes + first * size;
    if (size == sizeof *out) {
        memcpy(out, bytes, count * size);
        forget_pages(f, bytes, count * size);
        return DSP_OK;
    }
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, bytes + i * sizeof half, sizeof half); /* The file need not be aligned. */
        out[i] = bf16 ? from_bf16(half) : from_f16(half);
    }
    return DSP_OK;
}
