/* Judges the keys that no reader asked for. A key is refused if ignoring it would change the training, or if
 * it is in a section where only known keys are allowed. Any other is listed with the reason why it has no
 * effect, and one that nobody knows gets a warning too, since it is most likely a slip. */
#include "server/config/unknown_keys.h"

#include <ctype.h>
#include <fnmatch.h>

#include "common/text.h"

/* In both tables a key is a shell pattern, and the first match counts. */

/* Ignoring one of these would change the mathematics or break a promise. */
static const struct feature {
    const char *key, *name;
    const char *harmless; /* A JSON list of the values that ask for what happens anyway. NULL for a switch:
                             a truth value, or a section with one under "enabled". */
} unsupported[] = {
    {"gradient_allreduce_op", "any reduction but the mean", "[\"mean\"]"},
    {"managed_gradient_accumulation", "accumulating outside the engine", "[true]"},
    {"data_efficiency.data_routing.random_ltd", "dropping tokens between layers", NULL},
    {"data_efficiency*.dynamic_batching", "scaling the rate by batch size (see train_batch_tokens)", NULL},
    {"elasticity", "an elastic batch size", NULL},
    {"progressive_layer_drop", "layer dropping", NULL},
    {"sparse_attention", "sparse attention", "[{}, false]"},
    {"quantize_training", "quantization", NULL},
    {"weight_quantization", "quantization", "[{}, false]"},
    {"compression_training.*.enabled", "compression", NULL},
    {"zero_optimization.zero_quantized_*", "quantization", NULL},
    {"zero_optimization.zenflow", "delaying some updates", "[]"},
    {"pipeline.stages", "pipeline parallelism", "[0, 1]"},
    {"tensor_parallel.*tp_size", "tensor parallelism", "[0, 1]"},
    {"sequence_parallel_size", "sequence parallelism", "[0, 1]"},
    {"expert_parallel", "expert parallelism", NULL},
    {"optimizer.params.amsgrad", "AMSGrad", NULL},
    {"optimizer.params.maximize", "maximizing", NULL},
    {"optimizer.params.max_grad_norm", "clipping here, rather than by gradient_clipping,", "[0]"},
    {"scheduler.params.last_batch_iteration", "starting inside a schedule", "[-1]"},
};

#define KERNEL "it picks an implementation, not a result"
#define REPORT "it steers DeepSpeed's own logs and profilers"
#define SUM "gradients are summed in fp32 and divided once"
#define SAVE "it steers DeepSpeed's own checkpoints"
#define MASTER "master weights, sums and optimizer state stay fp32"
#define CAST "casting inside the model is the worker's affair"
#define CURRICULUM "no enabled curriculum of sequence lengths reads it"
#define SPLIT "every worker holds the whole model"

/* A section's reason applies to everything in it. */
static const struct {
    const char *key, *reason;
} ignorable[] = {
    {"zero_*", "ZeRO moves state between devices without changing the result; here the daemon holds it"},
    {"activation_checkpointing", "it trades time for memory inside the model, which is the worker's affair"},
    {"optimizer.params.adam_w_mode", "only the type \"Adam\" reads it"},
    {"optimizer.params.capturable", KERNEL},
    {"optimizer.params.foreach", KERNEL},
    {"optimizer.params.fp32_optimizer_states", KERNEL},
    {"optimizer.params.fused", KERNEL},
    {"optimizer.params.set_grad_none", KERNEL},
    {"optimizer.legacy_fusion", KERNEL},
    {"fp16.auto_cast", CAST},
    {"amp", CAST},
    {"torch_autocast", CAST},
    {"fp16.fp16_master_weights_and_grads", MASTER},
    {"bf*16.bf16_master_weights_and_grads", MASTER},
    {"bf*16.bf16_optimizer_states", MASTER},
    {"bf*16.check_grad_overflow", "a step that is not finite is always skipped"},
    {"bf*16.immediate_grad_update", KERNEL},
    {"curriculum_learning", CURRICULUM},
    {"data_efficiency", CURRICULUM},
    {"aio", KERNEL},
    {"autotuning", KERNEL},
    {"compile", KERNEL},
    {"disable_allgather", KERNEL},
    {"graph_harvesting", KERNEL},
    {"hybrid_engine", KERNEL},
    {"sparse_gradients", KERNEL},
    {"data_types", MASTER},
    {"gradient_predivide_factor", SUM},
    {"prescale_gradients", SUM},
    {"*_breakdown", REPORT},
    {"*monitor*", REPORT},
    {"comet", REPORT},
    {"comms_*", REPORT},
    {"dump_state", REPORT},
    {"eigenvalue", REPORT},
    {"flops_profiler", REPORT},
    {"log_level", REPORT},
    {"steps_per_print", REPORT},
    {"tensorboard", "only enabled, output_path and job_name count, and only when it is enabled"},
    {"timers", REPORT},
    {"wandb", REPORT},
    {"checkpoint", SAVE},
    {"datastates", SAVE},
    {"nebula", SAVE},
    {"pipeline", SPLIT},
    {"seq_parallel_*", SPLIT},
    {"tensor_parallel", SPLIT},
    {"use_data_before_expert_parallelism", SPLIT},
    {"compression_training", "no compression is enabled"},
};

