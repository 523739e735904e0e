/* A plan in words for people, and in JSON for scripts. */

#include "server/ctl/plan.h"
#include "server/ctl/view.h"
#include "server/io/json.h"

#define COLUMNS 100
#define LABEL_COLUMNS 17

/* Returns "1 step" or "2 steps". */
static struct dsp_short_text counted(int64_t count, const char *noun)
{
    return dsp_view_figure((double)count, "%" PRId64 " %s%s", count, noun, count == 1 ? "" : "s");
}

static struct dsp_short_text quota_phrase(enum dsp_boundary boundary, int64_t quota)
{
    static const char *const units[] = {[DSP_BOUNDARY_TOKENS] = "token",
                                        [DSP_BOUNDARY_SAMPLES] = "sample",
                                        [DSP_BOUNDARY_MICRO_STEPS] = "iteration"};
    return counted(quota, units[boundary]);
}

static struct dsp_short_text bytes_phrase(double bytes)
{
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB"};
    double scaled = bytes;
    size_t unit = 0;
    for (; scaled >= 999.5 && unit + 1 < DSP_COUNT_OF(units); unit++)
        scaled /= 1000;
    return dsp_view_figure(scaled, "%.3g %s", scaled, units[unit]);
}

/* Each topic is written as lines of any length, and then set beside its label. */

static void describe_batch(FILE *out, const struct dsp_job_plan *plan)
{
    const struct dsp_config *c = &plan->config;
    struct dsp_batch_keys keys = c->batch_keys;
    struct dsp_short_text quota = quota_phrase(c->boundary, c->quota),
                          workers = counted(plan->asked.workers, "worker");
    if (isnan(dsp_job_plan_step(plan, 1).quota))
        fputs("Not known until the first worker fills in \"auto\".", out);
    else if (c->boundary == DSP_BOUNDARY_TOKENS)
        fprintf(out, "Up to %s a step, in whole samples, on any number of workers.", quota.text);
    else if (c->boundary == DSP_BOUNDARY_MICRO_STEPS)
        fprintf(out, "%s a step from each live worker, so the size follows the workers.", quota.text);
    else
        fprintf(out, "%s a step, on any number of workers.", quota.text);

    if (keys.size && keys.micro_batch && keys.accumulation)
        fprintf(out, "\n%" PRId64 " = %s x %s x %s.", keys.size, workers.text,
                counted(keys.accumulation, "iteration").text, counted(keys.micro_batch, "sample").text);
    for (size_t i = 0; i < c->batch_schedule.count; i++)
        fprintf(out, "\nFrom step %" PRIu64 ": %s.", c->batch_schedule.items[i].from_step,
                quota_phrase(c->boundary, c->batch_schedule.items[i].value).text);
}

static void describe_iteration(FILE *out, const struct dsp_job_plan *plan)
{
    const struct dsp_config *c = &plan->config;
    int64_t samples = c->batch_keys.micro_batch;
    fputs("A worker runs one micro-batch forward and backward, and adds the gradient to its own sum.\n", out);
    if (c->reproducible)
        fprintf(out,
                "Micro-batches are cut in advance, so that count x longest length is within %s. Every worker "
                "must hold that.",
                counted(c->max_tokens, "token").text);
    else if (samples || c->max_tokens)
        fprintf(out, "A micro-batch has up to %s%s%s, unless the worker sets its own caps.",
                samples ? counted(samples, "sample").text : "", samples && c->max_tokens ? " and " : "",
                c->max_tokens ? counted(c->max_tokens, "token").text : "");
    else
        fputs("The config fixes no cap on a micro-batch; each worker may set its own.", out);
    if (c->boundary != DSP_BOUNDARY_MICRO_STEPS)
        fputs("\nFaster workers run more of a step's iterations.", out);
}

