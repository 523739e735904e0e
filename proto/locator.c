#include "proto/locator.h"

#include "common/file.h"
#include "proto/job_state.h"

#define FIRST_RETRY_S 0.01

static const char *from_environment(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

bool dsp_locator_is_empty(const struct dsp_locator *l)
{
    return !l->job_dir && !l->server && !l->invitation && !from_environment("DSPARAM_JOB_DIR") &&
           !from_environment("DSPARAM_SERVER") && !from_environment(DSP_INVITATION_VARIABLE);
}

static enum dsp_status take_environment(struct dsp_locator *l, struct dsp_error *err)
{
    l->job_dir = from_environment("DSPARAM_JOB_DIR");
    l->server = l->job_dir ? NULL : from_environment("DSPARAM_SERVER");
    l->invitation = from_environment(DSP_INVITATION_VARIABLE);
    if (l->invitation && (l->job_dir || l->server))
        return dsp_fail(err, DSP_ERR_INPUT, "both " DSP_INVITATION_VARIABLE " and %s are set; unset one",
                        l->job_dir ? "DSPARAM_JOB_DIR" : "DSPARAM_SERVER");
    if (l->invitation && dsp_invitation_parse(l->invitation, &(struct dsp_invitation){0}, err) != DSP_OK)
        return dsp_wrap(err, DSP_INVITATION_VARIABLE);
    return DSP_OK;
}

enum dsp_status dsp_locator_complete(struct dsp_locator *l, struct dsp_error *err)
{
    if (dsp_locator_is_empty(l))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "which job? Give --job-dir DIR, or --server HOST:PORT and --key-file FILE "
                        "(or set DSPARAM_JOB_DIR, or DSPARAM_SERVER and DSPARAM_KEY_FILE, or as a "
                        "guest " DSP_INVITATION_VARIABLE "); dsrun starts a new one");
    if (l->job_dir && l->server)
        return dsp_fail(err, DSP_ERR_INPUT, "give --job-dir or --server, not both");
    if (l->invitation && (l->job_dir || l->server || l->key_file))
        return dsp_fail(err, DSP_ERR_INPUT,
                        "an invitation takes the place of --job-dir, --server and --key-file");
    if (l->invitation)
        return dsp_invitation_parse(l->invitation, &(struct dsp_invitation){0}, err);
    if (!l->job_dir && !l->server)
        DSP_TRY(take_environment(l, err));
    if (l->server && !l->key_file)
        l->key_file = from_environment("DSPARAM_KEY_FILE");

    if (l->server && !l->key_file)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "--server needs --key-file (or DSPARAM_KEY_FILE): a copy of the job's " DSP_KEY_FILE);
    return DSP_OK;
}

uint64_t dsp_locator_invitation(const struct dsp_locator *l)
{
    struct dsp_invitation invitation = {0};
    if (l->invitation)
        dsp_invitation_parse(l->invitation, &invitation, &(struct dsp_error){0});
    return invitation.key.invitation;
}

/* The path of a file that another host may just have made or removed. Release it with free(). */
static char *fresh_path(const char *job_dir, const char *name)
{
    dsp_directory_revalidate(job_dir);
    return dsp_format("%s/%s", job_dir, name);
}

static enum dsp_status read_endpoint(const char *job_dir, union dsp_address *address, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = fresh_path(job_dir, DSP_ENDPOINT_FILE);
    DSP_AUTOFREE char *text = NULL;
    if (dsp_file_read(path, 4096, &text, NULL, err) != DSP_OK)
        return dsp_fail(err, DSP_ERR_LOST, "%s", err->text);
    text[strcspn(text, "\r\n")] = '\0';
    return dsp_address_resolve(text, address, err) == DSP_OK ? DSP_OK : dsp_wrap(err, "%s", path);
}