static const struct feature *find_feature(const char *key)
{
    for (size_t i = 0; i < DSP_COUNT_OF(unsupported); i++)
        if (fnmatch(unsupported[i].key, key, 0) == 0)
            return &unsupported[i];
    return NULL;
}

static const char *find_reason(const char *key)
{
    for (size_t i = 0; i < DSP_COUNT_OF(ignorable); i++)
        if (fnmatch(ignorable[i].key, key, 0) == 0)
            return ignorable[i].reason;
    return NULL;
}

static bool is_wanted(struct dsp_settings *s, const struct feature *feature, const char *key, json_t *value)
{
    if (!feature->harmless)
        return dsp_settings_switch(s, key);
    json_auto_t *choices = json_loads(feature->harmless, 0, NULL);
    DSP_ASSERT(choices);
    bool harmless = dsp_settings_is_unset(value);
    for (size_t i = 0; i < json_array_size(choices); i++)
        harmless |= dsp_settings_same(value, json_array_get(choices, i));
    return !harmless;
}

/* In a closed section, an unknown key is an error. Ours is closed, and so are those that DeepSpeed checks. */
static bool is_closed(const char *section)
{
    static const char *const closed[] = {
        "dsparam",          "batch", "optimizer", "optimizer.params", "scheduler",
        "scheduler.params", "fp16",  "bf16",      "bfloat16",         "dsparam.outer_optimizer"};
    for (size_t i = 0; i < DSP_COUNT_OF(closed); i++)
        if (strcmp(section, closed[i]) == 0)
            return true;
    return false;
}

/* Text beside a "type" is a comment to DeepSpeed. Any other stray there is likely a misplaced parameter. */
static bool is_comment(const char *section, const json_t *members, const json_t *value)
{
    bool typed = strcmp(section, "optimizer") == 0 || strcmp(section, "scheduler") == 0;
    return typed && json_object_get(members, "type") && json_is_string(value) &&
           !isdigit((unsigned char)json_string_value(value)[0]);
}

/* Which keys the parameters may have is known only once there is a type. */
static bool belongs_to_others(struct dsp_settings *s, const char *key)
{
    return strcmp(key, "dsparam.model") == 0 || strcmp(key, "dsparam.data") == 0 ||
           (strcmp(key, "optimizer.params") == 0 && !dsp_settings_value(s, "optimizer.type")) ||
           (strcmp(key, "scheduler.params") == 0 && !dsp_settings_value(s, "scheduler.type"));
}

static void review_members(struct dsp_settings *s, const char *section, json_t *members, const char *reason);

static void review(struct dsp_settings *s, const char *key, json_t *value, const char *reason)
{
    bool is_degree = strcmp(key, "pipeline") == 0 || strcmp(key, "tensor_parallel") == 0;
    if (is_degree && json_number_value(value) > 1)
        dsp_settings_refuse(s, key, "splitting the model is not supported");
    const struct feature *feature = find_feature(key);
    const char *own_reason = feature ? DSP_FEATURE_IS_OFF : find_reason(key);
    if (feature && is_wanted(s, feature, key, value))
        dsp_settings_refuse(s, key, "%s is not supported", feature->name);
    reason = own_reason ? own_reason : reason;

    if (json_is_object(value) && !belongs_to_others(s, key))
        review_members(s, key, value, reason);
    else if (!json_object_get(s->asked, key) ||
             (feature && feature->harmless && json_is_string(value) && dsp_settings_is_unset(value)))
        json_object_set_new(s->ignored, key, json_string(reason ? reason : DSP_UNKNOWN_KEY));
    if (own_reason)
        json_object_set(s->asked, key, json_null()); /* A closed section then admits the key. */
}

static void review_members(struct dsp_settings *s, const char *section, json_t *members, const char *reason)
{
    const char *name;
    json_t *value;
    json_object_foreach(members, name, value) {
        DSP_AUTOFREE char *key = dsp_format("%s%s%s", section, *section ? "." : "", name);
        if (strchr(name, '.') && (json_object_get(s->asked, key) || find_feature(key)))
            dsp_settings_refuse(s, key, "a file needs nested objects; only --set takes a dotted key");
        review(s, key, value, reason);
        if (is_comment(section, members, value))
            json_object_set(s->asked, key, json_null());
    }
    if (is_closed(section))
        dsp_settings_refuse_unknown(s, section);
}

