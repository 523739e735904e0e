#include "server/ctl/head_watch.h"

#include "server/ctl/awake.h"

bool dsp_head_watch_finds_frozen(struct dsp_head_watch *w, const struct dsp_status_poll *poll,
                                 bool may_be_exiting)
{
    const struct dsp_process *head = poll->processes->items;
    if (!head->child.pid || head->child.pid == w->frozen_pid || poll->worker_timeout_s == 0)
        return false;

    double cpu_s = dsp_child_cpu_s(&head->child);
    if (cpu_s != w->cpu_s && (poll->contact == DSP_CONTACT_NONE_YET || may_be_exiting))
        w->busy_s = dsp_awake_s();
    w->cpu_s = cpu_s;
    if (dsp_awake_s() < fmax(poll->answered_s, w->busy_s) + poll->worker_timeout_s + DSP_GRACE_S)
        return false;
    w->frozen_pid = head->child.pid;
    return true;
}
