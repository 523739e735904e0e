/* dsparamd: reads the command line and the config, and takes hold of the job directory and a device. With
 * --shard, it needs only the device. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sysexits.h>
#include <unistd.h>

#include "common/bounds.h"
#include "common/cli.h"
#include "common/log.h"
#include "common/service.h"
#include "cpu/cpu.h"
#include "proto/job_state.h"
#include "proto/ucx.h"
#include "server/checkpoint/directory.h"
#include "server/head/head.h"
#include "server/monitor/exporter.h"
#include "server/shard_server.h"

struct arguments {
    struct dsp_locator job;
    const char *config, *listen, *control, *metrics, *device, *data_path;
    struct dsp_words overrides;
    uint32_t workers, shards, shard, threads;
};

static enum dsp_status parse(struct arguments *a, int argc, char **argv, struct dsp_error *err)
{
    const struct dsp_option options[] = {
        {"job-dir", "DIR", "where the job keeps its files (or DSPARAM_JOB_DIR)", .text = &a->job.job_dir},
        {"config", "FILE", "a DeepSpeed config, with our keys under \"dsparam\"", .text = &a->config},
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
        {"server", "HOST:PORT", "with --shard: the head, without a shared directory (or DSPARAM_SERVER)",
         .text = &a->job.server},
        {"key-file", "FILE", "with --server: a copy of job.key (or DSPARAM_KEY_FILE)",
         .text = &a->job.key_file},
        {"device", "DEVICE", "auto (the default), cpu, cuda or cuda:N", .text = &a->device},
        {"threads", "N", "CPU threads for the update (default: every core)", .number = &a->threads, .min = 1,
         .max = DSP_MAX_THREADS},
        {"data-path", "PATH", "auto, or messages to use UCX messages even on one machine",
         .text = &a->data_path},
    };
    const struct dsp_program program = {
        .name = "dsparamd",
        .usage =
            "Usage: dsparamd --job-dir DIR --config FILE [OPTION]...\n"
            "       dsparamd (--job-dir DIR | --server HOST:PORT --key-file FILE) --shard I [OPTION]...\n\n"
            "Runs a training job: hands out its samples, sums the workers' gradients and updates the model.",
        .options = options,
        .option_count = DSP_COUNT_OF(options),
    };
    DSP_TRY(dsp_cli_parse(&program, argc, argv, err));
    if (a->shard > 0 &&
        (a->config || a->overrides.count || a->control || a->metrics || a->workers || a->shards))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--config, --set, --control, --metrics, --workers and --shards are for the head, not "
                        "for --shard %u",
                        a->shard);
    if (a->shard > 0)
        return dsp_locator_complete(&a->job, err);
    if (a->job.server || a->job.key_file)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--server and --key-file go with --shard; the head takes --listen");
    a->job.job_dir = a->job.job_dir ? a->job.job_dir : getenv("DSPARAM_JOB_DIR");
    if (!a->job.job_dir || !a->job.job_dir[0] || !a->config)
        return dsp_fail(err, DSP_ERR_INPUT, "--job-dir and --config are both needed; see --help");
    return DSP_OK;
}

/* A line for each reason, since a DeepSpeed file may have dozens of keys that are ignored for the same one.
 */
static void log_ignored(json_t *ignored)
{
    json_t *keys_by_reason = json_object(), *value;
    const char *key;
    json_object_foreach(ignored, key, value) {
        const char *reason = json_string_value(value);
        const char *others = json_string_value(json_object_get(keys_by_reason, reason));
        json_object_set_new(keys_by_reason, reason,
                            others ? json_sprintf("%s, %s", others, key) : json_string(key));
    }
    json_object_foreach(keys_by_reason, key, value)
        dsp_log("ignored, because %s: %s", key, json_string_value(value));
    json_decref(keys_by_reason);
}

static void log_remarks(const struct dsp_config *config)
{
    log_ignored(config->ignored);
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
    struct dsp_device_request request = {
        .choice = a->device, .threads = a->threads, .open_cpu = dsp_cpu_open};
    return dsp_device_open(&request, out, err);
}

static enum dsp_status run_shard_server(const struct arguments *a, struct dsp_shard_server_setup setup,
                                        struct dsp_error *err)
{
    static char name[32];
    snprintf(name, sizeof name, "shard-%u", a->shard);
    dsp_log_name(name);
    DSP_TRY(open_device(a, &setup.device, err));
    enum dsp_status status = dsp_shard_server_run(&setup, err);
    if (status == DSP_DONE)
        dsp_log("the job has ended");
    setup.device->ops->close(setup.device);
    return status;
}

static enum dsp_status run_head(const struct arguments *a, struct dsp_head_setup setup, struct dsp_error *err)
{
    DSP_TRY(open_device(a, &setup.device, err));
    char *control = a->control ? dsp_strdup(a->control) : dsp_job_dir_file(setup.dir, DSP_CONTROL_FILE);
    setup.control_path = control;
    log_remarks(setup.config);
    struct dsp_exporter *exporter = NULL;
    enum dsp_status status = a->metrics ? dsp_exporter_open(a->metrics, control, &exporter, err) : DSP_OK;
    if (status == DSP_OK)
        status = dsp_head_run(&setup, err);
    dsp_exporter_close(exporter);
    free(control);
    setup.device->ops->close(setup.device);
    return status;
}

