/* dsworker: trains one of the built-in models for a job, prints a sample from a trained one, or tests
 * a device. */

#include "common/bounds.h"
#include "common/cli.h"
#include "common/file.h"
#include "cpu/cpu.h"
#include "proto/locator.h"
#include "worker/data/input.h"
#include "worker/dsworker/sample.h"
#include "worker/dsworker/self_test/self_test.h"
#include "worker/dsworker/train.h"

#define MAX_SLOWDOWN 1000
#define MAX_SAMPLE_BYTES 1000000
#define NOT_GIVEN UINT32_MAX

static const char usage[] =
    "Usage: dsworker (--job-dir DIR | --server HOST:PORT --key-file FILE) [OPTION]...\n"
    "       " DSP_INVITATION_VARIABLE "=INVITATION dsworker [--data-root DIR] [OPTION]...\n"
    "       dsworker --sample MODEL_DIR [--prompt TEXT] [--length N] [--seed N] [--temperature X]\n"
    "       dsworker --self-test [--device DEVICE]\n"
    "\n"
    "Trains the model in a job's config, waiting for the job's head if need be. DSPARAM_JOB_DIR,\n"
    "DSPARAM_SERVER and DSPARAM_KEY_FILE stand for the options that name the job.\n"
    "With --sample, prints text from a byte-level gpt2 instead. With --self-test, checks the\n"
    "device against the CPU, and measures its speed.\n"
    "\n"
    "Its data is text or JSON Lines, perhaps gzipped, in files, folders or globs; or images.\n"
    "python -m dsparam.prepare converts other formats, and tokenizes for a pretrained model.";

static const char examples[] =
    "  dsworker --job-dir job --max-tokens 512            join a job, with small micro-batches\n"
    "  dsworker --server node1:7700 --key-file job.key    join it from another machine\n"
    "  dsworker --job-dir job --stream part-0.jsonl.gz    train on a stream of its own\n"
    "  dsworker --sample job/model --prompt 'Once '       see what the model has learnt\n";

struct command {
    struct dsp_device_request device;
    struct dsp_train_options train;
    struct dsp_sample_options sample;
    const char *slowdown, *temperature, *invitation_file;
    bool self_test;
};

static enum dsp_status parse(struct command *c, int argc, char **argv, struct dsp_error *err)
{
    struct dsp_worker_options *worker = &c->train.worker;
    const struct dsp_option options[] = {
        {"job-dir", "DIR", "the job's directory", .text = &worker->job_dir},
        {"server", "HOST:PORT", "the job's head, with no shared file system", .text = &worker->server},
        {"key-file", "FILE", "a copy of the job's job.key, for --server", .text = &worker->key_file},
        {"invitation-file", "FILE", "join as a guest, by the line that dsctl invite printed",
         .text = &c->invitation_file},
        {"data-root", "DIR", "where this machine has the job's data, if not where the head has",
         .text = &worker->data_root},
        {"name", "NAME", "this worker's name in logs and status", .text = &worker->name},
        {"max-tokens", "N", "the most tokens in a micro-batch (default: the config's)",
         .number = &c->train.max_tokens, .min = 1, .max = INT32_MAX},
        {"micro-batch", "N", "the most samples in a micro-batch (default: the config's)",
         .number = &c->train.micro_batch, .min = 1, .max = INT32_MAX},
        {"stream", "FILE", "train on this pipe or file of text or JSON Lines as it comes; - is stdin",
         .text = &c->train.stream},
        {"slowdown", "X", "take X times as long, to rehearse an unequal cluster", .text = &c->slowdown},
        {"device", "DEVICE", "auto (the default), cpu, cuda or cuda:N", .text = &c->device.choice},
        {"threads", "N", "threads on the CPU (default: one per usable core)", .number = &c->device.threads,
         .min = 1, .max = DSP_MAX_THREADS},
        {"sample", "MODEL_DIR", "print text from this model, such as a job's model/",
         .text = &c->sample.folder},
        {"prompt", "TEXT", "how the text starts (default: \"The \")", .text = &c->sample.prompt},
        {"length", "N", "bytes to add to it (default: 200)", .number = &c->sample.length, .min = 1,
         .max = MAX_SAMPLE_BYTES},
        {"seed", "N", "chooses the text (default: 0)", .number = &c->sample.seed, .max = NOT_GIVEN - 1},
        {"temperature", "X", "lower gives likelier text (default: 0.8)", .text = &c->temperature},
        {"self-test", NULL, "check every operation of the device, and time it", .flag = &c->self_test},
    };
    struct dsp_program program = {"dsworker", usage, options, .option_count = DSP_COUNT_OF(options),
                                  .examples = examples};
    return dsp_cli_parse(&program, argc, argv, err);
}

