/* The commands of the control socket, which dsctl and workers may also send over their connections.
 *
 * A command is either refused at once, or carried out and put on the one list of pending requests. It is
 * answered with the status once what it waits for has happened, and never before the events that it caused
 * have been handled. */
#pragma once

#include "server/head/job.h"

struct dsp_admin {
    struct dsp_head_job *job;
    LIST_HEAD(, dsp_request) pending;
};

/* `text` is `size` bytes of JSON from anywhere. `from` is NULL for the control socket. */
void dsp_admin_on_request(struct dsp_admin *a, struct dsp_request *r, const struct dsp_conn *from,
                          const char *text, size_t size);

/* Answers the requests whose wait is over. */
void dsp_admin_answer(struct dsp_admin *a);

/* Refuses the requests that wait for this kind of work, with a `number` up to `reached`, since it has failed.
 */
void dsp_admin_fail(struct dsp_admin *a, enum dsp_request_wait wait, uint64_t reached,
                    const struct dsp_error *why);
