/* Decides which node runs the head, in a job with replicas that spans several.
 *
 * A follower starts one when the job directory has had no sign of life from the present head for a while. It
 * does not go by its own polls, since it may be the follower that is cut off. The nodes wait for different
 * times, so that one usually tries alone. If several try, or the old head can go on after all, the job
 * directory decides (io/term.h), and whoever has lost follows again. */
#pragma once

#include "server/ctl/status_poll.h"

struct dsp_succession {
    struct dsp_launch *launch; /* It is changed when the node's role is. */
    uint64_t own_term;         /* That of the last head which this node started, if it got one. */

    uint64_t term, sign; /* As the job directory had them at the last look, */
    double looked_s;     /* which was then. */
    double quiet_s;      /* For how long neither has changed. */
    unsigned tries;      /* By any node, since a head last gave a sign of life. */
};

/* Makes the first node a follower if it comes back to a job whose head now runs elsewhere. */
struct dsp_succession dsp_succession_open(struct dsp_launch *launch);

/* Call it after each poll. If it returns true, call the second, and start the head. */
bool dsp_succession_is_due(struct dsp_succession *s, const struct dsp_status_poll *poll);
void dsp_succession_lead(struct dsp_succession *s, const struct dsp_status_poll *poll);

void dsp_succession_on_head_starting(struct dsp_succession *s);

/* Whether a head has come after the last one that this node started. */
bool dsp_succession_is_replaced(const struct dsp_succession *s);

/* Whether this node's head, which has exited so, has been replaced or could not replace another. */
bool dsp_succession_has_lost_job(const struct dsp_succession *s, const struct dsp_status_poll *poll,
                                 int exit_status);
void dsp_succession_follow(struct dsp_succession *s);
