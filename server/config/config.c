/* Reads a config's tree into struct dsp_config. Each topic (batch, optimizer, schedule, precision,
 * curriculum) has a reader in a file of its own, and this file calls them in order. The readers note which
 * keys they ask for, so whatever is left at the end is unknown, and unknown_keys.c judges it. */
#include "server/config/config.h"

#include "common/bounds.h"
#include "server/config/batch.h"
#include "server/config/local_steps.h"
#include "server/config/offer.h"
#include "server/config/precision.h"
#include "server/config/unknown_keys.h"

#define REPLICAS_KEY "dsparam.replicas"
#define MIN_TIMEOUT_S 0.1
#define MAX_TIMEOUT_S 1e9

#define REPRODUCIBLE_KEY "dsparam.reproducible"
#define OWN_STREAMS "each worker reads its own stream"

/* If there is a reason why the flag cannot apply, it is off whatever the config says. */
static bool read_flag(struct dsp_settings *s, const char *key, bool on, const char *why_not)
{
    if (dsp_settings_bool(s, key, &on) && on && why_not)
        dsp_settings_warn(s, "%s has no effect: %s", key, why_not);
    return on && !why_not;
}

static void read_duration(struct dsp_config *c, struct dsp_settings *s)
{
    dsp_settings_integer(s, "dsparam.max_steps", 1, DSP_MAX_STEPS, &c->max_steps);
    dsp_settings_integer(s, "dsparam.epochs", 1, DSP_MAX_STEPS, &c->epochs);
    bool repeats_stream = c->streamed && c->epochs > 1;
    if (repeats_stream)
        dsp_settings_warn(s, "dsparam.epochs has no effect, unless a script's engine.steps() or "
                             "engine.epochs() repeats its data: " OWN_STREAMS);
    if (repeats_stream || (!c->max_steps && !c->epochs))
        c->epochs = 1;
    dsp_settings_integer(s, "dsparam.eval_every", 0, DSP_MAX_STEPS, &c->eval_every);
}

static void read_samples(struct dsp_config *c, struct dsp_settings *s)
{
    static const char *const drop_last_keys[] = {"dsparam.drop_last", "dataloader_drop_last", NULL};
    static const char *const oversize_names[] = {"error", "skip", NULL};
    const char *why_not = c->streamed ? OWN_STREAMS : NULL;
    c->shuffle = read_flag(s, "dsparam.shuffle", true, why_not);
    c->group_by_length = read_flag(s, "dsparam.group_by_length", false, why_not);
    if (!why_not && c->boundary == DSP_BOUNDARY_MICRO_STEPS && !c->boundary_is_open)
        why_not = "under the boundary \"micro_steps\", a step has no size to fall short of";
    c->drop_last = read_flag(s, dsp_settings_spelling(s, drop_last_keys), false, why_not);

    int oversize = 0;
    dsp_settings_choice(s, "dsparam.oversize", oversize_names, &oversize);
    c->skip_oversize = oversize == 1;
    dsp_settings_integer(s, "dsparam.seed", 0, INT64_MAX, &c->seed);
    dsp_settings_bool(s, "dsparam.log_samples", &c->log_samples);
}

static void move_update_to_workers(struct dsp_config *c, struct dsp_settings *s)
{
    static const char *const keys[] = {"optimizer", "scheduler", "dsparam.ema_decay"};
    for (size_t i = 0; i < DSP_COUNT_OF(keys); i++)
        if (dsp_settings_value(s, keys[i]))
            dsp_settings_refuse(s, keys[i],
                                "cannot go with the update on the workers, where the script makes the update "
                                "itself; remove it");
    if (c->broadcast_type == DSP_F16)
        dsp_settings_refuse(s, "dsparam.broadcast_data_type",
                            "with the update on the workers it carries gradients, which fp16 would round to "
                            "0; choose bf16");
    c->update_on_workers = true;
    c->clip_norm = 0;
}

/* Returns whether the job has an optimizer. */
static bool read_update(struct dsp_config *c, struct dsp_settings *s)
{
    enum { DAEMONS, WORKERS };
    static const char *const places[] = {[DAEMONS] = "daemons", [WORKERS] = "workers", NULL};
    static const char *const clip_keys[] = {"gradient_clipping", "fp16.clip", NULL};
    int place = DAEMONS;
    if (dsp_settings_choice(s, "dsparam.update", places, &place) && place == WORKERS)
        move_update_to_workers(c, s);
    dsp_settings_integer(s, "dsparam.compare_every", 1, DSP_MAX_STEPS, &c->compare_every);
    bool named = dsp_optimizer_read(&c->optimizer, s);
    dsp_schedule_read(&c->schedule, &c->optimizer, s);

    /* "fp16" may be a plain switch, which has no keys to ask for. */
    bool nested = json_is_object(json_object_get(s->values, "fp16"));
    dsp_settings_real(s, nested ? dsp_settings_spelling(s, clip_keys) : clip_keys[0], -INFINITY, INFINITY,
                      &c->clip_norm);
    c->clip_norm = fmax(c->clip_norm, 0);

    if (dsp_settings_real(s, "dsparam.ema_decay", 0, 1, &c->ema_decay) && c->ema_decay == 1)
        dsp_settings_refuse(s, "dsparam.ema_decay", "must be below 1, or the average would never move");
    return named || c->update_on_workers;
}

