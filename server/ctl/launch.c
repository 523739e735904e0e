/* dsrun's options, and the command line and environment of each process that it starts. What the user leaves
 * out comes from the machine (its GPUs and cores) or from Slurm's variables. */
#include "server/ctl/launch.h"

#include "common/bounds.h"
#include "common/cpus.h"
#include "common/device.h"
#include "common/file.h"
#include "common/log.h"

#define NOT_GIVEN UINT32_MAX
#define FAILURE_FD 3 /* On which a script's worker says why it has failed. */

/* A list of strings that it owns, with a NULL after the last. */
struct strings {
    char **items;
    size_t count, capacity;
};

static void add(struct strings *list, char *text)
{
    list->items = dsp_reserve(list->items, &list->capacity, list->count + 2, sizeof *list->items);
    list->items[list->count++] = text;
    list->items[list->count] = NULL;
}

static void add_option(struct strings *list, const char *name, const char *value)
{
    if (value)
        add(list, dsp_format("--%s=%s", name, value));
}

static void free_strings(struct strings *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
}

static uint32_t count_items(const char *list)
{
    uint32_t count = 1;
    for (const char *c = list; *c; c++)
        count += *c == ',';
    return count;
}

/* The item of a comma-separated list, wrapping round at its end. Release it with free(). */
static char *nth_item(const char *list, size_t index)
{
    const char *item = list;
    for (; index > 0; index--) {
        const char *comma = strchr(item, ',');
        item = comma ? comma + 1 : list;
    }
    return dsp_format("%.*s", (int)strcspn(item, ","), item);
}

/* Prefers the program that lies beside dsrun, and otherwise leaves it to PATH. */
static char *find_program(const char *name)
{
    DSP_AUTOFREE char *directory = dsp_directory_of("/proc/self/exe");
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory ? directory : "", name);
    return dsp_strdup(access(path, X_OK) == 0 ? path : name);
}

/* The installed examples lie beside the programs, under any prefix and in a wheel. */
static enum dsp_status find_examples(char **out, struct dsp_error *err)
{
    DSP_AUTOFREE char *directory = dsp_directory_of("/proc/self/exe");
    DSP_AUTOFREE char *path = dsp_format("%s/../share/dsparam", directory ? directory : ".");
    *out = realpath(path, NULL);
    return *out ? DSP_OK
                : dsp_fail(err, DSP_ERR_SYSTEM,
                           "cannot find the examples in %s: %m; in a checkout, run deploy/quickstart", path);
}

static enum dsp_status print_examples(struct dsp_error *err)
{
    DSP_AUTOFREE char *examples = NULL;
    DSP_TRY(find_examples(&examples, err));
    puts(examples);
    return DSP_DONE;
}

enum dsp_status dsp_launch_demo(char **arguments, struct dsp_error *err)
{
    DSP_AUTOFREE char *examples = NULL;
    DSP_TRY(find_examples(&examples, err));
    DSP_SCOPED(free_strings) struct strings argv = {0};
    add(&argv, dsp_strdup("bash"));
    add(&argv, dsp_format("%s/demo", examples));
    for (; *arguments; arguments++)
        add(&argv, dsp_strdup(*arguments));
    execvp(argv.items[0], argv.items);
    return dsp_fail(err, DSP_ERR_SYSTEM, "cannot run bash, which the demo needs: %m");
}

static enum dsp_status start(const struct dsp_launch *l, struct strings *argv, struct strings *settings,
                             int pipe_fd, struct dsp_child *child, struct dsp_error *err)
{
    add(settings, dsp_format("DSPARAM_JOB_DIR=%s", l->job_dir ? l->job_dir : ""));
    add(settings, dsp_format(DSP_INVITATION_VARIABLE "=%s", l->invitation ? l->invitation : ""));
    if (l->invitation)
        add(settings, dsp_strdup("DSPARAM_SERVER="));
    if (l->data_root)
        add(settings, dsp_format("DSPARAM_DATA_ROOT=%s", l->data_root));
    enum dsp_status status =
        dsp_child_start(child, (const char *const *)argv->items, settings->items, pipe_fd, err);
    free_strings(argv);
    free_strings(settings);
    return status;
}

