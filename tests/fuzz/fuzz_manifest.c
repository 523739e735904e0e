/* The input is a checkpoint's manifest.json. */
#include "server/checkpoint/manifest.h"
#include "tests/fuzz/fuzz.h"

static void check_cursor(const struct dsp_cursor *cursor, uint64_t sample_count)
{
    DSP_ASSERT(cursor->position <= sample_count);
    DSP_ASSERT((uint64_t)cursor->window_start + cursor->window_left <= cursor->position);
}

/* A job that resumes saves the same position again, with settings and a founding of its own making. */
static void check_round_trip(struct dsp_checkpoint c)
{
    Dsp__Tensor tensor = DSP__TENSOR__INIT;
    tensor.name = "weight";
    Dsp__Manifest model = DSP__MANIFEST__INIT;
    model.n_tensors = 1;
    model.tensors = &(Dsp__Tensor *){&tensor};
    model.n_groups = c.spec->manifest->n_groups; /* There is a rate for each. */
    model.groups = c.spec->manifest->groups;
    Dsp__Data data = DSP__DATA__INIT;
    data.stream = c.spec->data->stream;
    data.sample_count = c.spec->data->sample_count;
    Dsp__Join founding = DSP__JOIN__INIT;
    founding.manifest = &model;
    founding.data = &data;
    c.spec = &founding;
    c.settings = json_object();

    char *text = dsp_checkpoint_encode(&c);
    struct dsp_checkpoint again;
    DSP_ASSERT(dsp_checkpoint_decode(&again, text, &(struct dsp_error){0}) == DSP_OK);
    char *text_again = dsp_checkpoint_encode(&again);
    DSP_ASSERT(strcmp(text, text_again) == 0);
    free(text_again);
    dsp_checkpoint_free(&again);
    free(text);
    json_decref(c.settings);
}

void fuzz(struct fuzz_input in)
{
    char *text = fuzz_text(in);
    struct dsp_checkpoint c;
    struct dsp_error err = {0};
    if (fuzz_ok(dsp_checkpoint_decode(&c, text, &err), &err)) {
        DSP_ASSERT(c.workers > 0 && c.position.updates <= c.position.step);
        check_cursor(&c.position.cursor, c.spec->data->sample_count);
        check_round_trip(c);
        dsp_checkpoint_free(&c);
    }
    free(text);
}