enum dsp_status dsp_locator_read(const struct dsp_locator *l, union dsp_address *address, struct dsp_key *key,
                                 struct dsp_error *err)
{
    if (l->invitation) {
        struct dsp_invitation invitation;
        DSP_TRY(dsp_invitation_parse(l->invitation, &invitation, err));
        *key = invitation.key;
        return dsp_address_resolve(invitation.address, address, err);
    }
    DSP_TRY(l->server ? dsp_address_resolve(l->server, address, err)
                      : read_endpoint(l->job_dir, address, err));
    DSP_AUTOFREE char *path =
        l->key_file ? dsp_strdup(l->key_file) : dsp_format("%s/" DSP_KEY_FILE, l->job_dir);
    enum dsp_status status = dsp_key_read(path, key, err);
    if (status == DSP_ERR_INPUT && access(path, F_OK) != 0) /* The head may be about to make it. */
        status = err->code = DSP_ERR_LOST;
    return status;
}

json_t *dsp_locator_last_status(const struct dsp_locator *l)
{
    if (!l->job_dir)
        return NULL;
    DSP_AUTOFREE char *path = fresh_path(l->job_dir, DSP_STATUS_FILE);
    json_auto_t *status = json_load_file(path, 0, NULL);
    return json_is_string(json_object_get(status, "state")) ? json_incref(status) : NULL;
}

bool dsp_locator_has_endpoint(const struct dsp_locator *l)
{
    if (!l->job_dir)
        return false;
    DSP_AUTOFREE char *path = fresh_path(l->job_dir, DSP_ENDPOINT_FILE);
    return access(path, F_OK) == 0;
}

/* Searching. */

/* A job that was interrupted has not ended. Nor has one that failed before its first step: its owner is
 * likely to mend it and try again, perhaps starting this worker first. */
static enum dsp_status check_end(const struct dsp_search *s, struct dsp_error *err)
{
    json_auto_t *last = dsp_locator_last_status(s->locator);
    if (!last)
        return DSP_OK;
    const char *detail = json_string_value(json_object_get(last, "detail"));
    bool trained = json_integer_value(json_object_get(last, "step")) > 0;
    bool failed = dsp_job_state_of(last) == DSP_JOB_FAILED;
    bool ended = dsp_job_state_of(last) == DSP_JOB_FINISHED || (failed && (trained || s->took_part));
    enum dsp_status outcome = failed && s->took_part ? DSP_ERR_TRAINING : DSP_DONE;
    const char *news = !ended                ? "its last run has ended"
                       : outcome == DSP_DONE ? "the job has already ended"
                                             : "the job has failed";
    dsp_error_set(err, ended && dsp_now_s() > s->start_s + DSP_RESTART_GRACE_S ? outcome : DSP_ERR_LOST,
                  "%s%s%s", news, detail && detail[0] ? ": " : "", detail ? detail : "");
    return dsp_error_code(err);
}

enum dsp_status dsp_search_locate(const struct dsp_search *s, union dsp_address *address, struct dsp_key *key,
                                  struct dsp_error *err)
{
    DSP_TRY(check_end(s, err));
    return dsp_locator_read(s->locator, address, key, err);
}

bool dsp_search_retry(struct dsp_search *s, struct dsp_error *why)
{
    if (!dsp_is_transient(why->code))
        return false;
    if (dsp_now_s() >= s->start_s + s->timeout_s) {
        dsp_error_set(why, DSP_ERR_TIMEOUT, "gave up waiting for the head after %g s: %s", s->timeout_s,
                      why->text);
        return false;
    }
    bool is_news = strcmp(why->text, s->last_miss.text) != 0;
    s->last_miss = *why;
    s->pause_s = DSP_MIN(DSP_MAX(2 * s->pause_s, FIRST_RETRY_S), DSP_LONGEST_RETRY_S);
    dsp_error_prefix(why, "waiting up to %g s for the head", s->timeout_s);
    if (!is_news)
        why->text[0] = '\0';
    return true;
}