static void add_config(struct strings *argv, const struct dsp_launch *l)
{
    if (l->has_led) {
        add(argv, dsp_strdup("--same-config"));
        return;
    }
    add_option(argv, "config", l->config);
    for (size_t i = 0; i < l->overrides.count; i++)
        add_option(argv, "set", l->overrides.items[i]);
    if (l->replicas)
        add(argv, dsp_format("--replicas=%u", l->replicas));
}

enum dsp_status dsp_launch_daemon(const struct dsp_launch *l, uint32_t shard, uint32_t index,
                                  struct dsp_child *child, struct dsp_error *err)
{
    struct strings argv = {0}, settings = {0};
    add(&argv, find_program("dsparamd"));
    add_option(&argv, "job-dir", l->job_dir);
    add(&argv, l->daemon_gpus ? dsp_format("--device=%s:%u", l->daemon_device, index % l->daemon_gpus)
                              : dsp_format("--device=%s", l->daemon_device));
    add_option(&argv, "data-path", l->data_path);
    if (shard > 0) {
        add(&argv, shard == DSP_NO_SHARD ? dsp_strdup("--relay") : dsp_format("--shard=%u", shard));
    } else {
        add(&argv, dsp_format("--shards=%u", l->shards));
        if (l->term_to_end > 0) {
            add(&argv, dsp_strdup("--take-over"));
            add(&argv, dsp_format("--if-term=%" PRIu64, l->term_to_end));
        }
        add_option(&argv, "listen", l->listen);
        add_option(&argv, "control", l->control);
        add_option(&argv, "metrics", l->metrics);
        add(&argv, dsp_format("--workers=%u", l->workers * l->nodes));
        if (l->nodes == 1) /* Other nodes would believe the last status, and start no worker. */
            add(&argv, dsp_strdup("--recheck"));
        add_config(&argv, l);
    }
    return start(l, &argv, &settings, STDERR_FILENO, child, err);
}

/* A stream's position is kept under its worker's name, so a node's names must not change when Slurm runs the
 * job again on other hosts. Workers that --join adds are named after their host, or by the head after their
 * invitation. */
static char *name_setting(const struct dsp_launch *l, uint32_t index)
{
    if (l->nodes > 1)
        return dsp_format("DSPARAM_WORKER_NAME=node%u-worker-%u", l->node, index);
    if (!l->joins || l->invitation)
        return dsp_format("DSPARAM_WORKER_NAME=worker-%u", index);
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    const char *node = getenv("SLURMD_NODENAME"), *job = getenv("SLURM_JOB_ID");
    return node && job
               ? dsp_format("DSPARAM_WORKER_NAME=job%s-%s-worker-%u", job, node, index)
               : dsp_format("DSPARAM_WORKER_NAME=%.*s-worker-%u", (int)strcspn(host, "."), host, index);
}

static bool is_on_cpu(const struct dsp_launch *l)
{
    return l->device && strcmp(l->device, "cpu") == 0;
}

static void add_script_settings(const struct dsp_launch *l, const char *max_tokens, const char *micro_batch,
                                struct strings *settings)
{
    add(settings, dsp_format("DSPARAM_FAILURE_FD=%d", FAILURE_FD));
    if (max_tokens)
        add(settings, dsp_format("DSPARAM_MAX_TOKENS=%s", max_tokens));
    if (micro_batch)
        add(settings, dsp_format("DSPARAM_MICRO_BATCH=%s", micro_batch));
    if (is_on_cpu(l))
        add(settings, dsp_strdup("CUDA_VISIBLE_DEVICES="));
    if (!getenv("PYTHONHASHSEED")) /* Without it, a set of labels has another order in each worker. */
        add(settings, dsp_strdup("PYTHONHASHSEED=0"));
}

enum dsp_status dsp_launch_worker(const struct dsp_launch *l, uint32_t index, struct dsp_child *child,
                                  struct dsp_error *err)
{
    struct strings argv = {0}, settings = {0};
    DSP_AUTOFREE char *max_tokens = l->max_tokens ? nth_item(l->max_tokens, index) : NULL,
                      *micro_batch = l->micro_batch ? nth_item(l->micro_batch, index) : NULL;
    for (size_t i = 0; i < l->command.count; i++)
        add(&argv, dsp_strdup(l->command.items[i]));
    if (l->command.count == 0) {
        add(&argv, find_program("dsworker"));
        add_option(&argv, "job-dir", l->job_dir);
        add(&argv, dsp_format("--threads=%u", l->threads));
        add_option(&argv, "max-tokens", max_tokens);
        add_option(&argv, "micro-batch", micro_batch);
        add_option(&argv, "device", is_on_cpu(l) ? "cpu" : NULL);
    }
    if (l->runs_script)
        add_script_settings(l, max_tokens, micro_batch, &settings);

