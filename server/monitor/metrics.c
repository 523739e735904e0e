#include "server/monitor/metrics.h"

#include "server/client.h"

struct metric {
    const char *name; /* That of a counter ends in _total. */
    const char *field, *help;
};

static const struct metric job_metrics[] = {
    {"step", "step", "Steps committed. A rollback lowers it."},
    {"epoch", "epoch", "The last step's epoch, from 0."},
    {"done_ratio", "done", "How much of the job is done."},
    {"trained_tokens", "tokens", "Tokens in the committed steps."},
    {"trained_samples", "samples", "Samples in the committed steps."},
    {"tokens_per_second", "tokens_per_second", "The job's recent speed."},
    {"loss", "loss", "The last step's mean loss."},
    {"grad_norm", "grad_norm", "The last step's gradient norm, before clipping."},
    {"learning_rate", "lr", "The last step's learning rate."},
    {"step_seconds", "seconds", "How long the last step took."},
    {"seconds_since_step", "seconds_since_step", "How long nothing has been committed."},
    {"step_quota", "quota", "The tokens, samples or micro-steps that close the open step."},
    {"step_progress", "progress", "How much of that quota is in."},
    {"checkpoint_step", "checkpoint", "The step that was last saved."},
    {"checkpoint_failing", "checkpoint_error", "Whether the last try at a checkpoint failed."},
    {"workers", "workers", "Workers that have joined."},
    {"workers_joining", "joining", "Workers that are queued, kept out or proving their data path."},
    {"shards", "daemons", "Daemons that have joined, the head included."},
    {"shards_expected", "shards", "Daemons that the job needs."},
    {"shards_with_one_copy", "single_copy", "Shards of a job with replicas that have only one copy for now."},
    {"steps_lost_total", "steps_lost",
     "Steps that this head has had to give up, by going back to a checkpoint."},
};

static const struct metric worker_metrics[] = {
    {"worker_micro_steps_total", "micro_steps_total", "Micro-batches run since it joined."},
    {"worker_tokens_total", "tokens_total", "Tokens run since it joined."},
    {"worker_busy_seconds_total", "busy_seconds", "Time spent on those micro-batches."},
    {"worker_tokens_per_second", "tokens_per_second", "Its recent speed while computing."},
    {"worker_share_ratio", "share", "Its part of the tokens of recent steps."},
    {"worker_idle_ratio", "idle", "The part of recent steps in which it was not computing."},
    {"worker_max_tokens", "max_tokens", "Its cap on the tokens of a micro-batch."},
    {"worker_max_samples", "micro_batch", "Its cap on the samples of a micro-batch."},
    {"worker_transfer_seconds", "transfer_seconds", "How long a pull and a push take it."},
    {"worker_sent_bytes_total", "bytes_sent",
     "Gradients and training states that it has sent since it started."},
    {"worker_received_bytes_total", "bytes_received", "Parameters and training states that it has received."},
    {"worker_faults", "faults", "What it has been blamed for, counting the last 8 at most."},
    {"worker_draining", "draining", "Whether it has been asked to leave."},
};

static void print_heading(FILE *out, const char *name, const char *help)
{
    const char *suffix = strrchr(name, '_');
    fprintf(out, "# HELP dsparam_%s %s\n# TYPE dsparam_%s %s\n", name, help, name,
            suffix && strcmp(suffix, "_total") == 0 ? "counter" : "gauge");
}

/* `label` may be NULL. */
static void print_sample(FILE *out, const char *name, const char *label, const char *text, double value)
{
    if (isnan(value))
        return;
    fprintf(out, "dsparam_%s", name);
    if (label) {
        fprintf(out, "{%s=\"", label);
        for (; *text; text++) {
            if (strchr("\\\"\n", *text))
                fputc('\\', out);
            fputc(*text == '\n' ? 'n' : *text, out);
        }
        fputs("\"}", out);
    }
    fprintf(out, " %.15g\n", value);
}

/* A list counts as its length, and an error as 1 or 0. */
static double value_of(const json_t *object, const char *field)
{
    const json_t *value = json_object_get(object, field);
    if (strstr(field, "_error"))
        return json_is_string(value);
    if (json_is_boolean(value))
        return json_is_true(value);
    return json_is_array(value) ? (double)json_array_size(value) : dsp_field_number(object, field);
}

static void print_state(FILE *out, const json_t *status)
{
    print_heading(out, "state", "1 for the state that the job is in.");
    for (enum dsp_job_state state = DSP_JOB_WAITING; state <= DSP_JOB_FAILED; state++)
        print_sample(out, "state", "state", dsp_job_state_names[state], state == dsp_job_state_of(status));
}

/* Says of each worker whether it is in the set, which this takes over. */
static void print_membership(FILE *out, const json_t *workers, const char *name, const char *help,
                             json_t *set)
{
    print_heading(out, name, help);
    for (size_t w = 0; w < json_array_size(workers); w++) {
        const char *worker = dsp_field_text(json_array_get(workers, w), "name");
        print_sample(out, name, "worker", worker, json_object_get(set, worker) != NULL);
    }
    json_decref(set);
}

void dsp_metrics_print(FILE *out, const json_t *status)
{
    print_state(out, status);
    for (const struct metric *m = job_metrics; m < job_metrics + DSP_COUNT_OF(job_metrics); m++) {
        print_heading(out, m->name, m->help);
        print_sample(out, m->name, NULL, NULL, value_of(status, m->field));
    }
    const json_t *workers = json_object_get(status, "workers");
    for (const struct metric *m = worker_metrics; m < worker_metrics + DSP_COUNT_OF(worker_metrics); m++) {
        print_heading(out, m->name, m->help);
        for (size_t w = 0; w < json_array_size(workers); w++) {
            const json_t *worker = json_array_get(workers, w);
            print_sample(out, m->name, "worker", dsp_field_text(worker, "name"), value_of(worker, m->field));
        }
    }
    print_membership(out, workers, "worker_awaited", "Whether the job is waiting for it.",
                     dsp_status_awaited(status));
    print_membership(out, workers, "worker_straggling", "Whether it is the one that keeps others waiting.",
                     json_pack("{sn}", dsp_field_text(status, "straggler")));
}