/* Slips: unknown keys at the top level, and those in a section that are nearly one of its own. */

static bool is_under(const char *key, const char *name)
{
    size_t size = strlen(name);
    return strncmp(key, name, size) == 0 && (key[size] == '\0' || key[size] == '.');
}

static bool is_known(const struct dsp_settings *s, const char *name)
{
    const char *key;
    json_t *unused;
    json_object_foreach(s->asked, key, unused)
        if (is_under(key, name))
            return true;
    return find_reason(name) || find_feature(name);
}

/* Keys that are asked for only under some optimizers, and what other trainers call ours. */
static const char *const other_names[][2] = {
    {"batch_size", "train_batch_size"},
    {"learning_rate", "optimizer.params.lr"},
    {"lr", "optimizer.params.lr"},
    {"max_grad_norm", "gradient_clipping"},
    {"num_train_epochs", "dsparam.epochs"},
    {"per_device_train_batch_size", "train_micro_batch_size_per_gpu"},
    {"warmup_steps", "scheduler.params.warmup_num_steps"},
    {"weight_decay", "optimizer.params.weight_decay"},
};

struct guess {
    const char *key;
    size_t size, distance;
};

static void consider(struct guess *best, const char *name, const char *spelling, const char *key, size_t size)
{
    size_t distance = dsp_text_distance(name, spelling);
    if (distance < best->distance || (distance == best->distance && best->key && size < best->size))
        *best = (struct guess){key, size, distance};
}

/* The key or section that `name` was most likely meant for, at any depth. Its `key` is NULL if none is near.
 */
static struct guess guess_key(const struct dsp_settings *s, const char *name)
{
    struct guess best = {.distance = strlen(name) / 3 + 1};
    for (size_t i = 0; i < DSP_COUNT_OF(other_names); i++)
        consider(&best, name, other_names[i][0], other_names[i][1], strlen(other_names[i][1]));
    const char *key;
    json_t *unused;
    json_object_foreach(s->asked, key, unused) {
        if (strchr(key, '*'))
            continue;
        DSP_AUTOFREE char *section = dsp_format("%.*s", (int)strcspn(key, "."), key);
        const char *dot = strrchr(key, '.');
        consider(&best, name, section, key, strlen(section));
        consider(&best, name, dot ? dot + 1 : key, key, strlen(key));
    }
    return best;
}

static struct guess guess_sibling(const struct dsp_settings *s, const char *key)
{
    struct guess best = {.distance = 3};
    size_t section = (size_t)(strrchr(key, '.') - key) + 1;
    const char *known;
    json_t *unused;
    json_object_foreach(s->asked, known, unused)
        if (strncmp(known, key, section) == 0 && !strchr(known, '*'))
            consider(&best, key, known, known, strlen(known));
    return best.distance > 0 ? best : (struct guess){0};
}

/* A file may have been written for other programs too, but --set is meant for us. */
static void report_slip(struct dsp_settings *s, const char *name, struct guess guess)
{
    DSP_AUTOFREE char *hint =
        guess.key ? dsp_format("; did you mean \"%.*s\"?", (int)guess.size, guess.key) : dsp_strdup("");
    const char *key;
    json_t *place;
    json_object_foreach(s->places, key, place)
        if (is_under(key, name) && strcmp(json_string_value(place), DSP_PLACE_OF_SET) == 0)
            dsp_settings_refuse(s, key, "unknown key%s", hint);
    const char *where = json_string_value(json_object_get(s->places, name));
    dsp_settings_warn(s, "%s%s%s: unknown key, which has no effect%s", where ? where : "", where ? ": " : "",
                      name, hint);
}

void dsp_unknown_keys_review(struct dsp_settings *s)
{
    /* Unsupported keys count as known, so that the error for a misspelt one can suggest it. */
    for (size_t i = 0; i < DSP_COUNT_OF(unsupported); i++)
        json_object_set(s->asked, unsupported[i].key, json_null());
    review_members(s, "", s->values, NULL);
    const char *name;
    json_t *unused;
    json_object_foreach(s->values, name, unused)
        if (isalpha((unsigned char)name[0]) && !is_known(s, name)) /* "_comment" is no slip. */
            report_slip(s, name, guess_key(s, name));
    json_object_foreach(s->ignored, name, unused) {
        struct guess sibling = strchr(name, '.') ? guess_sibling(s, name) : (struct guess){0};
        if (sibling.key)
            report_slip(s, name, sibling);
    }
}