    add(&settings, name_setting(l, index));
    if (l->gpus > 0) { /* CUDA numbers the GPUs in our own list, if we were given one. */
        const char *ours = getenv("CUDA_VISIBLE_DEVICES");
        DSP_AUTOFREE char *gpu =
            ours ? nth_item(ours, index % (unsigned)l->gpus) : dsp_format("%u", index % (unsigned)l->gpus);
        add(&settings, dsp_format("CUDA_VISIBLE_DEVICES=%s", gpu));
    }
    if (!getenv("OMP_NUM_THREADS")) /* Without it, each worker's framework takes every core. */
        add(&settings, dsp_format("OMP_NUM_THREADS=%u", l->threads));
    return start(l, &argv, &settings, l->runs_script ? FAILURE_FD : STDERR_FILENO, child, err);
}

/* Slurm's variables go first, since a Python worker can use GPUs that a build without CUDA does not see. */
static int count_gpus(void)
{
    const char *given = getenv("SLURM_GPUS_ON_NODE"), *visible = getenv("CUDA_VISIBLE_DEVICES");
    return given && visible && visible[0] ? (int)count_items(visible) : dsp_device_gpu_count();
}

static enum dsp_status resolve_role(struct dsp_launch *l, struct dsp_error *err)
{
    if (l->joins && (l->config || l->overrides.count || l->shards || l->replicas || l->listen || l->control ||
                     l->metrics || l->nodes || l->node != NOT_GIVEN || l->run))
        return dsp_fail(
            err, DSP_ERR_INPUT,
            "--join only adds workers, so it takes no --config, --set, --shards, --replicas, --listen, "
            "--control, --metrics, --node, --nodes or --run");
    l->nodes = DSP_MAX(l->nodes, 1);
    if (l->node == NOT_GIVEN && l->nodes > 1) {
        const char *from_slurm = getenv("SLURM_NODEID");
        if (!from_slurm)
            return dsp_fail(err, DSP_ERR_INPUT, "--nodes needs --node, unless srun has set SLURM_NODEID");
        DSP_TRY(dsp_cli_number("SLURM_NODEID", from_slurm, 0, l->nodes - 1, &l->node, err));
    } else if (l->node == NOT_GIVEN) {
        l->node = 0;
    } else if (l->node >= l->nodes) {
        return dsp_fail(err, DSP_ERR_INPUT, "--node counts from 0, so %u needs --nodes %u or more", l->node,
                        l->node + 1);
    }
    l->follows = l->joins || l->node > 0;
    if (!l->listen && l->nodes > 1)
        l->listen = "0.0.0.0:0";
    return DSP_OK;
}

/* SCRIPT.py is short for: -- python3 -m dsparam SCRIPT.py */
static enum dsp_status resolve_command(struct dsp_launch *l, bool has_script, struct dsp_error *err)
{
    struct dsp_words *c = &l->command;
    if (has_script) {
        if (access(c->items[0], R_OK) != 0)
            return dsp_fail(err, DSP_ERR_INPUT, "cannot read %s: %m", c->items[0]);
        const char *python = getenv("DSPARAM_PYTHON"),
                   *launcher[] = {python ? python : "python3", "-m", "dsparam"};
        c->items = dsp_reserve(c->items, &c->capacity, c->count + DSP_COUNT_OF(launcher), sizeof *c->items);
        memmove(c->items + DSP_COUNT_OF(launcher), c->items, c->count * sizeof *c->items);
        memcpy(c->items, launcher, sizeof launcher);
        c->count += DSP_COUNT_OF(launcher);
    }
    for (size_t i = 1; i + 1 < c->count; i++)
        l->runs_script |= strcmp(c->items[i], "-m") == 0 && strcmp(c->items[i + 1], "dsparam") == 0;
    return DSP_OK;
}

