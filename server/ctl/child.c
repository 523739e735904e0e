#include "server/ctl/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

__attribute__((noreturn)) static void become(const char *const *argv, char *const *settings, pid_t parent,
                                             int errors, int pipe_fd)
{
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        _exit(1);

    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGTTOU, SIG_IGN); /* Its group is in the background, and may still write to the terminal. */
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(errors, pipe_fd); /* The two differ, since a pipe's other end and dsrun's signals come first. */
    for (; *settings; settings++)
        putenv(*settings);

    execvp(argv[0], (char *const *)argv);
    dprintf(STDERR_FILENO, "dsrun: error: cannot run %s: %m\n", argv[0]);
    _exit(2);
}

enum dsp_status dsp_child_start(struct dsp_child *c, const char *const *argv, char *const *settings,
                                int pipe_fd, struct dsp_error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make a pipe: %m");
    pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become(argv, settings, parent, ends[1], pipe_fd);
    int fault = errno;
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot start %s: %s", argv[0], strerror(fault));
    }
    setpgid(pid, pid); /* The child does this too, since either process may run first. */
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    *c = (struct dsp_child){.pid = pid, .errors = ends[0]};
    return DSP_OK;
}

void dsp_child_relay(struct dsp_child *c, void (*write_line)(void *context, const char *line, size_t size),
                     void *context)
{
    /* This reads at most what a pipe can buffer, so that a chatty child cannot stall the loop. */
    for (int reads = 0; reads < 32 && c->errors >= 0; reads++) {
        ssize_t got = read(c->errors, c->line + c->size, sizeof c->line - c->size);
        if (got < 0)
            return;
        size_t start = 0, end = c->size + (size_t)got;
        for (size_t i = c->size; i < end; i++) {
            if (c->line[i] == '\n' || c->line[i] == '\r') { /* A progress bar ends its lines with \r. */
                write_line(context, c->line + start, i + 1 - start);
                start = i + 1;
            }
        }
        if (start < end && (got == 0 || end - start == sizeof c->line)) {
            write_line(context, c->line + start, end - start);
            start = end;
        }
        memmove(c->line, c->line + start, c->size = end - start);
        if (got == 0)
            dsp_child_close(c);
    }
}

bool dsp_child_reap(struct dsp_child *c)
{
    /* Until it is reaped its id cannot be reused, so the group that we kill is still its own. */
    siginfo_t info = {0};
    if (c->pid == 0 || waitid(P_PID, (id_t)c->pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
        info.si_pid == 0)
        return false;
    dsp_child_signal(c, SIGKILL);
    waitpid(c->pid, NULL, 0);
    c->pid = 0;
    c->status = info.si_code == CLD_EXITED ? info.si_status : -info.si_status;
    return true;
}

double dsp_child_cpu_s(const struct dsp_child *c)
{
    clockid_t clock;
    struct timespec used;
    if (c->pid == 0 || clock_getcpuclockid(c->pid, &clock) != 0 || clock_gettime(clock, &used) != 0)
        return 0;
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

void dsp_child_signal(const struct dsp_child *c, int number)
{
    if (c->pid > 0)
        kill(-c->pid, number);
}

void dsp_child_close(struct dsp_child *c)
{
    if (c->errors >= 0)
        close(c->errors);
    c->errors = -1;
}
