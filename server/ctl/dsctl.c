/* dsctl shows a job's status, changes the job or waits for its end, or says what a config will do. One table
 * of commands feeds both dispatch and --help. Most commands are a single request to the head. */

#include <sys/stat.h>

#include "common/bounds.h"
#include "common/cli.h"
#include "common/log.h"
#include "common/text.h"
#include "server/client.h"
#include "server/ctl/diff.h"
#include "server/ctl/plan.h"
#include "server/ctl/top.h"
#include "server/ctl/view.h"
#include "server/monitor/metrics.h"

#define STATUS_FORMAT JSON_REAL_PRECISION(15)
#define STATUS_TIMEOUT_S 10
#define START_TIMEOUT_S 60 /* How long `wait` gives a head to appear. */

struct arguments {
    struct dsp_target target;
    struct dsp_words words;
    bool json;
    uint32_t timeout_s;
    const char *address; /* For invite. */

    /* For plan. */
    struct dsp_words overrides;
    uint32_t workers, samples, steps;
    const char *parameters;
    bool strict;
};

static double timeout_or(const struct arguments *a, double otherwise)
{
    return a->timeout_s ? a->timeout_s : otherwise;
}

static void print_json(const json_t *object, size_t flags)
{
    json_dumpf(object, stdout, JSON_COMPACT | flags);
    putchar('\n');
}

static enum dsp_status run_status(const struct arguments *a, struct dsp_error *err)
{
    json_auto_t *status = NULL;
    DSP_TRY(dsp_client_ask(&a->target, "status", timeout_or(a, STATUS_TIMEOUT_S), &status, err));
    if (a->json)
        print_json(status, STATUS_FORMAT);
    else
        dsp_view_table(stdout, status);
    return DSP_OK;
}

static enum dsp_status run_top(const struct arguments *a, struct dsp_error *err)
{
    return dsp_top_run(&a->target, timeout_or(a, STATUS_TIMEOUT_S), err);
}

static enum dsp_status run_metrics(const struct arguments *a, struct dsp_error *err)
{
    json_auto_t *status = NULL;
    DSP_TRY(dsp_client_ask(&a->target, "status", timeout_or(a, STATUS_TIMEOUT_S), &status, err));
    dsp_metrics_print(stdout, status);
    return DSP_OK;
}

static enum dsp_status report_end(const struct arguments *a, const json_t *last, struct dsp_error *err)
{
    if (a->json)
        print_json(last, STATUS_FORMAT);
    if (dsp_job_state_of(last) != DSP_JOB_FINISHED)
        return dsp_fail(err, DSP_ERR_TRAINING, "the job has not finished: %s",
                        dsp_field_text(last, "detail"));
    return DSP_OK;
}

static void note_started(void *has_started, DSP_UNUSED json_t *status)
{
    *(bool *)has_started = true;
}

/* A script may run this just after it starts the daemon. So until a head has answered or written its
 * endpoint, no answer is a reason to try again, and a last status may be an earlier run's. */
static enum dsp_status run_wait(const struct arguments *a, struct dsp_error *err)
{
    double patience_s = timeout_or(a, START_TIMEOUT_S), start_s = dsp_now_s();
    for (unsigned tries = 1;; tries++) {
        json_auto_t *last = NULL;
        bool has_started = dsp_locator_has_endpoint(&a->target.job);
        enum dsp_status status =
            dsp_client_wait(&a->target, timeout_or(a, INFINITY), note_started, &has_started, &last, err);
        double waited_s = dsp_now_s() - start_s;
        if (last && (has_started || waited_s > DSP_RESTART_GRACE_S))
            return report_end(a, last, err);
        if (!last && (has_started || status != DSP_ERR_LOST || waited_s > patience_s))
            return status;
        if (!last && tries == 20)
            dsp_log("waiting up to %g s for the job to start: %s", patience_s, err->text);
        usleep(50000);
    }
}

static enum dsp_status run_stop(const struct arguments *a, struct dsp_error *err)
{
    json_auto_t *last = NULL;
    DSP_TRY(dsp_client_ask(&a->target, "stop", timeout_or(a, INFINITY), &last, err));
    return report_end(a, last, err);
}

