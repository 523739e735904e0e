/* The input's parts are two packed Frames, each with a Join: the first worker's, and a later one's. */
#include "common/bounds.h"
#include "proto/data.h"
#include "proto/export_plan.h"
#include "proto/match.h"
#include "proto/slice.h"
#include "server/checkpoint/manifest.h"
#include "tests/fuzz/receive.h"

static void check_layout(const struct dsp_layout *layout, const Dsp__Manifest *manifest)
{
    size_t end = 0;
    for (size_t i = 0; i < layout->tensor_count; i++) {
        const Dsp__Tensor *t = manifest->tensors[i];
        double count = !dsp_manifest_is_frozen(manifest, i); /* Which cannot wrap around. */
        for (size_t axis = 0; axis < t->n_shape; axis++)
            count *= (double)t->shape[axis];
        struct dsp_extent at = layout->tensors[i];
        DSP_ASSERT((double)at.count == count && at.offset >= end && at.offset % DSP_TENSOR_ALIGN == 0);
        DSP_ASSERT(t->group < manifest->n_groups && t->n_shape <= DSP_MAX_RANK);
        end = at.offset + at.count;
    }
    DSP_ASSERT(end > 0 && end <= layout->count && layout->count <= DSP_MAX_PARAMETERS);
}

static void check_slices(const struct dsp_layout *layout, size_t shard_count)
{
    size_t total = 0;
    for (size_t shard = 0; shard < shard_count; shard++) {
        struct dsp_slice slice = dsp_layout_slice(layout, shard, shard_count);
        DSP_ASSERT(slice.count > 0 && dsp_ceil_div(slice.count, slice.stripe) <= DSP_MAX_STRIPES);
        struct dsp_stretch last = dsp_slice_chunk(&slice, DSP_F32, dsp_slice_chunks(&slice, DSP_F32) - 1);
        DSP_ASSERT(last.in_slice + last.count == slice.count && last.in_vector + last.count <= layout->count);
        DSP_ASSERT(dsp_slice_owner(&slice, last.in_vector) == shard);
        total += slice.count;
    }
    DSP_ASSERT(total == layout->count);
}

/* The sums are in doubles, which cannot wrap around. */
static void check_exported(const struct dsp_exported_tensor *t)
{
    double left = 1;
    for (size_t axis = 0; axis < t->rank; axis++)
        left *= (double)t->shape[axis];
    for (const struct dsp_view *view = t->views; view < t->views + t->view_count; view++) {
        double count = 1, last = (double)view->offset;
        for (size_t axis = 0; axis < view->rank; axis++) {
            count *= (double)view->shape[axis];
            last += ((double)view->shape[axis] - 1) * (double)view->strides[axis];
        }
        DSP_ASSERT(count == 0 || last < (double)view->source->count);
        DSP_ASSERT(strcmp(view->source->type, t->type) == 0);
        left -= count;
    }
    DSP_ASSERT(left == 0 && dsp_safetensors_type_size(t->type) > 0);
}

static void check_export_plan(const Dsp__Manifest *manifest)
{
    DSP_SCOPED(dsp_export_plan_free) struct dsp_export_plan plan = {0};
    struct dsp_error err = {0};
    if (!fuzz_ok(dsp_export_plan_preview(&plan, manifest, &err), &err))
        return;
    json_auto_t *names = json_object();
    for (size_t i = 0; i < plan.tensor_count; i++) {
        check_exported(&plan.tensors[i]);
        json_object_set(names, plan.tensors[i].name, json_true());
    }
    DSP_ASSERT(json_object_size(names) == plan.tensor_count);
    free(dsp_export_plan_generation_config(manifest));
}

struct candidate {
    Dsp__Join *join;
    struct dsp_layout layout;
    size_t length_count;
    bool sound;
};

