#include "server/checkpoint/manifest.h"

#include <sodium.h>

#include "common/bounds.h"
#include "common/group_options.h"
#include "proto/data.h"
#include "proto/layout.h"

#define BASE64 sodium_base64_VARIANT_ORIGINAL

void dsp_checkpoint_free(struct dsp_checkpoint *c)
{
    dsp_message_free(c->spec);
    json_decref(c->settings);
    json_decref(c->config);
    json_decref(c->rates);
    json_decref(c->group_options);
    json_decref(c->unacked);
    free(c->tensor_steps);
    dsp_user_states_clear(&c->states);
    *c = (struct dsp_checkpoint){0};
}

/* Writing. */

static json_t *encode_spec(const Dsp__Join *spec)
{
    size_t size = dsp__join__get_packed_size(spec), text_size = sodium_base64_encoded_len(size, BASE64);
    DSP_AUTOFREE uint8_t *bytes = dsp_alloc(size, 1);
    DSP_AUTOFREE char *text = dsp_alloc(text_size, 1);
    return json_string(sodium_bin2base64(text, text_size, bytes, dsp__join__pack(spec, bytes), BASE64));
}

/* Only `steps` is read back. The rest is there so that the vectors can be read without dsparam. */
static json_t *encode_tensors(const struct dsp_checkpoint *c)
{
    const Dsp__Manifest *manifest = c->spec->manifest;
    struct dsp_layout layout;
    struct dsp_error err;
    enum dsp_status status = dsp_layout_make(&layout, manifest, &err);
    DSP_ASSERT(status == DSP_OK);
    json_t *tensors = json_array();
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        const Dsp__Tensor *t = manifest->tensors[i];
        json_t *shape = json_array();
        for (size_t axis = 0; axis < t->n_shape; axis++)
            json_array_append_new(shape, json_integer((json_int_t)t->shape[axis]));
        json_array_append_new(tensors, json_pack("{ss so sI sI}", "name", t->name, "shape", shape, "offset",
                                                 (json_int_t)layout.tensors[i].offset, "steps",
                                                 (json_int_t)c->tensor_steps[i]));
    }
    free(layout.tensors);
    return tensors;
}

static json_t *encode_position(const struct dsp_checkpoint *c)
{
    const struct dsp_position *p = &c->position;
    /* clang-format off */
    return json_pack("{sI sI sI sI sI sI sI s{sI sI sI sI} s{sf sI sI}}",
        "step", (json_int_t)p->step,
        "updates", (json_int_t)p->updates,
        "epoch", (json_int_t)p->epoch,
        "tokens", (json_int_t)c->tokens,
        "samples", (json_int_t)c->samples,
        "streams", (json_int_t)p->streams,
        "widest_cap", (json_int_t)p->max_token_cap,
        "cursor",
            "epoch", (json_int_t)p->cursor.epoch,
            "position", (json_int_t)p->cursor.position,
            "window_start", (json_int_t)p->cursor.window_start,
            "window_left", (json_int_t)p->cursor.window_left,
        "loss_scale",
            "scale", p->loss_scale.scale,
            "overflows", (json_int_t)p->loss_scale.overflows,
            "clean_steps", (json_int_t)p->loss_scale.clean_steps);
    /* clang-format on */
}

char *dsp_checkpoint_encode_position(const struct dsp_checkpoint *c)
{
    json_auto_t *root = encode_position(c);
    return json_dumps(root, JSON_COMPACT);
}

static bool has_local_steps(const struct dsp_checkpoint *c)
{
    return json_object_get(c->settings, DSP_LOCAL_STEPS_KEY);
}

char *dsp_checkpoint_encode(const struct dsp_checkpoint *c)
{
    bool has_parts = c->cut.shard_count > 1;
    json_auto_t *root = json_pack("{si}", "format",
                                  has_local_steps(c)                     ? 4
                                  : has_parts                            ? 3
                                  : c->spec->manifest->update_on_workers ? 2
                                                                         : 1);
    if (has_parts)
        json_object_set_new(root, "parts",
                            json_pack("{sI sI}", "count", (json_int_t)c->cut.shard_count, "stripe",
                                      (json_int_t)c->cut.stripe));
    json_object_update_new(root, encode_position(c));
    /* clang-format off */
    json_object_update_new(root, json_pack("{sI sO sO* so so so sO? sO*}",
        "workers", (json_int_t)c->workers,
        "settings", c->settings,
        "config", c->config,
        "tensors", encode_tensors(c),
        "founding", encode_spec(c->spec),
        "losses", dsp_curve_encode(&c->losses),
        "rates", c->rates,
        "unseen", c->unacked));
    /* clang-format on */
    if (c->group_options)
        json_object_set(root, "group_options", c->group_options);
    char *text = json_dumps(root, JSON_INDENT(1));
    DSP_ASSERT(text);
    return text;
}

/* Reading. */

bool dsp_rates_fit(const json_t *rates, size_t group_count)
{
    bool fit = json_array_size(rates) == group_count;
    for (size_t i = 0; fit && i < group_count; i++)
        fit = json_is_number(json_array_get(rates, i)) && json_number_value(json_array_get(rates, i)) >= 0;
    return fit;
}