/* A cap for each worker also says how many there are. */
static enum dsp_status resolve_caps(struct dsp_launch *l, const char *option, const char *list,
                                    struct dsp_error *err)
{
    uint32_t count = list ? count_items(list) : 0;
    if (list && l->command.count > 0 && !l->runs_script)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "%s is for dsworker or a SCRIPT.py; give a COMMAND its own options", option);
    for (uint32_t i = 0, value; i < count; i++) {
        DSP_AUTOFREE char *cap = nth_item(list, i);
        DSP_TRY(dsp_cli_number(option, cap, 1, UINT32_MAX, &value, err));
    }
    if (count > 1 && l->workers == 0)
        l->workers = count;
    if (count > 1 && count != l->workers)
        return dsp_fail(err, DSP_ERR_INPUT, "%s has %u values for %u workers", option, count, l->workers);
    return DSP_OK;
}

static enum dsp_status resolve_defaults(struct dsp_launch *l, struct dsp_error *err)
{
    DSP_TRY(resolve_caps(l, "--max-tokens", l->max_tokens, err));
    DSP_TRY(resolve_caps(l, "--micro-batch", l->micro_batch, err));
    l->gpus = is_on_cpu(l) ? 0 : count_gpus();
    if (l->workers == 0)
        l->workers = (uint32_t)DSP_MAX(l->gpus, 1);
    if (l->workers * l->nodes > DSP_MAX_WORKERS)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "%u workers on each of %u nodes are more than the %u that a job takes", l->workers,
                        l->nodes, DSP_MAX_WORKERS);

    unsigned cpus = dsp_cpus_usable();
    if (l->threads == 0)
        l->threads = DSP_MAX(cpus / l->workers, 1);
    if (l->gpus > 0 && cpus < l->workers)
        dsp_warn("%u workers with GPUs share %u CPU%s, which will slow them%s", l->workers, cpus,
                 cpus == 1 ? "" : "s", getenv("SLURM_JOB_ID") ? "; give sbatch --cpus-per-gpu" : "");
    return DSP_OK;
}

static bool is_one_of(const char *choice, const char *a, const char *b)
{
    return strcmp(choice, a) == 0 || strcmp(choice, b) == 0;
}

/* Each GPU that has a worker gets a daemon. A daemon sees all the node's GPUs, since it maps their memory. */
static enum dsp_status resolve_daemons(struct dsp_launch *l, struct dsp_error *err)
{
    const char *choice = l->daemon_device;
    if (choice && strcmp(choice, "cpu") != 0 && !is_one_of(choice, "auto", "cuda"))
        return dsp_fail(err, DSP_ERR_INPUT, "--daemon-device takes auto, cpu or cuda, not '%s'", choice);
    l->daemon_device = choice = choice ? choice : l->device ? l->device : "auto";
    if (is_one_of(choice, "auto", "cuda"))
        l->daemon_gpus = DSP_MIN((uint32_t)dsp_device_gpu_count(), l->workers);
    if (l->daemon_gpus > 0 && l->gpus > 0 && dsp_device_gpus_are_exclusive()) {
        if (strcmp(choice, "cuda") == 0)
            return dsp_fail(
                err, DSP_ERR_INPUT,
                "a GPU in exclusive-process compute mode cannot have both a daemon and a worker; give "
                "--daemon-device cpu");
        dsp_log("the daemons stay on the CPU, since a GPU is in exclusive-process compute mode");
        l->daemon_device = "cpu";
        l->daemon_gpus = 0;
    }
    if (l->shards == 0 && !l->follows)
        l->shards = DSP_MAX(DSP_MIN(l->daemon_gpus * l->nodes, DSP_MAX_SHARDS), 1);
    return DSP_OK;
}

static char *make_absolute(const char *path)
{
    DSP_AUTOFREE char *here = path[0] == '/' ? NULL : getcwd(NULL, 0);
    return here ? dsp_format("%s/%s", here, path) : dsp_strdup(path);
}

static enum dsp_status resolve_data_root(struct dsp_launch *l, const char *given, struct dsp_error *err)
{
    if (!given)
        return DSP_OK;
    if (dsp_directory_check(given, err) != DSP_OK)
        return dsp_wrap(err, "--data-root");
    l->data_root = make_absolute(given);
    if (l->runs_script)
        dsp_log("a script opens its own data, so --data-root only sets DSPARAM_DATA_ROOT for it");
    return DSP_OK;
}