/* Whether the job ran to the limits that the config still has. Then there is no need to wait for a worker. */
static bool is_complete(const json_t *last, const struct dsp_config *config)
{
    return dsp_job_state_of(last) == DSP_JOB_FINISHED && json_is_false(json_object_get(last, "stopped")) &&
           json_integer_value(json_object_get(last, "max_steps")) == config->max_steps &&
           json_integer_value(json_object_get(last, "epochs")) == config->epochs;
}

/* To systemd, a service that exits without having been ready has failed, and is to be started again. */
static void say_nothing_is_left(void)
{
    static const char news[] =
        "the job has already finished; raise dsparam.max_steps or dsparam.epochs to go on";
    dsp_log("%s", news);
    struct dsp_service service;
    if (dsp_service_open(&service)) {
        dsp_service_report(&service, true, news);
        dsp_service_close(&service, news);
    }
}

/* Takes the last status away before the checkpoint is read, which is slow, lest a new worker believe it. */
static enum dsp_status look_back(const struct dsp_head_setup *setup, struct dsp_checkpoint *checkpoint,
                                 struct dsp_error *err)
{
    if (dsp_checkpoint_dir_is_empty(setup->dir->checkpoints)) {
        dsp_job_dir_reopen(setup->dir);
        return DSP_OK;
    }
    struct dsp_config config;
    json_t *last = dsp_locator_last_status(&(struct dsp_locator){.job_dir = setup->dir->path});
    bool complete = false;
    if (dsp_config_read(&config, setup->source, NULL, setup->workers, err) == DSP_OK) {
        complete = is_complete(last, &config);
        dsp_config_free(&config);
    }
    json_decref(last);
    if (complete) {
        say_nothing_is_left();
        return DSP_DONE;
    }
    dsp_job_dir_reopen(setup->dir);
    return dsp_checkpoint_dir_find(setup->dir->checkpoints, checkpoint, err);
}

static enum dsp_status run_in(const struct arguments *a, struct dsp_head_setup setup, struct dsp_error *err)
{
    struct dsp_checkpoint checkpoint = {0};
    DSP_TRY(look_back(&setup, &checkpoint, err));
    if (checkpoint.spec) {
        setup.resume = &checkpoint;
        setup.workers = checkpoint.workers;
    }
    struct dsp_config config;
    enum dsp_status status = dsp_config_read(&config, setup.source, NULL, setup.workers, err);
    if (status == DSP_OK) {
        setup.config = &config;
        status = run_head(a, setup, err);
        dsp_config_free(&config);
    }
    dsp_checkpoint_free(&checkpoint);
    return status;
}

static enum dsp_status run_with(const struct arguments *a, struct dsp_head_setup setup, struct dsp_error *err)
{
    /* A bad config makes no directory. In one that exists, a checkpoint may have a say in how it is read. */
    struct dsp_config config;
    if (access(a->job.job_dir, F_OK) != 0) {
        DSP_TRY(dsp_config_read(&config, setup.source, NULL, setup.workers, err));
        dsp_config_free(&config);
    }
    struct dsp_job_dir dir;
    DSP_TRY(dsp_job_dir_open(&dir, a->job.job_dir, err));
    setup.dir = &dir;
    enum dsp_status status = run_in(a, setup, err);
    dsp_job_dir_close(&dir);
    return status;
}

static enum dsp_status run(const struct arguments *a, struct dsp_error *err)
{
    struct dsp_config_source source;
    struct dsp_head_setup setup = {.source = &source,
                                   .workers = DSP_MAX(a->workers, 1),
                                   .quorum = DSP_MAX(a->workers, 1),
                                   .shards = DSP_MAX(a->shards, 1)};
    if (dsp_address_resolve(a->listen ? a->listen : "127.0.0.1:0", &setup.listen, err) != DSP_OK)
        return dsp_fail(err, DSP_ERR_INPUT, "--listen: %s", err->text);
    DSP_TRY(dsp_machine_identify(&setup.machine, a->data_path, err));
    DSP_TRY(dsp_ucx_load(err)); /* It changes the environment for a moment, so it goes before any thread. */
    allow_many_files();
    if (a->shard > 0)
        return run_shard_server(a,
                                (struct dsp_shard_server_setup){a->job, a->shard,
                                                                a->listen ? &setup.listen : NULL,
                                                                .machine = setup.machine},
                                err);

    DSP_TRY(dsp_config_load(&source, a->config, a->overrides.items, a->overrides.count, err));
    enum dsp_status status = run_with(a, setup, err);
    dsp_config_source_free(&source);
    return status;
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
    if (status != DSP_ERR_LOST)
        return dsp_cli_exit("dsparamd", status, &err);
    dsp_log("%s", err.text);
    return EX_TEMPFAIL;
}
