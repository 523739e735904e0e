/* The input is a safetensors file, such as a checkpoint's of workers' state; or its parts are the header and
 * the data, and the length is put right. */
#include "common/safetensors.h"
#include "server/checkpoint/user_state_file.h"
#include "tests/fuzz/fuzz.h"

static struct fuzz_path assemble(struct fuzz_input in)
{
    struct fuzz_input header = fuzz_part(&in);
    uint64_t length = header.size;
    size_t size = sizeof length + header.size + in.size;
    uint8_t *bytes = dsp_alloc(size, 1);
    memcpy(mempcpy(mempcpy(bytes, &length, sizeof length), header.bytes, header.size), in.bytes, in.size);
    struct fuzz_path path = fuzz_write("file", (struct fuzz_input){bytes, size});
    free(bytes);
    return path;
}

static void check_tensor(const struct dsp_safetensors *f, const struct dsp_stored_tensor *t)
{
    DSP_ASSERT(dsp_safetensors_find(f, t->name) == t);
    /* ASan does not watch a mapping. */
    size_t at = (size_t)(t->bytes - (const unsigned char *)f->mapping);
    DSP_ASSERT(at <= f->size && t->count * dsp_safetensors_type_size(t->type) <= f->size - at);

    float *values = dsp_alloc(DSP_MIN(t->count, f->size), sizeof *values);
    struct dsp_error err = {0};
    fuzz_ok(dsp_safetensors_read(f, t, 0, t->count, values, &err), &err);
    free(values);
}

void fuzz(struct fuzz_input in)
{
    bool in_parts = fuzz_choose(&in, 2);
    struct fuzz_path path = in_parts ? assemble(in) : fuzz_write("file", in);
    struct dsp_safetensors file;
    struct dsp_error err = {0};
    if (!fuzz_ok(dsp_safetensors_open(&file, path.text, &err), &err))
        return;
    for (size_t i = 0; i < file.tensor_count; i++)
        check_tensor(&file, &file.tensors[i]);
    dsp_safetensors_close(&file);

    struct dsp_user_states states = {0};
    fuzz_ok(dsp_user_states_read(&states, path.text, &err), &err);
    dsp_user_states_clear(&states);
}
