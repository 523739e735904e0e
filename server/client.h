/* Requests to a head, for dsctl, dsrun and the metrics exporter. */
#pragma once

#include "proto/job_state.h"
#include "proto/locator.h"

/* Where a head listens, and its key. */
struct dsp_head_address {
    union dsp_address address;
    struct dsp_key key;
};

/* One of: a head's address, a control socket's path, or a completed locator. */
struct dsp_target {
    const char *control;
    struct dsp_locator job;
    bool must_be_live; /* The last status of a job that has ended is no answer. */
    const struct dsp_head_address *head;
};

/* Sends {"cmd": command} and waits for the reply, which is always a status; the caller owns the reference.
 *
 * A job directory is tried by its socket, then by its endpoint (for another host), then by the last status of
 * a job that has ended. `timeout_s` may be INFINITY. DSP_ERR_LOST means that no head is there. */
enum dsp_status dsp_client_ask(const struct dsp_target *target, const char *command, double timeout_s,
                               json_t **reply, struct dsp_error *err);

/* The same for any request, which it takes over. A refusal of bad input is DSP_ERR_INPUT. */
enum dsp_status dsp_client_send(const struct dsp_target *target, json_t *request, double timeout_s,
                                json_t **reply, struct dsp_error *err);

/* Waits for the job's last status, likewise. Once a head has the wait, `on_status` borrows that head's
 * present status, with its losses. From then on the job's end cannot be missed. */
typedef void dsp_status_fn(void *context, json_t *status);
enum dsp_status dsp_client_wait(const struct dsp_target *target, double timeout_s, dsp_status_fn *on_status,
                                void *context, json_t **last, struct dsp_error *err);

/* Fields of a status. One that is missing or null gives "" or NAN. */
const char *dsp_field_text(const json_t *object, const char *key);
double dsp_field_number(const json_t *object, const char *key);

/* The names in `waiting_for`, as the keys of a new object. */
json_t *dsp_status_awaited(const json_t *status);

/* A job at work always waits for someone. These are the waits that have lasted longer than a step should, by
 * the name of whom each is for. The caller owns the reference. */
json_t *dsp_status_overdue(const json_t *status);
