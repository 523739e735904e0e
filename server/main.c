/* dsparamd: reads the command line and the config, and opens the job directory and a device. With
 * --shard or --relay, it needs only the device. */
#include <sys/resource.h>
#include <sysexits.h>

#include "common/bounds.h"
#include "common/cli.h"
#include "common/log.h"
#include "cpu/cpu.h"
#include "proto/ucx.h"
#include "server/checkpoint/directory.h"
#include "server/config/unknown_keys.h"
#include "server/exit.h"
#include "server/finished.h"
#include "server/head/head.h"
#include "server/io/head_config.h"
#include "server/monitor/exporter.h"
#include "server/shard_server.h"

struct arguments {
    struct dsp_locator job;
    const char *config, *listen, *control, *metrics, *device, *data_path;
    struct dsp_words overrides;
    uint32_t workers, shards, shard, replicas, threads, if_term;
    bool only_relays, takes_over, same_config, rechecks;
};

static bool is_head(const struct arguments *a)
{
    return a->shard == 0 && !a->only_relays;
}

static enum dsp_status parse(struct arguments *a, int argc, char **argv, struct dsp_error *err)
{
    const struct dsp_option options[] = {
        {"job-dir", "DIR", "where the job keeps its files (or DSPARAM_JOB_DIR)", .text = &a->job.job_dir},
        {"config", "FILE", "a DeepSpeed config, with our keys under \"dsparam\" (default: an empty one)",
         .text = &a->config},
        {"set", "KEY=VALUE", "override a dotted key of the config; may be repeated", .each = &a->overrides},
        {"listen", "HOST:PORT", "where workers connect (default: loopback, a free port)", .text = &a->listen},
        {"control", "PATH", "the control socket (default: DIR/" DSP_CONTROL_FILE ")", .text = &a->control},
        {"metrics", "HOST:PORT", "serve Prometheus's metrics there, to anyone", .text = &a->metrics},
        {"workers", "N", "how many workers the first step waits for (default: 1)", .number = &a->workers,
         .min = 1, .max = DSP_MAX_WORKERS},
        {"shards", "N", "how many daemons hold the model, this one included (default: 1)",
         .number = &a->shards, .min = 1, .max = DSP_MAX_SHARDS},
        {"shard", "I", "be one of the others, from 1 to N - 1", .number = &a->shard,
         .max = DSP_MAX_SHARDS - 1},
        {"replicas", "N", "with 2, each shard is held by two daemons (default: dsparam.replicas, or 1)",
         .number = &a->replicas, .min = 1, .max = DSP_MAX_REPLICAS},
        {"take-over", NULL, "with replicas: replace a head that is frozen or cut off",
         .flag = &a->takes_over},
        {"if-term", "N", "with --take-over: only if the job is still in that term", .number = &a->if_term,
         .min = 1, .max = UINT32_MAX},
        {"same-config", NULL, "with replicas: use the last head's config, in place of --config and --set",
         .flag = &a->same_config},
        {"recheck", NULL, "if the job has finished, wait for a worker and compare its model and data",
         .flag = &a->rechecks},
        {"relay", NULL, "hold no shard, and only sum the gradients of this machine's workers",
         .flag = &a->only_relays},
        {"server", "HOST:PORT", "for those two: the head, without a shared directory (or DSPARAM_SERVER)",
         .text = &a->job.server},
        {"key-file", "FILE", "with --server: a copy of job.key (or DSPARAM_KEY_FILE)",
         .text = &a->job.key_file},
        {"device", "DEVICE", "auto (the default), cpu, cuda, cuda:N, or auto:N to try that GPU",
         .text = &a->device},
        {"threads", "N", "CPU threads for the update (default: every usable core)", .number = &a->threads,
         .min = 1, .max = DSP_MAX_THREADS},
        {"data-path", "PATH", "auto, or messages to use UCX messages even on one machine",
         .text = &a->data_path},
    };
    const struct dsp_program program = {
        .name = "dsparamd",
        .usage =
            "Usage: dsparamd --job-dir DIR [OPTION]...\n"
            "       dsparamd (--job-dir DIR | --server HOST:PORT --key-file FILE) (--shard I | --relay) "
            "[OPTION]...\n\n"
            "Runs a training job: hands out its samples, sums the workers' gradients and updates the model.",
        .options = options,
        .option_count = DSP_COUNT_OF(options),
        .examples = "  dsparamd --job-dir job --config job.json --workers 2\n"
                    "  dsparamd --job-dir job --config job.json --listen 10.1.0.5:7000 --shards 2\n"
                    "  dsparamd --server 10.1.0.5:7000 --key-file job.key --shard 1\n",
    };
    DSP_TRY(dsp_cli_parse(&program, argc, argv, err));
    if (a->shard > 0 && a->only_relays)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--relay is for a daemon without a shard; one with --shard relays anyway");
    if (a->if_term > 0 && !a->takes_over)
        return dsp_fail(err, DSP_ERR_INPUT, "--if-term goes with --take-over");
    if (!is_head(a) && (a->config || a->overrides.count || a->control || a->metrics || a->workers ||
                        a->shards || a->replicas || a->takes_over || a->same_config || a->rechecks))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--config, --set, --same-config, --control, --metrics, --replicas, --take-over, "
                        "--recheck, --workers and --shards are for the head, not for %s",
                        a->only_relays ? "--relay" : "--shard");
    if (!is_head(a))
        return dsp_locator_complete(&a->job, err);
    if (a->job.server || a->job.key_file)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--server and --key-file go with --shard or --relay; the head takes --listen");
    if (a->same_config && (a->config || a->overrides.count || a->replicas))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--same-config takes the place of --config, --set and --replicas");
    if (a->replicas) {
        struct dsp_words *o = &a->overrides;
        o->items = dsp_reserve(o->items, &o->capacity, o->count + 1, sizeof *o->items);
        o->items[o->count++] = a->replicas == 1 ? "dsparam.replicas=1" : "dsparam.replicas=2";
    }
    a->job.job_dir = a->job.job_dir ? a->job.job_dir : getenv("DSPARAM_JOB_DIR");
    if (!a->job.job_dir || !a->job.job_dir[0])
        return dsp_fail(err, DSP_ERR_INPUT, "--job-dir is needed; see --help");
    return DSP_OK;
}