static enum dsp_status run_checkpoint(const struct arguments *a, struct dsp_error *err)
{
    json_auto_t *status = NULL;
    DSP_TRY(dsp_client_ask(&a->target, "checkpoint", timeout_or(a, INFINITY), &status, err));
    double step = dsp_field_number(status, "checkpoint");
    const char *trouble = dsp_field_text(status, "checkpoint_error");
    if (trouble[0] || isnan(step))
        return dsp_fail(err, DSP_ERR_SYSTEM, "%s",
                        trouble[0] ? trouble : "the job ended with nothing to save");
    if (a->json)
        print_json(status, STATUS_FORMAT);
    else
        printf("Step %.0f is saved.\n", step);
    return DSP_OK;
}

/* Sends a request that changes a live job, and takes the request over. Only the reply to `set` has a
 * `from_step`. */
static enum dsp_status change_job(const struct arguments *a, json_t *request, struct dsp_error *err)
{
    struct dsp_target target = a->target;
    json_auto_t *status = NULL;
    target.must_be_live = true;
    DSP_TRY(dsp_client_send(&target, request, timeout_or(a, STATUS_TIMEOUT_S), &status, err));
    if (a->json)
        print_json(status, STATUS_FORMAT);
    else if (json_object_get(status, "from_step"))
        printf("That holds from step %.0f on.\n", dsp_field_number(status, "from_step"));
    return DSP_OK;
}

static enum dsp_status run_pause_or_resume(const struct arguments *a, struct dsp_error *err)
{
    return change_job(a, json_pack("{ss}", "cmd", a->words.items[0]), err);
}

/* The head escapes a worker's name in the same way, so it may be given as it was or as it is shown. */
static json_t *plain_word(const char *word)
{
    char text[1024];
    dsp_text_escape(text, sizeof text, word);
    return json_string(text);
}

static enum dsp_status run_drain_or_evict(const struct arguments *a, struct dsp_error *err)
{
    return change_job(
        a, json_pack("{ss so}", "cmd", a->words.items[0], "worker", plain_word(a->words.items[1])), err);
}

static void explain_invitation(const char *name, const char *invitation, const json_t *status)
{
    const char *address = strchr(invitation, '@') + 1;
    fprintf(
        stderr,
        "Send that line to %s, and keep it secret: whoever has it can read the job's config, model and "
        "status,\n"
        "and can train. On the guest's machine, in the folder with its copy of the data, run\n"
        "    dsrun --join --invitation-file FILE [SCRIPT.py ...]\n"
        "with the line in that file, or without that option in " DSP_INVITATION_VARIABLE ".\n"
        "The guest connects to %s; if it reaches the head by another address, repeat this with --address.\n",
        name, address);
    union dsp_address resolved;
    if (dsp_address_resolve(address, &resolved, &(struct dsp_error){0}) == DSP_OK &&
        dsp_address_is_loopback(&resolved))
        dsp_warn(
            "only this machine can reach that address; for others, start the job with --listen 0.0.0.0:PORT");
    if (dsp_field_number(status, "replicas") > 1)
        dsp_warn(
            "a head that takes over on another host has another address, which guests do not learn; give an "
            "--address that follows the head");
}

static enum dsp_status run_invite(const struct arguments *a, struct dsp_error *err)
{
    struct dsp_target target = a->target;
    json_auto_t *status = NULL, *name = plain_word(a->words.items[1]);
    target.must_be_live = true;
    json_t *request = json_pack("{ss sO so*}", "cmd", "invite", "name", name, "address",
                                a->address ? plain_word(a->address) : NULL);
    DSP_TRY(dsp_client_send(&target, request, timeout_or(a, STATUS_TIMEOUT_S), &status, err));
    const char *invitation = dsp_field_text(status, "invitation");
    if (dsp_invitation_parse(invitation, &(struct dsp_invitation){0}, err) != DSP_OK)
        return dsp_fail(err, DSP_ERR_PROTOCOL, "the head's reply has no invitation");
    struct stat out;
    if (fstat(STDOUT_FILENO, &out) == 0 && S_ISREG(out.st_mode)) /* It is about to hold a secret. */
        fchmod(STDOUT_FILENO, out.st_mode & S_IRWXU);
    if (a->json)
        print_json(status, STATUS_FORMAT);
    else
        puts(invitation);
    fflush(stdout);
    explain_invitation(json_string_value(name), invitation, status);
    return DSP_OK;
}

static enum dsp_status run_revoke(const struct arguments *a, struct dsp_error *err)
{
    return change_job(a, json_pack("{ss so}", "cmd", "revoke", "name", plain_word(a->words.items[1])), err);
}