static uint64_t read_count(struct dsp_settings *s, const char *key, int64_t min, int64_t max)
{
    int64_t value = min;
    if (!dsp_settings_integer(s, key, min, max, &value))
        dsp_settings_refuse(s, key, "is missing");
    return (uint64_t)value;
}

static void read_position(struct dsp_checkpoint *c, struct dsp_settings *s)
{
    struct dsp_position *p = &c->position;
    int64_t sample_count = (int64_t)c->spec->data->sample_count;
    struct dsp_cursor *cursor = &p->cursor;
    p->step = read_count(s, "step", 0, DSP_MAX_STEPS);
    p->updates = read_count(s, "updates", 0, (int64_t)p->step);
    p->max_token_cap = read_count(s, "widest_cap", 0, UINT32_MAX);
    cursor->epoch = read_count(s, "cursor.epoch", 0, DSP_MAX_STEPS);
    p->epoch = read_count(s, "epoch", 0, DSP_MAX_STEPS);
    p->streams = read_count(s, "streams", 0, UINT32_MAX);
    cursor->position = read_count(s, "cursor.position", 0, sample_count);
    cursor->window_start = read_count(s, "cursor.window_start", 0, cursor->position);
    cursor->window_left = read_count(s, "cursor.window_left", 0, cursor->position - cursor->window_start);
    dsp_settings_real(s, "loss_scale.scale", 0, 1e300, &p->loss_scale.scale);
    p->loss_scale.overflows = (int64_t)read_count(s, "loss_scale.overflows", 0, DSP_MAX_STEPS);
    p->loss_scale.clean_steps = (int64_t)read_count(s, "loss_scale.clean_steps", 0, DSP_MAX_STEPS);
    c->tokens = read_count(s, "tokens", 0, INT64_MAX);
    if (json_object_get(s->values, "samples")) /* This and the losses are only for charts. */
        c->samples = read_count(s, "samples", 0, INT64_MAX);
}

static uint64_t step_of(const json_t *record)
{
    return (uint64_t)json_integer_value(json_object_get(record, "step"));
}

static enum dsp_status check_blob(const Dsp__UserState *item, struct dsp_error *err)
{
    DSP_TRY(dsp_user_state_check(item, err));
    bool has_owner = item->owner[0];
    if (dsp_user_state_is_buffer(item) || item->more || item->at_once || item->own != has_owner)
        return dsp_fail(err, DSP_ERR_INPUT, "the state '%.200s' is no blob that a job could have",
                        item->name);
    return DSP_OK;
}

enum dsp_status dsp_checkpoint_decode_position(struct dsp_checkpoint *c, const Dsp__Position *p,
                                               struct dsp_error *err)
{
    json_auto_t *root = json_loads(p->text, 0, NULL), *unacked = json_loads(p->unacked, 0, NULL);
    if (!json_is_object(root))
        return dsp_fail(err, DSP_ERR_INPUT, "it is not a JSON object");
    struct dsp_settings s;
    dsp_settings_init(&s, root, NULL);
    read_position(c, &s);
    DSP_TRY(dsp_settings_finish(&s, err));
    if (c->position.step != p->step || (p->unacked[0] && (p->step == 0 || step_of(unacked) != p->step)))
        return dsp_fail(err, DSP_ERR_INPUT, "it is not all of one step");
    for (size_t i = 0; i < p->n_blobs; i++)
        DSP_TRY(check_blob(p->blobs[i], err));
    return DSP_OK;
}

json_t *dsp_checkpoint_decode_records(const Dsp__Join *join, uint64_t after, uint64_t last)
{
    json_t *records = json_array();
    for (size_t i = 0; i < join->n_records; i++) {
        json_auto_t *record = json_loads(join->records[i], 0, NULL);
        if (step_of(record) > after && step_of(record) <= last) {
            after = step_of(record);
            json_array_append(records, record);
        }
    }
    return records;
}

static enum dsp_status decode_spec(struct dsp_checkpoint *c, const json_t *value, struct dsp_error *err)
{
    size_t size = json_string_length(value), length_count;
    DSP_AUTOFREE uint8_t *bytes = dsp_alloc(size, 1);
    if (size > 0 &&
        sodium_base642bin(bytes, size, json_string_value(value), size, NULL, &size, NULL, BASE64) == 0)
        c->spec = dsp_message_unpack(&dsp__join__descriptor, bytes, size);
    if (!c->spec)
        return dsp_fail(err, DSP_ERR_INPUT, "founding: cannot be decoded");
    struct dsp_layout layout;
    DSP_TRY(dsp_layout_make(&layout, c->spec->manifest, err));
    free(layout.tensors);
    c->cut = dsp_layout_slice(&layout, 0, 1);
    return dsp_data_check(c->spec->data, &length_count, err);
}