static void describe_local_steps(FILE *out, const struct dsp_job_plan *plan)
{
    const struct dsp_local_config *local = &plan->config.local;
    if (local->steps == 0)
        return;
    fprintf(out,
            "The result is not exactly that of one process, and differs from run to run.\n"
            "In a round, each worker makes up to %s on its own part of the samples.\n"
            "The mean of their changes, weighted by work, is then applied with an outer rate of %g and "
            "momentum of %g.",
            counted(local->steps, "update").text, local->outer.lr, local->outer.momentum);
}

static void describe_epoch(FILE *out, const struct dsp_job_plan *plan)
{
    const struct dsp_config *c = &plan->config;
    if (c->boundary == DSP_BOUNDARY_TOKENS) {
        fputs("Its steps depend on the samples' lengths: about all their tokens over those of a step.", out);
    } else if (!plan->asked.samples) {
        fputs("Give --samples N for its steps and iterations.", out);
    } else if (!plan->has_epoch) {
        fputs("Its steps are not known, since the config fixes no number of samples for one.", out);
    } else {
        fprintf(out, "%s in %s%s.", counted(plan->asked.samples, "sample").text,
                counted(plan->epoch.steps, "step").text,
                c->batch_schedule.count > 0 ? ", in the first epoch" : "");
        if (plan->epoch.micro_steps >= 0)
            fprintf(out, "\n%s for each of %s, at equal speeds%s.",
                    counted(plan->epoch.micro_steps, "iteration").text,
                    counted(plan->asked.workers, "worker").text,
                    c->max_tokens ? "; more where max_tokens is the tighter cap" : "");
    }
}

static void describe_remainder(FILE *out, const struct dsp_job_plan *plan)
{
    const struct dsp_epoch_plan *epoch = &plan->epoch;
    if (plan->has_epoch && epoch->remainder == 0) {
        fputs("None: every step is full.", out);
        return;
    }
    if (plan->has_epoch)
        fprintf(out, "%s after %s", counted(epoch->remainder, "sample").text,
                counted(epoch->full_steps, "full step").text);
    else
        fputs("Whatever is left of an epoch", out);
    fputs(plan->config.drop_last ? ": dropped, by drop_last." : ": a short step, divided by its true weight.",
          out);
}

static void describe_end(FILE *out, const struct dsp_job_plan *plan)
{
    const struct dsp_config *c = &plan->config;
    if (c->max_steps && c->epochs)
        fprintf(out, "After %s or %s, whichever comes first.", counted(c->max_steps, "step").text,
                counted(c->epochs, "epoch").text);
    else
        fprintf(out, "After %s.",
                (c->epochs ? counted(c->epochs, "epoch") : counted(c->max_steps, "step")).text);
}

static const struct dsp_loss_scale *loss_scale_of(const struct dsp_config *c)
{
    return c->local.steps > 0 ? &c->local.loss_scale : &c->loss_scale;
}

static void describe_precision(FILE *out, const struct dsp_job_plan *plan)
{
    const struct dsp_config *c = &plan->config;
    if (c->precision == DSP_F32)
        return;
    fprintf(out, "Workers may compute in %s; %smaster weights stay fp32.", dsp_dtype_name(c->precision),
            c->reproducible ? "" : "sums and ");
    if (c->precision == DSP_F16)
        fprintf(out, "\nThe loss scale %s %.15g.", loss_scale_of(c)->window ? "is dynamic, from" : "stays at",
                dsp_loss_scale_value(loss_scale_of(c)));
}

static void describe_wire(FILE *out, const struct dsp_job_plan *plan)
{
    const struct dsp_plan_question *asked = &plan->asked;
    fprintf(out, "Once a %s, each worker pushes in %s and pulls in %s: %.3g bytes per parameter.\n",
            plan->config.local.steps > 0 ? "round" : "step",
            plan->config.reproducible ? "integer bins" : dsp_dtype_name(plan->config.push_type),
            dsp_dtype_name(plan->config.broadcast_type), plan->bytes_per_parameter);
    if (asked->parameters)
        fprintf(out, "With %s that is %s per worker, and %s a step for %s.\n",
                counted(asked->parameters, "parameter").text,
                bytes_phrase(plan->bytes_per_parameter * (double)asked->parameters).text,
                bytes_phrase((double)plan->bytes_per_step).text, counted(asked->workers, "worker").text);
    else
        fputs("Give --parameters N for the total.\n", out);
    fprintf(out, "Workers on the head's machine use no wire%s.",
            plan->config.reproducible ? "" : ", and push in fp32");
}

