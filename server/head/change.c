#include "server/head/change.h"

#include "common/bounds.h"
#include "server/checkpoint/manifest.h"

#define RATE_KEY "optimizer.params.lr"
#define WORKERS "workers."

const char *const dsp_quota_keys[] = {[DSP_BOUNDARY_TOKENS] = "dsparam.train_batch_tokens",
                                      [DSP_BOUNDARY_SAMPLES] = "train_batch_size",
                                      [DSP_BOUNDARY_MICRO_STEPS] = "gradient_accumulation_steps"};

static const char *cap_name(enum dsp_change_kind kind)
{
    return kind == DSP_CHANGE_MAX_TOKENS ? "max_tokens" : "micro_batch";
}

static enum dsp_status read_number(struct dsp_change *c, const char *key, const json_t *value, int64_t max,
                                   struct dsp_error *err)
{
    double number = json_number_value(value);
    if (!json_is_null(value) && !(number >= 1 && number <= (double)max && number == floor(number)))
        return dsp_fail(err, DSP_ERR_INPUT, "%s takes a whole number from 1 to %" PRId64 ", or null", key,
                        max);
    c->number = (int64_t)number;
    return DSP_OK;
}

static enum dsp_status read_rates(struct dsp_change *c, json_t *value, size_t group_count,
                                  struct dsp_error *err)
{
    if (json_is_null(value))
        return DSP_OK;
    json_auto_t *rates = json_array();
    for (size_t i = 0; i < group_count && json_is_number(value); i++)
        json_array_append(rates, value);
    json_array_extend(rates, value);
    if (!dsp_rates_fit(rates, group_count))
        return dsp_fail(err, DSP_ERR_INPUT,
                        RATE_KEY
                        " takes a rate of 0 or more, a list with one for each parameter group (there "
                        "are %zu), or null",
                        group_count);
    c->rates = json_incref(rates);
    return DSP_OK;
}

/* A name may have dots of its own. */
static bool read_cap_key(struct dsp_change *c, const char *key)
{
    if (strncmp(key, WORKERS, strlen(WORKERS)) != 0)
        return false;
    const char *name = key + strlen(WORKERS), *dot = strrchr(name, '.');
    if (!dot || (size_t)(dot - name) >= sizeof c->worker)
        return false;
    memcpy(c->worker, name, (size_t)(dot - name));
    c->kind = strcmp(dot + 1, cap_name(DSP_CHANGE_MAX_TOKENS)) == 0 ? DSP_CHANGE_MAX_TOKENS
                                                                    : DSP_CHANGE_MICRO_BATCH;
    return strcmp(dot + 1, cap_name(c->kind)) == 0;
}

enum dsp_status dsp_change_read(struct dsp_change *c, const char *key, json_t *value,
                                enum dsp_boundary boundary, size_t group_count, struct dsp_error *err)
{
    if (strcmp(key, DSP_PAUSED_KEY) == 0 && json_is_boolean(value)) {
        *c = (struct dsp_change){DSP_CHANGE_PAUSE, .number = json_is_true(value)};
        return DSP_OK;
    }
    if (strcmp(key, RATE_KEY) == 0 || strcmp(key, "lr") == 0) {
        *c = (struct dsp_change){.kind = DSP_CHANGE_RATE};
        return read_rates(c, value, group_count, err);
    }
    for (enum dsp_boundary b = 0; b < DSP_COUNT_OF(dsp_quota_keys); b++) {
        *c = (struct dsp_change){DSP_CHANGE_QUOTA, .boundary = b};
        if (strcmp(key, dsp_quota_keys[b]) == 0 || (b == boundary && strcmp(key, "quota") == 0))
            return read_number(c, key, value, dsp_boundary_max_quota(b), err);
    }
    if (read_cap_key(c, key))
        return read_number(c, key, value, UINT32_MAX, err);
    return dsp_fail(err, DSP_ERR_INPUT,
                    "'%.200s' cannot be set in a running job; there are " RATE_KEY
                    " (or lr), %s (or quota), " WORKERS "NAME.max_tokens and " WORKERS "NAME.micro_batch",
                    key, dsp_quota_keys[boundary]);
}

static json_t *encode_key(const struct dsp_change *c)
{
    if (c->kind >= DSP_CHANGE_MAX_TOKENS)
        return json_sprintf(WORKERS "%s.%s", c->worker, cap_name(c->kind));
    if (c->kind == DSP_CHANGE_QUOTA)
        return json_string(dsp_quota_keys[c->boundary]);
    return json_string(c->kind == DSP_CHANGE_RATE ? RATE_KEY : DSP_PAUSED_KEY);
}

static json_t *encode_value(const struct dsp_change *c)
{
    if (c->kind == DSP_CHANGE_PAUSE)
        return json_boolean(c->number);
    if (c->rates)
        return json_deep_copy(json_array_size(c->rates) == 1 ? json_array_get(c->rates, 0) : c->rates);
    return c->number ? json_integer(c->number) : json_null();
}

json_t *dsp_change_encode(const struct dsp_change *c)
{
    return json_pack("{sI so so}", "step", (json_int_t)c->step, "key", encode_key(c), "value",
                     encode_value(c));
}