static bool has_worker_options(const struct command *c)
{
    const struct dsp_worker_options *w = &c->train.worker;
    return w->job_dir || w->server || w->key_file || c->invitation_file || w->data_root || w->name ||
           c->train.max_tokens || c->train.micro_batch || c->train.stream || c->slowdown;
}

static bool has_sample_options(const struct command *c)
{
    return c->sample.prompt || c->sample.length || c->sample.seed != NOT_GIVEN || c->temperature;
}

static enum dsp_status resolve_sampling(struct command *c, struct dsp_error *err)
{
    struct dsp_sample_options *s = &c->sample;
    if (has_worker_options(c))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--sample works without a job, and takes none of a worker's options");
    if (s->prompt && !*s->prompt)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--prompt needs at least one character for the model to continue");
    s->prompt = s->prompt ? s->prompt : "The ";
    s->length = s->length ? s->length : 200;
    s->seed = s->seed != NOT_GIVEN ? s->seed : 0;
    char *rest; /* The default is under 1, since a small model gives its mistakes too much probability. */
    s->temperature = strtod(c->temperature ? c->temperature : "0.8", &rest);
    if (*rest || !(s->temperature > 0 && isfinite(s->temperature)))
        return dsp_fail(err, DSP_ERR_INPUT, "--temperature takes a number above 0, not '%s'", c->temperature);
    return DSP_OK;
}

static enum dsp_status resolve_training(struct command *c, struct dsp_error *err)
{
    if (has_sample_options(c))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--prompt, --length, --seed and --temperature go only with --sample");
    if (c->train.stream && strcmp(c->train.stream, "-") == 0)
        c->train.stream = DSP_STDIN;
    /* The stream is not opened yet, since a FIFO's writer would then start for a job that may never come. */
    else if (c->train.stream && access(c->train.stream, R_OK) != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "--stream: cannot open %s: %m", c->train.stream);
    if (c->train.worker.data_root && dsp_directory_check(c->train.worker.data_root, err) != DSP_OK)
        return dsp_wrap(err, "--data-root");

    char *rest;
    c->train.slowdown = strtod(c->slowdown ? c->slowdown : "1", &rest);
    if (*rest || !(c->train.slowdown >= 1 && c->train.slowdown <= MAX_SLOWDOWN))
        return dsp_fail(err, DSP_ERR_INPUT, "--slowdown takes a number from 1 to %d, not '%s'", MAX_SLOWDOWN,
                        c->slowdown);
    return DSP_OK;
}

static enum dsp_status run(int argc, char **argv, struct dsp_error *err)
{
    struct command c = {
        .device = {.choice = "auto", .needs_layers = true, .open_cpu = dsp_cpu_open_with_layers},
        .train.worker.size = sizeof c.train.worker,
        .sample.seed = NOT_GIVEN,
    };
    DSP_TRY(parse(&c, argc, argv, err));
    if (c.self_test && (has_worker_options(&c) || has_sample_options(&c) || c.sample.folder))
        return dsp_fail(err, DSP_ERR_INPUT, "--self-test takes only --device and --threads");
    if (!c.self_test)
        DSP_TRY(c.sample.folder ? resolve_sampling(&c, err) : resolve_training(&c, err));

    DSP_AUTOFREE char *invitation = NULL;
    if (c.invitation_file)
        DSP_TRY(dsp_invitation_read(c.invitation_file, &invitation, err));
    c.train.worker.invitation = invitation;
    const struct dsp_worker_options *w = &c.train.worker;
    if (!c.self_test && !c.sample.folder) /* The library's message would not know our options. */
        DSP_TRY(
            dsp_locator_complete(&(struct dsp_locator){w->job_dir, w->server, w->key_file, invitation}, err));

    /* The device is opened before the job is known: a bad device then fails at once, and OpenBLAS loads while
     * there is one thread.
     */
    struct dsp_device *d;
    DSP_TRY(dsp_device_open(&c.device, &d, err));
    enum dsp_status status = c.self_test       ? dsp_self_test(d, err)
                             : c.sample.folder ? dsp_sample(&c.sample, d, err)
                                               : dsp_train(&c.train, d, err);
    d->ops->close(d);
    return status;
}

int main(int argc, char **argv)
{
    struct dsp_error err;
    return dsp_cli_exit("dsworker", run(argc, argv, &err), &err);
}
