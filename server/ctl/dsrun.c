/* dsrun runs a whole job on this machine, or this machine's part of one. This file is its event loop, on one
 * thread: it waits for signals, for its children's output and for the time of the next status poll, and
 * passes each event to the supervisor, which makes the decisions. */
#include <poll.h>
#include <sys/signalfd.h>

#include "server/ctl/supervisor.h"

#define START_POLL_S 0.02
#define STATUS_POLL_S 0.2
#define FOLLOWER_POLL_FACTOR 5 /* There may be many followers, and each call crosses the network. */
#define GUEST_POLL_FACTOR 25   /* A guest's calls take from the link that it trains over. */

/* Workers pass on the daemon's error behind words of their own, so it is the endings that are compared. */
static bool repeats_last_error(const char *line, size_t size)
{
    static const char mark[] = ": error: ";
    static char last_error[1024];
    const char *cause = memmem(line, size, mark, strlen(mark));
    if (!cause || size >= sizeof last_error)
        return false;
    cause += strlen(mark);
    size_t ours = (size_t)(line + size - cause), theirs = strlen(last_error), shared = DSP_MIN(ours, theirs);
    if (shared > 1 && memcmp(cause + ours - shared, last_error + theirs - shared, shared) == 0)
        return true;
    snprintf(last_error, sizeof last_error, "%.*s", (int)ours, cause);
    return false;
}

static void relay_line(void *supervisor, const char *line, size_t size)
{
    struct dsp_supervisor *s = supervisor;
    if (s->muted || repeats_last_error(line, size))
        return;
    dsp_progress_bar_clear(&s->bar);
    fwrite(line, 1, size, stderr);
}

static void keep_failure(void *process, const char *line, size_t size)
{
    struct dsp_process *p = process;
    DSP_AUTOFREE char *before = p->failure;
    p->failure = dsp_format("%s%.*s", before ? before : "", (int)size, line);
}

/* A wrapper such as timeout gets Ctrl-C too, and passes it on. That is not a second one. */
static bool repeats_terminals_signal(const struct signalfd_siginfo *info)
{
    static double pressed_s = -INFINITY;
    if (info->ssi_code == SI_KERNEL)
        pressed_s = dsp_now_s();
    return info->ssi_code != SI_KERNEL && (pid_t)info->ssi_pid == getppid() && dsp_now_s() < pressed_s + 1;
}

static void take_events(struct dsp_supervisor *s, int signals)
{
    struct signalfd_siginfo info;
    while (read(signals, &info, sizeof info) == sizeof info)
        if (info.ssi_signo != SIGCHLD && !repeats_terminals_signal(&info))
            dsp_supervisor_on_signal(s, (int)info.ssi_signo);
    for (struct dsp_process *p = s->processes.items; p < s->processes.items + s->processes.count; p++) {
        bool exited = dsp_child_reap(&p->child);
        if (p->role == DSP_PROCESS_WORKER && s->processes.launch->runs_script)
            dsp_child_relay(&p->child, keep_failure, p);
        else
            dsp_child_relay(&p->child, relay_line, s);
        if (exited)
            dsp_supervisor_on_exit(s, p);
    }
    dsp_supervisor_check_deadlines(s);
}

/* Returns the exit status. */
static int run_job(struct dsp_launch *launch, int signals)
{
    struct dsp_supervisor s;
    dsp_supervisor_open(&s, launch);
    for (double poll_s = 0; !dsp_supervisor_is_done(&s);) {
        if (dsp_now_s() >= poll_s) {
            dsp_supervisor_poll(&s);
            bool is_starting = s.state == DSP_RUN_AWAITING_HEAD || s.state == DSP_RUN_STARTING;
            poll_s = dsp_now_s() +
                     (is_starting ? START_POLL_S : STATUS_POLL_S) * (launch->invitation ? GUEST_POLL_FACTOR
                                                                     : launch->follows  ? FOLLOWER_POLL_FACTOR
                                                                                        : 1);
        }
        DSP_AUTOFREE struct pollfd *fds = dsp_alloc(s.processes.count + 1, sizeof *fds);
        fds[0] = (struct pollfd){.fd = signals, .events = POLLIN};
        for (size_t i = 0; i < s.processes.count; i++)
            fds[i + 1] = (struct pollfd){.fd = s.processes.items[i].child.errors, .events = POLLIN};
        poll(fds, s.processes.count + 1, (int)ceil(1000 * fmax(poll_s - dsp_now_s(), 0)));
        take_events(&s, signals);
    }
    dsp_supervisor_close(&s);
    return s.exit_status;
}

static int open_signals(void)
{
    static const int numbers[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP};
    sigset_t set;
    sigemptyset(&set);
    signal(SIGCHLD, SIG_DFL); /* If it were inherited as ignored, children would leave no status. */
    for (size_t i = 0; i < DSP_COUNT_OF(numbers); i++) {
        struct sigaction current;
        if (sigaction(numbers[i], NULL, &current) == 0 &&
            (numbers[i] != SIGHUP || current.sa_handler != SIG_IGN))
            sigaddset(&set, numbers[i]); /* Under nohup, SIGHUP stays ignored. */
    }
    sigprocmask(SIG_BLOCK, &set, NULL);
    return signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
}

int main(int argc, char **argv)
{
    struct dsp_launch launch;
    struct dsp_error err;
    if (argc > 1 && strcmp(argv[1], "--demo") == 0)
        return dsp_cli_exit("dsrun", dsp_launch_demo(argv + 2, &err), &err);
    int exit_status = 0, signals = open_signals(); /* Before CUDA, in counting GPUs, starts threads. */
    enum dsp_status status = dsp_launch_parse(&launch, argc, argv, &err);
    if (status == DSP_OK && signals < 0)
        status = dsp_fail(&err, DSP_ERR_SYSTEM, "cannot watch for signals");
    if (status == DSP_OK)
        exit_status = run_job(&launch, signals);
    dsp_launch_free(&launch);
    return status == DSP_OK ? exit_status : dsp_cli_exit("dsrun", status, &err);
}