/* An invitation in the environment gives way to a --job-dir, and to nothing less. */
static enum dsp_status resolve_invitation(struct dsp_launch *l, const char *job_dir, const char *file,
                                          struct dsp_error *err)
{
    const char *variable = getenv(DSP_INVITATION_VARIABLE);
    if (!file && (job_dir || !variable || !variable[0]))
        return DSP_OK;
    if (!l->joins)
        return dsp_fail(
            err, DSP_ERR_INPUT, "%s is for joining another's job: give --join, or %s to run one here",
            file ? "--invitation-file" : DSP_INVITATION_VARIABLE, file ? "leave it out" : "unset it");
    if (file)
        DSP_TRY(dsp_invitation_read(file, &l->invitation, err));
    struct dsp_locator job = {job_dir, .invitation = l->invitation};
    DSP_TRY(dsp_locator_complete(&job, err));
    if (!file)
        l->invitation = dsp_strdup(job.invitation);
    return DSP_OK;
}

static enum dsp_status resolve_job_dir(struct dsp_launch *l, const char *given, struct dsp_error *err)
{
    char made[64];
    given = given ? given : getenv("DSPARAM_JOB_DIR");
    l->has_new_job_dir = !given || !given[0];
    if (l->has_new_job_dir && (l->joins || l->nodes > 1))
        return dsp_fail(err, DSP_ERR_INPUT, "--job-dir is needed with %s, to find the job by%s",
                        l->joins ? "--join" : "--nodes",
                        l->joins ? "; or an invitation, in " DSP_INVITATION_VARIABLE " or --invitation-file"
                                 : "");
    if (l->has_new_job_dir && !l->config && l->overrides.count == 0 && l->command.count == 0)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "a SCRIPT.py, a COMMAND, --config or --job-dir is needed; see --help");
    if (l->has_new_job_dir) { /* The head makes it, once it has found the config good. */
        size_t size = strftime(made, sizeof made, "dsparam-%Y%m%d-%H%M%S", localtime(&(time_t){time(NULL)}));
        snprintf(made + size, sizeof made - size, "-%d", (int)getpid());
        given = made;
    }
    l->job_dir = make_absolute(given);
    return DSP_OK;
}

/* torchrun's and Accelerate's. */
static const char *const other_names[][2] = {
    {"--nproc_per_node", "--workers"},
    {"--nproc-per-node", "--workers"},
    {"--num_processes", "--workers"},
    {"--nnodes", "--nodes"},
    {"--num_machines", "--nodes"},
    {"--node_rank", "--node"},
    {"--node-rank", "--node"},
    {"--machine_rank", "--node"},
    {"--max_restarts", "--restarts"},
    {"--max-restarts", "--restarts"},
    {NULL},
};

