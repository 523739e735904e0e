#include "common/service.h"

#include <sys/socket.h>

#include "common/log.h"
#include "common/text.h"

#define SHORTEST_PERIOD_S 0.01

static double watchdog_s(void)
{
    const char *limit = getenv("WATCHDOG_USEC");
    double microseconds = limit ? strtod(limit, NULL) : 0;
    return microseconds > 0 ? microseconds / 1e6 : INFINITY;
}

bool dsp_service_open(struct dsp_service *s)
{
    const char *path = getenv("NOTIFY_SOCKET"), *watched = getenv("WATCHDOG_PID");
    if (!path || !path[0] || (watched && strtol(watched, NULL, 10) != getpid()))
        return false; /* Under dsrun or a script, WATCHDOG_PID names our parent. */

    *s = (struct dsp_service){.period_s = fmax(SHORTEST_PERIOD_S, fmin(1, watchdog_s() / 3)),
                              .address.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if ((path[0] != '/' && path[0] != '@') || length >= sizeof s->address.sun_path) {
        dsp_warn("systemd gets no reports: NOTIFY_SOCKET is '%s', which is no local socket's address", path);
        return false;
    }
    memcpy(s->address.sun_path, path, length);
    if (path[0] == '@')
        s->address.sun_path[0] = '\0';
    s->address_size = offsetof(struct sockaddr_un, sun_path) + length;
    s->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (s->fd < 0)
        dsp_warn("systemd gets no reports: cannot make a socket: %m");
    return s->fd >= 0;
}

/* A report that is lost does no harm, since the next says it all again. */
static void send_report(const struct dsp_service *s, const char *news, const char *status)
{
    char plain[512], message[sizeof plain + 64];
    dsp_text_escape(plain, sizeof plain, status); /* A line break would start a command to systemd. */
    int size = snprintf(message, sizeof message, "%s\nSTATUS=%s\n", news, plain);
    sendto(s->fd, message, (size_t)size, MSG_NOSIGNAL, (const struct sockaddr *)&s->address,
           (socklen_t)s->address_size);
}

void dsp_service_report(const struct dsp_service *s, bool alive, const char *status)
{
    send_report(s, alive ? "READY=1\nWATCHDOG=1" : "READY=1", status);
}

void dsp_service_close(struct dsp_service *s, const char *status)
{
    send_report(s, "STOPPING=1", status);
    close(s->fd);
}