/* JSON, or a number that JSON is too strict for, such as .5. The head refuses the rest, and says why. */
static json_t *parse_value(const char *word)
{
    char *end;
    json_t *value = json_loads(word, JSON_DECODE_ANY, NULL);
    double number = strtod(word, &end);
    if (!value && end != word && !*end)
        value = json_real(number);
    return value ? value : plain_word(word);
}

static enum dsp_status run_set(const struct arguments *a, struct dsp_error *err)
{
    json_t *request = json_pack("{ss so so}", "cmd", "set", "key", plain_word(a->words.items[1]), "value",
                                parse_value(a->words.items[2]));
    return change_job(a, request, err);
}

/* Models outgrow the 32 bits of a number option, and their sizes are often written as 7e9. */
static enum dsp_status parse_parameters(const char *text, int64_t *out, struct dsp_error *err)
{
    char *end;
    double count = strtod(text, &end);
    if (*end || !(count >= 1 && count <= (double)DSP_MAX_PARAMETERS) || count != floor(count))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--parameters takes a whole number from 1 to %" PRIu64 ", not '%s'",
                        DSP_MAX_PARAMETERS, text);
    *out = (int64_t)count;
    return DSP_OK;
}

static enum dsp_status load_config(const struct arguments *a, struct dsp_config_source *source,
                                   struct dsp_error *err)
{
    size_t count = a->overrides.count;
    DSP_AUTOFREE const char **overrides = dsp_alloc(count + 1, sizeof *overrides);
    for (size_t i = 0; i < count; i++)
        overrides[i] = a->overrides.items[i];
    if (a->strict)
        overrides[count++] = "dsparam.strict_batch=true";
    return dsp_config_load(source, a->words.items[1], overrides, count, err);
}

static enum dsp_status run_plan(const struct arguments *a, struct dsp_error *err)
{
    struct dsp_plan_question asked = {
        .workers = DSP_MAX(a->workers, 1), .samples = a->samples, .steps = a->steps};
    if (a->parameters)
        DSP_TRY(parse_parameters(a->parameters, &asked.parameters, err));
    DSP_SCOPED(dsp_config_source_free) struct dsp_config_source source = {0};
    DSP_TRY(load_config(a, &source, err));
    struct dsp_job_plan plan;
    DSP_TRY(dsp_job_plan_make(&plan, &source, asked, err));

    if (a->json) {
        json_auto_t *object = dsp_job_plan_json(&plan);
        print_json(object, JSON_SORT_KEYS);
    } else {
        dsp_job_plan_print(stdout, &plan);
    }
    dsp_config_free(&plan.config);
    return DSP_OK;
}

static enum dsp_status run_diff(const struct arguments *a, struct dsp_error *err)
{
    return dsp_diff_jobs(stdout, a->words.items[1], a->words.items[2], err);
}

static const struct command {
    const char *name;
    const char *operands; /* NULL if it takes none. */
    enum dsp_status (*run)(const struct arguments *a, struct dsp_error *err);
    const char *help;
} commands[] = {
    {"status", NULL, run_status, "the current step and whom it is waiting for (the default)"},
    {"top", NULL, run_top, "a live view of the step, the loss and each worker; q quits"},
    {"metrics", NULL, run_metrics, "the status in Prometheus's text format"},
    {"wait", NULL, run_wait, "return when the job has ended; exit 1 if it failed"},
    {"stop", NULL, run_stop, "end the job at its last committed step, and return once the model is exported"},
    {"checkpoint", NULL, run_checkpoint, "save the last committed step, and return once it is on disk"},
    {"pause", NULL, run_pause_or_resume, "commit no more steps, and let the workers rest"},
    {"resume", NULL, run_pause_or_resume, "end a pause"},
    {"set", "KEY VALUE", run_set,
     "change lr, quota, workers.NAME.max_tokens or .micro_batch; null undoes it"},
    {"drain", "NAME", run_drain_or_evict, "have a worker leave once its work is committed"},
    {"evict", "NAME", run_drain_or_evict, "remove a worker now; others run its samples again"},
    {"invite", "NAME", run_invite, "print an invitation, with which a machine anywhere can join and train"},
    {"revoke", "NAME", run_revoke, "take that invitation back, and remove its workers now"},
    {"diff", "DIR DIR", run_diff, "the first step at which two jobs part; exit 1 if there is one"},
    {"plan", "CONFIG", run_plan, "what a config will do: batch, epoch, traffic, ignored keys; needs no job"},
};

