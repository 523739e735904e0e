#include "server/checkpoint/user_state_file.h"

#include "common/safetensors.h"

#define BUFFER "buffer:"
#define BLOB "blob:"

enum dsp_status dsp_user_states_write(const struct dsp_user_states *s, const char *path,
                                      struct dsp_error *err)
{
    DSP_AUTOFREE struct dsp_named_shape *shapes = dsp_alloc(s->count, sizeof *shapes);
    for (size_t i = 0; i < s->count; i++) {
        const Dsp__UserState *item = s->items[i];
        bool buffer = dsp_user_state_is_buffer(item);
        shapes[i].name =
            dsp_format("%s%s%s%s", buffer ? BUFFER : BLOB, item->name, item->own ? "@" : "", item->owner);
        shapes[i].shape = buffer ? item->shape : &item->bytes.len;
        shapes[i].rank = buffer ? (uint32_t)item->n_shape : 1;
        shapes[i].type = buffer ? item->type : "U8";
    }
    struct dsp_safetensors_writer file;
    enum dsp_status status = dsp_safetensors_create(&file, path, shapes, s->count, err);
    for (size_t i = 0; i < s->count; i++)
        free((char *)shapes[i].name);
    DSP_TRY(status);

    for (size_t i = 0; i < s->count; i++)
        dsp_safetensors_append_bytes(&file, s->items[i]->bytes.data, s->items[i]->bytes.len);
    return dsp_safetensors_publish(&file, err);
}

static enum dsp_status read_item(struct dsp_user_states *s, struct dsp_stored_tensor *t,
                                 struct dsp_error *err)
{
    Dsp__UserState item = DSP__USER_STATE__INIT;
    if (strncmp(t->name, BUFFER, strlen(BUFFER)) == 0 && t->type[0]) {
        item.type = t->type;
        item.shape = t->shape;
        item.n_shape = t->rank;
    } else if (strncmp(t->name, BLOB, strlen(BLOB)) != 0 || strcmp(t->type, "U8") != 0) {
        return dsp_fail(err, DSP_ERR_INPUT, "'%s' is neither a buffer nor a blob", t->name);
    }
    DSP_AUTOFREE char *name = dsp_strdup(strchr(t->name, ':') + 1);
    char *rest = name;
    item.name = strsep(&rest, "@");
    item.own = rest != NULL;
    item.owner = rest ? rest : "";
    item.bytes = (ProtobufCBinaryData){t->count * dsp_safetensors_type_size(t->type), (uint8_t *)t->bytes};
    DSP_TRY(dsp_user_state_check(&item, err));
    dsp_user_states_put(s, &item);
    return DSP_OK;
}

enum dsp_status dsp_user_states_read(struct dsp_user_states *s, const char *path, struct dsp_error *err)
{
    DSP_SCOPED(dsp_safetensors_close) struct dsp_safetensors file = {0};
    DSP_TRY(dsp_safetensors_open(&file, path, err));
    for (size_t i = 0; i < file.tensor_count; i++)
        DSP_TRY(read_item(s, &file.tensors[i], err));
    return DSP_OK;
}