/* The ignored keys get a line for each reason, since a DeepSpeed file may have dozens with the same one. */
static void log_remarks(const struct dsp_config *config)
{
    json_auto_t *keys_by_reason = json_object();
    json_t *value;
    const char *key;
    json_object_foreach(config->ignored, key, value) {
        const char *reason = json_string_value(value);
        const char *others = json_string_value(json_object_get(keys_by_reason, reason));
        if (strcmp(reason, DSP_UNKNOWN_KEY) == 0) /* It has a warning. */
            continue;
        json_object_set_new(keys_by_reason, reason,
                            others ? json_sprintf("%s, %s", others, key) : json_string(key));
    }
    json_object_foreach(keys_by_reason, key, value)
        dsp_log("ignored, because %s: %s", key, json_string_value(value));
    for (size_t i = 0; i < json_array_size(config->warnings); i++)
        dsp_warn("%s", json_string_value(json_array_get(config->warnings, i)));
}

/* Each worker takes a few descriptors, and the usual soft limit is 1024. */
static void allow_many_files(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static enum dsp_status open_device(const struct arguments *a, struct dsp_device **out, struct dsp_error *err)
{
    return dsp_device_open(
        &(struct dsp_device_request){
            .choice = a->device, .threads = a->threads, .shares_gpu = true, .open_cpu = dsp_cpu_open},
        out, err);
}

static void close_device(struct dsp_device **device)
{
    if (*device)
        (*device)->ops->close(*device);
}

static enum dsp_status run_shard_server(const struct arguments *a, const union dsp_address *local,
                                        struct dsp_machine machine, struct dsp_error *err)
{
    static char name[32];
    snprintf(name, sizeof name, "shard-%u", a->shard);
    dsp_log_name(a->only_relays ? "relay" : name);
    DSP_SCOPED(close_device) struct dsp_device *device = NULL;
    DSP_TRY(open_device(a, &device, err));
    enum dsp_status status =
        dsp_shard_server_run(&(struct dsp_shard_server_setup){a->job, a->shard, local, machine, device}, err);
    if (status == DSP_DONE)
        dsp_log("the job has ended");
    return status;
}

static enum dsp_status open_job_dir(const struct arguments *a, const struct dsp_config_source *source,
                                    struct dsp_job_dir *dir, struct dsp_error *err)
{
    int64_t replicas;
    DSP_TRY(dsp_config_read_replicas(source, &replicas, err));
    if (a->takes_over && replicas == 1)
        return dsp_fail(err, DSP_ERR_INPUT, "--take-over is for a job with --replicas 2");
    return dsp_job_dir_open(dir, a->job.job_dir,
                            a->takes_over  ? DSP_CLAIM_TAKE_OVER
                            : replicas > 1 ? DSP_CLAIM_TERM
                                           : DSP_CLAIM_ALONE,
                            a->if_term, err);
}

/* A bad config makes no directory, and replaces no head. Otherwise it is left to be checked later, since a
 * checkpoint has a say in how it is read. */
static enum dsp_status load_config(const struct arguments *a, uint32_t workers,
                                   struct dsp_config_source *source, struct dsp_error *err)
{
    DSP_SCOPED(dsp_config_source_free) struct dsp_config_source last = {0};
    DSP_SCOPED(dsp_config_free) struct dsp_config config = {0};
    if (a->same_config)
        DSP_TRY(dsp_head_config_read(a->job.job_dir, source, &workers, err));
    else
        DSP_TRY(dsp_config_load(source, a->config, a->overrides.items, a->overrides.count, err));
    if (a->takes_over)
        dsp_head_config_read(a->job.job_dir, &last, &workers, &(struct dsp_error){0});
    bool is_checked = a->takes_over || access(a->job.job_dir, F_OK) != 0;
    return is_checked ? dsp_config_read(&config, source, DSP_CONFIG_LEASED, NULL, workers, err) : DSP_OK;
}

static enum dsp_status run_head(const struct arguments *a, struct dsp_head_setup setup, struct dsp_error *err)
{
    DSP_SCOPED(dsp_config_source_free) struct dsp_config_source source = {0};
    DSP_SCOPED(dsp_config_free) struct dsp_config config = {0};
    DSP_TRY(load_config(a, setup.workers, &source, err));
    setup.source = &source;
    setup.config = &config;

    DSP_SCOPED(close_device) struct dsp_device *device = NULL;
    if (a->takes_over)
        DSP_TRY(open_device(a, &device, err));
    DSP_SCOPED(dsp_job_dir_close) struct dsp_job_dir dir = {0};
    DSP_TRY(open_job_dir(a, &source, &dir, err));
    setup.dir = &dir;
    bool resumes = !dsp_checkpoint_dir_is_empty(dir.checkpoints);
    dir.keeps_results = resumes && a->rechecks;
    if (resumes)
        DSP_TRY(dsp_finished_check(&setup, &dir.keeps_results, err));

    /* A head that follows one which has died, or could not reach its daemons, will most likely take the job
     * from the daemons' copies. */
    json_auto_t *last_status = dsp_locator_last_status(&a->job);
    setup.resume_is_checked =
        dir.term == 0 || (last_status && !json_is_true(json_object_get(last_status, "copies_unsaved")));

    /* The last status goes before the checkpoint is read, which is slow, so that no new worker believes it.
     */
    dsp_job_dir_reopen(&dir);
    DSP_SCOPED(dsp_checkpoint_free) struct dsp_checkpoint checkpoint = {0};
    if (resumes) {
        DSP_TRY(setup.resume_is_checked ? dsp_checkpoint_dir_find(dir.checkpoints, NULL, &checkpoint, err)
                                        : dsp_checkpoint_dir_peek(dir.checkpoints, &checkpoint, err));
        if (dir.keeps_results &&
            (json_int_t)checkpoint.position.step != json_integer_value(json_object_get(last_status, "step")))
            return DSP_DONE; /* The last checkpoint is gone, and an earlier one would train again. */
        setup.resume = &checkpoint;
        setup.workers = checkpoint.workers;
        if (!a->config && !a->same_config && !checkpoint.spec->manifest->update_on_workers)
            dsp_log("there is no --config, so the settings are those of --set and of the job's first worker "
                    "alone");
    }
    DSP_TRY(dsp_config_read(&config, &source, DSP_CONFIG_LEASED, NULL, setup.workers, err));

    if (!device)
        DSP_TRY(open_device(a, &device, err));
    if (dir.term > 0)
        DSP_TRY(dsp_head_config_write(&dir, &source, setup.workers, err));
    DSP_AUTOFREE char *control =
        a->control ? dsp_strdup(a->control) : dsp_job_dir_file(&dir, DSP_CONTROL_FILE);
    setup.device = device;
    setup.control_path = control;
    log_remarks(&config);
    struct dsp_exporter *exporter = NULL;
    if (a->metrics)
        DSP_TRY(dsp_exporter_open(a->metrics, control, &exporter, err));
    enum dsp_status status = dsp_head_run(&setup, err);
    dsp_exporter_close(exporter);
    return status;
}

static enum dsp_status run(const struct arguments *a, struct dsp_error *err)
{
    struct dsp_head_setup setup = {
        .workers = DSP_MAX(a->workers, 1), .quorum = DSP_MAX(a->workers, 1), .shards = DSP_MAX(a->shards, 1)};
    if (!a->listen)
        setup.listen = dsp_address_default();
    else if (dsp_address_resolve(a->listen, &setup.listen, err) != DSP_OK)
        return dsp_fail(err, DSP_ERR_INPUT, "--listen: %s", err->text);
    DSP_TRY(dsp_machine_identify(&setup.machine, a->data_path, err));
    dsp_machine_set_guest(&setup.machine, dsp_locator_invitation(&a->job));
    if (!a->job.invitation) /* It changes the environment for a moment, so it goes before any thread. */
        DSP_TRY(dsp_ucx_load(err));
    allow_many_files();
    return is_head(a) ? run_head(a, setup, err)
                      : run_shard_server(a, a->listen ? &setup.listen : NULL, setup.machine, err);
}

/* Until the event loop takes over, there is nothing to save. */
static void on_early_signal(DSP_UNUSED int number)
{
    _exit(EX_TEMPFAIL);
}

int main(int argc, char **argv)
{
    signal(SIGTERM, on_early_signal);
    struct arguments a = {.device = "auto"};
    struct dsp_error err;
    enum dsp_status status = parse(&a, argc, argv, &err);
    if (status == DSP_OK)
        status = run(&a, &err);
    free(a.overrides.items);
    return dsp_daemon_exit_status(status, &err);
}
