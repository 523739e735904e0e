#include "server/ctl/terminal.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>

/* These enter and leave the alternate screen, which has no cursor and no wrapping. */
#define ENTER "\033[?1049h\033[?25l\033[?7l"
#define LEAVE "\033[m\033[?7h\033[?25h\033[?1049l"

static struct termios as_found;
static int signals = -1;

bool dsp_terminal_is_usable(void)
{
    const char *kind = getenv("TERM");
    return isatty(STDIN_FILENO) && isatty(STDOUT_FILENO) && !(kind && strcmp(kind, "dumb") == 0);
}

static void enter(void)
{
    struct termios keys = as_found;
    keys.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    keys.c_cc[VMIN] = 1;
    keys.c_cc[VTIME] = 0;
    tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    fputs(ENTER, stdout);
    fflush(stdout);
}

static void leave(void)
{
    fputs(LEAVE, stdout);
    fflush(stdout);
    tcsetattr(STDIN_FILENO, TCSAFLUSH, &as_found);
}

void dsp_terminal_open(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < DSP_COUNT_OF(numbers); i++)
        sigaddset(&set, numbers[i]);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    signals = signalfd(-1, &set, SFD_CLOEXEC);
    tcgetattr(STDIN_FILENO, &as_found);
    enter();
}

void dsp_terminal_close(void)
{
    leave();
    close(signals);
}

void dsp_terminal_size(int *columns, int *rows)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 && size.ws_row > 0) {
        *columns = size.ws_col;
        *rows = size.ws_row;
    }
}

static int take_signal(void)
{
    struct signalfd_siginfo info;
    if (read(signals, &info, sizeof info) != sizeof info || info.ssi_signo == SIGWINCH)
        return DSP_KEY_NONE;
    if (info.ssi_signo != SIGTSTP)
        return DSP_KEY_QUIT;
    leave();
    raise(SIGSTOP);
    enter();
    return DSP_KEY_NONE;
}

/* This reads a byte at a time, since several keys may have come at once. */
static int take_key(void)
{
    static const struct {
        const char *bytes;
        int key;
    } sequences[] = {{"\033[A", DSP_KEY_UP},   {"\033OA", DSP_KEY_UP},       {"\033[B", DSP_KEY_DOWN},
                     {"\033OB", DSP_KEY_DOWN}, {"\033[5~", DSP_KEY_PAGE_UP}, {"\033[6~", DSP_KEY_PAGE_DOWN}};
    static char last[4];
    memmove(last, last + 1, sizeof last - 1);
    if (read(STDIN_FILENO, &last[sizeof last - 1], 1) != 1)
        return DSP_KEY_QUIT;
    for (size_t i = 0; i < DSP_COUNT_OF(sequences); i++) {
        size_t size = strlen(sequences[i].bytes);
        if (memcmp(last + sizeof last - size, sequences[i].bytes, size) == 0)
            return sequences[i].key;
    }
    return (unsigned char)last[sizeof last - 1];
}

int dsp_terminal_wait(int fd)
{
    struct pollfd watched[] = {{signals, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}, {fd, POLLIN, 0}};
    poll(watched, DSP_COUNT_OF(watched), -1);
    return watched[0].revents ? take_signal() : watched[1].revents ? take_key() : DSP_KEY_NONE;
}
