#include "server/ctl/succession.h"

#include <math.h>
#include <signal.h>
#include <unistd.h>

#include "common/log.h"
#include "common/text.h"
#include "server/ctl/awake.h"
#include "server/io/term.h"
#include "server/signals.h"

#define STAGGER_S 2
#define TURNS 4
#define LONGEST_LOOK_S 3 /* A longer one was held up by the disk, and so were the head's signs. */
#define MOST_DOUBLINGS 6

_Static_assert(DSP_GRACE_S + TURNS * STAGGER_S < DSP_TAKE_OVER_S, "a head that is cut off must wait for us");

static bool applies(const struct dsp_succession *s, const struct dsp_status_poll *poll)
{
    return s->launch->nodes > 1 && poll->replicas > 1;
}

struct dsp_succession dsp_succession_open(struct dsp_launch *launch)
{
    json_auto_t *status = NULL;
    struct dsp_target head = {.job.job_dir = launch->job_dir, .must_be_live = true};
    if (launch->nodes > 1 && !launch->follows && dsp_term_latest(launch->job_dir) > 0 &&
        dsp_client_ask(&head, "status", 1, &status, &(struct dsp_error){0}) == DSP_OK &&
        dsp_field_number(status, "replicas") > 1 && !dsp_job_state_is_final(dsp_job_state_of(status))) {
        dsp_log("the job has a head on another node, so this one follows");
        launch->follows = true;
    }
    return (struct dsp_succession){.launch = launch};
}

/* Ctrl-C is for the whole job. SIGTERM may mean only that the head's host is being taken away. */
static bool was_stopped_by_hand(const struct dsp_launch *launch)
{
    json_auto_t *last = dsp_locator_last_status(&(struct dsp_locator){.job_dir = launch->job_dir});
    return last && strcmp(dsp_field_text(last, "detail"), DSP_INTERRUPTION(SIGINT)->text) == 0;
}

/* The head's own node gets the first turn, since it restarts a frozen head. A head gives no sign while it is
 * starting, so each that has not got that far doubles the time for the next. */
bool dsp_succession_is_due(struct dsp_succession *s, const struct dsp_status_poll *poll)
{
    const struct dsp_launch *launch = s->launch;
    if (!applies(s, poll) || !launch->follows)
        return false;
    if (s->looked_s == 0)
        dsp_log("this node will start a head if the present one is lost");
    uint64_t term = dsp_term_latest(launch->job_dir), sign = dsp_term_last_sign(launch->job_dir, term);
    bool is_news = term != s->term || sign != s->sign;
    if (is_news)
        s->tries = term != s->term ? s->tries + 1 : 0;
    s->quiet_s = is_news ? 0 : s->quiet_s + fmin(dsp_awake_s() - s->looked_s, LONGEST_LOOK_S);
    s->looked_s = dsp_awake_s();
    s->term = term;
    s->sign = sign;
    double patience_s = ldexp(poll->worker_timeout_s + DSP_GRACE_S, (int)DSP_MIN(s->tries, MOST_DOUBLINGS));
    return s->quiet_s >= patience_s + STAGGER_S * (launch->node % TURNS + 1) && !was_stopped_by_hand(launch);
}

static bool can_listen_on(const char *text)
{
    union dsp_address address;
    struct dsp_error ignored;
    return dsp_address_resolve(text, &address, &ignored) == DSP_OK &&
           (dsp_address_is_wildcard(&address) ||
            dsp_address_interface(&address, (char[IF_NAMESIZE]){0}, &ignored) == DSP_OK);
}

/* This host's address on the network of `theirs`, with the same port. Connecting a datagram socket sends
 * nothing. */
static bool find_own_address(const char *theirs, struct dsp_address_text *own)
{
    union dsp_address address;
    if (dsp_address_resolve(theirs, &address, &(struct dsp_error){0}) != DSP_OK)
        return false;
    in_port_t port = address.v4.sin_port; /* Both families have it in the same place. */
    address.v4.sin_port = htons(1);
    int fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool found = fd >= 0 && connect(fd, &address.any, dsp_address_size(&address)) == 0 &&
                 getsockname(fd, &address.any, &(socklen_t){sizeof address}) == 0;
    if (fd >= 0)
        close(fd);
    address.v4.sin_port = port;
    *own = dsp_address_text(&address);
    return found;
}

void dsp_succession_lead(struct dsp_succession *s, const struct dsp_status_poll *poll)
{
    struct dsp_launch *l = s->launch;
    dsp_warn("the head has given no sign of life for %s, so this node starts one",
             dsp_text_duration(s->quiet_s).text);
    s->quiet_s = 0;
    s->tries++;
    l->follows = false;
    l->has_led = true;
    l->term_to_end = s->term;
    l->shards = poll->shards;
    if (!can_listen_on(l->listen) && find_own_address(l->listen, &l->own_listen))
        l->listen = l->own_listen.text;
    if (l->metrics && !can_listen_on(l->metrics)) {
        dsp_warn("this head serves no metrics, since %s is not an address of its host", l->metrics);
        l->metrics = NULL;
    }
}

/* A head that is only started again must not replace one that has come meanwhile. */
void dsp_succession_on_head_starting(struct dsp_succession *s)
{
    struct dsp_launch *l = s->launch;
    if (s->own_term > 0)
        l->term_to_end = 0;
    s->own_term = (l->term_to_end > 0 ? l->term_to_end : dsp_term_latest(l->job_dir)) + 1;
}

bool dsp_succession_is_replaced(const struct dsp_succession *s)
{
    return dsp_term_latest(s->launch->job_dir) > s->own_term;
}

/* A head that ends a run leaves its last status. */
bool dsp_succession_has_lost_job(const struct dsp_succession *s, const struct dsp_status_poll *poll,
                                 int exit_status)
{
    if (!applies(s, poll) || exit_status == 0)
        return false;
    if (exit_status < 0)
        return dsp_succession_is_replaced(s);
    json_auto_t *last = dsp_locator_last_status(&(struct dsp_locator){.job_dir = s->launch->job_dir});
    return dsp_field_number(last, "term") != (double)s->own_term;
}

void dsp_succession_follow(struct dsp_succession *s)
{
    s->launch->follows = true;
    s->own_term = 0;
}
