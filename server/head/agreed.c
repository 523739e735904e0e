#include "server/head/agreed.h"

#include <sodium.h>

#include "common/file.h"

#define VALUE_LIMIT (1 << 20)

/* The store has other files, such as a tracker's settings, which are none of a guest's business. */
static const char *const names[] = {"seed", "order", "trainer"};

struct reading {
    struct dsp_agreed *agreed;
    json_t *values;
};

static void read_files(void *context)
{
    struct reading *r = context;
    for (size_t i = 0; i < DSP_COUNT_OF(names); i++) {
        DSP_AUTOFREE char *path = dsp_format("%s/" DSP_STORE_DIR "/%s", r->agreed->dir->path, names[i]);
        DSP_AUTOFREE char *bytes = NULL;
        size_t size;
        if (dsp_file_read(path, VALUE_LIMIT, &bytes, &size, &(struct dsp_error){0}) != DSP_OK)
            continue;
        DSP_AUTOFREE char *hex = dsp_alloc(2 * size + 1, 1);
        json_object_set_new(r->values, names[i],
                            json_string(sodium_bin2hex(hex, 2 * size + 1, (uint8_t *)bytes, size)));
    }
}

static void on_read(void *context)
{
    DSP_AUTOFREE struct reading *r = context;
    json_decref(r->agreed->values);
    r->agreed->values = r->values;
    r->agreed->read++;
    dsp_events_deliver(r->agreed->events, (struct dsp_head_event){.kind = DSP_HEAD_WAKE});
}

uint64_t dsp_agreed_refresh(struct dsp_agreed *a)
{
    struct reading r = {a, json_object()};
    dsp_work_queue_submit(a->disk, read_files, on_read, dsp_duplicate(&r, sizeof r));
    return ++a->asked;
}