enum dsp_status dsp_launch_parse(struct dsp_launch *l, int argc, char **argv, struct dsp_error *err)
{
    const char *job_dir = NULL, *invitation_file = NULL, *data_root = NULL;
    bool has_script = false, has_demo = false, wants_examples = false;
    *l = (struct dsp_launch){.restarts = 3, .node = NOT_GIVEN};
    const struct dsp_option options[] = {
        {"demo", NULL, "in about a minute, show workers that differ, die and join; on FILE, if given",
         .flag = &has_demo},
        {"examples", NULL, "print the folder that has the examples, the scripts for Slurm and the manual",
         .flag = &wants_examples},
        {"job-dir", "DIR", "where the job keeps its files (default: DSPARAM_JOB_DIR, or a new one)",
         .text = &job_dir},
        {"config", "FILE", "a DeepSpeed config, with our keys under \"dsparam\" (default: an empty one)",
         .text = &l->config},
        {"set", "KEY=VALUE", "override a dotted key of the config; may be repeated", .each = &l->overrides},
        {"workers", "N", "how many to start here (default: one per GPU, or 1)", .number = &l->workers,
         .min = 1, .max = DSP_MAX_WORKERS},
        {"shards", "N", "how many daemons hold the model (default: one per GPU of each node, or 1)",
         .number = &l->shards, .min = 1, .max = DSP_MAX_SHARDS},
        {"replicas", "N", "with 2, no step is lost with a daemon or a host (default: dsparam.replicas, or 1)",
         .number = &l->replicas, .min = 1, .max = DSP_MAX_REPLICAS},
        {"nodes", "N", "how many hosts run this command, with one job directory (default: 1)",
         .number = &l->nodes, .min = 1, .max = DSP_MAX_WORKERS},
        {"node", "I", "which of them this is; 0 starts the head (default: SLURM_NODEID)", .number = &l->node,
         .max = DSP_MAX_WORKERS - 1},
        {"run", "NAME", "the same on all nodes and new each time, to tell this run from the last",
         .text = &l->run},
        {"listen", "HOST:PORT", "the head's address (default: loopback, or with --nodes all interfaces)",
         .text = &l->listen},
        {"control", "PATH", "the head's control socket (default: in the job directory)", .text = &l->control},
        {"metrics", "HOST:PORT", "have the head serve Prometheus's metrics there, to anyone",
         .text = &l->metrics},
        {"join", NULL, "only add workers to a job that runs elsewhere", .flag = &l->joins},
        {"invitation-file", "FILE",
         "with --join: be a guest, by this invitation (or " DSP_INVITATION_VARIABLE ")",
         .text = &invitation_file},
        {"data-root", "DIR", "where this machine has the job's data, if not where the head has",
         .text = &data_root},
        {"max-tokens", "N[,N]...", "the cap on a micro-batch's tokens: one for all workers, or one each",
         .text = &l->max_tokens},
        {"micro-batch", "N[,N]...", "the cap on its samples, likewise", .text = &l->micro_batch},
        {"threads", "N", "CPU threads for each worker (default: an equal share)", .number = &l->threads,
         .min = 1, .max = DSP_MAX_THREADS},
        {"restarts", "N", "how often to restart a process while the job gets no further (default: 3)",
         .number = &l->restarts, .max = UINT32_MAX},
        {"device", "DEVICE",
         "cpu keeps daemons, and dsworker or a script, off the GPUs; cuda:N is for all daemons",
         .text = &l->device},
        {"daemon-device", "DEVICE",
         "the daemons' alone: auto, cuda, or cpu to leave small GPUs to the workers",
         .text = &l->daemon_device},
        {"data-path", "PATH", "auto, or messages to use UCX messages even on one machine",
         .text = &l->data_path},
    };
    const struct dsp_program program = {
        .name = "dsrun",
        .usage = "Usage: dsrun [OPTION]... SCRIPT.py [ARGUMENT]...\n"
                 "       dsrun [OPTION]... [-- COMMAND...]\n"
                 "       dsrun --demo [FILE] [OPTION]...\n\n"
                 "Runs a whole job on this machine: its daemons, and its workers. Each is an unchanged\n"
                 "Trainer, Accelerate or Lightning script, or a COMMAND, or else dsworker.\n"
                 "With --nodes or --join, runs this machine's part of one.",
        .options = options,
        .option_count = DSP_COUNT_OF(options),
        .operands = &l->command,
        .script_suffix = ".py",
        .has_script = &has_script,
        .other_names = other_names,
        .examples = "  dsrun train.py --learning_rate 1e-4\n"
                    "  dsrun --job-dir job --micro-batch 16,4 train.py\n"
                    "  dsrun --job-dir job -- python my_loop.py\n"
                    "  dsrun --job-dir job --config job.json --workers 2\n"
                    "  dsrun --join --invitation-file invitation.txt train.py\n",
    };
    DSP_TRY(dsp_cli_parse(&program, argc, argv, err));
    if (has_demo) /* As the first word, it would not have come here. */
        return dsp_fail(err, DSP_ERR_INPUT, "--demo must come before any other option");
    if (wants_examples)
        return print_examples(err);
    DSP_TRY(resolve_role(l, err));
    DSP_TRY(resolve_command(l, has_script, err));
    DSP_TRY(resolve_invitation(l, job_dir, invitation_file, err));
    if (!l->invitation)
        DSP_TRY(resolve_job_dir(l, job_dir, err));
    DSP_TRY(resolve_data_root(l, data_root, err));
    DSP_TRY(resolve_defaults(l, err));
    return resolve_daemons(l, err);
}

void dsp_launch_free(struct dsp_launch *l)
{
    free(l->job_dir);
    free(l->data_root);
    free(l->invitation);
    free(l->overrides.items);
    free(l->command.items);
}