static void put_escaped(FILE *out, const char *text)
{
    char plain[2048];
    dsp_text_escape(plain, sizeof plain, text);
    fputs(plain, out);
}

/* Returns a copy in the order of its keys, so that two configs that mean the same have the same plan. */
static json_t *sorted(const json_t *object)
{
    DSP_AUTOFREE char *text = json_dumps(object, JSON_SORT_KEYS);
    return json_loads(text, 0, NULL);
}

static void describe_ignored(FILE *out, const struct dsp_job_plan *plan)
{
    json_auto_t *ignored = sorted(plan->config.ignored);
    json_auto_t *keys_by_reason = json_object();
    const char *key, *reason;
    json_t *value;
    json_object_foreach(ignored, key, value) {
        reason = json_string_value(value);
        if (!json_object_get(keys_by_reason, reason))
            json_object_set_new(keys_by_reason, reason, json_array());
        json_array_append_new(json_object_get(keys_by_reason, reason), json_string(key));
    }
    json_object_foreach(keys_by_reason, reason, value) {
        fprintf(out, "Because %s:\n  ", reason);
        for (size_t i = 0; i < json_array_size(value); i++) {
            put_escaped(out, json_string_value(json_array_get(value, i)));
            fputs(i + 1 < json_array_size(value) ? ", " : "\n", out);
        }
    }
}

static void describe_warnings(FILE *out, const struct dsp_job_plan *plan)
{
    for (size_t i = 0; i < json_array_size(plan->config.warnings); i++) {
        put_escaped(out, json_string_value(json_array_get(plan->config.warnings, i)));
        fputs(".\n", out);
    }
}

/* Wraps one line at its spaces. What is carried over is indented by two. */
static void print_wrapped(FILE *out, const char *label, const char *line)
{
    int column = fprintf(out, "%-*s%*s", LABEL_COLUMNS - 1, label, (int)strspn(line, " "), "");
    for (bool first = true; *(line += strspn(line, " ")); first = false) {
        int size = (int)strcspn(line, " ");
        if (!first && column + 1 + size > COLUMNS)
            column = fprintf(out, "\n%*s", LABEL_COLUMNS + 1, "") - 1;
        column += fprintf(out, " %.*s", size, line);
        line += size;
    }
    fputc('\n', out);
}

static void print_cell(FILE *out, int digits, double value)
{
    if (isnan(value))
        fprintf(out, " %13s", "-");
    else
        fprintf(out, " %13.*g", digits, value);
}

static void print_steps(FILE *out, const struct dsp_job_plan *plan)
{
    fprintf(out, "\n%7s%14s%14s%14s\n", "STEP", "QUOTA", "LR", "DIFFICULTY");
    for (uint32_t step = 1; step <= plan->asked.steps; step++) {
        struct dsp_step_plan at = dsp_job_plan_step(plan, step);
        fprintf(out, "%7" PRIu32, step);
        print_cell(out, 17, at.quota);
        print_cell(out, 6, at.lr);
        print_cell(out, 17, at.difficulty);
        fputc('\n', out);
    }
}

void dsp_job_plan_print(FILE *out, const struct dsp_job_plan *plan)
{
    static const struct {
        const char *label;
        void (*describe)(FILE *out, const struct dsp_job_plan *plan);
    } topics[] = {
        {"Effective batch:", describe_batch},   {"One iteration:", describe_iteration},
        {"Local steps:", describe_local_steps}, {"One epoch:", describe_epoch},
        {"Remainder:", describe_remainder},     {"The end:", describe_end},
        {"Precision:", describe_precision},     {"On the wire:", describe_wire},
        {"Ignored:", describe_ignored},         {"Warnings:", describe_warnings},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(topics); i++) {
        char *text, *rest;
        size_t size;
        FILE *draft = open_memstream(&text, &size);
        DSP_ASSERT(draft);
        topics[i].describe(draft, plan);
        fclose(draft);
        for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
            print_wrapped(out, line == text ? topics[i].label : "", line);
        free(text);
    }
    if (plan->asked.steps > 0)
        print_steps(out, plan);
}

