/* A job's config: a DeepSpeed file with our keys under "dsparam", turned into plain numbers.
 *
 * It is read twice. At start-up, to refuse a bad file at once, with whatever it leaves open allowed. Then
 * with the first worker's offer, which fills in "auto" and absent keys. */
#pragma once

#include <jansson.h>

#include "common/error.h"
#include "common/loss_scale.h"
#include "server/config/curriculum.h"
#include "server/config/optimizer.h"
#include "server/config/schedule.h"

/* The file as the user wrote it, with --set applied. `values` and `places` are as in common/settings.h. */
struct dsp_config_source {
    json_t *values, *places;
    char *directory; /* Absolute; paths in the config are relative to it. */
};

/* `overrides` are KEY=VALUE, with a dotted key and an Hjson value. A NULL `path` stands for an empty config
 * in the current directory. */
enum dsp_status dsp_config_load(struct dsp_config_source *source, const char *path,
                                const char *const *overrides, size_t override_count, struct dsp_error *err);
void dsp_config_source_free(struct dsp_config_source *source);

enum dsp_boundary { DSP_BOUNDARY_TOKENS, DSP_BOUNDARY_SAMPLES, DSP_BOUNDARY_MICRO_STEPS };
extern const char *const dsp_boundary_names[];

/* DeepSpeed's rule is size = micro_batch x accumulation x workers. A value is 0 where nothing fixes it. */
struct dsp_batch_keys {
    int64_t size, micro_batch, accumulation;
};

#define DSP_WHOLE_MICRO_BATCHES_KEY "dsparam.whole_micro_batches"
#define DSP_LOCAL_STEPS_KEY "dsparam.local_steps"

/* A feature whose fields are zero is off. */
struct dsp_config {
    bool streamed; /* Workers bring their own streams, instead of leasing samples. */

    /* What a step is. */
    enum dsp_boundary boundary;
    bool boundary_is_open;    /* It is `micro_steps` only for want of a size, which an offer may yet give. */
    bool whole_micro_batches; /* Each has exactly `micro_batch` samples, but for one at an epoch's end. */
    int64_t quota; /* Tokens or samples per step, or micro-steps per worker; see dsp_config_quota(). */
    struct dsp_piecewise batch_schedule; /* Later quotas. */
    struct dsp_piecewise set_quotas;     /* An operator's, which the head adds. They win, except where 0. */
    int64_t max_tokens;                  /* The default caps of a micro-batch; 0 for none. */
    int64_t micro_batch;
    struct dsp_batch_keys batch_keys; /* The first quota in DeepSpeed's terms, for showing to people. */

    /* Which samples, for how long. At least one of the two limits is set; 0 is no limit. */
    int64_t max_steps, epochs;
    int64_t seed;
    bool shuffle, drop_last, group_by_length;
    bool skip_oversize; /* A sample that fits no worker is skipped and counted, instead of an error. */
    struct dsp_curriculum curriculum;
    int64_t eval_every; /* Steps; 0 for never. */

    bool reproducible; /* Then `max_tokens` is set, `micro_batch` is not, and pushes are binned. */

    /* The update. If it is on the workers, only `clip_norm` and `compare_every` apply. */
    bool update_on_workers;
    int64_t compare_every; /* Steps between comparisons of their parameters; 0 to go by what that costs. */
    struct dsp_optimizer optimizer;
    struct dsp_schedule schedule;
    double clip_norm; /* 0 for no clipping. */
    double ema_decay; /* Of the average of the weights, below 1; 0 for no average. */

    /* Sums and master weights are fp32 whatever these say. */
    enum dsp_dtype precision; /* In which workers may compute. */
    enum dsp_dtype push_type, broadcast_type;
    struct dsp_loss_scale loss_scale; /* As the job starts. */

    /* With local steps, `optimizer` and `schedule` are the workers'. The daemons neither clip nor scale. */
    struct dsp_local_config {
        int64_t steps; /* The most in a round. */
        struct dsp_optimizer outer;
        bool own_optimizer; /* The scripts make the local updates. It replaces `update_on_workers`. */
        double clip_norm;
        struct dsp_loss_scale loss_scale; /* As each worker starts. */
    } local;

    int64_t checkpoint_every, keep_checkpoints, replicas;
    double checkpoint_every_s; /* NAN if neither period is given, so that the head chooses one. */

    double worker_timeout_s, lease_timeout_s, reconnect_timeout_s;
    double stream_timeout_s; /* Under micro_steps, how long others wait for a stream with nothing ready. */
    bool log_samples;
    struct dsp_tensorboard {
        bool enabled;
        const char *output_path, *job_name; /* The first may be empty. They last as long as `values`. */
    } tensorboard;

    json_t *values;   /* The tree that was read: the source's, completed by the offer. */
    json_t *warnings; /* A list of sentences. */
    json_t *ignored;  /* Dotted key -> why it changes nothing here. */
    json_t *open;     /* The dotted keys that are still "auto", as in common/settings.h. */
};

enum dsp_config_purpose {
    /* Workers lease samples from the head. */
    DSP_CONFIG_LEASED,
    /* Workers have streams. train_batch_size does not pick the boundary, and keys about leased samples are
       turned off, with a warning. */
    DSP_CONFIG_STREAMED,
    /* A leased job is described and never run, so a step too large for the daemon is only a warning. */
    DSP_CONFIG_PREVIEW,
};

/* Reads the config of a job whose first step waits for `workers` workers.
 *
 * Without an `offer`, "auto" and a missing optimizer are allowed, and read as defaults; the quota may then be
 * 0. With one (an object shaped like the config, perhaps empty) its values stand in for "auto" and absent
 * keys; a value that contradicts the file, and any key still open, is an error that names it. A failure
 * leaves `*config` alone.
 */
enum dsp_status dsp_config_read(struct dsp_config *config, const struct dsp_config_source *source,
                                enum dsp_config_purpose purpose, json_t *offer, uint32_t workers,
                                struct dsp_error *err);
void dsp_config_free(struct dsp_config *config);

/* The quota of a step, as scheduled or set. Steps count from 1, skipped ones included. */
int64_t dsp_config_quota(const struct dsp_config *c, uint64_t step);

int64_t dsp_boundary_max_quota(enum dsp_boundary boundary);

/* The length to which the curriculum cuts a step's samples: at least 1, and UINT32_MAX without one. */
uint32_t dsp_config_max_length(const struct dsp_config *c, uint64_t step);

/* Whether the optimizer is the script's own, of which the daemons know nothing. */
static inline bool dsp_config_scripts_update(const struct dsp_config *c)
{
    return c->update_on_workers || c->local.own_optimizer;
}

/* How many vectors a shard keeps beside the parameters, for tensors with that optimizer. */
unsigned dsp_config_moments(const struct dsp_config *c, const struct dsp_optimizer *o);

/* The optimizer of a parameter group: the job's, with the keys in `params` replacing "optimizer.params". */
enum dsp_status dsp_config_group(const struct dsp_config *config, json_t *params, struct dsp_optimizer *out,
                                 struct dsp_error *err);

/* Reads that key alone. The head needs it before it opens the job directory, which has a say in the rest. */
enum dsp_status dsp_config_read_replicas(const struct dsp_config_source *source, int64_t *replicas,
                                         struct dsp_error *err);
