/* The job's status, as JSON for the control socket and as one line for systemd. docs/jobs.md has the fields.
 */
#pragma once

#include "server/head/lifecycle.h"
#include "server/head/recovery.h"

struct dsp_status_view {
    const struct dsp_lifecycle *life;
    const struct dsp_steps *steps;
    const struct dsp_checkpointer *checkpointer;
    const struct dsp_recovery *recovery;
    const struct dsp_invitations *invitations;
    json_t *final_workers; /* The workers as they were when the job began to end, or NULL. */
};

/* The caller owns what these return. With `ended`, the status says how the job ended even if that is not
 * public yet. */
json_t *dsp_status_encode(const struct dsp_status_view *v, bool ended, bool with_losses);
json_t *dsp_status_workers(const struct dsp_status_view *v);

/* Takes a struct dsp_status_view. Release the line with free(). */
char *dsp_status_line(void *view);