static void set_count(json_t *object, const char *key, bool known, int64_t count)
{
    json_object_set_new(object, key, known ? json_integer(count) : json_null());
}

static json_t *whole_or_null(double value)
{
    return isnan(value) ? json_null() : json_integer((json_int_t)value);
}

static void set_steps(json_t *object, const struct dsp_job_plan *plan)
{
    json_t *quotas = json_array(), *rates = json_array(), *difficulties = json_array();
    for (uint32_t step = 1; step <= plan->asked.steps; step++) {
        struct dsp_step_plan at = dsp_job_plan_step(plan, step);
        json_array_append_new(quotas, whole_or_null(at.quota));
        json_array_append_new(rates, dsp_json_number(at.lr));
        json_array_append_new(difficulties, whole_or_null(at.difficulty));
    }
    json_object_set_new(object, "quota", quotas);
    json_object_set_new(object, "lr", rates);
    json_object_set_new(object, "difficulty", difficulties);
}

static json_t *sorted_keys(const json_t *object)
{
    json_auto_t *copy = sorted(object);
    json_t *keys = json_array();
    for (void *item = json_object_iter(copy); item; item = json_object_iter_next(copy, item))
        json_array_append_new(keys, json_string(json_object_iter_key(item)));
    return keys;
}

json_t *dsp_job_plan_json(const struct dsp_job_plan *plan)
{
    const struct dsp_config *c = &plan->config;
    struct dsp_batch_keys keys = c->batch_keys;
    json_t *object = json_object();
    set_count(object, "train_batch_size", keys.size, keys.size);
    set_count(object, "train_micro_batch_size_per_gpu", keys.micro_batch, keys.micro_batch);
    set_count(object, "gradient_accumulation_steps", keys.accumulation, keys.accumulation);
    set_count(object, "train_batch_tokens", c->boundary == DSP_BOUNDARY_TOKENS && c->quota, c->quota);
    set_count(object, "max_tokens", c->max_tokens, c->max_tokens);
    json_object_set_new(object, "boundary", json_string(dsp_boundary_names[c->boundary]));
    json_object_set_new(object, "workers", json_integer(plan->asked.workers));
    if (plan->asked.samples > 0) {
        const struct dsp_epoch_plan *epoch = &plan->epoch;
        set_count(object, "steps_per_epoch", plan->has_epoch, epoch->steps);
        set_count(object, "micro_steps_per_worker_per_epoch", plan->has_epoch && epoch->micro_steps >= 0,
                  epoch->micro_steps);
        set_count(object, "remainder", plan->has_epoch, epoch->remainder);
    }
    json_object_set_new(object, "precision", json_string(dsp_dtype_name(c->precision)));
    json_object_set_new(object, "loss_scale", json_real(dsp_loss_scale_value(loss_scale_of(c))));
    set_count(object, "local_steps", c->local.steps, c->local.steps);
    json_object_set_new(object, "wire_bytes_per_parameter",
                        dsp_dtype_is_quantized(c->push_type) ? json_real(plan->bytes_per_parameter)
                                                             : whole_or_null(plan->bytes_per_parameter));
    set_count(object, "wire_bytes_per_step", plan->bytes_per_step, plan->bytes_per_step);
    json_object_set_new(object, "ignored", sorted_keys(c->ignored));
    json_object_set(object, "ignored_because", c->ignored);
    json_object_set(object, "warnings", c->warnings);
    if (plan->asked.steps > 0)
        set_steps(object, plan);
    return object;
}