static struct candidate examine(struct fuzz_input part)
{
    Dsp__Frame *frame = fuzz_receive(part);
    bool joins = frame && frame->body_case == DSP__FRAME__BODY_JOIN;
    struct candidate c = {.join = joins ? dsp_message_copy(frame->join) : NULL}; /* As the head queues it. */
    dsp_message_free(frame);
    struct dsp_error err = {0};
    if (!c.join || !fuzz_ok(dsp_layout_make(&c.layout, c.join->manifest, &err), &err))
        return c;
    check_layout(&c.layout, c.join->manifest);
    check_export_plan(c.join->manifest);
    c.sound = fuzz_ok(dsp_data_check(c.join->data, &c.length_count, &err), &err);
    DSP_ASSERT(c.length_count <= UINT32_MAX);
    return c;
}

static bool matches(const Dsp__Join *job, const Dsp__Join *worker)
{
    struct dsp_error err = {0};
    return fuzz_ok(dsp_manifest_match(job->manifest, worker->manifest, &err), &err) &&
           fuzz_ok(dsp_data_match(job->data, worker->data, &err), &err);
}

/* A head that goes on from the worker's position gives the same one to the next. */
static void check_position(Dsp__Join *job, const Dsp__Join *worker)
{
    struct dsp_checkpoint c = {.spec = job}, again = c;
    struct dsp_error err = {0};
    if (!worker->position || !fuzz_ok(dsp_checkpoint_decode_position(&c, worker->position, &err), &err))
        return;
    const struct dsp_cursor *cursor = &c.position.cursor;
    DSP_ASSERT(c.position.step == worker->position->step && c.position.updates <= c.position.step);
    DSP_ASSERT(cursor->position <= job->data->sample_count);
    DSP_ASSERT((uint64_t)cursor->window_start + cursor->window_left <= cursor->position);

    DSP_SCOPED(dsp_user_states_clear) struct dsp_user_states blobs = {0};
    for (size_t i = 0; i < worker->position->n_blobs; i++)
        DSP_ASSERT(dsp_user_state_is_blob(dsp_user_states_put(&blobs, worker->position->blobs[i])));
    Dsp__Position next = *worker->position;
    DSP_AUTOFREE char *text = next.text = dsp_checkpoint_encode_position(&c);
    DSP_ASSERT(dsp_checkpoint_decode_position(&again, &next, &err) == DSP_OK);
    DSP_AUTOFREE char *text_again = dsp_checkpoint_encode_position(&again);
    DSP_ASSERT(strcmp(text, text_again) == 0);
}

static void check_records(const Dsp__Join *worker)
{
    uint64_t before = 1, last = worker->position ? DSP_MIN(worker->position->step, DSP_MAX_STEPS) : 0;
    json_auto_t *records = dsp_checkpoint_decode_records(worker, before, last);
    for (size_t i = 0; i < json_array_size(records); i++) {
        json_int_t step = json_integer_value(json_object_get(json_array_get(records, i), "step"));
        DSP_ASSERT(step > (json_int_t)before && step <= (json_int_t)last);
        before = (uint64_t)step;
    }
}

static bool have_same_frozen(const Dsp__Manifest *a, const Dsp__Manifest *b)
{
    for (size_t i = 0; i < a->n_tensors; i++)
        if (dsp_manifest_is_frozen(a, i) != dsp_manifest_is_frozen(b, i))
            return false;
    return true;
}

void fuzz(struct fuzz_input in)
{
    static const size_t shard_counts[] = {1, 2, 3, 7, 16, 100, DSP_MAX_SHARDS};
    size_t shard_count = FUZZ_PICK(&in, shard_counts);
    struct candidate first = examine(fuzz_part(&in)), later = examine(in);
    if (first.sound) {
        DSP_ASSERT(matches(first.join, first.join));
        check_slices(&first.layout, DSP_MIN(shard_count, first.layout.count));
    }
    if (first.sound && later.sound && matches(first.join, later.join)) {
        DSP_ASSERT(first.layout.count == later.layout.count ||
                   !have_same_frozen(first.join->manifest, later.join->manifest));
        DSP_ASSERT(first.length_count == later.length_count);
        check_position(first.join, later.join);
        check_records(later.join);
    }
    free(first.layout.tensors);
    free(later.layout.tensors);
    dsp_message_free(first.join);
    dsp_message_free(later.join);
}