static enum dsp_status decode(struct dsp_checkpoint *c, json_t *root, struct dsp_error *err)
{
    json_int_t format = json_integer_value(json_object_get(root, "format"));
    if (format < 1 || format > DSP_CHECKPOINT_FORMAT)
        return dsp_fail(err, format > 0 ? DSP_ERR_MISMATCH : DSP_ERR_INPUT,
                        "it has format %lld, and this dsparamd reads up to format %d", format,
                        DSP_CHECKPOINT_FORMAT);
    DSP_TRY(decode_spec(c, json_object_get(root, "founding"), err));

    struct dsp_settings s;
    dsp_settings_init(&s, root, NULL);
    read_position(c, &s);
    if (format == 3 || (format == 4 && json_object_get(root, "parts"))) {
        c->cut.shard_count = read_count(&s, "parts.count", 2, DSP_MAX_SHARDS);
        c->cut.stripe = read_count(&s, "parts.stripe", 1, DSP_MAX((int64_t)c->cut.total, 1));
    }
    c->losses = dsp_curve_decode(json_object_get(root, "losses"));
    c->workers = read_count(&s, "workers", 1, DSP_MAX_WORKERS);
    c->settings = json_incref(json_object_get(root, "settings"));
    if (!json_is_object(c->settings))
        dsp_settings_refuse(&s, "settings", "is missing");
    c->config = json_incref(json_object_get(root, "config"));
    if (!json_is_null(json_object_get(root, "rates")))
        c->rates = json_incref(json_object_get(root, "rates"));
    if (c->rates && !dsp_rates_fit(c->rates, c->spec->manifest->n_groups))
        dsp_settings_refuse(&s, "rates", "does not fit the parameter groups");
    c->group_options = json_incref(json_object_get(root, "group_options"));
    if (c->group_options && dsp_group_options_check(c->group_options, c->spec->manifest->n_groups,
                                                    &(struct dsp_error){0}) != DSP_OK)
        dsp_settings_refuse(&s, "group_options", "does not fit the parameter groups");
    c->unacked = json_incref(json_object_get(root, "unseen"));
    if (c->unacked)
        read_count(&s, "unseen.step", DSP_MAX((int64_t)c->position.step, 1), (int64_t)c->position.step);
    c->tensor_steps = dsp_alloc(c->spec->manifest->n_tensors, sizeof *c->tensor_steps);
    for (size_t i = 0; i < c->spec->manifest->n_tensors; i++) {
        DSP_AUTOFREE char *key = dsp_format("tensors.%zu.steps", i);
        c->tensor_steps[i] = read_count(&s, key, 0, (int64_t)c->position.updates);
    }
    return dsp_settings_finish(&s, err);
}

enum dsp_status dsp_checkpoint_decode(struct dsp_checkpoint *c, const char *text, struct dsp_error *err)
{
    json_error_t fault;
    json_auto_t *root = json_loads(text, 0, &fault);
    *c = (struct dsp_checkpoint){0};
    enum dsp_status status =
        root ? decode(c, root, err) : dsp_fail(err, DSP_ERR_INPUT, "line %d: %s", fault.line, fault.text);
    if (status != DSP_OK)
        dsp_checkpoint_free(c);
    return status;
}

/* What may not change. */

json_t *dsp_checkpoint_settings(const struct dsp_config *config)
{
    /* Adam and AdamW keep the same moments, so they count as one. */
    static const char *const families[] = {
        [DSP_OPTIMIZER_SGD] = "sgd",   [DSP_OPTIMIZER_ADAM] = "adam",       [DSP_OPTIMIZER_LAMB] = "lamb",
        [DSP_OPTIMIZER_LION] = "lion", [DSP_OPTIMIZER_ADAGRAD] = "adagrad",
    };
    return json_pack("{sI sb sb ss so*}", "dsparam.seed", (json_int_t)config->seed, "dsparam.shuffle",
                     config->shuffle, "dsparam.group_by_length", config->group_by_length, "optimizer.type",
                     families[config->optimizer.kind], DSP_LOCAL_STEPS_KEY,
                     config->local.steps > 0 ? json_true() : NULL);
}

enum dsp_status dsp_checkpoint_match(const struct dsp_checkpoint *c, const struct dsp_config *config,
                                     struct dsp_error *err)
{
    if (has_local_steps(c) != (config->local.steps > 0))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "the job's checkpoint was made %s " DSP_LOCAL_STEPS_KEY ", so its moments are of "
                        "another optimizer; put that back, or choose another --job-dir",
                        has_local_steps(c) ? "with" : "without");
    json_auto_t *current = dsp_checkpoint_settings(config);
    const char *key;
    json_t *value;
    json_object_foreach(current, key, value) {
        const json_t *saved = json_object_get(c->settings, key);
        if (saved && !json_equal(saved, value)) {
            DSP_AUTOFREE char *was = json_dumps(saved, JSON_ENCODE_ANY);
            DSP_AUTOFREE char *is = json_dumps(value, JSON_ENCODE_ANY);
            return dsp_fail(err, DSP_ERR_INPUT,
                            "%s is %s, but the job's checkpoint was made with %s; put it back, or choose "
                            "another --job-dir",
                            key, is, was);
        }
    }
    return DSP_OK;
}