static enum dsp_status parse(struct arguments *a, int argc, char **argv, struct dsp_error *err)
{
    const struct dsp_option options[] = {
        {"job-dir", "DIR", "the job's directory (or DSPARAM_JOB_DIR)", .text = &a->target.job.job_dir},
        {"server", "HOST:PORT", "the head, without a shared directory (or DSPARAM_SERVER)",
         .text = &a->target.job.server},
        {"key-file", "FILE", "a copy of job.key, with --server (or DSPARAM_KEY_FILE)",
         .text = &a->target.job.key_file},
        {"control", "PATH", "the head's control socket", .text = &a->target.control},
        {"json", NULL, "print the status or the plan as one line of JSON", .flag = &a->json},
        {"timeout", "SECONDS", "give up after this long", .number = &a->timeout_s, .min = 1,
         .max = UINT32_MAX},
        {"address", "HOST:PORT", "invite: where the guest reaches the head, such as a forwarded port",
         .text = &a->address},
        {"set", "KEY=VALUE", "plan: replace a value of the config; may be repeated", .each = &a->overrides},
        {"workers", "N", "plan: the number of workers (default 1)", .number = &a->workers, .min = 1,
         .max = DSP_MAX_WORKERS},
        {"samples", "N", "plan: the samples in an epoch, to count its steps", .number = &a->samples, .min = 1,
         .max = DSP_MAX_SAMPLES},
        {"steps", "N", "plan: list the quota, rate and difficulty of this many steps", .number = &a->steps,
         .min = 1, .max = DSP_MAX_PLANNED_STEPS},
        {"parameters", "N", "plan: the model's size, to count bytes on the wire", .text = &a->parameters},
        {"strict", NULL, "plan: refuse the batch sizes that DeepSpeed refuses", .flag = &a->strict},
    };
    char usage[2048] = "Usage: dsctl [--job-dir DIR | --server HOST:PORT --key-file FILE | --control PATH] "
                       "[COMMAND]\n       dsctl plan CONFIG [OPTION]...\n\nCommands:";
    for (size_t i = 0, used; i < DSP_COUNT_OF(commands); i++) {
        used = strlen(usage);
        snprintf(usage + used, sizeof usage - used, "\n  %-10s %-9s  %s", commands[i].name,
                 commands[i].operands ? commands[i].operands : "", commands[i].help);
    }
    const struct dsp_program program = {
        "dsctl",
        usage,
        options,
        DSP_COUNT_OF(options),
        .operands = &a->words,
        .examples = "  dsctl --job-dir job top\n"
                    "  dsctl --job-dir job drain worker-1\n"
                    "  dsctl --job-dir job invite laptop > invitation.txt\n"
                    "  dsctl plan job.json --workers 8 --samples 240000\n",
    };
    return dsp_cli_parse(&program, argc, argv, err);
}

static const struct command *find_command(const char *name)
{
    for (size_t i = 0; i < DSP_COUNT_OF(commands); i++)
        if (strcmp(commands[i].name, name) == 0)
            return &commands[i];
    return NULL;
}

static enum dsp_status run(struct arguments *a, struct dsp_error *err)
{
    const char *name = a->words.count > 0 ? a->words.items[0] : commands[0].name;
    const struct command *command = find_command(name);
    if (!command)
        return dsp_fail(err, DSP_ERR_INPUT, "unknown command '%s'; see --help", name);
    size_t word_count = !command->operands ? 1 : strchr(command->operands, ' ') ? 3 : 2;
    if (a->words.count > word_count)
        return dsp_fail(err, DSP_ERR_INPUT, "unexpected argument '%s'; see --help",
                        a->words.items[word_count]);
    if (command->operands && a->words.count < word_count)
        return dsp_fail(err, DSP_ERR_INPUT, "%s needs %s; see --help", name, command->operands);
    bool plans = a->overrides.count || a->workers || a->samples || a->steps || a->parameters || a->strict;
    if (command->run != run_plan && plans)
        return dsp_fail(err, DSP_ERR_INPUT, "%s takes none of plan's options; see --help", name);
    if (command->run != run_invite && a->address)
        return dsp_fail(err, DSP_ERR_INPUT, "--address goes only with invite");
    if (command->run != run_plan && command->run != run_diff && !a->target.control)
        DSP_TRY(dsp_locator_complete(&a->target.job, err));
    return command->run(a, err);
}

int main(int argc, char **argv)
{
    struct arguments a = {0};
    struct dsp_error err;
    enum dsp_status status = parse(&a, argc, argv, &err);
    if (status == DSP_OK)
        status = run(&a, &err);
    free(a.words.items);
    free(a.overrides.items);
    return dsp_cli_exit("dsctl", status, &err);
}
