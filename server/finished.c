#include "server/finished.h"

#include "common/log.h"
#include "common/service.h"
#include "proto/job_state.h"
#include "proto/locator.h"
#include "server/checkpoint/directory.h"

static bool has_same_limits(const struct dsp_head_setup *setup, const json_t *last_status)
{
    DSP_SCOPED(dsp_config_free) struct dsp_config config = {0};
    return dsp_config_read(&config, setup->source, DSP_CONFIG_LEASED, NULL, setup->workers,
                           &(struct dsp_error){0}) == DSP_OK &&
           json_integer_value(json_object_get(last_status, "max_steps")) == config.max_steps &&
           json_integer_value(json_object_get(last_status, "epochs")) == config.epochs;
}

/* Writes each value that differs between two trees, after its dotted key. */
static void list_changes(FILE *out, const char *key, json_t *was, json_t *is)
{
    if (json_is_object(was) && json_is_object(is)) {
        json_auto_t *both = json_copy(was);
        json_object_update(both, is);
        const char *name;
        json_t *unused;
        json_object_foreach(both, name, unused) {
            DSP_AUTOFREE char *inner = dsp_format("%s%s%s", key, key[0] ? "." : "", name);
            list_changes(out, inner, json_object_get(was, name), json_object_get(is, name));
        }
    } else if ((was || is) && !(was && is && dsp_settings_same(was, is))) {
        DSP_AUTOFREE char *before = json_dumps(was, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        DSP_AUTOFREE char *now = json_dumps(is, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        fprintf(out, "%s%s was %.100s, and is %.100s", ftell(out) > 0 ? "; " : "", key,
                before ? before : "absent", now ? now : "absent");
    }
}

static char *describe_changes(json_t *was, json_t *is)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    DSP_ASSERT(out);
    list_changes(out, "", was, is);
    fclose(out);
    return text;
}

/* The same data may have other paths, so a worker is the better judge of that, if there is going to be one.
 */
static json_t *what_is_trained(const json_t *config, bool rechecks)
{
    const json_t *ours = json_object_get(config, "dsparam");
    return json_pack("{s{sO* sO*}}", "dsparam", "model", json_object_get(ours, "model"), "data",
                     rechecks ? NULL : json_object_get(ours, "data"));
}

/* A checkpoint of the first release does not have its config. */
static enum dsp_status compare_configs(const struct dsp_head_setup *setup, bool rechecks,
                                       struct dsp_error *err)
{
    DSP_SCOPED(dsp_checkpoint_free) struct dsp_checkpoint last = {0};
    if (dsp_checkpoint_dir_peek(setup->dir->checkpoints, &last, &(struct dsp_error){0}) != DSP_OK ||
        !last.config)
        return DSP_OK;
    json_auto_t *was = what_is_trained(last.config, rechecks),
                *is = what_is_trained(setup->source->values, rechecks);
    DSP_AUTOFREE char *changes = describe_changes(last.config, setup->source->values);
    DSP_AUTOFREE char *other_job = describe_changes(was, is);
    if (other_job[0])
        return dsp_fail(err, DSP_ERR_INPUT,
                        "%s holds another job, which has finished; choose another --job-dir: %s",
                        setup->dir->path, changes);
    if (changes[0])
        dsp_warn("no step is left for the config's changes to act on, so to try them, choose another "
                 "--job-dir: %s",
                 changes);
    return DSP_OK;
}

enum dsp_status dsp_finished_check(const struct dsp_head_setup *setup, bool *rechecks, struct dsp_error *err)
{
    static const char news[] = "the job has already finished; to go on, raise dsparam.max_steps or "
                               "dsparam.epochs in its config or with --set";
    json_auto_t *last = dsp_locator_last_status(&(struct dsp_locator){.job_dir = setup->dir->path});
    bool is_complete = dsp_job_state_of(last) == DSP_JOB_FINISHED &&
                       json_is_false(json_object_get(last, "stopped")) && has_same_limits(setup, last);
    *rechecks = *rechecks && is_complete && !json_is_true(json_object_get(last, "streams"));
    if (!is_complete)
        return DSP_OK;
    DSP_TRY(compare_configs(setup, *rechecks, err));
    dsp_log("%s%s", news,
            *rechecks ? ". A worker now checks that the model and the data are that job's" : "");
    if (*rechecks)
        return DSP_OK;

    /* To systemd, a service that exits without having been ready has failed, and is to be started again. */
    struct dsp_service service;
    if (dsp_service_open(&service)) {
        dsp_service_report(&service, true, news);
        dsp_service_close(&service, news);
    }
    return DSP_DONE;
}