static void make_reproducible(struct dsp_config *c, struct dsp_settings *s)
{
    const char *key = REPRODUCIBLE_KEY;
    if (c->streamed)
        dsp_settings_refuse(s, key,
                            "cannot go with streams: which worker's data fills a step depends on timing");
    else if (c->boundary == DSP_BOUNDARY_MICRO_STEPS)
        dsp_settings_refuse(
            s, key,
            "cannot go with the boundary \"micro_steps\", under which a step's samples depend "
            "on the workers; give train_batch_size or dsparam.train_batch_tokens");
    else if (c->max_tokens == 0)
        dsp_settings_refuse(s, key, "needs dsparam.max_tokens, by which it cuts the micro-batches");
    else if (c->push_type != DSP_F32)
        dsp_settings_refuse(
            s, key, "cannot go with a 16-bit communication_data_type, which would round each worker's share");
    c->push_type = DSP_BINNED;
}

static void read_timeouts(struct dsp_config *c, struct dsp_settings *s)
{
    dsp_settings_real(s, "dsparam.worker_timeout_s", MIN_TIMEOUT_S, MAX_TIMEOUT_S, &c->worker_timeout_s);
    dsp_settings_real(s, "dsparam.lease_timeout_s", MIN_TIMEOUT_S, MAX_TIMEOUT_S, &c->lease_timeout_s);
    dsp_settings_real(s, "dsparam.stream_timeout_s", MIN_TIMEOUT_S, MAX_TIMEOUT_S, &c->stream_timeout_s);
    dsp_settings_real(s, "dsparam.reconnect_timeout_s", MIN_TIMEOUT_S, MAX_TIMEOUT_S,
                      &c->reconnect_timeout_s);
}

static void read_checkpoints(struct dsp_config *c, struct dsp_settings *s)
{
    bool by_steps =
        dsp_settings_integer(s, "dsparam.checkpoint_every", 0, DSP_MAX_STEPS, &c->checkpoint_every);
    c->checkpoint_every_s = by_steps ? 0 : NAN;
    dsp_settings_real(s, "dsparam.checkpoint_every_s", 0, MAX_TIMEOUT_S, &c->checkpoint_every_s);
    dsp_settings_integer(s, "dsparam.keep_checkpoints", 1, DSP_MAX_STEPS, &c->keep_checkpoints);
    dsp_settings_integer(s, REPLICAS_KEY, 1, DSP_MAX_REPLICAS, &c->replicas);
}

enum dsp_status dsp_config_read_replicas(const struct dsp_config_source *source, int64_t *replicas,
                                         struct dsp_error *err)
{
    struct dsp_settings s;
    *replicas = 1;
    dsp_settings_init(&s, source->values, source->places);
    dsp_settings_integer(&s, REPLICAS_KEY, 1, DSP_MAX_REPLICAS, replicas);
    return dsp_settings_finish(&s, err);
}

static void read_tensorboard(struct dsp_tensorboard *t, struct dsp_settings *s)
{
    *t = (struct dsp_tensorboard){dsp_settings_switch(s, "tensorboard"), "", "DeepSpeedJobName"};
    if (!t->enabled || !json_is_object(json_object_get(s->values, "tensorboard")))
        return;
    dsp_settings_allow_auto(s, "tensorboard");
    dsp_settings_text(s, "tensorboard.output_path", &t->output_path);
    dsp_settings_text(s, "tensorboard.job_name", &t->job_name);
}

static void warn_of_open_keys(struct dsp_settings *s, bool has_optimizer)
{
    if (!has_optimizer && dsp_settings_value(s, "optimizer.params"))
        dsp_settings_warn(s, "optimizer has no type: the first worker must name one");
    const char *key;
    json_t *needed;
    json_object_foreach(s->open, key, needed) {
        const char *outcome = json_is_true(needed) ? "the first worker must fill it in"
                                                   : "it has its default unless the first worker fills it in";
        dsp_settings_warn(s, "%s is \"auto\": %s", key, outcome);
    }
}

static void refuse_open_keys(struct dsp_settings *s, bool has_optimizer)
{
    dsp_settings_refuse_open(s);
    if (!has_optimizer)
        dsp_settings_refuse(s, "optimizer",
                            "neither the config nor the first worker names a type; add, for example, "
                            "\"optimizer\": {\"type\": \"AdamW\", \"params\": {\"lr\": 1e-3}}");
}

enum dsp_status dsp_config_read(struct dsp_config *config, const struct dsp_config_source *source,
                                enum dsp_config_purpose purpose, json_t *offer, uint32_t workers,
                                struct dsp_error *err)
{
    if (offer && !json_is_object(offer))
        return dsp_fail(err, DSP_ERR_INPUT, "the first worker's offer is not a JSON object");
    struct dsp_config c = {
        .streamed = purpose == DSP_CONFIG_STREAMED,
        .clip_norm = 1,
        .worker_timeout_s = 60,
        .lease_timeout_s = 1800,
        .stream_timeout_s = 10,
        .reconnect_timeout_s = 300,
        .keep_checkpoints = 2,
        .replicas = 1,
        .values = json_deep_copy(source->values),
    };
    json_auto_t *places = json_copy(source->places);
    struct dsp_settings s;
    dsp_settings_init(&s, c.values, places);
    if (offer)
        dsp_offer_apply(&s, offer);

    dsp_settings_bool(&s, REPRODUCIBLE_KEY, &c.reproducible);
    dsp_batch_read(&c, &s, workers, purpose == DSP_CONFIG_PREVIEW, offer != NULL);
    read_duration(&c, &s);
    read_samples(&c, &s);
    dsp_curriculum_read(&c.curriculum, &s);
    dsp_precision_read(&c, &s);
    if (c.reproducible)
        make_reproducible(&c, &s);
    bool has_optimizer = read_update(&c, &s);
    read_timeouts(&c, &s);
    read_checkpoints(&c, &s);
    dsp_local_steps_read(&c, &s);
    read_tensorboard(&c.tensorboard, &s);
    dsp_settings_section(&s, "dsparam.model"); /* dsworker checks what is in these two. */
    dsp_settings_section(&s, "dsparam.data");
    dsp_unknown_keys_review(&s);

    if (offer)
        refuse_open_keys(&s, has_optimizer);
    else
        warn_of_open_keys(&s, has_optimizer);
    c.open = json_incref(s.open);
    c.warnings = json_incref(s.warnings);
    c.ignored = json_incref(s.ignored);

    enum dsp_status status = dsp_settings_finish(&s, err);
    if (status == DSP_OK)
        *config = c;
    else
        dsp_config_free(&c);
    return status;
}

void dsp_config_free(struct dsp_config *config)
{
    free(config->batch_schedule.items);
    free(config->set_quotas.items);
    free(config->curriculum.levels.items);
    json_decref(config->values);
    json_decref(config->warnings);
    json_decref(config->ignored);
    json_decref(config->open);
    *config = (struct dsp_config){0};
}

int64_t dsp_config_quota(const struct dsp_config *c, uint64_t step)
{
    int64_t set = dsp_piecewise_at(&c->set_quotas, step, 0);
    return set > 0 ? set : dsp_piecewise_at(&c->batch_schedule, step, c->quota);
}

uint32_t dsp_config_max_length(const struct dsp_config *c, uint64_t step)
{
    if (c->curriculum.kind == DSP_CURRICULUM_NONE)
        return UINT32_MAX;
    int64_t difficulty = dsp_curriculum_difficulty(&c->curriculum, step);
    return (uint32_t)DSP_MAX(difficulty, 1);
}

/* With local steps they are the outer momentum, and what compression has lost. */
unsigned dsp_config_moments(const struct dsp_config *c, const struct dsp_optimizer *o)
{
    return c->local.steps > 0 ? 2 : dsp_optimizer_moments(o);
}

enum dsp_status dsp_config_group(const struct dsp_config *config, json_t *params, struct dsp_optimizer *out,
                                 struct dsp_error *err)
{
    if (!json_is_object(params))
        return dsp_fail(err, DSP_ERR_INPUT, "a parameter group is not a JSON object");
    json_t *job = json_object_get(config->values, "optimizer"), *merged = json_copy(params);
    json_object_update_missing(merged, json_object_get(job, "params"));
    json_auto_t *values =
        json_pack("{s{sO?so}}", "optimizer", "type", json_object_get(job, "type"), "params", merged);

    struct dsp_settings s;
    dsp_settings_init(&s, values, NULL);
    struct dsp_optimizer group;
    dsp_optimizer_read(&group, &s);
    dsp_unknown_keys_review(&s);
    dsp_settings_refuse_open(&s);
    DSP_TRY(dsp_settings_finish(&s, err));
    *out = group;
    return DSP_OK;
}
